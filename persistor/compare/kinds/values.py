"""`compare: values` requires each value to be within tolerance, except a share of `mismatch`."""

import math
from dataclasses import replace

import numpy as np

from persistor.compare.causes import RowOrder, WrongRows, WrongValues
from persistor.compare.differences import Differences, index_of, measure, outside, row_blocks
from persistor.compare.tolerance import Comparison, Pair, Tolerance, round_up
from persistor.results import Agreement, TensorResult
from persistor.tensors import STRING, is_inexact

MEASURE = "values"
"""The `Agreement.measure` for a count of rows or elements that are within tolerance."""


def judge_values(pair: Pair, tolerance: Tolerance) -> TensorResult:
    found = measure(pair.golden, pair.actual, tolerance)
    passed = found.mismatched == 0 or found.mismatched / pair.golden.size <= tolerance.mismatch
    cause = None if passed else _wrong_values(pair, found)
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


def judge_rows(pair: Pair, tolerance: Tolerance, axis: int, order: RowOrder) -> TensorResult:
    """Compares reordered rows by value, and also counts the rows that pass."""
    result = judge_values(pair, tolerance)
    total = math.prod(pair.golden.shape[: axis + 1])
    wrong = 0
    if result.mismatched:
        rows = row_blocks(pair.golden.reshape(total, -1), pair.actual.reshape(total, -1))
        wrong = sum(int(outside(g, a, tolerance).any(axis=1).sum()) for g, a in rows)
    unit = "boxes" if order is RowOrder.MATCHED_BOXES else "rows"
    agreement = Agreement(MEASURE, unit, total - wrong, total, 1 - tolerance.mismatch)
    if isinstance(result.cause, WrongValues):
        # Another tolerance could pair the rows differently, so no advice is given.
        values = replace(result.cause, passes_with=None)
        result = replace(result, cause=WrongRows(agreement, values, order, axis))
    return replace(result, agreement=agreement)


def _wrong_values(pair: Pair, found: Differences) -> WrongValues:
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
        passes_with=_passing_settings(golden, found),
    )


def _passing_settings(golden: np.ndarray, found: Differences) -> tuple[tuple[str, float], ...]:
    if is_inexact(golden.dtype) and math.isfinite(found.atol_needed):
        needed = {"atol": found.atol_needed, "rtol": found.rtol_needed}
        return tuple((key, round_up(n)) for key, n in needed.items() if math.isfinite(n))
    share = round_up(found.mismatched / golden.size)
    return (("mismatch", share),) if share < 1 else ()


COMPARISON = Comparison(judge_values)
