"""The types of what Keras, tf-keras and h5py hand over, since none of them ships its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Json: TypeAlias = Any
"""Any value in a configuration."""
Config: TypeAlias = dict[str, Json]
CustomObjects: TypeAlias = Mapping[str, Any]
"""A user's classes, functions and modules, by the names that a file knows them by."""
KerasTensor: TypeAlias = Any
"""A symbolic tensor of a functional model, whose attributes differ between the libraries."""
Nested: TypeAlias = Any
"""A value, or lists, tuples and dicts of values, as tf.nest takes them."""
Hdf5Group: TypeAlias = Any


class Weight(Protocol):
    name: str
    shape: Sequence[int]

    def numpy(self) -> np.ndarray: ...

    def assign(self, values: np.ndarray) -> object: ...


class Layer(Protocol):
    name: str
    weights: list[Weight]

    def __call__(self, *inputs: Nested, training: bool = ...) -> Nested: ...

    def set_weights(self, values: Sequence[np.ndarray]) -> None: ...


class LiveModel(Layer, Protocol):
    """A `Model` of either library. Only a functional one has inputs and outputs."""

    input: Nested
    inputs: list[KerasTensor]
    outputs: list[KerasTensor]
    trainable_weights: list[Weight]
    built: bool
    dtype: str | None
    call: Callable[..., Nested]

    def get_build_config(self) -> Config | None: ...

    def load_weights(self, path: str) -> object: ...

    def save_spec(self, dynamic_batch: bool) -> Nested:
        """Only tf-keras has it."""
