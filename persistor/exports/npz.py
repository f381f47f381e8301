"""NumPy's archive, which `np.load` reads without pickle."""

import io
import json
import zipfile

import numpy as np

from persistor.exports.keys import archive_keys
from persistor.fixtures.fixture import Fixture, tolerance_of
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.tensors import STRING, dtype_name, is_bfloat16

_UNIX, _READABLE_FILE = 3, 0o100644 << 16


def npz_bytes(fixture: Fixture) -> bytes:
    arrays, descriptions = {}, {}
    for group in ("inputs", "predictions", "intermediates"):
        tensors = getattr(fixture, group)
        for name, key in archive_keys(tensors).items():
            description = _description(name, tensors[name])
            if group != "inputs":
                description["tolerance"] = tolerance_of(fixture, name).as_keys()
            descriptions[f"{group}/{key}"] = description
            arrays[f"{group}/{key}"] = _storable(tensors[name])
    arrays["metadata"] = np.array(json.dumps(descriptions, sort_keys=True))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = BLANK_SEAL
        for key in sorted(arrays):
            # Dated 1980 and not compressed, so that the bytes depend on no clock and no zlib.
            member = zipfile.ZipInfo(f"{key}.npy")
            member.create_system, member.external_attr = _UNIX, _READABLE_FILE
            with archive.open(member, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, arrays[key], allow_pickle=False)
    return buffer.getvalue()


def _description(name: str, array: np.ndarray) -> dict[str, object]:
    description: dict[str, object] = {"name": name, "dtype": dtype_name(array.dtype)}
    if array.dtype == STRING and any(item.endswith(b"\0") for item in array.flat):
        # NumPy pads fixed-width strings with NUL bytes, and drops them all when it reads one.
        description["lengths"] = [len(item) for item in array.flat]
    return description


def _storable(array: np.ndarray) -> np.ndarray:
    if array.dtype == STRING:
        return np.array(list(array.flat), np.bytes_).reshape(array.shape)
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array
