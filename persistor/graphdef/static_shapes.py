"""The shapes that TensorFlow infers for a graph's tensors, without running it."""

import math
from collections.abc import Iterable, Mapping, Sequence

from persistor.graphdef.effects import side_effect
from persistor.graphdef.functions import make_node
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.nodes import (
    constant_shape,
    needed_nodes,
    nodes_by_name,
    shape_proto,
    source_node,
    with_function_bodies,
)
from persistor.graphdef.slicing import graph_of
from persistor.graphdef.tensorflow import GRAPH_FAULTS, GraphDef, NodeDef, tf
from persistor.tensors import Arrays, Shape, refuse_huge, split_name

Shapes = Mapping[str, Shape | None]

# A constant of more values is a weight, and shapes do not depend on what it holds.
_MOST_SHAPING_VALUES = 64


def static_shapes(graph: GraphDef, fed: Shapes, tensors: Sequence[str]) -> dict[str, Shape]:
    """The shape of each tensor whose rank follows from those of the `fed` placeholders.

    There are none for a graph that needs repairs or trust, since inference evaluates some ops.
    """
    own = nodes_by_name(graph)
    inputs = [name for name in fed if name in own and own[name].op in PLACEHOLDERS]
    nodes = needed_nodes(graph, tensors, inputs)
    if any(map(side_effect, with_function_bodies(graph, nodes))):
        return {}
    light = {node.name: _without_weights(node) for node in nodes}
    light |= {name: _placeholder(own[name], fed[name]) for name in inputs}
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(graph_of(light.values(), graph), name="")
        shapes = {
            name: imported.get_tensor_by_name("{}:{}".format(*split_name(name))).shape
            for name in tensors
        }
    except (*GRAPH_FAULTS, KeyError):
        return {}
    return {name: tuple(shape) for name, shape in shapes.items() if shape.rank is not None}


def refuse_huge_outputs(graph: GraphDef, inputs: Arrays, outputs: Iterable[str]) -> None:
    """Raises where an output is known to be past the limit on a tensor, before it is computed."""
    own = nodes_by_name(graph)
    fed = {name: values.shape for name, values in inputs.items()}
    for name, shape in static_shapes(
        graph, fed, [name for name in outputs if source_node(name) in own]
    ).items():
        refuse_huge(name, (size or 0 for size in shape))


def _without_weights(node: NodeDef) -> NodeDef:
    if node.op == "Const" and math.prod(constant_shape(node)) > _MOST_SHAPING_VALUES:
        return _placeholder(node, constant_shape(node))
    return node


def _placeholder(node: NodeDef, shape: Shape | None) -> NodeDef:
    placeholder = make_node(node.name, "Placeholder", dtype=node.attr["dtype"].type)
    placeholder.attr["shape"].shape.CopyFrom(shape_proto(shape))
    return placeholder
