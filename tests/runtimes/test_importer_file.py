"""Reading `importer.yaml` and its list of ops."""

import sys

import pytest

from persistor.errors import UsageError
from persistor.runtimes.registry import find_runtime
from persistor.runtimes.spec import Claims
from tests.workspace import write

START = "name: acme\nfunction: importer.py:run\n"


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_importer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("acme/importer.py", "def run(graph, inputs, outputs): ...")


def read(text, **files):
    for name, content in files.items():
        write(f"acme/{name}.txt", "").write_bytes(content)
    write("acme/importer.yaml", "").write_text(text)
    return find_runtime("acme/importer.yaml")


def test_paths_start_at_the_file(tmp_path):
    keys = "ops: ops.txt\ndtypes: [float32, bool]\nnarrowed: {int64: int32}"
    spec = read(START + keys, ops=b"Add\nConv2D  # not dilated\n")
    assert (spec.name, spec.file) == ("acme", tmp_path / "acme/importer.py")
    assert spec.claims == Claims({"Add", "Conv2D"}, {"float32", "bool"}, {"int64": "int32"})
    command = read(f"name: acme\ncommand: [{sys.executable}, a b.py]").command
    assert (command.words[1:], command.directory) == (("a b.py",), tmp_path / "acme")


def test_importer_may_have_the_name_of_a_built_in_runtime():
    assert not read("name: tfjs\nfunction: importer.py:run").is_built_in


@pytest.mark.parametrize(
    "content",
    [b"Add, Mul", b'"Add";\r\n\r\n"Mul";\r\n', b"Add\rMul", "Add\tMul".encode("utf-16")],
)
def test_list_of_ops_is_read_as_people_save_it(content):
    assert read(START + "ops: ops.txt", ops=content).claims.ops == {"Add", "Mul"}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("function: importer.py:run", "importer.yaml:1: the importer has no name"),
        ("name: acme", "needs exactly one of command, function"),
        ("name: tensorflow\nfunction: importer.py:run", ":1: the importer cannot be called"),
        ("name: a\nfunction: importer.py:rn", ":2: acme/importer.py defines no 'rn'"),
        ("name: a\ncommand: no_such_program x", ":2: .* is not on the PATH"),
        (START + "dtype: [bool]", ":3: unknown key 'dtype' .* Did you mean 'dtypes'"),
        (START + "dtypes: [flaot32]", ":3: dtypes is 'flaot32'. Did you mean 'float32'"),
        (START + "narrowed: {long: int32}", ":3: narrowed is 'long'"),
        (START + "ops: []", ":3: `ops` lists no op"),
        (START + "ops: Add", ":3: acme/Add does not exist.* or a list such as"),
        (START + "ops: ops.txt", "acme/ops.txt:2: 'conv2d' is not an op type"),
        (START + "env: [KEY=s3cret]", ":3: `env` lists only the names"),
    ],
)
def test_mistake_is_reported_with_its_line(text, error):
    with pytest.raises(UsageError, match=error) as raised:
        read(text, ops=b"Add\nconv2d\n")
    assert "s3cret" not in str(raised.value)


def test_narrowed_dtype_is_claimed_only_for_inputs_and_outputs():
    claims = Claims({"ArgMax", "Add"}, {"float32"}, {"int64": "int32"})
    assert claims.lacking([("ArgMax", "float32")], ["float32", "int64"]) == ()
    assert claims.lacking([("Add", "int64"), ("Erf", "float32")], ["bool"]) == (
        *("Erf", "bool", "int64"),
    )
