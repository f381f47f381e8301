"""Reads the ops, quantisation, weights and state of an OpenVINO model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from persistor.runtimes.file_graph import FileGraph, FileOp, FileWeights, Levels
from persistor.runtimes.interface import Port, distinct_names
from persistor.tensors import Arrays, join_name

if TYPE_CHECKING:
    from openvino import Model, Node, Output

Run = Callable[[Arrays], Sequence[np.ndarray]]

# The smallest number that float16 rounds to infinity.
_FLOAT16_OVERFLOW = 65520
_PLUMBING = ("Parameter", "Constant", "Result")


class OpenVinoGraph(FileGraph):
    """An OpenVINO model. `load` compiles a model, and returns a function that runs it."""

    def __init__(
        self,
        model: "Model",
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        load: Callable[["Model"], Run],
    ) -> None:
        self._model, self._load = model, load
        nodes = model.get_ordered_ops()
        names = distinct_names([node.get_friendly_name() for node in nodes])
        own = {node.get_name(): name for node, name in zip(nodes, names, strict=True)}

        def named(tensor: "Output") -> str:
            return join_name(own[tensor.get_node().get_name()], tensor.get_index())

        self._tensors = {named(tensor): tensor for node in nodes for tensor in node.outputs()}
        self.ops = [
            FileOp(n.get_type_name(), [*map(named, n.input_values())], [*map(named, n.outputs())])
            for n in nodes
            if n.get_type_name() not in _PLUMBING
        ]
        results = (result.input_value(0) for result in model.get_results())
        self.inputs = {port.name: named(t) for port, t in zip(inputs, model.inputs, strict=True)}
        self.outputs = {port.name: named(t) for port, t in zip(outputs, results, strict=True)}
        self._runs: dict[tuple[str, ...], Run] = {}

    def levels(self, tensor: str) -> Levels | None:
        if (op := self.producers.get(tensor)) is None or op.type != "FakeQuantize":
            return None
        low, high = map(self.weights, op.inputs[3:])
        count = self._tensors[tensor].get_node().get_attributes()["levels"]
        return Levels(low.values, high.values, count) if low and high else None

    def is_float16(self, tensor: str) -> bool:
        return _is_float16(self._tensors[tensor])

    def weights(self, tensor: str) -> FileWeights | None:
        if (op := self.producers.get(tensor)) is None:
            return _constant(self._tensors[tensor].get_node())
        if not op.inputs or tensor in self.computed or not (found := self.weights(op.inputs[0])):
            return None
        if op.type == "Convert":
            is_real = self._tensors[tensor].get_element_type().is_real()
            return replace(found, values=found.values.astype(np.float32)) if is_real else found
        if op.type in ("Reshape", "Transpose", "Squeeze", "Unsqueeze"):
            return found
        if levels := self.levels(tensor):
            return FileWeights(found.values, math.ceil(math.log2(levels.count)), levels.step)
        # Quantised weights are stored as Convert, then Subtract of the zero point, then Multiply.
        if op.type in ("Subtract", "Multiply") and (other := self.weights(op.inputs[1])):
            if op.type == "Subtract":
                return replace(found, values=found.values - other.values)
            scale = other.values if found.bits <= 8 else None
            return FileWeights(found.values * other.values, found.bits, scale)
        return None

    def run(self, feeds: Arrays, tensors: Sequence[str]) -> Arrays:
        names = tuple(name for name in tensors if _is_number(self._tensors[name]))
        if names not in self._runs:
            from openvino import Model, opset13

            results = [opset13.result(self._tensors[name]) for name in names]
            model = Model(results, self._model.get_sinks(), self._model.get_parameters())
            self._runs = {names: self._load(model)}
        return dict(zip(names, self._runs[names](feeds), strict=True))

    def state(self) -> Sequence[str]:
        return [variable.get_info().variable_id for variable in self._model.get_variables()]


def with_float16_overflow(model: "Model") -> "Model":
    """Returns `model`, or a copy in which each float16 result that is too large becomes infinite.

    OpenVINO's CPU computes float16 ops in float32, which hides an overflow.
    """
    from openvino import opset13 as ops

    if not _float16_results(model):
        return model
    edited = model.clone()
    for tensor in _float16_results(edited):
        readers, wide = tensor.get_target_inputs(), ops.convert(tensor, "f32")
        overflows = ops.greater_equal(ops.abs(wide), np.float32(_FLOAT16_OVERFLOW))
        infinite = ops.multiply(wide, np.float32(np.inf))
        stored = ops.convert(ops.select(overflows, infinite, wide), "f16")
        for reader in readers:
            reader.replace_source_output(stored.output(0))
    return edited


def _float16_results(model: "Model") -> list["Output"]:
    nodes = (node for node in model.get_ordered_ops() if node.get_type_name() not in _PLUMBING)
    computing = (node for node in nodes if node.get_type_name() not in ("ReadValue", "Assign"))
    return [tensor for node in computing for tensor in node.outputs() if _is_float16(tensor)]


def _is_float16(tensor: "Output") -> bool:
    return bool(tensor.get_element_type().get_type_name() == "f16")


def _is_number(tensor: "Output") -> bool:
    return tensor.get_element_type().get_type_name() not in ("string", "dynamic", "bf16")


def _constant(node: "Node") -> FileWeights | None:
    if node.get_type_name() != "Constant" or not _is_number(node.output(0)):
        return None
    bits = node.get_element_type().bitwidth
    if bits < 8:  # The array that OpenVINO shares holds several values in each byte.
        return FileWeights(np.reshape(node.get_vector(), list(node.shape)), bits)
    return FileWeights(np.asarray(node.get_data()), bits)
