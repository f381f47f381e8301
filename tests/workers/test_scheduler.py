import os
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from persistor.errors import TensorFlowImportError
from persistor.results import Crashed, Raised, Result, ResultKey, Status
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Execution, Task

ONE = Execution(jobs=1, loads_tensorflow=False)
TWO = Execution(jobs=2, loads_tensorflow=False)


def work(name, pause=0.0):
    if name == "crashes":
        os.abort()
    if name == "raises":
        raise ValueError("no")
    time.sleep(pause)
    return os.getpid()


def workers_of(tasks, execution=TWO, **options):
    """Runs (name, group) pairs. Gives each one's worker, or its error."""
    found = {}

    def note(name, value):
        found[name] = value
        return []

    steps = [
        Task(ResultKey(name), partial(work, name), group=group, then=partial(note, name), **options)
        for name, group in tasks
    ]
    assert list(run_tasks(steps, execution)) == []
    assert len(found) == len(steps)
    return found


def passes(name):
    return Result(name, Status.PASSED)


def passing_task(name):
    return Task(ResultKey(name), partial(passes, name))


def test_quick_tasks_go_to_one_worker_and_an_exception_costs_one_task():
    found = workers_of([("a", "1"), ("raises", "1"), ("b", "1"), ("c", "1")], is_quick=True)
    assert found.pop("raises").causes == (Raised("ValueError: no"),)
    assert len(set(found.values())) == 1


def test_a_crash_among_quick_tasks_costs_only_the_task_that_crashed():
    found = workers_of([("a", "1"), ("crashes", "1"), ("b", "1"), ("c", "2")], is_quick=True)
    assert found.pop("crashes").find(Crashed).ending == "SIGABRT"
    assert all(isinstance(pid, int) for pid in found.values())


def meets_another_worker(folder):
    (folder / str(os.getpid())).touch()
    for _ in range(600):
        if len(list(folder.iterdir())) == 2:
            return Result("met", Status.PASSED)
        time.sleep(0.05)
    raise TimeoutError


@pytest.mark.parametrize("size", [3, 200])
def test_one_group_is_shared_between_the_workers_from_its_first_task(tmp_path, size):
    task = Task(ResultKey("met"), partial(meets_another_worker, tmp_path), group="model")
    statuses = [result.status for result in run_tasks([task] * size, TWO)]
    assert statuses == [Status.PASSED] * size


def test_small_groups_each_stay_on_one_worker():
    found = workers_of((f"{group}{n}", group) for group in "abcd" for n in range(2))
    assert all(found[f"{group}0"] == found[f"{group}1"] for group in "abcd")
    assert found["a0"] != found["b0"]


def test_a_follow_up_task_runs_after_a_crash():
    def retry(value):
        assert value.find(Crashed)
        yield passing_task("again")

    first = Task(ResultKey("crashes"), partial(work, "crashes"), then=retry)
    assert [result.name for result in run_tasks([first], ONE)] == ["again"]


def test_tasks_are_drawn_a_few_at_a_time():
    drawn = []

    def steps():
        for number in range(500):
            drawn.append(number)
            yield passing_task(str(number))

    ahead = [len(drawn) - done for done, _ in enumerate(run_tasks(steps(), TWO))]
    assert len(ahead) == 500
    assert max(ahead) <= 12


def test_killing_an_idle_worker_fails_no_task():
    def kill_the_worker(pid):
        worker = psutil.Process(pid)
        assert any(worker.cpu_percent(0.3) == 0 for _ in range(100))
        worker.kill()
        yield passing_task("second")

    first = Task(ResultKey("first"), partial(work, "first"), then=kill_the_worker)
    assert [result.status for result in run_tasks([first], ONE)] == [Status.PASSED]


def floods_and_crashes(size_file):
    for _ in range(100):
        os.write(2, b"x" * 2**20 + b"\n")
    Path(size_file).write_text(str(os.fstat(2).st_size))
    os.write(2, b"the reason\n")
    os.abort()


def test_a_workers_standard_error_takes_no_disk_and_its_last_line_is_kept(tmp_path):
    task = Task(ResultKey("flood"), partial(floods_and_crashes, tmp_path / "size"))
    [result] = run_tasks([task], ONE)
    assert result.find(Crashed).last_output == "the reason"
    assert int((tmp_path / "size").read_text()) < 2**20


def lacks_tensorflow():
    raise TensorFlowImportError("TensorFlow cannot be imported.")


def test_a_tensorflow_that_cannot_be_imported_stops_the_whole_run():
    tasks = [Task(ResultKey(name), lacks_tensorflow) for name in "abc"]
    with pytest.raises(TensorFlowImportError, match="cannot be imported"):
        list(run_tasks(tasks, ONE))
