"""The labels that say what a case of the suite tests: its op, its dtype and its edges.

An *edge* is an edge case that importers often get wrong, such as a negative index or a NaN.
The families choose their dtypes from the named groups below.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum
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
"""Gives an operand the case's dtype, where its op would give it another."""


def without(dtypes: Dtypes, *unsupported: str) -> Dtypes:
    """Leaves out the dtypes that a kernel is registered for, but fails on."""
    return tuple(dtype for dtype in dtypes if dtype not in unsupported)


class EdgeClass(StrEnum):
    """The classes that reported importer bugs fall into."""

    INDICES = "indices"
    WINDOWS = "windows"
    ATTRIBUTES = "attributes"
    NOT_FINITE = "not finite"
    SIGNS = "signs"
    SIZES = "sizes"
    TIES = "ties"
    GRAPHS = "graphs"


class Edge(Enum):
    """An edge case that a case of the suite can contain, with its label and its class."""

    NEGATIVE_INDEX = "negative index", EdgeClass.INDICES
    OUT_OF_RANGE = "out of range", EdgeClass.INDICES
    MASKS = "masks", EdgeClass.INDICES
    DUPLICATES = "duplicates", EdgeClass.INDICES
    PADDING = "padding", EdgeClass.WINDOWS
    STRIDE = "stride", EdgeClass.WINDOWS
    DILATION = "dilation", EdgeClass.WINDOWS
    KERNEL_SHAPE = "even or flat kernel", EdgeClass.WINDOWS
    ATTRIBUTE = "attribute off its default", EdgeClass.ATTRIBUTES
    DEFAULTS_LEFT_OUT = "defaults left out", EdgeClass.ATTRIBUTES
    NAN = "NaN", EdgeClass.NOT_FINITE
    INFINITY = "infinity", EdgeClass.NOT_FINITE
    MIXED_SIGNS = "mixed signs", EdgeClass.SIGNS
    ZERO = "zero", EdgeClass.SIGNS
    EMPTY = "empty", EdgeClass.SIZES
    SCALAR = "scalar", EdgeClass.SIZES
    LONG = "long", EdgeClass.SIZES
    HIGH_RANK = "rank 5 or more", EdgeClass.SIZES
    BROADCAST = "broadcast", EdgeClass.SIZES
    LARGE = "large values", EdgeClass.SIZES
    TINY = "tiny values", EdgeClass.SIZES
    TIES = "repeated values", EdgeClass.TIES
    THRESHOLD = "at a half or a threshold", EdgeClass.TIES
    CHAIN = "chained ops", EdgeClass.GRAPHS
    UNUSED_OUTPUT = "unused output", EdgeClass.GRAPHS
    UNKNOWN_SIZE = "unknown dimensions", EdgeClass.GRAPHS
    FED_OPERAND = "fed operand", EdgeClass.GRAPHS

    def __init__(self, label: str, edge_class: EdgeClass) -> None:
        self.label = label
        self.edge_class = edge_class


@dataclass(frozen=True, slots=True)
class Label:
    """What one case tests."""

    op: str
    case: str
    dtype: str
    edges: frozenset[str]
    """The `label` of each Edge that the case contains."""

    @property
    def path(self) -> str:
        return f"{self.op}/{self.case}"


def labels_of(fixtures: Mapping[str, Path]) -> dict[str, Label]:
    """Returns the labels of the suite's fixtures, read from their records, by fixture name."""
    labels = {}
    for name, folder in fixtures.items():
        with contextlib.suppress(FixtureError, OSError):
            record = read_record(folder)
            match record and record.provenance.recipe:
                case {"model": {"suite": str(path), "dtype": str(dtype), "edges": list(edges)}}:
                    op, _, case = path.partition("/")
                    labels[name] = Label(op, case, dtype, frozenset(map(str, edges)))
    return labels
