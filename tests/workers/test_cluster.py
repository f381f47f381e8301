import os
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest

from persistor.workers import cluster as cluster_pool
from tests.cluster import dask_cluster
from tests.faults import is_gone, wait_until, waiting_worker, write_builders
from tests.workspace import manifest, tree


@pytest.fixture
def dask(persistor, tmp_path):
    """A scheduler of the test's own, since these tests kill parts of it."""
    write_builders()
    with dask_cluster(tmp_path) as started:
        yield started


def test_a_cluster_gives_the_same_bytes_although_a_worker_is_killed_midway(persistor, dask):
    address, start_worker = dask
    workers = {start_worker().pid for _ in range(2)}
    manifest(
        "name: slow, builder: b.py:waits_for_go",
        "name: segfault, builder: b.py:segfault",
        "name: 'fine/{n}', builder: b.py:fine, matrix: {n: [0, 1, 2, 3, 4, 5, 6, 7]}",
    )
    killed = []

    def kill_the_busy_worker():
        child = waiting_worker()
        family = [parent for parent in child.parents() if os.getsid(parent.pid) in workers]
        for process in family[1:]:  # The nanny and Dask's worker, but not persistor's processes.
            process.kill()
        killed.append(wait_until(lambda: is_gone(child)))
        Path("go").touch()

    threading.Thread(target=kill_the_busy_worker, daemon=True).start()
    outcome = persistor("generate", "--scheduler", address, "--timeout", 200)
    assert killed == [True]
    assert len(Path("waiting").read_text().split()) == 2
    assert list(outcome.statuses.values()) == ["created", "error", *["created"] * 8]
    assert "SIGSEGV" in outcome["segfault"]["message"]
    persistor("generate", "--golden", "local")
    assert tree("golden") == tree("local")
    assert persistor("check", "fine", "--scheduler", address).status == 0
    assert persistor("replay", "golden", "--scheduler", address).status == 0
    manifest("name: hang, builder: b.py:hang")
    assert (
        "timed out after 1 s" in persistor("generate", "--scheduler", address, "--timeout", 1).out
    )


def test_a_cluster_without_workers_is_given_up(persistor, dask, monkeypatch):
    monkeypatch.setattr(cluster_pool, "NO_WORKER_SECONDS", 1)
    manifest("name: 'fine/{n}', builder: b.py:fine, matrix: {n: [0, 1, 2, 3, 4, 5]}")
    outcome = persistor("generate", "--scheduler", dask[0])
    assert set(outcome.statuses.values()) == {"error"}
    assert "Start one with `dask worker`" in outcome["fine/5"]["message"]


def test_an_absent_scheduler_or_extra_is_a_wrong_call(persistor, monkeypatch):
    write_builders()
    manifest("name: fine, builder: b.py:fine")
    monkeypatch.setattr(cluster_pool, "CONNECT_SECONDS", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        outcome = persistor("generate", "--scheduler", address)
    assert (outcome.status, "no Dask scheduler answers" in outcome.err) == (2, True)
    monkeypatch.setitem(sys.modules, "distributed", None)
    outcome = persistor("generate", "--scheduler", address)
    assert (outcome.status, 'pip install ".[dask]"' in outcome.err) == (2, True)


def test_a_scheduler_that_dies_is_named_and_ends_the_run(persistor, dask, monkeypatch):
    monkeypatch.setattr(cluster_pool, "CONNECT_SECONDS", 2)
    address, start_worker = dask
    start_worker()
    manifest("name: slow, builder: b.py:waits_for_go", "name: fine, builder: b.py:fine")
    file = str(Path("scheduler.json").absolute())
    [scheduler] = [child for child in psutil.Process().children() if file in child.cmdline()]
    threading.Thread(target=lambda: waiting_worker() and scheduler.kill(), daemon=True).start()
    outcome = persistor("generate", "--scheduler", address)
    assert outcome.status == 1
    assert f"scheduler at {address} has stopped" in outcome["slow"]["message"]
