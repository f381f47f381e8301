"""Puts the contents of a graph's lookup tables into the graph."""

from collections.abc import Mapping

import numpy as np

from persistor.graphdef.functions import constant_node, copy_of, make_node
from persistor.graphdef.nodes import control_inputs, data_inputs, nodes_by_name, source_node
from persistor.graphdef.slicing import graph_of, unique_name
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

Contents = tuple[np.ndarray, np.ndarray]

_KINDS = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
TABLES = frozenset({*_KINDS, *(f"{kind}V2" for kind in _KINDS)})
INITIALISERS = ("InitializeTable", "LookupTableImport")


def export_node(name: str, table: NodeDef) -> NodeDef:
    """A node whose two outputs are a table's keys and values."""
    op = "LookupTableExport" + _version(table)
    keys, values = table.attr["key_dtype"].type, table.attr["value_dtype"].type
    return make_node(name, op, [table.name], Tkeys=keys, Tvalues=values)


def name_anonymous_tables(graph: GraphDef) -> None:
    """An anonymous table dies with the run that filled it. This makes each an ordinary one."""
    for node in graph.node:
        if node.op.startswith("Anonymous") and node.op.removeprefix("Anonymous") in _KINDS:
            node.op = node.op.removeprefix("Anonymous") + "V2"
            node.attr["shared_name"].s = node.name.encode()


def embed_tables(graph: GraphDef, contents: Mapping[str, Contents]) -> GraphDef:
    """The graph with tables that fill themselves from constants before their first use."""
    if not contents:
        return graph
    taken = {node.name for node in graph.node}
    nodes = []
    for node in graph.node:
        if node.name in contents:
            nodes += _self_filling(node, contents[node.name], taken)
        elif node.op.startswith("InitializeTable") and data_inputs(node)[0] in contents:
            nodes.append(make_node(node.name, "NoOp", control_inputs(node)))
        else:
            nodes.append(node)
    return graph_of(nodes, graph)


def take_out_contents(graph: GraphDef) -> dict[bytes, Contents]:
    """Leaves empty each static table that fills itself from constants, in place.

    Gives what they held, by their shared names.
    """
    nodes = nodes_by_name(graph)
    contents = {}
    for fill in graph.node:
        if fill.op not in ("LookupTableImportV2", "InitializeTableV2"):
            continue
        table, keys, values = (nodes[source_node(edge)] for edge in data_inputs(fill))
        if (table.op, keys.op, values.op) == ("HashTableV2", "Const", "Const"):
            name = table.attr["shared_name"].s = table.attr["shared_name"].s or table.name.encode()
            contents[name] = _array(keys), _array(values)
            fill.CopyFrom(make_node(fill.name, "NoOp"))
    return contents


def _array(constant: NodeDef) -> np.ndarray:
    return tf.make_ndarray(constant.attr["value"].tensor)


def _version(table: NodeDef) -> str:
    return "V2" if table.op.endswith("V2") else ""


def _constant(name: str, value: np.ndarray, kind: int, hide_shape: bool) -> list[NodeDef]:
    if not hide_shape:
        return [constant_node(name, value, kind)]
    # Shape inference refuses the matrix of keys that a dense table's kernel demands.
    packed = tf.make_tensor_proto(value, tf.as_dtype(kind)).SerializeToString()
    source = constant_node(f"{name}/packed", packed, tf.string.as_datatype_enum)
    return [source, make_node(name, "ParseTensor", [source.name], out_type=kind)]


def _self_filling(table: NodeDef, contents: Contents, taken: set[str]) -> list[NodeDef]:
    storage, keys_name, values_name, fill = (
        unique_name(f"{table.name}/{part}", taken) for part in ("storage", "keys", "values", "fill")
    )
    keys, values = contents
    is_dense = "Dense" in table.op
    if not is_dense:  # A dense table exports its buckets, whose order matters.
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
    holder = copy_of(table)
    holder.name = storage
    holder.attr["shared_name"].s = storage.encode()  # TensorFlow's holds the vocabulary's path.
    key_kind, value_kind = table.attr["key_dtype"].type, table.attr["value_dtype"].type
    op = "LookupTableImport" + _version(table)
    handle, kind = ("Identity", tf.resource) if _version(table) else ("RefIdentity", tf.string)
    return [
        holder,
        *_constant(keys_name, keys, key_kind, is_dense),
        *_constant(values_name, values, value_kind, is_dense),
        make_node(fill, op, [storage, keys_name, values_name], Tin=key_kind, Tout=value_kind),
        make_node(table.name, handle, [storage, f"^{fill}"], T=kind.as_datatype_enum),
    ]
