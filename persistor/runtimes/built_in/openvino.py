"""OpenVINO on the CPU, through its own TensorFlow front end."""

import copy
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import ModelError, PersistorError, listed
from persistor.execution.pieces import Piece
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.converting import (
    add_output_nodes,
    depends_on_inputs,
    explaining,
    give_ranks,
    lacking_dtype,
    op_behind,
)
from persistor.runtimes.libraries import import_openvino, one_line
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import DTYPES, STRING, Arrays, is_bfloat16

if TYPE_CHECKING:
    from openvino import CompiledModel, ConstOutput, Model, Tensor

# Left to itself it computes in bfloat16 on a CPU that can.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
# The CPU plugin has no 64-bit kernels, and converts without a word.
_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "int32"}
_MOVES_DATA = ("Input", "Output", "Const", "Reorder")
# The line in which it turns something down on purpose. A table of strings has an unknown type.
_REFUSAL = re.compile(
    r"^.*(\b([Uu]n)?support|cannot be folded to Constant|Unknown type|`\S+` is not initialized).*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class _Converted:
    model: "Model"
    source: Piece
    ends: Sequence[str]
    """The model's name for each output."""


class OpenVino(Backend[_Converted]):
    def convert(self, piece: Piece) -> _Converted:
        _refuse_complex_inputs(piece)
        ov, graph = import_openvino(), copy.deepcopy(piece.graph)
        give_ranks(graph, piece.inputs)
        ends = [f"{name}:0" for name in add_output_nodes(graph, piece.outputs)]
        with explaining(_explained, piece), tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "graph.pb"
            path.write_bytes(graph.SerializeToString())
            return _Converted(ov.convert_model(path, output=ends, share_weights=False), piece, ends)

    def open(self, artefact: _Converted) -> Runner:
        return _CompiledModel(artefact)


class _CompiledModel(Runner):
    def __init__(self, converted: _Converted) -> None:
        self._converted = converted
        with explaining(_explained, converted.source):
            core = import_openvino().Core()
            self._compiled = core.compile_model(converted.model, "CPU", _SETTINGS)

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        converted = self._converted
        with explaining(_explained, converted.source):
            feeds = {
                number: _fed(inputs[name])
                for number, port in enumerate(self._compiled.inputs)
                for name in inputs
                if f"{name}:0" in port.get_names() or name == port.get_node().get_friendly_name()
            }
            values = self._compiled(feeds, share_inputs=False)
        # The outputs may be in another order, and one that just hands on an input loses its name.
        results = converted.model.get_results()
        places = {node.get_friendly_name(): number for number, node in enumerate(results)}
        ends = dict(zip(converted.source.outputs, converted.ends, strict=True))
        if lost := [name for name, end in ends.items() if end not in places]:
            raise ModelError(
                f"OpenVINO's converter leaves out {listed(lost, 3)}, as it does any output that is "
                "only a constant."
            )
        ports = {name: self._compiled.output(places[end]) for name, end in ends.items()}
        arrays = {name: _fetched(values[port], port) for name, port in ports.items()}
        dtypes = {tensor.dtype.name for tensor in (*inputs.values(), *arrays.values())}
        self.narrowed = {wide: held for wide, held in _NARROWED.items() if wide in dtypes}
        return arrays if _computes(self._compiled) else Folded(arrays)


def _refuse_complex_inputs(piece: Piece) -> None:
    """Its converter makes them float32, so feeding one would drop the imaginary parts."""
    for values in piece.inputs.values():
        if values.dtype.kind == "c":
            raise lacking_dtype(piece.graph, values.dtype.name, "OpenVINO")


def _fetched(values: np.ndarray, port: "ConstOutput") -> np.ndarray:
    """It hands out the bits of bfloat16 in an array of float16."""
    kind = port.get_element_type().get_type_name()
    return values.view(DTYPES["bfloat16"]) if kind == "bf16" else values


def _fed(values: np.ndarray) -> "np.ndarray | Tensor":
    if is_bfloat16(values.dtype):  # It would convert the values to float16, and take those bits.
        ov = import_openvino()
        tensor = ov.Tensor(ov.Type.bf16, ov.Shape(values.shape))
        tensor.data[...] = values.view(np.float16)
        return tensor
    return values.astype(bytes) if values.dtype == STRING else values


def _computes(compiled: "CompiledModel") -> bool:
    nodes = compiled.get_runtime_model().get_ordered_ops()
    kinds = {node.get_name(): node.get_rt_info()["layerType"].astype(str) for node in nodes}
    steps = (
        (
            kinds[node.get_name()] not in _MOVES_DATA,
            [value.get_node().get_name() for value in node.input_values()],
            [node.get_name()],
        )
        for node in nodes
    )
    return depends_on_inputs(steps, (name for name, kind in kinds.items() if kind == "Input"))


def _explained(text: str, piece: Piece) -> PersistorError:
    lacking = r"(?:No conversion rule found for operations|no translator found for operation\(s\))"
    if found := re.search(rf"{lacking}: (.*)", text):
        return UnsupportedError(*found[1].split(", "), reason="OpenVINO has no conversion")
    refusal = _REFUSAL.search(text)
    failed = re.search(r"Conversion is failed for: (.*)", text)
    failed = failed or re.search(r"conversion is failed for (\w+) operation", text)  # In 2026.0.
    if refusal and failed:
        return UnsupportedError(*failed[1].split(", "), reason=one_line(refusal[0]))
    if found := re.search(r"name '(.*?)'.*doesn't support (\w+) precision", text, re.DOTALL):
        ops = filter(None, [op_behind(found[1], piece.graph)])
        return UnsupportedError(*ops, reason=f"OpenVINO has no {found[2]} kernel for it")
    if refusal and (node := re.search(r"\bname:? '?([^\s']+)", text)):
        ops = filter(None, [op_behind(node[1], piece.graph)])
        return UnsupportedError(*ops, reason=f"OpenVINO says: {one_line(refusal[0])}")
    return ModelError(f"OpenVINO fails: {one_line(text)}.")


BACKEND = OpenVino()
