"""Makes a graph from another one: cuts it at some tensors, or gives its tensors new names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PLACEHOLDERS, tensor_spec
from persistor.graphdef.nodes import (
    constant_node,
    copy_of,
    identity_node,
    placeholder_node,
    source_node,
    unique_name,
)
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import TensorSpec, join_name, plain_name, split_name

# TensorFlow's rule for node names. A `>` may join several such names.
_LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*(>[A-Za-z0-9.][A-Za-z0-9_./-]*)*")


def cut(
    graph: Graph, fed: Collection[TensorSpec], outputs: Iterable[str]
) -> tuple[Graph, dict[str, str]]:
    """Returns the subgraph from the `fed` tensors to `outputs`, and its placeholders' names.

    Each fed tensor that the subgraph uses becomes a Placeholder. The dict maps the tensor's name to
    the placeholder's name. They differ only if the tensor is not the first output of its node, or
    if that node must still run for its other outputs.
    """
    wanted = [plain_name(name) for name in outputs]
    specs = {spec.name: spec for spec in fed}
    running = {node.name for node in graph.needed(wanted, specs)}
    nodes = [node for node in graph if node.name in running]
    edges = [*wanted, *(edge for node in nodes for edge in node.input)]
    used = {plain_name(edge) for edge in edges}
    used |= {source_node(edge) for edge in edges if edge.startswith("^")} - running
    taken = set(graph.nodes)
    names: dict[str, str] = {}
    for tensor in (name for name in specs if name in used):
        source, index = split_name(tensor)
        keeps_name = index == 0 and source not in running
        names[tensor] = source if keeps_name else unique_name(f"{source}_{index}", taken)
        taken.add(names[tensor])
    placeholders = [placeholder_node(name, specs[tensor]) for tensor, name in names.items()]
    proto = graph.with_nodes([*placeholders, *nodes]).proto
    rewire(proto, names)
    return Graph(proto), names


def placeholders_for(name: str, specs: Mapping[str, TensorSpec]) -> list[NodeDef]:
    """Returns the nodes that replace the node `name`, so that each of its outputs can be fed.

    Each item of `specs` becomes a Placeholder. An IdentityN called `name` joins them, for `name:1`.
    """
    parts = [placeholder_node(part, spec) for part, spec in specs.items()]
    joined = identity_node(name, list(specs), [part.attr["dtype"].type for part in parts])
    joined.attr["_output_shapes"].list.shape.extend(part.attr["shape"].shape for part in parts)
    return [*parts, joined]


def rewire(proto: GraphDef, replacements: Mapping[str, str]) -> None:
    """Edits `proto` so that nodes which read a key of `replacements` read its value instead."""
    for node in proto.node:
        for position, edge in enumerate(node.input):
            if plain_name(edge) in replacements:
                node.input[position] = replacements[plain_name(edge)]


def legal_name(name: str) -> str:
    """Returns the closest name that TensorFlow accepts for a node."""
    legal = re.sub(r"[^A-Za-z0-9_./>-]|>(?![A-Za-z0-9.])", "_", name)
    return legal if _LEGAL_NAME.fullmatch(legal) else f"x{legal}"


def legal_names(names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """Returns a unique legal node name for each name. A legal name is kept if it is free."""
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
    """Returns an input such as `x:1` or `^x`, with `x` replaced by `names[x]` if there is one."""
    mark = "^" if edge.startswith("^") else ""
    node, colon, output = edge.removeprefix("^").partition(":")
    return f"{mark}{names.get(node, node)}{colon}{output}"


def rename_nodes(nodes: Iterable[NodeDef], names: Mapping[str, str]) -> None:
    """Renames `nodes` in place, and updates their inputs. `names` maps old names to new ones."""
    for node in nodes:
        node.name = names.get(node.name, node.name)
        node.input[:] = [renamed_edge(edge, names) for edge in node.input]
        if "_class" in node.attr:
            places = node.attr["_class"].list.s
            old = [place.decode().removeprefix("loc:@") for place in places]
            places[:] = [f"loc:@{names.get(name, name)}".encode() for name in old]


def with_public_names(graph: Graph, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Graph:
    """Returns a copy of the graph in which tensors can also be found under public names.

    `inputs` and `outputs` map each public name to a tensor of the graph. An input's name becomes a
    Placeholder. An output's name may be `x:k`, which makes it output k of a node `x`. A node that
    already has one of these names is renamed to `NAME_inner`. All other nodes keep their names.
    """
    exposed = graph.copy()
    feeds = {plain_name(public): plain_name(tensor) for public, tensor in inputs.items()}
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for public, tensor in outputs.items():
        if feeds.get(plain_name(public)) != plain_name(tensor):
            groups[split_name(public)[0]][split_name(public)[1]] = plain_name(tensor)
    _check_names(graph, feeds, groups)

    nodes = graph.nodes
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
    with_inputs = Graph(exposed)
    for name, group in groups.items():
        tensors = {index: renamed_edge(tensor, moved) for index, tensor in group.items()}
        sources = {index: fed.get(tensor, tensor) for index, tensor in tensors.items()}
        exposed.node.extend(_output_nodes(with_inputs, name, sources, taken))
    return Graph(exposed)


def _check_names(
    graph: Graph, feeds: Mapping[str, str], groups: Mapping[str, Mapping[int, str]]
) -> None:
    for name in (*feeds, *groups):
        if not _LEGAL_NAME.fullmatch(name):
            raise ModelError(f"'{name}' is not a legal node name. Call it '{legal_name(name)}'.")
        if name in feeds and name in groups:
            raise ModelError(
                f"'{name}' is the name of both an input and an output. Rename one of them."
            )
    for tensor in (*feeds.values(), *(t for group in groups.values() for t in group.values())):
        if split_name(tensor)[0] not in graph.nodes:
            raise ModelError(
                f"the graph has no tensor '{tensor}'. Check the name with `persistor inspect`."
            )


def _add_placeholders(proto: GraphDef, fed: Mapping[str, str]) -> None:
    graph = Graph(proto)
    added = []
    for tensor, public in fed.items():
        name, index = split_name(tensor)
        node = graph.nodes[name]
        spec = tensor_spec(graph, node, index)
        if node.op in PLACEHOLDERS:
            # The new placeholder takes over any default, and the old one becomes its Identity.
            added.append(copy_of(node))
            added[-1].name = public
            node.CopyFrom(identity_node(name, [public], [node.attr["dtype"].type]))
        else:
            added.append(placeholder_node(public, replace(spec, name=public)))
            rewire(proto, {tensor: public})
    proto.node.extend(added)


def _output_nodes(
    graph: Graph, name: str, tensors: Mapping[int, str], taken: Collection[str]
) -> list[NodeDef]:
    """Returns the nodes that make `tensors[k]` available as output k of a node called `name`."""
    # An IdentityN has no gaps, so an empty constant fills each output that was not asked for.
    gap = constant_node(unique_name(f"{name}/unused", taken), [], tf.float32.as_datatype_enum)
    edges = [tensors.get(index, gap.name) for index in range(max(tensors) + 1)]
    types = []
    for edge in edges:
        source = gap if edge == gap.name else graph.producer(edge)
        known, index = graph.output_types(source) or [], split_name(edge)[1]
        if index >= len(known):
            raise ModelError(
                f"the graph has no tensor '{edge}' of known type: either the node has no such "
                "output, or TensorFlow does not know the node's op. Check the number after the "
                "colon, or choose another tensor."
            )
        types.append(DataType(known[index].as_datatype_enum))
    return [*([gap] if gap.name in edges else []), identity_node(name, edges, types)]
