import numpy as np
import pytest

from persistor.execution.session import GraphRunner
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, old_cond, old_loop, repair_kinds, run_repaired

v1 = tf.compat.v1
START = np.float32([[1, 2], [3, 4], [5, 6]])
ROWS = np.float32([[2, 8], [4, 1], [0.5, 2]])
REPEATED = [2, 0, 2]


def frozen(build, *, resource=False):
    """Freezes as TensorFlow 1 did: the variable becomes a constant, and its users stay."""
    graph = graph_from(lambda: build(v1.Variable(START, name="v", use_resource=resource)))
    for node in graph.node:
        node.ClearField("experimental_type")
        if node.name == "v":
            node.CopyFrom(v1.NodeDef(name="v", op="Const"))
            node.attr["dtype"].type = tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(START))
    return graph


def applied(ufunc, indices=REPEATED, updates=ROWS):
    result = START.copy()
    ufunc.at(result, indices, updates)
    return result


def read_after_write(v):
    with tf.control_dependencies([v1.assign_add(v, ROWS)]):
        return v * 2


def written_twice(v):
    with tf.control_dependencies([v1.assign_add(v, ROWS)]):
        return v1.assign_add(v, ROWS)


def written_in_a_loop(v):
    def step(count, _):
        return count + 1, v1.assign_add(v, ROWS) + tf.cast(count, tf.float32) * 0

    return old_loop(lambda count, _: count < 3, step, [0, START], None, 1)[1]


def read_in_a_loop(v):
    def step(count, total):
        return count + 1, total + tf.raw_ops.Identity(input=v._ref())

    return old_loop(lambda count, _: count < 3, step, [0, ROWS])[1]


NOTHING = np.zeros([0], np.int32), np.zeros([0, 2], np.float32)
CASES = {
    "assign": (lambda v: v1.assign(v, ROWS), ROWS),
    "add": (lambda v: v1.assign_add(v, ROWS), START + ROWS),
    "subtract": (lambda v: v1.assign_sub(v, ROWS), START - ROWS),
    "scatter add": (lambda v: v1.scatter_add(v, REPEATED, ROWS), applied(np.add)),
    "scatter sub": (lambda v: v1.scatter_sub(v, REPEATED, ROWS), applied(np.subtract)),
    "scatter mul": (lambda v: v1.scatter_mul(v, REPEATED, ROWS), applied(np.multiply)),
    "scatter div": (lambda v: v1.scatter_div(v, REPEATED, ROWS), applied(np.divide)),
    "scatter min": (lambda v: v1.scatter_min(v, REPEATED, ROWS), applied(np.minimum)),
    "scatter max": (lambda v: v1.scatter_max(v, REPEATED, ROWS), applied(np.maximum)),
    "scatter a scalar": (lambda v: v1.scatter_add(v, REPEATED, 7.0), applied(np.add, updates=7)),
    "scatter nothing": (lambda v: v1.scatter_mul(v, *NOTHING), START),
    "scatter update": (lambda v: v1.scatter_update(v, [1], ROWS[:1]), [[1, 2], [2, 8], [5, 6]]),
    "scatter by coordinates": (
        lambda v: v1.scatter_nd_sub(v, [[0, 1], [0, 1]], [1.0, 3.0]),
        [[1, -2], [3, 4], [5, 6]],
    ),
    "slice": (lambda v: v[1:, 0].assign([9.0, 8.0]), [[1, 2], [9, 4], [8, 6]]),
    "descent": (
        lambda v: tf.raw_ops.ApplyGradientDescent(var=v, alpha=0.5, delta=ROWS),
        START - ROWS / 2,
    ),
    "unordered read": (lambda v: v * 10 + v1.assign_add(v, ROWS), START * 11 + ROWS),
    "read after write": (read_after_write, (START + ROWS) * 2),
    "written twice": (written_twice, START + ROWS * 2),
    "written in a loop": (written_in_a_loop, START + ROWS * 3),
    "read in a loop": (read_in_a_loop, ROWS + START * 3),
}


@pytest.mark.parametrize("case", CASES)
def test_reference_op_gives_the_same_values_in_every_run(case):
    build, expected = CASES[case]
    with GraphRunner(Graph(frozen(build)), ["out"]) as runner:
        for _ in range(2):
            np.testing.assert_array_equal(runner.run({}, ["out"])["out"], expected)
    assert repair_kinds(runner) == ["reference-ops"]


@pytest.mark.parametrize(("training", "expected"), [(True, START - ROWS), (False, START * 2)])
def test_variable_updated_on_one_branch(training, expected):
    def build(v):
        switch = v1.placeholder(tf.bool, [], "training")
        return old_cond(switch, lambda: v1.assign_sub(v, ROWS), lambda: v * 2)

    values, _ = run_repaired(frozen(build), inputs={"training": np.array(training)})
    np.testing.assert_array_equal(values["out"], expected)


def test_a_later_write_does_not_reach_back_into_an_intermediate():
    graph = frozen(lambda v: v1.scatter_add(v1.assign(v, ROWS, name="set"), [0], ROWS[:1]))
    values, _ = run_repaired(graph, ["v", "set", "out"])
    np.testing.assert_array_equal(values["v"], START)
    np.testing.assert_array_equal(values["set"], ROWS)
    np.testing.assert_array_equal(values["out"], ROWS * [[2], [1], [1]])


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda v: tf.gather(v, [2, 0]), START[[2, 0]]),
        (lambda v: old_cond(tf.constant(True), lambda: v + 1, lambda: v - 1), START + 1),
        (read_after_write, (START + ROWS) * 2),
    ],
)
def test_resource_op_on_a_frozen_variable(build, expected):
    with GraphRunner(Graph(frozen(build, resource=True)), ["out"]) as runner:
        for _ in range(2):
            np.testing.assert_array_equal(runner.run({}, ["out"])["out"], expected)
    assert repair_kinds(runner) == ["resource-ops"]


def test_batch_norm_frozen_by_tensorflow_1_gives_what_it_recorded(test_data):
    folder = test_data / "tf1-models" / "frozen_refswitch_bn"
    graph = v1.GraphDef.FromString((folder / "frozen.pb").read_bytes())
    with np.load(folder / "expected.npz") as expected:
        inputs = {name: expected[name] for name in ("x", "is_training")}
        values, repairs = run_repaired(graph, ["probabilities"], inputs)
        np.testing.assert_allclose(values["probabilities"], expected["probabilities"], 1e-5, 1e-7)
    assert repairs == ["reference-ops"]
