"""Runs a model over a data set in any supported form, and keeps one row for each sample.

A data set is first turned into a stream of batches, each with one array for each model input.
"""

import contextlib
import inspect
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
import orjson
from tqdm import tqdm

from persistor.embeddings.binding import (
    InputBinding,
    InputValues,
    batch_shape,
    fits_sample,
    shape_of,
)
from persistor.embeddings.samples import image_files
from persistor.errors import InputError, ModelError, describe, listed
from persistor.execution.session import error_text, session_config
from persistor.graphdef.interface import PIPELINE_OPS
from persistor.graphdef.tensorflow import tf
from persistor.inputs.fitting import fit
from persistor.inputs.preprocessing import image_batch
from persistor.manifest.input_rules import parse_preprocess
from persistor.manifest.spec import Preprocess
from persistor.reports.sentences import sentence
from persistor.results import Cause
from persistor.tensors import TensorSpec, as_array, is_float, shape_text

Batch = dict[TensorSpec, np.ndarray]
BatchStream = tuple[Iterator[Batch], int | None]
"""The batches, and the number of samples if it is known in advance."""

_FEATURES_LABELS_WEIGHTS = 3
_MAX_RELATIVE_NOISE = 0.01

_ESTIMATOR_ARGUMENTS = {"mode": "eval", "config": None, "input_context": None}


def folder_batches(
    folder: Path,
    preprocess: str | Mapping[str, object] | None,
    binding: InputBinding,
    size: int,
    limit: int | None,
) -> BatchStream:
    files, spec = image_files(folder)[:limit], binding.only_input()
    if isinstance(preprocess, Mapping):
        preprocess = orjson.dumps(dict(preprocess), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    steps = Preprocess() if preprocess is None else parse_preprocess(preprocess)
    if preprocess is None and is_float(spec.dtype):
        warnings.warn(
            f"'{spec.name}' gets the pixels as 0..255. If the model expects another range, set "
            "the option `preprocess`, such as 'hub' for 0..1. To keep 0..255, use 'resize_only'.",
            stacklevel=3,
        )
    any_batch = replace(spec, shape=(None, *spec.shape[1:])) if spec.shape else spec
    batches = (image_batch([file], steps, any_batch) for file in files)
    samples = ({spec: batch.reshape(batch.shape[1:])} for batch in batches)
    return _stacked(samples, _fixed_batch_size([spec]) or size), len(files)


def data_batches(data: object, binding: InputBinding, size: int, limit: int | None) -> BatchStream:
    if callable(data) and not isinstance(data, Iterable):
        data = call_input_fn(data, size)
    if isinstance(data, list) and binding.is_list_of_inputs(data):
        data = tuple(data)
    if is_dataset(data):
        data = dataset_batches(data, limit)
    elif isinstance(data, Mapping | tuple) or hasattr(data, "shape") or _is_plain_list(data):
        return _from_arrays(data, binding, size)
    elif isinstance(data, Sized) and hasattr(data, "__getitem__"):
        # Keras's loaders know their length, but iterating over one never ends.
        data = map(data.__getitem__, range(len(data)))
    if not isinstance(data, Iterable):
        raise InputError(
            f"a {type(data).__name__} is not a data set. Give arrays, batches, a tf.data.Dataset, "
            "an input_fn or a folder of images."
        )
    return _from_batches(iter(data), binding, size, limit), limit


def _fixed_batch_size(specs: Iterable[TensorSpec]) -> int | None:
    return next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)


def _sample_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _is_plain_list(data: object) -> bool:
    first = data
    for _ in range(2):
        first = first[0] if isinstance(first, list) and first else first
    return isinstance(data, list) and isinstance(first, int | float | str | bytes)


def _from_arrays(data: object, binding: InputBinding, size: int) -> BatchStream:
    binding.bind(data)
    arrays = binding.pick(data)
    if isinstance(data, tuple) and len(arrays) == 1 and not binding.is_list_of_inputs(data):
        _check_features_and_labels(data)
    return _sliced(arrays, _fixed_batch_size(arrays) or size), _common_length(arrays)


def _check_features_and_labels(data: tuple[object, ...]) -> None:
    shapes = [shape_of(part) for part in data if hasattr(part, "shape")]
    if len({shape[:1] for shape in shapes}) > 1 or len(data) > _FEATURES_LABELS_WEIGHTS:
        raise InputError(
            "a tuple is read as (features, labels) with equal row counts, and this one does not "
            "fit that form. Give batches as a list."
        )
    if len(shapes) > 1 and shapes[0] == shapes[1] and data[0] is not data[1]:
        warnings.warn(
            "a tuple is read as (features, labels), so only its first array is run. "
            "If the arrays are batches, give them as a list.",
            stacklevel=5,
        )


def _from_batches(
    items: Iterator[object], binding: InputBinding, size: int, limit: int | None
) -> Iterator[Batch]:
    first = next(items, None)
    if first is None:
        raise InputError("the data set is empty. If it is an iterator, it may have been used up.")
    binding.bind(first)
    arrays = binding.pick(first)
    size = _fixed_batch_size(arrays) or size
    parts = map(binding.pick, itertools.chain([first], items))
    if all(_is_one_sample(values, spec) for spec, values in arrays.items()):
        return _stacked(itertools.islice(parts, limit), size)
    return (batch for part in parts for batch in _sliced(part, size))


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
        raise InputError(f"each input needs one row for each sample, but the shapes are {shapes}.")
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


def collect_rows(
    binding: InputBinding, stream: BatchStream, limit: int | None, progress: bool
) -> np.ndarray:
    chunks: list[np.ndarray] = []
    reported: set[Cause] = set()
    (batches, total), remaining = stream, limit or sys.maxsize
    total = total and min(total, remaining)
    with tqdm(desc=binding.output, total=total, unit=" samples", disable=not progress) as bar:
        for whole in batches:
            batch = {spec: values[:remaining] for spec, values in whole.items()}
            count = _sample_count(batch)
            try:
                rows, run_warnings = _run(binding, batch, _fixed_batch_size(batch) or count)
            except ModelError:
                # A graph may have its batch size built in, although its input does not say so.
                if not chunks or count >= len(chunks[0]):
                    raise
                rows, run_warnings = _run(binding, batch, len(chunks[0]))
            if chunks and rows.shape[1] != chunks[0].shape[1]:
                raise ModelError(
                    f"'{binding.output}' has {chunks[0].shape[1]:,} values for the first sample "
                    f"and {rows.shape[1]:,} for sample {sum(map(len, chunks)):,}. Give samples of "
                    "one size, or choose a tensor after pooling."
                )
            if not chunks and not run_warnings:
                _check_batch_axis(binding, batch, rows)
            for warning in (warning for warning in run_warnings if warning not in reported):
                reported.add(warning)
                warnings.warn(sentence(warning), stacklevel=3)
            chunks.append(rows)
            bar.update(count)
            if not (remaining := remaining - count):
                break
    if not chunks:
        raise InputError("the data set is empty. Give at least one sample.")
    return np.concatenate(chunks)


def _check_batch_axis(binding: InputBinding, batch: Batch, rows: np.ndarray) -> None:
    """Runs `batch` again in another order, and warns if the output rows do not move with it."""
    if len(rows) < 2 or not is_float(rows.dtype) or not np.isfinite(rows).all():
        return
    rotated = {spec: np.roll(values, 1, axis=0) for spec, values in batch.items()}
    again = _run(binding, rotated, _fixed_batch_size(batch) or len(rows))[0]
    wanted = np.roll(rows, 1, axis=0).astype(np.float64)
    if (
        again.shape != rows.shape
        or np.abs(again - wanted).sum() > _MAX_RELATIVE_NOISE * np.abs(wanted).sum()
    ):
        warnings.warn(
            f"the rows of '{binding.output}' do not follow the samples when their order changes. "
            "Either its first axis is not the batch, or it is random. Choose another tensor.",
            stacklevel=4,
        )


def _run(binding: InputBinding, batch: Batch, size: int) -> tuple[np.ndarray, tuple[Cause, ...]]:
    """Runs `batch`, padded to `size` samples. Returns one flat row per sample, and any warnings."""
    count = _sample_count(batch)
    filled = np.minimum(np.arange(size), count - 1) if size > count else slice(None)
    inputs = {spec.name: fit(values[filled], spec) for spec, values in batch.items()}
    run = binding.model.run({**binding.constants, **inputs}, [binding.output])
    values = run.predictions[binding.output]
    if values.shape[:1] != (size,):
        raise ModelError(
            f"'{binding.output}' has shape {shape_text(values.shape)} for a batch of {size}, so it "
            "has no row for each sample. Pass a tensor whose first axis is the batch."
        )
    # The tensor may be the input itself, and a generator may reuse that buffer, so it is copied.
    return values[:count].reshape(count, -1).copy(), run.warnings


def call_input_fn(input_fn: Callable[..., object], batch_size: int) -> object:
    """Calls `input_fn`, in a TensorFlow 1 graph if it needs one, and returns its data."""
    offered = {
        **_ESTIMATOR_ARGUMENTS,
        "params": {"batch_size": batch_size},
        "batch_size": batch_size,
    }
    parameters = inspect.signature(input_fn).parameters.values()
    arguments = {
        p.name: offered[p.name] for p in parameters if p.name in offered and p.default is p.empty
    }
    try:
        inspect.signature(input_fn).bind(**arguments)
    except TypeError as error:
        raise InputError(f"the input_fn is {error}. Pass that argument with a lambda.") from error

    def build() -> object:
        return input_fn(**arguments)

    if not tf.executing_eagerly():
        return _run_as_graph(build)
    try:
        data = build()
    except RuntimeError as error:
        if "eager" not in str(error).lower():
            raise
        return _run_as_graph(build)
    # Called eagerly, `iterator.get_next()` gives the first batch, and the rest would be lost.
    tensors = [] if isinstance(data, list) else list(filter(tf.is_tensor, tf.nest.flatten(data)))
    if not tensors:
        return data
    # If a second call returns the same tensors, they were made in advance and are all the data.
    again = filter(tf.is_tensor, tf.nest.flatten(build()))
    return data if all(map(operator.is_, tensors, again)) else _run_as_graph(build)


def is_dataset(data: object) -> "TypeGuard[tf.data.Dataset[object]]":
    return isinstance(data, tf.data.Dataset)


def dataset_batches(dataset: "tf.data.Dataset[object]", limit: int | None) -> Iterator[object]:
    if not tf.executing_eagerly():
        raise InputError("a tf.data.Dataset needs eager execution. Pass an input_fn that makes it.")
    if limit is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("the data set repeats for ever. Set `limit` to a number of samples.")
    return iter(dataset)


def _run_as_graph(build: Callable[[], object]) -> Iterator[object]:
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        try:
            batch = build()
            if is_dataset(batch):
                batch = v1.data.make_initializable_iterator(batch).get_next()
            batch = tf.nest.map_structure(lambda x: () if x is None else tf.identity(x), batch)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the input_fn cannot build its tensors in a graph ({describe(error)[:200]}). "
                "Change the input_fn to return the tf.data.Dataset or the arrays."
            ) from error
        operations = graph.get_operations()
        iterators = [operation for operation in operations if operation.type == "MakeIterator"]
        variables = [v1.global_variables_initializer(), v1.local_variables_initializer()]
        tables = v1.tables_initializer()
    has_more = any(operation.type in PIPELINE_OPS for operation in operations)
    coordinator = tf.train.Coordinator()
    with contextlib.closing(v1.Session(graph=graph, config=session_config())) as session:
        try:
            for initialisers in (variables, tables, iterators):
                session.run(initialisers)
            for runner in graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
                runner.create_threads(session, coordinator, daemon=True, start=True)
            yield session.run(batch)
            while has_more:
                yield session.run(batch)
        except tf.errors.OutOfRangeError:
            coordinator.raise_requested_exception()
        except tf.errors.OpError as error:
            raise InputError(f"the input_fn cannot run: {error_text(error)[:600]}") from error
        finally:
            coordinator.request_stop()
