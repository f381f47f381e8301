"""Facts about how a runtime computed its outputs. `reports.sentences.runtimes` words them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from persistor.results import Cause


class NoteKind(Enum):
    """What was adapted in order to run a model. A comment names the facts that a note needs."""

    COMPUTED_IN = auto()  # the graph's dtype, the dtype that the runtime uses instead
    OUTPUT_ROUNDED = auto()  # the output, the graph's dtype
    OUTPUT_DOES_NOT_FIT = auto()  # the output, the graph's dtype
    FROM_IMPORTER = auto()  # a sentence that the user's importer sent with its outputs
    CHANNELS_MOVED = auto()
    RANK_RESTORED = auto()
    WITHOUT_DELEGATE = auto()  # LiteRT's error
    RAN_AGAIN_AFTER_CRASH = auto()

    def of(self, *facts: str) -> "RuntimeNote":
        return RuntimeNote(self, facts)


@dataclass(frozen=True)
class RuntimeNote(Cause):
    kind: NoteKind
    facts: tuple[str, ...]


@dataclass(frozen=True)
class Narrowing(Cause):
    """A fixture fails only because the runtime computes in narrower dtypes."""

    dtypes: Mapping[str, str]
    """The dtype that the runtime uses for each dtype of the graph."""


@dataclass(frozen=True)
class InnerTensorMatched(Cause):
    """A golden's names matched tensors inside a TensorFlow target, not its inputs or outputs."""

    inner: tuple[str, ...]
    unused: tuple[str, ...]
    """The target's own inputs or outputs that were skipped as a result."""
    are_inputs: bool
