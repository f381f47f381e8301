"""Runs a graph in a TensorFlow Session with fixed settings, and repairs a graph that fails."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from persistor.errors import ModelError
from persistor.execution import NodeError
from persistor.execution.repairs import repair
from persistor.graphdef.causes import AppliedRepair
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.outlines import weights_to_placeholders
from persistor.graphdef.tensorflow import (
    GRAPH_ERRORS,
    ConfigProto,
    NodeDef,
    import_for_running,
    tf,
    uses_onednn,
)
from persistor.tensors import Arrays, as_array, check_tensor_size, split_name


@dataclass
class SessionSettings:
    """The settings of every Session. The defaults give the same bits in every run."""

    threads: int = 1
    optimise: bool = False


SETTINGS = SessionSettings()


def current_settings() -> dict[str, bool | int]:
    """Returns the thread count and whether oneDNN and Grappler are on, for fixture.json."""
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
    """Applies `SETTINGS` to eager mode. Call it only in persistor's processes, before any op."""
    tf.config.threading.set_intra_op_parallelism_threads(SETTINGS.threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not SETTINGS.optimise})


class GraphRunner:
    """Runs a graph in one Session. `keep` must name every tensor that will be fed or fetched.

    If the graph needs repairs, `graph` becomes a repaired copy and `repairs` describes the changes.
    The caller's graph is never changed.
    """

    def __init__(self, graph: Graph, keep: Collection[str]) -> None:
        self.graph = graph
        self.repairs: list[AppliedRepair] = []
        self._keep = keep
        self._weights: Arrays = {}
        self._session: tf.compat.v1.Session | None = None

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        graph, repairs = self.graph, list(self.repairs)
        try:
            return self._run_with_repairs(inputs, outputs)
        except ModelError:
            if self.graph is not graph:  # The repairs did not help, so we do not keep them.
                self.close()
                self.graph, self.repairs = graph, repairs
            raise

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session, self._weights = None, {}
            del self._operation  # This function keeps the imported graph in memory.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_with_repairs(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        while True:
            try:
                return self._run_once(inputs, outputs)
            except GRAPH_ERRORS as error:
                repaired = repair(self.graph, error_text(error), self._keep, inputs)
                if repaired is None:
                    raise self._explain(error) from error
                self.close()
                self.graph = repaired.graph
                if repaired.applied not in self.repairs:
                    self.repairs.append(repaired.applied)

    def _run_once(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        if self._session is None:
            # The import writes default attributes into the GraphDef that it is given.
            self._weights = weights_to_placeholders(proto := self.graph.copy())
            imported, self._operation = import_for_running(proto)
            del proto
            self._session = tf.compat.v1.Session(graph=imported, config=session_config())
        fetches = [_tensor(self._operation, name) for name in outputs]
        for name, tensor in zip(outputs, fetches, strict=True):
            if tensor.shape.is_fully_defined():
                check_tensor_size(name, (size or 0 for size in tensor.shape))
        fed = {**self._weights, **inputs}
        feeds = {_tensor(self._operation, name): values for name, values in fed.items()}
        values = self._session.run(fetches, feeds)
        return {name: as_array(value, name) for name, value in zip(outputs, values, strict=True)}

    def _explain(self, error: Exception) -> NodeError:
        text = error_text(error)
        if unknown := re.search(r"Op type not registered '([^']+)'", text):
            return NodeError(
                f"the graph uses the op {unknown[1]}, which TensorFlow {tf.__version__} does not "
                "have. Export the model without that op, or call `tf.load_op_library` in the "
                "entry's builder function.",
                op=unknown[1],
            )
        place = re.search(r"\{\{node ([^}]+)\}\}", text)
        node = self.graph.nodes.get(place[1] if place else "", NodeDef())
        where = f" at '{node.name}' ({node.op})" if node.name else ""
        message = f"TensorFlow cannot run the graph{where}: {short_error_text(error, 600)}."
        return NodeError(message, node=node.name, op=node.op)


def _tensor(operation: Callable[[str], tf.Operation], name: str) -> tf.Tensor:
    node, index = split_name(name)
    try:
        tensor = operation(node).outputs[index]
    except (KeyError, IndexError) as error:
        raise ModelError(
            f"the graph has no tensor '{name}'. Check the name with `persistor inspect`."
        ) from error
    if numpy_dtype(tensor.dtype.base_dtype) is None:
        raise ModelError(
            f"the tensor '{name}' is a {tensor.dtype.name}, which has no values to store. Choose a "
            "tensor of numbers or strings."
        )
    return tensor


def error_text(error: BaseException) -> str:
    """Returns TensorFlow's message, without the Python stack that a Session appends."""
    while isinstance(error, tf.errors.OpError) and isinstance(error.__context__, type(error)):
        error = error.__context__
    return str(getattr(error, "message", error))


def short_error_text(error: BaseException, length: int = 300) -> str:
    """Returns TensorFlow's message on one line, without `{{node}}` markup or a final full stop."""
    text = re.sub(r"\[\[.*?\]\]|\{\{function_node [^}]*\}\}", "", error_text(error))
    text = re.sub(r"\{\{node ([^}]+)\}\}", r"'\1'", " ".join(text.split()))
    return text.rstrip(".")[:length]
