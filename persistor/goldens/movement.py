"""How far each tensor of a golden moved, for the person who reviews it. Needs no TensorFlow."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from persistor.atomic import reading
from persistor.compare import worst_by_name
from persistor.compare.agreement import agreement_text
from persistor.compare.differences import measure
from persistor.compare.tolerance import EXACT
from persistor.errors import PersistorError
from persistor.fixtures.fixture import Fixture, all_outputs, compare_inputs, compare_parts
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.fixtures.stored import StoredFixture
from persistor.results import Change, Result, TensorResult
from persistor.tensors import STRING, Arrays, dtype_name, shape_text

_LINES_SHOWN = 10


def with_movement(
    result: Result, folder: Path, record: Record | None, new: Fixture, *, evidence: bool = False
) -> Result:
    """The result of an update, with each tensor's change from the golden that is still stored."""
    old, unreadable = _what_can_be_read(folder, record)
    outputs, new_outputs = all_outputs(old), all_outputs(new)
    if not outputs and not old.inputs and not unreadable:
        return result
    verdicts = compare_parts(new, [(outputs, new_outputs)], evidence=evidence)
    inputs = compare_inputs(new, old.inputs, new.inputs, evidence=evidence)
    tensors = tuple(
        replace(t, change=Change.UNKNOWN, message=f"{t.name}: its old values cannot be read.")
        if t.name in unreadable and t.change is Change.ADDED
        else t
        for t in changes(worst_by_name([*verdicts, *inputs]), old, new)
        if t.name in new_outputs or t.change is not Change.SAME
    )
    message = "\n".join(filter(None, [result.message, movement_text(tensors)]))
    return replace(result, tensors=tensors, message=message)


def _what_can_be_read(folder: Path, record: Record | None) -> tuple[Fixture, set[str]]:
    """A damaged golden is being replaced, so what is lost of it is only named."""
    arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    unreadable = set()
    with contextlib.suppress(PersistorError, OSError), reading(folder):
        for tensor in StoredFixture(folder, record).tensors():
            try:
                arrays[tensor.role][tensor.names[0]] = tensor.read()
            except (PersistorError, OSError):
                unreadable.add(tensor.names[0])
    old = Fixture(arrays[Role.INPUT], arrays[Role.PREDICTION], arrays[Role.INTERMEDIATE])
    return old, unreadable


def changes(verdicts: Sequence[TensorResult], old: Fixture, new: Fixture) -> Iterator[TensorResult]:
    """The verdicts of the old tensors, then the new ones, each with its change as its message."""
    before, after = _all_tensors(old), _all_tensors(new)
    by_name = {verdict.name: verdict for verdict in verdicts}
    for name in dict.fromkeys([*by_name, *after]):
        verdict = by_name.get(name) or TensorResult(name, passed=False)
        change, words = _change(verdict, before.get(name), after.get(name))
        yield replace(verdict, change=change, message=words and f"{name}: {words}.")


def _all_tensors(fixture: Fixture) -> Arrays:
    return {**fixture.inputs, **all_outputs(fixture)}


def _change(
    verdict: TensorResult, old: np.ndarray | None, new: np.ndarray | None
) -> tuple[Change, str]:
    if old is None or new is None:
        return (Change.ADDED, "added") if old is None else (Change.REMOVED, "removed")
    figure = [agreement_text(verdict.agreement)] if verdict.agreement else []
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        then, now = (f"{dtype_name(v.dtype)} {shape_text(v.shape)}" for v in (old, new))
        change = Change.SHAPE if old.shape != new.shape else Change.DTYPE
        return change, "; ".join([f"{then} is now {now}", *figure])
    found = measure(old, new, EXACT)
    if not found.mismatched:
        # A prediction may be the same where its copy among the intermediates is not.
        fault = verdict.message.removeprefix(f"{verdict.name}: ").rstrip(".")
        return (Change.SAME, "") if verdict.passed else (Change.MOVED, fault)
    count = found.mismatched if verdict.passed or figure else verdict.mismatched
    words = f"{count:,} of {old.size:,} values differ"
    if found.max_abs and old.dtype not in (STRING, np.bool_):
        relative = f" ({found.max_rel:.3g} relative)" if 0 < found.max_rel < math.inf else ""
        words += f", by up to {found.max_abs:.3g}{relative}"
    if math.isinf(found.worst_excess):
        words += ", with NaN or an infinity on one side"
    if verdict.passed:
        return Change.WITHIN_TOLERANCE, "; ".join([words, *figure, "within tolerance"])
    return Change.MOVED, "; ".join([*figure, words])


def movement_text(tensors: Sequence[TensorResult]) -> str:
    """A line for each of the first tensors that changed, those beyond their tolerance first."""
    changed = [tensor for tensor in tensors if tensor.change is not Change.SAME]
    lines = [tensor.message for tensor in sorted(changed, key=lambda tensor: tensor.passed)]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"{len(lines) - _LINES_SHOWN:,} more tensors changed."]
    return "\n".join(lines)
