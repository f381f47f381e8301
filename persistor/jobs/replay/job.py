"""Hands each fixture and runtime to a worker, and then each fault to a search."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.divergence.blame import needs_search
from persistor.downloads.stored_models import find_model
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.reading_ahead import ReadingAhead
from persistor.jobs.replay.request import LocateRequest, ReplayRequest
from persistor.results import Result, ResultKey, Results, Status
from persistor.runtimes.loading import TENSORFLOW, RuntimeSpec, find_runtime
from persistor.workers.bundles import QuickTask, run_in_bundles
from persistor.workers.resuming import run_searches
from persistor.workers.tasks import Task

_MISMATCHES_HELD = 50
# Each worker makes several trips, so that a few slow fixtures are still shared out.
_MOST_IN_A_BUNDLE, _FEWEST_TRIPS = 16, 16


def result_keys(names: Sequence[str], runtimes: Sequence[RuntimeSpec]) -> list[ResultKey]:
    """Without runtimes the graphs run on TensorFlow, and the results name no runtime."""
    labels: list[str | None] = [spec.name for spec in runtimes] or [None]
    return [ResultKey(name, runtime=label) for name in names for label in labels]


def replay(
    fixtures: Mapping[str, Path], options: JobOptions, runtimes: Sequence[RuntimeSpec] = ()
) -> Results:
    specs = list(runtimes) or [find_runtime(TENSORFLOW)]
    running: dict[ResultKey, ReplayRequest] = {}
    execution, ahead = options.execution, ReadingAhead()
    # Beside a conversion, neither reading nor a trip to a worker costs anything.
    is_quick = len(specs) == 1 and specs[0].name == TENSORFLOW and not execution.scheduler
    bundled = min(_MOST_IN_A_BUNDLE, len(fixtures) // (execution.jobs * _FEWEST_TRIPS))
    if is_quick:
        ahead.start(list(fixtures.values())[execution.jobs * max(bundled, 1) :])

    def steps() -> Iterator[Task | Result]:
        for number, (name, folder) in enumerate(fixtures.items()):
            bundle = str(number // bundled) if is_quick and bundled > 1 else None
            stored = find_model(ResultKey(name), folder, options.fetch)
            for key, spec in zip(result_keys([name], runtimes), specs, strict=True):
                if isinstance(stored, Result):
                    yield replace(stored, runtime=key.runtime)
                else:
                    running[key] = ReplayRequest(key, stored, spec, options, ahead.take(folder))
                    yield QuickTask(key, running[key], bundle=bundle)

    mismatches: list[tuple[Result, ReplayRequest]] = []
    results = run_in_bundles(steps(), execution)
    with contextlib.closing(results), contextlib.closing(ahead):
        for result in results:
            if request := running.pop(result.key, None):
                ahead.close()
            if request is None or request.runtime.name == TENSORFLOW:
                yield result
            elif needs_search(result, all_ops=options.all_ops):
                mismatches.append((result, request))
            elif options.all_ops and result.tensors:
                yield replace(result, divergences=())
            else:
                yield result
            if len(mismatches) == _MISMATCHES_HELD:
                yield from _located(mismatches, options)
                mismatches.clear()
    yield from _located(mismatches, options)


def _located(mismatches: Sequence[tuple[Result, ReplayRequest]], options: JobOptions) -> Results:
    """A search is a task of its own, so that a crash or a timeout in it loses no verdict."""
    waiting = {result.key: result for result, _ in mismatches}
    searches = {r.key: functools.partial(LocateRequest, r, request) for r, request in mismatches}
    with contextlib.closing(run_searches(searches, options.execution)) as outcomes:
        for found in outcomes:
            result = waiting[found.key]
            seconds = result.seconds + found.seconds
            if found.status is Status.ERROR:
                warning = f"the search for the first divergence stopped: {found.message}"
                yield replace(result, warnings=(*result.warnings, warning), seconds=seconds)
            else:
                yield replace(found, status=result.status, crashed=result.crashed, seconds=seconds)
