"""Writes a fixture file by file, for the `save_` methods that Deeplearning4j's scripts call.

This is the only code besides `Store` that writes a fixture's files.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persistor.compare import Tolerance
from persistor.errors import FixtureError, InputError, UsageError, did_you_mean
from persistor.files import file_digest, write_atomically
from persistor.fixtures.encodings import TEXT, encode_dtypes, read_dtypes
from persistor.fixtures.layout import (
    DTYPES_FILE,
    RECORD_FILE,
    Role,
    names_for,
    parse_tensor_file,
    stem_for,
    tensor_file,
)
from persistor.fixtures.record import (
    DamagedRecordError,
    TensorRecord,
    encode_record,
    read_record,
)
from persistor.fixtures.store import encode_tensor
from persistor.tensors import DTYPES, STRING, as_array, dtype_name, is_inexact, plain_name

_ENDINGS = ("csv", "shape", "npy", "json")


@dataclass(frozen=True, eq=False)
class _SavedTensor:
    stem: str
    role: Role
    array: np.ndarray


class FileWriter:
    """Adds tensors to a fixture's folder, and updates its `dtypes` file and any fixture.json."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._declared: set[str] = set()
        self._owners: dict[tuple[str, Role], str] = {}

    def save(self, tensors: Mapping[str, ArrayLike], kind: str) -> None:
        """Writes each tensor to `NAME.KIND.csv`. `kind` is a word such as `prediction`."""
        arrays = {name: as_array(values, name) for name, values in tensors.items()}
        if not re.fullmatch(r"[\w-]+", kind):
            raise UsageError(f"name={kind!r} cannot be part of a file's name. Pass one word.")
        if parsed := parse_tensor_file(f"tensor.{kind}.csv"):
            self._save_tensors(arrays, parsed.role)
            return
        for name, array in arrays.items():
            stem = stem_for(name, Role.PREDICTION)
            for file, content in encode_tensor(stem, Role.PREDICTION, array).items():
                write_atomically(self._folder / f"{stem}.{kind}{Path(file).suffix}", content)

    def _save_tensors(self, arrays: Mapping[str, np.ndarray], role: Role) -> None:
        dtypes = read_dtypes(self._folder / DTYPES_FILE)
        tensors = []
        for given, array in arrays.items():
            name = _tensor_name(given, role)
            stem = stem_for(name, role)
            if (owner := self._owners.setdefault((stem, role), name)) != name:
                raise FixtureError(
                    f"the tensors '{given}' and '{owner}' would share the file '{stem}'. Rename "
                    "one."
                )
            # A line without files was declared in advance, perhaps by an earlier script.
            if stem in dtypes and not any(self._files(stem, any_role) for any_role in Role):
                self._declared.add(stem)
            if stem in self._declared and stem in dtypes:
                array = _as_declared(given, array, dtypes[stem])
            elif role is not Role.INPUT or array.dtype != np.float64:
                dtypes[stem] = dtype_name(array.dtype)
            elif not dtypes.get(stem, "").startswith("float"):
                # Scripts pass np.random.rand for a float32 placeholder, and rely on the default.
                dtypes.pop(stem, None)
            tensors.append(_SavedTensor(stem, role, array))
        self._write(tensors, dtypes)

    def declare(self, dtypes: Mapping[str, object]) -> None:
        """Records dtypes by tensor name, and rewrites saved integers and booleans to match them."""
        stems = {stem_for(n, Role.PREDICTION): _declared_dtype(n, d) for n, d in dtypes.items()}
        rewritten = []
        for stem, dtype in stems.items():
            for role in Role:
                path = self._folder / tensor_file(stem, role, "csv")
                if _takes_plain_digits(dtype) and path.is_file():
                    try:
                        rewritten.append(_SavedTensor(stem, role, TEXT.read(path, DTYPES[dtype])))
                    except FixtureError as error:
                        raise _does_not_fit(stem, dtype) from error
        self._declared.update(stems)
        self._write(rewritten, read_dtypes(self._folder / DTYPES_FILE) | stems)

    def _files(self, stem: str, role: Role) -> set[Path]:
        paths = (self._folder / tensor_file(stem, role, ending) for ending in _ENDINGS)
        return {path for path in paths if path.is_file()}

    def _write(self, tensors: Sequence[_SavedTensor], dtypes: Mapping[str, str]) -> None:
        written = {}
        for tensor in tensors:
            files = encode_tensor(tensor.stem, tensor.role, tensor.array)
            for file, content in files.items():
                write_atomically(self._folder / file, content)
            for superseded in self._files(tensor.stem, tensor.role):
                if superseded.relative_to(self._folder).as_posix() not in files:
                    superseded.unlink()
            written[tensor] = list(files)
        write_atomically(self._folder / DTYPES_FILE, encode_dtypes(dtypes))
        self._amend_record(written, dtypes)

    def _amend_record(
        self, written: Mapping[_SavedTensor, list[str]], dtypes: Mapping[str, str]
    ) -> None:
        """Adds the `written` tensors to fixture.json, if the folder has a readable one."""
        try:
            record = read_record(self._folder)
        except DamagedRecordError:
            return
        if record is None:
            return
        tensors = {Path(known.file).with_suffix(""): known for known in record.tensors}
        digests = dict(record.files)
        for tensor, files in written.items():
            key, role = Path(files[0]).with_suffix(""), tensor.role
            old = tensors.get(key)
            name = old.name if old else names_for(tensor.stem, role)[0]
            default = None if role is Role.INPUT else Tolerance()
            tolerance = old.tolerance if old else default
            dtype = dtypes.get(tensor.stem, "float32")
            tensors[key] = TensorRecord(role, name, files[0], dtype, tensor.array.shape, tolerance)
            for ending in _ENDINGS:
                digests.pop(tensor_file(tensor.stem, role, ending), None)
            digests |= {file: file_digest(self._folder / file) for file in files}
        digests[DTYPES_FILE] = file_digest(self._folder / DTYPES_FILE)
        amended = replace(record, tensors=tuple(tensors.values()), files=digests)
        write_atomically(self._folder / RECORD_FILE, encode_record(amended))


def _declared_dtype(tensor: str, kind: Any) -> str:
    """Returns the dtype name for `kind`, which is a string or a NumPy or TensorFlow dtype."""
    word = getattr(kind, "name", kind)
    if isinstance(word, str) and word.removesuffix("_ref") in DTYPES:
        return word.removesuffix("_ref")
    try:
        # To TensorFlow and to Deeplearning4j, "float" is 32 bits.
        name = "float32" if word == "float" else dtype_name(np.dtype(kind))
    except TypeError:
        name = ""
    if name not in DTYPES:
        hint = did_you_mean(str(word), DTYPES) or " Use a NumPy name such as float32, or string."
        raise InputError(f"'{plain_name(tensor)}': '{word}' is not a dtype.{hint}")
    return name


def _tensor_name(name: str, role: Role) -> str:
    """Normalises a tensor's name. For an intermediate, `block____relu.1` becomes `block/relu:1`."""
    if role is Role.INTERMEDIATE:
        name = re.sub(r"\.(\d+)$", r":\1", name).replace("____", "/")
    return plain_name(name)


def _takes_plain_digits(dtype: str) -> bool:
    """Whether `dtype` is an integer or bool. Deeplearning4j misreads those if written as `1.0`."""
    return dtype in DTYPES and DTYPES[dtype] != STRING and not is_inexact(DTYPES[dtype])


def _does_not_fit(name: str, dtype: str) -> InputError:
    return InputError(
        f"the tensor '{name}' is declared {dtype}, but has other values. Cast the array to {dtype}."
    )


def _as_declared(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    if not _takes_plain_digits(dtype):
        return array
    with np.errstate(all="ignore"):
        if array.dtype == STRING or not np.array_equal(cast := array.astype(dtype), array):
            raise _does_not_fit(name, dtype)
    return cast
