"""The inside of a worker process: how it starts, and how it runs a batch of tasks."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from persistor.models.library_settings import default_libraries
from persistor.processes import SCRATCH, Guard, kill_descendants
from persistor.results import OutOfMemory, Result, Status
from persistor.workers.tasks import Batch, Execution, Numerics, RestartWorker, Task

MARKER_START = b"\0persistor task "

_until_exit = contextlib.ExitStack()


@dataclass(frozen=True)
class WorkerFiles:
    """A temporary folder that the main process shares with a worker, across its restarts."""

    folder: Path

    def restart_mark(self, pid: int | None) -> Path:
        """Returns the file that a worker creates to ask for a restart and a rerun of its batch."""
        return self.folder / f"{pid}.restart"

    def scratch(self, pid: int | None) -> Path:
        return self.folder / f"{pid}.scratch"

    def scratch_folders(self) -> list[Path]:
        return list(self.folder.glob("*.scratch"))


def task_marker(pid: int) -> bytes:
    """Returns the bytes that a worker writes to stderr to mark the start of each task."""
    return MARKER_START + b"%d\n" % pid


def prepare_worker(execution: Execution, files: WorkerFiles, errors: Connection) -> None:
    _guard_children()
    SCRATCH.root = files.scratch(os.getpid())
    SCRATCH.root.mkdir(exist_ok=True)
    _until_exit.enter_context(default_libraries())
    os.environ.update(execution.numerics.variables())
    sys.dont_write_bytecode = True  # `check` must not write a __pycache__ beside a builder.
    # A handler in Python would have to wait for native code to return.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    with contextlib.suppress(OSError):
        # If memory runs out, the kernel should kill a worker and not the command.
        Path("/proc/self/oom_score_adj").write_text("500")
    if execution.loads_tensorflow:
        _prepare_tensorflow(execution.numerics)


def _prepare_tensorflow(numerics: Numerics) -> None:
    with contextlib.suppress(Exception):  # The first task reports why TensorFlow does not load.
        from persistor.execution.session import SETTINGS, pin_eager_execution

        SETTINGS.threads, SETTINGS.optimise = numerics.threads, numerics.optimise
        pin_eager_execution()
        from persistor.workers.leftovers import HISTORY

        HISTORY.start()


def run_batch(batch: Batch, directory: Path, files: WorkerFiles) -> list[object]:
    """Runs the tasks with `directory` as the working directory, and returns their values."""
    try:
        return [_run_task(task, directory) for task in batch]
    except RestartWorker:
        files.restart_mark(os.getpid()).touch()
        os._exit(1)


def _run_task(task: Task[Any], directory: Path) -> object:
    with contextlib.suppress(OSError):
        os.write(2, task_marker(os.getpid()))
        os.chdir(directory)
    variables, started = dict(os.environ), time.perf_counter()
    try:
        value = task.work()
    except RestartWorker:
        raise
    except MemoryError:
        value = replace(task.key.result(Status.ERROR, OutOfMemory()), place=task.place)
    except BaseException as error:  # Even a builder's SystemExit must cost only its own task.
        value = task.key.error(error, task.place)
    if os.environ != variables:
        os.environ.clear()
        os.environ.update(variables)
    if isinstance(value, Result):
        return replace(value, seconds=time.perf_counter() - started)
    return value


def _guard_children() -> None:
    """Starts a guard process that kills this worker and its children if the main process dies."""
    parent = multiprocessing.parent_process()
    guard = Guard(also=parent.sentinel if parent else None)
    _until_exit.callback(guard.release)
    if guard.group is not None:
        os.setpgid(0, guard.group)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        kill_descendants(os.getpid())
        os._exit(1)
