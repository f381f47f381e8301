import shutil
import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, run, seconds

SAVE = """
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.applications.MobileNetV2(weights=None)
for layer in model.layers:  # Otherwise the outputs of the seeded weights would be nearly constant.
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(tf.random.stateless_uniform((2, 224, 224, 3), (0, 0)), training=True)
model.save("net.keras")
"""
ENTRIES = {"default": "", "single": ", runs: 1"}


def measure(scratch: Path) -> list[Row]:
    run([sys.executable, "-c", SAVE], scratch)
    entries = (f"- {{name: {name}, model: net.keras{keys}}}\n" for name, keys in ENTRIES.items())
    (scratch / "models.yaml").write_text("models:\n" + "".join(entries))

    def generate(name: str) -> None:
        shutil.rmtree(scratch / "golden" / name, ignore_errors=True)
        run([*PERSISTOR, "generate", name], scratch)

    def megabytes(name: str, left_out: tuple[str, ...]) -> float:
        files = (scratch / "golden" / name).iterdir()
        kept = (file for file in files if not any(part in file.name for part in left_out))
        return sum(file.stat().st_size for file in kept) / 1e6

    ours, single = seconds(lambda: generate("default"), lambda: generate("single"))
    # The baseline has only the input and the output.
    sizes = megabytes("default", (".pb",)), megabytes("single", (".pb", "_inbw"))
    work = "a default golden of a MobileNetV2, against one run"
    return [
        at_most(f"{work}: bytes less the graph", *sizes, 3, "MB"),
        at_most(f"{work}: `generate`", ours, single, 1.5),
    ]
