import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.models.restoring import freeze_session
from tests.saved_models import X, assert_close, control_flow, ops_of, run_plainly, v1

STATEFUL = {"VariableV2", "VarHandleOp", "ReadVariableOp", "TemporaryVariable"}
W = np.arange(9, dtype=np.float32).reshape(3, 3) / 9
KINDS = pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])


def variable(value, resource, name="w"):
    return v1.Variable(value, name=name, use_resource=resource)


def frozen_and_expected(session, outputs, feeds):
    session.run([v1.global_variables_initializer(), v1.tables_initializer()])
    before = session.graph.as_graph_def()
    graph = freeze_session(session, list(feeds), outputs)
    assert session.graph.as_graph_def() == before
    return graph, session.run(
        {name: f"{name}:0" for name in outputs},
        {name if ":" in name else f"{name}:0": value for name, value in feeds.items()},
    )


@KINDS
@pytest.mark.parametrize("version", [1, 2])
def test_variables_in_nested_branches_and_loops_become_constants(resource, version):
    with control_flow(version), tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [4, 3], "x")
        w, table = variable(W, resource), variable(W + 1, resource, "table")

        def step(i, h):
            def even():
                return h @ w

            return i + 1, tf.cond(tf.equal(i % 2, 0), even, lambda: h + tf.gather(table, i))

        tf.identity(tf.while_loop(lambda i, _: i < 3, step, [0, x])[1], "y")
        graph, expected = frozen_and_expected(session, ["y"], {"x": X})
    assert not ops_of(graph) & STATEFUL
    assert {node.op for node in graph if node.name in ("w", "table")} == {"Const"}
    assert_close(expected["y"], (X @ W + W[1] + 1) @ W)
    assert_close(run_plainly(graph, {"x": X}, ["y"])["y"], expected["y"])


@KINDS
def test_written_variable_starts_every_run_from_its_frozen_value(resource):
    with tf.Graph().as_default(), v1.Session() as session:
        w = variable(W, resource)
        update = v1.scatter_add(w, [0, 0], tf.ones([2, 3]))
        with tf.control_dependencies([tf.identity(update)]):
            tf.add(w.read_value(), 0.0, "after")
        session.run(w.initializer)
        graph = freeze_session(session, [], ["after"])
        assert_close(session.run(w), W)
    with tf.Graph().as_default(), v1.Session() as fresh:
        tf.import_graph_def(graph.proto, name="")
        for _ in range(2):
            assert_close(fresh.run("after:0"), W + np.array([[2], [0], [0]]))
    assert any(op.endswith("ScatterAdd") for op in ops_of(graph))


def test_loop_that_reads_one_variable_and_writes_another_keeps_only_that_one():
    with control_flow(2), tf.Graph().as_default(), v1.Session() as session:
        kept, counter = variable(2.0, True, "kept"), variable(1.0, True, "counter")

        def step(i, total):
            return i + 1, total + kept * counter.assign_add(1.0)

        tf.identity(
            tf.while_loop(lambda i, _: i < 3, step, [0, 0.0], parallel_iterations=1)[1], "y"
        )
        graph, _ = frozen_and_expected(session, ["y"], {})
    assert next(node.op for node in graph if node.name == "kept") == "Const"
    assert run_plainly(graph, {}, ["y"])["y"] == 2 * (2 + 3 + 4)


@pytest.mark.parametrize("kind", ["static", "mutable", "dense", "empty"])
def test_table_fills_itself(kind):
    words = np.array([b"b", b"x", b"a"], object)
    with tf.Graph().as_default(), v1.Session() as session:
        keys, values = tf.constant(["b", "a"]), tf.constant([7, 5], tf.int64)
        if kind == "static":
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)
        elif kind == "empty":
            table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        else:
            table = (
                tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
                if kind == "mutable"
                else tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "$", 8)
            )
            session.run(table.insert(keys, values))
        tf.identity(table.lookup(v1.placeholder(tf.string, [None], "words")), "ids")
        graph, _ = frozen_and_expected(session, ["ids"], {"words": words})
    ids = run_plainly(graph, {"words": words}, ["ids"])["ids"]
    assert ids.tolist() == ([-1] * 3 if kind == "empty" else [7, -1, 5])


@pytest.mark.parametrize("fed", [["next"], ["next:1"], ["next", "next:1"]])
def test_fed_outputs_of_an_iterator_leave_the_data_set_behind(fed):
    with tf.Graph().as_default(), v1.Session() as session:
        data = tf.data.Dataset.from_tensors((X, X))
        parts = v1.data.make_one_shot_iterator(data).get_next(name="next")
        tf.add_n([part * 2 for part in parts if part.name.removesuffix(":0") in fed], "y")
        graph, _ = frozen_and_expected(session, ["y"], dict.fromkeys(fed, X))
    assert not any("Iterator" in op or "Dataset" in op for op in ops_of(graph))
    assert_close(run_plainly(graph, dict.fromkeys(fed, X + 1), ["y"])["y"], (X + 1) * 2 * len(fed))


def test_function_called_in_a_version_1_loop_is_inlined_into_its_frame():
    with control_flow(1), tf.Graph().as_default(), v1.Session() as session:
        w = variable(3.0, True)
        scale = tf.function(lambda h: h * w + 1.0)
        tf.identity(tf.while_loop(lambda h: h < 10, lambda h: [scale(h)], [1.0])[0], "y")
        graph, _ = frozen_and_expected(session, ["y"], {})
    assert not graph.functions
    assert run_plainly(graph, {}, ["y"])["y"] == 13


@KINDS
def test_uninitialised_variable_is_named(resource):
    with tf.Graph().as_default(), v1.Session() as session:
        ready, forgotten = variable(W, resource), variable(W, resource, "forgotten")
        tf.add(ready, forgotten, "y")
        session.run(ready.initializer)
        with pytest.raises(ModelError, match="variable 'forgotten' has no value"):
            freeze_session(session, [], ["y"])
