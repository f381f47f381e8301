"""Proposes tolerances that a target would pass, and warns if a constant output would pass too."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.compare import compare_tensor
from persistor.compare.causes import (
    ComparedByValues,
    WeakGolden,
    Weakness,
    WeaknessKind,
    WrongRows,
    WrongValues,
)
from persistor.compare.differences import magnitude, pooled
from persistor.compare.kinds import values as by_values
from persistor.compare.kinds.top_k import class_counts
from persistor.compare.tolerance import OptionValue, Tolerance, ToleranceOverride, round_up
from persistor.compare.verdicts import why_unsuitable
from persistor.results import Agreement, Cause, TensorResult
from persistor.targets import causes
from persistor.targets.causes import Proposal, Reached
from persistor.targets.plan import TargetPlan
from persistor.tensors import Arrays, is_float

# These margins allow for another CPU. Larger ones would hide a real bug among quantisation errors.
_ERROR_MARGIN, _LOSS_MARGIN = 2, 1.25
_LEAST_LOSS = 1e-6
_SAMPLES_TO_SPARE_ONE = 10
# Shares of the largest value. The error of float16 is below the first, and that of int8 above it.
_SMALL_ERROR, _MODERATE_ERROR = 0.002, 0.1
_LEAST_AGREEMENT = 0.5
_SMALLEST_IMAGE_SIDE = 8
_NAMED_AS_SCORES = re.compile("logit|prob|score|softmax|class|pred", re.IGNORECASE)
# With fewer samples than this, they may well be alike by chance.
_FEWEST_SAMPLES = 5


@dataclass(frozen=True)
class OutputProbe:
    """The measurements of one output in one case, from which a threshold is proposed."""

    result: TensorResult
    """The result under the output's current tolerance."""
    others: Mapping[str, Agreement | None]
    """The agreement under each other comparison that may suit the output, the best suited first."""
    largest: float
    size: int
    is_float: bool


class _TooFarError(Exception):
    def __init__(self, figure: Cause) -> None:
        self.figure = figure


def probe(
    result: TensorResult, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> OutputProbe:
    def agreement(kind: str) -> Agreement | None:
        other = ToleranceOverride(compare=kind).over(tolerance)
        return compare_tensor(result.name, golden, actual, other).agreement

    kinds = _suitable_comparisons(result.name, golden) if tolerance.compare == "values" else []
    floats = is_float(golden.dtype)
    largest = float(magnitude(golden).max(initial=0.0)) if floats else 0.0
    return OutputProbe(result, {k: agreement(k) for k in kinds}, largest, golden.size, floats)


def _suitable_comparisons(name: str, golden: np.ndarray) -> list[str]:
    is_image = sum(side >= _SMALLEST_IMAGE_SIDE for side in golden.shape[1:]) >= 2
    if not is_float(golden.dtype):
        return ["iou"] if is_image and golden.dtype.kind in "biu" else []
    if golden.ndim == 0:
        return []
    with np.errstate(all="ignore"):
        sums_to_one = np.allclose(golden.astype(np.float64).sum(axis=-1), 1, atol=0.01)
    by_class = "iou" if is_image and golden.ndim > 3 else "top_k"
    if sums_to_one or _NAMED_AS_SCORES.search(name):
        return [by_class, "cosine"]
    return ["cosine", by_class] if golden.ndim == 2 or by_class == "iou" else ["cosine"]


def other_agreements(probes: Sequence[OutputProbe]) -> dict[str, Agreement]:
    """Maps each alternative comparison that suits every case to its agreement over all cases."""
    found = {
        kind: [agreement for probe in probes if (agreement := probe.others.get(kind))]
        for kind in probes[0].others
    }
    return {kind: pooled(cases) for kind, cases in found.items() if len(cases) == len(probes)}


def propose_thresholds(
    probes: Mapping[str, Sequence[OutputProbe]], plan: TargetPlan
) -> causes.Thresholds | causes.NoThreshold:
    """Proposes a tolerance for each output. `probes` holds each output's measurements by case."""
    proposals = {}
    for name, cases in probes.items():
        try:
            found = _propose(cases, plan.tolerance_for(name))
        except _TooFarError as error:
            return causes.NoThreshold(causes.OfOutput(name, error.figure))
        if not found[0].is_needed:
            found = [Proposal(plan.overrides[name].given(), found[0].figure, is_needed=False)]
        proposals[name] = tuple(found)
    return causes.Thresholds(proposals, len(proposals) > 1 or plan.target.outputs is not None)


def _propose(probes: Sequence[OutputProbe], tolerance: Tolerance) -> list[Proposal]:
    results = [probe.result for probe in probes]
    for result in results:
        if result.cause and result.max_abs is None and not result.agreement:
            raise _TooFarError(result.cause)  # No threshold helps a wrong shape, dtype or text.
    own = [r.agreement for r in results if r.agreement and r.agreement.measure != by_values.MEASURE]
    if own:
        return [_minimum_for(pooled(own), _comparison_keys(tolerance, tolerance.compare))]
    error = max(result.max_abs or 0.0 for result in results)
    if all(result.passed for result in results):
        return [Proposal({}, Reached(error), is_needed=False)]
    keys = _comparison_keys(tolerance, tolerance.compare) if tolerance.is_by_value else {}
    by_atol = Proposal({**keys, "atol": round_up(_ERROR_MARGIN * error)}, Reached(error))
    largest = max(probe.largest for probe in probes)
    is_finite = all(_has_finite_errors(result.cause) for result in results)
    atol_will_do = probes[0].is_float and is_finite and error <= _MODERATE_ERROR * largest
    if atol_will_do and error <= _SMALL_ERROR * largest:
        return [by_atol]
    if found := [*_by_other_comparisons(probes, tolerance), *([by_atol] if atol_will_do else ())]:
        return found
    wrong, size = sum(r.mismatched for r in results), sum(probe.size for probe in probes)
    agreement = Agreement(by_values.MEASURE, "places", size - wrong, size, needed=1.0)
    if agreement.share < _LEAST_AGREEMENT:
        raise _TooFarError(Reached(agreement))
    return [
        Proposal({**keys, "mismatch": round_up(_LOSS_MARGIN * wrong / size)}, Reached(agreement))
    ]


def _has_finite_errors(cause: Cause | None) -> bool:
    inner = cause.values if isinstance(cause, WrongRows | ComparedByValues) else cause
    return not isinstance(inner, WrongValues) or inner.is_finite


def _by_other_comparisons(
    probes: Sequence[OutputProbe], tolerance: Tolerance
) -> Iterator[Proposal]:
    """Yields proposals that use another comparison. Raises if the best suited agrees too little."""
    for rank, (kind, agreement) in enumerate(other_agreements(probes).items()):
        keys = {**_comparison_keys(tolerance, kind), **({"k": 1} if kind == "top_k" else {})}
        if rank == 0 or agreement.reached >= _LEAST_AGREEMENT:
            yield _minimum_for(agreement, keys)


def _comparison_keys(tolerance: Tolerance, kind: str) -> dict[str, OptionValue]:
    """Returns the manifest keys for `compare: kind`, with the options that `kind` accepts."""
    options = {k: v for k, v in tolerance.options if kind == tolerance.compare or k == "dtype"}
    return options if kind == "values" else {"compare": kind, **options}


def _minimum_for(agreement: Agreement, keys: Mapping[str, OptionValue]) -> Proposal:
    """Proposes a value for the option `min` that is a little below the measured `agreement`."""
    if agreement.reached < _LEAST_AGREEMENT or not agreement.total:
        raise _TooFarError(Reached(agreement))
    if agreement.least is None:
        spared = agreement.agreeing - (agreement.total >= _SAMPLES_TO_SPARE_ONE)
        digits = max(2, len(str(agreement.total)))
        least = math.floor(spared / agreement.total * 10**digits + 1e-6) / 10**digits
    else:
        least = round(1 - round_up(max(_LOSS_MARGIN * (1 - agreement.least), _LEAST_LOSS)), 12)
    return Proposal({**keys, "min": least}, Reached(agreement))


class ConstantBaseline:
    """Finds outputs whose samples are so alike that a constant output would pass.

    Under `top_k`, the constant is the most common classes. Under `cosine` and `iou`, it is the
    golden of the first sample.
    """

    def __init__(self, plan: TargetPlan) -> None:
        self._plan = plan
        self._classes: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self._first_samples: dict[str, np.ndarray] = {}
        self._sample_counts: Counter[str] = Counter()
        # An output is removed from here once the first sample has failed on it.
        self._agreements: dict[str, list[Agreement]] = {
            name: []
            for name, tolerance in sorted(plan.tolerances.items())
            if tolerance.compare in ("cosine", "iou") and not tolerance.named_outputs
            if name not in plan.may_be_weak
        }

    def add_case(self, golden: Arrays, probes: Mapping[str, OutputProbe]) -> None:
        """Adds one case's outputs. An output counts as `top_k` if that would be proposed for it."""
        for name in (name for name in golden if name not in self._plan.may_be_weak):
            values, tolerance = golden[name], self._plan.tolerance_for(name)
            found = probes.get(name)
            if found and not found.result.passed and next(iter(found.others), None) == "top_k":
                tolerance = ToleranceOverride(compare="top_k").over(tolerance)
            if tolerance.compare == "top_k" and not why_unsuitable(values, tolerance):
                self._classes[name].update(class_counts(values, tolerance))
            if name in self._agreements:
                self._compare_with_first_sample(name, values, tolerance)

    def _compare_with_first_sample(
        self, name: str, values: np.ndarray, tolerance: Tolerance
    ) -> None:
        agreement = None
        if values.ndim > 1 and values.size:
            first = self._first_samples.setdefault(name, np.array(values[0]))
            if first.shape == values.shape[1:]:
                constant = np.broadcast_to(first, values.shape)
                agreement = compare_tensor(name, values, constant, tolerance).agreement
        if agreement is None or (agreement.needed == 1 and not agreement.is_enough):
            del self._agreements[name]
        else:
            self._agreements[name].append(agreement)
            self._sample_counts[name] += len(values)

    def alike_samples(self) -> Iterator[WeakGolden]:
        for name, agreements in self._agreements.items():
            total = self._sample_counts[name]
            if total >= _FEWEST_SAMPLES and pooled(agreements).is_enough:
                yield WeakGolden(name, Weakness(WeaknessKind.FIRST_SAMPLE_PASSES, total=total))

    def same_classes(self) -> Iterator[WeakGolden]:
        for name, counts in self._classes.items():
            tolerance, total = self._plan.tolerance_for(name), counts.total()
            is_top_k = tolerance.compare == "top_k"
            needed = tolerance.setting("min", 1.0 - tolerance.mismatch) if is_top_k else 1.0
            for classes, count in counts.most_common(1):
                if total >= _FEWEST_SAMPLES and count / total >= needed:
                    weakness = Weakness(WeaknessKind.SAME_CLASSES, count, total, constant=classes)
                    yield WeakGolden(name, weakness)
