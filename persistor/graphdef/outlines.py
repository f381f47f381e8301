"""Keeps large weights outside a frozen graph, so that a model may be larger than 2 GiB.

An *outline* is a frozen graph in which each large constant holds only the hash of its values. We
call such a constant a *stand-in*. An outline has the same nodes and fingerprints as the full graph,
and `GraphRunner` runs it by feeding the weights. Other code cannot mistake a hash for values,
because it has the wrong length.
"""

import math
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.fingerprint import STAND_IN_VERSION, stand_in_hash, values_hash
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import constant_node, constant_shape, make_node, shape_proto
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

# Smaller constants stay in the graph: they may be shapes, indices or flags that we need to read.
_MOST_KEPT_VALUES = 1024
_BY_HASH: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()


class Weights:
    """Holds in memory the large weights that a graph stores only as hashes, until `release`."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []

    def constant(self, name: str, values: np.ndarray, kind: int) -> NodeDef:
        """Returns a Const node for `values`. For a large weight, the node holds only a hash."""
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
    """Returns whether an array is numeric and large enough to be kept outside the graph."""
    is_plain = isinstance(values, np.ndarray) and not (values.dtype.hasobject or values.dtype.names)
    return is_plain and values.size > _MOST_KEPT_VALUES


def external_weight_bytes(graph: Graph) -> int:
    """Returns the total size of the weights that `graph` stores only as hashes; 0 if none."""
    return sum(
        math.prod(constant_shape(node)) * tf.as_dtype(node.attr["dtype"].type).size
        for node in _stand_ins(graph)
    )


def weights_to_placeholders(proto: GraphDef) -> dict[str, np.ndarray]:
    """Turns each Const that holds only a hash into a Placeholder, and returns what to feed."""
    feeds = {}
    for node in _stand_ins(proto.node):
        feeds[node.name] = values = _values(node)
        node.op = "Placeholder"
        del node.attr["value"]
        node.attr["shape"].shape.CopyFrom(shape_proto(values.shape))
    return feeds


def with_weights(graph: Graph) -> Graph:
    """Returns `graph` with the real values in each Const that holds only a weight's hash."""
    if not external_weight_bytes(graph):
        return graph
    frozen = graph.copy()
    for node in _stand_ins(frozen.node):
        node.CopyFrom(constant_node(node.name, _values(node), node.attr["dtype"].type, node.input))
    return Graph(frozen)


def _stand_ins(nodes: Iterable[NodeDef]) -> Iterator[NodeDef]:
    constants = (node for node in nodes if node.op == "Const" and "value" in node.attr)
    return (node for node in constants if stand_in_hash(node.attr["value"].tensor))


def _values(node: NodeDef) -> np.ndarray:
    if (values := _BY_HASH.get(stand_in_hash(node.attr["value"].tensor))) is None:
        raise ModelError(
            f"the constant '{node.name}' has no values, because its model was closed. Open the "
            "model again."
        )
    return values
