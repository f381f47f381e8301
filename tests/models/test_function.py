import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.models.function import open_function
from persistor.models.protocol import OpenOptions

X = np.array([[1, 2], [3, 4]], np.float32)
SPEC = tf.TensorSpec([None, 2])


def opened(function, *specs):
    return open_function(tf.function(function, input_signature=specs), OpenOptions())


def predict(model, **inputs):
    return model.run(inputs, model.own_outputs()).predictions


def test_inputs_take_spec_or_argument_names_and_outputs_their_keys():
    named = tf.TensorSpec([None, 2], name="Second")
    model = opened(lambda first, b: {"sum": first + b, "first": -first}, SPEC, named)
    specs = model.open_inputs(model.own_outputs())
    assert {(spec.name, spec.shape) for spec in specs} == {
        *(("first", (None, 2)), ("Second", (None, 2)))
    }
    predictions = predict(model, first=X, Second=X)
    assert list(predictions) == ["first_1", "sum"]
    np.testing.assert_array_equal(predictions["sum"], 2 * X)
    np.testing.assert_array_equal(predictions["first_1"], -X)


def test_unnamed_outputs_are_numbered():
    assert opened(lambda x: x, SPEC).own_outputs() == ["output"]
    predictions = predict(opened(lambda x: (x + 1, None, x + 2), SPEC), x=X)
    assert {name: value[0, 0] for name, value in predictions.items()} == {
        "output_0": 2,
        "output_2": 3,
    }


def test_an_output_needs_only_its_own_inputs():
    weight = tf.Variable(2.0)
    model = opened(lambda a, b: {"p": a * weight, "q": b * weight}, SPEC, SPEC)
    assert [spec.name for spec in model.open_inputs(["q"])] == ["b"]


def looping():
    weight, offset = tf.Variable(X), tf.constant(np.arange(200, dtype=np.float32))

    @tf.function
    def step(x):
        return x @ weight + offset[1]

    @tf.function(input_signature=[SPEC])
    def function(x):
        for i in tf.range(3):
            x = step(x) if i > 0 else x * weight[0]
        return step(x) + tf.reduce_max(offset)

    return function


def test_variables_are_frozen_inside_loops_and_calls():
    function = looping()
    model = open_function(function.get_concrete_function(), OpenOptions())
    expected = (((X * X[0]) @ X + 1) @ X + 1) @ X + 200
    np.testing.assert_array_equal(predict(model, x=X)["output"], expected)


def test_bytes_do_not_depend_on_what_was_traced_before():
    graphs = {open_function(looping(), OpenOptions()).freeze(["x"], ["output"]).data for _ in "abc"}
    assert len(graphs) == 1


def test_lookup_tables_are_stored_in_the_graph():
    def build():
        pairs = tf.lookup.KeyValueTensorInitializer(list("abcdefgh"), tf.range(8, dtype=tf.int64))
        table = tf.lookup.StaticHashTable(pairs, -1)
        return opened(lambda words: table.lookup(words), tf.TensorSpec([None], tf.string))

    model = build()
    for _ in range(2):
        assert predict(model, words=np.array([b"c", b"?"], object))["output"].tolist() == [2, -1]
    assert model.freeze(["words"], ["output"]).data == build().freeze(["words"], ["output"]).data


def test_tables_of_different_types_each_keep_their_own():
    def static(keys, values, default):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)

    ids = static(["a", "b"], tf.constant([7, 9], tf.int64), -1)
    names = static(tf.constant([9, 7], tf.int64), ["nine", "seven"], "?")
    weights = static(["a", "b"], [0.5, 1.5], 0.0)
    rows = tf.lookup.experimental.MutableHashTable(tf.string, tf.float64, [0.0, -1.0])
    rows.insert(["b"], tf.constant([[3, 4]], tf.float64))
    model = opened(
        lambda w: {"name": names[ids[w]], "weight": weights[w], "row": rows.lookup(w)},
        tf.TensorSpec([None], tf.string),
    )
    predictions = predict(model, w=np.array([b"b", b"c"], object))
    assert {name: value.tolist() for name, value in predictions.items()} == {
        "name": [b"nine", b"?"],
        "weight": [1.5, 0],
        "row": [[3, 4], [0, -1]],
    }


def test_a_dense_table_is_sent_to_a_saved_model():
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, 0, -2)
    with pytest.raises(ModelError, match="DenseHashTable.*SavedModel"):
        opened(lambda keys: table.lookup(keys), tf.TensorSpec([None], tf.int64))


def test_assertions_survive_freezing():
    def function(x):
        tf.debugging.assert_positive(x, message="must be positive")
        return x

    with pytest.raises(ModelError, match="must be positive"):
        predict(opened(function, SPEC), x=-X)


def test_a_function_without_a_signature_is_told_to_get_one():
    with pytest.raises(ModelError, match="input_signature"):
        open_function(tf.function(lambda x: x), OpenOptions())


def test_a_function_without_inputs_needs_no_signature():
    model = open_function(tf.function(lambda: tf.range(3)), OpenOptions())
    assert predict(model)["output"].tolist() == [0, 1, 2]
