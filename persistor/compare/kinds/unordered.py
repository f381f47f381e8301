"""The rows along `axis` match in some order, and the outputs under `with` follow that order.

Each index before the axis is a sample with an order of its own. What comes after it is one row.
Rows beyond a sample's `count` are padding, whose values mean nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import companions
from persistor.compare.companions import as_rows, can_follow, shapes_text
from persistor.compare.comparison import Pair
from persistor.compare.kinds import values
from persistor.compare.matching import Table, best_order
from persistor.compare.options import read_axis, read_name, read_names
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.compare.verdicts import comparable_pairs, judge_one
from persistor.errors import UsageError
from persistor.results import TensorResult
from persistor.tensors import Arrays, find_name


@dataclass
class _Group:
    """Tensors whose rows move together."""

    axis: int
    names: list[str]
    count: str | None = None


def _is_unordered(tolerance: Tolerance) -> bool:
    return tolerance.compare == "unordered"


def _asked_axis(tolerance: Tolerance, holders: Sequence[str], golden: Arrays) -> int:
    """By default the last that a detector's outputs share, and else the first."""
    named = [golden[n] for spelling in tolerance.companions if (n := find_name(spelling, golden))]
    if tolerance.option("axis") is not None or not named:
        return tolerance.setting("axis", 0)
    depth = min(tensor.ndim for tensor in named)
    shapes = {t.shape for t in (*named, *(golden[n] for n in holders)) if t.ndim >= depth}
    is_shared = len({shape[:depth] for shape in shapes}) == 1
    return depth - 1 if depth and is_shared and len(shapes) > 1 else 0


def _axes(tolerance: Tolerance, holders: Sequence[str], golden: Arrays) -> dict[str, int]:
    """Counted from the front, for those of the holders that have the axis."""
    axis = _asked_axis(tolerance, holders, golden)
    ranks = {name: golden[name].ndim for name in holders}
    return {name: axis % rank for name, rank in ranks.items() if -rank <= axis < rank}


def _groups(golden: Arrays, tolerance_for: ToleranceFor) -> list[_Group]:
    """One tolerance may serve many tensors, so each takes from it what fits its shape."""
    leaders = {name: t for name in golden if _is_unordered(t := tolerance_for(name))}
    named = {find_name(other, golden) for t in leaders.values() for other in t.companions}
    axes: dict[str, int] = {}
    for tolerance in set(leaders.values()):
        count = companions.named_output("count", tolerance, golden)
        holders = [name for name, held in leaders.items() if held == tolerance and name != count]
        axes |= _axes(tolerance, holders, golden)
    groups: dict[str, _Group] = {}
    for name in sorted((name for name in leaders if name in axes), key=lambda name: name in named):
        group = groups.setdefault(name, _Group(axes[name], [name]))
        count = companions.named_output("count", leaders[name], golden)
        if count and companions.can_count(golden[count], golden[name], group.axis):
            group.count = count
        for spelling in leaders[name].companions:
            other = find_name(spelling, golden)
            if other is None or not can_follow(golden[other], golden[name], group.axis):
                continue
            joining = groups.get(other) or _Group(group.axis, [other])
            if joining is not group and joining.axis == group.axis:
                group.names += joining.names
                groups |= dict.fromkeys(joining.names, group)
    return [group for name, group in groups.items() if name == group.names[0]]


def _arranged(pairs: Mapping[str, Pair], tolerance_for: ToleranceFor) -> Iterator[tuple[Pair, int]]:
    """Each tensor whose order is open, in the golden's order and with its axis."""
    for group in _groups({name: pair.golden for name, pair in pairs.items()}, tolerance_for):
        members = [pairs[name] for name in group.names if tolerance_for(name).reads_values]
        if group.count:
            members = [_without_padding(m, pairs[group.count], group.axis) for m in members]
        tables = {
            m.name: Table(as_rows(m.golden, group.axis), as_rows(m.actual, group.axis), tolerance)
            for m in members
            if (tolerance := tolerance_for(m.name)).is_by_value
        }
        order = best_order(list(tables.values()))[..., np.newaxis]
        for pair in members:
            rows = np.take_along_axis(as_rows(pair.actual, group.axis), order, axis=1)
            yield replace(pair, actual=rows.reshape(pair.actual.shape)), group.axis


def _without_padding(pair: Pair, count: Pair, axis: int) -> Pair:
    """Blanks the rows that both sides call padding. The count itself is judged like any output."""
    rows = pair.golden.shape[axis]
    is_real = companions.counted_rows(count.golden, rows) | companions.counted_rows(
        count.actual, rows
    )

    def blanked(tensor: np.ndarray) -> np.ndarray:
        table = as_rows(tensor, axis).copy()
        table[~is_real] = b"" if tensor.dtype == object else 0
        return table.reshape(tensor.shape)

    return Pair(pair.name, blanked(pair.golden), blanked(pair.actual))


def _arrange(pairs: Mapping[str, Pair], tolerance_for: ToleranceFor) -> Arrays:
    return {pair.name: pair.actual for pair, _ in _arranged(pairs, tolerance_for)}


def _judge_together(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, TensorResult]:
    verdicts = {}
    for pair, axis in _arranged(comparable_pairs(golden, actual, tolerance_for), tolerance_for):
        tolerance, note = tolerance_for(pair.name), "The rows were put in the closest order."
        if pair.golden.shape[axis] == 1 < pair.golden.size:
            note = f"Axis {axis} holds one row, so no other order was tried: name the rows' `axis`."
        if tolerance.is_by_value:
            verdicts[pair.name] = values.judge_rows(pair, tolerance, axis, "rows", note)
        else:
            verdicts[pair.name] = judge_one(pair, tolerance)
    return verdicts


def _refuse_misfit(tolerance: Tolerance, names: Sequence[str], outputs: Arrays) -> None:
    count = companions.named_output("count", tolerance, outputs)
    axes = _axes(tolerance, [name for name in names if name != count], outputs)
    if not axes and (tolerance.option("axis") is not None or tolerance.named_outputs):
        raise UsageError(
            f"axis is {tolerance.setting('axis', 0)}, but {shapes_text(names, outputs)}. "
            "Name the axis along which the order is open."
        )
    companions.refuse_strangers(tolerance, axes, outputs)


COMPARISON = replace(
    values.COMPARISON,
    options={"axis": read_axis, "with": read_names, "count": read_name},
    judge_together=_judge_together,
    arrange=_arrange,
    refuse_misfit=_refuse_misfit,
)
