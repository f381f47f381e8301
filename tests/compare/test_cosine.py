import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.errors import UsageError
from tests.compare.judging import judged, said, warned


@given(st.integers(0, 2**32 - 1), st.sampled_from([1e-300, 1.0, 1e300]), st.sampled_from([None, 2]))
def test_least_cosine_is_that_of_the_formula_at_any_scale(seed, scale, axis):
    golden, actual = np.random.default_rng(seed).random((2, 3, 4, 5))
    g, a = (v.reshape(-1, 5 if axis else 20) for v in (golden, actual))
    cosines = (g * a).sum(1) / np.sqrt((g * g).sum(1) * (a * a).sum(1))
    found = judged("cosine", golden * scale, actual * scale, min=0.8, axis=axis).agreement
    assert found.least == pytest.approx(cosines.min())
    assert (found.agreeing, found.total) == ((cosines >= 0.8).sum(), len(cosines))
    assert judged("cosine", golden, actual, min=found.reached, axis=axis).passed


def test_failure_gives_the_least_and_its_sample():
    golden, actual = [[1.0, 0], [1, 0]], [[2.0, 0], [1, 1]]
    assert said("cosine", golden, actual, min=0.99) == (
        "t: cosine reaches 0.99 on 1 of 2 samples, and the least is 0.7071. The worst is sample 1."
    )
    assert judged("cosine", golden, actual, min=0.99, mismatch=0.5).passed


def test_figure_just_short_is_not_printed_as_enough():
    assert "least is 0.99999949" in said("cosine", [1.0, 0], [1, 1.001e-3], min=1)


@pytest.mark.parametrize(
    ("golden", "actual", "passes"),
    [
        ([0.0, 0.0], [0.0, 0.0], True),
        ([0.0, 0.0], [1e-30, 0.0], False),
        ([1.0, 2.0], [0.0, 0.0], False),
        ([1.0, 2.0], [-1.0, -2.0], False),
        ([1.0, 0.0], [1.0, np.nan], False),
        ([1.0, 0.0], [1.0, np.inf], False),
        ([1.0, 2.0, -np.inf], [2.0, 4.0, -np.inf], True),
        ([1.0, 0.0, np.nan], [0.0, 1.0, np.nan], False),
        (np.int8([-128, 127]), np.int8([-128, 127]), True),
    ],
)
def test_zero_vectors_and_values_that_are_not_numbers(golden, actual, passes):
    assert judged("cosine", golden, actual, min=0.5).passed == passes


def test_golden_that_a_constant_would_match_is_weak():
    assert "1 throughout" in warned("cosine", [[100.0, 100.1, 99.9]], min=0.99)
    assert "0 throughout" in warned("cosine", np.zeros((2, 3)))
    assert "holds no values" in warned("cosine", np.zeros((0, 3)))
    assert judged("cosine", np.zeros((0, 3)), np.zeros((0, 3))).agreement.total == 0
    assert not warned("cosine", np.eye(3), min=0.9)
    with pytest.raises(UsageError, match="no direction"):
        warned("cosine", np.ones((5, 1)))
