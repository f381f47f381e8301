"""Small models stand in for large ones here. scripts/benchmarks runs one of 2.5 GiB."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.fixtures import store
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.outlines import with_weights
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from persistor.reports.sentences import sentence
from tests.workspace import manifest, placeholder, save_graph, tree, write

X = np.random.default_rng(0).normal(size=(2, 3, 40)).astype("float32")
W = np.random.default_rng(1).normal(size=(40, 40)).astype("float32")


def recurrent():
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 40), name="x")
    return keras.Model(x, keras.layers.Dense(50, name="y")(keras.layers.GRU(30)(x)))


def export():
    held = tf.Module()
    held.w = tf.Variable(W)
    held.f = tf.function(
        lambda x: {"y": x @ held.w}, input_signature=[tf.TensorSpec([None, 3, 40], name="x")]
    )
    tf.saved_model.save(held, "export", signatures=held.f)
    return held


def export_two_heads(scale=1):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = placeholder((None, 3, 40))
        heads = {"y": x @ tf.Variable(W * scale), "z": x @ tf.Variable(W.T)}
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, "export", {"x": x}, heads)


@pytest.mark.parametrize("kind", ["keras", "function", "saved model"])
def test_an_outline_is_the_frozen_graph_without_its_weights(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    held = recurrent() if kind == "keras" else export()
    source = {"keras": held, "function": getattr(held, "f", None), "saved model": "export"}[kind]
    expected = held(X) if kind == "keras" else held.f(X)["y"]
    frozen = open_model(source).freeze(["x"], ["y"])

    monkeypatch.setattr("persistor.graphdef.graph_files.MAX_GRAPH_BYTES", 1000)
    with pytest.raises(ModelError, match="`store_graph: false`"):
        open_model(source).freeze(["x"], ["y"])
    model = open_model(source, OpenOptions(outline=True))
    outline = model.freeze(["x"], ["y"])
    assert len(outline.data) < len(frozen.data) - 6000
    assert with_weights(outline.graph).proto == frozen.graph.proto
    assert fingerprint_tensors(outline.graph, ["y"]) == fingerprint_tensors(frozen.graph, ["y"])
    with GraphRunner(outline.graph, ["x", "y"]) as runner:
        for found in (runner.run({"x": X}, ["y"]), model.run({"x": X}, ["y"]).predictions):
            np.testing.assert_allclose(found["y"], expected, atol=1e-5)


def test_without_a_graph_a_golden_is_the_same_and_a_change_is_told_from_drift(persistor):
    export_two_heads()
    np.save("x.npy", X)
    keys = "model: export, inputs: {x: {file: x.npy}}, intermediates: true"
    manifest(f"name: with, {keys}", f"name: without, store_graph: false, {keys}")
    assert persistor("generate", "-j", "1").status == 0
    one, other = tree("golden/with"), tree("golden/without")
    records = [json.loads(files.pop("fixture.json")) for files in (one, other)]
    assert one.pop("frozen_model.pb") and one == other
    assert records[0]["fingerprints"] == records[1]["fingerprints"]
    assert records[1]["format"] == 2

    shutil.rmtree("export")
    export_two_heads(scale=2)
    result = persistor("check", "without")["without"]
    assert result["status"] == "failed"
    assert "the change affects y, and not z" in result["cause"]
    assert "MatMul" in result["first_divergence"]["op"]

    # As if z had been computed by another TensorFlow, which the change to y cannot explain.
    z = Path("golden/without/z.prediction.csv")
    record = Path("golden/without/fixture.json")
    z.write_text("9\n" * X.size)
    record.write_text(record.read_text().replace(records[1]["files"][z.name], "0" * 64))
    drift = persistor("generate", "without")["without"]
    assert drift["status"] == "failed"
    assert [tensor["name"] for tensor in drift["tensors"] if not tensor["passed"]] == ["z"]


def test_a_graph_of_over_50_mb_is_warned_of_once_and_add_leaves_it_out(persistor):
    table = np.random.default_rng(0).random((13_000, 1000), np.float32)
    save_graph("big.pb", lambda: tf.gather(table, placeholder((8,), "int32"), name="y"))
    assert persistor("add", "big.pb").status == 0
    assert "store_graph: false" in Path("models.yaml").read_text()
    assert persistor("generate", "--strict").status == 0
    fixture = load_fixture("golden/big")
    np.testing.assert_array_equal(fixture.predictions["y"], table[fixture.inputs["x"]])
    assert sum(map(len, tree("golden").values())) < 50_000 * len(fixture.runs)

    ids = "inputs: {x: {random: integers, high: 13000}}"
    manifest(f"name: e, model: big.pb, {ids}, cases: {{a: {{}}, b: {{}}}}")
    [warning] = [text for result in persistor("generate").results for text in result["warnings"]]
    assert all(words in warning for words in ("takes 52 MB", "store_graph: false", "Git LFS"))


def test_each_kind_of_large_file_gets_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LARGE_FILE_BYTES", 3)
    files = [write(tmp_path / name, name) for name in ("y.csv", "z.csv", "x.npy", "ok")]
    text, binary = map(sentence, store.size_warnings(files))
    assert "y.csv" in text and "z.csv" in text and "`storage: binary`" in text
    assert "x.npy" in binary and "`storage: binary`" not in binary


def test_add_stores_a_million_values_as_binary(persistor):
    save_graph("wide.pb", lambda: tf.negative(placeholder((1, 600_000)), name="y"))
    persistor("add", "wide.pb")
    text = Path("models.yaml").read_text()
    assert "storage: binary" in text and "store_graph" not in text
