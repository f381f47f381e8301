"""The formats that hold a TensorFlow graph, read back with plain NumPy and TensorFlow."""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.faulty_importer import sound
from tests.planted import seeded, write_fixture
from tests.workspace import WEIGHTS, manifest, save_dense, tree, write


def test_graph_has_its_data_as_inputs_and_runs_from_its_files_alone(persistor, tmp_path):
    data = seeded(2, 3)
    write_fixture(tmp_path / "in/sum", lambda: tf.reduce_sum(tf.constant(data, name="data"), 1))
    words = np.array([b"a\nb", b""], object)
    write_fixture(tmp_path / "in/text", tf.strings.upper, any_batch=True, x=words)
    write_fixture(tmp_path / "in/random", lambda: tf.random.uniform([9]))
    run = persistor("export", "in", "--format", "graph", "--dynamic", "-o", "out", "-j1")
    assert run.status == 0 and "TensorFlow itself does not pass" in run["random"]["warnings"][0]

    test = json.loads(Path("out/sum/test.json").read_text())
    graph = tf.compat.v1.GraphDef.FromString(Path("out/sum", test["graph"]).read_bytes())
    inputs = {name: np.load(f"out/sum/{file}") for name, file in test["inputs"].items()}
    [output] = test["outputs"]
    assert test["lifted"] == list(inputs) == ["data"] and not run["sum"]["warnings"]
    np.testing.assert_allclose(np.load(f"out/sum/{output['file']}"), data.sum(1), rtol=1e-6)
    doubled = sound(graph, {"data": inputs["data"] * 2}, [output["name"]])[output["name"]]
    np.testing.assert_allclose(doubled, data.sum(1) * 2, rtol=1e-6)

    assert json.loads(Path("out/text/output_0.json").read_text())["base64"] == ["QQpC", ""]
    text = tf.compat.v1.GraphDef.FromString(Path("out/text/graph.pb").read_bytes())
    assert text.node[0].attr["shape"].shape.dim[0].size == -1

    persistor("export", "in/sum", "--format", "dl4j", "--prepared", "-o", "java")
    np.testing.assert_array_equal(np.loadtxt("java/sum/data.placeholder.csv", "f4"), data.ravel())


def test_dl4j_makes_text_fixtures_of_binary_cases_and_replaces_only_its_own(persistor):
    save_dense()
    cases = ", ".join(f"n{n}: {{x: {{random: normal, shape: [{n}, 4]}}}}" for n in (1, 3))
    manifest(f"name: dense, model: dense.pb, outputs: [y], storage: binary, cases: {{{cases}}}")
    assert persistor("generate", "-j1").status == 0
    x, golden = np.load("golden/dense/n3/x.placeholder.npy"), tree("golden")
    words = ("export", "golden", "--format", "dl4j", "-j1", "-o")
    assert persistor(*words, "out").statuses == {"dense/n1": "created", "dense/n3": "created"}

    alone = Path(shutil.copytree("out/dense/n3", "alone"))
    assert (
        json.loads((alone / "fixture.json").read_text())["recipe"]
        .keys()
        .isdisjoint({"case", "storage"})
    )
    assert not list(alone.glob("*.npy")) and (alone / "frozen_model.pb").is_file()
    y = np.loadtxt(alone / "y.prediction.csv").reshape(3, 3)
    np.testing.assert_allclose(y, x @ WEIGHTS, rtol=1e-5, atol=1e-6)
    assert persistor("replay", alone, "--strict").status == 0

    write("out/dense/n1/y.prediction.csv", "mine")
    assert persistor(*words, "out").statuses == {"dense/n1": "error", "dense/n3": "unchanged"}
    assert Path("out/dense/n1/y.prediction.csv").read_text() == "mine"
    assert persistor(*words, "golden", "--overwrite").status == 2
    assert tree("golden") == golden


def test_dl4j_leaves_out_a_token_that_an_earlier_release_recorded(persistor, tmp_path):
    write_fixture(tmp_path / "in/a", tf.sin, x=seeded(2))
    record = json.loads(Path("in/a/fixture.json").read_text())
    record["recipe"] = {"name": "a", "model": {"url": "https://example.org/m.pb?token=S3CRET"}}
    write("in/a/fixture.json", json.dumps(record))
    assert persistor("export", "in", "--format", "dl4j", "-o", "out").status == 0
    exported = json.loads(Path("out/a/fixture.json").read_text())
    assert exported["recipe"]["model"] == {"url": "https://example.org/m.pb"}


def test_export_and_split_write_the_same_files_on_dask(persistor, tmp_path, cluster):
    write_fixture(tmp_path / "in/a", lambda x: tf.sin(tf.tanh(x)), x=seeded(2))
    for words in (("export", "in", "--format", "graph"), ("split", "in/a")):
        assert persistor(*words, "-o", f"here/{words[0]}").status == 0
        assert persistor(*words, "-o", f"there/{words[0]}", "--scheduler", cluster).status == 0
    assert tree("there") == tree("here") and len(list(Path("there/split").glob("*/*"))) == 2
