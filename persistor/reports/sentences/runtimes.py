"""Sentences about how a runtime computed its outputs, and about workers that failed."""

from persistor.errors import listed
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
from persistor.runtimes.causes import InnerTensorMatched, Narrowing, NoteKind, RuntimeNote
from persistor.urls import public_text

_NOTES = {
    NoteKind.COMPUTED_IN: "the runtime computes {0} in {1}",
    NoteKind.OUTPUT_ROUNDED: "the runtime's values for '{0}' were rounded to {1}",
    NoteKind.OUTPUT_DOES_NOT_FIT: (
        "'{0}' was not cast to {1}, because the runtime returned values that {1} cannot hold"
    ),
    NoteKind.FROM_IMPORTER: "{0}",
    NoteKind.CHANNELS_MOVED: "images were transposed, because OpenCV stores them channels-first",
    NoteKind.RANK_RESTORED: (
        "OpenCV has no scalars or vectors, so axes of size 1 were removed from an output"
    ),
    NoteKind.WITHOUT_DELEGATE: (
        "the model ran on LiteRT's plain kernels, because the default delegate (XNNPACK) rejects "
        "the model. Your app must also turn that delegate off. LiteRT says: {0}"
    ),
    NoteKind.REAL_FLOAT16: (
        "float16 tensors overflow above 65,504, as on a GPU. The runtime's CPU would have hidden "
        "an overflow by computing in float32"
    ),
    NoteKind.RAN_AGAIN_AFTER_CRASH: (
        "ND4J crashed, possibly because of an earlier graph, so this graph was run a second time"
    ),
}

_USE_LESS_MEMORY = "Use a smaller batch, or fewer jobs (-j)."


@words
def _note(note: RuntimeNote) -> str:
    return _NOTES[note.kind].format(*note.facts)


@words
def _narrowing(cause: Narrowing) -> str:
    dtypes = " and ".join(f"{declared} in {used}" for declared, used in cause.dtypes.items())
    return f"the runtime computes {dtypes}, which is too narrow for this fixture."


@words
def _inner_tensor_matched(cause: InnerTensorMatched) -> str:
    verb = "fed" if cause.are_inputs else "compared"
    return (
        f"{listed(cause.inner)} matched a tensor inside the target, whose own "
        f"{listed(cause.unused)} is not {verb}. Choose the tensor with the target's key `names`."
    )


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
