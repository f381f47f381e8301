"""Decides whether rounding explains the values that are outside their tolerance.

We run the graph once in float64, and treat those values as *exact*. We then run it several more
times with each op's results perturbed by as much as it could round (see `float64`). These errors
spread through the graph as real rounding errors do: they grow where terms cancel, and they stay
small in a small value next to large ones.

The *scatter* of a value is its root-mean-square distance from the exact value over those runs. A
difference counts as rounding if both the golden and the actual value are within three times the
scatter of the exact value.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import Tolerance, ToleranceFor
from persistor.compare.differences import absolute_error, magnitude, outside, widen
from persistor.compare.verdicts import are_alike
from persistor.errors import ModelError, PersistorError
from persistor.execution.float64 import (
    RETYPINGS,
    TO_FLOAT64,
    RoundingClass,
    RoundingNoise,
    WidenedGraph,
    rounding_class,
    roundoff,
    underflow,
)
from persistor.execution.session import GraphRunner, error_text
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.causes import (
    BeyondRounding,
    Float64Failed,
    NarrowOps,
    Rounding,
    TooLargeForFloat64,
)
from persistor.graphdef.editing import cut
from persistor.graphdef.effects import is_random, is_unseeded, side_effect
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.nodes import output_ports, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.results import Cause
from persistor.tensors import Arrays, TensorSpec, is_inexact, plain_name

MOST_GRAPH_BYTES = 512 * 2**20
MOST_VALUES = 200_000_000
"""We skip the rounding check for a graph whose ops compute more values than this in one run."""
_FEWEST_RUNS, _MOST_RUNS = 8, 32
_MOST_RETYPINGS = 12

_SCATTERS_ALLOWED = 3
# If an error is this many times what rounding allows, more runs will not change the verdict.
_HOPELESS = 10
_PLAINLY_WRONG_VALUES = 64
# Summing in float16 affects at least this share of a tensor. A single wrong value is a bug.
_WIDESPREAD = 0.1
# Summing in float16 errs in both directions. A larger median relative error is a bug.
_MOST_BIAS = 0.012


class _TooLargeError(Exception):
    def __init__(self, cause: TooLargeForFloat64) -> None:
        self.cause = cause


class _Float64Reference:
    """Runs a subgraph in float64: once as it is, and then with simulated rounding errors."""

    def __init__(self, subgraph: Subgraph) -> None:
        if subgraph.graph.proto.ByteSize() > MOST_GRAPH_BYTES:
            raise _TooLargeError(TooLargeForFloat64(MOST_GRAPH_BYTES, "bytes"))
        specs = [TensorSpec(name, v.dtype, v.shape) for name, v in subgraph.inputs.items()]
        graph, fed = cut(subgraph.graph, specs, subgraph.outputs)
        self._inputs = {placeholder: subgraph.inputs[name] for name, placeholder in fed.items()}
        self._outputs, self._noise = subgraph.outputs, RoundingNoise()
        self._is_random = any(map(is_random, graph.all_nodes))
        with GraphRunner(graph, [*self._inputs, *self._outputs]) as runner:
            self.in_own_dtypes = runner.run(self._inputs, self._outputs)
        self.exact = self._first_run(runner.graph)  # This graph includes any repairs.
        work = self._noise.work
        if work > MOST_VALUES:
            self.close()
            raise _TooLargeError(TooLargeForFloat64(MOST_VALUES, "values"))
        self._runs = min(max(MOST_VALUES // max(work, 1), _FEWEST_RUNS), _MOST_RUNS)

    @property
    def narrow_ops(self) -> NarrowOps:
        return tuple(sorted(self._widened.narrow_ops.items()))

    def perturbed_runs(self, *, accumulates_in_float16: bool) -> Iterator[Arrays]:
        """Yields the outputs of runs with simulated rounding. A failed run yields `exact`."""
        self._noise.is_on, self._noise.accumulates_in_float16 = True, accumulates_in_float16
        for _ in range(self._runs):
            try:
                yield self._run()
            except ModelError:
                yield self.exact

    def close(self) -> None:
        self._runner.close()

    def _first_run(self, graph: Graph) -> Arrays:
        """Runs `graph` in float64 and returns its outputs. An op that fails gets a narrower dtype.

        An op's definition may allow float64 even though TensorFlow has no such kernel.
        """
        failures: Counter[str] = Counter()
        while True:
            self._widened = WidenedGraph(graph, self._outputs, self._noise, failures)
            keep = [*self._inputs, *self._widened.outputs.values()]
            self._runner, self._noise.work = GraphRunner(self._widened.graph, keep), 0
            try:
                return self._run()
            except ModelError as error:
                self.close()
                op = _failing_op(error, self._widened.graph)
                if op is None or failures[op] == len(RETYPINGS) - 1:
                    raise
                failures[op] += 1
                if failures.total() > _MOST_RETYPINGS:
                    raise

    def _run(self) -> Arrays:
        if self._is_random:
            self._runner.close()  # A seed gives the same numbers only in a fresh Session.
        names = self._widened.outputs
        values = self._runner.run(self._inputs, list(names.values()))
        return {name: values[widened] for name, widened in names.items()}


def _failing_op(error: ModelError, graph: Graph) -> str | None:
    text = error_text(error.__cause__ or error)
    if found := re.search(r"support Op '(\w+)'|No registered '(\w+)' OpKernel", text):
        return found[1] or found[2]
    places = re.findall(r"\{\{node ([^}]+)\}\}", text)
    ops = {node.name: node.op for node in graph.all_nodes}
    return next((ops[place] for place in places if place in ops), None)


@dataclass(frozen=True)
class RoundingVerdict:
    explained: frozenset[str] = frozenset()
    """The tensors that are outside their tolerance only because of rounding."""
    narrow_ops: NarrowOps = ()
    """The op types that could not run in float64, each with the dtype that it ran in."""
    not_judged: TooLargeForFloat64 | Float64Failed | None = None
    """The error that stopped the graph from running in float64, if there was one."""

    def causes(self, *, allow_rounding: bool, has_fault: bool) -> tuple[Cause, ...]:
        """Returns the causes to report. Set `has_fault` if a tensor fails for another reason."""
        if self.not_judged:
            return (self.not_judged,)
        if has_fault:
            return (BeyondRounding(self.narrow_ops),) if self.narrow_ops else ()
        return (Rounding(self.narrow_ops, allow_rounding),) if self.explained else ()


def judge_rounding(
    subgraph: Subgraph, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> RoundingVerdict:
    """Decides which tensors differ only by rounding. Pass only the failed tensors in `golden`."""
    names = [
        name
        for name, values in golden.items()
        if name in actual and are_alike(values, actual[name]) and is_inexact(values.dtype)
    ]
    names = _tensors_that_may_round(subgraph, names)
    if not names:
        return RoundingVerdict()
    try:
        reference = _Float64Reference(replace(subgraph, outputs=names))
    except _TooLargeError as error:
        return RoundingVerdict(not_judged=error.cause)
    except PersistorError as error:
        return RoundingVerdict(not_judged=Float64Failed(str(error)))
    with contextlib.closing(reference):
        tensors = [
            _FailedTensor(name, golden[name], actual[name], tolerance_for(name), reference)
            for name in names
            if reference.exact[name].shape == golden[name].shape
        ]
        _measure(tensors, reference.perturbed_runs(accumulates_in_float16=False))
        if any(map(_gives_float16, subgraph.graph.all_nodes)):
            again = [tensor for tensor in tensors if tensor.may_be_float16_sums]
            _measure(again, reference.perturbed_runs(accumulates_in_float16=True))
    explained = frozenset(tensor.name for tensor in tensors if tensor.is_explained)
    return RoundingVerdict(explained, reference.narrow_ops)


def _tensors_that_may_round(subgraph: Subgraph, names: Sequence[str]) -> list[str]:
    """Returns the tensors in `names` whose values can differ because of rounding.

    This excludes tensors that are only moved or cast, and those that follow an unseeded random op.
    """
    graph, fed = subgraph.graph, set(map(plain_name, subgraph.inputs))
    rounded: set[str] = set()
    unrepeatable: set[str] = set()
    nodes = graph.needed(names, fed)
    for node in nodes:
        inner = graph.with_function_bodies([node])
        if any(map(_rounds, inner)):
            rounded.add(node.name)
        if any(is_unseeded(part) or side_effect(part) for part in inner):
            unrepeatable.add(node.name)

    def is_computed(source: str, node: NodeDef) -> bool:
        return any(source_node(e) == source and plain_name(e) not in fed for e in node.input)

    index = NodeIndex(nodes)
    rounded.update(index.downstream(rounded, is_computed))
    unrepeatable.update(index.downstream(unrepeatable, is_computed))
    judged = rounded - unrepeatable
    return [name for name in names if source_node(name) in judged and name not in fed]


def _rounds(node: NodeDef) -> bool:
    gives_floats = any(port.type in TO_FLOAT64 for port in output_ports(node))
    return gives_floats and node.op != "Cast" and rounding_class(node) is not RoundingClass.NEVER


def _gives_float16(node: NodeDef) -> bool:
    return any(port.type == tf.float16.as_datatype_enum for port in output_ports(node))


class _FailedTensor:
    """Tracks how far simulated rounding moves those values of a tensor that failed a comparison."""

    def __init__(
        self,
        name: str,
        golden: np.ndarray,
        actual: np.ndarray,
        tolerance: Tolerance,
        reference: _Float64Reference,
    ) -> None:
        self.name, self._shape, self._size = name, golden.shape, golden.size
        self._spare = tolerance.mismatch * golden.size
        self._places = outside(golden, actual, tolerance).reshape(-1)
        self._exact = self._failing(reference.exact[name])
        # The golden must be near the exact value too, unless TensorFlow still computes the golden.
        current = reference.in_own_dtypes[name]
        has_moved = np.ones(self._exact.shape, bool)
        if are_alike(golden, current):
            has_moved = self._failing(outside(golden, current, tolerance))
        golden, actual = self._failing(golden), self._failing(actual)
        self._actual = actual
        golden = np.where(has_moved, golden, actual)
        self._errors = np.maximum(self._error(golden), self._error(actual))
        self._is_nan = np.isnan(widen(golden)) | np.isnan(widen(actual))
        self._least = 2 * roundoff(golden.dtype) * magnitude(self._exact) + underflow(golden.dtype)
        self.start()

    def start(self) -> None:
        self._runs, self._squares = 0, np.zeros(self._exact.shape)
        self._may_be_nan = np.zeros(self._exact.shape, bool)

    def add(self, values: np.ndarray) -> None:
        self._runs += 1
        if values.shape == self._shape:
            moved = absolute_error(self._exact, values := self._failing(values))
            with np.errstate(over="ignore"):  # Scaled by `_least`, to avoid an overflow.
                squares = (moved / self._least) ** 2
            self._squares += np.where(np.isfinite(squares), squares, 0.0)
            self._may_be_nan |= np.isnan(values) & ~np.isnan(self._exact)

    @property
    def is_explained(self) -> bool:
        return self._count_beyond(1) <= self._spare < self._errors.size

    @property
    def may_be_float16_sums(self) -> bool:
        """Whether the errors look like those of a runtime that accumulates sums in float16."""
        beyond = self._beyond(1)
        if self.is_explained or np.count_nonzero(beyond) < max(_WIDESPREAD * self._size, 1):
            return False
        with np.errstate(all="ignore"):
            shares = np.real(widen(self._actual[beyond]) / self._exact[beyond]) - 1
            return bool(abs(np.median(np.nan_to_num(shares))) <= _MOST_BIAS)

    @property
    def is_settled(self) -> bool:
        """Whether there are enough runs to decide if rounding explains this tensor's errors."""
        hopeless = self._count_beyond(_HOPELESS) - self._spare
        if self._runs >= _FEWEST_RUNS:
            return hopeless > 0 or self.is_explained
        return self._runs > 1 and hopeless > max(_PLAINLY_WRONG_VALUES, self._errors.size / 2)

    def _count_beyond(self, times: float) -> int:
        return int(np.count_nonzero(self._beyond(times)))

    def _beyond(self, times: float) -> np.ndarray:
        """Returns a mask of the values whose error exceeds the rounding limit times `times`."""
        scatter = np.sqrt(self._squares / max(self._runs, 1))
        with np.errstate(over="ignore"):
            allowed = times * np.maximum(_SCATTERS_ALLOWED * scatter, 1) * self._least
        beyond = np.isinf(self._errors) | (self._errors > allowed)
        return np.asarray(beyond & ~(self._is_nan & self._may_be_nan))

    def _error(self, values: np.ndarray) -> np.ndarray:
        """Returns each value's distance from its float64 result; 0 if it is correctly rounded."""
        with np.errstate(over="ignore", invalid="ignore"):
            is_nearest = absolute_error(self._exact.astype(values.dtype), values) == 0
        return np.where(is_nearest, 0.0, absolute_error(self._exact, widen(values)))

    def _failing(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.reshape(-1)[self._places])


def _measure(tensors: Sequence[_FailedTensor], runs: Iterable[Arrays]) -> None:
    """Adds the outputs of each run to `tensors`, until each has enough runs for a verdict."""
    for tensor in tensors:
        tensor.start()
    for values in runs if tensors else ():
        for tensor in tensors:
            tensor.add(values[tensor.name])
        if not (tensors := [tensor for tensor in tensors if not tensor.is_settled]):
            return
