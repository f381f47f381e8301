"""Bugs of XLA on the CPU, under `jit_compile`."""

import numpy as np
import tensorflow as tf

from scripts.found_bugs._tracing import Model, Pair, eagerly, floats


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    compiled = tf.function(lambda *x: model(*x), jit_compile=True, autograph=False)
    return eagerly(model, inputs), np.asarray(compiled(*inputs))


def euclidean_norm() -> Pair:
    return _both(lambda x: tf.math.reduce_euclidean_norm(x, axis=[]), floats(-3))


def list_push_back() -> Pair:
    def model(x: tf.Tensor) -> object:
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[1])
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=[9.0])
        return tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=[1], element_dtype=tf.float32
        )

    return _both(model, floats([1], [2]))
