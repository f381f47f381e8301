"""The npz and hdf5 exports, read back with NumPy and h5py alone."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

from persistor.compare import Tolerance
from tests.stored_fixtures import store

FILES = {"npz": "out/a.npz", "hdf5": "out/a_inputs_and_outputs.h5"}
NUMBERS = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
each_format = pytest.mark.parametrize("layout", FILES)


def export(persistor, layout, *options, folder="golden"):
    return persistor("export", folder, "--format", layout, "-o", "out", *options)


def read(layout, key):
    if layout == "npz":
        with np.load(FILES[layout], allow_pickle=False) as archive:
            return archive[key]
    with h5py.File(FILES[layout]) as file:
        return file[key][...]


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False])
    if "int" in dtype:
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    info = np.finfo(dtype)
    values = np.array([info.max, info.smallest_subnormal, -0.0, 1 / 3, np.nan, -np.inf], dtype)
    if "complex" in dtype:
        values.imag = values.real[::-1]
    return values


@each_format
def test_every_number_keeps_its_bits_dtype_and_shape(persistor, layout):
    arrays = {dtype: extremes(dtype).reshape(2, -1) for dtype in NUMBERS}
    arrays |= {"scalar": np.array(7, np.int16), "empty": np.zeros((0, 3), np.float32)}
    store("golden/a", inputs=arrays, predictions=arrays)
    assert export(persistor, layout).status == 0
    for name, array in arrays.items():
        for group in ("inputs", "predictions"):
            found = read(layout, f"{group}/{name}")
            assert (found.dtype, found.shape) == (array.dtype, array.shape)
            assert found.tobytes() == array.tobytes()


@each_format
def test_bfloat16_travels_as_the_float32_of_the_same_value(persistor, layout):
    every = np.arange(2**16, dtype=np.uint32) << 16
    every = every[~np.isnan(every.view(np.float32))].view(np.float32)
    store("golden/a", predictions={"y": every.astype(ml_dtypes.bfloat16)})
    export(persistor, layout)
    assert read(layout, "predictions/y").tobytes() == every.tobytes()


STRINGS = {
    "text": [["é", ""], ["two\nlines", " x "]],
    "raw": [b"\xff\0a", b"ends\0\0", b"", b"\0"],
    "alike": [[b"\0a", b"\0b"]],
    "scalar": "one",
    "raw_scalar": b"\xfe\0",
    "none": np.empty((0, 2), object),
}


def as_bytes(strings):
    flat = np.array(strings, object).flat
    return [item.encode() if isinstance(item, str) else item for item in flat]


def test_npz_keeps_every_byte_of_a_string(persistor):
    store("golden/a", predictions=STRINGS)
    export(persistor, "npz")
    metadata = json.loads(read("npz", "metadata").item())
    for name, strings in STRINGS.items():
        found = read("npz", f"predictions/{name}")
        lengths = metadata[f"predictions/{name}"].get("lengths", [0] * found.size)
        items = [item.ljust(n, b"\0") for item, n in zip(found.flat, lengths, strict=True)]
        assert (found.shape, items) == (np.shape(strings), as_bytes(strings))


def test_hdf5_keeps_every_byte_of_a_string(persistor):
    store("golden/a", predictions=STRINGS)
    assert export(persistor, "hdf5").status == 0
    with h5py.File(FILES["hdf5"]) as file:
        assert file["predictions/text"].asstr()[0, 0] == "é"
        for name, strings in STRINGS.items():
            dataset = file["predictions"][name]
            items = [bytes(dataset[index]) for index in np.ndindex(dataset.shape)]
            assert (dataset.shape, items) == (np.shape(strings), as_bytes(strings))


def test_npz_describes_each_tensor(persistor):
    y = np.ones(1, ml_dtypes.bfloat16)
    tolerances = {"net/y:1": Tolerance(atol=0.5)}
    store("golden/a", predictions={"net/y:1": y}, intermediates={"h": [2]}, tolerances=tolerances)
    export(persistor, "npz")
    assert read("npz", "intermediates/h").tolist() == [2]
    assert json.loads(read("npz", "metadata").item())["predictions/net/y:1"] == {
        "name": "net/y:1",
        "dtype": "bfloat16",
        "tolerance": {"rtol": 1e-4, "atol": 0.5, "mismatch": 0.0, "compare": "values"},
    }


@each_format
def test_names_that_clash_as_paths_stay_apart_and_inside(persistor, layout):
    keys = {"a": "a", "a/b": "a%2Fb", "a%2Fb": "a%252Fb", "c/d": "c/d", "../é": "%2E%2E%2Fé"}
    store("golden/a", predictions={name: [n] for n, name in enumerate(keys)})
    assert export(persistor, layout).status == 0
    assert [read(layout, f"predictions/{key}").item() for key in keys.values()] == [0, 1, 2, 3, 4]


def test_hdf5_lists_names_in_order_and_keeps_activations_flat(persistor):
    store(
        "golden/a",
        inputs={"z": [1], "a": [2]},
        predictions={"net/y": [3]},
        intermediates={"net/h": [4]},
    )
    export(persistor, "hdf5")
    with h5py.File(FILES["hdf5"]) as file:
        assert file.attrs["inputs"] == '{"inputs": ["z", "a"]}'
        assert file.attrs["outputs"] == '{"outputs": ["net/y"]}'
        assert {name: d[0] for name, d in file["activations"].items()} == {
            "net%2Fh": 4,
            "net%2Fy": 3,
        }


def test_hdf5_is_laid_out_as_a_published_recording(persistor, published):
    with h5py.File(published / "keras/examples/activations/ELU_0_inputs_and_outputs.h5") as sample:
        parts = {group: {n: d[...] for n, d in sample[group].items()} for group in sample}
        attributes = dict(sample.attrs)
    store(
        "golden/a",
        inputs=parts["inputs"],
        predictions=parts["predictions"],
        intermediates={"dense": parts["activations"]["dense"]},
    )
    export(persistor, "hdf5")
    with h5py.File(FILES["hdf5"]) as file:
        assert {key: file.attrs[key] for key in attributes} == attributes
        assert {group: list(file[group]) for group in file} == {
            g: list(p) for g, p in parts.items()
        }
        for group in ("inputs", "predictions", "activations"):
            for name, values in parts[group].items():
                np.testing.assert_array_equal(file[group][name], values, strict=True)


@each_format
def test_another_process_writes_the_same_bytes_without_tensorflow(persistor, layout):
    store("golden/a", inputs={"x": [1.5], "w": ["text"]}, predictions=STRINGS)
    export(persistor, layout)
    script = (
        "import sys; from persistor.cli import main; "
        f"main(['export', 'golden', '--format', '{layout}', '-o', 'again']); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    first = Path(FILES[layout])
    assert first.read_bytes() == Path("again", first.name).read_bytes()
    if layout == "npz":
        with zipfile.ZipFile(first) as archive:
            assert {member.date_time[0] for member in archive.infolist()} == {1980}


@each_format
def test_an_earlier_export_is_kept_or_updated(persistor, layout):
    statuses = []
    for value in (1, 1, 2):
        store("golden/a", predictions={"y": [value]})
        statuses.append(export(persistor, layout).results[0]["status"])
    assert statuses == ["created", "unchanged", "updated"]
    assert read(layout, "predictions/y").tolist() == [2]


@each_format
@pytest.mark.parametrize("is_edited_export", [False, True])
def test_a_users_file_is_replaced_only_on_request(persistor, layout, is_edited_export):
    store("golden/a", predictions={"y": [1]})
    export(persistor, layout)
    path = Path(FILES[layout])
    mine = path.read_bytes() * is_edited_export + b"mine"
    path.write_bytes(mine)
    refused = export(persistor, layout)
    assert (refused.status, path.read_bytes()) == (1, mine)
    assert "--overwrite" in refused.results[0]["message"]
    assert export(persistor, layout, "--overwrite").status == 0
    assert read(layout, "predictions/y").tolist() == [1]


def test_a_damaged_fixture_is_left_out_and_stops_no_other(persistor):
    for name in ("a", "deep/b"):
        store(f"golden/{name}", predictions={"y": [1]})
    Path("golden/a/y.prediction.csv").write_text("2\n")
    outcome = export(persistor, "npz")
    assert [result["status"] for result in outcome.results] == ["error", "created"]
    assert "y.prediction.csv was changed" in outcome.results[0]["message"]
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [Path("out/deep/b.npz")]


def test_a_single_fixture_is_named_for_its_folder(persistor):
    store("golden/a", predictions={"y": [1]})
    export(persistor, "npz", folder="golden/a")
    assert read("npz", "predictions/y").tolist() == [1]


@pytest.mark.parametrize(
    ("layout", "out", "fault"),
    [
        ("npz", "golden/a/dtypes", "is a file"),
        ("npz", "golden/a/out", "is inside the fixture"),
        ("onnx", "golden", "holds a fixture that is being exported"),
    ],
)
def test_an_unfit_destination_is_a_wrong_call(persistor, layout, out, fault):
    for name in ("a", "longer"):
        store(f"golden/{name}", predictions={"y": [1]})
    outcome = persistor("export", "golden", "--format", layout, "-o", out)
    assert (outcome.status, fault in outcome.err) == (2, True)


def test_an_empty_folder_fails(persistor):
    Path("golden").mkdir()
    assert export(persistor, "npz").status == 1


@pytest.mark.parametrize("option", ["--rtol=1", "--no-lift", "--dynamic", "--prepared"])
def test_an_option_that_the_format_would_ignore_is_a_wrong_call(persistor, option):
    store("golden/a", predictions={"y": [1]})
    outcome = export(persistor, "npz", option)
    assert (outcome.status, "cannot be used here" in outcome.err) == (2, True)
