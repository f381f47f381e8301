"""The bodies of Lambda layers find the modules that they were written with."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops
from tensorflow.keras import backend as K

from persistor.errors import ModelError
from tests.keras_runs import assert_close, opened, predict, sample

pytestmark = pytest.mark.filterwarnings("ignore")
X = sample(2, 3, 4)
FACTOR = 3.0


def saved(library, path, *stack):
    live = library.Sequential([library.Input((3, 4), name="x"), *stack])
    live.save(str(path))
    return live


@pytest.mark.parametrize("ending", [".h5", ".keras"])
def test_keras_3_lambdas_find_the_usual_modules_at_any_depth(tmp_path, ending):
    shift = 0.25
    inner = keras.Sequential([keras.Input((3, 4)), layers.Lambda(lambda t: ops.tanh(t) * np.pi)])
    live = saved(
        keras,
        path := tmp_path / f"model{ending}",
        layers.Lambda(lambda t: tf.math.l2_normalize(t, -1)),
        inner,
        layers.TimeDistributed(layers.Lambda(lambda t: keras.ops.sin(t) / math.e)),
        layers.Lambda(lambda t, power=2: tf.keras.activations.sigmoid(t) ** power + shift),
        layers.Lambda(lambda t: K.sum(t, axis=1), output_shape=lambda s: (s[0], s[2])),
    )
    assert_close(predict(opened(path, trust=True), X), live(X).numpy())
    with pytest.raises(ModelError, match="trust: true"):
        opened(path)


@pytest.mark.parametrize("shape", [None, lambda shape: shape], ids=["inferred", "given"])
def test_another_global_is_asked_for_and_taken_from_the_custom_objects(tmp_path, shape):
    x = keras.Input((3, 4), name="x")
    keras.Model(x, layers.Lambda(lambda t: t * FACTOR, shape)(x)).save(path := tmp_path / "m.keras")
    with pytest.raises(ModelError, match="uses 'FACTOR'.*FACTOR: file.py:FACTOR"):
        predict(opened(path, trust=True), X)
    assert_close(predict(opened(path, trust=True, custom_objects={"FACTOR": 3.0}), X), X * 3)


def test_tf_keras_in_a_keras_2_lambda_is_keras_2(tmp_path):
    layer = tf_keras.layers.Lambda(lambda t: tf.keras.activations.hard_sigmoid(t))
    saved(tf_keras, path := tmp_path / "model.h5", layer)
    assert_close(predict(opened(path, trust=True), X), np.clip(0.2 * X + 0.5, 0, 1))
