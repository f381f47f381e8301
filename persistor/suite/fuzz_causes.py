"""What `persistor fuzz` has to report, as data."""

from dataclasses import dataclass

from persistor.results import Cause


@dataclass(frozen=True)
class FuzzSummary(Cause):
    """How many graphs a runtime passed, failed and refused, and how many fixtures were stored."""

    passed: int
    failed: int
    unsupported: int
    findings: int
    refused_ops: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class NotReduced(Cause):
    """A failing graph was stored whole, because its reduction stopped for these `reasons`."""

    reasons: tuple[Cause, ...]


@dataclass(frozen=True)
class TimeIsUp(Cause):
    """The time that `--seconds` allows had passed."""
