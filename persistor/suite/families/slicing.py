"""Ops that cut, join, repeat, pad, reverse or rotate tensors, or move blocks between axes."""

from collections.abc import Callable
from types import EllipsisType
from typing import TypedDict

import numpy as np

from persistor.suite.definitions import Variation, case, chain, define, needing_repair
from persistor.suite.labels import COMMON, EVERY, INT64, REAL, STRING, Dtypes, Edge, without
from persistor.suite.values import INF, Values, const, data, fed
from persistor.suite.wiring import Node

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


_CONCATENATIONS: dict[str, tuple[tuple[Values, ...], int]] = {
    "middle_axis": ((data(2, 1, 3), data(2, 4, 3), data(2, 2, 3)), 1),
    "first_axis": ((data(2, 3), data(1, 3)), 0),
    "channels": ((data(1, 2, 3, 2), data(1, 2, 3, 3)), 3),
    "negative_axis": ((data(2, 3, 2), data(2, 3, 2)), -1),
    "negative_middle_axis": ((data(2, 2, 2, 2), data(2, 2, 2, 2)), -3),
    "constant_first": ((const(data(2, 2)), data(2, 3)), 1),
    "same_operand_twice": ((data(2, 3),) * 2 + (data(2, 1),), 1),
    "twelve": (tuple(data(2, 1) for _ in range(12)), 1),
    "rank_6": ((data(2, 1, 2, 1, 2, 2), data(2, 1, 2, 2, 2, 2)), 3),
    "nine_lengths": (tuple(data(2, n) for n in (1, 3, 2, 5, 1, 4, 2, 7, 3)), 1),
    "one_is_empty": ((data(2, 3), data(2, 0), data(2, 1)), 1),
    "all_empty": ((data(0, 3), data(0, 2)), 1),
}
_PADDINGS: dict[str, tuple[Values, list[list[int]]]] = {
    "uneven": (data(3, 4), [[1, 2], [3, 0]]),
    "image": (data(1, 3, 4, 2), [[0, 0], [0, 1], [2, 1], [0, 0]]),
    "batch_and_channels": (data(2, 2, 2, 3), [[1, 0], [0, 0], [0, 1], [1, 2]]),
    "vector": (data(5), [[2, 3]]),
    "nothing": (data(2, 3), [[0, 0], [0, 0]]),
    "rank_5": (data(2, 2, 2, 2, 2), [[0, 1], [0, 0], [1, 0], [0, 0], [1, 1]]),
}
_BEYOND_SIZE = (data(2, 2), [[3, 0], [1, 5]])
_CHANNELS_FIRST_CUBE = case(
    "channels_first_equal_sizes", data(1, 4, 4, 4), block_size=2, data_format="NCHW"
)


def _mirror_pad(x: np.ndarray, paddings: np.ndarray, mode: str) -> np.ndarray:
    return np.pad(x, paddings, "reflect" if mode == "REFLECT" else "symmetric")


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
        case("many_parts", 1, data(2, 66), num_split=33, edge=Edge.WIDE),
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
        case("many_parts", data(2, 33, 2), num=33, axis=1, edge=Edge.WIDE),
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
    define(
        "ConcatV2",
        *(case(name, *operands) for name, operands in _CONCATENATIONS.items()),
        moves_data=True,
        dtypes=EVERY,
        reference=lambda parts, axis: np.concatenate(parts, int(axis)),
    ),
    define(
        "Concat",
        *(case(name, axis, parts) for name, (parts, axis) in _CONCATENATIONS.items()),
        moves_data=True,
        reference=lambda axis, parts: np.concatenate(parts, int(axis)),
    ),
    define(
        "Pack",
        case("middle_axis", (data(2, 4), data(2, 4), data(2, 4)), axis=1),
        case("first_axis", (data(3, 4), data(3, 4)), edge=Edge.DEFAULTS_LEFT_OUT),
        case("past_last_axis", (data(3, 4), data(3, 4)), axis=2),
        case("minus_one", (data(3, 4), data(3, 4)), axis=-1),
        case("minus_two", (data(2, 2), data(2, 2)), axis=-2),
        case("scalars", (data(), const(data()), data()), on=COMMON),
        case("one", (data(2, 3),), axis=1),
        case("empty", (data(0, 3), data(0, 3)), axis=1),
        moves_data=True,
        dtypes=(*REAL, *STRING),
        reference=lambda parts, axis: np.stack(parts, axis),
    ),
    define(
        "ParallelConcat",
        chain("rows", Node("ParallelConcat", (data(1, 3), data(1, 3)), shape=[2, 3])),
        case("three_blocks", tuple(data(1, 2, 2) for _ in range(3)), shape=[3, 2, 2]),
    ),
    define(
        "Tile",
        case("two_axes", data(2, 3, 2), [2, 1, 3]),
        case("vector", data(3), [4]),
        case("ones", data(2, 3), [1, 1]),
        case("sizes_of_one", data(1, 3, 1), [2, 2, 4]),
        case("rank_6", data(2, 1, 2, 1, 1, 3), [1, 2, 2, 1, 2, 1]),
        case("zero_times", data(2, 3), [0, 2], edge=Edge.EMPTY),
        case("empty", data(0, 3), [2, 2]),
        case("scalar", data(), []),
        moves_data=True,
        dtypes=without((*REAL, *STRING), "uint16"),
        reference=np.tile,
    ),
    define(
        "Pad",
        *(case(name, *operands) for name, operands in _PADDINGS.items()),
        case("beyond_size", *_BEYOND_SIZE),
        case("empty", data(0, 2), [[1, 1], [0, 1]]),
        moves_data=True,
        reference=lambda x, paddings: np.pad(x, paddings),
    ),
    define(
        "PadV2",
        *(case(name, *operands, 7) for name, operands in _PADDINGS.items()),
        case("negative_fraction", *_BEYOND_SIZE, -2.5),
        case("minus_infinity", *_PADDINGS["image"], -INF),
        case("large_value", *_PADDINGS["vector"], 2**53 + 1, on=INT64, edge=Edge.LARGE),
        case("empty", data(0, 2), [[1, 1], [0, 1]], 7),
        moves_data=True,
        reference=lambda x, paddings, value: np.pad(x, paddings, constant_values=value),
    ),
    define(
        "MirrorPad",
        *(
            case(f"{mode.lower()}_{name}", *operands, mode=mode)
            for mode in ("REFLECT", "SYMMETRIC")
            for name, operands in _PADDINGS.items()
        ),
        case("symmetric_whole_size", data(2, 3), [[2, 2], [3, 1]], mode="SYMMETRIC", on=COMMON),
        moves_data=True,
        reference=_mirror_pad,
    ),
    define(
        "DepthToSpace",
        case("three_channels", data(1, 2, 3, 12), block_size=2),
        case("block_3", data(2, 1, 2, 18), block_size=3),
        case("block_4", data(1, 2, 1, 32), block_size=4),
        case("one_channel", data(1, 3, 2, 4), block_size=2, edge=Edge.DEFAULTS_LEFT_OUT),
        case("empty", data(0, 2, 2, 4), block_size=2),
        *needing_repair(
            case("channels_first", data(1, 12, 2, 3), block_size=2, data_format="NCHW"),
            _CHANNELS_FIRST_CUBE,
        ),
        moves_data=True,
    ),
    define(
        "SpaceToDepth",
        case("three_channels", data(1, 4, 6, 3), block_size=2),
        case("block_3", data(2, 3, 6, 2), block_size=3),
        case("one_channel", data(1, 6, 4, 1), block_size=2, edge=Edge.DEFAULTS_LEFT_OUT),
        case("empty", data(0, 2, 2, 1), block_size=2),
        *needing_repair(
            case("channels_first", data(1, 3, 4, 6), block_size=2, data_format="NCHW"),
            _CHANNELS_FIRST_CUBE,
        ),
        case("block_4", data(1, 4, 8, 2), block_size=4),
        moves_data=True,
    ),
    define(
        "SpaceToBatchND",
        case("uneven_padding", data(2, 3, 4, 2), [2, 3], [[1, 0], [0, 2]]),
        case("no_padding", data(2, 4, 6, 1), [2, 2], [[0, 0], [0, 0]]),
        case("one_axis", data(2, 5, 3), [3], [[3, 1]]),
        case("three_axes", data(1, 2, 3, 4, 2), [2, 1, 2], [[0, 0], [1, 0], [1, 1]]),
        case("two_trailing_axes", data(2, 4, 2, 3), [2], [[0, 0]]),
        moves_data=True,
    ),
    define(
        "BatchToSpaceND",
        case("uneven_crops", data(12, 2, 2, 2), [2, 3], [[1, 0], [0, 2]]),
        case("no_crops", data(8, 2, 3, 1), [2, 2], [[0, 0], [0, 0]]),
        case("one_axis", data(6, 3, 2), [3], [[3, 1]]),
        case("three_axes", data(4, 1, 4, 3, 2), [2, 1, 2], [[0, 0], [1, 0], [1, 1]]),
        case("two_trailing_axes", data(4, 2, 2, 3), [2], [[0, 0]]),
        moves_data=True,
    ),
    define(
        "SpaceToBatch",
        case("uneven_padding", data(2, 3, 4, 2), [[1, 0], [0, 2]], block_size=2),
        case("block_3", data(1, 3, 6, 2), [[0, 0], [0, 0]], block_size=3),
        moves_data=True,
    ),
    define(
        "BatchToSpace",
        case("uneven_crops", data(8, 2, 3, 2), [[1, 0], [0, 2]], block_size=2),
        case("block_3", data(9, 1, 2, 2), [[0, 0], [0, 0]], block_size=3),
        moves_data=True,
    ),
]
