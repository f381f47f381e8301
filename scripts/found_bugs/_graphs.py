"""The bugs that need several ops, each as a tiny graph. `_reports` turns one into a bug report.

A graph is a function, followed by the shape of each input. A size of None is unknown: it is 2 in
the first run, and 3 in a second run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from scripts.found_bugs._tracing import counting

Shape = Sequence[int | None]
raw: Any = tf.raw_ops


def _conv(x: Any, weights: Any, stride: int = 1) -> Any:
    return raw.Conv2D(input=x, filter=weights, strides=[1, stride, stride, 1], padding="VALID")


def _dilated(x: Any, layer: Callable[[Any], Any], rate: int = 2, padding: int = 0) -> Any:
    """Applies `layer` between the two ops with which TensorFlow dilates a convolution."""
    blocks = tf.space_to_batch(x, [rate, rate], [[padding, padding]] * 2)
    return tf.batch_to_space(layer(blocks), [rate, rate], [[0, 0], [0, 0]])


def _strided_dilated(x: Any) -> Any:
    return _dilated(x, lambda blocks: _conv(blocks, counting(3, 3, 1, 1), stride=2), 3, 3)


def _dilated_with_inner_output(x: Any) -> Any:
    y = _dilated(x, lambda blocks: _conv(blocks, counting(1, 1, 2, 2)))
    return y.op.inputs[0], y


def _transposed_conv_with_bias(x: Any) -> Any:
    sizes = tf.shape(x) * [1, 2, 2, 3]
    y = tf.nn.conv2d_transpose(x, counting(1, 1, 3, 1), sizes, 2, "VALID")
    return tf.nn.bias_add(y, counting(3))


def _pool(x: Any) -> Any:
    return tf.nn.avg_pool2d(x, 1, 1, "VALID")


def _gelu_with_shared_half(x: Any) -> Any:
    half = 0.5 * x
    curve = tf.tanh((x + 0.044715 * tf.pow(x, 3.0)) * math.sqrt(2 / math.pi))
    return -(half * tf.raw_ops.Add(x=1.0, y=curve)), tf.sin(half)


def _layer_norm(x: Any) -> Any:
    mean = tf.reduce_mean(x, 0, keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, mean), 0, keepdims=True)
    scale = counting(2) * tf.math.rsqrt(variance + 2.0)
    return scale * x + (counting(2) + 3 - mean * scale)


def _reshape_between_transposes(x: Any) -> Any:
    y = tf.reshape(tf.transpose(x, [1, 2, 0]), [2, 2, -1])
    return tf.transpose(tf.transpose(y, [2, 0, 1]), [0, 2, 1])


def _sum_into_conv_and_pack(x: Any, y: Any, z: Any) -> Any:
    total = x + y
    return _conv(total, counting(1, 1, 2, 2), stride=2), tf.stack([z, total])


GRAPHS: dict[str, dict[str, tuple[Callable[..., Any], *tuple[Shape, ...]]]] = {
    "litert": {
        "matmul_relu": (lambda x, y: tf.nn.relu(tf.matmul(x, y)), [2, 2], [2, 2]),
        "minus_transpose": (lambda x: counting(2, 1, 1) - tf.transpose(x, [0, 2, 1]), [2, 2, 2]),
        "l2_norm_axes": (
            lambda x: x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), [2, 0], keepdims=True)),
            [2, 2, 2],
        ),
        "tile_add": (lambda x, y: y + tf.tile(x, [2, 1, 1]), [None, None, 2], [2]),
        "bias_rank": (
            lambda x: ((y := tf.matmul(x, counting(2, 2))), y + counting(1, 1, 1)),
            [2, 2],
        ),
        "transpose_squeeze": (lambda x: tf.squeeze(tf.transpose(x, [2, 0, 1]), [-3]), [None, 2, 1]),
        "strided_dilated": (_strided_dilated, [1, 6, 6, 1]),
        "add_raises_rank": (
            lambda x: tf.nn.depthwise_conv2d(
                x + counting(1, 1, 1, 1), counting(1, 1, 2, 2), [1, 2, 2, 1], "VALID"
            ),
            [1, 2, 2],
        ),
        "bias_inside_dilation": (
            lambda x: _dilated(
                x, lambda b: tf.nn.bias_add(_conv(b, counting(1, 1, 1, 3)), counting(3))
            ),
            [1, 2, 2, 1],
        ),
        "transposed_reshape": (_reshape_between_transposes, [None, 2, 2]),
        "transposed_conv_bias": (
            lambda x: (
                tf.nn.conv2d_transpose(x, counting(2, 2, 2, 1), [2, 2, 2, 2], 2) + counting(1)
            ),
            [2, 1, 1, 1],
        ),
    },
    "onnxruntime": {
        "pool_square": (lambda x: tf.square(_pool(x)), [1, 1, 2, 2]),
        "cast_twice": (lambda x: tf.cast(tf.cast(x, tf.int32), tf.bool), [2, 2]),
        "add_raises_rank": (lambda x: _pool(x) + counting(2, 1, 1, 2, 1), [1, 2, 1, 2]),
        "strided_dilated": (_strided_dilated, [1, 6, 6, 1]),
        "channels_first_bias": (
            lambda x: tf.nn.bias_add(_conv(x, counting(1, 1, 2, 2)), counting(2), "NCHW"),
            [1, 2, 2, 2],
        ),
        "threshold_reversed": (lambda x: x * tf.cast(tf.greater(0.125, x), tf.float32), [2, 2]),
        "shared_dilated": (_dilated_with_inner_output, [1, 2, 2, 2]),
        "transposed_conv_bias": (_transposed_conv_with_bias, [None, None, None, 1]),
        "two_biases": (
            lambda x: tf.nn.bias_add(
                tf.nn.bias_add(_conv(x, counting(1, 1, 2, 2)), counting(2)), counting(2) + 2
            ),
            [1, 1, 2, 2],
        ),
        "gemm_factor": (
            lambda x, y: raw.Add(x=tf.matmul(x, counting(2, 2)), y=counting(1, 1) * 4 * y),
            [2, 2],
            [],
        ),
        "shared_gelu": (_gelu_with_shared_half, [2, 1]),
    },
    "openvino": {
        "transpose_tile": (lambda x: tf.tile(tf.transpose(x, [1, 2, 0]), [1, 1, 2]), [1, 2, 2]),
        "log_softmax": (lambda x: tf.nn.log_softmax(tf.transpose(x)), [2, 2]),
        "strided_dilated": (_strided_dilated, [1, 6, 6, 1]),
        "shared_sum": (_sum_into_conv_and_pack, *[[1, 1, 2, 2]] * 3),
        "transpose_blocks": (
            lambda x: tf.space_to_batch(tf.transpose(x, [1, 2, 0, 3]), [3, 1], [[3, 4], [3, 3]]),
            [1, 1, 2, 2],
        ),
        "layer_norm": (_layer_norm, [2]),
        "expand_then_reduce": (
            lambda x: tf.reduce_max(tf.expand_dims(x, 1), [-4], keepdims=True),
            [None, None, None],
        ),
    },
    "dl4j": {
        "matmul_memory": (lambda x, y: raw.BatchMatMul(x=y, y=-tf.abs(x)), [2, 2], [2, 2]),
    },
    "opencv": {
        "pad_channels": (
            lambda x: _conv(tf.pad(x, [[1, 1]] * 4), counting(1, 1, 3, 1)),
            [1, 1, 3, 1],
        ),
        "channels_first_bias": (
            lambda x: tf.nn.bias_add(_conv(x, counting(1, 1, 2, 2)), counting(2), "NCHW"),
            [1, 2, 2, 2],
        ),
    },
}
