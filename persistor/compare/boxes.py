"""Compares a detector's boxes by IoU, in any order.

A *detector* is a tensor of boxes with its *followers*, the outputs that describe each box, such as
scores and classes. Golden and actual boxes are paired one to one, and the followers are compared in
the order of those pairs. A box is *required* if it needs a partner, which is every box unless the
tolerance has `scores` and `above`. A box that is not required may still be another box's partner.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import causes, companions, differences, matching
from persistor.compare.differences import absolute_error, allowed_errors, reaches, widen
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

FORMS = CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = ("boxes", "xywh", "cxcywh")
KEYS = ("with", "count", "scores", "above")
DEFAULT_MIN = 0.99
MOST_BOXES = 30_000

# Boxes with this IoU are taken to be the same box, without looking for a better partner.
_SAME_BOX = 0.999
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
    rows = _rows(golden)
    corners = _corners(rows[~_is_padding(rows)], tolerance)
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
    golden = _Detections(_detector(name, outputs, lambda _: tolerance), outputs)
    has_boxes = (golden.has_area & golden.required).any()
    return None if has_boxes else causes.Weakness(causes.WeaknessKind.NO_BOXES)


def _can_lead(golden: np.ndarray, tolerance: Tolerance) -> bool:
    return holds_boxes(golden, tolerance) and not why_unsuitable(golden, tolerance)


def _rows(boxes: np.ndarray) -> np.ndarray:
    table = np.atleast_2d(boxes)
    return companions.as_rows(table, table.ndim - 2)


def _is_padding(rows: np.ndarray) -> np.ndarray:
    numbers = widen(rows[..., :4])
    return np.asarray((numbers == 0).all(axis=-1) | (numbers == -1).all(axis=-1))


def _corners(rows: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    place, size = widen(rows[..., :2]), widen(rows[..., 2:4])
    if (form := tolerance.setting("of", CORNERS)) == CORNERS:
        return np.concatenate([place, size], axis=-1)
    with np.errstate(all="ignore"):
        low = place - size / 2 if form == CENTRE_AND_SIZE else place
        return np.concatenate([low, low + size], axis=-1)


def _ious(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the IoU of boxes given as corners on the last axis. A box without area gets 0."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        sides = np.maximum(high - low, 0.0)
        return np.asarray(sides[..., 0] * sides[..., 1])

    lows, highs = (one[..., :2], other[..., :2]), (one[..., 2:], other[..., 2:])
    with np.errstate(all="ignore"):
        both = area(np.maximum(*lows), np.minimum(*highs))
        ious = both / (area(lows[0], highs[0]) + area(lows[1], highs[1]) - both)
    return np.where(np.isfinite(ious), ious, 0.0)


def _has_area(corners: np.ndarray) -> np.ndarray:
    return _ious(corners, corners) > 0


@dataclass(frozen=True)
class _Detector:
    """The names of one detector's outputs, with their tolerances."""

    boxes: str
    tolerance: Tolerance
    axis: int
    followers: dict[str, Tolerance]
    scores: str | None
    count: str | None
    is_box_per_sample: bool
    """Whether boxes of shape [N, 4] belong to N pictures, because the inputs have N samples."""
    are_bounds_for_boxes: bool
    """False if `rtol` and `atol` are for the scores, as extra columns or as other outputs."""

    @property
    def names(self) -> list[str]:
        return [self.boxes, *self.followers, *([self.count] if self.count else [])]


def followers(golden: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """Returns the tolerance for each output that describes boxes, such as scores or a count."""
    found: dict[str, Tolerance] = {}
    for detector in _detectors(golden, tolerance_for):
        found |= detector.followers
        if detector.count:
            found[detector.count] = Tolerance(compare="shape")
    return found


def _detectors(golden: Arrays, tolerance_for: ToleranceFor) -> Iterator[_Detector]:
    tolerances = {name: t for name in golden if (t := tolerance_for(name)).compare == "iou"}
    named = {find_name(given, golden) for t in tolerances.values() for given in t.named_outputs}
    taken: set[str] = set()
    # The scores of four boxes look like one box, so the tensor with the most axes leads.
    for name in sorted(tolerances, key=lambda name: (-golden[name].ndim, name in named)):
        if name not in taken and _can_lead(golden[name], tolerances[name]):
            detector = _detector(name, golden, tolerance_for)
            taken.update(detector.names)
            yield detector


def _detector(name: str, golden: Arrays, tolerance_for: ToleranceFor) -> _Detector:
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
    return _Detector(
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
        return replace(tolerance, rtol=0.0, atol=0.0, snr=None, scale=None, bounds_join=False)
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
            matcher = _BoxMatcher.of(detector, golden, actual)
            for pair in matcher.paired(matcher.pair()):
                shape = (len(pair.golden), math.prod(pair.golden.shape[1:]))
                yield Pair(pair.name, pair.golden.reshape(shape), pair.actual.reshape(shape))


def box_ious(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> dict[str, np.ndarray]:
    """Returns the IoU of every box of each detector. A missing or extra box has 0."""
    return {
        detector.boxes: matcher.figures(matcher.pair())
        for detector in _detectors(golden, tolerance_for)
        if not _unusable(detector, golden, actual, tolerance_for)
        for matcher in [_BoxMatcher.of(detector, golden, actual)]
    }


def _unusable(
    detector: _Detector, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, Cause]:
    return {
        name: cause
        for name in detector.names
        if (cause := _why_unusable(name, detector, golden, actual, tolerance_for(name)))
    }


def _why_unusable(
    name: str, detector: _Detector, golden: Arrays, actual: Arrays, tolerance: Tolerance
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


class _Detections:
    """The golden or the actual boxes of one detector, from all samples, without padding rows."""

    def __init__(self, detector: _Detector, outputs: Arrays) -> None:
        rows = _rows(outputs[detector.boxes])
        self.sample_count, self.row_count = rows.shape[:2]
        is_real = ~_is_padding(rows)
        if detector.count:
            is_real = companions.counted_rows(outputs[detector.count], self.row_count)
        self.samples, self.rows = np.nonzero(is_real)
        if detector.is_box_per_sample:
            self.samples, self.sample_count, self.rows = self.rows, self.row_count, self.samples
        self.detector, self.boxes = detector, rows[is_real]
        self.corners = _corners(self.boxes, detector.tolerance)
        self.has_area = _has_area(self.corners)
        self.followers = {
            name: values.reshape(*is_real.shape, *values.shape[detector.axis + 1 :])[is_real]
            for name in detector.followers
            for values in [outputs[name]]
        }
        self.required = np.ones(len(self.boxes), bool)
        if detector.scores:
            scores = widen(companions.as_rows(outputs[detector.scores], detector.axis))[is_real]
            self.required = ~(scores <= detector.tolerance.setting("above", -np.inf)).all(axis=-1)

    @functools.cached_property
    def allowed(self) -> dict[str, np.ndarray]:
        """The largest error of each value, for the boxes and for followers compared by value."""
        found = {self.detector.boxes: allowed_errors(self.boxes, self.detector.tolerance)}
        for name, tolerance in self.detector.followers.items():
            if tolerance.is_by_value and tolerance.reads_values:
                found[name] = allowed_errors(self.followers[name], tolerance)
        return found

    def points(self) -> np.ndarray:
        return np.column_stack([self.samples, self.corners])

    def reach(self, least_iou: float, tolerance: Tolerance) -> np.ndarray:
        """Returns how far each coordinate of a box can move while its IoU stays >= `least_iou`."""
        with np.errstate(all="ignore"):
            sizes = np.tile(np.abs(self.corners[:, 2:] - self.corners[:, :2]), 2)
            by_iou = sizes * (1 / np.float64(least_iou) - 1 + 1e-6)
            # A golden box without an area matches by value. A corner may add two values' errors.
            largest = self.allowed[self.detector.boxes][:, :4].max(axis=1, keepdims=True)
            by_value = 3 * largest / np.maximum(1 - tolerance.fixed_bounds()[0], 0)
            if tolerance.snr is not None and not tolerance.has_bounds:
                by_value = np.where(self.has_area[:, np.newaxis], 0.0, by_value)
        return np.column_stack([0 * self.samples, np.maximum(by_iou, by_value)])

    def by_sample(self, boxes: np.ndarray) -> np.ndarray:
        """Counts how many of `boxes`, which are indices or a mask, each sample has."""
        return np.bincount(self.samples[boxes], minlength=self.sample_count)

    def has_nan(self) -> np.ndarray:
        """Returns for each sample whether a box or a follower has NaN or an infinity."""
        is_broken = np.zeros(len(self.boxes), bool)
        for values in (self.boxes, *self.followers.values()):
            if is_float(values.dtype):
                is_broken |= ~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return self.by_sample(is_broken) > 0

    def describe(self, number: int) -> causes.Box:
        index = (int(self.samples[number]), int(self.rows[number]))
        numbers = tuple(widen(self.boxes[number]).tolist())
        return causes.Box(index if self.sample_count > 1 else index[1:], numbers)


@dataclass(frozen=True)
class _BoxMatcher:
    detector: _Detector
    golden: _Detections
    actual: _Detections

    @classmethod
    def of(cls, detector: _Detector, golden: Arrays, actual: Arrays) -> "_BoxMatcher":
        return cls(detector, _Detections(detector, golden), _Detections(detector, actual))

    def paired(self, pairs: matching.Matching) -> Iterator[Pair]:
        """Yields the boxes that have a partner, and then each follower's values for those boxes."""
        rows = np.flatnonzero(pairs.of_left != matching.UNPAIRED)
        partners = pairs.of_left[rows]
        yield Pair(self.detector.boxes, self.golden.boxes[rows], self.actual.boxes[partners])
        for name, values in self.golden.followers.items():
            yield Pair(name, values[rows], self.actual.followers[name][partners])

    def unmatched(self, pairs: matching.Matching) -> np.ndarray:
        """Counts each sample's required boxes without a partner."""
        missing, _ = pairs.unpaired(self.golden.required)
        extra, _ = pairs.flipped().unpaired(self.actual.required)
        # A box that has moved far is both missing and extra, and counts as one failure.
        return np.asarray(np.maximum(self.golden.by_sample(missing), self.actual.by_sample(extra)))

    def figures(self, pairs: matching.Matching) -> np.ndarray:
        """Returns the IoU of each pair, followed by a 0 for each box without a partner."""
        rows = np.flatnonzero(pairs.of_left != matching.UNPAIRED)
        zeros = np.zeros(self.unmatched(pairs).sum())
        return np.concatenate([self.ious(rows, pairs.of_left[rows]), zeros])

    def pair(self) -> matching.Matching:
        """Pairs as many required boxes as possible with a box that passes.

        The remaining boxes are then paired with any box that they overlap, so that the result can
        say how near they came.
        """
        golden, actual = self.golden.required, self.actual.required
        pairs = matching.Matching.empty(len(golden), len(actual))
        least = self.detector.tolerance.setting("min", DEFAULT_MIN)
        matching.pair_sorted(pairs, self._space(max(least, _SAME_BOX), flipped=False), golden)
        passing, overlapping = (matching.pair_nearest, matching.complete), (matching.pair_nearest,)
        views = ((False, pairs, golden), (True, pairs.flipped(), actual))
        for least_iou, steps in ((least, passing), (0.0, overlapping)):
            for flipped, view, required in views:
                if view.unpaired(required)[0].size:
                    space = self._space(least_iou, flipped=flipped)
                    for step in steps:
                        step(view, space, required)
        return pairs

    def _space(self, least_iou: float, *, flipped: bool) -> matching.RowSpace:
        """Returns the boxes as searchable points. If `least_iou` is 0, any overlap matches."""

        def score(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
            golden, actual = (others, rows) if flipped else (rows, others)
            ious = self.ious(golden, actual)
            if least_iou:
                ious *= reaches(ious, least_iou) & self._followers_pass(golden, actual)
            return ious

        left, right = (self.actual, self.golden) if flipped else (self.golden, self.actual)
        reach = left.reach(least_iou, self.detector.tolerance)
        values = sum(array.size for array in (left.boxes, *left.followers.values()))
        row_size = values // max(len(left.boxes), 1)
        return matching.row_space(left.points(), right.points(), reach, score, row_size)

    def ious(self, golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Returns the IoU of each pair of boxes. `golden` and `actual` are box indices.

        A golden box without an area gets 1 if its values pass. Any pair gets 0 if the columns after
        the box's four numbers fail.
        """
        ious = _ious(self.golden.corners[golden], self.actual.corners[actual])
        has_area = self.golden.has_area[golden]
        if self.golden.boxes.shape[1] > 4 or not has_area.all():
            pair = self.golden.boxes[golden], self.actual.boxes[actual]
            wrong = absolute_error(*pair) > self.golden.allowed[self.detector.boxes][golden]
            ious = np.where(has_area, ious * ~wrong[:, 4:].any(axis=1), ~wrong.any(axis=1))
        return np.where(self.golden.samples[golden] == self.actual.samples[actual], ious, 0.0)

    def _followers_pass(self, golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
        passes = np.ones(len(golden), bool)
        for name in self.detector.followers.keys() & self.golden.allowed.keys():
            pair = self.golden.followers[name][golden], self.actual.followers[name][actual]
            wrong = absolute_error(*pair) > self.golden.allowed[name][golden]
            passes &= ~wrong.any(axis=tuple(range(1, wrong.ndim)))
        return passes


def _judge(detector: _Detector, golden: Arrays, actual: Arrays) -> list[TensorResult]:
    matcher = _BoxMatcher.of(detector, golden, actual)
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


def _judge_boxes(matcher: _BoxMatcher, pairs: matching.Matching) -> TensorResult:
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


def _gross(matcher: _BoxMatcher, paired: np.ndarray) -> causes.GrossSample | None:
    """Finds a sample with new NaN, or one whose several boxes are all without a partner."""
    golden, actual = matcher.golden, matcher.actual
    if (broken := np.flatnonzero(actual.has_nan() > golden.has_nan())).size:
        return causes.GrossSample(int(broken[0]), is_finite=False)
    required = np.maximum(*(side.by_sample(side.required) for side in (golden, actual)))
    is_lost = (required >= _FEWEST_BOXES_OF_GROSS_SAMPLE) & (golden.by_sample(paired) == 0)
    return causes.GrossSample(int(is_lost.argmax())) if is_lost.any() else None


def _judge_count(pair: Pair, matcher: _BoxMatcher, pairs: matching.Matching) -> TensorResult:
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
