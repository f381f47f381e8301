"""What a job found, as plain data. Every report is made from these values.

A `Result` holds no sentences. It holds `Cause` objects, which `reports.sentences` puts into words.
Code that needs to know why something failed looks at the type and fields of a cause.
"""

from collections.abc import Generator, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import NamedTuple, TypeVar

from persistor.errors import PersistorError, describe


class Status(StrEnum):
    CREATED = "created"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Cause:
    """One fact about a result: why it failed, a warning, or a change that was made to run it.

    Each package defines its own subclasses, in a module that does not load TensorFlow.
    """


_CauseT = TypeVar("_CauseT", bound=Cause)


@dataclass(frozen=True)
class Raised(Cause):
    """An exception stopped the work."""

    text: str
    kind: type[PersistorError] | None = None
    """The class of the exception, if persistor defines that class."""

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        return cls(describe(error), type(error) if isinstance(error, PersistorError) else None)

    def is_a(self, kind: type[PersistorError]) -> bool:
        return self.kind is not None and issubclass(self.kind, kind)


@dataclass(frozen=True)
class Crashed(Cause):
    ending: str
    """How the process ended, such as `SIGSEGV` or `exit status 3`."""
    last_output: str = ""


@dataclass(frozen=True)
class TimedOut(Cause):
    seconds: float
    command_output: str = ""
    """The last stderr output of the `cmd:` runtime's process, if one was running at the timeout."""


@dataclass(frozen=True)
class OutOfMemory(Cause):
    """The task raised an error because it could not allocate memory."""


@dataclass(frozen=True)
class WorkersDoNotStart(Cause):
    """Several workers in a row died before they took a task."""


@dataclass(frozen=True)
class SchedulerLost(Cause):
    address: str


@dataclass(frozen=True)
class ClusterHasNoWorker(Cause):
    seconds: float
    """How long the command waited for a Dask worker to appear."""


@dataclass(frozen=True)
class ClusterFailed(Cause):
    """Dask raised an exception of its own."""

    error: str


@dataclass(frozen=True)
class Unfinished(Cause):
    """The command stopped before this result was ready."""


@dataclass(frozen=True)
class NothingLookedAt(Cause):
    """Every fixture of the run was skipped, or there was none."""


class Change(StrEnum):
    """How a tensor differs between two versions of a golden."""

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
    """What the HTML report draws for a tensor. One that passed has only `points`."""

    histogram: tuple[tuple[str, int], ...] = ()
    """Labelled ranges of the absolute error, each with its count of values."""
    pictures: tuple[tuple[str, bytes], ...] = ()
    """Captions with PNG files: expected, actual and difference."""
    points: tuple[tuple[float, float], ...] = ()
    """Some finite pairs of a golden and an actual value, including those that differ most."""


@dataclass(frozen=True, slots=True)
class Agreement:
    """How many samples, masks, boxes or rows agreed in a comparison, and how many had to."""

    measure: str
    """The name of the metric, such as `top-1`, `cosine` or `IoU`."""
    unit: str
    """What is counted: samples, masks, boxes or rows."""
    agreeing: int
    total: int
    needed: float
    """The fraction of `total` that must agree for the comparison to pass, from 0 to 1."""
    least: float | None = None
    """The lowest cosine or IoU that was measured for any sample, mask or box."""
    threshold: float | None = None
    """The lowest cosine or IoU that counts as agreeing."""

    @property
    def share(self) -> float:
        return self.agreeing / self.total if self.total else 1.0

    @property
    def is_enough(self) -> bool:
        return self.share >= self.needed - 1e-15  # 1 - mismatch may have been rounded up.

    @property
    def reached(self) -> float:
        """The lowest cosine or IoU if there is one, and otherwise the fraction that agreed."""
        return self.share if self.least is None else self.least


@dataclass(frozen=True, slots=True)
class TensorResult:
    name: str
    passed: bool
    max_abs: float | None = None
    max_rel: float | None = None
    mismatched: int = 0
    cause: Cause | None = None
    evidence: Evidence | None = None
    rounding: bool = False
    """The tensor is outside its tolerance, but rounding in its dtype explains the difference."""
    open_order: bool = False
    """The tensor differs only in an order that TensorFlow does not specify."""
    nan_only: bool = False
    """The tensor differs only where one side is NaN and the other is not."""
    agreement: Agreement | None = None
    change: Change | None = None
    run: int | None = None
    """The run that this result is for, counted from 0. None if the fixture has only one run."""
    snr: float | None = None
    """The signal-to-noise ratio in dB, if the tolerance has an `snr` bound."""

    @property
    def has_fault(self) -> bool:
        return not (self.passed or self.rounding or self.open_order)


@dataclass(frozen=True, slots=True)
class Divergence:
    """An op that gives wrong values, raises or is unsupported, although its inputs are right."""

    node: str
    op: str
    attributes: tuple[tuple[str, str], ...] = ()
    dtype: str = ""
    """The dtype of the data that the op works on."""
    status: Status = Status.FAILED
    """Whether the op is wrong (`failed`), raises (`error`) or is `unsupported`."""
    causes: tuple[Cause, ...] = ()
    """What went wrong when the op ran alone."""
    confirmed: bool = True
    """False if the op is only suspected, because the search could not prove that it is at fault."""
    is_first: bool = False
    """Whether this is the op at which the values first go wrong."""
    change: Cause | None = None
    """How the op differs from the one in the golden's graph, if `check` found that it changed."""
    target_tensor: str | None = None
    """The tensor of a target's file in which the error first appears."""


@dataclass(frozen=True, slots=True)
class LayerRow:
    """A tensor of a target's file, compared with the same tensor of the source model.

    Each error is a root mean square, as a fraction of the root mean square of the source's tensor.
    """

    node: str
    """The main node among those that compute `source_tensor` from the layers before it."""
    op: str
    source_tensor: str
    target_tensor: str
    target_op: str
    precision: str
    """How the file stores the tensor, such as `float32` or `int8`."""
    error: float
    """The whole error at this tensor, including what earlier layers passed on."""
    added_error: float
    """The error that remains when the source's ops get the file's own inputs to this layer."""
    explained_error: float
    """The error that the file's precision is expected to add, including a few clipped outliers."""
    fault: Cause | None = None
    """What is wrong with the layer. None if its precision explains the error that it adds."""


def unsupported(op_types: Iterable[str]) -> tuple[Divergence, ...]:
    """Returns a `Divergence` with the status `unsupported` for each of these op types."""
    return tuple(Divergence("", op, status=Status.UNSUPPORTED) for op in op_types)


class ResultKey(NamedTuple):
    """Identifies one result of a command: a fixture's name, and the runtime or target that ran."""

    name: str
    runtime: str | None = None
    target: str | None = None

    def result(self, status: Status, *causes: Cause) -> "Result":
        return Result(self.name, status, causes, runtime=self.runtime, target=self.target)

    def error(self, error: BaseException, place: str = "") -> "Result":
        """Returns an error result. `place` is a manifest line, used if `error` has none."""
        result = self.result(Status.ERROR, Raised.of(error))
        return replace(result, place=getattr(error, "place", place))


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of a command for one fixture, on one runtime or target."""

    name: str
    status: Status
    causes: tuple[Cause, ...] = ()
    """Why the result has its status. Reports show each cause as one or more lines of text."""
    _: KW_ONLY
    runtime: str | None = None
    target: str | None = None
    place: str = ""
    """The line of the manifest that an error refers to, such as `models.yaml:14`."""
    seconds: float = 0.0
    tensors: tuple[TensorResult, ...] = ()
    root_cause: Cause | None = None
    """Why the values changed, if that is known: the model, a library or the CPU."""
    warnings: tuple[Cause, ...] = ()
    repairs: tuple[Cause, ...] = ()
    """The rewrites that the graph needed before TensorFlow could run it."""
    adaptations: tuple[Cause, ...] = ()
    """The casts, transposes and other changes needed to compare the model with the golden."""
    faulty_ops: tuple[Divergence, ...] = ()
    """The ops at fault. One without a `node` is an op type that the runtime itself named."""
    searched_all_ops: bool = False
    """Whether the search went on past the first op at fault."""
    layers: tuple[LayerRow, ...] = ()
    """A target's inner tensors that were paired with the source model's, in the file's order."""
    folded: bool | None = None
    """Whether the runtime's converter made every output a constant, so that no op was tested."""
    ops: tuple[str, ...] = ()
    """The op types of a replayed graph."""
    typed_ops: tuple[tuple[str, str], ...] = ()
    """The graph's pairs of op type and dtype. Empty unless a known-failures file is in use."""
    expected_failure: bool = False
    """Whether the fixture failed in the way that the known-failures file (`--expect`) lists."""
    outside_claims: tuple[str, ...] = ()
    """The ops and dtypes of the fixture that the importer's file does not claim."""
    is_kernel_behaviour: bool = False
    """Whether the suite case tests what the op's documentation leaves open."""
    unexpected_pass: bool = False
    """The fixture passed, although `--expect` lists it as a failure."""

    @property
    def first_faulty_op(self) -> Divergence | None:
        located = [op for op in self.faulty_ops if op.node]
        return next((op for op in located if op.is_first), next(iter(located), None))

    @property
    def unsupported_op_types(self) -> list[str]:
        return sorted({op.op for op in self.faulty_ops if op.status is Status.UNSUPPORTED})

    def find(self, kind: type[_CauseT]) -> _CauseT | None:
        """Returns the first of the result's causes that has the type `kind`, or None."""
        return next((cause for cause in self.causes if isinstance(cause, kind)), None)

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.name, self.runtime, self.target)

    @property
    def has_fault(self) -> bool:
        """Whether a tensor failed for a reason other than rounding or an unspecified order."""
        return any(tensor.has_fault for tensor in self.tensors)

    @property
    def rounding(self) -> bool:
        """Whether some tensors differ from the golden, and rounding explains all of them."""
        return _holds_for_all(tensor.rounding for tensor in self._differing)

    @property
    def open_order(self) -> bool:
        return _holds_for_all(tensor.open_order for tensor in self._differing)

    @property
    def nan_only(self) -> bool:
        return _holds_for_all(tensor.nan_only for tensor in self._differing)

    @property
    def _differing(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if tensor.rounding or not tensor.passed]

    def is_bad(self, strict: bool = False) -> bool:
        """Whether this result makes the command exit with status 1."""
        if self.expected_failure or self.outside_claims:
            return False
        if self.unexpected_pass or self.status in (Status.FAILED, Status.ERROR, Status.UNSUPPORTED):
            return True
        return strict and (self.status is Status.SKIPPED or bool(self.warnings))


def _holds_for_all(facts: Iterable[bool]) -> bool:
    """Like `all`, but false if there are no facts."""
    return set(facts) == {True}


Results = Generator[Result, None, None]
"""A running job, which yields results as they finish. Closing it stops its workers."""
