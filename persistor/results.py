"""What a job found. Every report is a function of these values."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    CREATED = "created"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"


class Change(StrEnum):
    """What became of a tensor between two versions of a golden."""

    SAME = "same"
    WITHIN_TOLERANCE = "within_tolerance"
    MOVED = "moved"
    SHAPE = "shape"
    DTYPE = "dtype"
    ADDED = "added"
    REMOVED = "removed"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a person needs to see how a tensor went wrong."""

    histogram: tuple[tuple[str, int], ...] = ()
    """Labelled ranges of the absolute error, each with its count of values."""
    pictures: tuple[tuple[str, bytes], ...] = ()
    """Captions with PNG files: expected, actual and difference."""


@dataclass(frozen=True, slots=True)
class Agreement:
    """The figure that a comparison reached."""

    measure: str
    """Such as `top-1`, `cosine` or `IoU`."""
    unit: str
    """What is counted: samples, masks, boxes or rows."""
    agreeing: int
    total: int
    needed: float
    """The share of them that must agree."""
    least: float | None = None
    """The lowest cosine or IoU."""
    threshold: float | None = None
    """The cosine or IoU from which one agrees."""

    @property
    def share(self) -> float:
        return self.agreeing / self.total if self.total else 1.0

    @property
    def is_enough(self) -> bool:
        return self.share >= self.needed - 1e-15  # 1 - mismatch may have been rounded up.

    @property
    def reached(self) -> float:
        """What `min` is held against."""
        return self.share if self.least is None else self.least


@dataclass(frozen=True, slots=True)
class TensorResult:
    name: str
    passed: bool
    max_abs: float | None = None
    max_rel: float | None = None
    mismatched: int = 0
    message: str = ""
    evidence: Evidence | None = None
    rounding: bool = False
    """It is outside its tolerance, and rounding in its dtype explains that."""
    open_order: bool = False
    """It fails only by an order that TensorFlow leaves open."""
    nan_only: bool = False
    """It fails only where one side is NaN and the other is not."""
    agreement: Agreement | None = None
    change: Change | None = None

    @property
    def has_fault(self) -> bool:
        return not (self.passed or self.rounding or self.open_order)


@dataclass(frozen=True, slots=True)
class Divergence:
    """An op that is wrong, raises or is refused although its inputs are right."""

    node: str
    op: str
    attributes: tuple[tuple[str, str], ...] = ()
    dtype: str = ""
    """That of the data that it works on."""
    status: Status = Status.FAILED
    """What the runtime makes of it."""
    message: str = ""
    confirmed: bool | None = None
    """Whether it was shown at fault in place. False is a suspicion, and None was not put to it."""


class ResultKey(NamedTuple):
    """What tells a result from every other of its run."""

    name: str
    case: str | None = None
    runtime: str | None = None
    target: str | None = None

    def result(self, status: Status, message: str = "") -> "Result":
        name, case, runtime, target = self
        return Result(name, status, message, runtime=runtime, case=case, target=target)


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
    tensors: tuple[TensorResult, ...] = ()
    repairs: tuple[str, ...] = ()
    cause: str = ""
    """Why the values moved, where that is known: the model, a library, the CPU."""
    runtime: str | None = None
    folded: bool | None = None
    first_divergence: Divergence | None = None
    divergences: tuple[Divergence, ...] | None = None
    """Every op at fault, where all were looked for."""
    ops: tuple[str, ...] = ()
    """The op types of a replayed graph."""
    typed_ops: tuple[tuple[str, str], ...] = ()
    """Each with the dtypes that it works on, where a rule of `--expect` asks for them."""
    unsupported_ops: tuple[str, ...] = ()
    expected_failure: bool = False
    unexpected_pass: bool = False
    """It passed although `--expect` lists it as a failure."""
    crashed: bool = False
    """Its worker died."""
    case: str | None = None
    target: str | None = None
    adaptations: tuple[str, ...] = ()
    """What was done to the golden's tensors and a target's, so that they fit each other."""

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.name, self.case, self.runtime, self.target)

    @property
    def has_fault(self) -> bool:
        """Whether a tensor failed for a reason that some op is to blame for."""
        return any(tensor.has_fault for tensor in self.tensors)

    @property
    def rounding(self) -> bool:
        """Whether rounding is all that is amiss. The status says whether it was allowed."""
        return _holds_for_all(tensor.rounding for tensor in self._amiss)

    @property
    def open_order(self) -> bool:
        return _holds_for_all(tensor.open_order for tensor in self._amiss)

    @property
    def nan_only(self) -> bool:
        return _holds_for_all(tensor.nan_only for tensor in self._amiss)

    @property
    def _amiss(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if tensor.rounding or not tensor.passed]

    def is_bad(self, strict: bool = False) -> bool:
        """Whether this result makes the command exit with status 1."""
        if self.expected_failure:
            return False
        if self.unexpected_pass or self.status in (Status.FAILED, Status.ERROR, Status.UNSUPPORTED):
            return True
        return strict and (self.status is Status.SKIPPED or bool(self.warnings))


def _holds_for_all(facts: Iterable[bool]) -> bool:
    """Unlike `all`, not where there are none."""
    return set(facts) == {True}


Results = Generator[Result, None, None]
"""A job at work. Closing it stops its workers."""
