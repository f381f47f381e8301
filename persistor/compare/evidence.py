"""Histograms and pictures of how a failed tensor differs from its golden."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from PIL import Image

from persistor.compare import pictures
from persistor.compare.differences import absolute_error, blocks
from persistor.results import Evidence, TensorResult
from persistor.tensors import Arrays, is_float

_TENSORS_WITH_EVIDENCE = 4
_PICTURE_SIDE = 192
_LOWEST_DECADE, _HIGHEST_DECADE = -9, 3


def add_evidence(
    tensors: Iterable[TensorResult], golden: Arrays, actual: Arrays
) -> tuple[TensorResult, ...]:
    """The same verdicts, the first failed ones with evidence."""
    results = list(tensors)
    comparable = [
        (position, golden[tensor.name], actual[tensor.name])
        for position, tensor in enumerate(results)
        if not tensor.passed and tensor.max_abs is not None and tensor.name in actual
        if not (tensor.agreement and tensor.agreement.unit == "boxes")  # They have another order.
    ]
    for position, expected, got in comparable[:_TENSORS_WITH_EVIDENCE]:
        evidence = Evidence(_histogram(expected, got), _pictures(expected, got))
        results[position] = replace(results[position], evidence=evidence)
    return tuple(results)


def _histogram(golden: np.ndarray, actual: np.ndarray) -> tuple[tuple[str, int], ...]:
    powers = [10.0**decade for decade in range(_LOWEST_DECADE, _HIGHEST_DECADE + 1)]
    edges = [0.0, *powers, np.finfo(np.float64).max]
    labels = ["0", *(f"≤ {power:g}" for power in powers), f"> {powers[-1]:g}", "not finite"]
    counts = np.zeros(len(labels), np.int64)
    for expected, got in blocks(golden, actual):
        bins = np.searchsorted(edges, absolute_error(expected, got))
        counts += np.bincount(bins, minlength=len(labels))
    used = np.flatnonzero(counts[1:]) + 1
    shown = [0, *range(used[0], used[-1] + 1)] if used.size else [0]
    return tuple((labels[index], int(counts[index])) for index in shown)


def _pictures(golden: np.ndarray, actual: np.ndarray) -> tuple[tuple[str, bytes], ...]:
    expected, got = pictures.picture_planes(golden), pictures.picture_planes(actual)
    if expected is None or got is None:
        return ()
    sample = int(
        np.argmax([absolute_error(*pair).max() for pair in zip(expected, got, strict=True)])
    )
    planes = (expected[sample], got[sample])
    if pictures.is_mask(expected) and not is_float(got.dtype):
        colours = [pictures.mask_colours(plane[..., 0]) for plane in planes]
        error = np.any(planes[0] != planes[1], axis=-1).astype(np.float64)
    else:
        low, high = pictures.value_range(planes[0])
        colours = [pictures.image_colours(plane, low, high) for plane in planes]
        error = absolute_error(*planes).max(axis=-1)
    return (
        ("expected", _thumbnail(colours[0])),
        ("actual", _thumbnail(colours[1])),
        ("difference", _thumbnail(_heat(error))),
    )


def _heat(error: np.ndarray) -> np.ndarray:
    # Shrunk by the maximum, so that a single wrong pixel stays visible.
    step = -(-max(error.shape) // _PICTURE_SIDE)
    for axis in (0, 1):
        error = np.maximum.reduceat(error, np.arange(0, error.shape[axis], step), axis)
    largest = np.max(error, where=np.isfinite(error), initial=0.0) or 1.0
    level = np.sqrt(np.minimum(error, largest) / largest)
    return (np.dstack([level**0.5, level**2, level**4 * 0.3]) * 255).astype(np.uint8)


def _thumbnail(colours: np.ndarray) -> bytes:
    image = Image.fromarray(np.ascontiguousarray(colours))
    ratio = _PICTURE_SIDE / max(image.size)
    size = (max(1, round(image.width * ratio)), max(1, round(image.height * ratio)))
    return pictures.png_bytes(image.resize(size, Image.Resampling.NEAREST))
