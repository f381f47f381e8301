"""Drops nodes that never run. TensorFlow checks and places those too, and fails on them."""

import contextlib
from collections.abc import Collection

from persistor.errors import ModelError
from persistor.graphdef.interface import tensor_spec
from persistor.graphdef.nodes import needed_nodes, nodes_by_name
from persistor.graphdef.slicing import graph_of, placeholder_node, prune, unique_scope
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.tensors import plain_name, split_name

DESCRIPTION = "unneeded-nodes: dropped nodes that the outputs do not need"


def without_unneeded(
    graph: GraphDef, keep: Collection[str], fed: Collection[str]
) -> GraphDef | None:
    """A smaller graph, or None. What leads to a fed tensor goes last: a later run may need it."""
    with contextlib.suppress(ModelError):  # What is missing may lie behind a fed tensor.
        pruned = prune(graph, keep)
        if _size(pruned) != _size(graph):
            return pruned
    part = _running_part(graph, keep, fed)
    return None if _ops(part) == _ops(graph) else part


def _running_part(graph: GraphDef, keep: Collection[str], fed: Collection[str]) -> GraphDef:
    """What computes `keep`, in the graph's order, with placeholders for the `fed` tensors."""
    running = {node.name for node in needed_nodes(graph, keep, fed)}
    known = nodes_by_name(graph)
    fed_outputs: dict[str, list[int]] = {}
    for name, index in map(split_name, map(plain_name, fed)):
        if name in known and name not in running:
            fed_outputs.setdefault(name, []).append(index)
    scope = unique_scope("fed", graph.node)
    nodes = []
    for node in graph.node:
        if node.name in running or (node.name in fed_outputs and node.op == "Placeholder"):
            nodes.append(node)
        elif node.name in fed_outputs:
            nodes += _stand_in(graph, node, fed_outputs[node.name], scope)
    return graph_of(nodes, graph)


def _stand_in(graph: GraphDef, node: NodeDef, indices: list[int], scope: str) -> list[NodeDef]:
    if indices == [0]:
        return [placeholder_node(node.name, tensor_spec(graph, node))]
    # A Placeholder has one output, so an IdentityN gives the later ones their numbers.
    specs = {index: tensor_spec(graph, node, index) for index in indices}
    sources = [
        placeholder_node(f"{scope}/{node.name}/{index}", specs.get(index, specs[indices[0]]))
        for index in range(max(indices) + 1)
    ]
    joined = NodeDef(name=node.name, op="IdentityN", input=[s.name for s in sources])
    joined.attr["T"].list.type.extend(source.attr["dtype"].type for source in sources)
    return [*sources, joined]


def _size(graph: GraphDef) -> tuple[int, int]:
    return len(graph.node), len(graph.library.function)


def _ops(graph: GraphDef) -> list[str]:
    return sorted(node.op for node in graph.node)
