"""TensorFlow.js on its plain JavaScript CPU backend, as a Node command."""

from pathlib import Path

from persistor.runtimes.shipped.program import Program

_GET_NODE = (
    "Install Node.js 18 or later with npm, as by `apt install nodejs npm` or `brew install node`."
)

PROGRAM = Program(
    name="tfjs",
    folder=Path(__file__).parent,
    dependencies="TensorFlow.js from npm (80 MB)",
    tools={"node": _GET_NODE},
    install_tools={"npm": _GET_NODE},
    install=("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"),
    start=lambda installed: ("node", str(installed / "main.js")),
)
