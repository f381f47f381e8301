"""Facts about goldens for a `Result`. `reports.sentences.goldens` puts them into words."""

from dataclasses import dataclass
from enum import Enum, auto

from persistor.compare import Tolerance
from persistor.fixtures.causes import EnvironmentChange, FileDamage
from persistor.results import Agreement, Cause, Change, TensorResult


class Freshness(Enum):
    """Whether a stored golden is up to date with its manifest entry and the entry's files."""

    MISSING = auto()
    FOREIGN = auto()
    """The folder holds files, but no record."""
    STALE = auto()
    UNVERIFIED = auto()
    """An earlier release wrote the record, and did not hash every file that the model reads."""
    EARLIER_RELEASE = auto()
    """An earlier release stored one run, and nothing behind the outputs."""
    OTHER_TOLERANCE = auto()
    CURRENT = auto()


@dataclass(frozen=True)
class Changes(Cause):
    """What differs between how a golden was made then and how it is made now."""

    entry_keys: tuple[str, ...] = ()
    model_files: tuple[str, ...] = ()
    input_files: tuple[str, ...] = ()
    has_no_entry: bool = False
    """True if the old golden was made from Python, so that it has no manifest entry."""
    damage: tuple[FileDamage, ...] = ()
    record_error: str = ""
    """Why the old record cannot be read."""
    touched: tuple[str, ...] = ()
    """The outputs that the graph now computes with other ops or weights."""
    untouched: tuple[str, ...] = ()
    environment: tuple[EnvironmentChange, ...] = ()

    @property
    def is_stale(self) -> bool:
        files = self.model_files or self.input_files or self.damage or self.record_error
        return bool(self.entry_keys or self.has_no_entry or files)

    def __bool__(self) -> bool:
        return self.is_stale or bool(self.touched or self.environment)


@dataclass(frozen=True)
class State(Cause):
    freshness: Freshness
    changes: Changes


@dataclass(frozen=True)
class Drift(Cause):
    """Values moved, and no change that the user made explains it."""

    changes: Changes


@dataclass(frozen=True)
class Recomputed(Cause):
    """A stale golden was made again. `moved` lists the outputs whose values changed."""

    changes: Changes
    moved: tuple[str, ...]


@dataclass(frozen=True)
class StillWithinTolerance(Cause):
    """The model changed, and it still matches its golden."""

    changes: Changes


@dataclass(frozen=True)
class RecordRewritten(Cause):
    """Only fixture.json was rewritten. The stored tensors did not change."""

    was_from_earlier_release: bool = False
    has_new_tolerance: bool = False
    has_new_hashes: bool = False
    lost_private_text: bool = False


@dataclass(frozen=True)
class Strengthened(Cause):
    """A golden of an earlier release got more runs, or the tensors behind its outputs."""

    runs: int
    behind: tuple[str, ...]


@dataclass(frozen=True)
class RunsChanged(Cause):
    """Two versions of a golden differ in their number of runs, or in their default ranges."""

    old: int
    new: int
    compared: int
    """How many runs, from the first on, could be compared."""


@dataclass(frozen=True)
class FirstChangedRun(Cause):
    run: int
    runs: int
    range: str
    """The name of the run's default range. It is empty if the entry gives the inputs."""


@dataclass(frozen=True)
class FeedsAnEnd(Cause):
    """The failed `tensor` is no output. It feeds an op of type `op` that leads to `output`."""

    tensor: str
    output: str
    op: str


class Note(Enum):
    ACCEPTED = auto()
    NEEDS_ACCEPT = auto()
    PRUNED = auto()
    NOT_PRUNED = auto()
    REPLACED_FOREIGN_FILES = auto()
    STORED_BEFORE_INTERRUPT = auto()
    SAME_VALUES = auto()
    RECORD_REMOVED = auto()


@dataclass(frozen=True)
class Noted(Cause):
    note: Note


@dataclass(frozen=True)
class StoredText(Cause):
    """A note, repair or warning, in the words that fixture.json stores."""

    text: str


@dataclass(frozen=True)
class Stale(Cause):
    changes: Changes


@dataclass(frozen=True)
class MayBeStale(Cause):
    """The golden may be stale: some of its source files are missing, so they were not checked."""

    error: str


@dataclass(frozen=True)
class DependsOnNoInput(Cause):
    output: str


@dataclass(frozen=True)
class SeededRandomOutput(Cause):
    output: str
    ops: tuple[tuple[str, str], ...]
    """The name and the type of each random op."""


@dataclass(frozen=True)
class NamesDifferOnlyInCase(Cause):
    names: tuple[str, ...]


@dataclass(frozen=True)
class TooLargeToDiagnose(Cause):
    weight_bytes: int


@dataclass(frozen=True)
class GoldenCreated(Cause):
    folder: str


@dataclass(frozen=True)
class OnlyOneSide(Cause):
    """A fixture exists on only one side of a comparison."""

    is_new: bool
    revision: str | None = None


@dataclass(frozen=True)
class Unreadable(Cause):
    error: str


@dataclass(frozen=True)
class TensorChange(Cause):
    change: Change
    agreement: Agreement | None = None
    failure: Cause | None = None
    """Why the tensor's comparison failed. None if it passed."""
    types: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """If the dtype or shape changed: ((old dtype, old shape), (new dtype, new shape))."""
    differing: int = 0
    total: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    is_finite: bool = True
    run: int | None = None
    """The run that these figures are from, if the golden has several."""


@dataclass(frozen=True)
class TensorsChanged(Cause):
    tensors: tuple[tuple[str, TensorChange], ...]


@dataclass(frozen=True)
class ToleranceChanged(Cause):
    tensors: tuple[str, ...]
    old: Tolerance
    new: Tolerance
    is_weaker: bool
    """Whether the new tolerance may pass values that the old one would fail."""


@dataclass(frozen=True)
class WeakOutputsAllowed(Cause):
    """These patterns were added to the key `allow_weak` of the manifest entry."""

    globs: tuple[str, ...]


@dataclass(frozen=True)
class InputsDiffer(Cause):
    tensors: tuple[TensorResult, ...]


@dataclass(frozen=True)
class NotInGolden(Cause):
    """The new version of the golden has this tensor, and the old version does not."""
