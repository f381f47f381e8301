"""The `_inputs_and_outputs.h5` file of Deeplearning4j's Keras tests."""

import io
import json
from collections.abc import Mapping

import h5py
import numpy as np

from persistor.exports.keys import archive_keys
from persistor.fixtures.fixture import Fixture, all_outputs
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.tensors import STRING, Arrays, dtype_name, is_bfloat16


def hdf5_bytes(fixture: Fixture) -> bytes:
    inputs, outputs = archive_keys(fixture.inputs), archive_keys(fixture.predictions)
    activations = all_outputs(fixture)
    # The Java reader lists this group's datasets, and does not look into subgroups.
    flat = {name: key.replace("/", "%2F") for name, key in archive_keys(activations).items()}
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver="earliest") as file:
        file.attrs["inputs"] = json.dumps({"inputs": [inputs[n] for n in fixture.inputs]})
        file.attrs["outputs"] = json.dumps({"outputs": [outputs[n] for n in fixture.predictions]})
        file.attrs["seal"] = np.bytes_(BLANK_SEAL)
        _fill(file.create_group("inputs"), fixture.inputs, inputs)
        # The reader wants labels here, and a fixture has none but its predictions.
        _fill(file.create_group("outputs"), fixture.predictions, outputs)
        _fill(file.create_group("predictions"), fixture.predictions, outputs)
        _fill(file.create_group("activations"), activations, flat)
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
    """Whether an HDF5 string, which is UTF-8 and ends at its first NUL byte, can hold it."""
    try:
        return "\0" not in item.decode()
    except UnicodeError:
        return False
