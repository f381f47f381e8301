"""Writes a case's nodes as a GraphDef. It loads TensorFlow."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from persistor.graphdef.tensorflow import (
    AttrValue,
    GraphDef,
    NodeDef,
    TensorProto,
    TensorShapeProto,
    tf,
)
from persistor.suite.wiring import Attribute, Wire, WiredNode, Wiring, signature

# TensorFlow 2.10's GraphDef version. It is fixed so that a graph's bytes never change.
_PRODUCER = 1205
# Older importers fail on these attributes even at their default values.
_RECENT_ATTRIBUTES = frozenset(
    {
        "bad_indices_policy",
        "grad_a",
        "grad_b",
        "grad_x",
        "grad_y",
        "resize_if_index_out_of_bounds",
        "sparse_gradient",
    }
)
_FIELDS = {"int": "i", "float": "f", "bool": "b", "string": "s", "type": "type"}

ArrayOf = Callable[[WiredNode], np.ndarray]


def graph_def(wiring: Wiring, array_of: ArrayOf, leave_out_defaults: bool = False) -> GraphDef:
    graph = GraphDef()
    for node in wiring.nodes:
        inputs = [wire.name for wire in node.inputs]
        _write_node(graph.node.add(), node, inputs, array_of, leave_out_defaults)
    _write_functions(graph, wiring, array_of)
    removals = filter(None, (signature(node.op).removed_in for node in wiring.nodes))
    graph.versions.producer = min(removals, default=_PRODUCER + 1) - 1
    return graph


def _write_functions(graph: GraphDef, wiring: Wiring, array_of: ArrayOf) -> None:
    for name, body in wiring.functions.items():
        function = graph.library.function.add()
        function.signature.name = name
        for argument in body.arguments:
            function.signature.input_arg.add(name=argument.node, type=_enum(argument.dtype))
        for number, result in enumerate(body.results):
            function.signature.output_arg.add(name=f"result_{number}", type=_enum(result.dtype))
            function.ret[f"result_{number}"] = _in_function(result)
        for node in body.nodes:
            inputs = [_in_function(wire) for wire in node.inputs]
            _write_node(function.node_def.add(), node, inputs, array_of, leave_out_defaults=False)
        _write_functions(graph, body, array_of)


def _in_function(wire: Wire) -> str:
    return f"{wire.node}:{wire.port}" if wire.port else wire.node


def _write_node(
    proto: NodeDef, node: WiredNode, inputs: list[str], array_of: ArrayOf, leave_out_defaults: bool
) -> None:
    op = signature(node.op)
    proto.name, proto.op = node.name, node.op
    proto.input.extend([*inputs, *(f"^{name}" for name in node.after)])
    for name, value in node.attributes.items():
        kind = op.attributes[name]
        is_default = name in op.defaults and op.defaults[name] == value
        is_optional = name in _RECENT_ATTRIBUTES or (leave_out_defaults and kind != "type")
        if not (is_default and is_optional):
            _write_attribute(proto.attr[name], kind, value)
    if node.op == "Const":
        encode = _as_list if node.values and node.values.is_listed else tf.make_tensor_proto
        proto.attr["value"].tensor.CopyFrom(encode(array_of(node)))


def _as_list(array: np.ndarray) -> TensorProto:
    """Encodes `array` without its trailing repeats, which TensorFlow restores on loading."""
    flat = array.ravel()
    count = np.flatnonzero(flat != flat[-1]).max(initial=-1) + 2
    tensor: TensorProto = tf.make_tensor_proto(flat[:count], shape=array.shape)
    if flat.any():
        return tensor
    return TensorProto(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)


def _write_attribute(proto: AttrValue, kind: str, value: Attribute) -> None:
    if kind == "func":
        proto.func.name = _text(value)
    elif kind == "shape":
        proto.shape.CopyFrom(_shape(value))
    elif kind == "list(shape)":
        proto.list.SetInParent()
        proto.list.shape.extend(map(_shape, _items(value)))
    elif kind.startswith("list("):
        item_kind = kind.removeprefix("list(").removesuffix(")")
        proto.list.SetInParent()
        items = (_item(item_kind, item) for item in _items(value))
        getattr(proto.list, _FIELDS[item_kind]).extend(items)
    else:
        setattr(proto, _FIELDS[kind], _item(kind, value))


def _item(kind: str, value: Attribute) -> Attribute | bytes:
    if kind == "type":
        return _enum(_text(value))
    return _text(value).encode() if kind == "string" else value


def _shape(value: Attribute) -> TensorShapeProto:
    if value is None:
        return TensorShapeProto(unknown_rank=True)
    sizes = np.maximum(np.array(value, int), -1).tolist()
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in sizes])


def _text(value: Attribute) -> str:
    assert isinstance(value, str), f"{value!r} is not text"
    return value


def _items(value: Attribute) -> Sequence[Attribute]:
    assert isinstance(value, Sequence), f"{value!r} is not a list"
    return value


@functools.cache
def _enum(dtype: str) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)
