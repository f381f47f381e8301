import numpy as np
import pytest

from tests.compare.judging import warned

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
        (SOFTMAX, {}, "of its 1,000 values are below atol 1e-05"),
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
