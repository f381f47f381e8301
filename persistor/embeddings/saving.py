"""Writes vectors, labels and thumbnails for the projector. Needs no TensorFlow."""

import os
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from persistor.embeddings.logdir import Embedding, local_path, publish, writing_to
from persistor.embeddings.metadata import as_table
from persistor.embeddings.sprite import make_sprite
from persistor.embeddings.vectors import as_vectors
from persistor.errors import InputError

# The projector puts a name into URLs unescaped. Full-width twins look alike and keep names apart.
_BREAKS_A_URL = re.compile(r"[&+#]|%(?=[0-9a-fA-F]{2})")
_TO_FULL_WIDTH = 0xFEE0
_LONGEST_TAG = 500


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
    """Adds an embedding to a log directory, or replaces the one of the same tag and step.

    `vectors` has a row for each point. `metadata` has a label or a row of labels for each, or is a
    mapping of columns; `images` has an array, a Pillow image or a file's path for each.
    Returns the name that the projector shows, such as `default:00000`.
    """
    folder, name, points = local_path(logdir), shown_name(tag, step), as_vectors(vectors)
    if metadata is None and metadata_header is not None:
        raise InputError("metadata_header names the columns of metadata, and none was given.")
    table = None if metadata is None else as_table(metadata, metadata_header, len(points))
    sprite = None if images is None else make_sprite(images, len(points))
    with writing_to(folder) as staging:
        publish(Embedding(name, points, table, sprite), folder, staging)
    return name


def shown_name(tag: str, step: int | None) -> str:
    is_text = isinstance(tag, str) and not re.search(r"[\x00-\x1f\ud800-\udfff]", tag)
    if not (is_text and tag.strip() and len(tag) <= _LONGEST_TAG):
        raise InputError(
            f"the tag is {tag!r:.60}. Give one line of text, of 1 to {_LONGEST_TAG} characters."
        )
    number = np.asarray(0 if step is None else step)
    if number.ndim or number.dtype.kind not in "iu" or number < 0:
        raise InputError(f"the step is {step!r}. Give a whole number, from 0.")
    safe = _BREAKS_A_URL.sub(lambda found: chr(ord(found[0]) + _TO_FULL_WIDTH), tag)
    return f"{safe}:{int(number):05d}"
