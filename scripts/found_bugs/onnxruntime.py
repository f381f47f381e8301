"""Bugs of tf2onnx and ONNX Runtime."""

import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx

from ._tracing import Model, Pair, counting, eagerly, floats, ints, specs


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    function = tf.function(lambda *x: model(*x), autograph=False)
    proto, _ = tf2onnx.convert.from_function(function, specs(inputs), opset=18)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {f"x{number}": values for number, values in enumerate(inputs)}
    return eagerly(model, inputs), session.run(None, feeds)[0]


def floor_div() -> Pair:
    return _both(tf.math.floordiv, ints(-7), ints(2))


def greater() -> Pair:
    return _both(tf.greater, ints(2**24 + 1), ints(2**24))


def adjust_saturation() -> Pair:
    return _both(lambda x: tf.image.adjust_saturation(x, 0.5), floats([[0, 0, 1]]))


def bias_add_v1() -> Pair:
    image = np.zeros((1, 2, 1, 2), np.float32)
    return _both(lambda x: tf.raw_ops.BiasAddV1(value=x, bias=floats(1, 2)), image)


def cast_to_bfloat16() -> Pair:
    return _both(lambda x: tf.cast(x, tf.bfloat16), floats(2**20))


def conv_transpose_padding() -> Pair:
    def model(x: tf.Tensor) -> object:
        padding = [[0, 0], [0, 0], [1, 0], [0, 0]]
        return tf.nn.conv2d_transpose(x, counting(1, 2, 1, 1), [1, 1, 3, 1], [1, 2], padding)

    return _both(model, counting(1, 1, 2, 1))


def ctc_blank_index() -> Pair:
    def model(x: tf.Tensor) -> object:
        return tf.nn.ctc_greedy_decoder(x, [2], blank_index=0)[0][0].values

    return _both(model, floats([[9, 0, 0]], [[0, 0, 9]]))


def dynamic_stitch() -> Pair:
    return _both(lambda i, x: tf.dynamic_stitch([i], [x]), ints(0, 1, 1), floats(5, 6, 7))


def set_diag() -> Pair:
    return _both(lambda x, d: tf.linalg.set_diag(x, d, k=(0, 1)), counting(2, 2), counting(2, 2))


def one_hot() -> Pair:
    return _both(lambda x: tf.one_hot(x, 3), ints(-1))


def quantize_bits() -> Pair:
    def model(x: tf.Tensor) -> object:
        return tf.quantization.quantize_and_dequantize_v2(x, -4, 3.5, num_bits=4, range_given=True)

    return _both(model, floats(1.3))


def scatter_nd() -> Pair:
    return _both(lambda i, x: tf.scatter_nd(i, x, [2]), ints([0], [0]), floats(1, 2))


def segment_max() -> Pair:
    return _both(tf.math.segment_max, floats(5), ints(1))


def resize_area() -> Pair:
    return _both(lambda x: tf.raw_ops.ResizeArea(images=x, size=[1, 1]), counting(1, 1, 4, 1))


def resize_bicubic() -> Pair:
    return _both(lambda x: tf.raw_ops.ResizeBicubic(images=x, size=[1, 4]), counting(1, 1, 2, 1))


def select() -> Pair:
    return _both(tf.where, np.array([True]), floats(1), floats(np.inf))


def truncate_div() -> Pair:
    return _both(tf.truncatediv, floats(7), floats(2))


def gather_strings() -> Pair:
    words = np.array([["a", "b"], ["c", "d"]], object)
    expected, actual = _both(lambda x: tf.gather(x, [1]), words)
    return expected.astype(str), actual.astype(str)
