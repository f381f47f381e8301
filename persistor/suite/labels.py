"""The labels that say what a case of the suite tests: its op, its dtype and its edges.

An *edge* is an edge case that importers often get wrong, such as a negative index or a NaN.
The families choose their dtypes from the named groups below.
"""

import contextlib
import fnmatch
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np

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
    COMPUTED_OPERAND = "computed operand"
    CONSTANT_OPERANDS = "only constant operands"
    PLAIN_VALUE = "operand or attribute of 0 or 1"
    SIZE_OF_ONE = "size of 1"
    WIDE = "sizes of 16 or more"
    SHARED = "shared tensor"
    INNER_OUTPUT = "inner tensor as output"
    LIKE_OPS = "two like ops"
    LAYOUT = "change of layout"
    NEAR_MISS = "near miss of a fusion"
    SECOND_RUN = "second run"
    OTHER_SIZES = "run with other sizes"

    def __init__(self, label: str) -> None:
        self.label = label


LONG_AXIS, HIGH_RANK = 1000, 5
RANDOM_GRAPHS = "Fuzzed"
"""The name that the suite's random graphs have in place of an op's name."""
KERNEL_BEHAVIOUR = "kernel_behaviour"
"""The key that marks, in its recipe, a case whose result the op's documentation does not fix."""

_WRAPPING_CASTS = (
    f"{old}_wraps_to_{new}" for old in INTEGERS for new in INTEGERS if not np.can_cast(old, new)
)
# Each line has globs of ops and globs of their cases. A comment says what the documentation lacks.
_KERNEL_BEHAVIOUR = (
    # Which of two equal scores wins, and on which side of a threshold an equal value falls.
    ("NonMaxSuppression*", "*_equal_scores *_at_threshold *_zero_threshold *_without_area"),
    # How NaN compares: the formulas in the documentation give other results than the kernels.
    ("InTopK* Maximum Minimum Relu Relu6 Sign ClipByValue", "*_not_finite *_open_above"),
    # The remainder of an infinity, or of a division by zero.
    ("*Mod FloorDiv TruncateDiv", "*_not_finite *_by_zero"),
    # What an integer overflow gives, and how wide a sum of integers is.
    ("Add AddV2 Sub Mul Sum Mean", "*_wraps_around *_sum_overflows"),
    ("Cast", " ".join(_WRAPPING_CASTS)),
    # The mean or the extreme of no values, and the value of an item that was never written.
    ("Mean Max Min", "*_empty_axis"),
    ("TensorList* TensorArray*", "*_unset *_are_zero *_with_gaps"),
    # Which way a half rounds.
    ("ResizeNearestNeighbor CropAndResize FakeQuant*", "*_exact_halves* *_half_steps *_at_a_half"),
    # The documentation forbids these operands, but the kernels accept them.
    ("SparseToDense", "*_unsorted"),
    ("Transpose", "*_negative_axes"),
    ("FusedBatchNorm*", "*_training_ignores_moving_statistics"),
    ("Equal NotEqual", "*_incompatible_shapes"),
)


def is_kernel_behaviour(path: str) -> bool:
    """Whether the documentation of the op contradicts the case `OP/CASE`, or leaves it open."""
    op, _, name = path.partition("/")
    return any(fnmatch.fnmatchcase(name, glob) for glob in _kernel_behaviour_of(op))


@functools.cache
def _kernel_behaviour_of(op: str) -> list[str]:
    return [
        glob
        for ops, cases in _KERNEL_BEHAVIOUR
        if any(fnmatch.fnmatchcase(op, op_glob) for op_glob in ops.split())
        for glob in cases.split()
    ]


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
