"""The tasks that replay one fixture on one runtime.

The first task gives the verdict. If the fixture fails, a second task searches for the op at fault,
so that a crash or a timeout in the search cannot lose the verdict.
"""

import contextlib
import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from persistor.divergence import ReplayOptions
from persistor.divergence.causes import RuntimeDoesNotStart, SearchStopped
from persistor.downloads.cache import StoredModel
from persistor.fixtures.early import EarlyRead
from persistor.fixtures.fixture import FixtureData
from persistor.results import Crashed, Raised, Result, ResultKey, Status, TimedOut
from persistor.runtimes import StartError
from persistor.runtimes.cmd import DEBUGGING, CommandBackend, keep_requests
from persistor.runtimes.interface import ModelFile
from persistor.runtimes.model_files import TENSORFLOW
from persistor.runtimes.registry import load_runtime
from persistor.runtimes.spec import Claims, RuntimeSpec
from persistor.tensors import dtype_name
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from persistor.divergence.verdict import Replay
    from persistor.execution.subgraphs import Subgraph

_Value = TypeVar("_Value")

_MOST_CRASHES_IN_A_SEARCH = 100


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
    *,
    after_timeout: bool = False,
) -> Task[_Value]:
    """Returns a task that runs `work` again after a crash, as long as the file `journal` grew.

    With `after_timeout`, `work` also runs again after a timeout.
    """

    def size() -> int:
        return journal.stat().st_size if journal.exists() else 0

    def resume(size_before: int, value: _Value | Result) -> Iterable[Step]:
        has_crashed = isinstance(value, Result) and value.find(Crashed)
        is_late = isinstance(value, Result) and after_timeout and value.find(TimedOut)
        if (has_crashed or is_late) and crashes_left and size() > size_before:
            if is_late:
                with journal.open("ab") as file:  # `Trials` then tells a hang from a crash.
                    pickle.dump(time.time(), file)
            return [
                resumable_task(
                    key, work, journal, then, crashes_left - 1, after_timeout=after_timeout
                )
            ]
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


def replay_task(
    case: FixtureOnRuntime, journals: Iterator[Path], early: EarlyRead | None, group: str | None
) -> Task[_Finished]:
    work, then = partial(_verdict, case, early), partial(_after_verdict, case, journals)
    return Task(case.key, work, group=group, is_quick=bool(group), then=then)


def debugging_task(case: FixtureOnRuntime, folder: Path) -> Task[Result]:
    """Returns a task that shows the importer's errors, and keeps its requests in `folder`."""
    return Task(case.key, partial(_debug, case, folder))


def _verdict(case: FixtureOnRuntime, early: EarlyRead | None) -> _Finished:
    started, replay = time.perf_counter(), case.open(early)
    if outside := _outside(case, replay):
        result, needs_search = with_outside_claims(replay.judge(case.key), outside), False
    else:
        result, needs_search = replay.verdict(case.key)
    return _Finished(replace(result, seconds=time.perf_counter() - started), needs_search)


def _debug(case: FixtureOnRuntime, folder: Path) -> Result:
    # There is no search, whose many requests would bury the one that the user wants to look at.
    with DEBUGGING.into(folder):
        replay = case.open()
        if not isinstance(replay.backend, CommandBackend):
            runs = map(replay.alone, range(len(replay.stored.fixture.runs)))
            file = ModelFile.from_graph(replay.subgraph)
            keep_requests(file, (run.subgraph.inputs for run in runs))
        return with_outside_claims(replay.judge(case.key), _outside(case, replay))


def _outside(case: FixtureOnRuntime, replay: "Replay") -> tuple[str, ...]:
    claims = case.runtime.claims
    return _lacking(claims, replay.subgraph, replay.stored.fixture) if claims.are_limited else ()


def outside_claims(model: StoredModel, claims: Claims, trust: bool) -> tuple[str, ...]:
    """Returns the ops and dtypes of a fixture that are not claimed. No importer is loaded."""
    # These load TensorFlow.
    from persistor.models.replayable import load_replayable
    from persistor.runtimes.preparing import prepare

    stored = load_replayable(model, trust=trust, intermediates=False)
    fixture = stored.fixture
    return _lacking(claims, prepare(stored.graph, fixture.inputs, [*fixture.predictions]), fixture)


def _lacking(claims: Claims, subgraph: "Subgraph", fixture: FixtureData) -> tuple[str, ...]:
    # These load TensorFlow.
    from persistor.divergence.diagnosis import computing_ops
    from persistor.divergence.ops import data_dtype

    ops = [(node.op, data_dtype(node)) for node in computing_ops(subgraph)]
    ends = (*fixture.inputs.values(), *fixture.predictions.values())
    return claims.lacking(ops, (dtype_name(values.dtype) for values in ends))


def with_outside_claims(result: Result, outside: tuple[str, ...]) -> Result:
    """Marks a result as outside the claims. A runtime that does not start is never excused."""
    if isinstance(result.root_cause, RuntimeDoesNotStart):
        return result
    return replace(result, outside_claims=outside)


def not_started(result: Result) -> Result:
    cause = RuntimeDoesNotStart()
    return replace(result, root_cause=cause, faulty_ops=(), ops=(), outside_claims=())


def _after_verdict(
    case: FixtureOnRuntime, journals: Iterator[Path], value: _Finished | Result
) -> Iterator[Step]:
    if isinstance(value, _Finished):
        yield from _searched(case, journals, value)
    elif (raised := value.find(Raised)) and raised.is_a(StartError):
        yield not_started(value)
    elif case.runtime.claims.are_limited and not raised:
        # After a crash or a timeout, nothing is known about the fixture's ops.
        work = partial(outside_claims, case.model, case.runtime.claims, case.options.trust)
        yield Task(case.key, work, then=partial(_after_stop, case, journals, value))
    else:
        yield from _after_stop(case, journals, value, ())


def _after_stop(
    case: FixtureOnRuntime,
    journals: Iterator[Path],
    result: Result,
    outside: tuple[str, ...] | Result,
) -> Iterator[Step]:
    """Goes on after a verdict's task has raised, crashed or timed out."""
    if isinstance(outside, tuple) and outside:
        yield with_outside_claims(result, outside)
    else:
        needs_search = bool(result.find(Crashed)) and case.runtime.name != TENSORFLOW
        yield from _searched(case, journals, _Finished(result, needs_search))


def _searched(case: FixtureOnRuntime, journals: Iterator[Path], value: _Finished) -> Iterator[Step]:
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


def try_simplest_graph(spec: RuntimeSpec, ops: set[str]) -> Result:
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
