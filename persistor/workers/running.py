"""Feeds tasks to a pool a few at a time, so that memory stays flat however many there are."""

import contextlib
import itertools
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Protocol

from persistor.results import Result, Results
from persistor.workers.tasks import Execution, Task

_QUEUED_FOR_EACH_WORKER = 4
_WATCH_SECONDS = 2


class Pool(Protocol):
    capacity: int

    def submit(self, task: Task) -> Future: ...

    def outcome(self, task: Task, future: Future) -> Result: ...

    def watch(self) -> None: ...

    def close(self) -> None: ...


def run_tasks(steps: Iterable[Task | Result], execution: Execution) -> Results:
    """The result of each step, as it finishes. No worker starts unless a step is a Task.

    Closing the generator stops the workers at once.
    """
    remaining = iter(steps)
    first: list[Task] = []
    for step in remaining:
        if isinstance(step, Result):
            yield step
            continue
        first.append(step)
        if len(first) == execution.jobs:
            break
    if not first:
        return
    with contextlib.closing(_open_pool(replace(execution, jobs=len(first)))) as pool:
        running: dict[Future, Task] = {}
        for step in itertools.chain(first, remaining):
            if isinstance(step, Result):
                yield step
                continue
            running[pool.submit(step)] = step
            while len(running) >= pool.capacity * _QUEUED_FOR_EACH_WORKER:
                yield from _finished(pool, running)
        while running:
            yield from _finished(pool, running)


def _open_pool(execution: Execution) -> Pool:
    # Imported here, since a run with nothing to do should not pay for them.
    if execution.scheduler:
        from persistor.workers.cluster import ClusterPool

        return ClusterPool(execution)
    from persistor.workers.local import LocalPool

    return LocalPool(execution)


def _finished(pool: Pool, running: dict[Future, Task]) -> Results:
    done, _ = wait(running, _WATCH_SECONDS, FIRST_COMPLETED)
    if not done:
        pool.watch()
    for future in done:
        yield pool.outcome(running.pop(future), future)
