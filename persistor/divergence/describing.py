"""Describes the op at fault."""

from persistor.execution.pieces import Piece
from persistor.graphdef.nodes import (
    attribute,
    input_ports,
    needed_nodes,
    op_definition,
    output_ports,
    with_function_bodies,
)
from persistor.graphdef.tensorflow import (
    AttrValue,
    GraphDef,
    NameAttrList,
    NodeDef,
    TensorProto,
    TensorShapeProto,
    tf,
)
from persistor.results import Divergence
from persistor.tensors import shape_text

_LIST_ITEMS_SHOWN = 12


def divergence_at(node: NodeDef) -> Divergence:
    return Divergence(node.name, node.op, tuple(attributes(node).items()), data_dtype(node))


def typed_ops(piece: Piece) -> tuple[tuple[str, str], ...]:
    """Each op type that the outputs need, with each dtype that it works on there."""
    needed = needed_nodes(piece.graph, piece.outputs, piece.inputs)
    nodes = with_function_bodies(piece.graph, needed)
    nodes += [node for node in piece.graph.node if node.name in piece.inputs]
    return tuple(sorted({(node.op, data_dtype(node)) for node in nodes}))


def data_dtype(node: NodeDef) -> str:
    """The dtype of what an op works on: its attribute T, or else its first tensor of values."""
    return _item_text("type", kind) if (kind := attribute(node, "T").type) else port_dtype(node)


def port_dtype(node: NodeDef, graph: GraphDef | None = None) -> str:
    ports = [*input_ports(node, graph), *output_ports(node, graph)]
    dtypes = (tf.as_dtype(port.type).base_dtype.name for port in ports if port.type)
    return next((name for name in dtypes if name not in ("resource", "variant")), "")


def attributes(node: NodeDef) -> dict[str, str]:
    """With the defaults that the node leaves out, since an importer must know those too."""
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
