"""The exports that put a fixture's arrays into one file: npz and HDF5."""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from urllib.parse import quote

import h5py
import numpy as np

from persistor.exports import portable_tolerance
from persistor.fixtures.encodings import RunShapes, join_runs
from persistor.fixtures.fixture import FixtureData, all_outputs, arrays_of, tolerance_of
from persistor.fixtures.layout import Role
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.tensors import STRING, Arrays, dtype_name, is_bfloat16

_UNSAFE = re.compile(r"[\x00-\x1f\x7f%\\\ud800-\udfff]")
_UNIX, _READABLE_FILE = 3, 0o100644 << 16


def npz_bytes(fixture: FixtureData) -> bytes:
    """Returns the fixture's arrays as an .npz file that `np.load` reads without pickle."""
    arrays, descriptions = {}, {}

    def add(key: str, role: Role, name: str, values: np.ndarray) -> dict[str, object]:
        arrays[key], descriptions[key] = _storable(values), _description(name, values)
        if role is not Role.INPUT:
            tolerance = portable_tolerance(tolerance_of(fixture, name), [values])
            descriptions[key]["tolerance"] = tolerance.as_keys()
        return descriptions[key]

    for role in Role:
        tensors = arrays_of(fixture, role)
        for name, key in _archive_keys(tensors).items():
            add(f"{role}s/{key}", role, name, tensors[name])
            if fixture.later_runs:
                values, shapes = _later_values(fixture, role, name)
                description = add(f"later_runs/{role}s/{key}", role, name, values)
                description |= {"shapes": shapes} if shapes else {}
    arrays["metadata"] = np.array(json.dumps(descriptions, sort_keys=True))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = BLANK_SEAL
        for key in sorted(arrays):
            # The date is 1980 and there is no compression, so the bytes are the same every time.
            member = zipfile.ZipInfo(f"{key}.npy")
            member.create_system, member.external_attr = _UNIX, _READABLE_FILE
            with archive.open(member, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, arrays[key], allow_pickle=False)
    return buffer.getvalue()


def _later_values(
    fixture: FixtureData, role: Role, name: str
) -> tuple[np.ndarray, RunShapes | None]:
    later = [arrays_of(run, role).get(name) for run in fixture.later_runs]
    return join_runs(name, arrays_of(fixture, role)[name], later)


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


def hdf5_bytes(fixture: FixtureData) -> bytes:
    """Returns the bytes of the `_inputs_and_outputs.h5` file for Deeplearning4j's Keras tests."""
    inputs, outputs = _archive_keys(fixture.inputs), _archive_keys(fixture.predictions)
    activations = all_outputs(fixture)
    # The Java reader lists this group's datasets, and does not look into subgroups.
    flat = {name: key.replace("/", "%2F") for name, key in _archive_keys(activations).items()}
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver="earliest") as file:
        file.attrs["inputs"] = json.dumps({"inputs": [inputs[n] for n in fixture.inputs]})
        file.attrs["outputs"] = json.dumps({"outputs": [outputs[n] for n in fixture.predictions]})
        file.attrs["seal"] = np.bytes_(BLANK_SEAL)
        _fill(file.create_group("inputs"), fixture.inputs, inputs)
        # The Java reader expects labels here. A fixture has none, so the predictions stand in.
        _fill(file.create_group("outputs"), fixture.predictions, outputs)
        _fill(file.create_group("predictions"), fixture.predictions, outputs)
        _fill(file.create_group("activations"), activations, flat)
        if fixture.later_runs:
            for role, keys in ((Role.INPUT, inputs), (Role.PREDICTION, outputs)):
                later = {name: _later_values(fixture, role, name) for name in keys}
                group = file.create_group(f"later_runs/{role}s")
                _fill(group, {name: values for name, (values, _) in later.items()}, keys)
                for name in (name for name in keys if later[name][1]):
                    group[keys[name]].attrs["shapes"] = json.dumps(later[name][1])
    return buffer.getvalue()


def _fill(group: h5py.Group, arrays: Arrays, keys: Mapping[str, str]) -> None:
    for name, key in keys.items():
        array = arrays[name]
        if array.dtype == STRING:
            dataset = _strings(group, key, array)
        else:
            values = array.astype(np.float32) if is_bfloat16(array.dtype) else array
            dataset = group.create_dataset(key, data=values, track_times=False)
        dataset.attrs["dtype"] = dtype_name(array.dtype)


def _strings(group: h5py.Group, key: str, array: np.ndarray) -> h5py.Dataset:
    if all(map(_is_text, array.flat)):
        return group.create_dataset(key, data=array, dtype=h5py.string_dtype(), track_times=False)
    dataset = group.create_dataset(key, array.shape, h5py.vlen_dtype(np.uint8), track_times=False)
    for index, item in np.ndenumerate(array):
        dataset[index] = np.frombuffer(item, np.uint8)
    return dataset


def _is_text(item: bytes) -> bool:
    """Whether `item` is UTF-8 without NUL bytes, and so can be stored as an HDF5 string."""
    try:
        return "\0" not in item.decode()
    except UnicodeError:
        return False


def _archive_keys(names: Iterable[str]) -> dict[str, str]:
    """Maps each tensor name to a path in the archive, percent-encoded if invalid or clashing."""
    known = set(names)
    return {name: _key(name, known) for name in sorted(known)}


def _key(name: str, names: set[str]) -> str:
    parts = name.split("/")
    key = _UNSAFE.sub(lambda unsafe: quote(unsafe[0], safe="", errors="surrogatepass"), name)
    lies_in_a_tensor = any("/".join(parts[:end]) in names for end in range(1, len(parts)))
    if lies_in_a_tensor or not {"", ".", ".."}.isdisjoint(parts):
        return key.replace("/", "%2F").replace(".", "%2E") or "%"
    return key
