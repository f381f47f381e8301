"""The rows along `axis` match in some order, and the outputs under `with` follow that order.

Each index before the axis is a sample with an order of its own. What comes after it is one row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare.comparison import Pair
from persistor.compare.kinds import values
from persistor.compare.matching import Table, best_order
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.errors import UsageError, did_you_mean, listed
from persistor.tensors import Arrays, find_name, shape_text


@dataclass
class _Group:
    """Tensors whose rows move together."""

    axis: int
    names: list[str]


def _read_axis(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError("it must be a whole number, such as 0, or -1 for the last axis")
    return int(value)


def _read_names(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(n and isinstance(n, str) for n in names):
        raise ValueError("it must be a list of outputs' names, such as [indices]")
    return tuple(names)


def _is_unordered(tolerance: Tolerance) -> bool:
    return tolerance.compare == "unordered"


def _axis(tolerance: Tolerance, tensor: np.ndarray) -> int | None:
    """Counted from the front; None where the tensor lacks it."""
    axis = _read_axis(tolerance.option("axis") or 0)
    return axis % tensor.ndim if -tensor.ndim <= axis < tensor.ndim else None


def _can_follow(companion: np.ndarray, leader: np.ndarray, axis: int) -> bool:
    return companion.shape[: axis + 1] == leader.shape[: axis + 1]


def _groups(golden: Arrays, tolerance_for: ToleranceFor) -> list[_Group]:
    """One tolerance may serve many tensors, so each takes from it what fits its shape."""
    leaders = {name: t for name in golden if _is_unordered(t := tolerance_for(name))}
    named = {find_name(other, golden) for t in leaders.values() for other in t.companions}
    groups: dict[str, _Group] = {}
    for name in sorted(leaders, key=lambda name: name in named):
        if (axis := _axis(leaders[name], golden[name])) is None:
            continue
        group = groups.setdefault(name, _Group(axis, [name]))
        for spelling in leaders[name].companions:
            other = find_name(spelling, golden)
            if other is None or not _can_follow(golden[other], golden[name], group.axis):
                continue
            joining = groups.get(other) or _Group(group.axis, [other])
            if joining is not group and joining.axis == group.axis:
                group.names += joining.names
                groups |= dict.fromkeys(joining.names, group)
    return [group for name, group in groups.items() if name == group.names[0]]


def _arrange(pairs: Mapping[str, Pair], tolerance_for: ToleranceFor) -> Arrays:
    arranged: dict[str, np.ndarray] = {}
    for group in _groups({name: pair.golden for name, pair in pairs.items()}, tolerance_for):
        members = [pairs[name] for name in group.names if tolerance_for(name).reads_values]
        arranged |= _in_golden_order(members, group.axis, tolerance_for)
    return arranged


def _in_golden_order(pairs: Sequence[Pair], axis: int, tolerance_for: ToleranceFor) -> Arrays:
    def rows(tensor: np.ndarray) -> np.ndarray:
        shape = tensor.shape
        return tensor.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    tables = [Table(rows(p.golden), rows(p.actual), tolerance_for(p.name)) for p in pairs]
    order = best_order(tables)[..., np.newaxis]
    return {
        pair.name: np.take_along_axis(table.actual, order, axis=1).reshape(pair.actual.shape)
        for pair, table in zip(pairs, tables, strict=True)
    }


def _refuse_misfit(tolerance: Tolerance, names: Sequence[str], outputs: Arrays) -> None:
    axes = {name: axis for name in names if (axis := _axis(tolerance, outputs[name])) is not None}
    shapes = listed(f"'{name}' is {shape_text(outputs[name].shape)}" for name in names)
    if not axes and tolerance.options:
        raise UsageError(
            f"axis is {tolerance.option('axis') or 0}, but {shapes}. "
            "Name the axis along which the order is open."
        )
    for spelling in tolerance.companions:
        if (other := find_name(spelling, outputs)) is None:
            hint = did_you_mean(spelling, outputs) or f" The outputs are {listed(outputs)}."
            raise UsageError(f"`with` names '{spelling}', which is not an output.{hint}")
        leaders = {name: axis for name, axis in axes.items() if name != other} or axes
        if not any(_can_follow(outputs[other], outputs[n], axis) for n, axis in leaders.items()):
            raise UsageError(
                f"`with` names '{spelling}', which is {shape_text(outputs[other].shape)}, but "
                f"{shapes}. To follow one order, they need the same sizes up to the axis."
            )


COMPARISON = replace(
    values.COMPARISON,
    options={"axis": _read_axis, "with": _read_names},
    arrange=_arrange,
    refuse_misfit=_refuse_misfit,
)
