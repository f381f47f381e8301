"""Helpers that make inputs and run TensorFlow, for the file of each runtime."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

Model = Callable[..., object]
Pair = tuple[np.ndarray, np.ndarray]
"""TensorFlow's result, and the runtime's result."""


def floats(*values: object) -> np.ndarray:
    return np.array(values, np.float32)


def ints(*values: object) -> np.ndarray:
    return np.array(values, np.int32)


def counting(*shape: int) -> np.ndarray:
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def specs(inputs: tuple[np.ndarray, ...]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, tf.as_dtype(x.dtype), f"x{i}") for i, x in enumerate(inputs)]


def eagerly(model: Model, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.asarray(model(*map(tf.constant, inputs)))
