"""Finds the predictions in a graph that also holds a loss, gradients, summaries and savers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from persistor.graphdef.graph import reachable
from persistor.graphdef.interface import PIPELINE_OPS, input_specs, likely_outputs, value_outputs
from persistor.graphdef.nodes import data_inputs, nodes_by_name, source_node
from persistor.graphdef.tensorflow import GraphDef, MetaGraphDef, NodeDef
from persistor.models.freezing.variables import VARIABLES
from persistor.models.meta_files import collected
from persistor.tensors import plain_name

_OUTPUT_COLLECTIONS = ("outputs", "output", "predictions", "prediction", "logits")
_GRADIENT = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_LAYER = re.compile("MatMul|Conv|Gather|Einsum|LSTM|GRU|While")
_NO_PREDICTION = re.compile(
    "^(Shape|Size|Rank|Assert|Save|ZerosLike|OnesLike|Optional|Stack)"
    "|Assign|Apply|Summary|Scatter(Add|Sub|Update)$"
)
_CONTROL_FLOW = re.compile("Switch|Enter|Exit|NextIteration|LoopCond|TensorArray|TensorList")
_RESHAPING = frozenset({"Reshape", "Identity", "Cast", "Squeeze", "Neg"})


def predictions(meta: MetaGraphDef, graph: GraphDef) -> list[str]:
    """What the author collected as outputs, or else the last tensors that need no labels."""
    nodes = nodes_by_name(graph)
    for key in _OUTPUT_COLLECTIONS:
        if named := [plain_name(n) for n in collected(meta, key) if source_node(n) in nodes]:
            return list(dict.fromkeys(named))
    flow = _Flow(graph)
    weights = flow.after(node.name for node in graph.node if node.op in VARIABLES)
    inputs = [spec.name for spec in input_specs(graph) if spec.shape != () and not spec.has_default]
    reach = {name: flow.after([name]) for name in inputs}
    from_inputs = set().union(*reach.values())
    layers = {
        node.name
        for node in graph.node
        if _LAYER.search(node.op) and (weights - from_inputs).intersection(data_inputs(node))
    }
    features = [name for name in inputs if not layers or reach[name] & layers]
    scopes = tuple(f"{n.rpartition('/')[0]}/" for n in collected(meta, "losses") if "/" in n)
    in_loss_scopes = [
        n for n in nodes if n.startswith(scopes) and not any(x.startswith(scopes) for x in layers)
    ]
    loss = flow.after([*(name for name in inputs if name not in features), *in_loss_scopes])
    forward = (flow.after(features) & weights) - loss
    ends = [
        name
        for name, node in nodes.items()
        if name in forward and not _CONTROL_FLOW.search(node.op) and not _is_scalar(node)
    ]
    scored = [
        _before_reshaping(nodes, name)
        for name in ends
        if any(consumer.name in loss for consumer in flow.consumers[name])
    ]
    # An unused tensor before the logits, such as an RNN's final state, is a by-product.
    late = flow.after(scored) if scored else forward
    unused = [name for name in ends if name in late and not flow.is_used(name)]
    chosen = unused or _last(flow, scored) or _last(flow, ends)
    return [n for name in chosen for n in value_outputs(nodes[name], graph)[:1]] or likely_outputs(
        graph
    )


class _Flow:
    """Where values go, outside of gradients, updates and summaries."""

    def __init__(self, graph: GraphDef) -> None:
        self._pipelines = {node.name for node in graph.node if node.op in PIPELINE_OPS}
        self._used: set[str] = set()
        self.consumers: dict[str, list[NodeDef]] = defaultdict(list)
        probabilities = {node.name for node in graph.node if node.op in ("Softmax", "Sigmoid")}
        for node in graph.node:
            if _GRADIENT.search(node.name):
                continue
            sources = set(map(source_node, node.input))
            self._used |= sources - probabilities if node.op.endswith("Summary") else sources
            if not _NO_PREDICTION.search(node.op):
                for edge in data_inputs(node):
                    self.consumers[self._key(edge)].append(node)

    def is_used(self, name: str) -> bool:
        return name in self._used

    def after(self, starts: Iterable[str]) -> set[str]:
        """`starts`, and the nodes that are computed from them."""
        return reachable(starts, lambda name: (node.name for node in self.consumers[name]))

    def _key(self, edge: str) -> str:
        # Features and labels come out of one pipeline node, and must be told apart.
        return edge if source_node(edge) in self._pipelines else source_node(edge)


def _is_scalar(node: NodeDef) -> bool:
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    return bool(shapes) and not shapes[0].unknown_rank and not shapes[0].dim


def _before_reshaping(nodes: dict[str, NodeDef], name: str) -> str:
    """A loss function first flattens or casts the logits, under its own scope."""
    while nodes[name].op in _RESHAPING and re.search("loss|entropy", name, re.IGNORECASE):
        name = source_node(nodes[name].input[0])
    return name


def _last(flow: _Flow, names: list[str]) -> list[str]:
    """Those that none of the others is computed from."""
    candidates = dict.fromkeys(names)
    return [name for name in candidates if not (flow.after([name]) - {name}) & candidates.keys()]
