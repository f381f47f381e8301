from pathlib import Path

import pytest

from persistor.errors import ManifestError
from persistor.manifest.loading import parse_specs

ENTRY = "models:\n  - name: net\n    model: net.h5\n"


def read(targets):
    [spec] = parse_specs(f"{ENTRY}    targets:\n      {targets}\n", Path("models.yaml"))
    return spec


def test_targets_are_left_out_of_the_record():
    [plain] = parse_specs(ENTRY, Path("models.yaml"))
    assert read("lite: net.tflite").describe() == plain.describe()


def test_a_target_knows_the_line_of_each_tensor():
    [target] = read("onnx:\n        model: a.onnx\n        names:\n          y: 'out:0'").targets
    assert (target.model.label, target.names) == ("a.onnx", {"y": "out:0"})
    places = [target.place(), target.place("layout"), target.place("names", "y")]
    assert places == ["models.yaml:5", "models.yaml:5", "models.yaml:8"]


@pytest.mark.parametrize(
    ("targets", "fault"),
    [
        ("- a.tflite", "each target needs a name"),
        ("model: a.tflite", "`model` belongs under a target's name"),
        ("a:", "target 'a' has no `model`"),
        ("a: {runtime: litert}", "target 'a' has no `model`"),
        ("a: [x]", "target 'a' must be a mapping"),
        ("a: {model: m, name: {x: y}}", "unknown key 'name' in target 'a'. Did you mean 'names'?"),
        ("a: {model: m, layout: nchw}", "layout is 'nchw'. It can be channels_last, channels_f"),
        ("a: {model: m, layout: {x: first}}", "layout is 'first'"),
        ("a: {model: m, names: [x]}", "names must be a mapping"),
        ("a: {model: m, names: {x: }}", "the name for 'x' must be text"),
        ("a: {model: m, names: {x: a, 'x:0': b}}", "'x:0' is already listed"),
        ("a: {model: m, outputs: []}", "`outputs` is empty"),
        ("a: {model: m, tolerance: {atol: -1}}", "atol is -1"),
        ("a: {model: m, runtime: onnx}", "Did you mean 'onnxruntime'?"),
        ("a: {runtime: run.py}", "Write it as file.py:name"),
        ("a: {runtime: 'cmd: '}", "`runtime` has no command"),
        ("a: {runtime: 'cmd:run \"x'}", "cannot parse the command"),
        (
            "a: {model: m, runtime: openvino, signature: s}",
            "`signature` applies only to a SavedModel",
        ),
    ],
)
def test_a_wrong_target_is_refused_at_its_line(targets, fault):
    with pytest.raises(ManifestError) as raised:
        read(targets)
    assert str(raised.value).startswith("models.yaml:5: ")
    assert fault in str(raised.value)
