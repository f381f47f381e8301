"""Tells a runtime's fault from what it must lose by computing in a narrower dtype."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from persistor.compare import Tolerance, compare_all
from persistor.compare.verdicts import are_alike
from persistor.errors import ModelError
from persistor.execution.pieces import Piece, on_tensorflow
from persistor.results import Result, Status
from persistor.runtimes.backend import Answer
from persistor.tensors import DTYPES, dtype_name, is_inexact

_EXACT = Tolerance(rtol=0.0, atol=0.0)


def with_narrowing_explained(result: Result, piece: Piece, answer: Answer) -> Result:
    """A failure is `unsupported` where narrowing is all that is amiss. It is never a pass.

    That is where the runtime gives what TensorFlow gives with narrowed inputs and outputs: within
    the default tolerance, which suits float32, if floats lost precision, and otherwise exactly.
    """
    lossy = {wide: held for wide, held in answer.narrowed.items() if _loses(wide, held)}
    if not (lossy and result.has_fault):
        return result
    inputs = {name: _narrowed(values, lossy) for name, values in piece.inputs.items()}
    try:
        ideal = piece.by_stored_name(on_tensorflow(replace(piece, inputs=inputs)))
    except ModelError:
        return result
    failed = [tensor.name for tensor in result.tensors if tensor.has_fault]
    tolerance = Tolerance() if any(is_inexact(DTYPES[wide]) for wide in lossy) else _EXACT
    given = piece.by_stored_name(answer.arrays)
    best = {name: _best_possible(ideal[name], given.get(name), lossy) for name in failed}
    verdicts = compare_all(best, given, lambda _: tolerance)
    if not all(verdict.passed for verdict in verdicts):
        return result
    dtypes = " and ".join(f"{wide} in {held}" for wide, held in lossy.items())
    message = f"the runtime computes {dtypes}, which is too narrow for this fixture."
    return replace(
        result, status=Status.UNSUPPORTED, message=message, tensors=(), unsupported_ops=result.ops
    )


def _loses(wide: str, held: str) -> bool:
    return {wide, held} <= set(DTYPES) - {"string"} and not np.can_cast(DTYPES[wide], DTYPES[held])


def _best_possible(
    ideal: np.ndarray, given: np.ndarray | None, lossy: Mapping[str, str]
) -> np.ndarray:
    """An integer that overflows the narrower dtype has no right value there, so any will do."""
    best = _narrowed(ideal, lossy)
    if is_inexact(ideal.dtype) or given is None or not are_alike(ideal, given):
        return best
    return np.where(best == ideal, best, given)


def _narrowed(values: np.ndarray, lossy: Mapping[str, str]) -> np.ndarray:
    held = lossy.get(dtype_name(values.dtype))
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[held]).astype(values.dtype) if held else values
