"""Reads the ops, quantisation and weights of an ONNX file."""

import functools
import graphlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from persistor.runtimes.file_graph import FileGraph, FileOp, FileWeights, Levels, along
from persistor.runtimes.interface import Quantisation
from persistor.tensors import Arrays

Run = Callable[[Arrays], Arrays]

# The output of each of these ops has the scale and zero point of its first input.
_MOVES = frozenset(
    {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"}
    | {"Gather", "Pad", "Resize", "MaxPool", "DepthToSpace", "SpaceToDepth"}
)
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_COPIES_WEIGHTS = (*_QDQ, "Cast", "Identity", "Transpose", "Reshape")
# The position of the output's scale among an op's inputs. In other QLinear ops it is -2.
_OUTPUT_SCALES = {"QLinearConv": 6, "QGemm": 7, "QLinearConcat": 0}
_LEVEL_TYPES = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))


class _Steps(NamedTuple):
    """A tensor's quantisation. `axis` counts only if there is a scale for each channel."""

    scale: np.ndarray
    zero_point: np.ndarray | None
    axis: int

    def shaped(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        zero = np.zeros(()) if self.zero_point is None else self.zero_point.astype(np.float32)
        return along(self.axis, rank, self.scale.astype(np.float32)), along(self.axis, rank, zero)


class OnnxGraph(FileGraph):
    """An ONNX file. `load` opens an edited copy of the file, and returns a function to run it."""

    def __init__(self, path: Path, load: Callable[[onnx.ModelProto], Run]) -> None:
        self._path, self._load = path, load
        self._model = onnx.load(path, format="protobuf", load_external_data=False)
        _sort_nodes(graph := self._model.graph)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        self._constants |= {node.output[0]: node.attribute[0].t for node in constants}
        self.ops = [
            FileOp(node.op_type, [*filter(None, reads(node))], [*filter(None, node.output)])
            for node in graph.node
        ]
        self.inputs = {t.name: t.name for t in graph.input if t.name not in self._constants}
        self.outputs = {tensor.name: tensor.name for tensor in graph.output}
        self._runs: dict[tuple[str, ...], Run] = {}

    def levels(self, tensor: str) -> Levels | None:
        if (steps := self._steps.get(tensor)) is None:
            return None
        declared = self._types.get(tensor, onnx.TypeProto.Tensor())
        if steps.zero_point is not None:
            dtype = steps.zero_point.dtype
        else:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(
                declared.elem_type or onnx.TensorProto.UINT8
            )
        rank = len(declared.shape.dim)
        if dtype not in _LEVEL_TYPES or (steps.scale.size > 1 and not rank):
            return None
        return Levels.of(dtype, *steps.shaped(rank))

    def quantisation(self, tensor: str) -> Quantisation | None:
        """Returns the scale and zero point of `tensor`, if it has one of each."""
        if (steps := self._steps.get(tensor)) is None or steps.scale.size != 1:
            return None
        return Quantisation(steps.scale.item(), int(steps.shaped(0)[1].item()))

    def is_float16(self, tensor: str) -> bool:
        return tensor in self._types and self._types[tensor].elem_type == onnx.TensorProto.FLOAT16

    def weights(self, tensor: str) -> FileWeights | None:
        if (op := self.producers.get(tensor)) and op.type in _COPIES_WEIGHTS:
            found, steps = self.weights(op.inputs[0]), self._steps.get(tensor)
            if found and steps and op.type == "QuantizeLinear":
                bits = 8 if steps.zero_point is None else FileWeights.of(steps.zero_point).bits
                return replace(found, bits=bits, scale=steps.shaped(found.values.ndim)[0])
            return found
        if (stored := self._constant(tensor)) is None:
            return None
        if (steps := self._steps.get(tensor)) and steps.scale.ndim < 2:
            return FileWeights.of(stored).scaled(*steps.shaped(stored.ndim))
        if stored.ndim > 1 and stored.itemsize == 1 and stored.dtype.kind != "b":
            # An op such as MatMulInteger leaves the scale to a later op, and so do blocks.
            return FileWeights.of(stored).scaled(np.ones(()), stored.astype(np.float32).mean())
        return FileWeights.of(stored)

    def run(self, feeds: Arrays, tensors: Sequence[str]) -> Arrays:
        if (key := tuple(tensors)) not in self._runs:
            model = self.with_real_float16()
            added = (name for name in tensors if name not in self.outputs)
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
            self._runs = {key: self._load(model)}
        found = self._runs[key](feeds)
        return {name: found[name] for name in tensors if name in found}

    @property
    def computes_in_float16(self) -> bool:
        return _mentions_float16(self._model.graph) and any(map(self.is_float16, self.computed))

    def with_real_float16(self) -> onnx.ModelProto:
        """Returns a copy of the model in which the result of each float16 op is really float16.

        ONNX Runtime's CPU computes a chain of float16 ops in float32, which hides an overflow. It
        must store a float16 tensor between two Identity ops, if its optimisations are off.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self._inferred)
        _store_float16(model.graph)
        return model

    def _constant(self, name: str) -> np.ndarray | None:
        if (tensor := self._constants.get(name)) is None or not tensor.data_type:
            return None
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)  # Reading external data would store it in the tensor.
        return np.asarray(onnx.numpy_helper.to_array(copy, str(self._path.parent)))

    @functools.cached_property
    def _inferred(self) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(self._model)

    @functools.cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        graph = self._inferred.graph
        return {
            t.name: t.type.tensor_type for t in (*graph.input, *graph.value_info, *graph.output)
        }

    @functools.cached_property
    def _steps(self) -> dict[str, _Steps]:
        """Each tensor's quantisation. If its writer and reader disagree, the reader's counts."""
        found: dict[str, _Steps] = {}
        for node in self._model.graph.node:
            axis = next((a.i for a in node.attribute if a.name == "axis"), None)
            if axis is None:
                is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
                by_rows = node.op_type == "QLinearConv" or is_transposed
                axis = 1 if node.op_type in _QDQ else 0 if by_rows else -1
            for tensor, scale_name, *zero_name in _quantised_tensors(node):
                if (scale := self._constant(scale_name)) is not None:
                    found[tensor] = _Steps(scale, self._constant("".join(zero_name)), axis)
        moves = [(op.inputs[0], out) for op in self.ops if op.type in _MOVES for out in op.outputs]
        for known, other in (*moves, *(move[::-1] for move in reversed(moves))):
            if known in found and found[known].scale.size == 1:
                found.setdefault(other, found[known])
        return found


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the tensors that a node reads, including those read by its branches or loop body."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def _quantised_tensors(node: onnx.NodeProto) -> Iterator[Sequence[str]]:
    """Yields the names (tensor, scale, zero point) for each quantised tensor of a node."""
    names = list(node.input)
    if node.op_type == "QuantizeLinear":
        yield [node.output[0], *names[1:]]
    elif node.op_type == "DequantizeLinear":
        yield names
    elif node.op_type.startswith("QLinear") or node.op_type == "QGemm":
        place = _OUTPUT_SCALES.get(node.op_type, len(names) - 2)
        if own := names[place : place + 2]:
            yield [node.output[0], *own]
        operands = names[:place] if place else names[2:]
        first = int(node.op_type == "QLinearWhere")
        yield from (operands[n : n + 3] for n in range(first, len(operands) - 2, 3))


def _mentions_float16(graph: onnx.GraphProto) -> bool:
    """Returns whether `graph` could hold a float16 tensor. This is faster than inferring types."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    return onnx.TensorProto.FLOAT16 in {
        *(tensor.type.tensor_type.elem_type for tensor in graph.input),
        *(tensor.data_type for tensor in graph.initializer),
        *(a.i if a.name == "to" else a.t.data_type for a in attributes),
    }


def _store_float16(graph: onnx.GraphProto) -> None:
    """Puts two Identity ops after each float16 result, also inside loops and branches."""
    types = {t.name: t.type.tensor_type.elem_type for t in (*graph.value_info, *graph.output)}
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _store_float16(attribute.g)
        nodes.append(node)
        for position, name in enumerate(node.output):
            if types.get(name) == onnx.TensorProto.FLOAT16 and node.op_type != "Constant":
                node.output[position], stored = f"{name}/persistor/0", f"{name}/persistor/1"
                nodes.append(onnx.helper.make_node("Identity", [node.output[position]], [stored]))
                nodes.append(onnx.helper.make_node("Identity", [stored], [name]))
    _set_nodes(graph, nodes)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Puts each node after those that it reads. ONNX Runtime's own float16 converter does not."""
    writers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    earlier = [{writers[name] for name in reads(node) if name in writers} for node in graph.node]
    if any(other > n for n, others in enumerate(earlier) for other in others):
        order = graphlib.TopologicalSorter(dict(enumerate(earlier))).static_order()
        _set_nodes(graph, [graph.node[n] for n in order])


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    edited = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(edited)
