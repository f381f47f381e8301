from pathlib import Path

import pytest

from persistor.errors import ManifestError
from persistor.manifest.cases import cases_of
from persistor.manifest.description import describe_recipe
from persistor.manifest.loading import parse_manifest


@pytest.fixture
def expand(tmp_path):
    base = tmp_path / "run[1]"

    def run(keys, *files):
        for file in files:
            (base / file).parent.mkdir(parents=True, exist_ok=True)
            (base / file).touch()
        text = f"models:\n  - {{name: e, model: m.pb, {keys}}}\n"
        [entry] = parse_manifest(text, base / "models.yaml")
        return cases_of(entry)

    return run


def rules(recipes):
    return {recipe.name: describe_recipe(recipe)["inputs"] for recipe in recipes}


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


def test_a_record_holds_no_absolute_path_and_one_spelling_of_an_accent(expand, tmp_path):
    Path(tmp_path, "cafe\u0301.npy").touch()
    [recipe] = expand(f"inputs: {{x: {{each: '{tmp_path}/*.npy'}}}}")
    assert recipe.case == "caf\xe9"
    assert str(tmp_path) not in str(describe_recipe(recipe))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["in/a.png", "in/a.jpg"], "have the same stem, so both would be the case 'a'."),
        (["in/Cat.png", "in/cat.jpg"], "on macOS and Windows"),
        (["in/caf\xe9.png", "in/cafe\u0301.jpg"], "same stem"),
        (["in/dtypes.png"], "is spelt like a fixture's own file"),
        (["in/a\nb.png"], "holds a control character"),
        (["in/\udcff.png"], "not text in this locale's encoding"),
        (["in/ .png"], "has an empty part"),
        (["in/a\\b.png"], "holds a slash"),
        (["in/README"], "matches no file"),
    ],
)
def test_files_that_cannot_be_cases_are_the_entrys_fault(expand, files, words):
    [entry] = expand("inputs: {x: {each: in/*.*}}", *files)
    assert (entry.name, entry.case) == ("e", None)
    assert words in entry.fault


def test_a_stem_that_one_input_lacks_is_a_fault(expand):
    [entry] = expand("inputs: {x: {each: x/*}, m: {each: m/*}}", "x/a.png", "x/b.png", "m/a.png")
    assert "input 'm' has no file for b" in entry.fault


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("cases: [a, b]", "cases must be a mapping"),
        ("cases: {}", "cases is empty"),
        ("cases: {a: 3}", "case 'a' must be a mapping"),
        ("cases: {a/b: {}}", "holds a slash"),
        ("cases: {'..': {}}", "would leave the golden folder"),
        ("cases: {a: {}, A: {}}", "would share a folder"),
        ("cases: {a: {inputs: {x: {value: 1}}}}", "lists its inputs directly"),
        ("cases: {a: {x: {value: 1}, 'x:0': {value: 2}}}", "already listed"),
        ("cases: {a: {x: {each: '*.png'}}}", "does not go with `cases`"),
        ("inputs: {x: {each: []}}", "each is an empty list"),
        ("inputs: {x: {each: {a: 1}}}", "each must be text"),
        ("inputs: {x: {each: a, image: b}}", "exactly one of"),
        ("inputs: {x: {each: a, size: 3, rate: 8000}}", "`rate` does not go with `size`"),
        ("inputs: {x: {audio: a.wav, samples: 0}}", "samples must be a whole number, 1 or more"),
        ("storage: binnary", "Did you mean 'binary'"),
    ],
)
def test_wrong_values_are_refused_at_their_line(expand, keys, words):
    with pytest.raises(ManifestError, match=r"models\.yaml:2") as refusal:
        expand(keys)
    assert words in str(refusal.value)
