"""OpenCV's dnn module on the CPU, through `readNetFromTensorflow`."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import MissingExtraError, PersistorError, import_extra
from persistor.execution.pieces import Piece
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.nodes import nodes_by_name, source_node
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.static_shapes import static_shapes
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.channels import Layouts
from persistor.runtimes.converting import add_output_nodes
from persistor.runtimes.libraries import one_line
from persistor.runtimes.opencv_blobs import Blobs, input_fault, is_image
from persistor.runtimes.output_dtypes import output_dtypes
from persistor.runtimes.protocol import NodeError, UnsupportedError
from persistor.tensors import Arrays

# Its name for a layer that copies. An Identity would be removed, and the output's name with it.
_COPY = "Silence"
# Those that it knows, by rank and by whether the channels come first.
_LAYOUTS = {(4, False): b"NHWC", (4, True): b"NCHW", (5, False): b"NDHWC"}
# These count a vector's axis from the front, so it must be a column. For others it is the last.
_COLUMN_OPS = frozenset(
    {"ArgMax", "ArgMin", "ConcatV2", "MirrorPad", "Pad", "Slice", "Split", "StridedSlice"}
)
_REFUSAL = re.compile(r"feature is not implemented|Unsupported|Only .* allowed")
_NO_LAYER = re.compile(r"Can't create layer \"[^\"]*\" of type \"(\w+)\"")
_NODE = re.compile(r"Can't parse layer for node='(.*?)' of type='(\w+)'")
_CLUTTER = re.compile(r"^OpenCV\(.*?error: \(.*?\)|^>|(?<=function ')[^'(]*::(\w+)\([^']*", re.M)
_LIMITS = {
    r"data type is not supported|type\(\) == CV_32F": "OpenCV takes no constant of this dtype here",
    r"inp\.total\(\)|!field\.empty\(\)|total\(os\[i\]\)": "OpenCV takes no empty tensor",
    r"outputBlobs\.empty\(\)": "OpenCV runs no graph without an input",
    r"in function 'getConstBlob'": "OpenCV needs a constant operand here",
    r"Input layer not found": "OpenCV takes no constant operand here",
    r"Requested blob .* not found": "OpenCV drops an input, as it does any that steers a Switch",
}


@dataclass(frozen=True)
class _Output:
    layer: str
    spec: tf.TensorSpec
    is_image: bool


@dataclass(frozen=True)
class _Converted:
    graph: bytes
    images: frozenset[str]
    """The inputs whose axes are to be moved."""
    columns: frozenset[str]
    outputs: Mapping[str, _Output]


class OpenCv(Backend[_Converted]):
    def convert(self, piece: Piece) -> _Converted:
        graph = inline_calls(piece.graph)
        layouts, nodes = Layouts(graph), nodes_by_name(graph)
        images, columns = set(), set()
        for name, values in piece.inputs.items():
            if fault := input_fault(values):
                raise UnsupportedError(*_takers(name, graph), reason=fault)
            # It would take a bool for Keras's training switch, and drop it.
            nodes[name].attr["dtype"].type = tf.float32.as_datatype_enum
            is_first = layouts.is_taken_first(name)
            if is_image(values.ndim, is_first, graph):
                images.add(name)
            is_told = is_first or name in images
            if is_told and (layout := _LAYOUTS.get((values.ndim, bool(is_first)))):
                # It reads this attribute on any node, and else guesses from an op's neighbours.
                nodes[name].attr["data_format"].s = layout
            if values.ndim == 1 and _COLUMN_OPS.intersection(_takers(name, graph)):
                columns.add(name)
        layers = add_output_nodes(graph, piece.outputs)
        for node in graph.node[-len(layers) :]:
            node.op = _COPY
        outputs = {
            name: _Output(
                layer, spec, is_image(spec.shape.rank, layouts.is_made_first(name), graph)
            )
            for name, layer, spec in zip(piece.outputs, layers, _specs(piece), strict=True)
        }
        return _Converted(graph_bytes(graph), frozenset(images), frozenset(columns), outputs)

    def open(self, artefact: _Converted) -> Runner:
        return _Net(artefact)


class _Net(Runner):
    def __init__(self, converted: _Converted) -> None:
        self._converted, self._cv2 = converted, import_extra("cv2", "opencv")
        if not hasattr(self._cv2.dnn, "readNetFromTensorflow"):
            raise MissingExtraError(
                f"OpenCV {self._cv2.__version__} cannot read TensorFlow's graphs. "
                "Put version 4 in its place: `pip install 'opencv-python-headless<5'`."
            )
        self._cv2.setNumThreads(1)
        with _explaining():
            content = np.frombuffer(converted.graph, np.uint8)
            self._net = self._cv2.dnn.readNetFromTensorflow(content)

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        outputs, blobs = self._converted.outputs, Blobs()
        images, columns = self._converted.images, self._converted.columns
        with _explaining():
            for name, values in inputs.items():
                blob = blobs.given(values, is_image=name in images, is_column=name in columns)
                self._net.setInput(self._cv2.Mat(blob, wrap_channels=False), name)
            given = self._net.forward([output.layer for output in outputs.values()])
        arrays = {
            name: blobs.taken(blob, output.spec, is_image=output.is_image)
            for (name, output), blob in zip(outputs.items(), given, strict=True)
        }
        self.notes, self.narrowed = tuple(sorted(blobs.notes)), blobs.narrowed
        return arrays


def _specs(piece: Piece) -> list[tf.TensorSpec]:
    fed = {name: values.shape for name, values in piece.inputs.items()}
    shapes, dtypes = static_shapes(piece.graph, fed, piece.outputs), output_dtypes(piece)
    return [
        tf.TensorSpec(shapes.get(name), dtypes.get(name, tf.float32))  # type: ignore[arg-type]
        for name in piece.outputs
    ]


def _takers(name: str, graph: GraphDef) -> list[str]:
    """The op types that take a tensor, behind any Identity."""
    takers = [node for node in graph.node if name in map(source_node, node.input)]
    behind = ([node.op] if node.op != "Identity" else _takers(node.name, graph) for node in takers)
    return [op for ops in behind for op in ops] or [node.op for node in takers]


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Listens to its log, since only that names the node which it cannot read."""
    standard_error = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception as error:
            log.seek(0)
            raise _explained(str(error), log.read().decode(errors="replace")) from error
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


def _explained(text: str, log: str) -> PersistorError:
    if found := _NO_LAYER.search(text):
        return UnsupportedError(found[1], reason="OpenCV has no such layer")
    node, op = found.groups() if (found := _NODE.search(log)) else ("", "")
    node, op = ("", "") if op == _COPY else (node, op)
    message = one_line(_CLUTTER.sub(r"\1", text))
    limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, text)), None)
    if limit or _REFUSAL.search(text):
        return UnsupportedError(*([op] if op else []), reason=limit or message)
    return NodeError(f"OpenCV fails: {message}.", node=node, op=op)


BACKEND = OpenCv()
