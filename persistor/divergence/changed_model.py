"""Finds the op at which a changed model parts from its golden."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError

from persistor.compare import ToleranceFor, compare_tensor
from persistor.divergence.describing import attributes, divergence_at
from persistor.errors import PersistorError, listed
from persistor.execution.intermediates import record_intermediates
from persistor.fixtures.fixture import Fixture, all_outputs
from persistor.graphdef.effects import refuse_untrusted
from persistor.graphdef.lifting import live_nodes
from persistor.graphdef.nodes import data_inputs, nodes_by_name, source_node
from persistor.graphdef.order import graph_order, origin
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.graphdef.walks import reachable
from persistor.results import Divergence
from persistor.tensors import STRING, Arrays


def model_divergence(
    golden: Fixture, new_graph: GraphDef, tolerance_for: ToleranceFor
) -> Divergence | None:
    """The first op of `new_graph` whose output is wrong although its inputs are right.

    Its attributes start with `changed`, where it is known what did: a constant, or the op itself.
    None where the golden stores neither its graph nor intermediates, or no op is to blame.
    """
    old_graph, old_values = _old_model(golden)
    if old_graph is None and not golden.intermediates:
        return None
    present = nodes_by_name(new_graph)
    stored = {n: v for n, v in all_outputs(golden).items() if source_node(n) in present}
    try:
        values = _computed(new_graph, golden.inputs, list(stored))
    except PersistorError:
        return None
    pair = _Pair(golden, old_graph, old_values, new_graph, values, tolerance_for)
    failed = [name for name in stored if name in values and pair.is_wrong(name)]
    # An output that the old graph computes in the same way moved for another reason.
    failed = [name for name in failed if not _same(old_values.get(name), values[name])]
    return pair.first_divergence(failed) if failed else None


class _Pair:
    """Two models' tensors. Names can shift between them, so equal values count for more."""

    def __init__(
        self,
        golden: Fixture,
        old_graph: GraphDef | None,
        old_values: Arrays,
        graph: GraphDef,
        values: Arrays,
        tolerance_for: ToleranceFor,
    ) -> None:
        self._inputs, self._graph, self._values = golden.inputs, graph, values
        self._nodes = nodes_by_name(graph)
        self._old_nodes = nodes_by_name(old_graph) if old_graph is not None else {}
        self._stored = all_outputs(golden)
        self._old = {**self._stored, **old_values}
        self._old_digests = {_digest(v) for v in (*self._old.values(), *golden.inputs.values())}
        self._new_digests = set(map(_digest, values.values()))
        self._tolerance_for = tolerance_for
        self._live = live_nodes(graph.node, map(source_node, golden.inputs))
        self._tensors: dict[str, list[str]] = {}
        for name in values:
            self._tensors.setdefault(source_node(name), []).append(name)

    def is_wrong(self, name: str) -> bool:
        old = self._stored.get(name, self._old.get(name))
        if old is None:
            return False
        return not compare_tensor(name, old, self._values[name], self._tolerance_for(name)).passed

    def first_divergence(self, failed: Sequence[str]) -> Divergence:
        order = graph_order(self._graph, failed, self._inputs)
        position: dict[str, int] = {}
        for number, node in enumerate(order):
            # A Keras layer's name is an Identity off to the side, anywhere in the file.
            is_copy = node.op == "Identity" and node.input
            position[node.name] = (
                position.get(source_node(node.input[0]), -1) if is_copy else number
            )
        order.sort(key=lambda node: position[node.name])
        computing = [node for node in order if node.name in self._live] or order
        last = self._nodes[source_node(failed[0])]
        wrong = next((node for node in computing if self._has_gone_wrong(node)), last)
        # Where it only passed on or amplified a change, the op that was changed is to blame.
        unsettled = self._unsettled(wrong)
        suspects = [node for node in computing if node.name in unsettled]
        is_new = bool(self._old_nodes) and wrong.name not in self._old_nodes
        tried = suspects if is_new else [wrong, *suspects]
        if changed := next((node for node in tried if self._changes(node)), None):
            return _with_change(divergence_at(changed), "; ".join(self._changes(changed)))
        made = origin(wrong.name, self._nodes)
        if self._old_nodes or len(suspects) == 1:
            return divergence_at(made)
        change = "this op, or something between it and the stored tensors before it"
        return _with_change(replace(divergence_at(made), node=wrong.name), change)

    def _has_gone_wrong(self, node: NodeDef) -> bool:
        tensors = self._tensors.get(node.name, ())
        return any(self.is_wrong(name) and not self._is_known(name) for name in tensors)

    def _is_known(self, name: str) -> bool:
        """Whether the old model had these very values, under whatever name."""
        values = self._values.get(name)
        if values is None:
            return name in self._inputs
        old = self._old.get(name)
        if _same(old, values):
            return True
        if _digest(values) not in self._old_digests:
            return False
        if old is None or _digest(old) in self._new_digests:
            return True  # The name is new, or has gone to another node.
        # Under the same name and inputs, or for one number, a match elsewhere is chance.
        return values.size > 1 and not self._has_same_sources(name)

    def _has_same_sources(self, name: str) -> bool:
        node, old = self._nodes[source_node(name)], self._old_nodes.get(source_node(name))
        if old is None or data_inputs(node) != data_inputs(old):
            return not self._old_nodes
        return all(
            _same(self._old.get(edge), self._values[edge])
            for edge in data_inputs(node)
            if edge in self._values and source_node(edge) in self._live
        )

    def _unsettled(self, node: NodeDef) -> set[str]:
        """The node, and those behind it as far as the tensors that are exactly as they were."""

        def moved_sources(name: str) -> list[str]:
            edges = data_inputs(self._nodes[name])
            return [source_node(edge) for edge in edges if not self._is_known(edge)]

        return reachable([node.name], moved_sources)

    def _changes(self, node: NodeDef) -> list[str]:
        changes = []
        if constants := self._changed_constants(node):
            changes.append("the constant " + listed((f"'{name}'" for name in constants), 3))
        if not self._old_nodes or node.op == "Identity":
            return changes
        old = self._old_nodes.get(node.name)
        if old is None:
            return [*changes, "the old graph has no such node"]
        if old.op != node.op:
            return [*changes, f"the op was {old.op}"]
        then, now = attributes(old), attributes(node)
        calls = {key for key in old.attr if old.attr[key].HasField("func")}
        keys = [key for key in then if then[key] != now.get(key) and key not in calls]
        return changes + [f"{key} was {then[key]}" for key in keys]

    def _changed_constants(self, node: NodeDef) -> list[str]:
        """Those that reach the node through other constants alone, as a folded weight does."""
        if node.op == "Const":
            return [node.name]
        edges = [edge for edge in data_inputs(node) if source_node(edge) not in self._live]
        behind = {
            name
            for edge in edges
            if not self._is_known(edge)
            for name in self._unsettled(self._nodes[source_node(edge)])
        }
        comparable = (name for name in sorted(behind) if self._old_nodes or name in self._old)
        return [name for name in comparable if self._nodes[name].op == "Const"]


def _with_change(divergence: Divergence, change: str) -> Divergence:
    return replace(divergence, attributes=(("changed", change), *divergence.attributes))


def _old_model(golden: Fixture) -> tuple[GraphDef | None, Arrays]:
    if golden.graph is None:
        return None, {}
    try:
        graph = tf.compat.v1.GraphDef.FromString(golden.graph)
        refuse_untrusted(graph, all_outputs(golden), golden.inputs)
        return graph, _computed(graph, golden.inputs, list(all_outputs(golden)))
    except (PersistorError, DecodeError):
        return None, {}


def _computed(graph: GraphDef, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
    nodes = nodes_by_name(graph)
    fed = {name: values for name, values in inputs.items() if source_node(name) in nodes}
    return record_intermediates(graph, fed, outputs)[0]


def _same(old: np.ndarray | None, new: np.ndarray) -> bool:
    return old is not None and _digest(old) == _digest(new)


def _digest(values: np.ndarray) -> bytes:
    data = repr(values.tolist()).encode() if values.dtype == STRING else values.tobytes()
    return hashlib.sha256(f"{values.dtype}{values.shape}".encode() + data).digest()
