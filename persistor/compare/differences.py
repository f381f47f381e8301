"""Measures how two arrays of one shape differ."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare.allowance import LEAST_DEFAULT_RTOL, Allowance, allowance_for
from persistor.compare.causes import GrossSample
from persistor.compare.sizes import largest_magnitude
from persistor.compare.tolerance import EXACT, Pair, Tolerance, UnsuitableError
from persistor.results import Agreement, Cause, TensorResult
from persistor.tensors import STRING, dtype_name, is_float, is_inexact

# Arrays are converted to float64 in blocks of this many values, so that memory use stays small.
BLOCK = 1 << 18
# A cosine or an IoU that is exactly `min` may be computed as slightly less.
FIGURE_ROUNDING = 1e-12
# An error this many times the golden's largest value is no noise.
_FAR_OUT_OF_RANGE = 10


def outside(golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Returns a mask of the values that are outside `tolerance`. The arrays have one shape."""
    return beyond(golden, actual, allowance_for(golden, tolerance))


def beyond(golden: np.ndarray, actual: np.ndarray, allowance: Allowance) -> np.ndarray:
    mask = np.zeros(golden.size, bool)
    for number, (expected, got) in enumerate(blocks(golden, actual)):
        error, size = _error_and_size(expected, got)
        allowed = allowance.part(golden.shape, number * BLOCK, size.size).at(size)
        mask[number * BLOCK : (number + 1) * BLOCK] = error > allowed
    return mask.reshape(golden.shape)


def allowed_errors(golden: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Returns the largest error that passes for each value of `golden`. It is always finite."""
    return allowance_for(golden, tolerance).at(magnitude(golden))


def absolute_error(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns |actual - golden|. Equal NaNs or infinities give 0, and unequal ones infinity."""
    if golden.dtype != actual.dtype and STRING not in (golden.dtype, actual.dtype):
        return _error_across_dtypes(golden, actual)
    if golden.dtype == STRING or golden.dtype == np.bool_:
        return np.asarray(golden != actual, dtype=np.float64)
    if not is_inexact(golden.dtype):
        # Unsigned subtraction wraps around to the exact distance, over the whole range of int64.
        high, low = np.maximum(golden, actual), np.minimum(golden, actual)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    golden, actual = widen(golden), widen(actual)
    if golden.dtype.kind == "c":
        real = absolute_error(golden.real, actual.real)
        return np.asarray(np.hypot(real, absolute_error(golden.imag, actual.imag)))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(actual - golden)
    same = (actual == golden) | (np.isnan(actual) & np.isnan(golden))
    return np.where(same, 0.0, np.where(np.isnan(error), np.inf, error))


def _error_across_dtypes(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns |actual - golden| for two dtypes. Large integers are subtracted exactly."""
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


def widen(values: np.ndarray) -> np.ndarray:
    """Converts `values` to float64, or to complex128 if they are complex."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def magnitude(golden: np.ndarray) -> np.ndarray:
    """Returns the absolute values, by which rtol is multiplied. Text, NaN and infinities give 0."""
    if golden.dtype == STRING:
        return np.zeros(golden.shape)
    size = np.abs(widen(golden))
    return np.where(np.isfinite(size), size, 0.0)


@dataclass
class Differences:
    mismatched: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    worst_index: int = 0
    """The flat index of the value that exceeds its tolerance by the most."""
    worst_excess: float = -1.0
    atol_needed: float = 0.0
    """The smallest atol that passes all values at the current rtol, or infinity if none does."""
    rtol_needed: float = 0.0
    lost_nans: int = 0
    """The number of values that are NaN only in the golden."""
    new_nans: int = 0


@np.errstate(all="ignore")
def measure(golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Differences:
    found = Differences()
    whole: Allowance | None = None
    is_default = is_inexact(golden.dtype) and not tolerance.has_bounds
    for number, (expected, got) in enumerate(blocks(golden, actual)):
        if expected.dtype == got.dtype != STRING and expected.tobytes() == got.tobytes():
            continue
        error, size = _error_and_size(expected, got)
        finite = np.isfinite(error)
        found.max_abs = _largest(error, finite, found.max_abs)
        found.max_rel = _largest(error / size, finite & (size > 0), found.max_rel)
        if is_default and (error <= LEAST_DEFAULT_RTOL * size).all():
            continue  # This saves measuring the output's size.
        whole = whole or allowance_for(golden, tolerance)
        allowance = whole.part(golden.shape, number * BLOCK, size.size)
        excess = error - allowance.at(size)
        if not (wrong := excess > 0).any():
            continue
        found.rtol_needed = _largest(allowance.rtol + excess / size, wrong, found.rtol_needed)
        found.atol_needed = _largest(error - allowance.rtol * size, wrong, found.atol_needed)
        found.mismatched += int(np.count_nonzero(wrong))
        if is_inexact(expected.dtype):
            was_nan, is_nan = np.isnan(widen(expected)), np.isnan(widen(got))
            found.lost_nans += int(np.count_nonzero(was_nan & ~is_nan))
            found.new_nans += int(np.count_nonzero(is_nan & ~was_nan))
        worst = int(np.argmax(excess))
        if excess[worst] > found.worst_excess:
            found.worst_excess, found.worst_index = float(excess[worst]), number * BLOCK + worst
    return found


@np.errstate(all="ignore")
def _error_and_size(golden: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (`absolute_error`, `magnitude`), with a fast path for finite floats."""
    if is_float(golden.dtype) and is_float(actual.dtype):
        expected = golden.astype(np.float64)
        error = np.abs(actual.astype(np.float64) - expected)
        if math.isfinite(error.max()):
            return error, np.abs(expected, out=expected)
    return absolute_error(golden, actual), magnitude(golden)


def _largest(values: np.ndarray, where: np.ndarray, at_least: float) -> float:
    return float(values.max(where=where, initial=at_least))


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Flattens equally sized arrays, and yields a tuple with the next block of each."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, BLOCK):
        yield tuple(array[start : start + BLOCK] for array in flat)


def row_blocks(*tables: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Splits tables of one shape into blocks of whole rows. There is always at least one block."""
    step = max(1, BLOCK // max(tables[0].shape[1], 1))
    for start in range(0, max(len(tables[0]), 1), step):
        yield tuple(table[start : start + step] for table in tables)


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" or is_float(dtype)


def require_real(values: np.ndarray) -> None:
    if not is_real(values.dtype):
        raise UnsuitableError(f"its dtype is {dtype_name(values.dtype)}, not a real number type")


def require_axis(values: np.ndarray, axis: int) -> None:
    if not -values.ndim <= axis < values.ndim:
        raise UnsuitableError(f"the output has no axis {axis}. Change the tolerance's `axis`")


def index_of(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(part) for part in np.unravel_index(flat_index, shape))


def reaches(figures: np.ndarray, threshold: float) -> np.ndarray:
    """Returns a mask of the cosines or IoUs in `figures` that are at least `threshold`."""
    return figures >= threshold - FIGURE_ROUNDING


def threshold_agreement(
    name: str, unit: str, figures: np.ndarray, threshold: float, tolerance: Tolerance
) -> Agreement:
    """Counts the samples whose cosine or IoU, given in `figures`, reaches `threshold`."""
    agreeing = int(np.count_nonzero(reaches(figures, threshold)))
    least = float(figures.min()) if figures.size else None
    return Agreement(name, unit, agreeing, figures.size, 1 - tolerance.mismatch, least, threshold)


def pooled(agreements: Iterable[Agreement]) -> Agreement:
    """Adds up one tensor's agreement in several cases, as if the cases were one batch."""
    parts = list(agreements)
    return replace(
        parts[0],
        agreeing=sum(part.agreeing for part in parts),
        total=sum(part.total for part in parts),
        least=min((part.least for part in parts if part.least is not None), default=None),
    )


@np.errstate(all="ignore")
def first_broken_sample(
    golden: np.ndarray, actual: np.ndarray, rows: np.ndarray
) -> GrossSample | None:
    """Looks at `rows` of two tables for NaN on one side, or for a float far out of range."""
    if not rows.size or not is_inexact(golden.dtype):
        return None
    limit = _FAR_OUT_OF_RANGE * largest_magnitude(golden) or math.inf
    step = max(1, BLOCK // golden.shape[1])
    for part in (rows[start : start + step] for start in range(0, len(rows), step)):
        errors = absolute_error(golden[part], actual[part]).max(axis=1)
        if (broken := np.flatnonzero(errors >= limit)).size:
            return GrossSample(int(part[broken[0]]), bool(np.isfinite(errors[broken[0]])))
    return None


def agreement_result(
    pair: Pair, agreement: Agreement, cause: Cause | None, gross: GrossSample | None = None
) -> TensorResult:
    """Returns the result for `pair`, with `agreement` and the largest errors for the report."""
    found = measure(pair.golden, pair.actual, EXACT)
    result = TensorResult(
        pair.name,
        agreement.is_enough,
        max_abs=found.max_abs,
        max_rel=None if math.isinf(found.max_rel) else found.max_rel,
        mismatched=agreement.total - agreement.agreeing,
        cause=cause,
        agreement=agreement,
    )
    return unexcused(result, gross if agreement.needed < 1 else None)


def unexcused(result: TensorResult, gross: GrossSample | None) -> TensorResult:
    """Fails `result` if there is a `gross` sample, whatever share of the samples may fail."""
    if gross is None:
        return result
    return replace(result, passed=False, cause=replace(gross, failure=result.cause))
