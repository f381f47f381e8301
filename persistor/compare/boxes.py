"""Compares a detector's outputs by IoU, in any order. `detections.py` defines the terms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from persistor.compare import causes, companions, differences, matching
from persistor.compare.detections import (
    DEFAULT_MIN,
    FORMS,
    BoxMatcher,
    Detections,
    Detector,
    box_corners,
    box_rows,
    is_padding,
)
from persistor.compare.differences import widen
from persistor.compare.kinds.values import judge_rows
from persistor.compare.tolerance import Pair, Tolerance, ToleranceFor, UnsuitableError
from persistor.compare.verdicts import (
    failed,
    judge_one,
    why_unsuitable,
    with_bounds,
    worst_by_name,
    wrong_dtype,
)
from persistor.results import Agreement, Cause, TensorResult
from persistor.tensors import Arrays, find_name, is_float

KEYS = ("with", "count", "scores", "above")
MOST_BOXES = 30_000

# Noise can drop a box or two that are near the score threshold, but not all of this many.
_FEWEST_BOXES_OF_GROSS_SAMPLE = 3


def holds_boxes(golden: np.ndarray, tolerance: Tolerance) -> bool:
    """Returns whether a tensor under `compare: iou` is read as boxes, and not as masks."""
    if form := tolerance.option("of"):
        return form in FORMS
    given = dict(tolerance.options).keys()
    if given & {*KEYS, "axis", "threshold"}:
        return bool(given & set(KEYS))
    return is_float(golden.dtype) and golden.ndim <= 3 and golden.shape[-1:] == (4,)


def check_golden(golden: np.ndarray, tolerance: Tolerance) -> None:
    differences.require_real(golden)
    columns = golden.shape[-1] if golden.ndim else 0
    if columns < 4 or (columns > 4 and not tolerance.option("of")):
        raise UnsuitableError(
            "the last axis must have 4 numbers per box. For longer rows that start with a box, "
            "set `of: boxes` in the tolerance"
        )
    if golden.ndim > 1 and golden.shape[-2] > MOST_BOXES:
        raise UnsuitableError(
            f"a sample has over {MOST_BOXES:,} boxes. Use an output with the filtered boxes"
        )
    rows = box_rows(golden)
    corners = box_corners(rows[~is_padding(rows)], tolerance)
    is_inside_out = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if not tolerance.option("of") and is_inside_out.sum() * 2 > len(corners):
        raise UnsuitableError(
            "most rows are not a lower and an upper corner. Set the box format in the tolerance: "
            "`of: xywh`, `of: cxcywh` or `of: boxes`"
        )


def check_outputs(tolerance: Tolerance, names: Sequence[str], outputs: Arrays) -> None:
    leaders = {n: max(outputs[n].ndim - 2, 0) for n in names if _can_lead(outputs[n], tolerance)}
    companions.check_named_outputs(tolerance, leaders, outputs)


def weakness(name: str, outputs: Arrays, tolerance: Tolerance) -> causes.Weakness | None:
    if not holds_boxes(outputs[name], tolerance):
        return None
    golden = Detections(_detector(name, outputs, lambda _: tolerance), outputs)
    has_boxes = (golden.has_area & golden.required).any()
    return None if has_boxes else causes.Weakness(causes.WeaknessKind.NO_BOXES)


def _can_lead(golden: np.ndarray, tolerance: Tolerance) -> bool:
    return holds_boxes(golden, tolerance) and not why_unsuitable(golden, tolerance)


def followers(golden: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """Returns the tolerance for each output that describes boxes, such as scores or a count."""
    found: dict[str, Tolerance] = {}
    for detector in _detectors(golden, tolerance_for):
        found |= detector.followers
        if detector.count:
            found[detector.count] = Tolerance(compare="shape")
    return found


def _detectors(golden: Arrays, tolerance_for: ToleranceFor) -> Iterator[Detector]:
    tolerances = {name: t for name in golden if (t := tolerance_for(name)).compare == "iou"}
    named = {find_name(given, golden) for t in tolerances.values() for given in t.named_outputs}
    taken: set[str] = set()
    # The scores of four boxes look like one box, so the tensor with the most axes leads.
    for name in sorted(tolerances, key=lambda name: (-golden[name].ndim, name in named)):
        if name not in taken and _can_lead(golden[name], tolerances[name]):
            detector = _detector(name, golden, tolerance_for)
            taken.update(detector.names)
            yield detector


def _detector(name: str, golden: Arrays, tolerance_for: ToleranceFor) -> Detector:
    boxes, tolerance = golden[name], tolerance_for(name)
    axis = max(boxes.ndim - 2, 0)
    scores = companions.named_output("scores", tolerance, golden)
    count = companions.named_output("count", tolerance, golden)
    listed = [find_name(given, golden) for given in tolerance.companions] or [
        other
        for other in golden
        if golden[other].shape == boxes.shape[:-1] and tolerance_for(other) == tolerance
    ]
    following = {
        other: _follower_tolerance(golden[other], axis, tolerance_for(other))
        for other in (*listed, scores)
        if other and other != name and boxes.ndim > 1
        if companions.can_follow(golden[other], boxes, axis)
    }
    if count and not companions.can_count(golden[count], boxes, axis):
        count = None
    batch = tolerance.context.batch if tolerance.context else 0
    return Detector(
        name,
        tolerance,
        axis,
        following,
        scores if scores in following else None,
        count,
        is_box_per_sample=boxes.ndim == 2 and 1 < len(boxes) == batch and not count,
        are_bounds_for_boxes=boxes.shape[-1] == 4
        and all(tolerance_for(other) != tolerance for other in following),
    )


def _follower_tolerance(values: np.ndarray, axis: int, tolerance: Tolerance) -> Tolerance:
    """Returns the tolerance for an output that describes boxes: by value unless it is a mask."""
    is_for_boxes = bool(tolerance.named_outputs) or tolerance.option("of") in FORMS
    if tolerance.compare == "iou" and (values.ndim - axis < 3 or is_for_boxes):
        tolerance = tolerance.by_values()
    if tolerance.snr is not None and tolerance.is_by_value and _are_ids(values):
        return replace(tolerance.without_snr(), rtol=0.0, atol=0.0)
    return tolerance


def _are_ids(values: np.ndarray) -> bool:
    """Returns whether `values` are classes. Quantised scores have at most 16 bits."""
    if not is_float(values.dtype):
        return values.dtype.kind in "iu" and values.itemsize >= 4
    return bool((values == np.round(values)).all() and values.any())


def judge_detectors(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, TensorResult]:
    results: list[TensorResult] = []
    for detector in _detectors(golden, tolerance_for):
        if unusable := _unusable(detector, golden, actual, tolerance_for):
            skipped = causes.BoxesNotMatched(next(iter(unusable)))
            results += [failed(n, golden[n], unusable.get(n, skipped)) for n in detector.names]
        else:
            results += _judge(detector, golden, actual)
    return {result.name: result for result in worst_by_name(results)}


def paired_rows(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> Iterator[Pair]:
    """Yields each detector's boxes and followers, with one row for each pair of boxes."""
    for detector in _detectors(golden, tolerance_for):
        if not _unusable(detector, golden, actual, tolerance_for):
            matcher = BoxMatcher.of(detector, golden, actual)
            for pair in matcher.paired(matcher.pair()):
                shape = (len(pair.golden), math.prod(pair.golden.shape[1:]))
                yield Pair(pair.name, pair.golden.reshape(shape), pair.actual.reshape(shape))


def _unusable(
    detector: Detector, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, Cause]:
    return {
        name: cause
        for name in detector.names
        if (cause := _why_unusable(name, detector, golden, actual, tolerance_for(name)))
    }


def _why_unusable(
    name: str, detector: Detector, golden: Arrays, actual: Arrays, tolerance: Tolerance
) -> Cause | None:
    """Returns why the output `name` is missing or has a wrong shape or dtype, or else None."""
    if name not in actual:
        return causes.MissingTensor()
    shape, axis = list(golden[name].shape), detector.axis
    boxes = actual.get(detector.boxes, golden[detector.boxes])
    has_any_rows = name != detector.count and not detector.is_box_per_sample
    if has_any_rows and boxes.ndim == golden[detector.boxes].ndim > 1:
        shape[axis] = boxes.shape[axis]
        if shape[axis] > MOST_BOXES:
            return causes.ImpossibleCount(shape[axis], MOST_BOXES)
    if actual[name].shape != tuple(shape):
        return causes.WrongBoxShape(actual[name].shape, tuple(shape))
    return wrong_dtype(golden[name], actual[name], tolerance)


def _judge(detector: Detector, golden: Arrays, actual: Arrays) -> list[TensorResult]:
    matcher = BoxMatcher.of(detector, golden, actual)
    if not matcher.golden.sample_count:
        return [TensorResult(name, passed=True) for name in detector.names]
    pairs = matcher.pair()
    boxes, *described = matcher.paired(pairs)
    result = _judge_boxes(matcher, pairs)
    if detector.are_bounds_for_boxes:
        result = with_bounds(result, boxes, detector.tolerance)
    results = [result]
    for pair, tolerance in zip(described, detector.followers.values(), strict=True):
        if tolerance.is_by_value and tolerance.reads_values:
            results.append(judge_rows(pair, tolerance, 0, causes.RowOrder.MATCHED_BOXES))
        else:
            results.append(replace(judge_one(pair, tolerance), max_abs=None, max_rel=None))
    if count := detector.count:
        results.append(_judge_count(Pair(count, golden[count], actual[count]), matcher, pairs))
    return results


def _judge_boxes(matcher: BoxMatcher, pairs: matching.Matching) -> TensorResult:
    golden, actual, tolerance = matcher.golden, matcher.actual, matcher.detector.tolerance
    missing, _ = pairs.unpaired(golden.required)
    extra, _ = pairs.flipped().unpaired(actual.required)
    rows, figures = np.flatnonzero(pairs.of_left != matching.UNPAIRED), matcher.figures(pairs)
    partners, ious = pairs.of_left[rows], figures[: len(rows)]
    threshold = tolerance.setting("min", DEFAULT_MIN)
    agreement = differences.threshold_agreement("IoU", "boxes", figures, threshold, tolerance)
    cause = None
    if not agreement.is_enough:
        worst = int(ious.argmin()) if rows.size else None
        cause = causes.WrongBoxes(
            agreement,
            len(missing),
            tuple(map(golden.describe, missing[: causes.MOST_EXAMPLES])),
            len(extra),
            tuple(map(actual.describe, extra[: causes.MOST_EXAMPLES])),
            None
            if worst is None
            else (golden.describe(rows[worst]), actual.describe(partners[worst])),
        )
    wrong = agreement.total - agreement.agreeing
    name = matcher.detector.boxes
    result = TensorResult(name, cause is None, mismatched=wrong, cause=cause, agreement=agreement)
    return differences.unexcused(result, _gross(matcher, rows) if tolerance.mismatch else None)


def _gross(matcher: BoxMatcher, paired: np.ndarray) -> causes.GrossSample | None:
    """Finds a sample with new NaN, or one whose several boxes are all without a partner."""
    golden, actual = matcher.golden, matcher.actual
    if (broken := np.flatnonzero(actual.has_nan() > golden.has_nan())).size:
        return causes.GrossSample(int(broken[0]), is_finite=False)
    required = np.maximum(*(side.by_sample(side.required) for side in (golden, actual)))
    is_lost = (required >= _FEWEST_BOXES_OF_GROSS_SAMPLE) & (golden.by_sample(paired) == 0)
    return causes.GrossSample(int(is_lost.argmax())) if is_lost.any() else None


def _judge_count(pair: Pair, matcher: BoxMatcher, pairs: matching.Matching) -> TensorResult:
    """A count may differ only by boxes that need no partner, or that `mismatch` excuses."""
    expected, got, rows = (
        widen(pair.golden).ravel(),
        widen(pair.actual).ravel(),
        matcher.actual.row_count,
    )
    impossible = got[~np.isin(got, np.arange(rows + 1)) & (got != expected)]
    if impossible.size:
        return failed(pair.name, pair.golden, causes.ImpossibleCount(float(impossible[0]), rows))
    wrong = np.minimum(np.abs(got - expected), matcher.unmatched(pairs)).astype(int)
    total, needed = int(np.maximum(got, expected).sum()), 1 - matcher.detector.tolerance.mismatch
    agreement = Agreement("the count", "boxes", total - int(wrong.sum()), total, needed)
    cause = None
    if not agreement.is_enough:
        first = int(np.flatnonzero(wrong)[0])
        cause = causes.WrongCount(first, int(expected[first]), int(got[first]))
    return TensorResult(
        pair.name, cause is None, mismatched=int(wrong.sum()), cause=cause, agreement=agreement
    )
