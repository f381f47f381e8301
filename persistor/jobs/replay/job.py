"""Runs each stored graph on its stored inputs. It needs no manifest."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.downloads.cache import NotDownloadedError, obtain, read_pointer
from persistor.errors import PersistorError, describe
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.jobs.options import JobOptions
from persistor.results import Result, Status
from persistor.runtimes.loading import TENSORFLOW, RuntimeSpec
from persistor.workers.resuming import run_searches
from persistor.workers.running import Results, run_tasks
from persistor.workers.tasks import Task

_TASKS = "persistor.jobs.replay.on_runtime"
_MISMATCHES_HELD = 50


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
    specs = {spec.name: spec for spec in runtimes}
    mismatches: list[Result] = []

    def located() -> Results:
        """A search is a task of its own, so that a crash or a timeout in it loses no verdict."""
        waiting = {(result.name, result.runtime): result for result in mismatches}
        mismatches.clear()
        tasks = []
        for (name, runtime), result in waiting.items():
            model = find_model(name, fixtures[name], fetch=False)
            arguments = (result, fixtures[name], model, specs[str(runtime)], lift, options)
            tasks.append(Task(name, f"{_TASKS}:locate", arguments, runtime=runtime))
        with contextlib.closing(run_searches(tasks, options.execution)) as searches:
            for found in searches:
                result = waiting[found.name, found.runtime]
                if found.status is Status.ERROR:
                    warning = f"the search for the first divergence stopped: {found.message}"
                    result = replace(result, warnings=(*result.warnings, warning))
                seconds = result.seconds + found.seconds
                yield replace(result if found.status is Status.ERROR else found, seconds=seconds)

    with contextlib.closing(run_tasks(steps, options.execution)) as results:
        for result in results:
            if result.status is Status.FAILED and result.runtime not in (None, TENSORFLOW):
                mismatches.append(result)
            else:
                yield result
            if len(mismatches) == _MISMATCHES_HELD:
                yield from located()
    yield from located()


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
        yield Task(name, "persistor.jobs.replay.worker:replay_one", (name, folder, model, options))
    else:
        for spec in runtimes:
            arguments = (name, folder, model, spec, lift, options)
            yield Task(name, f"{_TASKS}:replay_on_runtime", arguments, runtime=spec.name)
