"""Marks a test as xfail if the known-failures file lists its failure."""

import functools
import subprocess
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from persistor.divergence.causes import Remark, RuntimeDoesNotStart, SearchNote
from persistor.downloads.cache import find_stored_model
from persistor.errors import PersistorError, UsageError
from persistor.jobs.fixture_names import NamedFixtures
from persistor.jobs.known_failures import KnownFailures, Scope, did_not_start, read_known_failures
from persistor.reports.sentences import sentence
from persistor.results import Result, ResultKey, Status, unsupported
from persistor.runtimes.protocol import StartError, UnsupportedError
from persistor.runtimes.spec import RuntimeSpec

# A test that raises one of these never got as far as running the importer on its fixture.
_START_ERRORS = (StartError, UsageError, ImportError, OSError, SyntaxError)
# These OSErrors can also mean that the fixture crashed the importer's process, or made it hang.
_RUN_ERRORS = (BrokenPipeError, ConnectionResetError, TimeoutError)
_SHELL_CANNOT_START = (126, 127)


def _is_start_error(error: BaseException | None) -> bool:
    if isinstance(error, subprocess.CalledProcessError):
        return error.returncode in _SHELL_CANNOT_START
    return isinstance(error, _START_ERRORS) and not isinstance(error, _RUN_ERRORS)


@dataclass
class Listing:
    """One test's fixture folder, together with the rules of the known-failures file."""

    folder: Path
    name: str
    runtime: RuntimeSpec
    """The runtime whose lines apply. Only its names are used."""
    read: Callable[[RuntimeSpec], KnownFailures]
    replayed: Result | None = None
    """The result of `persistor_replay`, if the test called it."""

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.name, self.runtime.name)

    @property
    def known(self) -> KnownFailures:
        return self.read(self.runtime)

    def settle(self, item: pytest.Item, error: BaseException | None) -> None:
        """Marks a finished test as a strict xfail if a known-failures line applies to it."""
        lines = [line for line in self.known.lines if self.key.name in line.fixtures]
        if not lines or isinstance(error, pytest.skip.Exception):
            return
        if self.replayed and self.replayed.is_bad() == (error is not None):
            result = replace(self.replayed, name=self.key.name, runtime=self.key.runtime)
            cause = result.root_cause
            if isinstance(cause, SearchNote) and cause.remark is Remark.EVERY_GRAPH_UNSUPPORTED:
                result = replace(result, root_cause=RuntimeDoesNotStart())
            line = self.known.excuse(result)
        else:
            result = self._result_of(error, needs_ops=any(one.rule.names_ops for one in lines))
            line = self.known.excuse(result, was_searched=False)
        if error is None:
            line = next(iter(self.known.own_lines(result)), None)
        if line:
            reason = f"{line.place} lists this fixture as a known failure"
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        elif error is not None and (why := self._why_not_excused(result)):
            item.add_report_section("call", "known failures", why)

    def _result_of(self, error: BaseException | None, *, needs_ops: bool) -> Result:
        """Converts a test's exception, or None, to a result to look up in the known failures."""
        if error is None:
            return self.key.result(Status.PASSED)
        result = self.key.result(Status.ERROR)
        if _is_start_error(error) or _is_start_error(error.__cause__):
            return replace(result, root_cause=RuntimeDoesNotStart())
        if isinstance(error, UnsupportedError | NotImplementedError):
            ops = error.ops if isinstance(error, UnsupportedError) else ()
            result = replace(result, status=Status.UNSUPPORTED, faulty_ops=unsupported(ops))
        elif isinstance(error, AssertionError | pytest.fail.Exception):
            result = replace(result, status=Status.FAILED)
        if not needs_ops:
            return result
        from persistor.jobs.replay_tasks import with_stored_ops

        try:
            return with_stored_ops(result, find_stored_model(self.folder, fetch=False), trust=True)
        except (PersistorError, OSError):
            return result  # Without a graph, no `op=` can fit.

    def _why_not_excused(self, result: Result) -> str:
        if did_not_start(result):
            return "An importer that does not start is never a known failure."
        if difference := self.known.difference(result):
            return sentence(difference)
        for line in self.known.lines:
            if self.key.name in line.fixtures and not line.is_pattern:
                other = line.runtimes[0]
                return (
                    f"{line.place} is for the runtime {other}. Add runtime={other!r} to the marker."
                )
        return ""


def listings(fixtures: NamedFixtures, expect: Path | None, runtime: RuntimeSpec) -> list[Listing]:
    """Returns a Listing per fixture. Warns about lines in the file `expect` that match nothing."""
    read = functools.cache(lambda spec: read_known_failures(expect, Scope(fixtures, [spec])))
    for warning in read(runtime).warnings:
        warnings.warn(sentence(warning), pytest.PytestWarning, stacklevel=1)
    return [Listing(folder, name, runtime, read) for name, folder in fixtures.items()]
