"""The warnings and notes about Keras models. They are not in `keras/`, which loads TensorFlow."""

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


@dataclass(frozen=True)
class StateWasReset(Cause):
    """The model has stateful recurrent layers, and each run starts from their reset state."""


@dataclass(frozen=True)
class GoldenFromFrozenGraph(Cause):
    """Keras could not run the model on a CPU, so the repaired frozen graph was run."""


@dataclass(frozen=True)
class TranslatedFromKeras1(Cause):
    """The model was rebuilt from tf-keras layers."""


@dataclass(frozen=True)
class TheanoKernelsFlipped(Cause):
    """The convolution kernels were converted from Theano's convention to TensorFlow's."""


@dataclass(frozen=True, order=True)
class GpuLayerReplaced(Cause):
    """A layer class that needs a GPU, such as CuDNNLSTM, was replaced by its equivalent."""

    original: str
    replacement: str
