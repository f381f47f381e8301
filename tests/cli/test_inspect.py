import argparse
import json

import pytest

from persistor.cli import inspect
from persistor.errors import ModelError, UsageError
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from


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
