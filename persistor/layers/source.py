"""Runs the source model one op at a time, so that any tensor can be given other values."""

import contextlib
import hashlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from persistor.errors import PersistorError
from persistor.execution.intermediates import loop_nodes
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph, run_on_tensorflow
from persistor.fixtures.stored import graph_file
from persistor.goldens.opening import open_spec, output_names
from persistor.goldens.sources import SourceFinder
from persistor.graphdef.editing import cut
from persistor.graphdef.effects import check_reads_no_files, check_side_effects
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import SHAPE_OPS, Graph, post_order, pre_order, value_dependents
from persistor.graphdef.graph_files import read_graph
from persistor.graphdef.interface import numpy_dtype, tensor_spec, value_outputs
from persistor.graphdef.nodes import data_inputs, make_node, source_node, unique_scope
from persistor.graphdef.state import without_next_state
from persistor.graphdef.tensorflow import NodeDef
from persistor.layers import op_kinds
from persistor.manifest.spec import FixtureSpec
from persistor.tensors import Arrays, TensorSpec, is_float, plain_name, split_name

Shapes = Mapping[str, tuple[int, ...]]

_OPS_WITH_KERNEL = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2")


@contextlib.contextmanager
def source_graph(
    spec: FixtureSpec, folder: Path, fed: Collection[str], outputs: Sequence[str]
) -> Iterator[Graph]:
    """Yields the source model's frozen graph: the golden's if it has one, or else a new one."""
    if stored := _stored_graph(folder, fed, outputs, trust=spec.trust):
        yield stored
        return
    with open_spec(spec, SourceFinder(fetch=False).find(spec)) as model:
        own = list(output_names(spec, model).values())
        needed = (tensor.name for tensor in model.open_inputs(own, fed) if not tensor.has_default)
        yield model.freeze([*fed, *needed], own).graph


def _stored_graph(
    folder: Path, fed: Collection[str], outputs: Sequence[str], *, trust: bool
) -> Graph | None:
    try:
        graph = read_graph(graph_file(folder))[0]
        if not trust:
            check_side_effects(graph, outputs, fed)
            check_reads_no_files(graph, outputs, fed)
    except PersistorError:
        return None
    return graph


class SourceModel:
    """The tensors of a graph that hold numbers and depend on its inputs.

    A loop or a branch counts as one op, because the graph cannot be cut inside it.
    """

    def __init__(self, graph: Graph, inputs: Arrays, outputs: Sequence[str]) -> None:
        self.graph = graph = _without_repeats(inline_calls(without_next_state(graph)), inputs)
        fed = {name: values.dtype for name, values in inputs.items()}
        self.dtypes = fed | _inner_dtypes(graph, inputs, outputs)
        """The dtype of each tensor, in an order in which the tensors can be computed."""
        self.fed = fed.keys()
        self.inputs = [name for name in inputs if _is_number(fed[name])]
        self.parents = {name: [] if name in fed else self._parents(name) for name in self.dtypes}
        self._children = defaultdict(list)
        for name, parents in self.parents.items():
            for parent in parents:
                self._children[parent].append(name)
        self._places = {name: place for place, name in enumerate(self.dtypes)}
        self._specs = {name: TensorSpec(name, dtype, None) for name, dtype in self.dtypes.items()}
        self._ops: dict[str, tuple[GraphRunner, Mapping[str, str]]] = {}
        scope = unique_scope("persistor_shape", graph)
        inner = (name for name in self.dtypes if name not in fed)
        self._shapes = {name: f"{scope}/{place}" for place, name in enumerate(inner)}
        measures = (
            make_node(node, "Shape", [name], T=_data_type(graph, name))
            for name, node in self._shapes.items()
        )
        measured = graph.with_nodes([*graph, *measures])
        self._whole = GraphRunner(measured, [*self.dtypes, *self._shapes.values()])

    def op(self, tensor: str) -> str:
        return self.graph.producer(tensor).op

    def place(self, tensor: str) -> int:
        return self._places[tensor]

    def has_free_batch(self, name: str) -> bool:
        shape = tensor_spec(self.graph, self.graph.producer(name), split_name(name)[1]).shape
        return shape is None or shape[:1] == (None,)

    def origin(self, tensor: str) -> str:
        """Returns the first tensor that holds the values of `tensor`, in any shape."""
        while op_kinds.is_copy(self.op(tensor)) and len(self.parents[tensor]) == 1:
            [tensor] = self.parents[tensor]
        return tensor

    def after(self, starts: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Yields `starts` and the tensors computed from them, nearest first, with their distances.

        The distance is the number of convolutions and matrix products on the way.
        """
        pending = sorted((0, self._places[name], name) for name in starts)
        seen = {name for _, _, name in pending}
        while pending:
            distance, _, name = heapq.heappop(pending)
            yield name, distance
            for child in (child for child in self._children[name] if child not in seen):
                seen.add(child)
                further = distance + op_kinds.is_product(self.op(child))
                heapq.heappush(pending, (further, self._places[child], child))

    def steps(self, tensor: str, known: Collection[str]) -> list[str]:
        """Returns the tensors to compute, in order, to get `tensor` from the `known` tensors."""

        def unknown(name: str) -> list[str]:
            return [read for read in self.reads(name) if read not in known]

        return list(post_order([tensor], unknown))

    def reads(self, tensor: str) -> Collection[str]:
        """Returns the tensors that `compute` needs for `tensor`, even if only for their shapes."""
        return self._op(tensor)[1].keys()

    def compute(self, tensor: str, known: Arrays) -> np.ndarray:
        """Runs the one op that gives `tensor`. `known` must have the tensors that the op reads."""
        runner, placeholders = self._op(tensor)
        runner.reset()
        feeds = {placeholder: known[name] for name, placeholder in placeholders.items()}
        return runner.run(feeds, [tensor])[tensor]

    def kernel(self, tensor: str) -> np.ndarray | None:
        """Returns the weights of the convolution or matrix product `tensor`, if it has any."""
        node = self.graph.producer(tensor)
        if node.op not in _OPS_WITH_KERNEL or len(self.parents[tensor]) != 1:
            return None
        name = plain_name(node.input[1])
        if not self.dtypes.keys().isdisjoint(self.graph.upstream([name])):
            return None
        return run_on_tensorflow(Subgraph(self.graph.prune([name]), {}, [name]))[name]

    def run(self, inputs: Arrays, tensors: Iterable[str]) -> tuple[Arrays, Shapes]:
        """Runs the whole model. Returns the values of `tensors`, and the shapes of all tensors."""
        wanted = [name for name in dict.fromkeys(tensors) if name not in inputs]
        self._whole.reset()
        found = self._whole.run(inputs, [*wanted, *self._shapes.values()])
        shapes = {name: tuple(found.pop(node).tolist()) for name, node in self._shapes.items()}
        return {**inputs, **found}, shapes | {name: fed.shape for name, fed in inputs.items()}

    def close(self) -> None:
        for runner in (self._whole, *(runner for runner, _ in self._ops.values())):
            runner.close()

    def _op(self, tensor: str) -> tuple[GraphRunner, Mapping[str, str]]:
        """Returns a runner for the op of `tensor`, and the Placeholder for each tensor it reads."""
        if tensor not in self._ops:
            own = source_node(tensor)
            others = [spec for name, spec in self._specs.items() if source_node(name) != own]
            graph, placeholders = cut(self.graph, others, [tensor])
            self._ops[tensor] = GraphRunner(graph, [*placeholders.values(), tensor]), placeholders
        return self._ops[tensor]

    def _parents(self, tensor: str) -> list[str]:
        def read(name: str) -> list[str]:
            node = self.graph.producer(name)
            if (name != tensor and name in self.dtypes) or node.op in SHAPE_OPS:
                return []
            edges = [plain_name(edge) for edge in data_inputs(node)]
            return [edges[split_name(name)[1]]] if node.op == "IdentityN" else edges

        return [name for name in pre_order(read(tensor), read) if name in self.dtypes]


def _without_repeats(graph: Graph, fed: Collection[str]) -> Graph:
    """Returns `graph` with each repeated computation done only once, as in a converted file."""
    edited, firsts, same = Graph(graph.copy()), dict[bytes, str](), dict[str, str]()
    kept = {*map(source_node, fed), *loop_nodes(edited.proto.node)}
    for node in edited.ordered():
        node.input[:] = [edge if edge[0] == "^" else same.get(edge, edge) for edge in node.input]
        if node.name in kept or edited.is_stateful(node.op) or node.op.startswith("Placeholder"):
            continue
        # The Identity after a Switch is the anchor of its branch, so it must stay.
        is_copy = node.op in ("Identity", "StopGradient") and len(node.input) == 1
        if is_copy and not graph.producer(node.input[0]).op.endswith(
            ("Switch", "Variable", "VariableV2")
        ):
            same[node.name] = node.input[0]
            continue
        # A digest is kept, because the value of a constant can be large.
        unnamed = NodeDef(op=node.op, input=node.input, attr=dict(node.attr))
        key = hashlib.sha256(unnamed.SerializeToString(deterministic=True)).digest()
        same[node.name] = firsts.setdefault(key, node.name)
    return Graph(edited.proto)


def _inner_dtypes(
    graph: Graph, fed: Collection[str], outputs: Sequence[str]
) -> dict[str, np.dtype]:
    """Returns the dtype of each tensor between `fed` and `outputs` at which `graph` can be cut."""
    nodes = graph.ordered(outputs, fed)
    switches = [node.name for node in nodes if node.op.endswith("Switch")]
    branches = graph.downstream(switches, lambda _, node: not node.op.endswith("Merge"))
    hidden = {*loop_nodes(nodes), *switches, *branches}
    live = value_dependents(graph, map(source_node, fed)) - hidden
    used = {*outputs, *(plain_name(edge) for node in nodes for edge in data_inputs(node))}
    dtypes = {}
    for node in (node for node in nodes if node.name in live and not _may_be_flow(node.op)):
        for name in (name for name in value_outputs(node, graph) if name in used):
            kinds = graph.output_types(node)
            dtype = numpy_dtype(kinds[split_name(name)[1]]) if kinds else None
            if dtype is not None and _is_number(dtype):
                dtypes[name] = dtype
    return dtypes


def _may_be_flow(op: str) -> bool:
    """Returns whether `op` may give a TensorArray's `flow`, a number that only orders its uses."""
    return op == "Exit" or (op.startswith("TensorArray") and "Gather" not in op)


def _is_number(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind in "iu"


def _data_type(graph: Graph, tensor: str) -> int:
    kinds = graph.output_types(graph.producer(tensor)) or []
    return int(kinds[split_name(tensor)[1]].as_datatype_enum)
