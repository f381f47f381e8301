import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, faster, run, seconds, write_manifest

SAMPLES, SIDE, MOST = 1000, 96, 1.3
CONVERT = """
import os, sys
import keras, numpy as np, tensorflow as tf
name, side, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
keras.utils.set_random_seed(0)
x = keras.Input((side, side, 3), name="x")
model = keras.applications.MobileNetV2(weights=None, input_tensor=x, classifier_activation=None)
for layer in model.layers:  # Otherwise the outputs of the seeded weights would be nearly 0.
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(tf.random.stateless_uniform((8, side, side, 3), (0, 0)), training=True)
model.export(name)
open(f"{name}.tflite", "wb").write(tf.lite.TFLiteConverter.from_saved_model(name).convert())
samples = np.random.default_rng(0).random((count, side, side, 3), np.float32)
np.save(f"{name}.npy", samples)
np.save(f"{name}_expected.npy", model.predict(samples, verbose=0))
os.mkdir(f"{name}_cases")
for number, sample in enumerate(samples):
    np.save(f"{name}_cases/{number:04}.npy", sample[None])
"""
PLAIN_LOOP = """
import numpy as np
from ai_edge_litert.interpreter import Interpreter
lite = Interpreter("small.tflite", num_threads=1)
lite.allocate_tensors()
[fed], [fetched] = lite.get_input_details(), lite.get_output_details()
outputs = []
for sample in np.load("small.npy"):
    lite.set_tensor(fed["index"], sample[None])
    lite.invoke()
    outputs.append(lite.get_tensor(fetched["index"]))
np.testing.assert_allclose(np.concatenate(outputs), np.load("small_expected.npy"), atol=1e-2)
"""


def measure(scratch: Path) -> list[Row]:
    return [_one_file(scratch), *_many_samples(scratch)]


def _one_file(scratch: Path) -> Row:
    run([sys.executable, "-c", CONVERT, "net", "224", "1"], scratch)
    write_manifest(scratch, ["name: net, model: net, runs: 1, tolerance: {atol: 1e-3}"])
    run([*PERSISTOR, "generate"], scratch)
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "check", "net", "--model", "net.tflite"], scratch),
        lambda: run([sys.executable, "-c", "import tensorflow"], scratch),
        rounds=5,
    )
    return faster("`check` a MobileNetV2's .tflite, against `import tensorflow`", ours, theirs, 1)


def _many_samples(scratch: Path) -> list[Row]:
    run([sys.executable, "-c", CONVERT, "small", str(SIDE), str(SAMPLES)], scratch)
    rules = {"batch": "file: small.npy", "cases": "each: small_cases"}
    keys = "model: small, storage: binary, store_graph: false, tolerance: {snr: 60}"
    for name, rule in rules.items():
        entry = f"name: {name}, {keys}, inputs: {{x: {{{rule}}}}}"
        (scratch / f"{name}.yaml").write_text(f"models: [{{{entry}}}]")
        run([*PERSISTOR, "generate", "-m", f"{name}.yaml"], scratch)
    check = [*PERSISTOR, "check", "--model", "small.tflite", "-m"]
    batch, cases, loop = seconds(
        lambda: run([*check, "batch.yaml"], scratch),
        lambda: run([*check, "cases.yaml"], scratch),
        lambda: run([sys.executable, "-c", PLAIN_LOOP], scratch),
    )
    work = (
        f"{SAMPLES:,} samples of a MobileNetV2 .tflite at {SIDE} pixels, {{}}, against a plain loop"
    )
    return [
        at_most(work.format("in one golden"), batch, loop, MOST),
        at_most(work.format("each a case"), cases, loop, MOST),
    ]
