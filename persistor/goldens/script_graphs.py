"""What scripts for Deeplearning4j's class do with a tf.Graph, besides storing its fixture."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from persistor.compare import Tolerance, compare_all
from persistor.errors import InputError, ModelError, listed
from persistor.execution.session import GRAPH_FAULTS, fault_text
from persistor.files import write_atomically
from persistor.fixtures.fixture import Fixture
from persistor.goldens.live import tensor_name
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.nodes import needed_nodes
from persistor.graphdef.serialising import read_graph
from persistor.graphdef.tensorflow import tf
from persistor.inputs.fitting import fit
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions
from persistor.tensors import Arrays, as_array, dtype_name, find_name, join_name, split_name

# Ops that count as stateful or take a reference, and yet leave variables and tables as they are.
_READERS = (
    *("Variable", "VarHandleOp", "ReadVariableOp", "ResourceGather", "Ref", "Assert"),
    *("TensorArray", "HashTable", "LookupTableFind", "RandomUniform"),
)


@dataclass(frozen=True)
class Trace:
    input_dtypes: dict[str, str]
    """By the script's own names."""
    intermediates: Arrays
    outputs: dict[str, np.ndarray]
    """By `node.index`."""


def dense_parts(outputs: Sequence[Any]) -> list[Any]:
    """The tensors in nested outputs. A ragged one is its values and its row splits."""
    parts = []
    for output in tf.nest.flatten(list(outputs)):
        is_ragged = isinstance(output, tf.RaggedTensor)
        parts += [output.flat_values, *output.nested_row_splits] if is_ragged else [output]
    return parts


def as_the_session_rounds(session: Any, fixture: Fixture) -> Arrays:
    """The predictions in the Session's own last bits, where asking it changes nothing.

    Scripts assert that they get exactly what their Session gave, with its fused kernels and its
    threads, while a fixture is computed without either.
    """
    stored = fixture.predictions
    if session is None or _may_write(session.graph, list(stored), fixture.inputs):
        return stored

    def spelt(name: str) -> str:
        return "{}:{}".format(*split_name(name))

    feeds = {spelt(name): values for name, values in fixture.inputs.items()}
    try:
        fetched = session.run({name: spelt(name) for name in stored}, feeds)
    except (RuntimeError, *GRAPH_FAULTS):
        return stored  # It is closed, or the graph runs only once repaired.
    own = {name: as_array(values, name) for name, values in fetched.items()}
    agree = all(verdict.passed for verdict in compare_all(stored, own, lambda _: Tolerance()))
    return own if agree else stored


def _may_write(graph: tf.Graph, outputs: Sequence[str], fed: Arrays) -> bool:
    nodes = needed_nodes(graph.as_graph_def(), outputs, fed)
    kinds = (graph.get_operation_by_name(node.name).op_def for node in nodes)
    return any(
        (kind.is_stateful or any(port.is_ref for port in kind.input_arg))
        and not kind.name.startswith(_READERS)
        for kind in kinds
    )


def values_like(outputs: Sequence[Any], values: Arrays) -> list[Any]:
    """The outputs' values, arranged as Session.run would give them."""

    def value(output: Any) -> Any:
        if isinstance(output, tf.RaggedTensor):
            splits = value(output.row_splits)
            return tf.compat.v1.ragged.RaggedTensorValue(value(output.values), splits)
        return values[tensor_name(output)]

    return tf.nest.map_structure(value, list(outputs))


def reset_default_graph(outputs: Sequence[Any]) -> None:
    """Lets a script's next graph use the same names, if the outputs lie in the default graph."""
    default = tf.compat.v1.get_default_graph()
    if any(getattr(output, "graph", None) is default for output in outputs):
        # TensorFlow refuses inside a graph's or a Session's `with` block, which owns the graph.
        with contextlib.suppress(AssertionError):
            tf.compat.v1.reset_default_graph()


def load_graph(path: Path, prefix: str) -> tf.Graph:
    definition, _ = read_graph(path)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name=prefix)
    except GRAPH_FAULTS as error:
        raise ModelError(
            f"TensorFlow cannot import {path.name}: {fault_text(error)[:300].rstrip('.')}. "
            "Give its path to `run`, which repairs old graphs."
        ) from error
    return graph


def write_as_text(source: Path, target: Path) -> None:
    write_atomically(target, text_format.MessageToString(read_graph(source)[0]).encode())


def trace(graph: tf.Graph, data: Mapping[Any, Any], outputs: Sequence[Any]) -> Trace:
    """The tensors on the way to `outputs`, and to each other end of the graph that `data` feeds."""
    placeholders = [op.name for op in graph.get_operations() if op.type in PLACEHOLDERS]
    given = {tensor_name(key): values for key, values in data.items()}
    keys = {name: key for key in given if (name := _meant(key, placeholders))}
    model = GraphModel(graph.as_graph_def(), "the graph", OpenOptions(trust=True))

    def unfed(names: Sequence[str]) -> list[str]:
        return [spec.name for spec in model.open_inputs(names, keys) if not spec.has_default]

    with contextlib.closing(model):
        nodes = [node.name for node in model.graph.node]
        spellings = [tensor_name(output) for output in dense_parts(outputs)]
        found = {name: model.find_output(_meant(name, nodes) or name) for name in spellings}
        ends = [*found.values(), *(end for end in model.own_outputs() if not unfed([end]))]
        if missing := unfed(ends or model.own_outputs()):
            raise InputError(f"no data for {listed(missing)}. Add it to `input_dict`.")
        inputs = {name: fit(given[key], model.find_input(name)) for name, key in keys.items()}
        run = model.run(inputs, list(dict.fromkeys(ends)), ["*"])
    return Trace(
        {key: dtype_name(inputs[name].dtype) for name, key in keys.items()},
        run.intermediates,
        {"{}.{}".format(*split_name(name)): run.predictions[own] for name, own in found.items()},
    )


def _meant(spelling: str, nodes: Sequence[str]) -> str | None:
    """The tensor that a script means, with or without the prefix that an import gave it."""
    node, index = split_name(spelling)
    prefixed = (name for name in nodes if name.partition("/")[2] == node)
    meant = find_name(node, nodes) or next(prefixed, None)
    return meant and join_name(meant, index)
