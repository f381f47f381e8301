"""Wrong convolutions, pools, resizes and other image kernels."""

from collections.abc import Callable

import numpy as np
from numpy import where

from .call import Call, Outputs, run_op
from .mutant import Kernel, attribute, forced, half_away, operand, result, when, wrong

_POOLS = "MaxPool AvgPool MaxPool3D AvgPool3D"
_CONVOLUTIONS = "Conv2D DepthwiseConv2dNative Conv3D"


def is_same(call: Call) -> bool:
    return call["padding"] == "SAME" and str(call["data_format"]).endswith("C")


def padded_by_hand(
    split: Callable[[int, int], tuple[int, int]], value: float = 0, dilate: bool = True
) -> Kernel:
    """SAME as a Pad and VALID. `split` takes the total padding and the window's size."""

    def run(call: Call) -> Outputs:
        x = call[0]
        window = np.array(call["ksize"][1:-1] if "Pool" in call.op else call[1].shape[:-2])
        if dilate and "dilations" in call.attributes:
            window = (window - 1) * call["dilations"][1:-1] + 1
        sizes, strides = np.array(x.shape[1:-1]), np.array(call["strides"][1:-1])
        totals = np.maximum((-(-sizes // strides) - 1) * strides + window - sizes, 0)
        pads = [(0, 0), *map(split, totals, window), (0, 0)]
        return call.having(0, np.pad(x, pads, constant_values=value)).run(padding="VALID")

    return when(is_same, run)


def evenly(total: int, window: int) -> tuple[int, int]:
    return total // 2, total - total // 2


def _extra_first(call: Call) -> Outputs:
    """Mirroring the input, the filter and the output moves SAME's extra cell to the front."""
    axes = tuple(range(1, call[0].ndim - 1))
    if "Pool" not in call.op:
        call = call.having(1, np.flip(call[1], tuple(axis - 1 for axis in axes)))
    return np.flip(call.having(0, np.flip(call[0], axes)).run(), axes)


def _square(values: list[int]) -> list[int]:
    return [1, *[values[1]] * (len(values) - 2), 1] if values[-1] == 1 else values


def nearest(coordinate: Callable[[np.ndarray, int, int], np.ndarray]) -> Kernel:
    """`coordinate` takes the output's indices, the old size and the new."""

    def run(call: Call) -> Outputs:
        x = call[0]
        for axis, new in enumerate(call[1], 1):
            x = x.take(
                coordinate(np.arange(new), x.shape[axis], new).astype(int), axis, mode="clip"
            )
        return x

    return run


def _is_legacy(call: Call) -> bool:
    return not call["align_corners"] and not call["half_pixel_centers"]


def _just_inside(boxes: np.ndarray) -> np.ndarray:
    return where(abs(boxes - boxes.clip(0, 1)) < 0.1, boxes.clip(0, 1), boxes)


def _patches_by_channel(call: Call) -> Outputs:
    out = call.array()
    return out.reshape(*out.shape[:3], -1, call[0].shape[3]).swapaxes(3, 4).reshape(out.shape)


MUTANTS = [
    *wrong(
        f"{_CONVOLUTIONS} {_POOLS}",
        "SAME puts the extra cell first",
        when(is_same, _extra_first),
        "float32",
    ),
    *wrong(
        _CONVOLUTIONS, "SAME ignores the stride", padded_by_hand(lambda total, k: evenly(k - 1, k))
    ),
    *wrong(
        "MaxPool",
        "SAME ignores the stride",
        padded_by_hand(lambda total, k: evenly(k - 1, k), -np.inf),
        "float32",
    ),
    *wrong(
        "Conv2D DepthwiseConv2dNative",
        "SAME ignores the dilation",
        padded_by_hand(evenly, dilate=False),
    ),
    *wrong(_CONVOLUTIONS, "flips the filter", operand(1, lambda w: w[::-1, ::-1])),
    *wrong(f"Conv2D Conv3D {_POOLS}", "one stride serves all axes", attribute("strides", _square)),
    *wrong(
        "Conv2D DepthwiseConv2dNative",
        "one dilation serves both axes",
        attribute("dilations", _square),
    ),
    *wrong(
        "Conv2D",
        "a stride loses the dilation",
        when(lambda c: max(c["strides"]) > 1, forced(dilations=[1] * 4)),
    ),
    *wrong(
        "Conv2D DepthwiseConv2dNative MaxPool",
        "explicit pads are symmetric",
        attribute("explicit_paddings", lambda p: np.repeat(p[::2], 2).tolist()),
    ),
    *wrong(
        "Conv2D",
        "groups are interleaved",
        when(
            lambda c: c["data_format"] == "NHWC",
            lambda c: c.having(
                0,
                c[0].reshape(*c[0].shape[:3], c[1].shape[2], -1).swapaxes(3, 4).reshape(c[0].shape),
            ).run(),
        ),
    ),
    *wrong(
        "Conv2D",
        "a 1x1 filter loses the stride",
        when(lambda c: c[1].shape[:2] == (1, 1), forced(strides=[1] * 4)),
    ),
    *wrong(
        "Conv2D MaxPool AvgPool ResizeBilinear",
        "computes the first image only",
        operand(0, lambda x: np.broadcast_to(x[:1], x.shape)),
    ),
    *wrong(
        "DepthwiseConv2dNative",
        "the multiplier is the outer index",
        operand(1, lambda w: w.swapaxes(2, 3).reshape(w.shape)),
    ),
    *wrong(
        "Conv2DBackpropInput Conv3DBackpropInputV2",
        "flips the filter",
        operand(1, lambda w: w[::-1, ::-1]),
    ),
    *wrong(
        "Conv2DBackpropInput",
        "SAME gives size times stride",
        when(
            is_same,
            lambda c: c.having(
                0, [len(c[2]), *np.multiply(c[2].shape, c["strides"])[1:3], c[1].shape[2]]
            ).run(),
        ),
    ),
    *wrong("MaxPool MaxPool3D", "pads with 0", padded_by_hand(evenly)),
    *wrong("MaxPool MaxPoolV2 MaxPool3D", "starts from 0", result(lambda o, *_: np.maximum(o, 0))),
    *wrong(
        "MaxPool",
        "explicit pads are 0",
        when(
            lambda c: c["padding"] == "EXPLICIT",
            lambda c: c.having(0, np.pad(c[0], np.reshape(c["explicit_paddings"], (4, 2)))).run(
                padding="VALID", explicit_paddings=[]
            ),
        ),
    ),
    *wrong("AvgPool3D", "counts the padding", padded_by_hand(evenly)),
    *wrong(_POOLS, "the stride is the window", lambda c: c.run(strides=c["ksize"])),
    *wrong(_POOLS, "the window is square", attribute("ksize", _square)),
    *wrong(
        "MaxPool AvgPool",
        "VALID rounds the size up",
        when(
            lambda c: c["padding"] == "VALID",
            lambda c: c.having(0, np.pad(c[0], [(0, s - 1) for s in c["strides"]], "edge")).run(),
        ),
    ),
    *wrong(
        "MaxPoolWithArgmax",
        "indices lack the channel",
        lambda c: [c.run()[0], c.run()[1] // c[0].shape[3]],
    ),
    *wrong(
        "MaxPoolWithArgmax", "indices always hold the batch", forced(include_batch_in_index=True)
    ),
    *wrong("Dilation2D", "flips the filter", operand(1, lambda w: w[::-1, ::-1])),
    *wrong("Dilation2D ExtractImagePatches", "ignores rates", forced(rates=[1] * 4)),
    *wrong("ExtractImagePatches", "has PyTorch's order", _patches_by_channel),
    *wrong(
        "ResizeBilinear ResizeBicubic ResizeNearestNeighbor",
        "has half-pixel centres by default",
        when(_is_legacy, forced(half_pixel_centers=True)),
    ),
    *wrong(
        "ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea",
        "swaps height and width",
        operand(1, np.flip),
    ),
    *wrong(
        "ResizeBilinear ResizeNearestNeighbor",
        "aligning to size 1 divides by 0",
        when(lambda c: c["align_corners"] and 1 in c[1], result(lambda o, *_: o * np.nan)),
        "float32",
    ),
    *wrong("ResizeBilinear", "rounds integers", result(lambda o, *_: np.rint(o)), "uint8"),
    *wrong(
        "ResizeBicubic", "clamps overshoot", result(lambda o, x, size: np.clip(o, x.min(), x.max()))
    ),
    *wrong("ResizeArea", "is bilinear", forced("ResizeBilinear")),
    *wrong(
        "ResizeNearestNeighbor",
        "rounds",
        when(_is_legacy, nearest(lambda i, old, new: half_away(i * old / new))),
    ),
    *wrong(
        "ResizeNearestNeighbor",
        "floors aligned corners",
        when(
            lambda c: c["align_corners"],
            nearest(lambda i, old, new: i * (old - 1) / max(new - 1, 1)),
        ),
    ),
    *wrong(
        "ResizeNearestNeighbor",
        "half-pixel ties go down",
        when(
            lambda c: c["half_pixel_centers"],
            nearest(lambda i, old, new: np.ceil((i + 0.5) * old / new - 1)),
        ),
    ),
    *wrong("CropAndResize", "boxes are x first", operand(1, lambda b: b[:, [1, 0, 3, 2]])),
    *wrong("CropAndResize", "clamps boxes", operand(1, lambda b: np.clip(b, 0, 1))),
    *wrong(
        "CropAndResize",
        "sorts corners",
        operand(1, lambda b: np.sort(b.reshape(-1, 2, 2), 1).reshape(-1, 4)),
    ),
    *wrong("CropAndResize", "reads the first image", operand(2, np.zeros_like)),
    *wrong(
        "CropAndResize",
        "a crop of 1 is the corner",
        when(
            lambda c: 1 in c[3],
            lambda c: c.having(3, np.maximum(c[3], 2)).array()[:, : c[3][0], : c[3][1]],
        ),
    ),
    *wrong(
        "RGBToHSV",
        "grey has no hue",
        result(lambda o, x: where(np.ptp(x, -1, keepdims=True) == 0, np.nan, o)),
    ),
    *wrong("RGBToHSV", "hue can be negative", result(lambda o, x: o - (o > 5 / 6) * [1, 0, 0])),
    *wrong("AdjustContrastv2", "clamps to [0, 1]", result(lambda o, *_: np.clip(o, 0, 1))),
    *wrong("AdjustHue", "drops delta's sign", operand(1, abs)),
    *wrong(
        "AdjustSaturation",
        "does not clamp",
        lambda c: run_op("HSVToRGB", run_op("RGBToHSV", c[0]) * np.array([1, c[1], 1], "f4")),
    ),
    *wrong("ImageProjectiveTransformV3", "fills with 0", operand(3, np.zeros_like)),
    *wrong(
        "MaxPool AvgPool",
        "a window as large as the image is global",
        when(lambda c: c["ksize"][1:3] == list(c[0].shape[1:3]), forced(padding="VALID")),
    ),
    *wrong(
        "MaxPool AvgPool",
        "a window of 1 is dropped",
        when(lambda c: max(c["ksize"]) == 1, lambda c: c[0]),
    ),
    *wrong(
        "MaxPool AvgPool",
        "halving never pads",
        when(lambda c: c["ksize"] == c["strides"], forced(padding="VALID")),
    ),
    *wrong(
        "Conv2D",
        "explicit pads lose the dilation",
        when(lambda c: c["padding"] == "EXPLICIT", forced(dilations=[1] * 4)),
    ),
    *wrong(
        "Conv2D",
        "groups lose the stride",
        when(
            lambda c: c[0].shape[3] > c[1].shape[2] and c["data_format"] == "NHWC",
            forced(strides=[1] * 4),
        ),
    ),
    *wrong(
        "DepthwiseConv2dNative",
        "multiplier 1 at stride 2 pads evenly",
        when(lambda c: c[1].shape[3] == 1, padded_by_hand(lambda total, k: evenly(k - 1, k))),
    ),
    *wrong(
        "DepthwiseConv2dNative Dilation2D ExtractImagePatches MaxPoolV2 ResizeNearestNeighbor",
        "computes the first image only",
        operand(0, lambda x: np.broadcast_to(x[:1], x.shape)),
    ),
    *wrong(
        "Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        "computes the first image only",
        operand(2, lambda x: np.broadcast_to(x[:1], x.shape)),
    ),
    *wrong(
        "ResizeNearestNeighbor",
        "aligned halves go to even",
        when(
            lambda c: c["align_corners"],
            nearest(lambda i, old, new: np.rint(i * (old - 1) / max(new - 1, 1))),
        ),
    ),
    *wrong(
        "ResizeBicubic",
        "half pixels keep the older cubic",
        when(lambda c: c["half_pixel_centers"], forced("ResizeBilinear")),
    ),
    *wrong(
        "ResizeBilinear",
        "averages when it shrinks",
        when(lambda c: _is_legacy(c) and (c[1] < c[0].shape[1:3]).all(), forced("ResizeArea")),
    ),
    *wrong("CropAndResize", "clamps what is just outside", operand(1, _just_inside)),
    *wrong(
        "CropAndResize",
        "nearest halves go down",
        when(
            lambda c: c["method"] == "nearest",
            operand(1, lambda b: np.maximum(b - 1e-5, np.minimum(b, 0))),
        ),
    ),
    *wrong(
        "CropAndResize",
        "nearest does not extrapolate",
        when(lambda c: c["method"] == "nearest", forced(extrapolation_value=0.0)),
    ),
]
