"""Tolerances, and the comparisons that they can name.

A tolerance says how an output is compared with its golden: which comparison is used, and with
which limits. Each comparison is a module in `kinds/` that defines a `Comparison`.
"""

import functools
import importlib
import math
import numbers
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import SupportsFloat, TypeAlias, TypeVar, cast

import numpy as np

from persistor.compare import kinds
from persistor.compare.causes import Weakness
from persistor.compare.sizes import GoldenRuns, OutputRuns, RunContext
from persistor.errors import UsageError, did_you_mean
from persistor.results import TensorResult
from persistor.tensors import Arrays, is_inexact, plain_name

DEFAULT_RTOL, DEFAULT_ATOL = 1e-4, 1e-5
BOUNDS = ("rtol", "atol", "mismatch", "snr", "scale", "log_error", "accuracy_drop")
COMMON_KEYS = (*BOUNDS, "compare")
_BOUNDS_BESIDE_SNR = ("scale", "log_error")
_KEYS_NAMING_AN_OUTPUT = ("scores", "count")

OptionValue: TypeAlias = bool | int | float | str | tuple[str, ...]
Options = tuple[tuple[str, OptionValue], ...]
Setting = TypeVar("Setting", int, float, str)
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Tolerance:
    """How one output is compared with its golden.

    `compare` names the comparison, and `options` holds that comparison's own keys and `dtype`.
    `mismatch` is the share of values (or of samples, masks or boxes) that may fail. A bound that
    is None was not written. `allowance.py` says what `rtol` and `atol` then mean.
    """

    rtol: float | None = None
    atol: float | None = None
    mismatch: float = 0.0
    compare: str = "values"
    options: Options = ()
    snr: float | None = None
    """The lowest signal-to-noise ratio that passes, in dB."""
    scale: float | None = None
    """Beside `snr`: the share by which the values may be larger or smaller on average."""
    log_error: float | None = None
    """Beside `snr`, for probabilities: the largest mean of `snr.log_errors`."""
    accuracy_drop: float | None = None
    """How much lower a target's accuracy on the entry's labels may be than the source's."""
    bounds_join: bool = False
    """Whether `rtol` and `atol` were written beside `snr` or a comparison such as `top_k`, and so
    apply too. Inherited ones are used only where the comparison does not suit an output."""
    context: RunContext | None = field(default=None, compare=False, repr=False)
    """What the rest of the fixture says about the output. It is never stored."""

    def __post_init__(self) -> None:
        for key in BOUNDS:
            value = getattr(self, key)
            if value is not None and (not math.isfinite(value) or value < 0):
                raise UsageError(f"{key} is {value}. It must be a finite number, 0 or more.")
        if self.mismatch >= 1:
            raise UsageError(
                f"mismatch is {self.mismatch:g}, which lets every value differ. "
                "It must be a fraction below 1: write 0.01 for 1%."
            )
        if self.accuracy_drop is not None and self.accuracy_drop >= 1:
            raise UsageError(
                f"accuracy_drop is {self.accuracy_drop:g}, which allows any accuracy. "
                "It must be a fraction below 1: write 0.01 for one percentage point."
            )
        for key in _BOUNDS_BESIDE_SNR:
            if getattr(self, key) is not None and self.snr is None:
                raise UsageError(f"{key} is allowed only beside snr. Add `snr` to the tolerance.")
        _check_comparison_name(self.compare)

    @property
    def has_bounds(self) -> bool:
        """Whether `rtol` or `atol` was written."""
        return self.rtol is not None or self.atol is not None

    def fixed_bounds(self, golden: np.ndarray | None = None) -> tuple[float, float]:
        """Returns (rtol, atol) for tools that need two numbers. Given `golden`, an unwritten atol
        follows its largest value."""
        atol = DEFAULT_ATOL
        if golden is not None and is_inexact(golden.dtype):
            atol *= float(OutputRuns([golden]).size(0).with_headroom.max())
            atol = atol if self.rtol is None else min(atol, DEFAULT_ATOL)
        rtol = DEFAULT_RTOL if self.rtol is None else self.rtol
        return rtol, atol if self.atol is None else self.atol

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

    def without_snr(self) -> "Tolerance":
        return replace(self, snr=None, scale=None, log_error=None, bounds_join=False)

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

    def is_weaker_than(self, old: "Tolerance") -> bool:
        """Returns whether this tolerance may accept values that `old` rejects. True if unsure."""
        if not old.reads_values or (self.any_dtype and not old.any_dtype):
            return self.any_dtype and not old.any_dtype
        limits = zip(*((*t.fixed_bounds(), t.mismatch) for t in (self, old)), strict=True)
        if any(now > then for now, then in limits) or self._has_wider("accuracy_drop", old):
            return True
        if self.compare == "values" and self.snr is None:  # No comparison is stricter.
            return False
        if any(self._has_wider(key, old) for key in _BOUNDS_BESIDE_SNR):
            return True
        if (old._bounds_values and not self._bounds_values) or (self.snr or 0) < (old.snr or 0):
            return True
        then, now = dict(old.options), dict(self.options)
        if "min" in then and "min" in now and self.setting("min", 0.0) >= old.setting("min", 0.0):
            del then["min"], now["min"]
        if not self.any_dtype:
            then.pop("dtype", None)
        return (old.compare, then) != (self.compare, now)

    def _has_wider(self, key: str, old: "Tolerance") -> bool:
        now, then = getattr(self, key), getattr(old, key)
        return then is not None and (now is None or bool(now > then))

    @property
    def _bounds_values(self) -> bool:
        return self.bounds_join or (self.is_by_value and self.snr is None)

    def as_keys(self) -> dict[str, OptionValue]:
        """Returns this tolerance as a dict, as it is written in a manifest."""
        keys = {key: v for key in COMMON_KEYS if (v := getattr(self, key)) is not None}
        return keys | dict(self.options)

    def as_stored(self) -> dict[str, OptionValue]:
        """Returns this tolerance for fixture.json, whose readers rely on an rtol and an atol."""
        keys = FIXED.as_keys() | self.as_keys()
        if unwritten := tuple(key for key in ("rtol", "atol") if getattr(self, key) is None):
            keys["default"] = unwritten
        return keys | {"bounds_join": True} if self.bounds_join else keys

    @classmethod
    def from_stored(cls, keys: Mapping[str, object]) -> "Tolerance":
        """Reverses `as_stored`. Keys that only a newer persistor knows are ignored."""
        known = (*COMMON_KEYS, *comparison(str(keys.get("compare", DEFAULT.compare))).options)
        unwritten = _read("default", keys.get("default", ()), read_names)
        written = {key: keys[key] for key in known if key in keys and key not in unwritten}
        found = ToleranceOverride.of(written).over(DEFAULT)
        return replace(found, bounds_join=found.has_bounds and bool(keys.get("bounds_join")))

    @property
    def needs_format_3(self) -> bool:
        """Whether a reader of format 2 would drop one of this tolerance's bounds."""
        return self.bounds_join or self.snr is not None or self.accuracy_drop is not None

    def fitted(self, context: RunContext | None) -> "Tolerance":
        return replace(self, context=context) if context else self


ToleranceFor = Callable[[str], Tolerance]
"""Returns the tolerance for a tensor's name."""


def fit_to_runs(
    tolerance_for: ToleranceFor,
    goldens: Sequence[Arrays],
    inputs: Arrays | None = None,
    behind: Mapping[str, str] | None = None,
    has_state: bool = False,
) -> list[ToleranceFor]:
    """Returns the tolerances for each of `goldens`, which are the runs or cases of one model.

    These tolerances know each output's size over all the runs, and the batch size of `inputs`.
    `behind` maps an output to the tensor in `goldens` that feeds its saturating end.
    """
    runs = GoldenRuns(goldens, inputs or {}, behind or {}, has_state)
    unfitted = functools.cache(tolerance_for)

    def fitted(run: int, name: str) -> Tolerance:
        return unfitted(name).fitted(runs.context(run, name))

    return [functools.cache(functools.partial(fitted, run)) for run in range(len(goldens))]


@dataclass(frozen=True, slots=True)
class ToleranceOverride:
    """The keys of a tolerance that are set in one place: an entry, an output or a command line."""

    rtol: float | None = None
    atol: float | None = None
    mismatch: float | None = None
    compare: str | None = None
    options: Options = ()
    snr: float | None = None
    scale: float | None = None
    log_error: float | None = None
    accuracy_drop: float | None = None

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
        given = (key for key in BOUNDS if keys.get(key) is not None)
        bounds = {key: _read(key, keys[key], _read_bound) for key in given}
        return cls(compare=named, options=tuple(options), **bounds)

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
        is_switched = self.compare is not None and self.compare != base.compare
        if self.snr is not None and not base.bounds_join:
            # An snr replaces the inherited bounds on each value, which a noisy file cannot meet.
            base = replace(base, rtol=None, atol=None)
        if self.compare is not None and is_switched:
            options = {"dtype": "any"} if base.any_dtype else {}
            if not (base.is_by_value and comparison(self.compare).is_by_value):
                # A share of values must not become a share of samples, or the reverse.
                common.setdefault("mismatch", 0.0)
        options |= self.options
        if options.get("dtype") == "same":
            del options["dtype"]
        tolerance = replace(base, options=tuple(sorted(options.items())), **common)
        comparison(tolerance.compare).check_options(tolerance)
        if tolerance.is_by_value:
            joins = tolerance.snr is not None and tolerance.has_bounds
        else:
            is_written = self.rtol is not None or self.atol is not None
            joins = is_written or (base.bounds_join and not is_switched)
        return replace(tolerance, bounds_join=joins)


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
    weakness_among: Callable[[str, Arrays, Tolerance], Weakness | None] = lambda *_: None
    """Like `weakness`, for an output that depends on others. Takes its name and all outputs."""
    judge_together: Callable[[Arrays, Arrays, ToleranceFor], Mapping[str, TensorResult]] = (
        lambda *_: {}
    )
    """Takes all golden and actual tensors. Compares those that depend on each other's order."""
    followers: Callable[[Arrays, ToleranceFor], Mapping[str, Tolerance]] = lambda *_: {}
    """Returns the tolerance that `judge_together` uses in place of an output's own tolerance."""
    pairs: Callable[[Arrays, Arrays, ToleranceFor], Iterable[Pair]] = lambda *_: ()
    """Returns the tensors that `judge_together` compares, with only their paired rows, in order."""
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
FIXED = Tolerance(DEFAULT_RTOL, DEFAULT_ATOL)
"""The tolerance of published fixtures, which have no fixture.json."""
EXACT = Tolerance(rtol=0.0, atol=0.0)
NO_OVERRIDE = ToleranceOverride()
