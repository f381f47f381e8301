"""The one comparison behind check, replay, diff, assert_matches and the pytest plugin."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from persistor.compare.comparison import Pair, comparison
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.results import TensorResult
from persistor.tensors import Arrays, dtype_name, shape_text

_FAILURES_SHOWN = 5


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
    return compare_all({name: golden}, {name: actual}, lambda _: tolerance)[0]


def _judge(name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> TensorResult:
    if golden.dtype != actual.dtype:
        got, expected = dtype_name(actual.dtype), dtype_name(golden.dtype)
        return _unlike(name, golden, f"dtype is {got}, and the golden's is {expected}.")
    if golden.shape != actual.shape:
        got, expected = shape_text(actual.shape), shape_text(golden.shape)
        return _unlike(name, golden, f"shape is {got}, and the golden's is {expected}.")
    return comparison(tolerance.compare).judge(Pair(name, golden, actual), tolerance)


def compare_all(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> tuple[TensorResult, ...]:
    """A verdict for each golden tensor. One that `actual` lacks fails."""
    moved = rearranged(golden, actual, tolerance_for)
    return judge_all(golden, actual, moved, tolerance_for)


def rearranged(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> Arrays:
    """Those of `actual` whose order is open, each in the order that is closest to its golden."""
    kinds = dict.fromkeys(tolerance_for(name).compare for name in golden)
    arrangers = [arrange for kind in kinds if (arrange := comparison(kind).arrange)]
    pairs = {
        name: Pair(name, values, actual[name])
        for name, values in (golden.items() if arrangers else ())
        if name in actual and are_alike(values, actual[name])
    }
    return {n: v for arrange in arrangers for n, v in arrange(pairs, tolerance_for).items()}


def judge_all(
    golden: Arrays, actual: Arrays, moved: Arrays, tolerance_for: ToleranceFor
) -> tuple[TensorResult, ...]:
    """As `compare_all`, where `moved` is what `rearranged` gave."""

    def verdict(name: str) -> TensorResult:
        if name not in actual:
            return _unlike(name, golden[name], "missing, although the golden has it.")
        found = _judge(name, golden[name], moved.get(name, actual[name]), tolerance_for(name))
        if found.passed or name not in moved:
            return found
        return replace(found, message=f"{found.message} The rows were put in the closest order.")

    return tuple(map(verdict, golden))


def are_alike(golden: np.ndarray, actual: np.ndarray) -> bool:
    return (golden.dtype, golden.shape) == (actual.dtype, actual.shape)


def refuse_misfits(outputs: Arrays, tolerance_for: ToleranceFor) -> None:
    """Raises a UsageError for a comparison's option that these outputs cannot meet."""
    holders = defaultdict(list)
    for name in outputs:
        holders[tolerance_for(name)].append(name)
    for tolerance, names in holders.items():
        if refuse := comparison(tolerance.compare).refuse_misfit:
            refuse(tolerance, names, outputs)


def worst_by_name(verdicts: Iterable[TensorResult]) -> tuple[TensorResult, ...]:
    """One verdict for each name: its first failure, if it has any."""
    worst: dict[str, TensorResult] = {}
    for verdict in verdicts:
        if verdict.name not in worst or worst[verdict.name].passed:
            worst[verdict.name] = verdict
    return tuple(worst.values())


def failure_text(tensors: Iterable[TensorResult]) -> str:
    """A line for each of the first failed tensors; empty where all passed."""
    lines = [tensor.message for tensor in tensors if not tensor.passed]
    if len(lines) > _FAILURES_SHOWN:
        lines[_FAILURES_SHOWN:] = [f"{len(lines) - _FAILURES_SHOWN} more tensors differ."]
    return "\n".join(lines)


def _unlike(name: str, golden: np.ndarray, fault: str) -> TensorResult:
    return TensorResult(name, passed=False, mismatched=golden.size, message=f"{name}: {fault}")
