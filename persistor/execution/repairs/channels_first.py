"""Runs channels-first ops, which only a GPU has kernels for, as channels-last between transposes.

BiasAdd and FusedBatchNorm are absent because the CPU runs them in either layout.
"""

from persistor.execution.repairs.rewriting import Repair, like, replace_nodes
from persistor.graphdef.nodes import all_nodes, attribute
from persistor.graphdef.tensorflow import NodeDef, tf

_CHANNELS_LAST = {b"NCHW": "NHWC", b"NCDHW": "NDHWC", b"CHANNELS_FIRST": "CHANNELS_LAST"}
# A letter for each input: an image (i), a vector with an entry for each axis (v), or neither (-).
_INPUTS = {
    **dict.fromkeys(["Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"], "i-"),
    **dict.fromkeys(["AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"], "i"),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], "i"),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], "v-i"),
    **dict.fromkeys(["Conv2DBackpropFilter", "Conv3DBackpropFilterV2"], "i-i"),
    **dict.fromkeys(["Conv2DBackpropInputV2", "Conv2DBackpropFilterV2"], "i-i"),
    **dict.fromkeys(["AvgPoolGrad", "AvgPool3DGrad"], "vi"),
    **dict.fromkeys(["MaxPoolGrad", "MaxPool3DGrad"], "iii"),
    **dict.fromkeys(["MaxPoolGradGrad", "MaxPool3DGradGrad"], "iii"),
    **dict.fromkeys(["MaxPoolGradV2", "MaxPoolGradGradV2"], "iiivv"),
    "MaxPoolV2": "ivv",
    "DepthwiseConv2dNativeBackpropInput": "v-i",
    "DepthwiseConv2dNativeBackpropFilter": "i-i",
}


def _is_channels_first(node: NodeDef) -> bool:
    return node.op in _INPUTS and attribute(node, "data_format").s in _CHANNELS_LAST


def _as_channels_last(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    layout = node.attr["data_format"].s
    if node.op == "Conv":
        spatial, batch = len(attribute(node, "strides").list.i) - 2, attribute(node, "batch_dims").i
    else:
        spatial, batch = len(layout) - 2, 1
    forth = [*range(batch), *range(batch + 1, batch + 1 + spatial), batch]
    back = [forth.index(axis) for axis in range(len(forth))]

    def converted(role: str, tensor: tf.Tensor) -> tf.Tensor:
        if role == "v":  # It may hold the spatial sizes alone.
            head, sizes = tensor[:-spatial], tensor[-spatial:]
            return tf.concat([head[:1], sizes, head[1:]], axis=0)
        return tf.transpose(tensor, forth) if role == "i" else tensor

    moved = {
        name: _channels_to_end(list(node.attr[name].list.i), width)
        for name, width in (
            ("strides", 1),
            ("ksize", 1),
            ("dilations", 1),
            ("explicit_paddings", 2),
        )
        if name in node.attr
    }
    inputs = [converted(*pair) for pair in zip(_INPUTS[node.op], inputs, strict=True)]
    (result,) = like(node, inputs, data_format=_CHANNELS_LAST[layout], **moved)
    return [result if "BackpropFilter" in node.op else tf.transpose(result, back)]


def _channels_to_end(values: list[int], width: int) -> list[int]:
    return values[:width] + values[2 * width :] + values[width : 2 * width]


CHANNELS_FIRST = Repair(
    kind="channels-first",
    action="ran {ops} as channels-last, between transposes",
    symptom=r"NHWC|NDHWC|NCHW|NCDHW|[Dd]ata format",
    find=lambda graph: [node for node in all_nodes(graph) if _is_channels_first(node)],
    rewrite=lambda graph: replace_nodes(graph, _is_channels_first, _as_channels_last),
)
