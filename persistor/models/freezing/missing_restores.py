"""Finds the weights of SavedModels whose own graph does not restore them."""

from collections.abc import Iterable
from typing import NamedTuple

from persistor.graphdef.functions import constant_node, make_node
from persistor.graphdef.nodes import data_inputs, needed_nodes, nodes_by_name, source_node
from persistor.graphdef.slicing import unique_name
from persistor.graphdef.tensorflow import GraphDef, MetaGraphDef, NodeDef, tf
from persistor.models.meta_files import collected_variables

_STRING = tf.string.as_datatype_enum


class SavedAs(NamedTuple):
    """Where a checkpoint has a variable."""

    name: str
    part: str = ""
    """For a partitioned variable: the whole shape and this slice, as RestoreV2 spells them."""


def restored_copies(graph: GraphDef, restore_op: str) -> dict[str, str]:
    """For each variable that the restore op leaves out, the copy of it that it restores instead.

    `tf.saved_model.save` exports each variable of Keras 3 twice: one that the signatures read, and
    one, initialised from that, for the Saver.
    """
    nodes = nodes_by_name(graph)
    restored = {node.name for node in needed_nodes(graph, [restore_op])}
    copies = {}
    for node in graph.node:
        if node.op == "AssignVariableOp":
            copy, value = map(source_node, data_inputs(node))
            if copy in restored and nodes[value].op == "ReadVariableOp":
                copies[source_node(nodes[value].input[0])] = copy
    return {original: copy for original, copy in copies.items() if original not in restored}


def saved_parts(meta: MetaGraphDef) -> dict[str, SavedAs]:
    """Where a default Saver puts each part of a partitioned variable, by the part's node."""
    parts = {}
    for variable in collected_variables(meta, "variables"):
        if variable.HasField("save_slice_info_def"):
            info = tf.Variable.SaveSliceInfo(  # type: ignore[attr-defined]
                save_slice_info_def=variable.save_slice_info_def
            )
            parts[source_node(variable.variable_name)] = SavedAs(info.full_name, info.spec)
    return parts


def add_restore_op(graph: GraphDef, wanted: Iterable[tuple[NodeDef, SavedAs]]) -> tuple[str, str]:
    """Gives a graph without a Saver the ops of one. Returns its restore op and file name's node."""
    scope = unique_name("restore", {node.name.partition("/")[0] for node in graph.node})
    filename = f"{scope}/filename"
    nodes = [make_node(filename, "Placeholder", dtype=_STRING)]
    steps = []
    for number, (variable, saved) in enumerate(wanted):
        kind = variable.attr["dtype"].type
        name, part, value, step = (f"{scope}/{number}/{n}" for n in ("name", "part", "read", "set"))
        read = make_node(value, "RestoreV2", [filename, name, part])
        read.attr["dtypes"].list.type.append(kind)
        if variable.op == "VarHandleOp":
            assign = make_node(step, "AssignVariableOp", [variable.name, value], dtype=kind)
        else:
            assign = make_node(step, "Assign", [variable.name, value], T=kind)
        texts = (
            constant_node(name, [saved.name], _STRING),
            constant_node(part, [saved.part], _STRING),
        )
        nodes += [*texts, read, assign]
        steps.append(f"^{step}")
    graph.node.extend([*nodes, make_node(scope, "NoOp", steps)])
    return scope, filename
