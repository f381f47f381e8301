"""Bugs of OpenVINO's TensorFlow front end and CPU plugin."""

import numpy as np
import openvino
import tensorflow as tf

from ._tracing import Model, Pair, counting, eagerly, floats, ints, specs


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    function = tf.function(lambda *x: model(*x), autograph=False)
    converted = openvino.convert_model(function.get_concrete_function(*specs(inputs)).graph)
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    feeds = {f"x{number}:0": values for number, values in enumerate(inputs)}
    return eagerly(model, inputs), compiled(feeds)[0]


def atan2() -> Pair:
    return _both(tf.atan2, floats(-0.0), floats(-1))


def lrn() -> Pair:
    return _both(lambda x: tf.nn.lrn(x, depth_radius=1), counting(1, 1, 1, 3))


def pad_then_same_conv() -> Pair:
    def model(x: tf.Tensor) -> object:
        padded = tf.pad(x, [[0, 0], [0, 0], [1, 1], [0, 0]])
        return tf.nn.conv2d(padded, counting(1, 3, 1, 1), 1, "SAME")

    return _both(model, counting(1, 1, 2, 1))


def int32_floor_mod() -> Pair:
    return _both(tf.math.floormod, ints(2**24 + 1), ints(2))


def hsv_to_rgb() -> Pair:
    return _both(tf.image.hsv_to_rgb, floats([[[1, 1, 1], [0, 1, 1]]]))


def broadcast_args() -> Pair:
    return _both(tf.broadcast_dynamic_shape, ints(0, 3), ints(1, 3))


def cast_nan_to_bool() -> Pair:
    return _both(lambda x: tf.cast(x, tf.bool), floats(np.nan))


def exp_nan() -> Pair:
    return _both(tf.exp, floats(np.nan))


def erf_tiny() -> Pair:
    return _both(tf.math.erf, floats(3e-8))


def int8_product() -> Pair:
    x = np.array([[100, 100]], np.int8)
    return _both(lambda a, b: tf.matmul(a, b, output_type=tf.int32), x, x.T.copy())


def prelu() -> Pair:
    slopes = floats(0.5, 0.25)
    image = np.full((1, 2, 1, 2), -4, np.float32)
    return _both(lambda x: tf.nn.relu(x) + slopes * -tf.nn.relu(-x), image)


def argmax_pool_stride() -> Pair:
    return _both(lambda x: tf.nn.max_pool_with_argmax(x, 2, 1, "SAME")[0], counting(1, 2, 2, 1))


def suppression_at_threshold() -> Pair:
    def model(boxes: tf.Tensor, scores: tf.Tensor) -> object:
        return tf.image.non_max_suppression(boxes, scores, 2, iou_threshold=0.0)

    return _both(model, floats([0, 0, 1, 1], [5, 5, 6, 6]), floats(0.9, 0.8))


def scatter_nd() -> Pair:
    return _both(lambda i, x: tf.scatter_nd(i, x, [2]), ints([0], [0]), floats(1, 2))


def loop_swap() -> Pair:
    def model(a: tf.Tensor, b: tf.Tensor) -> object:
        return tf.while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, b, a), (0, a, b))[2]

    return _both(model, floats(1), floats(2))
