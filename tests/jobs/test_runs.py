import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml

from persistor import load_fixture
from persistor.compare import Tolerance
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.jobs import calibrate
from persistor.jobs.check_arrays import check_arrays, fixture_of
from persistor.results import Status
from persistor.workers.tasks import Numerics
from tests.workspace import WEIGHTS, manifest, placeholder, save_graph, tree, write

CELL = "name: m, model: m.pb, state: {h: h_next}"
COUNTER = """
    import tensorflow as tf

    def build():
        total = tf.Variable([0.0, 0.0])

        @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
        def step(x):
            y = tf.add(x, total, name="sum")
            total.assign(tf.multiply(y, DECAY, name="decay"))
            return {"y": y}

        step.total = total
        return step
"""


def save_cell(decay=0.5):
    def build():
        y = tf.add(placeholder((None, 2)), placeholder((None, 2), name="h"), name="y")
        tf.multiply(y, decay, name="h_next")

    save_graph("m.pb", build)


def save(function, *inputs):
    save_graph("m.pb", lambda: tf.identity(function(*(placeholder(*i) for i in inputs)), name="y"))


def column(name="x", part="inputs", fixture="m"):
    return np.stack([getattr(run, part)[name] for run in load_fixture(f"golden/{fixture}").runs])


def test_default_inputs_reach_the_ceiling_of_a_relu6(persistor):
    save(lambda x: tf.matmul(tf.nn.relu(x), WEIGHTS), ())
    manifest("name: m, model: m.pb")
    assert persistor("generate", "--strict").status == 0
    x = column()
    assert 0 <= x[0].min() < x[0].max() < 1
    assert x.min() < -6 < 6 < x.max()
    save(lambda x: tf.matmul(tf.nn.relu6(x), WEIGHTS), ())
    outcome = persistor("check")
    first = int(np.argmax(x.max(axis=(1, 2)) > 6))
    assert f"the first that differs is run {first}." in outcome.out
    assert outcome["m"]["first_divergence"]["op"] == "Relu6"


def test_the_first_default_run_has_the_values_of_random_uniform(persistor):
    save(tf.sin, ())
    manifest("name: m, model: m.pb, inputs: {x: {random: uniform}}")
    assert persistor("generate").status == 0
    [single] = column()
    manifest("name: m, model: m.pb")
    assert persistor("check").statuses == {"m": "error"}
    assert persistor("generate").statuses == {"m": "updated"}
    np.testing.assert_array_equal(column()[0], single)


@pytest.mark.parametrize(
    "function",
    [lambda x: tf.math.log(x - 1), lambda x: tf.debugging.check_numerics(tf.sqrt(x - 1), "")],
)
def test_a_range_that_gives_nan_or_is_refused_is_left_out_even_if_it_is_the_first(
    persistor, function
):
    save(function, ())
    manifest("name: m, model: m.pb")
    assert persistor("generate", "--strict").status == persistor("check").status == 0
    assert np.isfinite(column("y", "predictions")).all()
    assert persistor("generate", "--force").statuses == {"m": "unchanged"}


def test_a_range_that_is_finite_only_by_chance_is_left_out(persistor):
    save(tf.math.log, [(1, 1)])
    manifest("name: m, model: m.pb, runs: 100")
    assert persistor("generate").status == 0
    assert column().min() > 0 and column().max() > 100


def test_an_input_that_must_be_positive_does_not_hold_back_another(persistor):
    save(lambda x, v: x * tf.math.rsqrt(v), [(1, 8)], [(1, 8), "float32", "v"])
    manifest("name: m, model: m.pb")
    assert persistor("generate").status == 0
    assert column("x").min() < 0 < column("v").min()


def test_a_range_in_which_the_model_amplifies_rounding_is_left_out(persistor):
    save(tf.sin, [(1, 64)])
    manifest("name: m, model: m.pb")
    assert persistor("generate").status == 0
    assert 1 < np.abs(column()).max() < 100


def test_a_range_that_a_written_atol_does_not_fit_is_left_out(persistor, monkeypatch):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
    save(lambda x: tf.matmul(x, weights), [(1, 64)])
    manifest(
        "name: m, model: m.pb, tolerance: {rtol: 0, atol: 1e-5}",
        "name: exact, model: m.pb, tolerance: {rtol: 0, atol: 0}",
    )
    assert persistor("generate").status == 0
    assert column().min() < 0 and np.abs(column()).max() < 30
    assert np.abs(column(fixture="exact")).max() > 1000
    # The same product, added up in another order.
    save(lambda x: tf.matmul(x[:, ::-1], weights[::-1]), [(1, 64)])
    assert persistor("check", "m").status == 0
    # `calibrate` measures on the ranges that the golden has, whatever the tolerance is now.
    assert persistor("generate", "m").status == 0
    monkeypatch.setattr(calibrate, "trial_settings", lambda: [Numerics(optimise=True)])
    manifest("name: m, model: m.pb, tolerance: {rtol: 0, atol: 1}")
    assert persistor("calibrate", "--write").status == 0
    [entry] = yaml.safe_load(Path("models.yaml").read_text())["models"]
    assert float(entry["outputs"]["y"]["atol"]) < 1e-4


def test_default_ids_follow_their_table_and_a_mask_stays_a_mask(persistor):
    table = np.linspace(0, 1, 1000, dtype="f4")
    inputs = [(1, 16), "int32", "ids"], [(1, 16), "int32", "keep"]
    save(lambda ids, keep: tf.gather(table, ids) * tf.cast(keep, "float32"), *inputs)
    manifest("name: m, model: m.pb")
    assert persistor("generate", "--strict").status == 0
    assert 900 < column("ids").max() < 1000
    assert set(column("keep").flat) == {0, 1}


def test_a_state_input_starts_at_zero_and_then_gets_the_last_output(persistor):
    save_cell()
    manifest(CELL + ", outputs: [y], inputs: {x: {value: [[1, 2]]}}, runs: 3")
    assert persistor("generate").status == persistor("check").status == 0
    assert column("y", "predictions").tolist() == [[[1, 2]], [[1.5, 3]], [[1.75, 3.5]]]
    assert column("h").tolist() == [[[0, 0]], [[0.5, 1]], [[0.75, 1.5]]]
    save_cell(decay=0.6)
    assert persistor("check").status == 1
    assert persistor("generate").statuses == {"m": "updated"}


def test_a_random_input_is_drawn_anew_and_a_given_state_only_once(persistor):
    save_cell()
    manifest(CELL + ", inputs: {x: {random: normal}, h: {value: [[4, 4]]}}")
    assert persistor("generate").status == 0
    assert len(np.unique(column(), axis=0)) == len(column()) > 1
    assert column("h")[0].tolist() == [[4, 4]]
    np.testing.assert_array_equal(column("h")[1:], column("h_next", "predictions")[:-1])


def test_a_change_that_only_reaches_a_variable_fails_in_the_next_run(persistor):
    write("b.py", COUNTER.replace("DECAY", "0.5"))
    manifest("name: m, builder: b.py:build, inputs: {x: {value: [1, 2]}}")
    assert persistor("generate").status == persistor("check").status == 0
    assert column("y", "predictions")[:2].tolist() == [[1, 2], [1.5, 3]]
    write("b.py", COUNTER.replace("DECAY", "0.51"))
    outcome = persistor("check")
    assert "the first that differs is run 1." in outcome.out
    assert "the change affects y." in outcome.out
    assert outcome["m"]["first_divergence"]["node"] == "decay"
    assert persistor("generate").statuses == {"m": "updated"}


def test_rows_of_a_file_are_runs_and_diff_names_the_first_that_differs(persistor):
    save(tf.sin, ())
    rows = np.arange(400, dtype="f4").reshape(100, 4)
    np.save("x.npy", rows)
    manifest("name: m, model: m.pb, inputs: {x: {file: x.npy, per_run: true}}")
    assert persistor("generate").status == 0
    np.testing.assert_allclose(column("y", "predictions")[:, 0], np.sin(rows), atol=1e-6)
    assert len(tree("golden/m")) < 12
    shutil.copytree("golden", "before")
    rows[[40, 70]] += 1
    np.save("x.npy", rows)
    assert persistor("check").statuses == {"m": "error"}
    assert persistor("generate").statuses == {"m": "updated"}
    assert "the first that differs is run 40." in persistor("diff", "before", "golden").out
    np.save("x.npy", rows[:40])
    assert persistor("generate").status == 0
    outcome = persistor("diff", "before", "golden")
    assert (outcome.status, "was 100, and is now 40" in outcome.out) == (1, True)


def test_a_damaged_file_of_later_runs_is_reported_and_restored(persistor):
    save(tf.square, ())
    manifest("name: m, model: m.pb")
    assert persistor("generate").status == 0
    before = tree("golden")
    Path("golden/m/y.prediction.runs.npy").write_bytes(b"junk")
    assert persistor("check").statuses == {"m": "error"}
    assert persistor("generate").statuses == {"m": "updated"}
    assert tree("golden") == before


WRONG = {
    "state: {hh: h_next}": "Did you mean 'h'?",
    "state: {h: h_nxt}": "Did you mean 'h_next'?",
    "state: {h: h}": "from itself",
    "state: {h_next: h}": "Write `h: h_next`",
    "inputs: {x: {value: [[[1, 2]], [[3, 4]]]}}": "set the option `per_run: true`",
    "state: {h: count}": "so it cannot feed the input 'h'",
    "inputs: {x: {value: [[1, 2]], per_run: true}, h: {value: [[1, 2], [3, 4]], per_run: true}}": (
        "'x' has 1, 'h' has 2"
    ),
    "runs: 3, inputs: {x: {value: [[1, 2]], per_run: true}}": "the entry says `runs: 3`",
    "inputs: {x: {value: [[1, 2, 3]], per_run: true}}": "run 0 would get [3]",
    "inputs: {x: {file: empty.npy, per_run: true}}": "its data has 0 rows",
    "state: {h: h_next}, inputs: {h: {value: [[1, 2]], per_run: true}}": "only the first value",
    "runs: 100000, state: {h: h_next}, inputs: {x: {random: normal, shape: [9000, 2]}}": "2 GiB",
}


def test_a_record_whose_keys_disagree_is_damaged(persistor):
    save(lambda x: tf.nn.softmax(tf.matmul(x, WEIGHTS)), ())
    manifest("name: m, model: m.pb")
    assert persistor("generate").status == 0
    text = (path := Path("golden/m/fixture.json")).read_text()
    for old, new in (
        ('"runs": 16,', ""),
        ('"axis": -1', '"axis": 9'),
        ('"output": "y"', '"output": "z"'),
    ):
        path.write_text(text.replace(old, new))
        for words in (["check"], ["diff", "golden", "golden"]):
            outcome = persistor(*words)
            assert (outcome.status, "fixture.json is damaged" in outcome.out) == (1, True)


def test_a_wrong_runs_state_or_per_run_gets_an_error_with_its_line(persistor):
    def build():
        y = tf.add(placeholder((None, 2)), placeholder((None, 2), name="h"), name="h_next")
        tf.size(y, name="count")

    save_graph("m.pb", build)
    np.save("empty.npy", np.zeros((0, 2)))
    manifest(*(f"name: m{n}, model: m.pb, {keys}" for n, keys in enumerate(WRONG)))
    outcome = persistor("generate", "-j", 1)
    for number, text in enumerate(WRONG.values()):
        assert outcome[f"m{number}"]["status"] == "error"
        assert text in outcome[f"m{number}"]["message"]
        assert f"models.yaml:{number + 2}:" in outcome[f"m{number}"]["message"]
    assert not Path("golden").exists()


@pytest.fixture
def earlier_golden(persistor):
    """A golden as the last release stored it: one run, and nothing behind the softmax."""
    save(lambda x: tf.nn.softmax(tf.matmul(x, WEIGHTS)), ())
    manifest("name: m, model: m.pb, runs: 1, compare: shape")
    assert persistor("generate").status == 0
    record = json.loads((path := Path("golden/m/fixture.json")).read_text())
    del record["ranges"], record["recipe"]["runs"]
    record["tensors"][1]["tolerance"] = {"rtol": 1e-4, "atol": 1e-5, "compare": "values"}
    path.write_text(json.dumps(record))
    manifest("name: m, model: m.pb")


def test_generate_strengthens_a_golden_of_an_earlier_release_once(persistor, earlier_golden):
    assert persistor("check", "--strict").status == 0
    shutil.copytree("golden", "before")
    outcome = persistor("generate")
    assert (outcome.statuses, "Added 15 more runs" in outcome.out) == ({"m": "updated"}, True)
    assert persistor("generate").statuses == {"m": "unchanged"}
    assert persistor("diff", "before", "golden").status == 0


def test_diff_shows_a_model_that_changed_together_with_the_upgrade(persistor, earlier_golden):
    shutil.copytree("golden", "before")
    save(lambda x: tf.nn.softmax(tf.matmul(tf.minimum(x, 6), WEIGHTS)), ())
    assert persistor("generate").status == 0
    outcome = persistor("diff", "before", "golden")
    assert (outcome.status, "the model changed (m.pb)" in outcome.out) == (1, True)


def test_strengthening_a_golden_does_not_hide_a_value_that_moved(persistor, earlier_golden):
    old = load_fixture("golden/m")
    record = json.loads(Path("golden/m/fixture.json").read_text())
    moved = FixtureData(old.inputs, {"y": old.predictions["y"] + 0.01}, graph=old.graph)
    Store(Path("other")).put("m", moved, Provenance())
    shutil.copy("other/m/y.prediction.csv", "golden/m")
    digests = json.loads(Path("other/m/fixture.json").read_text())["files"]
    record["files"]["y.prediction.csv"] = digests["y.prediction.csv"]
    Path("golden/m/fixture.json").write_text(json.dumps(record))
    before = tree("golden")
    assert persistor("generate", "--force", "--atol", "1").statuses == {"m": "failed"}
    assert tree("golden") == before


def test_one_set_of_arrays_does_not_pass_a_golden_of_several_runs(tmp_path):
    one = fixture_of(np.arange(3.0), None, Tolerance())
    stored = FixtureData({}, one.predictions, later_runs=[Run({}, {"output": np.ones(3)})])
    Store(tmp_path).put("m", stored, Provenance())
    result = check_arrays(Store(tmp_path), "m", one, update=False)
    assert (result.status, result.causes[0].compared) == (Status.FAILED, 1)


def test_the_denoiser_fails_a_default_golden_without_its_recurrent_kernels(persistor, test_data):
    shutil.copytree(
        test_data / "streaming-model/dtln_saved_model", "dtln", copy_function=shutil.copyfile
    )
    manifest("name: m, model: dtln")
    assert persistor("generate", "--strict").status == 0
    prefix = "dtln/variables/variables"
    Path(prefix).parent.chmod(0o755)
    reader = tf.train.load_checkpoint(prefix)
    values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    for number in (1, 4, 12, 15):
        values[f"variables/{number}/.ATTRIBUTES/VARIABLE_VALUE"] *= 0
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    outcome = persistor("check")
    assert (outcome.status, "the first that differs is run 1." in outcome.out) == (1, True)
