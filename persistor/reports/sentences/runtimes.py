"""Sentences about how a runtime computed its outputs."""

from persistor.errors import listed
from persistor.reports.sentences import words
from persistor.runtimes.causes import InnerTensorMatched, Narrowing, NoteKind, RuntimeNote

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
