"""Computes a tensor for each sample of a data set, and saves it for TensorBoard's projector."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from persistor.embeddings.saving import save_as_embedding, save_embedding
from persistor.errors import InputError
from persistor.models.protocol import open_options

__all__ = ["get_tensor_output", "save_as_embedding", "save_embedding"]

BATCH_SIZE = 64


def get_tensor_output(
    model: object,
    data: object,
    tensor_name: str,
    *,
    limit: int | None = None,
    batch_size: int = BATCH_SIZE,
    feed: Mapping[str, object] | None = None,
    preprocess: str | Mapping[str, object] | None = None,
    progress: bool = True,
    signature: str | None = None,
    custom_objects: Mapping[str, object] | None = None,
    trust: bool = False,
) -> np.ndarray:
    """Returns a tensor's or layer's values in inference mode, with one flat row for each sample.

    `model` is a path or a live model. `data` is an array, a mapping or tuple of arrays, an iterable
    of batches, a tf.data.Dataset, an input_fn, or a folder of images for `preprocess`. `feed` holds
    the inputs that are the same for every batch, such as `keep_prob`. `limit` caps the samples.
    """
    if not isinstance(tensor_name, str):
        raise InputError(f"`tensor_name` is a {type(tensor_name).__name__}. Pass the name as text.")
    for name, number in (("limit", 1 if limit is None else limit), ("batch_size", batch_size)):
        if not isinstance(number, int | np.integer) or number < 1:
            raise InputError(f"{name} is {number!r}. Pass a whole number of 1 or more.")
    # These load TensorFlow, which saving an embedding does not need.
    from persistor.embeddings.binding import InputBinding
    from persistor.embeddings.collecting import collect_rows, data_batches, folder_batches
    from persistor.models.opening import open_model

    options = open_options(signature=signature, custom_objects=custom_objects, trust=trust)
    with contextlib.closing(open_model(model, options)) as opened:
        binding = InputBinding(opened, tensor_name, feed or {})
        if isinstance(data, str | os.PathLike):
            stream = folder_batches(Path(data).expanduser(), preprocess, binding, batch_size, limit)
        elif preprocess is None:
            stream = data_batches(data, binding, batch_size, limit)
        else:
            raise InputError("`preprocess` works only on a folder of images. Omit it for arrays.")
        return collect_rows(binding, stream, limit, progress)
