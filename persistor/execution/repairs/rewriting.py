"""What the repairs share: how one is declared, and how a node is replaced by several."""

from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass

from persistor.graphdef.nodes import (
    control_inputs,
    declared_attributes,
    input_ports,
    output_ports,
)
from persistor.graphdef.slicing import unique_scope
from persistor.graphdef.tensorflow import AttrValue, GraphDef, NodeDef, tf
from persistor.tensors import join_name, split_name

Setting = str | bool | tf.DType | Sequence[int]
Build = Callable[[NodeDef, list[tf.Tensor]], Sequence[tf.Tensor]]
"""Computes a node's outputs from its inputs, with TensorFlow's own functions."""


@dataclass(frozen=True)
class Repair:
    """A rewrite of a graph, and the failure that calls for it."""

    kind: str
    action: str
    """What is done, with `{ops}` for the ops that it is done to."""
    symptom: str
    """A regular expression for TensorFlow's message."""
    find: Callable[[GraphDef], list[NodeDef]]
    """The nodes that are at fault. After `rewrite` there are none."""
    rewrite: Callable[[GraphDef], None]
    """Changes the graph in place."""


def like(
    node: NodeDef, inputs: Sequence[tf.Tensor], op: str = "", /, **changes: Setting
) -> list[tf.Tensor]:
    """The outputs of an op with the attributes of `node`, but for `changes`."""
    op = op or node.op
    declared = {attr.name for attr in declared_attributes(op)}
    attrs = {name: value for name, value in node.attr.items() if name in declared}
    attrs |= {name: _attr_value(value) for name, value in changes.items()}
    return list(tf.compat.v1.get_default_graph().create_op(op, list(inputs), attrs=attrs).outputs)


def replace_nodes(graph: GraphDef, applies: Callable[[NodeDef], bool], build: Build) -> None:
    """Replaces nodes in place, inside functions too. Each keeps its name and its outputs."""
    _replace_in(graph.node, applies, build, in_function=False)
    for function in graph.library.function:
        renamed = _replace_in(function.node_def, applies, build, in_function=True)
        for node in function.node_def:
            node.input[:] = [renamed.get(edge, edge) for edge in node.input]
        for name, edge in list(function.ret.items()):
            function.ret[name] = renamed.get(edge, edge)


def _replace_in(
    body: MutableSequence[NodeDef],
    applies: Callable[[NodeDef], bool],
    build: Build,
    *,
    in_function: bool,
) -> dict[str, str]:
    """Replaces nodes, and gives the new spelling of their outputs inside a function."""
    scope = unique_scope("repaired", body)
    renamed: dict[str, str] = {}
    for node in [node for node in body if applies(node)]:
        *added, last = _expansion(node, build, f"{scope}/{node.name}", in_function)
        old = [port.label for port in output_ports(node)] or ["output:0"]
        new = [port.label for port in output_ports(last)]
        renamed |= {f"{node.name}:{a}": f"{node.name}:{b}" for a, b in zip(old, new, strict=False)}
        last.name = node.name
        node.CopyFrom(last)
        body.extend(added)
    return renamed


def _expansion(node: NodeDef, build: Build, scope: str, in_function: bool) -> list[NodeDef]:
    """The nodes that stand for `node`, the one that gives its outputs last."""
    edges = [edge for edge in node.input if not edge.startswith("^")]
    with tf.Graph().as_default() as scratch:
        inputs = [tf.compat.v1.placeholder(kind) for kind in _input_types(node, len(edges))]
        # Constants must follow an input, or they would lie outside the node's loop or branch.
        with tf.control_dependencies(inputs):
            anchor = tf.no_op()
        with tf.control_dependencies([anchor]):
            outputs = build(node, inputs)
            _join(outputs)
    nodes = list(scratch.as_graph_def().node)
    for entry, edge in zip(nodes, edges, strict=False):
        kind = entry.attr["dtype"].type
        entry.CopyFrom(NodeDef(name=entry.name, op="Identity"))
        entry.attr["T"].type = kind
        entry.input.extend([edge, *control_inputs(node)])
    by_name = {added.name: added for added in nodes}

    def spelt(edge: str) -> str:
        if edge.startswith("^"):
            return f"^{scope}/{edge[1:]}"
        name, index = split_name(edge)
        if in_function:
            return f"{scope}/{name}:{output_ports(by_name[name])[index].label}"
        return join_name(f"{scope}/{name}", index)

    for added in nodes[len(edges) :]:
        added.input[:] = [spelt(edge) for edge in added.input]
    for added in nodes:
        added.name = f"{scope}/{added.name}"
        added.attr.pop("_class", None)
    return nodes


def _input_types(node: NodeDef, count: int) -> Iterable[int]:
    return [port.type for port in input_ports(node)] or [node.attr["T"].type] * count


def _join(outputs: Sequence[tf.Tensor]) -> None:
    if len(outputs) == 1:
        tf.raw_ops.Identity(input=outputs[0])
    elif outputs:
        tf.raw_ops.IdentityN(input=list(outputs))
    else:
        tf.no_op()


def _attr_value(value: Setting) -> AttrValue:
    if isinstance(value, str):
        return AttrValue(s=value.encode())
    if isinstance(value, bool):
        return AttrValue(b=value)
    if isinstance(value, tf.DType):
        return AttrValue(type=value.as_datatype_enum)
    return AttrValue(list=AttrValue.ListValue(i=value))
