"""Finds out how graphs use their ops, for `persistor coverage`. It loads TensorFlow.

Fixtures, a user's model and the catalogue are all measured in the same way: each node gives an
`OpUse`, and a `Tally` collects the dtypes, attribute values and edges of each op's uses.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.compare.differences import widen
from persistor.divergence.ops import attributes, port_dtype
from persistor.errors import ModelError
from persistor.execution.intermediates import fetch_live
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.nodes import TRIVIAL_OPS, data_inputs, op_definition, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.suite.catalogue import definitions, written_cases
from persistor.suite.coverage import Traits
from persistor.suite.labels import HIGH_RANK, LONG_AXIS, Edge, edges_that_hold
from persistor.suite.wiring import signature
from persistor.tensors import Arrays, as_array, is_float, join_name


@dataclass(frozen=True)
class SeenOperand:
    port: str
    values: np.ndarray | None
    """The values of this input of a node. None if they are unknown, as inside a graph function."""
    is_constant: bool
    has_unknown_size: bool


@dataclass(frozen=True)
class OpUse:
    op: str
    dtype: str
    attributes: Mapping[str, str]
    """Each attribute's value as text, including defaults, but not the one that sets `dtype`."""
    defaults: Mapping[str, str]
    edges: set[Edge]


def uses_in(
    graph: Graph, nodes: Sequence[NodeDef], outputs: Sequence[str], values: Arrays
) -> Iterator[OpUse]:
    """Yields an OpUse for each of `nodes` and each node in the functions that they call."""
    every = graph.with_function_bodies(nodes)
    computing = [node for node in every if node.op not in TRIVIAL_OPS]
    consumed = {*outputs, *(edge for node in nodes for edge in data_inputs(node))}
    for position, node in enumerate(every):
        is_outer = position < len(nodes)
        given, defaults = attributes(node), attributes(NodeDef(op=node.op))
        data_attribute = _data_attribute(node.op)
        tensors = [join_name(node.name, i) for i in range(len(graph.output_ports(node)))]
        dtype = given.pop(data_attribute, "") or port_dtype(node, graph)
        settings = {key: text for key, text in given.items() if _is_a_setting(node, key)}
        found = {
            Edge.DEFAULTS_LEFT_OUT: any(key not in node.attr for key in defaults),
            Edge.CHAIN: len(computing) > 1,
            Edge.UNUSED_OUTPUT: is_outer and not consumed.issuperset(tensors),
        }
        edges = {*edges_that_hold(found), *_of_attributes(settings, defaults)}
        edges.update(_of_operands(list(_operands(node, graph, values))) if is_outer else ())
        yield OpUse(node.op, dtype, settings, defaults, edges)


def _data_attribute(op: str) -> str:
    return (signature(op).data_attribute or "") if op in definitions() else "T"


def _is_a_setting(node: NodeDef, key: str) -> bool:
    """Whether the attribute `key` is an option of the op, and not a tensor, function or name."""
    definition = op_definition(node.op)
    kinds = {attribute.name: attribute.type for attribute in definition.attr} if definition else {}
    return kinds.get(key, "string") not in ("tensor", "func", "list(func)") and key != "shared_name"


def _operands(node: NodeDef, graph: Graph, values: Arrays) -> Iterator[SeenOperand]:
    for edge, port in zip(data_inputs(node), graph.input_ports(node), strict=False):
        made = graph.origin(edge) if source_node(edge) in graph.nodes else NodeDef()
        known = values.get(edge)
        if known is None and made.op == "Const":
            known = as_array(tf.make_ndarray(made.attr["value"].tensor), made.name)
        shape = made.attr["shape"].shape if "shape" in made.attr else None
        is_open = shape is not None and (shape.unknown_rank or any(d.size < 0 for d in shape.dim))
        yield SeenOperand(
            port.label.partition(":")[0],
            known,
            is_constant=made.op == "Const",
            has_unknown_size=made.op == "Placeholder" and is_open,
        )


# In float32, exp(_LARGE) is about to overflow, and 1 + _TINY**2 rounds to 1.
_LARGE, _TINY = 88.0, 1e-4
_MOST_VALUES_READ = 100_000
_INDEX = re.compile(
    r"axis|axes|dims?$|begin|end$|^strides$|shift|indices|perm|size|shape|^k$|_ids$"
)
_WINDOW_FILTERS = ("filter", "filter_sizes")


def _of_attributes(settings: Mapping[str, str], defaults: Mapping[str, str]) -> Iterator[Edge]:
    for key, text in settings.items():
        numbers = [int(number) for number in re.findall(r"-?\d+", text)]
        found = {
            Edge.ATTRIBUTE: defaults.get(key, text) != text,
            Edge.NEGATIVE_INDEX: bool(_INDEX.search(key)) and min(numbers, default=0) < 0,
            Edge.MASKS: key.endswith("_mask") and any(numbers),
            Edge.PADDING: key == "padding" and text != "VALID",
            Edge.STRIDE: key == "strides" and max(numbers, default=1) > 1,
            Edge.DILATION: key in ("dilations", "rates") and max(numbers, default=1) > 1,
            Edge.KERNEL_SHAPE: key in ("ksize", "ksizes") and _is_even_or_flat(numbers[1:-1]),
        }
        yield from edges_that_hold(found)


def _of_operands(operands: Sequence[SeenOperand]) -> Iterator[Edge]:
    found = {
        Edge.UNKNOWN_SIZE: any(operand.has_unknown_size for operand in operands),
        Edge.FED_OPERAND: bool(operands) and not any(operand.is_constant for operand in operands),
        Edge.BROADCAST: len({o.values.shape for o in operands if o.values is not None}) > 1,
    }
    yield from edges_that_hold(found)
    for position, operand in enumerate(operands):
        if (values := operand.values) is None:
            continue
        if values.dtype.kind == "i" and _INDEX.search(operand.port):
            yield from _of_indices(operand, values)
        elif position == 0 or not operand.is_constant or is_float(values.dtype):
            yield from (*_of_shape(operand, values), *_of_data(values))


def _of_indices(operand: SeenOperand, values: np.ndarray) -> Iterator[Edge]:
    if (values < 0).any():
        yield Edge.NEGATIVE_INDEX
    if operand.port.endswith(("indices", "_ids")) and np.unique(values).size < values.size:
        yield Edge.DUPLICATES
    yield from _of_shape(operand, values) if not operand.is_constant else ()


def _of_shape(operand: SeenOperand, values: np.ndarray) -> Iterator[Edge]:
    found = {
        Edge.EMPTY: values.size == 0,
        Edge.SCALAR: values.ndim == 0,
        Edge.LONG: max(values.shape, default=0) >= LONG_AXIS,
        Edge.HIGH_RANK: values.ndim >= HIGH_RANK,
        Edge.KERNEL_SHAPE: operand.port in _WINDOW_FILTERS and _is_even_or_flat(values.shape[:2]),
    }
    yield from edges_that_hold(found)


def _of_data(values: np.ndarray) -> Iterator[Edge]:
    if not is_float(values.dtype) and values.dtype.kind not in "iu":
        return
    numbers = widen(values.reshape(-1)[:_MOST_VALUES_READ])
    finite = numbers[np.isfinite(numbers)]
    sizes = np.abs(finite)
    large = _LARGE if is_float(values.dtype) else np.iinfo(values.dtype).max / 32
    found = {
        Edge.NAN: np.isnan(numbers).any(),
        Edge.INFINITY: np.isinf(numbers).any(),
        Edge.MIXED_SIGNS: (numbers < 0).any() and (numbers > 0).any(),
        Edge.ZERO: (finite == 0).any(),
        Edge.LARGE: (sizes >= large).any(),
        Edge.TINY: ((sizes > 0) & (sizes <= _TINY)).any(),
        Edge.TIES: np.unique(finite).size < finite.size,
        Edge.THRESHOLD: (sizes % 1 == 0.5).any(),
    }
    yield from edges_that_hold(found)


def _is_even_or_flat(sides: list[int] | tuple[int, ...]) -> bool:
    return len(set(sides)) > 1 or any(side % 2 == 0 for side in sides)


_WORD = re.compile(r"[A-Za-z_]\w*")
_NOT_FINITE = ("inf", "nan")


class Tally:
    """Collects the dtypes, attribute values and edge cases with which each op is used.

    Unless `exact_values` is true, a numeric attribute is recorded only as `default` or `other`.
    """

    def __init__(self, *, exact_values: bool) -> None:
        self.ops: dict[str, Traits] = defaultdict(Traits)
        self._exact_values = exact_values

    def add_subgraph(self, subgraph: Subgraph, *, run: bool) -> None:
        """Counts the nodes of `subgraph`. If `run` is true, runs it to see each node's inputs."""
        graph, values = subgraph.graph, dict(subgraph.inputs)
        nodes = graph.needed(subgraph.outputs, subgraph.inputs)
        if run:
            edges = {edge for node in nodes for edge in data_inputs(node) if edge not in values}
            computed = [
                edge
                for edge in sorted(edges)
                if graph.origin(edge).op != "Const"
                if edge in value_outputs(graph.producer(edge), graph)
            ]
            with contextlib.suppress(ModelError):  # Its ops and attributes still count.
                values |= fetch_live(graph, subgraph.inputs, computed)[0]
        fed = [node for node in graph if node.name in subgraph.inputs and not node.input]
        self._add(list(uses_in(graph, [*fed, *nodes], subgraph.outputs, values)))

    def add_catalogue(self, ops: Iterable[str]) -> None:
        """Counts the written cases of `ops`. An edge case must be both declared and observed."""
        for op in ops:
            for case in (case for case in written_cases(op) if not case.needs_repair):
                graph = Graph(GraphDef.FromString(case.graph()))
                uses = uses_in(graph, list(graph), case.outputs, case.inputs())
                meant = {edge.label for edge in case.edges}
                self._add([use for use in uses if use.op == op], meant)

    def _add(self, uses: list[OpUse], edges: set[str] | None = None) -> None:
        for op in {use.op for use in uses}:
            self.ops[op].fixtures += 1
        for use in uses:
            traits = self.ops[use.op].aspects
            traits["dtypes"].update([use.dtype] if use.dtype else [])
            traits["attributes"].update(filter(None, (self._value(use, k) for k in use.attributes)))
            seen = {edge.label for edge in use.edges}
            traits["edges"] |= seen if edges is None else seen & edges

    def _value(self, use: OpUse, key: str) -> str | None:
        text = use.attributes[key]
        if self._exact_values or (_WORD.fullmatch(text) and text not in _NOT_FINITE):
            return f"{key}={text}"
        if key not in use.defaults:
            return None
        return f"{key}={'default' if text == use.defaults[key] else 'other'}"
