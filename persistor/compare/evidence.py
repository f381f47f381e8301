"""Makes the points, histograms and pictures that show how a tensor differs from its golden."""

import colorsys
import io
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from PIL import Image

from persistor.compare.causes import RowOrder, WrongRows
from persistor.compare.differences import absolute_error, blocks, widen
from persistor.results import Evidence, TensorResult
from persistor.tensors import STRING, Arrays, is_float

_TENSORS_WITH_PICTURES, _TENSORS_WITH_POINTS = 4, 12
_MOST_POINTS, _WORST_POINTS = 400, 20
_LOWEST_DECADE, _HIGHEST_DECADE = -9, 3
_SMALLEST_SIDE, _PICTURE_SIDE = 8, 192
_GOLDEN_ANGLE = 0.618034
# Class 0, the background, is black. Neighbouring class ids get hues that are far apart.
PALETTE = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(i * _GOLDEN_ANGLE % 1, 0.85, 255) for i in range(255))],
    np.uint8,
)


def add_evidence(
    tensors: Iterable[TensorResult], golden: Arrays, actual: Arrays
) -> tuple[TensorResult, ...]:
    """Returns `tensors` with points to plot. The first few that failed also get pictures."""
    results = list(tensors)
    comparable = [
        (position, golden[tensor.name], actual[tensor.name])
        for position, tensor in enumerate(results)
        if tensor.max_abs is not None and tensor.name in golden and tensor.name in actual
        if golden[tensor.name].shape == actual[tensor.name].shape and not _follows_boxes(tensor)
    ]
    comparable.sort(key=lambda item: results[item[0]].passed)
    for rank, (position, expected, got) in enumerate(comparable[:_TENSORS_WITH_POINTS]):
        evidence = Evidence(points=_points(expected, got))
        if rank < _TENSORS_WITH_PICTURES and not results[position].passed:
            evidence = Evidence(
                _histogram(expected, got), _pictures(expected, got), evidence.points
            )
        results[position] = replace(results[position], evidence=evidence)
    return tuple(results)


def pooled_evidence(tensors: Iterable[TensorResult]) -> Evidence | None:
    """Returns the points of one output over all its cases or runs, if any of them has points."""
    points = [point for tensor in tensors if tensor.evidence for point in tensor.evidence.points]
    return Evidence(points=_points(*np.array(points).T)) if points else None


def _points(golden: np.ndarray, actual: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Chooses pairs of values at random, and adds those that differ most. Complex gives two."""
    if STRING in (golden.dtype, actual.dtype):
        return ()
    random, chosen = np.random.default_rng(0), [np.empty((0, 2))]
    for block in blocks(golden, actual):
        pairs = np.stack([widen(side).ravel() for side in block], axis=1)
        pairs = np.concatenate([pairs.real, pairs.imag]) if pairs.dtype.kind == "c" else pairs
        # The plot could not compute the width of a range that ends near the largest float64.
        pairs = pairs[(np.abs(pairs) < 1e300).all(axis=1)].astype(np.float64)
        chosen.append(_thinned(pairs, random))
    return tuple(map(tuple, _thinned(np.concatenate(chosen), random).tolist()))


def _thinned(pairs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if len(pairs) <= _MOST_POINTS:
        return pairs
    worst = np.argpartition(np.abs(pairs[:, 0] - pairs[:, 1]), -_WORST_POINTS)[-_WORST_POINTS:]
    others = random.choice(len(pairs), _MOST_POINTS - _WORST_POINTS, replace=False)
    return pairs[np.union1d(worst, others)]


def _follows_boxes(tensor: TensorResult) -> bool:
    """Returns whether the rows were reordered to match boxes. A picture would then mislead."""
    return isinstance(tensor.cause, WrongRows) and tensor.cause.order is RowOrder.MATCHED_BOXES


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
    expected, got = picture_planes(golden), picture_planes(actual)
    if expected is None or got is None:
        return ()
    sample = int(
        np.argmax([absolute_error(*pair).max() for pair in zip(expected, got, strict=True)])
    )
    planes = (expected[sample], got[sample])
    if is_mask(expected) and not is_float(got.dtype):
        colours = [mask_colours(plane[..., 0]) for plane in planes]
        error = np.any(planes[0] != planes[1], axis=-1).astype(np.float64)
    else:
        low, high = value_range(planes[0])
        colours = [image_colours(plane, low, high) for plane in planes]
        error = absolute_error(*planes).max(axis=-1)
    return (
        ("expected", _thumbnail(colours[0])),
        ("actual", _thumbnail(colours[1])),
        ("difference", _thumbnail(_heat_map(error))),
    )


def _heat_map(error: np.ndarray) -> np.ndarray:
    # Each area keeps its largest error, so that a single wrong pixel stays visible.
    step = -(-max(error.shape) // _PICTURE_SIDE)
    for axis in (0, 1):
        error = np.maximum.reduceat(error, np.arange(0, error.shape[axis], step), axis)
    largest = np.max(error, where=np.isfinite(error), initial=0.0) or 1.0
    level = np.sqrt(np.minimum(error, largest) / largest)
    return np.asarray(np.dstack([level**0.5, level**2, level**4 * 0.3]) * 255, np.uint8)


def _thumbnail(colours: np.ndarray) -> bytes:
    image = Image.fromarray(np.ascontiguousarray(colours))
    ratio = _PICTURE_SIDE / max(image.size)
    size = (max(1, round(image.width * ratio)), max(1, round(image.height * ratio)))
    return png_bytes(image.resize(size, Image.Resampling.NEAREST))


def picture_planes(array: np.ndarray) -> np.ndarray | None:
    """Returns `array` as (samples, height, width, channels), or None if it is not image-like."""
    if array.dtype == STRING or array.dtype.kind == "c" or array.size == 0:
        return None
    if array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4)):
        array = array[np.newaxis]
    if array.ndim == 3:
        array = array[..., np.newaxis]
    elif array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[-1] > 4:
        array = array.transpose(0, 2, 3, 1)
    return array if array.ndim == 4 and min(array.shape[1:3]) >= _SMALLEST_SIDE else None


def is_mask(planes: np.ndarray) -> bool:
    if is_float(planes.dtype) or planes.shape[-1] != 1:
        return False
    return planes.dtype != np.uint8 or int(planes.max()) < 64  # Larger values are a grey image.


def mask_colours(labels: np.ndarray) -> np.ndarray:
    ids = labels.astype(np.int64)
    return PALETTE[np.where(ids == 0, 0, (ids - 1) % 255 + 1)]


def value_range(*arrays: np.ndarray) -> tuple[float, float]:
    if all(array.dtype == np.uint8 for array in arrays):
        return 0.0, 255.0
    values = np.concatenate([widen(array).ravel() for array in arrays])
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def image_colours(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    """Converts `plane` to RGB. Unless it has 3 or 4 channels, their mean is drawn in grey."""
    with np.errstate(all="ignore"):
        values = widen(plane)
        values = values[..., :3] if plane.shape[-1] in (3, 4) else values.mean(-1, keepdims=True)
        scaled = np.nan_to_num((values - low) / ((high - low) or 1.0) * 255)
    return np.broadcast_to(scaled.round().clip(0, 255).astype(np.uint8), (*plane.shape[:2], 3))


def png_bytes(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
