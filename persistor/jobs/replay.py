"""`persistor replay`: runs each stored graph on its stored inputs, on one or more runtimes.

Each pair of a fixture and a runtime is one task. If it fails, a second task searches for the op at
fault, so that a crash or a timeout in the search cannot lose the verdict.
"""

import contextlib
import itertools
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from persistor.divergence import ReplayOptions
from persistor.divergence.causes import AllPassesFolded, RuntimeDoesNotStart, SearchStopped
from persistor.downloads.cache import ModelUnavailableError, StoredModel, find_stored_model
from persistor.errors import PersistorError, UsageError, did_you_mean
from persistor.files import shown
from persistor.fixtures.early import EarlyRead, ReadAhead
from persistor.fixtures.layout import fixtures_under
from persistor.jobs.known_failures import (
    FileUpdate,
    KnownFailures,
    check_updatable,
    read_known_failures,
    update_known_failures,
    with_known_failures,
)
from persistor.jobs.options import JobOptions
from persistor.manifest.loading import covers
from persistor.results import Cause, Crashed, Raised, Result, ResultKey, Results, Status
from persistor.runtimes.protocol import StartError
from persistor.runtimes.registry import (
    TENSORFLOW,
    RuntimeSpec,
    fetch_runtimes,
    find_runtimes,
    load_runtime,
)
from persistor.suite.labels import labels_of
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from persistor.divergence.verdict import Replay

_Value = TypeVar("_Value")

WHOLE_RUN = "all fixtures"
"""The name used in place of a fixture's name, in a result about a whole run on one runtime."""
_MOST_CRASHES_IN_A_SEARCH = 100
_MOST_IN_A_BATCH = 16
# Each worker gets at least this many batches, so that a few slow fixtures are still shared out.
_FEWEST_BATCHES = 16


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
    ) -> None:
        self.runtimes = resolve_runtimes(runtimes or [TENSORFLOW], options)
        self._is_on_tensorflow = [spec.name for spec in self.runtimes] == [TENSORFLOW]
        if self._is_on_tensorflow and (options.all_ops or options.dynamic or not options.lift):
            raise UsageError(
                "--all-ops, --dynamic and --no-lift need a --runtime other than tensorflow, "
                "because TensorFlow runs each graph as it is stored."
            )
        self._all = fixtures_under(folder)
        self._options, self._expect, self._write_expect = options, expect, write_expect
        self._known = read_known_failures(expect, self._all) if expect else KnownFailures()
        if write_expect:
            check_updatable(write_expect, expect, self._all)
        self.fixtures = _select_by_op(select_by_name(self._all, only), ops, options)
        self.keys = [ResultKey(name, spec.name) for name in self.fixtures for spec in self.runtimes]

    def run(self, warn: Callable[[Cause], None], *, strict: bool) -> Results:
        """Yields a result for each fixture and runtime, then any errors about the whole run.

        `warn` is called for each line of the known-failures file that matches nothing.
        """
        has_file = bool(self._expect or self._write_expect)
        options = replace(
            replay_options(self._options),
            typed_ops=has_file,
            all_wrong_ops=self._known.names_ops or bool(self._write_expect),
        )
        for warning in self._known.warnings:
            warn(warning)
        results = self._replay_all(options)
        if has_file:
            results = with_known_failures(self._with_start_checked(results), self._known)
        seen = []
        with contextlib.closing(results):
            for result in results:
                seen.append(replace(result, tensors=(), causes=()))
                yield result
        unknown_ops = self._known.unknown_op_warnings(seen)
        for warning in unknown_ops:
            warn(warning)
        if self._expect and strict and (unmatched := [*self._known.warnings, *unknown_ops]):
            yield ResultKey(shown(self._expect)).result(Status.ERROR, *unmatched)
        yield from _only_folded(seen)

    def update_file(self, results: Sequence[Result]) -> FileUpdate | None:
        """Writes this run's failures to the `--write-expect` file, if that option was given."""
        if self._write_expect is None:
            return None
        return update_known_failures(self._write_expect, results, self._all)

    def _replay_all(self, options: ReplayOptions) -> Results:
        execution = self._options.execution
        # Batches and reading ahead help only on TensorFlow. Elsewhere conversion takes the time.
        is_quick = self._is_on_tensorflow and not execution.scheduler
        size = min(_MOST_IN_A_BATCH, len(self.fixtures) // (execution.jobs * _FEWEST_BATCHES))
        ahead = ReadAhead(self.fixtures.values() if is_quick else ())

        def steps(journals: Iterator[Path]) -> Iterator[Step]:
            for number, (name, folder) in enumerate(self.fixtures.items()):
                group = str(number // size) if is_quick and size > 1 else None
                try:
                    model = find_stored_model(folder, self._options.fetch)
                except (PersistorError, OSError) as error:
                    yield from (unavailable(ResultKey(name, s.name), error) for s in self.runtimes)
                    continue
                for spec in self.runtimes:
                    case = FixtureOnRuntime(ResultKey(name, spec.name), model, spec, options)
                    work = partial(_verdict, case, ahead.take(folder))
                    then = partial(_after_verdict, case, journals)
                    yield Task(case.key, work, group=group, is_quick=bool(group), then=then)

        with (
            contextlib.closing(ahead),
            journal_files() as journals,
            contextlib.closing(run_tasks(steps(journals), execution)) as results,
        ):
            for result in results:
                if result.seconds:  # A worker has finished a task, so no core is idle any more.
                    ahead.close()
                yield result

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
            Task(ResultKey("", name), partial(_starts, untested[name], _ops_of(failures)))
            for name, failures in held_back.items()
        ]
        for probe in list(run_tasks(tasks, self._options.execution)):
            failures = held_back[probe.runtime or ""]
            yield from failures if probe.status is Status.PASSED else map(_not_started, failures)


def resolve_runtimes(names: Sequence[str], options: JobOptions) -> list[RuntimeSpec]:
    if options.fetch:
        fetch_runtimes(names)
    return find_runtimes(names)


def replay_options(options: JobOptions) -> ReplayOptions:
    return ReplayOptions(
        tolerance=options.tolerance,
        evidence=options.evidence,
        trust=options.trust,
        lift=options.lift,
        dynamic=options.dynamic,
        allow_rounding=options.allow_rounding,
        all_ops=options.all_ops,
    )


def unavailable(key: ResultKey, error: BaseException) -> Result:
    """Returns the skipped or error result for a fixture whose model cannot be found."""
    status = Status.SKIPPED if isinstance(error, ModelUnavailableError) else Status.ERROR
    return key.result(status, Raised.of(error))


def select_by_name(fixtures: Mapping[str, Path], patterns: Sequence[str]) -> dict[str, Path]:
    """Returns the fixtures that match a name, folder or glob. Raises if a pattern matches none."""
    chosen = set() if patterns else set(fixtures)
    for pattern in (pattern.removeprefix("./") for pattern in patterns):
        found = [pattern] if pattern in fixtures else [n for n in fixtures if covers(pattern, n)]
        if not found:
            hint = did_you_mean(pattern, fixtures) or " Names are relative to the folder given."
            raise UsageError(f"--only: '{pattern}' matches no fixture.{hint}")
        chosen.update(found)
    return {name: folder for name, folder in fixtures.items() if name in chosen}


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


def _not_started(result: Result) -> Result:
    return replace(result, root_cause=RuntimeDoesNotStart(), faulty_ops=(), ops=())


def _only_folded(results: Iterable[Result]) -> Iterator[Result]:
    """Yields an error for each runtime that passed only by returning precomputed constants."""
    passes = Counter((r.runtime, r.folded) for r in results if r.status is Status.PASSED)
    for (runtime, is_folded), count in passes.items():
        if runtime and is_folded and (runtime, False) not in passes:
            yield ResultKey(WHOLE_RUN, runtime).result(Status.ERROR, AllPassesFolded(count))


@contextlib.contextmanager
def journal_files() -> Iterator[Iterator[Path]]:
    """Provides an iterator of temporary paths, where searches for a faulty op save progress."""
    with tempfile.TemporaryDirectory(prefix="persistor-") as folder:
        yield (Path(folder, str(number)) for number in itertools.count())


def resumable_task(
    key: ResultKey,
    work: Callable[[Path], _Value],
    journal: Path,
    then: Callable[[_Value | Result], Iterable[Step]],
    crashes_left: int = _MOST_CRASHES_IN_A_SEARCH,
) -> Task[_Value]:
    """Returns a task that runs `work` again after a crash, as long as the file `journal` grew."""

    def size() -> int:
        return journal.stat().st_size if journal.exists() else 0

    def resume(size_before: int, value: _Value | Result) -> Iterable[Step]:
        has_crashed = isinstance(value, Result) and value.find(Crashed)
        if has_crashed and crashes_left and size() > size_before:
            return [resumable_task(key, work, journal, then, crashes_left - 1)]
        return then(value)

    return Task(key, partial(work, journal), then=partial(resume, size()))


@dataclass(frozen=True)
class FixtureOnRuntime:
    key: ResultKey
    model: StoredModel
    runtime: RuntimeSpec
    options: ReplayOptions

    def open(self, early: EarlyRead | None = None, *, for_search: bool = False) -> "Replay":
        # These load TensorFlow, which only a worker should do.
        from persistor.divergence.verdict import Replay
        from persistor.models.replayable import load_replayable

        backend = load_runtime(self.runtime)
        intermediates = backend.is_reference or for_search
        stored = load_replayable(
            self.model, trust=self.options.trust, intermediates=intermediates, early=early
        )
        return Replay(stored, backend, self.options, is_built_in=self.runtime.is_built_in)


@dataclass(frozen=True)
class _Finished:
    """The return value of a replay task that ran to its end, whether or not the fixture passed."""

    result: Result
    needs_search: bool = False


def _verdict(case: FixtureOnRuntime, early: EarlyRead | None) -> _Finished:
    started = time.perf_counter()
    result, needs_search = case.open(early).verdict(case.key)
    return _Finished(replace(result, seconds=time.perf_counter() - started), needs_search)


def _after_verdict(
    case: FixtureOnRuntime, journals: Iterator[Path], value: _Finished | Result
) -> Iterator[Step]:
    if isinstance(value, Result):
        raised, has_crashed = value.find(Raised), bool(value.find(Crashed))
        result = _not_started(value) if raised and raised.is_a(StartError) else value
        value = _Finished(result, needs_search=has_crashed and case.runtime.name != TENSORFLOW)
    if value.needs_search:
        work, then = partial(_search, case, value.result), partial(_after_search, value.result)
        yield resumable_task(case.key, work, next(journals), then)
    else:
        yield value.result


def _search(case: FixtureOnRuntime, verdict: Result, journal: Path) -> _Finished:
    started = time.perf_counter()
    result = case.open(for_search=True).search(verdict, journal)
    return _Finished(replace(result, seconds=verdict.seconds + time.perf_counter() - started))


def _after_search(verdict: Result, value: _Finished | Result) -> Iterator[Step]:
    if isinstance(value, _Finished):
        yield value.result
    else:
        warnings = (*verdict.warnings, SearchStopped(value.causes))
        yield replace(verdict, warnings=warnings, seconds=verdict.seconds + value.seconds)


def _starts(spec: RuntimeSpec, ops: set[str]) -> Result:
    from persistor.divergence.verdict import answers_simplest_graph  # It loads TensorFlow.

    status = Status.PASSED if answers_simplest_graph(load_runtime(spec), ops) else Status.ERROR
    return ResultKey("", spec.name).result(status)


def with_stored_ops(result: Result, model: StoredModel, trust: bool) -> Result:
    """Adds the ops of a fixture's graph to a result, without running the graph."""
    # These load TensorFlow.
    from persistor.divergence.verdict import with_ops
    from persistor.execution.subgraphs import Subgraph
    from persistor.models.replayable import load_replayable

    stored = load_replayable(model, trust=trust, intermediates=False)
    whole = Subgraph(stored.graph, stored.fixture.inputs, list(stored.fixture.predictions))
    return with_ops(result, whole, typed=True)
