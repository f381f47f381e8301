"""The one comparison behind check, replay, diff, assert_matches and the pytest plugin."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from persistor.compare.differences import Differences, measure
from persistor.compare.tolerance import Tolerance, round_up
from persistor.results import TensorResult
from persistor.tensors import STRING, Arrays, dtype_name, is_inexact, shape_text

_FAILURES_SHOWN = 5
_BYTES_SHOWN = 80


def compare_tensor(
    name: str, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorResult:
    if golden.dtype != actual.dtype:
        got, expected = dtype_name(actual.dtype), dtype_name(golden.dtype)
        return _unlike(name, golden, f"dtype is {got}, and the golden's is {expected}.")
    if golden.shape != actual.shape:
        got, expected = shape_text(actual.shape), shape_text(golden.shape)
        return _unlike(name, golden, f"shape is {got}, and the golden's is {expected}.")
    if tolerance.compare == "shape":
        return TensorResult(name, passed=True)
    found = measure(golden, actual, tolerance)
    passed = found.mismatched == 0 or found.mismatched / golden.size <= tolerance.mismatch
    is_text = golden.dtype == STRING
    return TensorResult(
        name,
        passed,
        max_abs=None if is_text else found.max_abs,
        max_rel=None if is_text or math.isinf(found.max_rel) else found.max_rel,
        mismatched=found.mismatched,
        message="" if passed else _explain(name, golden, actual, found),
    )


def compare_all(
    golden: Arrays, actual: Arrays, tolerance_for: Callable[[str], Tolerance]
) -> tuple[TensorResult, ...]:
    """A verdict for each golden tensor. One that `actual` lacks fails."""
    return tuple(
        compare_tensor(name, values, actual[name], tolerance_for(name))
        if name in actual
        else _unlike(name, values, "missing, although the golden has it.")
        for name, values in golden.items()
    )


def failure_text(tensors: Iterable[TensorResult]) -> str:
    """A line for each of the first failed tensors; empty where all passed."""
    lines = [tensor.message for tensor in tensors if not tensor.passed]
    if len(lines) > _FAILURES_SHOWN:
        lines[_FAILURES_SHOWN:] = [f"{len(lines) - _FAILURES_SHOWN} more tensors differ."]
    return "\n".join(lines)


def _unlike(name: str, golden: np.ndarray, fault: str) -> TensorResult:
    return TensorResult(name, passed=False, mismatched=golden.size, message=f"{name}: {fault}")


def _explain(name: str, golden: np.ndarray, actual: np.ndarray, found: Differences) -> str:
    place = tuple(int(index) for index in np.unravel_index(found.worst_index, golden.shape))
    return (
        f"{name}: {found.mismatched:,} of {golden.size:,} values differ; "
        f"worst at {shape_text(place)}: golden {_show(golden[place], actual[place])}, "
        f"actual {_show(actual[place], golden[place])}. {_remedy(golden, found)}"
    )


def _show(value: Any, other: Any) -> str:
    if not isinstance(value, bytes):
        return str(value)
    # Of a long text, the part in which it leaves the other.
    pairs = enumerate(zip(value, other, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(value), len(other)))
    start = max(0, shared - _BYTES_SHOWN // 2)
    end = start + _BYTES_SHOWN
    return f"{'...' * (start > 0)}{value[start:end]!r}{'...' * (end < len(value))}"


def _remedy(golden: np.ndarray, found: Differences) -> str:
    options = []
    if is_inexact(golden.dtype):
        needed = {"atol": found.atol_needed, "rtol": found.rtol_needed}
        options = [f"{key} {round_up(n):g}" for key, n in needed.items() if math.isfinite(n)]
    share = round_up(found.mismatched / golden.size)
    if not options and share < 1:
        options = [f"mismatch {share:g}"]
    return f"It would pass with {' or '.join(options)}." if options else "No tolerance would pass."
