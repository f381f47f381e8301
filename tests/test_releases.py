import shutil

import ml_dtypes
import numpy as np
import pytest

from persistor import load_fixture
from tests.workspace import ROOT, tree

FORMAT_1 = ROOT / "tests/releases/format1"
FORMAT_2 = ROOT / "tests/releases/format2"
FORMAT_3 = ROOT / "tests/releases/format3"
SAMPLES = [FORMAT_1, FORMAT_2, FORMAT_3]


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


def test_format_3_fixtures_open_whole():
    stream, sizes = (load_fixture(FORMAT_3 / "golden" / name) for name in ("stream", "sizes"))
    totals = np.float32([[[1, 2]], [[11, 22]], [[111, 322]]])
    for run, total in zip(stream.runs, totals, strict=True):
        run.assert_matches({"h_next": total})
    assert stream.state == {"h": "h_next"} and stream.runs[2].inputs["h"].tolist() == [[11, 22]]
    with pytest.raises(AssertionError, match="dB"):
        stream.runs[2].assert_matches({"h_next": totals[1]})
    assert [run.predictions["sign"].tolist() for run in sizes.runs] == [[-1, 1], [1, -1, -1]]
    assert sizes.runs[1].intermediates["negated"].tolist() == [3, -4, -5]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.parametrize("words", [["check"], ["replay", "golden"]])
def test_released_goldens_pass_as_they_are(persistor, sample, words):
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    statuses = persistor(*words, "--strict").statuses
    assert list(statuses.values()) == ["passed"] * len(list(sample.rglob("fixture.json")))
    assert tree("golden") == tree(sample / "golden")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_generate_updates_an_older_record_once_and_keeps_every_other_file(persistor, sample):
    def values(folder):
        return {n: data for n, data in tree(folder).items() if not str(n).endswith("fixture.json")}

    shutil.copytree(sample, ".", dirs_exist_ok=True)
    statuses = set(persistor("generate", "--strict").statuses.values())
    assert statuses == {"unchanged" if sample == FORMAT_3 else "updated"}
    assert values(sample / "golden").items() <= values("golden").items()
    upgraded = tree("golden")
    for words in (["generate"], ["generate", "--force"]):
        assert set(persistor(*words, "--strict").statuses.values()) == {"unchanged"}
    assert tree("golden") == upgraded
