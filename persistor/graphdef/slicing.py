"""Cuts a GraphDef down to what some outputs need."""

from collections.abc import Collection, Container, Iterable, Mapping

from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import (
    called_functions,
    needed_nodes,
    nodes_by_name,
    shape_proto,
    source_node,
)
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import TensorSpec, plain_name, split_name


def unique_name(wanted: str, taken: Container[str]) -> str:
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def unique_scope(wanted: str, nodes: Iterable[NodeDef]) -> str:
    """A first part for new names, with which no name of `nodes` begins."""
    return unique_name(wanted, {node.name.partition("/")[0] for node in nodes})


def placeholder_node(name: str, spec: TensorSpec) -> NodeDef:
    node = NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = tf.as_dtype(spec.dtype).as_datatype_enum
    node.attr["shape"].shape.CopyFrom(shape_proto(spec.shape))
    return node


def has_lost_colocation(node: NodeDef, names: Container[str]) -> bool:
    """Whether a node is colocated with one that is gone, which fails the import."""
    places = node.attr["_class"].list.s if "_class" in node.attr else ()
    return any(
        place.decode(errors="replace").removeprefix("loc:@") not in names for place in places
    )


def graph_of(nodes: Iterable[NodeDef], like: GraphDef) -> GraphDef:
    """A graph of copies of `nodes`, with the versions of `like` and the functions they call."""
    graph = GraphDef()
    graph.versions.CopyFrom(like.versions)
    graph.node.extend(nodes)
    graph.library.function.extend(called_functions(like, graph.node))
    names = {node.name for node in graph.node}
    for node in graph.node:
        if has_lost_colocation(node, names):
            del node.attr["_class"]
    return Graph(graph)


def prune(graph: GraphDef, keep: Iterable[str]) -> GraphDef:
    """The graph without the nodes that the tensors in `keep` do not need, in its own order."""
    needed = {node.name for node in needed_nodes(graph, keep)}
    return graph_of((node for node in graph.node if node.name in needed), graph)


def cut(
    graph: GraphDef, fed: Collection[TensorSpec], outputs: Iterable[str]
) -> tuple[GraphDef, dict[str, str]]:
    """The subgraph from the `fed` tensors to `outputs`, with a Placeholder for each that it uses.

    Also gives each such placeholder's name by its tensor's. The two are the same but for an output
    after a node's first, and for a node that still has to run for its other outputs.
    """
    wanted = [plain_name(name) for name in outputs]
    specs = {spec.name: spec for spec in fed}
    running = {node.name for node in needed_nodes(graph, wanted, specs)}
    nodes = [node for node in graph.node if node.name in running]
    edges = [*wanted, *(edge for node in nodes for edge in node.input)]
    used = {plain_name(edge) for edge in edges}
    used |= {source_node(edge) for edge in edges if edge.startswith("^")} - running
    taken = set(nodes_by_name(graph))
    names: dict[str, str] = {}
    for tensor in (name for name in specs if name in used):
        source, index = split_name(tensor)
        keeps_name = index == 0 and source not in running
        names[tensor] = source if keeps_name else unique_name(f"{source}_{index}", taken)
        taken.add(names[tensor])
    placeholders = [placeholder_node(name, specs[tensor]) for tensor, name in names.items()]
    result = graph_of([*placeholders, *nodes], graph)
    rewire(result, names)
    return result, names


def rewire(graph: GraphDef, replacements: Mapping[str, str]) -> None:
    """Makes every consumer of a tensor take its replacement instead, in place."""
    for node in graph.node:
        for position, edge in enumerate(node.input):
            if plain_name(edge) in replacements:
                node.input[position] = replacements[plain_name(edge)]
