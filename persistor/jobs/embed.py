"""Takes a tensor from a model or a fixture, and writes it for TensorBoard's projector."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.embeddings import get_tensor_output, save_embedding
from persistor.embeddings.collecting import BATCH_SIZE
from persistor.embeddings.logdir import local_path, refuse_unusable
from persistor.embeddings.samples import Samples, read_data, read_stored, with_labels
from persistor.embeddings.saving import shown_name
from persistor.reports.embedding import Embedded
from persistor.tensors import plain_name


@dataclass(frozen=True)
class EmbedOptions:
    """The options of `persistor embed`."""

    source: Path
    """A model where there is `data`, else a fixture."""
    tensor: str
    logdir: str
    data: Path | None
    key: str | None
    labels: Path | None
    has_header: bool | None
    preprocess: str | None
    feed: Mapping[str, object]
    limit: int | None
    batch_size: int | None
    tag: str | None
    step: int
    thumbnails: bool
    signature: str | None
    trust: bool
    progress: bool


def embed(options: EmbedOptions) -> Embedded:
    tag = plain_name(options.tensor) if options.tag is None else options.tag
    # What can be refused is refused before the model runs, which may take long.
    shown_name(tag, options.step)
    refuse_unusable(local_path(options.logdir))
    samples = _samples(options)
    vectors = _vectors(samples, options)
    count, table = len(vectors), samples.table
    images = samples.images if options.thumbnails else None
    name = save_embedding(
        vectors,
        options.logdir,
        tag=tag,
        step=options.step,
        metadata=table.rows[:count] if table else None,
        metadata_header=table.header if table else None,
        images=None if images is None else images[:count],
    )
    return Embedded(name, count, vectors[0].size, Path(options.logdir).expanduser())


def _samples(options: EmbedOptions) -> Samples:
    if options.data is None:
        samples = read_stored(options.source, options.tensor)
    else:
        samples = read_data(options.data, options.key)
    if options.labels is None:
        return samples
    return with_labels(samples, options.labels, options.has_header, options.limit)


def _vectors(samples: Samples, options: EmbedOptions) -> np.ndarray:
    if options.data is None:
        return np.asarray(samples.data)[: options.limit]
    return get_tensor_output(
        options.source,
        samples.data,
        options.tensor,
        limit=options.limit,
        batch_size=options.batch_size or BATCH_SIZE,
        feed=options.feed,
        preprocess=options.preprocess,
        progress=options.progress,
        signature=options.signature,
        trust=options.trust,
    )
