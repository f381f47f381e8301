"""LiteRT with its built-in ops, through TensorFlow's converter."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.execution.pieces import Piece
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.converting import (
    add_output_nodes,
    depends_on_inputs,
    explaining,
    give_ranks,
    lacking_dtype,
    ops_taking,
)
from persistor.runtimes.libraries import one_line
from persistor.runtimes.list_shapes import fix_list_shapes
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import STRING, Arrays

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

_NO_SUCH_DTYPE = re.compile(r"(?:TensorFlow type `<dtype: '|element type '!tf_type\.(?=q))(\w+)")


class _TensorDetails(TypedDict):
    index: int
    shape: np.ndarray
    dtype: type[np.generic]


@dataclass(frozen=True)
class _Converted:
    model: bytes
    source: Piece


class LiteRt(Backend[_Converted]):
    def convert(self, piece: Piece) -> _Converted:
        graph = copy.deepcopy(piece.graph)
        fix_list_shapes(graph, piece.inputs)
        give_ranks(graph, piece.inputs)
        ends = add_output_nodes(graph, piece.outputs)
        with explaining(_explained, piece):
            return _Converted(_convert(graph, list(piece.inputs), ends), piece)

    def open(self, artefact: _Converted) -> Runner:
        return _Interpreter(artefact)


class _Interpreter(Runner):
    def __init__(self, converted: _Converted) -> None:
        litert = import_extra("ai_edge_litert.interpreter", "litert")
        self._converted = converted
        with explaining(_explained, converted.source):
            self._interpreter = litert.Interpreter(model_content=converted.model, num_threads=1)

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        interpreter, source = self._interpreter, self._converted.source
        with explaining(_explained, source):
            ports = dict(zip(source.inputs, interpreter.get_input_details(), strict=True))
            for name, port in ports.items():
                if tuple(port["shape"]) != inputs[name].shape:  # An unknown size starts as 1.
                    interpreter.resize_tensor_input(port["index"], inputs[name].shape)
            interpreter.allocate_tensors()
            for name, port in ports.items():
                interpreter.set_tensor(port["index"], inputs[name])
            interpreter.invoke()
            given = [_fetched(interpreter, port) for port in interpreter.get_output_details()]
        arrays = dict(zip(source.outputs, given, strict=True))
        return arrays if _computes(self._converted.model) else Folded(arrays)


def _convert(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    with tf.Graph().as_default():
        names = [f"{name}:0" for name in (*inputs, *outputs)]
        tensors = tf.import_graph_def(graph, return_elements=names, name="")
    fed, fetched = tensors[: len(inputs)], tensors[len(inputs) :]
    # Its default allows no ops that would call back into TensorFlow, which would test nothing.
    return tf.compat.v1.lite.TFLiteConverter(graph, fed, fetched).convert()


def _fetched(interpreter: "Interpreter", port: _TensorDetails) -> np.ndarray:
    if 0 in port["shape"]:  # It refuses to hand out an empty tensor.
        return np.empty(port["shape"], STRING if port["dtype"] is np.bytes_ else port["dtype"])
    return interpreter.get_tensor(port["index"])


def _computes(model: bytes) -> bool:
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    main = schema.Model.GetRootAs(model).Subgraphs(0)
    operators = (main.Operators(number) for number in range(main.OperatorsLength()))
    steps = ((True, [op.Inputs(i) for i in range(op.InputsLength())], ()) for op in operators)
    return depends_on_inputs(steps, map(main.Inputs, range(main.InputsLength())))


def _explained(text: str, piece: Piece) -> PersistorError:
    graph = piece.graph
    if lacking := re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text):
        forms = listed(dict.fromkeys(re.findall(r"^\ttf\.(\w+\(.*?\)) ->", text, re.MULTILINE)), 2)
        return UnsupportedError(*lacking, reason=f"LiteRT has no built-in op for {forms}")
    if re.search(r"Failed to convert element type '!tf_type\.\w+ref'", text):
        ops = ops_taking(graph, lambda port: port.is_ref)
        return UnsupportedError(*ops, reason="LiteRT has no reference types")
    if found := _NO_SUCH_DTYPE.search(text):
        return lacking_dtype(graph, found[1], "LiteRT")
    if found := re.search(r"'tf\.(\w+)' (op is|that was explicitly marked) illegal", text):
        return UnsupportedError(found[1], reason="LiteRT's converter refuses it")
    if "IsPowerOfTwo(fft_length" in text:
        ops = [node.op for node in graph.node if "FFT" in node.op]
        return UnsupportedError(*ops, reason="LiteRT takes only lengths that are powers of two")
    if found := re.search(r'"(\w+):".*?(tfl\.\w+). op operand #\d+ must be .*but got (.*)', text):
        return UnsupportedError(found[1], reason=f"{found[2]} takes no {found[3]}")
    if found := re.search(r"'tf\.(\w+)' op (requires element_shape to be static)", text):
        return UnsupportedError(found[1], reason=f"LiteRT {found[2]}")
    if "Control Flow V1 ops" in text:
        ops = [node.op for node in graph.node if node.op in ("Enter", "Switch", "Merge")]
        return UnsupportedError(*ops, reason="LiteRT cannot convert this control flow")
    if found := re.search(r"(.*not (?:currently )?support.*)Node number \d+ \((\w+)\)", text):
        kernel = found[2].replace("_", "")
        ops = [node.op for node in graph.node if node.op.upper().startswith(kernel)]
        return UnsupportedError(*ops or [found[2]], reason=one_line(found[1]))
    return ModelError(f"LiteRT fails: {one_line(text)}.")


BACKEND = LiteRt()
