import gc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from persistor import TensorFlowPersistor
from persistor.errors import ModelError
from persistor.models.keras import is_keras_model
from persistor.models.keras_internals import fresh_names
from persistor.reports.sentences import sentence
from tests.keras_runs import assert_close, opened, predict, run_and_replay, sample, seeded

X = sample(3, 4)


def classifier(keras):
    layers = keras.layers
    stack = [
        keras.Input((4,), name="x"),
        layers.Dense(5, name="hidden"),
        layers.BatchNormalization(name="norm"),
        layers.Dropout(0.5, name="drop"),
        layers.Dense(2, name="logits"),
    ]
    return seeded(keras.Sequential(stack))


def dense(layer, x):
    kernel, bias = layer.get_weights()
    return x @ kernel + bias


def test_it_runs_in_inference_mode(keras):
    live = classifier(keras)
    scale, offset, mean, variance = live.get_layer("norm").get_weights()
    hidden = dense(live.get_layer("hidden"), X)
    normalised = (hidden - mean) / np.sqrt(variance + 1e-3) * scale + offset
    assert is_keras_model(live)
    assert not is_keras_model(live.layers[0])
    run = run_and_replay(opened(live), {"x": X})
    assert_close(run.predictions["logits"], dense(live.get_layer("logits"), normalised))
    assert not run.warnings + run.notes + run.repairs


def test_intermediates_are_the_layers_on_the_way_and_change_no_bit(keras):
    live = classifier(keras)
    model = opened(live)
    run = run_and_replay(model, {"x": X}, intermediates=["*"])
    assert list(run.intermediates) == ["hidden", "norm", "drop", "logits"]
    assert_close(run.intermediates["hidden"], dense(live.get_layer("hidden"), X))
    plain = model.run({"x": X}, ["logits"]).predictions["logits"]
    assert plain.tobytes() == run.predictions["logits"].tobytes()
    assert list(model.run({"x": X}, ["norm"], ["*"]).intermediates) == ["hidden", "norm"]
    assert list(model.run({"x": X}, ["logits"], ["h*"]).intermediates) == ["hidden"]
    with pytest.raises(ModelError, match="'hiden' matches no layer.*Did you mean 'hidden'"):
        model.run({"x": X}, ["logits"], ["hiden"])


def test_names_are_found_in_every_spelling_or_the_nearest_is_offered(keras):
    model = opened(classifier(keras))
    assert model.find_output("graph/norm:0") == "norm"
    spec = model.find_input("x:0")
    assert (spec.name, spec.dtype, spec.shape) == ("x", np.float32, (None, 4))
    with pytest.raises(ModelError, match="no layer 'logit'.*Did you mean 'logits'"):
        model.find_output("logit")
    with pytest.raises(ModelError, match="has 1 output"):
        model.find_output("logits:1")
    with pytest.raises(ModelError, match="no input 'hidden'.*Its inputs: x"):
        model.find_input("hidden")


def test_variables_are_named_by_layer(keras):
    assert opened(classifier(keras)).variables()[:5] == [
        ("hidden/kernel", (4, 5), True),
        ("hidden/bias", (5,), True),
        ("norm/gamma", (5,), True),
        ("norm/beta", (5,), True),
        ("norm/moving_mean", (5,), False),
    ]


def test_dicts_of_inputs_and_outputs(keras):
    a, b = keras.Input((4,), name="a"), keras.Input((2,), name="b", dtype="int32")
    left, right = keras.layers.Dense(2, name="left"), keras.layers.Embedding(3, 2, name="right")
    live = seeded(keras.Model({"z": a, "y": b}, {"second": left(a), "first": right(b)}))
    model = opened(live)
    ids = np.array([[0, 2]] * 3, np.int32)
    run = run_and_replay(model, {"a": X, "b": ids})
    assert_close(run.predictions["left"], dense(left, X))
    assert_close(run.predictions["right"], right.get_weights()[0][ids])
    assert (model.find_input("y").name, model.find_output("second")) == ("b", "left")
    assert [spec.name for spec in model.open_inputs(["left"])] == ["a"]
    assert_close(run_and_replay(model, {"a": X}, ["left"]).predictions["left"], dense(left, X))
    with pytest.raises(ModelError, match="also needs a value for b"):
        model.run({"a": X}, ["right"])


def test_an_outputs_key_beats_a_layer_or_an_input_of_that_name(keras):
    x = keras.Input((4,), name="x")
    first, second = keras.layers.Dense(2, name="scores"), keras.layers.Dense(4, name="last")
    live = seeded(keras.Model(x, {"scores": keras.layers.ReLU()(first(x)), "x": second(x)}))
    model = opened(live)
    names = [model.find_output(name) for name in ("scores", "x", "scores_inner")]
    predictions = run_and_replay(model, {"x": X}, names).predictions
    assert (dense(first, X) < 0).any()
    assert_close(predictions[names[0]], np.maximum(dense(first, X), 0))
    assert_close(predictions[names[1]], dense(second, X))
    assert_close(predictions[names[2]], dense(first, X))
    assert model.find_input("x").name == "x"


def test_a_subclassed_models_key_beats_its_layer(keras):
    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.mix = keras.layers.Dense(4, name="scores")

        def call(self, x):
            return {"scores": -self.mix(x)}

    live = Head()
    live(X)
    run = run_and_replay(opened(seeded(live)), {"x": X}, intermediates=["*"])
    assert_close(run.predictions["scores"], -dense(live.mix, X))
    assert_close(run.intermediates["scores_inner"], dense(live.mix, X))


def test_a_random_crop_freezes_without_its_training_branch(keras):
    live = keras.Sequential([keras.Input((6, 6, 1), name="x"), keras.layers.RandomCrop(2, 2)])
    images = sample(2, 6, 6, 1)
    run = run_and_replay(opened(live), {"x": images})
    assert_close(*run.predictions.values(), live(images, training=False).numpy())
    assert not run.warnings


def test_a_shared_layer_counts_its_calls_in_the_order_written(keras):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    shared = keras.layers.Dense(4, name="shared")
    first, second = shared(a), shared(b)
    # The second call lies deeper, so Keras runs it first.
    live = seeded(keras.Model([a, b], [first, keras.layers.ReLU(name="relu")(second) + first]))
    model = opened(live)
    run = run_and_replay(model, {"a": X, "b": -X}, intermediates=["shared*"])
    assert_close(run.intermediates["shared"], dense(shared, X))
    assert_close(run.intermediates["shared:1"], dense(shared, -X))
    total = np.maximum(dense(shared, -X), 0) + dense(shared, X)
    assert model.own_outputs()[0] == "shared"
    assert_close(run.predictions[model.own_outputs()[1]], total)


def test_nested_models_and_layers_with_several_outputs(keras):
    inner = keras.Sequential([keras.Input((5, 2)), keras.layers.Dense(3, name="mix")], name="inner")
    x = keras.Input((5, 2), name="x")
    outputs = keras.layers.LSTM(2, return_state=True, name="lstm")(inner(x))
    live = seeded(keras.Model(x, list(outputs)))
    model, steps = opened(live), sample(2, 5, 2)
    assert model.own_outputs() == ["lstm", "lstm:1", "lstm:2"]
    assert model.find_output("mix") == "inner/mix"
    run = run_and_replay(model, {"x": steps}, ["lstm:2", "inner/mix"])
    assert_close(run.predictions["lstm:2"], live(steps)[2].numpy())
    assert_close(run.predictions["inner/mix"], dense(inner.get_layer("mix"), steps))


def test_a_subclassed_model_is_named_by_its_parameters_and_keys(keras):
    class Gate(keras.Model):
        def __init__(self):
            super().__init__()
            self.mix = keras.layers.Dense(4, name="mix")

        def call(self, features):
            return {"gated": self.mix(features) * features}

    live = Gate()
    with pytest.raises(ModelError, match="never been called"):
        opened(live).own_outputs()
    live(X[:2])
    run = run_and_replay(opened(seeded(live)), {"features": X}, intermediates=["*"])
    assert_close(run.predictions["gated"], dense(live.mix, X) * X)
    assert list(run.intermediates) == ["mix"]


def test_a_subclassed_model_takes_the_dtype_and_length_of_what_is_fed(keras, tmp_path):
    class Half(keras.Model):
        def call(self, ids):
            return ids // 2

    live, ids = Half(), np.array([[2**24 + 3, 5]])
    live(ids[:, :1])
    fixture = TensorFlowPersistor("half", tmp_path).run(live, ids)
    np.testing.assert_array_equal(fixture.predictions["output"], ids // 2, strict=True)


def test_a_subclassed_models_indices_are_found_to_be_integers(keras):
    class Pick(keras.Model):
        def call(self, given):
            return tf.gather(given["rows"], given["ids"])

    live, ids = Pick(), np.array([2, 0, 0], np.int32)
    live({"rows": tf.constant(X), "ids": tf.constant(ids)})
    model = opened(live)
    assert [model.find_input(name).dtype for name in ("rows", "ids")] == [np.float32, np.int32]
    assert_close(predict(model, ids, X), X[ids])


def test_a_sequential_built_by_a_call_takes_any_batch(keras):
    live = keras.Sequential([keras.layers.Dense(2)])
    live(X[:2])
    assert_close(predict(opened(seeded(live)), X), dense(live.layers[0], X))


def test_a_stateful_layer_starts_reset_and_a_live_one_keeps_its_state(keras):
    layer = keras.layers.GRU(2, stateful=True)
    live = seeded(keras.Sequential([keras.Input(batch_shape=(2, 3, 2), name="x"), layer]))
    steps = sample(2, 3, 2)
    from_reset = live(steps).numpy()
    state = layer.states[0].numpy()
    assert state.any()
    model = opened(live)
    for _ in range(2):
        assert_close(predict(model, steps), from_reset)
    assert "reset state" in sentence(model.run({"x": steps}, model.own_outputs()).notes[0])
    model.close()
    np.testing.assert_array_equal(layer.states[0].numpy(), state)


def test_an_illegal_layer_name_gets_a_legal_one():
    import keras

    layer = keras.layers.Dense(2, name="größe (cm)")
    model = opened(seeded(keras.Sequential([keras.Input((4,), name="my input"), layer])))
    assert model.find_input("my input").name == "my_input"
    assert [model.find_output("größe (cm)")] == model.own_outputs() == ["gr__e__cm_"]
    assert_close(predict(model, X), dense(layer, X))
    assert layer.name == "größe (cm)"


@pytest.mark.parametrize("kind", ["Dropout", "BatchNormalization"])
def test_a_layer_wired_to_training_is_warned_of_and_changes_no_weight(keras, kind):
    class Wired(keras.Model):
        def __init__(self):
            super().__init__()
            settings = {"rate": 0.5} if kind == "Dropout" else {}
            self.wired = getattr(keras.layers, kind)(name="wired", **settings)

        def call(self, x):
            return self.wired(x, training=True)

    live = Wired()
    live(X)
    before = [variable.numpy() for variable in live.variables]
    model = opened(live)
    (warning,) = model.run({"x": X}, ["output"]).warnings
    assert "layer 'wired' is hard-wired to training mode" in sentence(warning)
    assert model.freeze(["x"], ["output"]).data
    np.testing.assert_equal([variable.numpy() for variable in live.variables], before)


def test_training_mode_in_a_functional_model_is_never_silent(keras):
    x = keras.Input((4,), name="x")
    model = opened(keras.Model(x, keras.layers.Dropout(0.5, name="drop")(x, training=True)))
    run = model.run({"x": np.ones((50, 4), np.float32)}, ["drop"])
    assert bool(run.warnings) == (run.predictions["drop"] == 0).any()


def test_dropout_inside_a_lambda_is_warned_of(keras):
    layer = keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), output_shape=(4,), name="mc")
    model = opened(keras.Sequential([keras.Input((4,), name="x"), layer]))
    assert "draws random numbers" in sentence(model.run({"x": X}, ["mc"]).warnings[0])


def test_calling_python_needs_trust(keras):
    calls = []

    def double(x):
        return tf.numpy_function(lambda v: calls.append(v) or 2 * v, [x], tf.float32)

    layer = keras.layers.Lambda(double, output_shape=(4,), name="python")
    live = keras.Sequential([keras.Input((4,), name="x"), layer])
    with pytest.raises(ModelError, match="calls Python"):
        opened(live).run({"x": X}, ["python"])
    assert not calls
    assert_close(opened(live, trust=True).run({"x": X}, ["python"]).predictions["python"], 2 * X)


def test_channels_first_gets_its_golden_from_the_repaired_graph():
    import tf_keras as keras

    layer = keras.layers.Conv2D(2, 1, data_format="channels_first", name="conv")
    model = opened(seeded(keras.Sequential([keras.Input((3, 4, 4), name="x"), layer])))
    images, (kernel, bias) = sample(1, 3, 4, 4), layer.get_weights()
    run = run_and_replay(model, {"x": images})
    expected = np.einsum("nchw,co->nohw", images, kernel[0, 0]) + bias[:, None, None]
    assert_close(run.predictions["conv"], expected)
    assert "channels-first" in sentence(run.repairs[0])
    assert "repaired frozen graph gave the golden" in sentence(run.notes[0])


def test_a_vocabulary_is_frozen_with_the_model(keras):
    lookup = keras.layers.StringLookup(vocabulary=["cat", "dog"], name="ids")
    x = keras.Input((2,), dtype="string", name="words")
    words = np.array([[b"dog", b"emu"]], object)
    model = opened(keras.Model(x, lookup(x)))
    assert predict(model, words).tolist() == [[2, 0]]
    assert model.variables() == []


def test_a_fault_in_the_inputs_is_explained(keras):
    layer = keras.layers.Embedding(3, 2, name="embed")
    model = opened(keras.Sequential([keras.Input((1,), dtype="int32", name="ids"), layer]))
    with pytest.raises(ModelError, match=r"not in \[0, 3\)"):
        model.run({"ids": np.array([[7]], np.int32)}, ["embed"])


def test_closing_leaves_a_live_model_usable(keras):
    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def negated(x):
        return -x

    live = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(negated, output_shape=(4,))])
    call = keras.layers.Layer.__call__
    for _ in range(2):
        model = opened(live)
        assert_close(predict(model, X), -X)
        model.close()
        assert_close(live(X).numpy(), -X)
    assert keras.layers.Layer.__call__ is call


def test_graph_mode_is_refused(keras):
    live = classifier(keras)
    with tf.Graph().as_default(), pytest.raises(ModelError, match="eager execution"):
        opened(live)


def test_batches_and_freezing_share_one_trace(keras):
    traces = []
    layer = keras.layers.Lambda(lambda x: traces.append(x) or -x, output_shape=(4,), name="minus")
    live = keras.Sequential([keras.Input((4,), name="x"), layer])
    traces.clear()
    model = opened(live)
    for size in (1, 3):
        assert_close(run_and_replay(model, {"x": X[:size]}).predictions["minus"], -X[:size])
    assert len(traces) == 1


def recurrent_bytes(keras):
    with fresh_names():
        stack = [keras.Input((3, 2)), keras.layers.LSTM(2), keras.layers.Dense(1)]
        model = opened(seeded(keras.Sequential(stack)))
    assert model.own_outputs() == ["dense"]
    data = model.freeze([spec.name for spec in model.open_inputs(["dense"])], ["dense"]).data
    model.close()
    return data


def test_a_recurrent_graph_has_the_same_bytes_each_time_and_leaves_nothing_behind(keras):
    def functions():
        gc.collect()
        return context.context().list_function_names()

    first = recurrent_bytes(keras)
    before, name = functions(), keras.layers.Dense(1).name
    assert recurrent_bytes(keras) == first
    assert functions() <= before
    assert keras.layers.Dense(1).name == f"dense_{int(name.partition('_')[2] or 0) + 1}"


def test_a_file_that_a_layer_reads_is_reported(keras, tmp_path):
    (path := tmp_path / "gain.txt").write_text("3")

    class Gain(keras.layers.Layer):
        def call(self, x):
            return x * tf.strings.to_number(tf.io.read_file(str(path)))

    live = keras.Sequential([keras.Input(X.shape[1:], name="x"), Gain(name="y")])
    run = opened(live).run({"x": X}, ["y"])
    assert_close(run.predictions["y"], 3 * X)
    assert run.files == (path,)
