import pytest

from persistor.jobs.sources import SourceFinder
from persistor.manifest.loading import load_manifest
from tests.workspace import manifest, write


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
    [recipe] = load_manifest(manifest(f"name: a, model: {model}", path=tmp_path / "models.yaml"))
    assert list(SourceFinder(fetch=False).find(recipe).digests["model"]) == hashed
