import json
import shutil
from pathlib import Path

import distributed
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from persistor import load_fixture
from persistor.fixtures import store
from tests.cluster import dask_cluster
from tests.workspace import (
    WEIGHTS,
    manifest,
    nudged,
    placeholder,
    save_dense,
    save_graph,
    tree,
    write,
)

EACH = "name: e, model: dense.pb, outputs: [y], inputs: {x: {each: in/*.npy}}"


def sample(name, rows=1):
    Path("in").mkdir(exist_ok=True)
    values = np.random.default_rng(list(name.encode())).normal(size=(rows, 4)).astype("float32")
    np.save(f"in/{name}.npy", values)
    return values


def graphs():
    return sorted(Path("golden").rglob("*.pb"))


@pytest.fixture
def stored(persistor):
    save_dense()
    inputs = {"a": sample("a"), "b c": sample("b c", rows=3)}
    manifest(EACH)
    assert persistor("generate").statuses == {"e/a": "created", "e/b c": "created"}
    return inputs


def test_each_file_is_a_fixture_and_the_graph_is_stored_once(persistor, stored):
    for name, x in stored.items():
        fixture = load_fixture(f"golden/e/{name}")
        np.testing.assert_array_equal(fixture.inputs["x"], x)
        np.testing.assert_allclose(fixture.predictions["y"], x @ WEIGHTS, atol=1e-6)
        assert fixture.graph == Path("dense.pb").read_bytes()
    [graph] = graphs()
    record = json.loads(Path("golden/e/a/fixture.json").read_text())
    assert (record["format"], record["graph"]["file"]) == (2, f"../{graph.name}")
    assert graph.name != "frozen_model.pb", "the Java reader would take golden/e for a test"
    passed = {"e/a": "passed", "e/b c": "passed"}
    assert persistor("check").statuses == persistor("replay", "golden").statuses == passed
    assert persistor("check", "e/a").statuses == {"e/a": "passed"}
    assert persistor("replay", "golden/e/a").status == 0
    assert persistor("list", "e").statuses == {"e/a": "unchanged", "e/b c": "unchanged"}


def test_a_new_file_touches_nothing_else_and_a_removed_one_is_pruned(persistor, stored):
    def stamps():
        return {p: p.stat().st_mtime_ns for p in Path("golden").rglob("*") if p.is_file()}

    before, contents = stamps(), tree("golden")
    sample("new")
    assert persistor("generate")["e/new"]["status"] == "created"
    assert before.items() <= stamps().items()
    assert {path.parent.name for path in stamps().keys() - before.keys()} == {"new"}

    Path("in/new.npy").unlink()
    write("golden/e/new/notes.txt", "mine")
    assert "no longer has the cases e/new" in persistor("generate").err
    assert "pruned" in persistor("generate", "--prune")["e/new"]["message"]
    assert tree("golden") == contents | {"e/new/notes.txt": b"mine"}


def test_a_glob_that_matches_nothing_costs_no_case_and_no_other_entry(persistor, stored):
    before = tree("golden/e")
    manifest(EACH.replace("in/", "inn/"), "name: other, model: dense.pb")
    outcome = persistor("generate", "--prune")
    assert outcome.statuses == {"e": "error", "other": "created"}
    assert "`each: inn/*.npy` matches no file. Did you mean 'in'?" in outcome["e"]["message"]
    assert "matches no file" in persistor("check", "e/a")["e"]["message"]
    assert tree("golden/e") == before


def test_each_case_keeps_the_graph_that_it_was_made_with(persistor, stored):
    old = Path("dense.pb").read_bytes()
    save_dense(weights=nudged())
    failed = persistor("check")
    assert set(failed.statuses.values()) == {"failed"}
    assert "the model changed" in failed["e/a"]["cause"]

    persistor("generate", "e/a")
    assert load_fixture("golden/e/a").graph == Path("dense.pb").read_bytes()
    assert load_fixture("golden/e/b c").graph == old
    assert persistor("replay", "golden").status == 0
    persistor("generate")
    assert [graph.read_bytes() for graph in graphs()] == [Path("dense.pb").read_bytes()]


def test_a_write_that_stops_after_the_graph_leaves_the_old_pair(persistor, stored, monkeypatch):
    old, golden = load_fixture("golden/e/a"), store.Store(Path("golden").absolute(), overwrite=True)
    before = tree("golden")

    def stop(*_):
        raise KeyboardInterrupt

    other = store.FixtureData(old.inputs, old.predictions, graph=b"another graph")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("persistor.atomic._put_in_place", stop)
        golden.put("e/a", other, store.Provenance(), form=store.StorageForm(shares_graph=True))
    assert len(graphs()) == 2
    assert load_fixture("golden/e/a").graph == old.graph
    persistor("generate")
    assert tree("golden") == before


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "is missing"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")],
)
def test_a_lost_graph_is_named_and_written_again(persistor, stored, content, words):
    before, [graph] = tree("golden"), graphs()
    graph.unlink() if content is None else graph.write_bytes(content)
    for outcome in (persistor("replay", "golden"), persistor("check")):
        assert outcome["e/a"]["status"] == "error"
        assert words in outcome["e/a"]["message"]
    assert persistor("generate").status == 0
    assert tree("golden") == before


def test_another_graph_under_the_same_name_is_told(persistor, stored):
    save_dense(graphs()[0], WEIGHTS + np.float32(1e-7))
    outcome = persistor("replay", "golden", "--strict")
    assert outcome.status == 1
    assert f"../{graphs()[0].name} was changed" in outcome.out


def test_an_entry_gains_and_loses_its_cases_through_prune(persistor, stored):
    with_cases = tree("golden")
    manifest("name: e, model: dense.pb")
    assert "generate --prune" in persistor("generate")["e"]["message"]
    assert persistor("generate", "--prune").status == 0
    assert [graph.name for graph in graphs()] == ["frozen_model.pb"]
    manifest(EACH)
    assert "generate --prune" in persistor("generate")["e/a"]["message"]
    assert persistor("generate", "--prune").status == 0
    assert tree("golden") == with_cases


def test_the_model_is_opened_once_and_a_bad_case_costs_only_itself(persistor):
    write(
        "net.py",
        """
        import tensorflow as tf

        def build():
            with open("opened", "a") as log:
                log.write("x")
            signature = [tf.TensorSpec([1, None], name="x"), tf.TensorSpec([], name="scale")]
            return tf.function(lambda x, scale: x * scale, input_signature=signature)
        """,
    )
    write(
        "models.yaml",
        """
        models:
          - name: e
            builder: net.py:build
            inputs: {x: {value: [[1, 2]]}, scale: {value: 2}}
            cases:
              plain:
              bad:
                x: {value: [1]}
              long: {"x:0": {value: [[1, 2, 3]]}}
              half: {scale: {value: 0.5}}
        """,
    )
    outcome = persistor("generate", "-j", "1")
    assert outcome["e/bad"]["message"].startswith("models.yaml:8: e/bad: input 'x' takes shape")
    assert Path("opened").read_text() == "x"
    for case, y in {"plain": [2, 4], "long": [2, 4, 6], "half": [0.5, 1]}.items():
        assert load_fixture(f"golden/e/{case}").predictions["output"].tolist() == [y]
    assert len(graphs()) == 1
    persistor("check", "-j", "1")
    assert Path("opened").read_text() == "xx"


@pytest.fixture(params=["local", "dask"])
def workers(request, tmp_path_factory):
    """The options for running on two workers."""
    if request.param == "local":
        yield ["-j", 2]
        return
    with dask_cluster(tmp_path_factory.mktemp("dask")) as (address, start_worker):
        start_worker(), start_worker()
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield ["--scheduler", address]


def test_cases_spread_over_workers_and_give_the_same_bytes(persistor, workers):
    write("net.py", """
        import os, pathlib, time, tensorflow as tf

        def build():
            # Each worker waits here until a second one has opened the model too.
            meeting = pathlib.Path("site-packages")
            (meeting / str(os.getpid())).touch()
            deadline = time.monotonic() + 120
            while len(os.listdir(meeting)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            return tf.function(lambda x: -x, input_signature=[tf.TensorSpec([1, 4])])
    """)  # fmt: skip
    Path("site-packages").mkdir()
    inputs = {f"e/{number}": sample(str(number)) for number in range(20)}
    manifest("name: e, builder: net.py:build, inputs: {x: {each: in/*.npy}}")
    assert persistor("generate", *workers).statuses == dict.fromkeys(inputs, "created")
    assert len(list(Path("site-packages").iterdir())) == 2
    assert len(graphs()) == 1
    assert persistor("check", *workers).statuses == dict.fromkeys(inputs, "passed")
    persistor("generate", "--golden", "alone", "-j", 1)
    assert tree("golden") == tree("alone")
    np.testing.assert_array_equal(load_fixture("golden/e/7").predictions["output"], -inputs["e/7"])


def test_a_case_does_not_depend_on_the_cases_before_it(persistor):
    def build():
        noise = tf.raw_ops.RandomUniform(shape=[4], dtype="float32", seed=1, seed2=2)
        tf.add(placeholder(), noise, name="y")

    save_graph("dense.pb", build)
    sample("a"), sample("b")
    manifest(EACH)
    persistor("generate")
    together = tree("golden/e/b")
    shutil.rmtree("golden")
    persistor("generate", "e/b")
    assert tree("golden/e/b") == together


def test_drift_fails_a_case_until_it_is_accepted(persistor):
    write(
        "net.py",
        """
        import tensorflow as tf

        def build():
            scale = float(open("site-packages/scale").read())
            return tf.function(lambda x: x * scale, input_signature=[tf.TensorSpec([2])])
        """,
    )
    write("site-packages/scale", "2")
    manifest("name: e, builder: net.py:build, storage: binary, cases: {a: {}, b: {}}")
    persistor("generate")
    before = tree("golden")
    write("site-packages/scale", "3")
    assert persistor("generate", "--force").statuses == {"e/a": "failed", "e/b": "failed"}
    assert tree("golden") == before
    assert persistor("generate", "--accept").statuses == {"e/a": "updated", "e/b": "updated"}
    a, b = load_fixture("golden/e/a"), load_fixture("golden/e/b")
    np.testing.assert_array_equal(b.predictions["output"], b.inputs["x"] * 3)
    assert (a.inputs["x"] != b.inputs["x"]).all()
    assert len(graphs()) == 1


def test_photographs_of_several_sizes_share_a_graph(persistor):
    save_graph("net.pb", lambda: tf.negative(placeholder((1, None, None, 3)), name="y"))
    Path("in").mkdir()
    Image.new("RGB", (3, 2), (255, 0, 0)).save("in/red.png")
    Image.new("RGB", (4, 5), (0, 0, 255)).save("in/blue.v2.PNG")
    manifest("name: e, model: net.pb, inputs: {x: {each: in, preprocess: {range: [0, 1]}}}")
    assert persistor("generate").statuses == {"e/blue.v2": "created", "e/red": "created"}
    y = load_fixture("golden/e/blue.v2").predictions["y"]
    np.testing.assert_array_equal(y, np.tile([0, 0, -1], (1, 5, 4, 1)))
    assert len(graphs()) == 1
