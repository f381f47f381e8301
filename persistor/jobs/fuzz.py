"""`persistor fuzz`: writes a series of random graphs as fixtures, or runs them on a runtime.

On a runtime, a failing graph goes through up to three stages, so that each distinct failure is
reported once. Each stage is a task, since it may crash or hang.

1. If the graph has the ops of a known suspect (see `random_graphs.suspects`), those ops run alone.
   If they fail, the failure is a repeat.
2. The ops that the failure does not need are removed. The remaining ops become a suspect.
3. If no earlier finding has those ops, the tensors shrink too, and the bug report is written.
"""

import fnmatch
import hashlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from persistor.atomic import recover
from persistor.divergence.causes import (
    FailureKind,
    FuzzSummary,
    NotReduced,
    RunFailure,
    RuntimeDoesNotStart,
    TimeIsUp,
)
from persistor.errors import FixtureError, ModelError, UsageError, did_you_mean, listed
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance, current_environment
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions
from persistor.jobs.replay_tasks import journal_files, resumable_task
from persistor.reports.wording import explanation
from persistor.results import Crashed, Raised, Result, ResultKey, Results, Status, TimedOut
from persistor.runtimes import StartError
from persistor.runtimes.registry import load_runtime
from persistor.runtimes.spec import RuntimeSpec
from persistor.suite.random_graphs import DTYPES, OPS, USUAL_DTYPES, RandomGraph, random_graph
from persistor.suite.random_graphs.suspects import (
    STAND_IN,
    Facts,
    GraphTraits,
    Outline,
    Suspect,
    are_alike,
    structure_of,
)
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

_GRAPHS_IN_A_BATCH = 20


@dataclass(frozen=True)
class GraphSeries:
    """The random graphs of one seed, which may use only `ops` and `dtypes`."""

    seed: int
    ops: frozenset[str]
    dtypes: tuple[str, ...]

    def name(self, number: int) -> str:
        return f"seed{self.seed}_{number:05}"

    def graph(self, number: int) -> RandomGraph:
        return random_graph(self.seed, number, self.ops, self.dtypes)

    def provenance(self, number: int) -> Provenance:
        from persistor.execution.session import current_settings  # It loads TensorFlow.

        note = f"Made by `persistor fuzz` from graph {number} of seed {self.seed}."
        return Provenance(environment=current_environment(current_settings()), notes=(note,))


def choose_series(
    seed: int,
    globs: Sequence[str],
    dtypes: Sequence[str],
    model_ops: Collection[str] | None,
    runtime: RuntimeSpec | None,
) -> GraphSeries:
    """Returns the series that the options select, within the claims of the runtime."""
    for glob in globs:
        if not any(fnmatch.fnmatchcase(op, glob) for op in OPS):
            hint = did_you_mean(glob, OPS) or f" They use: {listed(sorted(OPS), len(OPS))}."
            raise UsageError(f"--ops: random graphs have no op '{glob}'.{hint}")
    if unknown := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise UsageError(
            f"--dtypes: random graphs have no '{unknown[0]}'. Choose from: {listed(DTYPES, 9)}."
        )
    ops = frozenset(op for op in OPS if any(fnmatch.fnmatchcase(op, g) for g in globs or ["*"]))
    claims = runtime.claims if runtime else None
    for allowed in (model_ops, claims.ops if claims else None):
        ops = ops if allowed is None else ops.intersection(allowed)
    if claims and claims.dtypes is not None and not dtypes:
        usual = [dtype for dtype in USUAL_DTYPES if dtype in claims.dtypes]
        dtypes = usual or [dtype for dtype in DTYPES if dtype in claims.dtypes]
    else:
        dtypes = dtypes or USUAL_DTYPES
    if not ops or not dtypes:
        raise UsageError(
            "no op or no dtype is left for random graphs. Check that --ops, --dtypes, the model of "
            "--like and the importer's claims have some in common."
        )
    series = GraphSeries(seed, ops, tuple(dtypes))
    series.graph(0)  # It raises if these ops and dtypes cannot be combined.
    return series


def write_graphs(series: GraphSeries, count: int, store: Store, options: JobOptions) -> Results:
    """Computes the fixtures in workers, and meanwhile stores them from this process."""

    def put(name: str, value: tuple[FixtureData, Provenance] | Result) -> list[Result]:
        if isinstance(value, Result):
            return [value]
        try:
            store.put(name, *value)
        except FixtureError as error:
            return [ResultKey(name).error(error)]
        return [Result(name, Status.CREATED)]

    def task(number: int) -> Step:
        name, batch = series.name(number), str(number // _GRAPHS_IN_A_BATCH)
        work, then = partial(_compute, series, number), partial(put, name)
        return Task(ResultKey(name), work, group=batch, is_quick=True, then=then)

    recover(store.root)
    return run_tasks(map(task, range(count)), options.execution)


def _compute(series: GraphSeries, number: int) -> tuple[FixtureData, Provenance]:
    return with_tensorflows_outputs(series.graph(number).fixture()), series.provenance(number)


def with_tensorflows_outputs(fixture: FixtureData) -> FixtureData:
    # These load TensorFlow, which only a worker should do.
    from persistor.execution.session import GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    graph, outputs = Graph(GraphDef.FromString(fixture.graph or b"")), list(fixture.predictions)
    with GraphRunner(graph, [*fixture.inputs, *outputs]) as runner:
        runs = (fixture, *fixture.later_runs)
        first, *later = (Run(run.inputs, runner.run(run.inputs, outputs)) for run in runs)
    return replace(fixture, predictions=first.predictions, later_runs=later)


if TYPE_CHECKING:
    from persistor.divergence.reduction import Reduction
    from persistor.divergence.verdict import Replay

# Graphs that cannot be reduced cannot be told apart either, so only a few are stored.
_MOST_STORED_WHOLE = 5
# The reductions that are under way when the time is up may go on for this long.
_SECONDS_TO_FINISH = 20


@dataclass(frozen=True)
class _JudgedGraph:
    result: Result
    suspects: Sequence[Facts] = ()
    """The facts of the ops that the runtime refused, or else of the suspects in the graph."""


@dataclass(frozen=True)
class _Finding:
    """A failure, with only the ops that it needs."""

    failure: RunFailure | None
    """None if the runtime gives wrong values."""
    outline: Outline
    facts: Facts

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.outline)))

    def has_cause_of(self, other: "_Finding") -> bool:
        if self.failure != other.failure:
            return False
        # An equal message already says much, so one op in common is enough.
        has_message = self.failure is not None and self.failure.kind is FailureKind.EXCEPTION
        return are_alike(self.outline, other.outline) or (
            has_message and bool({*self.ops} & {*other.ops})
        )

    def name(self, runtime: str) -> str:
        """Returns a folder name such as `wrong_Transpose_Tile_5f0c2a`."""
        message = self.failure.error_pattern if self.failure else ""
        digest = hashlib.sha256(repr((runtime, message, self.outline)).encode()).hexdigest()
        kind = self.failure.kind.name.lower() if self.failure else "wrong"
        return "_".join(
            [kind, *[op for op in self.ops if op != STAND_IN or len(self.ops) == 1][:5], digest[:6]]
        )


@dataclass(frozen=True)
class _Attempt:
    """One graph on one runtime, without the `avoided` suspects. The methods run in a worker."""

    series: GraphSeries
    number: int
    runtime: RuntimeSpec
    options: JobOptions
    avoided: Collection[Facts]
    deadline: float

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.series.name(self.number), self.runtime.name)

    def judge(self, watched: Collection[Facts]) -> _JudgedGraph:
        """Runs the graph, unless the time is up."""
        if time.time() > self.deadline:
            return _JudgedGraph(self.key.result(Status.SKIPPED))
        _, facts = self._prepare()
        if (result := self._judge(facts)).status is Status.UNSUPPORTED:
            refused = map(facts.shared_by, result.unsupported_op_types)
            return _JudgedGraph(result, list(filter(None, refused)))
        return _JudgedGraph(result, list(filter(facts.matches, watched)))

    def find(self, suspects: Collection[Facts]) -> list[Facts]:
        return list(filter(self._prepare()[1].matches, suspects))

    def judge_alone(self, suspect: Facts) -> Result:
        """Runs only those ops of the graph that the suspect is about."""
        graph, facts = self._prepare()
        others = {node.name for node in facts.ops} - facts.nodes_of(suspect)
        return self._judge(GraphTraits(graph.without(others).fixture()))

    def reduce_ops(self, journal: Path) -> _Finding:
        reduction = self._reduce(journal, ops_only=True)
        facts = GraphTraits(reduction.fixture)
        return _Finding(reduction.failure, facts.outline(), facts.of_last_op())

    def report(self, store: Store, name: str, journal: Path) -> Result:
        return self._write(store, name, self._reduce(journal, ops_only=False))

    def report_whole(self, store: Store, failure: RunFailure | None) -> Result:
        from persistor.divergence.reduction import unreduced  # It loads TensorFlow.

        return self._write(store, self.key.name, unreduced(self._on_tensorflow(), failure))

    def _prepare(self) -> tuple[RandomGraph, GraphTraits]:
        graph = self.series.graph(self.number)
        while True:
            facts = GraphTraits(graph.fixture())
            if not (names := [name for suspect in self.avoided for name in facts.matches(suspect)]):
                return graph, facts
            graph = graph.without(names)

    def _replay(self, facts: GraphTraits) -> "Replay":
        from persistor.divergence.verdict import Replay  # It loads TensorFlow.

        backend = load_runtime(self.runtime)
        return Replay.of(facts.fixture, backend, self.options, graph=facts.graph)

    def _on_tensorflow(self) -> "Replay":
        """Returns a replay with TensorFlow's outputs. To judge a graph, NumPy's are enough."""
        return self._replay(GraphTraits(with_tensorflows_outputs(self._prepare()[1].fixture)))

    def _judge(self, facts: GraphTraits) -> Result:
        if not facts.fixture.predictions:  # Every op was avoided.
            return self.key.result(Status.SKIPPED)
        result = self._replay(facts).judge(self.key)
        return replace(result, status=Status.PASSED) if result.rounding else result

    def _reduce(self, journal: Path, *, ops_only: bool) -> "Reduction":
        from persistor.divergence.reduction import reduce_fixture  # It loads TensorFlow.

        replay, end = self._on_tensorflow(), self.deadline + _SECONDS_TO_FINISH
        return reduce_fixture(
            replay, self.key, journal, deadline=end, ops_only=ops_only, prefers_shape=True
        )

    def _write(self, store: Store, name: str, reduction: "Reduction") -> Result:
        from persistor.divergence.bug_report import write_report  # It loads TensorFlow.

        provenance = self.series.provenance(self.number)
        cause = write_report(store, name, reduction, self.runtime, provenance)
        result = ResultKey(name, self.runtime.name).result(Status.FAILED, cause)
        return replace(result, warnings=reduction.warnings)


class Fuzzing:
    """One run of the command. `advance` is called after each graph."""

    def __init__(
        self,
        series: GraphSeries,
        runtime: RuntimeSpec,
        store: Store,
        options: JobOptions,
        advance: Callable[[], object],
    ) -> None:
        self._series, self._runtime, self._store = series, runtime, store
        self._options, self._advance = options, advance
        self._suspects: dict[tuple[Facts, bool], Suspect] = {}
        self._findings: list[_Finding] = []
        self._counts: Counter[Status] = Counter()
        self._passes_by_op: Counter[str] = Counter()
        self._stored = self._stored_whole = 0
        self._started, self._deadline = time.time(), math.inf

    def run(self, count: int | None, seconds: float | None) -> Results:
        """Yields a result for each finding, once it is stored."""
        self._deadline = self._started + (seconds or math.inf)
        numbers = itertools.islice(itertools.count(), count)
        in_time = itertools.takewhile(lambda _: time.time() < self._deadline, numbers)
        recover(self._store.root)
        with journal_files() as self._journals:
            yield from run_tasks(map(self._task, in_time), self._options.execution)

    def summary(self) -> Result:
        """Returns the result of the whole run. It passes only if graphs ran, and none failed."""
        counts, suspects = self._counts, self._suspects.values()
        summary = FuzzSummary(
            passed=counts[Status.PASSED],
            failed=counts[Status.FAILED] + counts[Status.ERROR],
            unsupported=counts[Status.UNSUPPORTED],
            findings=self._stored,
            refused_ops=tuple(sorted({s.op for s in suspects if s.is_refusal and s.is_avoided})),
            seconds=time.time() - self._started,
        )
        without_failure = Status.PASSED if summary.passed else Status.ERROR
        key = ResultKey("all graphs", self._runtime.name)
        return key.result(Status.FAILED if summary.failed else without_failure, summary)

    def _facts(self, *, avoided: bool) -> list[Facts]:
        suspects = sorted(self._suspects.values(), key=lambda suspect: -suspect.failures)
        return [suspect.facts for suspect in suspects if suspect.is_avoided == avoided]

    def _task(self, number: int) -> Step:
        avoided = self._facts(avoided=True)
        attempt = _Attempt(
            self._series, number, self._runtime, self._options, avoided, self._deadline
        )
        work = partial(attempt.judge, self._facts(avoided=False))
        return Task(attempt.key, work, then=partial(self._after_judging, attempt))

    def _after_judging(self, attempt: _Attempt, value: _JudgedGraph | Result) -> Iterator[Step]:
        judged = value if isinstance(value, _JudgedGraph) else _JudgedGraph(value)
        result, raised = judged.result, judged.result.find(Raised)
        if result.root_cause == RuntimeDoesNotStart() or (raised and raised.is_a(StartError)):
            raise ModelError(f"{self._runtime.name} cannot run any graph: {explanation(result)}")
        refused = judged.suspects if result.status is Status.UNSUPPORTED else ()
        for facts in refused:
            suspect = self._learn(facts, is_refusal=True)
            suspect.passes = self._passes_by_op[suspect.op]
        if refused and set(self._facts(avoided=True)).difference(attempt.avoided):
            yield self._task(attempt.number)  # The rest of the graph is still worth running.
            return
        self._counts[result.status] += 1
        self._advance()
        if result.status is Status.PASSED:
            self._passes_by_op.update(result.ops)
            for suspect in self._suspects.values():
                suspect.passes += suspect.facts in judged.suspects
        elif result.status is not Status.SKIPPED and not refused:
            work = partial(attempt.find, self._facts(avoided=True) + self._facts(avoided=False))
            yield Task(attempt.key, work, then=partial(self._try_suspects, attempt, result))

    def _try_suspects(
        self, attempt: _Attempt, failure: Result, suspects: list[Facts] | Result
    ) -> Iterator[Step]:
        def after(alone: Result) -> Iterator[Step]:
            assert isinstance(suspects, list)
            # A wrong shape may make a later op raise, so the two need not fail in the same way.
            if alone.status not in (failure.status, Status.FAILED):
                yield from self._try_suspects(attempt, failure, suspects[1:])
                return
            for suspect in self._suspects.values():
                suspect.failures += suspect.facts == suspects[0]

        if time.time() > self._deadline + _SECONDS_TO_FINISH:
            yield from self._after_reporting(
                attempt, failure, attempt.key.result(Status.ERROR, TimeIsUp())
            )
        elif isinstance(suspects, list) and suspects:
            yield Task(attempt.key, partial(attempt.judge_alone, suspects[0]), then=after)
        else:
            journal = next(self._journals)
            then = partial(self._after_reducing, attempt, failure, journal)
            yield resumable_task(attempt.key, attempt.reduce_ops, journal, then, after_timeout=True)

    def _after_reducing(
        self, attempt: _Attempt, failure: Result, journal: Path, found: _Finding | Result
    ) -> Iterator[Step]:
        # A refusal comes here only if it names no op. It is then reduced to learn what to avoid.
        is_refusal = failure.status is Status.UNSUPPORTED
        if isinstance(found, Result):
            yield from self._after_reporting(attempt, failure, found)
            return
        self._learn(found.facts, is_refusal=is_refusal)
        if not (is_refusal or any(map(found.has_cause_of, self._findings))):
            self._findings.append(found)
            work = partial(attempt.report, self._store, found.name(self._runtime.name))
            then = partial(self._after_reporting, attempt, failure)
            yield resumable_task(attempt.key, work, journal, then, after_timeout=True)

    def _after_reporting(
        self, attempt: _Attempt, failure: Result, report: Result
    ) -> Iterator[Step]:
        """Passes on the report of a reduced graph. If there is none, stores the whole graph."""

        def after(whole: Result) -> list[Result]:
            if whole.status is Status.ERROR:
                return [whole]
            self._stored += 1
            return [replace(failure, warnings=(NotReduced(report.causes),))]

        if report.status is not Status.ERROR:
            self._stored += 1
            yield report
        elif failure.status is not Status.UNSUPPORTED and self._stored_whole < _MOST_STORED_WHOLE:
            self._stored_whole += 1
            work = partial(attempt.report_whole, self._store, _run_failure(failure))
            yield Task(attempt.key, work, then=after)

    def _learn(self, facts: Facts, *, is_refusal: bool) -> Suspect:
        """Adds an example of a failure to the suspect that has the same ops."""
        new = Suspect(facts, is_refusal)
        suspect = self._suspects.setdefault((structure_of(facts), is_refusal), new)
        suspect.facts &= facts
        suspect.failures += 1
        return suspect


def _run_failure(result: Result) -> RunFailure | None:
    kinds = {Crashed: FailureKind.CRASH, TimedOut: FailureKind.HANG, Raised: FailureKind.EXCEPTION}
    return next((RunFailure(kind) for cause, kind in kinds.items() if result.find(cause)), None)
