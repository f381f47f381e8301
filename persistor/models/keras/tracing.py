"""Traces a Keras model once, into a graph in which every layer's output has a name."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

from persistor.errors import ModelError, listed
from persistor.graphdef.graph import reachable
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.naming import legal_name, legal_names
from persistor.graphdef.tensorflow import automatic_control_dependencies, tf
from persistor.models import keras_internals
from persistor.models.freezing.function import ConcreteFunction
from persistor.models.function import named_leaves, named_results
from persistor.models.keras.branches import drop_dead_branches
from persistor.models.keras.feeding import Feeds
from persistor.models.keras.lambdas import undefined_name
from persistor.models.keras.layer_outputs import (
    Call,
    calls_by_layer,
    legal_layer_names,
    recorded_calls,
)
from persistor.models.keras.libraries import keras_fault, structures
from persistor.models.keras.signature import is_network, signatures
from persistor.models.keras.types import (
    LiveModel,
    Nested,
)
from persistor.tensors import find_name, join_name, split_name


@dataclass(frozen=True)
class Trace:
    function: ConcreteFunction
    """Holds the graph. Its `prune` makes a function of any part."""
    inputs: Mapping[str, tf.Tensor]
    tensors: Mapping[str, Nested]
    """The inputs, the outputs of layers in the order computed, and the model's own outputs."""
    calls: Mapping[str, Call]
    """The call that gave each output of a layer."""
    outputs: list[str]
    aliases: Mapping[str, str]
    """Other spellings: the keys of dicts, and names that no node may have."""
    output_keys: Mapping[str, str]
    """The output for each key, where the model returns a dict. An input may have the same key."""
    optional: Collection[str]
    """The inputs that Keras lets a caller leave out."""
    row_lengths: Collection[str]
    """The inputs that cut the rows of ragged ones, which are whole without them."""
    _inputs_of: dict[frozenset[str], list[str]] = field(default_factory=dict, init=False)

    def find(self, name: str) -> str | None:
        tensors, aliases = self.tensors, self.aliases
        if name in aliases and name not in tensors:
            return aliases[name]
        node, index = split_name(name)
        known = find_name(node, tensors) or aliases.get(find_name(node, aliases) or "")
        found = known or legal_name(node)
        found = join_name(found, index) if index else found
        return found if found in tensors else None

    def ops_behind(self, names: Iterable[str]) -> set[tf.Operation]:
        return reachable(
            (self.tensors[name].op for name in names),
            lambda op: [*(tensor.op for tensor in op.inputs), *op.control_inputs],
        )

    def inputs_of(self, outputs: Iterable[str]) -> list[str]:
        if (key := frozenset(outputs)) not in self._inputs_of:
            ops = self.ops_behind(key)
            self._inputs_of[key] = [name for name, t in self.inputs.items() if t.op in ops]
        return list(self._inputs_of[key])


def trace(
    model: LiveModel, library: ModuleType, label: str, batch: object, left_out: Collection[str] = ()
) -> Trace:
    faults = []
    for arguments in signatures(model, library, label, batch):
        try:
            return _trace(model, library, label, arguments, left_out)
        except ModelError as error:
            if error.__cause__ is None:
                raise
            faults.append(error)
    raise faults[0]


def _trace(
    model: LiveModel,
    library: ModuleType,
    label: str,
    arguments: list[Nested],
    left_out: Collection[str],
) -> Trace:
    tree = structures(library)
    feeds = Feeds([slot for slot in tree.flatten(arguments) if slot is not None], left_out)
    seen: dict[str, Nested] = {}

    def call_model(*placeholders: tf.Tensor) -> None:
        inputs = dict(zip(feeds.specs, placeholders, strict=True))
        filled = tree.map_structure(lambda slot: slot and feeds.argument(slot, inputs), arguments)
        # As in a tf.function, a read of a variable waits for the updates before it.
        with automatic_control_dependencies(), recorded_calls(library) as calls:
            seen.update(result=model(*filled, training=False), calls=calls, filled=filled)
        seen.update(inputs=inputs)

    weights = len(model.weights)
    try:
        with legal_layer_names(model, library), warnings.catch_warnings(action="ignore"):
            function = tf.compat.v1.wrap_function(call_model, list(feeds.specs.values()))
    except Exception as error:
        without = f" without {listed(sorted(left_out))}" if left_out else ""
        advice = undefined_name(error)
        fault = f": {advice}" if advice else f". {keras_fault(error)}"
        raise ModelError(f"Keras cannot make a graph of {label}{without}{fault}") from error
    if len(model.weights) != weights:
        raise ModelError(
            f"{label} has layers that had never been called, so their weights are not trained "
            "ones. Call the model once on a batch before its weights are saved or loaded."
        )
    drop_dead_branches(function.graph)
    keys = {**_by_key(seen["filled"][0]), **_by_key(seen["result"])}
    naming = _Naming(seen["inputs"], left_out)
    naming.aliases |= {slot.name: feeds.name_of(slot) for slot in feeds.slots}
    naming.add_layers(calls_by_layer(seen["calls"], library), keys)
    if is_network(model):
        outputs = naming.add_network_outputs(model, tree.flatten(seen["result"]))
    else:
        outputs = naming.add_results(named_results(seen["result"]))
    output_keys = naming.names_by_key(seen["result"], outputs)
    input_keys = {key: feeds.name_of(s) for key, s in _by_key(arguments[0]).items() if s}
    aliases = {**naming.aliases, **output_keys, **input_keys}
    return Trace(
        function,
        seen["inputs"],
        naming.tensors,
        naming.calls,
        outputs,
        aliases,
        output_keys,
        feeds.optional,
        feeds.row_lengths,
    )


def _by_key(structure: Nested) -> dict[str, Nested]:
    return dict(named_leaves(structure, "")) if isinstance(structure, Mapping) else {}


def _first(calls: list[Call]) -> Nested:
    return next((tensor for call in calls for tensor in call.outputs if tensor is not None), None)


def is_storable(tensor: object) -> bool:
    return isinstance(tensor, tf.Tensor) and numpy_dtype(tensor.dtype) is not None


class _Naming:
    def __init__(self, inputs: Mapping[str, tf.Tensor], left_out: Collection[str]) -> None:
        # An input that is left out keeps its name, so that no layer's name moves.
        self.tensors: dict[str, Nested] = {**inputs, **dict.fromkeys(left_out)}
        self.calls: dict[str, Call] = {}
        self.aliases: dict[str, str] = {}
        self._names_of_layer: dict[int, list[str]] = {}

    def add_layers(
        self, layers: Iterable[tuple[str, list[Call]]], keys: Mapping[str, Nested]
    ) -> None:
        """A layer gives way where its name is one of the model's `keys` for another tensor."""
        found = list(layers)
        wanted = (
            f"{path}_inner" if path in keys and keys[path] is not _first(calls) else path
            for path, calls in found
        )
        nodes = legal_names(wanted, self.tensors)
        for node, (path, calls) in zip(nodes, found, strict=True):
            self.aliases.setdefault(path, node)
            outputs = [(call, t) for call in calls for t in call.outputs if t is not None]
            for index, (call, tensor) in enumerate(outputs):
                name = join_name(node, index)
                self.tensors[name], self.calls[name] = tensor, call
                self._names_of_layer.setdefault(id(call.layer), []).append(name)
        # A nested layer also answers to its own name, where no other has it.
        own_names = [calls[0].layer.name for _, calls in found]
        for node, name in zip(nodes, own_names, strict=True):
            if own_names.count(name) == 1:
                self.aliases.setdefault(name, node)

    def add_network_outputs(self, model: LiveModel, results: list[Nested]) -> list[str]:
        """Each output is named after the layer that gives it."""
        names: list[str] = []
        for declared, tensor in zip(model.outputs, results, strict=True):
            source = keras_internals.source_layer(declared)
            # The layers of nested models come first, and one of them may be used outside as well.
            candidates = [*reversed(self._names_of_layer.get(id(source), [])), source.name]
            same = [name for name in candidates if self.tensors.get(name) is tensor]
            # In Keras 3 the source may be a bare op, such as the sum of two layers.
            names += sorted(same, key=len)[:1] or self.add_results([(source.name, tensor)])
        return list(dict.fromkeys(names))

    def add_results(self, results: Iterable[tuple[str, Nested]]) -> list[str]:
        names = []
        for wanted, tensor in results:
            is_there = self.tensors.get(wanted) is tensor
            name = wanted if is_there else legal_names([wanted], self.tensors)[0]
            self.tensors[name] = tensor
            self.aliases.setdefault(wanted, name)
            names.append(name)
        return names

    def names_by_key(self, structure: Nested, names: list[str]) -> dict[str, str]:
        by_tensor = {id(self.tensors[name]): name for name in names}
        found = {key: by_tensor.get(id(tensor)) for key, tensor in _by_key(structure).items()}
        return {key: name for key, name in found.items() if name is not None}
