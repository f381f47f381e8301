"""Sentences about how a runtime computed its outputs."""

from persistor.errors import listed
from persistor.reports.sentences import words
from persistor.runtimes import causes


@words
def _computed_in(cause: causes.ComputedIn) -> str:
    return f"the runtime computes {cause.declared} in {cause.used}"


@words
def _narrowing(cause: causes.Narrowing) -> str:
    dtypes = " and ".join(f"{declared} in {used}" for declared, used in cause.dtypes.items())
    return f"the runtime computes {dtypes}, which is too narrow for this fixture."


@words
def _output_rounded(cause: causes.OutputRounded) -> str:
    return f"the runtime's values for '{cause.output}' were rounded to {cause.declared}"


@words
def _output_does_not_fit(cause: causes.OutputDoesNotFit) -> str:
    return (
        f"'{cause.output}' was not cast to {cause.declared}, because the runtime returned values "
        f"that {cause.declared} cannot hold"
    )


@words
def _importer_note(cause: causes.ImporterNote) -> str:
    return cause.text


@words
def _channels_moved(cause: causes.ChannelsMoved) -> str:
    return "OpenCV stores images channels-first, so they were transposed"


@words
def _rank_restored(cause: causes.RankRestored) -> str:
    return "OpenCV has no scalars or vectors, so axes of size 1 were removed from an output"


@words
def _ran_without_delegate(cause: causes.RanWithoutDelegate) -> str:
    return (
        "the model ran on LiteRT's plain kernels, because the default delegate (XNNPACK) rejects "
        f"it. An app must also turn the delegate off. LiteRT says: {cause.error}"
    )


@words
def _ran_again_after_crash(cause: causes.RanAgainAfterCrash) -> str:
    return "ND4J crashed, possibly because of an earlier graph, and then answered in a new process"


@words
def _inner_tensor_matched(cause: causes.InnerTensorMatched) -> str:
    verb = "fed" if cause.are_inputs else "compared"
    return (
        f"{listed(cause.inner)} was found inside the target, whose own {listed(cause.unused)} is "
        f"not {verb}. Say under `names` which tensor is meant."
    )
