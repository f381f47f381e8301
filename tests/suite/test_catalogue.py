import csv
import hashlib
import re
import subprocess
import sys

import numpy as np
import pytest

from persistor.compare import Tolerance
from persistor.errors import UsageError
from persistor.suite.catalogue import LEFT_OUT, all_cases, cases_of, op_names, written_cases
from persistor.suite.labels import RANDOM_GRAPHS, Edge, is_kernel_behaviour
from persistor.suite.wiring import signature
from persistor.tensors import dtype_name
from scripts.check_suite import DISAGREEMENTS

# Users keep these names in lists of known failures, and these inputs in their fixtures. Change
# the digest when you add or correct a case, and never to follow a machine or a version of NumPy.
NAMES_AND_INPUTS = "11ecd7bd8a4fe14a1974e67d26572c74fbbbf079ccb1235faa7d020ca197507a"
FUZZED_INPUTS = "b34c32aab505e3bf52dae01994ba2bff5d5289dfe22c35328970957b6308eb9a"

UNVARIED = {
    "They only tell XLA that a product belongs to a gradient.": "grad_a grad_b grad_x grad_y",
    "It changes only the op's gradient.": "sparse_gradient",
    "They name a table for sharing between graphs.": "container shared_name",
    "They choose an executor, and not a result.": "config config_proto executor_type",
    "Its cases differ in their values, which are drawn later.": "Const.value",
    "The CPU kernel silently ignores it, so there is no golden.": (
        "DepthwiseConv2dNativeBackpropInput.dilations"
    ),
}


@pytest.fixture(scope="module")
def cases():
    return list(all_cases(with_repairs=True))


@pytest.fixture(scope="module")
def written():
    return [case for op in op_names() for case in written_cases(op)]


@pytest.fixture(scope="module")
def sample(cases, written):
    """Every written case, and a share of the derived ones."""
    paths = {case.path for case in written}
    others = [case for case in cases if case.path not in paths and case.op != RANDOM_GRAPHS]
    return [case for case in cases if case.path in paths] + others[::11]


@pytest.fixture(scope="module")
def claims(test_data):
    with (test_data / "importer-ops.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def named(path):
    return next(case for case in cases_of(path.split("/")[0]) if case.path == path)


def test_listing_and_inputs_do_not_load_tensorflow_or_scipy():
    program = (
        "import sys; from persistor.suite.catalogue import cases_of;"
        "cases = [cases_of(op)[-1] for op in ('Erf', 'Sum')];"
        "[case.edges for case in cases_of('Fuzzed')];"
        "[(case.arrays(), case.tolerances, case.edges) for case in cases];"
        "assert not {'tensorflow', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_suite_is_broad_and_within_its_limit():
    plain = list(all_cases())
    assert {case.op for case in plain} == {*op_names(), RANDOM_GRAPHS}
    assert len(op_names()) >= 350
    assert len(cases_of(RANDOM_GRAPHS)) >= 300
    assert len({(case.op, case.dtype) for case in plain}) >= 1800
    assert len(plain) <= 15_000


def test_nearly_every_op_that_two_importers_claim_is_tested(claims):
    shared = {
        row["op"]
        for row in claims
        if int(row["importers"]) >= 2 and (row["stateful"], row["cpu_kernel"]) == ("0", "1")
    }
    assert len(shared & set(op_names())) >= 280


def test_a_claimed_op_is_either_tested_or_left_out_with_a_reason(claims):
    registered = {row["op"] for row in claims if row["registered"] == "1"}
    assert registered - set(op_names()) == set(LEFT_OUT)


def test_names_are_distinct_folder_names_on_any_system(cases, written):
    assert len({case.path for case in written}) == len(written)
    assert len({case.path.lower() for case in cases}) == len(cases)
    assert [case.path for case in cases if not re.fullmatch("[a-z0-9_]+", case.name)] == []


def test_every_case_holds_its_op(sample):
    assert [c.path for c in sample if all(n.op != c.op for n in c.wiring.all_nodes())] == []


def test_every_attribute_is_varied(sample):
    seen = {}
    for case in sample:
        for node in case.wiring.all_nodes():
            for name, value in node.attributes.items() if node.op == case.op else ():
                seen.setdefault((case.op, name), set()).add(repr(value))
    fixed = [
        (op, name)
        for op in op_names()
        for name in signature(op).attributes
        if len(seen.get((op, name), ())) < 2 and len(signature(op).kernels.get(name, "..")) > 1
    ]
    exempt = {name for names in UNVARIED.values() for name in names.split()}
    assert [(op, name) for op, name in fixed if not {name, f"{op}.{name}"} & exempt] == []
    assert exempt <= {spelling for op, name in fixed for spelling in (name, f"{op}.{name}")}


def digest_of(listed, opened):
    """Hashes the names of the cases in `listed`, and the values of those in `opened`."""
    digest = hashlib.sha256(" ".join(case.path for case in listed).encode())
    for case in opened:
        runs = (case.inputs() | case.inputs("Const"), *case.later_inputs())
        for name, array in (item for arrays in runs for item in arrays.items()):
            digest.update(f"{case.path} {name} {dtype_name(array.dtype)} {array.shape}".encode())
            digest.update(b"\0".join(array.flat) if array.dtype == object else array.tobytes())
    return digest.hexdigest()


def test_names_and_inputs_are_the_same_on_every_machine(cases, sample):
    assert digest_of(cases, sample) == NAMES_AND_INPUTS


def test_the_fuzzed_cases_stay_as_they_were_released():
    cases = cases_of(RANDOM_GRAPHS)
    assert digest_of(cases, cases[::8]) == FUZZED_INPUTS


def test_no_input_is_denormal(sample):
    small = (case for case in sample if not {Edge.WIDE, Edge.CHAIN} & {*case.declared_edges})
    for case in (case for case in small if case.dtype in ("float32", "float64")):
        for array in case.inputs().values():
            if array.dtype.kind == "f":
                is_denormal = (array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)
                assert not is_denormal.any(), case.path


def test_every_kind_of_edge_is_held_by_some_case(sample):
    assert {edge for case in sample for edge in case.edges} == set(Edge)


@pytest.mark.parametrize(
    ("path", "edges"),
    [
        ("Roll/float32_negative_shift", {Edge.NEGATIVE_INDEX, Edge.MIXED_SIGNS}),
        ("Invert/uint8_full_range", {Edge.LARGE}),
        ("Select/float32_nan_not_taken", {Edge.NAN}),
        ("Split/float32_middle_only", {Edge.UNUSED_OUTPUT, Edge.MIXED_SIGNS}),
        ("AvgPool/float32_same", {Edge.PADDING, Edge.MIXED_SIGNS}),
    ],
)
def test_a_case_names_the_edges_that_it_holds(path, edges):
    assert named(path).edges == edges


def test_tolerances_follow_the_op_and_the_dtype():
    exact = Tolerance(rtol=0, atol=0)
    assert named("Transpose/float16_rotation").tolerances == {"output": exact}
    assert named("Sum/int32_middle_axis").tolerances == {"output": exact}
    assert named("RandomUniform/float32_shape").tolerances["output"].compare == "shape"
    widths = ("float64", "float32", "float16", "bfloat16")
    rtols = [named(f"Tanh/{dtype}_values").tolerances["output"].rtol for dtype in widths]
    assert rtols == sorted(set(rtols))
    assert rtols[0] < np.finfo(np.float32).eps / 100


def test_an_unknown_op_gets_a_suggestion():
    with pytest.raises(UsageError, match="no op 'conv2d'. Did you mean 'Conv2D'"):
        cases_of("conv2d")


def test_disagreements_name_cases_that_have_a_reference():
    assert all(named(path).reference for path in DISAGREEMENTS)


@pytest.mark.parametrize(
    ("path", "is_marked"),
    [
        ("NonMaxSuppressionV3/float32_overlap_at_threshold", True),
        ("NonMaxSuppressionV5/float32_equal_scores", True),
        ("InTopKV2/int32_target_not_finite", True),
        ("Maximum/float32_not_finite", True),
        ("Mean/int32_sum_overflows", True),
        ("SparseToDense/float32_unsorted", True),
        ("Cast/int32_wraps_to_uint8", True),
        ("Cast/int32_wraps_to_int64", False),
        ("AddV2/float32_not_finite", False),
        ("TopKV2/float32_unsorted", False),
    ],
)
def test_only_what_the_documentation_leaves_open_is_kernel_behaviour(path, is_marked):
    assert is_kernel_behaviour(named(path).path) is is_marked


def test_later_runs_change_only_the_sizes_that_are_unknown():
    case = named("Conv2D/float32_second_run_other_sizes")
    shapes = [inputs["input"].shape for inputs in (case.inputs(), *case.later_inputs())]
    assert shapes == [(1, 6, 5, 2), (1, 5, 6, 2), (4, 9, 8, 2), (1, 6, 5, 2)]
    assert case.wiring.nodes[0].attributes["shape"] == [-1, -1, -1, 2]
    assert not np.array_equal(case.inputs()["input"], case.later_inputs()[-1]["input"])


def test_a_longer_sum_gets_a_wider_tolerance_but_a_maximum_stays_exact():
    def atol(path):
        return named(path).tolerances["output"].atol

    assert atol("Sum/float32_long_earlier_axis") > atol("Sum/float32_middle_axis")
    assert atol("Max/float32_long_earlier_axis") == 0
