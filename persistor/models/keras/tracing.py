"""Traces a Keras model into a TensorFlow graph in which every layer's output has a name.

The model is called once on placeholders, with training=False, while each layer call is recorded.
"""

import contextlib
import functools
import threading
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType

from persistor.errors import ModelError, listed
from persistor.graphdef.editing import legal_name, legal_names
from persistor.graphdef.graph import Graph, reachable
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.saturation import End, find_ends
from persistor.graphdef.tensorflow import (
    automatic_control_dependencies,
    set_function_attribute,
    tf,
    without_autograph,
)
from persistor.graphdef.variables import WrittenVariable, state_variables, written_variables
from persistor.models import keras_internals
from persistor.models.function import ConcreteFunction, named_leaves, named_results
from persistor.models.keras.libraries import describe_keras_error, structures
from persistor.models.keras.signature import Placeholders, is_functional, signatures
from persistor.models.keras.stored_code import undefined_name_advice
from persistor.models.keras_internals import KERAS_PACKAGES, Layer, LiveModel, Nested
from persistor.tensors import find_name, join_name, plain_name, split_name

_PATCHING = threading.RLock()


@dataclass
class LayerCall:
    """One call of a layer during tracing. `inner` lists the calls that it made to other layers."""

    layer: Layer
    outputs: list[Nested] = field(default_factory=list)
    inner: list["LayerCall"] = field(default_factory=list)
    finished: int = 0
    """The position of this call when all layer calls are sorted by the time they ended."""
    training_ops: list[tf.Operation] = field(default_factory=list)
    """The ops that the call added to the graph, if the call had training=True."""


@dataclass
class KerasTrace:
    """A model's graph, with a unique name for each input, layer output and model output."""

    function: ConcreteFunction
    """The traced function. Its method `prune` makes a function for any subgraph."""
    inputs: Mapping[str, tf.Tensor]
    placeholders: Placeholders
    tensors: dict[str, Nested]
    """The inputs, the outputs of layers in the order computed, and the model's own outputs."""
    aliases: dict[str, str]
    """Other names for tensors: dict keys, and layer names that TensorFlow does not allow."""
    calls: dict[str, LayerCall] = field(default_factory=dict)
    """Maps the name of each layer output to the call that computed that output."""
    outputs: list[str] = field(default_factory=list)
    output_keys: dict[str, str] = field(default_factory=dict)
    """Maps each key of the dict that the model returns, if it returns one, to an output's name."""
    hidden: set[str] = field(default_factory=set)
    """The names in `tensors` that `ends` gave to tensors inside layers."""
    _inputs_of: dict[frozenset[str], list[str]] = field(default_factory=dict)

    def find(self, name: str) -> str | None:
        tensors, aliases = self.tensors, self.aliases
        if name in aliases and name not in tensors:
            return aliases[name]
        node, index = split_name(name)
        known = find_name(node, tensors) or aliases.get(find_name(node, aliases) or "")
        found = known or legal_name(node)
        found = join_name(found, index) if index else found
        return found if found in tensors else None

    @functools.cached_property
    def _graph(self) -> Graph:
        return Graph(self.function.graph.as_graph_def())

    @functools.cached_property
    def written(self) -> Mapping[str, WrittenVariable]:
        """The variables that the model changes, by the name of the node that captures each."""
        handles = [tensor.op.name for tensor in self.function.graph.internal_captures]
        return written_variables(self._graph, list(self._graph), handles)

    def state(self, names: Iterable[str]) -> Mapping[str, WrittenVariable]:
        """Returns the variables through which one call affects the named tensors in later calls."""
        return state_variables(self._graph, self.written, (self.tensors[n].name for n in names))

    def updates(self, names: Iterable[str]) -> list[tf.Tensor]:
        """Returns a tensor that waits for every update of the state behind the named tensors.

        The list is empty if there is no such state. A layer's output does not wait for them.
        """
        if not (writers := self._writers(names)):
            return []
        with self.function.graph.as_default(), tf.control_dependencies(writers):
            return [tf.identity(False, name="state_is_updated")]

    def _writers(self, names: Iterable[str]) -> list[tf.Operation]:
        nodes = (node for variable in self.state(names).values() for node in variable.writers)
        return [self.function.graph.get_operation_by_name(node.name) for node in nodes]

    def upstream_ops(
        self, names: Iterable[str], also: Iterable[tf.Operation] = ()
    ) -> set[tf.Operation]:
        return reachable(
            [*(self.tensors[name].op for name in names), *also],
            lambda op: [*(tensor.op for tensor in op.inputs), *op.control_inputs],
        )

    def inputs_of(self, outputs: Iterable[str]) -> list[str]:
        if (key := frozenset(outputs)) not in self._inputs_of:
            ops = self.upstream_ops(key, self._writers(key))
            self._inputs_of[key] = [name for name, t in self.inputs.items() if t.op in ops]
        return list(self._inputs_of[key])

    def ends(self, outputs: Sequence[str]) -> list[End] | None:
        """Returns the saturating ops near `outputs`, and names the tensors that feed those ops."""
        tensors = {name: plain_name(self.tensors[name].name) for name in outputs}
        ends = find_ends(self._graph, tensors, [tensor.op.name for tensor in self.inputs.values()])
        return ends and [replace(end, tensor=self._name_for(end.tensor)) for end in ends]

    def _name_for(self, edge: str) -> str:
        tensor = self.function.graph.get_tensor_by_name("{}:{}".format(*split_name(edge)))
        if known := [name for name, value in self.tensors.items() if value is tensor]:
            return known[0]
        (name,) = self.add_results([(edge, tensor)])
        self.hidden.add(name)
        return name

    def add_layers(
        self, found: list[tuple[str, list[LayerCall]]], keys: Mapping[str, Nested]
    ) -> None:
        """Adds the layers' outputs to `tensors`. A name that clashes with `keys` gets `_inner`."""
        wanted = []
        for path, calls in found:
            first = next((t for call in calls for t in call.outputs if t is not None), None)
            wanted.append(path if keys.get(path, first) is first else f"{path}_inner")
        nodes = legal_names(wanted, self.tensors)
        for node, (path, calls) in zip(nodes, found, strict=True):
            self.aliases.setdefault(path, node)
            outputs = [(call, t) for call in calls for t in call.outputs if t is not None]
            for index, (call, tensor) in enumerate(outputs):
                name = join_name(node, index)
                self.tensors[name], self.calls[name] = tensor, call
        # A nested layer can also be found by its own name, if that is unique.
        own_names = [calls[0].layer.name for _, calls in found]
        for node, name in zip(nodes, own_names, strict=True):
            if own_names.count(name) == 1:
                self.aliases.setdefault(name, node)

    def add_functional_outputs(self, model: LiveModel, results: list[Nested]) -> list[str]:
        """Returns a name for each output of `model`: the name of the layer that computes it."""
        names: list[str] = []
        for declared, tensor in zip(model.outputs, results, strict=True):
            source = keras_internals.source_layer(declared)
            # The layers of nested models come first, and one of them may be used outside as well.
            own = [name for name, call in reversed(self.calls.items()) if call.layer is source]
            same = [name for name in (*own, source.name) if self.tensors.get(name) is tensor]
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


def trace(
    model: LiveModel, library: ModuleType, label: str, batch: object, left_out: Collection[str] = ()
) -> KerasTrace:
    """Traces `model` into a graph. The optional inputs in `left_out` are passed as None."""
    errors = []
    for arguments in signatures(model, library, label, batch):
        try:
            return _trace(model, library, label, arguments, left_out)
        except ModelError as error:
            if error.__cause__ is None:
                raise
            errors.append(error)
    raise errors[0]


def _trace(
    model: LiveModel,
    library: ModuleType,
    label: str,
    arguments: list[Nested],
    left_out: Collection[str],
) -> KerasTrace:
    tree = structures(library)
    feeds = Placeholders([slot for slot in tree.flatten(arguments) if slot is not None], left_out)
    seen: dict[str, Nested] = {}

    def call_model(*placeholders: tf.Tensor) -> None:
        inputs = dict(zip(feeds.specs, placeholders, strict=True))
        filled = tree.map_structure(lambda slot: slot and feeds.argument(slot, inputs), arguments)
        # As in a tf.function, a read of a variable waits for the updates before it.
        with automatic_control_dependencies(), _recorded_calls(library) as calls:
            seen.update(result=model(*filled, training=False), calls=calls, filled=filled)
        seen.update(inputs=inputs)

    weights = len(model.weights)
    try:
        with _legal_layer_names(model, library), warnings.catch_warnings(action="ignore"):
            function = tf.compat.v1.wrap_function(call_model, list(feeds.specs.values()))
    except Exception as error:
        without = f" without {listed(sorted(left_out))}" if left_out else ""
        advice = undefined_name_advice(error)
        reason = f": {advice}" if advice else f". {describe_keras_error(error)}"
        raise ModelError(f"Keras cannot make a graph of {label}{without}{reason}") from error
    if len(model.weights) != weights:
        raise ModelError(
            f"{label} has layers that had never been called, so their weights are not trained. "
            "Call the model once on a batch before its weights are saved or loaded."
        )
    _drop_dead_branches(function.graph)
    inputs, result = seen["inputs"], seen["result"]
    # An input that is left out keeps its name, so that no layer's name moves.
    tensors = {**inputs, **dict.fromkeys(left_out)}
    aliases = {slot.name: feeds.name_of(slot) for slot in feeds.slots}
    traced = KerasTrace(function, inputs, feeds, tensors, aliases)
    keys = {**_by_key(seen["filled"][0]), **_by_key(result)}
    traced.add_layers(list(_calls_by_layer(seen["calls"], library)), keys)
    if is_functional(model):
        traced.outputs = traced.add_functional_outputs(model, tree.flatten(result))
    else:
        traced.outputs = traced.add_results(named_results(result))
    names = {id(traced.tensors[name]): name for name in traced.outputs}
    traced.output_keys = {key: names[id(t)] for key, t in _by_key(result).items() if id(t) in names}
    input_keys = {key: feeds.name_of(s) for key, s in _by_key(arguments[0]).items() if s}
    traced.aliases |= traced.output_keys | input_keys
    return traced


def _by_key(structure: Nested) -> dict[str, Nested]:
    return dict(named_leaves(structure, "")) if isinstance(structure, Mapping) else {}


def is_storable(tensor: object) -> bool:
    return isinstance(tensor, tf.Tensor) and numpy_dtype(tensor.dtype) is not None


@contextlib.contextmanager
def _recorded_calls(library: ModuleType) -> Iterator[list[LayerCall]]:
    """Yields a list that collects the outermost layer calls made inside the `with` block.

    Keras does not record the tensors of layers in subclassed or nested models, so this wraps the
    base class's __call__ inside the `with` block. Calls for other graphs are not recorded.
    """
    graph, base = tf.compat.v1.get_default_graph(), library.layers.Layer
    stack: list[list[LayerCall]] = [[]]
    finished = 0
    with _PATCHING:
        original = base.__call__

        @without_autograph
        @functools.wraps(original)
        def watched(layer: Layer, *args: Nested, **kwargs: Nested) -> Nested:
            nonlocal finished
            if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not graph:
                return original(layer, *args, **kwargs)
            before = len(graph.get_operations()) if kwargs.get("training") is True else None
            call = LayerCall(layer)
            stack.append(call.inner)
            try:
                result = original(layer, *args, **kwargs)
            finally:
                stack.pop()
            call.outputs = structures(library).flatten(result)
            call.training_ops = [] if before is None else graph.get_operations()[before:]
            call.finished, finished = finished, finished + 1
            stack[-1].append(call)
            return result

        base.__call__ = watched
        try:
            yield stack[0]
        finally:
            base.__call__ = original


@contextlib.contextmanager
def _legal_layer_names(model: LiveModel, library: ModuleType) -> Iterator[None]:
    """Temporarily renames layers whose names Keras allows, but a name scope does not."""
    with contextlib.ExitStack() as undo:
        for layer in keras_internals.all_layers(model):
            if layer.name != legal_name(layer.name):
                undo.callback(keras_internals.rename, layer, layer.name, library)
                keras_internals.rename(layer, legal_name(layer.name), library)
        yield


def _calls_by_layer(
    calls: list[LayerCall], library: ModuleType, prefix: str = ""
) -> Iterator[tuple[str, list[LayerCall]]]:
    """Yields a path such as `block/dense` and a list of calls, for each layer nested in `calls`."""
    groups: dict[int, list[LayerCall]] = defaultdict(list)
    for call in calls:
        for inner in _in_order_of_definition(call):
            groups[id(inner.layer)].append(inner)
    for group in sorted(groups.values(), key=lambda group: min(c.finished for c in group)):
        layer = group[0].layer
        is_custom = type(layer).__module__.partition(".")[0] not in KERAS_PACKAGES
        if isinstance(layer, library.Model) or is_custom:
            yield from _calls_by_layer(group, library, f"{prefix}{layer.name}/")
        yield prefix + layer.name, group


def _in_order_of_definition(call: LayerCall) -> list[LayerCall]:
    """Returns `call.inner`, with a shared layer's calls in the order of the user's code."""
    ranks = keras_internals.call_positions(call.layer)
    waiting = {layer: iter(positions) for layer, positions in ranks.items()}
    keys = [next(waiting.get(id(inner.layer), iter(())), 0) for inner in call.inner]
    return [inner for _, inner in sorted(zip(keys, call.inner, strict=True), key=lambda p: p[0])]


def _drop_dead_branches(graph: tf.Graph) -> None:
    """Replaces the `then` branch of each If op whose condition is always False.

    tf-keras's RandomCrop tests `training and it fits` in the graph. Its `then` branch advances a
    random generator, which no frozen graph can hold.
    """
    for op in graph.get_operations():
        if op.type == "If" and _is_false(op.inputs[0]):
            set_function_attribute(op, "then_branch", op.get_attr("else_branch").name)


def _is_false(test: tf.Tensor) -> bool:
    op = test.op
    if op.type in ("Identity", "Squeeze", "All"):
        return _is_false(op.inputs[0])
    if op.type in ("Pack", "LogicalAnd"):
        return any(map(_is_false, op.inputs))
    return op.type == "Const" and not tf.get_static_value(test).all()
