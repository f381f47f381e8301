"""Reads and writes GraphDef files."""

from pathlib import Path

from google.protobuf import message, text_format

from persistor.errors import ModelError
from persistor.files import decode_text, refuse_placeholder_file
from persistor.graphdef.graph import Graph
from persistor.graphdef.other_formats import refuse_other_framework
from persistor.graphdef.tensorflow import GraphDef

MAX_GRAPH_BYTES = 2**31 - 1  # Protocol Buffers' own limit.
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file. Give it the ending .h5",
    b"PK\x03\x04": "a zip archive. Unpack it, or give a Keras model the ending .keras",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}


def graph_bytes(graph: GraphDef) -> bytes:
    return graph.SerializeToString(deterministic=True)


def refuse_too_heavy(weight_bytes: int) -> None:
    if weight_bytes > MAX_GRAPH_BYTES:
        raise ModelError(
            f"the outputs need {weight_bytes / 2**30:.1f} GiB of weights, and a frozen graph holds "
            "at most 2 GiB. Put `store_graph: false` on the entry, or take a part of the model."
        )


def read_graph(path: Path) -> tuple[GraphDef, bytes]:
    """A binary or text GraphDef, and the binary file to store for it: its own, where it is one."""
    refuse_placeholder_file(path, ModelError)
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise ModelError(f"{path.name} is over 2 GiB, the most that a GraphDef can hold.")
    data = path.read_bytes()
    try:
        graph = GraphDef.FromString(data)
        if graph.node and all(node.name and node.op for node in graph.node):
            return Graph(graph), data
    except message.DecodeError:
        pass
    _refuse_other_formats(path, data)
    graph = _parse_text(path, data)
    return Graph(graph), graph_bytes(graph)


def _refuse_other_formats(path: Path, data: bytes) -> None:
    refuse_other_framework(path)
    # A SavedModel opens with its schema version, 1, and then its meta graphs.
    if data.startswith((b"\x08\x01\x12", b"saved_model_schema_version")):
        raise ModelError(
            f"{path.name} is a SavedModel's file, not a frozen graph. "
            "Name the folder that holds saved_model.pb and variables/ instead."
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
        graph = text_format.Parse(decode_text(data), GraphDef())
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise ModelError(
            f"{path.name} is truncated or not a GraphDef in text form: {str(error)[:300]}"
        ) from error
    if not graph.node:
        raise ModelError(f"{path.name} holds no nodes. Export the graph again.")
    return graph
