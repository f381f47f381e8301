"""Fingerprints for the tensors of any model."""

import copy
from collections.abc import Iterable
from typing import Unpack

from persistor.errors import ModelError, did_you_mean
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.nodes import data_inputs, nodes_by_name, output_types, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.graphs.graph_collections import VARIABLE_KEYS, variable_defs
from persistor.graphs.inspected import Kind, ModelLike, Options, Source, reading
from persistor.graphs.summaries import interface_of
from persistor.models.freezing.tables import INITIALISERS
from persistor.tensors import find_name, join_name, split_name


def fingerprints(
    model: ModelLike,
    names: Iterable[str] | None = None,
    *,
    fed: Iterable[str] = (),
    **options: Unpack[Options],
) -> dict[str, Fingerprint]:
    """For each named tensor, a hash of what feeds it and the inputs that it depends on.

    Without `names`, the likely outputs are taken. What lies behind a `fed` tensor does not count.
    """
    with reading(model, options) as source:
        given = interface_of(source)[1] if names is None else _as_list(names)
        if source.path is None:
            graph = source.graph if source.kind is Kind.FROZEN_GRAPH else _with_initialisers(source)
            nodes = nodes_by_name(graph)
            wanted = [_find(name, graph, nodes) for name in given]
            stops = [_find(name, graph, nodes) for name in _as_list(fed)]
        else:
            opened = source.model
            wanted = [opened.find_output(name) for name in given]
            stops = [opened.find_input(name).name for name in _as_list(fed)]
            graph = source.frozen(list(dict.fromkeys(wanted)), stops) if wanted else source.graph
    found = fingerprint_tensors(graph, wanted, stops)
    return {name: found[tensor] for name, tensor in zip(given, wanted, strict=True)}


def _as_list(names: Iterable[str]) -> list[str]:
    """The names in a list, from one name or several. A tensor stands for its name."""
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _find(name: str, graph: GraphDef, nodes: dict[str, NodeDef]) -> str:
    wanted, index = split_name(name)
    node = find_name(wanted, nodes)
    if node is None:
        raise ModelError(f"the graph has no tensor '{name}'.{did_you_mean(wanted, nodes)}")
    types = output_types(nodes[node], graph)
    if index and types is not None and index >= len(types):
        raise ModelError(
            f"the graph has no tensor '{name}': '{node}' has {len(types)} output(s), "
            "counted from 0."
        )
    return join_name(node, index)


def _with_initialisers(source: Source) -> GraphDef:
    """Without weights, a variable counts by its initial value, and a table by what fills it."""
    graph = copy.deepcopy(source.graph)
    nodes = nodes_by_name(graph)
    initial = {
        source_node(variable.variable_name): source_node(variable.initializer_name)
        for key in VARIABLE_KEYS
        for variable in variable_defs(source.meta, key)
    }
    for node in graph.node:
        if node.op.startswith(INITIALISERS) and data_inputs(node):
            initial.setdefault(source_node(node.input[0]), node.name)
    for holder, initialiser in initial.items():
        if holder in nodes and initialiser in nodes:
            nodes[holder].input.append(f"^{initialiser}")
    return graph
