"""Repairs that replace an op that TensorFlow cannot run on a CPU with equivalent ops.

- Channels-first ops have only GPU kernels, so they run channels-last between two transposes.
- Some dilated convolutions have no CPU kernel, so they run undilated on a filter with zeros.
- Ops that TensorFlow has removed are rebuilt from current ops.

The `repairs` module decides when to apply them.
"""

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass

from persistor.graphdef.causes import RepairKind
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import (
    attribute,
    control_inputs,
    declared_attributes,
    input_ports,
    make_node,
    op_definition,
    output_ports,
    unique_scope,
)
from persistor.graphdef.tensorflow import AttrValue, GraphDef, NodeDef, tf
from persistor.tensors import join_name, split_name

Setting = str | bool | tf.DType | Sequence[int]
Build = Callable[[NodeDef, list[tf.Tensor]], Sequence[tf.Tensor]]
"""Computes the outputs of a node from its inputs, using TensorFlow's Python API."""


@dataclass(frozen=True)
class Repair:
    """A rewrite of a graph, and the error from TensorFlow that it fixes."""

    kind: RepairKind
    symptom: str
    """A regular expression that matches TensorFlow's error message."""
    find: Callable[[Graph], list[NodeDef]]
    """Returns the nodes that cause the error."""
    rewrite: Callable[[GraphDef], None]
    """Fixes the nodes that `find` returns, by editing the GraphDef in place."""
    changes_ops: bool = True


def op_like(
    node: NodeDef, inputs: Sequence[tf.Tensor], op: str = "", /, **changes: Setting
) -> list[tf.Tensor]:
    """Creates an op with the attributes of `node`, except for `changes`. Returns its outputs."""
    op = op or node.op
    declared = {attr.name for attr in declared_attributes(op)}
    attrs = {name: value for name, value in node.attr.items() if name in declared}
    attrs |= {name: _attr_value(value) for name, value in changes.items()}
    return list(tf.compat.v1.get_default_graph().create_op(op, list(inputs), attrs=attrs).outputs)


def replace_nodes(proto: GraphDef, applies: Callable[[NodeDef], bool], build: Build) -> None:
    """Replaces each node for which `applies` is true with the ops that `build` makes, in place."""
    _replace_in(proto.node, applies, build, in_function=False)
    for function in proto.library.function:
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
    """Replaces the matching nodes in `body`. Returns a map from old to new output names."""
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
    """Returns the nodes that replace `node`. The last one in the list has the outputs of `node`."""
    edges = [edge for edge in node.input if not edge.startswith("^")]
    types = [port.type for port in input_ports(node)] or [node.attr["T"].type] * len(edges)
    with tf.Graph().as_default() as scratch:
        inputs = [tf.compat.v1.placeholder(kind) for kind in types]
        # Constants must follow an input, or they would lie outside the node's loop or branch.
        with tf.control_dependencies(inputs):
            anchor = tf.no_op()
        with tf.control_dependencies([anchor]):
            outputs = build(node, inputs)
            _join(outputs)
    nodes = list(scratch.as_graph_def().node)
    for entry, edge in zip(nodes, edges, strict=False):
        kind = entry.attr["dtype"].type
        entry.CopyFrom(make_node(entry.name, "Identity", [edge, *control_inputs(node)], T=kind))
    by_name = {added.name: added for added in nodes}

    def scoped(edge: str) -> str:
        if edge.startswith("^"):
            return f"^{scope}/{edge[1:]}"
        name, index = split_name(edge)
        if in_function:
            return f"{scope}/{name}:{output_ports(by_name[name])[index].label}"
        return join_name(f"{scope}/{name}", index)

    for added in nodes[len(edges) :]:
        added.input[:] = [scoped(edge) for edge in added.input]
    for added in nodes:
        added.name = f"{scope}/{added.name}"
        added.attr.pop("_class", None)
    return nodes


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


_CHANNELS_LAST = {b"NCHW": "NHWC", b"NCDHW": "NDHWC", b"CHANNELS_FIRST": "CHANNELS_LAST"}
# Each op has a letter for each input: an image (i), a vector with one entry per axis (v), or
# neither (-). BiasAdd and FusedBatchNorm are not listed, because a CPU runs them in both layouts.
_CHANNELS_FIRST_INPUTS = {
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
    return node.op in _CHANNELS_FIRST_INPUTS and attribute(node, "data_format").s in _CHANNELS_LAST


def _as_channels_last(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    layout = node.attr["data_format"].s
    if node.op == "Conv":
        spatial, batch = len(attribute(node, "strides").list.i) - 2, attribute(node, "batch_dims").i
    else:
        spatial, batch = len(layout) - 2, 1
    to_last = [*range(batch), *range(batch + 1, batch + 1 + spatial), batch]
    to_first = [to_last.index(axis) for axis in range(len(to_last))]

    def converted(role: str, tensor: tf.Tensor) -> tf.Tensor:
        if role == "v":  # The vector may hold only the spatial sizes.
            head, sizes = tensor[:-spatial], tensor[-spatial:]
            return tf.concat([head[:1], sizes, head[1:]], axis=0)
        return tf.transpose(tensor, to_last) if role == "i" else tensor

    values_per_axis = {"strides": 1, "ksize": 1, "dilations": 1, "explicit_paddings": 2}
    moved = {
        name: _channels_to_end(list(node.attr[name].list.i), width)
        for name, width in values_per_axis.items()
        if name in node.attr
    }
    inputs = [
        converted(*pair) for pair in zip(_CHANNELS_FIRST_INPUTS[node.op], inputs, strict=True)
    ]
    (result,) = op_like(node, inputs, data_format=_CHANNELS_LAST[layout], **moved)
    return [result if "BackpropFilter" in node.op else tf.transpose(result, to_first)]


def _channels_to_end(values: list[int], width: int) -> list[int]:
    return values[:width] + values[2 * width :] + values[width : 2 * width]


CHANNELS_FIRST = Repair(
    kind=RepairKind.CHANNELS_FIRST,
    symptom=r"NHWC|NDHWC|NCHW|NCDHW|[Dd]ata format",
    find=lambda graph: [node for node in graph.all_nodes if _is_channels_first(node)],
    rewrite=lambda proto: replace_nodes(proto, _is_channels_first, _as_channels_last),
)


# Each of these ops has its filter as its second input.
_DILATED_OPS = frozenset(
    {"Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
    | {"DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput"}
)


def _is_dilated(node: NodeDef) -> bool:
    return node.op in _DILATED_OPS and any(rate > 1 for rate in attribute(node, "dilations").list.i)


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
    return op_like(node, [inputs[0], weights, *inputs[2:]], dilations=[1] * len(rates))


DILATIONS = Repair(
    kind=RepairKind.DILATIONS,
    symptom=r"support\w* dilat",
    find=lambda graph: [node for node in graph.all_nodes if _is_dilated(node)],
    rewrite=lambda proto: replace_nodes(proto, _is_dilated, _undilated),
)


_HAD_BATCH_PREFIX = (
    *("Cholesky", "CholeskyGrad", "SelfAdjointEigV2", "Svd"),
    *("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D"),
    *("MatrixBandPart", "MatrixDeterminant", "MatrixDiag", "MatrixDiagPart", "MatrixInverse"),
    *("MatrixSetDiag", "MatrixSolve", "MatrixSolveLs", "MatrixTriangularSolve"),
)


def _renamed(op: str) -> Build:
    return lambda node, inputs: op_like(node, inputs, op)


def _compare_and_bitpack(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, threshold = inputs
    # The kernel for booleans packed them as they were, whatever the threshold.
    above = values if values.dtype.is_bool else values > threshold
    shape = tf.shape(values)
    bits = tf.reshape(tf.cast(above, tf.int32), tf.concat([shape[:-1], [shape[-1] // 8, 8]], 0))
    return [tf.cast(tf.reduce_sum(bits * [128, 64, 32, 16, 8, 4, 2, 1], axis=-1), tf.uint8)]


def _global_batch_norm(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, mean, variance, beta, gamma = inputs
    scale = tf.math.rsqrt(variance + node.attr["variance_epsilon"].f)
    if node.attr["scale_after_normalization"].b:
        scale *= gamma
    return [(values - mean) * scale + beta]


def _top_k(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return op_like(node, [*inputs, tf.constant(node.attr["k"].i)], "TopKV2")


def _quantize_and_dequantize(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    ends = [attribute(node, name).f for name in ("input_min", "input_max")]
    limits = [tf.constant(end, inputs[0].dtype) for end in ends]
    return op_like(node, [*inputs, *limits], "QuantizeAndDequantizeV2")


def _adjust_contrast(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    images, factor, low, high = inputs
    adjusted = tf.raw_ops.AdjustContrastv2(
        images=tf.cast(images, tf.float32), contrast_factor=factor
    )
    return [tf.clip_by_value(adjusted, low, high)]


def _taking_a_shape(op: str, position: int) -> Build:
    return lambda node, inputs: op_like(
        node, [tf.shape(x) if n == position else x for n, x in enumerate(inputs)], op
    )


def _eigenvalues_over_vectors(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, vectors = tf.linalg.eigh(inputs[0])
    return [tf.concat([values[..., None, :], vectors], axis=-2)]


def _random_poisson(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return op_like(node, inputs, "RandomPoissonV2", R=inputs[1].dtype)


_EQUIVALENTS: dict[str, Build] = {
    **{f"Batch{op}": _renamed(op) for op in _HAD_BATCH_PREFIX},
    "AdjustContrast": _adjust_contrast,
    "BatchNormWithGlobalNormalization": _global_batch_norm,
    "BatchSelfAdjointEig": _eigenvalues_over_vectors,
    "CompareAndBitpack": _compare_and_bitpack,
    "Conv3DBackpropFilter": _taking_a_shape("Conv3DBackpropFilterV2", 1),
    "Conv3DBackpropInput": _taking_a_shape("Conv3DBackpropInputV2", 0),
    "PlaceholderV2": _renamed("Placeholder"),
    "QuantizeAndDequantize": _quantize_and_dequantize,
    "RandomPoisson": _random_poisson,
    "SelfAdjointEig": _eigenvalues_over_vectors,
    "TopK": _top_k,
}


def _is_removed(node: NodeDef, proto: GraphDef) -> bool:
    """Returns whether TensorFlow rejects a node's op in a graph of this version."""
    if node.op not in _EQUIVALENTS:
        return False
    definition = op_definition(node.op)
    # TopK and the batch FFTs have no working kernel, so no version of a graph can use them.
    if definition is None or node.op == "TopK" or "FFT" in node.op:
        return True
    return proto.versions.producer >= definition.deprecation.version


REMOVED_OPS = Repair(
    kind=RepairKind.REMOVED_OPS,
    symptom=r"not available in GraphDef version|support Op 'BatchI?FFT|OpKernel 'TopK'"
    r"|Op type not registered 'CompareAndBitpack'",
    find=lambda graph: [node for node in graph.all_nodes if _is_removed(node, graph.proto)],
    rewrite=lambda proto: replace_nodes(
        proto,
        lambda node: _is_removed(node, proto),
        lambda node, inputs: _EQUIVALENTS[node.op](node, inputs),
    ),
)
