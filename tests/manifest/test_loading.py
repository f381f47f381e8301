import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.compare import Tolerance
from persistor.errors import ManifestError, UsageError
from persistor.manifest.input_rules import parse_preprocess
from persistor.manifest.loading import Manifest, parse_specs, read_manifest
from persistor.manifest.spec import upgraded_description

CLEAN = """\
defaults:
  tolerance: {rtol: 1e-3}
models:
  - name: café
    model: models/a.pb
    tolerance: {atol: 1e-7}
    inputs:
      graph/x:0: {image: photos/cat.png, preprocess: deeplab}
    outputs:
      y:0: {rtol: 0.5}
      z:
"""


def parse(text):
    return parse_specs(text, Path("models.yaml"))


def entry(text):
    return parse(f"models:\n  - {{{text}}}\n")


def test_the_nearest_tolerance_wins():
    [spec] = parse(CLEAN)
    assert spec.tolerances({})("y") == Tolerance(0.5, 1e-7)
    assert spec.tolerances({})("z") == Tolerance(1e-3, 1e-7)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("models/a", ".\\models\\a").replace("photos/", "photos\\").encode(),
        f"---\n{CLEAN}...\n".encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "cp1252", "crlf", "backslashes", "markers"],
)
def test_a_manifest_as_people_save_it_means_the_same(tmp_path, data):
    (tmp_path / "clean.yaml").write_text(CLEAN, "utf-8")
    (tmp_path / "saved.yaml").write_bytes(data)
    [clean], [saved] = (
        read_manifest(tmp_path / "clean.yaml").specs,
        read_manifest(tmp_path / "saved.yaml").specs,
    )
    assert saved.describe() == clean.describe()
    assert (saved.model.path, saved.tolerance) == (tmp_path / "models/a.pb", clean.tolerance)


def test_utf_16_without_a_mark_is_named(tmp_path):
    (tmp_path / "m.yaml").write_bytes(CLEAN.encode("utf-16-le"))
    with pytest.raises(ManifestError, match=r"m.yaml is UTF-16 without a byte order mark"):
        read_manifest(tmp_path / "m.yaml")


@pytest.mark.parametrize("name", ["1.10", "no", "010", "1e3", "2024-01-01", "null", "a b/c"])
def test_a_name_is_text_as_typed(name):
    assert entry(f"name: {name}, model: a.pb")[0].name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "outputs:",
            "ouputs:",
            "models.yaml:9: unknown key 'ouputs' in an entry. Did you mean 'outputs'?",
        ),
        ("deeplab", "deeplap", "models.yaml:8: preprocess is 'deeplap'. Did you mean 'deeplab'?"),
        (
            "    inputs:",
            "    model: b.pb\n    inputs:",
            "models.yaml:7: duplicate key 'model', first on line 5",
        ),
        ("      z:", "      y:", "models.yaml:11: 'y' is already listed on line 10"),
        (
            "rtol: 0.5",
            "rtol: 0,5",
            "models.yaml:10: unknown key '5' in output 'y:0'. Write a decimal point",
        ),
        ("rtol: 0.5", "rtol: -1", "models.yaml:10: rtol is -1.0"),
        ("rtol: 0.5", "mismatch: 5", "write 0.01 for 1%"),
        ("    model", "\tmodel", "models.yaml:5: not valid YAML"),
        ("defaults:\n", "defaults:\xa0\n", "Line 1 has a no-break space"),
        ("defaults:", "```yaml\ndefaults:", "Remove the ``` lines"),
        ("café", "../up", "models.yaml:4: the name '../up' would leave the golden folder"),
        ("café", "/tmp/x", "would leave the golden folder"),
        ("café", "..\\up", "would leave the golden folder"),
        ("models/a.pb", '"models\\new.pb"', "Put a path with backslashes in single quotes"),
        ("models/a.pb", "!!python/object/apply:os.getcwd []", "models.yaml:5: the YAML tag"),
        ("models/a.pb", "{url: 'file:///a.pb'}", "must start with https://"),
        ("models/a.pb", "{url: 'https://example.com/a', md5: 12}", "32 hexadecimal digits"),
        (
            "    model: models/a.pb\n",
            "",
            "models.yaml:4: an entry needs exactly one of model, builder",
        ),
        ("preprocess: deeplab", "shape: [1]", "`shape` cannot be used with `image`"),
    ],
)
def test_a_fault_is_given_with_its_line_and_remedy(old, new, message):
    with pytest.raises(ManifestError) as caught:
        parse(CLEAN.replace(old, new))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("second", "message"),
    [("a/b", "duplicate name"), ("A/B", "duplicate name"), ("a/b/c", "nested"), ("a", "nested")],
)
def test_names_that_share_a_folder_are_refused(second, message):
    with pytest.raises(ManifestError, match=message):
        parse(f"models:\n- {{name: a/b, model: m.pb}}\n- {{name: {second}, model: m.pb}}")


def test_a_matrix_gives_every_combination_with_typed_arguments():
    specs = entry(
        "name: 'c/{p}_{s}', builder: b.py:f, args: {k: 3}, matrix: {p: [no, 1.10], s: [[1, 2]]}"
    )
    assert {spec.name: spec.model.arguments for spec in specs} == {
        "c/no_1x2": {"p": "no", "s": [1, 2], "k": 3},
        "c/1.10_1x2": {"p": 1.1, "s": [1, 2], "k": 3},
    }


def test_a_matrix_fills_paths_and_shapes():
    inputs = "inputs: {x: {random: normal, shape: [1, '{n}']}}"
    [spec] = entry("name: 'm{n}', model: 'm{n}.pb', matrix: {n: [2]}, " + inputs)
    assert (spec.model.label, spec.inputs["x"].shape) == ("m2.pb", (1, 2))


def test_a_matrix_key_missing_from_the_name_is_explained():
    with pytest.raises(ManifestError, match="Put each {key} of the matrix in the name"):
        entry("name: c, builder: b.py:f, matrix: {p: [1, 2]}")


def test_anchors_and_merges_work():
    first, second = parse("models:\n- &a {name: a, model: m.pb, seed: 4}\n- {<<: *a, name: b}")
    assert (second.name, second.seed, second.model) == ("b", 4, first.model)


BOMB = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
WIDE = ", ".join(f"k{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "once its aliases are expanded"),
        ("models: " + "[" * 70 + "]" * 70, "deeper than 64"),
        ("models: " + "[" * 100_000, "nesting"),
        ("models: &a [*a]", "no anchor &a"),
        (f"models: [{{name: a, builder: b.py:f, matrix: {{{WIDE}}}}}]", "the limit is 100,000"),
    ],
    ids=["aliases", "depth", "unclosed", "cycle", "matrix"],
)
def test_limits_are_refused(text, message):
    with pytest.raises(ManifestError, match=message):
        parse(text)


def test_an_oversized_manifest_is_refused(tmp_path):
    with (tmp_path / "m.yaml").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(ManifestError, match="over 32 MiB"):
        read_manifest(tmp_path / "m.yaml")


def test_an_absolute_path_is_not_recorded():
    assert entry("name: a, model: /somewhere/m.pb")[0].describe()["model"] == "m.pb"


def test_names_globs_and_folders_select_entries():
    specs = entry("name: '{a}', model: m.pb, matrix: {a: [conv/x, conv/y, 'p[1]', p1]}")
    manifest = Manifest(specs)
    assert manifest.select(["conv", "p[1]"]).names == ["conv/x", "conv/y", "p[1]"]
    assert manifest.select(["*y"]).names == ["conv/y"]
    with pytest.raises(UsageError, match="'conv/z' matches no entry. Did you mean"):
        manifest.select(["conv", "conv/z"])


@given(st.text(st.characters(codec="utf-8"), max_size=12) | st.text("./\\a:", max_size=6))
def test_any_name_is_refused_or_stays_in_the_golden_folder(name):
    try:
        [spec] = entry(f"name: {json.dumps(name, ensure_ascii=False)}, model: m.pb")
    except ManifestError:
        return
    root = Path("/golden")
    assert root in (root / spec.name).resolve().parents


KEYS = st.sampled_from(
    ["name", "model", "builder", "inputs", "outputs", "matrix", "tolerance", "rtol", "image",
     "seed", "random", "shape", "value", "preprocess", "size", "url", "args", "custom_objects",
     "depends"]
)  # fmt: skip
VALUES = st.recursive(
    st.sampled_from(["a", "b.py:f", "{name}", "uniform", "", 1, -1, 0.5, 1e400, None, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_entry_is_read_or_refused_with_a_line(keys):
    try:
        specs = parse(json.dumps({"models": [{"name": "a", "model": "m.pb", **keys}]}))
    except ManifestError as error:
        assert str(error).startswith("models.yaml:1: ")
    else:
        assert json.dumps([spec.describe() for spec in specs], allow_nan=False)


def test_a_matrix_fills_in_the_names_of_tensors_too():
    text = "name: '{k}', model: m.pb, matrix: {k: [a, b]}, outputs: {'{k}/y': {atol: 1}}"
    assert [list(spec.outputs) for spec in entry(text)] == [["a/y"], ["b/y"]]
    with pytest.raises(ManifestError, match="makes the key 'a/y' twice"):
        entry(text.replace("outputs: {", "outputs: {a/y: {}, "))


def test_aliases_of_one_long_text_count_towards_the_limit():
    value = f"[&t {'x' * 100_000}{', *t' * 3000}]"
    with pytest.raises(ManifestError, match="once its aliases are expanded"):
        entry(f"name: a, model: m.pb, inputs: {{x: {{value: {value}}}}}")


def test_folders_that_differ_only_in_case_are_refused():
    with pytest.raises(ManifestError, match="'nets' and 'Nets' .* one folder on macOS"):
        parse("models:\n- {name: Nets/a, model: m.pb}\n- {name: nets/b, model: m.pb}")


URL = "https://example.com/m.pb?token=S3CRET"


def test_a_token_is_used_but_never_described():
    [spec] = entry(f"name: a, model: '{URL}'")
    assert (spec.model.url, "S3CRET" in repr(spec)) == (URL, False)
    assert spec.describe()["model"] == {"url": "https://example.com/m.pb"}
    assert upgraded_description(spec.describe() | {"model": {"url": URL}}) == spec.describe()


@pytest.mark.parametrize(
    "keys",
    [
        f"model: {{url:{URL}}}",
        f"model: \u201c{URL}\u201d",
        f"builder: '{URL}'",
        f"model: m.pb, seed: '{URL}'",
        f"model: m.pb, inputs: '{URL}'",
        "model: 'https://me:S3CRET@example.com/m.pb'",
        "model: 'https://me:S3CRET@exam\u2100ple.com/m.pb'",
        "model: m.pb, targets: {t: {runtime: 'TOKEN=S3CRET python run.py'}}",
    ],
)
def test_an_error_quotes_no_secret(keys):
    with pytest.raises(ManifestError) as caught:
        entry(f"name: a, {keys}")
    assert "S3CRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("written", "colour"), [("white", (255,) * 3), ("128", (128,) * 3), ("[1, 2, 3]", (1, 2, 3))]
)
def test_a_background_is_a_name_a_grey_level_or_a_colour(written, colour):
    assert parse_preprocess(f"{{background: {written}}}").background == colour


@pytest.mark.parametrize("written", ["red", "256", "0.5", "[1, 2]", "[]", "true"])
def test_a_wrong_background_is_refused(written):
    with pytest.raises(ManifestError, match="`background` must be white, black"):
        parse_preprocess(f"{{background: {written}}}")
