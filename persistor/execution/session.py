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
from persistor.graphdef.effects import leaves_state
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import make_node
from persistor.graphdef.outlines import weights_to_placeholders
from persistor.graphdef.state import initial_state, state_pairs
from persistor.graphdef.tensorflow import (
    GRAPH_ERRORS,
    ConfigProto,
    NodeDef,
    import_for_running,
    tf,
    uses_onednn,
)
from persistor.tensors import Arrays, as_array, check_tensor_size, split_name

_FedAndOutputs = tuple[tuple[str, ...], tuple[str, ...]]
_FeedsAndFetches = tuple[list[tf.Tensor], list[tf.Tensor]]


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

    If the graph has state (see `graphdef.state`), each run starts from the state that the last one
    left. If the graph needs repairs, `graph` becomes a repaired copy and `repairs` describes the
    changes. The caller's graph is never changed.
    """

    def __init__(self, graph: Graph, keep: Collection[str]) -> None:
        self.graph = graph
        self.repairs: list[AppliedRepair] = []
        self.carried: Arrays = {}
        """The state that the next run starts from. It is empty before the first run."""
        self._keep = keep
        self._state: dict[str, str] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._tensors: dict[_FedAndOutputs, _FeedsAndFetches] = {}
        self._leave_no_state: set[_FedAndOutputs] = set()
        self._session: tf.compat.v1.Session | None = None

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        graph, repairs = self.graph, list(self.repairs)
        try:
            return self._run_with_repairs(inputs, outputs)
        except ModelError:
            if self.graph is not graph:  # The repairs did not help, so we do not keep them.
                self._close_session()
                self.graph, self.repairs = graph, repairs
            raise

    def reset(self) -> None:
        """Makes the next run give the values that a new runner would."""
        self.carried = {}
        for fed, outputs in self._tensors.keys() - self._leave_no_state:
            if leaves_state(self.graph, outputs, fed):
                self._close_session()
            else:
                self._leave_no_state.add((fed, outputs))

    def close(self) -> None:
        self.carried = {}
        self._close_session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_session(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session, self._constants, self._tensors = None, {}, {}
            del self._operation  # This function keeps the imported graph in memory.

    def _run_with_repairs(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        while True:
            try:
                return self._run_once(inputs, outputs)
            except GRAPH_ERRORS as error:
                keep = [*self._keep, *self._state.values()]
                repaired = repair(self.graph, error_text(error), keep, inputs)
                if repaired is None:
                    raise self._explain(error) from error
                self._close_session()
                self.graph = repaired.graph
                if repaired.applied not in self.repairs:
                    self.repairs.append(repaired.applied)

    def _open_session(self, fed: Collection[str]) -> tf.compat.v1.Session:
        self._state = state_pairs(self.graph, self._keep, fed)
        # The import writes default attributes into the GraphDef that it is given.
        self._constants = weights_to_placeholders(proto := self.graph.copy())
        if self._state:
            starts = initial_state(self.graph)
            self._constants |= {name: starts[name] for name in self._state}
            for node in (node for node in proto.node if node.name in self._state):
                # This placeholder has no shape, because a state may grow from run to run.
                node.CopyFrom(make_node(node.name, "Placeholder", dtype=node.attr["dtype"].type))
        imported, self._operation = import_for_running(proto)
        del proto
        return tf.compat.v1.Session(graph=imported, config=session_config())

    def _run_once(self, inputs: Arrays, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        if self._session is None:
            self._session = self._open_session(inputs)
        carried = {name: self.carried[name] for name in self._state if name in self.carried}
        fed = {**self._constants, **carried, **inputs}
        names = (*outputs, *self._state.values())
        if (key := (tuple(fed), names)) not in self._tensors:
            self._tensors[key] = self._find_tensors(*key)
        feeds, fetches = self._tensors[key]
        results = self._session.run(fetches, dict(zip(feeds, fed.values(), strict=True)))
        values = {name: as_array(value, name) for name, value in zip(names, results, strict=True)}
        if self._state:
            self.carried = {**self.carried, **{n: values[to] for n, to in self._state.items()}}
        return {name: values[name] for name in outputs}

    def _find_tensors(self, fed: Sequence[str], outputs: Sequence[str]) -> _FeedsAndFetches:
        fetches = [_tensor(self._operation, name) for name in outputs]
        for name, tensor in zip(outputs, fetches, strict=True):
            if tensor.shape.is_fully_defined():
                check_tensor_size(name, (size or 0 for size in tensor.shape))
        return [_tensor(self._operation, name) for name in fed], fetches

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
