"""A sample of what `python -m scripts.check_suite` checks for every case."""

import json
from dataclasses import replace

import numpy as np
import pytest

from persistor.graphdef.tensorflow import tf
from persistor.suite.catalogue import cases_of, family_of, op_names
from persistor.suite.wiring import SNAPSHOT
from scripts.check_suite import difference, faults, run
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
    for case in (case for op in ops for case in cases_of(op, with_repairs=True)[::-9]):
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
