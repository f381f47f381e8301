"""The ONNX export, read by onnx's own loader and run by ONNX Runtime's backend."""

import os
import unittest
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor.compare import Tolerance
from tests.stored_fixtures import store

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx = pytest.importorskip("onnx")
backend = pytest.importorskip("onnxruntime.backend")
loader = pytest.importorskip("onnx.backend.test.loader")

X = np.float32([[1, -2], [3, 4]])


def store_graph(name, build, predictions, inputs=None, **others):
    inputs = {"x": X} if inputs is None else inputs
    with tf.Graph().as_default() as graph:
        build(*(tf.compat.v1.placeholder(v.dtype, name=key) for key, v in inputs.items()))
    data = graph.as_graph_def().SerializeToString()
    store(f"golden/{name}", inputs=inputs, predictions=predictions, graph=data, **others)


def store_relu(name, y=((1, 0), (3, 4)), **others):
    store_graph(name, lambda x: tf.nn.relu(x, "y"), {"y": np.float32(y)}, **others)


def export(persistor, *options):
    return persistor("export", "golden", "--format", "onnx", "-o", "out", "-j", "1", *options)


def tensors(case, role):
    files = sorted(Path(case.model_dir).glob(f"test_data_set_0/{role}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def passing_cases():
    cases = {case.name: case for case in loader.load_model_tests(".", "out")}
    for case in cases.values():
        model = onnx.load(Path(case.model_dir, "model.onnx"))
        onnx.checker.check_model(model)
        actual = backend.prepare(model, "CPU").run(tensors(case, "input"))
        expected = tensors(case, "output")
        onnx.backend.test.BackendTest.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    return cases


def test_onnx_loads_what_is_exported_and_onnx_runtime_passes_it(persistor):
    def two(z, a, unused):
        return tf.subtract(z, a, "minus"), tf.argmax(z, name="best")

    store_relu("relu", tolerances={"y": Tolerance(0.25, 0.5)})
    outputs = {"minus": X - 1, "best": np.int64([1, 1])}
    store_graph("ops/two", two, outputs, {"z": X, "a": np.float32(1), "unused": X})
    store_graph("constant", lambda: tf.abs(tf.constant(X, name="in_0"), "y"), {"y": abs(X)}, {})
    assert export(persistor).status == 0
    cases = passing_cases()
    assert set(cases) == {"test_relu", "ops__two", "constant"}
    assert (cases["test_relu"].rtol, cases["test_relu"].atol) == (0.25, 0.5)
    np.testing.assert_equal(tensors(cases["ops__two"], "output"), list(outputs.values()))
    np.testing.assert_equal(tensors(cases["constant"], "input"), [X])

    unlifted = export(persistor, "--no-lift")
    assert unlifted.statuses == {"relu": "unchanged", "ops/two": "unchanged", "constant": "updated"}
    folded = unlifted["constant"]
    assert folded["folded"]
    assert "could hardly fail" in folded["warnings"][0]
    assert tensors(passing_cases()["constant"], "input") == []


def test_what_does_not_pass_is_reported_and_not_written(persistor):
    store_relu("a/right")
    store_relu("a__right")
    store_relu("wrong", [[1, 0], [3, 5]], tolerances={"y": Tolerance(mismatch=0.5)})
    store_graph("lacking", lambda x: tf.math.digamma(x, "y"), {"y": X})
    store("golden/no_graph", predictions={"y": X})
    outcome = export(persistor)
    assert outcome.statuses == {
        "a/right": "created",
        "a__right": "error",
        "wrong": "failed",
        "lacking": "unsupported",
        "no_graph": "skipped",
    }
    assert outcome["lacking"]["unsupported_ops"] == ["Digamma"]
    assert "ONNX Runtime does not pass this test" in outcome["wrong"]["message"]
    assert "no `mismatch`" in outcome["wrong"]["message"]
    assert [path.name for path in Path("out").iterdir()] == ["a__right"]


def test_a_users_files_in_an_export_are_kept(persistor):
    store_relu("rectify")
    export(persistor)
    notes, limits = Path("out/rectify/notes.txt"), Path("out/rectify/data.json")
    notes.write_text("mine")
    store_graph("rectify", lambda x: tf.nn.relu6(x, "y"), {"y": np.maximum(X, 0)})
    assert export(persistor).statuses == {"rectify": "updated"}
    atol = passing_cases()["rectify"].atol
    limits.write_text('{"atol": 1}')
    assert export(persistor).statuses == {"rectify": "error"}
    assert passing_cases()["rectify"].atol == 1
    assert export(persistor, "--overwrite").statuses == {"rectify": "updated"}
    assert (passing_cases()["rectify"].atol, notes.read_text()) == (atol, "mine")


def test_onnxs_own_runner_takes_tests_exported_with_the_prefix(persistor, monkeypatch):
    def run_by_onnx(folder):
        # The runner has no argument for a folder, so its loader is pointed at this one.
        cases = loader.load_model_tests(".", folder)
        load = lambda kind: cases if kind == "simple" else []  # noqa: E731
        monkeypatch.setattr("onnx.backend.test.runner.load_model_tests", load)
        suite = onnx.backend.test.BackendTest(backend).include("_cpu$").test_suite
        return unittest.TextTestRunner().run(suite)

    for name in ("ops/rectify", "relu", "test_named"):
        store_relu(name)
    assert export(persistor, "--test-prefix").status == 0
    assert set(passing_cases()) == {"test_ops__rectify", "test_relu", "test_named"}
    outcome = run_by_onnx("out")
    assert outcome.wasSuccessful()
    assert len(outcome.skipped) == 3  # Those for CUDA.

    wrong = onnx.numpy_helper.from_array(X)
    onnx.save_tensor(wrong, "out/test_ops__rectify/test_data_set_0/output_0.pb")
    assert len(run_by_onnx("out").failures) == 1
