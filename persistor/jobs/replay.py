"""`persistor replay`: runs each stored graph on its stored inputs, on one or more runtimes."""

import contextlib
import difflib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

import msgspec

from persistor.divergence.causes import (
    AllPassesFolded,
    MisspeltClaim,
    NothingClaimed,
    SinceBaseline,
    Trend,
)
from persistor.downloads.cache import ModelUnavailableError, find_stored_model
from persistor.errors import PersistorError, UsageError, did_you_mean, listed
from persistor.files import read_named_text, shown
from persistor.fixtures.early import ReadAhead
from persistor.jobs import JobOptions
from persistor.jobs.fixture_names import NamedFixtures
from persistor.jobs.known_failures import (
    Scope,
    did_not_start,
    read_known_failures,
    with_known_failures,
)
from persistor.jobs.known_failures_update import FileUpdate, check_updatable, update_known_failures
from persistor.jobs.replay_tasks import (
    FixtureOnRuntime,
    debugging_task,
    journal_files,
    not_started,
    replay_task,
    try_simplest_graph,
    with_stored_ops,
)
from persistor.reports.wording import Outcome, plain_outcome
from persistor.results import Cause, Raised, Result, ResultKey, Results, Status, TensorResult
from persistor.runtimes.model_files import TENSORFLOW
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.registry import fetch_runtimes, find_runtimes
from persistor.runtimes.spec import RuntimeSpec, meant_by
from persistor.suite.labels import Label, labels_of
from persistor.workers.scheduler import run_here, run_tasks
from persistor.workers.tasks import Step, Task

WHOLE_RUN = "all fixtures"
"""The name used in place of a fixture's name, in a result about a whole run on one runtime."""
_MOST_IN_A_BATCH = 16
# Each worker gets at least this many batches, so that a few slow fixtures are still shared out.
_FEWEST_BATCHES = 16

MAX_REPORT_BYTES = 2**30

# A result has regressed if its outcome moved up this scale. Silently wrong values are the worst.
_SEVERITY = {
    **dict.fromkeys([Outcome.PASSED, Outcome.FOLDED], 0),
    **dict.fromkeys([Outcome.ROUNDING, Outcome.ORDER_ONLY, Outcome.NAN_ONLY], 1),
    Outcome.UNSUPPORTED: 1,
    Outcome.ERROR: 2,
    Outcome.FAILED: 3,
}


class ReplayJob:
    """One run of `persistor replay`. The constructor checks the options and selects fixtures."""

    def __init__(
        self,
        folder: Path,
        runtimes: Sequence[str],
        options: JobOptions,
        *,
        only: Sequence[str] = (),
        ops: Sequence[str] = (),
        expect: Path | None = None,
        write_expect: Path | None = None,
        baseline: Path | None = None,
    ) -> None:
        self.runtimes = resolve_runtimes(runtimes or [TENSORFLOW], options)
        self.is_on_tensorflow = [spec.name for spec in self.runtimes] == [TENSORFLOW]
        if self.is_on_tensorflow and (options.all_ops or options.dynamic or not options.lift):
            raise UsageError(
                "--all-ops, --dynamic and --no-lift need a --runtime other than tensorflow, "
                "because TensorFlow runs each graph as it is stored."
            )
        self._scope = Scope(NamedFixtures.under(folder), self.runtimes)
        self._options, self._expect, self._write_expect = options, expect, write_expect
        self._known = read_known_failures(expect, self._scope)
        if write_expect:
            check_updatable(write_expect, expect, self._scope)
        self.fixtures = _select_by_op(self._scope.fixtures.select(only), ops, options)
        self.keys = [ResultKey(name, spec.name) for name in self.fixtures for spec in self.runtimes]
        self._baseline = BaselineReport(baseline, self._scope, self.keys) if baseline else None

    @cached_property
    def labels(self) -> dict[str, Label]:
        """The op, dtype and edge cases of each selected fixture that is from the op suite."""
        return labels_of(self.fixtures)

    def run(
        self, warn: Callable[[Cause], None], *, strict: bool, debug_folder: Path | None = None
    ) -> Results:
        """Yields a result for each fixture and runtime, then any errors about the whole run.

        `warn` is called for each line of the known-failures file that matches nothing. With a
        `debug_folder`, everything runs in this process, and the requests are kept in that folder.
        """
        has_file = bool(self._expect or self._write_expect)
        all_wrong_ops = self._known.names_ops or bool(self._write_expect)
        options = replace(self._options, typed_ops=has_file, all_wrong_ops=all_wrong_ops)
        for warning in self._known.warnings:
            warn(warning)
        results = self._debug(debug_folder) if debug_folder else self._replay_all(options)
        if (has_file or self._baseline) and not debug_folder:
            results = self._with_start_checked(results)
        if has_file:
            results = with_known_failures(results, self._known)
        seen = []
        with contextlib.closing(results):
            for result in map(self._marked, results):
                seen.append(replace(result, tensors=(), causes=()))
                yield result
        late = [*self._known.unknown_op_warnings(seen), *self._known.other_runtime_warnings(seen)]
        for cause in [*late, *(c for spec in self.runtimes for c in _misspelt_claims(spec, seen))]:
            warn(cause)
        if self._expect and strict and (unmatched := [*self._known.warnings, *late]):
            yield ResultKey(shown(self._expect)).result(Status.ERROR, *unmatched)
        yield from _nothing_tested(seen)

    def update_file(self, results: Sequence[Result]) -> FileUpdate | None:
        """Writes this run's failures to the `--write-expect` file, if that option was given."""
        if self._write_expect is None:
            return None
        return update_known_failures(self._write_expect, results, self._scope)

    def _marked(self, result: Result) -> Result:
        # Labels are slow to read, and TensorFlow has no documented behaviour to fall short of.
        label = None if self.is_on_tensorflow else self.labels.get(result.name)
        if label and label.is_kernel_behaviour:
            result = replace(result, is_kernel_behaviour=True)
        return self._baseline.compared(result) if self._baseline else result

    def _cases(self, name: str, options: JobOptions) -> Iterator[FixtureOnRuntime | Result]:
        """Yields a fixture on each runtime, or the results that say why it cannot be read."""
        try:
            model = find_stored_model(self.fixtures[name], options.fetch)
        except (PersistorError, OSError) as error:
            yield from (unavailable(ResultKey(name, spec.name), error) for spec in self.runtimes)
        else:
            for spec in self.runtimes:
                yield FixtureOnRuntime(ResultKey(name, spec.name), model, spec, options)

    def _replay_all(self, options: JobOptions) -> Results:
        execution = options.execution
        # Batches and reading ahead help only on TensorFlow. Elsewhere conversion takes the time.
        is_quick = self.is_on_tensorflow and not execution.scheduler
        size = min(_MOST_IN_A_BATCH, len(self.fixtures) // (execution.jobs * _FEWEST_BATCHES))
        ahead = ReadAhead(self.fixtures.values() if is_quick else ())

        def steps(journals: Iterator[Path]) -> Iterator[Step]:
            for number, (name, folder) in enumerate(self.fixtures.items()):
                group = str(number // size) if is_quick and size > 1 else None
                for case in self._cases(name, options):
                    if isinstance(case, Result):
                        yield case
                    else:
                        yield replay_task(case, journals, ahead.take(folder), group)

        with (
            contextlib.closing(ahead),
            journal_files() as journals,
            contextlib.closing(run_tasks(steps(journals), execution)) as results,
        ):
            for result in results:
                if result.seconds:  # A worker has finished a task, so no core is idle any more.
                    ahead.close()
                yield result

    def _debug(self, folder: Path) -> Results:
        def step(case: FixtureOnRuntime | Result) -> Task[Result] | Result:
            if isinstance(case, Result):
                return case
            runtime = quote(case.runtime.name, safe="")[:100] if len(self.runtimes) > 1 else ""
            return debugging_task(case, folder / case.key.name / runtime)

        cases = (case for name in self.fixtures for case in self._cases(name, self._options))
        return run_here(map(step, cases), self._options.execution)

    def _with_start_checked(self, results: Results) -> Results:
        """Marks the failures of each runtime that cannot run even the simplest graph.

        A runtime's failures are held back until it has given values once. If it never does, one
        more task tries it on the simplest graphs. This catches what a search cannot: a hang, a
        crash while loading, an error whose text changes every time, or a refusal of every graph.
        """
        untested = {spec.name: spec for spec in self.runtimes if spec.name != TENSORFLOW}
        held_back: dict[str, list[Result]] = defaultdict(list)
        with contextlib.closing(results):
            for result in results:
                runtime = result.runtime or ""
                if _gave_values(result):
                    untested.pop(runtime, None)
                    yield from held_back.pop(runtime, ())
                if runtime in untested and result.status is not Status.SKIPPED:
                    held_back[runtime].append(result)
                else:
                    yield result
        tasks = [
            Task(
                ResultKey("", name), partial(try_simplest_graph, untested[name], _ops_of(failures))
            )
            for name, failures in held_back.items()
        ]
        for probe in list(run_tasks(tasks, self._options.execution)):
            failures = held_back[probe.runtime or ""]
            yield from failures if probe.status is Status.PASSED else map(not_started, failures)


def resolve_runtimes(names: Sequence[str], options: JobOptions) -> list[RuntimeSpec]:
    if options.fetch:
        fetch_runtimes(names)
    return find_runtimes(names)


def unavailable(key: ResultKey, error: BaseException) -> Result:
    """Returns the skipped or error result for a fixture whose model cannot be found."""
    status = Status.SKIPPED if isinstance(error, ModelUnavailableError) else Status.ERROR
    return key.result(status, Raised.of(error))


def _select_by_op(
    fixtures: Mapping[str, Path], globs: Sequence[str], options: JobOptions
) -> dict[str, Path]:
    """Returns the fixtures with an op type that matches a glob, and those that cannot be read."""
    if not globs:
        return dict(fixtures)

    def tasks() -> Iterator[Step]:
        for name, folder in fixtures.items():
            with contextlib.suppress(PersistorError, OSError):
                model = find_stored_model(folder, options.fetch)
                empty = Result(name, Status.PASSED)
                yield Task(empty.key, partial(with_stored_ops, empty, model, options.trust))

    with contextlib.closing(run_tasks(tasks(), options.execution)) as results:
        ops_of = {r.name: set(r.ops) for r in results if r.status is Status.PASSED}
    for name, label in labels_of(fixtures).items():
        ops_of.get(name, set()).add(label.op)  # The suite also tests ops such as Identity.
    known = {op for ops in ops_of.values() for op in ops}
    wanted: set[str] = set()
    for glob in globs:
        if not (found := {op for op in known if fnmatchcase(op, glob)}):
            hint = did_you_mean(glob, known) or " `persistor coverage` lists the ops of a folder."
            raise UsageError(f"--op: no fixture uses an op '{glob}'.{hint}")
        wanted |= found
    return {name: path for name, path in fixtures.items() if ops_of.get(name, wanted) & wanted}


def _gave_values(result: Result) -> bool:
    has_values = any(tensor.max_abs is not None for tensor in result.tensors)
    return has_values or result.status is Status.PASSED


def _ops_of(results: Iterable[Result]) -> set[str]:
    return {op for result in results for op in result.ops}


def _misspelt_claims(spec: RuntimeSpec, results: Sequence[Result]) -> Iterator[MisspeltClaim]:
    """Yields the claims that look like typos, since a typo would excuse every failure of its op."""
    if spec.claims.ops is None:
        return
    from persistor.suite.wiring import SNAPSHOT  # It is slow to import.

    unclaimed = {op.lower(): op for op in _ops_of(results) - spec.claims.ops}
    real = {*_ops_of(results), *json.loads(SNAPSHOT.read_bytes())}
    for op in sorted(spec.claims.ops - real):
        # A name with other digits or another word is a different op, like Conv3D or ReluGrad.
        digits = re.findall(r"\d", op)
        alike = [n for n in unclaimed if n[0] == op[0].lower() and abs(len(n) - len(op)) < 2]
        alike = [name for name in alike if re.findall(r"\d", name) == digits]
        for nearest in difflib.get_close_matches(op.lower(), alike, n=1, cutoff=0.8):
            yield MisspeltClaim(spec.name, op, unclaimed[nearest])


def _nothing_tested(results: Sequence[Result]) -> Iterator[Result]:
    """Yields an error for each runtime that claims no fixture, or that only returned constants."""
    claimed = [result for result in results if not result.outside_claims]
    for runtime in {result.runtime for result in results} - {result.runtime for result in claimed}:
        yield ResultKey(WHOLE_RUN, runtime).result(Status.ERROR, NothingClaimed())
    passes = Counter((r.runtime, r.folded) for r in claimed if r.status is Status.PASSED)
    for (runtime, is_folded), count in passes.items():
        if runtime and is_folded and (runtime, False) not in passes:
            yield ResultKey(WHOLE_RUN, runtime).result(Status.ERROR, AllPassesFolded(count))


class _ResultJson(msgspec.Struct):
    name: str
    status: Status
    runtime: str | None = None
    folded: bool | None = None
    rounding: bool = False
    open_order: bool = False
    nan_only: bool = False
    kernel_behaviour: bool = False
    outside_claims: tuple[str, ...] = ()


class _ReportJson(msgspec.Struct):
    results: list[_ResultJson]


def read_report(path: Path) -> list[Result]:
    """Reads the outcomes in a JSON report. Each result has only what `outcome_of` needs."""
    try:
        report = msgspec.json.decode(read_named_text(path, MAX_REPORT_BYTES), type=_ReportJson)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{shown(path)} is not a JSON report ({error}). Pass a file that "
            "`persistor replay --json` wrote."
        ) from error
    return list(map(_result, report.results))


def _result(entry: _ResultJson) -> Result:
    tensor = TensorResult(
        "", False, rounding=entry.rounding, open_order=entry.open_order, nan_only=entry.nan_only
    )
    return Result(
        entry.name,
        entry.status,
        runtime=entry.runtime and runtime_name(entry.runtime),
        tensors=(tensor,),
        folded=entry.folded,
        outside_claims=entry.outside_claims,
        is_kernel_behaviour=entry.kernel_behaviour,
    )


class BaselineReport:
    """`--baseline`: compares each result with the one in an earlier JSON report."""

    def __init__(self, path: Path, scope: Scope, keys: Sequence[ResultKey]) -> None:
        """Reads the report at `path`. Raises if one of the runtimes has no result to compare."""
        old = [result for result in read_report(path) if plain_outcome(result) in _SEVERITY]
        names = {result.runtime for result in old if result.runtime}
        meant = meant_by(names, scope.runtimes)
        if len(names) == len(scope.runtimes) == 1:  # They may be two builds of one importer.
            meant = dict.fromkeys(names, scope.runtimes[0].name)
        old.sort(key=lambda result: result.name in scope.fixtures)  # An exact name wins.
        self._before = {
            ResultKey(name, meant.get(result.runtime, result.runtime)): plain_outcome(result)
            for result in old
            if result.runtime
            for name in scope.fixtures.called(result.name).names
        }
        compared = {key.runtime for key in keys if key in self._before}
        if lacking := [key.runtime for key in keys if key.runtime not in compared]:
            raise UsageError(
                f"--baseline: {shown(path)} has no result for these fixtures on {lacking[0]}. Its "
                f"runtimes: {listed(sorted(names), 4)}. Pass a report of the same fixtures and "
                "runtimes."
            )

    def compared(self, result: Result) -> Result:
        """Notes a change since the baseline. A failure that is no regression becomes expected."""
        before, now = self._before.get(result.key), _SEVERITY.get(plain_outcome(result))
        if now is None or result.outside_claims or did_not_start(result):
            return result
        if before is None:
            trend = Trend.NEW if now else None
        elif now > _SEVERITY[before]:
            trend = Trend.REGRESSED
        else:
            trend = Trend.FIXED if _SEVERITY[before] and not now else None
        since = (SinceBaseline(trend, before or ""),) if trend else ()
        is_expected = bool(now) and trend is not Trend.REGRESSED
        return replace(result, causes=(*result.causes, *since), expected_failure=is_expected)
