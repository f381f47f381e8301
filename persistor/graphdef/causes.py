"""What an analysis of a graph can report in a result. This module does not load TensorFlow."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from persistor.results import Cause

NarrowOps = tuple[tuple[str, str], ...]
"""The op types that have no float64 kernel, each with the dtype that it ran in."""


@dataclass(frozen=True)
class ReadsFiles(Cause):
    """An op reads files at paths that are written in the graph."""

    op: str
    paths: tuple[str, ...]
    is_computed: bool = False
    """If True, the graph builds its paths as it runs, and `paths` may hold only pieces of them."""


@dataclass(frozen=True)
class NarrowIds(Cause):
    """The ids in an input select only a few rows of the table that they index."""

    input: str
    rows_used: int
    low: int
    high: int
    """The table has a row for each id from `low` up to, but not including, `high`."""


class Instability(Enum):
    """Why an op may not repeat the values that were stored for it."""

    UNINITIALISED = auto()
    UNSEEDED = auto()
    UNSORTED = auto()
    SEEDED = auto()


@dataclass(frozen=True)
class UnrepeatableOp(Cause):
    """The outputs depend on an op that may not repeat the values that were stored."""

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
    """Rounding does not explain a difference, but some ops of the reference were not float64."""

    narrow_ops: NarrowOps


@dataclass(frozen=True)
class TooLargeForFloat64(Cause):
    """Rounding was not checked, because the graph is over a limit."""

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
