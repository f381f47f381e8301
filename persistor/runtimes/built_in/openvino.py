"""OpenVINO on the CPU, through its own TensorFlow front end."""

import copy
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.execution.pieces import Piece
from persistor.graphdef.tensorflow import tf
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.converting import (
    add_output_nodes,
    depends_on_inputs,
    explaining,
    one_line,
    op_behind,
    ops_taking,
)
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import DTYPES, STRING, Arrays

if TYPE_CHECKING:
    from openvino import CompiledModel, ConstOutput, Model

# Left to itself it computes in bfloat16 on a CPU that can.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
_MOVES_DATA = ("Input", "Output", "Const", "Reorder")
_COMPLEX = (tf.complex64.as_datatype_enum, tf.complex128.as_datatype_enum)


@dataclass(frozen=True)
class _Converted:
    model: "Model"
    source: Piece
    ends: Sequence[str]
    """The model's name for each output."""


class OpenVino(Backend[_Converted]):
    def convert(self, piece: Piece) -> _Converted:
        _refuse_complex_inputs(piece)
        ov, graph = _import_openvino(), copy.deepcopy(piece.graph)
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
            core = _import_openvino().Core()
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
        return arrays if _computes(self._compiled) else Folded(arrays)


def _import_openvino() -> ModuleType:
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


def _refuse_complex_inputs(piece: Piece) -> None:
    """Its converter makes them float32, so feeding one would drop the imaginary parts."""
    if any(values.dtype.kind == "c" for values in piece.inputs.values()):
        ops = ops_taking(piece.graph, lambda port: port.type in _COMPLEX)
        raise UnsupportedError(*ops or ["Placeholder"], reason="OpenVINO takes no complex input")


def _fetched(values: np.ndarray, port: "ConstOutput") -> np.ndarray:
    """It hands out the bits of bfloat16 in an array of float16."""
    is_bfloat16 = port.get_element_type().get_type_name() == "bf16"
    return values.view(DTYPES["bfloat16"]) if is_bfloat16 else values


def _fed(values: np.ndarray) -> np.ndarray:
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
    failed = re.search(r"Conversion is failed for: (.*)", text)
    if failed and (refusal := re.search(r".*\b(Un|un)?support.*", text)):
        return UnsupportedError(*failed[1].split(", "), reason=one_line(refusal[0]))
    if found := re.search(r"name '(.*?)'.*doesn't support (\w+) precision", text, re.DOTALL):
        ops = filter(None, [op_behind(found[1], piece.graph)])
        return UnsupportedError(*ops, reason=f"OpenVINO has no {found[2]} kernel for it")
    if found := re.search(
        r"Unsupported operation of type: (\w+) name: (\S+)\s+Details:\s+(.*)", text
    ):
        op = op_behind(found[2], piece.graph) or found[1]
        return UnsupportedError(op, reason=f"OpenVINO's {found[1]} says: {one_line(found[3])}")
    return ModelError(f"OpenVINO fails: {one_line(text)}.")


BACKEND = OpenVino()
