"""Models whose graphs do not restore or initialise themselves, and files that are no models."""

import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from persistor import load_fixture
from persistor.errors import ModelError
from persistor.models.opening import open_model
from tests.saved_models import X, assert_close, run_model, run_plainly, v1
from tests.workspace import manifest, placeholder, save_graph

WORDS = np.array([b"pear", b"kiwi", b"fig"], object)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_keras3_model_under_tf_saved_model_save(tmp_path, policy):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, dtype=policy),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.Dense(4),
        ]
    )
    model(X, training=True)  # It moves the normalisation's statistics.
    tf.saved_model.save(model, str(tmp_path))
    run, _ = run_model(tmp_path, {"inputs": X})
    np.testing.assert_allclose(
        run.predictions["output_0"], model(X), atol=1e-2 if "16" in policy else 1e-5
    )


def embed_words(vocabulary, training):
    """Its embedding is partitioned, and its vocabulary an asset, as in Hub's text modules."""
    words = v1.placeholder(tf.string, [None], "words")
    path = tf.constant(str(vocabulary), name="vocabulary")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    ids = v1.lookup.StaticHashTable(lines, 3).lookup(words)
    rows = v1.get_variable(
        "rows", [4, 3], partitioner=v1.fixed_size_partitioner(2), use_resource=False
    )
    vectors = tf.gather(tf.convert_to_tensor(rows), ids) * v1.get_variable(
        "default", [3], use_resource=True
    )
    return words, path, ids, -vectors if training else vectors


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A module with no Saver and no init op, and what a Session computed before it was saved."""
    folder, vocabulary = (
        tmp_path_factory.mktemp("hub"),
        tmp_path_factory.mktemp("old") / "words.txt",
    )
    vocabulary.write_text("fig\nplum\npear\n")
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    for tags in (["train"], []):
        with tf.Graph().as_default(), v1.Session() as session:
            words, path, ids, vectors = embed_words(vocabulary, training=bool(tags))
            v1.get_default_graph().clear_collection(v1.GraphKeys.ASSET_FILEPATHS)
            meta = saved.meta_graphs.add()
            meta.CopyFrom(v1.train.export_meta_graph())
            meta.meta_info_def.tags.extend(tags)
            meta.asset_file_def.add(filename="words.txt").tensor_info.name = path.name
            for name, output in (("default", vectors), ("ids", ids)):
                signature = v1.saved_model.predict_signature_def(
                    {"words": words}, {"default": output}
                )
                meta.signature_def[name].CopyFrom(signature)
            session.run([v1.global_variables_initializer(), v1.tables_initializer()])
            v1.train.Saver().save(
                session,
                str(folder / "variables/variables"),
                write_meta_graph=False,
                write_state=False,
            )
            expected = session.run(vectors, {words: WORDS})
    shutil.move(vocabulary.parent, folder / "assets")
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    (folder / "tfhub_module.pb").write_bytes(b"\x08\x03")
    return folder, expected


@pytest.mark.parametrize(("tags", "sign"), [(None, 1), ((), 1), (("train",), -1)])
def test_hub_module_gets_its_variables_and_tables(hub, tags, sign):
    folder, expected = hub
    run, stored = run_model(folder, {"words": WORDS}, tags=tags)
    assert_close(run.predictions["default"], sign * expected)
    assert_close(
        run_plainly(stored.graph, {"words": WORDS}, ["default"])["default"], sign * expected
    )


def test_hub_module_without_its_weights_names_the_file(hub, tmp_path):
    copy = shutil.copytree(hub[0], tmp_path / "hub", ignore=shutil.ignore_patterns("*.index"))
    with pytest.raises(ModelError, match=r"variables\.index is missing"):
        run_model(copy, {"words": WORDS})


def test_empty_tags_on_the_command_line_name_the_untagged_graph(hub, persistor):
    folder = shutil.copytree(hub[0], "hub")
    file = Path(folder, "saved_model.pb")
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    saved.meta_graphs[0].meta_info_def.tags[:] = ["serve"]
    file.write_bytes(saved.SerializeToString())
    assert "Neg" in persistor("inspect", folder).out
    shown = persistor("inspect", folder, "--tags", "")
    assert shown.status == 0 and "Neg" not in shown.out and "no fingerprints" not in shown.out
    assert persistor("add", folder, "--tags", "").status == 0
    assert "tags: []" in Path("models.yaml").read_text()


def save_lookup(initialiser):
    def build():
        words = placeholder([None], tf.string)
        tf.identity(v1.lookup.StaticHashTable(initialiser(), -1).lookup(words), "y")
        tf.strings.length(words, name="length")
        v1.tables_initializer()

    save_graph("lookup.pb", build)


def test_frozen_graph_runs_its_table_initialiser_and_replays(persistor):
    save_lookup(lambda: tf.lookup.KeyValueTensorInitializer(["fig", "pear"], [4, 7]))
    entry = "model: lookup.pb, inputs: {x: {value: [pear, kiwi, fig]}}"
    manifest(f"name: y, {entry}, outputs: [y]", f"name: length, {entry}, outputs: [length]")
    assert persistor("generate").status == persistor("replay", "golden").status == 0
    assert load_fixture("golden/y").predictions["y"].tolist() == [7, -1, 4]
    assert load_fixture("golden/length").graph == Path("lookup.pb").read_bytes()


def test_frozen_graph_finds_its_vocabulary_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index = tf.lookup.TextFileIndex
    columns = (tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    save_lookup(lambda: tf.lookup.TextFileInitializer("training/words.txt", *columns))
    Path("words.txt").write_text("fig\npear\n")
    run, stored = run_model("lookup.pb", {"x": WORDS}, ["y"])
    Path("words.txt").unlink()
    assert run_plainly(stored.graph, {"x": WORDS}, ["y"])["y"].tolist() == [1, -1, 0]
    assert run.files == (tmp_path / "words.txt",)


@pytest.mark.parametrize("is_saved", [True, False])
def test_any_text_is_an_output_key(tmp_path, is_saved):
    keys = ["score > 0.5", "score>0.5", "a->_b", ">", "x >= 1", "größe", "p(y|x)", "top:k"]
    module = tf.Module()
    module.serve = tf.function(
        lambda x: {key: x + number for number, key in enumerate(keys)},
        input_signature=[tf.TensorSpec(X.shape, name="x")],
    )
    if is_saved:
        tf.saved_model.save(module, str(tmp_path), module.serve)
    run, _ = run_model(tmp_path if is_saved else module.serve, {"x": X}, keys)
    assert_close(list(run.predictions.values()), [X + number for number in range(len(keys))])
    assert list(run.predictions)[:2] == ["score___0.5", "score>0.5"]


def test_ragged_input_is_fed_as_values_and_row_splits(tmp_path):
    module = tf.Module()
    module.serve = tf.function(
        lambda rows: {"sums": tf.reduce_sum(rows, 1)},
        input_signature=[tf.RaggedTensorSpec([None, None, 3], tf.float32, 1)],
    )
    tf.saved_model.save(module, str(tmp_path), module.serve)
    run, _ = run_model(tmp_path, {"rows": X, "rows_1": np.int64([0, 1, 4])})
    assert_close(run.predictions["sums"], [X[0], X[1:].sum(0)])


def onnx_bytes():
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    return onnx.helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.onnx", onnx_bytes(), "an ONNX model"),
        ("model.pb", onnx_bytes(), "an ONNX model"),
        ("model.h5", onnx_bytes(), "an ONNX model"),
        ("model.keras", b"\x1c\0\0\0TFL3\0\0", "a LiteRT model"),
        ("model.xml", b'<?xml version="1.0"?>\n<net name="m" version="11"/>', "an OpenVINO model"),
        ("model.json", b'{"format": "graph-model", "modelTopology": {}}', "a TensorFlow.js model"),
        ("model.bin", pickle.dumps({"weights": [1]}), "a Python pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_of_another_framework_is_named(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is {kind}, which persistor does not read"):
        open_model(tmp_path / name)
