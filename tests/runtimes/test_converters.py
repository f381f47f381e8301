"""The runtimes that convert a graph first: ONNX Runtime, OpenVINO and LiteRT."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.graph import Graph
from persistor.reports.wording import message
from persistor.runtimes.registry import find_runtime, load_runtime
from tests.planted import seeded, write_fixture
from tests.workspace import ROOT

every_runtime = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])


def replayed(tmp_path, runtime, build, *, lift=True, **inputs):
    folder = write_fixture(tmp_path / "case", build, **inputs)
    return replay_here("case", folder, load_runtime(find_runtime(runtime)), lift=lift)


@every_runtime
def test_inputs_and_outputs_keep_their_names_and_layout(tmp_path, runtime):
    def build(z, a, unused, scalar):
        halves = tf.split(tf.nn.conv2d(z, seeded(2, 2, 3, 4), 1, "SAME"), 2, axis=3)
        return [halves[1], tf.reduce_sum(a) - scalar, halves[0], a[:0]]

    inputs = {"z": seeded(1, 5, 4, 3), "a": seeded(3), "unused": seeded(1), "s": seeded()}
    result = replayed(tmp_path, runtime, build, **inputs)
    assert (result.status, result.folded, len(result.tensors)) == ("passed", False, 4)


@every_runtime
def test_many_inputs_and_outputs_are_not_mixed_up(tmp_path, runtime):
    inputs = {f"x{number}": seeded(2, seed=number) for number in range(12, 0, -1)}

    def build(*fed):
        return [*(x * 2 for x in fed[::-1]), tf.identity(fed[0]), fed[1]]

    result = replayed(tmp_path, runtime, build, **inputs)
    assert (result.status, len(result.tensors)) == ("passed", 14)


@every_runtime
def test_constant_graph_is_folded_unless_it_is_lifted(tmp_path, runtime):
    for lift in (False, True):
        result = replayed(tmp_path, runtime, lambda: tf.sin(tf.constant(seeded(3))), lift=lift)
        assert (result.status, result.folded) == ("passed", not lift)


@every_runtime
def test_missing_op_is_named(tmp_path, runtime):
    result = replayed(tmp_path, runtime, lambda x: tf.math.zeta(x * x + 2, x + 2), x=seeded(3))
    assert (result.status, result.unsupported_op_types) == ("unsupported", ["Zeta"])


@pytest.mark.parametrize(("runtime", "dtype"), [("onnxruntime", "float64"), ("litert", "f64")])
def test_missing_dtype_is_named(tmp_path, runtime, dtype):
    result = replayed(tmp_path, runtime, tf.tan, x=seeded(3).astype(np.float64))
    assert (result.status, result.unsupported_op_types) == ("unsupported", ["Tan"])
    assert dtype in message(result)


def test_output_that_openvino_drops_is_named(tmp_path):
    result = replayed(tmp_path, "openvino", lambda: tf.constant(1.0, name="bare"), lift=False)
    assert result.status == "error" and "leaves out bare" in message(result)


def test_real_mismatch_is_located(tmp_path):
    def build(x):
        return tf.tanh(tf.raw_ops.ResizeBicubic(images=tf.sin(x), size=[9, 9], name="resize"))

    result = replayed(tmp_path, "onnxruntime", build, x=seeded(1, 4, 4, 3))
    assert (result.status, result.first_faulty_op.node) == ("failed", "resize")


def test_constant_that_a_converter_changes_harmlessly_is_not_blamed(tmp_path):
    def build(boxes, scores):  # LiteRT pads the result, and makes the threshold of -inf finite.
        return tf.image.non_max_suppression(boxes, scores, 10, 0.3)

    boxes = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3]])
    result = replayed(tmp_path, "litert", build, boxes=boxes, scores=np.float32([0.9, 0.5, 0.7]))
    assert (result.status, result.first_faulty_op.op) == ("failed", "NonMaxSuppressionV3")


def test_telemetry_is_off(tmp_path):
    for runtime in ("onnxruntime", "openvino"):
        replayed(tmp_path, runtime, tf.sin, x=seeded(3))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


def test_a_limit_of_the_runtime_is_unsupported_and_not_an_error(persistor):
    fixture = ROOT / "golden/ops/reverse/bfloat16"
    result = persistor("replay", fixture, "--runtime", "onnxruntime").results[0]
    assert (result["status"], result["unsupported_ops"]) == ("unsupported", ["Placeholder"])


def test_openvino_gives_bfloat16_as_bfloat16(tmp_path):
    x = tf.cast(seeded(3), tf.bfloat16).numpy()
    assert replayed(tmp_path, "openvino", tf.abs, x=x).status == "passed"


def _dequantised(x):
    return tf.quantization.dequantize(tf.bitcast(x, tf.qint8), -1.0, 1.0)


@pytest.mark.parametrize(
    ("runtime", "build", "x", "op", "words"),
    [
        ("openvino", tf.math.angle, np.complex64([1j, -2]), "Angle", "takes no complex64"),
        ("openvino", tf.negative, np.int64([2**40 + 1, 3]), "Neg", "int64 in int32"),
        ("openvino", lambda x: tf.concat([[1], [2]], x), np.array(0, "int32"), "ConcatV2", "Const"),
        ("litert", tf.signal.rfft, seeded(6), "RFFT", "powers of two"),
        ("onnxruntime", _dequantised, np.int8([1, 9]), "Dequantize", "takes no qint8"),
    ],
)
def test_a_known_limit_is_unsupported(tmp_path, runtime, build, x, op, words):
    result = replayed(tmp_path, runtime, build, x=x, lift=False)
    assert result.status == "unsupported" and op in result.unsupported_op_types
    assert words in message(result)


@every_runtime
def test_unknown_sizes_and_ranks_stay_unknown(runtime):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, None, None, 3], "x")
        shift = tf.compat.v1.placeholder(tf.float32, None, "shift")
        tf.add(tf.nn.conv2d(x, seeded(2, 2, 3, 4), 1, "VALID"), shift, name="y")
    backend, shift = load_runtime(find_runtime(runtime)), seeded(4)
    subgraph = Subgraph(
        Graph(graph.as_graph_def()), {"x": seeded(1, 4, 5, 3), "shift": shift}, ["y"]
    )
    session = backend.open(file := backend.convert(subgraph))
    for x in (subgraph.inputs["x"], seeded(2, 3, 6, 3)):
        expected = tf.nn.conv2d(x, seeded(2, 2, 3, 4), 1, "VALID") + shift
        [y] = session.run(file.feeds({"x": x, "shift": shift})).values()
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_tf2onnx_gives_an_output_of_an_op_that_it_replaces(persistor):
    assert persistor("suite", "Switch/float32_false", "-o", "suite", "-j", "1").status == 0
    backend = load_runtime(find_runtime("onnxruntime"))
    assert replay_here("case", Path("suite/Switch/float32_false"), backend).status == "passed"
