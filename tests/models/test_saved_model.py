import hashlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

from persistor.errors import ModelError
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from tests.saved_models import X, assert_close, ops_of, run_model, run_plainly, v1

WORDS = np.array([b"dog", "猫".encode(), b"newt"], object)
HIDDEN_STATE = {"VarHandleOp", "PartitionedCall", "StatefulPartitionedCall", "ReadFile"}


class Tagger(tf.Module):
    def __init__(self, folder):
        (folder / "words.txt").write_text("cat\ndog\n猫\n", "utf-8")
        (folder / "suffix.txt").write_text("!")
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(folder / "words.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        self.table = tf.lookup.StaticVocabularyTable(lines, 1)
        self.suffix = tf.saved_model.Asset(str(folder / "suffix.txt"))
        self.embedding = tf.Variable(X)
        self.calls = tf.Variable(5)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def tag(self, words):
        vectors = tf.gather(self.embedding, self.table.lookup(words))
        for _ in tf.range(2):
            vectors += self.shift(vectors)
        return {"vectors": vectors, "words": words + tf.io.read_file(self.suffix)}

    @tf.function
    def shift(self, vectors):
        return self.embedding[0] if tf.size(vectors) > 0 else vectors[0]

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def count(self, step):
        self.calls.assign_add(step)
        return {"calls": self.calls.read_value()}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    sources, folder = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("tagger")
    module = Tagger(sources)
    signatures = {"serving_default": module.tag, "count": module.count}
    tf.saved_model.save(module, str(folder), signatures)
    shutil.rmtree(sources)
    return folder


@pytest.fixture
def copy(tagger, tmp_path):
    return shutil.copytree(tagger, tmp_path / "copy")


def save_v1(folder, build, tag_sets=(["serve"],)):
    """`build` gives the signatures as (inputs, outputs) by name, and the main op."""
    with tf.Graph().as_default(), v1.Session() as session:
        signatures, main_op = build(v1.placeholder(tf.float32, [None, 3], "x"))
        definitions = {k: v1.saved_model.predict_signature_def(*v) for k, v in signatures.items()}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, tag_sets[0], definitions, main_op=main_op)
        for tags in tag_sets[1:]:
            builder.add_meta_graph(tags)
        builder.save()
    return folder


def doubling(x, factor=2.0):
    y = tf.multiply(x, v1.Variable(factor, name="factor"), "y")
    return {"serving_default": ({"features": x}, {"scores": y})}, None


def check_tagger(folder):
    run, frozen = run_model(folder, {"words": WORDS})
    for values in (run.predictions, run_plainly(frozen.graph, {"words": WORDS}, run.predictions)):
        assert_close(values["vectors"], X[[1, 2, 3]] + 2 * X[0])
        assert values["words_1"].tolist() == [word + b"!" for word in WORDS]
    return frozen


def test_stored_graph_needs_no_assets_variables_or_init_op(tagger):
    frozen = check_tagger(tagger)
    assert not ops_of(frozen.graph) & HIDDEN_STATE
    assert str(tagger.parent).encode() not in frozen.data


def test_stored_bytes_are_the_same_in_another_process_and_place(tagger, copy):
    script = (
        "import hashlib, sys; from persistor.models.opening import open_model;"
        "model = open_model(sys.argv[1]);"
        "print(hashlib.sha256(model.freeze(['words'], model.own_outputs()).data).hexdigest());"
        "print('tf_keras' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, copy], text=True).split()
    assert printed == [hashlib.sha256(check_tagger(tagger).data).hexdigest(), "False"]


def test_model_that_was_loaded_and_saved_again_works(tagger, tmp_path):
    loaded = tf.saved_model.load(str(tagger))
    tf.saved_model.save(loaded, str(tmp_path), loaded.tag)
    check_tagger(tmp_path)


def test_text_form_is_read(copy):
    saved = saved_model_pb2.SavedModel.FromString((copy / "saved_model.pb").read_bytes())
    (copy / "saved_model.pbtxt").write_text(text_format.MessageToString(saved), "utf-8")
    (copy / "saved_model.pb").unlink()
    check_tagger(copy)


def test_signature_that_writes_a_variable_carries_it_until_a_reset(tagger):
    model = open_model(tagger, OpenOptions(signature="count"))
    for _ in range(2):
        runs = [model.run({"step": np.int32(2)}, ["calls"]) for _ in range(2)]
        assert [run.predictions["calls"] for run in runs] == [7, 9]
        model.reset()


def test_wrong_names_list_the_right_ones(tagger):
    with pytest.raises(ModelError, match="Did you mean 'count'.*count, serving_default"):
        open_model(tagger, OpenOptions(signature="cont"))
    with pytest.raises(ModelError, match="Did you mean 'vectors'"):
        open_model(tagger).find_output("vector")
    with pytest.raises(ModelError, match="'step' is a key of `signature: count`"):
        open_model(tagger).find_input("step")


@pytest.mark.parametrize("library", ["tf_keras", "keras"])
def test_keras_export_gives_what_keras_computes(tmp_path, library):
    keras = pytest.importorskip(library)
    layers = keras.layers
    words = keras.Input([2], dtype="string", name="words")
    ids = layers.StringLookup(vocabulary=["dog", "cat"])(words)
    hidden = layers.LSTM(2)(layers.Dropout(0.5)(layers.Embedding(3, 4)(ids)))
    model = keras.Model(words, layers.Dense(2, name="head")(layers.BatchNormalization()(hidden)))
    batch = np.array([[b"cat", b"dog"], [b"eel", b"cat"]], object)
    if library == "keras":
        model.export(str(tmp_path), verbose=False)
    else:
        tf.saved_model.save(model, str(tmp_path))

    run, frozen = run_model(tmp_path, {"words": batch}, intermediates=["*/head*/MatMul"])

    (prediction,) = run.predictions.values()
    assert_close(prediction, model(tf.constant(batch)))
    (product,) = run.intermediates.values()
    assert_close(product, prediction)
    assert not ops_of(frozen.graph) & HIDDEN_STATE
    assert run.warnings == ()


def test_keys_and_tensor_names_both_serve_and_name_the_stored_tensors(tmp_path):
    folder = save_v1(tmp_path / "m", doubling)
    for given, output in (("features", "scores"), ("x:0", "y:0"), ("graph/x", "scores")):
        run, frozen = run_model(folder, {given: X}, [output])
        fed, name = given.removeprefix("graph/").removesuffix(":0"), output.removesuffix(":0")
        assert_close(run.predictions[name], X * 2)
        assert_close(run_plainly(frozen.graph, {fed: X}, [name])[name], X * 2)
        assert [node.name for node in frozen.graph if node.op == "Placeholder"] == [fed]
        assert open_model(folder).find_input(given).shape == (None, 3)


def test_key_that_shadows_a_node_and_keys_of_any_text_are_told_apart(tmp_path):
    def build(x):
        y = x * v1.Variable(2.0, name="factor", use_resource=False)
        return {"only": ({"my input": x}, {"factor": y, "x:0": y + 1})}, None

    folder = save_v1(tmp_path / "m", build)
    run, _ = run_model(folder, {"my input": X}, ["factor", "factor:0", "x:0"])
    for actual, expected in zip(run.predictions.values(), (X * 2, 2, X * 2 + 1), strict=True):
        assert_close(actual, expected)


def test_sparse_input_is_fed_by_its_parts(tmp_path):
    def build(_):
        sparse = v1.sparse_placeholder(tf.float32)
        return {"only": ({"s": sparse}, {"y": tf.sparse.to_dense(sparse)})}, None

    parts = {"s/indices": [[1]], "s/values": np.float32([5]), "s/dense_shape": [2]}
    run, _ = run_model(save_v1(tmp_path / "m", build), parts)
    assert run.predictions["y"].tolist() == [0, 5]


def test_tags_choose_a_graph(tmp_path):
    folder = save_v1(tmp_path / "m", doubling, (["serve", "gpu"], ["train"]))
    with pytest.raises(ModelError, match=r"no graph tagged \[serve\].*\[gpu, serve\], \[train\]"):
        open_model(folder)
    assert open_model(folder, OpenOptions(tags=("gpu", "serve"))).own_outputs() == ["scores"]
    run, _ = run_model(folder, {"x": X}, tags=("train",))
    assert_close(run.predictions["y"], X * 2)


def test_several_signatures_without_a_default_are_listed(tmp_path):
    def build(x):
        return {"b": ({"x": x}, {"y": x + 1}), "a": ({"x": x}, {"y": x + 2})}, None

    folder = save_v1(tmp_path / "m", build)
    with pytest.raises(ModelError, match="Set `signature` to one of: a, b"):
        open_model(folder).own_outputs()
    assert_close(run_model(folder, {"x": X}, signature="a")[0].predictions["y"], X + 2)


def test_highest_numbered_version_is_taken(tmp_path):
    for version in (9, 10):
        save_v1(tmp_path / str(version), lambda x, factor=version: doubling(x, float(factor)))
    assert_close(run_model(tmp_path, {"features": X})[0].predictions["scores"], X * 10)


def test_model_without_a_signature_says_how_to_save_one(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(weight=tf.Variable(1.0)), str(tmp_path))
    with pytest.raises(ModelError, match="saved without a signature"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("assets/words.txt", None, "words.txt is missing"),
        ("assets/suffix.txt", None, "suffix.txt is missing"),
        ("assets/words.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("variables/variables.index", None, "variables.index is missing"),
        ("variables/variables.data-00000-of-00001", b"\0" * 9, "truncated or damaged"),
        ("saved_model.pb", b"\x08\x01\x12\xff\x7f", "truncated"),
    ],
)
def test_damage_is_named(copy, file, content, message):
    (copy / file).unlink()
    if content:
        (copy / file).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        run_model(copy, {"words": WORDS})


def test_main_op_that_writes_a_file_needs_trust(tmp_path):
    marker = tmp_path / "marker"
    folder = save_v1(tmp_path / "m", lambda x: (doubling(x)[0], tf.io.write_file(str(marker), "")))
    with pytest.raises(ModelError, match="WriteFile op, which writes files"):
        run_model(folder, {"features": X})
    assert not marker.exists()
    run_model(folder, {"features": X}, trust=True)
    assert marker.exists()


def test_mutable_table_is_stored_with_its_saved_contents(tmp_path):
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    module.table.insert(["b", "a"], [[3.0, 4.0], [1.0, 2.0]])
    module.embed = tf.function(
        lambda text: {"r": tf.ragged.map_flat_values(module.table.lookup, tf.strings.split(text))},
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    flat = tf.function(
        lambda text: {"rows": module.embed(text)["r"].to_tensor()},
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    tf.saved_model.save(module, str(tmp_path), flat)
    run, _ = run_model(tmp_path, {"text": ["a b", "c"]})
    assert run.predictions["rows"].tolist() == [[[1, 2], [3, 4]], [[0, 0], [0, 0]]]


def test_anonymous_tables_keep_their_own_contents(tmp_path):
    module = tf.Module()
    module.tables = [
        tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a"], [value]), 0, experimental_is_anonymous=True
        )
        for value in (1, 20)
    ]
    total = tf.function(
        lambda text: {"sum": sum(table[text] for table in module.tables)},
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    tf.saved_model.save(module, str(tmp_path), total)
    assert run_model(tmp_path, {"text": ["a", "c"]})[0].predictions["sum"].tolist() == [21, 0]


def test_ragged_output_has_a_name_for_each_part(tmp_path):
    def build(x):
        rows = tf.RaggedTensor.from_row_lengths(x[:, 0], [1, 3])
        return {"only": ({"x": x}, {"r": rows})}, None

    run, _ = run_model(save_v1(tmp_path / "m", build), {"x": X})
    assert_close(run.predictions["r/part_0"], X[:, 0])
    assert run.predictions["r/part_1"].tolist() == [0, 1, 4]


def test_signature_input_that_is_an_iterators_output_becomes_a_placeholder(tmp_path):
    def build(_):
        data = tf.data.Dataset.from_tensors((X, X))
        return doubling(v1.data.make_one_shot_iterator(data).get_next()[1])

    folder = save_v1(tmp_path / "m", build)
    for name in ("features", "IteratorGetNext:1"):
        run, frozen = run_model(folder, {name: X + 1})
        assert_close(run.predictions["scores"], (X + 1) * 2)
        assert [n.name for n in frozen.graph if n.op == "Placeholder"] == ["features"]
