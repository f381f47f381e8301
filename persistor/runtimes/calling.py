"""Calls a runtime, and holds its answer to the protocol."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from persistor.errors import ModelError, listed
from persistor.graphdef.nodes import needed_nodes, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef
from persistor.runtimes.protocol import Folded, Runtime, UnsupportedError
from persistor.tensors import Arrays, as_array, find_name

PLUMBING = frozenset({"Const", "Placeholder", "Identity", "NoOp"})


def op_types(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> tuple[str, ...]:
    """The types of the ops that compute `outputs`, less those that only hand values on."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))
    return tuple(sorted({node.op for node in nodes} - PLUMBING))


def call(
    runtime: Runtime, graph: GraphDef, inputs: Arrays, outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    """Those of the outputs that the runtime gave; a Folded where it said so."""
    copies = {name: values.copy() for name, values in inputs.items()}
    try:
        answer = runtime(copy.deepcopy(graph), copies, list(outputs))
    except NotImplementedError as error:
        named = {node.op for node in graph.node} | set(op_types(graph, outputs))
        named &= set(re.findall(r"\w+", str(error)))
        reason = "" if str(error) in named else str(error)
        raise UnsupportedError(*named, reason=reason) from error
    if not isinstance(answer, Mapping):
        raise ModelError(
            f"the runtime gave a {type(answer).__name__}. "
            f"It must give a dict of arrays by name, for {listed(outputs)}."
        )
    arrays = {
        name: as_array(values, name).copy()  # It may use the same buffer on its next call.
        for spelling, values in answer.items()
        if (name := find_name(str(spelling), outputs))
    }
    return Folded(arrays) if isinstance(answer, Folded) else arrays
