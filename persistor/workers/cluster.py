"""Workers on a Dask cluster that shares this machine's file system."""

import logging
import multiprocessing
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from persistor.errors import UsageError, describe, import_extra
from persistor.results import Result
from persistor.workers.local import LocalPool
from persistor.workers.tasks import Execution, Task

if TYPE_CHECKING:
    import distributed

CONNECT_SECONDS = 10
NO_WORKER_SECONDS = 120

_pools = threading.local()
_starting = threading.Lock()


class ClusterPool:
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
        self._pending: dict[Future, distributed.Future] = {}
        self._last_seen_a_worker = time.monotonic()
        self._fault: str | None = None
        self.capacity = 1
        self.watch()

    def submit(self, task: Task) -> Future:
        future: Future = Future()
        try:
            if self._fault:
                raise ConnectionError(self._fault)
            remote = self._client.submit(
                _run_on_worker, (task, self._execution, self._client.id), pure=False
            )
        except Exception as error:
            future.set_exception(error)
            return future
        self._pending[future] = remote
        remote.add_done_callback(lambda _: self._settle(future))
        return future

    def outcome(self, task: Task, future: Future) -> Result:
        try:
            return future.result()
        except Exception as error:
            fault = self._lost_scheduler() or self._fault or describe(error)
            return task.error(f"the cluster could not run it: {fault}")

    def watch(self) -> None:
        """Follows the cluster's size, and gives up once it has been empty for too long."""
        try:
            threads = sum(self._client.nthreads().values())
        except Exception:
            threads = 0
        if threads:
            self.capacity, self._last_seen_a_worker = threads, time.monotonic()
        elif (
            self._client.status == "closed"
            or time.monotonic() - self._last_seen_a_worker > NO_WORKER_SECONDS
        ):
            self._fault = f"it has had no worker for {NO_WORKER_SECONDS} s. Start `dask worker`."
            for future in list(self._pending):
                if self._pending.pop(future, None) is not None:
                    future.set_exception(ConnectionError(self._fault))

    def close(self) -> None:
        self._client.close()

    def _lost_scheduler(self) -> str | None:
        if self._client.status == "running":
            return None
        return f"its scheduler at {self._execution.scheduler} has gone. Start it, and run again."

    def _settle(self, future: Future) -> None:
        remote = self._pending.pop(future, None)
        if remote is None:
            return
        try:
            future.set_result(remote.result())
        except BaseException as error:
            future.set_exception(ConnectionError(describe(error)))


def _run_on_worker(job: tuple[Task, Execution, str]) -> Result:
    """Each Dask thread keeps a child process, which gives the same settings, isolation and
    timeout as on one machine."""
    task, execution, client = job
    with _starting:
        # A new child for each run, since the last one's holds builders' modules as they were.
        if getattr(_pools, "client", None) != client:
            if hasattr(_pools, "pool"):
                _pools.pool.close()
            # Dask's nanny makes workers daemons, which Python forbids to have children.
            multiprocessing.current_process().daemon = False
            _pools.pool, _pools.client = LocalPool(replace(execution, jobs=1)), client
        future = _pools.pool.submit(task)
    return _pools.pool.outcome(task, future)
