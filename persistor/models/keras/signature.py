"""What a Keras model is called with: the structure, names, shapes and types of its inputs."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import tf
from persistor.models import keras_internals
from persistor.models.function import named_leaves
from persistor.models.keras.libraries import structures
from persistor.models.keras.types import (
    KerasTensor,
    LiveModel,
    Nested,
    Weight,
)
from persistor.models.keras_internals import is_keras3
from persistor.tensors import plain_name

_MOST_GUESSES = 8


@dataclass(frozen=True)
class Slot:
    """One input tensor. Unlike a shape, it is a leaf for every library's `flatten`."""

    name: str
    dtype: tf.DType
    shape: tf.TensorShape
    is_optional: bool = False
    is_sparse: bool = False
    ragged: tf.RaggedTensorSpec | None = None

    def with_any_batch(self) -> "Slot":
        has_batch = bool(self.shape.rank)
        return replace(self, shape=tf.TensorShape([None, *self.shape[1:]])) if has_batch else self


def is_network(model: LiveModel) -> bool:
    """Whether the model is a graph of layers with declared inputs, rather than a subclass."""
    try:
        return bool(model.inputs) and all(map(keras_internals.is_keras_tensor, model.inputs))
    except (AttributeError, ValueError):
        return False


def signatures(
    model: LiveModel, library: ModuleType, label: str, batch: object
) -> list[list[Nested]]:
    """Lists of arguments, made of Slots, to try the model with. The most general comes first."""
    tree = structures(library)
    if is_network(model):
        is_sequential = isinstance(model, library.Sequential)
        declared = model.inputs[0] if is_sequential and len(model.inputs) == 1 else model.input
        arguments = [tree.map_structure(_declared, declared)]
        # A Sequential without an Input takes its shape, batch and all, from its first call.
        was_inferred = keras_internals.has_inferred_input(model, library)
        is_batch_chosen = not (is_sequential and was_inferred)
        choices = [arguments]
    else:
        arguments, is_batch_chosen = _remembered(model, library, label), False
        choices = list(_variants(arguments, batch, has_dtypes=not is_keras3(library)))
    if is_batch_chosen or state_variables(model):
        return choices
    return [s for one in choices for s in (tree.map_structure(Slot.with_any_batch, one), one)]


def _variants(arguments: list[Nested], batch: object, has_dtypes: bool) -> Iterator[list[Nested]]:
    """A subclass remembers its first call's sizes, which need not bind, and maybe no dtypes."""
    slots = [slot for slot in tf.nest.flatten(arguments) if slot is not None]
    given = batch if isinstance(batch, Mapping) else {slot.name: batch for slot in slots[:1]}
    arrays = {plain_name(name): array for name, array in given.items() if isinstance(name, str)}

    def changed(changes: Mapping[str, Slot]) -> list[Nested]:
        return tf.nest.map_structure(lambda s: s and changes.get(s.name, s), arguments)

    fitted = {s.name: _fitted(s, arrays.get(s.name), has_dtypes) for s in slots}
    if list(fitted.values()) != slots:
        yield changed(fitted)
    yield arguments
    # Ids fail as floats, in a gather for instance. The fewest that must be integers come first.
    counts = range(0 if has_dtypes else len(slots))
    groups = (group for count in counts for group in itertools.combinations(slots, count + 1))
    for group in itertools.islice(groups, _MOST_GUESSES):
        yield changed({slot.name: replace(slot, dtype=tf.int32) for slot in group})


def _fitted(slot: Slot, array: object, has_dtype: bool) -> Slot:
    if not isinstance(array, np.ndarray | tf.Tensor) or len(array.shape) != slot.shape.rank:
        return slot
    kind = np.asarray(array).dtype.kind
    if not has_dtype and kind in "biucOSU":
        slot = replace(slot, dtype=tf.string if kind in "OSU" else tf.as_dtype(array.dtype))
    fits = slot.with_any_batch().shape.is_compatible_with(array.shape)
    return slot if fits else replace(slot, shape=tf.TensorShape(array.shape))


def state_variables(model: LiveModel) -> list[Weight]:
    """What stateful recurrent layers carry from one call to the next."""
    layers = (one for one in keras_internals.all_layers(model) if getattr(one, "stateful", False))
    states = tf.nest.flatten([list(getattr(layer, "states", None) or ()) for layer in layers])
    return [state for state in states if hasattr(state, "assign")]


def _declared(tensor: KerasTensor) -> Slot:
    layer = keras_internals.source_layer(tensor)
    slot = Slot(layer.name, tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.shape))
    spec = getattr(tensor, "type_spec", None)  # Only tf-keras has one.
    if getattr(tensor, "ragged", False):
        spec = tf.RaggedTensorSpec(slot.shape, slot.dtype, getattr(tensor, "ragged_rank", None))
    return replace(
        slot,
        is_optional=getattr(layer, "optional", False),
        is_sparse=getattr(tensor, "sparse", False) or isinstance(spec, tf.SparseTensorSpec),
        ragged=spec if isinstance(spec, tf.RaggedTensorSpec) else None,
    )


def _remembered(model: LiveModel, library: ModuleType, label: str) -> list[Nested]:
    """The arguments of a subclassed model's first call, named after its parameters or keys."""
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
            f"{label} has never been called, so it has neither weights nor known inputs. "
            "Start it with a keras.Input, or call it once on a batch."
        )
    parameters = [*inspect.signature(model.call).parameters, *["input"] * len(arguments)]
    slots = []
    for parameter, argument in zip(parameters, arguments, strict=False):
        stem = "" if isinstance(argument, dict) else parameter
        names = {id(spec): name for name, spec in named_leaves(argument, stem)}
        specs = tf.nest.flatten(argument)
        flat = [s if s is None else _slot(names[id(s)], s) for s in specs]
        slots.append(tf.nest.pack_sequence_as(argument, flat))
    return slots


def _slot(name: str, spec: tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec) -> Slot:
    ragged = spec if isinstance(spec, tf.RaggedTensorSpec) else None
    is_sparse = isinstance(spec, tf.SparseTensorSpec)
    return Slot(name, spec.dtype, spec.shape, is_sparse=is_sparse, ragged=ragged)


def _specs(shapes: Nested, dtype: tf.DType) -> Nested:
    if shapes is None:
        return None
    if isinstance(shapes, dict):
        return {key: _specs(shape, dtype) for key, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec(list(shapes), dtype)
    return [_specs(shape, dtype) for shape in shapes]
