import pytest

from persistor.goldens.sources import SourceFinder
from persistor.manifest.loading import read_manifest
from tests.workspace import manifest, write


def specs(tmp_path, entry):
    return read_manifest(manifest(f"name: a, {entry}", path=tmp_path / "models.yaml")).specs


@pytest.mark.parametrize(
    ("model", "hashed"),
    [
        ("old.ckpt", ["old.ckpt", "old.ckpt.meta"]),
        ("old.ckpt.meta", ["old.ckpt", "old.ckpt.meta"]),
        ("unity.pb", ["unity.pb"]),
    ],
)
def test_a_one_file_checkpoint_is_hashed_with_its_graph(tmp_path, model, hashed):
    for file in ("old.ckpt", "old.ckpt.meta", "unity.pb", "unity.pb.meta"):
        write(tmp_path / file, file)
    [spec] = specs(tmp_path, f"model: {model}")
    assert list(SourceFinder(fetch=False).find(spec).digests["model"]) == hashed


def reached(tmp_path, entry):
    [spec] = specs(tmp_path, entry)
    return list(SourceFinder(fetch=False).find(spec).digests.get("reached", {}))


def test_shards_linked_folders_and_vocabularies_are_hashed(tmp_path):
    write(tmp_path / "m.weights.json", '{"weight_map": {"a": ["0.h5", "1.h5"], "b": "1.h5"}}')
    write(tmp_path / "c/m.meta", "InitializeTableFromTextFileV2 /training/words.txt")
    for file in ("m.json", "0.h5", "1.h5", "far/x", "data/y", "c/m.index", "c/words.txt", "c/log"):
        write(tmp_path / file, "")
    (tmp_path / "data/link").symlink_to("../far")
    (tmp_path / "far/loop").symlink_to("../data")
    assert reached(tmp_path, "model: m.json, weights: m.weights.json") == ["0.h5", "1.h5"]
    assert reached(tmp_path, "model: m.json, depends: data") == ["data/link/x"]
    assert reached(tmp_path, "model: c") == ["c/words.txt"]
