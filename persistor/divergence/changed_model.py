"""Finds the op at which a changed model first differs from its golden.

TensorFlow runs the new graph, and the old one if the golden stores it. Adding an op can shift the
names of later ops, so tensors are matched by value as well as by name. A tensor of the new graph
is *known* if the old model had exactly its values, under any name.

The search takes the first tensor that is outside its tolerance and not known. That op may only
have amplified an earlier, small change. So the blame goes to the first op that was really changed
(a constant, an attribute or the op type) between that tensor and the known tensors before it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError

from persistor.compare import ToleranceFor, compare_tensor
from persistor.divergence.causes import OpChange
from persistor.divergence.ops import attributes, divergence_at
from persistor.errors import PersistorError
from persistor.execution.intermediates import record_intermediates
from persistor.fixtures.fixture import FixtureData, all_outputs
from persistor.graphdef.effects import check_reads_no_files, check_side_effects
from persistor.graphdef.graph import Graph, value_dependents
from persistor.graphdef.nodes import constant_values, data_inputs, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.results import Divergence
from persistor.tensors import STRING, Arrays, as_array


def model_divergence(
    golden: FixtureData, new_graph: Graph, tolerance_for: ToleranceFor
) -> Divergence | None:
    """Returns the first op of `new_graph` whose output is wrong although its inputs are correct.

    Returns None if the golden stores neither its graph nor intermediates, or if the old graph
    now computes the same values as the new one.
    """
    old_graph, old_values = _old_model(golden)
    if old_graph is None and not golden.intermediates:
        return None
    stored = [name for name in all_outputs(golden) if source_node(name) in new_graph.nodes]
    try:
        values = _computed(new_graph, golden.inputs, stored)
    except PersistorError:
        return None
    models = _OldAndNew(golden, old_graph, old_values, new_graph, values, tolerance_for)
    failed = [name for name in stored if name in values and models.is_wrong(name)]
    # If the old graph gives the same values today, a library or the CPU changed, not the model.
    failed = [name for name in failed if not _same(old_values.get(name), values[name])]
    return models.first_divergence(failed) if failed else None


class _OldAndNew:
    def __init__(
        self,
        golden: FixtureData,
        old_graph: Graph | None,
        old_values: Arrays,
        graph: Graph,
        values: Arrays,
        tolerance_for: ToleranceFor,
    ) -> None:
        self._inputs, self._graph, self._values = golden.inputs, graph, values
        self._old_nodes = old_graph.nodes if old_graph is not None else {}
        self._stored = all_outputs(golden)
        self._old = {**self._stored, **old_values}
        self._old_digests = {_digest(v) for v in (*self._old.values(), *golden.inputs.values())}
        self._new_digests = set(map(_digest, values.values()))
        self._tolerance_for = tolerance_for
        self._depends_on_inputs = value_dependents(graph, map(source_node, golden.inputs))
        self._tensors_of: dict[str, list[str]] = {}
        for name in values:
            self._tensors_of.setdefault(source_node(name), []).append(name)

    def is_wrong(self, name: str) -> bool:
        old = self._stored.get(name, self._old.get(name))
        if old is None:
            return False
        return not compare_tensor(name, old, self._values[name], self._tolerance_for(name)).passed

    def first_divergence(self, failed: Sequence[str]) -> Divergence:
        order = self._in_order(failed)
        computing = [node for node in order if node.name in self._depends_on_inputs] or order
        last = self._graph.producer(failed[0])
        wrong = next(filter(self._gives_new_wrong_values, computing), last)
        between = self._back_to_known_tensors(wrong)
        suspects = [node for node in computing if node.name in between]
        is_new = bool(self._old_nodes) and wrong.name not in self._old_nodes
        for node in suspects if is_new else [wrong, *suspects]:
            if (change := self._change(node)) != OpChange():
                return replace(divergence_at(node), change=change)
        found = divergence_at(self._graph.origin(wrong.name))
        if self._old_nodes or len(suspects) == 1:
            return found
        return replace(found, node=wrong.name, change=OpChange(is_approximate=True))

    def _in_order(self, failed: Sequence[str]) -> list[NodeDef]:
        """Returns the nodes that compute `failed` in order, with each Identity after its source.

        An Identity that carries a Keras layer's name may be anywhere in the file.
        """
        order, position = self._graph.ordered(failed, self._inputs), dict[str, int]()
        for number, node in enumerate(order):
            source = source_node(node.input[0]) if node.op == "Identity" and node.input else None
            position[node.name] = number if source is None else position.get(source, -1)
        return sorted(order, key=lambda node: position[node.name])

    def _gives_new_wrong_values(self, node: NodeDef) -> bool:
        tensors = self._tensors_of.get(node.name, ())
        return any(self.is_wrong(name) and not self._is_known(name) for name in tensors)

    def _is_known(self, name: str) -> bool:
        values = self._values.get(name)
        if values is None:
            return name in self._inputs
        old = self._old.get(name)
        if _same(old, values):
            return True
        if _digest(values) not in self._old_digests:
            return False
        if old is None or _digest(old) in self._new_digests:
            return True  # The name is new, or it has moved to another node.
        # A match with another tensor is chance if it is one number, or if the inputs are unchanged.
        return values.size > 1 and not self._has_same_inputs(name)

    def _has_same_inputs(self, name: str) -> bool:
        node, old = self._graph.producer(name), self._old_nodes.get(source_node(name))
        if old is None or data_inputs(node) != data_inputs(old):
            return not self._old_nodes
        return all(
            _same(self._old.get(edge), self._values[edge])
            for edge in data_inputs(node)
            if edge in self._values and source_node(edge) in self._depends_on_inputs
        )

    def _back_to_known_tensors(self, node: NodeDef) -> set[str]:
        """Returns the names of `node` and its ancestors, stopping at unchanged tensors."""

        def unknown_inputs(node: NodeDef) -> list[str]:
            return [edge for edge in data_inputs(node) if not self._is_known(edge)]

        return set(self._graph.upstream([node.name], unknown_inputs))

    def _change(self, node: NodeDef) -> OpChange:
        change = OpChange(constants=self._changed_constants(node))
        if not self._old_nodes or node.op == "Identity":
            return change
        old = self._old_nodes.get(node.name)
        if old is None:
            return replace(change, is_new=True)
        if old.op != node.op:
            return replace(change, old_op=old.op)
        then, now = attributes(old), attributes(node)
        # The names of functions differ from one trace to the next.
        calls = {key for key in old.attr if old.attr[key].HasField("func")}
        changed = [(k, v) for k, v in then.items() if v != now.get(k) and k not in calls]
        return replace(change, old_attributes=tuple(changed))

    def _changed_constants(self, node: NodeDef) -> tuple[str, ...]:
        """Returns the changed constants that feed `node`, directly or through constant ops."""
        if node.op == "Const":
            return (node.name,)
        changed = {
            name
            for edge in data_inputs(node)
            if source_node(edge) not in self._depends_on_inputs and not self._is_known(edge)
            for name in self._back_to_known_tensors(self._graph.producer(edge))
        }
        comparable = (name for name in sorted(changed) if self._old_nodes or name in self._old)
        return tuple(name for name in comparable if self._graph.nodes[name].op == "Const")


def _old_model(golden: FixtureData) -> tuple[Graph | None, Arrays]:
    """Runs the golden's graph. Returns (graph, all tensors), or (None, {}) if it cannot run."""
    if golden.graph is None:
        return None, {}
    try:
        graph = Graph(GraphDef.FromString(golden.graph))
        check_side_effects(graph, all_outputs(golden), golden.inputs)
        check_reads_no_files(graph, all_outputs(golden), golden.inputs)
        return graph, _computed(graph, golden.inputs, list(all_outputs(golden)))
    except (PersistorError, DecodeError):
        return None, {}


def _computed(graph: Graph, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
    fed = {name: values for name, values in inputs.items() if source_node(name) in graph.nodes}
    values, left_out = record_intermediates(graph, fed, outputs)
    # No tensor inside a TensorFlow 1 loop can be fetched, but a constant's values are known.
    nodes = map(graph.producer, left_out)
    return values | {n.name: as_array(constant_values(n), n.name) for n in nodes if n.op == "Const"}


def _same(old: np.ndarray | None, new: np.ndarray) -> bool:
    return old is not None and _digest(old) == _digest(new)


def _digest(values: np.ndarray) -> bytes:
    data = repr(values.tolist()).encode() if values.dtype == STRING else values.tobytes()
    return hashlib.sha256(f"{values.dtype}{values.shape}".encode() + data).digest()
