"""Bugs of OpenVINO's TensorFlow front end and CPU plugin."""

import numpy as np
import openvino
import tensorflow as tf

from scripts.found_bugs._tracing import Model, Pair, eagerly, floats, specs


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    function = tf.function(lambda *x: model(*x), autograph=False)
    converted = openvino.convert_model(function.get_concrete_function(*specs(inputs)).graph)
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    feeds = {f"x{number}:0": values for number, values in enumerate(inputs)}
    return eagerly(model, inputs), compiled(feeds)[0]


def atan2() -> Pair:
    return _both(tf.atan2, floats(-0.0), floats(-1))
