"""`persistor fuzz`: writes random graphs, or runs them on a runtime and reduces its failures.

A failing graph is first compared with the known suspects (see `random_graphs.suspects`). If the ops
of a suspect also fail alone, the failure is a repeat. Only other failures are reduced, which takes
dozens of conversions. Every run on the runtime is a task of its own, since it may crash or hang.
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
from persistor.divergence.causes import FailureKind, RunFailure, RuntimeDoesNotStart
from persistor.errors import FixtureError, ModelError, UsageError, did_you_mean, listed
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance, current_environment
from persistor.fixtures.store import Store
from persistor.jobs.options import JobOptions
from persistor.jobs.replay_tasks import journal_files, resumable_task
from persistor.reports.wording import explanation
from persistor.results import Raised, Result, ResultKey, Results, Status
from persistor.runtimes.protocol import StartError
from persistor.runtimes.registry import load_runtime
from persistor.runtimes.spec import RuntimeSpec
from persistor.suite.fuzz_causes import FuzzSummary, NotReduced
from persistor.suite.random_graphs import DTYPES, OPS, USUAL_DTYPES, RandomGraph, random_graph
from persistor.suite.random_graphs.suspects import Facts, GraphFacts, Outline, Suspect, structure_of
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from persistor.divergence.reduction import Reduction
    from persistor.divergence.verdict import Replay

_GRAPHS_IN_A_BATCH = 20
_MOST_STORED_WHOLE = 5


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
    for allowed in (model_ops, claims and claims.ops):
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
    return _with_tensorflows_outputs(series.graph(number).fixture()), series.provenance(number)


def _with_tensorflows_outputs(fixture: FixtureData) -> FixtureData:
    # These load TensorFlow, which only a worker should do.
    from persistor.execution.session import GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    graph, outputs = Graph(GraphDef.FromString(fixture.graph or b"")), list(fixture.predictions)
    with GraphRunner(graph, [*fixture.inputs, *outputs]) as runner:
        runs = (fixture, *fixture.later_runs)
        first, *later = (Run(run.inputs, runner.run(run.inputs, outputs)) for run in runs)
    return replace(fixture, predictions=first.predictions, later_runs=later)


@dataclass(frozen=True)
class _Judged:
    result: Result
    suspects: Collection[Facts] = ()
    """The facts of the ops that the runtime refused, or else of the suspects in the graph."""


@dataclass(frozen=True)
class _Reduced:
    reduction: "Reduction"
    facts: Facts
    outline: Outline


@dataclass(frozen=True)
class _Attempt:
    """One graph on one runtime, without the `avoided` suspects. The methods run in a worker."""

    series: GraphSeries
    number: int
    runtime: RuntimeSpec
    options: JobOptions
    avoided: Collection[Facts]

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.series.name(self.number), self.runtime.name)

    def judge(self, watched: Collection[Facts], deadline: float) -> _Judged:
        """Runs the graph, unless the time is up."""
        if time.time() > deadline:
            return _Judged(self.key.result(Status.SKIPPED))
        _, facts = self._prepare()
        result = self._judge(facts)
        if result.status is Status.UNSUPPORTED:
            return _Judged(
                result, list(filter(None, map(facts.shared_by, result.unsupported_op_types)))
            )
        return _Judged(result, [suspect for suspect in watched if facts.nodes_of(suspect)])

    def find(self, watched: Collection[Facts]) -> _Judged:
        """Looks for suspects in the graph, and does not run it."""
        _, facts = self._prepare()
        return _Judged(self.key.result(Status.SKIPPED), [s for s in watched if facts.nodes_of(s)])

    def judge_alone(self, suspect: Facts) -> Result:
        """Runs only those ops of the graph that the suspect is about."""
        graph, facts = self._prepare()
        others = {node.name for node in facts.ops} - facts.nodes_of(suspect)
        return self._judge(GraphFacts(graph.without(others).fixture()))

    def reduce(self, journal: Path) -> _Reduced:
        from persistor.divergence.reduction import reduce_fixture  # It loads TensorFlow.

        fixture = _with_tensorflows_outputs(self._prepare()[1].fixture)
        reduction = reduce_fixture(self._replay(GraphFacts(fixture)), self.key, journal)
        facts = GraphFacts(reduction.fixture)
        return _Reduced(reduction, facts.of_last_op(), facts.outline())

    def report(self, store: Store, name: str, reduction: "Reduction | None") -> Result:
        """Stores the reduced graph, or else the whole graph."""
        fixture = (
            reduction.fixture
            if reduction
            else _with_tensorflows_outputs(self._prepare()[1].fixture)
        )
        store.put(name, fixture, self.series.provenance(self.number))
        return replace(self.key.result(Status.FAILED), name=name)

    def _prepare(self) -> tuple[RandomGraph, GraphFacts]:
        graph = self.series.graph(self.number)
        while True:
            facts = GraphFacts(graph.fixture())
            if not (names := [name for suspect in self.avoided for name in facts.matches(suspect)]):
                return graph, facts
            graph = graph.without(names)

    def _replay(self, facts: GraphFacts) -> "Replay":
        from persistor.divergence.verdict import Replay  # It loads TensorFlow.

        backend, is_built_in = load_runtime(self.runtime), self.runtime.is_built_in
        return Replay.of(
            facts.fixture, backend, self.options, graph=facts.graph, is_built_in=is_built_in
        )

    def _judge(self, facts: GraphFacts) -> Result:
        if not facts.fixture.predictions:  # Every op was avoided.
            return self.key.result(Status.SKIPPED)
        result = self._replay(facts).judge(self.key)
        return replace(result, status=Status.PASSED) if result.rounding else result


class Fuzzing:
    """One run of `persistor fuzz --runtime`."""

    def __init__(
        self, series: GraphSeries, runtime: RuntimeSpec, store: Store, options: JobOptions
    ) -> None:
        self._series, self._runtime, self._store, self._options = series, runtime, store, options
        self._suspects: dict[object, Suspect] = {}
        self._causes: dict[str, tuple[RunFailure | None, Outline]] = {}
        self._counts: Counter[Status] = Counter()
        self._passes_by_op: Counter[str] = Counter()
        self._stored_whole = 0
        self._started, self._deadline = time.time(), math.inf
        self._advance: Callable[[], object] = tuple

    def run(
        self, count: int | None, seconds: float | None, advance: Callable[[], object]
    ) -> Results:
        """Yields a result for each finding. `advance` is called after each graph."""
        self._deadline, self._advance = self._started + (seconds or math.inf), advance
        numbers = itertools.islice(itertools.count(), count)
        in_time = itertools.takewhile(lambda _: time.time() < self._deadline, numbers)
        recover(self._store.root)
        with journal_files() as self._journals:
            yield from run_tasks(map(self._task, in_time), self._options.execution)

    def summary(self) -> Result:
        """Returns the result of the whole run. It passes only if graphs ran, and none failed."""
        counts, refusals = self._counts, [s for s in self._suspects.values() if s.is_refusal]
        failed, findings = counts[Status.FAILED] + counts[Status.ERROR], len(self._causes)
        summary = FuzzSummary(
            counts[Status.PASSED],
            failed,
            counts[Status.UNSUPPORTED],
            findings + self._stored_whole,
            tuple(sorted({suspect.op for suspect in refusals if suspect.is_avoided})),
            time.time() - self._started,
        )
        status = Status.FAILED if failed else Status.PASSED if summary.passed else Status.ERROR
        return ResultKey("all graphs", self._runtime.name).result(status, summary)

    def _facts(self, *, avoided: bool) -> list[Facts]:
        suspects = sorted(self._suspects.values(), key=lambda suspect: -suspect.failures)
        return [suspect.facts for suspect in suspects if suspect.is_avoided == avoided]

    def _task(self, number: int) -> Step:
        avoided, watched = self._facts(avoided=True), self._facts(avoided=False)
        attempt = _Attempt(self._series, number, self._runtime, self._options, avoided)
        work = partial(attempt.judge, watched, self._deadline)
        return Task(attempt.key, work, then=partial(self._after_judging, attempt))

    def _after_judging(self, attempt: _Attempt, value: _Judged | Result) -> Iterator[Step]:
        judged = value if isinstance(value, _Judged) else _Judged(value)
        result, raised = judged.result, judged.result.find(Raised)
        if isinstance(result.root_cause, RuntimeDoesNotStart) or (
            raised and raised.is_a(StartError)
        ):
            raise ModelError(f"{self._runtime.name} cannot run any graph: {explanation(result)}")
        is_refused = result.status is Status.UNSUPPORTED and judged.suspects
        for facts in judged.suspects if is_refused else ():
            suspect = self._learn(facts, is_refusal=True)
            suspect.passes = self._passes_by_op[suspect.op]
        if is_refused and set(self._facts(avoided=True)) - set(attempt.avoided):
            yield self._task(attempt.number)  # The rest of the graph is still worth running.
            return
        self._counts[result.status] += 1
        self._advance()
        if result.status is Status.PASSED:
            self._passes_by_op.update(result.ops)
            for suspect in self._suspects.values():
                suspect.passes += suspect.facts in judged.suspects
        elif result.status is not Status.SKIPPED and not is_refused:
            work = partial(attempt.find, self._facts(avoided=False) + self._facts(avoided=True))
            yield Task(attempt.key, work, then=partial(self._try_suspects, attempt, result))

    def _try_suspects(
        self, attempt: _Attempt, failure: Result, found: _Judged | Result
    ) -> Iterator[Step]:
        """Runs the ops of each suspect alone, and reduces the graph unless some of them fail."""
        if not (isinstance(found, _Judged) and found.suspects):
            then = partial(self._after_reducing, attempt, failure)
            yield resumable_task(
                attempt.key, attempt.reduce, next(self._journals), then, after_timeout=True
            )
            return
        first, *others = found.suspects

        def after(alone: Result) -> Iterator[Step]:
            if alone.status is not failure.status:
                yield from self._try_suspects(attempt, failure, replace(found, suspects=others))
                return
            for suspect in self._suspects.values():
                suspect.failures += suspect.facts == first

        yield Task(attempt.key, partial(attempt.judge_alone, first), then=after)

    def _after_reducing(
        self, attempt: _Attempt, failure: Result, value: _Reduced | Result
    ) -> Iterator[Step]:
        is_refusal = failure.status is Status.UNSUPPORTED
        if isinstance(value, _Reduced):
            self._learn(value.facts, is_refusal=is_refusal)
            if not is_refusal and (
                name := self._name_if_new(value.reduction.failure, value.outline)
            ):
                yield Task(attempt.key, partial(attempt.report, self._store, name, value.reduction))
        elif not is_refusal and self._stored_whole < _MOST_STORED_WHOLE:
            self._stored_whole += 1
            work = partial(attempt.report, self._store, attempt.key.name, None)
            whole = replace(failure, warnings=(NotReduced(value.causes),))
            yield Task(attempt.key, work, then=lambda r: [r if r.find(Raised) else whole])

    def _learn(self, facts: Facts, *, is_refusal: bool) -> Suspect:
        """Adds an example of a failure to the suspect that has the same ops."""
        new = Suspect(facts, is_refusal)
        suspect = self._suspects.setdefault((structure_of(facts), is_refusal), new)
        suspect.facts &= facts
        suspect.failures += 1
        return suspect

    def _name_if_new(self, failure: RunFailure | None, outline: Outline) -> str | None:
        """Returns a folder's name for a reduced graph, or None if its cause is already known."""
        ops = list(dict.fromkeys(itertools.chain(*outline)))
        is_exception = failure is not None and failure.kind is FailureKind.EXCEPTION
        for known_failure, known in self._causes.values():
            is_like = known == outline or (is_exception and set(ops) & set(itertools.chain(*known)))
            if known_failure == failure and is_like:
                return None
        digest = hashlib.sha256(
            repr((self._runtime.name, failure and failure.error_pattern, outline)).encode()
        )
        kind = failure.kind.name.lower() if failure else "wrong"
        name = "_".join([kind, *ops[:5], digest.hexdigest()[:6]])
        self._causes[name] = failure, outline
        return name
