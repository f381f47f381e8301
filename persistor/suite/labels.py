"""The labels that say what a case of the suite tests: its op, its dtype and its edges.

An *edge* is an edge case that importers often get wrong, such as a negative index or a NaN.
The families choose their dtypes from the named groups below.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from persistor.errors import FixtureError
from persistor.fixtures.record import read_record

Dtypes = tuple[str, ...]

HALVES = ("float16", "bfloat16")
WIDE_FLOATS = ("float32", "float64")
FLOATS = (*WIDE_FLOATS, *HALVES)
SIGNED = ("int32", "int64", "int16", "int8")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
REAL = (*FLOATS, *INTEGERS, "bool")
COMPLEX = ("complex64", "complex128")
STRING = ("string",)
EVERY = (*REAL, *COMPLEX, *STRING)

FLOAT32 = ("float32",)
FLOAT64 = ("float64",)
INT32 = ("int32",)
INT64 = ("int64",)
COMMON = ("float32", "int32")
WIDE_INTEGERS = ("int32", "int64")
WIDE = (*WIDE_FLOATS, *WIDE_INTEGERS)
# C++ leaves the overflow of int32 and int64 undefined. These wrap around.
WRAPPING = ("int8", "int16", "uint8", "uint32")

OF_CASE = "of the case"
"""Use this as an input's dtype to force the dtype under test, where the op would use another."""


def without(dtypes: Dtypes, *unsupported: str) -> Dtypes:
    """Returns `dtypes` without `unsupported`, the dtypes on which an op's kernel fails."""
    return tuple(dtype for dtype in dtypes if dtype not in unsupported)


class Edge(Enum):
    """An edge case that a suite test can contain. The list comes from bugs in model importers."""

    NEGATIVE_INDEX = "negative index"
    OUT_OF_RANGE = "out of range"
    MASKS = "masks"
    DUPLICATES = "duplicates"
    PADDING = "padding"
    STRIDE = "stride"
    DILATION = "dilation"
    KERNEL_SHAPE = "even or flat kernel"
    ATTRIBUTE = "attribute off its default"
    DEFAULTS_LEFT_OUT = "defaults left out"
    NAN = "NaN"
    INFINITY = "infinity"
    MIXED_SIGNS = "mixed signs"
    ZERO = "zero"
    EMPTY = "empty"
    SCALAR = "scalar"
    LONG = "long"
    HIGH_RANK = "rank 5 or more"
    BROADCAST = "broadcast"
    LARGE = "large values"
    TINY = "tiny values"
    TIES = "repeated values"
    THRESHOLD = "at a half or a threshold"
    CHAIN = "chained ops"
    UNUSED_OUTPUT = "unused output"
    UNKNOWN_SIZE = "unknown dimensions"
    FED_OPERAND = "fed operand"

    def __init__(self, label: str) -> None:
        self.label = label


LONG_AXIS, HIGH_RANK = 1000, 5
KERNEL_BEHAVIOUR = "kernel_behaviour"
"""The key that marks, in its recipe, a case whose result the op's documentation does not fix."""


def edges_that_hold(conditions: Mapping[Edge, object]) -> tuple[Edge, ...]:
    return tuple(edge for edge, holds in conditions.items() if holds)


@dataclass(frozen=True, slots=True)
class Label:
    op: str
    case: str
    dtype: str
    edges: frozenset[str]
    """The `label` of each Edge that the case contains."""
    is_kernel_behaviour: bool = False
    """Whether the op's documentation contradicts the golden, or leaves the result open."""

    @property
    def path(self) -> str:
        return f"{self.op}/{self.case}"


def labels_of(fixtures: Mapping[str, Path]) -> dict[str, Label]:
    """Maps each fixture's name to its Label. It skips fixtures that are not from the op suite."""
    labels = {}
    for name, folder in fixtures.items():
        with contextlib.suppress(FixtureError, OSError):
            record = read_record(folder)
            match record and record.provenance.recipe:
                case {
                    "model": {"suite": str(path), "dtype": str(dtype), "edges": [*edges], **rest}
                }:
                    op, _, case = path.partition("/")
                    is_marked = KERNEL_BEHAVIOUR in rest
                    labels[name] = Label(op, case, dtype, frozenset(map(str, edges)), is_marked)
    return labels
