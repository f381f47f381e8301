"""`compare: unordered` compares rows by value, in whichever order fits best.

The rows lie along `axis`. Each index on the axes before it is a sample, which has its own order.
The outputs under `with` must follow the same order. The output under `count` gives each sample's
number of real rows; the rows after those are padding, and are ignored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import matching
from persistor.compare.causes import RowOrder
from persistor.compare.companions import (
    as_rows,
    can_count,
    can_follow,
    check_named_outputs,
    counted_rows,
    named_output,
    shapes_text,
)
from persistor.compare.differences import absolute_error, allowed_errors, row_blocks, widen
from persistor.compare.kinds.values import judge_rows, judge_values
from persistor.compare.tolerance import (
    Comparison,
    Pair,
    Tolerance,
    ToleranceFor,
    read_axis,
    read_name,
    read_names,
)
from persistor.compare.verdicts import judge_one, wrong_dtype
from persistor.errors import UsageError
from persistor.results import TensorResult
from persistor.tensors import STRING, Arrays, find_name

# About this many columns of each tensor are used to look up rows. All columns are compared.
_KEY_COLUMNS = 8
# Under `snr` alone, the distance of every pair of a sample's rows is needed.
_MOST_ROWS_UNDER_SNR = 2048


@dataclass
class _Group:
    """Tensors whose rows share one order."""

    axis: int
    names: list[str]
    count: str | None = None


def _axes(tolerance: Tolerance, names: Sequence[str], golden: Arrays) -> dict[str, int]:
    """Maps each of `names` to its row axis, counted from 0. Omits tensors without that axis."""
    axis = tolerance.setting("axis", 0)
    companions = [golden[n] for given in tolerance.companions if (n := find_name(given, golden))]
    if companions and tolerance.option("axis") is None:
        # Boxes [B, N, 4] with scores [B, N] have their rows on the last axis that they share.
        depth = min(tensor.ndim for tensor in companions)
        shapes = {t.shape for t in (*companions, *(golden[n] for n in names)) if t.ndim >= depth}
        is_shared = len({shape[:depth] for shape in shapes}) == 1
        axis = depth - 1 if depth and is_shared and len(shapes) > 1 else 0
    ranks = {name: golden[name].ndim for name in names}
    return {name: axis % rank for name, rank in ranks.items() if -rank <= axis < rank}


def _groups(golden: Arrays, tolerance_for: ToleranceFor) -> list[_Group]:
    """Groups the `unordered` tensors with those outputs under `with` whose shapes fit."""
    leaders = {name: t for name in golden if (t := tolerance_for(name)).compare == "unordered"}
    named = {find_name(other, golden) for t in leaders.values() for other in t.companions}
    axes: dict[str, int] = {}
    for tolerance in set(leaders.values()):
        count = named_output("count", tolerance, golden)
        names = [name for name, own in leaders.items() if own == tolerance and name != count]
        axes |= _axes(tolerance, names, golden)
    groups: dict[str, _Group] = {}
    for name in sorted((name for name in leaders if name in axes), key=lambda name: name in named):
        group = groups.setdefault(name, _Group(axes[name], [name]))
        count = named_output("count", leaders[name], golden)
        if count and can_count(golden[count], golden[name], group.axis):
            group.count = count
        for given in leaders[name].companions:
            other = find_name(given, golden)
            if other is None or not can_follow(golden[other], golden[name], group.axis):
                continue
            joining = groups.get(other) or _Group(group.axis, [other])
            if joining is not group and joining.axis == group.axis:
                group.names += joining.names
                groups |= dict.fromkeys(joining.names, group)
    return [group for name, group in groups.items() if name == group.names[0]]


@dataclass(frozen=True)
class _RowTable:
    """The rows of one tensor from all samples. The arrays have the shape (rows, columns)."""

    golden: np.ndarray
    actual: np.ndarray
    allowed: np.ndarray
    """The largest error that passes for each golden value."""

    def passes_as_it_is(self) -> bool:
        blocks = row_blocks(self.golden, self.actual, self.allowed)
        return all((absolute_error(g, a) <= allowed).all() for g, a, allowed in blocks)

    def key_columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a few columns as floats: (golden, actual, largest distance of a match)."""
        step = max(self.golden.shape[1] // _KEY_COLUMNS, 1)
        golden, actual = self.golden[:, ::step], self.actual[:, ::step]
        if golden.dtype == STRING:
            numbers = np.unique(np.stack([golden, actual]), return_inverse=True)[1]
            golden, actual = numbers.reshape(2, *golden.shape)
        with np.errstate(over="ignore"):
            # Doubled, so that rounding cannot put a match just out of reach.
            reach = 2 * self.allowed[:, ::step]
        return widen(golden).real, widen(actual).real, reach


def _best_order(tables: Sequence[_RowTable], samples: int, rows: int) -> np.ndarray:
    """Returns the index of the actual row that is paired with each golden row."""
    if all(table.passes_as_it_is() for table in tables):
        return np.arange(samples * rows)
    sample = np.repeat(np.arange(samples), rows)[:, np.newaxis]

    def matches(golden_rows: np.ndarray, actual_rows: np.ndarray) -> np.ndarray:
        is_match = golden_rows // rows == actual_rows // rows
        for table in tables:
            pair = table.golden.take(golden_rows, axis=0), table.actual.take(actual_rows, axis=0)
            is_match &= (absolute_error(*pair) <= table.allowed[golden_rows]).all(axis=1)
        return np.asarray(is_match)

    columns = zip((sample, sample, 0 * sample), *(t.key_columns() for t in tables), strict=True)
    golden, actual, reach = map(np.hstack, columns)
    row_size = sum(table.golden.shape[1] for table in tables)
    space = matching.row_space(golden, actual, reach, matches, row_size)
    pairs, required = matching.Matching.empty(len(golden), len(actual)), np.ones(len(golden), bool)
    for step in (matching.pair_sorted, matching.pair_nearest, matching.complete):
        step(pairs, space, required)
    # Rows without a match are paired in sorted order, so that the report shows similar rows.
    left, right = pairs.unpaired()
    pairs.add(left[np.lexsort(golden[left].T[::-1])], right[np.lexsort(actual[right].T[::-1])])
    return pairs.of_left


@np.errstate(all="ignore")
def _closest_order(tables: Sequence[_RowTable], samples: int, rows: int) -> np.ndarray:
    """Like `_best_order`, but finds the smallest squared error, which is what `snr` measures."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    if rows > _MOST_ROWS_UNDER_SNR:
        raise UsageError(
            f"a sample has {rows:,} unordered rows, and `snr` alone can pair at most "
            f"{_MOST_ROWS_UNDER_SNR:,}. Add an `atol` to the output's tolerance."
        )
    order = np.arange(samples * rows)
    for part in order.reshape(samples, rows) if rows > 1 else ():
        costs = np.zeros((rows, rows))
        for table in tables:
            columns = zip(table.golden[part].T, table.actual[part].T, table.allowed.T, strict=True)
            for golden, actual, allowed in columns:
                spread = np.nan_to_num(widen(golden)).std() if golden.dtype != STRING else 0.0
                errors = absolute_error(*np.broadcast_arrays(golden[:, np.newaxis], actual))
                # Each column counts in its own unit. One that must be equal outweighs the others.
                unit = spread if 0 < spread < np.inf and allowed.any() else 1e-3
                costs += np.minimum(errors / unit, 1e6) ** 2
        part[:] = part[linear_sum_assignment(costs)[1]]
    return order


def _reordered(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> Iterator[tuple[Pair, int]]:
    """Yields (pair, row axis) for each unordered tensor, with actual rows in the golden's order."""
    pairs = {
        name: Pair(name, values, actual[name])
        for name, values in golden.items()
        if name in actual and values.shape == actual[name].shape
        if not wrong_dtype(values, actual[name], tolerance_for(name))
    }
    for group in _groups({name: pair.golden for name, pair in pairs.items()}, tolerance_for):
        members = [pairs[name] for name in group.names if tolerance_for(name).reads_values]
        if group.count:
            members = [_without_padding(m, pairs[group.count], group.axis) for m in members]
        *samples, rows = members[0].golden.shape[: group.axis + 1]
        by_value = [(m, t) for m in members if (t := tolerance_for(m.name)).is_by_value]
        tables = [
            _RowTable(
                *(
                    _flat_rows(v, group.axis)
                    for v in (m.golden, m.actual, allowed_errors(m.golden, t))
                )
            )
            for m, t in by_value
        ]
        by_snr = any(t.snr is not None and not t.has_bounds for _, t in by_value)
        order = (_closest_order if by_snr else _best_order)(tables, math.prod(samples), rows)
        for pair in members:
            moved = _flat_rows(pair.actual, group.axis).take(order, axis=0)
            yield replace(pair, actual=moved.reshape(pair.actual.shape)), group.axis


def _flat_rows(tensor: np.ndarray, axis: int) -> np.ndarray:
    samples, rows, columns = (table := as_rows(tensor, axis)).shape
    return table.reshape(samples * rows, columns)


def _without_padding(pair: Pair, count: Pair, axis: int) -> Pair:
    """Returns `pair` with zeros in the rows that `count` marks as padding on both sides."""
    rows = pair.golden.shape[axis]
    is_real = counted_rows(count.golden, rows) | counted_rows(count.actual, rows)

    def blanked(tensor: np.ndarray) -> np.ndarray:
        table = as_rows(tensor, axis).copy()
        table[~is_real] = b"" if tensor.dtype == STRING else 0
        return table.reshape(tensor.shape)

    return Pair(pair.name, blanked(pair.golden), blanked(pair.actual))


def _arrange(golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor) -> Arrays:
    return {pair.name: pair.actual for pair, _ in _reordered(golden, actual, tolerance_for)}


def _judge_together(
    golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, TensorResult]:
    results = {}
    for pair, axis in _reordered(golden, actual, tolerance_for):
        if (tolerance := tolerance_for(pair.name)).is_by_value:
            has_one_row = pair.golden.shape[axis] == 1 < pair.golden.size
            order = RowOrder.SINGLE_ROW if has_one_row else RowOrder.CLOSEST
            results[pair.name] = judge_rows(pair, tolerance, axis, order)
        else:
            results[pair.name] = judge_one(pair, tolerance)
    return results


def _check_outputs(tolerance: Tolerance, names: Sequence[str], outputs: Arrays) -> None:
    count = named_output("count", tolerance, outputs)
    axes = _axes(tolerance, [name for name in names if name != count], outputs)
    if not axes and (tolerance.option("axis") is not None or tolerance.named_outputs):
        raise UsageError(
            f"axis is {tolerance.setting('axis', 0)}, but {shapes_text(names, outputs)}. "
            "Set the tolerance's option `axis` to the axis whose rows may be in any order."
        )
    check_named_outputs(tolerance, axes, outputs)


COMPARISON = Comparison(
    judge_values,
    options={"axis": read_axis, "with": read_names, "count": read_name},
    check_outputs=_check_outputs,
    judge_together=_judge_together,
    pairs=lambda *outputs: (pair for pair, _ in _reordered(*outputs)),
    arrange=_arrange,
)
