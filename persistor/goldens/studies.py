"""What is found out about a frozen graph once, however many cases then use it."""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from persistor.compare import ToleranceFor, compare_all, failure_text
from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.graphdef.effects import leaves_state, random_nodes
from persistor.graphdef.file_reads import file_warnings
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.outlines import left_out_bytes
from persistor.graphdef.static_shapes import refuse_huge_outputs
from persistor.graphdef.tensorflow import GraphDef
from persistor.models.protocol import FrozenGraph
from persistor.tensors import Arrays


@dataclass(frozen=True)
class Facts:
    """They follow from which tensors are fed and fetched, whatever their values."""

    fingerprints: Mapping[str, Fingerprint]
    is_random: bool
    is_outline: bool
    file_warnings: Sequence[str]


class Study:
    def __init__(self, graph: GraphDef) -> None:
        self.graph = graph
        self._facts: dict[Hashable, Facts] = {}
        self._runners: dict[Hashable, GraphRunner] = {}
        self._bounded: set[Hashable] = set()
        self._verified: dict[Hashable, tuple[str, ...]] = {}

    def facts(self, fed: Collection[str], outputs: Sequence[str]) -> Facts:
        if (key := (frozenset(fed), tuple(outputs))) not in self._facts:
            self._facts[key] = Facts(
                fingerprint_tensors(self.graph, outputs, fed),
                bool(random_nodes(self.graph, outputs, fed)),
                left_out_bytes(self.graph) > 0,
                file_warnings(self.graph, outputs, fed),
            )
        return self._facts[key]

    def refuse_huge_outputs(self, inputs: Arrays, outputs: Sequence[str]) -> None:
        if (key := _by_shapes(inputs, outputs)) not in self._bounded:
            refuse_huge_outputs(self.graph, inputs, outputs)
            self._bounded.add(key)

    def verify(
        self, inputs: Arrays, golden: Arrays, tolerance_for: ToleranceFor
    ) -> tuple[str, ...]:
        """Raises unless the graph gives what the model did, and gives the repairs that it needs.

        Without branches or loops, inputs of the same shapes run the same ops: once shows it.
        """
        if (key := _by_shapes(inputs, list(golden))) in self._verified:
            return self._verified[key]
        runner = self._runner(inputs, list(golden))
        verdicts = compare_all(golden, runner.run(inputs, list(golden)), tolerance_for)
        if failures := failure_text(verdicts):
            raise ModelError(
                f"the frozen graph does not give what the model itself computed. {failures}"
            )
        if not self.graph.library.function and all(n.op != "Switch" for n in self.graph.node):
            self._verified[key] = tuple(runner.repairs)
        return tuple(runner.repairs)

    def _runner(self, fed: Collection[str], outputs: Sequence[str]) -> GraphRunner:
        """One whose next run gives what a fresh Session's would."""
        key = (frozenset(fed), tuple(outputs))
        runner = self._runners.get(key) or GraphRunner(self.graph, [*fed, *outputs])
        if key not in self._runners and not leaves_state(self.graph, outputs, fed):
            self._runners[key] = runner
        return runner

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()


def _by_shapes(inputs: Arrays, outputs: Sequence[str]) -> Hashable:
    return frozenset((name, values.shape) for name, values in inputs.items()), tuple(outputs)


_STUDIES: weakref.WeakKeyDictionary[FrozenGraph, Study] = weakref.WeakKeyDictionary()


def study_of(frozen: FrozenGraph) -> Study:
    """It lasts, and its Sessions with it, until the model lets go of the graph."""
    if frozen not in _STUDIES:
        study = _STUDIES[frozen] = Study(frozen.graph)
        weakref.finalize(frozen, study.close)
    return _STUDIES[frozen]
