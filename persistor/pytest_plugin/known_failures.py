"""Turns the lines of a file of known failures into xfails."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from persistor.downloads.stored_models import find_model
from persistor.errors import PersistorError
from persistor.jobs.replay.expect_file import FAILURES
from persistor.jobs.replay.expectations import Expectations
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.protocol import UnsupportedError


@dataclass
class Listing:
    """One test's fixture, with what is known to fail."""

    folder: Path
    key: ResultKey
    known: Expectations
    replayed: Result | None = None
    """What `persistor_replay` found."""

    def marks(self) -> list[pytest.MarkDecorator]:
        """For a line that holds whatever comes of the test."""
        lines = self.known.own_lines(self.key.result(Status.FAILED))
        plain = (line for line in lines if line.statuses == FAILURES and not line.asks_for_ops)
        return [_xfail(line.place) for line in plain][:1]

    def settle(self, item: pytest.Item, error: BaseException | None) -> None:
        """Once the test has run, marks it where a line foresaw how that went."""
        is_listed = any(self.key.name in line.fixtures for line in self.known.lines)
        if self.marks() or not is_listed or isinstance(error, pytest.skip.Exception):
            return
        result = self._result(error)
        if error is None:
            place = next((line.place for line in self.known.own_lines(result)), None)
        elif not (place := self.known.place(result)) and (why := self._why_not(result)):
            item.add_report_section("call", "known failures", why)
        if place:
            item.add_marker(_xfail(place))

    def _result(self, error: BaseException | None) -> Result:
        if self.replayed and self.replayed.is_bad() == (error is not None):
            return replace(self.replayed, name=self.key.name, runtime=self.key.runtime)
        result = self.key.result(_status(error))
        if isinstance(error, UnsupportedError):
            result = replace(result, unsupported_ops=error.ops)
        return self._with_ops(result) if self.known.asks_for_ops else result

    def _with_ops(self, result: Result) -> Result:
        from persistor.jobs.replay.worker import with_stored_ops  # It loads TensorFlow.

        stored = find_model(self.key, self.folder, fetch=False)
        try:
            return result if isinstance(stored, Result) else with_stored_ops(result, stored, True)
        except PersistorError:
            return result  # No rule is about a graph that cannot be read.

    def _why_not(self, result: Result) -> str:
        runtime = self.key.runtime or ""
        for line in self.known.lines:
            if self.key.name in line.fixtures and not (line.is_pattern or line.is_for(runtime)):
                other = line.reading.runtimes[0]
                hint = f"{line.place} lists it for {other}. Give the marker runtime={other!r}."
                return self.known.unmet_pin(result) or hint
        return self.known.unmet_pin(result)


def _status(error: BaseException | None) -> Status:
    if error is None:
        return Status.PASSED
    if isinstance(error, UnsupportedError | NotImplementedError):
        return Status.UNSUPPORTED
    is_verdict = isinstance(error, AssertionError | pytest.fail.Exception)
    return Status.FAILED if is_verdict else Status.ERROR


def _xfail(place: str) -> pytest.MarkDecorator:
    return pytest.mark.xfail(reason=f"{place} lists it as a known failure", strict=True)
