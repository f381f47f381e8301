"""Workers on this machine. This is the only module that uses pebble, the process pool."""

import contextlib
import copy
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

import psutil
from pebble import ProcessExpired, ProcessPool

from persistor.files import decode_text
from persistor.models.library_settings import changed_environment, default_libraries
from persistor.processes import ending, kill_descendants, quoted_at_work
from persistor.results import Cause, Crashed, TimedOut, WorkersDoNotStart
from persistor.urls import without_secret_variables
from persistor.workers.tasks import Batch, Execution, Numerics
from persistor.workers.worker import (
    MARKER_START,
    WorkerFiles,
    prepare_worker,
    run_batch,
    task_marker,
)

_RESTARTS = 5
_EXIT_ZERO = 256
_LONGEST_QUOTE = 300
_TAIL_BYTES = 8000
_PIPE_BYTES = 2**20
# The fork server listens on a socket in the temporary folder. A socket's path can have 103 bytes
# on macOS and 107 on Linux, and multiprocessing needs 32 of them.
_LONGEST_TEMPORARY_PATH = 71


class _Worker(multiprocessing.process.BaseProcess):
    @property
    def exitcode(self) -> int | None:
        """The exit code, with 0 replaced. After a 0, pebble would wait for the task forever."""
        return _EXIT_ZERO if super().exitcode == 0 else super().exitcode

    def terminate(self) -> None:
        if self.pid and self.is_alive():
            kill_descendants(self.pid)
        super().terminate()


class _SpawnedWorker(_Worker, multiprocessing.context.SpawnProcess): ...


if sys.platform != "win32":

    class _ForkedWorker(_Worker, multiprocessing.context.ForkServerProcess): ...


class LocalWorkers:
    """Runs batches in local processes. Each process starts when it gets its first batch."""

    def __init__(self, execution: Execution, directory: Path | None = None) -> None:
        self.count = execution.jobs
        self._execution, self._directory = execution, directory or Path.cwd()
        self._slots: dict[int, _WorkerProcess] = {}
        self._closing = contextlib.ExitStack()
        at_start = Numerics(onednn=execution.numerics.onednn)
        # Workers inherit the environment, and may be started at any time until `close`.
        self._closing.enter_context(default_libraries())
        self._closing.enter_context(changed_environment(at_start.variables()))

    def submit(self, slot: int, batch: Batch) -> Future[list[object]]:
        if slot not in self._slots:
            self._slots[slot] = _WorkerProcess(self._execution, self._directory)
            self._closing.callback(self._slots[slot].close)
        return self._slots[slot].submit(batch)

    def outcome(self, slot: int, future: Future[list[object]]) -> list[object] | Cause | None:
        return self._slots[slot].outcome(future)

    def watch(self) -> None:
        """There is nothing to watch, since pebble replaces a worker that dies."""

    def close(self) -> None:
        for process in self._slots.values():
            process.stop()  # All stop at once, before any is waited for.
        self._closing.close()


class _WorkerProcess:
    """A pool of one process, so that the scheduler can choose which worker gets a batch."""

    def __init__(self, execution: Execution, directory: Path) -> None:
        self._execution, self._directory = execution, directory
        self._files = WorkerFiles(Path(tempfile.mkdtemp(prefix="persistor-")))
        self._errors = _ErrorOutput()
        self._pool = self._start()
        self._failed_starts = 0

    def submit(self, batch: Batch) -> Future[list[object]]:
        if not self._pool.active:
            self._pool.stop()
            self._pool.join()
            self._pool = self._start()
        arguments = without_follow_ups(batch), self._directory, self._files
        future: Future[list[object]] = Future()
        try:
            future = self._pool.schedule(run_batch, arguments, timeout=self._execution.timeout)
        except RuntimeError as error:
            future.set_exception(BrokenProcessPool(error))
        return future

    def outcome(self, future: Future[list[object]]) -> list[object] | Cause | None:
        failed_starts, self._failed_starts = self._failed_starts, 0
        try:
            return future.result()
        except TimeoutError:
            return TimedOut(self._execution.timeout or 0, self._clear_dead_workers())
        except ProcessExpired as death:
            self._clear_dead_workers()
            mark = self._files.restart_mark(death.pid)
            if mark.exists():
                mark.unlink()
                return None
            status = 0 if death.exitcode == _EXIT_ZERO else death.exitcode
            return Crashed(ending(status), self._errors.last_line(death.pid))
        except BrokenProcessPool:
            # An idle worker was killed, which no task is to blame for.
            self._failed_starts = failed_starts + 1
            return None if self._failed_starts <= _RESTARTS else WorkersDoNotStart()

    def stop(self) -> None:
        self._pool.stop()

    def close(self) -> None:
        self._pool.join()
        self._errors.close()
        shutil.rmtree(self._files.folder, ignore_errors=True)

    def _start(self) -> ProcessPool:
        return ProcessPool(
            1,
            initializer=prepare_worker,
            initargs=(self._execution, self._files, self._errors.writer),
            context=_process_context(self._execution),
        )

    def _clear_dead_workers(self) -> str:
        """Deletes dead workers' scratch folders. Returns any `cmd:` runtime's stderr in them."""
        quoted = ""
        for folder in self._files.scratch_folders():
            if not psutil.pid_exists(int(folder.stem)):
                quoted = quoted_at_work(folder) or quoted
                shutil.rmtree(folder, ignore_errors=True)
        return quoted


class _ErrorOutput:
    """Reads a worker's standard error from a pipe, and keeps only the last few kilobytes."""

    def __init__(self) -> None:
        self._reader, self.writer = multiprocessing.Pipe(duplex=False)
        self._tail = b""
        self._reading = threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    def last_line(self, pid: int) -> str:
        """Returns the last line that the worker with this process ID printed in its last task."""
        self._read()
        _, start, rest = self._tail.rpartition(task_marker(pid))
        # A long output has pushed the marker out. A later marker belongs to the next worker.
        output = (rest if start else self._tail).partition(MARKER_START)[0]
        lines = [line.strip() for line in decode_text(output).splitlines()]
        # Lines that start with these characters belong to a native stack trace.
        messages = [line for line in lines if line and not line.startswith(("@", "*"))]
        return without_secret_variables(messages[-1])[:_LONGEST_QUOTE] if messages else ""

    def close(self) -> None:
        self.writer.close()

    def _follow(self) -> None:
        with self._reader:
            while self._reader.poll(None) and self._read():
                pass

    def _read(self) -> bool:
        """Reads what is in the pipe now. Returns False once every writer has closed the pipe."""
        with self._reading:
            if not self._reader.poll():
                return True
            data = os.read(self._reader.fileno(), _PIPE_BYTES)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            return bool(data)


def without_follow_ups(batch: Batch) -> Batch:
    """Returns the tasks without `Task.then`, which may not be picklable and is not sent."""
    return tuple(replace(task, then=None) for task in batch)


def _process_context(execution: Execution) -> multiprocessing.context.BaseContext:
    """Returns a context that forks workers with TensorFlow loaded, or else spawns them."""
    can_fork = (
        execution.loads_tensorflow
        and not execution.numerics.onednn  # The server has loaded TensorFlow without oneDNN.
        and "forkserver" in multiprocessing.get_all_start_methods()
        and len(tempfile.gettempdirb()) <= _LONGEST_TEMPORARY_PATH
    )
    context = copy.copy(multiprocessing.get_context("forkserver" if can_fork else "spawn"))
    vars(context)["Process"] = _ForkedWorker if can_fork else _SpawnedWorker
    if can_fork:
        context.set_forkserver_preload(["persistor.workers.preload"])
    return context
