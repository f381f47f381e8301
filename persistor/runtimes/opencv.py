"""Runs graphs on OpenCV's dnn module, which reads them with `readNetFromTensorflow`.

OpenCV computes on blobs: float32 arrays with at least two axes, in which images are channels-first.
The graph's dtypes, shapes and ops decide how a tensor becomes a blob and back. Its values never do.
"""

import contextlib
import os
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from persistor.errors import MissingExtraError, PersistorError, import_extra
from persistor.execution import NodeError
from persistor.execution.subgraphs import Subgraph
from persistor.files import decode_text
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph, reachable
from persistor.graphdef.interface import static_shapes
from persistor.graphdef.nodes import attribute, data_inputs
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.runtimes import UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.interface import Backend, ModelFile, Session, cast_if_safe, one_line
from persistor.runtimes.preparing import add_output_nodes
from persistor.tensors import DTYPES, Arrays, Shape, dtype_name, is_float

# OpenCV's name for a layer that copies. It would remove an Identity, and lose the output's name.
_COPY = "Silence"
_IMAGE_RANKS = (4, 5)
# The layouts that OpenCV knows, by rank and by whether the channels come first.
_LAYOUTS = {(4, False): b"NHWC", (4, True): b"NCHW", (5, False): b"NDHWC"}
# These ops have no layout in TensorFlow, but OpenCV treats their inputs of rank 4 as images.
_IMAGE_OPS = frozenset(
    {
        *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Max", "Mean", "Sum", "Pad", "MirrorPad"),
        *("Reshape", "Transpose", "LRN", "ResizeBilinear", "ResizeNearestNeighbor"),
        *("CropAndResize", "FusedResizeAndPadConv2D"),
    }
)
# These ops count axes from the front, so a vector must become a column. Other ops get a row.
_COLUMN_OPS = frozenset(
    {"ArgMax", "ArgMin", "ConcatV2", "MirrorPad", "Pad", "Slice", "Split", "StridedSlice"}
)
_REJECTION = re.compile(r"feature is not implemented|Unsupported|Only .* allowed")
_NO_LAYER = re.compile(r"Can't create layer \"[^\"]*\" of type \"(\w+)\"")
_NODE = re.compile(r"Can't parse layer for node='(.*?)' of type='(\w+)'")
_CLUTTER = re.compile(r"^OpenCV\(.*?error: \(.*?\)|^>|(?<=function ')[^'(]*::(\w+)\([^']*", re.M)
_LIMITS = {
    r"data type is not supported|type\(\) == CV_32F": "OpenCV does not accept a constant's dtype",
    r"inp\.total\(\)|!field\.empty\(\)|total\(os\[i\]\)": "OpenCV rejects empty tensors",
    r"outputBlobs\.empty\(\)": "OpenCV cannot run a graph without an input",
    r"in function 'getConstBlob'": "OpenCV needs one of this op's inputs to be a constant",
    r"Input layer not found": "OpenCV does not accept a constant as this op's input",
    r"Requested blob .* not found": "OpenCV drops an input, such as the condition of a Switch",
}


@dataclass(frozen=True)
class _BlobOutput:
    layer: str
    shape: Shape | None
    """The output's shape as TensorFlow infers it, or None if the rank is unknown."""
    is_image: bool


class BlobPlan:
    """Says how the inputs and outputs of a graph become blobs and back."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.graph = graph = inline_calls(subgraph.graph)
        self.images: set[str] = set()  # The inputs that must be transposed to channels-first.
        self.columns: set[str] = set()  # The input vectors that must become columns.
        # OpenCV reads the attribute `data_format` on any node. Without it, it guesses the layout.
        self.layouts: dict[str, bytes] = {}
        for name, values in subgraph.inputs.items():
            is_first = _is_read_channels_first(name, graph)
            if _is_image(name, values.ndim, is_first, graph):
                self.images.add(name)
            has_layout = is_first or name in self.images
            if has_layout and (layout := _LAYOUTS.get((values.ndim, bool(is_first)))):
                self.layouts[name] = layout
            if values.ndim == 1 and _COLUMN_OPS.intersection(_consumer_ops(name, graph)):
                self.columns.add(name)

    def gives_image(self, output: str, rank: int | None) -> bool:
        return _is_image(output, rank, _is_written_channels_first(output, self.graph), self.graph)


class _OpenCv(Backend):
    def open(self, file: ModelFile) -> Session:
        return _OpenCvSession(file)


class _OpenCvSession(Session):
    def __init__(self, file: ModelFile) -> None:
        self._file, self._inputs = file, file.subgraph.inputs
        self._plan = plan = BlobPlan(file.subgraph)
        edited = Graph(plan.graph.copy())
        for name, values in self._inputs.items():
            if reason := _why_unsupported(values):
                raise UnsupportedError(*_consumer_ops(name, plan.graph), reason=reason)
            # OpenCV would mistake a bool input for Keras's training switch, and drop it.
            edited.nodes[name].attr["dtype"].type = tf.float32.as_datatype_enum
        for name, layout in plan.layouts.items():
            edited.nodes[name].attr["data_format"].s = layout
        self._layers = add_output_nodes(edited.proto, file.subgraph.outputs)
        for node in edited.proto.node[-len(self._layers) :]:
            node.op = _COPY
        self._outputs: dict[tuple[Shape, ...], dict[str, _BlobOutput]] = {}
        self._cv2 = import_extra("cv2", "opencv")
        if not hasattr(self._cv2.dnn, "readNetFromTensorflow"):
            raise MissingExtraError(
                f"OpenCV {self._cv2.__version__} cannot read TensorFlow's graphs. "
                "Install version 4 instead: `pip install 'opencv-python-headless<5'`."
            )
        self._cv2.setNumThreads(1)
        with _errors():
            content = np.frombuffer(edited.to_bytes(), np.uint8)
            self._net = self._cv2.dnn.readNetFromTensorflow(content)

    def run(self, feeds: Arrays) -> Arrays:
        outputs, declared = self._outputs_for(feeds), self._file.outputs
        with _errors():
            for name, values in feeds.items():
                blob = self._cv2.Mat(self._to_blob(name, values), wrap_channels=False)
                self._net.setInput(blob, name)
            blobs = self._net.forward([output.layer for output in outputs.values()])
        arrays = {
            name: self._with_rank(self._with_layout(blob, output), output.shape)
            for (name, output), blob in zip(outputs.items(), blobs, strict=True)
        }
        dtypes = [*(dtype_name(values.dtype) for values in feeds.values()), *declared.values()]
        others = (name for name in dtypes if name != "float32" and name in DTYPES)
        self.narrowed = {name: "float32" for name in others if _is_real(DTYPES[name])}
        return self.restore_dtypes(arrays, declared, self.narrowed)

    def _outputs_for(self, feeds: Arrays) -> dict[str, _BlobOutput]:
        """Returns the shape and layout that each output should have for these inputs."""
        subgraph, fed = self._file.subgraph, {name: values.shape for name, values in feeds.items()}
        if outputs := self._outputs.setdefault(tuple(fed.values()), {}):
            return outputs
        shapes = static_shapes(subgraph.graph, fed, subgraph.outputs)
        for name, layer in zip(subgraph.outputs, self._layers, strict=True):
            rank = None if (shape := shapes.get(name)) is None else len(shape)
            outputs[name] = _BlobOutput(layer, shape, self._plan.gives_image(name, rank))
        return outputs

    def _to_blob(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in self._plan.images:
            self.add_notes([NoteKind.CHANNELS_MOVED.of()])
            values = np.moveaxis(values, -1, 1)
        elif name in self._plan.columns:
            values = values.reshape(-1, 1)
        return np.ascontiguousarray(np.atleast_2d(values), np.float32)

    def _with_layout(self, blob: np.ndarray, output: _BlobOutput) -> np.ndarray:
        """Returns an OpenCV output in the graph's layout: channels-last, if the graph needs it."""
        wanted = tf.TensorShape(output.shape)  # type: ignore[arg-type]  # The stubs lack None.
        if blob.ndim not in _IMAGE_RANKS or wanted.rank not in (None, blob.ndim):
            return blob
        moved = np.moveaxis(blob, 1, -1)
        fits_unmoved, fits_moved = (wanted.is_compatible_with(b.shape) for b in (blob, moved))
        if not (output.is_image if fits_unmoved == fits_moved else fits_moved):
            return blob
        self.add_notes([NoteKind.CHANNELS_MOVED.of()])
        return moved

    def _with_rank(self, blob: np.ndarray, shape: Shape | None) -> np.ndarray:
        """Removes the axes of size 1 that exist only because OpenCV has no scalars or vectors.

        Any other difference from the expected `shape` is OpenCV's bug, and is not corrected.
        """
        if shape is None or len(shape) >= blob.ndim:
            return blob
        # OpenCV gives a scalar or vector input extra axes of size 1, which reach the outputs.
        if len(shape) >= 2 and all(values.ndim >= 2 for values in self._inputs.values()):
            return blob
        wanted, found = [s for s in shape if s != 1], [s for s in blob.shape if s != 1]
        if len(found) < len(wanted):  # The unknown sizes must then be 1.
            shape = tuple(1 if size is None else size for size in shape)
            wanted = [size for size in shape if size != 1]
        if not tf.TensorShape(wanted).is_compatible_with(found):
            return blob
        self.add_notes([NoteKind.RANK_RESTORED.of()])
        return blob.reshape([1 if size == 1 else found.pop(0) for size in shape])


def _is_real(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind in "biu"


def _why_unsupported(values: np.ndarray) -> str | None:
    """Returns the reason why OpenCV cannot take this input, or None if it can."""
    dtype = dtype_name(values.dtype)
    if not _is_real(values.dtype):
        return f"OpenCV takes no {dtype}"
    narrow = cast_if_safe(values, DTYPES["float32"])
    with np.errstate(all="ignore"):
        fits = narrow is not None and (
            is_float(values.dtype) or np.array_equal(narrow.astype(values.dtype), values)
        )
    return None if fits else f"OpenCV computes in float32, where this {dtype} input does not fit"


def _consumer_ops(name: str, graph: Graph) -> list[str]:
    """Returns the types of the ops that read a node, directly or through Identity ops."""
    consumers = graph.consumers(name)
    behind = ([n.op] if n.op != "Identity" else _consumer_ops(n.name, graph) for n in consumers)
    return [op for ops in behind for op in ops] or [node.op for node in consumers]


def _is_image(tensor: str, rank: int | None, is_first: bool | None, graph: Graph) -> bool:
    """Returns whether a tensor is a channels-last image, which OpenCV stores channels-first."""

    def neighbours(name: str) -> list[str]:
        node = graph.nodes[name]
        around = [*graph.data_consumers(name), *map(graph.producer, data_inputs(node))]
        return [other.name for other in around if other.op != "Const"]

    if is_first is None:
        # An op in a separate part of the graph must not change this tensor's layout.
        connected = reachable([graph.producer(tensor).name], neighbours)
        return rank in (4, None) and any(graph.nodes[name].op in _IMAGE_OPS for name in connected)
    return rank in (*_IMAGE_RANKS, None) and not is_first


def _is_read_channels_first(name: str, graph: Graph) -> bool | None:
    after = graph.data_consumers
    return _nearest_layout(graph, after(name), lambda node: after(node.name), [0, 2, 3, 1])


def _is_written_channels_first(name: str, graph: Graph) -> bool | None:
    def before(node: NodeDef) -> Iterable[NodeDef]:
        return map(graph.producer, data_inputs(node))

    return _nearest_layout(graph, [graph.producer(name)], before, [0, 3, 1, 2])


def _nearest_layout(
    graph: Graph,
    start: Iterable[NodeDef],
    neighbours: Callable[[NodeDef], Iterable[NodeDef]],
    order_if_first: list[int],
) -> bool | None:
    """Returns whether the nearest op with a layout is channels-first, or None if there is none.

    An op has a layout if it has a `data_format`, or if it transposes between NHWC and NCHW.
    A Transpose of rank 5 is ignored: OpenCV drops one of rank 4, but carries out one of rank 5.
    """
    waiting, seen = deque(start), set()
    while waiting:
        node = waiting.popleft()
        if node.name in seen:
            continue
        seen.add(node.name)
        if layout := attribute(node, "data_format").s:
            return layout.startswith(b"NC")
        if node.op == "Transpose" and (constant := graph.producer(node.input[1])).op == "Const":
            order = tf.make_ndarray(constant.attr["value"].tensor).tolist()
            if order in ([0, 3, 1, 2], [0, 2, 3, 1]):
                return bool(order == order_if_first)
        waiting.extend(neighbours(node))
    return None


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Turns OpenCV's exceptions into PersistorErrors, and finds the failing node in its log."""
    standard_error = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception as error:
            log.seek(0)
            raise _explain(str(error), decode_text(log.read())) from error
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


def _explain(text: str, log: str) -> PersistorError:
    if found := _NO_LAYER.search(text):
        return UnsupportedError(found[1], reason="OpenCV has no such layer")
    node, op = found.groups() if (found := _NODE.search(log)) else ("", "")
    node, op = ("", "") if op == _COPY else (node, op)
    message = one_line(_CLUTTER.sub(r"\1", text))
    limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, text)), None)
    if limit or _REJECTION.search(text):
        return UnsupportedError(*([op] if op else []), reason=limit or message)
    return NodeError(f"OpenCV fails: {message}.", node=node, op=op)


BACKEND = _OpenCv()
