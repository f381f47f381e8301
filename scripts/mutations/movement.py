"""Wrong kernels that move data: shapes, slices, joins, gathers and scatters."""

from dataclasses import replace

import numpy as np
from numpy import where

from .call import Call, Outputs
from .mutant import Condition, attribute, forced, formula, operand, result, through, when, wrong


def _assigned(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    target[tuple(np.moveaxis(indices, -1, 0))] = updates
    return target


def _channels_major(call: Call) -> Outputs:
    """DepthToSpace in the order of PyTorch's pixel shuffle."""
    x, block = call[0], call["block_size"]
    return call.having(
        0, x.reshape(*x.shape[:3], -1, block**2).swapaxes(3, 4).reshape(x.shape)
    ).run()


def _reordered(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    moved = np.moveaxis(array, axis, 0)
    shuffled = moved.reshape(groups, -1, *moved.shape[1:]).swapaxes(0, 1).reshape(moved.shape)
    return np.moveaxis(shuffled, 0, axis)


def _first_stitch_wins(call: Call) -> Outputs:
    half = len(call.operands) // 2
    operands = [*call.operands[:half][::-1], *call.operands[half:][::-1]]
    return replace(call, operands=operands).run()


def _has_masks(*names: str) -> Condition:
    return lambda call: all(call[f"{name}_mask"] for name in names)


def _one_roll_for_each_axis(x: np.ndarray, shifts: np.ndarray, axes: np.ndarray) -> np.ndarray:
    last = dict(zip(axes.ravel() % x.ndim, shifts.ravel(), strict=True))
    return np.roll(x, tuple(last.values()), tuple(last))


MUTANTS = [
    *wrong(
        "Reshape",
        "0 copies the input's size",
        lambda c: c.having(1, [n or c[0].shape[i] for i, n in enumerate(c[1])]).run(),
    ),
    *wrong("Reshape", "is column-major", formula(lambda x, shape: x.reshape(shape, order="F"))),
    *wrong(
        "Reshape Squeeze Sum StridedSlice GatherV2",
        "has no scalars",
        result(lambda o, *_: np.atleast_1d(o)),
    ),
    *wrong(
        "Squeeze", "takes the first axis only", attribute("squeeze_dims", lambda axes: axes[:1])
    ),
    *wrong(
        "Squeeze",
        "keeps the batch axis",
        when(
            lambda c: not c["squeeze_dims"] and c[0].shape[:1] == (1,), result(lambda o, x: o[None])
        ),
    ),
    *wrong("Transpose ConjugateTranspose", "inverts the permutation", operand(1, np.argsort)),
    *wrong("Transpose", "reverses the axes", formula(lambda x, order: x.T)),
    *wrong("ConjugateTranspose", "does not conjugate", forced("Transpose")),
    *wrong("InvertPermutation", "changes nothing", formula(lambda x: x)),
    *wrong("Size", "an empty tensor has one value", result(lambda o, x: max(o, 1))),
    *wrong("Shape", "a scalar has shape [1]", operand(0, np.atleast_1d)),
    *wrong("ZerosLike", "x * 0", formula(lambda x: x * 0), "float32"),
    *wrong("OnesLike", "x * 0 + 1", formula(lambda x: x * 0 + 1), "float32"),
    *wrong("Fill", "the value is an integer", operand(1, np.trunc), "float32"),
    *wrong(
        "Tile",
        "repeats each value",
        lambda c: c[0][
            np.ix_(*(np.arange(n).repeat(m) for n, m in zip(c[0].shape, c[1], strict=True)))
        ],
    ),
    *wrong("Tile", "0 copies is 1", operand(1, lambda m: np.maximum(m, 1))),
    *wrong(
        "BroadcastTo", "repeats the flat data", formula(lambda x, shape: np.resize(x, tuple(shape)))
    ),
    *wrong("BroadcastArgs", "1 beats 0", result(lambda o, *_: np.maximum(o, 1))),
    *wrong(
        "Range",
        "rounds the count down",
        result(lambda o, start, end, step: o[: int((end - start) / step)]),
    ),
    *wrong(
        "Range",
        "includes the limit",
        formula(lambda start, end, step: np.arange(start, end + np.sign(step) * 1e-3, step)),
    ),
    *wrong(
        "Range", "cannot count down", result(lambda o, start, end, step: o if step > 0 else o[:0])
    ),
    *wrong(
        "LinSpace",
        "leaves out the end",
        formula(lambda a, b, n: np.linspace(a, b, int(n), endpoint=False)),
    ),
    *wrong(
        "LinSpace",
        "one value divides by 0",
        when(lambda c: c[2] == 1, result(lambda o, *_: o * np.nan)),
    ),
    *wrong(
        "OneHot",
        "negative indices wrap",
        lambda c: c.having(0, where(c[0] < 0, c[0] + c[1], c[0])).run(),
    ),
    *wrong(
        "OneHot",
        "large indices are clamped",
        lambda c: c.having(0, np.minimum(c[0], c[1] - 1)).run(),
    ),
    *wrong("OneHot", "off is 0", operand(3, np.zeros_like)),
    *wrong("OneHot", "on is 1", operand(2, np.ones_like)),
    *wrong("Pad PadV2 MirrorPad", "swaps before and after", operand(1, lambda p: p[:, ::-1])),
    *wrong(
        "Pad PadV2 MirrorPad", "has ONNX's order of pads", operand(1, lambda p: p.reshape(2, -1).T)
    ),
    *wrong(
        "Pad PadV2 MirrorPad",
        "skips the batch axis",
        operand(1, lambda p: np.vstack([[0, 0], p[1:]]) if len(p) > 2 else p),
    ),
    *wrong("PadV2", "pads with 0", operand(2, np.zeros_like)),
    *wrong("MirrorPad", "always reflects", formula(lambda x, p: np.pad(x, p, "reflect"))),
    *wrong("MirrorPad", "is always symmetric", forced(mode="SYMMETRIC")),
    *wrong(
        "MirrorPad",
        "symmetric repeats the edge",
        when(lambda c: c["mode"] == "SYMMETRIC", formula(lambda x, p: np.pad(x, p, "edge"))),
    ),
    *wrong(
        "Slice",
        "size is an end",
        lambda c: c.having(2, where(c[2] < 0, -1, np.maximum(c[2] - c[1], 0))).run(),
    ),
    *wrong("Slice", "size 0 is the rest", operand(2, lambda size: where(size == 0, -1, size))),
    *wrong("StridedSlice", "end 0 is the end", operand(2, lambda end: where(end == 0, 10**6, end))),
    *wrong(
        "StridedSlice",
        "ends wrap round",
        when(
            lambda c: len(c[2]) == c[0].ndim,
            lambda c: c.having(2, where(c[2] > c[0].shape, c[2] % c[0].shape, c[2])).run(),
        ),
    ),
    *wrong(
        "StridedSlice",
        "an end before the start is clamped to 0",
        when(
            lambda c: len(c[2]) <= c[0].ndim,
            lambda c: c.having(2, np.maximum(c[2], -np.array(c[0].shape[: len(c[2])]))).run(),
        ),
    ),
    *wrong(
        "StridedSlice",
        "a begin before the start wraps",
        when(
            lambda c: len(c[1]) <= c[0].ndim,
            lambda c: c.having(1, where(c[1] < 0, c[1] % c[0].shape[: len(c[1])], c[1])).run(),
        ),
    ),
    *wrong("StridedSlice", "negative strides are -1", operand(3, lambda s: np.maximum(s, -1))),
    *wrong(
        "StridedSlice",
        "a masked begin is 0",
        lambda c: c.having(1, where(c["begin_mask"] >> np.arange(len(c[1])) & 1, 0, c[1])).run(
            begin_mask=0
        ),
    ),
    *wrong(
        "StridedSlice",
        "shrinking squeezes every 1",
        when(_has_masks("shrink_axis"), result(lambda o, *_: o.squeeze())),
    ),
    *wrong(
        "StridedSlice",
        "a new axis loses shrinking",
        when(_has_masks("new_axis"), forced(shrink_axis_mask=0)),
    ),
    *wrong(
        "StridedSlice",
        "an ellipsis loses new axes",
        when(_has_masks("ellipsis"), forced(new_axis_mask=0)),
    ),
    *wrong(
        "StridedSlice",
        "shrinking at -1 gives nothing",
        when(
            lambda c: any(c["shrink_axis_mask"] >> i & 1 for i in np.flatnonzero(c[1] == -1)),
            forced(shrink_axis_mask=0),
        ),
    ),
    *wrong("ReverseV2", "takes the first axis only", operand(1, lambda axes: axes[:1])),
    *wrong(
        "ReverseV2",
        "no axes means all axes",
        when(lambda c: c[1].size == 0, formula(lambda x, axes: np.flip(x))),
    ),
    *wrong("ReverseSequence", "ignores the lengths", lambda c: np.flip(c[0], c["seq_dim"])),
    *wrong(
        "ReverseSequence",
        "length 0 is all",
        lambda c: c.having(1, where(c[1] == 0, c[0].shape[c["seq_dim"]], c[1])).run(),
    ),
    *wrong("Roll", "goes the other way", operand(1, np.negative)),
    *wrong(
        "Roll",
        "a long shift does nothing",
        lambda c: c.having(1, where(abs(c[1]) >= np.array(c[0].shape)[c[2]], 0, c[1])).run(),
    ),
    *wrong("Roll", "a repeated axis counts once", formula(_one_roll_for_each_axis)),
    *wrong(
        "ConcatV2",
        "joins only two",
        formula(lambda *parts: np.concatenate(parts[:-1][:2], int(parts[-1]))),
    ),
    *wrong(
        "ConcatV2",
        "stops at an empty part",
        formula(
            lambda *parts: np.concatenate(
                parts[: next((i + 1 for i, p in enumerate(parts) if not p.size), -1)],
                int(parts[-1]),
            )
        ),
    ),
    *wrong(
        "ConcatV2 GatherV2 Transpose Reshape Pack StridedSlice Tile",
        "int32 goes through float32",
        through("float32"),
        "int32",
    ),
    *wrong("Pack", "one operand gets no axis", when(lambda c: c["N"] == 1, formula(lambda x: x))),
    *wrong("Unpack", "squeezes every 1", lambda c: [part.squeeze() for part in c.outputs()]),
    *wrong(
        "Split",
        "deals values in turn",
        lambda c: [
            c[1].take(range(i, c[1].shape[c[0]], c["num_split"]), int(c[0]))
            for i in range(c["num_split"])
        ],
    ),
    *wrong(
        "SplitV",
        "-1 is taken as it is",
        formula(lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], int(axis))),
    ),
    *wrong(
        "SplitV",
        "splits evenly",
        formula(lambda x, sizes, axis: np.array_split(x, len(sizes), int(axis))),
    ),
    *wrong(
        "GatherV2",
        "flattens its indices",
        when(lambda c: c[1].ndim > 1 and not c["batch_dims"], operand(1, np.ravel)),
    ),
    *wrong("GatherV2", "a scalar index keeps the axis", operand(1, np.atleast_1d)),
    *wrong("GatherV2", "negative batch_dims is 0", attribute("batch_dims", lambda n: max(n, 0))),
    *wrong(
        "GatherV2",
        "gathers right after the batch",
        when(lambda c: c["batch_dims"] > 0, lambda c: c.having(2, c["batch_dims"]).run()),
    ),
    *wrong("GatherV2 GatherNd", "indices have 8 bits", operand(1, lambda i: i.astype("u1"))),
    *wrong(
        "GatherNd",
        "reverses coordinates",
        lambda c: c.having(1, c[1][..., ::-1] % c[0].shape[: c[1].shape[-1]]).run(),
    ),
    *wrong(
        "ScatterNd",
        "duplicates overwrite",
        formula(lambda i, u, shape: _assigned(np.zeros(shape, u.dtype), i, u)),
    ),
    *wrong(
        "TensorScatterAdd",
        "duplicates add once",
        lambda c: _assigned(c[0].copy(), c[1], c[0][tuple(np.moveaxis(c[1], -1, 0))] + c[2]),
    ),
    *wrong("TensorScatterUpdate", "adds", forced("TensorScatterAdd")),
    *wrong("TensorScatterMax TensorScatterMin", "overwrites", formula(_assigned)),
    *wrong("DynamicStitch", "the first duplicate wins", _first_stitch_wins),
    *wrong(
        "DynamicPartition", "reverses each part", lambda c: [part[::-1] for part in c.outputs()]
    ),
    *wrong("Where", "gives a row for each axis", result(lambda o, x: o.T)),
    *wrong("Where", "only positives are true", formula(lambda x: np.argwhere(x > 0))),
    *wrong(
        "UnravelIndex",
        "is column-major",
        formula(lambda i, dims: np.array(np.unravel_index(i, dims, "F"))),
    ),
    *wrong(
        "DepthToSpace",
        "has PyTorch's order",
        when(lambda c: c["data_format"] == "NHWC", _channels_major),
    ),
    *wrong(
        "SpaceToDepth",
        "has PyTorch's order",
        lambda c: _reordered(c.array(), 3, c["block_size"] ** 2),
    ),
    *wrong("DepthToSpace SpaceToDepth", "blocks are always 2", forced(block_size=2)),
    *wrong(
        "SpaceToBatchND",
        "the batch is the outer index",
        lambda c: _reordered(c.array(), 0, c[1].prod()),
    ),
    *wrong(
        "BatchToSpaceND",
        "the batch is the outer index",
        lambda c: c.having(0, _reordered(c[0], 0, len(c[0]) // c[1].prod())).run(),
    ),
    *wrong(
        "SpaceToBatchND BatchToSpaceND", "swaps before and after", operand(2, lambda p: p[:, ::-1])
    ),
    *wrong("BatchToSpaceND", "does not crop", operand(2, np.zeros_like)),
    *wrong(
        "StridedSlice",
        "forwards, end 0 is the end",
        lambda c: c.having(2, where((c[2] == 0) & (c[3] > 0), 10**6, c[2])).run(),
    ),
    *wrong(
        "StridedSlice",
        "a new axis reads its bounds",
        when(
            lambda c: any(c["new_axis_mask"] >> i & 1 for i in np.flatnonzero(c[1])),
            forced(new_axis_mask=0),
        ),
    ),
    *wrong(
        "SplitV",
        "a last -1 is 0",
        lambda c: [*c.outputs()[:-1], c.outputs()[-1][:0]] if c[1][-1] < 0 else c.outputs(),
    ),
    *wrong(
        "Split SplitV Unpack",
        "an image's channels are axis 1",
        when(
            lambda c: max(x.ndim for x in c.operands) == 4,
            lambda c: [part.swapaxes(1, -1) for part in c.outputs()],
        ),
    ),
    *wrong(
        "GatherV2",
        "a negative axis loses batch_dims",
        when(lambda c: c[2] < 0, forced(batch_dims=0)),
    ),
    *wrong(
        "ScatterNd TensorScatterAdd TensorScatterUpdate",
        "indices have 8 bits",
        lambda c: c.having(
            c.ports().index("indices"), c[c.ports().index("indices")].astype("u1")
        ).run(),
    ),
    *wrong("Where", "truncates to an integer", operand(0, np.trunc), "float32"),
    *wrong(
        "OneHot",
        "mixes on and off by arithmetic",
        lambda c: c.having(2, 1).having(3, 0).run() * (c[2] - c[3]) + c[3],
        "float32",
    ),
    *wrong("OneHot", "indices have 8 bits", operand(0, lambda i: where(i > 0, i.astype("u1"), i))),
    *wrong(
        "SelectV2",
        "the condition does not broadcast the result",
        when(
            lambda c: c[0].size > max(c[1].size, c[2].size),
            result(lambda o, m, x, y: np.resize(o, np.broadcast_shapes(x.shape, y.shape))),
        ),
    ),
    *wrong(
        "Tile", "a size of 0 is 1", when(lambda c: not c[0].size, result(lambda o, *_: o.ravel()))
    ),
    *wrong(
        "Range",
        "a fractional step cannot count down",
        result(lambda o, start, end, step: o[:0] if -1 < step < 0 else o),
    ),
]
