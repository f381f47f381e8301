import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from persistor import Fixture
from persistor.errors import UsageError
from persistor.reports.sentences.comparisons import tensor_line
from tests.compare.judging import judged, judged_together, said, warned

BOXES = np.float32([[0, 0, 10, 10], [20, 20, 30, 40], [50, 0, 60, 5]])
CELLS = st.builds(
    lambda x, y, w, h: (x, y, x + w, y + h), *[st.integers(0, 1)] * 2, *[st.integers(2, 4)] * 2
)


def iou_by_counting_cells(one, other):
    a, b = ({*itertools.product(range(x, r), range(y, t))} for x, y, r, t in (one, other))
    return len(a & b) / len(a | b)


def detections(order=(0, 1, 2), padding=0.0):
    """A batch of two: three boxes and one of padding, then one box and three of padding."""
    found = {"boxes": BOXES, "scores": np.float32([0.9, 0.6, 0.31]), "classes": np.int32([1, 2, 1])}
    padded = {name: np.full((2, 4, *v.shape[1:]), padding, v.dtype) for name, v in found.items()}
    for name, values in found.items():
        padded[name][0, :3], padded[name][1, 0] = values[list(order)], values[1]
    return padded | {"count": np.float32([3, 1])}


def failed(compare, golden, actual, **keys):
    verdicts = judged_together(compare, golden, actual, **keys)
    return {name: tensor_line(verdict) for name, verdict in verdicts.items() if not verdict.passed}


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from([0.3, 0.5, 0.7]))
def test_passes_exactly_where_some_order_does(pairs, least):
    golden, actual = zip(*pairs, strict=True)
    best = max(
        min(map(iou_by_counting_cells, golden, order)) for order in itertools.permutations(actual)
    )
    verdict = judged("iou", np.float32(golden), np.float32(actual), min=least)
    assert verdict.passed == (best >= least)
    assert verdict.agreement.least <= best + 1e-12


@given(st.data(), st.sampled_from([0.4, 0.6]))
def test_every_confident_box_needs_a_partner_of_its_own(data, least):
    sides = [data.draw(st.lists(st.tuples(CELLS, st.booleans()), max_size=3)) for _ in range(2)]
    assume(any(is_sure for side in sides for _, is_sure in side))
    golden, actual = (side + [None] * (6 - len(side)) for side in sides)

    def is_fine(one, other):
        if one and other:
            return iou_by_counting_cells(one[0], other[0]) >= least
        return not any(box and box[1] for box in (one, other))

    possible = any(
        all(map(is_fine, golden, order)) for order in set(itertools.permutations(actual))
    )
    arrays = [
        {
            "boxes": np.float32([box for box, _ in side]).reshape(-1, 4),
            "scores": np.float32([is_sure for _, is_sure in side]),
        }
        for side in sides
    ]
    assert (not failed("iou", *arrays, min=least, scores="scores", above=0.5, atol=1)) == possible


def test_failure_gives_the_iou_and_the_boxes():
    moved = BOXES[::-1] + np.float32([[0], [0], [1]]) * np.float32([5, 0, 5, 0])
    assert said("iou", BOXES, moved, min=0.5) == (
        "t: IoU reaches 0.5 on 2 of 3 boxes, and the least is 0.3333. "
        "The worst is golden box 0 (0, 0, 10, 10) against actual box 2 (5, 0, 15, 10)."
    )


def test_missing_extra_and_repeated_boxes_fail():
    assert "1 missing: box 2 (50, 0, 60, 5)" in said("iou", BOXES, BOXES[:2])
    assert "1 extra: box 2" in said("iou", BOXES[:2], BOXES)
    assert "1 extra" in said("iou", BOXES, BOXES[[0, 1, 2, 2]])
    assert "3 missing" in said("iou", BOXES, BOXES * 0)
    assert "3 extra" in said("iou", BOXES[:0], BOXES)
    assert not judged("iou", BOXES, BOXES * np.nan).passed
    assert judged("iou", BOXES, BOXES[:2], mismatch=0.34).passed


def test_padding_never_counts_towards_the_share():
    golden = np.concatenate([BOXES[:1], np.zeros((99, 4), "f4")])
    assert not judged("iou", golden, golden * 0, mismatch=0.5).passed
    assert "no box" in warned("iou", golden * 0)


@pytest.mark.parametrize("compare", ["iou", "unordered"])
@pytest.mark.parametrize("names", [["scores", "classes"], ["boxes", "scores", "classes"]])
def test_padded_batch_of_a_detector(compare, names):
    keys = {"with_": names, "count": "count"}
    golden, actual = detections(), detections((2, 0, 1), padding=7)
    Fixture({}, golden).assert_matches(actual, compare=compare, **keys)
    assert failed(compare, golden, actual, with_=names)
    assert failed(compare, golden, actual | {"count": np.float32([2, 1])}, **keys)
    assert failed(compare, golden, {name: v[::-1] for name, v in actual.items()}, **keys)
    found = failed(compare, golden, actual | {"classes": golden["classes"]}, **keys)
    assert any("values agree on" in message for message in found.values())
    assert not any("would pass" in message for message in found.values())


def test_scores_and_classes_under_the_same_tolerance_follow_unasked():
    golden, actual = detections(), detections((1, 2, 0))
    assert not failed("iou", golden, actual)
    assert list(failed("iou", golden, actual | {"scores": actual["scores"] + 0.01})) == ["scores"]


def test_class_decides_between_boxes_that_coincide():
    golden = {"boxes": BOXES[[0, 0]], "classes": np.int32([1, 2])}
    assert not failed("iou", golden, golden | {"classes": np.int32([2, 1])}, with_="classes")


def test_boxes_of_low_score_may_come_and_go():
    golden, actual = detections(), detections()
    keys = {"with_": ["classes"], "scores": "scores", "atol": 0.05}
    actual["scores"][0, 2] = 0.29
    assert not failed("iou", golden, actual, above=0.3, **keys)
    actual["boxes"][0, 2] += 100
    assert "1 missing" in failed("iou", golden, actual, above=0.3, **keys)["boxes"]
    assert not failed("iou", golden, actual, above=0.5, **keys)


def test_other_forms_of_a_box():
    one, other = np.int32([[4, 4, 2, 2]]), np.int32([[4, 4, 4, 2]])
    assert judged("iou", one, other, of="xywh").agreement.least == 0.5
    assert judged("iou", one, np.int32([[5, 4, 4, 2]]), of="cxcywh").agreement.least == 0.5
    with_class = np.float32([[0, 0, 2, 2, 1], [5, 5, 6, 6, 2]])
    assert judged("iou", with_class, with_class[::-1], of="boxes").passed
    assert not judged("iou", with_class, with_class + np.float32([0] * 4 + [1]), of="boxes").passed
    with pytest.raises(UsageError, match="Set the box format in the tolerance"):
        warned("iou", one.astype("f4"))


def test_outputs_that_disagree_on_the_number_of_boxes_fail():
    golden = {"boxes": BOXES, "scores": np.float32([3, 2, 1])}
    found = failed("iou", golden, golden | {"boxes": BOXES[:2]}, with_="scores", mismatch=0.5)
    assert "shape is [3], but [2] is needed" in found["scores"]
