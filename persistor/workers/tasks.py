"""A task for a worker process, and the settings under which workers compute."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from persistor.results import Result, ResultKey

_Value = TypeVar("_Value")

# The files that hold a container's CPU quota, in cgroups version 2 and in version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


@dataclass(frozen=True)
class Numerics:
    """The settings that change TensorFlow's rounding. Goldens are made with the defaults."""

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
            # Otherwise a user's keras.py or random.py could be imported in place of the real one.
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
    """False if the tasks do not need TensorFlow, so that workers start without importing it."""


@dataclass(frozen=True)
class Task(Generic[_Value]):
    """One call to make in a worker.

    If the call raises, crashes or times out, its value is a `Result` with the status `error`.
    """

    key: ResultKey
    work: Callable[[], _Value]
    """The function to call. It must be picklable, so it is usually a `functools.partial`."""
    place: str = ""
    """The line of the manifest that an error refers to."""
    group: str | None = None
    """Tasks of one group go to the same worker if possible, so that they share an open model."""
    is_quick: bool = False
    """Consecutive quick tasks of one group are sent together. They must be safe to repeat."""
    then: "Callable[[_Value | Result], Iterable[Step]] | None" = None
    """Runs in the main process, and turns the value of `work` into results and further tasks.

    If this is None, `work` must return a `Result`.
    """


Step: TypeAlias = Task[Any] | Result
"""Work still to do, or a result that needed no worker."""

Batch: TypeAlias = tuple[Task[Any], ...]
"""The tasks that are sent to a worker in one message."""


class RestartWorker(BaseException):
    """Raised by a task that needs a new worker, because earlier tasks have changed this one."""


def usable_cores() -> int:
    """Returns the number of CPU cores that this process may use, within a container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            quota, period = map(int, words)
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
