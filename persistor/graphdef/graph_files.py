"""Reads a GraphDef file. For a file of another format, the error names that format."""

import re
from pathlib import Path

from google.protobuf import empty_pb2, message, text_format, unknown_fields

from persistor.errors import ModelError
from persistor.files import check_has_content, decode_text
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import GraphDef

MAX_GRAPH_BYTES = 2**31 - 1  # Protocol Buffers' own limit.
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file. Rename it to end in .h5",
    b"PK\x03\x04": "a zip archive. Unpack it or, if it is a Keras model, rename it to NAME.keras",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}

_START_BYTES = 4096
_CONVERTED = (
    "Use the original TensorFlow or Keras model instead. Then compare the converted file with its "
    "goldens by running `persistor check NAME --model FILE`"
)
_FOREIGN = "Use a frozen graph, a SavedModel, a checkpoint or a Keras file as the model"
_ONNX = ("an ONNX model", _CONVERTED)
_CORE_ML = ("a Core ML model", _CONVERTED)
_PYTORCH = ("a PyTorch file", _FOREIGN)
_BY_START = {
    rb"....TFL3": ("a LiteRT model", _CONVERTED),
    rb"....ORTM": ("an ONNX Runtime model", _CONVERTED),
    rb"<\?xml[^>]*>\s*<net ": ("an OpenVINO model", _CONVERTED),
    rb'\s*\{.*"modelTopology"': ("a TensorFlow.js model", _CONVERTED),
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.format_version|code/|data/)": _PYTORCH,
    rb'....\0\0\0\0\{\s*"': ("a safetensors file of weights", _FOREIGN),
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


def check_weight_size(weight_bytes: int) -> None:
    """Raises a ModelError if weights of this size do not fit into a GraphDef."""
    if weight_bytes > MAX_GRAPH_BYTES:
        raise ModelError(
            f"the outputs need {weight_bytes / 2**30:.1f} GiB of weights, and a frozen graph holds "
            "at most 2 GiB. Set `store_graph: false` in the manifest entry, or choose outputs that "
            "need fewer weights."
        )


def read_graph(path: Path) -> tuple[Graph, bytes]:
    """Returns the graph in a GraphDef file, and its binary form (a binary file's own bytes)."""
    check_has_content(path, ModelError)
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise ModelError(
            f"{path.name} is over 2 GiB, the most that a GraphDef can hold. Use a SavedModel or a "
            "checkpoint instead."
        )
    data = path.read_bytes()
    try:
        proto = GraphDef.FromString(data)
        if proto.node and all(node.name and node.op for node in proto.node):
            return Graph(proto), data
    except message.DecodeError:
        pass
    _reject_other_formats(path, data)
    graph = Graph(_parse_text(path, data))
    return graph, graph.to_bytes()


def _reject_other_formats(path: Path, data: bytes) -> None:
    reject_other_framework(path)
    # A SavedModel starts with its schema version, 1, and then its meta graphs.
    if data.startswith((b"\x08\x01\x12", b"saved_model_schema_version")):
        raise ModelError(
            f"{path.name} is a SavedModel's file, not a frozen graph. Use the folder that holds "
            "saved_model.pb and variables/ as the model."
        )
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise ModelError(f"{path.name} is not a frozen graph but {what}.")


def _parse_text(path: Path, data: bytes) -> GraphDef:
    is_text = path.suffix.lower() in (".pbtxt", ".txt") or data.lstrip().startswith(b"node")
    if not is_text:
        raise ModelError(
            f"{path.name} is not a whole GraphDef ({len(data):,} bytes): it is truncated, damaged "
            "or another kind of file. Copy or download it again."
        )
    try:
        proto = text_format.Parse(decode_text(data), GraphDef())
    except (text_format.ParseError, RecursionError) as error:
        raise ModelError(
            f"{path.name} is truncated or not a GraphDef in text form. Copy or export the file "
            f"again. The parser says: {str(error)[:300]}"
        ) from error
    if not proto.node:
        raise ModelError(f"{path.name} holds no nodes. Export the graph again.")
    return proto


def reject_other_framework(path: Path) -> None:
    """Raises a ModelError if `path` is a file of another framework, such as ONNX or PyTorch."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    kinds = (kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL))
    kind = next(kinds, None) or _by_fields(path, start) or _BY_ENDING.get(path.suffix.lower())
    if kind:
        what, remedy = kind
        raise ModelError(f"{path.name} is {what}, which persistor does not read. {remedy}.")


def _by_fields(path: Path, start: bytes) -> tuple[str, str] | None:
    """Returns the format's name and a remedy if `path` is an ONNX or Core ML file; else None."""
    if not start.startswith(b"\x08") or path.stat().st_size > MAX_GRAPH_BYTES:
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
