"""Faults are planted in a plugged-in importer, and looked for through the command line."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.planted import importer, seeded, write_deep_network, write_fixture


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = write_deep_network(tmp_path_factory.mktemp("deep") / "network")
    assert sum(node.op not in ("Const", "Placeholder") for node in nodes_of(folder)) > 100
    return folder


def nodes_of(folder):
    return tf.compat.v1.GraphDef.FromString(load_fixture(folder).graph).node


def divergence(persistor, folder, fault, *options):
    result = persistor("replay", folder, "--runtime", importer(fault), *options).results[0]
    assert result["status"] == "failed", result["message"]
    return result


def reduced_ops(persistor, folder, fault):
    """Reduces, and makes sure that the outcome fails on the importer and not on TensorFlow."""
    outcome = persistor("reduce", folder, "--runtime", importer(fault), "-o", "small")
    assert outcome.status == 0, outcome.text
    both = persistor("replay", "small", "--runtime", f"tensorflow,{importer(fault)}").results
    assert {r["runtime"]: r["status"] for r in both} == {
        "tensorflow": "passed",
        f"faulty_importer.py:{fault}": "failed",
    }
    return [node.op for node in nodes_of(Path("small")) if node.op not in ("Const", "Placeholder")]


@pytest.mark.parametrize(
    ("fault", "node", "op"),
    [
        ("conv", "block11/conv", "Conv2D"),
        ("batch_norm", "block13/norm", "FusedBatchNormV3"),
        ("pool", "pool", "AvgPool"),
        ("one_add_of_many", "block7/add", "AddV2"),
        ("matmul", "dense", "MatMul"),
        ("top_k", "top", "TopKV2"),
    ],
)
def test_planted_fault_is_named_and_reduced_to_five_nodes(persistor, deep, fault, node, op):
    found = divergence(persistor, deep, fault)["first_divergence"]
    assert (found["node"], found["op"]) == (node, op)
    assert reduced_ops(persistor, deep, fault) == [op]
    assert len(nodes_of(Path("small"))) <= 5


def test_attributes_include_the_defaults(persistor, deep):
    attributes = divergence(persistor, deep, "conv")["first_divergence"]["attributes"]
    assert attributes["dilations"] == "[1, 2, 2, 1]"
    assert (attributes["padding"], attributes["T"]) == ("SAME", "float32")


def test_misread_constant_is_blamed_and_not_its_consumer(persistor, deep):
    found = divergence(persistor, deep, "misread_constant")["first_divergence"]
    assert (found["node"], found["op"]) == ("block5/bias", "Const")


def test_fault_of_fused_ops_keeps_both(persistor, deep):
    result = divergence(persistor, deep, "fusion")
    assert result["first_divergence"]["node"] == "block9/elu"
    assert "passes alone" in result["cause"] and "block9/biased" in result["cause"]
    assert reduced_ops(persistor, deep, "fusion") == ["BiasAdd", "Elu"]


def test_error_within_tolerance_is_blamed_and_not_what_amplifies_it(persistor, tmp_path):
    def build(x):
        return tf.negative(tf.abs(tf.exp(x) + 1000, name="slight") - 1000)

    folder = write_fixture(tmp_path / "case", build, x=seeded(8))
    result = divergence(persistor, folder, "slight")
    assert result["first_divergence"]["node"] == "slight"
    assert "within tolerance" in result["cause"]
    assert reduced_ops(persistor, folder, "slight") == ["Abs", "Sub"]


@pytest.mark.parametrize(("last", "op"), [(tf.nn.softsign, "Softsign"), (tf.cos, "Cos")])
def test_harmless_dtype_of_an_earlier_op_is_not_blamed(persistor, tmp_path, last, op):
    def build(x):
        return last(tf.reshape(x, tf.raw_ops.Shape(input=x)))

    folder = write_fixture(tmp_path / "case", build, x=seeded(8))
    assert divergence(persistor, folder, "loose_dtypes")["first_divergence"]["op"] == op


def test_error_beside_the_huge_values_of_a_mask_is_not_taken_for_rounding(persistor, tmp_path):
    def build(x):
        return tf.nn.softmax(tf.add(x, [0, 0, 0, -1e9], name="masked"))

    result = divergence(persistor, write_fixture(tmp_path / "case", build, x=seeded(4)), "masking")
    assert result["first_divergence"]["node"] == "masked"


def test_wrong_shape_is_blamed_and_not_the_op_that_raises_on_it(persistor, deep):
    result = persistor("replay", deep, "--runtime", importer("ignores_padding")).results[0]
    assert (result["status"], result["first_divergence"]["node"]) == ("error", "block7/conv")
    assert reduced_ops(persistor, deep, "ignores_padding") == ["Conv2D"]


def test_op_that_is_refused_alone_is_still_found(persistor, deep):
    result = divergence(persistor, deep, "refuses_pool_alone")
    assert result["first_divergence"]["node"] == "pool"
    assert reduced_ops(persistor, deep, "refuses_pool_alone") == ["AddV2", "AvgPool"]


def test_search_goes_on_after_a_cut_crashes_its_worker(persistor, deep):
    result = divergence(persistor, deep, "crashes_on_cuts")
    assert (result["first_divergence"]["node"], result["warnings"]) == ("dense", [])


def test_search_that_hangs_keeps_the_verdict_and_says_so(persistor, tmp_path):
    folder = write_fixture(tmp_path / "case", lambda x: tf.sin(-tf.exp(x)), x=seeded(8))
    result = divergence(persistor, folder, "hangs_on_cuts", "--timeout", 3)
    assert "timed out" in result["warnings"][0]
    assert "did not finish" in result["cause"]


def looping(x):
    def body(step, x, seen):
        x = tf.nn.softsign(x * 2, name="guilty")
        return step + 1, x, seen.write(step, x)

    start = [0, tf.sin(x), tf.TensorArray(tf.float32, 3)]
    return tf.cos(tf.while_loop(lambda step, *_: step < 3, body, start)[2].stack())


def branching(x):
    y = tf.cond(x[0] < 9, lambda: tf.nn.softsign(x + 1, name="guilty") * 2, lambda: x - 1)
    return tf.cos(y)


def calling(x):
    return tf.cos(tf.function(lambda x: tf.nn.softsign(x + 1, name="guilty") * 2)(x))


@pytest.mark.parametrize(
    ("build", "functional"),
    [(looping, False), (looping, True), (branching, False), (branching, True), (calling, True)],
)
def test_op_inside_control_flow_is_taken_out(persistor, tmp_path, build, functional):
    if not functional:
        tf.compat.v1.disable_control_flow_v2()
    try:
        folder = write_fixture(tmp_path / "case", build, x=seeded(8))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert any(node.op == "Switch" for node in nodes_of(folder)) != functional
    found = divergence(persistor, folder, "softsign")["first_divergence"]
    assert "guilty" in found["node"] and found["op"] == "Softsign"
    assert reduced_ops(persistor, folder, "softsign") == ["Softsign"]


def test_golden_that_tensorflow_misses_too_is_not_blamed_on_the_runtime(persistor, tmp_path):
    folder = write_fixture(tmp_path / "case", lambda x: tf.sin(x, name="y"), x=seeded(3))
    np.savetxt(folder / "y.prediction.csv", [1, 2, 3])
    result = divergence(persistor, folder, "sound")
    assert "does not give the golden either, and the runtime agrees" in result["cause"]
    itself = persistor("replay", folder, "--runtime", "tensorflow").results[0]
    assert persistor("replay", folder).results[0] | {"seconds": 0} == itself | {"seconds": 0}
    assert itself["first_divergence"]["node"] == "y" and "only the one" in itself["cause"]
    outcome = persistor("reduce", folder, "--runtime", importer("sound"), "-o", "small")
    assert outcome.status == 1 and "agrees with TensorFlow" in outcome.text
