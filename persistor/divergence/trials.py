"""Runs subgraphs on a runtime and on TensorFlow, and compares their values."""

import contextlib
import hashlib
import math
import pickle
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from persistor.compare import Tolerance, ToleranceFor, ToleranceOverride, compare_all
from persistor.compare.causes import failures
from persistor.compare.differences import absolute_error, magnitude
from persistor.compare.verdicts import are_alike, rearranged
from persistor.divergence.causes import FailureKind, RunFailure
from persistor.errors import InputError, ModelError, describe, listed
from persistor.execution.rounding import judge_rounding
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph, run_on_tensorflow
from persistor.graphdef.nodes import attribute, source_node
from persistor.graphdef.tensorflow import NodeDef
from persistor.results import Cause
from persistor.runtimes import UnsupportedError
from persistor.runtimes.interface import Answer, Backend, run_in_order
from persistor.runtimes.narrowing import lossy_narrowing
from persistor.tensors import STRING, Arrays, dtype_name

_LONGEST_MESSAGE = 500
# Two exceptions are the same failure if they start alike, once names and numbers are left out.
_PATTERN_LENGTH = 80
_NAMES_AND_NUMBERS = re.compile(r"( ?('[^']*'|\S*[\d/]\S*))+")
_EXACT = ToleranceOverride(rtol=0.0, atol=0.0)
_TOP_K = ("TopK", "TopKV2")


@dataclass(frozen=True)
class Example(Subgraph):
    """A subgraph that may run several times in one opened model."""

    later: Sequence[Arrays] = ()
    """The inputs of each run after the first."""

    @classmethod
    def of(cls, subgraph: Subgraph) -> "Example":
        if isinstance(subgraph, Example):
            return subgraph
        return cls(subgraph.graph, subgraph.inputs, subgraph.outputs)

    @property
    def runs(self) -> list[Arrays]:
        return [self.inputs, *self.later]

    def with_runs(self, runs: Sequence[Arrays]) -> "Example":
        return replace(self, inputs=runs[0], later=runs[1:])

    def on_tensorflow(self) -> list[Arrays]:
        with GraphRunner(self.graph, [*self.inputs, *self.outputs]) as runner:
            return [runner.run(inputs, self.outputs) for inputs in self.runs]


@dataclass(frozen=True)
class Trial:
    """The outcome of running one subgraph on the runtime."""

    failure: RunFailure | None = None
    """Why the runtime returned no values. If this is set, the other fields are empty."""
    wrong: Sequence[str] = ()
    """The outputs that are outside their tolerance, or have another dtype."""
    rounded: Sequence[str] = ()
    """The wrong outputs that rounding explains."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """For each output with wrong values: its largest error, divided by its largest value."""
    wrong_dtypes: Mapping[str, str] = field(default_factory=dict)
    """Maps each output that has correct values but a wrong dtype to that dtype."""
    mismatch: Cause | None = None
    """How the first output with wrong values differs."""
    run: int = 0
    """The number of the run that the other fields describe. After a crash it is not known."""

    @property
    def beyond_rounding(self) -> list[str]:
        return [name for name in self.wrong if name not in self.rounded]


_UNFINISHED = Trial(RunFailure(FailureKind.CRASH))


class Trials:
    """Runs trials on one runtime, and caches them so that each subgraph is converted once.

    A subgraph may crash the whole process. So each trial is first written to the `journal` file as
    a crash, and again with its real outcome when it ends. A search that starts again with the same
    journal then gets past the subgraph that crashed. If the search ran out of time instead, the
    caller appends the time to the journal before it starts the search again.
    """

    def __init__(
        self, backend: Backend, tolerance_for: ToleranceFor, journal: Path | None = None
    ) -> None:
        self.tolerance_for = tolerance_for
        self._backend, self._journal = backend, journal
        self._trials: dict[str, Trial] = {}
        self._latest_answer: dict[str, Answer] = {}
        self._started = time.time()
        if journal and journal.exists():
            self._read(journal)

    def has_run(self, subgraph: Subgraph) -> bool:
        return f"{_key(subgraph)} False" in self._trials

    def reuse(self, subgraph: Subgraph, answer: Answer) -> None:
        """Caches the runtime's `answer` for `subgraph`, so that the next trial need not run it."""
        self._latest_answer = {_key(subgraph): answer}

    def run(self, subgraph: Subgraph, *, exact: bool = False) -> Trial:
        """Compares the runtime with TensorFlow on `subgraph`. `exact` sets rtol and atol to 0."""
        key = _key(subgraph)
        return self._cached(f"{key} {exact}", lambda: self._run(Example.of(subgraph), key, exact))

    def finish_on_tensorflow(self, start: Subgraph, whole: Subgraph) -> Trial:
        """Runs `start` on the runtime and the rest of `whole` on TensorFlow, then compares."""
        key = _key(start)
        return self._cached(f"{key} {_key(whole)}", lambda: self._finish(start, key, whole))

    def failure(self, subgraph: Subgraph) -> RunFailure | None:
        """Returns why the runtime fails on `subgraph`, or None. TensorFlow is not run."""
        key = _key(subgraph)

        def attempt() -> Trial:
            answer = self._answer(subgraph, key)
            return Trial(answer) if isinstance(answer, RunFailure) else Trial()

        return self._cached(f"{key} without comparing", attempt).failure

    def values(self, subgraph: Subgraph) -> Arrays | None:
        """Returns the runtime's outputs for `subgraph`, or None if the run fails."""
        answer = self.run(subgraph).failure or self._answer(subgraph, _key(subgraph))
        return None if isinstance(answer, RunFailure) else answer.arrays

    def compare(self, subgraph: Subgraph, actual: Arrays) -> Trial:
        """Compares `actual` with TensorFlow's outputs for `subgraph`."""
        tolerance_for = with_open_order(subgraph, self.tolerance_for)
        return _compared(subgraph, run_on_tensorflow(subgraph), actual, tolerance_for)

    def _cached(self, key: str, attempt: Callable[[], Trial]) -> Trial:
        if key not in self._trials:
            self._record(key, _UNFINISHED)
            self._record(key, attempt())
        return self._trials[key]

    def _record(self, key: str, trial: Trial) -> None:
        self._trials[key] = trial
        if self._journal:
            # A worker on another machine lacks the folder, so it cannot resume after a crash.
            with contextlib.suppress(OSError), self._journal.open("ab") as file:
                # A trial that takes longer than all the earlier work is to blame for a timeout.
                pickle.dump((key, trial, 2 * time.time() - self._started), file)

    def _read(self, journal: Path) -> None:
        key, too_late = "", math.inf
        with journal.open("rb") as file:
            while file.peek():
                if not isinstance(entry := pickle.load(file), float):
                    key, self._trials[key], too_late = entry
                elif self._trials.get(key) == _UNFINISHED and entry > too_late:
                    self._trials[key] = Trial(RunFailure(FailureKind.HANG))
                elif self._trials.get(key) == _UNFINISHED:
                    del self._trials[key]

    def _run(self, example: Example, key: str, exact: bool) -> Trial:
        """Returns the trial of the first run with a fault, or else of the first that rounds."""
        try:
            goldens = example.on_tensorflow()
        except ModelError:
            return Trial(RunFailure(FailureKind.INVALID_SUBGRAPH))
        worst = Trial()
        for number, answer in enumerate(self._answers(example, key)):
            if isinstance(answer, RunFailure):
                return Trial(answer, run=number)
            run = replace(example, inputs=example.runs[number])
            trial = replace(self._judged(run, goldens[number], answer, exact), run=number)
            if trial.beyond_rounding:
                return trial
            worst = trial if trial.wrong and not worst.wrong else worst
        return worst

    def _judged(self, subgraph: Subgraph, expected: Arrays, answer: Answer, exact: bool) -> Trial:
        usual = with_open_order(subgraph, self.tolerance_for)
        tolerance_for = (lambda name: _EXACT.over(usual(name))) if exact else usual
        trial = _compared(subgraph, expected, answer.arrays, tolerance_for)
        names = [subgraph.stored_names.get(name, name) for name in trial.beyond_rounding]
        # A runtime that says it computes in a narrower dtype loses that precision by design.
        is_narrowing = names and lossy_narrowing(subgraph, answer, names)
        return replace(trial, rounded=trial.wrong) if is_narrowing else trial

    def _finish(self, start: Subgraph, key: str, whole: Subgraph) -> Trial:
        if isinstance(answer := self._answer(start, key), RunFailure):
            return Trial(answer)
        try:
            with np.errstate(all="ignore"):
                actual = run_on_tensorflow(replace(whole, inputs={**whole.inputs, **answer.arrays}))
        except (ModelError, InputError):
            return Trial(wrong=list(whole.outputs))  # The later ops do not even accept the values.
        return self.compare(whole, actual)

    def _answer(self, subgraph: Subgraph, key: str) -> Answer | RunFailure:
        return next(self._answers(Example.of(subgraph), key))

    def _answers(self, example: Example, key: str) -> Iterator[Answer | RunFailure]:
        """Yields the runtime's answer for each run. A failure is the last item."""
        if key in self._latest_answer and not example.later:
            yield self._latest_answer[key]
            return
        try:
            file = self._backend.convert(example)
            for answer in run_in_order(self._backend, file, example.runs, {}):
                if missing := [name for name in example.outputs if name not in answer.arrays]:
                    yield RunFailure(FailureKind.MISSING_OUTPUT, text=listed(missing))
                    return
                self._latest_answer = {key: answer}
                yield answer
        except UnsupportedError as error:
            yield RunFailure(FailureKind.UNSUPPORTED, error.ops, text=str(error))
        except (Exception, SystemExit) as error:
            first_line = describe(error).partition("\n")[0][:_LONGEST_MESSAGE]
            pattern = _NAMES_AND_NUMBERS.sub(" ...", first_line)[:_PATTERN_LENGTH].strip()
            yield RunFailure(FailureKind.EXCEPTION, error_pattern=pattern, text=first_line)


@dataclass(frozen=True)
class Symptom:
    """How the whole graph failed. A search looks for the same symptom in subgraphs."""

    failure: RunFailure | None
    is_beyond_rounding: bool
    """True if rounding cannot explain the failure. Ops that only round badly are then ignored."""
    dtypes: frozenset[str]
    """The wrong dtypes of the graph's outputs. The search ignores any other wrong dtype."""

    @classmethod
    def of(cls, whole: Trial) -> "Symptom":
        dtypes = frozenset(whole.wrong_dtypes.values())
        return cls(whole.failure, bool(whole.beyond_rounding), dtypes)

    @property
    def is_rounding(self) -> bool:
        return not self.failure and not self.is_beyond_rounding

    def wrong_in(self, trial: Trial) -> list[str]:
        """Returns the outputs of a trial that are wrong in the same way as the whole graph."""

        def counts(name: str) -> bool:
            if name in trial.wrong_dtypes:
                return trial.wrong_dtypes[name] in self.dtypes
            return name not in trial.rounded or not self.is_beyond_rounding

        return list(filter(counts, trial.wrong))

    def shows_in(self, trial: Trial) -> bool:
        return trial.failure == self.failure if self.failure else bool(self.wrong_in(trial))


class _AnySymptom(Symptom):
    def shows_in(self, trial: Trial) -> bool:
        if trial.failure:
            return trial.failure.kind is not FailureKind.INVALID_SUBGRAPH
        return bool(self.wrong_in(trial))


ANY_SYMPTOM = _AnySymptom(None, is_beyond_rounding=True, dtypes=frozenset())
"""Matches any failure of the runtime, and any values that are wrong by more than rounding."""


def unsorted_top_k(subgraph: Subgraph) -> dict[str, NodeDef]:
    """Maps each output whose order comes from a TopK with `sorted=False` to that TopK."""

    def is_unsorted(node: NodeDef) -> bool:
        return node.op in _TOP_K and not attribute(node, "sorted").b

    if not any(map(is_unsorted, subgraph.graph.all_nodes)):
        return {}
    found = {}
    for name in subgraph.outputs:
        nodes = subgraph.graph.executed([name], subgraph.inputs)
        last = next((node for node in reversed(nodes) if node.op in _TOP_K), None)
        if last is not None and is_unsorted(last):
            found[name] = last
    return found


def with_open_order(subgraph: Subgraph, tolerance_for: ToleranceFor) -> ToleranceFor:
    """Returns tolerances that accept an unsorted TopK's values and indices in any shared order."""
    sources = unsorted_top_k(subgraph)

    def unordered_tolerance_for(name: str) -> Tolerance:
        tolerance = tolerance_for(name)
        if name in sources and tolerance.compare == "values":
            tolerance = replace(tolerance, compare="unordered", options=(("axis", -1),))
            siblings = [other for other, op in sources.items() if op.name == sources[name].name]
        elif tolerance.compare == "unordered":
            siblings = [
                other
                for other in subgraph.outputs
                if other in tolerance.companions or source_node(other) == source_node(name)
            ]
        else:
            return tolerance
        return tolerance.followed_by([other for other in siblings if other != name])

    return unordered_tolerance_for


def _compared(
    subgraph: Subgraph, expected: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> Trial:
    """Compares values and dtypes separately, since a wrong dtype alone is often harmless."""
    pairs = {name: _in_common_dtype(values, actual[name]) for name, values in expected.items()}
    golden, given = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    given |= rearranged(golden, given, tolerance_for)
    failed = {v.name: v for v in compare_all(golden, given, tolerance_for) if not v.passed}
    dtypes = {
        name: dtype_name(actual[name].dtype)
        for name, values in expected.items()
        if actual[name].dtype != values.dtype and not tolerance_for(name).any_dtype
    }
    suspects = {name: v for name, v in expected.items() if name in failed and name not in dtypes}
    return Trial(
        wrong=[name for name in expected if name in failed or name in dtypes],
        rounded=sorted(judge_rounding(subgraph, suspects, given, tolerance_for).explained),
        errors={name: _relative_error(golden[name], given[name]) for name in sorted(failed)},
        wrong_dtypes={name: dtype for name, dtype in dtypes.items() if name not in failed},
        mismatch=next(iter(failures(list(failed.values())[:1])), None),
    )


def _in_common_dtype(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not {expected.dtype.kind, actual.dtype.kind} <= set("biufc"):
        return expected, actual
    common = np.result_type(expected.dtype, actual.dtype)
    return expected.astype(common, copy=False), actual.astype(common, copy=False)


def _relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    if not are_alike(expected, actual):
        return math.inf
    largest = float(np.max(magnitude(expected), initial=0.0))
    return float(np.max(absolute_error(expected, actual), initial=0.0)) / (largest or 1.0)


def _key(subgraph: Subgraph) -> str:
    digest = hashlib.sha256(subgraph.graph.to_bytes() + repr(list(subgraph.outputs)).encode())
    for values in (values for run in Example.of(subgraph).runs for values in run.values()):
        is_text = values.dtype == STRING
        digest.update(repr(values.shape).encode())
        digest.update(repr(values.tolist()).encode() if is_text else values.tobytes())
    return digest.hexdigest()
