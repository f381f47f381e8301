"""What a kind of comparison is, and how one is found by its name."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from persistor.compare import kinds
from persistor.compare.options import one_of
from persistor.errors import UsageError, did_you_mean
from persistor.results import TensorResult
from persistor.tensors import Arrays

if TYPE_CHECKING:
    from persistor.compare.tolerance import Tolerance, ToleranceFor

OptionValue: TypeAlias = bool | int | float | str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Pair:
    """A golden tensor and its counterpart, of one shape. Under `dtype: any` their dtypes differ."""

    name: str
    golden: np.ndarray
    actual: np.ndarray


@dataclass(frozen=True)
class Comparison:
    """The `COMPARISON` of a file in `kinds`."""

    judge: Callable[[Pair, "Tolerance"], TensorResult]
    options: Mapping[str, Callable[[object], OptionValue]] = field(default_factory=dict)
    """Its own keys in a tolerance, each with a reader that raises ValueError for a wrong value."""
    reads_values: bool = True
    is_by_value: bool = True
    """Whether rtol and atol decide it, and `mismatch` is a share of values."""
    judge_together: (
        Callable[[Arrays, Arrays, "ToleranceFor"], Mapping[str, TensorResult]] | None
    ) = None
    """Sees all the tensors first, and gives verdicts for those that cannot be judged alone."""
    followers: Callable[[Arrays, "ToleranceFor"], Mapping[str, "Tolerance"]] | None = None
    """The goldens that `judge_together` holds to another tolerance than their own."""
    misfit: Callable[[np.ndarray, "Tolerance"], str | None] = lambda golden, tolerance: None
    """Why it means nothing for a golden, which is then compared by values."""
    weakness: Callable[[np.ndarray, "Tolerance"], str | None] = lambda golden, tolerance: None
    """Why a golden could hardly fail, where that is not a matter of its values' tolerance."""
    refuse_conflict: Callable[["Tolerance"], None] = lambda tolerance: None
    """Raises for options that do not go together."""
    arrange: Callable[[Mapping[str, Pair], "ToleranceFor"], Arrays] | None = None
    """Sees all the tensors before any is judged, and gives those that it put in another order."""
    refuse_misfit: Callable[["Tolerance", Sequence[str], Arrays], None] | None = None
    """Gets a tolerance, the outputs that have it and all outputs. Raises where it cannot apply."""


@functools.cache
def comparison_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(kinds.__path__))


def refuse_unknown(name: str) -> None:
    if name not in (names := comparison_names()):
        raise UsageError(
            f"compare is '{name}'.{did_you_mean(name, names)} It can be {', '.join(names)}."
        )


@functools.cache
def comparison(name: str) -> Comparison:
    refuse_unknown(name)
    found: Comparison = importlib.import_module(f"{kinds.__name__}.{name}").COMPARISON
    return replace(found, options={**found.options, "dtype": one_of("same", "any")})
