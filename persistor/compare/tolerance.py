"""How far a value may stray from its golden."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from persistor.errors import UsageError

COMPARE_MODES = ("values", "shape")


@dataclass(frozen=True, slots=True)
class Tolerance:
    """A float passes when `|actual - golden| <= atol + rtol * |golden|`; other dtypes are exact.

    `mismatch` is the share of values that may fail. `compare="shape"` ignores the values.
    """

    rtol: float = 1e-4
    atol: float = 1e-5
    mismatch: float = 0.0
    compare: str = "values"

    def __post_init__(self) -> None:
        for key in ("rtol", "atol", "mismatch"):
            value = getattr(self, key)
            if not math.isfinite(value) or value < 0:
                raise UsageError(f"{key} is {value}. It must be a finite number, 0 or more.")
        if self.mismatch >= 1:
            raise UsageError(
                f"mismatch is {self.mismatch:g}, which lets every value differ. "
                "It is a share below 1: write 0.01 for 1%."
            )
        if self.compare not in COMPARE_MODES:
            raise UsageError(f"compare is '{self.compare}'. It must be 'values' or 'shape'.")


@dataclass(frozen=True, slots=True)
class ToleranceOverride:
    """The parts of a tolerance that one level sets: the command line, an output, an entry."""

    rtol: float | None = None
    atol: float | None = None
    mismatch: float | None = None
    compare: str | None = None

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def over(self, base: Tolerance) -> Tolerance:
        return base if self == NO_OVERRIDE else replace(base, **self.given())


NO_OVERRIDE = ToleranceOverride()
EXACT = Tolerance(rtol=0.0, atol=0.0)


def round_up(value: float) -> float:
    """The next number of two significant digits, so that a printed tolerance really passes."""
    if value <= 0 or not math.isfinite(value):
        return max(value, 0.0)
    mantissa, exponent = f"{value:.12e}".split("e")
    return float(f"{math.floor(float(mantissa) * 10 + 1e-6) + 1}e{int(exponent) - 1}")
