"""Runs one fixture on one runtime, and decides whether it passes."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.compare import ToleranceFor, compare_all
from persistor.compare.causes import failures
from persistor.compare.verdicts import rearranged
from persistor.divergence import ReplayOptions
from persistor.divergence.causes import (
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
from persistor.errors import UsageError
from persistor.execution.rounding import judge_rounding
from persistor.execution.subgraphs import Subgraph
from persistor.fixtures.fixture import all_outputs, compare_parts, tolerance_of
from persistor.graphdef.effects import unrepeatable_ops
from persistor.graphdef.nodes import TRIVIAL_OPS
from persistor.graphdef.tensorflow import NodeDef
from persistor.models.replayable import Replayable, load_replayable
from persistor.results import Crashed, Raised, Result, ResultKey, Status, TensorResult, unsupported
from persistor.runtimes.function import as_backend
from persistor.runtimes.interface import Answer, Backend, run_once
from persistor.runtimes.narrowing import lossy_narrowing
from persistor.runtimes.preparing import prepare_for
from persistor.runtimes.protocol import AnswerError, StartError, UnsupportedError
from persistor.tensors import Arrays


class Replay:
    """One fixture, prepared for one runtime.

    `verdict` runs the graph once. `search` runs many subgraphs, any of which may crash or hang, so
    the command calls it in a separate task that cannot lose the verdict.
    """

    def __init__(
        self, stored: Replayable, backend: Backend, options: ReplayOptions, *, is_built_in: bool
    ) -> None:
        self.stored, self.backend, self.options = stored, backend, options
        self.subgraph = prepare_for(
            backend, stored.graph, stored.fixture, lift=options.lift, dynamic=options.dynamic
        )
        # A user's importer may fail on every graph, or only now and then. So its failures are
        # always run a second time, even if the graph has only one op to blame.
        self._is_built_in = is_built_in

    def verdict(self, key: ResultKey) -> tuple[Result, bool]:
        """Runs the fixture once. Returns (result, whether `search` could find faulty ops)."""
        result = replace(
            with_ops(key.result(Status.ERROR), self.subgraph, typed=self.options.typed_ops),
            warnings=self.stored.warnings,
            repairs=self.subgraph.repairs,
        )
        try:
            answer = run_once(self.backend, self.subgraph)
        except (Exception, SystemExit) as error:
            result = self._failed_to_run(result, error)
        else:
            result = self._compared(result, answer)
            if result.has_fault and not self.backend.is_reference:
                return self._with_wrong_values(result, answer)
        if self.backend.is_reference:
            return result, False
        if needs_search(result, all_ops=self.options.all_ops):
            return result, True
        return replace(
            result, searched_all_ops=self.options.all_ops and bool(result.tensors)
        ), False

    def search(self, result: Result, journal: Path | None = None) -> Result:
        """Returns `result` with the faulty ops added. `result` comes from `verdict` or a crash."""
        options = self.options
        if result.find(Crashed):
            result = with_ops(result, self.subgraph, typed=options.typed_ops)
            result = blame_without_search(result, self.subgraph, is_certain=self._is_built_in)
        return diagnose(
            result,
            self.stored,
            self.subgraph,
            Trials(self.backend, self.search_tolerances(failed_tensors(result)), journal),
            all_ops=options.all_ops,
            all_wrong_ops=options.all_wrong_ops,
        )

    def search_tolerances(self, failed: Sequence[str]) -> ToleranceFor:
        return search_tolerances(self.stored.fixture, failed, self.options.tolerance)

    def _compared(self, result: Result, answer: Answer) -> Result:
        stored, options, is_reference = self.stored, self.options, self.backend.is_reference
        fixture, actual = stored.fixture, self.subgraph.by_stored_name(answer.arrays)
        parts = [fixture.predictions]
        if is_reference:
            parts.append(stored.allowances.comparable(fixture.intermediates, actual))
        pairs = [(part, stored.allowances.as_stored(part, actual)) for part in parts]
        result = replace(
            result,
            status=Status.FAILED,
            tensors=compare_parts(fixture, pairs, options.tolerance, options.evidence),
            repairs=(*result.repairs, *answer.repairs),
            adaptations=answer.notes,
        )
        if not all(tensor.passed for tensor in result.tensors):
            golden = all_outputs(fixture)
            result = with_harmless_marked(
                result,
                Subgraph(stored.graph, fixture.inputs, [name for name in golden if name in actual]),
                golden,
                actual,
                functools.partial(tolerance_of, fixture, override=options.tolerance),
                allow_rounding=options.allow_rounding,
            )
        if all(tensor.passed for tensor in result.tensors):
            is_folded = None if is_reference else answer.is_folded or not result.ops
            return replace(result, status=Status.PASSED, folded=is_folded)
        if not (failed := failed_tensors(result)):
            return result
        if narrowing := lossy_narrowing(self.subgraph, answer, failed):
            result = replace(result, status=Status.UNSUPPORTED, causes=(narrowing,), tensors=())
            return replace(result, faulty_ops=unsupported(result.ops))
        if not is_reference:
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
