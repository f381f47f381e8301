"""Compares the weights of a quantised layer with those of the source.

In an 8-bit file, the rounding of a layer's result can hide a small fault in its weights.
"""

import itertools

import numpy as np

from persistor.layers.causes import LayerSymptom, SymptomKind
from persistor.layers.target import mean_square
from persistor.runtimes.file_graph import FileWeights

# Rounding to the nearest level adds a variance of 1, in these units. A converter that may round
# either way, to lower the layer's error, adds up to 4.
_MOST_VARIANCE = 5
# Weights that differ by more than this fraction, although the layer's result is right, must be in
# an order that we do not know.
_MOST_DIFFERENCE = 0.35


def differs(weights: FileWeights, kernel: np.ndarray, variance: float) -> bool:
    """Returns whether `weights` differ from the source's `kernel` by more than rounding.

    `variance` is what rounding adds to each weight. The axes may be in any order, and each channel
    may have its own factor, which a folded batch norm gives it.
    """
    stored, kernel = np.squeeze(weights.values), np.squeeze(kernel).astype(np.float32)
    orders = map(kernel.transpose, itertools.permutations(range(kernel.ndim)))
    remainders = [
        _remainder(np.moveaxis(stored, axis, 0), np.moveaxis(ordered, axis, 0))
        for ordered in orders
        if ordered.shape == stored.shape and stored.ndim > 1
        for axis in (0, -1)
    ]
    most = _MOST_DIFFERENCE**2 * mean_square(stored)
    return _MOST_VARIANCE * variance < min(remainders, default=0.0) < most


def _remainder(stored: np.ndarray, kernel: np.ndarray) -> float:
    """Returns the mean squared difference, after each row of `kernel` gets its best factor."""
    stored, kernel = (side.reshape(len(side), -1) for side in (stored, kernel))
    # Without its mean, a row does not depend on a zero point that the file keeps elsewhere.
    stored, kernel = (side - side.mean(axis=1, keepdims=True) for side in (stored, kernel))
    powers = np.einsum("ij,ij->i", kernel, kernel)
    factors = np.einsum("ij,ij->i", stored, kernel) / np.where(powers, powers, 1)
    return mean_square(stored - factors[:, np.newaxis] * kernel)


def weights_symptom(weights: FileWeights) -> LayerSymptom:
    """Says what is wrong with `weights`, which are known to differ from the source's."""
    count = weights.few_levels()
    return SymptomKind.FEW_BITS.of(count) if count else SymptomKind.OTHER_WEIGHTS.of()
