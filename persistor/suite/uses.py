"""How a graph uses its ops: the dtype, the attributes' values and the operands of each node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.divergence.describing import attributes, port_dtype
from persistor.graphdef.nodes import (
    PLUMBING,
    data_inputs,
    input_ports,
    nodes_by_name,
    op_definition,
    output_ports,
    source_node,
    with_function_bodies,
)
from persistor.graphdef.order import origin
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.suite.catalogue import definitions
from persistor.suite.registry import signature
from persistor.tensors import Arrays, as_array, join_name


@dataclass(frozen=True)
class Operand:
    port: str
    values: np.ndarray | None
    """None where they are not known, as inside a function."""
    is_constant: bool
    has_unknown_size: bool


@dataclass(frozen=True)
class Use:
    """One node."""

    op: str
    dtype: str
    attributes: Mapping[str, str]
    """As text, with the defaults filled in. Without the one that `dtype` gives."""
    defaults: Mapping[str, str]
    leaves_out_defaults: bool
    operands: Sequence[Operand]
    is_chained: bool
    has_unused_output: bool


def uses_in(
    graph: GraphDef, nodes: Sequence[NodeDef], outputs: Sequence[str], values: Arrays
) -> Iterator[Use]:
    """For `nodes` and the functions that they call. `values` are the tensors that are known."""
    by_name = nodes_by_name(graph)
    computing = [node for node in with_function_bodies(graph, nodes) if node.op not in PLUMBING]
    consumed = {*outputs, *(edge for node in nodes for edge in data_inputs(node))}
    for position, node in enumerate(with_function_bodies(graph, nodes)):
        is_outer = position < len(nodes)
        given, defaults = attributes(node), attributes(NodeDef(op=node.op))
        data_attribute = _data_attribute(node.op)
        tensors = [join_name(node.name, i) for i in range(len(output_ports(node, graph)))]
        yield Use(
            node.op,
            given.pop(data_attribute, "") or port_dtype(node, graph),
            {key: text for key, text in given.items() if _is_a_setting(node, key)},
            defaults,
            any(key not in node.attr for key in defaults),
            list(_operands(node, graph, by_name, values)) if is_outer else [],
            is_chained=len(computing) > 1,
            has_unused_output=is_outer and not consumed.issuperset(tensors),
        )


def _data_attribute(op: str) -> str:
    return (signature(op).data_attribute or "") if op in definitions() else "T"


def _is_a_setting(node: NodeDef, key: str) -> bool:
    """Not a constant's content, a function's name or a note that no kernel reads."""
    definition = op_definition(node.op)
    kinds = {attribute.name: attribute.type for attribute in definition.attr} if definition else {}
    return kinds.get(key, "string") not in ("tensor", "func", "list(func)") and key != "shared_name"


def _operands(
    node: NodeDef, graph: GraphDef, nodes: Mapping[str, NodeDef], values: Arrays
) -> Iterator[Operand]:
    for edge, port in zip(data_inputs(node), input_ports(node, graph), strict=False):
        made = origin(edge, nodes) if source_node(edge) in nodes else NodeDef()
        known = values.get(edge)
        if known is None and made.op == "Const":
            known = as_array(tf.make_ndarray(made.attr["value"].tensor), made.name)
        shape = made.attr["shape"].shape if "shape" in made.attr else None
        is_open = shape is not None and (shape.unknown_rank or any(d.size < 0 for d in shape.dim))
        yield Operand(
            port.label.partition(":")[0],
            known,
            is_constant=made.op == "Const",
            has_unknown_size=made.op == "Placeholder" and is_open,
        )
