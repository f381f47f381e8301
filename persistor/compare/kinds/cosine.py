"""Every sample points the way that its golden does: their cosine reaches `min`.

A sample is all that lies under one index of the first axis, or each vector along `axis`. Values
that are not finite must be the same on both sides, and are then left out. A zero vector has no
direction, so it agrees with another zero vector alone.
"""

import math

import numpy as np

from persistor.compare import samples
from persistor.compare.agreement import (
    each_reaching,
    place_text,
    reaches,
    verdict_of,
    with_distance,
)
from persistor.compare.comparison import Comparison, Pair
from persistor.compare.differences import absolute_error, widen
from persistor.compare.options import read_axis, read_min
from persistor.compare.tolerance import Tolerance
from persistor.results import TensorResult

_DEFAULT_MIN = 0.9999


def _layout(values: np.ndarray, tolerance: Tolerance) -> tuple[tuple[int, ...], int]:
    """The shape in which the samples lie, and the length of each."""
    if tolerance.option("axis") is None and values.ndim > 1:
        return values.shape[:1], math.prod(values.shape[1:])
    axis = tolerance.setting("axis", -1)
    return samples.shape_without(values, axis), values.shape[axis]


def _vectors(values: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    if tolerance.option("axis") is None:
        return values.reshape(-1, _layout(values, tolerance)[1])
    return samples.vectors_along(values, tolerance.setting("axis", -1))


def _directions(vectors: np.ndarray) -> np.ndarray:
    """Scaled first, so that no square overflows or vanishes."""
    finite = np.nan_to_num(widen(vectors), nan=0.0, posinf=0.0, neginf=0.0)
    largest = np.abs(finite).max(axis=1, keepdims=True)
    scaled = finite / np.where(largest > 0, largest, 1.0)
    return np.asarray(scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1.0))


def _cosines(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    expected, got = _directions(golden), _directions(actual)
    cosines = np.einsum("ij,ij->i", expected, got).clip(-1.0, 1.0)
    cosines[(expected == got).all(axis=1)] = 1.0
    cosines[_lacks_numbers(golden, actual).any(axis=1)] = 0.0
    return np.asarray(cosines)


def _lacks_numbers(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(widen(golden)) & np.isfinite(widen(actual))
    return np.asarray(~is_finite & (absolute_error(golden, actual) > 0))


def _all_cosines(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.concatenate([_cosines(*block) for block in samples.row_blocks(golden, actual)])


def _judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    golden, actual = _vectors(pair.golden, tolerance), _vectors(pair.actual, tolerance)
    cosines = _all_cosines(golden, actual)
    threshold = tolerance.setting("min", _DEFAULT_MIN)
    agreement = each_reaching("cosine", "samples", cosines, threshold, tolerance)
    details = ""
    if not agreement.is_enough:
        worst = int(np.argmin(cosines))
        place = place_text(worst, _layout(pair.golden, tolerance)[0])
        details = f"The worst is sample {place}{_oddity(golden[worst], actual[worst])}."
    return with_distance(verdict_of(pair.name, agreement, details), pair)


def _oddity(golden: np.ndarray, actual: np.ndarray) -> str:
    if _lacks_numbers(golden, actual).any():
        return ", which has NaN or an infinity on one side alone"
    for side, vector in (("golden", golden), ("actual", actual)):
        if not widen(vector).any():
            return f", where the {side} is all zeros"
    return ""


def _misfit(values: np.ndarray, tolerance: Tolerance) -> str | None:
    if not samples.is_real(values.dtype):
        return samples.dtype_misfit(values)
    if fault := samples.axis_misfit(values, tolerance.setting("axis", -1)):
        return fault
    if _layout(values, tolerance)[1] < 2:
        return "a sample has fewer than 2 values, so it has no direction. Name another `axis`"
    return None


def _weakness(values: np.ndarray, tolerance: Tolerance) -> str | None:
    golden, threshold = _vectors(values, tolerance), tolerance.setting("min", _DEFAULT_MIN)
    for constant in (0.0, 1.0, -1.0):
        cosines = _all_cosines(golden, np.broadcast_to(constant, golden.shape))
        if np.mean(~reaches(cosines, threshold)) <= tolerance.mismatch:
            return (
                f"an output that is {constant:g} throughout would reach a cosine of {threshold}. "
                "Check the weights and the inputs, raise min, or compare by values."
            )
    return None


COMPARISON = Comparison(
    _judge,
    options={"min": read_min, "axis": read_axis},
    is_by_value=False,
    misfit=_misfit,
    weakness=_weakness,
)
