"""Recognises the files of other frameworks, so that a sound one is not called damaged."""

import re
from pathlib import Path

from google.protobuf import empty_pb2, message, unknown_fields

from persistor.errors import ModelError

_START_BYTES = 4096
_LARGEST_MESSAGE = 2**31 - 1
_CONVERTED = (
    "Give the TensorFlow or Keras model that it was converted from, and check this file against "
    "it with `persistor check NAME --model FILE`"
)
_FOREIGN = "Give a frozen graph, a SavedModel, a checkpoint or a Keras file"
_ONNX = ("an ONNX model", _CONVERTED)
_CORE_ML = ("a Core ML model", _CONVERTED)
_PYTORCH = ("a PyTorch file", _FOREIGN)
_BY_START = {
    rb"....TFL3": ("a LiteRT model", _CONVERTED),
    rb"....ORTM": ("an ONNX Runtime model", _CONVERTED),
    rb"<\?xml[^>]*>\s*<net ": ("an OpenVINO model", _CONVERTED),
    rb'\s*\{.*"modelTopology"': ("a TensorFlow.js model", _CONVERTED),
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.format_version|code/|data/)": _PYTORCH,
    rb'....\0\0\0\0\{\s*"': ("a safetensors file, which holds only weights", _FOREIGN),
    rb"GGUF": ("a GGUF model", _FOREIGN),
    rb"\x80[\x02-\x05]": ("a Python pickle", _FOREIGN),
    rb"\x93NUMPY": ("a NumPy array", _FOREIGN),
}
_BY_ENDING = {
    ".onnx": _ONNX,
    ".mlmodel": _CORE_ML,
    ".caffemodel": ("a Caffe model", _FOREIGN),
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".pte": ("an ExecuTorch program", _FOREIGN),
}
# The numbers of the fields that each format's message must have.
_ONNX_FIELDS = {1, 7, 8}  # ir_version, graph, opset_import
_CORE_ML_FIELDS = {1, 2}  # specificationVersion, description
_FIRST_CORE_ML_KIND = 200


def refuse_other_framework(path: Path) -> None:
    """Raises for a file that is plainly not TensorFlow's, by its content or else its ending."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    kinds = (kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL))
    kind = next(kinds, None) or _by_fields(path, start) or _BY_ENDING.get(path.suffix.lower())
    if kind:
        what, remedy = kind
        raise ModelError(f"{path.name} is {what}, and persistor does not read those. {remedy}.")


def _by_fields(path: Path, start: bytes) -> tuple[str, str] | None:
    """ONNX and Core ML have no magic bytes: each is a protocol buffer that opens with a version."""
    if not start.startswith(b"\x08") or path.stat().st_size > _LARGEST_MESSAGE:
        return None
    try:
        content = empty_pb2.Empty.FromString(path.read_bytes())
    except message.DecodeError:
        return None
    found = unknown_fields.UnknownFieldSet(content)
    fields = {found[position].field_number for position in range(len(found))}
    if fields >= _ONNX_FIELDS:
        return _ONNX
    return _CORE_ML if fields >= _CORE_ML_FIELDS and max(fields) >= _FIRST_CORE_ML_KIND else None
