import numpy as np
import pytest

from persistor.compare import ConstantAnswers
from persistor.reports.sentences import sentence
from tests.compare.judging import tolerance_of, warned

NOISE = np.random.default_rng(0).standard_normal(1000).astype("f4")
SOFTMAX = np.exp(NOISE * 8) / np.exp(NOISE * 8).sum()


def found(values, **tolerance):
    return warned(tolerance.pop("compare", "values"), values, **tolerance)


@pytest.mark.parametrize(
    ("values", "tolerance", "words"),
    [
        (0.25 + NOISE * 1e-6, {}, "within tolerance of one constant, 0.25"),
        (np.zeros((8, 8), "i8"), {}, "one constant, 0"),
        (np.arange(10_000) == 5, {"mismatch": 0.001}, "one constant, False"),
        (np.array([b"a", b"a"], object), {}, "one constant, b'a'"),
        (SOFTMAX, {"atol": 1e-5}, "of its 1,000 values are below atol 1e-05"),
        (np.full(3, np.nan), {}, "all its values are NaN"),
        (np.zeros((0, 4)), {}, "holds no values"),
    ],
)
def test_a_golden_that_could_hardly_fail_is_named(values, tolerance, words):
    assert words in found(values, **tolerance)


@pytest.mark.parametrize(
    ("values", "tolerance"),
    [
        (NOISE, {}),
        (np.maximum(NOISE - 0.3, 0), {}),
        (SOFTMAX, {}),
        (NOISE * 1e-7, {}),
        (SOFTMAX, {"atol": 1e-30}),
        (np.float32(0.7), {}),
        ([7], {}),
        (np.arange(10_000) == 5, {}),
        ([np.nan, 1.0, 2.0], {}),
        (np.zeros(5), {"compare": "shape"}),
    ],
)
def test_a_sound_golden_gets_no_warning(values, tolerance):
    assert found(values, **tolerance) == ""


def unable_to_fail(cases, compare="values", **keys):
    answers = ConstantAnswers(lambda _: tolerance_of(compare, **keys))
    for case in cases:
        answers.add({"t": np.asarray(case, "f4")})
    return " ".join(map(sentence, answers.weaknesses()))


SCORES = [[[0.9 - n / 50, 0.1 + n / 50]] for n in range(8)]


@pytest.mark.parametrize(
    ("cases", "keys", "words"),
    [
        ([[np.nan, np.nan]] * 2, {}, "all its values are NaN"),
        ([[np.nan, np.nan]], {"compare": "top_k"}, "all its values are NaN"),
        ([[0.5, 0.5]] * 2, {"snr": 20}, "one constant, 0.5"),
        ([NOISE * 1e-7], {"atol": 1e-5}, "within tolerance of one constant"),
        (SCORES, {"compare": "top_k"}, "8 of its 8 samples have class 0"),
        (SCORES, {"compare": "decisions", "min": 0.9}, "a copy of the first sample"),
        (SCORES, {"atol": 0.3}, "a copy of the first sample"),
        ([np.zeros((1, 3, 4))] * 2, {"compare": "iou"}, "no box"),
    ],
)
def test_cases_that_a_constant_answer_passes_are_found(cases, keys, words):
    assert words in unable_to_fail(cases, **keys)


@pytest.mark.parametrize(
    ("cases", "keys"),
    [
        ([[0.5, 0.5], [0.7, 0.7]], {}),
        (SCORES, {}),
        (SCORES, {"compare": "top_k", "snr": 20}),
        (SCORES, {"snr": 5}),
        ([np.zeros((1, 1, 4)), [[[0, 0, 2, 2]]]], {"compare": "iou"}),
    ],
)
def test_one_case_that_can_fail_is_enough(cases, keys):
    assert unable_to_fail(cases, **keys) == ""
