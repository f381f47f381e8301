"""Sends many quick tasks to a worker in one trip, since a trip costs about as much as one of them.

A bundle that crashes its worker cannot say which task did it, so each of its tasks then runs alone.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from persistor.results import Result, ResultKey, Results, Status
from persistor.workers.running import run_tasks
from persistor.workers.tasks import Execution, Task, perform


@dataclass(frozen=True)
class QuickTask(Task):
    """It must do no harm when it is done twice."""

    bundle: str | None = None


@dataclass(frozen=True, slots=True)
class _BundleResult(Result):
    members: tuple[Result, ...] = ()


@dataclass(frozen=True)
class _BundleRequest:
    tasks: tuple[Task, ...]

    def perform(self) -> Result:
        return _BundleResult("", Status.PASSED, members=tuple(map(perform, self.tasks)))


def run_in_bundles(steps: Iterable[Task | Result], execution: Execution) -> Results:
    """As `run_tasks`. Neighbours with the same `bundle` go together, unless each must be timed."""
    if execution.timeout:
        yield from run_tasks(steps, execution)
        return
    sent: dict[ResultKey, tuple[Task, ...]] = {}

    def trips() -> Iterator[Task | Result]:
        for bundle, neighbours in itertools.groupby(steps, _bundle_of):
            if bundle is None:
                yield from neighbours
            else:
                tasks = tuple(step for step in neighbours if isinstance(step, Task))
                sent[tasks[0].key] = tasks
                yield Task(tasks[0].key, _BundleRequest(tasks))

    alone: list[Task] = []
    with contextlib.closing(run_tasks(trips(), execution)) as results:
        for result in results:
            if isinstance(result, _BundleResult):
                del sent[result.members[0].key]
                yield from result.members
            elif result.key in sent:
                alone += sent.pop(result.key)
            else:
                yield result
    yield from run_tasks(alone, execution)


def _bundle_of(step: Task | Result) -> str | None:
    return step.bundle if isinstance(step, QuickTask) else None
