"""Stores and compares the tensors *behind* an output: those that feed its softmax or the like.

`graphdef.saturation` finds these tensors. This module does not load TensorFlow.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from persistor.compare import Tolerance, ToleranceFor
from persistor.compare.differences import absolute_error
from persistor.compare.tolerance import FIXED
from persistor.fixtures.record import Behind
from persistor.graphdef import DECISIONS
from persistor.results import TensorResult
from persistor.tensors import Arrays

# Of a larger tensor, such as the logits of a mask, a golden keeps an evenly spread sample.
_MOST_VALUES, _FEWEST_ROWS = 2**14, 16
# Libraries hide a class from a softmax by adding anything from -10,000 to minus infinity.
_MASKED_BELOW = -5000
_SMOOTH = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "Tanh"})
# Rounding to 256 levels changes about 1 value in 4,000 if floats move in their last bits.
_MOST_FLIPPED = 1e-3
_NOT_COMPARED = Tolerance(compare="shape")


def is_large(values: np.ndarray) -> bool:
    return values.size > _MOST_VALUES


def sampled(values: np.ndarray, axis: int | None) -> np.ndarray:
    """Returns a sample of `values`. Given an `axis`, each row of the sample lies along it."""
    if axis is None or values.size == 0:
        return values.reshape(-1)[:: _step(values.size, _MOST_VALUES)].copy()
    table = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    rows = table[:: _step(len(table), max(_MOST_VALUES // table.shape[1], _FEWEST_ROWS))]
    return rows[:, :: _step(table.shape[1], _MOST_VALUES // len(rows))].copy()


def _step(count: int, most: int) -> int:
    """Returns a step that takes at most `most` of `count` items, from every channel and column."""
    step = max(-(-count // most), 1)
    while math.gcd(step, count) > 1 and count:
        step += 1
    return step


def looks_behind(tolerance: Tolerance) -> bool:
    """Returns whether the tensors behind an output with this tolerance are compared.

    A user who loosened a tolerance allows the output to move, and so allows its logits to move.
    """
    return not tolerance.is_weaker_than(FIXED)


def with_behind(tolerance_for: ToleranceFor, behind: Mapping[str, Behind]) -> ToleranceFor:
    """Extends `tolerance_for` to the tensors in `behind`, with the default or no comparison."""

    def extended(name: str) -> Tolerance:
        if name not in behind:
            return tolerance_for(name)
        return Tolerance() if looks_behind(tolerance_for(behind[name].output)) else _NOT_COMPARED

    return extended


def pair_up(
    then: Mapping[str, Behind], golden: Arrays, now: Mapping[str, Behind], actual: Arrays
) -> dict[str, str]:
    """Maps the name of each tensor in `then` to the name of the same tensor in `now`.

    Ends of one op type and size are paired by their values, since another export may list them in
    another order. If an output has gained or lost an end, a decision or a clip may now be fed by
    another tensor, so only the ends in `_SMOOTH` are paired.
    """
    old, new = _by_kind(then, golden), _by_kind(now, actual)
    changed = {kind for kind in (*old, *new) if len(old[kind]) != len(new[kind])}
    rebuilt = {kind.output for kind in changed}
    pairs: dict[str, str] = {}
    for kind, names in old.items():
        if kind in changed or (kind.output in rebuilt and kind.op not in _SMOOTH):
            continue
        for name in names:
            errors = {n: _distance(golden[name], actual[n], then[name].axis) for n in new[kind]}
            pairs[name] = min(errors, key=errors.__getitem__)
            new[kind].remove(pairs[name])
    return pairs


class _Kind(NamedTuple):
    output: str
    op: str
    size: int
    dtype: np.dtype


def _by_kind(behind: Mapping[str, Behind], arrays: Arrays) -> defaultdict[_Kind, list[str]]:
    names = defaultdict(list)
    for name, end in behind.items():
        if name in arrays:
            names[_Kind(end.output, end.op, arrays[name].size, arrays[name].dtype)].append(name)
    return names


def _distance(golden: np.ndarray, actual: np.ndarray, axis: int | None) -> float:
    return float(absolute_error(*aligned(golden, actual, axis)).sum())


@np.errstate(all="ignore")
def aligned(
    golden: np.ndarray, actual: np.ndarray, axis: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both arrays without the differences that cannot reach the output.

    These are the shape, and for logits along `axis` also a common shift and the value of a mask.
    """
    if golden.size != actual.size:
        return golden, actual
    actual = actual.reshape(golden.shape)
    if axis is None or golden.ndim == 0:
        return golden, actual
    is_masked = (golden < _MASKED_BELOW) & (actual < _MASKED_BELOW)
    golden, actual = (np.where(is_masked, np.zeros_like(v), v) for v in (golden, actual))
    difference = actual.astype(np.float64) - golden.astype(np.float64)
    counts = ~is_masked & np.isfinite(difference)
    total = np.sum(difference, axis, where=counts, keepdims=True)
    shift = total / np.maximum(np.sum(counts, axis, keepdims=True), 1)
    return golden, np.where(counts, actual - shift, actual).astype(actual.dtype)


def with_ties_forgiven(
    found: Iterable[TensorResult], behind: Mapping[str, Behind], golden: Arrays
) -> tuple[TensorResult, ...]:
    """Lets an argmax or a threshold differ in a few values, if only rounding moved what feeds it.

    `behind` has the compared tensors behind those outputs that have the default tolerance.
    """
    results = {result.name: result for result in found}
    for output in {end.output for end in behind.values() if end.op in DECISIONS}:
        result = results.get(output)
        ends = [results[name] for name in behind.keys() & results if behind[name].output == output]
        is_rounding = all(end.passed for end in ends) and any(end.max_abs for end in ends)
        if result and is_rounding and result.mismatched <= _MOST_FLIPPED * golden[output].size:
            results[output] = replace(result, passed=True, cause=None, evidence=None)
    return tuple(results.values())
