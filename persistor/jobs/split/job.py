"""Hands one fixture to a worker, which splits it."""

from pathlib import Path

from persistor.downloads.stored_models import find_model
from persistor.files import shown
from persistor.fixtures.folders import refuse_all_but_a_fixture
from persistor.fixtures.store import output_store
from persistor.jobs.options import JobOptions
from persistor.jobs.split.request import SplitRequest
from persistor.results import Result, ResultKey, Results
from persistor.workers.running import run_tasks
from persistor.workers.tasks import Task


def split(folder: Path, out: Path, options: JobOptions, *, overwrite: bool) -> Results:
    """One result, named after `folder`. A wrong call raises before any work."""
    refuse_all_but_a_fixture(folder)
    store, key = output_store(out), ResultKey(shown(folder))
    stored = find_model(key, folder.absolute(), options.fetch)
    if isinstance(stored, Result):
        return run_tasks([stored], options.execution)
    request = SplitRequest(key, stored, store, overwrite, options)
    return run_tasks([Task(key, request)], options.execution)
