import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import TensorFlowPersistor, load_fixture
from tests.workspace import (
    COMMAND,
    WEIGHTS,
    manifest,
    nudged,
    placeholder,
    run_python,
    save_dense,
    save_graph,
    set_line,
    tree,
    write,
)

DENSE = "name: dense, model: dense.pb"


@pytest.fixture
def generated(persistor):
    save_dense()
    manifest(DENSE)
    assert persistor("generate").statuses == {"dense": "created"}
    return tree("golden")


def test_a_fixture_holds_what_numpy_computes_and_the_users_own_graph(generated):
    fixture = load_fixture("golden/dense")
    np.testing.assert_allclose(fixture.predictions["y"], fixture.inputs["x"] @ WEIGHTS, atol=1e-6)
    assert generated["dense/frozen_model.pb"] == Path("dense.pb").read_bytes()
    assert generated["dense/dtypes"] == b"x float32\ny float32\nz float32\n"
    assert b"*.prediction.* -text" in generated[".gitattributes"]
    assert str(Path.cwd()).encode() not in generated["dense/fixture.json"]


def test_an_up_to_date_run_starts_no_worker_and_loads_no_tensorflow(generated):
    done = run_python("""
        import sys
        from persistor.cli import main
        main(["generate"]), main(["list"]), main(["diff", "golden", "golden"])
        print(sorted({"tensorflow", "pebble"} & set(sys.modules)))
    """)
    assert "1 unchanged" in done.stdout
    assert done.stdout.endswith("[]\n")
    assert tree("golden") == generated


def test_a_changed_model_updates_and_names_the_outputs_it_touches(persistor, generated):
    save_dense(weights=nudged())
    assert "stale: the model changed (dense.pb)" in persistor("list").out
    result = persistor("generate")["dense"]
    assert (result["status"], result["message"].splitlines()[0]) == (
        "updated",
        "the model changed (dense.pb); the change affects y, and not z; values moved in y.",
    )


def test_a_changed_entry_or_input_file_updates_with_the_cause(persistor, generated):
    np.save("x.npy", np.eye(4))
    manifest(DENSE + ", inputs: {x: {file: x.npy}}")
    assert "the entry's seed, inputs changed" in persistor("generate")["dense"]["message"]
    np.save("x.npy", 2 * np.eye(4))
    assert "an input file changed (x.npy)" in persistor("generate")["dense"]["message"]
    assert np.array_equal(load_fixture("golden/dense").predictions["y"], 2 * WEIGHTS)


@pytest.mark.parametrize("file", ["y.prediction.csv", "frozen_model.pb", "fixture.json"])
def test_a_damaged_golden_is_made_again(persistor, generated, file):
    Path("golden/dense", file).write_bytes(generated[f"dense/{file}"][:30])
    result = persistor("generate")["dense"]
    assert (result["status"], file in result["message"]) == ("updated", True)
    assert tree("golden") == generated


def test_a_changed_tolerance_rewrites_the_record_alone_as_a_fresh_run_would(persistor, generated):
    manifest(DENSE + ", tolerance: {atol: 10}")
    graph = Path("golden/dense/frozen_model.pb").stat()
    result = persistor("generate")["dense"]
    assert result["status"] == "updated"
    assert "could hardly fail" in result["warnings"][0]
    assert os.path.samestat(graph, Path("golden/dense/frozen_model.pb").stat())
    persistor("generate", "--golden", "fresh")
    assert tree("golden") == tree("fresh") != generated


class TestForce:
    @pytest.fixture
    def drift(self, persistor):
        """Changes a file of an installed library, which no record hashes."""
        write("b.py", """
            import pathlib, tensorflow as tf
            def build():
                scale = float(pathlib.Path("site-packages/scale").read_text())
                return tf.function(lambda x: x * scale, input_signature=[tf.TensorSpec([5])])
        """)  # fmt: skip
        write("site-packages/scale", "1")
        manifest("name: m, builder: b.py:build")
        assert persistor("generate").status == 0
        return lambda scale: write("site-packages/scale", str(scale))

    def test_values_within_tolerance_leave_the_bytes(self, persistor, drift):
        before = tree("golden")
        drift(1.00001)
        assert persistor("generate", "--force").statuses == {"m": "unchanged"}
        assert tree("golden") == before

    def test_the_command_lines_tolerance_passes_values_without_storing_them(self, persistor, drift):
        before = tree("golden")
        drift(1.5)
        assert persistor("generate", "--force", "--rtol", "1").statuses == {"m": "unchanged"}
        assert tree("golden") == before

    def test_moved_values_fail_naming_what_differs_until_accepted(self, persistor, drift):
        path = Path("golden/m/fixture.json")
        record = json.loads(path.read_text())
        record["environment"]["libraries"]["tensorflow"] = "2.0.0"
        record["environment"]["cpu"]["features"].append("WARP")
        path.write_text(json.dumps(record))
        before = tree("golden")
        drift(2)
        outcome = persistor("generate", "--force")
        assert (outcome.status, outcome.statuses, tree("golden")) == (1, {"m": "failed"}, before)
        assert f"tensorflow 2.0.0 is now {tf.__version__}; CPU features -WARP" in outcome.out
        assert persistor("generate", "--accept").statuses == {"m": "updated"}
        fixture = load_fixture("golden/m")
        assert np.array_equal(fixture.predictions["output"], 2 * fixture.inputs["x"])


def test_a_foreign_folder_is_replaced_only_with_overwrite(persistor):
    save_dense()
    manifest(DENSE)
    write("golden/dense/old.prediction.csv", "1")
    outcome = persistor("generate")
    assert (outcome.status, "--overwrite" in outcome.out) == (1, True)
    assert list(tree("golden")) == ["dense/old.prediction.csv"]
    assert persistor("generate", "--overwrite").status == 0
    assert sorted(load_fixture("golden/dense").predictions) == ["y", "z"]


def test_prune_removes_only_what_generate_wrote_and_the_selection_covers(persistor):
    save_dense()
    manifest(*(f"name: {name}, model: dense.pb" for name in ("kept", "a/gone", "b/gone", "url")))
    persistor("generate")
    shutil.copytree("golden/kept", "golden/my_copy")
    TensorFlowPersistor("from_python", verbose=False).run("dense.pb")
    write("golden/theirs/frozen_model.pb", "graph")
    manifest("name: kept, model: dense.pb", "name: url, model: 'http://127.0.0.1:9/m.pb'")

    def folders():
        return {path.name for path in Path("golden").iterdir() if path.is_dir()}

    others = {"kept", "url", "my_copy", "from_python", "theirs"}
    assert (persistor("generate").status, folders()) == (0, {"a", "b", *others})
    assert (persistor("generate", "--prune", "a/*").status, folders()) == (0, {"b", *others})
    assert (persistor("generate", "--prune").status, folders()) == (0, others)


def test_prune_makes_room_for_an_entry_that_moved_inside_its_old_folder(persistor, generated):
    manifest("name: dense/v2, model: dense.pb")
    assert "--prune" in persistor("generate")["dense/v2"]["message"]
    assert persistor("generate", "--prune").statuses == {"dense": "updated", "dense/v2": "created"}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (
            "model: dense.pb, outputs: [weight:0]",
            "no tensor 'weight:0' in dense.pb. Did you mean 'weights'?",
        ),
        (
            "model: dense.pb, inputs: {x: {random: uniform, shape: [1, 5]}}",
            "takes shape [?, 4], and was given [1, 5]",
        ),
        ("model: dense.pb, inputs: {x: {value: [[a, b, c, d]]}}", "takes dtype float32"),
        (
            "model: dense.pb, inputs: {}",
            "missing feed: the outputs of dense.pb need 'x' (float32 [?, 4])",
        ),
        ("model: dense.pbb", "dense.pbb does not exist. Did you mean 'dense.pb'?"),
        ("model: short.pb", "truncated"),
        ("model: pointer.pb", "Git LFS pointer"),
        (
            "model: switch.pb",
            "'keep_prob' is a scalar, which may be a switch, so it gets no random",
        ),
        ("model: writes.pb, outputs: [y]", "WriteFile op, which writes files"),
        ("builder: b.py:fails", "b.py:2: ZeroDivisionError"),
        ("builder: b.py:fail", "Did you mean 'fails'?"),
    ],
)
def test_one_entrys_fault_is_named_and_stops_no_other(persistor, entry, words):
    def writes():
        x = placeholder()
        with tf.control_dependencies([tf.io.write_file(str(Path("written").absolute()), "!")]):
            tf.identity(x, "y")

    save_dense()
    save_graph("switch.pb", lambda: placeholder() * placeholder((), name="keep_prob"))
    save_graph("writes.pb", writes)
    Path("short.pb").write_bytes(Path("dense.pb").read_bytes()[:150])
    write("pointer.pb", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    write("b.py", "def fails():\n    1 / 0\n")
    manifest(f"name: bad, {entry}", DENSE)
    outcome = persistor("generate")
    assert (outcome.status, outcome.statuses) == (1, {"bad": "error", "dense": "created"})
    assert outcome["bad"]["message"].startswith("models.yaml:2: bad: ")
    assert words in outcome["bad"]["message"]
    assert not Path("golden/bad").exists()
    assert not Path("written").exists()


def test_a_wrong_tensor_is_reported_at_its_own_line(persistor):
    save_dense()
    write("models.yaml", "models:\n- name: a\n  model: dense.pb\n  outputs:\n  - y\n  - nope\n")
    assert persistor("generate")["a"]["message"].startswith("models.yaml:6: a: no tensor 'nope'")


def test_any_spelling_finds_a_tensor_and_an_input_with_a_default_keeps_it(persistor):
    def build():
        scale = tf.compat.v1.placeholder_with_default(3.0, (), "scale")
        tf.split(placeholder() * scale, 2, axis=1, name="head/split")

    save_graph("m.pb", build)
    inputs = "inputs: {graph/x:0: {value: [[1, 2, 3, 4]]}}"
    manifest(f"name: m, model: m.pb, store_graph: false, {inputs}, outputs: [graph/head/split:1]")
    persistor("generate")
    files = tree("golden/m")
    assert files["head/split.1.prediction.csv"] == b"9.0\n12.0\n"
    assert "x.placeholder.csv" in files
    assert "frozen_model.pb" not in files


def test_a_models_folder_may_hold_the_goldens(persistor, test_data):
    shutil.copytree(
        test_data / "tf1-models/estimator", ".", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    Path().chmod(0o755)
    manifest("name: m, model: ., outputs: [hidden/Tanh]")
    assert [persistor("generate")["m"]["status"] for _ in range(2)] == ["created", "unchanged"]


def test_wrong_calls_exit_2_and_looking_at_nothing_exits_1(persistor, generated):
    assert persistor("generate", "dens").status == 2
    assert persistor("generate", "-m", "absent.yaml").status == 2
    assert persistor("generate", "-j", "0").status == 2
    assert persistor("generate", "--json", "golden").status == 2
    manifest("name: dense, modle: dense.pb")
    outcome = persistor("check")
    assert (outcome.status, "models.yaml:2: unknown key 'modle'" in outcome.err) == (2, True)
    write("models.yaml", "models: []")
    assert persistor("check").status == 1


def test_the_real_command_prints_results_and_none_of_tensorflows_noise(generated):
    set_line("golden/dense/y.prediction.csv", 0, "9.0")
    write("keras.py", "raise SystemExit('this must not stand in for the library')")
    plain = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    command = [*COMMAND, "generate"]
    done = subprocess.run(command, capture_output=True, text=True, env=plain)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[0] == "updated     dense"
    assert len(done.stdout.splitlines()) == 4
    assert tree("golden") == generated
