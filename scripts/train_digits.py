"""Trains scripts/models/digits.keras on scikit-learn's handwritten digits.

Training rounds differently on each CPU, so the result is committed and not made on the fly.
"""

from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

MODEL = Path(__file__).parent / "models" / "digits.keras"
HELD_OUT = 297


def digits() -> tuple[np.ndarray, np.ndarray]:
    data = load_digits()
    return (data.images[..., np.newaxis] / 16).astype(np.float32), data.target


def build() -> keras.Model:
    pixels = keras.Input((8, 8, 1), name="pixels")
    x = keras.layers.Conv2D(16, 3, padding="same", use_bias=False, name="conv")(pixels)
    x = keras.layers.BatchNormalization(momentum=0.9, name="norm")(x)
    x = keras.layers.ReLU(name="relu")(x)
    x = keras.layers.MaxPooling2D(name="pool")(x)
    x = keras.layers.Flatten(name="flatten")(x)
    x = keras.layers.Dropout(0.3, name="dropout")(x)
    x = keras.layers.Dense(32, activation="tanh", name="hidden")(x)
    probabilities = keras.layers.Dense(10, activation="softmax", name="probabilities")(x)
    return keras.Model(pixels, probabilities, name="digits")


def main() -> None:
    keras.utils.set_random_seed(0)
    images, labels = digits()
    trained = build()
    trained.compile("adam", "sparse_categorical_crossentropy")
    trained.fit(images[:-HELD_OUT], labels[:-HELD_OUT], epochs=40, verbose=0)
    model = build()  # A copy without the optimiser's state, which is two thirds of the file.
    model.set_weights(trained.get_weights())
    model.save(MODEL)
    guesses = np.argmax(model(images[-HELD_OUT:]), axis=1)
    print(f"{np.sum(guesses == labels[-HELD_OUT:])} of {HELD_OUT} held-out digits right")


if __name__ == "__main__":
    main()
