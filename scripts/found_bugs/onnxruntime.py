"""Bugs of tf2onnx and ONNX Runtime."""

import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx

from scripts.found_bugs._tracing import Model, Pair, eagerly, ints, specs


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    function = tf.function(lambda *x: model(*x), autograph=False)
    proto, _ = tf2onnx.convert.from_function(function, specs(inputs), opset=18)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {f"x{number}": values for number, values in enumerate(inputs)}
    return eagerly(model, inputs), session.run(None, feeds)[0]


def floor_div() -> Pair:
    return _both(tf.math.floordiv, ints(-7), ints(2))
