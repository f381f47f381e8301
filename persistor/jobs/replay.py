"""Runs each stored graph on its stored inputs. It needs no manifest."""

from collections.abc import Mapping
from pathlib import Path

from persistor.errors import PersistorError, describe
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.jobs.options import JobOptions
from persistor.jobs.pool.running import Results, run_tasks
from persistor.jobs.pool.tasks import Task
from persistor.models.downloads import NotDownloadedError, obtain, read_pointer
from persistor.results import Result, Status


def replay(fixtures: Mapping[str, Path], options: JobOptions) -> Results:
    steps = (_step(name, folder, options) for name, folder in fixtures.items())
    return run_tasks(steps, options.execution)


def _step(name: str, folder: Path, options: JobOptions) -> Task | Result:
    model = None
    if not (folder / GRAPH_FILE).exists():
        if not (folder / DOWNLOAD_FILE).exists():
            return Result(name, Status.SKIPPED, f"it stores no {GRAPH_FILE}, so there is no graph.")
        try:
            model = obtain(read_pointer(folder / DOWNLOAD_FILE), options.fetch).path
        except (PersistorError, OSError) as error:
            status = Status.SKIPPED if isinstance(error, NotDownloadedError) else Status.ERROR
            return Result(name, status, describe(error))
    return Task(name, "persistor.jobs.replay_task:replay_one", (name, folder, model, options))
