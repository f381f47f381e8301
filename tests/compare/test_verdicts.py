import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from persistor.compare import Tolerance, compare_tensor, differences
from persistor.reports.sentences.comparisons import tensor_line
from persistor.results import Agreement, TensorResult

DEFAULT = Tolerance()
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=4)
FINITE = st.floats(-1e6, 1e6, width=32)


def verdict(golden, actual, tolerance=DEFAULT, dtype=None):
    return compare_tensor("t", np.array(golden, dtype), np.array(actual, dtype), tolerance)


@given(
    hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.complex_number_dtypes(), SHAPES)
)
def test_an_array_matches_itself(array):
    assert verdict(array, array, Tolerance(0, 0)).passed


@given(st.data(), st.floats(0, 1), st.floats(0, 1))
def test_floats_fail_exactly_where_numpy_finds_them_apart(data, rtol, atol):
    golden = data.draw(hnp.arrays("f4", SHAPES))
    actual = data.draw(hnp.arrays("f4", golden.shape))
    with np.errstate(invalid="ignore"):
        close = np.isclose(actual.astype("f8"), golden.astype("f8"), rtol, atol, equal_nan=True)
    found = verdict(golden, actual, Tolerance(rtol, atol))
    assert (found.mismatched, found.passed) == (np.count_nonzero(~close), bool(close.all()))


@given(
    hnp.arrays("f4", 6, elements=FINITE), hnp.arrays("f4", 6, elements=st.floats(-1, 1, width=32))
)
def test_each_tolerance_that_the_message_offers_passes(golden, noise):
    assume(np.abs(golden).max() > 1e-20)
    actual = golden * (1 + noise / 100)
    found = verdict(golden, actual)
    offers = re.findall(r"(rtol|atol) (\S+?)(?= or |\.$)", tensor_line(found))
    assert bool(offers) != found.passed
    for key, value in offers:
        assert verdict(golden, actual, Tolerance(**{key: float(value)})).passed


@given(hnp.integer_dtypes(endianness="=") | hnp.unsigned_integer_dtypes(endianness="="), st.data())
def test_integers_never_pass_on_rtol_or_atol(dtype, data):
    golden, actual = (data.draw(hnp.from_dtype(dtype)) for _ in range(2))
    found = verdict(golden, actual, Tolerance(rtol=1e9, atol=1e30))
    assert found.passed == (golden == actual)
    assert found.max_abs == float(abs(int(golden) - int(actual)))


def test_the_message_names_count_place_values_and_remedy():
    found = verdict([[1, 2], [3, 4]], [[1, 2.01], [3.03125, 4]], dtype="f4")
    assert tensor_line(found) == (
        "t: 2 of 4 values differ; worst at [1, 0]: golden 3.0, actual 3.03125. "
        "It would pass with atol 0.031 or rtol 0.011."
    )
    assert (found.max_abs, found.max_rel) == (1 / 32, pytest.approx(1 / 96))


@pytest.mark.parametrize(
    ("golden", "actual"),
    [
        ([1.0, 2.0], [1.5, 2.0]),
        ([[3e5, 0.2], [4e5, 0.9]], [[3e5, 0.8], [4e5, 0.1]]),
        ([1, 2, 3, 4], [1, 2, 0, 0]),
    ],
)
def test_no_wider_tolerance_is_advised_for_broken_values(golden, actual):
    found = verdict(golden, actual)
    assert not found.passed
    assert "pass" not in tensor_line(found)


def test_the_worst_place_is_found_across_blocks():
    golden = np.zeros(2 * differences.BLOCK + 5, "f4")
    actual = golden.copy()
    actual[[3, -2]] = 1, 2
    assert f"2 of {golden.size:,} values differ; worst at [{golden.size - 2}]" in tensor_line(
        verdict(golden, actual)
    )


@pytest.mark.parametrize(
    ("golden", "actual", "passes"),
    [
        ([np.nan, 1], [np.nan, 1], True),
        ([np.nan, 1], [1, np.nan], False),
        ([np.inf], [-np.inf], False),
        ([np.inf], [1e300], False),
        ([0.0], [-0.0], True),
        ([complex(np.nan, 1)], [complex(np.nan, 9e9)], False),
        ([complex(np.nan, 1)], [complex(np.nan, 1)], True),
    ],
)
def test_values_that_are_not_finite_match_only_themselves(golden, actual, passes):
    assert verdict(golden, actual, Tolerance(rtol=10, atol=10)).passed == passes


def test_mismatch_allows_its_share_and_no_more():
    golden, share = np.zeros(1000, int), Tolerance(mismatch=0.002)
    assert verdict(golden, np.arange(1000) < 2, share, int).passed
    assert "It would pass with mismatch 0.0031" in tensor_line(
        verdict(golden, np.arange(1000) < 3, share, int)
    )


def test_strings_are_exact():
    assert "golden b'a', actual b'a '" in tensor_line(
        verdict([b"a", b"b"], [b"a ", b"b"], dtype=object)
    )


@pytest.mark.parametrize(
    "tolerance", [DEFAULT, Tolerance(compare="shape")], ids=["values", "shape"]
)
def test_shapes_and_dtypes_must_be_equal(tolerance):
    ones = np.ones((1, 2), "f4")
    assert "shape is [2], and the golden's is [1, 2]" in tensor_line(
        verdict(ones, ones[0], tolerance)
    )
    assert "dtype is float64" in tensor_line(verdict(ones, ones.astype("f8"), tolerance))


def test_long_texts_are_shown_where_they_differ():
    found = verdict([b"a" * 500 + b"this"], [b"a" * 500 + b"that"], dtype=object)
    assert re.search(r"golden \.\.\.b'a+this', actual \.\.\.b'a+that'", tensor_line(found))


def test_a_failure_without_a_cause_is_described_by_its_agreement():
    failed = TensorResult("t", passed=False, agreement=Agreement("position", "points", 1, 3, 0.5))
    assert tensor_line(failed) == "t: position agrees on 1 of 3 points; 50% must."
