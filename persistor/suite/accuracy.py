"""How closely an op's float results are specified."""

from dataclasses import dataclass

from persistor.compare import Tolerance

# Two roundings for the 16-bit floats, whose libraries compute in float32 and round once. More for
# the wider ones, where polynomial approximations differ by tens of roundings.
_UNITS = {
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float32": 5e-6,
    "complex64": 5e-6,
    "float64": 1e-12,
    "complex128": 1e-12,
}


@dataclass(frozen=True)
class Accuracy:
    """A relative error in units of the dtype, and the size below which it becomes absolute."""

    units: float
    scale: float = 0.0
    computed_in_float32: bool = False
    shape_only: bool = False

    def tolerance(self, dtype: str) -> Tolerance:
        if self.shape_only:
            return Tolerance(compare="shape")
        unit = _UNITS.get(dtype, 0.0)
        if unit and self.computed_in_float32:
            unit = max(unit, _UNITS["float32"])
        rtol = unit * self.units
        return Tolerance(rtol=float(f"{rtol:.2g}"), atol=float(f"{rtol * self.scale:.2g}"))


EXACT = Accuracy(0)
ROUNDED = Accuracy(1)
"""One arithmetic operation."""
FUNCTION = Accuracy(2, scale=0.25)
"""A function of the math library, which may lose relative accuracy near its zeros."""
RELATIVE = Accuracy(4)
"""A function or product that has to be right however small its result is."""
SHAPE_ONLY = Accuracy(0, shape_only=True)


def summed(scale: float) -> Accuracy:
    """A sum in any order. Terms cancel, so its error follows `scale`, the partial sums' size."""
    return Accuracy(2, scale)
