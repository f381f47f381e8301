"""Runs a model over a data set in any supported form, and keeps one row for each sample.

A data set is first turned into a stream of batches, each with one array for each model input.
Constants are the inputs that have the same value in every batch, such as `keep_prob`.
"""

import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from persistor.embeddings.binding import (
    InputValues,
    batch_shape,
    bind,
    fits_sample,
    is_list_of_inputs,
    only_input,
    shape_of,
)
from persistor.embeddings.input_functions import call_input_fn, dataset_batches, is_dataset
from persistor.embeddings.samples import as_steps, image_files, image_samples
from persistor.errors import InputError, ModelError, listed
from persistor.graphdef.tensorflow import tf
from persistor.inputs.fitting import fit
from persistor.models.protocol import Model
from persistor.reports.sentences import sentence
from persistor.results import Cause
from persistor.tensors import TensorSpec, as_array, is_float, shape_text

Batch = dict[TensorSpec, np.ndarray]

_FEATURES_LABELS_WEIGHTS = 3

_MAX_RELATIVE_NOISE = 0.01


@dataclass(frozen=True)
class CollectionSpec:
    """Which tensor of which model to collect, and how to feed the data."""

    model: Model
    output: str
    constants: Mapping[str, np.ndarray]
    batch_size: int
    limit: int | None
    preprocess: str | Mapping[str, object] | None


@dataclass(frozen=True)
class BatchStream:
    batches: Iterator[Batch]
    constants: Mapping[str, np.ndarray]
    total: int | None
    """The number of samples, if it is known in advance."""


def open_stream(data: object, job: CollectionSpec) -> BatchStream:
    if isinstance(data, str | os.PathLike):
        return _from_folder(Path(data).expanduser(), job)
    if job.preprocess is not None:
        raise InputError("preprocess is for a folder of images. Arrays are fed as they are.")
    if callable(data) and not isinstance(data, Iterable):
        data = call_input_fn(data, job.batch_size)
    if is_dataset(data):
        return _from_batches(dataset_batches(data, job.limit), job)
    if isinstance(data, list) and is_list_of_inputs(job.model, data, list(job.constants)):
        data = tuple(data)
    if isinstance(data, Mapping | tuple) or hasattr(data, "shape") or _is_plain_list(data):
        return _from_arrays(data, job)
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        # Keras's loaders know their length, but iterating over one never ends.
        return _from_batches((data[index] for index in range(len(data))), job)
    if not isinstance(data, Iterable):
        raise InputError(
            f"a {type(data).__name__} is not a data set. Give arrays, batches, a tf.data.Dataset, "
            "an input_fn or a folder of images."
        )
    return _from_batches(iter(data), job)


def _fixed_batch_size(specs: Iterable[TensorSpec]) -> int | None:
    return next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)


def _sample_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _is_plain_list(data: object) -> bool:
    """Whether it is a list of numbers or strings, or a list of such lists."""
    first = data
    for _ in range(2):
        first = first[0] if isinstance(first, list) and first else first
    return isinstance(data, list) and isinstance(first, int | float | str | bytes)


def _from_folder(folder: Path, job: CollectionSpec) -> BatchStream:
    files, steps = image_files(folder)[: job.limit], as_steps(job.preprocess)
    spec = only_input(job.model, job.output, list(job.constants))
    if job.preprocess is None and is_float(spec.dtype):
        warnings.warn(
            f"'{spec.name}' gets the pixels as 0..255. If the model expects another range, choose "
            "a preprocess, such as 'hub' for 0..1; 'resize_only' keeps this one.",
            stacklevel=4,
        )
    samples = ({spec: sample} for sample in image_samples(files, steps, spec))
    size = _fixed_batch_size([spec]) or job.batch_size
    return BatchStream(_stacked(samples, size), job.constants, len(files))


def _from_arrays(data: object, job: CollectionSpec) -> BatchStream:
    binding = bind(job.model, job.output, data, job.constants)
    is_one_input, fed = len(binding.places) == 1, list(job.constants)
    if isinstance(data, tuple) and is_one_input and not is_list_of_inputs(job.model, data, fed):
        _check_features_and_labels(data)
    arrays = binding.pick(data)
    size = _fixed_batch_size(arrays) or job.batch_size
    total = min(_common_length(arrays), job.limit or sys.maxsize)
    return BatchStream(_limited(_sliced(arrays, size), job.limit), binding.constants, total)


def _check_features_and_labels(data: tuple[object, ...]) -> None:
    lengths = {shape_of(part)[:1] for part in data if hasattr(part, "shape")}
    if len(lengths) > 1 or len(data) > _FEATURES_LABELS_WEIGHTS:
        raise InputError(
            "a tuple is read as (features, labels), with the same number of rows in each. "
            "Give batches as a list."
        )
    shapes = [tuple(part.shape) for part in data if hasattr(part, "shape")]
    if len(shapes) > 1 and shapes[0] == shapes[1] and data[0] is not data[1]:
        warnings.warn(
            "a tuple is read as (features, labels), so only its first array is run. "
            "If the arrays are batches, give them as a list.",
            stacklevel=5,
        )


def _from_batches(items: Iterator[object], job: CollectionSpec) -> BatchStream:
    first = next(items, None)
    if first is None:
        raise InputError("the data set is empty. If it is an iterator, it may have been used up.")
    binding = bind(job.model, job.output, first, job.constants)
    arrays = binding.pick(first)
    size = _fixed_batch_size(arrays) or job.batch_size
    parts = map(binding.pick, itertools.chain([first], items))
    if all(_is_one_sample(values, spec) for spec, values in arrays.items()):
        batches = _stacked(itertools.islice(parts, job.limit), size)
    else:
        batches = (batch for part in parts for batch in _sliced(part, size))
    return BatchStream(_limited(batches, job.limit), binding.constants, job.limit)


def _is_one_sample(values: object, spec: TensorSpec) -> bool:
    shape = shape_of(values)
    if fits_sample(shape[1:], spec) and shape:
        return False
    is_grey_image = batch_shape(shape, spec) is None and fits_sample((*shape, 1), spec)
    return not shape or fits_sample(shape, spec) or is_grey_image


def _common_length(arrays: Mapping[TensorSpec, object]) -> int:
    lengths = {spec.name: shape_of(values)[:1] for spec, values in arrays.items()}
    if () in lengths.values() or len(set(lengths.values())) > 1:
        shapes = listed(f"'{s.name}' {shape_text(shape_of(v))}" for s, v in arrays.items())
        raise InputError(f"the inputs need a row for each sample, and their shapes are {shapes}.")
    return next(iter(lengths.values()))[0]


def _sliced(arrays: Mapping[TensorSpec, InputValues], size: int) -> Iterator[Batch]:
    for spec, values in arrays.items():
        if isinstance(values, tf.SparseTensor):
            raise InputError(f"'{spec.name}' is given a SparseTensor. Use tf.sparse.to_dense.")
    for start in range(0, _common_length(arrays), size):
        yield {spec: _shaped(values[start : start + size], spec) for spec, values in arrays.items()}


def _stacked(samples: Iterable[Mapping[TensorSpec, object]], size: int) -> Iterator[Batch]:
    """Groups single samples into batches. A sample of another shape starts a new batch."""
    # Samples are copied, because a generator may fill the same buffer again.
    copies = ({s: as_array(v, s.name).copy() for s, v in sample.items()} for sample in samples)
    for _, alike in itertools.groupby(copies, lambda sample: [v.shape for v in sample.values()]):
        while group := list(itertools.islice(alike, size)):
            yield {s: _shaped(np.stack([sample[s] for sample in group]), s) for s in group[0]}


def _shaped(values: object, spec: TensorSpec) -> np.ndarray:
    array = as_array(values, spec.name)
    shape = batch_shape(array.shape, spec)
    if shape is None:
        raise InputError(
            f"input '{spec.name}' takes shape {shape_text(spec.shape)}, and each sample has shape "
            f"{shape_text(array.shape[1:])}. Reshape the data, with the samples along axis 0."
        )
    return array.reshape(shape)


def _limited(batches: Iterator[Batch], limit: int | None) -> Iterator[Batch]:
    if limit is None:
        yield from batches
        return
    for batch in batches:
        yield {spec: values[:limit] for spec, values in batch.items()}
        limit -= _sample_count(batch)
        if limit <= 0:
            return


def collect_rows(job: CollectionSpec, stream: BatchStream, progress: bool) -> np.ndarray:
    chunks: list[np.ndarray] = []
    reported: set[Cause] = set()
    with tqdm(desc=job.output, total=stream.total, unit=" samples", disable=not progress) as bar:
        for batch in stream.batches:
            count = _sample_count(batch)
            try:
                rows, run_warnings = _run(job, stream, batch, _fixed_batch_size(batch) or count)
            except ModelError:
                # A graph may have its batch size built in, although its input does not say so.
                if not chunks or count >= len(chunks[0]):
                    raise
                rows, run_warnings = _run(job, stream, batch, len(chunks[0]))
            if chunks and rows.shape[1] != chunks[0].shape[1]:
                raise ModelError(
                    f"'{job.output}' has {chunks[0].shape[1]:,} values for the first sample "
                    f"and {rows.shape[1]:,} for sample {sum(map(len, chunks)):,}. Give samples of "
                    "one size, or name a tensor after pooling."
                )
            if not chunks and not run_warnings:
                _check_batch_axis(job, stream, batch, rows)
            for warning in (warning for warning in run_warnings if warning not in reported):
                reported.add(warning)
                warnings.warn(sentence(warning), stacklevel=3)
            chunks.append(rows)
            bar.update(count)
    if not chunks:
        raise InputError("the data set is empty. Give at least one sample.")
    return np.concatenate(chunks)


def _check_batch_axis(
    job: CollectionSpec, stream: BatchStream, batch: Batch, rows: np.ndarray
) -> None:
    """Warns if the tensor's first axis has the batch's length, but is not the batch axis."""
    if len(rows) < 2 or not is_float(rows.dtype) or not np.isfinite(rows).all():
        return
    rotated = {spec: np.roll(values, 1, axis=0) for spec, values in batch.items()}
    again = _run(job, stream, rotated, _fixed_batch_size(batch) or len(rows))[0]
    wanted = np.roll(rows, 1, axis=0).astype(np.float64)
    if (
        again.shape != rows.shape
        or np.abs(again - wanted).sum() > _MAX_RELATIVE_NOISE * np.abs(wanted).sum()
    ):
        warnings.warn(
            f"the rows of '{job.output}' do not follow the samples when their order changes. "
            "Its first axis is not the batch, or it is random.",
            stacklevel=4,
        )


def _run(
    job: CollectionSpec, stream: BatchStream, batch: Batch, size: int
) -> tuple[np.ndarray, tuple[Cause, ...]]:
    """Returns the batch's rows and warnings. The batch is padded to `size` for the run."""
    count = _sample_count(batch)
    filled = np.minimum(np.arange(size), count - 1) if size > count else slice(None)
    inputs = {spec.name: fit(values[filled], spec) for spec, values in batch.items()}
    run = job.model.run({**stream.constants, **inputs}, [job.output])
    values = run.predictions[job.output]
    if values.shape[:1] != (size,):
        raise ModelError(
            f"'{job.output}' has shape {shape_text(values.shape)} for a batch of {size}, so it "
            "has no row for each sample. Name a tensor whose first axis is the batch."
        )
    # The tensor may be the input itself, and a generator may reuse that buffer, so it is copied.
    return values[:count].reshape(count, -1).copy(), run.warnings
