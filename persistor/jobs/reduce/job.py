"""Cuts a fixture that fails on a runtime down to the op at fault."""

from dataclasses import replace
from pathlib import Path

from persistor.errors import FixtureError, UsageError, listed
from persistor.files import shown
from persistor.fixtures.layout import MARKER_FILES
from persistor.fixtures.record import read_record
from persistor.jobs.diff import fixtures_under
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.job import find_model
from persistor.results import Result
from persistor.runtimes.loading import RuntimeSpec
from persistor.workers.resuming import run_searches
from persistor.workers.running import Results
from persistor.workers.tasks import Task

MARK = "Made by `persistor reduce`"
"""How the first note of a reduced fixture starts."""


def reduce(
    folder: Path, spec: RuntimeSpec, out: Path, options: JobOptions, *, lift: bool
) -> Results:
    """One result, named after `folder`. A wrong call raises before any work."""
    if not spec.target:
        raise UsageError("reduce holds a runtime against TensorFlow, so name another --runtime.")
    inside = fixtures_under(folder)
    if list(inside) != ["."]:
        hint = f" Name one of those below it: {listed(inside, 3)}." if inside else ""
        raise UsageError(f"{shown(folder)} is not a fixture's folder.{hint}")
    if out.resolve() == folder.resolve():
        raise UsageError(f"-o {shown(out)} is the fixture itself. Name a new folder.")
    refuse_taken(out)
    return _reduce(shown(folder), folder.absolute(), spec, out.resolve(), options, lift)


def refuse_taken(out: Path) -> None:
    """Only an empty folder, or an earlier reduction, may be replaced."""
    for parent in out.resolve().parents:
        if parent.is_file() or any((parent / marker).is_file() for marker in MARKER_FILES):
            what = "file" if parent.is_file() else "fixture"
            raise UsageError(f"-o {shown(out)} is inside the {what} {shown(parent)}. Name another.")
    if out.exists() and not (out.is_dir() and (_is_reduction(out) or not any(out.iterdir()))):
        raise UsageError(
            f"-o {shown(out)} exists, and `persistor reduce` did not write it. Name a new folder."
        )


def _is_reduction(folder: Path) -> bool:
    try:
        record = read_record(folder)
    except FixtureError:
        return False
    return record is not None and any(note.startswith(MARK) for note in record.provenance.notes)


def _reduce(
    name: str, folder: Path, spec: RuntimeSpec, out: Path, options: JobOptions, lift: bool
) -> Results:
    model = find_model(name, folder, options.fetch)
    if isinstance(model, Result):
        yield replace(model, runtime=spec.name)
        return
    arguments = (name, folder, model, spec, lift, out, options)
    task = Task(name, "persistor.jobs.reduce.worker:reduce_one", arguments, runtime=spec.name)
    yield from run_searches([task], options.execution)
