"""Writes an embedding into a log directory, in the formats that the projector reads.

The write is atomic. The files go into a new folder that is named by their hash, and replacing
projector_config.pbtxt then switches from the old embedding to the new one.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from persistor.atomic import locked
from persistor.embeddings.sprites import Sprite
from persistor.errors import InputError, PersistorError
from persistor.files import read_text, shown, write_atomically, write_new
from persistor.fixtures.encodings import encode_numbers
from persistor.tensors import as_array, dtype_name, is_float, shape_text

if TYPE_CHECKING:
    from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

CONFIG_FILE = "projector_config.pbtxt"
FILES_FOLDER = "projector"

_VECTORS, _METADATA, _SPRITE = "tensors.tsv", "metadata.tsv", "sprite.png"
_STAGING = ".partial"
_MAX_POINTS_SHOWN = 100_000

# This describes TensorBoard's config, so that writing one does not need TensorBoard.
_SCHEMA = """
name: "projector_config.proto" syntax: "proto3"
message_type {
  name: "Sprite"
  field { name: "image_path" number: 1 type: TYPE_STRING }
  field { name: "single_image_dim" number: 2 type: TYPE_UINT32 label: LABEL_REPEATED }
}
message_type {
  name: "Embedding"
  field { name: "tensor_name" number: 1 type: TYPE_STRING }
  field { name: "metadata_path" number: 2 type: TYPE_STRING }
  field { name: "bookmarks_path" number: 3 type: TYPE_STRING }
  field { name: "tensor_shape" number: 4 type: TYPE_UINT32 label: LABEL_REPEATED }
  field { name: "sprite" number: 5 type_name: "Sprite" }
  field { name: "tensor_path" number: 6 type: TYPE_STRING }
}
message_type {
  name: "ProjectorConfig"
  field { name: "model_checkpoint_path" number: 1 type: TYPE_STRING }
  field { name: "embeddings" number: 2 type_name: "Embedding" label: LABEL_REPEATED }
  field { name: "model_checkpoint_dir" number: 3 type: TYPE_STRING }
}
"""

_VALUES_PER_CHUNK = 1 << 18

# The projector drops a blank line, and every later label would move up.
_BLANK_ROW = "(empty)"

_BREAKS = re.compile(r"\r\n|[\x00-\x1f\x85\u2028\u2029]")
_NOTHING = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class LabelTable:
    """The labels of an embedding, with one row per point. An unnamed column's heading is ""."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a log directory, and got a {type(path).__name__}.")
    if re.match(r"\w{2,}://", os.fspath(path)):
        raise InputError(f"{path} is not a local path. Write to a local folder, and copy that.")
    return Path(path).expanduser()


def check_logdir(logdir: Path) -> None:
    if logdir.exists() and not logdir.is_dir():
        raise InputError(f"{shown(logdir)} is a file. Pass a folder for the log directory.")
    _read_config(logdir)


@contextlib.contextmanager
def writing_to(logdir: Path) -> Iterator[Path]:
    """Locks a log directory against other writers, and yields an empty folder for new files."""
    staging = logdir / FILES_FOLDER / _STAGING
    try:
        check_logdir(logdir)
        logdir.mkdir(parents=True, exist_ok=True)
        with locked(logdir, exclusive=True):
            shutil.rmtree(staging, ignore_errors=True)  # A killed process may have left it.
            staging.mkdir(parents=True)
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise PersistorError(
            f"cannot write to {shown(logdir)}: {error.strerror or error}. Its files are unchanged."
        ) from error


def publish(
    name: str, vectors: np.ndarray, table: LabelTable | None, sprite: Sprite | None, staging: Path
) -> None:
    """Adds the embedding `name` to a log directory, or replaces it. Call it inside `writing_to`."""
    logdir = staging.parents[1]
    digests = {_VECTORS: write_new(staging / _VECTORS, _tsv_chunks(vectors))}
    if table is not None:
        digests[_METADATA] = write_new(staging / _METADATA, [_metadata_bytes(table)])
    if sprite is not None:
        digests[_SPRITE] = write_new(staging / _SPRITE, [sprite.png])
    content = hashlib.sha256(repr((name, digests)).encode()).hexdigest()
    stem = re.sub(r"[^a-z0-9_]+", "-", name.lower())[-80:].strip("-")
    folder = f"{FILES_FOLDER}/{stem}-{content[:12]}"
    (logdir / folder).mkdir(exist_ok=True)
    for file in digests:
        (staging / file).replace(logdir / folder / file)

    config = _read_config(logdir)
    entry = _fresh_entry(config, name)
    entry.tensor_path = f"{folder}/{_VECTORS}"
    entry.tensor_shape.extend(vectors.shape)
    if table is not None:
        entry.metadata_path = f"{folder}/{_METADATA}"
    if sprite is not None:
        entry.sprite.image_path = f"{folder}/{_SPRITE}"
        entry.sprite.single_image_dim.extend(sprite.cell)
    write_atomically(logdir / CONFIG_FILE, text_format.MessageToBytes(config, as_utf8=False))

    _remove_replaced(logdir, stem, config)
    _warn_if_not_shown(len(vectors), config.model_checkpoint_path)


def _remove_replaced(logdir: Path, stem: str, config: "ProjectorConfig") -> None:
    """Deletes the old files of a replaced embedding, except those that `config` still lists."""
    in_use = [(e.tensor_path, e.metadata_path, e.sprite.image_path) for e in config.embeddings]
    kept = {os.path.realpath(logdir / path) for paths in in_use for path in paths}
    for folder in (logdir / FILES_FOLDER).glob(f"{stem}-{'[0-9a-f]' * 12}"):
        with contextlib.suppress(OSError):
            for file in (_VECTORS, _METADATA, _SPRITE):
                if os.path.realpath(folder / file) not in kept:
                    (folder / file).unlink(missing_ok=True)
            folder.rmdir()


def _warn_if_not_shown(count: int, checkpoint: str) -> None:
    if count > _MAX_POINTS_SHOWN:
        warnings.warn(
            f"the projector shows only the first {_MAX_POINTS_SHOWN:,} of these {count:,} points.",
            stacklevel=4,
        )
    if checkpoint and not any(Path(f"{checkpoint}{end}").exists() for end in ("", ".index")):
        warnings.warn(
            f"{CONFIG_FILE} names the checkpoint {checkpoint}, which is missing, so TensorBoard "
            "shows none of its embeddings. Remove `model_checkpoint_path` from that file.",
            stacklevel=4,
        )


def _read_config(logdir: Path) -> "ProjectorConfig":
    path, config = logdir / CONFIG_FILE, _config_class()()
    if not path.exists():
        return config
    try:
        text_format.Merge(read_text(path), config)
    except text_format.ParseError as error:
        raise InputError(
            f"{shown(path)} cannot be read ({str(error).rstrip('.')}), and replacing it would "
            "lose what it lists. Fix or remove it, or choose another folder."
        ) from error
    return config


def _fresh_entry(config: "ProjectorConfig", name: str) -> "EmbeddingInfo":
    """Adds an empty embedding called `name` to `config`, replacing any old one, and returns it."""
    entries = config.embeddings
    places = [i for i, entry in enumerate(entries) if entry.tensor_name in (name, f"{name}:0")]
    for place in reversed(places[1:]):
        del entries[place]
    entry = entries[places[0]] if places else entries.add()
    entry.Clear()
    entry.tensor_name = name
    return entry


@functools.cache
def _config_class() -> "type[ProjectorConfig]":
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ProjectorConfig"))


def as_vectors(values: object) -> np.ndarray:
    """Reshapes `values` to [points, features]. Raises InputError if TensorBoard cannot show it."""
    array = as_array(values, "vectors")
    if not (is_float(array.dtype) or array.dtype.kind in "biu"):
        raise InputError(
            f"the vectors have dtype {dtype_name(array.dtype)}. The projector takes real numbers."
        )
    if array.ndim < 2 or len(array) < 2 or array[0].size < 2:
        raise InputError(
            f"the vectors have shape {shape_text(array.shape)}, which the projector would not "
            "show. It needs a row for each of at least 2 points, with at least 2 values each."
        )
    vectors = array.reshape(len(array), -1)
    for start, rows in _in_chunks(vectors):
        with np.errstate(all="ignore"):  # The projector converts to float32, which may overflow.
            is_finite = np.isfinite(rows.astype(np.float32, copy=False))
        if not is_finite.all():
            row, column = np.argwhere(~is_finite)[0]
            value = float(rows[row, column])
            raise InputError(
                f"the vectors hold {'NaN' if np.isnan(value) else value} at row {start + row}, "
                f"column {column}, and the projector needs finite float32 values. "
                "Leave out such rows, or replace the values."
            )
    return vectors


def _tsv_chunks(vectors: np.ndarray) -> Iterator[bytes]:
    width = vectors.shape[1]
    for _, rows in _in_chunks(vectors):
        text = np.frombuffer(bytearray().join(encode_numbers(rows)), np.uint8)
        value_ends = np.flatnonzero(text == ord("\n")).reshape(-1, width)
        text[value_ends[:, :-1]] = ord("\t")
        yield text.tobytes()


def _in_chunks(vectors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, _VALUES_PER_CHUNK // vectors.shape[1])
    return ((start, vectors[start : start + step]) for start in range(0, len(vectors), step))


def _metadata_bytes(table: LabelTable) -> bytes:
    lines = [_line(row) for row in table.rows]
    if len(table.header) > 1:  # The projector reads a single heading as the first label.
        lines.insert(0, "\t".join(_distinct_names(table.header)))
    return ("\n".join(lines) + "\n").encode(errors="replace")


def _cell(text: str) -> str:
    text = _BREAKS.sub(" ", text)
    return "" if _NOTHING.fullmatch(text) else text


def _line(row: Sequence[str]) -> str:
    cells = [_cell(text) for text in row]
    return "\t".join(cells if any(cells) else [_BLANK_ROW, *cells[1:]])


def _distinct_names(header: Sequence[str]) -> list[str]:
    """Makes the headings unique, because the projector keeps one label for each heading."""
    names: list[str] = []
    for number, text in enumerate(header, 1):
        name = _cell(text) or f"column {number}"
        while name in names:
            name = f"{name} ({number})"
        names.append(name)
    return names
