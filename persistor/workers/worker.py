"""What a worker process does before and around its tasks."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

from persistor.errors import describe
from persistor.models.library_settings import default_libraries
from persistor.processes import Guard, kill_descendants
from persistor.results import Result
from persistor.runtimes.command.process import SCRATCH
from persistor.workers.tasks import Execution, Numerics, SpoiltWorker, Task, perform

_for_life = contextlib.ExitStack()
_TASK_NOTE = "task"


def retirement_mark(logs: Path, pid: int | None) -> Path:
    """The file by which a worker says that it left on purpose, and its task is still to do."""
    return logs / f"{pid}.retired"


def scratch_of(task: Task, logs: Path) -> Path | None:
    """The folder of the worker whose last task this was."""
    notes = logs.glob(f"*.scratch/{_TASK_NOTE}")
    return next((note.parent for note in notes if note.read_text() == ascii(task.key)), None)


def prepare_worker(execution: Execution, logs: Path) -> None:
    _guard_children()
    SCRATCH.root = logs / f"{os.getpid()}.scratch"
    SCRATCH.root.mkdir(exist_ok=True)
    _for_life.enter_context(default_libraries())
    os.environ.update(execution.numerics.variables())
    sys.dont_write_bytecode = True  # `check` writes nothing, beside a builder either.
    # A Python handler would wait for native code to return.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log = os.open(logs / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(log, 2)
    with contextlib.suppress(OSError):
        # If memory runs out, the kernel should take a worker and not the command.
        Path("/proc/self/oom_score_adj").write_text("500")
    if execution.loads_tensorflow:
        _prepare_tensorflow(execution.numerics)


def _prepare_tensorflow(numerics: Numerics) -> None:
    with contextlib.suppress(Exception):  # Each task then reports why TensorFlow does not load.
        from persistor.execution.session import SETTINGS, pin_eager_execution

        SETTINGS.threads, SETTINGS.optimise = numerics.threads, numerics.optimise
        pin_eager_execution()
        from persistor.workers.leftovers import HISTORY

        HISTORY.start()


def work(task: Task, logs: Path) -> Result:
    with contextlib.suppress(OSError):
        os.ftruncate(2, 0)  # After a crash, the log holds this task's last words alone.
        (logs / f"{os.getpid()}.scratch" / _TASK_NOTE).write_text(ascii(task.key))
    variables = dict(os.environ)
    try:
        return perform(task)
    except SpoiltWorker:
        retirement_mark(logs, os.getpid()).touch()
        os._exit(1)
    except BaseException as error:  # Raised again in the command, it would stop the whole run.
        return task.error(describe(error))
    finally:
        if os.environ != variables:
            os.environ.clear()
            os.environ.update(variables)


def _guard_children() -> None:
    """The guard also ends a worker that is stuck in native code when the command is killed."""
    parent = multiprocessing.parent_process()
    guard = Guard(also=parent.sentinel if parent else None)
    _for_life.callback(guard.release)
    if guard.group is not None:
        os.setpgid(0, guard.group)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        kill_descendants(os.getpid())
        os._exit(1)
