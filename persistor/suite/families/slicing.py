"""Ops that cut, reverse or rotate a tensor."""

from collections.abc import Callable
from types import EllipsisType
from typing import TypedDict

import numpy as np

from persistor.suite.definitions import Variation, case, define
from persistor.suite.labels import COMMON, EVERY, REAL, STRING, Dtypes, Edge
from persistor.suite.values import Values, data, fed

_MOST = 2**31 - 1


_Index = int | slice | EllipsisType | None


class _Masks(TypedDict):
    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


def _strided(
    name: str,
    x: Values,
    index: _Index | tuple[_Index, ...],
    on: Dtypes | None = None,
    edge: tuple[Edge, ...] = (),
) -> Variation:
    """Returns a StridedSlice test for `x[index]`. Bounds that a mask hides are wrong on purpose."""
    items = index if isinstance(index, tuple) else (index,)
    bounds = [
        item
        if isinstance(item, slice)
        else slice(item, item + 1, 1)
        if isinstance(item, int)
        else slice(0, 0, 1)
        for item in items
    ]

    def mask(holds: Callable[[_Index], bool]) -> int:
        return sum(1 << place for place, item in enumerate(items) if holds(item))

    masks: _Masks = {
        "begin_mask": mask(lambda item: isinstance(item, slice) and item.start is None),
        "end_mask": mask(lambda item: isinstance(item, slice) and item.stop is None),
        "ellipsis_mask": mask(lambda item: item is Ellipsis),
        "new_axis_mask": mask(lambda item: item is None),
        "shrink_axis_mask": mask(lambda item: isinstance(item, int)),
    }
    edges = (*edge, *([Edge.MASKS] if any(masks.values()) else []))
    begin = [1 if bound.start is None else bound.start for bound in bounds]
    end = [1 if bound.stop is None else bound.stop for bound in bounds]
    strides = [bound.step or 1 for bound in bounds]
    return case(name, x, begin, end, strides, on=on, edge=edges, **masks)


def _strided_slice(
    x: np.ndarray,
    begin: np.ndarray,
    end: np.ndarray,
    strides: np.ndarray,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> np.ndarray:
    def item(place: int) -> _Index:
        bit = 1 << place
        if ellipsis_mask & bit:
            return Ellipsis
        if new_axis_mask & bit:
            return None
        if shrink_axis_mask & bit:
            return int(begin[place])
        start = None if begin_mask & bit else begin[place]
        return slice(start, None if end_mask & bit else end[place], strides[place])

    return x[tuple(map(item, range(len(begin))))]


def _slice(x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> np.ndarray:
    spans = zip(begin, size, strict=True)
    return x[tuple(slice(start, None if count < 0 else start + count) for start, count in spans)]


def _split_sizes(x: np.ndarray, sizes: np.ndarray, axis: np.ndarray) -> tuple[np.ndarray, ...]:
    known = np.where(sizes < 0, x.shape[axis] - sizes.sum() - 1, sizes)
    return tuple(np.split(x, np.cumsum(known)[:-1], int(axis)))


OPS = [
    define(
        "StridedSlice",
        _strided("strides", data(4, 5, 6), np.s_[1:4:2, 0:4, 1:6:3]),
        _strided("negative_bounds", data(5, 6), np.s_[-4:-1, 1:-2], on=COMMON),
        _strided("negative_stride", data(5, 7), np.s_[4:1:-1, -1:0:-2], on=COMMON),
        _strided("negative_stride_whole_axis", data(4, 5), np.s_[::-1, ::-2]),
        _strided("negative_stride_begin_mask", data(4, 6), np.s_[:, :2:-1]),
        _strided("negative_stride_end_mask", data(4, 6), np.s_[:, 3::-1]),
        _strided("negative_stride_to_minus_one", data(6), np.s_[4:-1:-1], edge=(Edge.EMPTY,)),
        _strided("begin_mask", data(4, 5), np.s_[:3, 2:4]),
        _strided("end_mask", data(4, 5), np.s_[1:3, 2:]),
        _strided("stride_does_not_divide", data(7, 8), np.s_[::3, 1::4]),
        _strided("stride_beyond_size", data(3, 5), np.s_[:, 1::9]),
        _strided("bounds_out_of_range", data(4, 5), np.s_[-9:3, 2:99], edge=(Edge.OUT_OF_RANGE,)),
        _strided(
            "bounds_out_of_range_backwards",
            data(4, 5),
            np.s_[99:1:-1, 3:-99:-1],
            edge=(Edge.OUT_OF_RANGE,),
        ),
        _strided("largest_bounds", data(4, 5), np.s_[1:_MOST, -_MOST:3], edge=(Edge.OUT_OF_RANGE,)),
        _strided("fewer_indices_than_axes", data(4, 3, 2), np.s_[1:3]),
        _strided("shrink", data(3, 4, 5), np.s_[:, 2, 1:4], on=COMMON),
        _strided("shrink_last_element", data(3, 4, 5), np.s_[-1, :, -2]),
        _strided("shrink_to_scalar", data(3, 4), np.s_[1, -1]),
        _strided("size_one_is_kept", data(3, 4, 1), np.s_[1:2, 2, :]),
        _strided("new_axis", data(3, 4), np.s_[None, 1:, None, :3]),
        _strided("new_axis_and_shrink", data(3, 4, 5), np.s_[1, None, ::2, -1]),
        _strided("ellipsis_first", data(2, 3, 4, 5), np.s_[..., 1:-1]),
        _strided("ellipsis_middle", data(3, 2, 3, 5), np.s_[1:, ..., :-2]),
        _strided("ellipsis_last", data(3, 2, 4), np.s_[1:, ...]),
        _strided("ellipsis_of_no_axes", data(3, 4), np.s_[1:, ..., 1:3]),
        _strided("ellipsis_then_shrink", data(2, 3, 4), np.s_[..., 2]),
        _strided("ellipsis_then_new_axis", data(2, 3, 4), np.s_[..., None, 1:]),
        _strided("all_masks", data(3, 2, 3, 4, 5), np.s_[-2, None, ..., :0:-2, 2:]),
        _strided("rank_6", data(2, 3, 2, 3, 2, 3), np.s_[:, 1:, ::-1, :2, 1, ::2]),
        _strided("empty_result", data(4, 5), np.s_[3:1, 1:4], edge=(Edge.EMPTY,)),
        _strided("end_of_zero", data(4, 5), np.s_[1:3, 0:0], edge=(Edge.EMPTY, Edge.ZERO)),
        _strided("ellipsis_then_negative_stride", data(2, 3, 5), np.s_[..., ::-1]),
        _strided("shrink_then_masks", data(4, 4, 4), np.s_[2, :3, 2:]),
        _strided("new_axis_then_masks", data(4, 4), np.s_[None, :3, 2:]),
        case(
            "new_axis_ignores_bounds",
            data(4, 5),
            [2, 1],
            [3, 3],
            [1, 1],
            new_axis_mask=1,
            edge=Edge.MASKS,
        ),
        _strided("empty", data(0, 5), np.s_[:, 1:4]),
        case(
            "shrink_ignores_end",
            data(4, 5),
            [1, 0],
            [4, 5],
            [1, 1],
            shrink_axis_mask=1,
            edge=Edge.MASKS,
        ),
        case("no_masks", data(4, 5), [1, 0], [3, 5], [1, 2], edge=Edge.DEFAULTS_LEFT_OUT),
        moves_data=True,
        dtypes=EVERY,
        reference=_strided_slice,
    ),
    define(
        "Slice",
        case("inside", data(4, 5, 6), [1, 2, 3], [2, 3, 2]),
        case("to_the_end", data(4, 5, 6), [1, 0, 2], [-1, 2, -1], on=COMMON),
        case("whole", data(3, 4), [0, 0], [-1, -1]),
        case("fed_begin", data(4, 5), fed([2, 1]), [-1, 3], edge=Edge.FED_OPERAND),
        case("rank_6", data(2, 3, 2, 3, 2, 3), [0, 1, 0, 1, 1, 0], [2, 2, -1, 1, 1, 2]),
        case("size_zero", data(4, 5), [1, 2], [0, 2], edge=Edge.EMPTY),
        case("begin_at_end", data(4, 5), [4, 0], [-1, -1], edge=Edge.EMPTY),
        moves_data=True,
        dtypes=(*REAL, *STRING),
        reference=_slice,
    ),
    define(
        "Split",
        case("three", 1, data(2, 6, 3), num_split=3),
        case("first_axis", 0, data(4, 3), num_split=2),
        case("negative_axis", -1, data(2, 3, 2, 8), num_split=4),
        case("one", 1, data(2, 3), num_split=1),
        case("equal_sizes", -2, data(4, 4, 4), num_split=2),
        case("rank_5", -3, data(2, 1, 4, 2, 3), num_split=2),
        case("middle_only", 1, data(2, 6), num_split=3, then=lambda y: y.output(1)),
        case("empty", 1, data(0, 4), num_split=2),
        moves_data=True,
        reference=lambda axis, x, num_split: tuple(np.split(x, num_split, int(axis))),
    ),
    define(
        "SplitV",
        case("uneven", data(2, 7, 3), [1, 4, 2], 1, num_split=3),
        case("inferred_middle", data(3, 8), [2, -1, 1], -1, num_split=3),
        case("inferred_first", data(5, 3), [-1, 2], 0, num_split=2),
        case("inferred_last_of_channels", data(1, 2, 3, 7), [2, 1, -1], 3, num_split=3),
        case("equal_sizes", data(4, 4, 4), [1, 3], 2, num_split=2),
        case("size_zero", data(3, 5), [2, 0, 3], 1, num_split=3, edge=Edge.EMPTY),
        case("last_only", data(3, 5), [2, 3], 1, num_split=2, then=lambda y: y.output(1)),
        moves_data=True,
        reference=_split_sizes,
    ),
    define(
        "Unpack",
        case("middle_axis", data(2, 3, 4), num=3, axis=1),
        case("first_axis", data(2, 3, 4), num=2, edge=Edge.DEFAULTS_LEFT_OUT),
        case("negative_axis", data(3, 4, 2), num=2, axis=-1),
        case("equal_sizes", data(3, 3, 3), num=3, axis=-2),
        case("last_of_equal_sizes", data(3, 3, 3), num=3, axis=2),
        case("to_scalars", data(3), num=3),
        case("other_sizes_of_one", data(1, 2, 1, 3), num=2, axis=1),
        case("last_only", data(3, 4), num=3, then=lambda y: y.output(2)),
        case("empty", data(2, 0), num=2),
        moves_data=True,
        reference=lambda x, axis: tuple(np.moveaxis(x, axis, 0)),
    ),
    define(
        "ReverseV2",
        case("middle_axis", data(2, 4, 3), [1]),
        case("two_axes", data(2, 3, 5), [2, 0]),
        case("negative_axis", data(2, 3, 4, 3), [-2]),
        case("even_vector", data(8), [0], on=COMMON),
        case("odd_vector", data(7), [-1]),
        case("no_axes", data(2, 3), []),
        case("rank_6", data(2, 2, 1, 3, 2, 2), [1, 3, -1]),
        case("empty", data(0, 3), [1]),
        moves_data=True,
        reference=lambda x, axes: np.flip(x, tuple(axes)),
    ),
    define(
        "Reverse",
        case("two_axes", data(2, 4, 3), [False, True, True]),
        case("no_axes", data(2, 3), [False, False]),
        moves_data=True,
        reference=lambda x, flags: np.flip(x, tuple(np.flatnonzero(flags))),
    ),
    define(
        "ReverseSequence",
        case("batch_first", data(3, 5, 2), fed([4, 2, 5]), seq_dim=1),
        case("time_first", data(5, 3, 2), fed([3, 5, 2]), seq_dim=0, batch_dim=1),
        case("equal_sizes", data(3, 3, 3, 3), fed([2, 3, 1]), seq_dim=3, batch_dim=1),
        case("later_axes", data(2, 4, 2, 3), [4, 3, 2], seq_dim=1, batch_dim=3),
        case(
            "lengths_zero_and_one",
            data(4, 4),
            fed([0, 1, 4, 3]),
            seq_dim=1,
            edge=(Edge.ZERO, Edge.DEFAULTS_LEFT_OUT),
        ),
        moves_data=True,
    ),
    define(
        "Roll",
        case("one_axis", data(3, 5), [2], [1]),
        case("negative_shift", data(3, 5), [-2], [1], on=COMMON),
        case("negative_axis", data(2, 3, 5), 1, -2),
        case("shift_beyond_size", data(3, 5), [7, -13], [0, 1], edge=Edge.OUT_OF_RANGE),
        case("same_axis_twice", data(3, 7), [1, 2], [1, 1], edge=Edge.DUPLICATES),
        case("no_shift", data(3, 5), [0, 5], [0, 1], edge=Edge.ZERO),
        case("empty", data(0, 3), [1], [1]),
        moves_data=True,
        reference=lambda x, shift, axis: np.roll(x, shift.tolist(), axis.tolist()),
    ),
]
