"""The checkpoint form of an embedding, for scripts that bring their own metadata and sprite."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from persistor.embeddings.label_files import read_metadata
from persistor.embeddings.logdir import Embedding, local_path, publish, writing_to
from persistor.embeddings.sprite_file import read_sprite
from persistor.embeddings.vectors import as_vectors
from persistor.errors import InputError, PersistorError
from persistor.files import shown, write_atomically

_NAME = "embedding"
_DEFAULT_PREFIX = "embedding.ckpt"
_STATE_FILE = "checkpoint"


def save_as_embedding(
    data: ArrayLike,
    save_path: str | os.PathLike[str],
    metadata_path: str | os.PathLike[str] | None = None,
    sprite_image_path: str | os.PathLike[str] | None = None,
    *,
    thumbnail_size: int | Sequence[int] | None = None,
) -> None:
    """Saves `data` as the variable `embedding` of a checkpoint, and lists it for the projector.

    `save_path` is the checkpoint's prefix, such as `logs/embedding.ckpt`, or its folder. The two
    files are copied into that folder; a relative path is looked for there first.
    `thumbnail_size` is one side or (width, height), and is worked out where it is left out.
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
        publish(Embedding(_NAME, vectors, table, sprite), logdir, staging)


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
    # Training resumes from the checkpoint that this file names, so a model's is left as it is.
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
