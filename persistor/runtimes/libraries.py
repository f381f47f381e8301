"""The runtimes' own libraries: imported with telemetry off, and quoted briefly. No TensorFlow."""

import os
import re
import sys
from types import ModuleType

from persistor.errors import import_extra


def import_onnx(module: str) -> ModuleType:
    """A module of the `onnx` extra. ONNX Runtime reads the variable as it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra(module, "onnx")


def import_openvino() -> ModuleType:
    """It reports its own import, unless its telemetry package is told not to or is absent."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if "openvino" in sys.modules or "openvino_telemetry" in sys.modules:
        return import_extra("openvino", "openvino")
    # Older releases ignore the variable, but fall back on a stub where this import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules["openvino_telemetry"]


def one_line(message: object) -> str:
    """A native library's message on one line, without the places in its own source."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:?", "", str(message))
    text = re.sub(r"\S+\.(cc|cpp|h|hpp):\d+:?", "", text)
    text = re.sub(r"<unknown>:0: (note: .*|error: loc\(.*?\)+:)", "", text, flags=re.DOTALL)
    return " ".join(text.split())[:400].rstrip(".")
