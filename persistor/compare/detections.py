"""Reads a detector's boxes, and pairs the golden ones with the actual ones.

A *detector* is a tensor of boxes with its *followers*, the outputs that describe each box, such as
scores and classes. Golden and actual boxes are paired one to one, and the followers are compared in
the order of those pairs. A box is *required* if it needs a partner, which is every box unless the
tolerance has `scores` and `above`. A box that is not required may still be another box's partner.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from persistor.compare import causes, companions, matching
from persistor.compare.differences import absolute_error, allowed_errors, reaches, widen
from persistor.compare.tolerance import Pair, Tolerance
from persistor.tensors import Arrays, is_float

FORMS = CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = ("boxes", "xywh", "cxcywh")
DEFAULT_MIN = 0.99

# Boxes with this IoU are taken to be the same box, without looking for a better partner.
_SAME_BOX = 0.999


def box_rows(boxes: np.ndarray) -> np.ndarray:
    table = np.atleast_2d(boxes)
    return companions.as_rows(table, table.ndim - 2)


def is_padding(rows: np.ndarray) -> np.ndarray:
    numbers = widen(rows[..., :4])
    return np.asarray((numbers == 0).all(axis=-1) | (numbers == -1).all(axis=-1))


def box_corners(rows: np.ndarray, tolerance: Tolerance) -> np.ndarray:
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
class Detector:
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


class Detections:
    """The golden or the actual boxes of one detector, from all samples, without padding rows."""

    def __init__(self, detector: Detector, outputs: Arrays) -> None:
        rows = box_rows(outputs[detector.boxes])
        self.sample_count, self.row_count = rows.shape[:2]
        is_real = ~is_padding(rows)
        if detector.count:
            is_real = companions.counted_rows(outputs[detector.count], self.row_count)
        self.samples, self.rows = np.nonzero(is_real)
        if detector.is_box_per_sample:
            self.samples, self.sample_count, self.rows = self.rows, self.row_count, self.samples
        self.detector, self.boxes = detector, rows[is_real]
        self.corners = box_corners(self.boxes, detector.tolerance)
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
class BoxMatcher:
    detector: Detector
    golden: Detections
    actual: Detections

    @classmethod
    def of(cls, detector: Detector, golden: Arrays, actual: Arrays) -> "BoxMatcher":
        return cls(detector, Detections(detector, golden), Detections(detector, actual))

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
