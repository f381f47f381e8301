"""A piece of work for a worker, and the settings that workers compute under."""

import contextlib
import math
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from persistor.errors import describe
from persistor.results import Result, ResultKey, Status

# Of control groups' version 2, and of version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


@dataclass(frozen=True)
class Numerics:
    """What moves TensorFlow's last bits. Goldens are made with the defaults."""

    threads: int = 1
    onednn: bool = False
    optimise: bool = False
    instruction_set: str | None = None

    def __str__(self) -> str:
        parts = [f"{self.threads} thread(s)"]
        if self.onednn:
            parts.append("oneDNN")
        if self.optimise:
            parts.append("Grappler")
        if self.instruction_set:
            parts.append(self.instruction_set)
        return ", ".join(parts)

    def variables(self) -> dict[str, str]:
        limit = {"ONEDNN_MAX_CPU_ISA": self.instruction_set} if self.instruction_set else {}
        return {
            "TF_ENABLE_ONEDNN_OPTS": "1" if self.onednn else "0",
            "TF_NUM_INTRAOP_THREADS": str(self.threads),
            "OMP_NUM_THREADS": str(self.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "-1",
            "KERAS_BACKEND": "tensorflow",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "PYTHONHASHSEED": "0",
            # Or a user's keras.py or random.py would be imported in place of the real one.
            "PYTHONSAFEPATH": "1",
            **limit,
        }


@dataclass(frozen=True)
class Execution:
    jobs: int = 1
    timeout: float | None = None
    scheduler: str | None = None
    numerics: Numerics = field(default_factory=Numerics)
    loads_tensorflow: bool = True
    """False for tasks that need none, whose workers then do not wait for it."""


class Request(Protocol):
    """A job's frozen description of one piece of work, which is pickled and sent to a worker."""

    def perform(self) -> Result:
        """Imports the job's worker half only now, since that loads TensorFlow."""


@dataclass(frozen=True)
class Task:
    key: ResultKey
    request: Request
    place: str = ""
    """The manifest's line that an error is told at."""
    directory: Path = field(default_factory=Path.cwd)

    def error(self, fault: str, seconds: float = 0.0) -> Result:
        message = f"{self.place}: {self.key.name}: {fault}" if self.place else fault
        return replace(self.key.result(Status.ERROR, message), seconds=seconds)


class SpoiltWorker(BaseException):
    """Raised by a task that needs a new worker, since earlier ones have changed this for good."""


def perform(task: Task) -> Result:
    """Runs a task in this process. Whatever it raises is its own error."""
    with contextlib.suppress(OSError):
        os.chdir(task.directory)  # Messages show paths as seen from there.
    started = time.perf_counter()
    try:
        result = task.request.perform()
    except MemoryError:
        result = task.error("out of memory. Use a smaller batch, or fewer jobs (-j).")
    except (Exception, SystemExit) as error:
        # An error may know its line better than the task does.
        result = replace(task, place=getattr(error, "place", task.place)).error(describe(error))
    return replace(result, seconds=time.perf_counter() - started)


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            quota, period = map(int, words)
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
