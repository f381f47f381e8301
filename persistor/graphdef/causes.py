"""What an analysis of a graph can report in a result. This module does not load TensorFlow."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from persistor.results import Cause

NarrowOps = tuple[tuple[str, str], ...]
"""The op types that have no float64 kernel, each with the dtype that it ran in."""


@dataclass(frozen=True)
class ReadsFiles(Cause):
    """Warns that an op reads files whose paths are constants in the graph."""

    op: str
    paths: tuple[str, ...]
    is_computed: bool = False
    """If True, the graph builds its paths as it runs, and `paths` may hold only pieces of them."""


@dataclass(frozen=True)
class NarrowIds(Cause):
    """Warns that the ids in an input select only a few rows of a table, such as an embedding."""

    input: str
    rows_used: int
    low: int
    high: int
    """The end of the valid ids: the table has a row for each id in `range(low, high)`."""


class Instability(Enum):
    """The reason why an op may compute different values from one run to the next."""

    UNINITIALISED = auto()
    UNSEEDED = auto()
    UNSORTED = auto()
    SEEDED = auto()


@dataclass(frozen=True)
class UnrepeatableOp(Cause):
    """The outputs depend on an op, such as a random op, whose values may differ between runs."""

    node: str
    op: str
    instability: Instability


@dataclass(frozen=True)
class Rounding(Cause):
    """A comparison with the graph in float64 shows that rounding explains every difference."""

    narrow_ops: NarrowOps
    is_allowed: bool


@dataclass(frozen=True)
class BeyondRounding(Cause):
    """A difference is too large for rounding, but the check could not run every op in float64."""

    narrow_ops: NarrowOps


@dataclass(frozen=True)
class TooLargeForFloat64(Cause):
    """Rounding was not checked, because the graph has more than `limit` bytes or values."""

    limit: int
    unit: Literal["bytes", "values"]


@dataclass(frozen=True)
class Float64Failed(Cause):
    """Rounding was not checked, because TensorFlow cannot run the graph in float64."""

    error: str


class RepairKind(Enum):
    COLOCATION = auto()
    OUTPUT_SHAPES = auto()
    KERNEL_LABELS = auto()
    REFERENCE_OPS = auto()
    RESOURCE_OPS = auto()
    REMOVED_OPS = auto()
    DEVICE_PINS = auto()
    DILATIONS = auto()
    CHANNELS_FIRST = auto()
    UNNEEDED_NODES = auto()


@dataclass(frozen=True)
class AppliedRepair(Cause):
    """A copy of the graph was rewritten so that TensorFlow could run it."""

    kind: RepairKind
    ops: tuple[str, ...] = ()
    """The op types that were rewritten. It is empty for a repair that changes no op."""
