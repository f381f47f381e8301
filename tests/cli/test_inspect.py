import argparse
import gzip
import json
import shutil
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from persistor.cli import inspect
from persistor.errors import ModelError, UsageError
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from
from tests.runtimes.graphs import write_tflite
from tests.workspace import run_python, write


def run(*words):
    parser = argparse.ArgumentParser()
    inspect.add_arguments(parser)
    return inspect.run(parser.parse_args(list(map(str, words))))


@pytest.fixture
def frozen(tmp_path):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        return x * tf.constant([1.0, 2.0], name="layer/scale")

    graph = graph_from(build)
    graph.node.add(name="odd\x1b[2J", op="Custom", input=["x"])
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    return tmp_path / "frozen.pb"


def test_text_shows_the_interface_and_escapes_names(frozen, capfd):
    assert run(frozen) == 0
    text, noise = capfd.readouterr()
    assert "Inputs\n  x  float32  [?, 2]\n" in text
    assert "Unknown ops\n  Custom  odd\\x1b[2J\n" in text
    assert "Parameters: 2\n" in text
    assert noise == ""


def test_json_goes_to_standard_output_or_a_file(frozen, tmp_path, capfd):
    run(frozen, "--json")
    report = json.loads(capfd.readouterr().out)
    assert report["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": [None, 2], "has_default": False}
    ]
    assert report["parameters"]["by_scope"] == {"layer": 2}
    assert report["fingerprints"]["out"]["inputs"] == ["x"]
    run("--json", frozen)
    assert json.loads(capfd.readouterr().out) == report
    run(frozen, "--json", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == report


def test_json_replaces_only_an_earlier_report(frozen, tmp_path):
    manifest, report = tmp_path / "models.yaml", tmp_path / "report.json"
    manifest.write_text("models: []\n")
    for file in (frozen, manifest):
        before = file.read_bytes()
        with pytest.raises(UsageError, match="exists, and is not a JSON report"):
            run(frozen, "--json", file)
        assert file.read_bytes() == before
    assert run(frozen, "--json", report) == run(frozen, "--json", report) == 0


def test_missing_model_is_explained(frozen):
    with pytest.raises(ModelError, match="Did you mean 'frozen.pb'"):
        run(frozen.with_name("frozn.pb"))
    with pytest.raises(UsageError, match="needs a MODEL"):
        run("--json")


def test_checkpoint_without_weights_is_shown_with_a_warning(tmp_path, capfd):
    with tf.Graph().as_default():
        tf.multiply(tf.compat.v1.placeholder(tf.float32, [3]), tf.Variable([1.0, 2, 3]), name="y")
        tf.compat.v1.train.Saver().export_meta_graph(str(tmp_path / "model.meta"))
    assert run(tmp_path / "model.meta", "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["outputs"], report["parameters"]["total"]) == (["y"], 3)
    assert report["fingerprints"] == {}
    assert "model.index is missing" in report["warnings"][0]


def test_a_tflite_is_described_by_index_without_tensorflow(tmp_path):
    def heads(x):
        return {f"head{n}": x[:, : n + 1] * 2 for n in range(4)}

    path = write_tflite(
        tmp_path / "m.tflite",
        tf.Module(),
        {"serve": tf.function(heads, input_signature=[tf.TensorSpec([1, 6], name="x")])},
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: [[np.float32([[0, 1, 2, 3, 4, 51]])]],
        inference_input_type=tf.int8,
    )
    code = f"""if True:
        import sys, persistor.cli
        persistor.cli.main(["inspect", {str(path)!r}, "--json", {str(tmp_path / "m.json")!r}])
        print("tensorflow" in sys.modules)
    """
    text = run_python(code).stdout
    assert "0  x  int8  [1, 6]  scale 0.2, zero point -128" in text and text.endswith("False\n")
    report = json.loads((tmp_path / "m.json").read_text())
    by_index = [int(o["shape"][1]) for o in Interpreter(str(path)).get_output_details()]
    expected = [(index, f"head{width - 1}") for index, width in enumerate(by_index)]
    assert [(port["index"], port["name"]) for port in report["outputs"]] == expected
    assert (report["kind"], report["precision"], report["state"]) == ("LiteRT model", "int8", [])
    with pytest.raises(UsageError, match="--tags does not apply"):
        run(path, "--tags", "serve")


def test_the_state_and_the_signatures_of_a_tflite_are_listed(tmp_path, capfd):
    module = tf.Module()
    module.total = tf.Variable([0.0], name="total")
    functions = {"add": lambda x: module.total.assign_add(x), "read": lambda x: module.total + x}
    spec = tf.TensorSpec([1], name="x")
    signatures = {key: tf.function(f).get_concrete_function(spec) for key, f in functions.items()}
    path = write_tflite(tmp_path / "m.tflite", module, signatures)
    capfd.readouterr()
    run(path)
    text = capfd.readouterr().out
    assert "Signatures\n  add (shown here)\n  read\n" in text
    assert "State kept between runs\n  total\n" in text


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("zipped.onnx", "is a zip archive. Unpack it .* inside: inner/m.onnx"),
        ("m.tflite.gz", "is compressed with gzip"),
        ("m.tar", "is a tar archive"),
        ("web", r"is a folder. .*model.json \(TensorFlow.js model\)"),
        ("cut.tflite", "LiteRT cannot open cut.tflite"),
        ("cut.onnx", "ONNX Runtime cannot open cut.onnx"),
    ],
)
def test_an_archive_a_folder_or_a_damaged_file_is_named_for_what_it_is(tmp_path, name, said):
    with zipfile.ZipFile(tmp_path / "zipped.onnx", "w") as archive:
        archive.writestr("inner/m.onnx", "")
    (tmp_path / "m.tflite.gz").write_bytes(gzip.compress(b"...."))
    write(tmp_path / "web/model.json", "{}")
    shutil.make_archive(tmp_path / "m", "tar", tmp_path / "web")
    for cut in ("cut.tflite", "cut.onnx"):
        write(tmp_path / cut, "0000" + "TFL3" * cut.endswith("tflite"))
    with pytest.raises(ModelError, match=said):
        run(tmp_path / name)
