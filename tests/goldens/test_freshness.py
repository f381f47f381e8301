"""Records of earlier releases, and manifests that share a folder of goldens."""

import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest

from tests.workspace import manifest, nudged, save_dense, tree, write

RECORD = Path("golden/m/fixture.json")
BUILDER = """
import tensorflow as tf, settings
def build():
    factor = settings.GAIN * float(open("w.txt").read())
    return tf.function(lambda x: x * factor, input_signature=[tf.TensorSpec([3])])
"""


def as_an_earlier_release(folder="golden", reached=()):
    """Removes from each record what the earlier releases did not write."""
    for path in Path(folder).rglob("fixture.json"):
        record = json.loads(path.read_text())
        del record["owner"]
        opened = record["sources"].pop("opened", {})
        if reached:
            record["sources"]["reached"] = {file: opened[file] for file in reached}
        path.write_text(json.dumps(record, indent=2))


@pytest.mark.parametrize("reached", [(), ("settings.py",)], ids=["format1", "format2"])
class TestARecordWithoutOpenedFiles:
    @pytest.fixture(autouse=True)
    def whole(self, persistor, reached):
        write("b.py", BUILDER), write("settings.py", "GAIN = 1"), write("w.txt", "2")
        write("t.py", "def run(model, inputs, outputs): return {'output': inputs['x'] * 2}")
        manifest("name: m, builder: b.py:build, targets: {t: {runtime: 't.py:run'}}")
        persistor("generate")
        whole = tree("golden")
        as_an_earlier_release(reached=reached)
        return whole

    def test_it_is_recomputed_once_and_keeps_its_values(self, persistor, whole):
        values = Path("golden/m/output.prediction.csv").stat()
        assert persistor("list", "--strict").status == 1
        assert "the values stay" in persistor("generate")["m"]["message"]
        assert tree("golden") == whole
        assert Path("golden/m/output.prediction.csv").stat().st_ino == values.st_ino
        assert persistor("generate").statuses == {"m": "unchanged"}

    def test_values_that_no_longer_hold_fail_and_sign_off_nothing(self, persistor):
        assert persistor("check", "--target", "t").status == 0
        write("w.txt", "3")
        before = tree("golden")
        assert persistor("check", "--target", "t").status == 1
        assert persistor("generate").statuses == {"m": "failed"}
        assert persistor("generate", "--force", "--rtol", "1").statuses == {"m": "failed"}
        assert tree("golden") == before

    def test_an_edited_module_is_a_change_only_if_it_was_hashed(self, persistor, reached):
        write("settings.py", "GAIN = 10")
        assert persistor("generate").statuses == {"m": "updated" if reached else "failed"}


@pytest.fixture
def served(persistor):
    """The address of a server for the files in the test's folder."""
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("has_pointer", [False, True])
def test_an_earlier_record_loses_its_token_and_keeps_its_values(persistor, served, has_pointer):
    save_dense()
    url = f"{served}/dense.pb?private_token=S3CRET"
    manifest(f"name: m, model: {{url: '{url}'}}")
    persistor("generate", "--fetch")
    clean = tree("golden")
    as_an_earlier_release()
    record = json.loads(RECORD.read_text())
    record["recipe"]["model"]["url"] = url
    if has_pointer:
        Path("golden/m/frozen_model.pb").unlink()
        del record["files"]["frozen_model.pb"]
        pointer = write("golden/m/tf_model.txt", f"{url}\n0\n")
        record["files"][pointer.name] = hashlib.sha256(pointer.read_bytes()).hexdigest()
    RECORD.write_text(json.dumps(record))
    assert has_pointer or persistor("list").statuses == {"m": "unchanged"}
    outcome = persistor("generate")
    assert (outcome.status, "S3CRET" in outcome.text, tree("golden")) == (0, False, clean)


@pytest.mark.parametrize("is_old", [False, True], ids=["this_release", "earlier_release"])
class TestTwoManifests:
    @pytest.fixture(autouse=True)
    def theirs(self, persistor, is_old):
        save_dense(), save_dense("other.pb", nudged())
        manifest("name: m, model: dense.pb", "name: n, model: dense.pb")
        persistor("generate")
        if is_old:
            as_an_earlier_release()
        return tree("golden")

    @pytest.mark.parametrize("path", ["mine.yaml", "sub/models.yaml"])
    def test_prune_leaves_the_other_manifests_goldens(self, persistor, theirs, path):
        write(path, "models: []")
        persistor("generate", "-m", path, "--golden", "golden", "--prune", "--overwrite")
        assert tree("golden") == theirs

    def test_prune_leaves_the_goldens_of_a_manifest_with_a_typo(self, persistor, theirs):
        manifest("name: m, modle: dense.pb", "name: n, model: dense.pb")
        write("mine.yaml", "models: []")
        persistor("generate", "-m", "mine.yaml", "--prune")
        assert tree("golden") == theirs

    @pytest.mark.parametrize("keys", ["model: other.pb", "model: dense.pb, tolerance: {atol: 1}"])
    def test_an_entry_of_the_same_name_needs_overwrite(self, persistor, theirs, keys):
        manifest(f"name: m, {keys}", path="mine.yaml")
        for words in ([], ["--accept"]):
            outcome = persistor("generate", "-m", "mine.yaml", *words)
            assert (outcome.statuses, tree("golden")) == ({"m": "error"}, theirs)
            assert "models.yaml" in outcome.out
            assert "--overwrite" in outcome.out
        assert persistor("generate", "-m", "mine.yaml", "--overwrite").statuses == {"m": "updated"}

    def test_a_renamed_manifest_keeps_its_goldens_from_its_successor(self, persistor, theirs):
        Path("models.yaml").rename("main.yaml")
        write("models.yaml", "models: []")
        persistor("generate", "--prune")
        assert tree("golden") == theirs

    def test_a_renamed_manifest_in_a_moved_project_still_owns_its_goldens(
        self, persistor, tmp_path_factory, monkeypatch
    ):
        monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
        Path("models.yaml").unlink()
        manifest("name: m, model: dense.pb, seed: 1", path="main.yaml")
        outcome = persistor("generate", "-m", "main.yaml", "--prune")
        assert outcome.statuses == {"n": "skipped", "m": "updated"}
        outcome = persistor("generate", "-m", "main.yaml", "--prune", "--overwrite")
        assert outcome.statuses == {"n": "updated", "m": "unchanged"}
        assert not Path("golden/n").exists()

    def test_an_entry_may_move_to_another_manifest(self, persistor):
        manifest("name: n, model: dense.pb")
        manifest("name: m, model: other.pb", path="mine.yaml")
        assert persistor("generate", "--prune").statuses == {"n": "unchanged"}
        assert persistor("generate", "-m", "mine.yaml").statuses == {"m": "updated"}


def test_the_goldens_of_a_manifest_that_is_not_checked_out_stay(persistor):
    save_dense(), save_dense("other.pb", nudged())
    persistor("generate", "-m", manifest("name: m, model: dense.pb", "name: n, model: dense.pb"))
    Path("models.yaml").unlink()
    before = tree("golden")
    manifest("name: m, model: other.pb", path="mine.yaml")
    outcome = persistor("generate", "-m", "mine.yaml", "--prune")
    assert (outcome.statuses, tree("golden")) == ({"m": "error", "n": "skipped"}, before)


@pytest.mark.parametrize("theirs", ["teams/b/models.yaml", "far/down/below/list.txt"])
def test_prune_keeps_a_golden_that_names_no_manifest(persistor, tmp_path, theirs):
    save_dense()
    write(theirs, f"models: [{{name: m, model: {tmp_path}/dense.pb}}]")
    write("teams/a/models.yaml", "models: []")
    persistor("generate", "-m", theirs, "--golden", "golden")
    as_an_earlier_release()
    before = tree("golden")
    persistor("generate", "-m", "teams/a/models.yaml", "--golden", "golden", "--prune")
    assert RECORD.exists()
    assert tree("golden") == before


@pytest.mark.parametrize("order", [1, -1])
def test_manifests_of_one_name_above_the_goldens_are_told_apart(persistor, order):
    save_dense(), save_dense("other.pb", nudged())
    write("sub/models.yaml", "models: [{name: m, model: ../dense.pb}]")
    manifest("name: m, model: other.pb")
    first, second = ["sub/models.yaml", "models.yaml"][::order]
    persistor("generate", "-m", first, "--golden", "sub/golden")
    before = tree("sub/golden")
    assert persistor("generate", "-m", second, "--golden", "sub/golden").statuses == {"m": "error"}
    write(second, "models: []")
    persistor("generate", "-m", second, "--golden", "sub/golden", "--prune")
    assert tree("sub/golden") == before


def test_a_builders_private_arguments_are_not_stored_and_still_count(persistor):
    write("b.py", BUILDER.replace("build()", "build(**_)"))
    write("settings.py", "GAIN = 1"), write("w.txt", "2")
    arguments = {
        "device": "/gpu:0",
        "files": ["/home/S3CRET/my data/w.npy", "--data=/home/S3CRET/w", "file:///S3CRET/w"],
        "hub": {"hf_token": "S3CRET"},
        "url": "https://me:S3CRET@example.invalid/w.npy?id=1&private_token=S3CRET",
    }
    entry = f"name: m, builder: b.py:build, args: {json.dumps(arguments)}"
    manifest(entry)
    assert persistor("generate").status == 0
    clean, record = tree("golden"), json.loads(RECORD.read_text())
    assert "S3CRET" not in RECORD.read_text()
    stored = record["recipe"]["model"]["arguments"]
    assert stored["device"] == "/gpu:0"
    assert stored["url"].startswith("https://example.invalid/w.npy<")
    stored |= arguments  # An earlier release stored them whole.
    RECORD.write_text(json.dumps(record))
    assert persistor("list").statuses == {"m": "unchanged"}
    assert (persistor("generate").status, tree("golden")) == (0, clean)
    for edit in (("id=1", "id=2"), ("my data", "other"), ('"S3CRET"', '"other"')):
        manifest(entry.replace(*edit))
        assert persistor("list", "--strict").status == 1
