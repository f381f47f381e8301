"""Measures how two arrays of one shape differ, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from persistor.compare.tolerance import EXACT, Tolerance
from persistor.tensors import STRING, is_float, is_inexact

# Widening to float64 a block at a time keeps a huge tensor's comparison small in memory.
BLOCK = 1 << 18


@dataclass
class Differences:
    mismatched: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    worst_index: int = 0
    worst_excess: float = -1.0
    atol_needed: float = 0.0
    """With rtol as it is. Infinite where none would do."""
    rtol_needed: float = 0.0
    lost_nans: int = 0
    """The values that are NaN in the golden alone."""
    new_nans: int = 0


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, BLOCK):
        yield tuple(array[start : start + BLOCK] for array in flat)


def widen(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def absolute_error(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """0 where the values are the same (NaN and NaN too), infinite where just one is not finite."""
    if golden.dtype != actual.dtype and STRING not in (golden.dtype, actual.dtype):
        return _error_across_dtypes(golden, actual)
    if golden.dtype == STRING or golden.dtype == np.bool_:
        return np.asarray(golden != actual, dtype=np.float64)
    if not is_inexact(golden.dtype):
        # Unsigned arithmetic wraps to the exact distance, even across all of int64.
        high, low = np.maximum(golden, actual), np.minimum(golden, actual)
        return (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
    golden, actual = widen(golden), widen(actual)
    if golden.dtype.kind == "c":
        real = absolute_error(golden.real, actual.real)
        return np.hypot(real, absolute_error(golden.imag, actual.imag))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(actual - golden)
    same = (actual == golden) | (np.isnan(actual) & np.isnan(golden))
    return np.where(same, 0.0, np.where(np.isnan(error), np.inf, error))


def _error_across_dtypes(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Integers too large for a float64 are subtracted as Python's, which lose nothing."""
    golden, actual = np.broadcast_arrays(golden, actual)
    expected, got = np.broadcast_arrays(widen(golden), widen(actual))
    common = np.result_type(expected, got)
    error = np.array(absolute_error(expected.astype(common), got.astype(common)))
    if not (is_inexact(golden.dtype) and is_inexact(actual.dtype)):
        large = np.minimum(np.abs(expected.real), np.abs(got.real)) >= 2.0**52
        large &= np.isfinite(error)
        pairs = zip(_as_integers(golden[large]), _as_integers(actual[large]), strict=True)
        distances = [float(abs(one - other)) for one, other in pairs]
        error[large] = np.hypot(distances, (expected - got).imag[large])
    return error


def _as_integers(values: np.ndarray) -> list[int]:
    return [int(v) for v in (widen(values).real if is_inexact(values.dtype) else values).tolist()]


def magnitude(golden: np.ndarray) -> np.ndarray:
    """What rtol is multiplied by: 0 for a value that is not a finite number."""
    if golden.dtype == STRING:
        return np.zeros(golden.shape)
    return np.nan_to_num(np.abs(widen(golden)), nan=0.0, posinf=0.0)


def outside(golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """For each value, whether it fails its tolerance."""
    error = absolute_error(golden, actual)
    if not is_inexact(golden.dtype):
        return error > 0
    with np.errstate(over="ignore"):
        return np.isinf(error) | (error > tolerance.allowance(magnitude(golden)))


def measure(golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Differences:
    found = Differences()
    tolerance = tolerance if is_inexact(golden.dtype) else EXACT
    for number, (expected, got) in enumerate(blocks(golden, actual)):
        if expected.dtype == got.dtype != STRING and expected.tobytes() == got.tobytes():
            continue
        are_floats = is_float(expected.dtype) and is_float(got.dtype)
        if are_floats and (close := _all_close(expected, got, tolerance)):
            found.max_abs = max(found.max_abs, close[0])
            found.max_rel = max(found.max_rel, close[1])
            continue
        error, size = absolute_error(expected, got), magnitude(expected)
        finite = np.isfinite(error)
        with np.errstate(all="ignore"):
            excess = np.where(finite, error - tolerance.allowance(size), np.inf)
            relative = np.max(error / size, where=finite & (size > 0), initial=0.0)
            wrong = excess > 0
            rtol_needed = np.max((error - tolerance.atol) / size, where=wrong, initial=0.0)
            atol_needed = np.max(error - tolerance.rtol * size, where=wrong, initial=0.0)
        found.max_abs = max(found.max_abs, float(np.max(error, where=finite, initial=0.0)))
        found.max_rel = max(found.max_rel, float(relative))
        found.rtol_needed = max(found.rtol_needed, float(rtol_needed))
        found.atol_needed = max(found.atol_needed, float(atol_needed))
        found.mismatched += int(np.count_nonzero(wrong))
        if is_inexact(expected.dtype):
            was_nan, is_nan = np.isnan(widen(expected)), np.isnan(widen(got))
            found.lost_nans += int(np.count_nonzero(was_nan & ~is_nan))
            found.new_nans += int(np.count_nonzero(is_nan & ~was_nan))
        worst = int(np.argmax(excess))
        if excess[worst] > found.worst_excess:
            found.worst_excess, found.worst_index = float(excess[worst]), number * BLOCK + worst
    return found


def _all_close(
    golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> tuple[float, float] | None:
    """The usual case, quickly: the largest absolute and relative error, if all finite and fine."""
    with np.errstate(all="ignore"):
        golden = golden.astype(np.float64)
        error, size = np.abs(actual.astype(np.float64) - golden), np.abs(golden)
        largest = float(error.max())
        if not math.isfinite(largest) or not (error <= tolerance.allowance(size)).all():
            return None
        return largest, float((error / size).max(where=size > 0, initial=0.0))
