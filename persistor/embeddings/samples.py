"""Reads the samples to embed, with their labels and thumbnails, from files or a fixture."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.embeddings.label_files import read_labels
from persistor.embeddings.logdir import CONFIG_FILE, FILES_FOLDER, LabelTable
from persistor.embeddings.saving import as_table
from persistor.embeddings.sprites import looks_like_images
from persistor.errors import FixtureError, InputError, UsageError, did_you_mean, listed
from persistor.files import check_exists, shown
from persistor.fixtures.layout import find_fixtures
from persistor.fixtures.stored import read_fixture
from persistor.inputs.data_files import array_names, read_array
from persistor.tensors import find_name, shape_text

_LABEL_KEYS = ("labels", "label", "y", "target")

_ENDINGS = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".tga", ".heic"}
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(frozen=True)
class SampleSet:
    """Samples with their labels and thumbnails. `files` are the pictures' relative paths."""

    data: Path | np.ndarray | Mapping[str, np.ndarray]
    count: int
    table: LabelTable | None = None
    images: np.ndarray | Sequence[Path] | None = None
    files: Sequence[str] = ()


def read_data(path: Path, key: str | None) -> SampleSet:
    """Reads a folder of images, labelled by subfolder, or the arrays of a .npy or .npz file."""
    if not path.is_dir():
        return _read_arrays(path, key)
    if key is not None:
        raise UsageError(f"--key is for an .npz file, and {shown(path)} is a folder.")
    images = image_files(path)
    files = [image.relative_to(path).as_posix() for image in images]
    table = LabelTable(["file"], [[file] for file in files])
    if any("/" in file for file in files):
        table = LabelTable(["label", "file"], [[file.rpartition("/")[0], file] for file in files])
    return SampleSet(path, len(files), table, images, files)


def read_stored(folder: Path, tensor: str) -> SampleSet:
    """Reads a stored tensor of a fixture. If an input is a batch of images, they are thumbnails."""
    check_exists(folder, FixtureError)
    if not folder.is_dir() or not any(find_fixtures(folder)):
        raise UsageError(f"{shown(folder)} is not a fixture. If it is a model, add --data.")
    fixture = read_fixture(folder)
    stored = {**fixture.inputs, **fixture.intermediates, **fixture.predictions}
    name = find_name(tensor, stored)
    if name is None:
        raise FixtureError(
            f"{shown(folder)} stores no tensor '{tensor}'.{did_you_mean(tensor, stored)} "
            f"It has: {listed(stored)}."
        )
    values = stored[name]
    if values.ndim < 2 or len(values) < 2:
        remedy = "Store a larger batch, or run the model with --data."
        raise FixtureError(
            f"'{name}' in {shown(folder)} has shape {shape_text(values.shape)}, and the projector "
            "needs a row of values for each of at least 2 samples. "
            f"{'Name another tensor.' if values.ndim == 1 else remedy}"
        )
    return SampleSet(values, len(values), images=_only_images(fixture.inputs.values(), len(values)))


def with_labels(
    samples: SampleSet, path: Path, has_header: bool | None, limit: int | None
) -> SampleSet:
    """Returns `samples` with the labels in `path`, which may cover only the first `limit`."""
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
    return replace(samples, table=LabelTable([*given, *(own[index] for index in added)], rows))


def _read_table(
    path: Path, count: int, has_header: bool | None, files: Sequence[str]
) -> LabelTable:
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_labels(path, count, has_header=has_header, files=files)
    labels = read_array(path, input_name=_LABEL_KEYS[0])
    if labels.shape[:1] != (count,):
        raise InputError(
            f"{shown(path)} has shape {shape_text(labels.shape)}, and there are {count:,} samples. "
            "Give one row for each sample."
        )
    return as_table(labels, None, count)


def _read_arrays(path: Path, key: str | None) -> SampleSet:
    keys = array_names(path)
    if key is not None and keys and key not in keys:
        raise InputError(
            f"{shown(path)} has no array '{key}'.{did_you_mean(key, keys)} It has: {listed(keys)}."
        )
    by_name = {name: read_array(path, name) for name in keys if key is None and len(keys) > 1}
    arrays = list(by_name.values()) or [read_array(path, key)]
    lengths = {len(array) for array in arrays if array.ndim}
    if len(lengths) != 1:
        remedy = (
            f"Pick one of {listed(keys)} with --key." if lengths else "Save one row per sample."
        )
        raise InputError(
            f"{shown(path)} does not have the same number of rows in each array. {remedy}"
        )
    count = lengths.pop()
    labels = _own_labels(path, keys, key, count)
    return SampleSet(by_name or arrays[0], count, labels, _only_images(arrays, count))


def _own_labels(path: Path, keys: Sequence[str], key: str | None, count: int) -> LabelTable | None:
    # Beside x_test the labels are y_test, and beside test_images they are test_labels.
    fed = (key or "").lower()
    paired = (re.sub("^x", "y", fed), re.sub("images|features|data", "labels", fed))
    others = {name.lower(): name for name in keys if name != key and len(keys) > 1}
    for name in (others[name] for name in (*paired, *_LABEL_KEYS) if name in others):
        try:
            labels = read_array(path, name)
        except InputError as error:
            warnings.warn(f"the array '{name}' cannot be used as labels: {error}", stacklevel=2)
            continue
        if count and labels.shape in ((count,), (count, 1)):
            return as_table(labels, None, count)
    return None


def _only_images(arrays: Iterable[np.ndarray], count: int) -> np.ndarray | None:
    found = [array for array in arrays if looks_like_images(array) and len(array) == count]
    return found[0] if len(found) == 1 else None


def image_files(folder: Path) -> list[Path]:
    """Returns the pictures at any depth, sorted by subfolder and name, without hidden files."""
    check_exists(folder, InputError)
    if not folder.is_dir():
        raise InputError(f"{shown(folder)} is a file. Pass a folder of images, or load the arrays.")
    files = list(_walk(folder, {folder.resolve()}))
    if not files:
        raise InputError(f"{shown(folder)} holds no images. Pass a folder of PNG or JPEG files.")
    return files


def _walk(folder: Path, linked: set[Path]) -> Iterator[Path]:
    """Yields the pictures below `folder`. It skips symlinks to a parent or a folder in `linked`."""
    children = [child for child in sorted(folder.iterdir()) if not child.name.startswith(".")]
    # A log directory may be among the pictures, and its sprites are not samples.
    is_logdir = (folder / CONFIG_FILE).exists()
    skipped = (*_SYSTEM_FOLDERS, FILES_FOLDER) if is_logdir else _SYSTEM_FOLDERS
    subfolders = {child for child in children if child.is_dir()}
    yield from (c for c in children if c not in subfolders and c.suffix.lower() in _ENDINGS)
    for subfolder in sorted(child for child in subfolders if child.name not in skipped):
        if subfolder.is_symlink():
            real = subfolder.resolve()
            if real in linked or folder.resolve().is_relative_to(real):
                continue
            linked.add(real)
        yield from _walk(subfolder, linked)
