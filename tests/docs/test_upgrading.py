"""The upgrade in docs/guides/guard-a-model.md, from the floor's TensorFlow to this one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workspace import ROOT

FLOOR = Path(os.environ.get("PERSISTOR_FLOOR_VENV", ROOT / ".venv-floor")).resolve()
SAVE = """
import keras
keras.utils.set_random_seed(0)
layers = [keras.layers.Conv1D(4, 3), keras.layers.LSTM(5), keras.layers.Dense(3)]
keras.Sequential([keras.Input((8, 2)), *layers]).save("model.keras")
"""


def test_a_golden_recorded_on_the_oldest_tensorflow_is_checked_on_this_one(tmp_path):
    if not (FLOOR / "bin/persistor").exists() or Path(sys.prefix).resolve() == FLOOR:
        pytest.skip("needs the environment that scripts/test-floor makes, beside this one")
    (tmp_path / "old").symlink_to(FLOOR)
    (tmp_path / "new").symlink_to(sys.prefix)
    subprocess.run([FLOOR / "bin/python", "-c", SAVE], cwd=tmp_path, check=True)
    page = (ROOT / "docs/guides/guard-a-model.md").read_text()
    steps = re.findall(r"^ +(\w+/bin/persistor .*)", page, re.M)
    outputs = [subprocess.check_output(step, shell=True, cwd=tmp_path, text=True) for step in steps]
    _, generated, checked, replayed, accepted = outputs
    assert "1 created" in generated and "1 unchanged" in accepted
    assert "1 passed" in checked and "1 passed" in replayed
    record = json.loads((tmp_path / "golden/model/fixture.json").read_text())
    assert record["environment"]["libraries"]["tensorflow"].startswith("2.16.")
