"""What a replay, a search, a reduction or fuzzing has to report, as data. Loads no TensorFlow."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from persistor.results import Cause


class FailureKind(Enum):
    CRASH = auto()
    HANG = auto()
    INVALID_SUBGRAPH = auto()
    """TensorFlow cannot run the subgraph, so the runtime was not asked to."""
    UNSUPPORTED = auto()
    EXCEPTION = auto()
    MISSING_OUTPUT = auto()


@dataclass(frozen=True)
class RunFailure(Cause):
    """Why the runtime returned no values. Equal failures in different subgraphs compare equal."""

    kind: FailureKind
    unsupported_ops: tuple[str, ...] = ()
    error_pattern: str = ""
    """The start of the exception's text, without the names and numbers that vary by subgraph."""
    text: str = field(default="", compare=False)
    """The runtime's own message, or the names of the missing outputs."""


@dataclass(frozen=True)
class RuntimeDoesNotStart(Cause):
    """The runtime cannot be loaded or fails on every graph, so no op is at fault."""


@dataclass(frozen=True)
class FailedRun(Cause):
    """In a fixture with several `runs`, the run with the number `run` is the first that fails."""

    run: int
    runs: int
    is_right_alone: bool = False
    """Whether the runtime gets that run right on a newly opened model."""


class Remark(Enum):
    # Why the op that is named is only the one that gives the wrong output.
    SEARCH_UNFINISHED = auto()
    TENSORFLOW_CANNOT_RUN = auto()
    SECOND_RUN_FAILED = auto()
    SECOND_RUN_PASSED = auto()
    NO_SUBGRAPH_FAILS = auto()
    NO_INTERMEDIATE_DIFFERS = auto()
    # Where the op is, and how it fails.
    INSIDE_FUNCTION = auto()
    INSIDE_CONTROL_FLOW = auto()
    NOT_ISOLATED = auto()
    INPUT_REJECTED = auto()
    BREAKS_LATER_OP = auto()
    ERROR_IS_AMPLIFIED = auto()
    ROUNDING_ADDS_UP = auto()
    DOES_NOT_RUN_ALONE = auto()
    PASSES_ALONE = auto()
    LATER_OPS_FAIL_TOO = auto()
    # Why the op is only a suspect.
    SUBSTITUTION_DOES_NOT_HELP = auto()
    CONSTANT_CANNOT_BE_FED = auto()
    PASSES_IN_PLACE = auto()
    EARLIEST_TO_FAIL = auto()
    # Why no op is named.
    SECOND_RUN_GAVE_VALUES = auto()
    FAILURE_NOT_REPRODUCED = auto()
    EVERY_GRAPH_UNSUPPORTED = auto()
    UNSORTED_TOP_K = auto()
    NO_RUN_CRASHES_ALONE = auto()
    # The golden is in doubt.
    TENSORFLOW_DIFFERS_TOO = auto()
    RUNTIME_AGREES_WITH_TENSORFLOW = auto()
    # Why the list of `--all-ops` is incomplete.
    NO_VALUES_TO_TRY = auto()
    FAILS_AFTER_SUBSTITUTING_ALL = auto()
    INPUT_HIDES_OTHERS = auto()
    # Warnings about a reduced fixture.
    NEEDS_NO_LIFT = auto()
    NEEDS_DYNAMIC = auto()
    VALUES_VARY = auto()


@dataclass(frozen=True)
class SearchNote(Cause):
    """A remark for the report about the op that the search blames."""

    remark: Remark
    nodes: tuple[tuple[str, str], ...] = ()
    """The name and op type of each other node that the remark is about."""
    detail: str | float | Cause = ""
    """Extra data for the remark: a function name, a version, a relative error or a failure."""


@dataclass(frozen=True)
class Explanation(Cause):
    parts: tuple[Cause, ...]


def combined(*causes: Cause | None) -> Cause | None:
    """Merges the `causes` that are not None into one cause. Returns None if there are none."""
    parts = tuple(filter(None, causes))
    return Explanation(parts) if len(parts) > 1 else next(iter(parts), None)


@dataclass(frozen=True)
class SearchStopped(Cause):
    """The search for the faulty op raised an exception, crashed or timed out."""

    reasons: tuple[Cause, ...]


@dataclass(frozen=True)
class RoundedTensor(Cause):
    """A tensor is outside its tolerance, and rounding explains that."""

    mismatch: Cause | None


@dataclass(frozen=True)
class ReorderedTensor(Cause):
    """A tensor has the golden's values, in another order that TensorFlow allows."""


@dataclass(frozen=True)
class OpChange(Cause):
    """How an op of a changed model differs from the op in the golden's graph."""

    constants: tuple[str, ...] = ()
    is_new: bool = False
    old_op: str = ""
    old_attributes: tuple[tuple[str, str], ...] = ()
    is_approximate: bool = False
    """The golden stores no graph, so the change may also be in an op just before this one."""


@dataclass(frozen=True)
class Reduced(Cause):
    """A bug report was written to `folder`."""

    folder: str
    nodes: int
    nodes_before: int
    runtime: str
    failure: RunFailure | None
    """None if the runtime gives wrong values."""
    is_rounding: bool
    ops: tuple[str, ...]
    """The op types of the reduced graph, in the order in which they run."""
    is_right_alone: bool
    """Whether the graph has several ops, and the runtime gets each of them right by itself."""
    runs: int
    mismatch: Cause | None
    argument: str
    """`file` or `command` if the script cannot name the importer, and must be given it."""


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
