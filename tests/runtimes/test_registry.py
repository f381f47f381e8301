import subprocess
import sys

import numpy as np
import pytest

from persistor.runtimes.interface import ModelFile
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.registry import find_runtime, find_runtimes, load_runtime


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        ("onnx", "Did you mean 'onnxruntime'?"),
        ("mine.py", "file.py:function"),
        ("min.py:run", "Did you mean 'mine.py'?"),
        ("mine.py:rum", "mine.py defines no 'rum'. Did you mean 'run'?"),
        ("broken.py:run", "broken.py:2: "),
        ("litert", 'pip install ".[litert]"'),
    ],
)
def test_wrong_runtime_exits_2_before_any_work(persistor, tmp_path, monkeypatch, runtime, words):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    (tmp_path / "mine.py").write_text("def run(graph, inputs, outputs): ...")
    (tmp_path / "broken.py").write_text("\ndef run(:")
    outcome = persistor("replay", ".", "--runtime", runtime)
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


def test_commas_separate_runtimes_but_not_a_files_name(tmp_path):
    (tmp_path / "a,b.py").write_text("run = print")
    own = f"{tmp_path}/a,b.py:run"
    found = find_runtimes(["litert, openvino", own, "litert"])
    assert [spec.name for spec in found] == ["litert", "openvino", "a,b.py:run"]


def test_entry_point_is_a_runtime(tmp_path, monkeypatch):
    (tmp_path / "acme_importer.py").write_text(
        "class Acme:\n def run(self, _, fed, __): return fed"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[persistor.runtimes]\nacme = acme_importer:Acme\n")
    monkeypatch.syspath_prepend(tmp_path)
    with load_runtime(find_runtime("acme")).open(ModelFile()) as session:
        assert session.run({"x": np.int32(7)}) == {"x": 7}


def test_protocol_loads_nothing_heavy():
    code = "import sys, persistor.runtimes; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_own_runtime_may_lead_a_list(tmp_path):
    (tmp_path / "mine.py").write_text("run = print")
    assert len(find_runtimes([f"{tmp_path}/mine.py:run,litert"])) == 2


def test_a_python_runtime_is_named_without_its_absolute_path(tmp_path, monkeypatch):
    files = [tmp_path / folder / "mine.py" for folder in ("here/my tools", "one", "two")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("run = print")
    monkeypatch.chdir(tmp_path / "here")
    inside, outside, other = (f"{file}:run" for file in files)
    names = [spec.name for spec in find_runtimes([inside, outside])]
    assert names == ["my tools/mine.py:run", "mine.py:run"]
    assert [runtime_name(inside), runtime_name(outside)] == names  # As in an old known failure.
    assert len({spec.name for spec in find_runtimes([outside, other])}) == 2
