"""Decides whether a runtime is wrong only because it computes in a narrower dtype."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from persistor.compare import Tolerance, compare_all
from persistor.compare.tolerance import EXACT
from persistor.compare.verdicts import are_alike
from persistor.errors import ModelError
from persistor.execution.subgraphs import Subgraph, run_on_tensorflow
from persistor.runtimes.causes import Narrowing
from persistor.runtimes.interface import Answer
from persistor.tensors import DTYPES, dtype_name, is_inexact


def lossy_narrowing(
    subgraph: Subgraph, answer: Answer, failed: Collection[str]
) -> Narrowing | None:
    """Returns the narrowed dtypes if they alone explain why the `failed` outputs are wrong.

    TensorFlow runs again, with its inputs and outputs cast to the runtime's narrower dtypes. The
    runtime must match that run: within the default tolerance if floats were narrowed, and
    otherwise exactly. If it does not, the result is None. `failed` has the fixture's output names.
    """
    lossy = {wide: used for wide, used in answer.narrowed.items() if _loses_values(wide, used)}
    if not (lossy and failed):
        return None
    inputs = {name: _narrowed(values, lossy) for name, values in subgraph.inputs.items()}
    try:
        ideal = subgraph.by_stored_name(run_on_tensorflow(replace(subgraph, inputs=inputs)))
    except ModelError:
        return None
    tolerance = Tolerance() if any(is_inexact(DTYPES[wide]) for wide in lossy) else EXACT
    actual = subgraph.by_stored_name(answer.arrays)
    best = {name: _best_possible(ideal[name], actual.get(name), lossy) for name in failed}
    verdicts = compare_all(best, actual, lambda _: tolerance)
    return Narrowing(lossy) if all(verdict.passed for verdict in verdicts) else None


def _loses_values(wide: str, used: str) -> bool:
    return {wide, used} <= set(DTYPES) - {"string"} and not np.can_cast(DTYPES[wide], DTYPES[used])


def _best_possible(
    ideal: np.ndarray, actual: np.ndarray | None, lossy: Mapping[str, str]
) -> np.ndarray:
    """Returns `ideal` rounded to the narrower dtype. Integers that overflow come from `actual`."""
    best = _narrowed(ideal, lossy)
    if is_inexact(ideal.dtype) or actual is None or not are_alike(ideal, actual):
        return best
    return np.where(best == ideal, best, actual)


def _narrowed(values: np.ndarray, lossy: Mapping[str, str]) -> np.ndarray:
    used = lossy.get(dtype_name(values.dtype))
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[used]).astype(values.dtype) if used else values
