"""Runs a stream of batches, and gathers a row of the tensor for each sample."""

import warnings

import numpy as np
from tqdm import tqdm

from persistor.embeddings.batches import Batch, Request, Stream, count_of, fixed_batch_size
from persistor.errors import InputError, ModelError
from persistor.inputs.fitting import fit
from persistor.tensors import is_float, shape_text

_NOISE = 0.01


def collect_rows(request: Request, stream: Stream, progress: bool) -> np.ndarray:
    chunks: list[np.ndarray] = []
    told: set[str] = set()
    with tqdm(
        desc=request.output, total=stream.total, unit=" samples", disable=not progress
    ) as bar:
        for batch in stream.batches:
            count = count_of(batch)
            try:
                rows, said = _run(request, stream, batch, fixed_batch_size(batch) or count)
            except ModelError:
                # A graph may have its batch size built in, although its input does not say so.
                if not chunks or count >= len(chunks[0]):
                    raise
                rows, said = _run(request, stream, batch, len(chunks[0]))
            if chunks and rows.shape[1] != chunks[0].shape[1]:
                raise ModelError(
                    f"'{request.output}' has {chunks[0].shape[1]:,} values for the first sample "
                    f"and {rows.shape[1]:,} for sample {sum(map(len, chunks)):,}. Give samples of "
                    "one size, or name a tensor after pooling."
                )
            if not chunks and not said:
                _warn_unless_rows_follow(request, stream, batch, rows)
            for warning in (warning for warning in said if warning not in told):
                told.add(warning)
                warnings.warn(warning, stacklevel=3)
            chunks.append(rows)
            bar.update(count)
    if not chunks:
        raise InputError("the data set is empty. Give at least one sample.")
    return np.concatenate(chunks)


def _warn_unless_rows_follow(
    request: Request, stream: Stream, batch: Batch, rows: np.ndarray
) -> None:
    """Warns where the first axis is one of time or features, and only as long as the batch."""
    if len(rows) < 2 or not is_float(rows.dtype) or not np.isfinite(rows).all():
        return
    turned = {spec: np.roll(values, 1, axis=0) for spec, values in batch.items()}
    again = _run(request, stream, turned, fixed_batch_size(batch) or len(rows))[0]
    wanted = np.roll(rows, 1, axis=0).astype(np.float64)
    if again.shape != rows.shape or np.abs(again - wanted).sum() > _NOISE * np.abs(wanted).sum():
        warnings.warn(
            f"the rows of '{request.output}' do not follow the samples when their order changes. "
            "Its first axis is not the batch, or it is random.",
            stacklevel=4,
        )


def _run(
    request: Request, stream: Stream, batch: Batch, size: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The batch's rows, and the run's warnings. It is filled to `size` with its last sample."""
    count = count_of(batch)
    filled = np.minimum(np.arange(size), count - 1) if size > count else slice(None)
    inputs = {spec.name: fit(values[filled], spec) for spec, values in batch.items()}
    run = request.model.run({**stream.constants, **inputs}, [request.output])
    values = run.predictions[request.output]
    if values.shape[:1] != (size,):
        raise ModelError(
            f"'{request.output}' has shape {shape_text(values.shape)} for a batch of {size}, so it "
            "has no row for each sample. Name a tensor whose first axis is the batch."
        )
    # A copy, since the tensor may be the input itself, whose buffer a generator may fill again.
    return values[:count].reshape(count, -1).copy(), run.warnings
