"""Gives the tensors of a graph the names that a fixture knows them by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from persistor.errors import ModelError
from persistor.graphdef.functions import constant_node, copy_of
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PLACEHOLDERS, tensor_spec
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.slicing import placeholder_node, rewire, unique_name
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import join_name, plain_name, split_name

# A `>` separates parts, each of which must begin as a name does.
_LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*(>[A-Za-z0-9.][A-Za-z0-9_./-]*)*")


def legal_name(name: str) -> str:
    """The nearest name that TensorFlow takes for a node."""
    legal = re.sub(r"[^A-Za-z0-9_./>-]|>(?![A-Za-z0-9.])", "_", name)
    return legal if _LEGAL_NAME.fullmatch(legal) else f"x{legal}"


def legal_names(names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """A distinct legal name for each. Those that are legal already have the first claim."""
    wanted = list(names)
    reserved = {name for name in wanted if _LEGAL_NAME.fullmatch(name)}
    used = set(taken)
    chosen = []
    for name in wanted:
        if name not in reserved or name in used:
            name = unique_name(legal_name(name), used | reserved)
        used.add(name)
        chosen.append(name)
    return chosen


def renamed_edge(edge: str, names: Mapping[str, str]) -> str:
    """A node's input in a graph or a function, after nodes took new `names`."""
    mark = "^" if edge.startswith("^") else ""
    node, colon, output = edge.removeprefix("^").partition(":")
    return f"{mark}{names.get(node, node)}{colon}{output}"


def rename_nodes(nodes: Iterable[NodeDef], names: Mapping[str, str]) -> None:
    """Renames nodes, and every reference to them, in place."""
    for node in nodes:
        node.name = names.get(node.name, node.name)
        node.input[:] = [renamed_edge(edge, names) for edge in node.input]
        if "_class" in node.attr:
            places = node.attr["_class"].list.s
            old = [place.decode().removeprefix("loc:@") for place in places]
            places[:] = [f"loc:@{names.get(name, name)}".encode() for name in old]


def expose(graph: GraphDef, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> GraphDef:
    """A copy of the graph in which public names, the keys, find the tensors that they map to.

    An input's name becomes a Placeholder. An output's name may be `x:k`, and is then output k of
    a node `x`. A node that is in the way is renamed; every other name stays.
    """
    exposed = copy_of(graph)
    feeds = {plain_name(public): plain_name(tensor) for public, tensor in inputs.items()}
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for public, tensor in outputs.items():
        if feeds.get(plain_name(public)) != plain_name(tensor):
            groups[split_name(public)[0]][split_name(public)[1]] = plain_name(tensor)
    _refuse_impossible(exposed, feeds, groups)

    nodes = nodes_by_name(exposed)
    taken = {*nodes, *feeds, *groups}
    feeds = {p: t for p, t in feeds.items() if p != t or nodes[t].op not in PLACEHOLDERS}
    groups = {
        name: group
        for name, group in groups.items()
        if any(
            tensor != join_name(name, i) or tensor in feeds.values() for i, tensor in group.items()
        )
    }
    moved = {}
    for name in (name for name in (*feeds, *groups) if name in nodes):
        moved[name] = unique_name(f"{name}_inner", taken)
        taken.add(moved[name])
    rename_nodes(exposed.node, moved)

    fed = {renamed_edge(tensor, moved): public for public, tensor in feeds.items()}
    _add_placeholders(exposed, fed)
    for name, group in groups.items():
        tensors = {index: renamed_edge(tensor, moved) for index, tensor in group.items()}
        sources = {index: fed.get(tensor, tensor) for index, tensor in tensors.items()}
        exposed.node.extend(_output_nodes(exposed, name, sources, taken))
    return Graph(exposed)


def _refuse_impossible(
    graph: GraphDef, feeds: Mapping[str, str], groups: Mapping[str, Mapping[int, str]]
) -> None:
    for name in (*feeds, *groups):
        if not _LEGAL_NAME.fullmatch(name):
            raise ModelError(f"'{name}' cannot name a node. Call it '{legal_name(name)}'.")
        if name in feeds and name in groups:
            raise ModelError(f"'{name}' names both an input and an output. Rename one of them.")
    known = {node.name for node in graph.node}
    for tensor in (*feeds.values(), *(t for group in groups.values() for t in group.values())):
        if split_name(tensor)[0] not in known:
            raise ModelError(f"the graph has no tensor '{tensor}'.")


def _add_placeholders(graph: GraphDef, fed: Mapping[str, str]) -> None:
    nodes = nodes_by_name(graph)
    added = []
    for tensor, public in fed.items():
        name, index = split_name(tensor)
        node = nodes[name]
        spec = tensor_spec(graph, node, index)
        if node.op in PLACEHOLDERS:
            # The old name lives on behind the new one, which takes over any default.
            added.append(copy_of(node))
            added[-1].name = public
            node.CopyFrom(_identity(name, [public], [node.attr["dtype"].type]))
        else:
            added.append(placeholder_node(public, replace(spec, name=public)))
            rewire(graph, {tensor: public})
    graph.node.extend(added)


def _output_nodes(
    graph: GraphDef, name: str, tensors: Mapping[int, str], taken: Collection[str]
) -> list[NodeDef]:
    # Outputs that nobody asked for still need a tensor in their place.
    gap = constant_node(unique_name(f"{name}/unused", taken), [], tf.float32.as_datatype_enum)
    edges = [tensors.get(index, gap.name) for index in range(max(tensors) + 1)]
    wanted = {split_name(edge)[0] for edge in edges}
    sources = {node.name: node for node in (*graph.node, gap) if node.name in wanted}
    types = [_type(graph, sources[split_name(edge)[0]], split_name(edge)[1]) for edge in edges]
    return [*([gap] if gap.name in edges else []), _identity(name, edges, types)]


def _type(graph: GraphDef, node: NodeDef, index: int) -> DataType:
    types = output_types(node, graph) or []
    if index >= len(types):
        raise ModelError(f"the graph has no tensor '{join_name(node.name, index)}' of known type.")
    return types[index].as_datatype_enum


def _identity(name: str, edges: list[str], types: list[DataType]) -> NodeDef:
    node = NodeDef(name=name, op="IdentityN" if edges[1:] else "Identity", input=edges)
    if edges[1:]:
        node.attr["T"].list.type.extend(types)
    else:
        node.attr["T"].type = types[0]
    return node
