"""The baselines for many cases and a large model: plain Keras, with no persistor in it."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, LAYERS = 8192, 10  # 2.5 GiB of float32.


def make_mobilenet() -> None:
    import keras

    keras.utils.set_random_seed(0)
    x = keras.Input((224, 224, 3), name="input")
    keras.applications.MobileNetV2(weights=None, input_tensor=x).save("mobilenet.keras")


def keras_cases(out: str) -> None:
    import keras

    _save_cases(keras.models.load_model("mobilenet.keras").predict_on_batch, 224, Path(out))


def graph_cases(out: str, builders: str) -> None:
    sys.path += [builders, str(Path(__file__).parent.parent)]
    from mobilenet import classifier

    from benchmarks.stock import session_on

    with session_on(classifier()) as session:
        side = session.graph.get_tensor_by_name("input:0").shape[1]
        _save_cases(lambda x: session.run("probabilities:0", {"input:0": x}), side, Path(out))


def _save_cases(predict: Callable[[np.ndarray], np.ndarray], side: int, out: Path) -> None:
    out.mkdir()
    for path in sorted(Path("photos").iterdir()):
        photo = Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        x = np.asarray(photo, np.float32)[np.newaxis] / 255
        np.save(out / f"{path.stem}.input.npy", x)
        np.save(out / f"{path.stem}.output.npy", predict(x))


def make_large() -> None:
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(WIDTH, activation="tanh") for _ in range(LAYERS)]
    keras.Sequential([keras.Input((WIDTH,), name="x"), *layers]).save("large.keras")


def run_large(x_file: str, y_file: str) -> None:
    import keras

    y = keras.models.load_model("large.keras")(np.load(x_file))
    np.testing.assert_allclose(y, np.load(y_file), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
