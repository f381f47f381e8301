"""Makes a graph from another one: cuts it, renames its tensors, or lifts its constants.

To *lift* a constant that holds a graph's data is to turn it into an input. A converter would
otherwise compute such a graph in advance, and the runtime would test nothing.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from persistor.errors import ModelError
from persistor.fixtures.stored import is_published_data_node
from persistor.graphdef.graph import SHAPE_OPS, Graph, value_dependents
from persistor.graphdef.interface import PLACEHOLDERS, numpy_dtype, tensor_spec
from persistor.graphdef.nodes import (
    constant_node,
    constant_shape,
    constant_values,
    copy_of,
    data_inputs,
    identity_node,
    placeholder_node,
    source_node,
    unique_name,
)
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import TensorSpec, as_array, join_name, plain_name, split_name

# TensorFlow's rule for node names. A `>` may join several such names.
_LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*(>[A-Za-z0-9.][A-Za-z0-9_./-]*)*")

# An op's first input is usually data, but not if the op gives it one of these names.
_SHAPING = frozenset(
    {"shape", "dims", "size", "input_sizes", "split_dim", "concat_dim", "start", "element_shape"}
    | {"orig_input_shape", "num_elements"}
)
# Later inputs are data only if they have one of these names. The rest are weights and settings.
_OPERANDS = frozenset(
    {"x", "y", "a", "b", "q", "t", "e", "s1", "rhs", "imag", "input", "inputs", "values", "value"}
    | {"data", "diagonal", "updates", "indices", "targets", "labels", "scores", "boxes", "args"}
    | {"out_backprop", "pred", "item", "tensor", "gradients", "features", "flow_in"}
)
_INDEX_TYPES = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)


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


def lift_constants(graph: Graph, outputs: Sequence[str]) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the graph with Placeholders in place of some constants, and the values to feed.

    If an output already depends on an input, its constants are weights and are not lifted. Axes,
    shapes and filters are never lifted, because converters need to know their values.
    """
    nodes = graph.needed(outputs)
    ends = [source_node(name) for name in outputs]
    fed = {node.name for node in nodes if node.op == "Placeholder"}
    live = value_dependents(graph, fed)
    weights = set(graph.upstream((end for end in ends if end in live), _value_sources))
    settings = [source for node in nodes for source in _index_sources(node, graph)]
    shaping = set(graph.upstream(settings, _value_sources))
    # We try each kind of constant in turn, for the outputs that still depend on no input. Arrays
    # come before scalars, because converters recognise patterns by their scalar coefficients.
    kinds: list[Callable[[NodeDef], bool]] = [
        lambda node: (
            node.name not in shaping and (_was_variable(node, graph) or constant_shape(node) != ())
        ),
        lambda node: node.name not in shaping,
        lambda node: _was_variable(node, graph),
    ]
    chosen: set[str] = set()
    for is_of_kind in kinds:
        dead = set(ends) - value_dependents(graph, fed | chosen)
        data = set(graph.upstream(dead, lambda node: _data_sources(node, graph))) - weights
        chosen |= {n for n in data if _can_be_fed(graph.nodes[n]) and is_of_kind(graph.nodes[n])}
    values = {
        node.name: as_array(constant_values(node), node.name)
        for node in nodes
        if node.name in chosen
    }
    replaced = {n: placeholder_node(n, TensorSpec(n, v.dtype, v.shape)) for n, v in values.items()}
    return graph.with_nodes(replaced.get(node.name, node) for node in graph), values


def data_positions(node: NodeDef, graph: Graph) -> list[int]:
    """Returns the positions of the inputs of `node` that are data, not weights or settings."""
    labels = [port.label.partition(":")[0] for port in graph.input_ports(node)]
    if not labels:
        return list(range(len(data_inputs(node))))
    return [
        position
        for position, label in enumerate(labels)
        if label in _OPERANDS or (label == labels[0] and label not in _SHAPING)
    ]


def _value_sources(node: NodeDef) -> list[str]:
    return [] if node.op in SHAPE_OPS else [source_node(edge) for edge in data_inputs(node)]


def _data_sources(node: NodeDef, graph: Graph) -> list[str]:
    positions = data_positions(node, graph)
    return [source_node(edge) for i, edge in enumerate(data_inputs(node)) if i in positions]


def _index_sources(node: NodeDef, graph: Graph) -> list[str]:
    """Returns the nodes that supply the integer settings of `node`, such as an axis or a shape."""
    positions = data_positions(node, graph)
    edges = enumerate(zip(data_inputs(node), graph.input_ports(node), strict=False))
    return [
        source_node(edge)
        for position, (edge, port) in edges
        if position not in positions and port.type in _INDEX_TYPES
    ]


def _can_be_fed(node: NodeDef) -> bool:
    # A constant with a control input belongs to a loop or a branch, where nothing can be fed.
    if node.op != "Const" or node.input:
        return False
    kind = tf.as_dtype(node.attr["dtype"].type)
    return numpy_dtype(kind) is not None and not kind.is_quantized


def _was_variable(node: NodeDef, graph: Graph) -> bool:
    return f"{node.name}/read" in graph.nodes or is_published_data_node(node.name)
