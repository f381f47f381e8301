"""The warnings about Keras models. They are outside `keras/`, which loads TensorFlow."""

from dataclasses import dataclass

from persistor.results import Cause


@dataclass(frozen=True)
class LayerInTrainingMode(Cause):
    """The model calls a layer with training=True, although it was run for inference."""

    layer: str


@dataclass(frozen=True)
class RandomInInference(Cause):
    """These nodes draw random numbers although no layer was called with training=True."""

    nodes: tuple[str, ...]


@dataclass(frozen=True)
class UsesBatchStatistics(Cause):
    """A Keras 1 BatchNormalization layer has mode 2, which ignores the running statistics."""

    layer: str


@dataclass(frozen=True)
class AssumedDimOrdering(Cause):
    """A Keras 1 layer stores no `dim_ordering`, and the other layers do not agree on one."""

    layer: str
    ordering: str


@dataclass(frozen=True)
class TheanoPaddingDiffers(Cause):
    """A layer was trained on Theano with a `same` padding that persistor does not reproduce."""

    layer: str
