import os
import shutil
import sys
from pathlib import Path

import numpy as np

from persistor.manifest.loading import parse_entries
from tests.doc_blocks import blocks, save_if_a_file
from tests.docs import test_guides
from tests.workspace import ROOT, WEIGHTS, manifest, save_dense


def test_the_guide_works_as_written(persistor, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(ROOT / "scripts/models/digits.keras", ".")
    test_guides.test_the_page_works_as_written(persistor, "guides/sign-off-a-conversion.md", 8)


def test_the_references_examples_work(persistor):
    (_, text), (_, function) = blocks("reference/targets.md")
    [entry] = parse_entries(text, Path("models.yaml"))
    assert [target.name for target in entry.shared.targets] == ["float", "int8", "onnx", "torch"]
    save_if_a_file(function)
    save_dense()
    np.save("weights.npy", WEIGHTS)
    target = "{model: weights.npy, runtime: shipped.py:run}"
    manifest(f"name: dense, model: dense.pb, outputs: [y], targets: {{own: {target}}}")
    persistor("generate")
    assert persistor("check", "--target", "own").statuses == {"dense": "passed"}
