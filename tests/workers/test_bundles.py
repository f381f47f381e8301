import os
from dataclasses import dataclass

from persistor.results import Result, ResultKey, Status
from persistor.workers.bundles import QuickTask, run_in_bundles
from persistor.workers.tasks import Execution


@dataclass(frozen=True)
class TellsItsWorker:
    name: str

    def perform(self):
        if self.name == "crashes":
            os.abort()
        if self.name == "raises":
            raise ValueError("no")
        return Result(self.name, Status.PASSED, str(os.getpid()))


def results_of(**bundles):
    tasks = [QuickTask(ResultKey(n), TellsItsWorker(n), bundle=b) for n, b in bundles.items()]
    results = list(run_in_bundles([*tasks, Result("done", Status.SKIPPED)], Execution(jobs=2)))
    assert sorted(result.name for result in results) == sorted([*bundles, "done"])
    return {result.name: result for result in results}


def test_a_bundle_goes_to_one_worker_and_an_exception_costs_one_task():
    results = results_of(a="1", raises="1", b="1", c="1", d=None)
    assert len({results[name].message for name in "abc"}) == 1
    assert [name for name in results if results[name].status is Status.ERROR] == ["raises"]


def test_a_crash_in_a_bundle_costs_only_the_task_that_crashed():
    results = results_of(a="1", crashes="1", b="1", c="2", d="2")
    assert [name for name in results if results[name].status is Status.ERROR] == ["crashes"]
    assert results["crashes"].crashed
