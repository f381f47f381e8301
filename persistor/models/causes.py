"""What opening or running a model can report in a result. This module does not load TensorFlow."""

from dataclasses import dataclass
from enum import Enum, auto

from persistor.results import Cause


@dataclass(frozen=True)
class TrainingMode(Cause):
    """Warns that the graph ran in training mode, and lists the nodes that show this."""

    batch_norms: tuple[str, ...]
    """The batch norms that use the statistics of the current batch, not stored ones."""
    dropouts: tuple[str, ...]
    random_ops: tuple[str, ...]
    default_switches: tuple[str, ...]
    """The inputs, such as `is_training`, that turn training on and that default to true."""
    switches: tuple[str, ...]
    """The scalar inputs that the user could set to turn training off."""


@dataclass(frozen=True)
class DropoutSwitchedOff(Cause):
    """Dropout was removed from a graph that was built for training."""

    nodes: tuple[str, ...]


@dataclass(frozen=True)
class OtherCheckpointUsed(Cause):
    """A folder's `checkpoint` file names a checkpoint that was renamed or has been superseded."""

    recorded: str
    used: str


@dataclass(frozen=True)
class NoFingerprints(Cause):
    """`inspect` has no fingerprints to show, because the model cannot be frozen."""

    error: str


class KerasEvent(Enum):
    # These are warnings: the golden may not be what the user expects.
    LAYER_IN_TRAINING_MODE = auto()
    RANDOM_IN_INFERENCE = auto()
    USES_BATCH_STATISTICS = auto()
    ASSUMED_DIM_ORDERING = auto()
    THEANO_PADDING_DIFFERS = auto()
    # These are notes: they say what persistor did to run the model.
    STATE_WAS_RESET = auto()
    GOLDEN_FROM_FROZEN_GRAPH = auto()
    TRANSLATED_FROM_KERAS_1 = auto()
    THEANO_KERNELS_FLIPPED = auto()
    GPU_LAYER_REPLACED = auto()


@dataclass(frozen=True)
class KerasRemark(Cause):
    event: KerasEvent
    names: tuple[str, ...] = ()
    """The names of the layers, layer classes or nodes that this warning or note is about."""
    substitute: str = ""
    """The `dim_ordering` that persistor assumed, or the layer class that it substituted."""
