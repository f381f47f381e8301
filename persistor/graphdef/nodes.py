"""Reads a GraphDef without importing it, so that broken and very deep graphs can be read too."""

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import (
    AttrValue,
    DataType,
    FunctionDef,
    GraphDef,
    NameAttrList,
    NodeDef,
    OpDef,
    TensorShapeProto,
    registered_op,
    tf,
)
from persistor.tensors import Shape, plain_name, split_name

MAX_PORTS = 1_000_000
PLUMBING = frozenset({"Const", "Placeholder", "Identity", "NoOp"})


class Port(NamedTuple):
    """One input or output of a node."""

    label: str
    """How a function's body spells it after the node's name, such as `output:0`."""
    type: DataType
    """It is 0 where the node lacks the attribute that gives it."""
    is_ref: bool


# Any other fed node still runs where something has a control dependency on it.
_REPLACED_WHEN_FED = ("Placeholder", "PlaceholderV2")


def nodes_by_name(graph: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph.node}


def source_node(edge: str) -> str:
    """The node behind an entry of `NodeDef.input`: `x`, `x:1` or `^x`."""
    return split_name(edge.removeprefix("^"))[0]


def source_in_body(edge: str) -> str:
    """The node behind an edge that may be spelt as in a function's body: `x:output:1`."""
    return edge.removeprefix("^").partition(":")[0]


def data_inputs(node: NodeDef) -> list[str]:
    return [plain_name(edge) for edge in node.input if not edge.startswith("^")]


def control_inputs(node: NodeDef) -> list[str]:
    return [edge for edge in node.input if edge.startswith("^")]


def needed_nodes(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The nodes that run to compute `outputs`, each after its inputs (a loop's back edge aside).

    The walk stops at the `fed` tensors, whose own nodes are left out unless they run as well.
    """
    from persistor.graphdef.graph import post_order

    nodes = nodes_by_name(graph)
    stops = {plain_name(name) for name in fed}

    def sources(edges: Iterable[str]) -> Iterator[str]:
        for edge in edges:
            name = source_node(edge)
            if name not in nodes:
                raise ModelError(f"the graph refers to a node '{name}' that it does not have.")
            is_fed_placeholder = name in stops and nodes[name].op in _REPLACED_WHEN_FED
            if plain_name(edge) not in stops and not is_fed_placeholder:
                yield name

    ordered = post_order(sources(outputs), lambda name: sources(nodes[name].input))
    return [nodes[name] for name in ordered]


def functions_by_name(graph: GraphDef) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in graph.library.function}


def function_attributes(node: NodeDef) -> list[NameAttrList]:
    """The references to functions among the attributes of a call, a branch or a loop."""
    references: list[NameAttrList] = []
    for key in sorted(node.attr):
        value = node.attr[key]
        references += [value.func] if value.HasField("func") else value.list.func
    return [reference for reference in references if reference.name]


def callees(node: NodeDef) -> list[str]:
    """The names by which a node may call functions: its op's, and those in its attributes."""
    return [node.op, *(reference.name for reference in function_attributes(node))]


def called_functions(graph: GraphDef, nodes: Iterable[NodeDef]) -> list[FunctionDef]:
    """The functions of the graph's library that `nodes` call, at any depth."""
    from persistor.graphdef.graph import reachable

    library = functions_by_name(graph)
    if not library:
        return []

    def called_by(callers: Iterable[NodeDef]) -> set[str]:
        return {name for node in callers for name in callees(node) if name in library}

    called = reachable(called_by(nodes), lambda name: called_by(library[name].node_def))
    return [library[name] for name in sorted(called)]


def all_nodes(graph: GraphDef) -> list[NodeDef]:
    """The graph's nodes, and those of every function in its library."""
    return [*graph.node, *(n for function in graph.library.function for n in function.node_def)]


def with_function_bodies(graph: GraphDef, nodes: Collection[NodeDef]) -> list[NodeDef]:
    """`nodes`, and the nodes inside every function that they call."""
    bodies = (function.node_def for function in called_functions(graph, nodes))
    return [*nodes, *(node for body in bodies for node in body)]


def op_types(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> tuple[str, ...]:
    """The types of the ops that compute `outputs`, less those that only hand values on."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))
    return tuple(sorted({node.op for node in nodes} - PLUMBING))


def op_definition(op: str, graph: GraphDef | None = None) -> OpDef | None:
    """The definition of a registered op or of a function in the graph; None for an unknown op."""
    definition = registered_op(op)
    if definition is None and graph is not None:
        signatures = (function.signature for function in graph.library.function)
        return next((signature for signature in signatures if signature.name == op), None)
    return definition


def is_stateful(op: str, graph: GraphDef | None = None) -> bool:
    definition = op_definition(op, graph)
    return definition is not None and definition.is_stateful


def declared_attributes(op: str) -> Iterable[OpDef.AttrDef]:
    definition = op_definition(op)
    return definition.attr if definition else ()


def attribute(node: NodeDef, name: str, graph: GraphDef | None = None) -> AttrValue:
    """The attribute that a node has or its op gives by default; an empty one where neither does."""
    if name in node.attr:
        return node.attr[name]
    definition = op_definition(node.op, graph)
    defaults = (a.default_value for a in (definition.attr if definition else ()) if a.name == name)
    return next(defaults, AttrValue())


def shape_of(proto: TensorShapeProto) -> Shape | None:
    if proto.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def shape_proto(shape: Shape | None) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    sizes = (-1 if size is None else size for size in shape)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in sizes])


def constant_shape(constant: NodeDef) -> tuple[int, ...]:
    return tuple(dim.size for dim in constant.attr["value"].tensor.tensor_shape.dim)


def input_ports(node: NodeDef, graph: GraphDef | None = None) -> list[Port]:
    """A node's data inputs as its op declares them; none for an unknown op."""
    definition = op_definition(node.op, graph)
    return _ports(node, definition.input_arg, graph) if definition else []


def output_ports(node: NodeDef, graph: GraphDef | None = None) -> list[Port]:
    definition = op_definition(node.op, graph)
    return _ports(node, definition.output_arg, graph) if definition else []


def output_types(node: NodeDef, graph: GraphDef | None = None) -> list[tf.DType] | None:
    """The type of each output of a node; None for an unknown op."""
    definition = op_definition(node.op, graph)
    if definition is None:
        return None
    types = [kind for output in definition.output_arg for kind in _types(node, output, graph)]
    return [_base_type(kind) for kind in types] if all(types) else None


@functools.cache
def _base_type(kind: int) -> tf.DType:
    return tf.as_dtype(kind).base_dtype


def _ports(node: NodeDef, arguments: Iterable[OpDef.ArgDef], graph: GraphDef | None) -> list[Port]:
    return [
        Port(f"{argument.name}:{position}", kind, argument.is_ref)
        for argument in arguments
        for position, kind in enumerate(_types(node, argument, graph))
    ]


def _types(node: NodeDef, argument: OpDef.ArgDef, graph: GraphDef | None) -> list[DataType]:
    """The type of each tensor that an op's argument stands for."""
    if argument.type_list_attr:
        return list(attribute(node, argument.type_list_attr, graph).list.type)
    count = attribute(node, argument.number_attr, graph).i if argument.number_attr else 1
    if count > MAX_PORTS:
        raise ModelError(
            f"node '{node.name}' claims {count:,} tensors, and the limit is {MAX_PORTS:,}. "
            "The graph is damaged: export it again."
        )
    return [argument.type or attribute(node, argument.type_attr, graph).type] * count
