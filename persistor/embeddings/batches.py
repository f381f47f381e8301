"""Every form of data set, as a stream of batches by input."""

import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.embeddings.binding import (
    Values,
    batch_shape,
    bind,
    is_list_of_inputs,
    only_input,
    shape_of,
    suits,
)
from persistor.embeddings.image_folders import as_steps, image_files, image_samples
from persistor.embeddings.input_functions import call_input_fn, dataset_batches, is_dataset
from persistor.errors import InputError, listed
from persistor.graphdef.tensorflow import tf
from persistor.models.protocol import Model
from persistor.tensors import TensorSpec, as_array, is_float, shape_text

Batch = dict[TensorSpec, np.ndarray]

_FEATURES_LABELS_WEIGHTS = 3


@dataclass(frozen=True)
class Request:
    model: Model
    output: str
    constants: Mapping[str, np.ndarray]
    batch_size: int
    limit: int | None
    preprocess: str | Mapping[str, object] | None


@dataclass(frozen=True)
class Stream:
    batches: Iterator[Batch]
    constants: Mapping[str, np.ndarray]
    total: int | None
    """The number of samples, where it is known beforehand."""


def open_stream(data: object, request: Request) -> Stream:
    if isinstance(data, str | os.PathLike):
        return _from_folder(Path(data).expanduser(), request)
    if request.preprocess is not None:
        raise InputError("preprocess is for a folder of images. Arrays are fed as they are.")
    if callable(data) and not isinstance(data, Iterable):
        data = call_input_fn(data, request.batch_size)
    if is_dataset(data):
        return _from_batches(dataset_batches(data, request.limit), request)
    if isinstance(data, list) and is_list_of_inputs(request.model, data, list(request.constants)):
        data = tuple(data)
    if isinstance(data, Mapping | tuple) or hasattr(data, "shape") or _is_plain_list(data):
        return _from_arrays(data, request)
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        # Keras's loaders know their length, but start again where they are iterated.
        return _from_batches((data[index] for index in range(len(data))), request)
    if not isinstance(data, Iterable):
        raise InputError(
            f"a {type(data).__name__} is not a data set. Give arrays, batches, a tf.data.Dataset, "
            "an input_fn or a folder of images."
        )
    return _from_batches(iter(data), request)


def fixed_batch_size(specs: Iterable[TensorSpec]) -> int | None:
    return next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)


def count_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _is_plain_list(data: object) -> bool:
    """A list of numbers or of texts, or a list of such lists."""
    first = data
    for _ in range(2):
        first = first[0] if isinstance(first, list) and first else first
    return isinstance(data, list) and isinstance(first, int | float | str | bytes)


def _from_folder(folder: Path, request: Request) -> Stream:
    files, steps = image_files(folder)[: request.limit], as_steps(request.preprocess)
    spec = only_input(request.model, request.output, list(request.constants))
    if request.preprocess is None and is_float(spec.dtype):
        warnings.warn(
            f"'{spec.name}' gets the pixels as 0..255. If the model expects another range, choose "
            "a preprocess, such as 'hub' for 0..1; 'resize_only' keeps this one.",
            stacklevel=4,
        )
    samples = ({spec: sample} for sample in image_samples(files, steps, spec))
    size = fixed_batch_size([spec]) or request.batch_size
    return Stream(_stacked(samples, size), request.constants, len(files))


def _from_arrays(data: object, request: Request) -> Stream:
    binding = bind(request.model, request.output, data, request.constants)
    is_one_input, fed = len(binding.places) == 1, list(request.constants)
    if isinstance(data, tuple) and is_one_input and not is_list_of_inputs(request.model, data, fed):
        _refuse_tuple_of_batches(data)
    arrays = binding.pick(data)
    size = fixed_batch_size(arrays) or request.batch_size
    total = min(_common_length(arrays), request.limit or sys.maxsize)
    return Stream(_limited(_sliced(arrays, size), request.limit), binding.constants, total)


def _refuse_tuple_of_batches(data: tuple[object, ...]) -> None:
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


def _from_batches(items: Iterator[object], request: Request) -> Stream:
    first = next(items, None)
    if first is None:
        raise InputError("the data set is empty. If it is an iterator, it may have been used up.")
    binding = bind(request.model, request.output, first, request.constants)
    arrays = binding.pick(first)
    size = fixed_batch_size(arrays) or request.batch_size
    parts = map(binding.pick, itertools.chain([first], items))
    if all(_is_one_sample(values, spec) for spec, values in arrays.items()):
        batches = _stacked(itertools.islice(parts, request.limit), size)
    else:
        batches = (batch for part in parts for batch in _sliced(part, size))
    return Stream(_limited(batches, request.limit), binding.constants, request.limit)


def _is_one_sample(values: object, spec: TensorSpec) -> bool:
    shape = shape_of(values)
    if suits(shape[1:], spec) and shape:
        return False
    is_grey_image = batch_shape(shape, spec) is None and suits((*shape, 1), spec)
    return not shape or suits(shape, spec) or is_grey_image


def _common_length(arrays: Mapping[TensorSpec, object]) -> int:
    lengths = {spec.name: shape_of(values)[:1] for spec, values in arrays.items()}
    if () in lengths.values() or len(set(lengths.values())) > 1:
        shapes = listed(f"'{s.name}' {shape_text(shape_of(v))}" for s, v in arrays.items())
        raise InputError(f"the inputs need a row for each sample, and their shapes are {shapes}.")
    return next(iter(lengths.values()))[0]


def _sliced(arrays: Mapping[TensorSpec, Values], size: int) -> Iterator[Batch]:
    for spec, values in arrays.items():
        if isinstance(values, tf.SparseTensor):
            raise InputError(f"'{spec.name}' is given a SparseTensor. Use tf.sparse.to_dense.")
    for start in range(0, _common_length(arrays), size):
        yield {spec: _shaped(values[start : start + size], spec) for spec, values in arrays.items()}


def _stacked(samples: Iterable[Mapping[TensorSpec, object]], size: int) -> Iterator[Batch]:
    """Single samples in batches. One of another shape starts a new batch."""
    # Copied, since a generator may fill the same buffer again.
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
        limit -= count_of(batch)
        if limit <= 0:
            return
