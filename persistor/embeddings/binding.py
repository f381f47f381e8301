"""Works out which part of a user's batch feeds which input of a model.

A batch may be an array, a mapping, or nested tuples of those. The *output* is the tensor to embed.
A *constant* is a scalar input that is the same for every batch, such as `keep_prob`.
"""

import contextlib
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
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
    """The values for one model input in a batch: an array, a tensor, a list or an array on disk."""

    def __getitem__(self, key: object, /) -> "InputValues": ...


class InputBinding:
    """Matches a user's data to the inputs that one tensor of a model needs."""

    def __init__(self, model: Model, tensor_name: str, feed: Mapping[str, object]) -> None:
        self.model, self.output = model, model.find_output(tensor_name)
        specs = {name: model.find_input(name) for name in feed}
        self.constants = {spec.name: fit(feed[name], spec) for name, spec in specs.items()}
        self.places: dict[TensorSpec, BatchPath] = {}

    def bind(self, batch: object) -> None:
        """Records where in `batch` each model input's array is. Later batches must be alike."""
        place: BatchPath = ()
        while _is_tuple(part := _at(batch, place)) and not self._is_list_of_samples(part):
            if positions := self._by_position(part):
                self.places = {spec: (*place, index) for spec, index in positions.items()}
                return
            place = (*place, 0)  # The tuple is (features, labels).
        if isinstance(part, Mapping):
            self.places = {spec: (*place, key) for spec, key in self._by_key(part).items()}
        else:
            self.places = {self.only_input(): place}

    def pick(self, batch: object) -> dict[TensorSpec, InputValues]:
        return {spec: _at(batch, place) for spec, place in self.places.items()}

    def only_input(self) -> TensorSpec:
        needed = self._data_inputs()
        if len(needed) > 1:
            # Old scripts declare a constant without a shape.
            unshaped = [spec for spec in needed if spec.shape is None]
            hint = _how_to_feed(unshaped[-1]) if unshaped else ""
            raise InputError(
                f"'{self.output}' needs the inputs {listed(spec.name for spec in needed)}. Give "
                f"the data by name, as a mapping or an .npz file.{hint}"
            )
        return needed[0]

    def is_list_of_inputs(self, arrays: Sequence[object]) -> bool:
        """Whether `arrays` has one array for each model input, as opposed to one for each batch."""
        specs = self._all_inputs()
        if len(specs) < 2 or len(specs) != len(arrays) or not hasattr(arrays[0], "shape"):
            return False
        return all(spec.shape for spec in specs) and all(map(_could_feed, arrays, specs))

    def _open_inputs(self, fed: Iterable[TensorSpec] = ()) -> list[TensorSpec]:
        """Returns the model inputs that `self.output` needs, except for the constants and `fed`."""
        return self.model.open_inputs([self.output], [*self.constants, *(s.name for s in fed)])

    def _required_inputs(self, fed: Iterable[TensorSpec] = ()) -> list[TensorSpec]:
        """Returns the unfed inputs that have no default. Raises InputError if one is a scalar."""
        needed = [spec for spec in self._open_inputs(fed) if not spec.has_default]
        if scalars := [spec for spec in needed if spec.shape == ()]:
            names, hint = listed(spec.name for spec in scalars), _how_to_feed(scalars[0])
            raise InputError(f"'{self.output}' needs a value for {names}.{hint}")
        return needed

    def _data_inputs(self) -> list[TensorSpec]:
        # An input that has a default gets the data only if there is no other input.
        needed = self._required_inputs() or [s for s in self._open_inputs() if s.shape != ()]
        if not needed:
            raise ModelError(
                f"'{self.output}' does not depend on the data, so it has no row for each sample. "
                "Pass a tensor that is computed from the model's input."
            )
        return needed

    def _all_inputs(self) -> list[TensorSpec]:
        """Returns the whole model's inputs, except for scalars and inputs that have a default."""
        try:
            specs = self.model.open_inputs(self.model.own_outputs(), list(self.constants))
        except ModelError:
            return []
        return [spec for spec in specs if spec.shape != () and not spec.has_default]

    def _is_list_of_samples(self, parts: Sequence[object]) -> bool:
        if not isinstance(parts, list) or len({str(getattr(p, "shape", "")) for p in parts}) > 1:
            return False
        if not hasattr(parts[0], "shape") or self.is_list_of_inputs(parts):
            return False
        spec = self._data_inputs()[0]
        return spec.shape is None or batch_shape(shape_of(parts[0]), spec) is None

    def _by_position(self, parts: Sequence[object]) -> dict[TensorSpec, int] | None:
        """Maps each needed model input to its index in the tuple `parts`. None means no match."""
        if any(isinstance(part, Mapping) for part in parts):
            return None
        needed = self._data_inputs()
        for specs in (self._all_inputs(), needed):
            is_whole = len(specs) == len(parts) and set(needed) <= set(specs)
            if not (is_whole and all(map(_could_feed, parts, specs))):
                continue
            pairs = itertools.combinations(zip(parts, specs, strict=True), 2)
            can_swap = any(_could_feed(a, y) and _could_feed(b, x) for (a, x), (b, y) in pairs)
            # Only a Keras model gives its inputs an order. A SavedModel's are sorted by name.
            if can_swap and isinstance(self.model, GraphModel):
                warnings.warn(
                    f"the arrays are fed to {listed(s.name for s in specs)}, in that order, and "
                    "would also fit in another order. To be sure, pass a mapping by input name.",
                    stacklevel=2,
                )
            return {spec: specs.index(spec) for spec in needed}
        return None

    def _by_key(self, arrays: Mapping[Hashable, object]) -> dict[TensorSpec, Hashable]:
        """Maps each model input to its key in `arrays`. Scalars go to `self.constants` instead."""
        keys = self._named_inputs(arrays)
        spare = {key: values for key, values in arrays.items() if key not in keys.values()}
        for spec in [s for s in keys if not s.shape and shape_of(arrays[keys[s]]) == ()]:
            self.constants[spec.name] = fit(arrays[keys.pop(spec)], spec)
        missing = self._required_inputs(keys) if keys else self._data_inputs()
        for spec in missing:
            fitting = [key for key, values in spare.items() if _could_feed(values, spec)]
            is_clear = len(missing) == len(fitting) == 1 and (not keys or spec.shape is not None)
            key = fitting[0] if is_clear else self._iterator_key(spec, arrays)
            if key is None:
                given = listed(f"{k} {shape_text(shape_of(v))}" for k, v in arrays.items())
                raise InputError(
                    f"'{self.output}' needs the input '{spec.name}', shape "
                    f"{shape_text(spec.shape)}, and it is not clear which array is meant: {given}. "
                    "Use the input's name as the key of its array."
                )
            if is_clear and keys:  # The other keys are names, so this one may be the labels.
                message = f"the data has no '{spec.name}', so '{key}' is fed to it."
                warnings.warn(message, stacklevel=2)
            keys[spec] = key
        return keys

    def _named_inputs(self, arrays: Mapping[Hashable, object]) -> dict[TensorSpec, Hashable]:
        """Finds the keys of `arrays` that name a model input, or a tensor to feed in its place."""
        found = {}
        for key in arrays:
            with contextlib.suppress(ModelError):
                found[self.model.find_input(str(key))] = key
        names = {spec.name for spec in self._open_inputs()}
        named = {spec: key for spec, key in found.items() if spec.name in names}
        for spec, key in found.items():
            is_new = spec not in named and spec.name not in (*self.constants, self.output)
            if is_new and len(self._open_inputs([*named, spec])) < len(self._open_inputs(named)):
                named[spec] = key
        return named

    def _iterator_key(self, spec: TensorSpec, arrays: Mapping[Hashable, object]) -> Hashable | None:
        """Returns the key in `arrays` that feeds `spec`, if `spec` is an IteratorGetNext output."""
        node, index = split_name(spec.name)
        keys = sorted(arrays, key=str)
        if "IteratorGetNext" not in node or index >= len(keys):
            return None
        with contextlib.suppress(ModelError):
            specs = [self.model.find_input(join_name(node, i)) for i in range(len(keys))]
            if all(map(_could_feed, (arrays[key] for key in keys), specs)):
                return keys[index]
        return None


def batch_shape(shape: Sequence[int], spec: TensorSpec) -> tuple[int, ...] | None:
    """Returns `shape` if it fits the input `spec`, else `(*shape, 1)` if that fits, else None."""
    shape = tuple(shape)
    if spec.shape is None:
        return shape or None
    return next((s for s in (shape, (*shape, 1)) if shape and fits_sample(s[1:], spec)), None)


def fits_sample(sample_shape: Sequence[int], spec: TensorSpec) -> bool:
    if not spec.shape or len(spec.shape) != len(sample_shape) + 1:
        return False
    return all(size in (None, n) for size, n in zip(spec.shape[1:], sample_shape, strict=True))


def shape_of(values: object) -> tuple[int, ...]:
    """Returns the shape of `values`, without loading an array that is stored on disk."""
    try:
        return tuple(values.shape if hasattr(values, "shape") else np.asarray(values).shape)
    except ValueError as error:
        raise InputError(
            "the samples in a batch differ in shape. Pad them, or pass them one at a time."
        ) from error


def _is_tuple(part: object) -> TypeGuard[Sequence[object]]:
    """Whether `part` is a tuple of arrays, or a list such as PyTorch's [features, labels]."""
    if not isinstance(part, tuple | list) or not part:
        return False
    if isinstance(part, tuple) or isinstance(part[0], Mapping | tuple):
        return True
    return len(getattr(part[0], "shape", ())) > 0


def _at(batch: object, place: BatchPath) -> InputValues:
    part = cast(InputValues, batch)
    try:
        for step in place:
            part = part[step]
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(
            f"a batch lacks the part {list(place)} that the first batch had. "
            "Use the same keys and structure in every batch."
        ) from error
    return part


def _could_feed(values: object, spec: TensorSpec) -> bool:
    if isinstance(values, Mapping) or _is_tuple(values):
        return False
    shape = shape_of(values)
    return batch_shape(shape, spec) is not None or fits_sample(shape, spec)


def _how_to_feed(scalar: TensorSpec) -> str:
    value = False if scalar.dtype == np.bool_ else 1.0
    return (
        f' Set it as in feed={{"{scalar.name}": {value}}}, '
        f"or on the command line --feed {scalar.name}={str(value).lower()}."
    )
