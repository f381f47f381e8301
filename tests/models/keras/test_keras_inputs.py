"""Inputs that are optional, ragged or sparse."""

import inspect

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from persistor import TensorFlowPersistor
from persistor.errors import ModelError
from tests.keras_runs import assert_close, opened, run_and_replay, sample, seeded

pytestmark = pytest.mark.filterwarnings("ignore")
Q = sample(2, 3, 4)
MASK = np.tril(np.ones((2, 3, 3), bool))


def need_inputs(keras, kind):
    if kind not in inspect.signature(keras.Input).parameters:
        pytest.skip(f"Keras {keras.__version__} has no {kind} inputs")


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    need_inputs(keras3, "optional")
    q = keras3.Input((3, 4), name="q")
    mask = keras3.Input((3, 3), name="mask", dtype="bool", optional=True)
    y = keras3.layers.MultiHeadAttention(1, 2, name="y")(q, q, attention_mask=mask)
    live = seeded(keras3.Model({"q": q, "mask": mask}, y))
    live.save(path := tmp_path_factory.mktemp("optional") / "model.keras")
    return live, path


def test_an_optional_input_may_be_given_or_left_out(attention):
    live, path = attention
    model = opened(path)
    for inputs in ({"q": Q}, {"q": Q, "mask": MASK}):
        run = run_and_replay(model, inputs, intermediates=["*"])
        assert_close(run.predictions["y"], live({"mask": None, **inputs}).numpy())


def test_an_optional_input_is_drawn_only_where_no_inputs_are_given(attention, tmp_path):
    _, path = attention
    assert list(TensorFlowPersistor("a", base_dir=tmp_path).run(path, Q).inputs) == ["q"]
    assert list(TensorFlowPersistor("b", base_dir=tmp_path).run(path).inputs) == ["mask", "q"]


def test_an_optional_input_that_a_layer_needs_is_asked_for():
    need_inputs(keras3, "optional")
    a, b = keras3.Input((4,), name="a"), keras3.Input((4,), name="b", optional=True)
    model = opened(keras3.Model([a, b], keras3.layers.Add(name="y")([a, b])))
    assert [spec.has_default for spec in model.open_inputs(["y"])] == [False, False]
    with pytest.raises(ModelError, match="also needs a value for '?b"):
        model.run({"a": sample(1, 4)}, ["y"])


@pytest.mark.parametrize("ending", [".h5", ".keras"])
def test_a_ragged_input_is_fed_padded_with_the_lengths_of_its_rows(tmp_path, ending):
    x = tf_keras.Input((None, 4), ragged=True, name="x")
    live = seeded(tf_keras.Model(x, tf_keras.layers.GRU(2, name="y")(x)))
    live.save(str(path := tmp_path / f"model{ending}"))
    model = opened(path)
    rows = tf.ragged.constant([Q[0, :1].tolist(), Q[1].tolist()], ragged_rank=1)
    cut = run_and_replay(model, {"x": Q, "x_row_lengths": np.int64([1, 3])})
    assert_close(cut.predictions["y"], live(rows).numpy())
    whole = run_and_replay(model, {"x": Q})
    assert_close(whole.predictions["y"], live(tf.RaggedTensor.from_tensor(Q)).numpy())


def test_ragged_rows_of_ragged_rows_reach_either_keras(keras):
    need_inputs(keras, "ragged")

    class Total(keras.layers.Layer):
        def call(self, rows):
            return tf.reduce_sum(rows, [1, 2])

        def compute_output_shape(self, shape):
            return shape[:1]

    x = keras.Input((None, None), ragged=True, name="x")
    model = opened(keras.Model(x, Total(name="y")(x)))
    run = run_and_replay(model, {"x": Q, "x_row_lengths": np.int64([2, 0])})
    assert_close(run.predictions["y"], [Q[0, :2].sum(), 0])


def test_a_sparse_input_is_fed_as_its_dense_array(keras, tmp_path):
    x = keras.Input((4,), sparse=True, name="x")
    live = seeded(keras.Model(x, keras.layers.Dense(2, name="y")(x)))
    live.save(str(path := tmp_path / "model.keras"))
    values = np.float32([[0, 2, 0, -1], [0, 0, 3, 0]])
    kernel, bias = live.get_weights()
    run = run_and_replay(opened(path), {"x": values})
    assert_close(run.predictions["y"], values @ kernel + bias)
