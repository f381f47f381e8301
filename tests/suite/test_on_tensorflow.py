"""A sample of what `python -m scripts.check_suite` checks for every case."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from persistor.graphdef.tensorflow import tf
from persistor.suite.catalogue import cases_of, family_of, op_names
from persistor.suite.derived import REFUSED
from persistor.suite.wiring import SNAPSHOT
from scripts.check_suite import difference, faults, rounding_faults, run, run_all
from scripts.snapshot_cases import refusals
from scripts.snapshot_ops import describe, used_ops
from tests.workspace import on_pinned_tensorflow

FAMILIES = sorted({family_of(op) for op in op_names()})


def named(path):
    return next(case for case in cases_of(path.split("/")[0]) if case.path == path)


def graph_of(path):
    return tf.compat.v1.GraphDef.FromString(named(path).graph())


@on_pinned_tensorflow
def test_the_snapshot_is_what_the_registry_says():
    stale = "Run `python -m scripts.snapshot_ops`."
    assert json.loads(SNAPSHOT.read_bytes()) == {op: describe(op) for op in used_ops()}, stale


@on_pinned_tensorflow
@pytest.mark.parametrize("family", FAMILIES)
def test_cases_run_can_fail_and_agree_with_their_references(family):
    ops = [op for op in op_names() if family_of(op) == family]
    for case in (case for op in ops for case in cases_of(op, with_repairs=True)[::-19]):
        assert list(faults(case, run(case))) == [], case.path


@pytest.mark.parametrize("op", ["DepthwiseConv2dNative", "Sigmoid", "StatelessWhile"])
def test_grappler_stays_within_the_tolerances(op):
    for case in cases_of(op)[-6:]:
        assert difference(case, run(case), run(case, grappler=True)) == "", case.path


@pytest.mark.parametrize(
    ("path", "mistake"),
    [
        ("FloorDiv/int32_all_signs", lambda x, y: np.trunc(x / y)),
        ("Softplus/float32_large", lambda x: np.log(1 + np.exp(x))),
        ("Expm1/float32_tiny", lambda x: np.exp(x.astype(np.float32)) - 1),
        ("Round/float32_halves", lambda x: np.floor(x + 0.5)),
        ("Select/float32_nan_not_taken", lambda flags, x, y: flags * x + ~flags * y),
        ("AddV2/int64_large", lambda x, y: x.astype(np.float64) + y),
        ("Tanh/float64_values", lambda x: np.tanh(x.astype(np.float32))),
    ],
)
def test_a_wrong_formula_is_outside_the_tolerance(path, mistake):
    case = named(path)
    (fault,) = faults(replace(case, reference=mistake), run(case))
    assert fault.startswith("the reference disagrees")


def test_a_graph_has_the_same_bytes_each_time():
    assert (
        named("While/float32_holds_a_branch").graph()
        == named("While/float32_holds_a_branch").graph()
    )


def test_data_is_fed_and_axes_are_constant_unless_the_case_says_otherwise():
    def ops(path):
        return {node.name: node.op for node in graph_of(path).node}

    constant = {"input": "Placeholder", "reduction_indices": "Const", "output": "Sum"}
    assert ops("Sum/float32_middle_axis") == constant
    assert ops("Sum/float32_fed_operands") == constant | {"reduction_indices": "Placeholder"}


def test_a_placeholder_can_leave_sizes_unknown():
    placeholder = graph_of("Sum/float32_unknown_sizes").node[0]
    assert [size.size for size in placeholder.attr["shape"].shape.dim] == [-1, -1, 5]


def test_defaults_are_written_unless_the_case_leaves_them_out():
    assert set(graph_of("LeakyRelu/float32_values").node[-1].attr) == {"T", "alpha"}
    assert set(graph_of("LeakyRelu/float32_default_alpha").node[-1].attr) == {"T"}


@on_pinned_tensorflow
@pytest.mark.parametrize("op", ["ClipByValue", "Roll", "TensorArrayV3"])
def test_the_refused_candidates_are_those_that_tensorflow_refuses(op):
    stale = "Run `python -m scripts.snapshot_cases`."
    assert json.loads(REFUSED.read_bytes()).get(op, {}) == refusals(op), stale


def test_a_tolerance_that_rounding_alone_exceeds_is_a_fault():
    case = named("MatMul/float32_long")
    tight = replace(case, accuracy=replace(case.accuracy, units=0.001))
    assert list(rounding_faults(case, run_all(case))) == []
    assert "float64 gives" in next(rounding_faults(tight, run_all(tight)))


@pytest.mark.parametrize("rule", ["between_transposes", "after_convolution", "shared_tensors"])
def test_ops_put_before_an_op_keep_its_operand_in_range(rule):
    """Sqrt would give NaN, and LogSoftmax other sums, if the operand were not restored."""
    op = "LogSoftmax" if rule == "after_convolution" else "Sqrt"
    result = run(named(f"{op}/float32_{rule}"))["output"]
    assert np.allclose(np.exp(result).sum(-1), 1) if op == "LogSoftmax" else (result > 0.49).all()


def scoped_nodes(graph):
    """Returns each node of a loop or a branch, with its op, its frame and its inputs there."""
    return {
        node.name: (
            node.op,
            node.attr["frame_name"].s,
            [edge if re.search("(while|cond)/", edge) else "" for edge in node.input],
        )
        for node in graph.node
        if re.search("(while|cond)/", node.name)
    }


def loop(x, y, steps, flag):
    zero, one = tf.constant(0), tf.constant(1)
    return tf.compat.v1.while_loop(
        lambda i, _: i < steps, lambda i, v: (i + one, y - (v + v)), [zero, x]
    )


def nested_loop(*operands):
    with tf.name_scope("outer"):
        return loop(*operands)


@pytest.mark.parametrize(
    ("path", "build"),
    [
        ("Enter/float32_three_steps", loop),
        ("LoopCond/float32_one_step_at_a_time", nested_loop),
        ("Merge/float32_true", lambda x, y, _, p: [tf.compat.v1.cond(p, lambda: x, lambda: y)]),
        (
            "Switch/float32_nan_not_taken",
            lambda x, y, _, p: [tf.compat.v1.cond(p, lambda: tf.math.log(x), lambda: -x)],
        ),
    ],
)
def test_tensorflow_1_control_flow_is_named_as_tensorflow_names_it(path, build):
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            dtypes = ("float32", "float32", "int32", "bool")
            results = build(*(tf.compat.v1.placeholder(dtype, []) for dtype in dtypes))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    real = tf.compat.v1.graph_util.extract_sub_graph(
        graph.as_graph_def(), [result.op.name for result in results]
    )
    assert scoped_nodes(graph_of(path)) == scoped_nodes(real)
