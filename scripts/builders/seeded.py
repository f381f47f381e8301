"""Seeded weights that are the same on every machine."""

import math
from collections.abc import Sequence

import numpy as np


class Weights:
    """Draws from NumPy's PCG64, whose raw stream NumPy promises never to change."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(seed)

    def uniform(self, shape: Sequence[int], low: float, high: float) -> np.ndarray:
        steps = self._bits.random_raw(math.prod(shape)) >> np.uint64(56)
        return (low + (high - low) * (steps + 0.5) / 256).astype(np.float32).reshape(shape)

    def kernel(self, shape: Sequence[int], fan_in: int, gain: float = 1.0) -> np.ndarray:
        """Weights that scale the spread of their input by `gain`."""
        limit = gain * math.sqrt(3 / fan_in)
        return self.uniform(shape, -limit, limit)
