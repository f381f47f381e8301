"""What `persistor embed` reads: the samples, with the labels and thumbnails that come with them."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.embeddings.image_folders import image_files
from persistor.embeddings.label_files import read_labels
from persistor.embeddings.metadata import Table, as_table
from persistor.embeddings.sprite import looks_like_images
from persistor.errors import FixtureError, InputError, UsageError, did_you_mean, listed
from persistor.files import refuse_missing, shown
from persistor.fixtures.folders import find_fixtures
from persistor.fixtures.stored import load_fixture
from persistor.inputs.data_files import read_array
from persistor.tensors import find_name, shape_text

_LABEL_KEYS = ("labels", "label", "y", "target")


@dataclass(frozen=True)
class Samples:
    data: Path | np.ndarray | Mapping[str, np.ndarray]
    count: int
    table: Table | None = None
    images: np.ndarray | Sequence[Path] | None = None
    files: Sequence[str] = ()


def read_data(path: Path, key: str | None) -> Samples:
    """A folder of images, labelled by subfolder, or the arrays of a .npy or .npz file."""
    if not path.is_dir():
        return _read_arrays(path, key)
    if key is not None:
        raise UsageError(f"--key is for an .npz file, and {shown(path)} is a folder.")
    images = image_files(path)
    files = [image.relative_to(path).as_posix() for image in images]
    table = Table(["file"], [[file] for file in files])
    if any("/" in file for file in files):
        table = Table(["label", "file"], [[file.rpartition("/")[0], file] for file in files])
    return Samples(path, len(files), table, images, files)


def read_stored(folder: Path, tensor: str) -> Samples:
    """A fixture's tensor, with its input as thumbnails where that is a batch of images."""
    refuse_missing(folder, FixtureError)
    if not folder.is_dir() or not any(find_fixtures(folder)):
        raise UsageError(f"{shown(folder)} is not a fixture. If it is a model, add --data.")
    fixture = load_fixture(folder)
    stored = {**fixture.inputs, **fixture.intermediates, **fixture.predictions}
    name = find_name(tensor, stored)
    if name is None:
        raise FixtureError(
            f"{shown(folder)} stores no tensor '{tensor}'.{did_you_mean(tensor, stored)} "
            f"It has: {listed(stored)}."
        )
    values = stored[name]
    if values.ndim == 1:
        raise FixtureError(
            f"'{name}' in {shown(folder)} has shape {shape_text(values.shape)}, and the projector "
            "needs a row of values for each sample. Name another tensor."
        )
    if values.ndim < 2 or len(values) < 2:
        raise FixtureError(
            f"'{name}' in {shown(folder)} has shape {shape_text(values.shape)}, and the projector "
            "needs a row for each of at least 2 samples. Store a larger batch, or run the model "
            "with --data."
        )
    return Samples(values, len(values), images=_only_images(fixture.inputs.values(), len(values)))


def with_labels(
    samples: Samples, path: Path, has_header: bool | None, limit: int | None
) -> Samples:
    """Puts a file's columns before the samples' own. It covers all, or those within `limit`."""
    try:
        table = _read_table(path, samples.count, has_header, samples.files)
    except InputError as error:
        if limit is None or limit >= samples.count:
            raise
        try:
            table = _read_table(path, limit, has_header, samples.files[:limit])
        except InputError:
            raise error from None
    if not samples.files or samples.table is None:
        return replace(samples, table=table)
    own = ["folder", "file"][-len(samples.table.header) :]
    given = table.header if any(table.header) or len(table.header) > 1 else ["label"]
    added = [index for index, name in enumerate(own) if name not in given]
    pairs = zip(table.rows, samples.table.rows, strict=False)
    rows = [[*row, *(extra[index] for index in added)] for row, extra in pairs]
    return replace(samples, table=Table([*given, *(own[index] for index in added)], rows))


def _read_table(path: Path, count: int, has_header: bool | None, files: Sequence[str]) -> Table:
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_labels(path, count, has_header=has_header, files=files)
    labels = read_array(path, input_name=_LABEL_KEYS[0])
    if labels.shape[:1] != (count,):
        raise InputError(
            f"{shown(path)} has shape {shape_text(labels.shape)}, and there are {count:,} samples. "
            "Give one row for each."
        )
    return as_table(labels, None, count)


def _read_arrays(path: Path, key: str | None) -> Samples:
    keys = _keys(path)
    if key is not None and keys and key not in keys:
        raise InputError(
            f"{shown(path)} has no array '{key}'.{did_you_mean(key, keys)} It has: {listed(keys)}."
        )
    by_name = {name: read_array(path, name) for name in keys if key is None and len(keys) > 1}
    arrays = list(by_name.values()) or [read_array(path, key)]
    lengths = {len(array) for array in arrays if array.ndim}
    if len(lengths) != 1:
        remedy = f"Pick one of {listed(keys)} with --key." if lengths else "Save an array."
        raise InputError(f"{shown(path)} has no one number of samples. {remedy}")
    count = lengths.pop()
    labels = _own_labels(path, keys, key, count)
    return Samples(by_name or arrays[0], count, labels, _only_images(arrays, count))


def _own_labels(path: Path, keys: Sequence[str], key: str | None, count: int) -> Table | None:
    # Beside x_test the labels are y_test, and beside test_images they are test_labels.
    fed = (key or "").lower()
    twins = (re.sub("^x", "y", fed), re.sub("images|features|data", "labels", fed))
    others = {name.lower(): name for name in keys if name != key and len(keys) > 1}
    for name in (others[name] for name in (*twins, *_LABEL_KEYS) if name in others):
        try:
            labels = read_array(path, name)
        except InputError as error:
            warnings.warn(f"'{name}' gives no labels: {error}", stacklevel=2)
            continue
        if count and labels.shape in ((count,), (count, 1)):
            return as_table(labels, None, count)
    return None


def _keys(path: Path) -> list[str]:
    """The arrays of an .npz file. What is wrong with any other file is for `read_array` to say."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, OSError):
        return []


def _only_images(arrays: Iterable[np.ndarray], count: int) -> np.ndarray | None:
    found = [array for array in arrays if looks_like_images(array) and len(array) == count]
    return found[0] if len(found) == 1 else None
