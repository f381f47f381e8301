"""Dilated convolutions that the CPU refuses run undilated, with zeros between the filter's taps."""

from persistor.execution.repairs.rewriting import Repair, like, replace_nodes
from persistor.graphdef.nodes import all_nodes, attribute
from persistor.graphdef.tensorflow import NodeDef, tf

# Each takes its filter second.
_OPS = frozenset(
    {"Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
    | {"DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput"}
)


def _is_dilated(node: NodeDef) -> bool:
    return node.op in _OPS and any(rate > 1 for rate in attribute(node, "dilations").list.i)


def _undilated(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    rates = list(node.attr["dilations"].list.i)
    is_channels_first = attribute(node, "data_format").s.startswith(b"NC")
    weights = inputs[1]
    for axis, rate in enumerate(rates[2:] if is_channels_first else rates[1:-1]):
        taps = tf.shape(weights)[axis]
        padded = tf.pad(weights, [[0, 1 if n == axis else 0] for n in range(len(rates))])
        places = tf.range((taps - 1) * rate + 1)
        is_tap = tf.equal(places % rate, 0)  # type: ignore[operator]
        sources = tf.where(is_tap, places // rate, taps)
        weights = tf.raw_ops.GatherV2(params=padded, indices=sources, axis=axis)
    return like(node, [inputs[0], weights, *inputs[2:]], dilations=[1] * len(rates))


DILATIONS = Repair(
    kind="dilations",
    action="ran {ops} undilated, with zeros between the taps of the filter",
    symptom=r"support\w* dilat",
    find=lambda graph: [node for node in all_nodes(graph) if _is_dilated(node)],
    rewrite=lambda graph: replace_nodes(graph, _is_dilated, _undilated),
)
