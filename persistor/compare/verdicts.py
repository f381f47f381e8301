"""Compares actual tensors with golden ones.

Every command, `assert_matches` and the pytest plugin compare through this module.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from persistor.compare import causes
from persistor.compare.differences import is_real
from persistor.compare.kinds.values import MEASURE, judge_values
from persistor.compare.snr import SnrMeter
from persistor.compare.tolerance import (
    Comparison,
    Pair,
    Tolerance,
    ToleranceFor,
    UnsuitableError,
    comparison,
)
from persistor.errors import UsageError
from persistor.results import Agreement, Cause, TensorResult
from persistor.tensors import STRING, Arrays, dtype_name, shape_text

# These causes say only that too small a share agreed, which other cases can make up for.
_SHORT_OF_A_SHARE = (
    *(causes.WrongValues, causes.WrongRows, causes.WrongClasses, causes.WrongDecisions),
    *(causes.LowCosine, causes.LowMaskIou, causes.WrongBoxes, causes.WrongCount),
)


class Pool:
    """Collects what is judged over all cases and runs: `snr`, and whether any box was compared."""

    def __init__(self) -> None:
        self.meters: dict[str, SnrMeter] = defaultdict(SnrMeter)
        self._tolerances: dict[str, Tolerance] = {}
        self._boxes: Counter[str] = Counter()
        self._is_exact: dict[str, bool] = {}

    def add(
        self,
        results: Iterable[TensorResult],
        golden: Arrays,
        actual: Arrays,
        tolerance_for: ToleranceFor,
    ) -> None:
        """Adds the tensors of one case or run that `results` are about."""
        names = []
        for result in results:
            name, agreement = result.name, result.agreement
            if agreement and (agreement.measure, agreement.unit) == ("IoU", "boxes"):
                self._boxes[name] += agreement.total
                self._is_exact[name] = self._is_exact.get(name, True) and (
                    bool(agreement.total) or _passes_by_value(name, golden, actual, tolerance_for)
                )
            names += [name] if tolerance_for(name).snr is not None else []
        for pair, tolerance in _signals(names, golden, actual, tolerance_for) if names else ():
            self._tolerances[pair.name] = tolerance
            self.meters[pair.name].add(pair.golden, pair.actual)

    def results(self) -> tuple[TensorResult, ...]:
        """Returns a result for each output with `snr`, and a failure for "0 of 0 boxes"."""
        empty = (n for n, count in self._boxes.items() if not count and not self._is_exact[n])
        return worst_by_name(
            [
                *(TensorResult(name, False, cause=causes.NoBoxCompared()) for name in empty),
                *(_snr_result(n, self.meters[n], t) for n, t in self._tolerances.items()),
            ]
        )


def _passes_by_value(
    name: str, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> bool:
    """Returns whether boxes, none of which is required, are empty or have the golden's values."""
    own = tolerance_for(name).by_values().without_snr()
    is_empty = not (golden[name].any() or actual[name].any())
    return is_empty or judge_one(Pair(name, golden[name], actual[name]), own).passed


def _signals(
    names: Iterable[str], golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> Iterator[tuple[Pair, Tolerance]]:
    """Yields the tensors that `snr` applies to, with samples on the first axis and paired rows."""
    tolerances = effective_tolerances(golden, tolerance_for)
    kinds = _comparisons(golden, tolerance_for)
    paired = {p.name: p for kind in kinds for p in kind.pairs(golden, actual, tolerance_for)}
    for name in (name for name in names if name in actual):
        pair, tolerance = paired.get(name, Pair(name, golden[name], actual[name])), tolerances[name]
        expected, got = pair.golden, pair.actual
        is_signal = is_real(expected.dtype) or expected.dtype.kind == "c"
        is_usable = expected.shape == got.shape and not wrong_dtype(expected, got, tolerance)
        if tolerance.snr is not None and tolerance.reads_values and is_signal and is_usable:
            if tolerance.context and expected.shape == (tolerance.context.batch,):
                pair = Pair(name, expected[:, np.newaxis], got[:, np.newaxis])
            yield pair, tolerance


def _snr_result(name: str, meter: SnrMeter, tolerance: Tolerance) -> TensorResult:
    snr, needed = meter.measure(), tolerance.snr or 0.0
    cause: Cause | None = None
    if not snr.is_finite or snr.highest_bound < needed <= snr.db:
        cause = causes.GrossSample(snr.worst_sample, snr.is_finite)
    elif snr.db < needed:
        cause = causes.LowSnr(
            snr.db, needed, snr.samples, snr.over_samples, snr.worst_sample, snr.axis, snr.columns
        )
    elif tolerance.scale is not None and abs(snr.scale) > tolerance.scale:
        cause = causes.WrongScale(snr.scale, tolerance.scale)
    elif tolerance.log_error is not None and snr.log_error > tolerance.log_error:
        cause = causes.LargeLogError(snr.log_error, tolerance.log_error)
    return TensorResult(name, cause is None, cause=cause, snr=snr.db)


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
    return compare_all({name: golden}, {name: actual}, lambda _: tolerance)[0]


def compare_all(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor, pool: Pool | None = None
) -> tuple[TensorResult, ...]:
    """Returns a result for each golden tensor. A tensor that is not in `actual` fails.

    For one of several cases or runs, pass their `pool`, and add `pool.results()` at the end.
    """
    return compare_some(golden, golden, actual, tolerance_for, pool)


def compare_some(
    names: Iterable[str],
    golden: Arrays,
    actual: Arrays,
    tolerance_for: ToleranceFor,
    pool: Pool | None = None,
) -> tuple[TensorResult, ...]:
    """Like `compare_all`, but only for `names`. Other tensors may help to pair up rows."""
    grouped = (
        result
        for kind in _comparisons(golden, tolerance_for)
        for result in kind.judge_together(golden, actual, tolerance_for).values()
    )
    together = {result.name: result for result in worst_by_name(grouped)}

    def judge(name: str) -> TensorResult:
        if name not in actual:
            return failed(name, golden[name], causes.MissingTensor())
        return judge_one(Pair(name, golden[name], actual[name]), tolerance_for(name))

    results = tuple(together.get(name) or judge(name) for name in names)
    if pool:
        pool.add(results, golden, actual, tolerance_for)
        return results
    (own := Pool()).add(results, golden, actual, tolerance_for)
    return with_pooled(results, own)


def with_pooled(results: Iterable[TensorResult], pool: Pool) -> tuple[TensorResult, ...]:
    """Returns `results` with the figures and the failures of `pool` added."""
    pooled = {result.name: result for result in pool.results()}

    def joined(result: TensorResult, other: TensorResult) -> TensorResult:
        cause = other.cause if result.passed else result.cause
        return replace(result, passed=result.passed and other.passed, cause=cause, snr=other.snr)

    return tuple(joined(r, pooled[r.name]) if r.name in pooled else r for r in results)


def judge_one(pair: Pair, tolerance: Tolerance) -> TensorResult:
    """Compares the two tensors in `pair`, ignoring all other outputs. Their shapes may differ."""
    golden, actual = pair.golden, pair.actual
    if cause := wrong_dtype(golden, actual, tolerance):
        return failed(pair.name, golden, cause)
    if golden.shape != actual.shape:
        return failed(pair.name, golden, causes.WrongShape(actual.shape, golden.shape))
    if not (error := why_unsuitable(golden, tolerance)):
        return with_bounds(comparison(tolerance.compare).judge(pair, tolerance), pair, tolerance)
    result = judge_values(pair, tolerance.by_values())
    if not isinstance(result.cause, causes.WrongValues):
        return result
    values = replace(result.cause, passes_with=None)
    return replace(result, cause=causes.ComparedByValues(values, tolerance.compare, str(error)))


def with_bounds(result: TensorResult, pair: Pair, tolerance: Tolerance) -> TensorResult:
    """Fails `result` if `pair` exceeds an rtol or atol that is written beside its comparison."""
    if tolerance.is_by_value or not tolerance.bounds_join:
        return result
    cause = judge_values(pair, replace(tolerance, mismatch=0.0)).cause
    if not isinstance(cause, causes.WrongValues):
        return result
    return replace(result, passed=False, cause=causes.OutsideBounds(cause, tolerance.compare))


def share_of(result: TensorResult, golden: np.ndarray, tolerance: Tolerance) -> Agreement | None:
    """Returns the counts of one case, to add up over all cases. None if it must pass by itself."""
    if result.cause and not isinstance(result.cause, _SHORT_OF_A_SHARE):
        return None
    if result.agreement and result.agreement.measure != MEASURE:
        return result.agreement
    is_measured = tolerance.reads_values and tolerance.is_by_value
    if not (tolerance.mismatch and is_measured):
        return None
    agreeing, needed = golden.size - result.mismatched, 1 - tolerance.mismatch
    return Agreement(MEASURE, "places", agreeing, golden.size, needed)


def failed(name: str, golden: np.ndarray, cause: Cause) -> TensorResult:
    """Returns a failed result for a tensor whose values could not be compared at all."""
    return TensorResult(name, passed=False, mismatched=golden.size, cause=cause)


def wrong_dtype(
    golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> causes.WrongDtype | None:
    if golden.dtype == actual.dtype:
        return None
    dtypes = (golden.dtype, actual.dtype)
    is_numeric = STRING not in dtypes and (tolerance.is_by_value or actual.dtype.kind != "c")
    if tolerance.any_dtype and (is_numeric or not tolerance.reads_values):
        return None
    return causes.WrongDtype(dtype_name(actual.dtype), dtype_name(golden.dtype))


def why_unsuitable(golden: np.ndarray, tolerance: Tolerance) -> UnsuitableError | None:
    try:
        comparison(tolerance.compare).check_golden(golden, tolerance)
    except UnsuitableError as error:
        return error
    return None


def are_alike(golden: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether two arrays have the same dtype and shape."""
    return (golden.dtype, golden.shape) == (actual.dtype, actual.shape)


def rearranged(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> Arrays:
    """Returns the `unordered` tensors of `actual`, with their rows in the golden's order."""
    parts = (k.arrange(golden, actual, tolerance_for) for k in _comparisons(golden, tolerance_for))
    return {name: values for part in parts for name, values in part.items()}


def worst_by_name(results: Iterable[TensorResult]) -> tuple[TensorResult, ...]:
    """Keeps one result for each name: the first that failed, or else the last."""
    worst: dict[str, TensorResult] = {}
    for result in results:
        if result.name not in worst or worst[result.name].passed:
            worst[result.name] = result
    return tuple(worst.values())


def _comparisons(golden: Arrays, tolerance_for: ToleranceFor) -> list[Comparison]:
    return [comparison(kind) for kind in dict.fromkeys(tolerance_for(n).compare for n in golden)]


def effective_tolerances(outputs: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """Returns the tolerance used for each output. Scores of `iou` boxes are compared by value."""
    tolerances = {name: tolerance_for(name) for name in outputs}
    for kind in _comparisons(outputs, tolerance_for):
        tolerances |= kind.followers(outputs, tolerance_for)
    return tolerances


def check_tolerances(outputs: Arrays, tolerance_for: ToleranceFor) -> None:
    """Raises UsageError if a tolerance suits none of the outputs that it is set for."""
    users = defaultdict(list)
    for name, tolerance in effective_tolerances(outputs, tolerance_for).items():
        users[tolerance].append(name)
    for tolerance, names in users.items():
        if all(why_unsuitable(outputs[name], tolerance) for name in names):
            name = max(names, key=lambda name: outputs[name].size)
            raise UsageError(
                f"`compare: {tolerance.compare}` does not suit the output '{name}' of shape "
                f"{shape_text(outputs[name].shape)}: {why_unsuitable(outputs[name], tolerance)}. "
                "Change this output's tolerance."
            )
        comparison(tolerance.compare).check_outputs(tolerance, names, outputs)
