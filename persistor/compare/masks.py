"""Segmentation masks: from labels, probabilities or class scores to the mean IoU of each."""

import math
from dataclasses import dataclass

import numpy as np

from persistor.compare import samples
from persistor.compare.agreement import (
    each_reaching,
    figure_text,
    reaches,
    verdict_of,
    with_distance,
)
from persistor.compare.comparison import Pair
from persistor.compare.differences import blocks, widen
from persistor.compare.tolerance import Tolerance
from persistor.results import TensorResult
from persistor.tensors import is_float

FORMS = LABELS, PROBABILITIES, SCORES = ("labels", "probabilities", "scores")
DEFAULT_MIN = 0.99

_DEFAULT_THRESHOLD = 0.5
_SUM_ERROR = 0.02
_MOST_COUNTED_DIRECTLY = 1 << 16


class UnreadableError(Exception):
    """Says why a tensor cannot be taken for masks."""


@dataclass(frozen=True)
class Reading:
    """How a tensor gives each pixel's class. The golden decides it, for both sides."""

    form: str
    axis: int = -1
    threshold: float = _DEFAULT_THRESHOLD

    def masks(self, values: np.ndarray) -> np.ndarray:
        """(mask, pixel)."""
        if self.form == PROBABILITIES:
            return self._by_mask(widen(values) > self.threshold)
        if self.form == SCORES:
            return self._by_mask(values.argmax(self.axis))
        return self._by_mask(values)

    def nans(self, values: np.ndarray) -> np.ndarray:
        is_nan = values != values
        return self._by_mask(is_nan.any(self.axis) if self.form == SCORES else is_nan)

    def _by_mask(self, pixels: np.ndarray) -> np.ndarray:
        is_batch = pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[-1] > 1)
        if not is_batch:
            return pixels.reshape(min(pixels.size, 1), pixels.size)
        return pixels.reshape(len(pixels) if pixels.size else 0, math.prod(pixels.shape[1:]))

    def __str__(self) -> str:
        if self.form == SCORES:
            return f"scores along axis {self.axis}"
        return f"1 above {self.threshold:g} and 0 elsewhere" if self.form != LABELS else self.form


def reading_of(golden: np.ndarray, tolerance: Tolerance) -> Reading:
    if not (samples.is_real(golden.dtype) or golden.dtype == np.bool_):
        raise UnreadableError(samples.dtype_misfit(golden))
    if golden.ndim == 0 or golden.size == 1:
        raise UnreadableError("it is a single value")
    form = tolerance.setting("of", "") or _evident_form(golden, tolerance)
    if form != SCORES:
        return Reading(form, threshold=tolerance.setting("threshold", _DEFAULT_THRESHOLD))
    axis = (
        _evident_axis(golden) if tolerance.option("axis") is None else tolerance.setting("axis", 0)
    )
    if fault := samples.axis_misfit(golden, axis):
        raise UnreadableError(fault)
    if golden.shape[axis] < 2:
        raise UnreadableError(f"axis {axis} holds fewer than 2 classes. Name the classes' `axis`")
    return Reading(form, axis)


def _evident_form(golden: np.ndarray, tolerance: Tolerance) -> str:
    if tolerance.option("axis") is not None:
        return SCORES
    if tolerance.option("threshold") is not None:
        return PROBABILITIES
    if not is_float(golden.dtype):
        return LABELS
    if golden.ndim > 3 and golden.shape[-1] > 1 and (golden.shape[1] > 1 or _sums_to_one(golden)):
        return SCORES
    if golden.ndim == 3 and golden.shape[-1] > 1 and _sums_to_one(golden):
        return SCORES
    is_share = is_whole = True
    for (block,) in blocks(golden):
        known = widen(block[block == block])
        is_share &= bool(np.all((known >= 0) & (known <= 1)))
        is_whole &= bool(np.all(known == known.round()))
    if is_share or is_whole:
        return PROBABILITIES if is_share else LABELS
    raise UnreadableError(
        "its values are neither labels nor probabilities. Give a `threshold` (0 for logits), "
        "or the classes' `axis`"
    )


def _sums_to_one(golden: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.all(np.abs(golden.sum(axis=-1, dtype=np.float64) - 1) < _SUM_ERROR))


def _evident_axis(golden: np.ndarray) -> int:
    """The last, unless the shape could be channels-first."""
    if golden.ndim < 4:
        return -1
    first, middle, last = golden.shape[1], golden.shape[-2], golden.shape[-1]
    if last <= first or first in (1, middle):
        return -1
    if middle == last:
        return 1
    raise UnreadableError("its classes may be on axis 1 or on the last. Name their `axis`")


def _class_numbers(golden: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur, and both masks as indices into them."""
    if golden.dtype.kind in "biu" and actual.dtype.kind in "biu":
        low = min(int(golden.min()), int(actual.min()))
        high = max(int(golden.max()), int(actual.max()))
        if low >= 0 and high < _MOST_COUNTED_DIRECTLY:
            return np.arange(high + 1), np.stack([golden.astype(np.intp), actual.astype(np.intp)])
    # Python's numbers compare exactly, whatever the two dtypes are.
    sides = [np.unique(_plain(side), return_inverse=True) for side in (golden, actual)]
    labels = sorted({label for found, _ in sides for label in found.tolist()})
    numbers = {label: number for number, label in enumerate(labels)}
    indices = [np.array([numbers[x] for x in found.tolist()])[places] for found, places in sides]
    return np.array(labels, object), np.stack(indices)


def _plain(mask: np.ndarray) -> np.ndarray:
    """NaN would not equal itself."""
    return np.nan_to_num(widen(mask), nan=np.inf) if is_float(mask.dtype) else mask


def class_ious(golden: np.ndarray, actual: np.ndarray) -> dict[float, float]:
    """For each class that either flat mask has."""
    labels, (expected, got) = _class_numbers(golden, actual)
    both = np.bincount(expected[expected == got], minlength=len(labels))
    either = sum(np.bincount(side, minlength=len(labels)) for side in (expected, got)) - both
    present = either > 0
    return dict(zip(labels[present].tolist(), both[present] / either[present], strict=True))


def _mean_iou(golden: np.ndarray, actual: np.ndarray) -> float:
    ious = class_ious(golden, actual)
    return math.fsum(ious.values()) / len(ious)


def judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    reading = reading_of(pair.golden, tolerance)
    golden, actual = reading.masks(pair.golden), reading.masks(pair.actual)
    has_other_nans = (reading.nans(pair.golden) != reading.nans(pair.actual)).any(axis=1)
    ious = np.array([_mean_iou(*masks) for masks in zip(golden, actual, strict=True)])
    ious[has_other_nans] = 0.0
    threshold = tolerance.setting("min", DEFAULT_MIN)
    agreement = each_reaching("mean IoU", "masks", ious, threshold, tolerance)
    details = ""
    if not agreement.is_enough:
        worst = int(np.argmin(ious))
        fault = "has NaN on one side alone"
        if not has_other_nans[worst]:
            label, iou = min(class_ious(golden[worst], actual[worst]).items(), key=lambda c: c[1])
            fault = f"is worst in class {label}, at {figure_text(iou)}"
        details = f"Mask {worst} {fault}.{_how_it_was_read(pair.golden, reading)}"
    return with_distance(verdict_of(pair.name, agreement, details), pair)


def _how_it_was_read(golden: np.ndarray, reading: Reading) -> str:
    if reading.form != LABELS:
        return f" The values were read as {reading}."
    could_be_boxes = golden.shape[-1] == 4 and golden.dtype != np.bool_
    return " The values were read as labels; boxes need `of: boxes`." if could_be_boxes else ""


def weakness(values: np.ndarray, tolerance: Tolerance) -> str | None:
    """Of a mask that is all one class, the best mean IoU is that class's share of the pixels,
    divided by the number of classes."""
    reading, threshold = reading_of(values, tolerance), tolerance.setting("min", DEFAULT_MIN)
    counts = (np.unique(_plain(mask), return_counts=True)[1] for mask in reading.masks(values))
    best = np.array([count.max() / count.sum() / len(count) for count in counts])
    if np.mean(~reaches(best, threshold)) > tolerance.mismatch:
        return None
    return (
        f"read as {reading}, a mask of one class would reach a mean IoU of {threshold}. "
        "Choose inputs that show several classes, or raise min."
    )
