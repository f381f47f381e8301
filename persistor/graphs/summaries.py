"""A model at a glance: what goes in, what comes out, and what lies between."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphdef.effects import is_random
from persistor.graphdef.interface import input_specs, likely_outputs
from persistor.graphdef.nodes import op_definition, source_node, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef, SignatureDef
from persistor.graphs.inspected import (
    Kind,
    ModelLike,
    Options,
    Source,
    reading,
)
from persistor.models.forward_pass import predictions
from persistor.models.meta_files import default_signature
from persistor.tensors import TensorSpec, plain_name


@dataclass(frozen=True)
class Summary:
    """Ops inside the functions that the graph calls count too."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    """A signature's or a Keras model's own; for any other graph, the likely ones."""
    signatures: tuple[str, ...]
    op_counts: dict[str, int]
    """The commonest op first."""
    random_ops: dict[str, list[str]]
    """Like the next two: for each such op, the names of its nodes."""
    stateful_ops: dict[str, list[str]]
    unknown_ops: dict[str, list[str]]
    """Those that the installed TensorFlow does not have."""


def summary(model: ModelLike, **options: Unpack[Options]) -> Summary:
    """A model's inputs, likely outputs, op counts, and random, stateful and unknown ops."""
    with reading(model, options) as source:
        inputs, outputs = interface_of(source)
        graph, signatures = source.graph, tuple(_signatures(source))
    nodes = with_function_bodies(graph, graph.node)
    counts = Counter(node.op for node in nodes)
    definitions = {op: op_definition(op, graph) for op in counts}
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


def interface_of(source: Source) -> tuple[Sequence[TensorSpec], list[str]]:
    """The inputs and outputs, by the names that a manifest would use for a path."""
    chosen = _chosen_signatures(source)
    if source.kind is Kind.KERAS or (source.kind is Kind.SAVED_MODEL and len(chosen) == 1):
        try:
            outputs = source.model.own_outputs()
            return source.model.open_inputs(outputs), outputs
        except ModelError:
            # A SavedModel that has lost its weights still has a graph to show.
            if source.kind is Kind.KERAS:
                raise
    graph = source.graph
    tensors = (info.name for s in chosen for _, info in sorted(s.outputs.items()) if info.name)
    if outputs := list(dict.fromkeys(map(plain_name, tensors))):
        return input_specs(graph, outputs), outputs
    if source.meta.HasField("object_graph_def"):
        return [], []  # Without a signature, its graph only saves and restores.
    is_bare = source.kind is Kind.FROZEN_GRAPH
    return _own_inputs(graph), likely_outputs(graph) if is_bare else predictions(source.meta, graph)


def _signatures(source: Source) -> Mapping[str, SignatureDef]:
    found = source.meta.signature_def
    return {name: found[name] for name in sorted(found) if not name.startswith("__saved_model")}


def _chosen_signatures(source: Source) -> list[SignatureDef]:
    signatures, wanted = _signatures(source), source.options.signature
    if wanted is not None and wanted not in signatures:
        raise ModelError(
            f"the model has no signature '{wanted}'."
            f"{did_you_mean(wanted, signatures)} "
            f"Its signatures: {listed(signatures, 30)}."
        )
    name = wanted or default_signature(source.path)
    return [signatures[name]] if name in signatures else list(signatures.values())


def _own_inputs(graph: GraphDef) -> list[TensorSpec]:
    """Every input but the file name of a Saver."""
    restorers = (node for node in graph.node if node.op.startswith("Restore") and node.input)
    sources = {node.name: node.input[0] for node in graph.node if node.input}
    files = {source_node(node.input[0]) for node in restorers}
    files |= {sources[name] for name in files if name in sources}
    return [spec for spec in input_specs(graph) if spec.name not in files]


def _by_op(nodes: Iterable[NodeDef], counts: Callable[[NodeDef], bool]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for node in filter(counts, nodes):
        found[node.op].append(node.name)
    return dict(sorted(found.items()))
