"""`compare: cosine` requires each sample's cosine similarity with its golden to reach `min`.

A sample is everything under one index of the first axis, or each vector along `axis` if that is
set. NaN and infinities must be the same on both sides, and are then left out. A zero vector has no
direction, so it agrees only with another zero vector.
"""

import math

import numpy as np

from persistor.compare import differences
from persistor.compare.causes import GrossSample, LowCosine, Weakness, WeaknessKind
from persistor.compare.differences import absolute_error, reaches, row_blocks, widen
from persistor.compare.tolerance import (
    Comparison,
    Pair,
    Tolerance,
    UnsuitableError,
    read_axis,
    read_min,
)
from persistor.results import TensorResult

_DEFAULT_MIN = 0.9999


def _samples(values: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Returns `values` rearranged so that each sample is one vector along the last axis."""
    if tolerance.option("axis") is None and values.ndim > 1:
        return values.reshape(len(values), math.prod(values.shape[1:]))
    return np.moveaxis(np.atleast_2d(values), _axis(values, tolerance), -1)


def _axis(values: np.ndarray, tolerance: Tolerance) -> int:
    return tolerance.setting("axis", -1) if values.ndim > 1 else -1


def _table(samples: np.ndarray) -> np.ndarray:
    return samples.reshape(-1, samples.shape[-1])


def _directions(vectors: np.ndarray) -> np.ndarray:
    """Returns each row as a unit vector. Rows are scaled first to avoid overflow and underflow."""
    finite = np.nan_to_num(widen(vectors), nan=0.0, posinf=0.0, neginf=0.0)
    largest = np.abs(finite).max(axis=1, keepdims=True)
    scaled = finite / np.where(largest > 0, largest, 1.0)
    return np.asarray(scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1.0))


def _cosines(golden_table: np.ndarray, actual_table: np.ndarray) -> np.ndarray:
    parts = []
    for golden, actual in row_blocks(golden_table, actual_table):
        expected, got = _directions(golden), _directions(actual)
        cosines = np.einsum("ij,ij->i", expected, got).clip(-1.0, 1.0)
        cosines[(expected == got).all(axis=1)] = 1.0
        cosines[_differs_in_finiteness(golden, actual).any(axis=1)] = 0.0
        parts.append(cosines)
    return np.concatenate(parts)


def _differs_in_finiteness(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(widen(golden)) & np.isfinite(widen(actual))
    return np.asarray(~is_finite & (absolute_error(golden, actual) > 0))


def _judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    samples = _samples(pair.golden, tolerance)
    golden, actual = _table(samples), _table(_samples(pair.actual, tolerance))
    cosines, threshold = _cosines(golden, actual), tolerance.setting("min", _DEFAULT_MIN)
    agreement = differences.threshold_agreement("cosine", "samples", cosines, threshold, tolerance)
    cause = None
    if not agreement.is_enough:
        worst = int(np.argmin(cosines))
        cause = LowCosine(
            agreement,
            differences.index_of(worst, samples.shape[:-1]),
            is_finite=not _differs_in_finiteness(golden[worst], actual[worst]).any(),
            golden_is_zero=not widen(golden[worst]).any(),
            actual_is_zero=not widen(actual[worst]).any(),
        )
    gross = None
    if cosines.size and cosines.min() < threshold / 2:
        worst = int(np.argmin(cosines))
        gross = GrossSample(worst, not _differs_in_finiteness(golden[worst], actual[worst]).any())
    return differences.agreement_result(pair, agreement, cause, gross)


def _check_golden(values: np.ndarray, tolerance: Tolerance) -> None:
    differences.require_real(values)
    differences.require_axis(values, tolerance.setting("axis", -1))
    if _samples(values, tolerance).shape[-1] < 2:
        raise UnsuitableError(
            "a sample of under 2 values has no direction. Set the option `axis` to a longer axis"
        )


def _weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    golden, threshold = _table(_samples(values, tolerance)), tolerance.setting("min", _DEFAULT_MIN)
    for constant in (0.0, 1.0, -1.0):
        cosines = _cosines(golden, np.broadcast_to(constant, golden.shape))
        if np.mean(~reaches(cosines, threshold)) <= tolerance.mismatch:
            return Weakness(
                WeaknessKind.CONSTANT_REACHES_COSINE, limit=threshold, constant=constant
            )
    return None


COMPARISON = Comparison(
    _judge,
    options={"min": read_min, "axis": read_axis},
    is_by_value=False,
    check_golden=_check_golden,
    weakness=_weakness,
)
