"""`compare: iou` requires the intersection over union of each mask or box to reach `min`.

This module decides whether a tensor holds masks or boxes, and compares masks. A mask's score is
the mean IoU over the classes in the golden or actual mask. `boxes.py` compares boxes.
"""

import math

import numpy as np

from persistor.compare import boxes, differences
from persistor.compare import tolerance as options
from persistor.compare.causes import GrossSample, LowMaskIou, MaskEncoding, Weakness, WeaknessKind
from persistor.compare.detections import DEFAULT_MIN, FORMS
from persistor.compare.differences import blocks, widen
from persistor.compare.tolerance import Comparison, Pair, Tolerance, UnsuitableError
from persistor.errors import UsageError
from persistor.results import TensorResult
from persistor.tensors import is_float

_MASK_FORMS = LABELS, PROBABILITIES, SCORES = ("labels", "probabilities", "scores")
_FORMS_OF_KEYS: dict[str, tuple[str, ...]] = {
    "axis": (SCORES,),
    "threshold": (PROBABILITIES,),
    **dict.fromkeys(boxes.KEYS, FORMS),
}
# Quantised probabilities add up to 1 only roughly.
_SUM_ERROR = 0.02
_LARGEST_DIRECT_LABEL = 1 << 16
# Noise can erase a small object from a mask, but not one that covers this share of the pixels.
_LARGE_OBJECT = 0.1


def _encoding(golden: np.ndarray, tolerance: Tolerance) -> MaskEncoding:
    """Returns how to read the mask `golden`. Raises UnsuitableError if it is not a mask."""
    if golden.dtype != np.bool_:
        differences.require_real(golden)
    if golden.ndim == 0 or golden.size == 1:
        raise UnsuitableError("the output is a single value, not a mask or boxes")
    form = tolerance.setting("of", "") or _guess_form(golden, tolerance)
    if form != SCORES:
        return MaskEncoding(form, threshold=tolerance.setting("threshold", MaskEncoding.threshold))
    is_given = tolerance.option("axis") is not None
    axis = tolerance.setting("axis", 0) if is_given else _guess_class_axis(golden)
    differences.require_axis(golden, axis)
    if golden.shape[axis] < 2:
        raise UnsuitableError(f"axis {axis} has under 2 classes. Fix the tolerance's `axis`")
    return MaskEncoding(form, axis)


def _guess_form(golden: np.ndarray, tolerance: Tolerance) -> str:
    if tolerance.option("axis") is not None:
        return SCORES
    if tolerance.option("threshold") is not None:
        return PROBABILITIES
    if not is_float(golden.dtype):
        return LABELS
    if golden.ndim > 2 and golden.shape[-1] > 1:
        has_channels = golden.ndim > 3 and golden.shape[1] > 1
        with np.errstate(all="ignore"):
            if has_channels or np.all(np.abs(golden.sum(-1, np.float64) - 1) < _SUM_ERROR):
                return SCORES
    is_share = is_whole = True
    for (block,) in blocks(golden):
        known = widen(block[block == block])
        is_share &= bool(np.all((known >= 0) & (known <= 1)))
        is_whole &= bool(np.all(known == known.round()))
    if is_share or is_whole:
        return PROBABILITIES if is_share else LABELS
    raise UnsuitableError(
        "the output's values are neither labels nor probabilities. In its tolerance, set "
        "`threshold` (0 for logits), or set `axis` to the class axis"
    )


def _guess_class_axis(golden: np.ndarray) -> int:
    """Returns -1, or 1 if the shape looks channels-first. Raises UnsuitableError if unclear."""
    if golden.ndim < 4:
        return -1
    first, middle, last = golden.shape[1], golden.shape[-2], golden.shape[-1]
    if last <= first or first in (1, middle):
        return -1
    if middle == last:
        return 1
    raise UnsuitableError("the class axis is unclear. Set `axis: 1` or `axis: -1` in the tolerance")


def _labels(values: np.ndarray, encoding: MaskEncoding) -> np.ndarray:
    """Returns the class of each pixel, in an array of shape (masks, pixels)."""
    if encoding.form == PROBABILITIES:
        return _by_mask(widen(values) > encoding.threshold)
    return _by_mask(values.argmax(encoding.axis) if encoding.form == SCORES else values)


def _nan_pixels(values: np.ndarray, encoding: MaskEncoding) -> np.ndarray:
    is_nan = values != values
    return _by_mask(is_nan.any(encoding.axis) if encoding.form == SCORES else is_nan)


def _by_mask(pixels: np.ndarray) -> np.ndarray:
    is_batch = pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[-1] > 1)
    if not is_batch:
        return pixels.reshape(min(pixels.size, 1), pixels.size)
    return pixels.reshape(len(pixels) if pixels.size else 0, math.prod(pixels.shape[1:]))


def _without_nan(mask: np.ndarray) -> np.ndarray:
    """Replaces NaN with infinity, so that all NaN pixels count as one label."""
    return np.nan_to_num(widen(mask), nan=np.inf) if is_float(mask.dtype) else mask


def _class_numbers(golden: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a list of labels, and both masks as indices into that list."""
    if golden.dtype.kind in "biu" and actual.dtype.kind in "biu":
        low = min(int(golden.min()), int(actual.min()))
        high = max(int(golden.max()), int(actual.max()))
        if low >= 0 and high < _LARGEST_DIRECT_LABEL:
            return np.arange(high + 1), np.stack([golden.astype(np.intp), actual.astype(np.intp)])
    # Python's numbers compare exactly, whatever the two dtypes are.
    sides = [np.unique(_without_nan(side), return_inverse=True) for side in (golden, actual)]
    labels = sorted({label for found, _ in sides for label in found.tolist()})
    numbers = {label: number for number, label in enumerate(labels)}
    indices = [np.array([numbers[x] for x in found.tolist()])[places] for found, places in sides]
    return np.array(labels, object), np.stack(indices)


def _class_ious(golden: np.ndarray, actual: np.ndarray) -> dict[float, float]:
    """Returns the IoU of each class that occurs in either of two flat masks."""
    labels, (expected, got) = _class_numbers(golden, actual)
    both = np.bincount(expected[expected == got], minlength=len(labels))
    either = sum(np.bincount(side, minlength=len(labels)) for side in (expected, got)) - both
    present = either > 0
    return dict(zip(labels[present].tolist(), both[present] / either[present], strict=True))


def _judge_masks(pair: Pair, tolerance: Tolerance) -> TensorResult:
    encoding = _encoding(pair.golden, tolerance)
    golden, actual = _labels(pair.golden, encoding), _labels(pair.actual, encoding)
    nans_differ = (_nan_pixels(pair.golden, encoding) != _nan_pixels(pair.actual, encoding)).any(1)
    by_class = map(_class_ious, golden, actual)
    ious = np.array([math.fsum(classes.values()) / len(classes) for classes in by_class])
    ious[nans_differ] = 0.0
    threshold = tolerance.setting("min", DEFAULT_MIN)
    agreement = differences.threshold_agreement("mean IoU", "masks", ious, threshold, tolerance)
    cause = None
    if not agreement.is_enough:
        worst = int(np.argmin(ious))
        classes = _class_ious(golden[worst], actual[worst]).items()
        worst_class = None if nans_differ[worst] else min(classes, key=lambda item: item[1])
        has_four_columns = pair.golden.shape[-1] == 4 and pair.golden.dtype != np.bool_
        may_be_boxes = encoding.form == LABELS and has_four_columns
        cause = LowMaskIou(agreement, worst, worst_class, encoding, may_be_boxes)
    gross = (
        GrossSample(mask, not nans_differ[mask])
        for mask in np.flatnonzero(~differences.reaches(ious, threshold)).tolist()
        if nans_differ[mask] or _is_lost(golden[mask], actual[mask])
    )
    return differences.agreement_result(pair, agreement, cause, next(gross, None))


def _is_lost(golden: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether most pixels of a mask are wrong, or a large object has vanished."""
    wrong = np.mean(_without_nan(golden) != _without_nan(actual))
    return bool(wrong > (_LARGE_OBJECT if (actual == actual[0]).all() else 0.5))


def _weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    if boxes.holds_boxes(values, tolerance):
        return None
    encoding, threshold = _encoding(values, tolerance), tolerance.setting("min", DEFAULT_MIN)
    masks = map(_without_nan, _labels(values, encoding))
    counts = (np.unique(mask, return_counts=True)[1] for mask in masks)
    # A mask that is all one class scores that class's share of the pixels, and 0 for the others.
    best = np.array([count.max() / count.sum() / len(count) for count in counts])
    if np.mean(~differences.reaches(best, threshold)) > tolerance.mismatch:
        return None
    return Weakness(WeaknessKind.ONE_CLASS_REACHES_IOU, limit=threshold, constant=encoding)


def _check_golden(values: np.ndarray, tolerance: Tolerance) -> None:
    (boxes.check_golden if boxes.holds_boxes(values, tolerance) else _encoding)(values, tolerance)


def _check_options(tolerance: Tolerance) -> None:
    forms = {key: _FORMS_OF_KEYS[key] for key, _ in tolerance.options if key in _FORMS_OF_KEYS}
    form = tolerance.option("of")
    for key, fitting in forms.items():
        if form and form not in fitting:
            raise UsageError(f"the option `{key}` cannot be used with `of: {form}`. Remove one.")
        if other := next((other for other in forms if forms[other] != fitting), None):
            raise UsageError(
                f"the option `{key}` is for {fitting[0]}, but the option `{other}` is for "
                f"{forms[other][0]}. Remove one of them from the tolerance."
            )
    if ("scores" in forms) != ("above" in forms):
        raise UsageError("the options `scores` and `above` go together. Set both in the tolerance.")


COMPARISON = Comparison(
    _judge_masks,
    options={
        "min": options.read_min,
        "of": options.one_of(*_MASK_FORMS, *FORMS),
        "axis": options.read_axis,
        "threshold": options.read_number,
        "with": options.read_names,
        "count": options.read_name,
        "scores": options.read_name,
        "above": options.read_number,
    },
    is_by_value=False,
    check_options=_check_options,
    check_golden=_check_golden,
    check_outputs=boxes.check_outputs,
    weakness=_weakness,
    weakness_among=boxes.weakness,
    pairs=boxes.paired_rows,
    judge_together=boxes.judge_detectors,
    followers=boxes.followers,
)
