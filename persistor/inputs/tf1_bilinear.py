"""TensorFlow 1's `resize_bilinear`, on which TF-slim's models were trained and measured."""

import numpy as np


def resize_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """(height, width, channel) floats: no smoothing, no aligned corners, no half-pixel centres."""
    above, below, down = _neighbours(pixels.shape[0], height)
    left, right, across = _neighbours(pixels.shape[1], width)
    top, bottom = (
        _blend(pixels[np.ix_(rows, left)], pixels[np.ix_(rows, right)], across[:, np.newaxis])
        for rows in (above, below)
    )
    return _blend(top, bottom, down[:, np.newaxis, np.newaxis])


def _neighbours(old_size: int, new_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The old pixels before and after each new one, and the weight of the one after."""
    # In float32, as the kernel works.
    places = np.arange(new_size, dtype=np.float32) * (np.float32(old_size) / np.float32(new_size))
    before, after = (
        np.minimum(whole.astype(np.intp), old_size - 1)
        for whole in (np.floor(places), np.ceil(places))
    )
    return before, after, places - np.floor(places)


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    first = first.astype(np.float32, copy=False)
    return first + (second - first) * weight
