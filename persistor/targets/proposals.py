"""From a target's measured agreement to a comparison and a threshold that it would pass."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.compare import compare_tensor
from persistor.compare.differences import magnitude, pooled
from persistor.compare.tolerance import OptionValue, Tolerance, ToleranceOverride, round_up
from persistor.reports.sentences.comparisons import agreement_text, figure_text
from persistor.results import Agreement, TensorResult
from persistor.tensors import is_float

# Room for another CPU's kernels. More would let a real fault through beside a quantiser's error.
_ERROR_MARGIN, _LOSS_MARGIN = 2, 1.25
_LEAST_LOSS = 1e-6
_SAMPLES_TO_SPARE_ONE = 10
# As shares of the largest value: float16's error lies below the first, and int8's above it.
_SMALL_ERROR, _MODERATE_ERROR = 0.002, 0.1
_LEAST_AGREEMENT = 0.5
_SMALLEST_SIDE = 8
_NAMED_AS_SCORES = re.compile("logit|prob|score|softmax|class|pred", re.IGNORECASE)

Keys = Mapping[str, OptionValue]


@dataclass(frozen=True)
class Probe:
    """One output in one case."""

    verdict: TensorResult
    """Under the tolerance that it has."""
    others: Mapping[str, Agreement | None]
    """Under each comparison that may suit it, the most telling first."""
    largest: float
    size: int
    is_float: bool


@dataclass(frozen=True)
class Proposal:
    keys: Keys | None
    """None where it passes as it is."""
    figure: str


class NoThresholdError(Exception):
    """Says why no threshold would mean anything."""


def probe(verdict: TensorResult, golden: np.ndarray, actual: np.ndarray, held: Tolerance) -> Probe:
    def agreement(kind: str) -> Agreement | None:
        tolerance = ToleranceOverride(compare=kind).over(held)
        return compare_tensor(verdict.name, golden, actual, tolerance).agreement

    kinds = _suitable(verdict.name, golden) if held.compare == "values" else []
    floats = is_float(golden.dtype)
    largest = float(magnitude(golden).max(initial=0.0)) if floats else 0.0
    return Probe(verdict, {kind: agreement(kind) for kind in kinds}, largest, golden.size, floats)


def propose(probes: Sequence[Probe], held: Tolerance) -> list[Proposal]:
    """For one output: what suits it best, and then the alternatives."""
    verdicts = [probe.verdict for probe in probes]
    if odd := [v for v in verdicts if not v.passed and v.max_abs is None and not v.agreement]:
        raise NoThresholdError(odd[0].message)
    own = [v.agreement for v in verdicts if v.agreement and v.agreement.measure != "values"]
    if own:
        return [_threshold(verdicts[0].name, pooled(own), _kind_keys(held, held.compare))]
    error = max(verdict.max_abs or 0.0 for verdict in verdicts)
    figure = f"the largest error is {error:.2g}"
    if all(verdict.passed for verdict in verdicts):
        return [Proposal(None, figure)]
    kind = _kind_keys(held, held.compare if held.is_by_value else None)
    is_finite = not any("No tolerance" in v.message or v.nan_only for v in verdicts)
    by_error = Proposal({**kind, "atol": round_up(_ERROR_MARGIN * error)}, figure)
    largest = max(probe.largest for probe in probes)
    is_bounded = probes[0].is_float and is_finite and error <= _MODERATE_ERROR * largest
    if is_bounded and error <= _SMALL_ERROR * largest:
        return [by_error]
    if found := [*_by_other_comparisons(probes, held), *([by_error] if is_bounded else ())]:
        return found
    wrong, size = sum(v.mismatched for v in verdicts), sum(probe.size for probe in probes)
    figure = f"{wrong:,} of {size:,} values differ"
    if wrong > (1 - _LEAST_AGREEMENT) * size:
        raise NoThresholdError(f"{verdicts[0].name}: {figure}.")
    return [Proposal({**kind, "mismatch": round_up(_LOSS_MARGIN * wrong / size)}, figure)]


def telling_figure(probes: Sequence[Probe]) -> Agreement | None:
    """By the comparison that suits an output best, where it is held to its values."""
    return next(iter(_other_figures(probes).values()), None)


def _other_figures(probes: Sequence[Probe]) -> dict[str, Agreement]:
    found = {
        kind: [agreement for probe in probes if (agreement := probe.others.get(kind))]
        for kind in probes[0].others
    }
    return {kind: pooled(cases) for kind, cases in found.items() if len(cases) == len(probes)}


def _suitable(name: str, golden: np.ndarray) -> list[str]:
    is_image = sum(side >= _SMALLEST_SIDE for side in golden.shape[1:]) >= 2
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


def _by_other_comparisons(probes: Sequence[Probe], held: Tolerance) -> Iterator[Proposal]:
    """Raises if the most telling one finds too little agreement, and drops any other that does."""
    for rank, (kind, agreement) in enumerate(_other_figures(probes).items()):
        keys = {**_kind_keys(held, kind), **({"k": 1} if kind == "top_k" else {})}
        if rank == 0 or agreement.reached >= _LEAST_AGREEMENT:
            yield _threshold(probes[0].verdict.name, agreement, keys)


def _kind_keys(held: Tolerance, kind: str | None) -> Keys:
    """`compare` with the options that it has now, so that the proposal can replace them all."""
    if kind is None:
        return {}
    options = {key: v for key, v in held.options if kind == held.compare or key == "dtype"}
    return options if kind == "values" else {"compare": kind, **options}


def figure_of(agreement: Agreement) -> str:
    """Without the threshold that it was measured under."""
    if agreement.least is None:
        return agreement_text(agreement)
    among = f" of {agreement.total:,} {agreement.unit}" if agreement.total > 1 else ""
    return f"the least {agreement.measure}{among} is {figure_text(agreement.least)}"


def _threshold(name: str, agreement: Agreement, keys: Keys) -> Proposal:
    figure = figure_of(agreement)
    if agreement.least is None:
        spared = agreement.agreeing - (agreement.total >= _SAMPLES_TO_SPARE_ONE)
        digits = max(2, len(str(agreement.total)))
        least = math.floor(spared / max(agreement.total, 1) * 10**digits + 1e-6) / 10**digits
    else:
        least = round(1 - round_up(max(_LOSS_MARGIN * (1 - agreement.least), _LEAST_LOSS)), 12)
    if agreement.reached < _LEAST_AGREEMENT or not agreement.total:
        raise NoThresholdError(f"{name}: {figure}.")
    return Proposal({**keys, "min": least}, figure)
