"""The recipes of docs/development.md, in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.doc_blocks import blocks, save_if_a_file
from tests.workspace import ROOT

BUILDER = """
import tensorflow as tf

def build(op):
    return tf.function(lambda x: getattr(tf, op)(x)).get_concrete_function(tf.TensorSpec([8]))
"""
MANIFEST = """
models:
  - &entry {name: plain, builder: "ops.py:build", args: {op: tanh}}
  - {<<: *entry, name: wide, outputs: {output: {compare: distance, radius: 0.01}}}
  - {<<: *entry, name: narrow, outputs: {output: {compare: distance, radius: 1e-7}}}
  - {<<: *entry, name: sine, args: {op: sin}}
"""


def results(*words):
    command = [sys.executable, "-m", "persistor", *words, "-j", "1", "--json", "-"]
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return {result["name"]: result for result in json.loads(done.stdout)["results"]}


def test_a_runtime_and_a_comparison_take_one_new_file_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "persistor", "persistor")
    added = [save_if_a_file(text) for _, text in blocks("development.md")]
    assert [path.parent.name for path in added] == ["runtimes", "kinds"]
    assert not any((ROOT / path).exists() for path in added)
    registry = Path("persistor/runtimes/registry.py")
    table = "\n_BUILT_IN = {\n"
    registry.write_text(registry.read_text().replace(table, f'{table}"half": _BuiltIn(),'))
    Path("ops.py").write_text(BUILDER)
    Path("models.yaml").write_text(MANIFEST)
    assert [result["status"] for result in results("generate").values()] == ["created"] * 4

    replayed = results("replay", "golden", "--runtime", "half")
    assert {name: result["status"] for name, result in replayed.items()} == {
        "plain": "failed",
        "wide": "passed",
        "narrow": "failed",
        "sine": "unsupported",
    }
    assert "position agrees on" in replayed["narrow"]["message"]
    assert replayed["sine"]["unsupported_ops"] == ["Sin"]
