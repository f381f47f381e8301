"""Rewrites a graph so that it computes in float64, with a callback wherever it would round."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from persistor.execution.float64.noise import Noise
from persistor.execution.float64.op_classes import Rounds, how_it_rounds, keeps_its_dtypes
from persistor.graphdef.nodes import attribute, input_ports, op_definition, output_ports
from persistor.graphdef.tensorflow import DataType, FunctionDef, GraphDef, NodeDef, tf
from persistor.tensors import DTYPES, join_name, plain_name

Retyping = Mapping[DataType, DataType]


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
"""The best first. An op takes the first that it has a kernel for."""


class WidenedGraph:
    """Every float tensor between two ops is float64. Inputs are fed in their own dtypes.

    `refusals` counts, by op type, the retypings that TensorFlow has turned out not to run.
    """

    def __init__(
        self, source: GraphDef, outputs: Sequence[str], noise: Noise, refusals: Mapping[str, int]
    ) -> None:
        self.graph = copy.deepcopy(source)
        self.narrow_ops: dict[str, str] = {}
        """The dtype in which each op type computes that does not do so in float64."""
        self.source, self.noise, self.refusals = source, noise, refusals
        self.callbacks = tf.Graph()  # TensorFlow forgets the callbacks with this graph.
        body = _Body(self, source.node, outputs, is_function=False)
        del self.graph.node[:]
        self.graph.node.extend(body.nodes)
        self.outputs = {name: body.widened(name) for name in outputs}
        for function in self.graph.library.function:
            self._widen_function(function)

    def _widen_function(self, function: FunctionDef) -> None:
        body = _Body(self, function.node_def, list(function.ret.values()), is_function=True)
        del function.node_def[:]
        function.node_def.extend(body.nodes)
        for name, edge in list(function.ret.items()):
            function.ret[name] = body.widened(edge)
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = TO_FLOAT64.get(argument.type, argument.type)
            argument.ClearField("experimental_full_type")
        function.attr.pop("_XlaMustCompile", None)


class _Body:
    """The widened nodes of the graph itself, or of one function."""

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
        self._used = set(map(self._spelt, edges))
        # A loop's back edge is read before it is written, so each tensor's name is settled first.
        self._wide_names = {
            edge: f"{node.name}/float64_{index}"
            for node in originals
            if how_it_rounds(node) is not Rounds.NEVER or self._gives_narrow(node)
            for index, edge in enumerate(self._output_edges(node))
            if edge in self._used and self._output_types(node)[index] in TO_FLOAT64
        }
        for node in originals:
            self._add_widened(node)

    def widened(self, edge: str) -> str:
        name = self._wide_names.get(self._spelt(edge))
        return edge if name is None else self._edge(name, "output")

    def _add_widened(self, node: NodeDef) -> None:
        ports, rounds = input_ports(node, self._whole.source), how_it_rounds(node)
        edges = [
            edge if port.is_ref else self.widened(edge)
            for edge, port in zip(node.input, ports, strict=False)
        ]
        floats = {i: port.type for i, port in enumerate(ports) if port.type in TO_FLOAT64}
        if rounds is Rounds.AS_FORMULA:
            for i, kind in floats.items():
                push = functools.partial(self._whole.noise.before_formula, _dtype(kind))
                edges[i] = self._add_callback(node, push, [(edges[i], kind)])
        operands = [(edges[i], kind) for i, kind in floats.items()]
        results = zip(self._output_edges(node), self._output_types(node), strict=True)
        retyped = self._add_retyped(node, node.name, edges)
        for index, (edge, kind) in enumerate(results):
            if edge not in self._wide_names:
                continue
            result = self._wide_output(retyped, index)
            noise, dtype = self._whole.noise, _dtype(kind)
            if rounds in (Rounds.AS_SUM, Rounds.AS_PRODUCTS):
                sums = self._add_on_absolute_values(node, edges, floats, index)
                push = functools.partial(noise.after_sum, dtype, rounds)
                result = self._add_callback(node, push, [(result, kind), (sums, kind), *operands])
            elif rounds is Rounds.ONCE:
                push = functools.partial(noise.after_arithmetic, dtype)
                result = self._add_callback(node, push, [(result, kind)])
            elif rounds is not Rounds.NEVER:
                push = functools.partial(noise.after_function, dtype)
                summed = operands[:1] if rounds is Rounds.AS_FORMULA else []
                result = self._add_callback(node, push, [(result, kind), *summed])
            if rounds is not Rounds.NEVER:
                self._note_if_narrow(retyped, index)
            self._add(self._wide_names[edge], "Identity", result, T=TO_FLOAT64[kind])

    def _add_retyped(self, original: NodeDef, name: str, edges: Sequence[str]) -> NodeDef:
        """With a cast before each input that it cannot take in float64."""
        node = self._retyped(original)
        node.name = name
        for i, port in enumerate(input_ports(node, self._whole.source)):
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
        if definition is None or keeps_its_dtypes(node):
            return node
        retypings = RETYPINGS[self._whole.refusals.get(node.op, 0) :]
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
        """A call by name has the ports of its function, all of which are widened."""
        return TO_FLOAT64.get(kind, kind) != kind and op_definition(node.op) is not None

    def _note_if_narrow(self, node: NodeDef, index: int) -> None:
        if self._is_narrow(node, kind := self._output_types(node)[index]):
            self._whole.narrow_ops[node.op] = tf.as_dtype(kind).name

    def _wide_output(self, node: NodeDef, index: int) -> str:
        edge, kind = self._output_edges(node)[index], self._output_types(node)[index]
        is_narrow = self._is_narrow(node, kind)
        return self._add_cast(node, edge, kind, TO_FLOAT64[kind]) if is_narrow else edge

    def _add_cast(self, beside: NodeDef, edge: str, old: DataType, new: DataType) -> str:
        return self._edge(self._add(self._new_name(beside), "Cast", edge, SrcT=old, DstT=new), "y")

    def _add_callback(
        self,
        beside: NodeDef,
        callback: Callable[..., np.ndarray],
        arguments: Sequence[tuple[str, DataType]],
    ) -> str:
        """Its result has the type of its first argument."""
        kinds = [TO_FLOAT64[kind] for _, kind in arguments]
        with self._whole.callbacks.as_default():
            quiet = np.errstate(all="ignore")(callback)
            node = copy.deepcopy(tf.numpy_function(quiet, [], tf.as_dtype(kinds[0])).op.node_def)
        node.name = self._new_name(beside)
        node.input[:] = [edge for edge, _ in arguments]
        node.attr["Tin"].list.type[:] = kinds
        self.nodes.append(node)
        return self._edge(node.name, "output")

    def _add(self, name: str, op: str, edge: str, **types: DataType) -> str:
        self.nodes.append(NodeDef(name=name, op=op, input=[edge]))
        for key, kind in types.items():
            self.nodes[-1].attr[key].type = kind
        return name

    def _new_name(self, beside: NodeDef) -> str:
        return f"{beside.name}/float64/{len(self.nodes)}"

    def _output_types(self, node: NodeDef) -> list[DataType]:
        return [port.type for port in output_ports(node, self._whole.source)]

    def _output_edges(self, node: NodeDef) -> list[str]:
        return [
            f"{node.name}:{port.label}" if self._is_function else join_name(node.name, index)
            for index, port in enumerate(output_ports(node, self._whole.source))
        ]

    def _edge(self, node: str, port: str) -> str:
        return f"{node}:{port}:0" if self._is_function else node

    def _spelt(self, edge: str) -> str:
        return edge if self._is_function else plain_name(edge)


def _widest(kind: DataType, retypings: Sequence[Retyping], allowed: Sequence[int]) -> DataType:
    choices = (retyping.get(kind, kind) for retyping in retypings)
    return next((choice for choice in choices if not allowed or choice in allowed), kind)


def _dtype(kind: DataType) -> np.dtype:
    return DTYPES[tf.as_dtype(kind).name]


def _absolute(values: np.ndarray) -> np.ndarray:
    return np.abs(values).astype(values.dtype, copy=False)
