import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.execution.intermediates import DEAD, IN_LOOP, OVERWRITTEN, record_intermediates
from persistor.graphdef.graph import Graph
from persistor.models.restoring import freeze_session
from tests.saved_models import X, assert_close, control_flow, run_model, v1
from tests.workspace import placeholder


def graph_of(build, version=1):
    with control_flow(version), tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, [4, 3], "x")), "y")
    return graph.as_graph_def()


def recorded(graph, globs=("*",), x=X):
    run, _ = run_model(graph, {"x": x}, ["y"], globs)
    return run


def loop(x, body):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, body(h)), [0, x])[1]


def nested(x):
    def branch(h):
        return tf.cond(tf.reduce_sum(h) > 0, lambda: loop(h, lambda g: g * 2), lambda: h - 1)

    def positive():
        return tf.add(loop(x, branch), 1.0, "up")

    def negative():
        return tf.cond(x[0, 0] > 0, lambda: tf.negative(loop(x, tf.abs), "down"), lambda: x * 3)

    return tf.square(tf.cond(tf.reduce_sum(x, name="total") > 0, positive, negative), "square")


def test_every_tensor_is_recorded_in_the_run_of_the_outputs(monkeypatch):
    runs = []
    original = v1.Session.run
    monkeypatch.setattr(v1.Session, "run", lambda *a, **k: runs.append(1) or original(*a, **k))
    run = recorded(graph_of(lambda x: tf.add(*tf.split(tf.exp(x, "e"), 2, name="halves"))))
    assert len(runs) == 1
    assert_close(run.intermediates["e"], np.exp(X))
    assert_close(run.intermediates["halves:1"], np.exp(X)[2:])
    assert "x" not in run.intermediates


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("x", "expected"), [(X, X * 16 + 1), (-X, -X), (X - 1, (X - 1) * 3)])
def test_nested_branches_and_loops_keep_the_predictions(version, x, expected):
    graph = graph_of(nested, version)
    run = recorded(graph, x=x)
    assert_close(run.intermediates["square"], expected**2)
    assert_close(run.intermediates["total"], x.sum())
    assert run.predictions["y"].tobytes() == recorded(graph, (), x).predictions["y"].tobytes()
    assert run.predictions["y"].tobytes() == run.intermediates["y"].tobytes()


def test_what_has_no_single_value_is_left_out_with_the_reason():
    run = recorded(graph_of(nested))
    assert_close(run.intermediates["cond/up"], X * 16 + 1)
    assert run.left_out["cond/cond/down"] == DEAD
    assert run.left_out["cond/while/Identity"] == IN_LOOP
    assert not run.left_out.keys() & run.intermediates.keys()


def test_globs_choose_and_one_that_matches_nothing_is_an_error():
    graph = graph_of(lambda x: tf.exp(tf.abs(x, "block/a"), "block/b"))
    assert list(recorded(graph, ["graph/block/*:0"]).intermediates) == ["block/a", "block/b"]
    with pytest.raises(ModelError, match="'blok/a' matches no tensor.*Did you mean 'block/a'"):
        recorded(graph, ["blok/a"])


def test_random_graph_is_recorded_from_the_draw_that_gave_its_predictions():
    run = recorded(
        graph_of(lambda x: x + tf.identity(tf.random.normal([4, 3]), "noise")), ["noise"]
    )
    assert list(run.intermediates) == ["noise"]
    assert_close(run.predictions["y"], X + run.intermediates["noise"])


def test_repaired_graph_is_recorded_under_its_own_names_and_layout():
    def build(x):
        images = tf.reshape(x, [1, 3, 2, 2])
        pooled = tf.raw_ops.AvgPool(
            value=images,
            ksize=[1, 1, 2, 2],
            strides=[1] * 4,
            padding="VALID",
            data_format="NCHW",
            name="pool",
        )
        return tf.cond(x[0, 0] < 0, lambda: pooled + 1, lambda: pooled)

    graph = graph_of(build)
    run = recorded(graph)
    assert run.repairs
    assert_close(run.intermediates["pool"], X.reshape(3, 4).mean(1).reshape(1, 3, 1, 1))
    assert {name.partition(":")[0] for name in run.intermediates} <= {n.name for n in graph.node}


def test_variable_that_is_written_later_is_not_recorded_with_the_later_value():
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable(X, name="w", use_resource=False)
        doubled = tf.add(w, w, "doubled")
        tf.identity(
            v1.assign_add(w, doubled + v1.placeholder(tf.float32, [4, 3], "x"), name="new"), "y"
        )
        session.run(w.initializer)
        run = recorded(freeze_session(session, ["x"], ["y"]))
    assert run.left_out["w/read"] == OVERWRITTEN
    assert_close(run.intermediates["doubled"], X * 2)
    assert_close(run.intermediates["new"], X * 4)


def test_many_tensors_come_out_as_a_plain_session_gives_them(monkeypatch):
    with tf.Graph().as_default() as graph:
        x = placeholder((2, 4))
        kinds = ("float16", "bfloat16", "float64", "uint8", "int64", "bool", "complex64")
        ends = [tf.cast(x, kind, kind) for kind in kinds]
        ends += [tf.as_string(x), tf.reduce_sum(x), x[:0], tf.split(x, 2)[1]]
        dead, alive = tf.raw_ops.Switch(data=x, pred=True)
        ends.append(tf.raw_ops.Merge(inputs=[tf.negative(dead, "unused"), alive])[0])
    inputs = {"x": np.arange(8, dtype=np.float32).reshape(2, 4) / 3}
    monkeypatch.setattr("persistor.execution.intermediates.MOST_PLAIN_FETCHES", 0)
    outputs = [end.name.removesuffix(":0") for end in ends]
    values, left_out = record_intermediates(Graph(graph.as_graph_def()), inputs, outputs)
    with tf.compat.v1.Session(graph=graph) as session:
        expected = session.run(ends, {x: inputs["x"]})
    assert left_out["unused"] == DEAD
    for name, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(values[name], np.asarray(wanted), strict=True)
