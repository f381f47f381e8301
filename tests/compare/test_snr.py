import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from persistor import Fixture
from persistor.compare import Pool, ToleranceOverride, compare_all, snr
from persistor.compare.snr import SnrMeter
from persistor.compare.tolerance import FIXED
from persistor.errors import UsageError
from tests.compare.judging import judged, judged_together, said, tolerance_of

RANDOM = np.random.default_rng(0)
Y, NOISE = RANDOM.normal(size=(2, 200, 8)).astype("f4")


def by_hand(golden, actual, axis=0):
    golden, actual = np.asarray(golden, complex), np.asarray(actual, complex)
    spread = np.abs(golden - golden.mean(axis=axis, keepdims=True)) ** 2
    return 10 * np.log10(spread.sum() / (np.abs(golden - actual) ** 2).sum())


def measured(*pairs):
    meter = SnrMeter()
    for pair in pairs:
        meter.add(*pair)
    return meter.measure()


@given(
    st.lists(st.integers(0, 30), max_size=4).map(sorted),
    st.sampled_from([(1,), (5,), (3, 4), (70,), (1500,)]),
    st.sampled_from(["f4", "f8", "c8", "i2"]),
)
def test_the_ratio_is_the_same_however_the_samples_are_split(cuts, shape, dtype):
    random = np.random.default_rng(1)
    golden = 100 * random.normal(size=(30, *shape)) + 1000 * random.normal(size=shape)
    actual = (golden + 5 * random.normal(size=golden.shape)).astype(dtype)
    golden, meter = golden.astype(dtype), SnrMeter()
    for part in zip(np.split(golden, cuts), np.split(actual, cuts), strict=True):
        meter.add(*part)
    found = meter.measure()
    assert (found.samples, found.over_samples) == (30, True)
    assert found.db == pytest.approx(by_hand(golden, actual))
    assert found.error[:, 0] == pytest.approx(
        (abs(actual - golden * 1.0) ** 2).reshape(30, -1).sum(1)
    )


@given(st.integers(-200, 200))
def test_the_ratio_does_not_depend_on_the_size(power):
    golden, actual = (side.astype("f8") * 10.0**power for side in (Y, Y + NOISE / 10))
    assert measured((golden, actual)).db == pytest.approx(by_hand(Y, Y + NOISE / 10))


def test_many_samples_share_rows_and_keep_their_ratio(monkeypatch):
    monkeypatch.setattr(snr, "_MOST_FIGURES", 2000)
    monkeypatch.setattr(snr, "BLOCK", 64)
    found = measured((Y, Y + NOISE / 10))
    assert len(found.error) < 40
    assert found.highest_bound == pytest.approx(by_hand(Y, Y + NOISE / 10))


def test_a_constant_answer_fails_however_large_the_mean():
    golden = 1000 + Y
    assert said("values", golden, np.full_like(golden, 1000), snr=3).endswith("would do as well.")


def test_snr_replaces_inherited_bounds_but_not_those_beside_it():
    tolerance = ToleranceOverride(snr=15).over(FIXED)
    [found] = compare_all({"t": Y}, {"t": Y + NOISE / 10}, lambda _: tolerance)
    assert (found.passed, round(found.snr)) == (True, 20)
    assert not judged("values", Y, Y + NOISE / 10, snr=15, atol=0.1).passed
    assert "needs 25 dB" in said("values", Y, Y + NOISE / 10, snr=25)


def test_snr_joins_a_comparison_that_ignores_scale():
    for compare in ("cosine", "top_k"):
        assert judged(compare, Y, Y * 255).passed
        assert not judged(compare, Y, Y * 255, snr=10).passed


def test_scale_fails_a_gain_that_the_ratio_allows():
    assert judged("values", Y, Y + NOISE / 10, snr=15, scale=0.03).passed
    assert "10.0% larger" in said("values", Y, Y * 1.1, snr=15, scale=0.03)
    with pytest.raises(UsageError, match="only beside snr"):
        tolerance_of("values", scale=0.03)


def test_log_error_fails_probabilities_that_the_ratio_allows():
    golden, actual = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([[1.0, 0.02], [-0.01, 1.0]])
    assert judged("values", golden, actual, snr=30, log_error=0.18).passed
    assert "mean log error of 0.173" in said("values", golden, actual, snr=30, log_error=0.17)


def test_integers_are_signals_but_text_and_booleans_stay_exact():
    golden = RANDOM.integers(1, 250, (1, 16, 16, 3), "u1")
    assert judged("values", golden, golden - 1, snr=30).passed
    assert judged("values", golden, golden - 1, snr=30, atol=1).passed
    assert not judged("values", golden, golden + 2, snr=30, atol=1).passed
    assert not judged("values", Y > 0, Y > 0.01, snr=1).passed
    assert not judged("values", np.array([b"a"], object), np.array([b"b"], object), snr=1).passed


def test_one_sample_is_measured_against_the_mean_of_each_channel():
    golden = (Y + np.arange(8) * 10).reshape(1, 20, 10, 8)
    actual = golden + NOISE.reshape(golden.shape) / 10
    found = measured((golden, actual))
    assert not found.over_samples
    assert found.db == pytest.approx(by_hand(golden, actual, axis=(1, 2)))
    assert measured((np.float32(10), np.float32(11))).db == pytest.approx(20)


def test_samples_of_different_shapes_are_pooled():
    short, long = (Y[np.newaxis, :n] for n in (50, 200))
    found = measured((short, short + NOISE[:50] / 5), (long, long))
    spread = sum(((part - part.mean(axis=1)) ** 2).sum() for part in (short, long))
    assert (found.samples, found.over_samples) == (2, False)
    assert found.db == pytest.approx(10 * np.log10(spread / ((NOISE[:50] / 5) ** 2).sum()), 1e-4)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("classes", [1, 80])
def test_scores_are_judged_apart_from_their_boxes(axis, classes):
    golden = RANDOM.random((5, 30, 4 + classes)) * np.array([320] * 4 + [1] * classes)
    stepped = np.round(golden / 1.3) * 1.3
    found = measured([np.moveaxis(side, 2, axis) for side in (golden, stepped)])
    assert found.columns == tuple(range(4, 4 + classes))
    assert found.db == pytest.approx(by_hand(golden[..., 4:], stepped[..., 4:]))


def test_a_probability_is_judged_apart_from_a_price():
    golden = np.stack([3e5 + 1e4 * Y[:20, 0], expit(Y[:20, 1])], axis=1)
    inverted = np.stack([golden[:, 0], 1 - golden[:, 1]], axis=1)
    assert "ratio in column 1 is -" in said("values", golden, inverted, snr=10)


@pytest.mark.parametrize("end", [expit, lambda logits: softmax(logits, axis=1)])
def test_rare_classes_that_int8_rounds_to_zero_do_not_fail(end):
    golden = end(3 * Y - np.float32([0] * 4 + [25] * 4))
    assert judged("values", golden, np.round(golden * 256) / 256, snr=35).passed


@pytest.mark.parametrize(("factor", "words"), [(0, "grossly wrong"), (np.nan, "NaN")])
def test_the_other_cases_do_not_excuse_a_lost_one(factor, words):
    pool, tolerance = Pool(), tolerance_of("values", snr=10)
    for number, (golden, noise) in enumerate(zip(Y, NOISE, strict=True)):
        actual = (golden + noise / 100) * np.float32(factor if number == 7 else 1)
        compare_all({"t": golden[None]}, {"t": actual[None]}, lambda _: tolerance, pool)
    [found] = pool.results()
    assert (found.passed, found.cause.sample, found.cause.is_finite) == (False, 7, words != "NaN")


def test_a_noisy_classifier_may_change_its_mind():
    golden, actual = softmax(6 * Y, axis=1), softmax(6 * Y + NOISE / 1.5, axis=1)
    found = measured((golden, actual))
    assert (golden.argmax(axis=1) != actual.argmax(axis=1)).any()
    assert found.highest_bound == found.db


def test_unordered_rows_are_paired_first():
    actual = (Y + NOISE / 100)[::-1]
    assert judged("unordered", Y, actual, snr=30).snr == pytest.approx(by_hand(Y, actual[::-1]))
    assert not judged("unordered", Y, actual, snr=50).passed


def test_boxes_and_scores_are_measured_in_pairs_and_classes_stay_exact():
    low = RANDOM.random((2, 9, 2), "f4") * 300
    boxes, scores = np.concatenate([low, low + 30], axis=2), RANDOM.random((2, 9), "f4")
    golden = {"boxes": boxes, "scores": scores, "classes": np.float32([range(9)] * 2)}
    actual = {name: values[:, ::-1] for name, values in golden.items()}
    actual |= {"boxes": actual["boxes"] + 0.1, "scores": actual["scores"] + 0.001}

    def failed(**changed):
        found = judged_together("iou", golden, actual | changed, min=0.9, snr=20)
        return [name for name, result in found.items() if not result.passed]

    assert failed() == []
    assert failed(scores=actual["scores"] * 2) == ["scores"]
    assert failed(classes=np.maximum(actual["classes"], 1)) == ["classes"]


def test_assert_matches_takes_snr():
    fixture = Fixture({}, {"y": Y})
    fixture.assert_matches({"y": Y + NOISE / 10}, snr=15)
    with pytest.raises(AssertionError, match="signal-to-noise ratio is"):
        fixture.assert_matches({"y": Y + NOISE}, snr=15)
