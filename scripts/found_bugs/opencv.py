"""Bugs of OpenCV's TensorFlow importer."""

import cv2
import numpy as np
import tensorflow as tf

from scripts.found_bugs._tracing import Model, Pair, counting, eagerly, floats, specs


def _both(model: Model, x: np.ndarray) -> Pair:
    """Runs a model on both. An image is transposed to channels-first for OpenCV, and back."""
    graph = tf.function(lambda x: model(x)).get_concrete_function(*specs((x,))).graph
    content = graph.as_graph_def().SerializeToString()
    net = cv2.dnn.readNetFromTensorflow(np.frombuffer(content, np.uint8))
    net.setInput(np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x)
    given = net.forward()
    return eagerly(model, (x,)), given.transpose(0, 2, 3, 1) if given.ndim == 4 else given


def subtraction_from_a_constant() -> Pair:
    return _both(lambda x: 10.0 - x, floats([1, 2]))


def dilated_convolution() -> Pair:
    kernel = tf.ones([2, 2, 1, 1]).numpy()
    return _both(lambda x: tf.nn.conv2d(x, kernel, 1, "VALID", dilations=2), counting(1, 3, 3, 1))


def transposed_weights() -> Pair:
    return _both(lambda x: tf.matmul(x, counting(2, 2), transpose_b=True), floats([1, 0]))


def symmetric_padding() -> Pair:
    sizes = [[0, 0], [0, 0], [1, 0], [0, 0]]
    return _both(lambda x: tf.pad(x, sizes, "SYMMETRIC"), counting(1, 1, 3, 1))
