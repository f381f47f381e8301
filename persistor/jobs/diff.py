"""Compares two fixtures, two trees of them, or a tree with its past. Needs no TensorFlow."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text, worst_by_name
from persistor.errors import FixtureError, PersistorError, describe, listed
from persistor.files import shown
from persistor.fixtures.fixture import Fixture, compare_inputs, compare_parts
from persistor.fixtures.record import Record
from persistor.fixtures.revisions import Revision
from persistor.fixtures.stored import RESTORE, damage_text, open_stored
from persistor.goldens.causes import cause_of_drift
from persistor.goldens.movement import changes, movement_text
from persistor.goldens.staleness import recipe_changes, source_changes
from persistor.jobs.options import JobOptions
from persistor.results import Result, Results, Status, TensorResult

_PARTS = ("predictions", "inputs", "intermediates")


def diff(goldens: Mapping[str, Path], others: Mapping[str, Path], options: JobOptions) -> Results:
    lone = ("only in the first tree.", "only in the second tree.")
    yield from _diff_trees(goldens, others, lone, functools.partial(_diff_one, options=options))


def diff_revision(revision: Revision, fixtures: Mapping[str, Path], options: JobOptions) -> Results:
    """For a reviewer, who is told of every change, also within the revision's tolerance."""
    lone = (f"removed since {revision.name}.", f"added since {revision.name}.")
    review = functools.partial(_diff_one, options=options, tells_all=True)
    for result in _diff_trees(revision.fixtures, fixtures, lone, review):
        message, cause = map(revision.respelt, (result.message, result.cause))
        yield replace(result, message=message, cause=cause)


def _diff_trees(
    goldens: Mapping[str, Path],
    others: Mapping[str, Path],
    lone: tuple[str, str],
    diff_one: Callable[[str, Path, Path], Result],
) -> Results:
    """`lone` has the messages for a fixture in the first tree alone, and in the second."""
    for name in sorted({*goldens, *others}):
        started = time.perf_counter()
        if name not in goldens or name not in others:
            yield Result(name, Status.FAILED, lone[0] if name in goldens else lone[1])
            continue
        try:
            result = diff_one(name, goldens[name], others[name])
        except (PersistorError, OSError) as error:
            result = Result(name, Status.ERROR, describe(error))
        yield replace(result, seconds=time.perf_counter() - started)


def _diff_one(
    name: str, first: Path, second: Path, options: JobOptions, tells_all: bool = False
) -> Result:
    with open_stored(first) as old, open_stored(second) as new:
        golden, other = old.load(), new.load()
        sides = [(shown(side.folder), side.damage()) for side in (old, new)]
    if not golden.predictions and not other.predictions:
        raise FixtureError("neither fixture holds a prediction, so there is nothing to compare.")
    tensors = _compare(golden, other, options)
    failures = message = failure_text(tensors)
    if tells_all:
        tensors = tuple(changes(worst_by_name(tensors), golden, other))
        notes = _tolerance_changes(golden, other)
        message = "\n".join(filter(None, [movement_text(tensors), *notes]))
    warnings = tuple(dict.fromkeys([*old.warnings(), *new.warnings()]))
    damaged = [damage_text(folder, faults) for folder, faults in sides if faults]
    if damaged and not failures:
        message = f"{'; '.join(damaged)}. {RESTORE}"
        return Result(name, Status.ERROR, message, warnings=warnings, tensors=tensors)
    causes = [*damaged, _cause(old.record, new.record)] if failures or tells_all else []
    cause = "; ".join(filter(None, causes))
    if cause and not message:
        message = "the values are the same."
    status = Status.FAILED if failures else Status.PASSED
    return Result(name, status, message, warnings=warnings, tensors=tensors, cause=cause)


def _tolerance_changes(old: Fixture, new: Fixture) -> Iterator[str]:
    """A looser tolerance moves no value, and still weakens the golden."""
    changed = defaultdict(list)
    for name, then in old.tolerances.items():
        if (now := new.tolerances.get(name, then)) != then:
            changed[then, now].append(name)
    for (then, now), names in changed.items():
        before, after = then.as_keys(), now.as_keys()
        parts = (
            f"{key} {before.get(key, 'unset')} is now {after.get(key, 'unset')}"
            for key in before | after
            if before.get(key) != after.get(key)
        )
        yield f"The tolerance of {listed(names, 3)} changed: {', '.join(parts)}."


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
