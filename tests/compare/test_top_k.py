import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.compare.differences import pooled
from persistor.errors import UsageError
from persistor.reports.sentences.comparisons import agreement_text, tensor_line
from tests.compare.judging import judged, warned


def test_failure_gives_the_count_and_the_samples_but_no_advice():
    golden = np.eye(20, dtype="f4")
    actual = golden.copy()
    actual[:4] = golden[4:8]
    verdict = judged("top_k", golden, actual, min=0.85)
    assert tensor_line(verdict).startswith("t: top-1 agrees on 16 of 20 samples; 85% must.")
    assert "sample 0 (golden class 0, actual class 4)" in tensor_line(verdict)
    assert "would pass" not in tensor_line(verdict)
    passing = judged("top_k", golden, actual, min=0.8)
    assert (passing.passed, passing.agreement.agreeing, passing.agreement.total) == (True, 16, 20)
    assert judged("top_k", golden, actual, mismatch=0.2).passed
    assert not judged("top_k", golden, actual, mismatch=0.19).passed


@given(st.integers(0, 2**32 - 1), st.integers(1, 5), st.sampled_from([0, 1, -1]))
def test_count_is_that_of_a_stable_sort(seed, k, axis):
    random = np.random.default_rng(seed)
    golden = random.random((6, 7, 8))
    actual = (golden * 6 + random.random(golden.shape)).round()  # Many ties, as in int8.
    best = [np.argsort(-v, axis, kind="stable").take(range(k), axis) for v in (golden, actual)]
    same = (np.sort(best[0], axis) == np.sort(best[1], axis)).all(axis) & (np.ptp(actual, axis) > 0)
    found = judged("top_k", golden, actual, k=k, axis=axis).agreement
    assert (found.agreeing, found.total) == (same.sum(), same.size)


@pytest.mark.parametrize(
    ("golden", "actual", "passes"),
    [
        ([0.9, 0.1, 0.0], [0.3, 0.3, 0.3], False),
        ([0.9, 0.1, 0.0], [np.nan, 0.1, 0.0], False),
        ([0.9, 0.1, 0.0], [0.9, 0.1, np.nan], False),
        ([0.9, np.nan, 0.0], [0.9, np.nan, 0.0], True),
        ([0.5, 0.5, 0.0], [0.4, 0.6, 0.0], True),
        ([0.4, 0.6, 0.0], [0.5, 0.5, 0.0], False),
        ([0.0, 0.0, 0.0], [0.0, 1.0, 0.0], False),
        ([1.0, -np.inf, 0.0], [2.0, -np.inf, 0.0], True),
        ([2**60, 2**60 + 1, 0], [2**60 + 1, 2**60, 0], False),
        (np.int8([-128, 127, 0]), np.int8([-128, 1, 0]), True),
    ],
)
def test_ties_and_values_that_are_not_numbers(golden, actual, passes):
    assert judged("top_k", [golden], [actual]).passed == passes


def test_second_place_that_ties_does_not_excuse_a_missing_first():
    assert not judged("top_k", [[0.6, 0.2, 0.2, 0.0]], [[0.0, 0.5, 0.4, 0.1]], k=2).passed


@pytest.mark.parametrize(
    ("golden", "keys", "words"),
    [
        (np.eye(3), {"k": 3}, "k is 3, and axis -1 has size 3"),
        (np.ones((4, 1)), {}, "any scores would have the same classes"),
        (np.eye(3), {"axis": 2}, "no axis 2"),
        (np.int64([3, 1, 2]), {}, "class ids"),
        (np.array([b"a", b"b"], object), {}, "dtype is string"),
    ],
)
def test_output_that_it_does_not_suit_is_refused_and_never_passed_unseen(golden, keys, words):
    with pytest.raises(UsageError, match=words):
        warned("top_k", golden, **keys)
    verdict = judged("top_k", golden, golden + golden, **keys)
    assert not verdict.passed
    assert "compared by values" in tensor_line(verdict)


def test_golden_that_names_no_class_is_weak():
    assert "ties with the lowest" in warned("top_k", np.full((2, 5), 0.2))
    assert "ties with the lowest" in warned("top_k", np.eye(5), k=2)
    assert "holds no values" in warned("top_k", np.zeros((0, 5)))
    assert "class ids" in warned("top_k", np.int64([[3, 1, 2]]))
    assert not warned("top_k", np.eye(5))


def test_cases_add_up_as_one_batch():
    golden, actual = np.eye(5), np.eye(5)[[0, 1, 2, 3, 0]]
    cases = [judged("top_k", g, a, min=0.8).agreement for g, a in zip(golden, actual, strict=True)]
    assert pooled(cases) == judged("top_k", golden, actual, min=0.8).agreement
    assert pooled(cases).is_enough
    assert agreement_text(cases[0]) == "top-1 agrees on 1 of 1 sample"
