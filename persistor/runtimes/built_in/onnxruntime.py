"""ONNX Runtime on the CPU, through tf2onnx."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import ModelError, PersistorError
from persistor.execution.pieces import Piece
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.converting import depends_on_inputs, explaining, lacking_dtype, op_behind
from persistor.runtimes.libraries import import_onnx, one_line
from persistor.runtimes.onnx_model import OnnxModel, to_onnx
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import STRING, Arrays, is_bfloat16

if TYPE_CHECKING:
    from onnx import NodeProto

_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)\(\d+\) node with name '(.*?)'")
_WRONG_TYPE = re.compile(r"Type .tensor\((\w+)\). of .*?operator \((\w+)\) in node \((.*?)\)")


class OnnxRuntime(Backend[OnnxModel]):
    def convert(self, piece: Piece) -> OnnxModel:
        return to_onnx(piece)

    def open(self, artefact: OnnxModel) -> Runner:
        return _Session(artefact)


class _Session(Runner):
    def __init__(self, model: OnnxModel) -> None:
        ort = import_onnx("onnxruntime")
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        self._model = model
        with explaining(_explained, model.source):
            self._session = ort.InferenceSession(
                model.proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        model = self._model
        feeds = {name: _fed(values) for name, values in model.feeds(inputs).items()}
        with explaining(_explained, model.source):
            values = self._session.run(list(model.outputs.values()), feeds)
        arrays = dict(zip(model.outputs, values, strict=True))
        steps = ((n.op_type != "Identity", _reads(n), n.output) for n in model.proto.graph.node)
        return arrays if depends_on_inputs(steps, feeds) else Folded(arrays)


def _fed(values: np.ndarray) -> np.ndarray:
    if values.dtype != STRING:
        return values
    # It would take the repr of bytes for the text.
    return np.array([item.decode() for item in values.ravel()], STRING).reshape(values.shape)


def _reads(node: "NodeProto") -> Iterator[str]:
    """A branch or a loop's body may read any tensor from outside."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _explained(text: str, piece: Piece) -> PersistorError:
    graph, inputs = piece.graph, piece.inputs
    if found := _WRONG_TYPE.search(text):
        op = op_behind(found[3], graph) or found[2]
        return UnsupportedError(op, reason=f"ONNX's {found[2]} takes no {found[1]}")
    if found := _NO_KERNEL.search(text):
        dtypes = ", ".join(sorted({values.dtype.name for values in inputs.values()}))
        fed = f" (fed: {dtypes})" if dtypes else ""
        reason = f"ONNX Runtime has no {found[1]} for this dtype{fed}"
        return UnsupportedError(op_behind(found[2], graph) or found[1], reason=reason)
    if found := re.search(r"MLDataType for: tensor\((complex\d+)\) is not", text):
        return lacking_dtype(graph, found[1], "ONNX Runtime")
    if "Numpy_type" in text and any(is_bfloat16(values.dtype) for values in inputs.values()):
        return UnsupportedError("Placeholder", reason="ONNX Runtime takes no bfloat16 from NumPy")
    return ModelError(f"ONNX Runtime fails: {one_line(text)}.")


BACKEND = OnnxRuntime()
