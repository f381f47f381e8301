"""Installs persistor into this Python's environment, without changing any package that is there.

A plain `pip install .` asks for the distributions `tensorflow` and `tf-keras`. The first would
overwrite the files of a `tensorflow-cpu`, and the second would upgrade an older TensorFlow. This
script leaves both out, and pins everything that is installed while pip adds what is missing.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS: dict[str, list[str]] = PROJECT["optional-dependencies"]
USER_EXTRAS = sorted(EXTRAS.keys() - {"all", "test", "dev"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extras", nargs="*", help=f"any of {', '.join(USER_EXTRAS)}, or all")
    given: list[str] = parser.parse_args().extras
    if unknown := set(given) - {*USER_EXTRAS, "all"}:
        parser.error(f"there is no extra '{unknown.pop()}'. They are: {', '.join(USER_EXTRAS)}.")
    if importlib.util.find_spec("tensorflow") is None:
        parser.error(f"{sys.executable} has no TensorFlow. Run `pip install .` instead.")

    wanted = [line for line in PROJECT["dependencies"] if not re.match("tensorflow|tf-keras", line)]
    wanted += [
        line for extra in (USER_EXTRAS if "all" in given else given) for line in EXTRAS[extra]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "installed.txt")
        constraints.write_text("\n".join(installed_versions()), encoding="utf-8")
        status = pip_install("--constraint", str(constraints), *wanted)
    if status:
        print(
            "Nothing was changed. If pip reports a conflict above, upgrade that package yourself, "
            "or give persistor an environment of its own, as the README shows.",
            file=sys.stderr,
        )
    return status or pip_install("--no-deps", str(ROOT))


def installed_versions() -> list[str]:
    names = {found.name for found in metadata.distributions() if found.name} - {"persistor"}
    return [f"{name}=={metadata.version(name)}" for name in sorted(names)]


def pip_install(*arguments: str) -> int:
    return subprocess.call([sys.executable, "-m", "pip", "install", *arguments])


if __name__ == "__main__":
    sys.exit(main())
