"""Works out which part of a user's batch feeds which input of a model.

A batch may be an array, a mapping, or nested tuples of those. A constant is a scalar input with the
same value for every batch, such as `keep_prob`. Its value is never guessed.
"""

import contextlib
import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeGuard, cast

import numpy as np

from persistor.errors import InputError, ModelError, listed
from persistor.inputs.fitting import fit
from persistor.models.graph import GraphModel
from persistor.models.protocol import Model
from persistor.tensors import TensorSpec, join_name, shape_text, split_name

BatchPath = tuple[Hashable, ...]
"""The keys and positions that lead from a batch to one of its arrays."""


class InputValues(Protocol):
    """One input's part of a batch: an array, a tensor, a list or a data set on disk."""

    def __getitem__(self, key: object, /) -> "InputValues": ...


@dataclass(frozen=True)
class InputBinding:
    """Where each input's array is in a batch, and the values of the constants."""

    places: Mapping[TensorSpec, BatchPath]
    constants: Mapping[str, np.ndarray]

    def pick(self, batch: object) -> dict[TensorSpec, InputValues]:
        return {spec: _at(batch, place) for spec, place in self.places.items()}


def fixed_inputs(model: Model, feed: Mapping[str, object]) -> dict[str, np.ndarray]:
    specs = {name: model.find_input(name) for name in feed}
    return {spec.name: fit(feed[name], spec) for name, spec in specs.items()}


def _data_inputs(model: Model, output: str, fed: Sequence[str]) -> list[TensorSpec]:
    """Returns the inputs that the data set must supply. Raises if a constant has no value."""
    needed = [spec for spec in model.open_inputs([output], fed) if not spec.has_default]
    if scalars := [spec for spec in needed if spec.shape == ()]:
        raise _missing_constant_error(output, scalars)
    # An input that has a default gets the data only if there is no other input.
    needed = needed or [spec for spec in model.open_inputs([output], fed) if spec.shape != ()]
    if not needed:
        raise ModelError(
            f"'{output}' does not depend on the data, so it has no row for each sample. "
            "Name a tensor that is computed from the model's input."
        )
    return needed


def only_input(model: Model, output: str, fed: Sequence[str]) -> TensorSpec:
    needed = _data_inputs(model, output, fed)
    if len(needed) > 1:
        # Old scripts declare a constant without a shape.
        unshaped = [spec for spec in needed if spec.shape is None]
        hint = _how_to_feed(unshaped[-1]) if unshaped else ""
        raise InputError(
            f"'{output}' needs the inputs {listed(spec.name for spec in needed)}. Give the data "
            f"by name, as a mapping or an .npz file.{hint}"
        )
    return needed[0]


def bind(
    model: Model, output: str, batch: object, constants: Mapping[str, np.ndarray]
) -> InputBinding:
    """Finds each input's array in the first batch. Later batches must have the same structure."""
    place: BatchPath = ()
    while _is_tuple(part := _at(batch, place)):
        if _is_list_of_samples(model, output, part, list(constants)):
            break
        if by_position := _by_position(model, output, part, list(constants)):
            return InputBinding({spec: (*place, at) for spec, at in by_position.items()}, constants)
        place = (*place, 0)
    if not isinstance(part, Mapping):
        return InputBinding({only_input(model, output, list(constants)): place}, constants)
    keys, scalars = _by_key(model, output, part, list(constants))
    return InputBinding(
        {spec: (*place, key) for spec, key in keys.items()}, {**scalars, **constants}
    )


def is_list_of_inputs(model: Model, arrays: Sequence[object], fed: Sequence[str]) -> bool:
    """Whether a list holds one array for each of several inputs, as in Keras, and not batches."""
    specs = _all_inputs(model, fed)
    if len(specs) < 2 or len(specs) != len(arrays) or not hasattr(arrays[0], "shape"):
        return False
    is_shaped = all(spec.shape for spec in specs)
    return is_shaped and all(map(_could_feed, arrays, specs))


def batch_shape(shape: Sequence[int], spec: TensorSpec) -> tuple[int, ...] | None:
    """Returns the shape in which the input takes this batch, or None. It may add a channel."""
    shape = tuple(shape)
    if spec.shape is None:
        return shape or None
    return next((s for s in (shape, (*shape, 1)) if shape and fits_sample(s[1:], spec)), None)


def fits_sample(sample_shape: Sequence[int], spec: TensorSpec) -> bool:
    if not spec.shape or len(spec.shape) != len(sample_shape) + 1:
        return False
    return all(size in (None, n) for size, n in zip(spec.shape[1:], sample_shape, strict=True))


def shape_of(values: object) -> tuple[int, ...]:
    """Returns the shape, without loading an array that is stored on disk."""
    try:
        return tuple(values.shape if hasattr(values, "shape") else np.asarray(values).shape)
    except ValueError as error:
        raise InputError(
            "the samples in a batch differ in shape. Pad them, or give them one by one."
        ) from error


def _is_tuple(part: object) -> TypeGuard[Sequence[object]]:
    """Whether it is a tuple of arrays, or a list such as PyTorch's [features, labels]."""
    if not isinstance(part, tuple | list) or not part:
        return False
    if isinstance(part, tuple) or isinstance(part[0], Mapping | tuple):
        return True
    return len(getattr(part[0], "shape", ())) > 0


def _is_list_of_samples(model: Model, output: str, parts: Sequence[object], fed: list[str]) -> bool:
    if not isinstance(parts, list) or len({str(getattr(p, "shape", "")) for p in parts}) > 1:
        return False
    if not hasattr(parts[0], "shape") or is_list_of_inputs(model, parts, fed):
        return False
    spec = _data_inputs(model, output, fed)[0]
    return spec.shape is None or batch_shape(shape_of(parts[0]), spec) is None


def _at(batch: object, place: BatchPath) -> InputValues:
    part = cast(InputValues, batch)
    try:
        for step in place:
            part = part[step]
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"a batch lacks the part {list(place)} that the first one had.") from error
    return part


def _could_feed(values: object, spec: TensorSpec) -> bool:
    if isinstance(values, Mapping) or _is_tuple(values):
        return False
    shape = shape_of(values)
    return batch_shape(shape, spec) is not None or fits_sample(shape, spec)


def _all_inputs(model: Model, fed: Sequence[str]) -> list[TensorSpec]:
    try:
        specs = model.open_inputs(model.own_outputs(), fed)
    except ModelError:
        return []
    return [spec for spec in specs if spec.shape != () and not spec.has_default]


def _by_position(
    model: Model, output: str, parts: Sequence[object], fed: list[str]
) -> dict[TensorSpec, int] | None:
    """Returns each input's position, if the tuple has one array for each input."""
    if any(isinstance(part, Mapping) for part in parts):
        return None
    needed = _data_inputs(model, output, fed)
    for specs in (_all_inputs(model, fed), needed):
        is_whole = len(specs) == len(parts) and set(needed) <= set(specs)
        if is_whole and all(map(_could_feed, parts, specs)):
            _warn_if_order_is_ambiguous(model, specs, parts)
            return {spec: specs.index(spec) for spec in needed}
    return None


def _warn_if_order_is_ambiguous(
    model: Model, specs: Sequence[TensorSpec], parts: Sequence[object]
) -> None:
    """Only a Keras model gives its inputs an order. A SavedModel's are sorted by name."""
    pairs = itertools.combinations(zip(parts, specs, strict=True), 2)
    can_swap = any(_could_feed(a, y) and _could_feed(b, x) for (a, x), (b, y) in pairs)
    if can_swap and isinstance(model, GraphModel):
        warnings.warn(
            f"the arrays are fed to {listed(spec.name for spec in specs)}, in that order, and "
            "would also fit in another order. Give them by name, as a mapping, to be sure.",
            stacklevel=2,
        )


def _by_key(
    model: Model, output: str, arrays: Mapping[Hashable, object], fed: list[str]
) -> tuple[dict[TensorSpec, Hashable], dict[str, np.ndarray]]:
    """Returns the key for each input, and the values of the constants that the mapping sets."""
    named = _named_inputs(model, output, arrays, fed)
    scalars = {
        spec.name: fit(arrays[key], spec)
        for spec, key in named.items()
        if _is_constant(arrays[key], spec)
    }
    keys = {spec: key for spec, key in named.items() if spec.name not in scalars}
    fed = [*fed, *scalars]
    if keys:
        missing = model.open_inputs([output], [*fed, *(spec.name for spec in keys)])
        missing = [spec for spec in missing if not spec.has_default]
    else:
        missing = _data_inputs(model, output, fed)
    spare = {key: values for key, values in arrays.items() if key not in named.values()}
    for spec in missing:
        if spec.shape == ():
            raise _missing_constant_error(output, [spec])
        fitting = [key for key, values in spare.items() if _could_feed(values, spec)]
        is_plain = len(missing) == 1 and len(fitting) == 1 and (not keys or spec.shape is not None)
        key = fitting[0] if is_plain else _pipeline_key(model, spec, arrays)
        if key is None:
            given = listed(f"{k} {shape_text(shape_of(v))}" for k, v in arrays.items())
            raise InputError(
                f"'{output}' needs the input '{spec.name}', shape {shape_text(spec.shape)}, and "
                f"it is not clear which array is meant: {given}. Give it under the input's name."
            )
        if is_plain and keys:  # The other keys are names, so this one may be the labels.
            warnings.warn(f"the data has no '{spec.name}', so '{key}' is fed to it.", stacklevel=2)
        keys[spec] = key
    return keys, scalars


def _is_constant(values: object, spec: TensorSpec) -> bool:
    return not spec.shape and shape_of(values) == ()


def _named_inputs(
    model: Model, output: str, arrays: Mapping[Hashable, object], fed: list[str]
) -> dict[TensorSpec, Hashable]:
    """Returns the keys that name an input, or an inner tensor that replaces a missing input."""
    found = {}
    for key in arrays:
        with contextlib.suppress(ModelError):
            found[model.find_input(str(key))] = key
    needed = model.open_inputs([output], fed)
    names = {spec.name for spec in needed}
    named = {spec: key for spec, key in found.items() if spec.name in names}
    for spec, key in found.items():
        taken = [*fed, *(other.name for other in named)]
        if spec.name not in (*taken, output):
            before = model.open_inputs([output], taken)
            if len(model.open_inputs([output], [*taken, spec.name])) < len(before):
                named[spec] = key
    return named


def _pipeline_key(
    model: Model, spec: TensorSpec, arrays: Mapping[Hashable, object]
) -> Hashable | None:
    """An Estimator's iterator has lost the features' names, and gives them in sorted order."""
    node, index = split_name(spec.name)
    keys = sorted(arrays, key=str)
    if "IteratorGetNext" not in node or index >= len(keys):
        return None
    with contextlib.suppress(ModelError):
        specs = [model.find_input(join_name(node, i)) for i in range(len(keys))]
        if all(map(_could_feed, (arrays[key] for key in keys), specs)):
            return keys[index]
    return None


def _missing_constant_error(output: str, scalars: Sequence[TensorSpec]) -> InputError:
    names = listed(spec.name for spec in scalars)
    return InputError(f"'{output}' needs a value for {names}.{_how_to_feed(scalars[0])}")


def _how_to_feed(scalar: TensorSpec) -> str:
    value = False if scalar.dtype == np.bool_ else 1.0
    return (
        f' Set it as in feed={{"{scalar.name}": {value}}}, '
        f"or on the command line --feed {scalar.name}={str(value).lower()}."
    )
