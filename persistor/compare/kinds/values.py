"""Each value is within its tolerance, but for a share of `mismatch`."""

import math
from dataclasses import replace

import numpy as np

from persistor.compare.agreement import agreement_text
from persistor.compare.comparison import Comparison, Pair
from persistor.compare.differences import Differences, measure, outside
from persistor.compare.samples import row_blocks
from persistor.compare.tolerance import Tolerance, round_up
from persistor.results import Agreement, TensorResult
from persistor.tensors import STRING, is_inexact, shape_text

_BYTES_SHOWN = 80


def judge(pair: Pair, tolerance: Tolerance, *, advises: bool = True) -> TensorResult:
    found = measure(pair.golden, pair.actual, tolerance)
    passed = found.mismatched == 0 or found.mismatched / pair.golden.size <= tolerance.mismatch
    is_text = pair.golden.dtype == STRING
    message = "" if passed else _explain(pair.name, pair.golden, pair.actual, found)
    return TensorResult(
        pair.name,
        passed,
        max_abs=None if is_text else found.max_abs,
        max_rel=None if is_text or math.isinf(found.max_rel) else found.max_rel,
        mismatched=found.mismatched,
        message=f"{message} {_remedy(pair.golden, found)}" if message and advises else message,
        nan_only=not passed and _is_nan_handling(pair.golden, found),
    )


def judge_rows(pair: Pair, tolerance: Tolerance, axis: int, unit: str, note: str) -> TensorResult:
    """For rows that were put in the golden's order. `mismatch` is still a share of values."""
    verdict = judge(pair, tolerance, advises=False)
    total = math.prod(pair.golden.shape[: axis + 1])
    wrong = 0
    if verdict.mismatched:
        rows = row_blocks(pair.golden.reshape(total, -1), pair.actual.reshape(total, -1))
        wrong = sum(int(outside(g, a, tolerance).any(axis=1).sum()) for g, a in rows)
    agreement = Agreement("values", unit, total - wrong, total, 1 - tolerance.mismatch)
    if not verdict.passed:
        values = verdict.message.removeprefix(f"{pair.name}: ")
        message = f"{pair.name}: {agreement_text(agreement)}. {values} {note}"
        verdict = replace(verdict, message=message)
    return replace(verdict, agreement=agreement)


def _is_nan_handling(golden: np.ndarray, found: Differences) -> bool:
    """A tensor that has become NaN throughout has more wrong with it."""
    is_all_lost = found.new_nans == golden.size > 1
    return found.mismatched == found.lost_nans + found.new_nans and not is_all_lost


def _explain(name: str, golden: np.ndarray, actual: np.ndarray, found: Differences) -> str:
    place = tuple(int(index) for index in np.unravel_index(found.worst_index, golden.shape))
    nans = ""
    if _is_nan_handling(golden, found):
        nans = (
            f" The difference is in NaN handling alone: {found.lost_nans:,} NaN only in the "
            f"golden, {found.new_nans:,} only in the actual."
        )
    return (
        f"{name}: {found.mismatched:,} of {golden.size:,} values differ; "
        f"worst at {shape_text(place)}: golden {_show(golden[place], actual[place])}, "
        f"actual {_show(actual[place], golden[place])}.{nans}"
    )


def _show(value: object, other: object) -> str:
    if not isinstance(value, bytes) or not isinstance(other, bytes):
        return str(value)
    # Of a long text, the part in which it leaves the other.
    pairs = enumerate(zip(value, other, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(value), len(other)))
    start = max(0, shared - _BYTES_SHOWN // 2)
    end = start + _BYTES_SHOWN
    before, after = "..." if start else "", "..." if end < len(value) else ""
    return f"{before}{value[start:end]!r}{after}"


def _remedy(golden: np.ndarray, found: Differences) -> str:
    options = []
    if is_inexact(golden.dtype):
        needed = {"atol": found.atol_needed, "rtol": found.rtol_needed}
        options = [f"{key} {round_up(n):g}" for key, n in needed.items() if math.isfinite(n)]
    share = round_up(found.mismatched / golden.size)
    if not options and share < 1:
        options = [f"mismatch {share:g}"]
    return f"It would pass with {' or '.join(options)}." if options else "No tolerance would pass."


COMPARISON = Comparison(judge)
