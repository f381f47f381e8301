import shutil

import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.models.opening import open_model
from persistor.reports.sentences import sentence
from tests.saved_models import (
    X,
    assert_close,
    control_flow,
    run_model,
    run_plainly,
    save_checkpoint,
    v1,
)

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
DATA = "model-10.data-00000-of-00001"


def scaled(factor):
    return lambda x: tf.multiply(x, v1.Variable(np.float32(factor), name="factor"), "y")


def factor_in(source):
    run, _ = run_model(source, {"x": np.ones((1, 3), np.float32)}, ["y"])
    return run.predictions["y"][0, 0]


def dense(x, name):
    with tf.name_scope(name):
        return tf.nn.bias_add(x @ v1.Variable(tf.eye(3)), v1.Variable(tf.zeros(3)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for step in (9, 10):
        save_checkpoint(folder / "model", scaled(step), step)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run[1]")


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("", 10),
        ("checkpoint", 10),
        ("model-9", 9),
        ("model-9.meta", 9),
        ("model-9.index", 9),
        (DATA, 10),
    ],
)
def test_folder_prefix_or_file_names_a_checkpoint(copy, name, factor):
    assert factor_in(copy / name) == factor


def test_copied_folder_wins_over_the_original_that_it_still_points_at(original, copy):
    pointer = (copy / "checkpoint").read_text()
    assert str(original) in pointer
    scratch = copy.parent / "other"
    save_checkpoint(scratch / "model", scaled(7), 10)
    for file in scratch.glob("model-10.*"):
        shutil.copy(file, copy)
    assert factor_in(copy) == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_folder_from_windows_is_followed(copy, encoding):
    (copy / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\model-9"\r\n', encoding)
    assert factor_in(copy) == 9


def test_highest_step_is_taken_where_nothing_names_the_latest(copy):
    (copy / "checkpoint").unlink()
    assert factor_in(copy) == 10


def test_older_step_does_not_stand_in_for_an_absent_latest(copy):
    for file in copy.glob("model-10.*"):
        file.unlink()
    with pytest.raises(ModelError, match="model-10 is the latest.*only older ones: .*model-9"):
        open_model(copy)
    assert factor_in(copy / "model-9.meta") == 9


def test_renamed_checkpoint_is_used_with_a_warning(copy):
    (copy / "checkpoint").write_text('model_checkpoint_path: "before-renaming-500"')
    run, _ = run_model(copy, {"x": X}, ["y"])
    assert_close(run.predictions["y"], X * 10)
    assert "before-renaming-500, which is not in the folder" in sentence(run.warnings[0])


def test_graph_written_only_with_an_earlier_step_serves_the_latest(copy):
    (copy / "model-10.meta").unlink()
    assert factor_in(copy) == 10


def test_unrelated_checkpoints_are_not_guessed_between(tmp_path):
    for name in ("best", "last"):
        save_checkpoint(tmp_path / name, scaled(1))
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(ModelError, match="several checkpoints.*best, last"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (DATA, None, f"{DATA} is missing"),
        ("model-10.index", None, "model-10.index is missing"),
        (DATA, lambda _: LFS, "Git LFS pointer"),
        ("model-10.meta", lambda _: LFS, "Git LFS pointer"),
        (DATA, lambda data: data[:2], "truncated or damaged"),
        (DATA, lambda data: data[::-1], "truncated or damaged"),
        ("model-10.index", lambda data: data[:-9], "truncated or damaged"),
        ("model-10.meta", lambda data: data[: len(data) // 2], "truncated"),
        ("checkpoint", lambda data: data[:30], "checkpoint is damaged"),
    ],
)
def test_damage_is_named(copy, file, damage, message):
    content = (copy / file).read_bytes()
    (copy / file).unlink()
    if damage:
        (copy / file).write_bytes(damage(content))
    with pytest.raises(ModelError, match=message):
        factor_in(copy)


def test_graph_of_another_model_is_named_as_the_cause(copy, tmp_path):
    other = save_checkpoint(tmp_path / "other", lambda x: tf.identity(dense(x, "dense"), "y"))
    shutil.copy(f"{other}.meta", copy / "model-10.meta")
    with pytest.raises(ModelError, match="do not belong to this graph"):
        factor_in(copy)


def test_object_based_checkpoint_is_said_to_hold_no_graph(tmp_path):
    tf.train.Checkpoint(weight=tf.Variable(1.0)).save(str(tmp_path / "ckpt"))
    with pytest.raises(ModelError, match="object-based TensorFlow 2 checkpoint.*no graph"):
        open_model(tmp_path)


def test_single_file_format_and_device_pins_are_read(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        scaled(4)(v1.placeholder(tf.float32, name="x"))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(write_version=v1.train.SaverDef.V1)
        saver.save(session, str(tmp_path / "old.ckpt"))
        meta = saver.export_meta_graph()
    for node in meta.graph_def.node:
        node.device = "/job:ps/task:3/device:GPU:1"
    (tmp_path / "old.ckpt.meta").write_bytes(meta.SerializeToString())
    assert factor_in(tmp_path) == factor_in(tmp_path / "old.ckpt") == 4


@pytest.mark.parametrize("version", [1, 2])
def test_training_graph_on_an_iterator_gives_inference_values(tmp_path, version):
    def build(_):
        rows = {"a": X, "b": X}, np.zeros(4, np.int32)
        data = tf.data.Dataset.from_tensor_slices(rows).batch(2)
        features, labels = v1.data.make_one_shot_iterator(data).get_next()
        hidden = tf.while_loop(
            lambda i, _: i < 2,
            lambda i, h: (i + 1, tf.nn.dropout(h, 0.5) + 1),
            [0, dense(features["a"] + features["b"], "first")],
        )[1]
        logits = dense(tf.nn.dropout(hidden, 0.25), "logits")
        tf.tanh(hidden, "unused_state")
        v1.summary.histogram("activity", tf.abs(logits))
        v1.summary.scalar("zeros", tf.nn.zero_fraction(hidden))
        v1.train.AdamOptimizer().minimize(v1.losses.sparse_softmax_cross_entropy(labels, logits))

    with control_flow(version):
        save_checkpoint(tmp_path / "model", build)
    inputs = {"IteratorGetNext": X, "IteratorGetNext:1": X}
    run, frozen = run_model(tmp_path, inputs)
    assert list(run.predictions) == ["logits/BiasAdd"]
    assert_close(run.predictions["logits/BiasAdd"], X * 2 + 2)
    assert_close(run_plainly(frozen.graph, inputs, run.predictions)["logits/BiasAdd"], X * 2 + 2)
    assert "dropout in the training graph was switched off" in sentence(run.notes[0])
    assert run.warnings == ()


def test_predictions_beside_the_loss_are_the_own_outputs(tmp_path):
    def build(x):
        logits, labels = dense(x, "logits"), v1.placeholder(tf.float32, [None, 3], "labels")
        tf.nn.softmax(logits, name="probabilities")
        correct = tf.equal(tf.argmax(logits, 1), tf.argmax(labels, 1))
        tf.reduce_mean(tf.cast(correct, tf.float32), name="accuracy")
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss)

    assert open_model(save_checkpoint(tmp_path / "m", build)).own_outputs() == ["probabilities"]


def test_noise_in_a_training_graph_is_not_passed_off_as_inference(tmp_path):
    save_checkpoint(tmp_path / "m", lambda x: scaled(1)(x + tf.random.normal([3], seed=1)))
    run, _ = run_model(tmp_path, {"x": X}, ["y"])
    assert "random noise is drawn" in sentence(run.warnings[0])
    assert "training mode" in sentence(run.notes[0])


def test_vocabulary_is_found_beside_a_moved_checkpoint(tmp_path):
    def build(_):
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(tmp_path / "a/words.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        ids = tf.lookup.StaticHashTable(lines, -1).lookup(v1.placeholder(tf.string, name="words"))
        tf.add(ids, v1.Variable(np.int64(10)), "y")

    (tmp_path / "a").mkdir()
    (tmp_path / "a/words.txt").write_text("cat\ndog\n")
    save_checkpoint(tmp_path / "a/model", build)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    run, frozen = run_model(moved, {"words": ["dog", "cat"]}, ["y"])
    assert run.predictions["y"].tolist() == [11, 10]
    assert str(tmp_path).encode() not in frozen.data
    (moved / "words.txt").unlink()
    with pytest.raises(ModelError, match="words.txt is missing"):
        run_model(moved, {"words": ["dog"]}, ["y"])


@pytest.mark.parametrize("victim", ["save/restore_all", "save/RestoreV2"])
def test_restore_op_that_writes_a_file_needs_trust(tmp_path, victim):
    marker = tmp_path / "marker"

    def build(x):
        scaled(2)(x)
        tf.io.write_file(str(marker), "ran", name="write")

    save_checkpoint(tmp_path / "m", build)
    meta = v1.MetaGraphDef.FromString((tmp_path / "m.meta").read_bytes())
    next(node for node in meta.graph_def.node if node.name == victim).input.append("^write")
    (tmp_path / "m.meta").write_bytes(meta.SerializeToString())
    with pytest.raises(ModelError, match="WriteFile op, which writes files"):
        run_model(tmp_path, {"x": X}, ["y"])
    assert not marker.exists()
    run_model(tmp_path, {"x": X}, ["y"], trust=True)
    assert marker.exists()


def test_later_batches_need_neither_the_files_nor_a_new_session(copy, monkeypatch):
    model = open_model(copy)
    model.run({"x": X}, ["y"])
    shutil.rmtree(copy)
    monkeypatch.setattr(v1.Session, "__init__", None)
    assert_close(model.run({"x": X[:2]}, ["y"]).predictions["y"], X[:2] * 10)


def test_queue_local_variable_and_table_of_an_early_tensorflow_are_handled(tmp_path):
    def build(_):
        words = tf.queue.FIFOQueue(1, [tf.string], [[]]).dequeue_many(2, name="batch")
        table = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
        tf.raw_ops.InitializeTable(table_handle=table, keys=["a"], values=np.int64([5]))
        ids = tf.raw_ops.LookupTableFind(table_handle=table, keys=words, default_value=np.int64(0))
        local = v1.Variable(np.int64(100), collections=[v1.GraphKeys.LOCAL_VARIABLES])
        tf.add(ids + local, v1.Variable(np.int64(10)), "y")

    save_checkpoint(tmp_path / "m", build)
    run, _ = run_model(tmp_path, {"batch": ["a", "b"]}, ["y"], ["*"])
    assert run.predictions["y"].tolist() == [115, 110]
