"""Bugs of LiteRT and of TensorFlow's converter to it."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from scripts.found_bugs._tracing import Model, Pair, eagerly, floats, specs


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
