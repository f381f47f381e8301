"""Runs tasks on worker processes, on this machine or on a Dask cluster.

Terms:
- A *batch* is the tasks that are sent to a worker in one message. Most batches hold one task.
  Consecutive quick tasks of one group share a batch, since sending one costs as much as running it.
- A *slot* is one worker, with the batches that it was sent and the group that it last worked on.

Tasks are drawn from their iterator only a little ahead of the workers, so that memory stays flat
however many there are. A crash or a timeout costs only the task that caused it.
"""

import contextlib
import itertools
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any, Protocol

from persistor.errors import TensorFlowImportError
from persistor.models.library_settings import changed_environment
from persistor.results import Cause, Raised, Result, Results, Status, TimedOut
from persistor.workers.tasks import Batch, Execution, Step, Task

# The number of batches that are kept waiting for each worker.
_LOOKAHEAD = 4
# An idle worker looks this far ahead for a group of its own before it shares another's group.
_GROUP_LOOKAHEAD = 1000
# Sharing a group means opening its model again, which a single task is not worth.
_FEWEST_TO_SHARE = 2
_WATCH_SECONDS = 2


class Workers(Protocol):
    count: int

    def submit(self, slot: int, batch: Batch) -> Future[list[object]]: ...

    def outcome(self, slot: int, future: Future[list[object]]) -> list[object] | Cause | None:
        """Returns the value of each task in a finished batch, or why the batch failed.

        None means that the worker was replaced, and the batch must be submitted again.
        """

    def watch(self) -> None:
        """Checks the workers' health. Called every few seconds while no batch finishes."""

    def close(self) -> None: ...


def run_tasks(steps: Iterable[Step], execution: Execution) -> Results:
    """Yields each step's results as they finish. No worker starts unless a step is a `Task`.

    Closing the generator stops the workers at once.
    """
    with contextlib.ExitStack() as closing:
        yield from _Scheduler(steps, execution, closing).run()


@dataclass
class _Slot:
    group: str | None = None
    batches: int = 0


class _Scheduler:
    def __init__(
        self, steps: Iterable[Step], execution: Execution, closing: contextlib.ExitStack
    ) -> None:
        self._execution, self._closing = execution, closing
        self._source = self._batched(steps)
        self._is_drained = False
        self._waiting: deque[Batch] = deque()
        self._waiting_by_group: Counter[str | None] = Counter()
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)
        self._running: dict[Future[list[object]], tuple[int, Batch]] = {}

    def run(self) -> Results:
        # Starting workers is slow, so results that need none are passed on first.
        while not self._waiting and not self._is_drained:
            yield from self._draw()
        if not self._waiting:
            return
        workers = self._closing.enter_context(contextlib.closing(_start(self._execution)))
        while self._waiting or self._running or not self._is_drained:
            self._send(workers)
            if self._wants_more(workers):
                yield from self._draw()
                done = [future for future in self._running if future.done()]
            elif not (done := list(wait(self._running, _WATCH_SECONDS, FIRST_COMPLETED).done)):
                workers.watch()
            for future in done:
                yield from self._finish(workers, future)

    def _batched(self, steps: Iterable[Step]) -> Iterator[Batch | Result]:
        def shared_group(step: Step) -> str | None:
            # A timeout applies to a whole batch, so with one each task goes alone.
            if isinstance(step, Task) and step.is_quick and not self._execution.timeout:
                return step.group
            return None

        for group, neighbours in itertools.groupby(steps, shared_group):
            if group is not None:
                yield tuple(step for step in neighbours if isinstance(step, Task))
            else:
                yield from ((step,) if isinstance(step, Task) else step for step in neighbours)

    def _wants_more(self, workers: Workers) -> bool:
        has_idle_worker = any(not self._slots[number].batches for number in range(workers.count))
        enough = _GROUP_LOOKAHEAD if has_idle_worker else _LOOKAHEAD * workers.count
        return not self._is_drained and len(self._waiting) < enough

    def _draw(self) -> Results:
        item = next(self._source, None)
        if item is None:
            self._is_drained = True
        elif isinstance(item, Result):
            yield item
        else:
            self._waiting.append(item)
            self._waiting_by_group[item[0].group] += 1

    def _send(self, workers: Workers) -> None:
        """Sends each idle worker a batch, and queues a second batch if plenty of work is left.

        A queued batch saves the worker a wait, but near the end it may be stuck behind a slow one.
        """
        for depth in (0, 1):
            for number in range(workers.count):
                slot = self._slots[number]
                has_plenty = len(self._waiting) >= _LOOKAHEAD * workers.count
                if slot.batches == depth and (depth == 0 or has_plenty):
                    if (batch := self._take(slot)) is None:
                        continue
                    slot.group, slot.batches = batch[0].group, slot.batches + 1
                    self._running[workers.submit(number, batch)] = number, batch

    def _take(self, slot: _Slot) -> Batch | None:
        """Pops a batch: of the slot's group, else of an unclaimed group, else of the largest."""
        waiting = self._waiting_by_group
        taken = {other.group for other in self._slots.values()} - {None}
        group: str | None
        if slot.group is not None and waiting[slot.group]:
            group = slot.group
        elif not taken.issuperset(waiting):
            group = next(batch[0].group for batch in self._waiting if batch[0].group not in taken)
        elif self._is_drained or len(self._waiting) >= _GROUP_LOOKAHEAD:
            group = max(waiting, key=waiting.__getitem__, default=None)
            if waiting[group] < _FEWEST_TO_SHARE:
                return None
        else:
            return None
        position = next(n for n, batch in enumerate(self._waiting) if batch[0].group == group)
        batch = self._waiting[position]
        del self._waiting[position]
        waiting[group] -= 1
        if not waiting[group]:
            del waiting[group]
        return batch

    def _finish(self, workers: Workers, future: Future[list[object]]) -> Results:
        number, batch = self._running.pop(future)
        if (values := workers.outcome(number, future)) is None:
            self._running[workers.submit(number, batch)] = number, batch
            return
        self._slots[number].batches -= 1
        if isinstance(values, Cause) and len(batch) > 1:
            # Which of the tasks crashed is not known, so each runs again alone.
            yield from self._add_first(replace(task, is_quick=False) for task in batch)
            return
        if isinstance(values, Cause):
            values = [_failure(batch[0], values)]
        for task, value in zip(batch, values, strict=True):
            _stop_without_tensorflow(value)
            if task.then:
                yield from self._add_first(task.then(value))
            else:
                assert isinstance(value, Result), "A task without `then` must return a Result."
                yield value

    def _add_first(self, steps: Iterable[Step]) -> Results:
        """Queues follow-up tasks ahead of all others, so that their memory is freed soon."""
        batches = []
        for item in self._batched(steps):
            if isinstance(item, Result):
                yield item
            else:
                batches.append(item)
        self._waiting.extendleft(reversed(batches))
        self._waiting_by_group.update(batch[0].group for batch in batches)


def _start(execution: Execution) -> Workers:
    # These are imported here, so that a run with nothing to do does not wait for them.
    if execution.scheduler:
        from persistor.workers.cluster import ClusterWorkers

        return ClusterWorkers(execution)
    from persistor.workers.local import LocalWorkers

    return LocalWorkers(execution)


def _failure(task: Task[Any], cause: Cause) -> Result:
    seconds = cause.seconds if isinstance(cause, TimedOut) else 0.0
    result = task.key.result(Status.ERROR, cause)
    return replace(result, place=task.place, seconds=seconds)


def _stop_without_tensorflow(value: object) -> None:
    raised = value.find(Raised) if isinstance(value, Result) else None
    if raised and raised.is_a(TensorFlowImportError):
        raise TensorFlowImportError(raised.text)


def run_here(steps: Iterable[Task[Result] | Result], execution: Execution) -> Results:
    """Runs the steps in the command's own process, so that a user can stop in a debugger.

    There is no timeout, and a crash ends the command.
    """
    with changed_environment(execution.numerics.variables()):
        yield from (step if isinstance(step, Result) else _run_now(step) for step in steps)


def _run_now(task: Task[Result]) -> Result:
    started = time.perf_counter()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A report may be using standard output.
            result = task.work()
    except Exception as error:
        result = task.key.error(error, task.place)
    return replace(result, seconds=time.perf_counter() - started)
