import os
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import PERSISTOR, Row, at_most, run, seconds, write_manifest

RUNS, BLOCK, STEP = 500, 512, 128
PLAIN_LOOP = """
import sys
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
step = model.signatures["serving_default"]
blocks = np.load("blocks.npy")
np.save("inputs.npy", blocks)
np.save("outputs.npy", np.stack([step(tf.constant(b))["conv1d_1"].numpy() for b in blocks]))
"""


def measure(scratch: Path) -> list[Row]:
    work = f"{RUNS} runs of the DTLN denoiser, against a TensorFlow loop with `np.save`"
    if not (data := os.environ.get("PERSISTOR_TEST_DATA")):
        return [(work, "not measured: PERSISTOR_TEST_DATA is not set", "at most 1.3 times", False)]
    model = Path(data, "streaming-model", "dtln_saved_model").absolute()
    sound = np.random.default_rng(0).normal(0, 0.1, BLOCK + STEP * (RUNS - 1)).astype(np.float32)
    blocks = np.lib.stride_tricks.sliding_window_view(sound, BLOCK)[::STEP]
    np.save(scratch / "blocks.npy", blocks[:, np.newaxis])
    inputs = "{input_1: {file: blocks.npy, per_run: true}}"
    write_manifest(scratch, [f"name: denoiser, model: {model}, inputs: {inputs}"])

    def generate() -> None:
        shutil.rmtree(scratch / "golden", ignore_errors=True)
        run([*PERSISTOR, "generate"], scratch)

    ours, plain = seconds(generate, lambda: run([sys.executable, "-c", PLAIN_LOOP, model], scratch))
    stored = np.load(scratch / "golden/denoiser/conv1d_1.prediction.runs.npy")
    np.testing.assert_allclose(stored, np.load(scratch / "outputs.npy")[1:], atol=1e-5)
    return [at_most(work, ours, plain, 1.3)]
