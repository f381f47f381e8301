"""The warnings and notes about Keras models. They are not in `keras/`, which loads TensorFlow."""

from dataclasses import dataclass
from enum import Enum, auto

from persistor.results import Cause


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
