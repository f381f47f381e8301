"""Measures the cost of the command protocol: one importer runs as a command and as a function."""

import json
import shlex
import statistics
import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, run, write_manifest

WORK = "a small fixture through a command, against the same function in process"
FIXTURES = 200
MOST_MILLISECONDS = 5
_IMPORTER = Path(__file__).with_name("tiny_importer.py")
_BUILDER = """
import tensorflow as tf

def build(n):
    return tf.function(lambda x: tf.tanh(x), input_signature=[tf.TensorSpec([8, 8], name="x")])
"""


def _is_command(runtime: str) -> bool:
    return runtime.startswith("cmd:")


def measure(scratch: Path) -> list[Row]:
    (scratch / "b.py").write_text(_BUILDER)
    matrix = {"n": list(range(FIXTURES))}
    write_manifest(scratch, [f"name: 'm/{{n}}', builder: b.py:build, matrix: {matrix}"])
    run([*PERSISTOR, "generate"], scratch)
    runtimes = [f"{_IMPORTER}:run", "cmd:" + shlex.join([sys.executable, str(_IMPORTER)])]
    # In a single run they alternate, so other load on the machine slows both equally.
    words = [word for runtime in runtimes for word in ("--runtime", runtime)]
    run([*PERSISTOR, "replay", "golden", *words, "-j", "1", "--json", "report.json"], scratch)
    results = json.loads((scratch / "report.json").read_text())["results"]
    inside, apart = (
        1000 * statistics.median(r["seconds"] for r in results if r["runtime"] == name)
        for name in dict.fromkeys(sorted((r["runtime"] for r in results), key=_is_command))
    )
    measured = f"{apart - inside:.1f} ms more ({apart:.1f} ms against {inside:.1f} ms)"
    target = f"at most {MOST_MILLISECONDS} ms more"
    return [(WORK, measured, target, apart - inside <= MOST_MILLISECONDS)]
