"""Workers on this machine. The one module that knows pebble."""

import contextlib
import copy
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

from pebble import ProcessExpired, ProcessPool

from persistor.models.library_settings import default_libraries
from persistor.models.library_settings.variables import changed_environment
from persistor.processes import ending, kill_descendants, last_lines
from persistor.results import Result
from persistor.runtimes.command.process import quoted_at_work
from persistor.workers.tasks import Execution, Numerics, Task
from persistor.workers.worker import prepare_worker, retirement_mark, scratch_of, work

_RESTARTS = 3
_EXIT_ZERO = 256


class _Worker(multiprocessing.process.BaseProcess):
    @property
    def exitcode(self) -> int | None:
        """Never 0: pebble takes that for retirement, and waits for the task for ever."""
        return _EXIT_ZERO if super().exitcode == 0 else super().exitcode

    def terminate(self) -> None:
        if self.pid and self.is_alive():
            kill_descendants(self.pid)
        super().terminate()


class _SpawnedWorker(_Worker, multiprocessing.context.SpawnProcess): ...


if sys.platform != "win32":

    class _ForkedWorker(_Worker, multiprocessing.context.ForkServerProcess): ...


class LocalPool:
    def __init__(self, execution: Execution) -> None:
        self.capacity = execution.jobs
        self._execution = execution
        self._logs = Path(tempfile.mkdtemp(prefix="persistor-"))
        self._closing = contextlib.ExitStack()
        at_start = Numerics(onednn=execution.numerics.onednn)
        # Workers inherit the environment, and may be started at any time while the pool is open.
        self._closing.enter_context(default_libraries())
        self._closing.enter_context(changed_environment(at_start.variables()))
        self._pool = self._start()

    def submit(self, task: Task) -> Future:
        if not self._pool.active:
            self._stop()
            self._pool = self._start()
        try:
            return self._pool.schedule(work, (task, self._logs), timeout=self._execution.timeout)
        except RuntimeError as error:
            broken: Future = Future()
            broken.set_exception(BrokenProcessPool(error))
            return broken

    def outcome(self, task: Task, future: Future) -> Result:
        restarts = 0
        while restarts < _RESTARTS:
            try:
                return future.result()
            except TimeoutError:
                return self._timed_out(task)
            except ProcessExpired as death:
                mark = retirement_mark(self._logs, death.pid)
                if not mark.exists():
                    return replace(task.error(self._explain(death)), crashed=True)
                mark.unlink()
                future = self.submit(task)
            except BrokenProcessPool:
                restarts += 1
                future = self.submit(task)  # An idle worker was killed, which is no task's fault.
        return task.error(
            "the workers keep dying as they start. Try `python -c 'import tensorflow'`."
        )

    def watch(self) -> None:
        """Nothing to watch: the pool replaces its own workers."""

    def close(self) -> None:
        self._stop()
        self._closing.close()
        shutil.rmtree(self._logs, ignore_errors=True)

    def _start(self) -> ProcessPool:
        execution = self._execution
        # TensorFlow decides on oneDNN as it loads, and the fork server has loaded it already.
        wants_fork = execution.loads_tensorflow and not execution.numerics.onednn
        can_fork = wants_fork and "forkserver" in multiprocessing.get_all_start_methods()
        context: Any = copy.copy(multiprocessing.get_context("forkserver" if can_fork else "spawn"))
        context.Process = _ForkedWorker if can_fork else _SpawnedWorker
        if can_fork:
            context.set_forkserver_preload(["persistor.workers.preload"])
        return ProcessPool(
            self.capacity,
            initializer=prepare_worker,
            initargs=(execution, self._logs),
            context=context,
        )

    def _stop(self) -> None:
        self._pool.stop()
        self._pool.join()

    def _timed_out(self, task: Task) -> Result:
        seconds, scratch = self._execution.timeout or 0, scratch_of(task, self._logs)
        quotation = quoted_at_work(scratch) if scratch else ""
        return task.error(f"timed out after {seconds:g} s. Raise --timeout.{quotation}", seconds)

    def _explain(self, death: ProcessExpired) -> str:
        cause = ending(0 if death.exitcode == _EXIT_ZERO else death.exitcode)
        if cause == "SIGKILL":
            return (
                "its worker was killed (SIGKILL), most likely for running out of memory. "
                "Use a smaller batch, or fewer jobs (-j)."
            )
        lines = last_lines(self._logs / str(death.pid))
        messages = [line for line in lines if not line.lstrip().startswith(("@", "*"))]
        last_words = f" Its last words: {messages[-1].strip()[:300]}" if messages else ""
        return f"its worker crashed ({cause}).{last_words}"
