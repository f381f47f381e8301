import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, faster, run, seconds, write_manifest

CONVERT = """
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
for layer in model.layers:  # Otherwise the outputs of the seeded weights would be nearly 0.
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(tf.random.stateless_uniform((2, 224, 224, 3), (0, 0)), training=True)
model.export("export")
open("net.tflite", "wb").write(tf.lite.TFLiteConverter.from_saved_model("export").convert())
"""


def measure(scratch: Path) -> list[Row]:
    run([sys.executable, "-c", CONVERT], scratch)
    write_manifest(scratch, ["name: net, model: export, tolerance: {atol: 1e-3}"])
    run([*PERSISTOR, "generate"], scratch)
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "check", "net", "--model", "net.tflite"], scratch),
        lambda: run([sys.executable, "-c", "import tensorflow"], scratch),
        rounds=5,
    )
    return [faster("`check` a MobileNetV2's .tflite, against `import tensorflow`", ours, theirs, 1)]
