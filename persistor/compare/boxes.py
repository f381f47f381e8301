"""A detector's boxes, matched in any order, with the outputs that describe each box."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import companions, samples
from persistor.compare.agreement import each_reaching, some_of, verdict_of
from persistor.compare.box_matching import UNPAIRED, Rows, box_ious, has_area, pair_boxes
from persistor.compare.comparison import Pair
from persistor.compare.differences import outside, widen
from persistor.compare.kinds.values import judge_rows
from persistor.compare.masks import DEFAULT_MIN
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.compare.verdicts import dtype_fault, judge_one, unlike
from persistor.results import TensorResult
from persistor.tensors import Arrays, find_name, is_float, shape_text

FORMS = CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = ("boxes", "xywh", "cxcywh")
KEYS = ("with", "count", "scores", "above")
MOST_BOXES = 30_000


def is_meant(golden: np.ndarray, tolerance: Tolerance) -> bool:
    """Whether the tensor is to be read as boxes, and not as masks."""
    if form := tolerance.option("of"):
        return form in FORMS
    given = dict(tolerance.options).keys()
    if given & {*KEYS, "axis", "threshold"}:
        return bool(given & set(KEYS))
    return is_float(golden.dtype) and golden.ndim <= 3 and golden.shape[-1:] == (4,)


def misfit(golden: np.ndarray, tolerance: Tolerance) -> str | None:
    if not samples.is_real(golden.dtype):
        return samples.dtype_misfit(golden)
    columns = golden.shape[-1] if golden.ndim else 0
    if columns < 4 or (columns > 4 and not tolerance.option("of")):
        return "its last axis does not hold a box's 4 numbers. Where more follow, say `of: boxes`"
    if golden.ndim > 1 and golden.shape[-2] > MOST_BOXES:
        return f"a sample has over {MOST_BOXES:,} boxes. Compare them after they are filtered"
    rows = _rows(golden)
    corners = _corners(rows[_is_box(rows)], tolerance)
    is_inside_out = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if not tolerance.option("of") and is_inside_out.sum() * 2 > len(corners):
        return "most rows are not a lower and an upper corner. Say what they are with `of`"
    return None


def weakness(golden: np.ndarray, tolerance: Tolerance) -> str | None:
    if has_area(_corners(_rows(golden), tolerance)).any():
        return None
    return "it holds no box with an area. Choose inputs in which something is detected."


def _rows(boxes: np.ndarray) -> np.ndarray:
    table = np.atleast_2d(boxes)
    return companions.as_rows(table, table.ndim - 2)


def _is_box(rows: np.ndarray) -> np.ndarray:
    """Padding is all 0 or all -1."""
    return ~np.logical_or(*((widen(rows[..., :4]) == pad).all(axis=-1) for pad in (0, -1)))


def _corners(rows: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    place, size = widen(rows[..., :2]), widen(rows[..., 2:4])
    if (form := tolerance.setting("of", CORNERS)) == CORNERS:
        return np.concatenate([place, size], axis=-1)
    with np.errstate(all="ignore"):
        low = place - size / 2 if form == CENTRE_AND_SIZE else place
        return np.concatenate([low, low + size], axis=-1)


@dataclass(frozen=True)
class _Detector:
    """The outputs of one detector, by name."""

    boxes: str
    tolerance: Tolerance
    axis: int
    followers: dict[str, Tolerance]
    scores: str | None
    count: str | None

    @property
    def names(self) -> list[str]:
        return [self.boxes, *self.followers, *([self.count] if self.count else [])]


@dataclass(frozen=True)
class _Detections:
    """One side's detections in one sample, without the padding."""

    rows: np.ndarray
    """Where each stands in its tensor."""
    boxes: np.ndarray
    corners: np.ndarray
    counts: np.ndarray
    """For each, whether its score is high enough that it needs a partner."""
    followers: dict[str, np.ndarray]


def judge_detectors(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, TensorResult]:
    verdicts: dict[str, TensorResult] = {}
    for detector in _detectors(golden, tolerance_for):
        faults = {
            name: unlike(name, golden[name], fault)
            for name in detector.names
            if (fault := _fault(name, detector, golden, actual, tolerance_for(name)))
        }
        if faults:
            reason = f"not matched, because of '{next(iter(faults))}'."
            found = {n: faults.get(n) or unlike(n, golden[n], reason) for n in detector.names}
        else:
            found = _judge(detector, golden, actual)
        verdicts |= {n: v for n, v in found.items() if n not in verdicts or verdicts[n].passed}
    return verdicts


def followers(golden: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """The tolerance in effect for each output that describes a detector's boxes."""
    found: dict[str, Tolerance] = {}
    for detector in _detectors(golden, tolerance_for):
        found |= detector.followers
        if detector.count:
            found[detector.count] = Tolerance(compare="shape")
    return found


def _detectors(golden: Arrays, tolerance_for: ToleranceFor) -> Iterator[_Detector]:
    """One tolerance may serve them all, and four scores look like a box: the deepest leads."""
    held = {name: t for name in golden if (t := tolerance_for(name)).compare == "iou"}
    named = {find_name(spelling, golden) for t in held.values() for spelling in t.named_outputs}
    taken: set[str] = set()
    for name in sorted(held, key=lambda name: (-golden[name].ndim, name in named)):
        boxes, tolerance = golden[name], held[name]
        if name not in taken and is_meant(boxes, tolerance) and not misfit(boxes, tolerance):
            detector = _detector(name, golden, tolerance_for)
            taken.update(detector.names)
            yield detector


def _detector(name: str, golden: Arrays, tolerance_for: ToleranceFor) -> _Detector:
    boxes, tolerance = golden[name], tolerance_for(name)
    axis = max(boxes.ndim - 2, 0)
    scores = companions.named_output("scores", tolerance, golden)
    count = companions.named_output("count", tolerance, golden)
    listed = [find_name(spelling, golden) for spelling in tolerance.companions] or [
        other
        for other in golden
        if golden[other].shape == boxes.shape[:-1] and tolerance_for(other) == tolerance
    ]
    following = {
        other: _follower_tolerance(golden[other].shape[axis + 1 :], tolerance_for(other))
        for other in (*listed, scores)
        if other and other != name and boxes.ndim > 1
        if companions.can_follow(golden[other], boxes, axis)
    }
    if count and not companions.can_count(golden[count], boxes, axis):
        count = None
    return _Detector(
        name, tolerance, axis, following, scores if scores in following else None, count
    )


def _follower_tolerance(row_shape: tuple[int, ...], tolerance: Tolerance) -> Tolerance:
    """An entry's `iou` is meant for its boxes and masks, not for their scores and classes."""
    is_about_boxes = bool(tolerance.named_outputs) or tolerance.option("of") in FORMS
    if tolerance.compare == "iou" and (len(row_shape) < 2 or is_about_boxes):
        return tolerance.by_values()
    return tolerance


def _fault(
    name: str, detector: _Detector, golden: Arrays, actual: Arrays, tolerance: Tolerance
) -> str | None:
    """The number of boxes is open, as long as the detector's outputs agree on it."""
    if name not in actual:
        return "missing, although the golden has it."
    expected, got, axis = golden[name], actual[name], detector.axis
    shape = list(expected.shape)
    boxes = actual.get(detector.boxes, golden[detector.boxes])
    if name != detector.count and boxes.ndim == golden[detector.boxes].ndim > 1:
        shape[axis] = boxes.shape[axis]
        if shape[axis] > MOST_BOXES:
            return f"a sample has {shape[axis]:,} boxes, and the limit is {MOST_BOXES:,}."
    if got.shape != tuple(shape):
        return f"shape is {shape_text(got.shape)}, where {shape_text(shape)} is needed."
    return dtype_fault(expected, got, tolerance)


def _detections(detector: _Detector, side: Arrays) -> Iterator[_Detections]:
    boxes = _rows(side[detector.boxes])
    is_real = _is_box(boxes)
    if detector.count:
        is_real = companions.counted_rows(side[detector.count], boxes.shape[1])
    counts = np.ones(is_real.shape, bool)
    if detector.scores:
        scores = widen(companions.as_rows(side[detector.scores], detector.axis))
        counts &= ~(scores <= detector.tolerance.setting("above", -np.inf)).all(axis=-1)
    followers = {
        name: side[name].reshape(*is_real.shape, *side[name].shape[detector.axis + 1 :])
        for name in detector.followers
    }
    for sample, rows in enumerate(map(np.flatnonzero, is_real)):
        own = boxes[sample, rows]
        described = {name: values[sample, rows] for name, values in followers.items()}
        corners = _corners(own, detector.tolerance)
        yield _Detections(rows, own, corners, counts[sample, rows], described)


class _Match:
    """The pairs of one sample, and the boxes that are left without."""

    def __init__(self, detector: _Detector, golden: _Detections, actual: _Detections) -> None:
        self._detector, self.golden, self.actual = detector, golden, actual
        self._lacks_area = ~has_area(golden.corners)
        threshold = detector.tolerance.setting("min", DEFAULT_MIN)
        partners = pair_boxes(
            golden.counts, actual.counts, self._overlap, self._is_alike, threshold
        )
        self.golden_rows = np.flatnonzero(partners != UNPAIRED)
        self.actual_rows = partners[self.golden_rows]
        self.ious = self._overlap(self.golden_rows, self.actual_rows)
        self.missing = np.setdiff1d(np.flatnonzero(golden.counts), self.golden_rows)
        self.extra = np.setdiff1d(np.flatnonzero(actual.counts), self.actual_rows)

    @property
    def figures(self) -> np.ndarray:
        """A box that has jumped is both missing and extra, and counts once."""
        return np.concatenate([self.ious, np.zeros(max(self.missing.size, self.extra.size))])

    def _overlap(self, golden: Rows, actual: Rows) -> np.ndarray:
        """A box without an area can only be held to its values, as can what follows a box."""
        ious = box_ious(self.golden.corners[golden], self.actual.corners.take(actual, axis=0))
        lacks_area, has_more = self._lacks_area[golden], self.golden.boxes.shape[-1] > 4
        if lacks_area.any() or has_more:
            expected, got = self.golden.boxes[golden], self.actual.boxes[actual]
            tolerance = self._detector.tolerance
            ious = np.where(lacks_area, _are_close(expected, got, tolerance, 1), ious)
            ious = ious * _are_close(expected[..., 4:], got[..., 4:], tolerance, 1)
        return ious

    def _is_alike(self, golden: Rows, actual: Rows) -> np.ndarray:
        alike = np.ones(np.broadcast(golden, actual).shape, bool)
        for name, tolerance in self._detector.followers.items():
            if tolerance.is_by_value and tolerance.reads_values:
                expected, got = self.golden.followers[name], self.actual.followers[name]
                rows = np.broadcast_arrays(golden, actual)
                alike &= _are_close(expected[rows[0]], got[rows[1]], tolerance, expected.ndim - 1)
        return alike


def _are_close(
    golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance, depth: int
) -> np.ndarray:
    """Over the last `depth` axes."""
    expected, got = np.broadcast_arrays(golden, actual)
    return np.asarray(~outside(expected, got, tolerance).any(axis=tuple(range(-depth, 0))))


def _judge(detector: _Detector, golden: Arrays, actual: Arrays) -> dict[str, TensorResult]:
    sides = zip(_detections(detector, golden), _detections(detector, actual), strict=True)
    if not (matches := [_Match(detector, *pair) for pair in sides]):
        return {name: TensorResult(name, passed=True) for name in detector.names}
    figures = np.concatenate([match.figures for match in matches])
    threshold = detector.tolerance.setting("min", DEFAULT_MIN)
    agreement = each_reaching("IoU", "boxes", figures, threshold, detector.tolerance)
    verdicts = {detector.boxes: verdict_of(detector.boxes, agreement, _details(matches))}
    for name, tolerance in detector.followers.items():
        expected = np.concatenate([m.golden.followers[name][m.golden_rows] for m in matches])
        got = np.concatenate([m.actual.followers[name][m.actual_rows] for m in matches])
        verdicts[name] = _judge_follower(Pair(name, expected, got), tolerance)
    if detector.count:
        rows = _rows(actual[detector.boxes]).shape[1]
        count = Pair(detector.count, golden[detector.count], actual[detector.count])
        verdicts[detector.count] = _judge_count(count, rows)
    return verdicts


def _judge_count(pair: Pair, rows: int) -> TensorResult:
    """A count that could be true shows its fault as boxes that are missing or extra."""
    got = widen(pair.actual)
    impossible = got[~np.isin(got, np.arange(rows + 1)) & (got != widen(pair.golden))]
    if impossible.size:
        return unlike(pair.name, pair.golden, f"it counts {impossible[0]:g} of {rows:,} boxes.")
    return TensorResult(pair.name, passed=True)


def _judge_follower(pair: Pair, tolerance: Tolerance) -> TensorResult:
    if tolerance.is_by_value and tolerance.reads_values:
        return judge_rows(pair, tolerance, 0, "boxes", "Only matched boxes are numbered.")
    return replace(judge_one(pair, tolerance), max_abs=None, max_rel=None)


def _details(matches: list[_Match]) -> str:
    def box(sample: int, side: _Detections, row: int) -> str:
        numbers = ", ".join(f"{number:.6g}" for number in widen(side.boxes[row]))
        place = f"[{sample}, {side.rows[row]}]" if len(matches) > 1 else side.rows[row]
        return f"box {place} ({numbers})"

    sentences = []
    for word, found in (
        ("missing", [(n, m.golden, row) for n, m in enumerate(matches) for row in m.missing]),
        ("extra", [(n, m.actual, row) for n, m in enumerate(matches) for row in m.extra]),
    ):
        if found:
            sentences.append(f"{len(found):,} {word}: {some_of(found, (box(*f) for f in found))}.")
    paired = [(m.ious.min(), n, int(m.ious.argmin())) for n, m in enumerate(matches) if m.ious.size]
    if paired and not sentences:
        _, sample, pair = min(paired)
        match = matches[sample]
        sentences.append(
            f"The worst is golden {box(sample, match.golden, match.golden_rows[pair])} against "
            f"actual {box(sample, match.actual, match.actual_rows[pair])}."
        )
    return " ".join(sentences)
