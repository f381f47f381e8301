from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from persistor import PersistorError
from persistor.compare import Tolerance, ToleranceOverride
from persistor.manifest.editing import (
    Calibrated,
    flow,
    with_entry,
    write_threshold,
    write_tolerances,
)
from persistor.manifest.loading import parse_specs, read_manifest
from persistor.manifest.nodes import parse_value

NEW = {"name": "new", "model": "my model.pb", "inputs": {"x:1": {"value": False}}}


def calibrated(atol, dtype="f4"):
    return {"y": Calibrated(ToleranceOverride(0.0, atol), np.dtype(dtype))}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        "models:\n",
        "models: []  # none yet\n",
        "models: null\ndefaults: {seed: 1}\n",
        "defaults: {seed: 1}\n",
        "models:\n- name: é😀  # first\n  model: a.pb",
        "models:\r\n    -   name: a\r\n        model: a.pb  # end\r\n\r\ndefaults: {seed: 1}\r\n",
        "models:\n  - name: a\n    model: >-\n      a.pb\ndefaults: {seed: 1}\n",
        "models: [{name: a, model: a.pb},]\n",
        '{"models": []}',
    ],
)
def test_an_entry_is_appended_and_all_else_stays(text):
    edited = with_entry(text, NEW, "m.yaml")
    before = yaml.safe_load(text) or {}
    assert yaml.safe_load(edited) == before | {"models": [*(before.get("models") or []), NEW]}
    assert all(
        comment in edited for comment in ("# only", "# none", "# first", "# end") if comment in text
    )
    assert edited.count("\r") == (edited.count("\n") if "\r" in text else 0)
    assert parse_specs(edited, Path("m.yaml"))[-1].name == "new"


@given(
    st.text(st.characters(exclude_categories=["C", "Zl", "Zp"]))
    | st.floats(-1e30, 1e30)
    | st.booleans()
)
def test_a_written_value_reads_back(value):
    assert parse_value(flow([value])) == [value]


@pytest.mark.parametrize(
    "entry",
    [
        "- name: a  # keep\n  model: a.pb\n",
        "- name: a\n  outputs: [y]  # keep\n  model: a.pb\n",
        "- name: a\n  model: a.pb\n  outputs:\n    # keep\n    - y\n",
        "- name: a\n  outputs:\n    y:  # keep\n  model: a.pb\n",
        "- {name: a, model: a.pb}  # keep\n",
        "- {name: a, outputs: {y: {atol: 1}}, model: a.pb}  # keep\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tolerances_are_written_with_comments_and_encoding_kept(tmp_path, entry, encoding):
    path = tmp_path / "m.yaml"
    path.write_text(f"# café\nmodels:\n{entry}- {{name: b, model: b.pb}}\n", encoding)
    assert write_tolerances(path, {"a": calibrated(2e-6)}) == (1, [])
    first, second = read_manifest(path).specs
    assert (first.tolerances({})("y"), second.outputs) == (Tolerance(0, 2e-6), None)
    assert "# keep" in path.read_text(encoding)


def test_a_matrix_gets_its_widest_tolerance_unless_its_dtypes_differ(tmp_path):
    path = tmp_path / "m.yaml"
    path.write_text("models:\n- name: m{n}\n  model: a.pb\n  matrix: {n: [1, 2]}\n")
    count, [refusal] = write_tolerances(path, {"m1": calibrated(1e-6), "m2": calibrated(0.1, "f2")})
    assert (count, "least precise dtype" in refusal) == (0, True)
    write_tolerances(path, {"m1": calibrated(1e-6), "m2": calibrated(3e-6)})
    assert [spec.tolerances({})("y").atol for spec in read_manifest(path).specs] == [3e-6, 3e-6]


def test_an_edit_that_would_change_another_entry_is_not_saved(tmp_path):
    text = "models:\n- &a {name: a, model: a.pb}\n- {<<: *a, name: b}\n"
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(PersistorError, match="nothing was written"):
        write_tolerances(tmp_path / "m.yaml", {"a": calibrated(1e-6)})
    assert (tmp_path / "m.yaml").read_text() == text


@pytest.mark.parametrize(
    "target",
    [
        "a.tflite  # kept",
        "{model: a.tflite, tolerance: {atol: 1}}  # kept",
        "\n        model: 'a.tflite'  # kept\n        tolerance:\n          atol: 1",
    ],
)
def test_a_threshold_is_written_under_its_target_alone(tmp_path, target):
    path = tmp_path / "models.yaml"
    path.write_text(
        f"models:\n  - name: m\n    model: m.pb\n    targets:\n      a: {target}\n      b: b.onnx\n"
    )
    write_threshold(path, "m", "a", {"tolerance": {"snr": 15}})
    a, b = parse_specs(path.read_text(), path)[0].targets
    assert (a.model.label, a.tolerance.given(), b.tolerance.given()) == (
        "a.tflite",
        {"snr": 15},
        {},
    )
    assert "# kept" in path.read_text()


def test_a_threshold_is_not_written_under_a_target_that_is_shared(tmp_path):
    path = tmp_path / "models.yaml"
    text = "models:\n- {name: m, model: m.pb, targets: {a: &both {model: a.onnx}, b: *both}}\n"
    path.write_text(text)
    for name in "ab":
        with pytest.raises(PersistorError, match="Paste it by hand"):
            write_threshold(path, "m", name, {"tolerance": {"snr": 15}})
    assert path.read_text() == text
