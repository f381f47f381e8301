"""Facts about how a runtime computed its outputs. `reports.sentences.runtimes` words them."""

from collections.abc import Mapping
from dataclasses import dataclass

from persistor.results import Cause


@dataclass(frozen=True)
class ComputedIn(Cause):
    """The runtime lacks the dtype `declared`, and computes in the dtype `used` instead."""

    declared: str
    used: str


@dataclass(frozen=True)
class Narrowing(Cause):
    """A fixture fails only because the runtime computes in narrower dtypes."""

    dtypes: Mapping[str, str]
    """The dtype that the runtime uses for each dtype of the graph."""


@dataclass(frozen=True)
class OutputRounded(Cause):
    """An output came in a more precise float dtype, and was rounded to the graph's dtype."""

    output: str
    declared: str


@dataclass(frozen=True)
class OutputDoesNotFit(Cause):
    """An output has values that the graph's dtype cannot hold, so it was not cast to it."""

    output: str
    declared: str


@dataclass(frozen=True)
class ImporterNote(Cause):
    """A sentence that a user's importer sent with its outputs."""

    text: str


@dataclass(frozen=True)
class ChannelsMoved(Cause):
    """Images were transposed to OpenCV's channels-first layout, and back."""


@dataclass(frozen=True)
class RankRestored(Cause):
    """Axes of size 1 were removed from an output, because OpenCV has no scalars or vectors."""


@dataclass(frozen=True)
class RanWithoutDelegate(Cause):
    """LiteRT's default delegate, XNNPACK, rejected the model, so the built-in kernels ran it."""

    error: str


@dataclass(frozen=True)
class RanAgainAfterCrash(Cause):
    """ND4J crashed, and then ran the same graph in a new process."""


@dataclass(frozen=True)
class InnerTensorMatched(Cause):
    """A golden's names matched tensors inside a TensorFlow target, not its inputs or outputs."""

    inner: tuple[str, ...]
    unused: tuple[str, ...]
    """The target's own inputs or outputs that were skipped as a result."""
    are_inputs: bool
