"""Graphs of one op each, fed through a placeholder so that an importer has to compute them."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from seeded import Weights

IMAGES = (1, 7, 6, 3)


def one_op(op: Callable[[tf.Tensor], tf.Tensor], dtype: str = "float32") -> Any:
    return tf.function(op).get_concrete_function(tf.TensorSpec(IMAGES, dtype, name="x"))


def conv2d(padding: str, stride: int) -> Any:
    kernel = Weights(seed=4).kernel((3, 3, 3, 4), fan_in=27)
    return one_op(lambda x: tf.nn.conv2d(x, kernel, stride, padding))


def pool(kind: str, padding: str) -> Any:
    op = {"max": tf.nn.max_pool2d, "average": tf.nn.avg_pool2d}[kind]
    return one_op(lambda x: op(x, 3, 2, padding))


def resize(method: str) -> Any:
    return one_op(lambda x: tf.image.resize(x, (10, 9), method))


def reverse(dtype: str) -> Any:
    return one_op(lambda x: tf.reverse(x, [1, 3]), dtype)
