"""The variables that change what TensorFlow computes, where no worker hides them."""

import os
import warnings

import pytest

from persistor import TensorFlowPersistor
from persistor.jobs import add
from tests.workspace import save_dense

pytestmark = pytest.mark.usefixtures("persistor")


def test_python_warns_of_a_variable_that_the_record_does_not_note(monkeypatch):
    save_dense()
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    with warnings.catch_warnings(record=True, action="always") as caught:
        TensorFlowPersistor("f", verbose=False).run("dense.pb")
    [warning] = [one for one in caught if "may change the values" in str(one.message)]
    assert "ONEDNN_DEFAULT_FPMATH_MODE" in str(warning.message)
    assert "KERAS_BACKEND" not in str(warning.message)
    assert warning.filename == __file__


def test_a_command_runs_without_the_users_variables_and_gives_them_back(persistor, monkeypatch):
    save_dense()
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    monkeypatch.setenv("TF_MODEL_DIR", "mine")
    seen, open_spec = {}, add.open_spec

    def watched(*arguments):
        seen.update(os.environ)
        return open_spec(*arguments)

    monkeypatch.setattr(add, "open_spec", watched)
    assert persistor("add", "dense.pb").status == 0
    assert seen["TF_MODEL_DIR"] == "mine"
    assert "ONEDNN_DEFAULT_FPMATH_MODE" not in seen
    assert os.environ["ONEDNN_DEFAULT_FPMATH_MODE"] == "BF16"
