import glob
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

from persistor.errors import InputError, ManifestError
from persistor.manifest import input_rules
from persistor.manifest.loading import read_manifest


@pytest.fixture
def expand(tmp_path):
    base = tmp_path / "run[1]"

    def run(keys, *files):
        for file in files:
            (base / file).parent.mkdir(parents=True, exist_ok=True)
            (base / file).touch()
        text = f"models:\n  - {{name: e, model: m.pb, {keys}}}\n"
        base.mkdir(exist_ok=True)
        (base / "models.yaml").write_text(text)
        return read_manifest(base / "models.yaml").members

    return run


def rules(specs):
    return {spec.name: spec.describe()["inputs"] for spec in specs}


def test_a_files_ending_decides_its_kind_and_litter_is_passed_over(expand):
    files = ["a.JPG", "b.wav", "c.npy", "d", ".DS_Store", "Thumbs.db", "sub/e.npy"]
    assert rules(expand("inputs: {x: {each: in/*}}", *(f"in/{file}" for file in files))) == {
        "e/a": {"x": {"image": ["in/a.JPG"], "preprocess": {}}},
        "e/b": {"x": {"audio": ["in/b.wav"]}},
        "e/c": {"x": {"file": "in/c.npy"}},
        "e/d": {"x": {"file": "in/d"}},
    }


def test_inputs_are_paired_by_stem_and_options_reach_each(expand):
    keys = r"inputs: {x: {each: '.\in\**\*.snd', samples: 4}, m: {each: ['m/*', m/a.npz], key: k}}"
    found = rules(expand(keys, "in/a.snd", "in/deep/b.snd", "m/a.npz", "m/b.npz"))
    assert list(found) == ["e/a", "e/b"]
    assert found["e/b"] == {
        "m": {"file": "m/b.npz", "key": "k"},
        "x": {"audio": ["in/deep/b.snd"], "samples": 4},
    }


def test_files_of_one_name_in_several_folders_are_named_after_their_folders(expand, tmp_path):
    for file in ("cat/1.npy", "cat/2.npy", "dog/small/1.npy"):
        (path := tmp_path / "in" / file).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    specs = expand(f"inputs: {{x: {{each: '{tmp_path}/in/**/*.npy'}}}}")
    assert [spec.case for spec in specs] == ["cat_1", "cat_2", "dog_small_1"]
    assert specs[2].inputs["x"].file.path == path


def test_a_record_holds_no_absolute_path_and_one_spelling_of_an_accent(expand, tmp_path):
    Path(tmp_path, "cafe\u0301.npy").touch()
    [spec] = expand(f"inputs: {{x: {{each: '{tmp_path}/*.npy'}}}}")
    assert spec.case == "caf\xe9"
    assert str(tmp_path) not in str(spec.describe())


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["in/a.png", "in/a.jpg"], "have the same stem, so both would be the case 'a'."),
        (["in/Cat.png", "in/cat.jpg"], "on macOS and Windows"),
        (["in/caf\xe9.png", "in/cafe\u0301.jpg"], "same stem"),
        (["in/dtypes.png"], "is reserved for a fixture's own files"),
        (["in/a\nb.png"], "contains a control character"),
        (["in/\udcff.png"], "not text in this locale's encoding"),
        (["in/ .png"], "has an empty part"),
        (["in/a\\b.png"], "contains a slash"),
        (["in/README"], "matches no file"),
    ],
)
def test_files_that_cannot_be_cases_are_the_entrys_fault(expand, files, words):
    [entry] = expand("inputs: {x: {each: in/*.*}}", *files)
    assert (entry.name, entry.place.endswith("models.yaml:2")) == ("e", True)
    assert words in str(entry.error)


def test_a_stem_that_one_input_lacks_is_a_fault(expand):
    [entry] = expand("inputs: {x: {each: x/*}, m: {each: m/*}}", "x/a.png", "x/b.png", "m/a.png")
    assert "input 'm' has no file for b" in str(entry.error)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("cases: [a, b]", "cases must be a mapping"),
        ("cases: {}", "`cases` is empty"),
        ("cases: {a: 3}", "case 'a' must be a mapping"),
        ("cases: {a/b: {}}", "contains a slash"),
        ("cases: {'..': {}}", "would leave the golden folder"),
        ("cases: {a: {}, A: {}}", "would share a folder"),
        ("cases: {a: {inputs: {x: {value: 1}}}}", "must list its inputs directly"),
        ("cases: {a: {x: {value: 1}, 'x:0': {value: 2}}}", "already listed"),
        ("cases: {a: {x: {each: '*.png'}}}", "cannot be used with `cases`"),
        ("inputs: {x: {each: []}}", "each is an empty list"),
        ("inputs: {x: {each: {a: 1}}}", "each must be text"),
        ("inputs: {x: {each: a, image: b}}", "exactly one of"),
        ("inputs: {x: {each: a, size: 3, rate: 8000}}", "`rate` cannot be used with `size`"),
        ("inputs: {x: {audio: a.wav, samples: 0}}", "samples must be a whole number, 1 or more"),
        ("storage: binnary", "Did you mean 'binary'"),
    ],
)
def test_wrong_values_are_refused_at_their_line(expand, keys, words):
    with pytest.raises(ManifestError, match=r"models\.yaml:2") as refusal:
        expand(keys)
    assert words in str(refusal.value)


@pytest.mark.parametrize("pattern", ["in/*.jpg", "in/*.JPEG", "in/img_*.jpg", "'**/IMG*.jpg'"])
def test_a_glob_ignores_case_and_takes_both_endings_of_a_format(expand, pattern):
    files = ["in/IMG_1.JPG", "in/img_2.jpg", "in/Img_3.jpeg", "in/IMG_4.png"]
    found = rules(expand(f"inputs: {{x: {{each: {pattern}}}}}", *files))
    assert [rule["x"]["image"] for rule in found.values()] == [[file] for file in sorted(files[:3])]


def test_folders_below_a_wildcard_match_in_any_case(expand):
    found = expand("inputs: {x: {each: in/*/clips/*.npy}}", "in/1/Clips/a.npy", "in/2/clips/b.npy")
    assert [spec.case for spec in found] == ["a", "b"]


def test_links_are_followed_but_give_no_file_twice(expand, tmp_path):
    base = tmp_path / "run[1]"
    (base / "in/v2").mkdir(parents=True)
    links = {"latest": "v2", "v2/up": "..", "self": ".", "top": "..", "more": "../out", "o": "o"}
    for link, target in links.items():
        (base / "in" / link).symlink_to(target)
    found = expand("inputs: {x: {each: 'in/**/*.npy'}}", "in/v2/a.npy", "out/b.npy", "other.npy")
    assert rules(found) == {
        "e/a": {"x": {"file": "in/v2/a.npy"}},
        "e/b": {"x": {"file": "in/more/b.npy"}},
    }


@pytest.mark.parametrize(
    ("limit", "words"), [("MAX_FILES", "2 files"), ("MAX_FOLDERS", "2 folders")]
)
def test_the_search_stops_at_a_limit(expand, monkeypatch, limit, words):
    monkeypatch.setattr(input_rules, limit, 2)
    read, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: read.append(path) or scandir(path))
    [entry] = expand("inputs: {x: {each: 'in/**/*.npy'}}", *(f"in/{n}/{n}.npy" for n in range(50)))
    assert f"over {words}" in str(entry.error)
    assert len(set(read)) < 10


def test_the_clips_of_one_each_must_have_one_sample_rate(expand, tmp_path):
    for name, rate in {"a": 16000, "b": 16000, "c": 8000}.items():
        wavfile.write(tmp_path / f"{name}.wav", rate, np.zeros(8, np.int16))
    [entry] = expand("inputs: {x: {each: ../*.wav}}")
    assert re.search("a.wav has 16000 Hz and .*c.wav has 8000 Hz", str(entry.error))
    assert [spec.case for spec in expand("inputs: {x: {each: '../[ab].wav'}}")] == ["a", "b"]


@pytest.mark.parametrize(
    ("first", "second", "is_allowed"),
    [("", "", False), (", rate: 16000", "", False), (", rate: 16000", ", rate: 8000", True)],
)
def test_cases_differ_in_sample_rate_only_if_all_say_so(
    expand, tmp_path, first, second, is_allowed
):
    for rate in (16000, 8000):
        wavfile.write(tmp_path / f"{rate}.wav", rate, np.zeros(8, np.int16))
    members = expand(
        f"inputs: {{x: {{audio: ../16000.wav{first}}}}}, "
        f"cases: {{a: , b: {{'x:0': {{audio: ../8000.wav{second}}}}}}}"
    )
    if is_allowed:
        assert [spec.case for spec in members] == ["a", "b"]
    else:
        assert re.search("input 'x'.*8000 Hz.*`rate`", str(members[0].error))


PARTS = st.sampled_from(["*", "**", "a", "?", "[ab]*", "[!A-Z]*", "*.npy", ".h*"])


@given(st.lists(PARTS, min_size=1, max_size=3).filter(lambda parts: parts[0] != "a"))
def test_on_lower_case_names_a_glob_matches_what_pythons_does(tmp_path_factory, parts):
    base, pattern = tmp_path_factory.mktemp("each"), "/".join(parts)
    for file in ("x.npy", "a/y.npy", "a/a/z", "b/a/w.npy", ".h/v.npy", "b/.hidden"):
        (base / file).parent.mkdir(parents=True, exist_ok=True)
        (base / file).touch()
    matches = glob.glob(pattern, root_dir=base, recursive=True)  # noqa: PTH207
    expected = {path for path in matches if (base / path).is_file() and not path.endswith("/")}
    try:
        found = {file.label for file in input_rules.EachInput(base, (pattern,)).files()}
    except InputError:
        found = set()
    assert found == expected
