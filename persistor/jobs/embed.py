"""Takes a tensor from a model or a fixture, and writes it for TensorBoard's projector."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.embeddings import BATCH_SIZE, get_tensor_output, save_embedding
from persistor.embeddings.logdir import check_logdir, local_path
from persistor.embeddings.samples import SampleSet, read_data, read_stored, with_labels
from persistor.embeddings.saving import shown_name
from persistor.fixtures.ownership import check_output_folder
from persistor.reports.embedding import Embedded
from persistor.tensors import plain_name


@dataclass(frozen=True)
class EmbedOptions:
    """The options of `persistor embed`."""

    source: Path
    """A model if `data` is given, and otherwise a fixture."""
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
    # The options are validated before the model runs, which may take long.
    shown_name(tag, options.step)
    logdir = local_path(options.logdir)
    check_output_folder(logdir)
    check_logdir(logdir)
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
    return Embedded(name, count, vectors[0].size, logdir)


def _samples(options: EmbedOptions) -> SampleSet:
    if options.data is None:
        samples = read_stored(options.source, options.tensor)
    else:
        samples = read_data(options.data, options.key)
    if options.labels is None:
        return samples
    return with_labels(samples, options.labels, options.has_header, options.limit)


def _vectors(samples: SampleSet, options: EmbedOptions) -> np.ndarray:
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
