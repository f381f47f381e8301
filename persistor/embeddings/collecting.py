"""Runs a model over a data set, and keeps one tensor."""

import contextlib
from collections.abc import Mapping

import numpy as np

from persistor.errors import InputError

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
    """A tensor or layer of a model in inference mode: one flattened row a sample, in order.

    `model` is a path or a live model. `data` is an array, a mapping or tuple of arrays, an iterable
    of batches, a tf.data.Dataset, an input_fn, or a folder of images for `preprocess`. `feed` holds
    what is the same for every batch, such as `keep_prob`. `limit` is the most samples to take.
    """
    if not isinstance(tensor_name, str):
        raise InputError(f"tensor_name is a {type(tensor_name).__name__}. Give the name as text.")
    for name, number in (("limit", 1 if limit is None else limit), ("batch_size", batch_size)):
        if not isinstance(number, int | np.integer) or number < 1:
            raise InputError(f"{name} is {number!r}. Give a whole number, from 1.")
    # These load TensorFlow, which the rest of the package does without.
    from persistor.embeddings.batches import Request, open_stream
    from persistor.embeddings.binding import fixed_inputs
    from persistor.embeddings.rows import collect_rows
    from persistor.models.opening import open_model
    from persistor.models.protocol import OpenOptions

    options = OpenOptions(signature=signature, custom_objects=custom_objects or {}, trust=trust)
    with contextlib.closing(open_model(model, options)) as opened:
        output, constants = opened.find_output(tensor_name), fixed_inputs(opened, feed or {})
        request = Request(opened, output, constants, batch_size, limit, preprocess)
        return collect_rows(request, open_stream(data, request), progress)
