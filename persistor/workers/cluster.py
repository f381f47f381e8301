"""Workers on a Dask cluster that shares this machine's file system."""

import logging
import multiprocessing
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from persistor.errors import UsageError, describe, import_extra
from persistor.results import Cause, ClusterFailed, ClusterHasNoWorker, SchedulerLost
from persistor.workers.local import LocalWorkers, without_follow_ups
from persistor.workers.tasks import Batch, Execution

if TYPE_CHECKING:
    import distributed

CONNECT_SECONDS = 10
NO_WORKER_SECONDS = 120
# More slots than threads keep each thread busy while messages travel.
_SLOTS_FOR_EACH_THREAD = 2

_thread_state = threading.local()
_starting = threading.Lock()


class ClusterWorkers:
    """Runs batches on a Dask cluster. Dask chooses the worker, so `slot` is ignored."""

    def __init__(self, execution: Execution) -> None:
        dask = import_extra("distributed", "dask")
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self._execution = execution
        try:
            self._client = dask.Client(
                execution.scheduler, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--scheduler: no Dask scheduler answers at {execution.scheduler} ({error}). "
                "Start one with `dask scheduler`, and give the address that it prints."
            ) from error
        self._pending: dict[Future[list[object]], distributed.Future] = {}
        self._last_seen_a_worker = time.monotonic()
        self._has_given_up = False
        self.count = 1
        self.watch()

    def submit(self, slot: int, batch: Batch) -> Future[list[object]]:
        future: Future[list[object]] = Future()
        message = _Message(without_follow_ups(batch), self._execution, Path.cwd(), self._client.id)
        try:
            if self._has_given_up:
                raise ConnectionError
            remote = self._client.submit(message.run, pure=False)
        except Exception as error:
            future.set_exception(error)
            return future
        self._pending[future] = remote
        remote.add_done_callback(lambda _: self._copy_outcome(future))
        return future

    def outcome(self, slot: int, future: Future[list[object]]) -> list[object] | Cause | None:
        try:
            return future.result()
        except Exception as error:
            if self._client.status != "running":
                return SchedulerLost(self._execution.scheduler or "")
            if self._has_given_up:
                return ClusterHasNoWorker(NO_WORKER_SECONDS)
            return ClusterFailed(describe(error))

    def watch(self) -> None:
        """Updates `count` from the cluster. Fails all batches after too long with no worker."""
        try:
            threads = sum(self._client.nthreads().values())
        except Exception:
            threads = 0
        if threads:
            # The count never shrinks, since every slot may still have tasks of its group waiting.
            self.count = max(self.count, threads * _SLOTS_FOR_EACH_THREAD)
            self._last_seen_a_worker = time.monotonic()
        elif (
            self._client.status == "closed"
            or time.monotonic() - self._last_seen_a_worker > NO_WORKER_SECONDS
        ):
            self._has_given_up = True
            for future in list(self._pending):
                if self._pending.pop(future, None) is not None:
                    future.set_exception(ConnectionError())

    def close(self) -> None:
        self._client.close()

    def _copy_outcome(self, future: Future[list[object]]) -> None:
        remote = self._pending.pop(future, None)
        if remote is None:
            return
        try:
            future.set_result(remote.result())
        except BaseException as error:
            future.set_exception(ConnectionError(describe(error)))


@dataclass(frozen=True)
class _Message:
    batch: Batch
    execution: Execution
    directory: Path
    client: str

    def run(self) -> list[object] | Cause:
        """Runs the batch in a child process that this Dask thread keeps.

        The child gives the same settings, isolation and timeout as a worker on one machine.
        """
        with _starting:
            # Each command gets a new child, since an old one holds builders' modules as they were.
            if getattr(_thread_state, "client", None) != self.client:
                if hasattr(_thread_state, "workers"):
                    _thread_state.workers.close()
                # Dask's nanny makes its workers daemons, which Python forbids to have children.
                multiprocessing.current_process().daemon = False
                execution = replace(self.execution, jobs=1)
                _thread_state.workers = LocalWorkers(execution, self.directory)
                _thread_state.client = self.client
            workers: LocalWorkers = _thread_state.workers
        while True:
            with _starting:
                future = workers.submit(0, self.batch)
            if (values := workers.outcome(0, future)) is not None:
                return values
