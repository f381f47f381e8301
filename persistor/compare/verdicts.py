"""Compares actual tensors with golden ones, and finds goldens that are too weak to be a test.

Every command, `assert_matches` and the pytest plugin compare through this module.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from persistor.compare import causes
from persistor.compare.causes import Weakness, WeaknessKind
from persistor.compare.differences import blocks, widen
from persistor.compare.kinds.values import judge_values
from persistor.compare.tolerance import (
    Comparison,
    Pair,
    Tolerance,
    ToleranceFor,
    UnsuitableError,
    comparison,
)
from persistor.errors import UsageError
from persistor.results import Cause, TensorResult
from persistor.tensors import STRING, Arrays, dtype_name, is_inexact, shape_text

# A golden is weak if these shares of its values are below atol. Exact zeros are normal after a
# ReLU, so they count only towards the second, higher limit.
_MOST_TINY, _MOST_TINY_OR_ZERO = 0.5, 0.9
_VALUES_SAMPLED = 4096


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
    return compare_all({name: golden}, {name: actual}, lambda _: tolerance)[0]


def compare_all(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> tuple[TensorResult, ...]:
    """Returns a result for each golden tensor. A tensor that is not in `actual` fails."""
    return compare_some(golden, golden, actual, tolerance_for)


def compare_some(
    names: Iterable[str], golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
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

    return tuple(together.get(name) or judge(name) for name in names)


def judge_one(pair: Pair, tolerance: Tolerance) -> TensorResult:
    """Compares the two tensors in `pair`, ignoring all other outputs. Their shapes may differ."""
    golden, actual = pair.golden, pair.actual
    if cause := wrong_dtype(golden, actual, tolerance):
        return failed(pair.name, golden, cause)
    if golden.shape != actual.shape:
        return failed(pair.name, golden, causes.WrongShape(actual.shape, golden.shape))
    if not (error := why_unsuitable(golden, tolerance)):
        return comparison(tolerance.compare).judge(pair, tolerance)
    result = judge_values(pair, tolerance.by_values())
    if not isinstance(result.cause, causes.WrongValues):
        return result
    values = replace(result.cause, passes_with=None)
    return replace(result, cause=causes.ComparedByValues(values, tolerance.compare, str(error)))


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


def _effective_tolerances(outputs: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """Returns the tolerance used for each output. Scores of `iou` boxes are compared by value."""
    tolerances = {name: tolerance_for(name) for name in outputs}
    for kind in _comparisons(outputs, tolerance_for):
        tolerances |= kind.followers(outputs, tolerance_for)
    return tolerances


def check_tolerances(outputs: Arrays, tolerance_for: ToleranceFor) -> None:
    """Raises UsageError if a tolerance suits none of the outputs that it is set for."""
    users = defaultdict(list)
    for name, tolerance in _effective_tolerances(outputs, tolerance_for).items():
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


def weak_goldens(
    predictions: Arrays, tolerance_for: ToleranceFor, allowed: Container[str] = ()
) -> tuple[causes.WeakGolden, ...]:
    """Returns a warning for each output that a wrong model could match, unless in `allowed`.

    Raises UsageError if a tolerance does not suit its outputs.
    """
    check_tolerances(predictions, tolerance_for)
    tolerances = _effective_tolerances(predictions, tolerance_for)
    return tuple(
        causes.WeakGolden(name, weakness)
        for name, values in predictions.items()
        if name not in allowed and (weakness := _weakness(values, tolerances[name]))
    )


def _weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    if not tolerance.reads_values:
        return None
    if values.size == 0:
        return Weakness(WeaknessKind.NO_VALUES)
    if not tolerance.is_by_value:
        if not why_unsuitable(values, tolerance):
            return comparison(tolerance.compare).weakness(values, tolerance)
        tolerance = tolerance.by_values()
    return (_float_weakness if is_inexact(values.dtype) else _exact_weakness)(values, tolerance)


def _float_weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    nan = tiny = zero = 0
    low, high = np.full(2, np.inf), np.full(2, -np.inf)
    for (block,) in blocks(values):
        wide = widen(block)
        nan += int(np.isnan(wide).sum())
        tiny += int((np.abs(wide) < tolerance.atol).sum())
        zero += int((wide == 0).sum()) if tolerance.atol else 0
        low = np.minimum(low, [wide.real.min(), wide.imag.min()])
        high = np.maximum(high, [wide.real.max(), wide.imag.max()])
    if nan == values.size:
        return Weakness(WeaknessKind.ALL_NAN)
    with np.errstate(all="ignore"):
        middle = (low + high) / 2
        allowance = tolerance.allowance(np.hypot(*middle))
        is_flat = np.all(low == high) or np.hypot(*(high - low)) / 2 <= allowance < np.inf
    if values.size > 1 and is_flat:
        return Weakness(WeaknessKind.NEARLY_CONSTANT, constant=float(middle[0]))
    if tiny - zero > _MOST_TINY * values.size or tiny > _MOST_TINY_OR_ZERO * values.size:
        return Weakness(WeaknessKind.BELOW_ATOL, tiny, values.size, tolerance.atol)
    return None


def _exact_weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    flat = values.reshape(-1)
    candidates, counts = np.unique(flat[:: -(-flat.size // _VALUES_SAMPLED)], return_counts=True)
    commonest = candidates[[np.argmax(counts)]]
    others = sum(np.count_nonzero(block != commonest) for (block,) in blocks(flat))
    if flat.size == 1 or others / flat.size > tolerance.mismatch:
        return None
    return Weakness(WeaknessKind.NEARLY_CONSTANT, constant=commonest[0])
