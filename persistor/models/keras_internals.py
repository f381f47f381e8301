"""Every use of the private API of Keras and tf-keras, in one place to check after an upgrade.

Neither library ships type annotations, so the types of their objects are declared here too.
This module is outside `persistor.models.keras` because it must be importable without TensorFlow.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Json: TypeAlias = Any
"""Any value in the JSON configuration of a Keras model."""
Config: TypeAlias = dict[str, Json]
CustomObjects: TypeAlias = Mapping[str, Any]
"""A user's classes, functions and modules, by the names that a Keras file uses for them."""
KerasTensor: TypeAlias = Any
"""A symbolic tensor of a functional model, whose attributes differ between the libraries."""
Nested: TypeAlias = Any
"""A value, or lists, tuples and dicts of values, as tf.nest takes them."""
Hdf5Group: TypeAlias = Any

KERAS_PACKAGES = ("keras", "tf_keras")
OPTIMISERS_MODULE = "keras.src.optimizers"

_KERAS_JSON = {"_FLOATX": "float32", "_EPSILON": 1e-7, "_IMAGE_DATA_FORMAT": "channels_last"}
SWITCHES: dict[str, dict[str, object]] = {
    "keras.src.backend.config": {**_KERAS_JSON, "_USE_BACKEND_AGNOSTIC_OPS": False},
    "tf_keras.src.backend_config": {**_KERAS_JSON},
    "tf_keras.src.backend": {"_USE_GENERATOR_FOR_RNG": False},
    "tf_keras.src.engine.base_layer_utils": {"V2_DTYPE_BEHAVIOR": None},
    "tf_keras.src.mixed_precision.policy": {"_global_policy": None},
}
"""The default values of Keras's global settings, by the module that holds them."""

# For each of TensorFlow's packages, the folders of tf-keras that it searches for `keras`, `layers`
# and `rnn_cell` if TF_USE_LEGACY_KERAS is set while TensorFlow is imported.
_LEGACY_SEARCH_PATHS = {
    "tensorflow": ["api/_v2"],
    "tensorflow.compat.v2": ["api/_v2"],
    "tensorflow.compat.v1": ["api/_v1", "api/_v1/keras/__internal__/legacy"],
    "tensorflow.compat.v1.nn": ["api/_v1/keras/__internal__/legacy"],
}


class Weight(Protocol):
    name: str
    shape: Sequence[int]
    handle: object

    def numpy(self) -> np.ndarray: ...

    def assign(self, values: np.ndarray) -> object: ...


class Layer(Protocol):
    name: str
    weights: list[Weight]

    def __call__(self, *inputs: Nested, training: bool = ...) -> Nested: ...

    def set_weights(self, values: Sequence[np.ndarray]) -> None: ...


class LiveModel(Layer, Protocol):
    """A `Model` of either library. Only a functional model has inputs and outputs."""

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
        """Returns the specs of the model's call arguments. Only tf-keras has this method."""


def import_tf_keras_from(package: Path) -> None:
    """Makes later imports of `tensorflow.keras` and its `compat` forms load tf-keras's modules."""
    for name, folders in _LEGACY_SEARCH_PATHS.items():
        module = importlib.import_module(name)
        module.__path__ = [*(str(package / folder) for folder in folders), *module.__path__]


def is_keras3(library: ModuleType) -> bool:
    return library.__name__ == "keras"


def set_home(home: str) -> None:
    """Sets the folder in which a loaded Keras 3 keeps its downloads."""
    vars(sys.modules["keras.src.backend.config"])["_KERAS_DIR"] = home


def default_dtype_policy() -> contextlib.ExitStack:
    return _keras3_state("dtype_policy", None)


def safe_mode(is_on: bool) -> contextlib.ExitStack:
    return _keras3_state("safe_mode_saving", is_on)


def _keras3_state(key: str, value: object) -> contextlib.ExitStack:
    """Sets the global attribute `key` of Keras 3, if imported, until the result is closed."""
    undo = contextlib.ExitStack()
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        undo.callback(state.set_global_attribute, key, state.get_global_attribute(key))
        state.set_global_attribute(key, value)
    return undo


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Numbers unnamed layers as a new process would, and puts Keras's counters back afterwards."""
    with _keras3_state("object_name_uids", collections.defaultdict(int)) as undo:
        if backend := sys.modules.get("tf_keras.src.backend"):
            empty = {"PER_GRAPH_OBJECT_NAME_UIDS": weakref.WeakKeyDictionary, "OBSERVED_NAMES": set}
            for key, kind in empty.items():
                undo.callback(setattr, backend, key, getattr(backend, key))
                setattr(backend, key, kind())
        yield


def clear_thread_state() -> None:
    """Clears tf-keras's random seed and safe mode, which `clear_session` does not clear."""
    vars(sys.modules["tf_keras.src.backend"]._SEED_GENERATOR).clear()
    vars(sys.modules["tf_keras.src.saving.serialization_lib"].SAFE_MODE).clear()


def custom_object_registries(library: ModuleType) -> list[dict[object, object]]:
    """Returns the two dicts that `register_keras_serializable` fills."""
    module = sys.modules[f"{library.__name__}.src.saving.object_registration"]
    endings = ("GLOBAL_CUSTOM_OBJECTS", "GLOBAL_CUSTOM_NAMES")
    return [registry for name, registry in vars(module).items() if name.endswith(endings)]


def as_tf_keras(library: ModuleType) -> ModuleType:
    """Returns the library in its `tf.keras` form, which has backend functions such as K.sum."""
    return importlib.import_module("keras._tf_keras.keras") if is_keras3(library) else library


def unmarshalling_module(library: ModuleType) -> ModuleType:
    """Returns the module whose `func_load` makes a function from a Lambda's bytecode."""
    module = "python_utils" if is_keras3(library) else "generic_utils"
    return importlib.import_module(f"{library.__name__}.src.utils.{module}")


def op_classes(library: ModuleType) -> dict[str, type]:
    kinds = [library.Operation]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.__name__: kind for kind in kinds if kind.__module__.startswith("keras.src.ops")}


def all_layers(layer: Layer) -> list[Layer]:
    """Returns `layer`, and the layers inside it at any depth."""
    return list(layer._flatten_layers())  # type: ignore[attr-defined]


def inner_layers(layer: Layer) -> list[Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))  # type: ignore[attr-defined]


def rename(layer: Layer, name: str, library: ModuleType) -> None:
    object.__setattr__(layer, "name" if is_keras3(library) else "_name", name)


def is_keras_tensor(candidate: object) -> bool:
    return hasattr(candidate, "_keras_history")


def source_layer(tensor: KerasTensor) -> Layer:
    layer: Layer = tensor._keras_history[0]
    return layer


def has_inferred_input(sequential: Layer, library: ModuleType) -> bool:
    """Returns whether a Sequential may have inferred its input shape; always True in Keras 3."""
    return is_keras3(library) or bool(getattr(sequential, "_inferred_input_shape", None))


def call_positions(model: Layer) -> dict[int, list[int]]:
    """Maps `id(layer)` to that layer's call numbers, in the order in which `model` runs them.

    Call 0 is the call that the user wrote first. The result is empty unless `model` is functional.
    """
    by_depth = getattr(model, "_nodes_by_depth", None) or {}
    positions: dict[int, list[int]] = collections.defaultdict(list)
    for node in (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]):
        layer = node.operation if hasattr(node, "operation") else node.layer
        positions[id(layer)].append(layer._inbound_nodes.index(node))
    return positions


def add_api_name(name: str, kind: type) -> None:
    """Lets Keras 3 find one of its own classes under an additional name."""
    sys.modules["keras.src.api_export"].REGISTERED_NAMES_TO_OBJS.setdefault(name, kind)
