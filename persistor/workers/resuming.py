"""Runs searches in workers, and starts one again where a piece of the graph killed its worker."""

import contextlib
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.results import Result
from persistor.workers.running import run_tasks
from persistor.workers.tasks import Execution, Task

MOST_CRASHES = 100


def run_searches(tasks: Sequence[Task], execution: Execution) -> Generator[Result, None, None]:
    """Each task's function gets the path of its journal as a further, last argument."""
    with tempfile.TemporaryDirectory(prefix="persistor-") as scratch:
        journals = {(t.name, t.runtime): Path(scratch, str(n)) for n, t in enumerate(tasks)}
        pending = {
            key: replace(task, arguments=(*task.arguments, journal))
            for task, (key, journal) in zip(tasks, journals.items(), strict=True)
        }
        for crashes in range(MOST_CRASHES + 1):
            sizes = {key: _size(journals[key]) for key in pending}
            with contextlib.closing(run_tasks(list(pending.values()), execution)) as results:
                for result in results:
                    key = (result.name, result.runtime)
                    has_advanced = _size(journals[key]) > sizes[key]
                    if not (result.crashed and has_advanced and crashes < MOST_CRASHES):
                        del pending[key]
                        yield result
            if not pending:
                return


def _size(journal: Path) -> int:
    return journal.stat().st_size if journal.exists() else 0
