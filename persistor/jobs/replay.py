"""Runs each stored graph on its stored inputs. It needs no manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.errors import PersistorError, describe
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.jobs.options import JobOptions
from persistor.jobs.pool.running import Results, run_tasks
from persistor.jobs.pool.tasks import Task
from persistor.models.downloads import NotDownloadedError, obtain, read_pointer
from persistor.results import Result, Status
from persistor.runtimes.loading import RuntimeSpec


def replay(
    fixtures: Mapping[str, Path],
    options: JobOptions,
    runtimes: Sequence[RuntimeSpec] = (),
    *,
    lift: bool = True,
) -> Results:
    """A result for each fixture on each runtime; without runtimes, on TensorFlow."""
    steps = (
        step
        for name, folder in fixtures.items()
        for step in _steps(name, folder, runtimes, lift, options)
    )
    return run_tasks(steps, options.execution)


def find_model(name: str, folder: Path, fetch: bool) -> Path | Result | None:
    """A fixture's downloaded model, None if it holds its graph, or why it cannot be replayed."""
    if (folder / GRAPH_FILE).exists():
        return None
    if not (folder / DOWNLOAD_FILE).exists():
        return Result(name, Status.SKIPPED, f"it stores no {GRAPH_FILE}, so there is no graph.")
    try:
        return obtain(read_pointer(folder / DOWNLOAD_FILE), fetch).path
    except (PersistorError, OSError) as error:
        status = Status.SKIPPED if isinstance(error, NotDownloadedError) else Status.ERROR
        return Result(name, status, describe(error))


def _steps(
    name: str, folder: Path, runtimes: Sequence[RuntimeSpec], lift: bool, options: JobOptions
) -> Iterator[Task | Result]:
    model = find_model(name, folder, options.fetch)
    if isinstance(model, Result):
        yield from [replace(model, runtime=spec.name) for spec in runtimes] or [model]
    elif not runtimes:
        yield Task(name, "persistor.jobs.replay_task:replay_one", (name, folder, model, options))
    else:
        for spec in runtimes:
            arguments = (name, folder, model, spec, lift, options)
            yield Task(
                name, "persistor.jobs.runtime_task:replay_on_runtime", arguments, runtime=spec.name
            )
