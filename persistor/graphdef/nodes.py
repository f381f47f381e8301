"""Reads and makes single nodes: their edges, attributes, dtypes and shapes.

An *edge* is an entry of `NodeDef.input`: `x`, `x:1`, or the control input `^x`. Inside a function
it is written `x:output:1`. A *port* is one input or output that a node's op declares. Where
`functions` is given, an op may also be the name of one of those functions.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import (
    AttrValue,
    DataType,
    FunctionDef,
    NameAttrList,
    NodeDef,
    OpDef,
    TensorShapeProto,
    registered_op,
    tf,
)
from persistor.tensors import Shape, TensorSpec, plain_name, split_name

Proto = TypeVar("Proto", bound=Message)
Functions = Mapping[str, FunctionDef]

MAX_PORTS = 1_000_000
TRIVIAL_OPS = frozenset({"Const", "Placeholder", "Identity", "NoOp"})
"""Ops that compute nothing: they only hold a value or pass it on."""


class OpPort(NamedTuple):
    """One input or output of a node, as its op declares it."""

    label: str
    """The name that follows the node's name in an edge inside a function, such as `output:0`."""
    type: DataType
    """The dtype, or 0 if the node lacks the attribute that gives the dtype."""
    is_ref: bool


def source_node(edge: str) -> str:
    """Returns the name of the node that an edge comes from: `x` for `x`, `x:1` and `^x`."""
    return split_name(edge.removeprefix("^"))[0]


def source_in_body(edge: str) -> str:
    """Returns the node name in an input, even in a function's form: `x` for `x:output:1`."""
    return edge.removeprefix("^").partition(":")[0]


def data_inputs(node: NodeDef) -> list[str]:
    return [plain_name(edge) for edge in node.input if not edge.startswith("^")]


def control_inputs(node: NodeDef) -> list[str]:
    return [edge for edge in node.input if edge.startswith("^")]


def function_attributes(node: NodeDef) -> list[NameAttrList]:
    """Returns the attributes by which a call, a branch or a loop refers to its functions."""
    references: list[NameAttrList] = []
    for key in sorted(node.attr):
        value = node.attr[key]
        references += [value.func] if value.HasField("func") else value.list.func
    return [reference for reference in references if reference.name]


def callees(node: NodeDef) -> list[str]:
    """Returns the names of the functions that a node may call: its op, and those in attributes."""
    return [node.op, *(reference.name for reference in function_attributes(node))]


def op_definition(op: str, functions: Functions | None = None) -> OpDef | None:
    """Returns the definition of a registered op or of a function; None for an unknown op."""
    definition = registered_op(op)
    if definition is None and functions and op in functions:
        return functions[op].signature
    return definition


def is_stateful(op: str, functions: Functions | None = None) -> bool:
    definition = op_definition(op, functions)
    return definition is not None and definition.is_stateful


def declared_attributes(op: str) -> Iterable[OpDef.AttrDef]:
    definition = op_definition(op)
    return definition.attr if definition else ()


def attribute(node: NodeDef, name: str, functions: Functions | None = None) -> AttrValue:
    """Returns a node's attribute, or else its op's default, or else an empty value."""
    if name in node.attr:
        return node.attr[name]
    definition = op_definition(node.op, functions)
    defaults = (a.default_value for a in (definition.attr if definition else ()) if a.name == name)
    return next(defaults, AttrValue())


def constant_values(constant: NodeDef) -> np.ndarray:
    return np.asarray(tf.make_ndarray(constant.attr["value"].tensor))


def shape_of(proto: TensorShapeProto) -> Shape | None:
    """Converts a TensorShapeProto to a tuple. An unknown rank or an unknown size becomes None."""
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


def input_ports(node: NodeDef, functions: Functions | None = None) -> list[OpPort]:
    """Returns the data inputs that the node's op declares, or an empty list for an unknown op."""
    definition = op_definition(node.op, functions)
    return _ports(node, definition.input_arg, functions) if definition else []


def output_ports(node: NodeDef, functions: Functions | None = None) -> list[OpPort]:
    definition = op_definition(node.op, functions)
    return _ports(node, definition.output_arg, functions) if definition else []


def output_types(node: NodeDef, functions: Functions | None = None) -> list[tf.DType] | None:
    """Returns the dtype of each output of a node; None for an unknown op."""
    definition = op_definition(node.op, functions)
    if definition is None:
        return None
    types = [kind for output in definition.output_arg for kind in _types(node, output, functions)]
    return [_base_type(kind) for kind in types] if all(types) else None


@functools.cache
def _base_type(kind: int) -> tf.DType:
    base: tf.DType = tf.as_dtype(kind).base_dtype
    return base


def _ports(
    node: NodeDef, arguments: Iterable[OpDef.ArgDef], functions: Functions | None
) -> list[OpPort]:
    return [
        OpPort(f"{argument.name}:{position}", kind, argument.is_ref)
        for argument in arguments
        for position, kind in enumerate(_types(node, argument, functions))
    ]


def _types(node: NodeDef, argument: OpDef.ArgDef, functions: Functions | None) -> list[DataType]:
    """Returns the dtype of each tensor in one argument of an op, which may be a list."""
    if argument.type_list_attr:
        return list(attribute(node, argument.type_list_attr, functions).list.type)
    count = attribute(node, argument.number_attr, functions).i if argument.number_attr else 1
    if count > MAX_PORTS:
        raise ModelError(
            f"node '{node.name}' claims {count:,} tensors, and the limit is {MAX_PORTS:,}. "
            "The graph is damaged: export it again."
        )
    return [argument.type or attribute(node, argument.type_attr, functions).type] * count


def copy_of(proto: Proto) -> Proto:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def make_node(name: str, op: str, inputs: Iterable[str] = (), **types: int) -> NodeDef:
    """Makes a node. Each keyword argument sets an attribute that holds a dtype."""
    node = NodeDef(name=name, op=op, input=inputs)
    for key, kind in types.items():
        node.attr[key].type = DataType(kind)
    return node


def constant_node(name: str, value: object, kind: int, after: Iterable[str] = ()) -> NodeDef:
    """Makes a Const node of the dtype `kind`, with the control inputs `after`."""
    node = make_node(name, "Const", after, dtype=kind)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.as_dtype(kind)))
    return node


def identity_node(name: str, edges: Sequence[str], types: Sequence[DataType]) -> NodeDef:
    """Makes a node whose output k is `edges[k]`: an Identity for one edge, or else an IdentityN."""
    if len(edges) == 1:
        return make_node(name, "Identity", edges, T=types[0])
    node = make_node(name, "IdentityN", edges)
    node.attr["T"].list.type.extend(types)
    return node


def placeholder_node(name: str, spec: TensorSpec) -> NodeDef:
    node = NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = tf.as_dtype(spec.dtype).as_datatype_enum
    node.attr["shape"].shape.CopyFrom(shape_proto(spec.shape))
    return node


def unique_name(wanted: str, taken: Container[str]) -> str:
    """Returns `wanted`, with `_1`, `_2` and so on added if that name is taken."""
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def unique_scope(wanted: str, nodes: Iterable[NodeDef]) -> str:
    """Returns a prefix for new node names that none of `nodes` has as its top scope."""
    return unique_name(wanted, {node.name.partition("/")[0] for node in nodes})
