"""The names, dtypes and shapes of tensors, as the whole package writes them.

A *plain name* is `x` for the first output of the node `x`, and `x:k` for its output k. Text is held
in object arrays of bytes. This module does not load TensorFlow.
"""

import fnmatch
import math
import reprlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from persistor.errors import InputError

Arrays = Mapping[str, np.ndarray]
Shape = tuple[int | None, ...]

STRING = np.dtype(object)
MAX_VALUES = 2**31 - 1
MAX_RUNS = 100_000

_IMPORT_PREFIXES = ("graph/", "import/")
_NUMPY_DTYPES = {
    "string": STRING,
    **{name: np.dtype(name) for name in ("bool", "complex64", "complex128")},
    **{f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{sign}int{n}": np.dtype(f"{sign}int{n}") for sign in ("", "u") for n in (8, 16, 32, 64)},
}
_PLAIN_DTYPES = frozenset(_NUMPY_DTYPES.values()) - {STRING}


class _Dtypes(Mapping[str, np.dtype]):
    """Maps the name of each dtype that a fixture can store to its NumPy dtype."""

    def __getitem__(self, name: str) -> np.dtype:
        if name != "bfloat16":
            return _NUMPY_DTYPES[name]
        import ml_dtypes  # It is slow to import, so we load it only when it is needed.

        dtype: np.dtype = np.dtype(ml_dtypes.bfloat16)
        return dtype

    def __iter__(self) -> Iterator[str]:
        return iter([*_NUMPY_DTYPES, "bfloat16"])

    def __len__(self) -> int:
        return len(_NUMPY_DTYPES) + 1


DTYPES = _Dtypes()


@dataclass(frozen=True)
class TensorSpec:
    """Describes an input of a model. A `shape` of None means that the rank is unknown."""

    name: str
    dtype: np.dtype
    shape: Shape | None
    has_default: bool = False


def split_name(name: str) -> tuple[str, int]:
    """Splits a tensor name into its node's name and output index: `x:1` gives `("x", 1)`."""
    node, colon, index = name.rpartition(":")
    return (node, int(index)) if colon and index.isascii() and index.isdigit() else (name, 0)


def join_name(node: str, index: int) -> str:
    """Returns the plain name of a node's output: `x` for output 0, and `x:k` for the others."""
    return f"{node}:{index}" if index else node


def plain_name(name: str) -> str:
    return join_name(*split_name(name))


def find_name(name: str, known: Container[str]) -> str | None:
    """Returns the item of `known` that matches `name`, ignoring `:0` and `graph/` if needed."""
    if name in known:
        return name
    plain = plain_name(name)
    spellings = [plain, *(plain.removeprefix(prefix) for prefix in _IMPORT_PREFIXES)]
    return next((spelling for spelling in spellings if spelling in known), None)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Returns the `names` that match the glob `pattern`, with or without `graph/` and `:0`."""
    known = list(names)
    if pattern == "*":
        return known
    for glob in dict.fromkeys([pattern, *(pattern.removeprefix(p) for p in _IMPORT_PREFIXES)]):
        found = [
            name
            for name in known
            if fnmatch.fnmatchcase(name, glob)
            or fnmatch.fnmatchcase("{}:{}".format(*split_name(name)), glob)
        ]
        if found:
            return found
    return []


def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def float_limits(dtype: np.dtype) -> np.finfo:
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    limits: np.finfo = ml_dtypes.finfo(dtype)
    return limits


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def shape_text(shape: Iterable[int | None] | None) -> str:
    if shape is None:
        return "of unknown rank"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def check_tensor_size(name: str, shape: Iterable[int]) -> None:
    """Raises an InputError if a tensor of this shape would have more than `MAX_VALUES` values."""
    count = math.prod(shape)
    if count > MAX_VALUES:
        raise InputError(
            f"the tensor '{name}' would hold {count:,} values, and the limit is {MAX_VALUES:,}. "
            "Use a smaller shape or batch."
        )


def as_array(value: object, name: str = "a tensor") -> np.ndarray:
    """Converts `value` to an array in native byte order. Text becomes UTF-8 `bytes` objects."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(
            f"'{name}' is not a regular array. Give nested lists of equal length, or a NumPy "
            f"array. NumPy says: {error}"
        ) from error
    if array.dtype in _PLAIN_DTYPES:
        return array
    if array.dtype.kind in "OSUT":
        # NumPy's fixed-width strings drop trailing NUL bytes, so we use the original items.
        return _as_bytes(np.asarray(value, dtype=object), name)
    if array.dtype.names and len(array.dtype.names) == 1:
        array = array[array.dtype.names[0]]  # TensorFlow's quantised types wrap an integer.
    if array.dtype.name not in DTYPES:
        raise InputError(
            f"'{name}' has dtype {array.dtype}, which a fixture cannot hold. Convert it to a "
            "standard integer, float, complex, bool or string dtype."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_bytes(items: np.ndarray, name: str) -> np.ndarray:
    encoded = np.empty(items.size, dtype=object)
    for index, item in enumerate(items.ravel()):
        if not isinstance(item, str | bytes):
            raise InputError(
                f"'{name}' is neither all text nor all numbers of one dtype: it starts with "
                f"{reprlib.repr(items.ravel()[:6].tolist())}. Give only text or only numbers."
            )
        encoded[index] = item.encode(errors="surrogateescape") if isinstance(item, str) else item
    return encoded.reshape(items.shape)
