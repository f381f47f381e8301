"""Summarises a model's inputs, outputs and ops, and fingerprints its tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphdef.effects import is_random
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.interface import input_specs, likely_outputs
from persistor.graphdef.nodes import data_inputs, source_node
from persistor.graphdef.tensorflow import NodeDef, SignatureDef
from persistor.graphs.contents import VARIABLE_KEYS
from persistor.graphs.inspected import (
    InspectedModel,
    ModelKeywords,
    ModelKind,
    ModelLike,
    inspecting,
)
from persistor.models.forward_pass import predictions
from persistor.models.freezing import INITIALISERS
from persistor.models.saved_files import collected_variables, default_signature, signature_names
from persistor.tensors import TensorSpec, find_name, join_name, plain_name, split_name


@dataclass(frozen=True)
class Summary:
    """An overview of a model. It includes the ops inside the functions that the graph calls."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    """The output names that the signature or Keras model declares; a guess for any other graph."""
    signatures: tuple[str, ...]
    op_counts: dict[str, int]
    """The number of nodes of each op type, the most common first."""
    random_ops: dict[str, list[str]]
    """The names of the nodes that draw random numbers, by op type."""
    stateful_ops: dict[str, list[str]]
    unknown_ops: dict[str, list[str]]
    """The names of the nodes whose op the installed TensorFlow does not have, by op type."""


def summary(model: ModelLike, **options: Unpack[ModelKeywords]) -> Summary:
    """Returns a model's inputs, likely outputs, op counts, and random, stateful and unknown ops."""
    with inspecting(model, options) as inspected:
        inputs, outputs = _interface_of(inspected)
        graph, signatures = inspected.graph, tuple(_signatures(inspected))
    nodes = graph.with_function_bodies(graph.proto.node)
    counts = Counter(node.op for node in nodes)
    definitions = {op: graph.op_definition(op) for op in counts}
    stateful = {op for op, found in definitions.items() if found and found.is_stateful}
    return Summary(
        tuple(inputs),
        tuple(outputs),
        signatures,
        op_counts=dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        random_ops=_by_op(nodes, is_random),
        stateful_ops=_by_op(nodes, lambda node: node.op in stateful),
        unknown_ops=_by_op(nodes, lambda node: definitions[node.op] is None),
    )


def _interface_of(inspected: InspectedModel) -> tuple[Sequence[TensorSpec], list[str]]:
    """Returns the model's input specs and output names, as a manifest would name them."""
    chosen = _chosen_signatures(inspected)
    if inspected.kind is ModelKind.KERAS or (
        inspected.kind is ModelKind.SAVED_MODEL and len(chosen) == 1
    ):
        try:
            outputs = inspected.model.own_outputs()
            return inspected.model.open_inputs(outputs), outputs
        except ModelError:
            # If the weights of a SavedModel are missing, we can still show its graph.
            if inspected.kind is ModelKind.KERAS:
                raise
    graph = inspected.graph
    tensors = (info.name for s in chosen for _, info in sorted(s.outputs.items()) if info.name)
    if outputs := list(dict.fromkeys(map(plain_name, tensors))):
        return input_specs(graph, outputs), outputs
    if inspected.meta.HasField("object_graph_def"):
        return [], []  # Without a signature, its graph only saves and restores.
    if inspected.kind is ModelKind.FROZEN_GRAPH:
        return _own_inputs(graph), likely_outputs(graph)
    return _own_inputs(graph), predictions(inspected.meta, graph)


def _signatures(inspected: InspectedModel) -> Mapping[str, SignatureDef]:
    found = inspected.meta.signature_def
    return {name: found[name] for name in signature_names(inspected.meta)}


def _chosen_signatures(inspected: InspectedModel) -> list[SignatureDef]:
    signatures, wanted = _signatures(inspected), inspected.options.signature
    if wanted is not None and wanted not in signatures:
        raise ModelError(
            f"the model has no signature '{wanted}'.{did_you_mean(wanted, signatures)} The model's "
            f"signatures: {listed(signatures, 30)}."
        )
    name = wanted or default_signature(inspected.path)
    return [signatures[name]] if name in signatures else list(signatures.values())


def _own_inputs(graph: Graph) -> list[TensorSpec]:
    """Returns every input except the one for the file name of a Saver."""
    restorers = (node for node in graph if node.op.startswith("Restore") and node.input)
    sources = {node.name: node.input[0] for node in graph if node.input}
    files = {source_node(node.input[0]) for node in restorers}
    files |= {sources[name] for name in files if name in sources}
    return [spec for spec in input_specs(graph) if spec.name not in files]


def _by_op(nodes: Iterable[NodeDef], counts: Callable[[NodeDef], bool]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for node in filter(counts, nodes):
        found[node.op].append(node.name)
    return dict(sorted(found.items()))


def fingerprints(
    model: ModelLike,
    names: Iterable[str] | None = None,
    *,
    fed: Iterable[str] = (),
    **options: Unpack[ModelKeywords],
) -> dict[str, Fingerprint]:
    """Returns a hash of the computation of each named tensor, and the inputs that it depends on.

    `names` defaults to the model's likely outputs. Nodes before a `fed` tensor are not hashed.
    """
    with inspecting(model, options) as inspected:
        given = _interface_of(inspected)[1] if names is None else _as_list(names)
        if inspected.path is None:
            is_frozen = inspected.kind is ModelKind.FROZEN_GRAPH
            graph = inspected.graph if is_frozen else _with_initialisers(inspected)
            wanted = [_find(name, graph) for name in given]
            stops = [_find(name, graph) for name in _as_list(fed)]
        else:
            opened = inspected.model
            wanted = [opened.find_output(name) for name in given]
            stops = [opened.find_input(name).name for name in _as_list(fed)]
            unique = list(dict.fromkeys(wanted))
            graph = inspected.frozen(unique, stops) if wanted else inspected.graph
    found = fingerprint_tensors(graph, wanted, stops)
    return {name: found[tensor] for name, tensor in zip(given, wanted, strict=True)}


def _as_list(names: Iterable[str]) -> list[str]:
    """Returns a list of names, given one name, several names, or tensors."""
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _find(name: str, graph: Graph) -> str:
    nodes = graph.nodes
    wanted, index = split_name(name)
    node = find_name(wanted, nodes)
    if node is None:
        raise ModelError(f"the graph has no tensor '{name}'.{did_you_mean(wanted, nodes)}")
    types = graph.output_types(nodes[node])
    if index and types is not None and index >= len(types):
        raise ModelError(
            f"the graph has no tensor '{name}': '{node}' has {len(types)} output(s), counted from "
            "0. Use a lower number after the colon."
        )
    return join_name(node, index)


def _with_initialisers(inspected: InspectedModel) -> Graph:
    """Returns the graph with each variable and table depending on its initialiser.

    The weights are not available here, so the fingerprint covers the initial values instead.
    """
    proto = inspected.graph.copy()
    nodes = NodeIndex(proto.node).nodes
    initial = {
        source_node(variable.variable_name): source_node(variable.initializer_name)
        for key in VARIABLE_KEYS
        for variable in collected_variables(inspected.meta, key)
    }
    for node in proto.node:
        if node.op.startswith(INITIALISERS) and data_inputs(node):
            initial.setdefault(source_node(node.input[0]), node.name)
    for holder, initialiser in initial.items():
        if holder in nodes and initialiser in nodes:
            nodes[holder].input.append(f"^{initialiser}")
    return Graph(proto)
