"""Implements `save_embedding` and `save_as_embedding`. Only the second needs TensorFlow."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from persistor.embeddings.label_files import read_metadata
from persistor.embeddings.logdir import LabelTable, as_vectors, local_path, publish, writing_to
from persistor.embeddings.sprites import make_sprite, read_sprite
from persistor.errors import InputError, PersistorError
from persistor.files import decode_text, shown, write_atomically

# The projector puts a name into URLs unescaped. These characters are replaced by their
# full-width forms, which look alike and keep different tags different.
_BREAKS_A_URL = re.compile(r"[&+#]|%(?=[0-9a-fA-F]{2})")
_TO_FULL_WIDTH = 0xFEE0
_MAX_TAG_LENGTH = 500

_NAME = "embedding"
_DEFAULT_PREFIX = "embedding.ckpt"
_STATE_FILE = "checkpoint"


def save_embedding(
    vectors: ArrayLike,
    logdir: str | os.PathLike[str],
    *,
    tag: str = "default",
    step: int | None = 0,
    metadata: object = None,
    metadata_header: Sequence[str] | None = None,
    images: object = None,
) -> str:
    """Adds an embedding to a log directory, or replaces the one with the same tag and step.

    `vectors` has one row per point. `metadata` has one label or row of labels per point, or maps
    column names to columns. `images` has one array, Pillow image or file path per point. Returns
    the name that TensorBoard's projector shows, such as `default:00000`.
    """
    folder, name, points = local_path(logdir), shown_name(tag, step), as_vectors(vectors)
    if metadata is None and metadata_header is not None:
        raise InputError("`metadata_header` needs `metadata`, but none was given. Pass both.")
    table = None if metadata is None else as_table(metadata, metadata_header, len(points))
    sprite = None if images is None else make_sprite(images, len(points))
    with writing_to(folder) as staging:
        publish(name, points, table, sprite, staging)
    return name


def shown_name(tag: str, step: int | None) -> str:
    """Validates a tag and a step, and returns the name that the projector will show."""
    is_text = isinstance(tag, str) and not re.search(r"[\x00-\x1f\ud800-\udfff]", tag)
    if not (is_text and tag.strip() and len(tag) <= _MAX_TAG_LENGTH):
        raise InputError(
            f"the tag is {tag!r:.60}. Give one line of text, of 1 to {_MAX_TAG_LENGTH} characters."
        )
    number = np.asarray(0 if step is None else step)
    if number.ndim or number.dtype.kind not in "iu" or number < 0:
        raise InputError(f"the step is {step!r}. Pass a whole number of 0 or more.")
    safe = _BREAKS_A_URL.sub(lambda found: chr(ord(found[0]) + _TO_FULL_WIDTH), tag)
    return f"{safe}:{int(number):05d}"


def save_as_embedding(
    data: ArrayLike,
    save_path: str | os.PathLike[str],
    metadata_path: str | os.PathLike[str] | None = None,
    sprite_image_path: str | os.PathLike[str] | None = None,
    *,
    thumbnail_size: int | Sequence[int] | None = None,
) -> None:
    """Saves `data` as the variable `embedding` of a checkpoint, for TensorBoard's projector.

    `save_path` is the checkpoint's prefix, such as `logs/embedding.ckpt`, or its folder. The
    metadata and sprite files are copied into that folder; a relative path is tried there first.
    `thumbnail_size` is a number of pixels or (width, height), and is detected by default.
    """
    prefix, vectors = local_path(save_path), as_vectors(data)
    if prefix.is_dir() or os.fspath(save_path).endswith(("/", os.sep)):
        prefix /= _DEFAULT_PREFIX
    logdir, table, sprite = prefix.parent, None, None
    if metadata_path is not None:
        table = read_metadata(_locate(metadata_path, logdir), len(vectors))
    if sprite_image_path is not None:
        sprite = read_sprite(_locate(sprite_image_path, logdir), len(vectors), thumbnail_size)
    if Path(f"{prefix}.index").exists() and not _holds_only_an_embedding(str(prefix)):
        raise InputError(
            f"{shown(prefix)} is a checkpoint that may hold other variables, which would be lost. "
            "Choose another save_path."
        )
    with writing_to(logdir) as staging:
        _write_checkpoint(vectors, prefix, staging)
        # The projector is given the vectors as text too: it reads only one checkpoint in a folder,
        # and only where TensorFlow is installed.
        publish(_NAME, vectors, table, sprite, staging)


def _locate(path: str | os.PathLike[str], logdir: Path) -> Path:
    given = local_path(path)
    return logdir / given if (logdir / given).exists() else given


def _write_checkpoint(vectors: np.ndarray, prefix: Path, staging: Path) -> None:
    from persistor.execution.session import session_config
    from persistor.graphdef.tensorflow import tf

    with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
        values = tf.compat.v1.placeholder(vectors.dtype)
        save = tf.raw_ops.SaveV2(
            prefix=str(staging / _NAME),
            tensor_names=[_NAME],
            shape_and_slices=[""],
            tensors=[values],
        )
        try:
            session.run(save, {values: vectors})
        except tf.errors.OpError as error:
            raise PersistorError(f"cannot write {shown(prefix)}: {error.message[:200]}") from error
    for ending in (".data-00000-of-00001", ".index"):
        (staging / f"{_NAME}{ending}").replace(f"{prefix}{ending}")
    # Training resumes from the checkpoint that this file names, so a model's is not changed.
    state = tf.train.get_checkpoint_state(str(prefix.parent))
    if state is None or _holds_only_an_embedding(state.model_checkpoint_path):
        latest = tf.compat.v1.train.generate_checkpoint_state_proto(".", prefix.name)
        write_atomically(prefix.parent / _STATE_FILE, str(latest).encode())


def _holds_only_an_embedding(prefix: str) -> bool:
    from persistor.graphdef.tensorflow import tf

    try:
        names = {name for name, _ in tf.train.list_variables(prefix)}
    except (tf.errors.OpError, ValueError):
        return False
    variables = {name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for name in names}
    return variables <= {_NAME, "save_counter", "_CHECKPOINTABLE_OBJECT_GRAPH"}


def as_table(metadata: object, header: object, count: int) -> LabelTable:
    """Converts `metadata` (a list of labels, a list of rows, or named columns) to a LabelTable."""
    is_wrong_type = isinstance(metadata, str | bytes | os.PathLike | set | frozenset)
    if is_wrong_type or not isinstance(metadata, Iterable):
        raise InputError(
            f"metadata is a {type(metadata).__name__}. Give a label, or a row of labels, for each "
            "point. To use an existing metadata file, call `save_as_embedding`."
        )
    if isinstance(metadata, Iterator):
        metadata = list(metadata)
    if by_name := _columns_by_name(metadata):
        keys: Sequence[Hashable] = list(by_name)
        if header is not None and set(_texts(header)) <= set(keys):
            keys = _texts(header)  # These names select columns. They do not rename them.
        columns = [_texts(by_name[key]) for key in keys]
        for key, column in zip(keys, columns, strict=True):
            _check_row_count(len(column), count, f"metadata column '{key}'")
        rows: list[Sequence[str]] = list(zip(*columns, strict=True))
        header = keys if header is None else header
    else:
        rows = [_texts(row) for row in _items(metadata)]
    _check_row_count(len(rows), count, "metadata")
    names = [""] * len(rows[0]) if header is None else _texts(header)
    for number, row in enumerate(rows):
        if len(row) != len(names):
            other = "row 0" if header is None else "metadata_header"
            raise InputError(
                f"metadata row {number} has {len(row)} column(s), and {other} has {len(names)}. "
                "Use the same number of columns in both."
            )
    return LabelTable(names, rows)


def _columns_by_name(metadata: object) -> dict[Hashable, object]:
    """Returns the columns of a dict, DataFrame, structured array or list of dicts, else {}."""
    if hasattr(metadata, "keys") and getattr(metadata, "ndim", 2) == 2:
        return dict(cast(Mapping[Hashable, object], metadata))
    if isinstance(metadata, np.ndarray) and metadata.dtype.names:
        return {name: metadata[name] for name in metadata.dtype.names}
    items = _items(metadata)
    rows = [item for item in items if isinstance(item, Mapping)]
    if len(rows) < len(items):
        return {}
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _check_row_count(found: int, count: int, what: str) -> None:
    if found != count:
        hint = " Pass a header row as `metadata_header`." if found == count + 1 else ""
        raise InputError(
            f"{what} has {found:,} rows, and there are {count:,} vectors. The two must match.{hint}"
        )


def _items(values: object) -> list[object]:
    values = values.numpy() if hasattr(values, "numpy") else values
    if isinstance(values, np.ndarray) and values.ndim == 0:
        return [values[()]]
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return list(values)
    return [values]


def _texts(values: object) -> list[str]:
    return [_text(value) for value in _items(values)]


def _text(value: object) -> str:
    value = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(value, bytes):
        return decode_text(value)
    is_missing = value is None or (isinstance(value, float | np.floating) and np.isnan(value))
    return "" if is_missing else str(value)
