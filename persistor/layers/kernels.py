"""Compares the weights of a quantised layer with those of the source.

In an 8-bit file, the rounding of a layer's result can hide a small fault in its weights.
"""

import itertools

import numpy as np

from persistor.layers.causes import LayerSymptom, SymptomKind
from persistor.layers.target import mean_square
from persistor.runtimes.file_graph import FileWeights
from persistor.tensors import Arrays

# Rounding to the nearest level adds a variance of 1, in these units. A converter that may round
# either way, to lower the layer's error, adds up to 4.
_MOST_VARIANCE = 5
# Weights that differ by more than this fraction, although the layer's result is right, must be in
# an order that we do not know.
_MOST_DIFFERENCE = 0.35


def changed(weights: FileWeights, kernels: Arrays, variance: float) -> str | None:
    """Returns the nearest of the source's `kernels`, if rounding does not explain the difference.

    `variance` is what rounding adds to each weight. The axes may be in any order, and each channel
    may have its own factor, which a folded batch norm gives it.
    """
    stored = np.squeeze(weights.values)
    remainders = [
        (_remainder(np.moveaxis(stored, axis, 0), np.moveaxis(ordered, axis, 0)), name)
        for name, values in kernels.items()
        if (kernel := np.squeeze(values).astype(np.float32)).ndim > 1
        for ordered in map(kernel.transpose, itertools.permutations(range(kernel.ndim)))
        if ordered.shape == stored.shape
        for axis in (0, -1)
    ]
    remainder, name = min(remainders, default=(0.0, None))
    most = _MOST_DIFFERENCE**2 * mean_square(stored)
    return name if _MOST_VARIANCE * variance < remainder < most else None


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
