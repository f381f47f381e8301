"""What it costs to name the op in a graph of one op, beside a graph that passes."""

import json
import statistics
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, run, write_manifest

WORK = "a one-op mismatch on onnxruntime, against a pass"
FIXTURES = 20
# A second conversion would take twice the time of a pass.
MOST = 1.5
_BUILDER = """
import tensorflow as tf

def build():
    spec = tf.TensorSpec([1], tf.int32, name="x")
    return tf.function(lambda x: x // 2, input_signature=[spec])
"""


def measure(scratch: Path) -> list[Row]:
    (scratch / "b.py").write_text(_BUILDER)
    # The converted FloorDiv rounds towards zero, which is wrong only for a negative quotient.
    # The two kinds take turns, so that a busy spell hits them alike.
    write_manifest(
        scratch,
        [
            f"name: m{n:02}, builder: b.py:build, allow_weak: true, "
            f"inputs: {{x: {{value: [{(-1) ** n * 7}]}}}}"
            for n in range(2 * FIXTURES)
        ],
    )
    run([*PERSISTOR, "generate"], scratch)
    words = ("--runtime", "onnxruntime", "-j", "1", "--json", "-")
    results = json.loads(run([*PERSISTOR, "replay", "golden", *words], scratch, [1]))["results"]
    failed, passed = (
        1000 * statistics.median(r["seconds"] for r in results if r["status"] == status)
        for status in ("failed", "passed")
    )
    return [at_most(WORK, failed, passed, MOST, "ms")]
