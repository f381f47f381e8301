import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import Fixture
from persistor.compare import Tolerance
from persistor.downloads.cache import StoredModel
from persistor.fixtures.early import read_early
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.models.replayable import load_replayable
from tests.planted import write_fixture
from tests.workspace import manifest, placeholder, save_dense, save_graph, set_line, write

CANNOT_PASS = {
    "conv_4": "is only rounding",
    "empty/shape_5_float32": "uninitialised memory",
    "empty/shape_5_uint8": "uninitialised memory",
    "non_max_suppression/float32_with_thresholds_4": "iou_threshold must be in [0, 1]",
    "random_gamma/rank3_half": "is only rounding",
    "random_poisson_v2/rank1_float16": "has no seed",
    "random_poisson_v2/rank1_float32": "has no seed",
    "topk/rank1_k5": "sorted=False",
}


def altered(word):
    """Another value of the same kind, well outside the tolerance."""
    if word.lower() in ("true", "false"):
        return str(word.lower() == "false")
    value = float(word)
    return "0" if value != 0 and not abs(value) < 0.5 else "1"


def test_published_fixtures_pass_but_for_eight_with_a_reason(persistor, published):
    outcome = persistor("replay", published / "graphs", "--rtol", 1e-4, "--atol", 1e-5)
    others = {r["name"]: r["message"] for r in outcome.results if r["status"] != "passed"}
    assert len(outcome.results) == 914
    # Whether conv_4's sums cancel within tolerance depends on the CPU.
    assert set(others) | {"conv_4"} == set(CANNOT_PASS)
    assert [name for name, message in others.items() if CANNOT_PASS[name] not in message] == []
    repairs = Counter(
        r.split(":")[0] for result in outcome.results for r in result.get("repairs", ())
    )
    assert repairs == {"reference-ops": 32, "channels-first": 23, "removed-ops": 4}


def test_every_published_fixture_fails_once_a_stored_value_is_altered(persistor, published):
    skip = shutil.ignore_patterns("*.prediction_inbw.*")
    shutil.copytree(published / "graphs", "graphs", ignore=skip, copy_function=shutil.copyfile)
    for graph in Path("graphs").rglob("frozen_model.pb"):
        file = max(graph.parent.rglob("*.prediction.csv"), key=lambda path: path.stat().st_size)
        file.parent.chmod(0o755)
        words = file.read_text().split() or ["0"]
        file.write_text("\n".join([*words[:-1], altered(words[-1])]))
    outcome = persistor("replay", "graphs")
    assert len(outcome.results) == 914
    assert [name for name, status in outcome.statuses.items() if status == "passed"] == []


@pytest.mark.parametrize(
    ("fixture", "file", "value"),
    [
        ("cond/cond_true", "cond____LinSpace.0.prediction_inbw.csv", "77.0"),
        ("bitcast/from_rank2_float32_to_int64", "Bitcast.prediction.csv", "4561332011889286657.0"),
    ],
)
def test_an_altered_intermediate_or_last_digit_fails(persistor, published, fixture, file, value):
    shutil.copytree(published / "graphs" / fixture, "f", copy_function=shutil.copyfile)
    assert persistor("replay", "f").statuses == {"f": "passed"}
    set_line(Path("f", file), 0, value)
    assert persistor("replay", "f").statuses == {"f": "failed"}


def test_the_graph_overrules_a_wrong_dtypes_file_and_settles_a_dotted_name(persistor):
    Path("f").mkdir()
    save_graph("f/frozen_model.pb", lambda: tf.add(placeholder([1], "int64"), 1, name="v.1"))
    files = {"dtypes": "x float32\nv.1 bool", "x.placeholder.csv": "16777216.00000000"}
    files |= {
        "v.1.prediction.csv": "16777217",
        "x.placeholder.shape": "1",
        "v.1.prediction.shape": "1",
    }
    for name, text in files.items():
        write(Path("f", name), text)
    assert persistor("replay", "f").statuses == {"f": "passed"}


def test_replay_uses_the_stored_tolerance_and_skips_what_has_no_graph(persistor):
    save_dense()
    manifest(
        "name: a, model: dense.pb, inputs: {x: {value: [[0, 1, 2, 3]]}}, outputs: {z: {atol: 0.1}}",
        "name: b, model: dense.pb, store_graph: false",
    )
    persistor("generate")
    set_line("golden/a/z.prediction.csv", 0, "0.05")
    outcome = persistor("replay", "golden")
    assert (outcome.status, outcome.statuses) == (0, {"a": "passed", "b": "skipped"})
    assert "z.prediction.csv was changed" in outcome["a"]["warnings"][0]
    assert persistor("replay", "golden", "--atol", 0.01).status == 1


def test_a_graph_that_writes_files_needs_trust(persistor):
    def build():
        x = placeholder()
        with tf.control_dependencies([tf.io.write_file(str(Path("written").absolute()), "!")]):
            tf.identity(x, "y")

    save_graph("m.pb", build)
    manifest("name: m, model: m.pb, trust: true")
    persistor("generate")
    Path("written").unlink()
    assert "--trust" in persistor("replay", "golden")["m"]["message"]
    assert not Path("written").exists()
    assert persistor("replay", "golden", "--trust").status == 0


def test_a_repair_serves_generate_is_recorded_and_leaves_the_graph_alone(persistor):
    save_graph(
        "m.pb", lambda: tf.nn.max_pool2d(placeholder([1, 1, 2, 4]), 2, 2, "VALID", "NCHW", "y")
    )
    np.save("x.npy", np.arange(8).reshape(1, 1, 2, 4))
    manifest("name: m, model: m.pb, inputs: {x: {file: x.npy}}")
    [repair] = persistor("generate")["m"]["repairs"]
    assert repair.startswith("channels-first")
    assert json.loads(Path("golden/m/fixture.json").read_text())["repairs"] == [repair]
    assert Path("golden/m/y.prediction.csv").read_text() == "5.0\n7.0\n"
    assert Path("golden/m/frozen_model.pb").read_bytes() == Path("m.pb").read_bytes()


def test_values_read_early_count_only_in_the_graphs_dtype_and_from_the_same_folder(tmp_path):
    folder = write_fixture(tmp_path / "case", tf.negative, x=np.int64([2**60 + 1]))
    for file in ("fixture.json", "dtypes"):
        (folder / file).unlink()
    early = read_early(folder)
    assert {values.dtype.name for values in early.values.values()} == {"float64"}
    assert load_replayable(StoredModel(folder), early=early).fixture.inputs["x"] == 2**60 + 1

    shutil.rmtree(folder)
    early = read_early(write_fixture(folder, tf.negative, x=np.float32([1])))
    [fed] = (values for path, values in early.values.items() if "placeholder" in path.name)
    assert load_replayable(StoredModel(folder), early=early).fixture.inputs["x"] is fed
    write_fixture(folder, tf.negative, x=np.float32([2]))
    assert load_replayable(StoredModel(folder), early=early).fixture.inputs["x"] == 2


@pytest.mark.parametrize(("compare", "status"), [("shape", "passed"), ("values", "error")])
def test_uninitialised_memory_can_be_compared_by_its_shape_alone(persistor, compare, status):
    with tf.Graph().as_default() as graph:
        tf.raw_ops.Empty(shape=[2, 3], dtype=tf.float32, name="y")
    data, tolerances = graph.as_graph_def().SerializeToString(), {"y": Tolerance(compare=compare)}
    fixture = Fixture({}, {"y": np.ones((2, 3), "f4")}, graph=data, tolerances=tolerances)
    Store(Path("tree").absolute()).put("empty", fixture, Provenance())
    assert persistor("replay", "tree").statuses == {"empty": status}


@pytest.mark.parametrize("option", ["--all-ops", "--dynamic", "--no-lift"])
def test_option_for_other_runtimes_is_rejected_on_tensorflow(persistor, tmp_path, option):
    outcome = persistor("replay", write_fixture(tmp_path / "a", tf.sin, x=np.float32([1])), option)
    assert outcome.status == 2 and "need a --runtime other than tensorflow" in outcome.err
