"""A frozen graph's outline: each large weight is its hash, and the values stay outside.

An outline has the frozen graph's nodes and fingerprints, at any size of model. A `GraphRunner`
feeds it the weights. Nothing else can mistake a hash for values, since it has the wrong length.
"""

import math
import weakref
from collections.abc import Iterator

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.attribute_hashes import STAND_IN_VERSION, stand_in_hash, values_hash
from persistor.graphdef.functions import constant_node, copy_of, make_node
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import constant_shape, shape_proto
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

# Smaller constants may be shapes, indices or switches, which analyses read.
_MOST_KEPT_VALUES = 1024
_BY_HASH: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()


class Weights:
    """Holds the values behind a model's outlines, which can be run for as long as it does."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []

    def constant(self, name: str, values: np.ndarray, kind: int) -> NodeDef:
        if not is_weight(values):
            return constant_node(name, values, kind)
        digest = values_hash(kind, values)
        self._held.append(_BY_HASH.setdefault(digest, values))
        node = make_node(name, "Const", dtype=kind)
        tensor = node.attr["value"].tensor
        tensor.dtype, tensor.tensor_content = node.attr["dtype"].type, digest
        tensor.version_number = STAND_IN_VERSION
        tensor.tensor_shape.CopyFrom(shape_proto(values.shape))
        return node

    def release(self) -> None:
        self._held.clear()


def is_weight(values: np.ndarray) -> bool:
    is_plain = isinstance(values, np.ndarray) and not (values.dtype.hasobject or values.dtype.names)
    return is_plain and values.size > _MOST_KEPT_VALUES


def left_out_bytes(graph: GraphDef) -> int:
    """The size of the weights that stand outside the graph: 0 unless it is an outline."""
    return sum(
        math.prod(constant_shape(node)) * tf.as_dtype(node.attr["dtype"].type).size
        for node in _stand_ins(graph)
    )


def open_for_weights(graph: GraphDef) -> dict[str, np.ndarray]:
    """Makes a placeholder of each stand-in, in place, and gives what to feed to them."""
    feeds = {}
    for node in _stand_ins(graph):
        feeds[node.name] = values = _values(node)
        node.op = "Placeholder"
        del node.attr["value"]
        node.attr["shape"].shape.CopyFrom(shape_proto(values.shape))
    return feeds


def filled_in(graph: GraphDef) -> GraphDef:
    """The frozen graph behind an outline. Any other graph is given as it is."""
    if not left_out_bytes(graph):
        return graph
    frozen = copy_of(graph)
    for node in _stand_ins(frozen):
        node.CopyFrom(constant_node(node.name, _values(node), node.attr["dtype"].type, node.input))
    return Graph(frozen)


def _stand_ins(graph: GraphDef) -> Iterator[NodeDef]:
    constants = (node for node in graph.node if node.op == "Const" and "value" in node.attr)
    return (node for node in constants if stand_in_hash(node.attr["value"].tensor))


def _values(node: NodeDef) -> np.ndarray:
    if (values := _BY_HASH.get(stand_in_hash(node.attr["value"].tensor))) is None:
        raise ModelError(f"the constant '{node.name}' has no values, since its model is closed.")
    return values
