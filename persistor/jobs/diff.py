"""Compares two fixtures, or two trees of them, without TensorFlow."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from persistor.atomic import reading
from persistor.compare import failure_text
from persistor.errors import FixtureError, PersistorError, UsageError, describe, listed
from persistor.files import refuse_missing, shown
from persistor.fixtures.fixture import Fixture, compare_inputs, compare_parts, worst_by_name
from persistor.fixtures.record import read_record
from persistor.fixtures.stored import damage, find_fixtures, load_fixture
from persistor.goldens.causes import cause_of_drift
from persistor.goldens.staleness import recipe_changes, source_changes
from persistor.jobs.options import JobOptions
from persistor.results import Result, Status, TensorResult
from persistor.workers.running import Results

_PARTS = ("predictions", "inputs", "intermediates")


def fixtures_under(root: Path) -> dict[str, Path]:
    """The fixture folders by their name: the path relative to `root`, `.` for itself."""
    refuse_missing(root, UsageError)
    if not root.is_dir():
        raise UsageError(f"{shown(root)} is a file. Name a fixture's folder, or a tree of them.")
    return {path.relative_to(root).as_posix(): path.absolute() for path in find_fixtures(root)}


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
    (golden, old_damage), (other, new_damage) = _read(first), _read(second)
    if not golden.predictions and not other.predictions:
        raise FixtureError("neither fixture holds a prediction, so there is nothing to compare.")
    tensors = _compare(golden, other, options)
    damaged = [*old_damage, *new_damage]
    if failures := failure_text(tensors):
        cause = "; ".join(filter(None, [*damaged, _cause(first, second)]))
        return Result(name, Status.FAILED, failures, tensors=tensors, cause=cause)
    if damaged:
        message = f"{'; '.join(damaged)}. Restore it, or run `persistor generate`."
        return Result(name, Status.ERROR, message, tensors=tensors)
    return Result(name, Status.PASSED, tensors=tensors)


def _read(folder: Path) -> tuple[Fixture, list[str]]:
    with reading(folder):
        fixture, record = load_fixture(folder), read_record(folder)
        faults = damage(folder, record) if record else []
    return fixture, [f"{shown(folder)} is damaged: {listed(faults, 3)}"] if faults else []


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


def _cause(first: Path, second: Path) -> str:
    old, new = read_record(first), read_record(second)
    if old is None or new is None:
        return ""
    then, now = old.provenance, new.provenance
    inputs = ({"inputs": side.sources.get("inputs", {})} for side in (then, now))
    recipe = recipe_changes(then.recipe, now.recipe) if then.recipe and now.recipe else []
    return "; ".join(filter(None, [*recipe, *source_changes(*inputs), cause_of_drift(then, now)]))
