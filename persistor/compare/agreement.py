"""The figure that a comparison reached: in words, and added up over cases."""

import math
from collections.abc import Iterable, Sized
from dataclasses import replace

import numpy as np

from persistor.compare.comparison import Pair
from persistor.compare.differences import measure
from persistor.compare.tolerance import EXACT, Tolerance
from persistor.results import Agreement, TensorResult

# A cosine or an IoU of exactly `min` may be computed a few steps below it.
_ROUNDING = 1e-12
_PLACES_SHOWN = 5


def pooled(agreements: Iterable[Agreement]) -> Agreement:
    """One figure for a tensor's cases, as if they had been one batch."""
    parts = list(agreements)
    return replace(
        parts[0],
        agreeing=sum(part.agreeing for part in parts),
        total=sum(part.total for part in parts),
        least=min((part.least for part in parts if part.least is not None), default=None),
    )


def agreement_text(agreement: Agreement) -> str:
    """Such as `top-1 agrees on 16 of 20 samples`."""
    unit = agreement.unit
    if agreement.total == 1:
        unit = "box" if unit == "boxes" else unit.removesuffix("s")
    count = f"{agreement.agreeing:,} of {agreement.total:,} {unit}"
    if agreement.threshold is None:
        verb = "agree" if agreement.measure == "values" else "agrees"
        return f"{agreement.measure} {verb} on {count}"
    least = "" if agreement.least is None else f", and the least is {figure_text(agreement.least)}"
    return f"{agreement.measure} reaches {agreement.threshold} on {count}{least}"


def figure_text(figure: float) -> str:
    """Rounded down, with the digits that tell it from 1."""
    if figure >= 1 - _ROUNDING:
        return "1"
    digits = max(4, 2 - math.floor(math.log10(1 - figure)))
    return f"{math.floor(figure * 10**digits + 1e-6) / 10**digits:.{digits}f}".rstrip("0").rstrip(
        "."
    )


def reaches(figures: np.ndarray, threshold: float) -> np.ndarray:
    return figures >= threshold - _ROUNDING


def each_reaching(
    name: str, unit: str, figures: np.ndarray, threshold: float, tolerance: Tolerance
) -> Agreement:
    """For a figure that each sample must reach, but for a share of `mismatch`."""
    agreeing = int(np.count_nonzero(reaches(figures, threshold)))
    least = float(figures.min()) if figures.size else None
    return Agreement(name, unit, agreeing, figures.size, 1 - tolerance.mismatch, least, threshold)


def verdict_of(name: str, agreement: Agreement, details: str) -> TensorResult:
    """`details` follow the figure in a failure's message."""
    message = ""
    if not agreement.is_enough:
        needed = f"; {agreement.needed * 100:.10g}% must" if agreement.needed < 1 else ""
        message = f"{name}: {agreement_text(agreement)}{needed}. {details}".rstrip()
    missed = agreement.total - agreement.agreeing
    return TensorResult(
        name, agreement.is_enough, mismatched=missed, message=message, agreement=agreement
    )


def with_distance(verdict: TensorResult, pair: Pair) -> TensorResult:
    """Adds how far the values are apart, which the reports show whatever the comparison."""
    found = measure(pair.golden, pair.actual, EXACT)
    max_rel = None if math.isinf(found.max_rel) else found.max_rel
    return replace(verdict, max_abs=found.max_abs, max_rel=max_rel)


def place_text(index: int, shape: tuple[int, ...]) -> str:
    """A sample's number, or its indices where the samples lie along several axes."""
    place = [int(part) for part in np.unravel_index(index, shape or (1,))]
    return str(place[0] if len(place) == 1 else place)


def some_of(places: Sized, texts: Iterable[str]) -> str:
    """The first few of `texts`, which describe `places`."""
    shown = [text for _, text in zip(range(_PLACES_SHOWN), texts, strict=False)]
    more = f"; and {len(places) - len(shown):,} more" if len(places) > len(shown) else ""
    return "; ".join(shown) + more
