"""The project's own models.yaml and golden/."""

import shutil

import numpy as np
import yaml
from PIL import Image

from persistor import load_fixture
from tests.workspace import ROOT, plain_session, tree, write

MANIFEST = ROOT / "models.yaml"


def local(outcome):
    return [result for result in outcome.results if result["status"] != "skipped"]


def test_the_committed_goldens_are_up_to_date_sound_and_pass(persistor):
    assert {result["status"] for result in local(persistor("list", "-m", MANIFEST))} == {
        "unchanged"
    }
    outcome = persistor("check", "-m", MANIFEST)
    assert [r for r in local(outcome) if r["status"] != "passed" or r["warnings"]] == []
    assert (outcome.status, len(local(outcome))) == (0, 33)
    assert persistor("replay", ROOT / "golden", "--strict").status == 0
    assert sum(map(len, tree(ROOT / "golden").values())) < 10e6


def test_forcing_leaves_every_byte(persistor):
    shutil.copytree(ROOT / "golden", "golden")
    assert persistor("generate", "-m", MANIFEST, "--golden", "golden", "--force").status == 0
    assert tree("golden") == tree(ROOT / "golden")


def test_bytes_depend_on_neither_order_jobs_nor_location(persistor):
    document = yaml.safe_load(MANIFEST.read_text())
    for project, jobs in (("first", 2), ("else/where", 1)):
        shutil.copytree(ROOT / "scripts", f"{project}/scripts")
        path = write(f"{project}/models.yaml", yaml.safe_dump(document, sort_keys=False))
        persistor("generate", "-m", path, "-j", jobs)
        document["models"].reverse()
    assert tree("first/golden") == tree("else/where/golden")
    assert tree("first/golden").keys() == tree(ROOT / "golden").keys()


def test_the_deeplab_entry_gives_a_plain_sessions_mask_and_shows_it(persistor):
    persistor("generate", "deeplabv3_seeded", "-m", MANIFEST, "--golden", ".")
    photo = Image.open(ROOT / "scripts/photos/chelsea.png").convert("RGB")
    pixels = np.asarray(photo.resize((513, 341), Image.Resampling.LANCZOS))
    graph, feeds = "deeplabv3_seeded/frozen_model.pb", {"graph/ImageTensor:0": [pixels]}
    mask = plain_session(graph, feeds, "graph/SemanticPredictions:0")
    stored = load_fixture("deeplabv3_seeded").predictions["SemanticPredictions"]
    assert (stored.dtype, np.array_equal(stored, mask)) == (np.int64, True)
    assert np.bincount(mask.ravel()).max() < 0.6 * mask.size
    tinted = (np.asarray(Image.open("deeplabv3_seeded/preview.png")) != pixels).any(axis=-1)
    assert np.array_equal(tinted, mask[0] != 0)
    assert plain_session(
        graph, {"graph/ImageTensor:0": [pixels[:9, :7]]}, "graph/SemanticPredictions:0"
    ).shape == (1, 9, 7)


def test_the_seeded_classifier_tells_its_two_photographs_apart():
    first, second = load_fixture(ROOT / "golden/mobilenetv2_seeded").predictions["logits"]
    assert np.abs(first - second).max() > 0.01
