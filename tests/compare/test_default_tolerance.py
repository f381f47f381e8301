import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from persistor import Fixture
from persistor.compare import Tolerance, ToleranceOverride, compare_all, fit_to_runs
from persistor.compare.differences import BLOCK
from persistor.compare.tolerance import FIXED
from tests.compare.judging import judged, said

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(20, 64)).astype("f4"), RANDOM.normal(size=(64, 16)).astype("f4")
Y = X @ W
PRICES = np.stack([3e5 + 1e4 * X[:, 0], expit(X[:, 1])], axis=1)


def passes(golden, actual, **keys):
    return judged("values", golden, np.asarray(actual, golden.dtype), **keys).passed


def runs_pass(goldens, actuals, **context):
    tolerances = fit_to_runs(lambda _: Tolerance(), goldens, **context)
    runs = zip(goldens, actuals, tolerances, strict=True)
    return [all(t.passed for t in compare_all({"y": g["y"]}, {"y": a}, t)) for g, a, t in runs]


@given(st.integers(-25, 25), st.integers(0, 1000), st.sampled_from([1, 20]))
def test_at_any_size_another_order_of_summing_passes_and_one_percent_fails(power, seed, samples):
    x = np.random.default_rng(seed).normal(size=(samples, 64)).astype("f4") * np.float32(
        10.0**power
    )
    golden = x @ W
    assert passes(golden, sum(x[:, [i]] * W[i] for i in reversed(range(64))))
    assert not passes(golden, x @ (W * np.float32(1.01)))
    assert not passes(golden, np.zeros_like(golden))


@pytest.mark.parametrize("samples", [1, 4, 20])
@pytest.mark.parametrize("probability", [None, 0.0])
def test_a_probability_beside_a_price_is_judged_by_its_own_size(samples, probability):
    golden = PRICES[:samples].copy()
    golden[0, 1] = golden[0, 1] if probability is None else probability
    assert passes(golden, golden + np.float32([0.1, 1e-7]))
    assert not passes(golden, golden + np.float32([0, 0.01]))


@pytest.mark.parametrize("axis", [1, 2])
def test_tiny_columns_are_found_on_either_axis_and_in_every_block(axis):
    golden = RANDOM.normal(size=(2, BLOCK // 4, 6)).astype("f4") * np.float32([1] * 5 + [1e-7])
    actual = golden.copy()
    actual[1, -9:, 5] = 0
    pair = (np.ascontiguousarray(np.moveaxis(side, 2, axis)) for side in (golden, actual))
    assert judged("values", *pair).mismatched == 9


def test_a_column_that_cancels_in_every_sample_keeps_the_others_error():
    golden = (np.float32([5, -3, 4, 1e-3]) + 1e-4 * Y[:, :4]).astype("f4")
    assert passes(golden, golden + np.float32(5e-6))


def test_a_single_value_near_zero_is_judged_by_the_other_runs():
    goldens = [{"y": np.float32([[value]])} for value in (40, -25, 1e-2, 9)]
    actuals = [golden["y"] + np.float32(3e-5) for golden in goldens]
    assert all(runs_pass(goldens, actuals))
    assert not passes(goldens[2]["y"], actuals[2])


def test_a_run_on_large_inputs_does_not_excuse_a_run_on_small_ones():
    goldens = [{"y": Y[:2] * 3**power} for power in range(8)]
    found = runs_pass(goldens, [g["y"] + np.float32(0.005) for g in goldens])
    assert (found[0], found[-1]) == (False, True)


def test_state_widens_only_the_later_runs():
    goldens = [{"y": Y[:1]}] * 200
    actuals = [Y[:1] + np.float32(3e-3)] * 200
    assert runs_pass(goldens, actuals, has_state=True)[::199] == [False, True]
    assert not any(runs_pass(goldens, actuals))
    assert not any(runs_pass(goldens, [Y[:1] * np.float32(1.01)] * 200, has_state=True))


def test_rare_classes_may_have_their_logits_error_but_no_more():
    logits = np.float32([[900, 880, 850, 0]])
    golden = softmax(logits, axis=1)
    assert golden[0, 3] == 0
    assert passes(golden, softmax(logits + np.float32([0, 2e-3, -2e-3, 0]), axis=1))
    assert not passes(golden, softmax(logits * 1.01, axis=1))
    assert not passes(golden, [[1, 0, 0, 0]])


def test_a_saturating_end_may_have_the_error_of_its_logits():
    logits = np.float32([[0.1, -500, -17]])
    goldens = [{"y": expit(logits), "logits": logits}]
    actual = np.float32([[expit(0.101), 0, 1.2e-7]])
    assert runs_pass(goldens, [actual], behind={"y": "logits"}) == [True]
    assert runs_pass(goldens, [actual]) == [False]


def test_a_saturated_sigmoid_may_be_zero_but_a_scaled_one_may_not():
    saturated, scaled = {"y": expit(Y / 9 - 20), "z": Y / 9 - 20}, {"y": expit(Y) * 1e-7, "z": Y}
    assert runs_pass([saturated], [0 * Y], behind={"y": "z"}) == [True]
    assert runs_pass([scaled], [0 * Y], behind={"y": "z"}) == [False]


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("f2", 1e-3, 1e-2),
        (ml_dtypes.bfloat16, 8e-3, 5e-2),
        ("f8", 1e-6, 1e-3),
        ("c8", 1e-6, 1e-3),
    ],
)
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_each_dtype_may_round_as_much_as_it_must(dtype, right, wrong, size):
    values = (np.fft.fft(Y) if dtype == "c8" else Y.astype("f8")) * size
    golden = values.astype(dtype)
    assert passes(golden, values + right / 2 * np.abs(values).max())
    assert not passes(golden, values * (1 + wrong))


def test_a_written_bound_is_neither_scaled_nor_dropped():
    tiny, large = Y * np.float32(1e-8), Y * 1000
    assert passes(tiny, 0 * tiny, atol=1e-5)
    assert not passes(tiny, 0 * tiny, rtol=1e-3)
    assert passes(tiny, tiny * 1.0009, rtol=1e-3)
    assert passes(large, large + 0.1)
    assert not passes(large, large + 0.1, atol=1e-3)
    assert not passes(large, large + 0.1, rtol=1e-6)


SCORES, FLATTER = np.float32([[0.9, 0.1], [0.2, 0.8]]), np.float32([[0.6, 0.4], [0.4, 0.6]])


@pytest.mark.parametrize("compare", ["top_k", "decisions"])
def test_a_bound_beside_a_comparison_applies_and_an_inherited_one_does_not(compare):
    assert "every value must be within" in said(compare, SCORES, FLATTER, atol=0.2)
    assert judged(compare, SCORES, FLATTER, atol=0.31).passed
    inherited = ToleranceOverride(compare=compare).over(FIXED)
    on_command_line = ToleranceOverride(atol=0.2).over(inherited)
    for tolerance, passed in ((inherited, True), (on_command_line, False)):
        assert (
            compare_all({"t": SCORES}, {"t": FLATTER}, lambda _, t=tolerance: t)[0].passed == passed
        )


BOUND = st.none() | st.floats(0, 0.5)
OVERRIDES = st.builds(
    ToleranceOverride,
    BOUND,
    BOUND,
    BOUND,
    st.sampled_from([None, "values", "top_k", "shape", "unordered"]),
    snr=BOUND,
    accuracy_drop=BOUND,
)


@given(OVERRIDES, OVERRIDES)
def test_a_stored_tolerance_is_read_back_unchanged(first, second):
    tolerance = second.over(first.over(Tolerance()))
    assert Tolerance.from_stored(json.loads(json.dumps(tolerance.as_stored()))) == tolerance
    assert not tolerance.is_weaker_than(tolerance)


def test_a_released_record_keeps_its_meaning():
    keys = {"rtol": 1e-4, "atol": 1e-5, "mismatch": 0.0}
    assert Tolerance.from_stored(keys | {"compare": "values"}) == FIXED
    assert not Tolerance.from_stored(keys | {"compare": "top_k"}).bounds_join


def test_a_fixture_without_a_record_keeps_the_fixed_tolerance(tmp_path):
    tiny = {"y": Y * np.float32(1e-8)}
    with pytest.raises(AssertionError):
        Fixture({}, tiny).assert_matches({"y": 0 * Y})
    Fixture({}, tiny, path=tmp_path).assert_matches({"y": 0 * Y})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"snr": 60}),
        ({"snr": 20}, {"snr": 10}),
        ({"snr": 20, "scale": 0.1}, {"snr": 20}),
        ({"compare": "top_k", "atol": 1e-6}, {"compare": "top_k"}),
        ({"accuracy_drop": 0.01}, {"accuracy_drop": 0.02}),
    ],
)
def test_a_dropped_or_wider_bound_is_weaker(old, new):
    then, now = (ToleranceOverride.of(keys).over(Tolerance()) for keys in (old, new))
    assert now.is_weaker_than(then)
    assert not then.is_weaker_than(now)


def test_logits_that_move_by_a_twenty_thousandth_fail():
    golden = np.float32([[-4.28, 4.64], [4.78, -3.84]])
    assert not passes(golden, golden * np.float32(1 + 5e-5))
    assert passes(golden, golden * np.float32(1 + 5e-6))


def test_an_error_within_the_old_rtol_is_advised_that_rtol_and_not_an_atol_of_0():
    fixture = Fixture({}, {"y": (golden := np.float32([[-4.5, 4.5]]))})
    with pytest.raises(AssertionError, match=r"would pass with rtol 0\.0001\.$"):
        fixture.assert_matches({"y": golden * np.float32(1.00007)})
    fixture.assert_matches({"y": golden * np.float32(1.00007)}, rtol=1e-4)


@pytest.mark.parametrize(("error", "passes"), [(3e-5, True), (1e-4, False)])
def test_a_large_output_may_have_the_rounding_of_a_deep_model(error, passes):
    golden = np.linspace(-4, 4, 8000, dtype=np.float32)
    [result] = compare_all({"y": golden}, {"y": golden + 4 * error}, lambda _: Tolerance())
    assert result.passed == passes
