"""Arrays from .npy and .npz files."""

import contextlib
import zipfile
import zlib
from pathlib import Path

import numpy as np

from persistor.errors import InputError, did_you_mean, listed
from persistor.files import refuse_placeholder_file, shown
from persistor.tensors import refuse_huge, split_name

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def holds_arrays(path: Path) -> bool:
    """Whether a file is NumPy's, by its content or else by its ending."""
    if path.suffix.lower() in (".npy", ".npz") or not path.is_file():
        return True
    with path.open("rb") as file:
        magic = file.read(len(_NPY_MAGIC))
    with contextlib.suppress(zipfile.BadZipFile):
        if magic.startswith(_ZIP_MAGIC):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(".npy") for name in archive.namelist())
    return magic == _NPY_MAGIC


def read_array(path: Path, key: str | None = None, input_name: str = "") -> np.ndarray:
    """A .npy file, mapped rather than read, or an array of an .npz file.

    Without a key that is the file's only array, or else the one named like the input.
    """
    refuse_placeholder_file(path, InputError)
    with path.open("rb") as file:
        magic = file.read(len(_NPY_MAGIC))
    if magic.startswith(b"RIFF") and path.suffix.lower() == ".wav":
        raise InputError(f"{shown(path)} is a WAV file. Give its samples with `audio`.")
    if not magic.startswith((_NPY_MAGIC, _ZIP_MAGIC)):
        raise InputError(f"{shown(path)} is not a .npy or .npz file. Save it with numpy.save.")
    if magic == _NPY_MAGIC and key is not None:
        raise InputError(f"{shown(path)} holds one array, so it has no key '{key}'. Remove `key`.")
    try:
        if magic == _NPY_MAGIC:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            key = _choose_key(path, archive.files, key, input_name)
            with archive.zip.open(f"{key}.npy") as member:
                is_version_1 = np.lib.format.read_magic(member) == (1, 0)
                header = f"read_array_header_{1 if is_version_1 else 2}_0"
                refuse_huge(key, getattr(np.lib.format, header)(member)[0])
            return archive[key]
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{shown(path)} holds pickled objects, which are never loaded. "
                "Save an array of numbers, or text with dtype str."
            ) from error
        raise InputError(
            f"{shown(path)} is truncated or damaged ({error}). Save it again."
        ) from error


def _choose_key(path: Path, keys: list[str], key: str | None, input_name: str) -> str:
    if key is None and len(keys) == 1:
        return keys[0]
    for wanted in (
        [key] if key is not None else [input_name, f"{input_name}:0", split_name(input_name)[0]]
    ):
        if wanted in keys:
            return wanted
    fault = "holds several arrays." if key is None else f"has no array '{key}'."
    hint = did_you_mean(key, keys) if key else ""
    raise InputError(f"{shown(path)} {fault}{hint} Set `key` to one of: {listed(keys)}.")
