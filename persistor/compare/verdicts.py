"""The one comparison behind check, replay, diff, assert_matches and the pytest plugin."""

from collections.abc import Iterable

import numpy as np

from persistor.compare.comparison import Pair, comparison
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.results import TensorResult
from persistor.tensors import Arrays, dtype_name, shape_text

_FAILURES_SHOWN = 5


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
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
    return tuple(
        compare_tensor(name, values, actual[name], tolerance_for(name))
        if name in actual
        else _unlike(name, values, "missing, although the golden has it.")
        for name, values in golden.items()
    )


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
