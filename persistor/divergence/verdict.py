"""Runs one fixture on one runtime, and decides whether it passes."""

import contextlib
import copy
import functools
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from persistor.compare import Pool, ToleranceFor, compare_all, with_pooled
from persistor.compare.causes import failures
from persistor.compare.verdicts import rearranged
from persistor.divergence import ReplayOptions
from persistor.divergence.causes import (
    FailedRun,
    Remark,
    ReorderedTensor,
    RoundedTensor,
    RuntimeDoesNotStart,
    combined,
)
from persistor.divergence.diagnosis import (
    blame_from_intermediates,
    blame_without_search,
    blame_wrong_values,
    computing_ops,
    diagnose,
    failed_tensors,
    needs_search,
    search_tolerances,
    simplest_graphs,
    suspect_output_op,
)
from persistor.divergence.ops import typed_ops
from persistor.divergence.search import note
from persistor.divergence.trials import Trials, unsorted_top_k, with_open_order
from persistor.downloads.cache import StoredModel
from persistor.errors import ModelError, UsageError
from persistor.execution.rounding import judge_rounding
from persistor.execution.subgraphs import Subgraph, run_on_tensorflow
from persistor.fixtures.fixture import FixtureData, all_outputs, compare_parts, tolerance_of
from persistor.fixtures.stored import PublishedQuirks
from persistor.graphdef.effects import unrepeatable_ops
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import TRIVIAL_OPS
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.models.replayable import Replayable, load_replayable
from persistor.results import Crashed, Raised, Result, ResultKey, Status, TensorResult, unsupported
from persistor.runtimes import AnswerError, StartError, UnsupportedError
from persistor.runtimes.cmd import DEBUGGING
from persistor.runtimes.function import as_backend
from persistor.runtimes.interface import Answer, Backend, run_in_order, run_once
from persistor.runtimes.narrowing import lossy_narrowing
from persistor.runtimes.preparing import prepare_for
from persistor.runtimes.tensorflow import BACKEND as TENSORFLOW
from persistor.tensors import Arrays

_DEFAULTS = ReplayOptions()
_MOST_RUNS_TRIED_ALONE = 8


class Replay:
    """One fixture, prepared for one runtime.

    `verdict` converts the graph once, and goes through the fixture's runs. `search` runs many
    subgraphs, any of which may crash or hang, so the command calls it in a separate task that
    cannot lose the verdict.
    """

    def __init__(
        self, stored: Replayable, backend: Backend, options: ReplayOptions, *, is_built_in: bool
    ) -> None:
        self.stored, self.backend, self.options = stored, backend, options
        dynamic = options.dynamic or _shapes_vary(stored.fixture)
        self.subgraph = prepare_for(
            backend, stored.graph, stored.fixture, lift=options.lift, dynamic=dynamic
        )
        # A user's importer may fail on every graph, or only now and then. So its failures are
        # always run a second time, even if the graph has only one op to blame.
        self._is_built_in = is_built_in

    @classmethod
    def of(
        cls,
        fixture: FixtureData,
        backend: Backend,
        options: ReplayOptions = _DEFAULTS,
        *,
        graph: Graph | None = None,
        is_built_in: bool = True,
    ) -> Self:
        """Prepares a fixture that is in memory. Pass `graph` if the graph is already parsed."""
        graph = Graph(GraphDef.FromString(fixture.graph or b"")) if graph is None else graph
        stored = Replayable(fixture, graph, PublishedQuirks(), (), ())
        return cls(stored, backend, options, is_built_in=is_built_in)

    def alone(self, number: int) -> Self:
        """Returns a replay of one run, which starts from the state that TensorFlow has there."""
        if not self.stored.fixture.later_runs:
            return self
        one, run = copy.copy(self), self.stored.fixture.runs[number]
        state = self._state_before[number] if number and self._state else {}
        inputs = {**self.subgraph.by_stored_name(state), **run.inputs}
        one.stored = replace(self.stored, fixture=replace(run, inputs=inputs))
        one.subgraph = replace(self.subgraph, inputs=self._feeds(inputs))
        return one

    def judge(self, key: ResultKey) -> Result:
        """Compares the runtime with the golden, and does not look for the op at fault."""
        return self._run_all(key)[0]

    def verdict(self, key: ResultKey) -> tuple[Result, bool]:
        """Runs the fixture once. Returns (result, whether `search` could find faulty ops)."""
        result, answer = self._run_all(key)
        if self.backend.is_reference:
            return result, False
        if failed_run(result):
            return result, needs_search(result, all_ops=True)
        if answer and result.has_fault:
            return self._with_wrong_values(result, answer)
        if needs_search(result, all_ops=self.options.all_ops):
            return result, True
        return replace(
            result, searched_all_ops=self.options.all_ops and bool(result.tensors)
        ), False

    def search(self, result: Result, journal: Path | None = None) -> Result:
        """Returns `result` with the faulty ops added. `result` comes from `verdict` or a crash."""
        trials = Trials(self.backend, self.search_tolerances(failed_tensors(result)), journal)
        if result.find(Crashed):
            result = with_ops(result, self.subgraph, typed=self.options.typed_ops)
            result = blame_without_search(result, self.subgraph, is_certain=self._is_built_in)
            if self.stored.fixture.later_runs:
                return self._search_crash_in_runs(result, trials)
        if run := failed_run(result):
            return self._search_later_run(result, run, trials)
        return self._diagnosed(result, trials)

    def search_tolerances(self, failed: Sequence[str]) -> ToleranceFor:
        return search_tolerances(self.stored.fixture, failed, self.options.tolerance)

    def _feeds(self, inputs: Arrays) -> Arrays:
        """Returns a run's `inputs` under the prepared graph's names, with the lifted constants."""
        stored, names = dict(inputs), self.subgraph.stored_names
        first = self.subgraph.inputs.items()
        return {name: stored.get(names.get(name, name), values) for name, values in first}

    @property
    def _state(self) -> dict[str, str]:
        """Maps an input to the output that feeds it in the next run, by their prepared names."""
        own = {stored: name for name, stored in self.subgraph.stored_names.items()}
        pairs = self.stored.fixture.state.items() if self.stored.fixture.later_runs else ()
        state = {own.get(fed, fed): own.get(made, made) for fed, made in pairs}
        return {fed: made for fed, made in state.items() if fed in self.subgraph.inputs}

    @functools.cached_property
    def _state_before(self) -> list[Arrays]:
        """TensorFlow's state before each run. A fixture does not store a model's inner state."""
        state, answers = self._state, self._answers(TENSORFLOW)
        return [{}, *({fed: a.arrays[made] for fed, made in state.items()} for a in answers)]

    def _answers(self, backend: Backend) -> Generator[Answer, None, None]:
        fixture = self.stored.fixture
        runs = (self._feeds(run.inputs) for run in (fixture, *fixture.later_runs))
        yield from run_in_order(backend, backend.convert(self.subgraph), runs, self._state)

    def _run_all(self, key: ResultKey) -> tuple[Result, Answer | None]:
        """Goes through the runs up to the first with a fault. Also returns the last answer."""
        start = replace(
            with_ops(key.result(Status.ERROR), self.subgraph, typed=self.options.typed_ops),
            warnings=self.stored.warnings,
            repairs=self.subgraph.repairs,
        )
        count, results = 1 + len(self.stored.fixture.later_runs), list[Result]()
        pool, answer = Pool() if count > 1 else None, None
        with contextlib.closing(self._answers(self.backend)) as answers:
            while len(results) < count and not (results and _is_final(results[-1])):
                try:
                    answer = next(answers)
                except (Exception, SystemExit) as error:
                    DEBUGGING.show(error)
                    results.append(self._failed_to_run(start, error))
                else:
                    results.append(self._compared(start, answer, len(results), pool))
        return _summary(results, count, pool) if pool else results[0], answer

    def _diagnosed(self, result: Result, trials: Trials) -> Result:
        wanted = {"all_ops": self.options.all_ops, "all_wrong_ops": self.options.all_wrong_ops}
        return diagnose(result, self.stored, self.subgraph, trials, **wanted)

    def _search_later_run(self, result: Result, number: int, trials: Trials) -> Result:
        """Finds out whether a run after the first also fails alone, and if so, at which op."""
        run = self.alone(number)
        reference = Replay(self.stored, TENSORFLOW, self.options, is_built_in=True)
        if reference.judge(result.key).status is not Status.PASSED:
            return run._diagnosed(result, trials)  # It reports that the golden is in doubt.
        trial = trials.run(run.subgraph)
        if not (trial.failure or trial.beyond_rounding):
            return self._right_alone(result)
        # If the graph keeps its state in variables, the run gives other values when it is alone.
        with contextlib.suppress(ModelError):
            values = run.subgraph.by_stored_name(run_on_tensorflow(run.subgraph))
            run.stored = replace(
                run.stored, fixture=replace(run.stored.fixture, predictions=values)
            )
        return run._diagnosed(result, trials)

    def _search_crash_in_runs(self, result: Result, trials: Trials) -> Result:
        """Tries the first runs one by one, since a crash does not tell in which run it happened."""
        count = len(self.stored.fixture.runs)
        for number in range(min(count, _MOST_RUNS_TRIED_ALONE)):
            if trials.run((run := self.alone(number)).subgraph).failure:
                causes = (FailedRun(number, count), *result.causes)
                return run._diagnosed(replace(result, causes=causes), trials)
        return replace(result, root_cause=note(Remark.NO_RUN_CRASHES_ALONE))

    def _right_alone(self, result: Result) -> Result:
        causes = tuple(
            replace(cause, is_right_alone=True) if isinstance(cause, FailedRun) else cause
            for cause in result.causes
        )
        # Each op passes in a new session, so only a graph with one op shows which is at fault.
        blamed = blame_without_search(result, self.subgraph, is_certain=True)
        return replace(blamed, causes=causes)

    def _compared(self, result: Result, answer: Answer, number: int, pool: Pool | None) -> Result:
        """Compares `answer` with the golden of the run `number`."""
        stored, options, is_reference = self.stored, self.options, self.backend.is_reference
        run = stored.fixture.runs[number] if pool else stored.fixture
        actual, parts = self.subgraph.by_stored_name(answer.arrays), [run.predictions]
        if is_reference:
            parts.append(stored.allowances.comparable(run.intermediates, actual))
        pairs = [(part, stored.allowances.as_stored(part, actual)) for part in parts]
        result = replace(
            result,
            status=Status.FAILED,
            tensors=compare_parts(run, pairs, options.tolerance, options.evidence, pool=pool),
            repairs=(*result.repairs, *answer.repairs),
            adaptations=answer.notes,
        )
        if not all(tensor.passed for tensor in result.tensors):
            result = self.alone(number)._explained(result, answer)
        if not (result.tensors and all(tensor.passed for tensor in result.tensors)):
            return result
        is_folded = None if is_reference else answer.is_folded or not result.ops
        return replace(result, status=Status.PASSED, folded=is_folded)

    def _explained(self, result: Result, answer: Answer) -> Result:
        """Adds why tensors differ, if rounding, an open order or a narrow dtype is the reason."""
        stored, options, fixture = self.stored, self.options, self.stored.fixture
        golden, actual = all_outputs(fixture), self.subgraph.by_stored_name(answer.arrays)
        result = with_harmless_marked(
            result,
            Subgraph(stored.graph, fixture.inputs, [name for name in golden if name in actual]),
            golden,
            actual,
            functools.partial(tolerance_of, fixture, override=options.tolerance),
            allow_rounding=options.allow_rounding,
        )
        if not (failed := failed_tensors(result)):
            return result
        if narrowing := lossy_narrowing(self.subgraph, answer, failed):
            result = replace(result, status=Status.UNSUPPORTED, causes=(narrowing,), tensors=())
            return replace(result, faulty_ops=unsupported(result.ops))
        if not self.backend.is_reference:
            return result
        # For a damaged fixture, the warning that names the file is the better explanation.
        computed = [name for name in failed if name in actual and not stored.damage]
        reason = combined(*unrepeatable_ops(stored.graph, computed, fixture.inputs))
        return blame_from_intermediates(result, stored, self.search_tolerances(failed), reason)

    def _with_wrong_values(self, result: Result, answer: Answer) -> tuple[Result, bool]:
        """Returns (result, whether a search is needed). A graph's only op may be blamed at once."""
        ops = computing_ops(self.subgraph)
        if not (self._is_built_in and len(ops) == 1):
            unfinished = note(Remark.SEARCH_UNFINISHED)
            return suspect_output_op(result, self.stored.graph, unfinished), True
        trials = Trials(self.backend, self.search_tolerances(failed_tensors(result)))
        trials.reuse(self.subgraph, answer)
        result = blame_wrong_values(result, self.stored, self.subgraph, trials, ops[0])
        return replace(result, searched_all_ops=self.options.all_ops), False

    def _failed_to_run(self, result: Result, error: BaseException) -> Result:
        result = replace(result, causes=(Raised.of(error),))
        if isinstance(error, UnsupportedError):
            result = replace(result, status=Status.UNSUPPORTED, faulty_ops=unsupported(error.ops))
            if error.ops:
                return result
        if isinstance(error, StartError | UsageError | AnswerError):
            starts = isinstance(error, AnswerError) and answers_simplest_graph(self.backend)
            return replace(result, ops=(), root_cause=None if starts else RuntimeDoesNotStart())
        return blame_without_search(result, self.subgraph, error, is_certain=self._is_built_in)


def judge(
    fixture: FixtureData,
    backend: Backend,
    key: ResultKey,
    options: ReplayOptions = _DEFAULTS,
    *,
    graph: Graph | None = None,
) -> Result:
    """Converts a fixture that is in memory, runs it on `backend`, and compares the outputs."""
    return Replay.of(fixture, backend, options, graph=graph).judge(key)


def failed_run(result: Result) -> int:
    """Returns the number of the first run that failed. It is 0 for a fixture with only one run."""
    found = result.find(FailedRun)
    return found.run if found else 0


def _shapes_vary(fixture: FixtureData) -> bool:
    inputs = (pair for run in fixture.later_runs for pair in run.inputs.items())
    return any(values.shape != fixture.inputs[name].shape for name, values in inputs)


def _is_final(result: Result) -> bool:
    """Returns whether the later runs are not needed. After mere rounding, one may have a fault."""
    return result.has_fault or result.status in (Status.ERROR, Status.UNSUPPORTED)


def _summary(results: Sequence[Result], count: int, pool: Pool) -> Result:
    """Returns one result for a fixture with `count` runs, from the runs that were compared."""
    failed = [number for number, result in enumerate(results) if result.is_bad()]
    if not failed:
        result = next((result for result in results if result.rounding), results[-1])
        tensors = with_pooled(result.tensors, pool)
        if causes := failures(tensors):  # A bound such as `snr` is judged over all the runs.
            result = replace(result, status=Status.FAILED, causes=causes, folded=None)
        return replace(result, tensors=tensors)
    number = failed[-1] if _is_final(results[-1]) else failed[0]
    result = results[number]
    if not (number or result.tensors):
        return result  # The runtime refused the graph, so no run is to blame.
    tensors = tuple(replace(tensor, run=number) for tensor in result.tensors)
    return replace(result, causes=(FailedRun(number, count), *result.causes), tensors=tensors)


def replay_here(
    name: str, folder: Path, runtime: object, download: Path | None = None, **options: bool
) -> Result:
    """Replays one fixture in this process. `options` are fields of `ReplayOptions`.

    Raises if the fixture cannot be read. If the runtime raises, the result's status is `error`.
    """
    chosen = replace(ReplayOptions(typed_ops=True), **options)  # type: ignore[arg-type]
    stored = load_replayable(StoredModel(folder, download), trust=chosen.trust)
    replay = Replay(stored, as_backend(runtime), chosen, is_built_in=False)
    result, is_worth_a_search = replay.verdict(ResultKey(name, "runtime"))
    return replay.search(result) if is_worth_a_search else result


def answers_simplest_graph(backend: Backend, fixture_ops: Collection[str] = ()) -> bool:
    """Returns whether the runtime works at all: it gives values for a trivial graph.

    A refusal counts too, but only if it names one of `fixture_ops` and no op of the trivial graph.
    """
    for subgraph in simplest_graphs():
        with contextlib.suppress(Exception, SystemExit):
            try:
                if run_once(backend, subgraph).arrays:
                    return True
            except UnsupportedError as error:
                lacking = set(error.ops)
                if lacking & set(fixture_ops) and not lacking & TRIVIAL_OPS:
                    return True
    return False


def with_ops(result: Result, subgraph: Subgraph, *, typed: bool) -> Result:
    """Returns `result` with the op types of `subgraph`, and with their dtypes if `typed`."""
    ops = subgraph.graph.op_types(subgraph.outputs, subgraph.inputs)
    return replace(result, ops=ops, typed_ops=typed_ops(subgraph) if typed else ())


def with_harmless_marked(
    result: Result,
    subgraph: Subgraph,
    golden: Arrays,
    actual: Arrays,
    tolerance_for: ToleranceFor,
    *,
    allow_rounding: bool,
) -> Result:
    """Marks the failed tensors for which no op is at fault: rounding, or an unsorted TopK's order.

    The outputs of `subgraph` are the tensors that both `golden` and `actual` have.
    """
    failed = [tensor.name for tensor in result.tensors if not tensor.passed]
    compared = {name: golden[name] for name in subgraph.outputs}
    reordered = _only_reordered(subgraph, compared, actual, tolerance_for)
    suspects = {name: golden[name] for name in failed if name in compared.keys() - reordered.keys()}
    arranged = {**actual, **rearranged(compared, actual, tolerance_for)}
    rounding = judge_rounding(subgraph, suspects, arranged, tolerance_for)

    def marked(tensor: TensorResult) -> TensorResult:
        if tensor.name in rounding.explained:
            cause = RoundedTensor(tensor.cause)
            return replace(tensor, passed=allow_rounding, rounding=True, cause=cause)
        if tensor.name in reordered and not tensor.passed:
            return replace(tensor, open_order=True, cause=ReorderedTensor())
        return tensor

    result = replace(result, tensors=tuple(map(marked, result.tensors)))
    on_rounding = rounding.causes(allow_rounding=allow_rounding, has_fault=result.has_fault)
    if result.has_fault or rounding.not_judged:
        result, on_rounding = replace(result, causes=(*failures(result.tensors), *on_rounding)), ()
    else:
        result = replace(result, causes=failures(result.tensors))
    if result.has_fault:
        return result
    top_k = [reordered[name] for name in failed if name in reordered][:1]
    root_cause = combined(note(Remark.UNSORTED_TOP_K, top_k) if top_k else None, *on_rounding)
    status = Status.PASSED if all(tensor.passed for tensor in result.tensors) else result.status
    return replace(result, status=status, root_cause=root_cause)


def _only_reordered(
    subgraph: Subgraph, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, NodeDef]:
    """Maps each output that matches apart from its order to the unsorted TopK that made it."""
    if not (sources := unsorted_top_k(subgraph)):
        return {}
    tensors = compare_all(golden, actual, with_open_order(subgraph, tolerance_for))
    # A TopK's values are correct in another order only if its indices are in that order too.
    broken = {sources[t.name].name for t in tensors if not t.passed and t.name in sources}
    return {name: op for name, op in sources.items() if op.name not in broken}
