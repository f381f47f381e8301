"""Records a script's Session, and gives the script its values back as the Session would."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from persistor.compare import Tolerance, compare_all
from persistor.errors import InputError, UsageError, listed
from persistor.execution.session import GRAPH_FAULTS, session_config
from persistor.fixtures.fixture import Fixture
from persistor.goldens.live import record_model, tensor_name
from persistor.goldens.recording import Golden, RandomOutputError
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.nodes import needed_nodes
from persistor.graphdef.tensorflow import tf
from persistor.models.freezing.session import freeze_session
from persistor.models.protocol import OpenOptions
from persistor.tensors import (
    Arrays,
    as_array,
    find_name,
    plain_name,
    split_name,
)

# Ops that count as stateful or take a reference, and yet leave variables and tables as they are.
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
    """Without a Session, the variables take their initial values."""
    given = {tensor_name(key): values for key, values in test_data.items()}
    fed = [tensor_name(placeholder) for placeholder in placeholders]
    names = [tensor_name(output) for output in outputs]
    with contextlib.ExitStack() as stack:
        if session is None:
            session = stack.enter_context(_initialised_session([*outputs, *placeholders]))
        if any(getattr(output, "graph", session.graph) is not session.graph for output in outputs):
            raise UsageError(
                "the outputs belong to another graph than the Session. Give their own."
            )
        inputs = _feeds(session.graph, fed, given)
        graph = freeze_session(session, list(inputs), names)
    kept = {node.name for node in graph.node}
    inputs = {n: values for n, values in inputs.items() if n.partition(":")[0] in kept}
    arguments = (graph, OpenOptions(trust=True), inputs, names, intermediates)
    try:
        return record_model(*arguments, Tolerance(), name)
    except RandomOutputError as error:
        # These scripts make fixtures of random ops on purpose, and must keep running.
        golden = record_model(*arguments, Tolerance(compare="shape"), name)
        note = f"only shapes are compared: {error.finding}"
        return replace(golden, provenance=replace(golden.provenance, notes=(note,)))


def _feeds(
    graph: tf.Graph, fed: Sequence[str], given: Mapping[str, ArrayLike]
) -> dict[str, ArrayLike]:
    """The test data for `fed` and for any other placeholder. Scripts also pass data for nothing."""
    nodes = (op for op in graph.get_operations() if not fed or op.type in PLACEHOLDERS)
    known = {*fed, *(plain_name(tensor.name) for op in nodes for tensor in op.outputs)}
    feeds = {name: values for key, values in given.items() if (name := find_name(key, known))}
    if missing := [tensor for tensor in fed if tensor not in feeds]:
        raise InputError(f"no test data for {listed(missing)}. Add it with set_test_data.")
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
    """The tensors in nested outputs. A ragged one is its values and its row splits."""
    parts = []
    for output in tf.nest.flatten(list(outputs)):
        is_ragged = isinstance(output, tf.RaggedTensor)
        parts += [output.flat_values, *output.nested_row_splits] if is_ragged else [output]
    return parts


def as_the_session_rounds(session: tf.compat.v1.Session | None, fixture: Fixture) -> Arrays:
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


def values_like(outputs: Sequence[object], values: Arrays) -> list[Any]:
    """The outputs' values, arranged as Session.run would give them."""

    def value(output: object) -> object:
        if isinstance(output, tf.RaggedTensor):
            splits = value(output.row_splits)
            return tf.compat.v1.ragged.RaggedTensorValue(value(output.values), splits)
        return values[tensor_name(output)]

    return tf.nest.map_structure(value, list(outputs))


def reset_default_graph(outputs: Sequence[object]) -> None:
    """Lets a script's next graph use the same names, if the outputs lie in the default graph."""
    default = tf.compat.v1.get_default_graph()
    if any(getattr(output, "graph", None) is default for output in outputs):
        # TensorFlow refuses inside a graph's or a Session's `with` block, which owns the graph.
        with contextlib.suppress(AssertionError):
            tf.compat.v1.reset_default_graph()
