"""Finds goldens that a wrong model could match under their tolerance."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

import numpy as np

from persistor.compare.allowance import allowance_for
from persistor.compare.causes import WeakGolden, Weakness, WeaknessKind
from persistor.compare.differences import blocks, pooled, widen
from persistor.compare.kinds.top_k import class_counts
from persistor.compare.tolerance import EXACT, Tolerance, ToleranceFor, comparison
from persistor.compare.verdicts import (
    check_tolerances,
    compare_tensor,
    effective_tolerances,
    share_of,
    why_unsuitable,
)
from persistor.results import Agreement
from persistor.tensors import Arrays, is_inexact

# A golden is weak if these shares of its values are below a written atol. Exact zeros are normal
# after a ReLU, so they count only towards the second, higher limit.
_MOST_TINY, _MOST_TINY_OR_ZERO = 0.5, 0.9
_VALUES_SAMPLED = 4096
# With fewer samples than this, they may well be alike by chance.
_FEWEST_SAMPLES = 5


def weak_goldens(
    predictions: Arrays, tolerance_for: ToleranceFor, allowed: Container[str] = ()
) -> tuple[WeakGolden, ...]:
    """Returns a warning for each output that a wrong model could match, unless in `allowed`.

    Raises UsageError if a tolerance does not suit its outputs.
    """
    check_tolerances(predictions, tolerance_for)
    tolerances = effective_tolerances(predictions, tolerance_for)
    return tuple(
        WeakGolden(name, weakness)
        for name in predictions
        if name not in allowed and (weakness := _weakness(name, predictions, tolerances[name]))
    )


def _weakness(name: str, outputs: Arrays, tolerance: Tolerance) -> Weakness | None:
    values = outputs[name]
    if not tolerance.reads_values:
        return None
    if values.size == 0:
        return Weakness(WeaknessKind.NO_VALUES)
    if is_inexact(values.dtype) and all((block != block).all() for (block,) in blocks(values)):
        return Weakness(WeaknessKind.ALL_NAN)
    if not tolerance.is_by_value and not why_unsuitable(values, tolerance):
        kind = comparison(tolerance.compare)
        if found := kind.weakness_among(name, outputs, tolerance):
            return found
        if tolerance.snr is None and not tolerance.bounds_join:
            return kind.weakness(values, tolerance)
    tolerance = tolerance.by_values()
    return (_float_weakness if is_inexact(values.dtype) else _exact_weakness)(values, tolerance)


@np.errstate(all="ignore")
def _float_weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    tiny = zero = 0
    low, high = np.full(2, np.inf), np.full(2, -np.inf)
    for (block,) in blocks(values):
        wide = widen(block)
        if tolerance.atol and tolerance.snr is None:
            tiny += int((np.abs(wide) < tolerance.atol).sum())
            zero += int((wide == 0).sum())
        low = np.minimum(low, [wide.real.min(), wide.imag.min()])
        high = np.maximum(high, [wide.real.max(), wide.imag.max()])
    middle, radius = (low + high) / 2, np.hypot(*(high - low)) / 2
    is_flat = np.all(low == high)
    # The default allows less than 1% of the largest value, and so needs no look at a wider range.
    may_be_flat = tolerance.has_bounds or radius < 0.1 * np.hypot(*middle)
    if not is_flat and may_be_flat and tolerance.snr is None:
        is_flat = radius <= allowance_for(values, tolerance).at(np.hypot(*middle)).min()
    if values.size > 1 and is_flat:
        return Weakness(WeaknessKind.NEARLY_CONSTANT, constant=float(middle[0]))
    if tiny - zero > _MOST_TINY * values.size or tiny > _MOST_TINY_OR_ZERO * values.size:
        return Weakness(WeaknessKind.BELOW_ATOL, tiny, values.size, tolerance.atol or 0.0)
    return None


def _exact_weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    flat = values.reshape(-1)
    candidates, counts = np.unique(flat[:: -(-flat.size // _VALUES_SAMPLED)], return_counts=True)
    commonest = candidates[[np.argmax(counts)]]
    others = sum(np.count_nonzero(block != commonest) for (block,) in blocks(flat))
    if flat.size == 1 or others / flat.size > tolerance.mismatch:
        return None
    return Weakness(WeaknessKind.NEARLY_CONSTANT, constant=commonest[0])


class ConstantAnswers:
    """Finds the outputs on which a target could pass without reading its inputs.

    It looks at all cases and runs together, so one empty picture among others does no harm.
    """

    def __init__(self, tolerance_for: ToleranceFor, allowed: Container[str] = ()) -> None:
        self._tolerance_for, self._allowed = tolerance_for, allowed
        self._weak_so_far: dict[str, WeakGolden] | None = None
        self._first_samples: dict[str, np.ndarray] = {}
        self._sample_counts: Counter[str] = Counter()
        self._shares: dict[str, list[Agreement]] = defaultdict(list)
        self._classes: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self._can_fail: set[str] = set()

    def add(self, golden: Arrays) -> None:
        """Adds one case or run. Raises UsageError if a tolerance does not suit the first one."""
        if self._weak_so_far != {}:
            weak = {w.output: w for w in weak_goldens(golden, self._tolerance_for, self._allowed)}
            before = weak if self._weak_so_far is None else self._weak_so_far
            self._weak_so_far = {n: w for n, w in before.items() if _is_alike(w, weak.get(n))}
        if names := [n for n in golden if n not in self._can_fail and n not in self._allowed]:
            tolerances = effective_tolerances(golden, self._tolerance_for)
            for name in names:
                # The scores and classes of boxes can be constant, as long as the boxes are not.
                is_own = tolerances[name] == self._tolerance_for(name)
                if not (is_own and self._first_sample_may_pass(name, golden[name])):
                    self._can_fail.add(name)

    def _first_sample_may_pass(self, name: str, values: np.ndarray) -> bool:
        tolerance, samples = self._tolerance_for(name), np.atleast_1d(values)
        if not tolerance.reads_values or tolerance.named_outputs or not samples.size:
            return False
        if samples.ndim == 1 and tolerance.compare not in ("values", "decisions"):
            samples = samples[np.newaxis]
        first = self._first_samples.setdefault(name, samples[:1].copy())
        if first.shape[1:] != samples.shape[1:]:
            return False
        self._sample_counts[name] += len(samples)
        if tolerance.snr is not None:  # A constant answer gets 0 dB, unless all samples are equal.
            tolerance = EXACT
        if (
            not tolerance.bounds_join
            and tolerance.compare == "top_k"
            and not why_unsuitable(values, tolerance)
        ):
            self._classes[name].update(class_counts(values, tolerance))
            return True
        result = compare_tensor(name, samples, np.broadcast_to(first, samples.shape), tolerance)
        if (share := share_of(result, samples, tolerance)) and share.needed < 1:
            self._shares[name].append(share)
            return True
        return result.passed

    def weaknesses(self) -> Iterator[WeakGolden]:
        weak = self._weak_so_far or {}
        yield from (found for found in weak.values() if _cannot_fail(found.weakness))
        for name, total in self._sample_counts.items():
            is_said = name in weak and _cannot_fail(weak[name].weakness)
            if is_said or name in self._can_fail or total < _FEWEST_SAMPLES:
                continue
            if counts := self._classes[name]:
                tolerance, [(classes, count)] = self._tolerance_for(name), counts.most_common(1)
                if count / counts.total() >= tolerance.setting("min", 1.0 - tolerance.mismatch):
                    kind = WeaknessKind.SAME_CLASSES
                    yield WeakGolden(name, Weakness(kind, count, counts.total(), constant=classes))
            elif not self._shares[name] or pooled(self._shares[name]).is_enough:
                yield WeakGolden(name, Weakness(WeaknessKind.FIRST_SAMPLE_PASSES, total=total))


def _is_alike(one: WeakGolden, other: WeakGolden | None) -> bool:
    """Returns whether two cases are weak in a way that lets one wrong answer pass both."""
    if other is None:
        return False
    kinds = {one.weakness.kind, other.weakness.kind}
    if kinds & {WeaknessKind.NEARLY_CONSTANT, WeaknessKind.SAME_DECISIONS}:
        return len(kinds) == 1 and bool(one.weakness.constant == other.weakness.constant)
    return True


def _cannot_fail(weakness: Weakness) -> bool:
    """Returns False for a weakness that still leaves a constant answer failing."""
    if weakness.kind is WeaknessKind.BELOW_ATOL:
        return weakness.count == weakness.total
    return weakness.kind not in (WeaknessKind.INTEGER_SCORES, WeaknessKind.TIED_SCORES)
