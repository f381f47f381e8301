import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sklearn.metrics import jaccard_score

from persistor.errors import UsageError
from tests.compare.judging import judged, said, warned

RANDOM = np.random.default_rng(0)
GOLDEN, ACTUAL = RANDOM.integers(3, size=(2, 2, 9, 9))


def least_by_scikit_learn(golden, actual):
    pairs = zip(golden, actual, strict=True)
    return min(jaccard_score(g.ravel(), a.ravel(), average="macro") for g, a in pairs)


@given(hnp.arrays("i8", (2, 2, 2, 3), elements=st.sampled_from([-1, 0, 1, 7, 2**53, 2**53 + 1])))
def test_mean_iou_is_scikit_learns(masks):
    found = judged("iou", *masks).agreement
    assert found.least == pytest.approx(least_by_scikit_learn(*masks))
    assert found.total == 2


@pytest.mark.parametrize(
    ("encode", "classes", "keys"),
    [
        (lambda m: m.astype("u1")[..., None], 3, {}),
        (lambda m: m.astype("f4"), 3, {}),
        (lambda m: m == 1, 2, {}),
        (lambda m: m * 0.6 + 0.2, 2, {}),
        (lambda m: (m * 0.6 + 0.2)[:, None], 2, {}),
        (lambda m: m * 0.5 - 0.25, 2, {"threshold": 0}),
        (lambda m: np.eye(3)[m] * 5 - 2.5, 3, {}),
        (lambda m: np.eye(3)[m].transpose(0, 3, 1, 2), 3, {}),
        (lambda m: np.eye(3, dtype="i1")[m], 3, {"of": "scores"}),
        (lambda m: np.eye(4)[m], 3, {}),
    ],
)
def test_each_form_of_a_mask_gives_the_same_figure(encode, classes, keys):
    golden, actual = GOLDEN % classes, ACTUAL % classes
    found = judged("iou", encode(golden), encode(actual), **keys).agreement
    assert found.least == pytest.approx(least_by_scikit_learn(golden, actual))


def test_small_class_that_is_lost_fails_and_is_named():
    golden = np.zeros((100, 100), "i4")
    golden[0, 0] = 5
    assert said("iou", golden, golden * 0, min=0.9) == (
        "t: mean IoU reaches 0.9 on 0 of 1 mask, and the least is 0.4999. "
        "Mask 0 is worst in class 5, at 0."
    )


def test_nan_fails_although_it_falls_on_the_right_side():
    golden = np.float32([[0.1, 0.9, 0.1], [0.1, 0.9, 0.9]])
    actual = golden.copy()
    actual[0, 0] = np.nan
    assert "NaN on one side" in said("iou", golden, actual, min=0.1)
    assert judged("iou", actual, actual, min=1).passed


def test_mask_of_one_class_is_weak():
    assert "one class" in warned("iou", np.zeros((1, 5, 5), "i4"))
    assert "one class" in warned("iou", np.eye(9, dtype=bool), min=0.4)
    assert not warned("iou", np.eye(9, dtype=bool), min=0.5)
    assert judged("iou", np.zeros((0, 5, 5), "i4"), np.zeros((0, 5, 5), "i4")).agreement.total == 0


@pytest.mark.parametrize(
    ("golden", "words"),
    [
        (RANDOM.normal(size=(1, 6, 6, 1)), "In its tolerance, set `threshold`"),
        (RANDOM.normal(size=(1, 3, 6, 8)), "Set `axis: 1` or `axis: -1`"),
        (np.int32(3), "single value"),
    ],
)
def test_what_cannot_be_told_is_not_guessed(golden, words):
    with pytest.raises(UsageError, match=words):
        warned("iou", golden)
