"""Models that keep state between runs. Expected values come from plain Keras or TensorFlow."""

import contextlib
import importlib

import numpy as np
import pytest
import tensorflow as tf

from persistor.execution.session import GraphRunner
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.state import guess_state, initial_state
from persistor.models.opening import open_model
from persistor.models.protocol import open_options
from persistor.runtimes import tensorflow, xla
from persistor.runtimes.interface import ModelFile
from persistor.runtimes.preparing import prepare
from tests.keras_runs import assert_close, sample, seeded
from tests.saved_models import control_flow, ops_of, run_plainly, save_checkpoint, v1

STEPS = [sample(2, 3, 2, seed=seed) for seed in range(3)]
ROWS = [sample(2, 3, seed=seed) for seed in range(3)]


def opened(source, **options):
    return contextlib.closing(open_model(source, open_options(**options)))


def assert_streams(model, steps, expected, output=None):
    """The model gives `expected` after each reset, and so does its graph in a plain Session."""
    name = output or model.own_outputs()[0]
    assert [spec.name for spec in model.open_inputs([name])] == ["x"]
    for _ in range(2):
        for x, y in zip(steps, expected, strict=True):
            assert_close(model.run({"x": x}, [name]).predictions[name], y)
        frozen = model.freeze(["x"], [name])
        assert model.reset()
    assert model.has_state(["x"], [name])
    state = {}
    for x, y in zip(steps, expected, strict=True):
        values = run_plainly(frozen.graph, {**state, "x": x}, [name, *frozen.state.values()])
        assert_close(values[name], y)
        state = {start: values[end] for start, end in frozen.state.items()}
    return frozen


def recurrent(keras):
    layers = keras.layers
    x = keras.Input(batch_shape=(2, 3, 2), name="x")
    inner = keras.Sequential([layers.LSTM(2, stateful=True, return_sequences=True)], name="inner")
    both = layers.Bidirectional(layers.GRU(2, stateful=True), name="both")
    return seeded(keras.Model(x, layers.Dense(2, "softmax", name="y")(both(inner(x)))))


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize("ending", [".keras", ".h5"])
def test_nested_and_bidirectional_keras_layers_carry_their_state(tmp_path, library, ending):
    live = recurrent(importlib.import_module(library))
    live.save(path := tmp_path / f"model{ending}")
    expected = [live(x).numpy() for x in STEPS]
    with opened(path) as model:
        frozen = assert_streams(model, STEPS, expected)
    assert len(frozen.state) == 4
    assert not any("Variable" in op or "VarHandle" in op for op in ops_of(frozen.graph))


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_layers_and_hidden_logits_come_from_the_same_run_as_the_outputs(library):
    live = recurrent(importlib.import_module(library))
    with opened(live) as model:
        (end,) = model.ends(["x"], ["y"])
        runs = [model.run({"x": x}, ["y", end.tensor], ["both"]) for x in STEPS]
        graph = model.freeze(["x"], ["y", end.tensor]).graph
    kernel, bias = live.get_layer("y").get_weights()
    with GraphRunner(graph, ["x", end.tensor]) as runner:
        for x, run in zip(STEPS, runs, strict=True):
            logits = run.intermediates["both"] @ kernel + bias
            assert_close(run.predictions[end.tensor], logits)
            assert_close(runner.run({"x": x}, [end.tensor])[end.tensor], logits)
            assert_close(tf.nn.softmax(logits).numpy(), live(x).numpy())


def test_a_custom_keras_layer_keeps_state_but_a_counter_is_no_state():
    import keras

    class Delay(keras.layers.Layer):
        def build(self, shape):
            self.last = self.add_weight(shape=(2, 3), initializer="ones", trainable=False)
            self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            before = self.last.value + 0
            self.last.assign(x)
            self.calls.assign_add(1.0)
            return before

    live = keras.Sequential([keras.Input(batch_shape=(2, 3), name="x"), Delay()])
    with opened(live) as model:
        assert len(assert_streams(model, ROWS, [np.ones((2, 3)), *ROWS[:2]]).state) == 1


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_random_generator_is_no_state_and_a_reset_restarts_it(library):
    keras = importlib.import_module(library)
    x = keras.Input(batch_shape=(2, 3, 2), name="x")
    live = keras.Model(x, keras.layers.Dropout(0.5, seed=1, name="y")(x, training=True))

    class Noisy(keras.Model):
        def call(self, x):
            return live(x, training=True)

    noisy = Noisy()
    noisy(STEPS[0])
    with opened(noisy, trust=True) as model:
        (name,) = outputs = model.own_outputs()
        fed = {model.open_inputs(outputs)[0].name: STEPS[0]}
        assert not model.has_state(fed, outputs)
        with GraphRunner(model.freeze(fed, outputs).graph, [*fed, name]) as runner:
            expected = [runner.run(fed, outputs)[name] for _ in range(3)]
        assert not expected[0].all()
        for _ in range(2):
            for values in expected:
                assert_close(model.run(fed, outputs).predictions[name], values)
            assert model.reset()


class Streams(tf.Module):
    def __init__(self):
        self.total, self.other = tf.Variable(tf.ones([2, 3])), tf.Variable(tf.zeros([2, 3]))
        self.calls, self.random = tf.Variable(0), tf.random.Generator.from_seed(1)
        self.history = tf.Variable(tf.zeros([0, 3]), shape=[None, 3])

    def read_after_write(self, x):
        self.calls.assign_add(1)
        return self.total.assign_add(x) * 2

    def two_delays(self, x):
        y = self.total.read_value()
        self.total.assign(self.other)
        self.other.assign(x)
        return y

    def ring(self, x):
        self.total[self.calls % 2].assign(x[0])
        self.other.scatter_nd_add([[self.calls.assign_add(1) % 2]], x[1:])
        return self.total - self.other

    def in_a_loop(self, x):
        for row in x:
            self.total.assign(self.total / 2 + row)
        return self.total + 0

    def in_a_branch(self, x):
        y = self.total * x
        if tf.reduce_sum(x) != 0:
            self.total.assign_sub(x)
        return y

    def growing(self, x):
        return self.history.assign(tf.concat([self.history, x], 0)) + 0

    def counter(self, x):
        self.calls.assign_add(1)
        return x * self.total

    def scratch(self, x):
        self.total.assign(x)
        return self.total * 2

    def noise(self, x):
        return x + self.random.normal([2, 3])


def source_of(method, kind, folder):
    module = Streams()
    function = tf.function(
        getattr(module, method), input_signature=[tf.TensorSpec([2, 3], name="x")]
    )
    if kind == "function":
        return function
    tf.saved_model.save(module, str(folder), signatures=function)
    return folder


KINDS = pytest.mark.parametrize("kind", ["function", "saved model"])


@KINDS
@pytest.mark.parametrize(
    "method", ["read_after_write", "two_delays", "ring", "in_a_loop", "in_a_branch"]
)
def test_a_function_carries_the_variables_that_it_writes(tmp_path, kind, method):
    eager = getattr(Streams(), method)
    expected = [eager(tf.constant(x)).numpy() for x in ROWS]
    with opened(source_of(method, kind, tmp_path)) as model:
        frozen, (name,) = assert_streams(model, ROWS, expected), model.own_outputs()
    inputs = {**initial_state(frozen.graph), "x": ROWS[0]}
    plain = prepare(frozen.graph, inputs, [name, *frozen.state.values()]).graph
    assert ("VarHandleOp" in ops_of(plain)) == method.startswith("in_a")
    for x, y in zip(ROWS, expected, strict=True):
        values = run_plainly(plain, {**inputs, "x": x}, [name, *frozen.state.values()])
        assert_close(values[name], y)
        inputs = {start: values[end] for start, end in frozen.state.items()}


@KINDS
def test_a_state_may_grow(tmp_path, kind):
    with opened(source_of("growing", kind, tmp_path)) as model:
        (name,) = model.own_outputs()
        runs = [model.run({"x": x}, [name]).predictions[name] for x in ROWS]
    assert_close(runs[-1], np.concatenate(ROWS))


@KINDS
@pytest.mark.parametrize("method", ["counter", "scratch", "noise"])
def test_other_variables_that_a_run_writes_are_no_state(tmp_path, kind, method):
    expected = getattr(Streams(), method)(tf.constant(ROWS[0])).numpy()
    with opened(source_of(method, kind, tmp_path)) as model:
        (name,) = model.own_outputs()
        assert not model.has_state(["x"], [name])
        for _ in range(2):
            assert_close(model.run({"x": ROWS[0]}, [name]).predictions[name], expected)


def test_an_inner_tensor_of_a_saved_model_still_follows_the_state(tmp_path):
    with opened(source_of("in_a_branch", "saved model", tmp_path)) as model:
        eager = Streams().in_a_branch
        (inner,) = (n.name for n in model.graph if n.op == "Mul")
        assert_streams(model, ROWS, [eager(tf.constant(x)).numpy() for x in ROWS], inner)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("flow", [1, 2])
def test_a_checkpoint_carries_an_assigned_variable(tmp_path, use_resource, flow):
    def build(x):
        total = v1.get_variable("total", initializer=tf.ones([2, 3]), use_resource=use_resource)
        new = tf.add(total * 0.5, tf.cond(tf.size(x) > 0, lambda: x, lambda: -x), name="new")
        with tf.control_dependencies([total.assign(new)]):
            tf.identity(new, name="y")

    with control_flow(flow):
        prefix = save_checkpoint(tmp_path / "model", build)
    expected = [0.5 + ROWS[0]]
    for x in ROWS[1:]:
        expected.append(expected[-1] / 2 + x)
    with opened(prefix) as model:
        assert_streams(model, ROWS, expected, "y")
        for x, y in zip(ROWS, expected, strict=True):
            assert_close(model.run({"x": x}, ["y"], ["*"]).intermediates["new"], y)


@pytest.mark.parametrize("flow", [1, 2])
def test_batch_statistics_that_only_training_updates_are_no_state(tmp_path, flow):
    def build(x):
        mean = v1.get_variable("mean", initializer=tf.ones([3]), use_resource=flow == 2)

        def train():
            with tf.control_dependencies([mean.assign_sub(x[0], name="AssignMovingAvg")]):
                return x + 0

        is_training = v1.placeholder_with_default(False, [])
        tf.identity(tf.cond(is_training, train, lambda: x - mean), name="y")

    with control_flow(flow):
        prefix = save_checkpoint(tmp_path / "model", build)
    with opened(prefix) as model:
        assert not model.has_state(["x"], ["y"])


@pytest.mark.parametrize("kind", ["scalars", "vectors", "dense", "function"])
def test_a_model_carries_the_table_that_it_fills(tmp_path, kind):
    module, tables = tf.Module(), tf.lookup.experimental
    default = [0.0, 1.0] if kind == "vectors" else 0.0
    if kind == "dense":
        module.table = tables.DenseHashTable(tf.int64, tf.float32, default, -1, -2, 4)
    else:
        module.table = tables.MutableHashTable(tf.int64, tf.float32, default)

    @tf.function(input_signature=[tf.TensorSpec([3], tf.int64, "x")])
    def count(x):
        seen = module.table.lookup(tf.abs(tf.abs(x)))  # It is ready later than the insert.
        module.table.insert(x, tf.fill([3, *np.shape(default)], tf.cast(x[0], tf.float32)))
        module.table.remove(x[:1] - 1)
        return {"y": seen}

    tf.saved_model.save(module, tmp_path, count)
    steps = [np.int64(keys) for keys in ([1, 2, 3], [2, 4, 5], [1, 2, 5], [9, 5, 2])]
    with opened(count if kind == "function" else tmp_path) as model:
        expected = [count(x)["y"].numpy() for x in steps]
        assert [y.reshape(3, -1)[:, 0].tolist() for y in expected[:3]] == [
            [0, 0, 0],
            [1, 0, 0],
            [0, 2, 2],
        ]
        assert_streams(model, steps, expected)


def test_a_keras_layer_carries_its_table_and_its_owner_gets_the_table_back():
    keras = importlib.import_module("keras")
    table, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0), np.int64([1])

    class Counting(keras.layers.Layer):
        def call(self, x):
            table.insert(key, (seen := table.lookup(key)) + 1)
            return x + tf.reshape(seen, [1])

    x = keras.Input((3,), name="x")
    live = keras.Model(x, Counting()(x))
    table.insert(key, [5.0])
    with opened(live) as model:
        assert_streams(model, ROWS, [row + 5 + number for number, row in enumerate(ROWS)])
        model.run({"x": ROWS[0]}, model.own_outputs())
    assert table.lookup(key) == 5


def test_a_frozen_graph_keeps_its_own_table_until_a_reset():
    with tf.Graph().as_default() as graph:
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0, checkpoint=False)
        seen = table.lookup(x := v1.placeholder(tf.int64, [1], "x"))
        with tf.control_dependencies([table.insert(x, seen + 1)]):
            tf.identity(seen, "y")
    with opened(graph.as_graph_def()) as model:
        assert model.has_state(["x"], ["y"])
        for _ in range(2):
            runs = (model.run({"x": np.int64([7])}, ["y"]) for _ in range(3))
            assert [run.predictions["y"].item() for run in runs] == [0, 1, 2]
            model.reset()


def test_a_stored_graph_is_a_model_with_state_again(tmp_path):
    eager = Streams().two_delays
    with opened(source_of("two_delays", "saved model", tmp_path)) as model:
        (path := tmp_path / "frozen.pb").write_bytes(model.freeze(["x"], model.own_outputs()).data)
    with opened(path) as model:
        assert model.own_outputs() == ["output_0"]
        assert_streams(model, ROWS, [eager(tf.constant(x)).numpy() for x in ROWS])


def test_the_fingerprint_of_the_next_state_covers_weights_that_the_first_run_hides():
    def digests(decay, outline):
        total = tf.Variable(tf.zeros([40, 40]))

        @tf.function(input_signature=[tf.TensorSpec([], name="x")])
        def step(x):
            y = total + x
            total.assign(y * decay)
            return y

        with opened(step, outline=outline) as model:
            frozen = model.freeze(["x"], ["output"])
            runs = [model.run({"x": np.float32(1)}, ["output"]) for _ in range(2)]
            assert_close(runs[1].predictions["output"], np.full((40, 40), 1 + decay))
            names = ["output", *frozen.state.values()]
            return [one.digest for one in fingerprint_tensors(frozen.graph, names, ["x"]).values()]

    half, quarter = digests(0.5, outline=False), digests(0.25, outline=False)
    assert (half[0] == quarter[0], half[1] == quarter[1]) == (True, False)
    assert digests(0.5, outline=True) == half


def test_a_model_that_calls_python_cannot_be_reset():
    @tf.function(input_signature=[tf.TensorSpec([2, 3], name="x")])
    def step(x):
        return tf.numpy_function(np.negative, [x], tf.float32)

    with opened(step, trust=True) as model:
        assert model.reset()
        model.run({"x": ROWS[0]}, ["output"])
        assert not model.reset()


def test_a_tensorflow_1_saved_model_carries_its_variable(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2, 3], "x")
        total = v1.get_variable("total", initializer=tf.ones([2, 3]), use_resource=False)
        y = total.assign_add(x) * 2
        session.run(total.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
        expected = [session.run(y, {x: row}) for row in ROWS]
    with opened(tmp_path / "model") as model:
        assert_streams(model, ROWS, expected)


def test_a_keras_target_carries_its_state_until_a_reset(tmp_path):
    import keras

    layer = keras.layers.SimpleRNN(2, stateful=True, name="y")
    live = seeded(keras.Sequential([keras.Input(batch_shape=(2, 3, 2), name="x"), layer]))
    live.save(path := tmp_path / "model.keras")
    expected = [live(x).numpy() for x in STEPS]
    with tensorflow.BACKEND.open(
        ModelFile(path, inputs=["x"], outputs={"y": "float32"})
    ) as session:
        for _ in range(2):
            assert_close(np.stack([session.run({"x": x})["y"] for x in STEPS]), expected)
            session.reset()


@pytest.mark.parametrize("method", ["two_delays", "in_a_loop"])
def test_xla_takes_and_gives_the_state(tmp_path, method):
    eager = getattr(Streams(), method)
    with opened(source_of(method, "saved model", tmp_path)) as model:
        frozen = model.freeze(["x"], ["output_0"])
    state = initial_state(frozen.graph)
    subgraph = prepare(frozen.graph, {**state, "x": ROWS[0]}, ["output_0", *frozen.state.values()])
    with xla.BACKEND.open(xla.BACKEND.convert(subgraph)) as session:
        for x in ROWS:
            values = session.run({**state, "x": x})
            assert_close(values["output_0"], eager(tf.constant(x)).numpy())
            state = {start: values[end] for start, end in frozen.state.items()}


@pytest.mark.parametrize(
    ("name", "output", "is_pair"),
    [
        ("h", "h_next", True),
        ("state_in", "state_out", True),
        ("state", "stateN", True),
        ("c0", "cn", True),
        ("prev_samples", "new_samples", True),
        ("input_state_1", "output_state_1", True),
        ("input_state_1", "output_state_2", False),
        ("image_in", "image_out", False),
        ("input", "output", False),
    ],
)
def test_state_is_guessed_from_names_and_shapes(name, output, is_pair):
    assert guess_state({name: ROWS[0]}, {output: ROWS[1]}) == ({name: output} if is_pair else {})
    assert guess_state({name: ROWS[0]}, {output: STEPS[0]}) == {}
