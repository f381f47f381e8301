"""The order in which ops are suspected, and how the guilty one is described."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from persistor.graphdef.nodes import needed_nodes, op_definition, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.results import Divergence
from persistor.tensors import shape_text

_LIST_ITEMS_SHOWN = 12


def graph_order(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The nodes behind `outputs` in the file's order, but each after its inputs."""
    needed = {node.name for node in needed_nodes(graph, outputs, fed)}
    return in_order([node for node in graph.node if node.name in needed])


def in_order(nodes: list[NodeDef]) -> list[NodeDef]:
    """Also for a function's body. A loop's back edge does not count as an input."""
    forward = {node.name for node in nodes if not node.op.endswith("NextIteration")}
    consumers, waiting = defaultdict(list), []
    for position, node in enumerate(nodes):
        sources = {edge.removeprefix("^").partition(":")[0] for edge in node.input} & forward
        waiting.append(len(sources))
        for source in sources:
            consumers[source].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in consumers[ordered[-1].name]:
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    return ordered


def origin(tensor: str, nodes: Mapping[str, NodeDef]) -> NodeDef:
    """The node that made a tensor's values, behind any Identity."""
    node = nodes[source_node(tensor)]
    for _ in nodes:  # A damaged graph may go round in a circle.
        if node.op != "Identity" or not node.input:
            break
        node = nodes[source_node(node.input[0])]
    return node


def divergence_at(node: NodeDef) -> Divergence:
    return Divergence(node.name, node.op, tuple(attributes(node).items()))


def attributes(node: NodeDef) -> dict[str, str]:
    """With the defaults that the node leaves out, since an importer must know those too."""
    definition = op_definition(node.op)
    declared = definition.attr if definition else ()
    values = {a.name: a.default_value for a in declared if a.HasField("default_value")}
    values |= {key: node.attr[key] for key in node.attr if not key.startswith("_")}
    return {key: _value_text(values[key]) for key in sorted(values)}


def _value_text(value: NodeDef) -> str:
    kind = value.WhichOneof("value")
    if kind != "list":
        return _item_text(kind, getattr(value, kind)) if kind else ""
    items = [(field.name, item) for field, held in value.list.ListFields() for item in held]
    texts = [_item_text(*item) for item in items[:_LIST_ITEMS_SHOWN]]
    return f"[{', '.join(texts)}{', ...' * (len(items) > len(texts))}]"


def _item_text(kind: str, item: NodeDef) -> str:
    match kind:
        case "s":
            return item[:80].decode(errors="replace")
        case "f":
            return f"{item:.7g}"
        case "type":
            return tf.as_dtype(item).name if item else "none"
        case "shape":
            return shape_text(None if item.unknown_rank else tf.TensorShape(item).as_list())
        case "tensor":
            return _item_text("type", item.dtype) + _item_text("shape", item.tensor_shape)
        case "func":
            return item.name
    return str(item).lower()
