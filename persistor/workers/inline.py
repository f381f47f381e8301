"""Runs tasks in the command's own process, so that a user can watch them or stop in a debugger."""

import contextlib
import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from persistor.models.library_settings import changed_environment
from persistor.results import Result, Results
from persistor.workers.tasks import Execution, Task


def run_here(steps: Iterable[Task[Result] | Result], execution: Execution) -> Results:
    """Yields the result of each step. There is no timeout, and a crash ends the command."""
    with changed_environment(execution.numerics.variables()):
        yield from (step if isinstance(step, Result) else _run(step) for step in steps)


def _run(task: Task[Result]) -> Result:
    started = time.perf_counter()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A report may be using standard output.
            result = task.work()
    except Exception as error:
        result = task.key.error(error, task.place)
    return replace(result, seconds=time.perf_counter() - started)
