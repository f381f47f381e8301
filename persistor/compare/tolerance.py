"""Tolerances, and the comparisons that they can name.

A tolerance says how an output is compared with its golden: which comparison is used, and with
which limits. Each comparison is a module in `kinds/` that defines a `Comparison`.
"""

import functools
import importlib
import math
import numbers
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import SupportsFloat, TypeAlias, TypeVar, cast

import numpy as np

from persistor.compare import kinds
from persistor.compare.causes import Weakness
from persistor.errors import UsageError, did_you_mean
from persistor.results import TensorResult
from persistor.tensors import Arrays, plain_name

BOUNDS = ("rtol", "atol", "mismatch")
COMMON_KEYS = (*BOUNDS, "compare")
_KEYS_NAMING_AN_OUTPUT = ("scores", "count")

OptionValue: TypeAlias = bool | int | float | str | tuple[str, ...]
Options = tuple[tuple[str, OptionValue], ...]
Setting = TypeVar("Setting", int, float, str)
Size = TypeVar("Size", float, np.ndarray)
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Tolerance:
    """How one output is compared with its golden.

    `compare` names the comparison, and `options` holds that comparison's own keys and `dtype`.
    `mismatch` is the share of values (or of samples, masks or boxes) that may fail.
    """

    rtol: float = 1e-4
    atol: float = 1e-5
    mismatch: float = 0.0
    compare: str = "values"
    options: Options = ()

    def __post_init__(self) -> None:
        for key in BOUNDS:
            value = getattr(self, key)
            if not math.isfinite(value) or value < 0:
                raise UsageError(f"{key} is {value}. It must be a finite number, 0 or more.")
        if self.mismatch >= 1:
            raise UsageError(
                f"mismatch is {self.mismatch:g}, which lets every value differ. "
                "It must be a fraction below 1: write 0.01 for 1%."
            )
        _check_comparison_name(self.compare)

    def allowance(self, size: Size) -> Size:
        """Returns the largest error that passes for a golden float of absolute value `size`."""
        allowed: Size = self.atol + self.rtol * size
        return allowed

    @property
    def reads_values(self) -> bool:
        return comparison(self.compare).reads_values

    @property
    def is_by_value(self) -> bool:
        return comparison(self.compare).is_by_value

    @property
    def any_dtype(self) -> bool:
        return self.option("dtype") == "any"

    def by_values(self) -> "Tolerance":
        return ToleranceOverride(compare="values").over(self)

    def option(self, key: str) -> OptionValue | None:
        return dict(self.options).get(key)

    def setting(self, key: str, default: Setting) -> Setting:
        """Returns the value of the option `key`, or `default`, which must have the same type."""
        return cast(Setting, dict(self.options).get(key, default))

    @property
    def companions(self) -> tuple[str, ...]:
        """The outputs that are listed under `with`."""
        names = self.option("with")
        return names if isinstance(names, tuple) else ()

    @property
    def named_outputs(self) -> tuple[str, ...]:
        """The outputs that are named under `with`, `scores` and `count`."""
        single = (self.setting(key, "") for key in _KEYS_NAMING_AN_OUTPUT)
        return (*self.companions, *filter(None, single))

    def followed_by(self, companions: Sequence[str]) -> "Tolerance":
        """Returns a copy whose option `with` lists exactly `companions`."""
        others = [(key, value) for key, value in self.options if key != "with"]
        named = [("with", tuple(companions))] if companions else []
        return replace(self, options=(*others, *named))

    def with_output_names(self, names: Mapping[str, str]) -> "Tolerance":
        """Returns a copy in which the outputs under `with`, `scores` and `count` are renamed.

        `names` maps the name that the user wrote to the name in the model.
        """
        if not self.named_outputs:
            return self

        def renamed(key: str, value: OptionValue) -> OptionValue:
            if key == "with":
                return tuple(names.get(plain_name(name), name) for name in self.companions)
            is_name = key in _KEYS_NAMING_AN_OUTPUT
            return names.get(plain_name(str(value)), value) if is_name else value

        return replace(self, options=tuple((k, renamed(k, v)) for k, v in self.options))

    def as_keys(self) -> dict[str, OptionValue]:
        """Returns this tolerance as a dict, as it is written in a manifest or fixture.json."""
        return {key: getattr(self, key) for key in COMMON_KEYS} | dict(self.options)


ToleranceFor = Callable[[str], Tolerance]
"""Returns the tolerance for a tensor's name."""


@dataclass(frozen=True, slots=True)
class ToleranceOverride:
    """The keys of a tolerance that are set in one place: an entry, an output or a command line."""

    rtol: float | None = None
    atol: float | None = None
    mismatch: float | None = None
    compare: str | None = None
    options: Options = ()

    @classmethod
    def of(cls, keys: Mapping[str, object], base: Tolerance | None = None) -> "ToleranceOverride":
        """Validates a user's `keys`. If they omit `compare`, the comparison of `base` applies."""
        named = None if keys.get("compare") is None else str(keys["compare"])
        readers = comparison(named or (base or DEFAULT).compare).options
        options = []
        for key in sorted(keys.keys() - set(COMMON_KEYS)):
            if key not in readers:
                hint = owners_hint(key) or did_you_mean(key, [*COMMON_KEYS, *readers])
                raise UsageError(f"tolerance has no key '{key}'.{hint}")
            options.append((key, _read(key, keys[key], readers[key])))
        rtol, atol, mismatch = (
            None if keys.get(key) is None else _read(key, keys[key], _read_bound) for key in BOUNDS
        )
        return cls(rtol, atol, mismatch, named, tuple(options))

    @classmethod
    def of_arguments(
        cls, arguments: Mapping[str, object], base: Tolerance | None = None
    ) -> "ToleranceOverride":
        """Validates Python keyword arguments. `with_` means `with`, and None means not set."""
        given = {key.removesuffix("_"): v for key, v in arguments.items() if v is not None}
        return cls.of(given, base)

    def given(self) -> dict[str, OptionValue]:
        common = {key: getattr(self, key) for key in COMMON_KEYS}
        return {key: v for key, v in common.items() if v is not None} | dict(self.options)

    def over(self, base: Tolerance) -> Tolerance:
        """Returns a copy of `base` in which the keys set by this override are replaced."""
        if self == NO_OVERRIDE:
            return base
        options = dict(base.options)
        common = {key: v for key in COMMON_KEYS if (v := getattr(self, key)) is not None}
        if self.compare is not None and self.compare != base.compare:
            options = {"dtype": "any"} if base.any_dtype else {}
            if not (base.is_by_value and comparison(self.compare).is_by_value):
                # A share of values must not become a share of samples, or the reverse.
                common.setdefault("mismatch", 0.0)
        options |= self.options
        if options.get("dtype") == "same":
            del options["dtype"]
        tolerance = replace(base, options=tuple(sorted(options.items())), **common)
        comparison(tolerance.compare).check_options(tolerance)
        return tolerance


@dataclass(frozen=True, slots=True)
class Pair:
    """A golden and an actual tensor of one shape. Their dtypes differ only under `dtype: any`."""

    name: str
    golden: np.ndarray
    actual: np.ndarray


class UnsuitableError(Exception):
    """A comparison cannot be applied to a golden tensor. The message says why."""


@dataclass(frozen=True)
class Comparison:
    """One way to compare tensors. Only `judge` is required."""

    judge: Callable[[Pair, Tolerance], TensorResult]
    options: Mapping[str, Callable[[object], OptionValue]] = field(default_factory=dict)
    """Maps each option's name to a validator, which raises ValueError for a bad value."""
    reads_values: bool = True
    """False if only shapes and dtypes are compared."""
    is_by_value: bool = True
    """True if rtol and atol decide the result, and `mismatch` is a share of values."""
    check_options: Callable[[Tolerance], None] = lambda tolerance: None
    """Raises UsageError for options that contradict each other."""
    check_golden: Callable[[np.ndarray, Tolerance], object] = lambda golden, tolerance: None
    """Raises UnsuitableError if the comparison cannot apply. Values are then compared instead."""
    check_outputs: Callable[[Tolerance, Sequence[str], Arrays], None] = lambda *_: None
    """Takes (tolerance, its outputs' names, all outputs). Raises UsageError if they do not fit."""
    weakness: Callable[[np.ndarray, Tolerance], Weakness | None] = lambda golden, tolerance: None
    """Returns why a wrong model could match a golden, or None. Unused if `is_by_value`."""
    judge_together: Callable[[Arrays, Arrays, ToleranceFor], Mapping[str, TensorResult]] = (
        lambda *_: {}
    )
    """Takes all golden and actual tensors. Compares those that depend on each other's order."""
    followers: Callable[[Arrays, ToleranceFor], Mapping[str, Tolerance]] = lambda *_: {}
    """Returns the tolerance that `judge_together` uses in place of an output's own tolerance."""
    arrange: Callable[[Arrays, Arrays, ToleranceFor], Arrays] = lambda *_: {}
    """Returns the actual tensors whose rows `judge_together` reorders, in their new order."""


@functools.cache
def comparison_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(kinds.__path__))


@functools.cache
def comparison(name: str) -> Comparison:
    _check_comparison_name(name)
    found: Comparison = importlib.import_module(f"{kinds.__name__}.{name}").COMPARISON
    return replace(found, options={**found.options, "dtype": one_of("same", "any")})


def _check_comparison_name(name: str) -> None:
    if name not in (names := comparison_names()):
        raise UsageError(
            f"compare is '{name}'.{did_you_mean(name, names)} It can be {', '.join(names)}."
        )


def owners_hint(key: str) -> str:
    """Returns a sentence naming the comparisons that have the option `key`, or "" if none."""
    owners = [name for name in comparison_names() if key in comparison(name).options]
    return f" That option belongs to compare: {' or '.join(owners)}." if owners else ""


def _read(key: str, value: object, reader: Callable[[object], Value]) -> Value:
    try:
        return reader(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{key} is {value!r}: {error}.") from error


def _read_bound(value: object) -> float:
    if not isinstance(value, str | SupportsFloat):
        raise ValueError("it must be a number, such as 1e-4")
    return float(value)


def read_axis(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError("it must be a whole number, such as 0, or -1 for the last axis")
    return int(value)


def read_count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError("it must be a whole number, 1 or more")
    return int(value)


def read_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError("it must be a number, such as 0.5")
    return float(value)


def read_min(value: object) -> float:
    if not 0 < (least := read_number(value)) <= 1:
        raise ValueError("it must be above 0 and at most 1, such as 0.9 for 90%")
    return least


def read_name(value: object) -> str:
    if not value or not isinstance(value, str):
        raise ValueError("it must be the name of one output")
    return value


def read_names(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(n and isinstance(n, str) for n in names):
        raise ValueError("it must be a list of outputs' names, such as [indices]")
    return tuple(names)


def one_of(*words: str) -> Callable[[object], str]:
    """Returns a function that raises ValueError for any value that is not one of `words`."""

    def read(value: object) -> str:
        if not isinstance(value, str) or value not in words:
            raise ValueError(f"it can be {', '.join(words[:-1])} or {words[-1]}")
        return value

    return read


def round_up(value: float) -> float:
    """Returns the next number above `value` that has two significant digits: 0.123 -> 0.13."""
    if value <= 0 or not math.isfinite(value):
        return max(value, 0.0)
    mantissa, exponent = f"{value:.12e}".split("e")
    return float(f"{math.floor(float(mantissa) * 10 + 1e-6) + 1}e{int(exponent) - 1}")


DEFAULT = Tolerance()
EXACT = Tolerance(rtol=0.0, atol=0.0)
NO_OVERRIDE = ToleranceOverride()
