from persistor.reports.sentences import words
from persistor.results import (
    ClusterFailed,
    ClusterHasNoWorker,
    Crashed,
    NothingLookedAt,
    OutOfMemory,
    Raised,
    SchedulerLost,
    TimedOut,
    Unfinished,
    WorkersDoNotStart,
)
from persistor.urls import public_text

_USE_LESS_MEMORY = "Use a smaller batch, or fewer jobs (-j)."


@words
def _raised(cause: Raised) -> str:
    return cause.text


@words
def _crashed(cause: Crashed) -> str:
    if cause.ending == "SIGKILL":
        killed = "the worker process was killed (SIGKILL), most likely for running out of memory."
        return f"{killed} {_USE_LESS_MEMORY}"
    last_line = public_text(cause.last_output)
    output = f" The last line that it printed: {last_line}" if last_line else ""
    return f"the worker process crashed ({cause.ending}).{output}"


@words
def _timed_out(cause: TimedOut) -> str:
    return f"timed out after {cause.seconds:g} s. Raise --timeout.{cause.command_output}"


@words
def _out_of_memory(_: OutOfMemory) -> str:
    return f"out of memory. {_USE_LESS_MEMORY}"


@words
def _workers_do_not_start(_: WorkersDoNotStart) -> str:
    return "the workers keep dying as they start. Check that `python -c 'import tensorflow'` works."


@words
def _scheduler_lost(cause: SchedulerLost) -> str:
    return (
        f"the Dask scheduler at {cause.address} has stopped. Start the scheduler, and run the "
        "command again."
    )


@words
def _cluster_has_no_worker(cause: ClusterHasNoWorker) -> str:
    return f"the cluster has had no worker for {cause.seconds:g} s. Start one with `dask worker`."


@words
def _cluster_failed(cause: ClusterFailed) -> str:
    return f"the Dask cluster could not run this task: {cause.error}"


@words
def _nothing_looked_at(_: NothingLookedAt) -> str:
    return (
        "no fixture was looked at: all were skipped, or none was found. Check the path, and any "
        "names or filters that you passed."
    )


@words
def _unfinished(_: Unfinished) -> str:
    return "the command was stopped before it finished this fixture. Run the command again."
