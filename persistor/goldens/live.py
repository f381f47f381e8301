"""Makes fixtures in the caller's own process, from models and Sessions that live there."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import InputError, UsageError, listed
from persistor.execution.session import session_config
from persistor.goldens.recipes import own_outputs, random_inputs, refuse_missing_feeds
from persistor.goldens.recording import Golden, RandomOutputError, make_golden
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.tensorflow import tf
from persistor.inputs.fitting import fit
from persistor.models.freezing.session import freeze_session
from persistor.models.library_settings import library_variables
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions
from persistor.tensors import find_name, plain_name

# The record notes oneDNN, and the other two only choose a Keras.
_NOTED_VARIABLES = {"TF_ENABLE_ONEDNN_OPTS", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"}


def record_model(
    source: Any,
    options: OpenOptions,
    inputs: Any,
    outputs: Sequence[str] | None,
    intermediates: Sequence[str],
    tolerance: Tolerance,
    name: str,
) -> Golden:
    if variables := sorted(library_variables().keys() - _NOTED_VARIABLES):
        warnings.warn(
            f"{listed(variables)} may change the values, unlike under `persistor generate`. "
            "Unset such variables before Python starts.",
            stacklevel=3,
        )
    with contextlib.closing(open_model(source, replace(options, batch=inputs))) as model:
        names = [model.find_output(output) for output in outputs] if outputs else own_outputs(model)
        names = list(dict.fromkeys(names))
        arrays = (
            random_inputs(model, names, 0, name) if inputs is None else _fit(model, names, inputs)
        )
        return make_golden(model, arrays, names, intermediates, lambda _: tolerance)


def record_session(
    session: Any,
    placeholders: Sequence[Any],
    test_data: Mapping[Any, Any],
    outputs: Sequence[Any],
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
        made = record_model(*arguments, Tolerance(compare="shape"), name)
        note = f"only shapes are compared: {error.finding}"
        return replace(made, provenance=replace(made.provenance, notes=(note,)))


def tensor_name(tensor: Any) -> str:
    if isinstance(tensor, tf.Variable) and getattr(tensor, "_parent_op", None) is not None:
        tensor = tensor.graph.as_graph_element(tensor)  # An update stands for the read after it.
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise UsageError(
            f"a {type(tensor).__name__} is not one tensor of a graph. Give dense tensors, or names."
        )
    return plain_name(name)


def _feeds(graph: Any, fed: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The test data for `fed` and for any other placeholder. Scripts also pass data for nothing."""
    nodes = (op for op in graph.get_operations() if not fed or op.type in PLACEHOLDERS)
    known = {*fed, *(plain_name(tensor.name) for op in nodes for tensor in op.outputs)}
    feeds = {name: values for key, values in given.items() if (name := find_name(key, known))}
    if missing := [tensor for tensor in fed if tensor not in feeds]:
        raise InputError(f"no test data for {listed(missing)}. Add it with set_test_data.")
    return feeds


def _initialised_session(tensors: Sequence[Any]) -> Any:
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


def _fit(model: Model, outputs: Sequence[str], inputs: Any) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        needed = [spec.name for spec in model.open_inputs(outputs) if not spec.has_default]
        if len(needed) != 1:
            raise InputError(f"give `inputs` as arrays by name, for {listed(needed)}.")
        inputs = {needed[0]: inputs}
    arrays = {}
    for spelling, values in inputs.items():
        spec = model.find_input(tensor_name(spelling))
        if spec.name in arrays:
            raise InputError(f"'{spelling}' is the input '{spec.name}' again. Keep one.")
        arrays[spec.name] = fit(values, spec)
    refuse_missing_feeds(model, outputs, arrays)
    return dict(sorted(arrays.items()))
