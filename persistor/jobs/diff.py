"""Compares two fixtures, or two trees of them, without TensorFlow."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text
from persistor.errors import FixtureError, PersistorError, UsageError, describe
from persistor.files import refuse_missing, shown
from persistor.fixtures.fixture import Fixture, compare_parts
from persistor.fixtures.record import read_record
from persistor.fixtures.stored import find_fixtures, load_fixture
from persistor.jobs.causes import cause_of_drift
from persistor.jobs.options import JobOptions
from persistor.jobs.pool.running import Results
from persistor.jobs.state import recipe_changes, source_changes
from persistor.results import Result, Status, TensorResult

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
    golden, other = load_fixture(first), load_fixture(second)
    if not golden.predictions and not other.predictions:
        raise FixtureError("neither fixture holds a prediction, so there is nothing to compare.")
    tensors = _compare(golden, other, options)
    if not (failures := failure_text(tensors)):
        return Result(name, Status.PASSED, tensors=tensors)
    return Result(name, Status.FAILED, failures, tensors=tensors, cause=_cause(first, second))


def _compare(golden: Fixture, other: Fixture, options: JobOptions) -> tuple[TensorResult, ...]:
    parts = [(getattr(golden, part), getattr(other, part)) for part in _PARTS]
    strangers = (
        TensorResult(name, False, message=f"{name}: only in the second fixture's {part}.")
        for part, (expected, actual) in zip(_PARTS, parts, strict=True)
        for name in actual
        if name not in expected
    )
    return (*compare_parts(golden, parts, options.tolerance, options.evidence), *strangers)


def _cause(first: Path, second: Path) -> str:
    old, new = read_record(first), read_record(second)
    if old is None or new is None:
        return ""
    then, now = old.provenance, new.provenance
    inputs = ({"inputs": side.sources.get("inputs", {})} for side in (then, now))
    recipe = recipe_changes(then.recipe, now.recipe) if then.recipe and now.recipe else []
    return "; ".join(filter(None, [*recipe, *source_changes(*inputs), cause_of_drift(then, now)]))
