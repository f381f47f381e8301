"""Picks the engine for a target."""

import importlib.util
import re
from collections.abc import Callable
from pathlib import Path

from persistor.errors import ModelError, missing_extra
from persistor.files import refuse_missing, refuse_placeholder_file, shown
from persistor.manifest.recipe import COMMAND_PREFIX, CodeRef, Target
from persistor.targets.engines.function import Function
from persistor.targets.engines.litert import LiteRt
from persistor.targets.engines.onnxruntime import OnnxRuntime
from persistor.targets.engines.openvino import OpenVino
from persistor.targets.engines.protocol import Engine, Order

_TENSORFLOW = "tensorflow"
_ENGINES: dict[str, Callable[[Path, Order], Engine]] = {
    "litert": LiteRt,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
}
_MODULES_AND_EXTRAS = {
    "litert": ("ai_edge_litert", "litert"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "openvino": ("openvino", "openvino"),
}
_BY_START = {rb"....TFL3": "litert", rb"....ORTM": "onnxruntime", rb"<\?xml": "openvino"}
_BY_ENDING = {
    ".tflite": "litert",
    ".onnx": "onnxruntime",
    ".ort": "onnxruntime",
    ".xml": "openvino",
}
_FOREIGN_ENDINGS = (
    *(".pt", ".pth", ".pt2", ".pte", ".safetensors", ".gguf", ".mlmodel", ".mlpackage"),
    *(".caffemodel", ".engine", ".plan", ".mnn", ".json", ".pkl"),
)


def runtime_of(target: Target) -> CodeRef | str:
    """The one that it names, or else the one that its file's start or ending calls for."""
    if target.runtime is not None:
        return target.runtime
    assert target.model is not None
    path, start = target.model.path, b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(8)
    known = (name for pattern, name in _BY_START.items() if re.match(pattern, start, re.DOTALL))
    return next(known, None) or _BY_ENDING.get(path.suffix.lower(), _TENSORFLOW)


def needs_tensorflow(target: Target) -> bool:
    return runtime_of(target) == _TENSORFLOW


def refuse_missing_extra(target: Target) -> None:
    runtime = runtime_of(target)
    if isinstance(runtime, str) and runtime in _MODULES_AND_EXTRAS:
        module, extra = _MODULES_AND_EXTRAS[runtime]
        if importlib.util.find_spec(module) is None:
            raise missing_extra(module, extra)


def refuse_unusable_file(target: Target) -> None:
    """Finds what can be found without opening the model."""
    if target.model is None:
        return
    path, runtime = target.model.path, runtime_of(target)
    if runtime == _TENSORFLOW and path.with_name(f"{path.name}.index").exists():
        return  # A checkpoint's prefix.
    refuse_missing(path, ModelError)
    if target.runtime is None and path.suffix.lower() in _FOREIGN_ENDINGS:
        raise ModelError(
            f"persistor cannot run {path.name} by itself. Give the target a `runtime` that can: "
            f"file.py:function or '{COMMAND_PREFIX}COMMAND'."
        )
    if path.is_file():
        refuse_placeholder_file(path, ModelError)
    if target.runtime is None and path.suffix == ".bin" and path.with_suffix(".xml").exists():
        raise ModelError(f"{path.name} holds only weights. Name {shown(path.with_suffix('.xml'))}.")
    if target.signature and runtime in ("onnxruntime", "openvino"):
        raise ModelError(f"{path.name} has no signatures. Leave `signature` out.")


def open_engine(order: Order) -> Engine:
    runtime = runtime_of(order.target)
    path = order.target.model.path if order.target.model else None
    if isinstance(runtime, CodeRef):
        return Function(runtime, path, order)
    if runtime.startswith(COMMAND_PREFIX):
        from persistor.targets.engines.command import Program

        return Program(runtime, path, order)
    assert path is not None
    if runtime in _ENGINES:
        return _ENGINES[runtime](path, order)
    from persistor.targets.engines.tensorflow import TensorFlow

    return TensorFlow(path, order)
