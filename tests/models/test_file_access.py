"""The files that a graph reads by itself: which it may read, and that a change is noticed."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.errors import ModelError
from tests.saved_models import run_model, save_checkpoint, v1
from tests.workspace import manifest, save_graph, write


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("private.txt", "project/.env", "project/own.txt"):
        (tmp_path / name).write_text("secret\n")
    return tmp_path / "project"


def reading_graph(path):
    save_graph("m.pb", lambda: tf.io.read_file(path, name="y"))
    return "m.pb"


def reading_checkpoint(path):
    def build(_):
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            path, tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE
        )
        tf.identity(tf.lookup.StaticHashTable(lines, "").lookup(v1.Variable(np.int64(0))), "y")

    Path("run").mkdir()
    return save_checkpoint("run/model", build)


@pytest.mark.parametrize("save", [reading_graph, reading_checkpoint])
@pytest.mark.parametrize("path", ["../private.txt", "{project.parent}/private.txt", ".env"])
def test_a_hidden_or_outside_file_is_read_only_with_consent(project, save, path):
    model = save(path := path.format(project=project))
    with pytest.raises(ModelError, match="could end up in the golden.*depends.*trust"):
        run_model(model, {}, ["y"])
    for consent in ({"trust": True}, {"depends": [Path(path)]}):
        run, _ = run_model(model, {}, ["y"], **consent)
        assert run.predictions["y"].item().strip() == b"secret"


@pytest.mark.parametrize("save", [reading_graph, reading_checkpoint])
def test_a_file_of_the_project_is_read_and_listed(project, save):
    run, _ = run_model(save("own.txt"), {}, ["y"])
    assert run.files == (project / "own.txt",)


@pytest.mark.parametrize("save", [reading_graph, reading_checkpoint])
def test_a_change_to_a_file_that_the_graph_reads_makes_the_golden_stale(persistor, save):
    write("words.txt", "fig")
    manifest(f"name: m, model: {save('words.txt')}, outputs: [y], allow_weak: true")
    assert persistor("generate").status == 0
    write("words.txt", "pear")
    assert persistor("generate")["m"]["status"] == "updated"
    assert load_fixture("golden/m").predictions["y"].item() == b"pear"


def test_two_vocabularies_of_one_name_are_not_both_read_from_one_copy(project):
    def build(_):
        index = tf.lookup.TextFileIndex
        columns = (tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE)
        first = v1.Variable(np.int64(0))
        files = (tf.lookup.TextFileInitializer(path, *columns) for path in paths)
        tf.stack([tf.lookup.StaticHashTable(file, "").lookup(first) for file in files], name="y")

    paths = ["en/vocab.txt", "de/vocab.txt"]
    for path, word in zip([*paths, "run/vocab.txt"], ["pear", "Birne", "pear"], strict=True):
        write(path, word)
    run, _ = run_model(save_checkpoint("run/model", build), {}, ["y"])
    assert run.predictions["y"].tolist() == [b"pear", b"Birne"]


def test_a_path_that_the_graph_computes_needs_trust(project):
    save_graph("m.pb", lambda: tf.io.read_file(tf.strings.join([".e", "nv"]), name="y"))
    with pytest.raises(ModelError, match="path that the graph computes.*trust"):
        run_model("m.pb", {}, ["y"])
    assert run_model("m.pb", {}, ["y"], trust=True)[0].predictions["y"].item() == b"secret\n"


def test_a_batch_of_fed_paths_needs_no_consent(project):
    def build():
        tf.identity(tf.map_fn(tf.io.read_file, v1.placeholder(tf.string, [None], "x")), "y")

    save_graph("m.pb", build)
    run, _ = run_model("m.pb", {"x": np.array([b"../private.txt"], object)}, ["y"])
    assert run.predictions["y"].tolist() == [b"secret\n"]


def test_a_restore_op_may_not_read_a_private_file(project):
    def build(_):
        tf.identity(variable := v1.Variable("", name="text"), "y")
        v1.assign(variable, tf.io.read_file("../private.txt"), name="load")

    prefix = save_checkpoint("model", build)
    meta = v1.MetaGraphDef.FromString(Path(f"{prefix}.meta").read_bytes())
    meta.saver_def.restore_op_name = "load"
    Path(f"{prefix}.meta").write_bytes(meta.SerializeToString())
    with pytest.raises(ModelError, match="private.txt, whose content could end up"):
        run_model(prefix, {}, ["y"])


def test_a_file_of_the_project_is_read_through_a_link_to_the_project(project):
    (link := project.parent / "link").symlink_to(project)
    run, _ = run_model(reading_graph(str(link / "own.txt")), {}, ["y"])
    assert run.predictions["y"].item() == b"secret\n"


def test_a_file_in_the_manifests_folder_is_read_from_any_working_directory(project, monkeypatch):
    model = Path(reading_checkpoint(str(project / "own.txt"))).absolute()
    monkeypatch.chdir("run")
    with pytest.raises(ModelError, match="could end up in the golden"):
        run_model(model, {}, ["y"])
    run, _ = run_model(model, {}, ["y"], manifest_folder=project)
    assert run.predictions["y"].item() == b"secret"


def test_a_linked_vocabulary_beside_a_model_in_a_parent_folder_is_read(project, monkeypatch):
    model = reading_checkpoint("own.txt")
    (project / "run/own.txt").symlink_to(project.parent / "private.txt")
    (project / "tests").mkdir()
    relative = Path(model).absolute().relative_to(project)
    monkeypatch.chdir("tests")
    assert run_model(".." / relative, {}, ["y"])[0].predictions["y"].item() == b"secret"


@pytest.mark.parametrize("is_fed", [False, True])
def test_replay_shows_no_file_that_a_stored_graph_reads_without_trust(persistor, is_fed):
    def build():
        path = v1.placeholder(tf.string, [], "x") if is_fed else "own.txt"
        tf.io.read_file(path, name="y")

    write("own.txt", "public")
    save_graph("m.pb", build)
    inputs = ", inputs: {x: {value: own.txt}}" if is_fed else ""
    manifest(f"name: m, model: m.pb, outputs: [y], allow_weak: true{inputs}")
    assert persistor("generate").status == 0
    write("own.txt", "hunter2")
    refused = persistor("replay", "golden/m")
    assert "reads files on this machine" in repr(refused)
    assert "hunter2" not in repr(refused)
    assert "hunter2" in repr(persistor("replay", "golden/m", "--trust"))
