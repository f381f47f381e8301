"""Runs a graph in float64: once exactly, and then with pushes as large as its rounding."""

import re
from collections import Counter
from collections.abc import Iterator

from persistor.errors import ModelError, listed
from persistor.execution.float64.noise import Noise
from persistor.execution.float64.widening import RETYPINGS, WidenedGraph
from persistor.execution.session import GraphRunner, fault_text
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.effects import is_random
from persistor.graphdef.nodes import all_nodes
from persistor.graphdef.slicing import cut
from persistor.graphdef.tensorflow import GraphDef
from persistor.tensors import Arrays, TensorSpec

MOST_GRAPH_BYTES = 512 * 2**20
MOST_VALUES = 200_000_000
"""That the ops of one run compute."""
FEWEST_RUNS, _MOST_RUNS = 8, 32
_MOST_REFUSALS = 12


class Float64Reference:
    """Raises a ModelError where the piece is too large, or cannot be made to run."""

    def __init__(self, piece: Subgraph) -> None:
        if piece.graph.ByteSize() > MOST_GRAPH_BYTES:
            raise ModelError(f"the graph is over {MOST_GRAPH_BYTES >> 20} MiB.")
        specs = [TensorSpec(name, v.dtype, v.shape) for name, v in piece.inputs.items()]
        graph, fed = cut(piece.graph, specs, piece.outputs)
        self._inputs = {placeholder: piece.inputs[name] for name, placeholder in fed.items()}
        self._outputs, self._noise = piece.outputs, Noise()
        self._is_random = any(map(is_random, all_nodes(graph)))
        with GraphRunner(graph, [*self._inputs, *self._outputs]) as runner:
            self.in_own_dtypes = runner.run(self._inputs, self._outputs)
        self.exact = self._first_run(runner.graph)  # With the repairs that it needed.
        work = self._noise.work
        if work > MOST_VALUES:
            self.close()
            raise ModelError(f"the graph computes over {MOST_VALUES:,} values.")
        self._runs = min(max(MOST_VALUES // max(work, 1), FEWEST_RUNS), _MOST_RUNS)

    @property
    def is_all_float64(self) -> bool:
        return not self._widened.narrow_ops

    @property
    def description(self) -> str:
        narrow = [f"{op} in {dtype}" for op, dtype in sorted(self._widened.narrow_ops.items())]
        exceptions = f" (but for {listed(narrow, 4)})" if narrow else ""
        return f"the graph in float64{exceptions}"

    def pushed_runs(self, *, accumulates_in_float16: bool) -> Iterator[Arrays]:
        """The outputs of each run. One that a push made raise gives the exact values."""
        self._noise.is_on, self._noise.accumulates_in_float16 = True, accumulates_in_float16
        for _ in range(self._runs):
            try:
                yield self._run()
            except ModelError:
                yield self.exact

    def close(self) -> None:
        self._runner.close()

    def _first_run(self, graph: GraphDef) -> Arrays:
        """An op's definition may allow float64 although it has no such kernel."""
        refusals: Counter[str] = Counter()
        while True:
            self._widened = WidenedGraph(graph, self._outputs, self._noise, refusals)
            keep = [*self._inputs, *self._widened.outputs.values()]
            self._runner, self._noise.work = GraphRunner(self._widened.graph, keep), 0
            try:
                return self._run()
            except ModelError as error:
                self.close()
                op = _op_at_fault(error, self._widened.graph)
                if op is None or refusals[op] == len(RETYPINGS) - 1:
                    raise
                refusals[op] += 1
                if refusals.total() > _MOST_REFUSALS:
                    raise

    def _run(self) -> Arrays:
        if self._is_random:
            self._runner.close()  # A seed gives the same numbers only in a fresh Session.
        names = self._widened.outputs
        values = self._runner.run(self._inputs, list(names.values()))
        return {name: values[widened] for name, widened in names.items()}


def _op_at_fault(error: ModelError, graph: GraphDef) -> str | None:
    text = fault_text(error.__cause__ or error)
    if found := re.search(r"support Op '(\w+)'|No registered '(\w+)' OpKernel", text):
        return found[1] or found[2]
    places = re.findall(r"\{\{node ([^}]+)\}\}", text)
    ops = {node.name: node.op for node in all_nodes(graph)}
    return next((ops[place] for place in places if place in ops), None)
