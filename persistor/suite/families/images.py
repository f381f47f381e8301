"""Ops that resize, crop, warp or recolour images."""

from typing import TypedDict, Unpack

from persistor.suite.cases import EXACT, Accuracy, summed
from persistor.suite.definitions import CaseOptions, Definition, Variation, case, define
from persistor.suite.labels import COMMON, INT64, Edge
from persistor.suite.values import (
    Sampler,
    between,
    data,
    fed,
    full_range,
    nan_in_first,
    not_finite,
    small,
)


class _Grid(TypedDict, total=False):
    align_corners: bool
    half_pixel_centers: bool


_GRIDS: dict[str, _Grid] = {
    "": {},
    "_align_corners": {"align_corners": True},
    "_half_pixel": {"half_pixel_centers": True},
}
# A source coordinate lands on a whole number or a half only where floats hold the scale exactly.
_SIZES = {
    "up": ((3, 5), [8, 12]),
    "down": ((7, 9), [4, 2]),
    "double": ((3, 2), [6, 4]),
    "up_and_down": ((3, 7), [4, 5]),
    "to_one_pixel": ((3, 5), [1, 1]),
    "from_one_row": ((1, 3), [3, 4]),
    "to_one_row": ((3, 3), [1, 4]),
}
_LARGE_SIZES = (((12, 17), [48, 34]), ((12, 17), [34, 49]), ((21, 12), [16, 32]))
_pixels = between(0, 1, integers=(0, 120))
_beyond_int32 = Sampler(between(2**40, 2**41).draw, (Edge.LARGE,))
_INTERPOLATED = Accuracy(2, scale=3, computed_in_float32=True)
_FILL_MODES = ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
_WARP = [[0.875, 0.25, -1.3125, -0.125, 1.125, 0.8125, 0.0, 0.0]]
_BOXES = [[0.1, 0.2, 0.8, 0.88], [0.05, 0.32, 0.6, 0.73], [0.3, 0.12, 0.99, 0.55]]
_JUST_OUTSIDE = [[-0.05, 0.11, 0.9, 1.04], [0.13, -0.03, 1.06, 0.85]]
_PRIMARIES = [
    [1.0, 0.0, 0.0],
    [0.0, 1.0, 0.0],
    [0.0, 0.0, 1.0],
    [0.5, 0.5, 0.5],
    [0.0, 0.0, 0.0],
    [1.0, 1.0, 0.25],
    [0.75, 0.25, 0.75],
]


def _resize(
    op: str, values: Sampler, accuracy: Accuracy, *others: Variation, grids: int = 3
) -> Definition:
    return define(
        op,
        *(
            case(f"{name}{suffix}", values(1, *image, 2), size, **attributes)
            for name, (image, size) in _SIZES.items()
            for suffix, attributes in list(_GRIDS.items())[:grids]
        ),
        case("same_size_batch", values(2, 3, 4, 3), [3, 4]),
        case("defaults_batch", values(2, 2, 3, 3), [5, 4], edge=Edge.DEFAULTS_LEFT_OUT),
        case("nan_stays_in_its_image", nan_in_first(values)(2, 2, 3, 2), [3, 4]),
        case("large_same_size", _beyond_int32(1, 2, 3, 1), [2, 3], on=INT64),
        case("top_half", between(128, 255)(1, 2, 3, 1), [3, 4], on=("uint8",), edge=Edge.LARGE),
        *others,
        # At these sizes, no nearest pixel depends on how the scale is rounded.
        *(
            case(f"large{suffix}", values(1, *image, 5), size, edge=Edge.WIDE, **attributes)
            for (suffix, attributes), (image, size) in zip(
                list(_GRIDS.items())[:grids], _LARGE_SIZES, strict=False
            )
        ),
        accuracy=accuracy,
    )


class _CropOptions(CaseOptions, total=False):
    method: str
    extrapolation_value: float


def _crop(
    name: str, boxes: list[list[float]], size: list[int], **options: Unpack[_CropOptions]
) -> Variation:
    images = fed([(1 + place) % 2 for place in range(len(boxes))])
    return case(name, small(2, 5, 6, 2), fed(boxes), images, size, **options)


def _warp(op: str, *fill: float) -> Definition:
    return define(
        op,
        case("nearest", _pixels(1, 4, 5, 2), fed(_WARP), [3, 6], *fill, interpolation="NEAREST"),
        *(
            case(
                f"bilinear_{mode.lower()}",
                _pixels(2, 4, 5, 1),
                fed(_WARP),
                [5, 6],
                *fill,
                interpolation="BILINEAR",
                fill_mode=mode,
            )
            for mode in _FILL_MODES
        ),
        case(
            "large",
            _beyond_int32(1, 4, 5, 1),
            fed(_WARP),
            [3, 6],
            *fill,
            interpolation="NEAREST",
            on=INT64,
        ),
        case(
            "perspective",
            _pixels(1, 4, 5, 1),
            fed([[1.0, 0.125, 0.25, 0.0, 0.875, 0.125, 0.0625, 0.03125]]),
            [4, 5],
            *fill,
            interpolation="BILINEAR",
        ),
        accuracy=Accuracy(2, scale=1, computed_in_float32=True),
    )


_COLOUR = Accuracy(4, scale=0.5)

OPS = [
    _resize(
        "ResizeBilinear",
        small,
        _INTERPOLATED,
        case("halve_half_pixel", small(1, 4, 8, 1), [2, 2], half_pixel_centers=True),
    ),
    _resize(
        "ResizeNearestNeighbor",
        data,
        EXACT,
        case(
            "exact_halves_align_corners",
            data(1, 3, 4, 1),
            [5, 7],
            align_corners=True,
            on=COMMON,
            edge=Edge.THRESHOLD,
        ),
        case(
            "exact_steps_half_pixel",
            data(1, 4, 8, 1),
            [2, 2],
            half_pixel_centers=True,
            edge=Edge.THRESHOLD,
        ),
        case("not_finite", not_finite(1, 3, 2, 2), [6, 4]),
        case("full_range", full_range(1, 2, 2, 1), [4, 4], on=("int32", "int64")),
    ),
    # TensorFlow reads the cubic's weights from a table of 1,024 steps, but an importer may not.
    _resize("ResizeBicubic", small, Accuracy(2, scale=1000)),
    _resize("ResizeArea", small, _INTERPOLATED, grids=2),
    define(
        "CropAndResize",
        _crop("bilinear", _BOXES, [3, 4]),
        _crop("nearest", _BOXES, [3, 4], method="nearest"),
        _crop(
            "whole_image",
            [[0.0, 0.0, 1.0, 1.0]],
            [3, 6],
            edge=(Edge.THRESHOLD, Edge.DEFAULTS_LEFT_OUT),
        ),
        _crop("flipped", [[0.9, 0.8, 0.1, 0.15]], [3, 4]),
        _crop("outside", [[-0.3, 0.2, 0.7, 1.3]], [4, 4], edge=Edge.OUT_OF_RANGE),
        _crop(
            "extrapolation_value",
            [[-0.3, 0.2, 0.7, 1.3]],
            [4, 4],
            extrapolation_value=-7.5,
            edge=Edge.OUT_OF_RANGE,
        ),
        _crop("one_pixel_is_the_centre", _BOXES, [1, 1]),
        _crop("one_row", _BOXES, [1, 3]),
        _crop("just_outside", _JUST_OUTSIDE, [3, 4], edge=Edge.OUT_OF_RANGE),
        _crop(
            "nearest_extrapolation_value",
            _JUST_OUTSIDE,
            [3, 4],
            method="nearest",
            extrapolation_value=2.5,
            edge=Edge.OUT_OF_RANGE,
        ),
        _crop(
            "nearest_exact_halves",
            [[0.0, 0.0, 1.0, 1.0]],
            [9, 11],
            method="nearest",
            edge=Edge.THRESHOLD,
        ),
        case(
            "nan_stays_in_its_image",
            nan_in_first(small)(2, 4, 5, 1),
            fed(_BOXES),
            fed([1, 0, 1]),
            [2, 3],
        ),
        case("large", _beyond_int32(1, 4, 5, 1), fed(_BOXES[:1]), fed([0]), [2, 3], on=INT64),
        case("no_boxes", small(1, 4, 4, 2), data(0, 4), fed([]), [2, 2]),
        accuracy=_INTERPOLATED,
    ),
    _warp("ImageProjectiveTransformV2"),
    _warp("ImageProjectiveTransformV3", 7.0),
    define(
        "AdjustContrastv2",
        case("stronger", _pixels(2, 3, 4, 3), 2.5),
        case("weaker_one_image", _pixels(3, 4, 3), 0.25),
        case("nan_stays_in_its_image", nan_in_first(_pixels)(2, 3, 4, 3), 1.5),
        case("rank_5", _pixels(2, 2, 2, 3, 2), -1.0),
        accuracy=summed(1),
        reference=lambda x, factor: (x - (mean := x.mean((-3, -2), keepdims=True))) * factor + mean,
    ),
    define(
        "AdjustHue",
        case("forwards", _pixels(2, 3, 4, 3), 0.3),
        case("backwards", _pixels(3, 4, 3), -0.65),
        case("greys_and_primaries", fed([_PRIMARIES]), 0.125, edge=Edge.TIES),
        accuracy=_COLOUR,
    ),
    define(
        "AdjustSaturation",
        case("weaker", _pixels(2, 3, 4, 3), 0.4),
        case("clipped", _pixels(3, 4, 3), 2.5),
        case("greys_and_primaries", fed([_PRIMARIES]), 0.5, edge=Edge.TIES),
        accuracy=_COLOUR,
    ),
    define(
        "RGBToHSV",
        case("pixels", _pixels(2, 3, 4, 3)),
        case("greys_and_primaries", fed(_PRIMARIES), edge=Edge.TIES),
        accuracy=_COLOUR,
    ),
    define(
        "HSVToRGB",
        case("pixels", _pixels(2, 3, 4, 3)),
        case(
            "sector_borders",
            fed([[hue, 0.75, 0.5] for hue in (0.0, 1 / 6, 0.5, 2 / 3, 1.0)]),
            edge=Edge.THRESHOLD,
        ),
        accuracy=_COLOUR,
    ),
    define(
        "DrawBoundingBoxesV2",
        case(
            "two_colours",
            _pixels(1, 7, 8, 3),
            fed([_BOXES]),
            [[2.0, 3.0, 4.0, 1.0], [5.0, 6.0, 7.0, 1.0]],
        ),
    ),
]
