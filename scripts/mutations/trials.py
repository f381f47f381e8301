"""Tries a mutant on the cases that it could change.

A Session for each pair of mutant and case would take an hour, so a case's nodes are run one at a
time, eagerly. The golden comes from a Session, as a fixture's does, and the same nodes without the
mutant must match it first.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persistor.errors import PersistorError
from persistor.execution.session import GraphRunner
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import tf
from persistor.suite.cases import OpCase
from persistor.suite.catalogue import cases_of, op_names
from persistor.suite.wiring import WiredNode, Wiring
from persistor.tensors import Arrays
from scripts.check_suite import difference, run_all

from .call import Call, Use
from .mutant import Edit, Mutant

_CRASHES = (tf.errors.OpError, PersistorError, ValueError, IndexError, TypeError, ArithmeticError)
# Parts of the names of ops that have state, frames or a seed, which only a Session gives them.
_NEEDS_SESSION = (
    *("Table", "TensorArray", "Variable", "Enter", "Switch", "Merge", "ParallelConcat"),
    *("Random", "Multinomial", "TruncatedNormal"),
)


class Verdict(StrEnum):
    CAUGHT = "caught"
    RAISED = "raised"
    """The mutant fails only by raising an error, which does not count as being caught."""
    SURVIVED = "survived"
    NEVER_RUNS = "never runs"
    """The mutant runs on no case, like a convolution whose filter and input are swapped."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    case: OpCase | None = None
    """The first case that the mutant failed."""


class Trial:
    """A case with its arrays and its golden, each computed once."""

    def __init__(self, case: OpCase) -> None:
        self.case = case
        self._arrays: dict[int, np.ndarray] = {}

    @functools.cached_property
    def ops(self) -> list[str]:
        return [node.op for node in self.case.wiring.all_nodes() if node.values is None]

    @functools.cached_property
    def runs_eagerly(self) -> bool:
        return not any(part in op for op in self.ops for part in _NEEDS_SESSION)

    @functools.cached_property
    def goldens(self) -> list[Arrays]:
        goldens: list[Arrays] = run_all(self.case)
        if self.runs_eagerly and (fault := self._difference(goldens, self._interpret(None))):
            raise RuntimeError(f"{self.case.path} fails without a mutant: {fault}")
        return goldens

    def _difference(self, goldens: list[Arrays], runs: list[Arrays]) -> str:
        return "".join(difference(self.case, *pair) for pair in zip(goldens, runs, strict=True))

    def fits(self, mutant: Mutant) -> bool:
        has_form = mutant.edit or (mutant.kernel and self.runs_eagerly)
        return bool(has_form) and (not mutant.dtypes or self.case.dtype in mutant.dtypes)

    def verdict(self, mutant: Mutant) -> Verdict:
        goldens = self.goldens
        try:
            with np.errstate(all="ignore"):
                if mutant.edit and not (mutant.kernel and self.runs_eagerly):
                    actual = self._run_edited(mutant.op, mutant.edit)
                else:
                    actual = self._interpret(mutant)
        except _CRASHES:
            return Verdict.RAISED
        return Verdict.CAUGHT if self._difference(goldens, actual) else Verdict.SURVIVED

    def _run_edited(self, op: str, edit: Edit) -> list[Arrays]:
        graph = tf.compat.v1.GraphDef.FromString(self.case.graph())
        for node in graph.node:
            if node.op == op:
                edit(node)
        runs = [self.case.inputs(), *self.case.later_inputs()]
        with GraphRunner(Graph(graph), [*runs[0], *self.case.outputs]) as runner:
            return [runner.run(inputs, self.case.outputs) for inputs in runs]

    def _interpret(self, mutant: Mutant | None) -> list[Arrays]:
        latest: dict[str, Call] = {}
        runs = [
            self._evaluate(self.case.wiring, mutant, inputs, latest)
            for inputs in ({}, *self.case.later_inputs())
        ]
        return [{name: values[name] for name in self.case.outputs} for values in runs]

    def _evaluate(
        self, wiring: Wiring, mutant: Mutant | None, given: Arrays, latest: dict[str, Call]
    ) -> Arrays:
        """Returns every tensor of one run. `latest` keeps each node's call for the next run."""
        values, ops = dict(given), {node.name: node.op for node in wiring.nodes}
        readers = Counter(wire.name for node in wiring.nodes for wire in node.inputs)
        functions = {
            name: functools.partial(self._call_function, body, mutant)
            for name, body in wiring.functions.items()
        }
        calls: dict[str, Call] = {}
        for node in wiring.nodes:
            if node.values is not None:
                values.setdefault(node.name, self._array(node))
                continue
            operands = [values[wire.name] for wire in node.inputs]
            sources = [calls.get(wire.node) for wire in node.inputs]
            uses = [
                Use(
                    wire.name,
                    ops.get(wire.node, ""),
                    readers[wire.name],
                    wire.name in self.case.outputs,
                )
                for wire in node.inputs
            ]
            history = (uses, list(calls.values()), latest.get(node.name))
            needs_repair = self.case.needs_repair
            call = calls[node.name] = latest[node.name] = Call(
                node.op, operands, node.attributes, sources, functions, needs_repair, *history
            )
            if mutant and mutant.kernel and mutant.op == node.op:
                outputs = _typed(mutant.kernel(call), node)
            else:
                outputs = call.outputs()
            values.update(zip([wire.name for wire in node.outputs], outputs, strict=True))
        return values

    def _call_function(
        self, body: Wiring, mutant: Mutant | None, *arguments: np.ndarray
    ) -> list[np.ndarray]:
        given = {wire.name: array for wire, array in zip(body.arguments, arguments, strict=True)}
        values = self._evaluate(body, mutant, given, {})
        return [values[wire.name] for wire in body.results]

    def _array(self, node: WiredNode) -> np.ndarray:
        if id(node) not in self._arrays:
            self._arrays[id(node)] = self.case._array(node)
        return self._arrays[id(node)].copy()


def _typed(outputs: ArrayLike, node: WiredNode) -> list[np.ndarray]:
    # A tensor list is neither an array nor like one.
    listed: list[Any] = outputs if isinstance(outputs, list) else [outputs]
    return [
        array
        if wire.dtype == "variant"
        else np.asarray(array).astype(tf.as_dtype(wire.dtype).as_numpy_dtype)
        for array, wire in zip(listed, node.outputs, strict=True)
    ]


@functools.cache
def trials_of(op: str) -> list[Trial]:
    """Returns the op's cases. Those that need a repair come last, since they are optional."""
    cases = cases_of(op, with_repairs=True)
    return [Trial(case) for case in sorted(cases, key=lambda case: case.needs_repair)]


@functools.cache
def _chains() -> list[Trial]:
    return [trial for op in op_names() for trial in trials_of(op) if len(trial.ops) > 1]


def verdicts(mutant: Mutant) -> Iterator[Outcome]:
    """Yields the outcome of each case that the mutant applies to."""
    trials = trials_of(mutant.op)
    if mutant.in_chains:
        trials = [*trials, *(t for t in _chains() if mutant.op in t.ops and t not in trials)]
    return (Outcome(trial.verdict(mutant), trial.case) for trial in trials if trial.fits(mutant))


def attempt(mutant: Mutant) -> Outcome:
    """Stops at the first case that catches the mutant."""
    first: dict[Verdict, Outcome] = {}
    for outcome in verdicts(mutant):
        if outcome.verdict is Verdict.CAUGHT:
            return outcome
        first.setdefault(outcome.verdict, outcome)
    if Verdict.SURVIVED not in first:
        return Outcome(Verdict.NEVER_RUNS)
    return first.get(Verdict.RAISED, Outcome(Verdict.SURVIVED))
