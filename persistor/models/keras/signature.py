"""Works out the arguments that a Keras model is called with, and makes placeholders for them.

A signature is a list of arguments, each an `InputSlot` or a nested structure of them. A functional
model declares its signature. For a subclassed model there are several candidates to try.
"""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, cast

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.editing import legal_names
from persistor.graphdef.tensorflow import tf
from persistor.models import keras_internals
from persistor.models.function import named_leaves
from persistor.models.keras.libraries import structures
from persistor.models.keras_internals import (
    KerasTensor,
    LiveModel,
    Nested,
    Weight,
    all_layers,
    is_keras3,
)
from persistor.tensors import plain_name

_MAX_DTYPE_GUESSES = 8


@dataclass(frozen=True)
class InputSlot:
    """Describes one input tensor of a Keras model. `tf.nest.flatten` treats it as a single leaf."""

    name: str
    dtype: tf.DType
    shape: tf.TensorShape
    spec: object
    """The input's TypeSpec, if it has one. The spec shows whether the input is sparse or ragged."""
    is_optional: bool = False

    def with_any_batch(self) -> "InputSlot":
        has_batch = bool(self.shape.rank)
        return replace(self, shape=tf.TensorShape([None, *self.shape[1:]])) if has_batch else self


def is_functional(model: LiveModel) -> bool:
    """Whether the model is a graph of layers with declared inputs, rather than a subclass."""
    try:
        return bool(model.inputs) and all(map(keras_internals.is_keras_tensor, model.inputs))
    except (AttributeError, ValueError):
        return False


def signatures(
    model: LiveModel, library: ModuleType, label: str, batch: object
) -> list[list[Nested]]:
    """Returns candidate argument lists for calling `model`, the most general one first."""
    tree = structures(library)
    if is_functional(model):
        is_sequential = isinstance(model, library.Sequential)
        declared = model.inputs[0] if is_sequential and len(model.inputs) == 1 else model.input
        arguments = [tree.map_structure(_declared, declared)]
        # A Sequential without an Input takes its shape, batch and all, from its first call.
        was_inferred = keras_internals.has_inferred_input(model, library)
        is_batch_chosen = not (is_sequential and was_inferred)
        choices = [arguments]
    else:
        arguments, is_batch_chosen = _first_call_arguments(model, library, label), False
        choices = list(_variants(arguments, batch, has_dtypes=not is_keras3(library)))
    if is_batch_chosen or recurrent_states(model):
        return choices
    return [s for one in choices for s in (tree.map_structure(InputSlot.with_any_batch, one), one)]


def _variants(arguments: list[Nested], batch: object, has_dtypes: bool) -> Iterator[list[Nested]]:
    """Yields candidate argument lists for a subclassed model, with different shapes and dtypes.

    Such a model remembers the shapes of its first call, although it may accept others. In Keras 3
    it does not remember the dtypes.
    """
    slots = [slot for slot in tf.nest.flatten(arguments) if slot is not None]
    given = batch if isinstance(batch, Mapping) else {slot.name: batch for slot in slots[:1]}
    arrays = {plain_name(name): array for name, array in given.items() if isinstance(name, str)}

    def changed(changes: Mapping[str, InputSlot]) -> list[Nested]:
        return list(tf.nest.map_structure(lambda s: s and changes.get(s.name, s), arguments))

    fitted = {s.name: _fitted(s, arrays.get(s.name), has_dtypes) for s in slots}
    if list(fitted.values()) != slots:
        yield changed(fitted)
    yield arguments
    # Token ids fail as floats, so some inputs are tried as integers, starting with the fewest.
    counts = range(0 if has_dtypes else len(slots))
    groups = (group for count in counts for group in itertools.combinations(slots, count + 1))
    for group in itertools.islice(groups, _MAX_DTYPE_GUESSES):
        yield changed({slot.name: replace(slot, dtype=tf.int32) for slot in group})


def _fitted(slot: InputSlot, array: object, has_dtype: bool) -> InputSlot:
    if not isinstance(array, np.ndarray | tf.Tensor) or len(array.shape) != slot.shape.rank:
        return slot
    kind = np.asarray(array).dtype.kind
    if not has_dtype and kind in "biucOSU":
        slot = replace(slot, dtype=tf.string if kind in "OSU" else tf.as_dtype(array.dtype))
    fits = slot.with_any_batch().shape.is_compatible_with(array.shape)
    return slot if fits else replace(slot, shape=tf.TensorShape(array.shape))


def _declared(tensor: KerasTensor) -> InputSlot:
    layer = keras_internals.source_layer(tensor)
    dtype, shape = tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.shape)
    spec = getattr(tensor, "type_spec", None)  # Only tf-keras has one.
    if getattr(tensor, "ragged", False):
        spec = tf.RaggedTensorSpec(shape, dtype, getattr(tensor, "ragged_rank", None))
    elif getattr(tensor, "sparse", False):
        spec = tf.SparseTensorSpec(shape, dtype)
    return InputSlot(layer.name, dtype, shape, spec, getattr(layer, "optional", False))


def _first_call_arguments(model: LiveModel, library: ModuleType, label: str) -> list[Nested]:
    """Returns the arguments of a subclassed model's first call, as `InputSlot` descriptions."""
    dtype = tf.as_dtype(model.dtype or "float32")
    saved = None if is_keras3(library) else model.save_spec(dynamic_batch=False)
    built = (model.get_build_config() or {}) if model.built else {}
    if saved:
        arguments = list(saved[0])
    elif "shapes_dict" in built:
        arguments = [_specs(shapes, dtype) for shapes in built["shapes_dict"].values()]
    elif built.get("input_shape") is not None:
        arguments = [_specs(built["input_shape"], dtype)]
    else:
        raise ModelError(
            f"{label} has never been called, so it has neither weights nor known inputs. Add a "
            "`keras.Input` as its first layer, or call the model once on a batch."
        )
    parameters = [*inspect.signature(model.call).parameters, *["input"] * len(arguments)]
    slots = []
    for parameter, argument in zip(parameters, arguments, strict=False):
        stem = "" if isinstance(argument, dict) else parameter
        names = {id(spec): name for name, spec in named_leaves(argument, stem)}
        specs = tf.nest.flatten(argument)
        flat = [s if s is None else InputSlot(names[id(s)], s.dtype, s.shape, s) for s in specs]
        slots.append(tf.nest.pack_sequence_as(argument, flat))
    return slots


def _specs(shapes: Nested, dtype: tf.DType) -> Nested:
    if shapes is None:
        return None
    if isinstance(shapes, dict):
        return {key: _specs(shape, dtype) for key, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec(list(shapes), dtype)
    return [_specs(shape, dtype) for shape in shapes]


class Placeholders:
    """Describes the placeholders on which a Keras model is traced.

    A sparse input is fed as the equivalent dense array. A ragged `x` is fed padded, and
    `x_row_lengths` says where each row ends. A caller may leave out the inputs that are named in
    `optional` and `row_lengths`.
    """

    def __init__(self, slots: Sequence[InputSlot], left_out: Collection[str]) -> None:
        self.slots = slots
        names = legal_names(slot.name for slot in slots)
        self._names = {id(slot): name for slot, name in zip(slots, names, strict=True)}
        named = dict(zip(names, slots, strict=True))
        ragged = [name for name, s in named.items() if isinstance(s.spec, tf.RaggedTensorSpec)]
        self.row_lengths = legal_names((f"{name}_row_lengths" for name in ragged), names)
        self._lengths_of = dict(zip(ragged, self.row_lengths, strict=True))
        self.optional = [name for name, slot in named.items() if slot.is_optional]
        specs = [tf.TensorSpec(slot.shape, slot.dtype, name) for name, slot in named.items()]
        for name, lengths in self._lengths_of.items():
            specs.append(tf.TensorSpec(named[name].shape[:1], tf.int64, lengths))
        self.specs = {str(spec.name): spec for spec in specs if spec.name not in left_out}

    def name_of(self, slot: InputSlot) -> str:
        return self._names[id(slot)]

    def argument(
        self, slot: InputSlot, placeholders: Mapping[str, tf.Tensor]
    ) -> tf.Tensor | tf.SparseTensor | tf.RaggedTensor | None:
        name = self.name_of(slot)
        if name not in placeholders:
            return None
        dense = placeholders[name]
        if name in self._lengths_of:
            return _ragged(dense, placeholders.get(self._lengths_of[name]), slot.spec)
        return tf.sparse.from_dense(dense) if isinstance(slot.spec, tf.SparseTensorSpec) else dense


def _ragged(padded: tf.Tensor, lengths: tf.Tensor | None, spec: Any) -> tf.RaggedTensor:
    # TensorFlow's stubs lack `from_tensor`, and the attributes of a RaggedTensorSpec.
    from_tensor = tf.RaggedTensor.from_tensor  # type: ignore[attr-defined]
    dtype = spec.row_splits_dtype
    if lengths is not None:
        lengths = tf.cast(lengths, dtype)
    rows = from_tensor(padded, lengths, row_splits_dtype=dtype)
    if spec.ragged_rank > 1:
        inner = from_tensor(rows.values, ragged_rank=spec.ragged_rank - 1, row_splits_dtype=dtype)
        rows = rows.with_values(inner)
    return cast(tf.RaggedTensor, rows)


def recurrent_states(model: LiveModel) -> list[Weight]:
    """Returns the variables that stateful recurrent layers keep from one call to the next."""
    layers = (one for one in all_layers(model) if getattr(one, "stateful", False))
    states = tf.nest.flatten([list(getattr(layer, "states", None) or ()) for layer in layers])
    return [state for state in states if hasattr(state, "assign")]
