"""Compares two fixtures, or two trees of them, without TensorFlow."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text, worst_by_name
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import shown
from persistor.fixtures.fixture import Fixture, compare_inputs, compare_parts
from persistor.fixtures.record import Record
from persistor.fixtures.stored import RESTORE, damage_text, open_stored
from persistor.goldens.causes import cause_of_drift
from persistor.goldens.staleness import recipe_changes, source_changes
from persistor.jobs.options import JobOptions
from persistor.results import Result, Results, Status, TensorResult

_PARTS = ("predictions", "inputs", "intermediates")


def diff(goldens: Mapping[str, Path], others: Mapping[str, Path], options: JobOptions) -> Results:
    for name in sorted({*goldens, *others}):
        started = time.perf_counter()
        if name not in goldens or name not in others:
            side = "first" if name in goldens else "second"
            yield Result(name, Status.FAILED, f"only in the {side} tree.")
            continue
        try:
            result = _diff_one(name, goldens[name], others[name], options)
        except (PersistorError, OSError) as error:
            result = Result(name, Status.ERROR, describe(error))
        yield replace(result, seconds=time.perf_counter() - started)


def _diff_one(name: str, first: Path, second: Path, options: JobOptions) -> Result:
    with open_stored(first) as old, open_stored(second) as new:
        golden, other = old.load(), new.load()
        sides = [(shown(side.folder), side.damage()) for side in (old, new)]
    if not golden.predictions and not other.predictions:
        raise FixtureError("neither fixture holds a prediction, so there is nothing to compare.")
    tensors = _compare(golden, other, options)
    warnings = tuple(dict.fromkeys([*old.warnings(), *new.warnings()]))
    result = Result(name, Status.PASSED, warnings=warnings, tensors=tensors)
    damaged = [damage_text(folder, faults) for folder, faults in sides if faults]
    if failures := failure_text(tensors):
        cause = "; ".join(filter(None, [*damaged, _cause(old.record, new.record)]))
        return replace(result, status=Status.FAILED, message=failures, cause=cause)
    if damaged:
        return replace(result, status=Status.ERROR, message=f"{'; '.join(damaged)}. {RESTORE}")
    return result


def _compare(golden: Fixture, other: Fixture, options: JobOptions) -> tuple[TensorResult, ...]:
    strangers = (
        TensorResult(name, False, message=f"{name}: only in the second fixture's {part}.")
        for part in _PARTS
        for name in getattr(other, part)
        if name not in getattr(golden, part)
    )
    parts = [(golden.predictions, other.predictions), (golden.intermediates, other.intermediates)]
    outputs = compare_parts(golden, parts, options.tolerance, options.evidence)
    inputs = compare_inputs(
        golden, golden.inputs, other.inputs, options.tolerance, options.evidence
    )
    return (*worst_by_name([*outputs, *inputs]), *strangers)


def _cause(old: Record | None, new: Record | None) -> str:
    if old is None or new is None:
        return ""
    then, now = old.provenance, new.provenance
    inputs = ({"inputs": side.sources.get("inputs", {})} for side in (then, now))
    recipe = recipe_changes(then.recipe, now.recipe) if then.recipe and now.recipe else []
    return "; ".join(filter(None, [*recipe, *source_changes(*inputs), cause_of_drift(then, now)]))
