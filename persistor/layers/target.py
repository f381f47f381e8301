"""The tensors of the converted file, and the error that rounding is expected to add to each."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from persistor.graphdef.graph import post_order, reachable
from persistor.layers import op_kinds
from persistor.runtimes.file_graph import FileGraph, FileWeights, Levels, Precision
from persistor.tensors import Arrays, is_float

# Two float32 programs differ by about 1e-7 for each op. Folding a batch norm, or approximating a
# function such as erf, can give a hundred times that.
_FLOAT32_ERROR = 1e-4
# A result near zero keeps the absolute error of the op's inputs.
_FLOAT32_INPUT_ERROR = 1e-6
_FLOAT16_ERROR = 2.0**-11
# What a loop or a fused recurrent op may add. Its inner tensors and weights cannot be seen.
_OPAQUE_ERROR = 0.03
# The most error that we expect a tensor to pass on to the next one, relative to that one's size.
_MOST_PASSED_ON = 0.1
# Rounding to a step adds an error that is uniform within the step, whose variance is step² / 12.
_UNIFORM = 1 / 12
_INT8_TOP = 127
_DYNAMIC_QUANTISING = "DynamicQuantizeLinear"


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    op: str
    parents: tuple[str, ...] = ()
    """The inner tensors that the op reads."""
    levels: Levels | None = None
    is_float16: bool = False
    weights: tuple[FileWeights, ...] = ()
    """The op's constants, the largest first."""
    is_unscaled: bool = False
    """Whether this is a part of ONNX's dynamic quantisation, whose scale is applied later."""

    @property
    def precision(self) -> str:
        if self.levels:
            return f"int{(self.levels.count - 1).bit_length()}"
        bits = min((weights.bits for weights in self.weights), default=32)
        if bits <= 8:
            return f"int{bits} weights"
        return Precision.FLOAT16 if self.is_float16 or bits == 16 else Precision.FLOAT32


@dataclass(frozen=True)
class FileValues:
    """The real values of the file's tensors for one sample."""

    arrays: Arrays
    rounding: dict[str, float] = field(default_factory=dict)
    """A cache of `TargetModel._own_variance`."""


class TargetModel:
    """The tensors of a model file that depend on its inputs, in the order of execution."""

    def __init__(self, graph: FileGraph) -> None:
        self._graph = graph
        self.tensors = _merge_quantising(_file_tensors(graph), graph)
        self.outputs = graph.outputs
        self.children = defaultdict(list)
        for tensor in self.tensors.values():
            for parent in tensor.parents:
                self.children[parent].append(tensor.name)
        products = (t for t in self.tensors.values() if op_kinds.is_product(t.op) and t.weights)
        # One layer with fewer bits than the others is a fault. A file of 4-bit layers is a choice.
        self._usual_bits = min(8, statistics.median([t.weights[0].bits for t in products] or [8]))
        self.weight_variance = functools.cache(self._rounding_of_weights)

    def run(self, calls: Sequence[Arrays]) -> FileValues:
        """Runs the file once for each of `calls`, and joins the tensors along their first axis."""
        inputs = self._graph.inputs
        inner = [name for name in self.tensors if name not in inputs.values()]
        runs = [
            {inputs[port]: values for port, values in feeds.items() if port in inputs}
            | dict(self._graph.run(feeds, inner))
            for feeds in calls
        ]
        arrays = {}
        for name in runs[0]:
            parts, levels = [np.atleast_1d(run[name]) for run in runs], self.tensors[name].levels
            is_number = is_float(parts[0].dtype) or parts[0].dtype.kind in "iu"
            if not is_number or not parts[0].size or len({part.shape for part in parts}) > 1:
                continue
            values = np.concatenate(parts) if parts[1:] else parts[0]
            arrays[name] = (levels.real(values) if levels else values).astype(
                np.float32, copy=False
            )
        return FileValues(arrays)

    def unpaired_before(self, name: str, paired: Collection[str]) -> list[str]:
        """Returns `name` and its ancestors back to the `paired` tensors, ending with `name`."""

        def unpaired_parents(child: str) -> list[str]:
            return [parent for parent in self.tensors[child].parents if parent not in paired]

        return list(post_order([name], unpaired_parents))

    def rounding_variance(self, chain: Sequence[str], values: FileValues) -> float:
        """Estimates the variance that rounding adds to the last tensor of `chain`.

        `chain` lists the tensors of one layer in order. The layer's inputs are taken as exact.
        """
        arrays, variances = values.arrays, dict[str, float]()
        for tensor in (self.tensors[name] for name in chain if name in arrays):
            if tensor.name not in values.rounding:
                values.rounding[tensor.name] = self._own_variance(tensor, values)
            result = arrays[tensor.name]
            passed_on = sum(
                variances[parent] * _gain(tensor.op, arrays[parent], result)
                for parent in tensor.parents
                if parent in variances
            )
            most = _MOST_PASSED_ON**2 * mean_square(result) if passed_on else 0.0
            variances[tensor.name] = values.rounding[tensor.name] + min(passed_on, most)
        return float(np.nan_to_num(variances[chain[-1]], posinf=0.0))

    def _own_variance(self, tensor: FileTensor, values: FileValues) -> float:
        result = values.arrays[tensor.name]
        inputs = [values.arrays[name] for name in tensor.parents if name in values.arrays]
        relative = _FLOAT16_ERROR if tensor.is_float16 else _FLOAT32_ERROR
        relative = _OPAQUE_ERROR if op_kinds.is_opaque(tensor.op) else relative
        variance = relative**2 * mean_square(result)
        if not op_kinds.is_scaling(tensor.op):
            variance += _FLOAT32_INPUT_ERROR**2 * max(map(mean_square, inputs), default=0.0)
        if tensor.levels:
            variance += mean_square(tensor.levels.step) * _UNIFORM
        elif tensor.op == _DYNAMIC_QUANTISING and result.size > 1:
            variance += _UNIFORM
        multiplies = op_kinds.is_product(tensor.op) or op_kinds.is_scaling(tensor.op)
        for position, weights in enumerate(tensor.weights):
            if position == 0 and multiplies and inputs:
                variance += self._product_variance(tensor, max(inputs, key=np.size), values)
            else:
                variance += float(self.weight_variance(weights).mean())
        return variance

    def _product_variance(self, tensor: FileTensor, read: np.ndarray, values: FileValues) -> float:
        """Estimates what rounded weights add to an op that multiplies `read` by those weights."""
        weights, result = tensor.weights[0], values.arrays[tensor.name]
        if is_raw := tensor.is_unscaled:
            scalars = (values.arrays[name] for name in tensor.parents if name in values.arrays)
            read = read - next((zero_point for zero_point in scalars if zero_point.size == 1), 0)
        # ONNX and OpenVINO have a convolution's channels first. LiteRT's op names are upper case.
        axis = 1 if "Conv" in tensor.op else -1
        channels, variance = result.shape[axis], self.weight_variance(weights).ravel()
        is_product = op_kinds.is_product(tensor.op)
        terms = max(1.0, weights.values.size / channels) if is_product else 1.0
        is_depthwise = read.shape[axis] == channels == variance.size and (
            np.squeeze(weights.values).ndim == 3 or "DEPTHWISE" in tensor.op
        )
        if is_depthwise:
            powers = np.square(np.moveaxis(read, axis, 0)).reshape(channels, -1).mean(axis=1)
            found = terms * float(np.mean(powers * variance))
        else:
            found = terms * mean_square(read) * float(variance.mean())
        has_float_input = not is_raw and not any(self.tensors[p].levels for p in tensor.parents)
        if is_product and has_float_input and weights.scale is not None:
            # A dynamic-range kernel rounds its input to 8 bits as it runs.
            step = float(np.abs(read).max()) / _INT8_TOP
            found += terms * mean_square(weights.values) * step**2 * _UNIFORM
        return found

    def _rounding_of_weights(self, weights: FileWeights) -> np.ndarray:
        """Returns the variance that storing `weights` adds to them, for each of their scales."""
        values, scale = weights.values, weights.scale
        if scale is None:
            relative = {16: _FLOAT16_ERROR, 8: 2.0**-4}.get(weights.bits, 0.0)
            return np.asarray(relative**2 * mean_square(values) / 3)
        if weights.bits > 16:
            return np.asarray(np.square(scale, dtype=np.float64) * _UNIFORM)
        sizes = (1,) * (values.ndim - scale.ndim) + scale.shape
        shared = tuple(axis for axis, size in enumerate(sizes[: values.ndim]) if size == 1)
        largest = np.abs(values).max(axis=shared).ravel()
        needed = largest / (2 ** (max(weights.bits, self._usual_bits) - 1) - 1)
        # A step of twice what is needed is usual: some converters use 7 bits to avoid overflow.
        step = (
            np.minimum(np.abs(scale).ravel(), 2 * needed) if needed.size == scale.size else needed
        )
        return np.asarray(np.square(step, dtype=np.float64) * _UNIFORM)


def _gain(op: str, read: np.ndarray, result: np.ndarray) -> float:
    """Estimates by how much `op` multiplies the variance of an error in its input `read`."""
    if op_kinds.is_addition(op) or op_kinds.is_copy(op) or op_kinds.keeps_scale(op):
        return 1.0
    before, after = (float(v.var()) if v.size > 1 else mean_square(v) for v in (read, result))
    return after / (before or np.inf)


def mean_square(values: np.ndarray) -> float:
    flat = values.ravel()
    # Summing in float32 is several times faster, but squares can overflow or underflow in it.
    if not 1e-30 < (squares := float(np.einsum("i,i->", flat, flat))) < np.inf:
        squares = float(np.einsum("i,i->", flat, flat, dtype=np.float64))
    return squares / max(flat.size, 1)


def _file_tensors(graph: FileGraph) -> dict[str, FileTensor]:
    tensors = {name: FileTensor(name, "input") for name in graph.inputs.values()}
    used = reachable(
        graph.outputs.values(), lambda n: graph.computed[n].inputs if n in graph.computed else ()
    )
    for name, op in ((name, op) for name, op in graph.computed.items() if name in used):
        parents = tuple(dict.fromkeys(read for read in op.inputs if read in tensors))
        weights = sorted(graph.weights_of(op), key=lambda weights: -weights.values.size)
        own = () if op_kinds.is_quantising(op.type) else tuple(weights)
        is_unscaled = op.type in (_DYNAMIC_QUANTISING, "ConvInteger", "MatMulInteger") or (
            len(parents) == 1 and tensors[parents[0]].is_unscaled
        )
        tensors[name] = FileTensor(name, op.type, parents, weights=own, is_unscaled=is_unscaled)
    return {
        name: replace(tensor, levels=graph.levels(name), is_float16=graph.is_float16(name))
        for name, tensor in tensors.items()
    }


def _merge_quantising(tensors: Mapping[str, FileTensor], graph: FileGraph) -> dict[str, FileTensor]:
    """Joins each op with the ops that quantise and dequantise its result, into one tensor."""
    readers = defaultdict(list)
    for tensor in tensors.values():
        for read in tensor.parents:
            readers[read].append(tensor.name)
    ends = {*graph.inputs.values(), *graph.outputs.values()}
    merged = dict(tensors)
    for name, tensor in tensors.items():
        if not op_kinds.is_quantising(tensor.op) or len(tensor.parents) != 1:
            continue
        parent = merged[tensor.parents[0]]
        is_dequantising = tensor.op.lower().startswith("de")
        if is_dequantising:
            merged[name] = tensor = replace(tensor, levels=parent.levels)
        can_merge = readers[parent.name] == [name] and parent.name not in ends
        # A LiteRT layer has a name of its own, which is worth more than that of the DEQUANTIZE.
        if can_merge and (tensor.op == "DequantizeLinear" or not parent.levels):
            merged[name] = replace(merged.pop(parent.name), name=name, levels=tensor.levels)
    return merged
