"""A real Dask cluster on this machine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextlib.contextmanager
def dask_cluster(folder):
    """Starts a scheduler. Gives its address, and a function that starts a worker."""
    processes = []

    def start(*words):
        with (folder / f"dask{len(processes)}.log").open("w") as log:
            command = [Path(sys.executable).with_name("dask"), *words, *LOCAL]
            options = {"stdout": log, "stderr": log, "cwd": folder.parent}
            processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return processes[-1]

    try:
        file, deadline = folder / "scheduler.json", time.monotonic() + 120
        start("scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().strip().endswith("}")):
            assert time.monotonic() < deadline, "the Dask scheduler did not start"
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        yield address, lambda *words: start("worker", address, "--nthreads", "1", *words)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
