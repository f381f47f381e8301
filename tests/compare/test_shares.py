"""What a share may excuse, and the comparisons that must not pass on nothing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from persistor import Fixture
from persistor.compare import Pool, compare_all, share_of
from persistor.reports.sentences.comparisons import tensor_line
from tests.compare.judging import judged, judged_together, said, tolerance_of

RANDOM = np.random.default_rng(0)
Y = RANDOM.normal(size=(20, 16)).astype("f4")
LOW = RANDOM.random((20, 4, 2), "f4") * 300
BOXES = np.concatenate([LOW, LOW + 20], axis=2)
MASKS = (RANDOM.random((20, 8, 8)) > 0.7).astype("f4")


@pytest.mark.parametrize(
    ("compare", "golden", "factor"),
    [
        *(("values", Y, factor) for factor in (np.nan, np.inf, 0, -1, 255)),
        *((compare, Y, np.nan) for compare in ("unordered", "decisions")),
        *((compare, Y, factor) for compare in ("top_k", "cosine") for factor in (np.nan, 0)),
        *(("iou", golden, factor) for golden in (MASKS, BOXES) for factor in (np.nan, 0)),
    ],
)
def test_no_share_excuses_a_broken_sample(compare, golden, factor):
    actual = golden.copy()
    actual[7] *= factor
    assert "sample 7 " in said(compare, golden, actual, mismatch=0.2)
    tolerance, alone = tolerance_of(compare, mismatch=0.2), golden[7:8]
    assert share_of(judged(compare, alone, actual[7:8], mismatch=0.2), alone, tolerance) is None


@pytest.mark.parametrize("compare", ["values", "top_k", "cosine", "decisions"])
def test_a_share_excuses_a_noisy_sample(compare):
    actual = Y.copy()
    actual[7, Y[7].argmax()] = -0.1
    assert not judged(compare, Y, actual).passed
    assert judged(compare, Y, actual, mismatch=0.05).passed
    alone = judged(compare, Y[7:8], actual[7:8], mismatch=0.05)
    assert share_of(alone, Y[7:8], tolerance_of(compare, mismatch=0.05)).share < 1


@given(st.data(), hnp.array_shapes(max_dims=2), st.floats(0, 1))
def test_a_sample_agrees_if_all_its_decisions_do(data, shape, threshold):
    scores = hnp.arrays("f8", shape, elements=st.floats(0, 1))
    golden, actual = data.draw(scores), data.draw(scores)
    same = ((golden > threshold) == (actual > threshold)).reshape(len(golden), -1).all(axis=1)
    found = judged("decisions", golden, actual, threshold=threshold)
    assert (found.agreement.agreeing, found.passed) == (same.sum(), same.all())


def test_a_wrong_decision_is_shown():
    assert said("decisions", [[0.9], [0.6]], [[0.8], [0.4]]) == (
        "t: decision agrees on 1 of 2 samples. The score is on the other side of 0.5 at [1, 0] "
        "(golden 0.6, actual 0.4)."
    )


def test_each_picture_must_get_its_own_box():
    boxes = {"box": BOXES[:, 0]}
    Fixture({"picture": Y[:1]}, boxes).assert_matches({"box": BOXES[::-1, 0]}, compare="iou")
    batch = Fixture({"picture": Y}, boxes)
    batch.assert_matches({"box": BOXES[:, 0] + 0.01}, compare="iou")
    with pytest.raises(AssertionError, match="of 20 boxes"):
        batch.assert_matches({"box": BOXES[::-1, 0]}, compare="iou")


def test_zero_of_zero_boxes_fails_unless_another_case_has_a_box():
    golden = {"boxes": BOXES[:1], "scores": np.full((1, 4), 0.1, "f4")}
    zeros = {name: 0 * values for name, values in golden.items()}
    keys = {"scores": "scores", "above": 0.3}
    assert "no box was compared" in tensor_line(
        judged_together("iou", golden, zeros, **keys)["boxes"]
    )
    pool, confident = Pool(), golden | {"scores": golden["scores"] * 9}
    for pair in ((golden, zeros), (confident, confident)):
        assert all(
            t.passed for t in compare_all(*pair, lambda _: tolerance_of("iou", **keys), pool)
        )
    assert pool.results() == ()


def test_a_count_that_differs_fails_even_with_another_number_of_rows():
    golden = {"boxes": BOXES[:1], "count": np.float32([3])}
    same, fewer = ({"boxes": BOXES[:1, :3], "count": np.float32([n])} for n in (3, 2))
    assert all(t.passed for t in judged_together("iou", golden, same, count="count").values())
    assert tensor_line(judged_together("iou", golden, fewer, count="count")["count"]) == (
        "count: the number of boxes in sample 0 is 2, and the golden's is 3."
    )


def test_an_atol_beside_iou_bounds_the_matched_boxes():
    moved = BOXES[:, ::-1] + 0.5
    assert judged("iou", BOXES, moved, min=0.8, atol=0.6).passed
    assert not judged("iou", BOXES, moved, min=0.8, atol=0.4).passed
