"""Short chains of ops that converters fuse into one, and similar chains that they must not fuse."""

import math
from collections.abc import Callable

from persistor.suite.cases import FUNCTION, ROUNDED, summed
from persistor.suite.definitions import Variation, chain, extend
from persistor.suite.labels import Edge
from persistor.suite.values import (
    Values,
    among,
    between,
    const,
    data,
    fed,
    nonzero,
    off_steps,
    positive,
    small,
    unit,
)
from persistor.suite.wiring import Attribute, Attributes, Node, Operand, Output

_SAME: Attributes = {"strides": [1, 1, 1, 1], "padding": "SAME"}
_VALID: Attributes = {"strides": [1, 1, 1, 1], "padding": "VALID"}
_HALVING: Attributes = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
_BORDER = [[0, 0], [0, 1], [2, 1], [0, 0]]
_ACTIVATIONS: dict[str, Callable[[Operand], Node]] = {
    "relu": lambda x: Node("Relu", x),
    "relu6": lambda x: Node("Relu6", x),
    "elu": lambda x: Node("Elu", x),
    "leaky_relu": lambda x: Node("LeakyRelu", x, alpha=0.375),
    "tanh": lambda x: Node("Tanh", x),
}


def _convolved(x: Operand | None = None, op: str = "Conv2D", **attributes: Attribute) -> Node:
    """Returns a convolution from two channels to four."""
    weights = const(small(3, 3, 2, 4 if op == "Conv2D" else 2))
    return Node(op, x or small(1, 4, 5, 2), weights, **(_SAME | attributes))


def _biased(x: Operand) -> Node:
    return Node("BiasAdd", x, const(small(4)))


def _normalised(x: Operand) -> Output:
    statistics = (const(kind(4)) for kind in (nonzero, small, small, positive))
    return Node(
        "FusedBatchNormV3", x, *statistics, U="float32", epsilon=0.125, is_training=False
    ).output(0)


def _dense(**attributes: Attribute) -> Node:
    return Node("MatMul", small(3, 4), const(small(4, 4)), **attributes)


def _atrous(op: str) -> Node:
    blocks = Node("SpaceToBatchND", small(1, 5, 6, 2), [2, 2], [[2, 3], [2, 2]])
    return Node("BatchToSpaceND", _convolved(blocks, op, **_VALID), [2, 2], [[0, 1], [0, 0]])


def _convolution_chains(op: str) -> list[Variation]:
    shared = _biased(_convolved(op=op))
    return [
        *(
            chain(f"bias_{name}", then(_biased(_convolved(op=op))))
            for name, then in _ACTIVATIONS.items()
        ),
        chain("batch_norm_relu", Node("Relu", _normalised(_convolved(op=op)))),
        chain("bias_batch_norm", _normalised(_biased(_convolved(op=op)))),
        chain("relu_batch_norm", _normalised(Node("Relu", _convolved(op=op)))),
        chain(
            "scale_and_shift",
            Node("AddV2", Node("Mul", _convolved(op=op), const(nonzero(4))), const(small(4))),
        ),
        chain(
            "scale_along_width",
            Node("Mul", _convolved(small(1, 3, 4, 2), op), const(nonzero(4, 1))),
        ),
        chain("subtracted_from_constant", Node("Sub", const(small(4)), _convolved(op=op))),
        chain(
            "residual_relu",
            Node("Relu", Node("AddV2", _biased(_convolved(op=op)), small(1, 4, 5, 4))),
        ),
        chain("also_read_before_relu", Node("Relu", shared), shared),
        chain(
            "after_pad",
            _convolved(
                Node("Pad", small(1, 4, 5, 2), _BORDER), op, strides=[1, 2, 2, 1], padding="VALID"
            ),
        ),
        chain("after_pad_same", _convolved(Node("Pad", small(1, 3, 3, 2), _BORDER), op)),
        chain(
            "after_pad_with_value",
            _convolved(Node("PadV2", small(1, 3, 3, 2), _BORDER, 1.5), op, **_VALID),
        ),
        chain(
            "after_mirror_pad",
            _convolved(Node("MirrorPad", small(1, 3, 4, 2), _BORDER, mode="REFLECT"), op, **_VALID),
        ),
        chain("after_shift", _convolved(Node("AddV2", small(1, 4, 5, 2), const(nonzero(2))), op)),
        chain("space_to_batch_dilation", _atrous(op), edge=Edge.DILATION),
    ]


def _gelu(x: Values) -> Node:
    return Node(
        "Mul",
        Node("Mul", 0.5, x),
        Node("AddV2", 1.0, Node("Erf", Node("RealDiv", x, math.sqrt(2)))),
    )


def _tanh_gelu(x: Values, cubic: float) -> Node:
    inner = Node("Mul", 0.7978845608, Node("AddV2", x, Node("Mul", cubic, Node("Pow", x, 3.0))))
    return Node("Mul", Node("Mul", 0.5, x), Node("AddV2", 1.0, Node("Tanh", inner)))


def _gated(x: Values, gate: Callable[[Values], Node]) -> Node:
    return Node("Mul", x, gate(x))


def _layer_norm(x: Values, axes: list[int], epsilon: float) -> Node:
    mean = Node("Mean", x, axes, keep_dims=True)
    variance = Node(
        "Mean", Node("SquaredDifference", x, Node("StopGradient", mean)), axes, keep_dims=True
    )
    scale = Node(
        "Mul", Node("Rsqrt", Node("AddV2", variance, epsilon)), const(nonzero(x.shape[-1]))
    )
    return Node(
        "AddV2",
        Node("Mul", x, scale),
        Node("Sub", const(small(x.shape[-1])), Node("Mul", mean, scale)),
    )


def _l2_normalised(x: Values, axis: int) -> Node:
    squares = Node("Sum", Node("Square", x), axis, keep_dims=True)
    return Node("Mul", x, Node("Rsqrt", Node("Maximum", squares, 1e-12)))


def _log_sum_exp(x: Values) -> Node:
    most = Node("Max", x, -1, keep_dims=True)
    return Node(
        "AddV2",
        Node("Log", Node("Sum", Node("Exp", Node("Sub", x, most)), -1, keep_dims=True)),
        most,
    )


def _attention() -> Node:
    scores = Node("Mul", Node("BatchMatMulV2", small(2, 3, 4), small(2, 5, 4), adj_y=True), 0.5)
    masked = Node(
        "AddV2", scores, fed([[[0.0, 0.0, 0.0, -1e9, -1e9]], [[0.0, -1e9, 0.0, 0.0, 0.0]]])
    )
    return Node("BatchMatMulV2", Node("Softmax", masked), small(2, 5, 2))


def _attention_with_heads() -> Node:
    def heads(order: list[int]) -> Node:
        return Node("Transpose", Node("Reshape", small(2, 3, 9), [2, 3, 3, 3]), order)

    scores = Node("BatchMatMulV2", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    mixed = Node("BatchMatMulV2", Node("Softmax", Node("Mul", scores, 0.5)), heads([0, 2, 1, 3]))
    return Node("Reshape", Node("Transpose", mixed, [0, 2, 1, 3]), [2, 3, 9])


def _dilated_along_time() -> Node:
    """Returns a dilated one-dimensional convolution, as `tf.nn.convolution` writes it."""
    steps = Node("ExpandDims", Node("SpaceToBatchND", small(2, 7, 2), [2], [[2, 3]]), -3)
    convolved = Node("Conv2D", steps, const(small(1, 3, 2, 4)), **_VALID)
    squeezed = Node("Squeeze", convolved, squeeze_dims=[-3])
    return _biased(Node("BatchToSpaceND", squeezed, [2], [[0, 1]]))


def _tied_embedding() -> Node:
    table = const(unit(4, 4))
    rows = Node("GatherV2", table, fed([2, 0, 3], "int32"), 0)
    return Node("MatMul", Node("Tanh", rows), table, transpose_b=True)


def _prelu(x: Values) -> Node:
    return Node(
        "AddV2",
        Node("Relu", x),
        Node("Mul", const(small(x.shape[-1])), Node("Neg", Node("Relu", Node("Neg", x)))),
    )


def _scaled_maximum(x: Values, factor: Operand) -> Node:
    return Node("Maximum", Node("Mul", x, factor), x)


def _channel_shuffle() -> Node:
    groups = Node("Reshape", data(1, 2, 3, 6), [1, 2, 3, 2, 3])
    return Node("Reshape", Node("Transpose", groups, [0, 1, 2, 4, 3]), [1, 2, 3, 6])


def _rejoined(op: str) -> Node:
    """Splits a tensor, and joins the parts in a different way."""
    if op == "Pack":
        parts = Node("Unpack", data(2, 2, 3), num=2)
        return Node(op, (parts.output(0), parts.output(1)), axis=1)
    parts = Node("Split", 1, data(2, 4), num_split=2)
    return Node(op, (parts.output(1), parts.output(0)), 1)


def _every_other(x: Operand) -> Node:
    return Node("StridedSlice", x, [1], [0], [2], end_mask=1)


_wide = between(-7, 7)
_SCALES_OF_BOTH_SIGNS = [1.5, -0.5]

_x, _image, _ROW = data(4, 4), data(2, 3, 3, 4), [1.5, -2.0, 0.5, 3.0]
_exponentials = Node("Exp", _x)
_is_above = Node("Cast", Node("Greater", _x, 0.75), DstT="float32")
# More chains that converters turn into one op. Each is listed under its last op.
_FUSED = {
    "softmax": Node("RealDiv", _exponentials, Node("Sum", _exponentials, -1, keep_dims=True)),
    "by_square_root": Node("RealDiv", _x, Node("Sqrt", positive(4, 4))),
    "one_by_square_root": Node("RealDiv", 1.0, Node("Sqrt", positive(4, 4))),
    "sigmoid": Node("RealDiv", 1.0, Node("AddV2", 1.0, Node("Exp", Node("Neg", _x)))),
    "of_softmax": Node("Log", Node("Softmax", _x)),
    "softplus": Node("Log", Node("AddV2", _exponentials, 1.0)),
    "thresholded_relu": Node("Mul", _x, _is_above),
    "leaky_relu": Node("SelectV2", Node("Greater", _x, 0.0), _x, Node("Mul", _x, 0.25)),
    "scaled_product_and_bias": Node(
        "AddV2", Node("Mul", 0.5, Node("MatMul", _x, const(unit(4, 4)))), Node("Mul", 2.0, small(4))
    ),
    "of_squared_difference": Node("Sqrt", Node("Sum", Node("Square", Node("Sub", _x, _ROW)), 1)),
    "one_axis_after_another": Node("Mean", Node("Mean", _image, 1), 1),
    "after_max": Node("Sum", Node("Max", _image, [1], keep_dims=True), [2]),
    "equal_constants_of_two_shapes": Node("Sub", Node("Mul", _x, _ROW), [[n] for n in _ROW]),
}
# Chains of ops that only move values, and that nearly undo each other.
_MOVED = {
    "after_expand_dims": Node("Squeeze", Node("ExpandDims", data(3, 1, 4), 0), squeeze_dims=[2]),
    "after_squeeze": Node("ExpandDims", Node("Squeeze", data(3, 1, 4), squeeze_dims=[1]), 2),
    "after_reshape": Node("Transpose", Node("Reshape", _image, [2, 9, 4]), [0, 2, 1]),
    "after_concat": Node("Slice", Node("ConcatV2", (_x, data(4, 3)), 1), [0, 2], [4, 4]),
    "after_pad": Node("Slice", Node("Pad", _x, [[1, 1], [2, 0]]), [1, 1], [4, 4]),
    "after_empty_slice": Node("ConcatV2", (_x, Node("Slice", _x, [0, 4], [4, 0]), data(4, 3)), 1),
    "after_pack": Node("Unpack", Node("Pack", (data(2, 2), data(2, 2)), axis=1), num=2),
    "after_tile": Node("Reshape", Node("Tile", data(2, 1, 3), [1, 2, 1]), [2, 6]),
    "after_negative_axes": Node(
        "Transpose", Node("Transpose", _image, [0, -1, 1, 2]), [0, -2, 1, -1]
    ),
    "after_pad_with_another_value": Node("PadV2", Node("Pad", _image, _BORDER), _BORDER, 1.5),
}
_column, _negated = data(4, 1), Node("Neg", _x)
# Algebra whose result is plain, which random graphs therefore leave out. A converter that
# simplifies it must keep the shape, and must not simplify its near misses.
_PLAIN = {
    "of_itself": Node("Sub", _negated, _negated),
    "by_itself": Node("RealDiv", _exponentials, _exponentials),
    "by_zeros_that_broadcast": Node("Mul", _column, [0.0] * 4),
    "by_zeros_like_that_broadcast": Node("Mul", Node("ZerosLike", _column), _x),
    "to_the_zeros_that_broadcast": Node("Pow", _column, [0.0] * 4),
    "below_the_earlier_maximum": Node("Minimum", Node("Maximum", _x, 1.0), -1.0),
    "above_the_earlier_minimum": Node("Maximum", Node("Minimum", _x, -1.0), 1.0),
    "after_negative_minimum": Node("Relu", Node("Minimum", _x, -0.5)),
}


def _through(dtype: str, values: Operand) -> Node:
    return Node("Cast", Node("Cast", values, DstT=dtype), DstT="float32")


def _dequantised(*shape: int) -> Node:
    """Returns weights that are stored as bytes, as a converter's own quantisation leaves them."""
    stored = Node("Cast", const(data(*shape), "int8"), DstT="float32")
    return Node("Mul", stored, const(between(0.005, 0.01)(shape[-1])))


def _in_training(x: Operand) -> Output:
    weights = (const(nonzero(4)), const(small(4)), const(small(0)), const(small(0)))
    return Node("FusedBatchNormV3", x, *weights, U="float32", epsilon=0.125).output(0)


_halves = Node("Cast", const(unit(3, 3, 2, 4), "float16"), DstT="float32")
_steps = off_steps(3, 7)
_shared_filter = const(unit(3, 3, 2, 4))

OPS = [
    *(
        extend(last.op, chain(name, last), accuracy=ROUNDED, uniform=True)
        for name, last in _PLAIN.items()
    ),
    extend(
        "Cast",
        *(
            chain(f"through_{dtype}", _through(dtype, Node("Abs", off_steps(3, 7))))
            for dtype in ("uint8", "int8", "int64")
        ),
        chain(
            "beside_a_cast_to_bool",
            Node("Cast", _steps, DstT="int32"),
            Node("Cast", _steps, DstT="bool"),
            uniform=True,
            edge=Edge.LIKE_OPS,
        ),
    ),
    extend(
        "Conv2D",
        chain("float16_weights", _biased(Node("Conv2D", small(1, 4, 5, 2), _halves, **_SAME))),
        chain(
            "int8_weights",
            _biased(Node("Conv2D", small(1, 4, 5, 2), _dequantised(3, 3, 2, 4), **_SAME)),
        ),
        chain("dilated_along_time", _dilated_along_time(), edge=Edge.DILATION),
        chain("batch_norm_in_training", _in_training(_convolved())),
        chain(
            "weights_also_multiplied",
            _normalised(Node("Conv2D", small(1, 4, 5, 2), _shared_filter, **_SAME)),
            Node("Mul", _shared_filter, small(4)),
            edge=Edge.SHARED,
        ),
        accuracy=summed(12),
    ),
    extend(
        "MatMul",
        chain("int8_weights", _biased(Node("MatMul", small(3, 5), _dequantised(5, 4)))),
        chain("tied_embedding", _tied_embedding(), edge=Edge.SHARED),
        accuracy=summed(4),
    ),
    *(extend(last.op, chain(name, last), accuracy=summed(4)) for name, last in _FUSED.items()),
    *(extend(last.op, chain(name, last)) for name, last in _MOVED.items()),
    extend("Conv2D", *_convolution_chains("Conv2D"), accuracy=summed(12)),
    extend(
        "DepthwiseConv2dNative", *_convolution_chains("DepthwiseConv2dNative"), accuracy=summed(12)
    ),
    extend(
        "MatMul",
        *(chain(f"bias_{name}", then(_biased(_dense()))) for name, then in _ACTIVATIONS.items()),
        chain("transposed_then_bias", _biased(_dense(transpose_b=True))),
        chain("transposed_then_add", Node("AddV2", _dense(transpose_b=True), const(small(4)))),
        chain(
            "add_a_column",
            Node("AddV2", Node("MatMul", small(4, 3), const(small(3, 4))), const(small(4, 1))),
        ),
        chain(
            "after_transpose",
            Node("MatMul", Node("Transpose", small(4, 4), [1, 0]), small(4, 4), transpose_a=True),
        ),
        chain(
            "after_convolution_and_flatten",
            Node(
                "MatMul",
                Node("Reshape", _convolved(small(1, 2, 3, 2)), [1, -1]),
                const(unit(24, 3)),
            ),
            accuracy=summed(16),
        ),
        accuracy=summed(4),
    ),
    extend(
        "BatchMatMulV2",
        chain("attention", _attention()),
        chain("attention_with_heads", _attention_with_heads()),
        chain(
            "after_transpose",
            Node("BatchMatMulV2", Node("Transpose", small(3, 3, 3), [1, 0, 2]), small(3, 3, 2)),
        ),
        accuracy=summed(4),
    ),
    extend(
        "MaxPool",
        chain(
            "after_zero_pad",
            Node("MaxPool", Node("Pad", between(-9, 1)(1, 4, 4, 2), _BORDER), **_HALVING),
            edge=Edge.PADDING,
        ),
        chain(
            "after_negative_scale",
            Node("MaxPool", Node("Mul", data(1, 5, 5, 2), _SCALES_OF_BOTH_SIGNS), **_HALVING),
            accuracy=ROUNDED,
        ),
    ),
    extend(
        "AvgPool",
        chain(
            "after_zero_pad",
            Node("AvgPool", Node("Pad", data(1, 4, 4, 2), _BORDER), **_HALVING),
            edge=Edge.PADDING,
        ),
        accuracy=summed(1),
    ),
    extend("Erf", chain("gelu", _gelu(data(3, 7))), accuracy=FUNCTION),
    extend(
        "Tanh",
        chain("gelu", _tanh_gelu(data(3, 7), 0.044715)),
        chain("gelu_with_another_constant", _tanh_gelu(data(3, 7), 0.0625)),
        accuracy=FUNCTION,
    ),
    extend(
        "Sigmoid",
        chain("swish", _gated(_wide(3, 7), lambda x: Node("Sigmoid", x))),
        chain(
            "swish_with_beta", _gated(_wide(3, 7), lambda x: Node("Sigmoid", Node("Mul", 1.702, x)))
        ),
        chain("gates_another_tensor", Node("Mul", data(3, 7), Node("Sigmoid", data(3, 7)))),
        accuracy=FUNCTION,
    ),
    extend(
        "Softplus",
        chain("mish", _gated(_wide(3, 7), lambda x: Node("Tanh", Node("Softplus", x)))),
        accuracy=FUNCTION,
    ),
    extend(
        "Relu6",
        chain(
            "hard_swish",
            _gated(_wide(3, 7), lambda x: Node("Mul", Node("Relu6", Node("AddV2", x, 3.0)), 1 / 6)),
        ),
        chain(
            "hard_swish_with_another_offset",
            _gated(_wide(3, 7), lambda x: Node("Mul", Node("Relu6", Node("AddV2", x, 2.0)), 1 / 6)),
        ),
        accuracy=FUNCTION,
    ),
    extend(
        "Relu",
        chain("prelu", _prelu(data(1, 3, 3, 3))),
        chain("after_negative_scale", Node("Relu", Node("Mul", data(7, 2), _SCALES_OF_BOTH_SIGNS))),
        accuracy=ROUNDED,
    ),
    extend(
        "Maximum",
        chain("leaky_relu", _scaled_maximum(data(3, 7), 0.125)),
        # The factor is a vector: with oneDNN, Grappler turns even a scalar above 1 into LeakyRelu.
        chain("factors_above_one", _scaled_maximum(data(3, 7), const(among(1.5, edges=())(7)))),
        chain("clip", Node("Maximum", Node("Minimum", _wide(3, 7), 5.0), -1.0)),
        accuracy=ROUNDED,
    ),
    extend(
        "Rsqrt",
        chain("layer_norm", _layer_norm(data(2, 3, 5), [-1], 0.001)),
        chain(
            "layer_norm_small_variance",
            _layer_norm(between(-0.01, 0.01)(2, 3, 5), [2], 0.001),
            edge=Edge.TINY,
        ),
        chain("instance_norm", _layer_norm(data(2, 3, 4, 2), [1, 2], 0.25)),
        chain("l2_normalise", _l2_normalised(data(3, 5), -1)),
        chain(
            "l2_normalise_columns_with_zeros",
            _l2_normalised(fed([[0.0, 3.0, 1e-7], [0.0, -4.0, 0.0]]), 0),
            edge=Edge.ZERO,
        ),
        accuracy=summed(2),
    ),
    extend(
        "Exp",
        chain(
            "log_sum_exp",
            _log_sum_exp(fed([[1000.0, 999.0], [-1000.0, -1001.5], [0.5, 1.0]])),
            edge=Edge.LARGE,
        ),
        accuracy=FUNCTION,
    ),
    extend(
        "Softmax",
        chain(
            "along_channels_first",
            Node(
                "Transpose",
                Node("Softmax", Node("Transpose", data(2, 3, 3, 3), [0, 3, 2, 1])),
                [0, 3, 2, 1],
            ),
        ),
        accuracy=FUNCTION,
    ),
    extend(
        "Reshape",
        chain("channel_shuffle", _channel_shuffle()),
        chain("after_convolution", Node("Reshape", _convolved(), [1, 10, 8]), accuracy=summed(8)),
    ),
    extend(
        "ConcatV2",
        chain(
            "after_convolutions",
            Node("ConcatV2", (_convolved(), _convolved()), 2),
            accuracy=summed(8),
        ),
        chain("after_split_in_another_order", _rejoined("ConcatV2")),
        chain(
            "nested_on_another_axis",
            Node("ConcatV2", (Node("ConcatV2", (data(1, 2), data(1, 2)), 0), data(2, 2)), 1),
        ),
    ),
    extend(
        "Mean",
        chain("after_convolution", Node("Mean", _convolved(), [1, 3])),
        chain(
            "after_transpose",
            Node("Mean", Node("Transpose", data(2, 3, 3, 3), [0, 3, 1, 2]), [2, 3]),
        ),
        accuracy=summed(8),
    ),
    extend("Pack", chain("after_unpack_on_another_axis", _rejoined("Pack"))),
    extend("Pad", chain("twice", Node("Pad", Node("Pad", data(1, 2, 3, 2), _BORDER), _BORDER))),
    extend("StridedSlice", chain("twice", _every_other(_every_other(data(13))))),
    extend("Minimum", chain("relu_capped_at_4", Node("Minimum", Node("Relu", _wide(3, 7)), 4.0))),
    extend("Sqrt", chain("of_square", Node("Sqrt", Node("Square", data(3, 7)))), accuracy=FUNCTION),
    *(
        extend(op, chain("after_negation", Node(op, Node("Neg", data(4, 5)), 1)))
        for op in ("Max", "ArgMax")
    ),
]
