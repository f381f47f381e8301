"""How far a value may stray from its golden."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np

from persistor.compare.comparison import OptionValue, comparison, comparison_names, refuse_unknown
from persistor.errors import UsageError, did_you_mean
from persistor.tensors import plain_name

BOUNDS = ("rtol", "atol", "mismatch")
COMMON_KEYS = (*BOUNDS, "compare")
_NAMING_KEYS = ("scores", "count")

Options = tuple[tuple[str, OptionValue], ...]
Setting = TypeVar("Setting", int, float, str)
Size = TypeVar("Size", float, np.ndarray)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """`compare` names the kind of comparison, and `options` are that kind's own keys and `dtype`.

    `mismatch` is the share of values, or else of samples or boxes, that may fail.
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
                "It is a share below 1: write 0.01 for 1%."
            )
        refuse_unknown(self.compare)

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
        """For a tensor that the comparison does not suit."""
        return ToleranceOverride(compare="values").over(self)

    def allowance(self, size: Size) -> Size:
        """The pass rule: how far a float may be from a golden of this absolute value."""
        return self.atol + self.rtol * size

    def option(self, key: str) -> OptionValue | None:
        return dict(self.options).get(key)

    def setting(self, key: str, default: Setting) -> Setting:
        """An option whose reader gives the default's type."""
        return cast(Setting, dict(self.options).get(key, default))

    @property
    def named_outputs(self) -> tuple[str, ...]:
        return (*self.companions, *filter(None, (self.setting(key, "") for key in _NAMING_KEYS)))

    @property
    def companions(self) -> tuple[str, ...]:
        """The outputs under `with`."""
        names = self.option("with")
        return names if isinstance(names, tuple) else ()

    def respelt(self, spellings: Mapping[str, str]) -> "Tolerance":
        """With the model's name for each companion that the user spelt in another way."""
        if not self.named_outputs:
            return self

        def respelt(key: str, value: OptionValue) -> OptionValue:
            if key == "with":
                return tuple(spellings.get(plain_name(name), name) for name in self.companions)
            return spellings.get(plain_name(str(value)), value) if key in _NAMING_KEYS else value

        return replace(self, options=tuple((k, respelt(k, v)) for k, v in self.options))

    def followed_by(self, companions: Sequence[str]) -> "Tolerance":
        others = [(key, value) for key, value in self.options if key != "with"]
        named = [("with", tuple(companions))] if companions else []
        return replace(self, options=(*others, *named))

    def as_keys(self) -> dict[str, OptionValue]:
        """As a manifest or a record spells it."""
        return {key: getattr(self, key) for key in COMMON_KEYS} | dict(self.options)


ToleranceFor = Callable[[str], Tolerance]


@dataclass(frozen=True, slots=True)
class ToleranceOverride:
    """The parts of a tolerance that one level sets: the command line, an output, an entry."""

    rtol: float | None = None
    atol: float | None = None
    mismatch: float | None = None
    compare: str | None = None
    options: Options = ()

    @classmethod
    def of(cls, keys: Mapping[str, object], base: Tolerance | None = None) -> "ToleranceOverride":
        """Reads a user's keys. An option belongs to the comparison named here, or else `base`'s."""
        named = None if keys.get("compare") is None else str(keys["compare"])
        readers = comparison(named or (base or DEFAULT).compare).options
        options = []
        for key in sorted(keys.keys() - set(COMMON_KEYS)):
            if key not in readers:
                hint = owners_hint(key) or did_you_mean(key, [*COMMON_KEYS, *readers])
                raise UsageError(f"tolerance has no key '{key}'.{hint}")
            options.append((key, _read(key, keys[key], readers[key])))
        rtol, atol, mismatch = (
            None if keys.get(key) is None else _read(key, keys[key], _number) for key in BOUNDS
        )
        return cls(rtol, atol, mismatch, named, tuple(options))

    @classmethod
    def of_arguments(
        cls, arguments: Mapping[str, object], base: Tolerance | None = None
    ) -> "ToleranceOverride":
        """Reads keyword arguments, in which `with` is spelt `with_` and None is not given."""
        given = {key.removesuffix("_"): v for key, v in arguments.items() if v is not None}
        return cls.of(given, base)

    def given(self) -> dict[str, OptionValue]:
        common = {key: getattr(self, key) for key in COMMON_KEYS}
        return {key: v for key, v in common.items() if v is not None} | dict(self.options)

    def over(self, base: Tolerance) -> Tolerance:
        if self == NO_OVERRIDE:
            return base
        options = dict(base.options)
        common = {key: v for key in COMMON_KEYS if (v := getattr(self, key)) is not None}
        if self.compare is not None and self.compare != base.compare:
            options = {"dtype": "any"} if base.any_dtype else {}
            if not (base.is_by_value and comparison(self.compare).is_by_value):
                common.setdefault("mismatch", 0.0)  # It was a share of something else.
        options |= self.options
        if options.get("dtype") == "same":
            del options["dtype"]
        tolerance = replace(base, options=tuple(sorted(options.items())), **common)
        comparison(tolerance.compare).refuse_conflict(tolerance)
        return tolerance


def owners_hint(key: str) -> str:
    """For a key that the comparison in effect lacks; empty unless another has it."""
    owners = [name for name in comparison_names() if key in comparison(name).options]
    return f" It belongs to compare: {' or '.join(owners)}." if owners else ""


Value = TypeVar("Value")


def _read(key: str, value: object, reader: Callable[[object], Value]) -> Value:
    try:
        return reader(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{key} is {value!r}: {error}.") from error


def _number(value: object) -> float:
    return float(value)  # type: ignore[arg-type]


DEFAULT = Tolerance()
EXACT = Tolerance(rtol=0.0, atol=0.0)
NO_OVERRIDE = ToleranceOverride()


def round_up(value: float) -> float:
    """The next number of two significant digits, so that a printed tolerance really passes."""
    if value <= 0 or not math.isfinite(value):
        return max(value, 0.0)
    mantissa, exponent = f"{value:.12e}".split("e")
    return float(f"{math.floor(float(mantissa) * 10 + 1e-6) + 1}e{int(exponent) - 1}")
