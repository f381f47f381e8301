"""Runs searches in workers, and starts one again where a piece of the graph killed its worker."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from persistor.results import ResultKey, Results
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Execution, Task

MOST_CRASHES = 100


def run_searches(
    searches: Mapping[ResultKey, Callable[[Path], object]], execution: Execution
) -> Results:
    """Each request is made for the path of a journal, in which its search notes what it tries."""
    with tempfile.TemporaryDirectory(prefix="persistor-") as scratch:
        journals = {key: Path(scratch, str(number)) for number, key in enumerate(searches)}
        pending = {key: Task(key, request(journals[key])) for key, request in searches.items()}
        for crashes in range(MOST_CRASHES + 1):
            sizes = {key: _size(journals[key]) for key in pending}
            with contextlib.closing(run_tasks(list(pending.values()), execution)) as results:
                for result in results:
                    has_advanced = _size(journals[result.key]) > sizes[result.key]
                    if not (result.crashed and has_advanced and crashes < MOST_CRASHES):
                        del pending[result.key]
                        yield result
            if not pending:
                return


def _size(journal: Path) -> int:
    return journal.stat().st_size if journal.exists() else 0
