import shutil

import ml_dtypes
import numpy as np
import pytest

from persistor import load_fixture
from tests.workspace import ROOT, tree

FORMAT_1 = ROOT / "tests/releases/format1"
FORMAT_2 = ROOT / "tests/releases/format2"


def test_a_format_1_fixture_opens_whole():
    fixture = load_fixture(FORMAT_1 / "golden/all/2")
    numbers = fixture.inputs["numbers"]
    grey = np.array([[0, 0.2], [0.4, 1]], np.float16)
    fixture.assert_matches(
        {
            "head/negated": -numbers,
            "picture": np.dstack([grey] * 3)[np.newaxis],
            "wave": np.array([1 + 2j, -3j], np.complex64),
            "words": ["one", "two\nlines"],
            "copies:1": numbers,
        }
    )
    assert (len(fixture.inputs), len(fixture.intermediates)) == (4, 2)


def test_format_2_fixtures_open_whole():
    binary, clip = (
        load_fixture(FORMAT_2 / "golden" / name) for name in ("binary/two", "text/clip")
    )
    scores = np.float32([[3, 1, 2], [0.25, 4, -1]])
    short, words = scores.astype(ml_dtypes.bfloat16), ["one", "two\nlines"]
    binary.assert_matches({"negated": -2 * scores, "short": short, "words": words})
    with pytest.raises(AssertionError, match="top-1"):
        binary.assert_matches({"negated": scores, "short": short, "words": words})
    clip.assert_matches({"negated": np.float32([[-0.5, 1, -0.25, 0]]), "words": b"raw bytes"})
    [graph] = (FORMAT_2 / "golden/text").glob("*.pb")
    assert binary.graph == clip.graph == graph.read_bytes()


@pytest.mark.parametrize("sample", [FORMAT_1, FORMAT_2], ids=lambda sample: sample.name)
@pytest.mark.parametrize(
    "words", [["generate"], ["generate", "--force"], ["check"], ["replay", "golden"]]
)
def test_a_released_manifest_and_its_goldens_stay_up_to_date(persistor, sample, words):
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    statuses = persistor(*words, "--strict").statuses
    assert len(statuses) == len(list(sample.rglob("fixture.json")))
    assert set(statuses.values()) <= {"unchanged", "passed"}
    assert tree("golden") == tree(sample / "golden")
