"""Workers for tasks that need no TensorFlow, and so do not wait for it to load."""

import contextlib
import copy
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from pebble import ProcessPool

from persistor.results import Results
from persistor.workers.local import LocalPool, _SpawnedWorker
from persistor.workers.tasks import Execution, Numerics, Task
from persistor.workers.worker import prepare_worker

_TENSORFLOW_SETTINGS = "persistor.execution.session"


class _LightPool(LocalPool):
    def _start(self) -> ProcessPool:
        context: Any = copy.copy(multiprocessing.get_context("spawn"))
        context.Process = _SpawnedWorker
        arguments = (self._execution.numerics, self._logs)
        return ProcessPool(self.capacity, 0, _prepare, arguments, context)


def run_light_tasks(tasks: Sequence[Task], execution: Execution) -> Results:
    """As `run_tasks`, for a few long tasks on this machine."""
    jobs = min(execution.jobs, len(tasks))
    with contextlib.closing(_LightPool(replace(execution, jobs=jobs))) as pool:
        running = {pool.submit(task): task for task in tasks}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield pool.outcome(running.pop(future), future)


def _prepare(numerics: Numerics, logs: Path) -> None:
    """A worker goes on without TensorFlow's settings where their module does not load."""
    sys.modules[_TENSORFLOW_SETTINGS] = None  # type: ignore[assignment]
    prepare_worker(numerics, logs)
    del sys.modules[_TENSORFLOW_SETTINGS]
