"""Pooling ops."""

from collections.abc import Iterator
from typing import TypedDict, Unpack

from persistor.suite.cases import SHAPE_ONLY, summed
from persistor.suite.definitions import Variation, case, chain, define, extend, needing_repair
from persistor.suite.labels import COMMON, FLOATS, WIDE_INTEGERS, Dtypes
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    between,
    data,
    fed,
    full_range,
    positive,
    small,
)
from persistor.suite.windows import (
    EQUAL_STRIDES,
    EXPLICIT,
    FAR_STRIDES,
    LAYERS,
    UNEQUAL_STRIDES,
    VOLUME_LAYER,
    VOLUMES,
    Padding,
    Window,
    channels_first,
)
from persistor.suite.wiring import Attributes, Node

_PLANES = (*EQUAL_STRIDES, *UNEQUAL_STRIDES)
_negative = between(-90, -1)
_HALVING = Window("halving", (4, 6), (2, 2), "VALID", (2, 2))
_PADDED = EQUAL_STRIDES[0]


class _PoolingOp(Padding):
    ksize: list[int]
    strides: list[int]


_PAIRS: _PoolingOp = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 2, 1], "padding": "VALID"}
_PAIRS_IN_VOLUME: _PoolingOp = _PAIRS | {"ksize": [1, 1, 1, 2, 1], "strides": [1, 1, 1, 2, 1]}


class _PoolOptions(TypedDict, total=False):
    on: Dtypes
    include_batch_in_index: bool


def _pool(
    window: Window,
    values: Sampler = data,
    name: str = "",
    batch: int = 1,
    channels: int = 2,
    **options: Unpack[_PoolOptions],
) -> Variation:
    image = values(batch, *window.image, channels)
    return case(name or window.name, image, ksize=window.sizes, **window.options, **options)


_FULL_RANGE = _pool(_PADDED, full_range, "full_range", on=WIDE_INTEGERS)


def _channels_first(window: Window) -> Iterator[Variation]:
    image, sizes = data(1, 2, *window.image), channels_first(window.sizes)
    return needing_repair(
        case("channels_first", image, ksize=sizes, **window.channels_first_options)
    )


def _pool_with_operands(
    window: Window,
    values: Sampler = data,
    name: str = "",
    batch: int = 1,
    **options: Unpack[_PoolOptions],
) -> Variation:
    operands = (values(batch, *window.image, 2), window.sizes, window.strides)
    return case(
        name or window.name, *operands, edge=window.edges, **window.padding_attributes, **options
    )


def _unpooled(window: Window) -> Variation:
    image = data(1, *window.image, 2)
    attributes: _PoolingOp = {
        "ksize": window.sizes,
        "strides": window.strides,
        **window.padding_attributes,
    }
    operands = (image, Node("MaxPool", image, **attributes), small(1, *window.output, 2))
    return chain(window.name, Node("MaxPoolGrad", *operands, **attributes), edge=window.edges)


def _unpooled_channels_first() -> Iterator[Variation]:
    image, halving = data(1, 2, 4, 6), [1, 1, 2, 2]
    attributes: Attributes = {
        "ksize": halving,
        "strides": halving,
        "padding": "VALID",
        "data_format": "NCHW",
    }
    operands = (image, Node("MaxPool", image, **attributes), small(1, 2, 2, 3))
    return needing_repair(chain("channels_first", Node("MaxPoolGrad", *operands, **attributes)))


_WIDER = (*map(_pool, FAR_STRIDES), *(_pool(window, channels=n) for window, n, _ in LAYERS))

OPS = [
    extend("MaxPool", *_WIDER),
    extend("AvgPool", *_WIDER, accuracy=summed(2)),
    extend("MaxPool3D", _pool(VOLUME_LAYER, channels=9)),
    extend("AvgPool3D", _pool(VOLUME_LAYER, channels=9), accuracy=summed(1)),
    define(
        "MaxPool",
        *map(_pool, (*_PLANES, *EXPLICIT)),
        _pool(_HALVING, batch=3),
        *_channels_first(UNEQUAL_STRIDES[0]),
        _pool(_PADDED, _negative, "all_negative_same", on=COMMON),
        _pool(EXPLICIT[0], _negative, "all_negative_explicit_padding"),
        _pool(_HALVING, name="empty_batch", batch=0),
        case("infinities", fed([[[[-INF], [2.0], [INF], [1.0], [-3e38], [-INF]]]]), **_PAIRS),
        # The CPU kernel skips NaN, but that is undocumented, and other kernels propagate it.
        case(
            "nan",
            fed([[[[NAN], [2.0], [3.0], [NAN], [1.0], [4.0]]]]),
            **_PAIRS,
            accuracy=SHAPE_ONLY,
        ),
        _FULL_RANGE,
        case(
            "across_channels",
            data(1, 2, 3, 6),
            ksize=[1, 1, 1, 3],
            strides=[1, 1, 1, 3],
            padding="VALID",
        ),
    ),
    define(
        "MaxPoolV2",
        *map(_pool_with_operands, (*EQUAL_STRIDES[:6], *UNEQUAL_STRIDES)),
        _pool_with_operands(_PADDED, _negative, "all_negative_same"),
        _pool_with_operands(_HALVING, batch=3),
        _pool_with_operands(_PADDED, full_range, "full_range", on=WIDE_INTEGERS),
        *needing_repair(
            case(
                "channels_first",
                data(1, 2, 5, 6),
                [1, 1, 3, 2],
                [1, 1, 2, 1],
                padding="SAME",
                data_format="NCHW",
            )
        ),
    ),
    define(
        "MaxPoolWithArgmax",
        *map(_pool, (*EQUAL_STRIDES[:6], *UNEQUAL_STRIDES)),
        _pool(_HALVING, name="batch_not_in_index", batch=3),
        _pool(_HALVING, name="batch_in_index", batch=3, include_batch_in_index=True),
        _FULL_RANGE,
        _pool(_PADDED, _negative, "all_negative_same"),
    ),
    define(
        "AvgPool",
        *map(_pool, _PLANES),
        _pool(_HALVING, batch=3),
        *_channels_first(UNEQUAL_STRIDES[0]),
        _pool(_HALVING, name="empty_batch", batch=0),
        _pool(Window("large_window", (17, 19), (17, 19), "VALID"), positive),
        case(
            "not_finite",
            fed([[[[NAN], [2.0], [INF], [1.0], [3.0], [-1.0], [INF], [-INF]]]]),
            **_PAIRS,
        ),
        accuracy=summed(1),
    ),
    define(
        "MaxPool3D",
        *map(_pool, VOLUMES),
        *_channels_first(VOLUMES[0]),
        _pool(VOLUMES[0], _negative, "all_negative_same", batch=2),
        case(
            "infinities",
            fed([[[[[-INF], [2.0], [INF], [1.0], [-3e38], [-INF]]]]]),
            **_PAIRS_IN_VOLUME,
        ),
    ),
    define(
        "AvgPool3D",
        *map(_pool, VOLUMES),
        *_channels_first(VOLUMES[0]),
        _pool(VOLUMES[1], name="batch", batch=2),
        case(
            "not_finite", fed([[[[[NAN], [2.0], [INF], [1.0], [3.0], [-1.0]]]]]), **_PAIRS_IN_VOLUME
        ),
        accuracy=summed(1),
    ),
    define(
        "MaxPoolGrad",
        *map(_unpooled, (_HALVING, _PADDED, *UNEQUAL_STRIDES, *EXPLICIT)),
        *_unpooled_channels_first(),
        accuracy=summed(2),
        dtypes=FLOATS,
    ),
]
