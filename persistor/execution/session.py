"""Runs a GraphDef under pinned settings, and repairs it where it would otherwise fail."""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from persistor.errors import ModelError
from persistor.execution.repairs import repair
from persistor.graphdef.graph import as_graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.outlines import open_for_weights
from persistor.graphdef.tensorflow import (
    GRAPH_FAULTS,
    ConfigProto,
    GraphDef,
    import_for_running,
    tf,
    uses_onednn,
)
from persistor.tensors import Arrays, as_array, refuse_huge, split_name


class Session(Protocol):
    """What is used of `tf.compat.v1.Session`, which TensorFlow's stubs lack."""

    graph: tf.Graph

    def run(
        self, fetches: Sequence[tf.Tensor], feeds: Mapping[tf.Tensor, np.ndarray], /
    ) -> list[np.ndarray]: ...

    def close(self) -> None: ...


@dataclass
class SessionSettings:
    """How sessions run. The defaults give the same bits every time; `calibrate` varies them."""

    threads: int = 1
    optimise: bool = False


SETTINGS = SessionSettings()


def current_settings() -> dict[str, bool | int]:
    """The settings in force, as a record notes them."""
    return {"threads": SETTINGS.threads, "onednn": uses_onednn(), "grappler": SETTINGS.optimise}


def session_config() -> ConfigProto:
    config = ConfigProto(
        intra_op_parallelism_threads=SETTINGS.threads,
        inter_op_parallelism_threads=1,
        device_count={"GPU": 0},
    )
    if not SETTINGS.optimise:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def pin_eager_execution() -> None:
    """Puts Keras under the same settings. For a process of persistor's own, before any op ran."""
    tf.config.threading.set_intra_op_parallelism_threads(SETTINGS.threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not SETTINGS.optimise})


class GraphRunner:
    """One Session on a graph. `keep` names every tensor that will be fed or fetched.

    `graph` is the graph that runs and `repairs` says how it differs; the caller's is not changed.
    """

    def __init__(self, graph: GraphDef, keep: Collection[str]) -> None:
        self.graph = as_graph(graph)
        self.repairs: list[str] = []
        self._keep = keep
        self._weights: Arrays = {}
        self._session: Session | None = None

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        graph, repairs = self.graph, list(self.repairs)
        try:
            return self._run_with_repairs(inputs, outputs)
        except ModelError:
            if self.graph is not graph:  # What was tried cured nothing, so it is not recorded.
                self.close()
                self.graph, self.repairs = graph, repairs
            raise

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session, self._weights = None, {}
            del self._operation  # It holds the graph.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_with_repairs(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        while True:
            try:
                return self._run_as_it_is(inputs, outputs)
            except GRAPH_FAULTS as error:
                repaired = repair(self.graph, fault_text(error), self._keep, inputs)
                if repaired is None:
                    raise ModelError(self._explain(error)) from error
                self.close()
                self.graph = repaired.graph
                if repaired.description not in self.repairs:
                    self.repairs.append(repaired.description)

    def _run_as_it_is(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        if self._session is None:
            # The import writes default attributes into the GraphDef that it is given.
            self._weights = open_for_weights(graph := copy.deepcopy(self.graph))
            imported, self._operation = import_for_running(graph)
            del graph
            self._session = tf.compat.v1.Session(graph=imported, config=session_config())
        fetches = [_tensor(self._operation, name) for name in outputs]
        for name, tensor in zip(outputs, fetches, strict=True):
            if tensor.shape.is_fully_defined():
                refuse_huge(name, (size or 0 for size in tensor.shape))
        fed = {**self._weights, **inputs}
        feeds = {_tensor(self._operation, name): values for name, values in fed.items()}
        values = self._session.run(fetches, feeds)
        return {name: as_array(value, name) for name, value in zip(outputs, values, strict=True)}

    def _explain(self, error: Exception) -> str:
        text = fault_text(error)
        if unknown := re.search(r"Op type not registered '([^']+)'", text):
            return (
                f"the graph uses the op {unknown[1]}, which TensorFlow {tf.__version__} does not "
                "have. Export the model without it, or load its library from a builder."
            )
        place = re.search(r"\{\{node ([^}]+)\}\}", text)
        text = " ".join(re.sub(r"\[\[.*?\]\]|\{\{function_node [^}]*\}\}", "", text).split())
        text = re.sub(r"\{\{node ([^}]+)\}\}", r"'\1'", text).rstrip(".")
        node = next((node for node in self.graph.node if place and node.name == place[1]), None)
        where = f" at '{node.name}' ({node.op})" if node else ""
        return f"TensorFlow cannot run the graph{where}: {text[:600]}."


def _tensor(operation: Callable[[str], tf.Operation], name: str) -> tf.Tensor:
    node, index = split_name(name)
    try:
        tensor = operation(node).outputs[index]
    except (KeyError, IndexError) as error:
        raise ModelError(f"the graph has no tensor '{name}'.") from error
    if numpy_dtype(tensor.dtype.base_dtype) is None:
        raise ModelError(f"'{name}' is a {tensor.dtype.name}, which has no values to store.")
    return tensor


def fault_text(error: BaseException) -> str:
    """TensorFlow's own words, without the Python stack that a Session pastes into them."""
    while isinstance(error, tf.errors.OpError) and isinstance(error.__context__, type(error)):
        error = error.__context__
    return str(getattr(error, "message", error))
