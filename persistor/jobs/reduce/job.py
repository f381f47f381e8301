"""Cuts a fixture that fails on a runtime down to the op at fault."""

import functools
from pathlib import Path

from persistor.downloads.stored_models import find_model
from persistor.errors import UsageError, listed
from persistor.files import shown
from persistor.fixtures.folders import fixtures_under
from persistor.jobs.options import JobOptions
from persistor.jobs.reduce.destination import refuse_taken
from persistor.jobs.reduce.request import ReduceRequest
from persistor.results import Result, ResultKey, Results
from persistor.runtimes.loading import TENSORFLOW, RuntimeSpec
from persistor.workers.resuming import run_searches


def reduce(folder: Path, spec: RuntimeSpec, out: Path, options: JobOptions) -> Results:
    """One result, named after `folder`. A wrong call raises before any work."""
    if spec.name == TENSORFLOW:
        raise UsageError("reduce holds a runtime against TensorFlow, so name another --runtime.")
    inside = fixtures_under(folder)
    if list(inside) != ["."]:
        hint = f" Name one of those below it: {listed(inside, 3)}." if inside else ""
        raise UsageError(f"{shown(folder)} is not a fixture's folder.{hint}")
    if out.resolve() == folder.resolve():
        raise UsageError(f"-o {shown(out)} is the fixture itself. Name a new folder.")
    refuse_taken(out)
    return _reduce(folder.absolute(), spec, out.resolve(), options)


def _reduce(folder: Path, spec: RuntimeSpec, out: Path, options: JobOptions) -> Results:
    key = ResultKey(shown(folder), runtime=spec.name)
    stored = find_model(key, folder, options.fetch)
    if isinstance(stored, Result):
        yield stored
        return
    request = functools.partial(ReduceRequest, key, stored, spec, out, options)
    yield from run_searches({key: request}, options.execution)
