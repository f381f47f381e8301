import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.faults import is_gone, wait_until, waiting_worker, write_builders
from tests.workspace import COMMAND, manifest, run_python, tree

FINE = "name: 'fine/{n}', builder: b.py:fine, matrix: {n: [0, 1, 2, 3, 4, 5]}"


@pytest.fixture(autouse=True)
def builders(persistor):
    write_builders()


def start(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores Ctrl-C, and so would the command that the test starts.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*COMMAND, *words]
    return subprocess.Popen(command, start_new_session=True, preexec_fn=heed_ctrl_c, **pipes)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_crash_or_hang_is_that_entrys_error_and_the_rest_finish(persistor, jobs):
    faults = {
        "segfault": "crashed (SIGSEGV)",
        "abort": "crashed (SIGABRT). The last line that it printed: Check failed: rank == 4",
        "killed": "most likely for running out of memory",
        "out_of_memory": "MemoryError",
        "exits": "crashed (exit status 3)",
        "exits_well": "crashed (exit status 0)",
        "interrupts": "KeyboardInterrupt",
        "hang": "timed out after 5 s",
    }
    manifest(*(f"name: {name}, builder: b.py:{name}" for name in faults), FINE)
    outcome = persistor("generate", "-j", jobs, "--timeout", 5)
    assert outcome.status == 1
    assert list(outcome.statuses.values()) == ["error"] * len(faults) + ["created"] * 6
    for name, words in faults.items():
        assert words in outcome[name]["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_a_rerun_goes_on(persistor, number):
    manifest(FINE, "name: slow, builder: b.py:waits_for_go")
    with start("generate", "-j", "1", "--json", "report.json") as command:
        waiting_worker()
        children = psutil.Process(command.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; a scheduler signals the command alone.
        (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
        _, errors = command.communicate(timeout=20)
    wait_until(lambda: all(map(is_gone, children)), seconds=20)
    if number != signal.SIGKILL:
        assert command.returncode == 128 + number
        assert errors == "persistor: interrupted. Run the same command again to continue.\n"
        last = json.loads(Path("report.json").read_text())["results"][-1]
        assert (last["name"], last["status"]) == ("slow", "error")
    Path("go").touch()
    assert list(persistor("generate").statuses.values()) == ["unchanged"] * 6 + ["created"]


def test_a_run_stopped_while_tensorflow_loads_leaves_nothing_running():
    manifest(FINE)
    with start("generate") as command:
        me = psutil.Process(command.pid)
        wait_until(lambda: any(child.memory_info().rss > 80e6 for child in me.children()))
        children = me.children(recursive=True)
        command.terminate()
        _, errors = command.communicate(timeout=20)
    assert (command.returncode, "Traceback" in errors) == (143, False)
    wait_until(lambda: all(map(is_gone, children)), seconds=20)


def test_two_runs_on_one_folder_give_the_bytes_of_one_whatever_the_jobs(persistor):
    matrix = {"n": list(range(40))}
    manifest(f"name: 'm/{{n}}', builder: b.py:fine, args: {{pause: 0.05}}, matrix: {matrix}")
    runs = [start("generate", "-j", jobs) for jobs in "12"]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 2
    persistor("generate", "-j", 3, "--golden", "alone")
    assert tree("golden") == tree("alone")
    assert not list(Path().rglob(".*staging*"))


def test_a_long_temporary_folder_works(tmp_path):
    (long := tmp_path / ("x" * 120)).mkdir()
    manifest("name: m, builder: b.py:fine")
    environment = {**os.environ, "TMPDIR": str(long)}
    done = subprocess.run([*COMMAND, "generate"], env=environment, capture_output=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, b"")


def test_jobs_default_to_the_cores_that_the_process_may_use():
    done = run_python("""
        import os
        from persistor.workers.tasks import usable_cores
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(usable_cores())
    """)
    assert done.stdout == "1\n"
