"""Puts an embedding into a log directory, whole or not at all.

Its files go into a folder named after their content. Replacing projector_config.pbtxt is then the
one step that switches from the old embedding to the new.
"""

import contextlib
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.atomic import locked
from persistor.embeddings.config import fresh_entry, listed_files, read_config, write_config
from persistor.embeddings.metadata import Table, metadata_bytes
from persistor.embeddings.sprite import Sprite
from persistor.embeddings.vectors import tsv_chunks
from persistor.errors import InputError, PersistorError
from persistor.files import shown, write_new

FILES_FOLDER = "projector"

_VECTORS, _METADATA, _SPRITE = "tensors.tsv", "metadata.tsv", "sprite.png"
_STAGING = ".partial"
_MOST_POINTS_SHOWN = 100_000


@dataclass(frozen=True)
class Embedding:
    name: str
    vectors: np.ndarray
    table: Table | None
    sprite: Sprite | None


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a log directory, and got a {type(path).__name__}.")
    if re.match(r"\w{2,}://", os.fspath(path)):
        raise InputError(f"{path} is not a local path. Write to a local folder, and copy that.")
    return Path(path).expanduser()


def refuse_unusable(logdir: Path) -> None:
    if logdir.exists() and not logdir.is_dir():
        raise InputError(f"{shown(logdir)} is a file. Name a folder for the log directory.")
    read_config(logdir)


@contextlib.contextmanager
def writing_to(logdir: Path) -> Iterator[Path]:
    """Keeps other writers out of a log directory, and gives an empty folder to stage files in."""
    staging = logdir / FILES_FOLDER / _STAGING
    try:
        refuse_unusable(logdir)
        logdir.mkdir(parents=True, exist_ok=True)
        with locked(logdir, exclusive=True):
            shutil.rmtree(staging, ignore_errors=True)  # What a killed process left.
            staging.mkdir(parents=True)
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise PersistorError(
            f"cannot write to {shown(logdir)}: {error.strerror or error}. What it held is intact."
        ) from error


def publish(embedding: Embedding, logdir: Path, staging: Path) -> None:
    """Adds the embedding, or replaces the one of its name. To be called under `writing_to`."""
    digests = {file: write_new(staging / file, chunks) for file, chunks in _contents(embedding)}
    content = hashlib.sha256(repr((embedding.name, digests)).encode()).hexdigest()
    stem = re.sub(r"[^a-z0-9_]+", "-", embedding.name.lower())[-80:].strip("-")
    folder = f"{FILES_FOLDER}/{stem}-{content[:12]}"
    (logdir / folder).mkdir(exist_ok=True)
    for file in digests:
        (staging / file).replace(logdir / folder / file)

    config = read_config(logdir)
    entry = fresh_entry(config, embedding.name)
    entry.tensor_path = f"{folder}/{_VECTORS}"
    entry.tensor_shape.extend(embedding.vectors.shape)
    if embedding.table is not None:
        entry.metadata_path = f"{folder}/{_METADATA}"
    if embedding.sprite is not None:
        entry.sprite.image_path = f"{folder}/{_SPRITE}"
        entry.sprite.single_image_dim.extend(embedding.sprite.cell)
    write_config(logdir, config)

    _remove_replaced(logdir, stem, listed_files(config))
    _warn_of_what_is_hidden(len(embedding.vectors), config.model_checkpoint_path)


def _contents(embedding: Embedding) -> Iterator[tuple[str, Iterable[bytes]]]:
    yield _VECTORS, tsv_chunks(embedding.vectors)
    if embedding.table is not None:
        yield _METADATA, [metadata_bytes(embedding.table)]
    if embedding.sprite is not None:
        yield _SPRITE, [embedding.sprite.png]


def _remove_replaced(logdir: Path, stem: str, in_use: set[str]) -> None:
    """Removes an embedding's earlier files, but none that another lists or that a user added."""
    kept = {os.path.realpath(logdir / path) for path in in_use}
    for folder in (logdir / FILES_FOLDER).glob(f"{stem}-{'[0-9a-f]' * 12}"):
        with contextlib.suppress(OSError):
            for file in (_VECTORS, _METADATA, _SPRITE):
                if os.path.realpath(folder / file) not in kept:
                    (folder / file).unlink(missing_ok=True)
            folder.rmdir()


def _warn_of_what_is_hidden(count: int, checkpoint: str) -> None:
    if count > _MOST_POINTS_SHOWN:
        warnings.warn(
            f"the projector shows only the first {_MOST_POINTS_SHOWN:,} of these {count:,} points.",
            stacklevel=4,
        )
    if checkpoint and not any(Path(f"{checkpoint}{end}").exists() for end in ("", ".index")):
        warnings.warn(
            f"the folder's config names the checkpoint {checkpoint}, and while that is missing "
            "TensorBoard shows none of its embeddings. Remove `model_checkpoint_path` from it.",
            stacklevel=4,
        )
