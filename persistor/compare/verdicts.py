"""The one comparison behind check, replay, diff, assert_matches and the pytest plugin."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from persistor.compare.comparison import Comparison, Pair, comparison
from persistor.compare.kinds.values import judge as judge_values
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.errors import UsageError
from persistor.results import TensorResult
from persistor.tensors import STRING, Arrays, dtype_name, shape_text

_FAILURES_SHOWN = 5


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
    return compare_all({name: golden}, {name: actual}, lambda _: tolerance)[0]


def compare_all(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> tuple[TensorResult, ...]:
    """A verdict for each golden tensor. One that `actual` lacks fails."""
    return compare_some(golden, golden, actual, tolerance_for)


def compare_some(
    names: Iterable[str], golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> tuple[TensorResult, ...]:
    """The other goldens are there for the tensors that share an order with them."""
    together: dict[str, TensorResult] = {}
    for kind in _kinds(golden, tolerance_for):
        found = kind.judge_together(golden, actual, tolerance_for) if kind.judge_together else {}
        together |= {n: v for n, v in found.items() if n not in together or together[n].passed}

    def verdict(name: str) -> TensorResult:
        if name not in actual:
            return unlike(name, golden[name], "missing, although the golden has it.")
        return judge_one(Pair(name, golden[name], actual[name]), tolerance_for(name))

    return tuple(together.get(name) or verdict(name) for name in names)


def judge_one(pair: Pair, tolerance: Tolerance) -> TensorResult:
    golden, actual = pair.golden, pair.actual
    if fault := dtype_fault(golden, actual, tolerance):
        return unlike(pair.name, golden, fault)
    if golden.shape != actual.shape:
        got, expected = shape_text(actual.shape), shape_text(golden.shape)
        return unlike(pair.name, golden, f"shape is {got}, and the golden's is {expected}.")
    kind = comparison(tolerance.compare)
    if not (misfit := kind.misfit(golden, tolerance)):
        return kind.judge(pair, tolerance)
    found = judge_values(pair, tolerance.by_values(), advises=False)
    note = f"It was compared by values, as {tolerance.compare} does not suit it: {misfit}."
    return found if found.passed else replace(found, message=f"{found.message} {note}")


def dtype_fault(golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> str | None:
    if golden.dtype == actual.dtype:
        return None
    dtypes = (golden.dtype, actual.dtype)
    is_numeric = STRING not in dtypes and (tolerance.is_by_value or actual.dtype.kind != "c")
    if tolerance.any_dtype and (is_numeric or not tolerance.reads_values):
        return None
    return f"dtype is {dtype_name(actual.dtype)}, and the golden's is {dtype_name(golden.dtype)}."


def comparable_pairs(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, Pair]:
    return {
        name: Pair(name, values, actual[name])
        for name, values in golden.items()
        if name in actual and values.shape == actual[name].shape
        if not dtype_fault(values, actual[name], tolerance_for(name))
    }


def rearranged(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> Arrays:
    """Those of `actual` whose order is open, each in the order that is closest to its golden."""
    arrangers = [kind.arrange for kind in _kinds(golden, tolerance_for) if kind.arrange]
    pairs = comparable_pairs(golden, actual, tolerance_for) if arrangers else {}
    return {n: v for arrange in arrangers for n, v in arrange(pairs, tolerance_for).items()}


def _kinds(golden: Arrays, tolerance_for: ToleranceFor) -> list[Comparison]:
    return [comparison(kind) for kind in dict.fromkeys(tolerance_for(n).compare for n in golden)]


def are_alike(golden: np.ndarray, actual: np.ndarray) -> bool:
    return (golden.dtype, golden.shape) == (actual.dtype, actual.shape)


def in_effect(outputs: Arrays, tolerance_for: ToleranceFor) -> dict[str, Tolerance]:
    """Each output's tolerance, which for a box's score or class is not the entry's `iou`."""
    held = {name: tolerance_for(name) for name in outputs}
    for kind in _kinds(outputs, tolerance_for):
        held |= kind.followers(outputs, tolerance_for) if kind.followers else {}
    return held


def refuse_misfits(outputs: Arrays, tolerance_for: ToleranceFor) -> None:
    """Raises a UsageError for a comparison that suits none of the outputs that have it."""
    holders = defaultdict(list)
    for name, tolerance in in_effect(outputs, tolerance_for).items():
        holders[tolerance].append(name)
    for tolerance, names in holders.items():
        kind = comparison(tolerance.compare)
        if all(kind.misfit(outputs[name], tolerance) for name in names):
            name = max(names, key=lambda name: outputs[name].size)
            raise UsageError(
                f"compare: {tolerance.compare} does not suit '{name}', which is "
                f"{shape_text(outputs[name].shape)}: {kind.misfit(outputs[name], tolerance)}."
            )
        if kind.refuse_misfit:
            kind.refuse_misfit(tolerance, names, outputs)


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


def unlike(name: str, golden: np.ndarray, fault: str) -> TensorResult:
    return TensorResult(name, passed=False, mismatched=golden.size, message=f"{name}: {fault}")
