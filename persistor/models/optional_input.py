"""An input that a model can do without."""

from persistor.tensors import TensorSpec


class OptionalInput(TensorSpec):
    """Unlike an input with a default value, it is drawn at random where an entry lists none."""
