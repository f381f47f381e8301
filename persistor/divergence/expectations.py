"""How a replay differs from what the user expected: known failures, a baseline, or claims."""

from dataclasses import dataclass
from enum import StrEnum

from persistor.results import Cause


@dataclass(frozen=True)
class ListedButPasses(Cause):
    """A fixture passes although a line of the known-failures file lists it."""

    place: str
    is_pattern: bool


@dataclass(frozen=True)
class DiffersFromListed(Cause):
    """A line of the known-failures file lists the fixture, but for a different failure."""

    place: str
    status: str
    statuses: tuple[str, ...]
    """The statuses that the known-failures line allows. Set only if `status` is not one of them."""
    ops: tuple[str, ...]
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class UnmatchedLine(Cause):
    """A line of the known-failures file names a fixture, an op or a dtype that does not exist."""

    place: str
    part: str
    """`fixture`, `op` or `dtype`."""
    word: str
    nearest: str = ""
    """The closest existing name, written as the known-failures file needs it."""


@dataclass(frozen=True)
class AllPassesFolded(Cause):
    """In every fixture that passed, the runtime's converter had precomputed the outputs."""

    passes: int


@dataclass(frozen=True)
class NothingClaimed(Cause):
    """Every fixture is outside the claims in the importer's file."""


@dataclass(frozen=True)
class MisspeltClaim(Cause):
    """An importer claims the op `written`, which no fixture has. It does not claim `nearest`."""

    runtime: str
    written: str
    nearest: str


@dataclass(frozen=True)
class ListedForOtherRuntime(Cause):
    """The known-failures file has no line for `runtime`, but lists its failures for `other`."""

    place: str
    runtime: str
    other: str


class Trend(StrEnum):
    FIXED = "fixed"
    REGRESSED = "regressed"
    NEW = "new"
    """The fixture fails, and the baseline has no result for it."""


@dataclass(frozen=True)
class SinceBaseline(Cause):
    trend: Trend
    before: str = ""
    """The outcome in the baseline, such as `passed` or `rounding`."""
