"""Makes the graph that a runtime gets: the user's own, with as few changes as will do."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from persistor.execution.pieces import Piece, is_open
from persistor.execution.repairs import repair
from persistor.execution.session import GRAPH_FAULTS, fault_text
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS, tensor_spec
from persistor.graphdef.lifting import lift
from persistor.graphdef.nodes import all_nodes, nodes_by_name, shape_proto
from persistor.graphdef.slicing import cut, prune
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.plain_form import plain_form
from persistor.tensors import Arrays, TensorSpec

_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22


def prepare(graph: GraphDef, inputs: Arrays, outputs: Sequence[str]) -> Piece:
    """A graph with a Placeholder of fixed shape for each input, and no node that is not needed.

    It repairs only what stops TensorFlow from importing the graph, as converters must.
    What merely lacks a CPU kernel stays, since channels-first is the runtime's to get right.
    """
    specs = [TensorSpec(name, values.dtype, values.shape) for name, values in inputs.items()]
    graph, names = cut(graph, specs, outputs)
    fed = {placeholder: inputs[name] for name, placeholder in names.items()}
    tensors = {name: names.get(name, name) for name in outputs}
    graph = plain_form(graph, [*fed, *tensors.values()])
    for node in all_nodes(graph):
        node.device = ""
    repairs = []
    while fault := _import_fault(graph):
        repaired = repair(graph, fault, [*fed, *tensors.values()], fed)
        if repaired is None:
            break  # The runtime may know an op that TensorFlow does not.
        graph = prune(repaired.graph, [*fed, *tensors.values()])
        repairs.append(repaired.description)
    return Piece(
        _with_scalar_placeholders(graph),
        fed,
        list(tensors.values()),
        stored_names={tensor: name for name, tensor in tensors.items() if tensor != name},
        repairs=tuple(dict.fromkeys(repairs)),
    )


def lifted(piece: Piece) -> Piece:
    graph, constants = lift(piece.graph, piece.outputs)
    return replace(piece, graph=graph, inputs={**piece.inputs, **constants})


def with_unknown_dimensions(piece: Piece, stored: GraphDef) -> Piece:
    """The piece, with each input's size left open wherever the `stored` graph leaves it so."""
    graph, originals = copy.deepcopy(piece.graph), nodes_by_name(stored)
    for node in graph.node:
        original = originals.get(node.name) if node.name in piece.inputs else None
        # Any other fed node declares no shape, which is not the same as an unknown one.
        if original is not None and original.op in PLACEHOLDERS | PIPELINE_OPS:
            declared = tensor_spec(stored, original).shape
            if is_open(declared):
                node.attr["shape"].shape.CopyFrom(shape_proto(declared))
    return replace(piece, graph=graph)


def _with_scalar_placeholders(graph: GraphDef) -> GraphDef:
    """In a graph of an early version, or of none, a scalar Placeholder has an unknown rank."""
    if graph.versions.producer >= _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS:
        return graph
    newer = copy.deepcopy(graph)
    newer.versions.producer = _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
    return graph if _import_fault(newer) else newer


def _import_fault(graph: GraphDef) -> str:
    try:
        with tf.Graph().as_default():
            tf.import_graph_def(copy.deepcopy(graph), name="")
    except GRAPH_FAULTS as error:
        return fault_text(error)
    return ""
