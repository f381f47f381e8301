"""Facts about how a runtime ran a model. Their text is in `reports.sentences.runtimes`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from persistor.results import Cause


class NoteKind(Enum):
    """The changes that may be made to run a model. Each comment lists the arguments of `of`."""

    COMPUTED_IN = auto()  # the graph's dtype, the dtype that the runtime uses instead
    OUTPUT_ROUNDED = auto()  # the output, the graph's dtype
    OUTPUT_DOES_NOT_FIT = auto()  # the output, the graph's dtype
    FROM_IMPORTER = auto()  # a sentence that the user's importer sent with its outputs
    CHANNELS_MOVED = auto()
    RANK_RESTORED = auto()
    WITHOUT_DELEGATE = auto()  # LiteRT's error
    REAL_FLOAT16 = auto()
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
    """Maps a dtype of the graph to the one that the runtime uses, such as int64 to int32."""


@dataclass(frozen=True)
class InnerTensorMatched(Cause):
    """A golden's names matched tensors inside a TensorFlow target, not its inputs or outputs."""

    inner: tuple[str, ...]
    unused: tuple[str, ...]
    """The target's inputs or outputs that were skipped, because inner tensors were used instead."""
    are_inputs: bool
