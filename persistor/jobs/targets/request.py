"""What `check` and `calibrate` ask of a worker for one target, and what they get back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from persistor.errors import describe
from persistor.fixtures.record import Record
from persistor.jobs.options import JobOptions
from persistor.manifest.spec import FixtureSpec, TargetSpec
from persistor.results import Result, ResultKey, Status


@dataclass(frozen=True)
class Case:
    """A golden that is whole, and may be used."""

    recipe: FixtureSpec
    folder: Path
    record: Record


@dataclass(frozen=True, slots=True)
class TargetResult(Result):
    """The verdict on the entry as a whole."""

    cases: tuple[Result, ...] = ()


@dataclass(frozen=True)
class TargetRequest:
    target: TargetSpec
    cases: Sequence[Case]
    options: JobOptions
    proposes: bool = False
    """Whether a threshold is asked for, in place of a verdict."""

    def perform(self) -> Result:
        from persistor.jobs.targets.worker import perform

        return perform(self)


def error_result(name: str, target: TargetSpec, error: Exception, place: str = "") -> Result:
    """At the line that the error knows, or else at `place` or the target's."""
    place = getattr(error, "place", place or target.place())
    lead = f"{place}: {name}: " if place else ""
    return ResultKey(name, target=target.name).result(Status.ERROR, lead + describe(error))
