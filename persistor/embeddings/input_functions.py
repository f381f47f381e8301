"""Gets the batches from a tf.data.Dataset, or from an Estimator-style input_fn."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import TypeGuard

from persistor.errors import InputError, describe
from persistor.execution.session import error_text, session_config
from persistor.graphdef.interface import PIPELINE_OPS
from persistor.graphdef.tensorflow import tf

_ESTIMATOR_ARGUMENTS = {"mode": "eval", "config": None, "input_context": None}


def call_input_fn(input_fn: Callable[..., object], batch_size: int) -> object:
    """Calls `input_fn`, in a TensorFlow 1 graph if it needs one, and returns its data."""
    offered = {
        **_ESTIMATOR_ARGUMENTS,
        "params": {"batch_size": batch_size},
        "batch_size": batch_size,
    }
    parameters = inspect.signature(input_fn).parameters.values()
    arguments = {
        p.name: offered[p.name] for p in parameters if p.name in offered and p.default is p.empty
    }
    try:
        inspect.signature(input_fn).bind(**arguments)
    except TypeError as error:
        raise InputError(f"the input_fn is {error}. Pass that argument with a lambda.") from error

    def build() -> object:
        return input_fn(**arguments)

    if not tf.executing_eagerly():
        return _run_as_graph(build)
    try:
        data = build()
    except RuntimeError as error:
        if "eager" not in str(error).lower():
            raise
        return _run_as_graph(build)
    # Called eagerly, `iterator.get_next()` gives the first batch, and the rest would be lost.
    tensors = [] if isinstance(data, list) else list(filter(tf.is_tensor, tf.nest.flatten(data)))
    if not tensors:
        return data
    # If a second call returns the same tensors, they were made in advance and are all the data.
    again = filter(tf.is_tensor, tf.nest.flatten(build()))
    return data if all(map(operator.is_, tensors, again)) else _run_as_graph(build)


def is_dataset(data: object) -> "TypeGuard[tf.data.Dataset[object]]":
    return isinstance(data, tf.data.Dataset)


def dataset_batches(dataset: "tf.data.Dataset[object]", limit: int | None) -> Iterator[object]:
    if not tf.executing_eagerly():
        raise InputError("a tf.data.Dataset needs eager execution. Pass an input_fn that makes it.")
    if limit is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("the data set repeats for ever. Set `limit` to a number of samples.")
    return iter(dataset)


def _run_as_graph(build: Callable[[], object]) -> Iterator[object]:
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        try:
            batch = build()
            if is_dataset(batch):
                batch = v1.data.make_initializable_iterator(batch).get_next()
            batch = tf.nest.map_structure(lambda x: () if x is None else tf.identity(x), batch)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the input_fn cannot build its tensors in a graph ({describe(error)[:200]}). "
                "Change the input_fn to return the tf.data.Dataset or the arrays."
            ) from error
        operations = graph.get_operations()
        iterators = [operation for operation in operations if operation.type == "MakeIterator"]
        variables = [v1.global_variables_initializer(), v1.local_variables_initializer()]
        tables = v1.tables_initializer()
    has_more = any(operation.type in PIPELINE_OPS for operation in operations)
    coordinator = tf.train.Coordinator()
    with contextlib.closing(v1.Session(graph=graph, config=session_config())) as session:
        try:
            for initialisers in (variables, tables, iterators):
                session.run(initialisers)
            for runner in graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
                runner.create_threads(session, coordinator, daemon=True, start=True)
            yield session.run(batch)
            while has_more:
                yield session.run(batch)
        except tf.errors.OutOfRangeError:
            coordinator.raise_requested_exception()
        except tf.errors.OpError as error:
            raise InputError(f"the input_fn cannot run: {error_text(error)[:600]}") from error
        finally:
            coordinator.request_stop()
