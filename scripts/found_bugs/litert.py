"""Bugs of LiteRT and of TensorFlow's converter to it."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from ._tracing import Model, Pair, eagerly, floats, specs


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    function = tf.function(lambda *x: model(*x), autograph=False)
    traced = function.get_concrete_function(*specs(inputs))
    interpreter = Interpreter(
        model_content=tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
    )
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], inputs[int(port["name"].removeprefix("x"))])
    interpreter.invoke()
    output = interpreter.get_output_details()[0]["index"]
    return eagerly(model, inputs), interpreter.get_tensor(output)


def add_n() -> Pair:
    return _both(lambda *x: tf.add_n(x), floats(np.inf), floats(1), floats(2))


def log_nan() -> Pair:
    return _both(tf.math.log, floats(np.nan, np.inf))


def expm1() -> Pair:
    return _both(tf.math.expm1, floats(3e-8))


def fake_quant() -> Pair:
    def model(x: tf.Tensor) -> object:
        return tf.quantization.fake_quant_with_min_max_args(x, -1.1, 2.4, num_bits=3)

    return _both(model, floats(0.3))


def cast_truncate() -> Pair:
    def model(x: tf.Tensor) -> object:
        return tf.cast(tf.raw_ops.Cast(x=x, DstT=tf.bfloat16, Truncate=True), tf.float32)

    return _both(model, floats(1.007))


def suppression_padded() -> Pair:
    def model(boxes: tf.Tensor, scores: tf.Tensor) -> object:
        return tf.image.non_max_suppression(boxes, scores, 3)

    return _both(model, floats([0, 0, 1, 1], [5, 5, 6, 6]), floats(0.8, 0.9))


def quantize_own_range() -> Pair:
    return _both(lambda x: tf.quantization.quantize_and_dequantize_v2(x, 0, 0), floats(-1, 3.5))


def negative_zero() -> Pair:
    return _both(lambda x: 1 / -x, floats(0))


def loop_swap() -> Pair:
    def model(a: tf.Tensor, b: tf.Tensor) -> object:
        return tf.while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, b, a), (0, a, b))[2]

    return _both(model, floats(1), floats(2))


def softplus() -> Pair:
    return _both(tf.nn.softplus, floats(100))
