import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from persistor import load_fixture
from tests.workspace import manifest, nudged, save_dense, set_line, tree

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
ENTRY = "name: dense, model: dense.pb, inputs: {x: {file: x.npy}}, outputs: [y, z]"


@pytest.fixture(autouse=True)
def golden(persistor):
    save_dense()
    np.save("x.npy", np.eye(4))
    manifest(ENTRY)
    assert persistor("generate").status == 0


def test_an_untouched_golden_passes_with_the_report_that_scripts_read(persistor):
    outcome = persistor("check", "--json", "-")
    report = json.loads(outcome.out)
    assert (outcome.status, report["version"]) == (0, 1)
    assert report["results"][0].pop("seconds") > 0
    assert report["results"] == [
        {
            "name": "dense", "status": "passed", "message": "", "warnings": [],
            "tensors": [
                {"name": name, "passed": True, "max_abs": 0, "max_rel": 0, "mismatched": 0}
                for name in "yz"
            ],
        }
    ]  # fmt: skip


def test_one_changed_weight_fails_naming_the_tensor_and_the_cause(persistor):
    save_dense(weights=nudged())
    before = tree("golden")
    outcome = persistor("check")
    assert (outcome.status, outcome.statuses) == (1, {"dense": "failed"})
    assert "y: 1 of 12 values differ; worst at [1, 2]" in outcome.out
    assert "Cause: the model changed (dense.pb); the change affects y, and not z." in outcome.out
    assert [tensor["passed"] for tensor in outcome["dense"]["tensors"]] == [False, True]
    assert tree("golden") == before


def test_the_command_line_beats_the_manifests_tolerance(persistor):
    save_dense(weights=nudged(by=0.001))
    assert persistor("check").status == 1
    assert persistor("check", "--atol", "0.002").status == 0
    manifest(ENTRY.replace("[y, z]", "{y: {atol: 0.002}, z: }"))
    outcome = persistor("check")
    assert (outcome.status, "within tolerance" in outcome["dense"]["message"]) == (0, True)
    assert persistor("check", "--atol", "0").status == 1


def test_one_changed_stored_value_fails_naming_the_tensor(persistor):
    set_line("golden/dense/z.prediction.csv", 5, "0.25")
    outcome = persistor("check")
    assert (outcome.status, outcome.statuses) == (1, {"dense": "failed"})
    assert "z: 1 of 16 values differ; worst at [1, 1]: golden 0.25" in outcome.out
    assert "damaged: z.prediction.csv was changed" in outcome.out


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda: set_line("golden/dense/z.prediction.csv", 1, "1e-9"),
            "z.prediction.csv was changed",
        ),
        (lambda: Path("golden/dense/y.prediction.csv").unlink(), "y.prediction.csv is missing"),
        (lambda: Path("golden/dense/frozen_model.pb").unlink(), "frozen_model.pb is missing"),
        (lambda: Path("golden/dense/fixture.json").unlink(), "has no fixture.json"),
        (lambda: shutil.rmtree("golden"), "the golden is missing"),
        (lambda: np.save("x.npy", np.ones((4, 4))), "made from other inputs"),
        (
            lambda: manifest(ENTRY.replace("file: x.npy", "random: normal")),
            "made from other inputs",
        ),
        (lambda: manifest(ENTRY.replace("[y, z]", "[y]")), "made from other outputs"),
        (lambda: manifest(ENTRY + ", intermediates: true"), "other intermediates"),
    ],
)
def test_a_golden_that_cannot_vouch_for_the_entry_is_an_error(persistor, spoil, words):
    spoil()
    outcome = persistor("check")
    assert (outcome.status, outcome.statuses) == (1, {"dense": "error"})
    assert words in outcome["dense"]["message"]


def test_respelling_an_entry_does_not_fail_it(persistor):
    Path("x.npy").rename("moved.npy")
    manifest(
        "name: dense, model: dense.pb, inputs: {graph/x:0: {file: moved.npy}}, outputs: [z:0, y]"
    )
    assert persistor("check").statuses == {"dense": "passed"}


class TestDiff:
    def test_equal_trees_pass_and_a_changed_model_is_explained(self, persistor):
        shutil.copytree("golden", "before")
        assert persistor("diff", "before", "golden").statuses == {"dense": "passed"}
        save_dense(weights=nudged())
        persistor("generate")
        outcome = persistor("diff", "before/dense", "golden/dense")
        assert (outcome.status, outcome.statuses) == (1, {"dense": "failed"})
        assert "the change affects y, and not z" in outcome.out
        assert persistor("diff", "before", "golden", "--atol", "0.6").status == 0

    def test_what_only_one_side_has_fails(self, persistor):
        manifest(ENTRY.replace("[y, z]", "[y, weights]"), ENTRY.replace("dense,", "new,"))
        persistor("generate", "--golden", "other")
        outcome = persistor("diff", "golden", "other")
        assert outcome.statuses == {"dense": "failed", "new": "failed"}
        assert "z: this tensor is missing" in outcome.out
        assert "weights: the golden has no such tensor" in outcome.out

    @pytest.mark.parametrize("keys", ["tolerance: {atol: 1000}", "allow_weak: true"])
    def test_a_weaker_golden_fails(self, persistor, keys):
        manifest(f"{ENTRY}, {keys}")
        persistor("generate", "--golden", "weaker")
        assert persistor("diff", "golden", "weaker").statuses == {"dense": "failed"}
        assert persistor("diff", "weaker", "golden").statuses == {"dense": "passed"}

    def test_an_absent_folder_exits_2_and_an_empty_one_1(self, persistor):
        Path("empty").mkdir()
        assert persistor("diff", "golden", "absent").status == 2
        assert persistor("diff", "empty", "empty").status == 1

    def test_inputs_are_compared_too(self, persistor):
        shutil.copytree("golden", "other")
        set_line("other/dense/x.placeholder.csv", 0, "5.0")
        assert load_fixture("other/dense").inputs["x"][0, 0] == 5
        assert "x: 1 of 16 values differ" in persistor("diff", "golden", "other").out


def test_a_changed_intermediate_fails_although_it_is_a_prediction_too(persistor):
    save_dense()
    manifest("name: both, model: dense.pb, outputs: [y], intermediates: true")
    persistor("generate")
    set_line("golden/both/y.0.prediction_inbw.csv", 0, "9")
    result = persistor("check")["both"]
    assert result["status"] == "failed"
    assert [tensor["name"] for tensor in result["tensors"] if not tensor["passed"]] == ["y"]


def test_an_added_tensor_is_the_users_and_an_emptied_record_is_damage(persistor):
    save_dense()
    manifest("name: added, model: dense.pb", "name: emptied, model: dense.pb")
    persistor("generate")
    Path("golden/added/q.prediction.csv").write_text("1\n")
    Path("golden/added/q.prediction.shape").write_text("")
    Path("golden/emptied/fixture.json").write_text("")
    outcome = persistor("check")
    assert outcome["added"]["status"] == "passed"
    assert "fixture.json is damaged" in outcome["emptied"]["message"]
    assert persistor("generate").statuses == {"added": "unchanged", "emptied": "updated"}
    assert persistor("replay", "golden/added").status == 0


@pytest.mark.parametrize("record", [LFS_POINTER, "<<<<<<< HEAD\n", "null", "{}"])
def test_a_record_that_cannot_be_read_never_falls_back_on_the_default_tolerance(persistor, record):
    shutil.copytree("golden", "other")
    Path("golden/dense/fixture.json").write_text(record)
    for words in (["diff", "golden", "other"], ["diff", "other", "golden"], ["replay", "golden"]):
        result = persistor(*words)["dense"]
        assert (result["status"], "fixture.json is" in result["message"]) == ("error", True)


def test_diff_names_a_file_that_no_longer_hashes_as_recorded(persistor):
    set_line("golden/dense/z.prediction.csv", 0, "7.0")
    shutil.copytree("golden", "other")
    result = persistor("diff", "golden", "other")["dense"]
    assert (result["status"], "z.prediction.csv was changed" in result["message"]) == (
        "error",
        True,
    )


def test_list_exits_1_for_a_missing_model(persistor):
    assert persistor("list").status == 0
    Path("dense.pb").unlink()
    assert persistor("list").status == 1


@pytest.mark.parametrize(
    "words", ["list -j 1", "list --rtol 0", "diff golden golden --fetch", "generate --atol 1"]
)
def test_an_option_that_would_have_no_effect_is_a_wrong_call(persistor, words):
    assert persistor(*words.split()).status == 2
