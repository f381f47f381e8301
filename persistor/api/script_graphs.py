"""The parts of `TensorFlowPersistor` that use a TensorFlow 1 Session or load graph files."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from numpy.typing import ArrayLike

from persistor.compare import Tolerance, compare_all
from persistor.errors import InputError, ModelError, UsageError, listed
from persistor.execution.session import error_text, session_config
from persistor.files import write_atomically
from persistor.fixtures.causes import Caveat, FixtureWarning
from persistor.fixtures.fixture import FixtureData
from persistor.goldens.diff import Golden
from persistor.goldens.recording import RandomOutputError, record_model, tensor_name
from persistor.graphdef.graph import Graph
from persistor.graphdef.graph_files import read_graph
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.tensorflow import GRAPH_ERRORS, tf
from persistor.inputs.fitting import fit
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions
from persistor.models.restoring import freeze_session
from persistor.tensors import (
    Arrays,
    as_array,
    dtype_name,
    find_name,
    join_name,
    plain_name,
    split_name,
)

# These ops are stateful or take a reference, but do not change any variable or table.
_READERS = (
    *("Variable", "VarHandleOp", "ReadVariableOp", "ResourceGather", "Ref", "Assert"),
    *("TensorArray", "HashTable", "LookupTableFind", "RandomUniform"),
)


def record_session(
    session: tf.compat.v1.Session | None,
    placeholders: Sequence[object],
    test_data: Mapping[Any, ArrayLike],
    outputs: Sequence[object],
    intermediates: Sequence[str],
    name: str,
) -> Golden:
    """Freezes and runs a Session's graph. If `session` is None, variables get initial values."""
    given = {tensor_name(key): values for key, values in test_data.items()}
    fed = [tensor_name(placeholder) for placeholder in placeholders]
    names = [tensor_name(output) for output in outputs]
    with contextlib.ExitStack() as stack:
        if session is None:
            session = stack.enter_context(_initialised_session([*outputs, *placeholders]))
        if any(getattr(output, "graph", session.graph) is not session.graph for output in outputs):
            raise UsageError(
                "the outputs belong to another graph than the Session. "
                "Pass a Session of the outputs' graph to `set_training_sess`."
            )
        inputs = _feeds(session.graph, fed, given)
        graph = freeze_session(session, list(inputs), names)
    inputs = {n: values for n, values in inputs.items() if n.partition(":")[0] in graph.nodes}
    arguments = (graph.proto, OpenOptions(trust=True), inputs, names, intermediates)
    try:
        return record_model(*arguments, Tolerance(), name, is_plain=True)
    except RandomOutputError:
        # These scripts make fixtures of random ops on purpose, and must keep running.
        golden = record_model(*arguments, Tolerance(compare="shape"), name, is_plain=True)
        return replace(golden, notes=(*golden.notes, FixtureWarning(Caveat.ONLY_SHAPES_COMPARED)))


def _feeds(
    graph: tf.Graph, fed: Sequence[str], given: Mapping[str, ArrayLike]
) -> dict[str, ArrayLike]:
    """Returns the `given` arrays that belong to placeholders or to `fed`. All of `fed` need one."""
    nodes = (op for op in graph.get_operations() if not fed or op.type in PLACEHOLDERS)
    known = {*fed, *(plain_name(tensor.name) for op in nodes for tensor in op.outputs)}
    feeds = {name: values for key, values in given.items() if (name := find_name(key, known))}
    if missing := [tensor for tensor in fed if tensor not in feeds]:
        raise InputError(
            f"no test data for {listed(missing)}. Pass a value for each of these inputs to "
            "`set_test_data`."
        )
    return feeds


def _initialised_session(tensors: Sequence[object]) -> tf.compat.v1.Session:
    graphs = (getattr(tensor, "graph", None) for tensor in tensors)
    graph = next(filter(None, graphs), None) or tf.compat.v1.get_default_graph()
    session = tf.compat.v1.Session(graph=graph, config=session_config())
    keys = tf.compat.v1.GraphKeys
    variables = [
        *graph.get_collection(keys.GLOBAL_VARIABLES),
        *graph.get_collection(keys.LOCAL_VARIABLES),
    ]
    for initialiser in (variable.initializer for variable in variables):
        session.run(initialiser)  # One by one, since a variable may start from an earlier one.
    session.run(graph.get_collection(keys.TABLE_INITIALIZERS))
    return session


def dense_parts(outputs: Sequence[object]) -> list[object]:
    """Flattens nested outputs. A ragged tensor becomes its values and its row splits."""
    parts = []
    for output in tf.nest.flatten(list(outputs)):
        is_ragged = isinstance(output, tf.RaggedTensor)
        parts += [output.flat_values, *output.nested_row_splits] if is_ragged else [output]
    return parts


def session_values(session: tf.compat.v1.Session | None, fixture: FixtureData) -> Arrays:
    """Returns the outputs as `session` computes them, or the stored ones if that is unsafe.

    Scripts assert that they get exactly their Session's values. The stored ones may differ in the
    last bits, because they are computed without fused kernels and on one thread.
    """
    stored = fixture.predictions
    if session is None or _may_write(session.graph, list(stored), fixture.inputs):
        return stored

    feeds = {_full_name(name): values for name, values in fixture.inputs.items()}
    try:
        fetched = session.run({name: _full_name(name) for name in stored}, feeds)
    except (RuntimeError, *GRAPH_ERRORS):
        return stored  # The Session is closed, or the graph runs only after repairs.
    own = {name: as_array(values, name) for name, values in fetched.items()}
    agree = all(verdict.passed for verdict in compare_all(stored, own, lambda _: Tolerance()))
    return own if agree else stored


def _full_name(name: str, separator: str = ":") -> str:
    return separator.join(map(str, split_name(name)))


def _may_write(graph: tf.Graph, outputs: Sequence[str], fed: Arrays) -> bool:
    """Whether computing the outputs could change a variable or a table."""
    nodes = Graph(graph.as_graph_def()).needed(outputs, fed)
    kinds = (graph.get_operation_by_name(node.name).op_def for node in nodes)
    return any(
        (kind.is_stateful or any(port.is_ref for port in kind.input_arg))
        and not kind.name.startswith(_READERS)
        for kind in kinds
    )


def values_like(outputs: Sequence[object], values: Arrays) -> list[Any]:
    """Returns the arrays in `values`, nested like `outputs`, as `Session.run` would."""

    def value(output: object) -> object:
        if isinstance(output, tf.RaggedTensor):
            splits = value(output.row_splits)
            return tf.compat.v1.ragged.RaggedTensorValue(value(output.values), splits)
        return values[tensor_name(output)]

    return list(tf.nest.map_structure(value, list(outputs)))


def reset_default_graph(outputs: Sequence[object]) -> None:
    """Resets the default graph if `outputs` are in it, so the next graph can reuse their names."""
    default = tf.compat.v1.get_default_graph()
    if any(getattr(output, "graph", None) is default for output in outputs):
        # TensorFlow refuses inside a graph's or a Session's `with` block, which owns the graph.
        with contextlib.suppress(AssertionError):
            tf.compat.v1.reset_default_graph()


@dataclass(frozen=True)
class TracedGraph:
    input_dtypes: dict[str, str]
    """The dtype of each input, keyed by the name that the calling script used."""
    intermediates: Arrays
    outputs: dict[str, np.ndarray]
    """The value of each output, keyed by node name and output index, such as `y.0`."""


def load_graph(path: Path, prefix: str) -> tf.Graph:
    definition, _ = read_graph(path)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition.proto, name=prefix)
    except GRAPH_ERRORS as error:
        raise ModelError(
            f"TensorFlow cannot import {path.name}: {error_text(error)[:300].rstrip('.')}. "
            "Pass the file's path to `TensorFlowPersistor.run`, which repairs old graphs."
        ) from error
    return graph


def write_as_text(source: Path, target: Path) -> None:
    write_atomically(target, text_format.MessageToString(read_graph(source)[0].proto).encode())


def trace(graph: tf.Graph, data: Mapping[Any, ArrayLike], outputs: Sequence[object]) -> TracedGraph:
    """Runs `graph` on `data`, for `outputs`, any other computable output, and intermediates."""
    placeholders = [op.name for op in graph.get_operations() if op.type in PLACEHOLDERS]
    given = {tensor_name(key): values for key, values in data.items()}
    keys = {name: key for key in given if (name := _meant(key, placeholders))}
    model = GraphModel(Graph(graph.as_graph_def()), "the graph", OpenOptions(trust=True))

    def unfed(names: Sequence[str]) -> list[str]:
        return [spec.name for spec in model.open_inputs(names, keys) if not spec.has_default]

    with contextlib.closing(model):
        nodes = list(model.graph.nodes)
        given_outputs = [tensor_name(output) for output in dense_parts(outputs)]
        found = {name: model.find_output(_meant(name, nodes) or name) for name in given_outputs}
        ends = [*found.values(), *(end for end in model.own_outputs() if not unfed([end]))]
        if missing := unfed(ends or model.own_outputs()):
            raise InputError(
                f"no data for {listed(missing)}. Add a value for each of these inputs to "
                "`input_dict`."
            )
        inputs = {name: fit(given[key], model.find_input(name)) for name, key in keys.items()}
        computed = model.run(inputs, list(dict.fromkeys(ends)), ["*"])
    return TracedGraph(
        {key: dtype_name(inputs[name].dtype) for name, key in keys.items()},
        computed.intermediates,
        {_full_name(name, "."): computed.predictions[own] for name, own in found.items()},
    )


def _meant(given: str, nodes: Sequence[str]) -> str | None:
    """Returns the graph's name for the tensor `given`, which may lack a prefix like `import/`."""
    node, index = split_name(given)
    prefixed = (name for name in nodes if name.partition("/")[2] == node)
    meant = find_name(node, nodes) or next(prefixed, None)
    return meant and join_name(meant, index)
