"""Ops that join, repeat or pad tensors, or move blocks of them between axes."""

import numpy as np

from persistor.suite.definitions import case, chain, define, needing_repair
from persistor.suite.labels import COMMON, EVERY, INT64, REAL, STRING, Edge, without
from persistor.suite.values import INF, Values, const, data
from persistor.suite.wiring import Node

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
