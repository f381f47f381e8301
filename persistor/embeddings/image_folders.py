"""A folder of pictures as a data set."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson

from persistor.embeddings.config import CONFIG_FILE
from persistor.embeddings.logdir import FILES_FOLDER
from persistor.errors import InputError
from persistor.files import refuse_missing, shown
from persistor.inputs.preprocessing import image_batch
from persistor.manifest.document import parse_document
from persistor.manifest.input_rules import read_preprocess
from persistor.manifest.recipe import Preprocess
from persistor.tensors import TensorSpec

_ENDINGS = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".tga", ".heic"}
)
_ARCHIVE_LITTER = ("__MACOSX", "@eaDir")


def image_files(folder: Path) -> list[Path]:
    """The pictures at any depth, sorted by subfolder and then by name. Hidden ones are left out."""
    refuse_missing(folder, InputError)
    if not folder.is_dir():
        raise InputError(f"{shown(folder)} is a file. Name a folder of images, or load the arrays.")
    files = list(_walk(folder, frozenset()))
    if not files:
        raise InputError(f"{shown(folder)} holds no images. Name a folder of PNG or JPEG files.")
    return files


def as_steps(preprocess: str | Mapping[str, object] | None) -> Preprocess:
    """A preset or a mapping of steps, as in a manifest."""
    if preprocess is None:
        return Preprocess()
    if not isinstance(preprocess, str):
        preprocess = orjson.dumps(dict(preprocess), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return read_preprocess(parse_document(preprocess, "preprocess"), "preprocess")


def image_samples(
    files: Sequence[Path], steps: Preprocess, spec: TensorSpec
) -> Iterator[np.ndarray]:
    """Each picture as the input takes it, without the batch dimension."""
    any_batch = replace(spec, shape=(None, *spec.shape[1:])) if spec.shape else spec
    for file in files:
        batch = image_batch([file], steps, any_batch)
        yield batch.reshape(batch.shape[1:])


def _walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # A link back up.
        return
    children = [child for child in sorted(folder.iterdir()) if not child.name.startswith(".")]
    # A log directory may lie among the pictures, and its sprites are none of them.
    is_logdir = (folder / CONFIG_FILE).exists()
    skipped = (*_ARCHIVE_LITTER, FILES_FOLDER) if is_logdir else _ARCHIVE_LITTER
    subfolders = {child for child in children if child.is_dir()}
    yield from (c for c in children if c not in subfolders and c.suffix.lower() in _ENDINGS)
    for subfolder in sorted(subfolders):
        if subfolder.name not in skipped:
            yield from _walk(subfolder, above | {real})
