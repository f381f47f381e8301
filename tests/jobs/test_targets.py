"""`check` and `calibrate` on real converted files, functions and commands."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
import yaml
from ai_edge_litert.interpreter import Interpreter
from junitparser import JUnitXml
from onnx import TensorProto, helper, numpy_helper

from persistor.cli import main
from persistor.fixtures.record import read_record
from persistor.fixtures.store import Store
from persistor.goldens.sources import OPENED
from persistor.jobs import calibrate
from persistor.workers.tasks import Numerics
from tests.runtimes.test_model_files import graph_model
from tests.shipped import installed
from tests.workspace import (
    COMMAND,
    WEIGHTS,
    manifest,
    nudged,
    placeholder,
    save_dense,
    save_graph,
    set_line,
    tree,
    write,
)

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.normal(size=(1, 1, 3, 4)).astype(np.float32)
IMAGES = RANDOM.random((5, 2, 6, 7, 3), np.float32) * RANDOM.random((5, 2, 1, 1, 3), np.float32)
ENTRY = """
    models:
      - name: net
        model: net.pb
        inputs:
          x: {each: samples/*.npy}
        outputs: [features, scores]
        targets:
"""
# What the models compute, with the classes of chosen samples reversed.
BY_NUMPY = """
    import numpy as np

    KERNEL = np.load("kernel.npy")[0, 0]

    def right(model, inputs, outputs):
        features = inputs["x"] @ KERNEL
        return {"features": features, "scores": features.mean((1, 2))}

    class WrongTwice:
        def __init__(self):
            print("opened", file=open("opened.txt", "a"), flush=True)
            self.runs = 0

        def run(self, model, inputs, outputs):
            self.runs += 1
            given = right(model, inputs, outputs)
            if self.runs in (2, 4):
                given["scores"][0] *= -1
            return given

    def nearly(model, inputs, outputs):
        return {name: v * 1.001 for name, v in right(model, inputs, outputs).items()}

    def negated(model, inputs, outputs):
        return {name: -v for name, v in right(model, inputs, outputs).items()}

    def raises(model, inputs, outputs):
        raise KeyError("no server")

    def crashes(model, inputs, outputs):
        __import__("os").abort()

    if __name__ == "__main__":
        import json, sys

        for request in map(json.loads, sys.stdin):
            assert request["graph"].endswith("kernel.npy")
            given = right(None, {"x": np.load(request["inputs"]["in"])}, None)
            for output in request["outputs"]:
                np.save(output["file"], given[output["name"]])
            print(json.dumps({"status": "ok"}), flush=True)
"""


def network(x):
    features = tf.nn.conv2d(x, KERNEL, 1, "SAME", name="features")
    return {"features": features, "scores": tf.reduce_mean(features, (1, 2), name="scores")}


def save_onnx(path, nodes, inputs, outputs, constants):
    ports = [[helper.make_tensor_value_info(*port) for port in side] for side in (inputs, outputs)]
    tensors = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "net", *ports, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path
    )


def save_onnx_files():
    """Channels first and renamed: one with a batch of 1, and one that takes and gives bytes."""
    kernel = {"kernel": KERNEL.transpose(3, 2, 0, 1)}
    nodes = [
        helper.make_node("Conv", ["image", "kernel"], ["maps"]),
        helper.make_node("ReduceMean", ["maps"], ["means"], axes=[2, 3], keepdims=0),
    ]
    outputs = [("maps", TensorProto.FLOAT, [1, 4, 6, 7]), ("means", TensorProto.FLOAT, [1, 4])]
    save_onnx("net.onnx", nodes, [("image", TensorProto.FLOAT, [1, 3, 6, 7])], outputs, kernel)
    steps = {"a": np.float32(1 / 255), "b": np.uint8(0), "c": np.float32(0.02), "d": np.int8(3)}
    nodes = [
        helper.make_node("DequantizeLinear", ["bytes", "a", "b"], ["image"]),
        *nodes,
        helper.make_node("QuantizeLinear", ["means", "c", "d"], ["levels"]),
    ]
    inputs = [("bytes", TensorProto.UINT8, ["n", 3, "h", "w"])]
    outputs = [("levels", TensorProto.INT8, ["n", 4])]
    save_onnx("bytes.onnx", nodes, inputs, outputs, kernel | {k: np.array(steps[k]) for k in steps})


def save_tensorflow_files():
    save_graph("net.pb", lambda: network(placeholder((None, 6, 7, 3))))
    save_graph("longer.pb", lambda: tf.negative(network(placeholder(None))["scores"], name="out"))
    module = tf.Module()
    module.serve = tf.function(network, input_signature=[tf.TensorSpec((None, 6, 7, 3), name="x")])
    tf.saved_model.save(module, "export", {"serving_default": module.serve, "b": module.serve})
    Path("net.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("export").convert())
    lite = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph("net.pb", ["x"], ["scores"])
    lite.optimizations = [tf.lite.Optimize.DEFAULT]
    lite.representative_dataset = lambda: ([image[None]] for image in np.concatenate(IMAGES))
    lite.inference_input_type = lite.inference_output_type = tf.int8
    Path("int8.tflite").write_bytes(lite.convert())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    with contextlib.chdir(folder):
        save_tensorflow_files()
        save_onnx_files()
        np.save("kernel.npy", KERNEL)
        Path("samples").mkdir()
        for name, images in zip("abcde", IMAGES, strict=True):
            np.save(f"samples/{name}.npy", images)
        write("own.py", BY_NUMPY)
        write("models.yaml", ENTRY)
        assert main(["generate", "-j", "1"]) == 0
    return folder


@pytest.fixture
def run(made, persistor):
    """Runs a command with these targets, which stand from line 8 on."""
    shutil.copytree(made, ".", dirs_exist_ok=True)

    def run(words, *targets):
        write("models.yaml", ENTRY + "".join(f"          {target}\n" for target in targets))
        return persistor(*words.split(), "-j", 1)

    return run


def whole(outcome):
    return {r["target"]: r for r in outcome.results if r["name"] == "net" and "target" in r}


def test_every_kind_of_target_passes_and_says_what_was_adapted(run, persistor, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    import openvino

    openvino.save_model(openvino.Core().read_model("net.onnx"), "net.xml", compress_to_fp16=False)
    before = tree("golden")
    outcome = run(
        "check --junit j.xml --html r.html --strict",
        "lite: net.tflite",
        "int8: {model: int8.tflite, outputs: {scores: {atol: 0.03}}}",
        "onnx: net.onnx",
        "bytes: {model: bytes.onnx, outputs: {scores: {atol: 0.03}}}",
        "vino: net.xml",
        "'<b>': {model: net.onnx, runtime: openvino}",
        "saved: export",
        "frozen: net.pb",
        "function: {runtime: 'own.py:right'}",
        f"command: {{model: kernel.npy, runtime: 'cmd:{sys.executable} own.py', names: {{x: in}}}}",
    )
    assert outcome.status == 0, outcome.text
    assert len(outcome.results) == 5 + 10 * 6
    said = {name: "\n".join(r.get("adaptations", ())) for name, r in whole(outcome).items()}
    assert said["saved"] == said["frozen"] == said["function"] == ""
    shapes = [port["shape"] for port in Interpreter("net.tflite").get_output_details()]
    assert ("'scores' has index 0 (source: 1)" in said["lite"]) == (len(shapes[0]) == 2)
    assert "quantised to int8" in said["int8"] and "dequantised from int8" in said["int8"]
    assert "quantised to uint8 (scale 0.00392157, zero point 0)" in said["bytes"]
    for name in ("onnx", "vino", "<b>"):
        assert (
            "output 'features': paired with 'maps', the only one that fits; channels-f"
            in said[name]
        )
        assert "run 1 at a time" in said[name]
    assert "passed      net [onnx]\n" in outcome.out
    assert "adapted: input 'x': paired with 'image'" in outcome.out
    suites = {suite.name: suite.tests for suite in JUnitXml.fromfile("j.xml")}
    assert (suites["persistor"], suites["persistor.int8"]) == (5, 6)
    assert '<span class="runtime">&lt;b&gt;</span>' in Path("r.html").read_text()
    assert tree("golden") == before
    assert set(persistor("list").statuses.values()) == {"unchanged"}


def test_a_share_is_of_all_the_cases_and_the_target_is_opened_once(run):
    target = "{{runtime: 'own.py:WrongTwice', outputs: {{scores: {{compare: top_k, min: {}}}}}}}"
    outcome = run("check --target *", f"low: {target.format(0.8)}", f"high: {target.format(0.9)}")
    statuses = {(r["name"], r["target"]): r["status"] for r in outcome.results}
    failed = [key for key, status in statuses.items() if status != "passed"]
    assert (outcome.status, len(statuses)) == (1, 12)
    assert failed == [("net/b", "high"), ("net/d", "high"), ("net", "high")]
    assert whole(outcome)["low"]["message"] == (
        "scores: top-1 agrees on 8 of 10 samples; 80% must. It differs in b, d."
    )
    assert "passed      net/b [low]\n            scores: top-1 agrees on 1 of 2" in outcome.out
    assert Path("opened.txt").read_text().count("opened") == 2


def test_an_int8_file_without_a_threshold_hears_that_its_errors_are_noise(run):
    outcome = run("check --target *", "int8: {model: int8.tflite, outputs: [scores]}")
    assert whole(outcome)["int8"]["status"] == "failed"
    assert "dB, and the errors look like noise. If the target is meant" in outcome.out
    assert "would pass with" not in outcome.out
    assert whole(outcome)["int8"]["layers"]
    assert "first_divergence" not in whole(outcome)["int8"]


@pytest.mark.parametrize("tolerance", ["{}", "{compare: cosine, min: 0.01, mismatch: 0.9}"])
def test_default_inputs_neither_pass_nor_blame_a_quantised_file(run, persistor, tolerance):
    target = f"{{model: int8.tflite, tolerance: {tolerance}}}"
    manifest(f"name: drawn, model: net.pb, outputs: [scores], targets: {{t: {target}}}")
    assert persistor("generate", "-j", 1).status == 0
    for command in ("check", "calibrate"):
        outcome = persistor(command, "--target", "t", "-j", 1)
        assert outcome.status == 1
        assert "The goldens' inputs are random" in outcome["drawn"]["message"]
        assert "first_divergence" not in outcome["drawn"]


def test_one_bad_target_costs_no_other_and_is_told_at_its_line(run):
    Path("cut.tflite").write_bytes(Path("net.tflite").read_bytes()[:200])
    for file in ("junk.onnx", "junk.xml", "net.pt"):
        Path(file).write_text("junk")
    faults = {
        "net.tflit": "net.tflit does not exist. Did you mean 'net.tflite'?",
        "cut.tflite": "LiteRT cannot open cut.tflite",
        "junk.onnx": "ONNX Runtime cannot open junk.onnx",
        "junk.xml": "OpenVINO cannot open junk.xml",
        "net.pt": "Give the target a `runtime`",
        "int8.tflite": "no output of the target is named or shaped like 'features'",
        "{model: net.tflite, signature: c}": "has no signature 'c'",
        "{model: net.tflite, names: {scores: score}}": "Did you mean 'scores'?",
        "{runtime: 'own.py:raises'}": "own.py:28: KeyError: 'no server'",
        "{runtime: 'own.py:crashes'}": "the worker process crashed (SIGABRT)",
        "{runtime: 'cmd:./absent'}": "./absent does not exist",
    }
    targets = [f"t{number}: {target}" for number, target in enumerate(faults)]
    outcome = run("check --target *", *targets, "good: net.tflite")
    assert len(outcome.results) == len(faults) + 6
    for number, fault in enumerate(faults.values()):
        result = whole(outcome)[f"t{number}"]
        assert result["status"] == "error"
        assert result["message"].startswith(f"models.yaml:{8 + number}: net: ")
        assert fault in result["message"]
    assert whole(outcome)["good"]["status"] == "passed"


def test_a_name_found_inside_a_graph_does_not_hide_what_follows_it(run):
    targets = ["a: {model: longer.pb}", "b: {model: longer.pb, names: {scores: out}}"]
    found = whole(run("check net/a --target *", *targets))
    assert "whose own out is not compared" in found["a"]["warnings"][0]
    assert found["b"]["status"] == "failed"


def test_no_case_sees_the_state_that_another_left(run):
    module = tf.Module()
    module.seen = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec((2, 6, 7, 3), name="x")])
    def serve(x):
        return {"scores": network(x)["scores"] * module.seen.assign_add(1.0)}

    tf.saved_model.save(module, "counting", serve)
    Path("state.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("counting").convert())
    outcome = run("check --target *", "a: {model: state.tflite, outputs: [scores]}")
    assert outcome.status == 0, outcome.text


def test_a_model_that_was_converted_from_its_middle_is_fed_an_intermediate(run):
    Path("models.yaml").write_text("""
        models:
          - name: middle
            model: net.pb
            outputs: [scores]
            intermediates: [features]
            targets:
              head: {runtime: 'head.py:run', names: {features: maps}}
    """)
    write("head.py", "run = lambda model, inputs, outputs: {'mean': inputs['maps'].mean((1, 2))}")
    assert main(["generate", "-j", "1"]) == main(["check", "--target", "head"]) == 0


def test_a_damaged_or_missing_golden_is_not_signed_off(run):
    set_line("golden/net/b/scores.prediction.csv", 0, "9")
    shutil.rmtree("golden/net/c")
    outcome = run("check net --model net.tflite")
    assert outcome.status == 1
    assert "damaged: scores.prediction.csv was changed" in outcome["net/b"]["message"]
    assert "the golden is missing" in outcome["net/c"]["message"]
    assert outcome["net"]["message"].startswith("2 of the entry's cases could not be judged: b, c.")
    assert (outcome["net"]["status"], outcome["net/a"]["status"]) == ("error", "passed")


@pytest.mark.parametrize("words", ["check --target lite", "check net/a", "calibrate --target lite"])
def test_a_stale_golden_never_signs_off_a_target(run, words):
    shutil.copy("longer.pb", "net.pb")
    outcome = run(words, "lite: net.tflite")
    [result] = (result for result in outcome.results if result.get("target"))
    assert (outcome.status, result["status"]) == (1, "error")
    assert "the golden is stale: the model changed (net.pb)" in result["message"]


def test_goldens_that_were_never_generated_are_reported_once(run):
    shutil.rmtree("golden")
    [result] = run("check --model net.tflite").results
    assert "the golden is missing" in result["message"]


def test_an_entry_whose_cases_cannot_be_listed_does_not_sign_off_its_target(run):
    shutil.rmtree("samples")
    outcome = run("check --target lite", "lite: net.tflite")
    assert (outcome.status, outcome.statuses) == (1, {"net": "error"})
    assert "samples/*.npy" in outcome["net"]["message"]


@pytest.mark.parametrize("command", ["check", "calibrate"])
def test_a_golden_whose_record_lacks_the_files_that_were_read_is_verified(persistor, command):
    write("b.py", """
        import numpy as np, tensorflow as tf

        def build():
            gain = np.load(__file__[:-4] + "w.npy")
            scaled = tf.function(lambda x: {"y": x * gain}, autograph=False)
            return scaled.get_concrete_function(tf.TensorSpec([2, 8], name="x"))
    """)  # fmt: skip
    write("t.py", "run = lambda model, inputs, outputs: {'y': inputs['x'] * 2}")
    write(
        "models.yaml",
        "models: [{name: m, builder: 'b.py:build', targets: {t: {runtime: 't.py:run'}}}]",
    )
    np.save("w.npy", np.float32(2))
    assert persistor("generate", "-j", 1).status == 0
    stored = read_record(Path("golden/m"))
    earlier = {key: files for key, files in stored.provenance.sources.items() if key != OPENED}
    record = replace(stored, provenance=replace(stored.provenance, sources=earlier))
    Store(Path("golden").absolute(), stored.owner).put_record("m", record, replaces=stored)
    assert persistor(command, "--target", "t", "-j", 1, "--strict").statuses == {"m": "passed"}
    np.save("w.npy", np.float32(3))
    loose = ["--atol", 100] if command == "check" else []
    result = persistor(command, "--target", "t", "-j", 1, *loose)["m"]
    assert result["status"] == "error"
    assert "the golden is stale" in result["message"]


@pytest.mark.parametrize("program", ["{python} {here}/own.py", "{python} -c pass", "{here}/absent"])
def test_a_commands_secrets_and_paths_stay_out_of_the_reports(run, program):
    line = "env API_TOKEN=S3CRET " + program.format(python=sys.executable, here=Path.cwd())
    target = f"t: {{model: kernel.npy, runtime: 'cmd:{line} --key S3CRET', names: {{x: in}}}}"
    outcome = run("check --target t --junit r.xml --html r.html --markdown r.md", target)
    assert whole(outcome)["t"]["status"] == ("passed" if "own.py" in program else "error")
    reports = [Path(f"r.{ending}").read_text() for ending in ("xml", "html", "md")]
    for text in (*reports, json.dumps(outcome.results)):
        assert "S3CRET" not in text
        assert sys.executable not in text


def test_targets_and_calibrate_run_on_a_dask_cluster(run, cluster, monkeypatch):
    targets = ["lite: net.tflite", "frozen: net.pb", "bad: {runtime: 'own.py:negated'}"]
    found = whole(run(f"check --target * --scheduler {cluster}", *targets))
    expected = {"lite": "passed", "frozen": "passed", "bad": "failed"}
    assert {name: result["status"] for name, result in found.items()} == expected
    monkeypatch.setattr(calibrate, "trial_settings", lambda: [Numerics(optimise=True)])
    outcome = run(f"calibrate net/a --scheduler {cluster}", targets[0])
    assert outcome.status == 0, outcome.text
    assert "times the noise, in the noisiest of 1 cases" in outcome.out
    assert "# It passes as it is." in whole(outcome)["lite"]["message"]


@pytest.mark.parametrize(
    ("absent", "changed", "change"),
    [("net.pb", "x.npy", "an input file changed"), ("x.npy", "net.pb", "the model changed")],
)
def test_an_absent_file_does_not_hide_that_another_changed(run, persistor, absent, changed, change):
    shutil.copy("samples/a.npy", "x.npy")
    entry = "{name: one, model: net.pb, inputs: {x: {file: x.npy}}, outputs: [scores]}"
    write("models.yaml", f"models: [{entry}]")
    assert persistor("generate", "-j", 1).status == 0
    Path(absent).unlink()
    shutil.copy({"x.npy": "samples/b.npy", "net.pb": "longer.pb"}[changed], changed)
    [result] = persistor("check", "--model", "net.onnx").results
    assert result["status"] == "error"
    assert f"the golden is stale: {change} ({changed})" in result["message"]


def test_a_threshold_that_a_constant_would_reach_is_an_error(run):
    count = np.bincount((IMAGES @ KERNEL[0, 0]).mean((2, 3)).argmax(-1).ravel()).max()
    target = "{{runtime: 'own.py:right', outputs: {{scores: {{compare: top_k, min: {}}}}}}}"
    targets = [f"low: {target.format(count / 10)}", f"high: {target.format(count / 10 + 0.01)}"]
    found = whole(run("check --target *", *targets))
    assert f"{count} of its 10 samples have class" in found["low"]["message"]
    assert (found["low"]["status"], found["high"]["status"]) == ("error", "passed")


def test_samples_that_are_all_alike_by_cosine_are_an_error(run):
    scores = (IMAGES @ KERNEL[0, 0]).mean((2, 3)).reshape(10, 4)
    directions = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    least = (directions @ directions[0]).min()
    target = "{{runtime: 'own.py:right', outputs: {{scores: {{compare: cosine, min: {}}}}}}}"
    targets = [f"low: {target.format(least - 0.001)}", f"high: {target.format(least + 0.001)}"]
    found = whole(run("check --target *", *targets))
    assert "its 10 samples are so alike that a constant" in found["low"]["message"]
    assert (found["low"]["status"], found["high"]["status"]) == ("error", "passed")


def test_a_target_says_where_no_value_was_compared(run):
    found = whole(
        run("check --target *", "a: {runtime: 'own.py:negated', tolerance: {compare: shape}}")
    )
    assert found["a"]["adaptations"] == [
        "only the shape is compared, and no value: features, scores"
    ]


def test_a_case_that_is_given_as_a_model_names_its_graph(run):
    [graph] = Path("golden/net").glob("*.pb")
    assert f"its graph file as the model: {graph}." in run("check net/a --model golden/net/a").out


def test_a_file_is_checked_without_tensorflow_and_without_the_entrys_model(run):
    write("models.yaml", ENTRY + "          a: net.tflite\n          b: net.onnx\n")
    Path("net.pb").unlink()
    write("shadow/tensorflow.py", "open('imported', 'w')")
    path = os.pathsep.join([str(Path("shadow").absolute()), *sys.path])
    words = [*COMMAND, "check", "--target", "*", "-j", "1", "--json", "-"]
    done = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    assert not Path("imported").exists()
    assert "may be stale" in json.loads(done.stdout)["results"][-1]["warnings"][0]


def test_a_file_can_stand_in_for_a_targets_own(run):
    target = "int8: {model: absent.tflite, outputs: {scores: {atol: 0.03}}}"
    assert (
        whole(run("check --target int8 --model int8.tflite", target))["int8"]["status"] == "passed"
    )


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("check --target light", "'light' matches no target. Did you mean 'lite'?"),
        ("check --model nett.onnx", "nett.onnx does not exist. Did you mean 'net.onnx'?"),
        ("check --model net.onnx --target *", "matches lite, onnx"),
        ("check --model net.onnx --no-targets", "Leave one out"),
        ("calibrate --model net.onnx --write", "--write needs a target"),
        ("calibrate --rtol 1", "--rtol"),
    ],
)
def test_a_wrong_call_is_refused(run, words, fault):
    outcome = run(words, "lite: net.tflite", "onnx: net.onnx")
    assert (outcome.status, outcome.results) == (2, [])
    assert fault in outcome.err


def test_a_missing_extra_gets_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    assert importlib.util.find_spec("ai_edge_litert") is None
    outcome = run("check", "lite: net.tflite")
    assert outcome.status == 2
    assert "models.yaml:8: target 'lite': ai_edge_litert is not installed" in outcome.err
    assert 'pip install ".[litert]"' in outcome.err
    assert run("check net/a --no-targets", "lite: net.tflite").statuses == {"net/a": "passed"}


def test_calibrate_writes_a_threshold_that_passes_but_none_for_a_broken_file(run, persistor):
    targets = [f"{kind}: {{runtime: 'own.py:{kind}'}}" for kind in ("right", "nearly", "negated")]
    outcome = run(
        "calibrate --target * --write", *targets, "int8: {model: int8.tflite, outputs: [scores]}"
    )
    found = whole(outcome)
    assert outcome.status == 1
    assert "Wrote 2 thresholds to models.yaml." in outcome.out
    assert found["right"]["message"].startswith("# It passes as it is.")
    assert "features: the scale is wrong. The values are -1 times" in found["negated"]["message"]
    written = yaml.safe_load(Path("models.yaml").read_text())["models"][0]["targets"]
    assert written["int8"] == {"model": "int8.tflite"} | yaml.safe_load(found["int8"]["message"])
    assert written["int8"]["outputs"]["scores"]["snr"] > 20
    checked = whole(persistor("check", "--target", "*", "-j", 1))
    assert [name for name, result in checked.items() if result["status"] != "passed"] == ["negated"]


def test_calibrate_writes_no_tolerance_where_the_default_covers_all_cases(run, monkeypatch):
    monkeypatch.setattr(calibrate, "trial_settings", lambda: [Numerics(optimise=True)])
    outcome = run("calibrate net/a --write", "lite: net.tflite")
    assert outcome.status == 0, outcome.text
    assert "in the noisiest of 5 cases" in outcome.out
    assert "outputs: [features, scores]" in Path("models.yaml").read_text()


def test_a_tensorflow_js_graph_model_is_a_target(persistor):
    installed("tfjs")
    save_dense()
    for name, weights in (("right", WEIGHTS), ("wrong", nudged())):
        Path(name).mkdir()
        graph_model(Path(name), weights, has_signature=True)
    targets = "{right: right/model.json, wrong: wrong/model.json}"
    manifest(f"name: net, model: dense.pb, outputs: [y], targets: {targets}")
    assert persistor("generate", "-j", 1).status == 0
    found = whole(persistor("check", "--target", "*", "-j", 1))
    assert (found["right"]["status"], found["wrong"]["status"]) == ("passed", "failed")
