"""Models that the converters take as they are must also convert once persistor has frozen them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from persistor.runtimes.interface import run_once
from persistor.runtimes.preparing import prepare
from persistor.runtimes.registry import find_runtime, load_runtime
from tests.planted import seeded
from tests.saved_models import assert_close, ops_of, run_model, run_plainly

converters = pytest.mark.parametrize("runtime", ["onnxruntime", "litert"])
STEPS = seeded(2, 4, 2)
WORDS = np.array([b"pear", b"kiwi", b"fig"], object)


def prepared(source, x):
    run, stored = run_model(source, {"x": x})
    return prepare(stored.graph, {"x": x}, list(run.predictions))


def output_on(runtime, subgraph):
    return run_once(load_runtime(find_runtime(runtime)), subgraph).arrays[subgraph.outputs[0]]


def saved(folder, function, spec, **tracked):
    module = tf.Module()
    for name, value in tracked.items():
        setattr(module, name, value)
    module.serve = tf.function(function, input_signature=[spec])
    tf.saved_model.save(module, str(folder), module.serve)
    return folder


def masked_lstm(folder):
    x, ids = tf_keras.Input((4,), dtype="int32", name="x"), np.int32([[3, 1, 0, 0], [5, 2, 4, 0]])
    vectors = tf_keras.layers.Embedding(6, 3, "he_normal", mask_zero=True)(x)
    model = tf_keras.Model(x, tf_keras.layers.LSTM(3)(vectors))
    return model, ids, model(ids)


def stateful_gru(folder):
    x = tf_keras.Input((4, 2), batch_size=2, name="x")
    model = tf_keras.Model(x, tf_keras.layers.GRU(3, stateful=True)(x))
    model(STEPS * 2)
    saved(
        folder,
        lambda x: model(x),
        tf.TensorSpec(STEPS.shape, name="x"),
        weights=model.variables,
        state=model.layers[1].states,
    )
    return folder, STEPS, model(STEPS)


def exported_lstm(folder):
    x = keras.Input((None, 2), name="x")
    steps = keras.layers.SimpleRNN(3, return_sequences=True)(x)
    model = keras.Model(x, keras.layers.LSTM(3, return_sequences=True)(steps))
    model.export(str(folder))
    return folder, STEPS, model(STEPS)


@pytest.fixture(scope="module", params=[masked_lstm, stateful_gru, exported_lstm])
def recurrent(request, tmp_path_factory):
    source, x, expected = request.param(tmp_path_factory.mktemp("rnn"))
    return prepared(source, x), expected


@converters
def test_recurrent_layers_convert(recurrent, runtime):
    subgraph, expected = recurrent
    np.testing.assert_allclose(output_on(runtime, subgraph), expected, atol=1e-5)


@converters
@pytest.mark.parametrize("is_saved", [True, False])
def test_lookup_tables_convert(tmp_path, runtime, is_saved):
    tables = [
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, np.int64(ids)), -1)
        for keys, ids in ((["fig", "pear"], [4, 7]), (["kiwi"], [100]))
    ]

    def look_up(x):
        return tables[0].lookup(x) + tables[1].lookup(x) + tables[0].size()

    spec = tf.TensorSpec([None], tf.string, "x")
    live = tf.function(look_up, input_signature=[spec])
    source = saved(tmp_path, look_up, spec, tables=tables) if is_saved else live
    assert output_on(runtime, prepared(source, WORDS)).tolist() == [8, 101, 5]


def test_update_that_reaches_the_output_becomes_a_plain_op(tmp_path):
    total = tf.Variable(1.0)

    def add(x):
        before = total.read_value()
        total.assign_add(x)
        return before + total

    subgraph = prepared(
        saved(tmp_path, add, tf.TensorSpec([], name="x"), total=total), np.array(5, "f4")
    )
    assert "VarHandleOp" not in ops_of(subgraph.graph)
    assert_close(run_plainly(subgraph.graph, subgraph.inputs, ["output_0"])["output_0"], 7)
