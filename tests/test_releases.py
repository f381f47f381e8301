import shutil

import numpy as np
import pytest

from persistor import load_fixture
from tests.workspace import ROOT, tree

SAMPLE = ROOT / "tests/releases/format1"


def test_a_format_1_fixture_opens_whole():
    fixture = load_fixture(SAMPLE / "golden/all/2")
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


@pytest.mark.parametrize(
    "words", [["generate"], ["generate", "--force"], ["check"], ["replay", "golden"]]
)
def test_a_format_1_manifest_and_its_goldens_stay_up_to_date(persistor, words):
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    assert persistor(*words, "--strict").statuses["all/2"] in ("unchanged", "passed")
    assert tree("golden") == tree(SAMPLE / "golden")
