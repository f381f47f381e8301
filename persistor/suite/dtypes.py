"""Groups of dtypes, by name."""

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
