"""Sends related tasks to one worker, one after another, so that they share what it has opened."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace

from persistor.results import Result, Results
from persistor.workers.bundles import run_in_bundles
from persistor.workers.running import Pool
from persistor.workers.tasks import Execution, Task

_QUEUED = 4


@dataclass
class _Lane:
    pool: Pool
    waiting: deque[Task] = field(default_factory=deque)
    running: dict[Future, Task] = field(default_factory=dict)

    def fill(self, groups: deque[list[Task]]) -> None:
        if groups and not self.waiting and not self.running:
            self.waiting.extend(groups.popleft())
        while self.waiting and len(self.running) < _QUEUED:
            task = self.waiting.popleft()
            self.running[self.pool.submit(task)] = task


def run_in_lanes(
    steps: Iterable[Task | Result], execution: Execution, lanes: Mapping[str, str]
) -> Results:
    """As `run_in_bundles`. `lanes` gives the lane for a task's name; those with none run first.

    A cluster's scheduler places every task itself.
    """
    groups: dict[str, list[Task]] = defaultdict(list)

    def unrelated() -> Iterator[Task | Result]:
        for step in steps:
            if isinstance(step, Task) and step.key.name in lanes and not execution.scheduler:
                groups[lanes[step.key.name]].append(step)
            else:
                yield step

    yield from run_in_bundles(unrelated(), execution)
    if groups:
        yield from _run_groups(deque(groups.values()), execution)


def _run_groups(groups: deque[list[Task]], execution: Execution) -> Results:
    from persistor.workers.local import LocalPool  # A run with nothing to do does not pay for it.

    with contextlib.ExitStack() as pools:
        lanes = [
            _Lane(pools.enter_context(contextlib.closing(LocalPool(replace(execution, jobs=1)))))
            for _ in range(min(execution.jobs, len(groups)))
        ]
        while True:
            for lane in lanes:
                lane.fill(groups)
            if not (owners := {future: lane for lane in lanes for future in lane.running}):
                return
            done = wait(owners, return_when=FIRST_COMPLETED).done
            for future, lane in owners.items():
                if future in done:
                    yield lane.pool.outcome(lane.running.pop(future), future)
