"""What opening or running a model can report in a result. This module does not load TensorFlow."""

from dataclasses import dataclass

from persistor.results import Cause


@dataclass(frozen=True)
class TrainingMode(Cause):
    """The graph ran as in training. Each field but the last lists the nodes that show this."""

    batch_norms: tuple[str, ...]
    """They normalise with the statistics of the batch, not with stored ones."""
    dropouts: tuple[str, ...]
    random_ops: tuple[str, ...]
    default_switches: tuple[str, ...]
    """These inputs turn training on, and their default value is true."""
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
