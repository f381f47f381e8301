"""Readers of the comparisons' own keys. Each raises ValueError for a wrong value."""

import math
import numbers
from collections.abc import Callable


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
    def read(value: object) -> str:
        if not isinstance(value, str) or value not in words:
            raise ValueError(f"it can be {', '.join(words[:-1])} or {words[-1]}")
        return value

    return read
