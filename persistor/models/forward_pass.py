"""Guesses the predictions of a graph that also holds a loss, gradients, summaries and savers."""

import re
from collections.abc import Iterable, Mapping

from persistor.graphdef.graph import Graph, pre_order, reachable
from persistor.graphdef.interface import PIPELINE_OPS, input_specs, likely_outputs, value_outputs
from persistor.graphdef.nodes import data_inputs, source_node
from persistor.graphdef.tensorflow import MetaGraphDef, NodeDef
from persistor.graphdef.variables import VARIABLES
from persistor.models.saved_files import collected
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


def predictions(meta: MetaGraphDef, graph: Graph) -> list[str]:
    """Returns likely outputs: a collection such as `outputs`, or the tensors before the loss."""
    nodes = graph.nodes
    for key in _OUTPUT_COLLECTIONS:
        if named := [plain_name(n) for n in collected(meta, key) if source_node(n) in nodes]:
            return list(dict.fromkeys(named))
    flow = _ForwardFlow(graph)
    weights = flow.after(node.name for node in graph if node.op in VARIABLES)
    inputs = [spec.name for spec in input_specs(graph) if spec.shape != () and not spec.has_default]
    reach = {name: flow.after([name]) for name in inputs}
    from_inputs = set().union(*reach.values())
    layers = {
        node.name
        for node in graph
        if _LAYER.search(node.op) and (weights - from_inputs).intersection(data_inputs(node))
    }
    # An input that reaches no layer with weights holds labels, and what follows it is the loss.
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
        _before_reshaping(nodes, name) for name in ends if not loss.isdisjoint(flow.consumers(name))
    ]
    # An unused tensor before the logits, such as an RNN's final state, is not a prediction.
    late = flow.after(scored) if scored else forward
    unused = [name for name in ends if name in late and not flow.is_used(name)]
    chosen = unused or flow.last(scored) or flow.last(ends)
    tensors = [tensor for name in chosen for tensor in value_outputs(nodes[name], graph)[:1]]
    return tensors or likely_outputs(graph)


class _ForwardFlow:
    """Follows values through a graph, ignoring gradients, updates and summaries."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._gradients = {node.name for node in graph if _GRADIENT.search(node.name)}
        self._ignored = self._gradients | {n.name for n in graph if _NO_PREDICTION.search(n.op)}

    def consumers(self, tensor: str) -> list[str]:
        producer = self._graph.producer(tensor)
        nodes = self._graph.data_consumers(producer.name)
        # Features and labels are two outputs of one pipeline node, and we must keep them apart.
        if producer.op in PIPELINE_OPS:
            nodes = [node for node in nodes if tensor in data_inputs(node)]
        return [node.name for node in nodes if node.name not in self._ignored]

    def is_used(self, name: str) -> bool:
        """Returns whether a node is used, except by gradients or by a summary of probabilities."""
        is_probability = self._graph.nodes[name].op in ("Softmax", "Sigmoid")
        return any(
            node.name not in self._gradients
            and not (is_probability and node.op.endswith("Summary"))
            for node in self._graph.consumers(name)
        )

    def after(self, starts: Iterable[str]) -> set[str]:
        """Returns `starts`, and the nodes that are computed from them."""
        return reachable(starts, self.consumers)

    def last(self, names: Iterable[str]) -> list[str]:
        """Returns the nodes in `names` that no other node in `names` depends on."""
        candidates = dict.fromkeys(names)
        return [
            name
            for name in candidates
            if not any(n != name and n in candidates for n in pre_order([name], self.consumers))
        ]


def _is_scalar(node: NodeDef) -> bool:
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    return bool(shapes) and not shapes[0].unknown_rank and not shapes[0].dim


def _before_reshaping(nodes: Mapping[str, NodeDef], name: str) -> str:
    """Returns the node of the logits, going back from `name` past a loss's reshapes and casts."""
    while nodes[name].op in _RESHAPING and re.search("loss|entropy", name, re.IGNORECASE):
        name = source_node(nodes[name].input[0])
    return name
