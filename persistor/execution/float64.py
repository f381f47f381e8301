"""Rewrites a graph to compute in float64, and to imitate the rounding of its original dtypes.

The rewritten graph is *widened*. After each op it calls back into Python, where `RoundingNoise` can
*perturb* the result: move each value up or down at random, by as much as that op could round in its
original dtype. *Roundoff* is the largest relative error of a single rounding.
"""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum, auto

import numpy as np

from persistor.graphdef.effects import is_random
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import attribute, input_ports, make_node, op_definition, output_ports
from persistor.graphdef.tensorflow import DataType, FunctionDef, NodeDef, tf
from persistor.tensors import DTYPES, float_limits, join_name, plain_name


class RoundingClass(Enum):
    NEVER = auto()
    """The op is exact: it moves or selects values, or is a step function like Floor."""
    ONCE = auto()
    """The op is IEEE arithmetic: it gives the representable number nearest to the exact result."""
    AS_FUNCTION = auto()
    """The op is an approximation, accurate to a few roundoffs of its result."""
    AS_SUM = auto()
    """The op adds up values of its inputs, in an unspecified order."""
    AS_PRODUCTS = auto()
    """The op adds up products of two inputs."""
    AS_FORMULA = auto()
    """The op may subtract nearly equal numbers, which magnifies small errors in its inputs."""


# Ops are matched by the start of their name, which also covers variants. The first match wins.
_PREFIXES = {
    RoundingClass.AS_SUM: (
        *("Sum", "Mean", "AddN", "AccumulateN", "Cumsum", "AvgPool", "BiasAddGrad"),
        *("SegmentSum", "SegmentMean", "UnsortedSegmentSum", "SparseSegment"),
        *("TensorScatterAdd", "ScatterNd", "Bincount", "DenseBincount"),
    ),
    RoundingClass.AS_PRODUCTS: (
        *("MatMul", "BatchMatMul", "SparseMatMul", "SparseTensorDenseMatMul", "Einsum"),
        *("Conv", "DepthwiseConv"),
    ),
    RoundingClass.AS_FORMULA: (
        *("FusedBatchNorm", "BatchNorm", "Softmax", "LogSoftmax", "SparseSoftmax", "Cross"),
        *("FFT", "IFFT", "RFFT", "IRFFT", "ResizeBi", "ResizeArea", "AdjustContrast"),
        *("MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "MatrixDeterminant"),
        *("LogMatrixDeterminant", "Cholesky", "Qr", "Svd", "SelfAdjointEig", "Lu"),
        *("BlockLSTM", "LSTMBlock", "GRUBlock", "Prod", "Cumprod", "L2Loss", "EuclideanNorm"),
    ),
    RoundingClass.ONCE: ("Add", "BiasAdd", "Sub", "Mul", "RealDiv", "Div", "Sqrt", "Cast"),
    RoundingClass.NEVER: (
        *("Const", "Placeholder", "Identity", "Snapshot", "StopGradient", "PreventGradient"),
        *("EnsureShape", "CheckNumerics", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad"),
        *("MirrorPad", "Concat", "Split", "Slice", "StridedSlice", "Gather", "Pack", "Unpack"),
        *("Tile", "Reverse", "Roll", "BroadcastTo", "Fill", "Empty", "ZerosLike", "OnesLike"),
        *("OneHot", "SpaceTo", "BatchTo", "DepthTo", "Extract", "Dynamic", "Diag", "MatrixDiag"),
        *("MatrixSetDiag", "MatrixBandPart", "TensorScatterUpdate", "SparseToDense", "Unique"),
        *("ResizeNearest", "Switch", "Merge", "Enter", "Exit", "NextIteration", "Select"),
        *("Max", "Min", "ClipByValue", "Relu", "TopK", "Neg", "Abs", "Sign", "Bitcast", "Conj"),
        *("SegmentMax", "SegmentMin", "UnsortedSegmentMax", "UnsortedSegmentMin"),
        *("TensorScatterMax", "TensorScatterMin", "NthElement"),
        *("Floor", "Ceil", "Round", "Rint", "Truncate", "Mod", "NextAfter", "Real", "Imag"),
    ),
}
# In another dtype these ops compute a different result, not a more exact one.
_TIED_TO_DTYPE = (
    *("Const", "Placeholder", "Bitcast", "NextAfter", "Range", "FloorDiv", "TruncateDiv"),
    *("SegmentMaxV2", "SegmentMinV2", "UnsortedSegmentMax", "UnsortedSegmentMin"),
    *("Decode", "Parse", "Serialize", "String", "AsString"),
    *("StatelessRandom", "StatelessTruncated", "StatelessMultinomial"),
)
_PASSING_ON = ("Identity", "While", "If", "Case", "PartitionedCall")
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)

# These errors are in units of roundoff. The `rounding` module allows three times their effect.
_FUNCTION_ERROR = 8
_FORMULA_INPUT_ERROR = 4
_MOST_FOR_ORDER = 8
_CALL_COSTS_AS_VALUES = 2000

Retyping = Mapping[DataType, DataType]


def rounding_class(node: NodeDef) -> RoundingClass:
    if _only_passes_on(node) or _holds_state(node):
        return RoundingClass.NEVER
    classes = (kind for kind, prefixes in _PREFIXES.items() if node.op.startswith(prefixes))
    return next(classes, RoundingClass.AS_FUNCTION)


def _keeps_its_dtypes(node: NodeDef) -> bool:
    is_tied = node.op.startswith(_TIED_TO_DTYPE) or is_random(node)
    return not _only_passes_on(node) and (is_tied or _holds_state(node))


def _only_passes_on(node: NodeDef) -> bool:
    """Returns whether a node is an Identity, a loop, a branch or a call. Unknown ops are calls."""
    op = node.op.removeprefix("Stateless").removeprefix("Stateful")
    return op.removesuffix("N") in _PASSING_ON or op_definition(node.op) is None


def _holds_state(node: NodeDef) -> bool:
    ports = [*input_ports(node), *output_ports(node)]
    return any(port.is_ref or port.type in _HANDLES for port in ports)


def roundoff(dtype: np.dtype) -> float:
    """Returns the largest relative error of rounding a number to `dtype`."""
    return float(float_limits(dtype).eps) / 2


def underflow(dtype: np.dtype) -> float:
    """Returns the largest rounding error near 0, where kernels may flush subnormals to 0."""
    limits = float_limits(dtype)
    return float(limits.smallest_subnormal) / 2 if dtype == np.float16 else float(limits.tiny)


class RoundingNoise:
    """Python callbacks that add simulated rounding errors to a float64 graph, if `is_on` is set.

    Each callback gets the dtype that its tensor had in the original graph.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.accumulates_in_float16 = False
        """If False, a 16-bit op is assumed to compute in float32 and to round only its result."""
        self.work = 0
        """How many values the callbacks have handled, as a measure of the cost of a run."""
        self._random = np.random.default_rng(0)

    def after_arithmetic(self, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
        """Returns `values` with the random error of one rounding to `dtype`.

        A value that `dtype` represents exactly is not changed, because all runtimes agree on it.
        """
        is_exact = values.astype(dtype).astype(values.dtype) == values
        return self._perturbed(values, np.where(is_exact, 0.0, _last_rounding(dtype, values)))

    def after_function(
        self, dtype: np.dtype, values: np.ndarray, *operands: np.ndarray
    ) -> np.ndarray:
        """Adds the error of a few roundings to `values`, and more if the op sums `operands`."""
        terms = max(
            (max(*x.shape[-1:], x.size / max(values.size, 1), 1) for x in operands), default=0
        )
        inside = _inner_roundoff(dtype) * (_FUNCTION_ERROR + math.sqrt(terms) / 2)
        return self._perturbed(values, _last_rounding(dtype, values) + inside * np.abs(values))

    def before_formula(self, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
        error = _FORMULA_INPUT_ERROR * _inner_roundoff(dtype)
        if self._is_float16_inside(dtype):
            error = roundoff(dtype)
        return self._perturbed(values, error * np.abs(values))

    def after_sum(
        self,
        dtype: np.dtype,
        rounds: RoundingClass,
        values: np.ndarray,
        absolute_sums: np.ndarray,
        *operands: np.ndarray,
    ) -> np.ndarray:
        """Adds to `values` the error of a sum, which is about sqrt(n) roundings for n terms.

        If the terms share a sign, the partial sums are as large as the result. If they cancel, the
        partial sums can be as large as the sum of the absolute values, depending on the order.
        """
        steps = math.sqrt(_terms(rounds, values, operands))
        if self._is_float16_inside(dtype):
            unit, of_terms, of_result = roundoff(dtype), 0.5, min(steps / 3, _MOST_FOR_ORDER)
        else:
            unit, of_result = _inner_roundoff(dtype), steps / 2
            of_terms = 1 + min(steps / 6, _MOST_FOR_ORDER)
        inside = unit * (of_terms * np.abs(absolute_sums) + of_result * np.abs(values))
        return self._perturbed(values, _last_rounding(dtype, values) + inside)

    def _is_float16_inside(self, dtype: np.dtype) -> bool:
        return self.accumulates_in_float16 and dtype == np.float16

    def _perturbed(self, values: np.ndarray, by: np.ndarray) -> np.ndarray:
        self.work += values.size + _CALL_COSTS_AS_VALUES
        if not self.is_on:
            return values.copy()
        direction = self._signs(values)
        if values.dtype.kind == "c":
            direction = direction + 1j * self._signs(values)
        return np.where(np.isfinite(by) & (by > 0), values + direction * by, values)

    def _signs(self, like: np.ndarray) -> np.ndarray:
        return self._random.integers(2, size=like.shape, dtype=np.int8) * 2 - 1


def _last_rounding(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Returns the largest error of rounding each value to `dtype`; 0 for a zero, to keep it 0."""
    sizes = np.abs(values)
    return np.asarray(np.maximum(roundoff(dtype) * sizes, np.minimum(sizes, underflow(dtype))))


def _inner_roundoff(dtype: np.dtype) -> float:
    return min(roundoff(dtype), roundoff(np.dtype(np.float32)))


def _terms(rounds: RoundingClass, values: np.ndarray, operands: tuple[np.ndarray, ...]) -> float:
    """Estimates how many terms are added up for each value of the result."""
    sizes, results = [operand.size for operand in operands], max(values.size, 1)
    if rounds is RoundingClass.AS_PRODUCTS and len(sizes) == 2:
        return min(math.sqrt(math.prod(sizes) / results), *sizes)
    if sizes == [values.size]:  # A running sum.
        return max(values.shape, default=1)
    return sum(sizes) / results


def _retyping(**names: str) -> Retyping:
    return {
        tf.as_dtype(old).as_datatype_enum: tf.as_dtype(new).as_datatype_enum
        for old, new in names.items()
    }


TO_FLOAT64 = _retyping(
    float16="float64",
    bfloat16="float64",
    float32="float64",
    float64="float64",
    complex64="complex128",
    complex128="complex128",
)
RETYPINGS = (TO_FLOAT64, _retyping(float16="float32", bfloat16="float32"), _retyping())
"""Maps from old to wider dtypes, widest first. Each op uses the first map with a kernel."""


class WidenedGraph:
    """A copy of a graph in which every float tensor between two ops is float64.

    Inputs are still fed in their original dtypes. `failures` says, for each op type, how many
    entries of `RETYPINGS` to skip, because TensorFlow could not run the op in those dtypes.
    """

    def __init__(
        self,
        source: Graph,
        outputs: Sequence[str],
        noise: RoundingNoise,
        failures: Mapping[str, int],
    ) -> None:
        proto = source.copy()
        self.narrow_ops: dict[str, str] = {}
        """The op types that cannot compute in float64, each with the dtype that it uses."""
        self.source, self.noise, self.failures = source, noise, failures
        self.callbacks = tf.Graph()  # The callbacks stay registered while this graph exists.
        body = _WidenedBody(self, source.proto.node, outputs, is_function=False)
        del proto.node[:]
        proto.node.extend(body.nodes)
        self.outputs = {name: body.widened(name) for name in outputs}
        for function in proto.library.function:
            self._widen_function(function)
        self.graph = Graph(proto)

    def _widen_function(self, function: FunctionDef) -> None:
        body = _WidenedBody(self, function.node_def, list(function.ret.values()), is_function=True)
        del function.node_def[:]
        function.node_def.extend(body.nodes)
        for name, edge in list(function.ret.items()):
            function.ret[name] = body.widened(edge)
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = TO_FLOAT64.get(argument.type, argument.type)
            argument.ClearField("experimental_full_type")
        function.attr.pop("_XlaMustCompile", None)


class _WidenedBody:
    """Holds the float64 version of the nodes of the main graph, or of one function."""

    def __init__(
        self,
        whole: WidenedGraph,
        originals: Collection[NodeDef],
        outputs: Iterable[str],
        *,
        is_function: bool,
    ) -> None:
        self.nodes: list[NodeDef] = []
        self._whole, self._is_function = whole, is_function
        edges = (*outputs, *(edge for node in originals for edge in node.input))
        self._used = set(map(self._normalised, edges))
        # A loop uses its back edge before that node is made, so we choose all new names first.
        self._wide_names = {
            edge: f"{node.name}/float64_{index}"
            for node in originals
            if rounding_class(node) is not RoundingClass.NEVER or self._gives_narrow(node)
            for index, edge in enumerate(self._output_edges(node))
            if edge in self._used and self._output_types(node)[index] in TO_FLOAT64
        }
        for node in originals:
            self._add_widened(node)

    def widened(self, edge: str) -> str:
        name = self._wide_names.get(self._normalised(edge))
        return edge if name is None else self._edge(name, "output")

    def _add_widened(self, node: NodeDef) -> None:
        ports, rounds = self._whole.source.input_ports(node), rounding_class(node)
        edges = [
            edge if port.is_ref else self.widened(edge)
            for edge, port in zip(node.input, ports, strict=False)
        ]
        floats = {i: port.type for i, port in enumerate(ports) if port.type in TO_FLOAT64}
        if rounds is RoundingClass.AS_FORMULA:
            for i, kind in floats.items():
                perturb = functools.partial(self._whole.noise.before_formula, _dtype(kind))
                edges[i] = self._add_callback(node, perturb, [(edges[i], kind)])
        operands = [(edges[i], kind) for i, kind in floats.items()]
        results = zip(self._output_edges(node), self._output_types(node), strict=True)
        retyped = self._add_retyped(node, node.name, edges)
        for index, (edge, kind) in enumerate(results):
            if edge not in self._wide_names:
                continue
            result = self._wide_output(retyped, index)
            noise, dtype = self._whole.noise, _dtype(kind)
            if rounds in (RoundingClass.AS_SUM, RoundingClass.AS_PRODUCTS):
                sums = self._add_on_absolute_values(node, edges, floats, index)
                perturb = functools.partial(noise.after_sum, dtype, rounds)
                result = self._add_callback(
                    node, perturb, [(result, kind), (sums, kind), *operands]
                )
            elif rounds is RoundingClass.ONCE:
                perturb = functools.partial(noise.after_arithmetic, dtype)
                result = self._add_callback(node, perturb, [(result, kind)])
            elif rounds is not RoundingClass.NEVER:
                perturb = functools.partial(noise.after_function, dtype)
                summed = operands[:1] if rounds is RoundingClass.AS_FORMULA else []
                result = self._add_callback(node, perturb, [(result, kind), *summed])
            if rounds is not RoundingClass.NEVER:
                self._note_if_narrow(retyped, index)
            name = self._wide_names[edge]
            self.nodes.append(make_node(name, "Identity", [result], T=TO_FLOAT64[kind]))

    def _add_retyped(self, original: NodeDef, name: str, edges: Sequence[str]) -> NodeDef:
        """Adds a copy of `original` in its widest dtypes, and a Cast for each narrower input."""
        node = self._retyped(original)
        node.name = name
        for i, port in enumerate(self._whole.source.input_ports(node)):
            node.input[i] = edges[i]
            if self._is_narrow(node, port.type) and not port.is_ref:
                node.input[i] = self._add_cast(node, edges[i], TO_FLOAT64[port.type], port.type)
        self.nodes.append(node)
        return node

    def _add_on_absolute_values(
        self, node: NodeDef, edges: Sequence[str], floats: Mapping[int, DataType], index: int
    ) -> str:
        absolute = [
            self._add_callback(node, _absolute, [(edge, floats[i])]) if i in floats else edge
            for i, edge in enumerate(edges)
        ]
        return self._wide_output(self._add_retyped(node, self._new_name(node), absolute), index)

    def _retyped(self, original: NodeDef) -> NodeDef:
        node = copy.deepcopy(original)
        node.ClearField("experimental_type")
        for key in ("_class", "_XlaMustCompile"):
            node.attr.pop(key, None)
        definition = op_definition(node.op)
        if definition is None or _keeps_its_dtypes(node):
            return node
        retypings = RETYPINGS[self._whole.failures.get(node.op, 0) :]
        for declared in definition.attr:
            value, allowed = attribute(original, declared.name), declared.allowed_values.list.type
            if declared.type == "type":
                node.attr[declared.name].type = _widest(value.type, retypings, allowed)
            elif declared.type == "list(type)":
                kinds = [_widest(kind, retypings, allowed) for kind in value.list.type]
                node.attr[declared.name].list.type[:] = kinds
        return node

    def _gives_narrow(self, node: NodeDef) -> bool:
        return any(self._is_narrow(node, kind) for kind in self._output_types(self._retyped(node)))

    def _is_narrow(self, node: NodeDef, kind: DataType) -> bool:
        """Returns whether `kind` is a float dtype below float64, and `node` is a built-in op."""
        return TO_FLOAT64.get(kind, kind) != kind and op_definition(node.op) is not None

    def _note_if_narrow(self, node: NodeDef, index: int) -> None:
        if self._is_narrow(node, kind := self._output_types(node)[index]):
            self._whole.narrow_ops[node.op] = tf.as_dtype(kind).name

    def _wide_output(self, node: NodeDef, index: int) -> str:
        edge, kind = self._output_edges(node)[index], self._output_types(node)[index]
        is_narrow = self._is_narrow(node, kind)
        return self._add_cast(node, edge, kind, TO_FLOAT64[kind]) if is_narrow else edge

    def _add_cast(self, beside: NodeDef, edge: str, old: DataType, new: DataType) -> str:
        self.nodes.append(make_node(self._new_name(beside), "Cast", [edge], SrcT=old, DstT=new))
        return self._edge(self.nodes[-1].name, "y")

    def _add_callback(
        self,
        beside: NodeDef,
        callback: Callable[..., np.ndarray],
        arguments: Sequence[tuple[str, DataType]],
    ) -> str:
        """Adds a Python callback whose result has the dtype of its first argument."""
        kinds = [TO_FLOAT64[kind] for _, kind in arguments]
        with self._whole.callbacks.as_default():
            quiet = np.errstate(all="ignore")(callback)
            node = copy.deepcopy(tf.numpy_function(quiet, [], tf.as_dtype(kinds[0])).op.node_def)
        node.name = self._new_name(beside)
        node.input[:] = [edge for edge, _ in arguments]
        node.attr["Tin"].list.type[:] = kinds
        self.nodes.append(node)
        return self._edge(node.name, "output")

    def _new_name(self, beside: NodeDef) -> str:
        return f"{beside.name}/float64/{len(self.nodes)}"

    def _output_types(self, node: NodeDef) -> list[DataType]:
        return [port.type for port in self._whole.source.output_ports(node)]

    def _output_edges(self, node: NodeDef) -> list[str]:
        return [
            f"{node.name}:{port.label}" if self._is_function else join_name(node.name, index)
            for index, port in enumerate(self._whole.source.output_ports(node))
        ]

    def _edge(self, node: str, port: str) -> str:
        return f"{node}:{port}:0" if self._is_function else node

    def _normalised(self, edge: str) -> str:
        return edge if self._is_function else plain_name(edge)


def _widest(kind: DataType, retypings: Sequence[Retyping], allowed: Sequence[int]) -> DataType:
    choices = (retyping.get(kind, kind) for retyping in retypings)
    return next((choice for choice in choices if not allowed or choice in allowed), kind)


def _dtype(kind: DataType) -> np.dtype:
    return DTYPES[tf.as_dtype(kind).name]


def _absolute(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values), values.dtype)
