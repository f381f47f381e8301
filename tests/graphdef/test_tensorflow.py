"""What a user sees when TensorFlow cannot be imported."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

WRAPPED = """
import traceback
try:
    raise ImportError("libtensorflow.so: undefined symbol")
except ImportError:
    raise ImportError(f"{traceback.format_exc()} Failed to load the native runtime.")
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import numpy; numpy.removed_in_a_new_numpy", "removed_in_a_new_numpy"),
        ("raise ValueError('numpy.dtype size changed')", "numpy.dtype size changed"),
        (WRAPPED, "undefined symbol"),
        ("", "No module named 'tensorflow.core'"),
    ],
)
def test_a_failed_import_gives_the_versions_and_the_remedy_once(tmp_path, source, reason):
    (tmp_path / "tensorflow.py").write_text(source)
    (tmp_path / "tensorflow_cpu-2.19.0.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: tensorflow-cpu\nVersion: 2.19.0\n"
    (tmp_path / "tensorflow_cpu-2.19.0.dist-info/METADATA").write_text(metadata)
    (tmp_path / "model.pb").write_bytes(b"")
    done = subprocess.run(
        [sys.executable, "-m", "persistor", "inspect", tmp_path / "model.pb"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    [message] = done.stderr.splitlines()
    assert done.returncode == 2
    assert reason in message and "Traceback" not in message and "Install " in message
    assert f"Python {platform.python_version()}" in message
    assert f"NumPy {np.__version__}" in message and "tensorflow-cpu 2.19.0" in message
