"""`compare: values` requires each value to be within tolerance, except a share of `mismatch`."""

import math
from dataclasses import replace

import numpy as np

from persistor.compare import differences
from persistor.compare.allowance import Allowance, size_of
from persistor.compare.causes import GrossSample, RowOrder, WrongRows, WrongValues
from persistor.compare.differences import Differences, index_of, measure, outside
from persistor.compare.tolerance import Comparison, Pair, Tolerance, round_up
from persistor.results import Agreement, TensorResult
from persistor.tensors import STRING, is_inexact

MEASURE = "values"
"""The `Agreement.measure` for a count of rows or elements that are within tolerance."""

# A wider tolerance is advised only for errors up to this share of the output's size, and for this
# share of wrong integers. Larger errors are a fault, which a tolerance would only hide.
_MOST_ADVISED_ERROR, _MOST_ADVISED_SHARE = 0.02, 0.1
# A sample of fewer values, such as a class id, is what `mismatch` is meant to excuse.
_FEWEST_VALUES_OF_GROSS_SAMPLE = 8


def judge_values(pair: Pair, tolerance: Tolerance) -> TensorResult:
    return _excused(pair, tolerance, _by_share(pair, tolerance))


def _by_share(pair: Pair, tolerance: Tolerance) -> TensorResult:
    found = measure(pair.golden, pair.actual, tolerance)
    passed = found.mismatched == 0 or found.mismatched / pair.golden.size <= tolerance.mismatch
    cause = None if passed else _wrong_values(pair, found, tolerance)
    is_text = pair.golden.dtype == STRING
    return TensorResult(
        pair.name,
        passed,
        max_abs=None if is_text else found.max_abs,
        max_rel=None if is_text or math.isinf(found.max_rel) else found.max_rel,
        mismatched=found.mismatched,
        cause=cause,
        nan_only=cause is not None and cause.nans is not None,
    )


def _excused(pair: Pair, tolerance: Tolerance, result: TensorResult) -> TensorResult:
    """Returns `result`, but failed if `mismatch` would have to excuse a grossly wrong sample."""
    if not (tolerance.mismatch and result.mismatched):
        return result
    golden, actual = (v.reshape(len(np.atleast_1d(v)), -1) for v in (pair.golden, pair.actual))
    shares = outside(pair.golden, pair.actual, tolerance).reshape(golden.shape).mean(axis=1)
    gross = differences.first_broken_sample(golden, actual, np.flatnonzero(shares))
    if golden.shape[1] >= _FEWEST_VALUES_OF_GROSS_SAMPLE and not gross:
        mostly_wrong = np.flatnonzero(shares > max(0.5, tolerance.mismatch)).tolist()
        lost = (GrossSample(row) for row in mostly_wrong if _is_lost(golden[row], actual[row]))
        gross = next(lost, None)
    return differences.unexcused(result, gross)


@np.errstate(all="ignore")
def _is_lost(golden: np.ndarray, actual: np.ndarray) -> bool:
    """Returns False for floats whose errors are less than half as large as the values."""
    if not is_inexact(golden.dtype):
        return True
    errors = differences.absolute_error(golden, actual)
    return bool(errors.sum() > differences.magnitude(golden).sum() / 2)


def judge_rows(pair: Pair, tolerance: Tolerance, axis: int, order: RowOrder) -> TensorResult:
    """Compares reordered rows by value, and also counts the rows that pass."""
    result = _by_share(pair, tolerance)
    total = math.prod(pair.golden.shape[: axis + 1])
    wrong = 0
    if result.mismatched:
        is_wrong = outside(pair.golden, pair.actual, tolerance).reshape(total, -1)
        wrong = int(is_wrong.any(axis=1).sum())
    unit = "boxes" if order is RowOrder.MATCHED_BOXES else "rows"
    agreement = Agreement(MEASURE, unit, total - wrong, total, 1 - tolerance.mismatch)
    if isinstance(result.cause, WrongValues):
        # Another tolerance could pair the rows differently, so no advice is given.
        values = replace(result.cause, passes_with=None)
        result = replace(result, cause=WrongRows(agreement, values, order, axis))
    result = replace(result, agreement=agreement)
    # A share of a detector's boxes may be wrong. `boxes.py` looks for gross samples.
    return result if order is RowOrder.MATCHED_BOXES else _excused(pair, tolerance, result)


def _wrong_values(pair: Pair, found: Differences, tolerance: Tolerance) -> WrongValues:
    golden, index = pair.golden, index_of(found.worst_index, pair.golden.shape)
    # A tensor that has become all NaN has a larger problem than its handling of NaN.
    is_all_nan = found.new_nans == golden.size > 1
    is_nan_only = found.mismatched == found.lost_nans + found.new_nans and not is_all_nan
    return WrongValues(
        found.mismatched,
        golden.size,
        index,
        golden[index],
        pair.actual[index],
        is_finite=math.isfinite(found.atol_needed),
        nans=(found.lost_nans, found.new_nans) if is_nan_only else None,
        passes_with=_passing_settings(pair, found, tolerance),
    )


def _passing_settings(
    pair: Pair, found: Differences, tolerance: Tolerance
) -> tuple[tuple[str, float], ...] | None:
    golden = pair.golden
    if not is_inexact(golden.dtype):
        share = round_up(found.mismatched / golden.size)
        is_near = share <= _MOST_ADVISED_SHARE and not tolerance.bounds_join
        by_share = TensorResult(pair.name, passed=True, mismatched=found.mismatched)
        passes = is_near and _excused(pair, replace(tolerance, mismatch=share), by_share).passed
        return (("mismatch", share),) if passes else None
    if not math.isfinite(found.atol_needed):
        return ()
    near = Allowance(0.0, _MOST_ADVISED_ERROR * size_of(golden, tolerance).largest)
    if differences.beyond(golden, pair.actual, near).any():
        return None
    # Writing one bound changes what the other, unwritten one means, so each is measured anew.
    rtol = tolerance.fixed_bounds()[0]
    atol = measure(golden, pair.actual, replace(tolerance, rtol=rtol, atol=0.0)).atol_needed
    if not atol:
        return (("rtol", rtol),)
    settings = [("atol", round_up(atol))]
    rtol = round_up(measure(golden, pair.actual, replace(tolerance, rtol=rtol)).rtol_needed)
    return tuple(settings + ([("rtol", rtol)] if 0 < rtol <= _MOST_ADVISED_SHARE else []))


COMPARISON = Comparison(judge_values)
