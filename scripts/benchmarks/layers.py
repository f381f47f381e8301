import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, peak_megabytes, run, seconds, write_manifest

FEW, MANY = 20, 80
# A MobileNetV2 with seeded weights. Its int8 file has the kernel of one middle layer shuffled.
CONVERT = f"""
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
coarse = tf.random.stateless_uniform(({MANY} + 16, 14, 14, 3), (0, 0), -1, 1)
pictures = tf.image.resize(coarse, (224, 224)).numpy()
for layer in model.layers:  # Otherwise the outputs of the seeded weights would be nearly 0.
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(pictures[-8:], training=True)
model.save("net.keras")
for count in ({FEW}, {MANY}):
    np.save(f"{{count}}.npy", pictures[:count])
layer = model.get_layer("block_7_project")
[kernel] = layer.get_weights()
layer.set_weights([np.random.permutation(kernel.ravel()).reshape(kernel.shape)])
model.export("export", input_signature=[tf.TensorSpec((1, 224, 224, 3))], verbose=False)
converter = tf.lite.TFLiteConverter.from_saved_model("export")
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([picture[None]] for picture in pictures[-16:])
open("net.tflite", "wb").write(converter.convert())
"""


def measure(scratch: Path) -> list[Row]:
    run([sys.executable, "-c", CONVERT], scratch)
    entry = "name: n{0}, model: net.keras, inputs: {{input_layer: {{file: {0}.npy}}}}"
    write_manifest(scratch, [entry.format(count) for count in (FEW, MANY)])
    run([*PERSISTOR, "generate"], scratch)

    def search(count: int) -> list[str]:
        return [*PERSISTOR, "check", f"n{count}", "--model", "net.tflite"]

    def find() -> None:
        if "block_7_project" not in run(search(FEW), scratch, [1]).rpartition("divergence")[2]:
            raise RuntimeError("`check` did not name the layer whose kernel was shuffled")

    ours, check = seconds(find, lambda: run([*PERSISTOR, "check", f"n{FEW}"], scratch))
    # `check` must exit 1 here, which `peak_megabytes` would take for a broken command.
    few, many = (
        max(peak_megabytes(["sh", "-c", '! "$@"', "sh", *search(count)], scratch))
        for count in (FEW, MANY)
    )
    work = f"find the faulty layer of a MobileNetV2 on {FEW} samples, against `check` of its source"
    memory = f"peak memory of that search on {MANY} samples, against {FEW}"
    return [at_most(work, ours, check, 3), at_most(memory, many, few, 1.15, "MB")]
