"""Single ops: how to describe one in a result, and how to take one out of its graph."""

import copy
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from persistor.errors import ModelError
from persistor.execution.subgraphs import GraphCutter, Subgraph, run_on_tensorflow, source_for
from persistor.graphdef.editing import data_positions, lift_constants
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.interface import numpy_dtype, value_outputs
from persistor.graphdef.nodes import (
    TRIVIAL_OPS,
    attribute,
    data_inputs,
    input_ports,
    op_definition,
    output_ports,
    unique_name,
)
from persistor.graphdef.tensorflow import (
    AttrValue,
    NameAttrList,
    NodeDef,
    TensorProto,
    TensorShapeProto,
    tf,
)
from persistor.results import Divergence
from persistor.tensors import Shape, as_array, dtype_name, shape_text

_LIST_ITEMS_SHOWN = 12
# The inputs of an op in a loop are recorded for this many first and this many last iterations.
_ITERATIONS_AT_EACH_END = 8
_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


def divergence_at(node: NodeDef, *, confirmed: bool = True) -> Divergence:
    described = tuple(attributes(node).items())
    return Divergence(node.name, node.op, described, data_dtype(node), confirmed=confirmed)


def typed_ops(subgraph: Subgraph) -> tuple[tuple[str, str], ...]:
    """Returns the distinct (op type, dtype) pairs that the outputs need, with placeholders."""
    nodes = subgraph.graph.executed(subgraph.outputs, subgraph.inputs)
    nodes += [node for node in subgraph.graph if node.name in subgraph.inputs]
    return tuple(sorted({(node.op, data_dtype(node)) for node in nodes}))


def data_dtype(node: NodeDef) -> str:
    """Returns the dtype that `node` computes on: its attribute `T`, or its first tensor's dtype."""
    return _item_text("type", kind) if (kind := attribute(node, "T").type) else port_dtype(node)


def port_dtype(node: NodeDef, graph: Graph | None = None) -> str:
    """Returns the first input or output dtype of `node` that is not resource or variant."""
    if graph is None:
        ports = [*input_ports(node), *output_ports(node)]
    else:
        ports = [*graph.input_ports(node), *graph.output_ports(node)]
    dtypes = (tf.as_dtype(port.type).base_dtype.name for port in ports if port.type)
    return next((name for name in dtypes if name not in ("resource", "variant")), "")


def attributes(node: NodeDef) -> dict[str, str]:
    """Returns the attributes of `node` as text, including those left at their defaults."""
    definition = op_definition(node.op)
    declared = definition.attr if definition else ()
    values = {a.name: a.default_value for a in declared if a.HasField("default_value")}
    values |= {key: node.attr[key] for key in node.attr if not key.startswith("_")}
    return {key: _value_text(values[key]) for key in sorted(values)}


def _value_text(value: AttrValue) -> str:
    kind = value.WhichOneof("value")
    if kind != "list":
        return _item_text(kind, getattr(value, kind)) if kind else ""
    items = [(field.name, item) for field, held in value.list.ListFields() for item in held]
    texts = [_item_text(*item) for item in items[:_LIST_ITEMS_SHOWN]]
    if len(items) > len(texts):
        texts.append("...")
    return f"[{', '.join(texts)}]"


def _item_text(kind: str, item: object) -> str:
    match item:
        case bytes():
            return item[:80].decode(errors="replace")
        case float():
            return f"{item:.7g}"
        case int() if kind == "type":
            return tf.as_dtype(item).name if item else "none"
        case TensorShapeProto():
            return shape_text(
                None if item.unknown_rank else [None if d.size < 0 else d.size for d in item.dim]
            )
        case TensorProto():
            return _item_text("type", item.dtype) + _item_text("shape", item.tensor_shape)
        case NameAttrList():
            return item.name
    return str(item).lower()


@dataclass(frozen=True)
class Iteration:
    """The ops inside one loop, branch or function, with the inputs they had in one execution."""

    function: str
    """The name of the function that contains the ops. Empty for TensorFlow 1 control flow."""
    ops: list[NodeDef]
    inputs: dict[str, Sequence[np.ndarray]]
    graph: Graph

    def isolated(self, ops: Sequence[NodeDef]) -> Subgraph:
        """Returns a subgraph in which each of `ops` runs by itself, on its recorded inputs."""
        nodes, inputs, outputs = [], {}, []
        for original in ops:
            node = copy.deepcopy(original)
            data = data_positions(node, self.graph)
            del node.input[:]
            for position, values in enumerate(self.inputs[node.name]):
                name = unique_name(f"{node.name}/input_{position}", self.inputs)
                nodes.append(source_for(name, values, is_fed=position in data))
                node.input.append(name)
                if position in data:
                    inputs[name] = values
            nodes.append(node)
            outputs += value_outputs(node, self.graph)
        return Subgraph(self.graph.with_nodes(nodes), inputs, outputs)


def inner_iterations(subgraph: Subgraph, cutter: GraphCutter) -> Iterator[Iteration]:
    """Yields the ops inside loops, branches and functions, with their inputs in each iteration.

    TensorFlow cannot fetch tensors there. So it runs a copy of the subgraph in which a Python
    callback before each op records that op's inputs. If that run fails, nothing is yielded.
    """
    hidden = {node.name for node in subgraph.ops if not cutter.outputs_of(node)}
    if not (hidden or subgraph.graph.functions):
        return
    proto = subgraph.graph.copy()
    bodies = {"": proto.node} | {f.signature.name: f.node_def for f in proto.library.function}
    with tf.Graph().as_default() as owner:  # The callbacks live only as long as this graph.
        recorders = {name: _add_recorders(body, subgraph.graph) for name, body in bodies.items()}
    try:
        run_on_tensorflow(Subgraph(Graph(proto), subgraph.inputs, subgraph.outputs))
    except ModelError:
        return
    del owner
    recorders[""] = [recorder for recorder in recorders[""] if recorder.node.name in hidden]
    for number in range(2 * _ITERATIONS_AT_EACH_END):
        for function, in_body in recorders.items():
            recorded = [(recorder.node, [*recorder.first, *recorder.last]) for recorder in in_body]
            reached = [(node, runs[number]) for node, runs in recorded if number < len(runs)]
            inputs = {node.name: values for node, values in reached}
            yield Iteration(function, [node for node, _ in reached], inputs, subgraph.graph)


@dataclass
class _InputRecorder:
    """Keeps the inputs of one op from its first and its last few executions."""

    node: NodeDef
    first: list[Sequence[np.ndarray]] = field(default_factory=list)
    last: deque[Sequence[np.ndarray]] = field(
        default_factory=lambda: deque(maxlen=_ITERATIONS_AT_EACH_END)
    )

    def record(self, *inputs: np.ndarray) -> list[np.ndarray]:
        kept = self.first if len(self.first) < _ITERATIONS_AT_EACH_END else self.last
        kept.append([as_array(values).copy() for values in inputs])
        return []


def _add_recorders(
    body: "RepeatedCompositeFieldContainer[NodeDef]", graph: Graph
) -> list[_InputRecorder]:
    recorders, taken = [], {node.name for node in body}
    for node in NodeIndex(list(body)).ordered():
        ports = graph.input_ports(node)
        takes_values = all(
            port.type and not port.is_ref and numpy_dtype(tf.as_dtype(port.type)) is not None
            for port in ports
        )
        is_plain = not node.op.endswith(_CONTROL_FLOW) and not graph.called_functions([node])
        if not (ports and takes_values and is_plain and value_outputs(node, graph)):
            continue
        recorders.append(_InputRecorder(copy.deepcopy(node)))
        inputs = [tf.compat.v1.placeholder(port.type) for port in ports]
        callback = body.add()
        callback.CopyFrom(tf.numpy_function(recorders[-1].record, inputs, []).node_def)
        callback.name = unique_name(f"{node.name}/recorder", taken)
        callback.input[:] = list(node.input)
        node.input.append(f"^{callback.name}")
    return recorders


@dataclass(frozen=True)
class SingleOp:
    """One op of a graph, ready to be stored as a fixture of its own."""

    node: NodeDef
    subgraph: Subgraph
    """The op alone, or with the ops that it needs: its whole loop, or a table's initialiser."""
    dtype: str
    shape: Shape | None
    """The shape of the op's first input. `dtype` is the dtype of that input."""
    digest: str
    """A hash of the op type, the attributes and the inputs' dtypes and shapes."""


def distinct_ops(runs: Sequence[Subgraph]) -> Iterator[SingleOp]:
    """Yields the ops of `runs`, skipping repeats of the same type, attributes and input shapes."""
    seen = set()
    for node, subgraph in itertools.chain.from_iterable(map(_each_op_alone, runs)):
        inputs = _input_kinds(node, subgraph)
        settings = [
            (key, node.attr[key].SerializeToString(deterministic=True))
            for key in sorted(node.attr)
            if not key.startswith("_")
        ]
        digest = hashlib.sha256(repr((node.op, settings, inputs)).encode()).hexdigest()
        if digest not in seen:
            seen.add(digest)
            dtype, shape, _ = next((kind for kind in inputs if kind[0]), ("", None, None))
            yield SingleOp(node, with_constants_fed(subgraph), dtype, shape, digest)


def with_constants_fed(subgraph: Subgraph) -> Subgraph:
    """Turns constant data into inputs, since a converter would fold an op on constants away."""
    graph, constants = lift_constants(subgraph.graph, subgraph.outputs)
    return Subgraph(graph, {**subgraph.inputs, **constants}, subgraph.outputs)


def _each_op_alone(whole: Subgraph) -> Iterator[tuple[NodeDef, Subgraph]]:
    cutter = GraphCutter(whole)
    ops = [node for node in cutter.order if node.op not in TRIVIAL_OPS]
    yield from ((node, cutter.isolated([node])) for node in ops if cutter.outputs_of(node))
    if whole.graph.functions or not all(map(cutter.outputs_of, ops)):
        for iteration in inner_iterations(whole, cutter):
            inner = (node for node in iteration.ops if node.op not in TRIVIAL_OPS)
            yield from ((node, iteration.isolated([node])) for node in inner)


def _input_kinds(node: NodeDef, subgraph: Subgraph) -> list[tuple[str, Shape | None, object]]:
    """Returns (dtype, shape, value) for each input. Only settings like an axis have a value."""
    graph, kinds = subgraph.graph, list[tuple[str, Shape | None, object]]()
    data = data_positions(node, graph)
    for position, edge in enumerate(data_inputs(graph.nodes[node.name])):
        source = graph.producer(edge)
        if (values := subgraph.inputs.get(edge)) is not None:
            kinds.append((dtype_name(values.dtype), values.shape, None))
        elif source.op == "Const":
            values = as_array(tf.make_ndarray(source.attr["value"].tensor), edge)
            setting = values.tolist() if position not in data and values.dtype.kind == "i" else None
            kinds.append((dtype_name(values.dtype), values.shape, setting))
        else:
            kinds.append(("", None, source.op))
    return kinds
