"""What opening or running a model can report in a result. This module does not load TensorFlow."""

from dataclasses import dataclass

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
