"""For each op of random graphs, a *step*: a function that draws its other operands and attributes.

A step is given the graph's builder, the op's name and one or more operands. It returns a `Call`
that is valid in TensorFlow whenever the op's NumPy reference accepts it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.suite.random_graphs.builder import GraphBuilder, Shape
from persistor.suite.random_graphs.evaluation import Call, Rejected, Tensor
from persistor.suite.values import Sampler, between, positive, small
from persistor.suite.wiring import Attributes, signature

Draw = Callable[..., Call]
_ANY_RANK, _WITH_AXES, _MATRICES = range(6), range(1, 6), range(2, 6)


@dataclass(frozen=True)
class Step:
    draw: Draw
    ranks: Sequence[int]
    kinds: str
    """The kinds of dtype that the first operand may have: `f`loat, `i`nteger or `b`ool."""


STEPS: dict[str, Step] = {}


@functools.cache
def accepts(op: str, dtype: str, rank: int) -> bool:
    step, registered = STEPS[op], signature(op)
    kernels = registered.kernels.get(registered.data_attribute or "", [dtype])
    return dtype[0] in step.kinds and rank in step.ranks and (dtype in kernels or op == "OneHot")


def _step(ops: str, ranks: Sequence[int] = _WITH_AXES, kinds: str = "f") -> Callable[[Draw], Draw]:
    def register(draw: Draw) -> Draw:
        STEPS.update(dict.fromkeys(ops.split(), Step(draw, ranks, kinds)))
        return draw

    return register


def _axis(graph: GraphBuilder, rank: int) -> int:
    return graph.dice.below(rank) - rank * graph.dice.chance(0.3)


def _earlier(x: Tensor, *ops: str) -> Call | None:
    """Returns the nearest of `ops` on the main path to `x`."""
    while x.call and x.call.op not in ops and x.call.tensors:
        x = max(
            x.call.tensors,
            key=lambda tensor: (tensor.is_data, tensor.call is not None, tensor.is_live),
        )
    return x.call if x.call and x.call.op in ops else None


@_step("Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor", _ANY_RANK)
@_step("Log Log1p Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh", _ANY_RANK)
@_step("Softplus Softsign Sqrt Tan Tanh", _ANY_RANK)
@_step("Softmax LogSoftmax")
@_step("Abs Neg Square OnesLike ZerosLike", _ANY_RANK, "fi")
@_step("Identity StopGradient", _ANY_RANK, "fib")
@_step("Shape", kinds="fib")
@_step("LogicalNot", _ANY_RANK, "b")
def _unary(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, x)


@_step("LeakyRelu", _ANY_RANK)
def _leaky_relu(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, x, alpha=graph.dice.pick((0.01, 0.1, 0.2, 0.2, 0.5, 1.5, -0.5)))


@_step("Cast", _ANY_RANK, "fib")
def _cast(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    others = [dtype for dtype in graph.dtypes if dtype != x.dtype]
    usual = [dtype for dtype in others if dtype[0] == ("i" if x.is_float else "f")]
    return Call(op, x, DstT=graph.dice.pick([*usual, *usual, *others]))


@_step("Add AddV2 Sub Mul Div Maximum Minimum", _ANY_RANK, "fi")
@_step("Greater GreaterEqual Less LessEqual", _ANY_RANK, "fi")
@_step("RealDiv DivNoNan SquaredDifference Atan2", _ANY_RANK)
@_step("Equal NotEqual FloorDiv FloorMod TruncateDiv", _ANY_RANK, "i")
@_step("LogicalAnd LogicalOr", _ANY_RANK, "b")
def _binary(graph: GraphBuilder, op: str, x: Tensor, y: Tensor | None = None) -> Call:
    if y:
        return Call(op, x, y)
    y = graph.partner(x)
    return Call(op, y, x) if graph.dice.chance(0.4) else Call(op, x, y)


@_step("Pow", _ANY_RANK)
def _power(graph: GraphBuilder, op: str, x: Tensor, y: Tensor | None = None) -> Call:
    number = graph.exactly(
        graph.dice.pick((2, 2, 2, 3, 4, 1, 0.5, 0.5, -0.5, -1, -2, 1.5)), x.dtype
    )
    return Call(op, number, x) if not y and graph.dice.chance(0.2) else Call(op, x, y or number)


def _operands(graph: GraphBuilder, x: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Returns two or three operands with the shape of `x`, unless `given` has the others."""
    dice, operands = graph.dice, [x, *given]
    for _ in range(0 if given else dice.pick((1, 1, 2))):
        is_constant = dice.chance(0.2) and x.is_live and None not in x.shape
        other = graph.constant(x.shapes[0], x.dtype) if is_constant else graph.same_shape(x)
        operands.insert(dice.below(len(operands) + 1), dice.pick((x, other, other, other)))
    return tuple(operands)


@_step("AddN", _ANY_RANK, "fi")
def _add_n(graph: GraphBuilder, op: str, x: Tensor, *others: Tensor) -> Call:
    if any(other.shapes != x.shapes for other in others):
        raise Rejected
    return Call(op, _operands(graph, x, others))


@_step("BiasAdd", _MATRICES)
def _bias_add(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    is_first = graph.dice.chance(0.08) and x.rank == 4
    bias = graph.weights([x.size(1 if is_first else -1)], x.dtype)
    return Call(op, x, bias, data_format="NCHW" if is_first else "NHWC")


@_step("ClipByValue", _ANY_RANK)
def _clip(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    bounds = graph.dice.pick((0, 0, -1, -0.5)), graph.dice.pick((6, 1, 0.5, 2.5))
    return Call(op, x, *(graph.exactly(bound, x.dtype) for bound in bounds))


@_step("Select SelectV2", kinds="b")
def _select(graph: GraphBuilder, op: str, condition: Tensor, *branches: Tensor) -> Call:
    if not branches:
        x = graph.fed(condition.shapes, graph.dtypes[0])
        branches = tuple(graph.dice.shuffled([x, graph.partner(x)]))
    if op == "Select" and any(branch.shapes != condition.shapes for branch in branches):
        raise Rejected
    return Call(op, condition, *branches)


@_step("Sum Max Min", kinds="fi")
@_step("Mean Prod")
@_step("All Any", kinds="b")
def _reduction(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    several = [axis - x.rank * dice.chance(0.2) for axis in dice.shuffled(range(x.rank))]
    one, spatial = _axis(graph, x.rank), list(range(1, x.rank - 1)) or [0]
    forms: list[int | list[int]] = [[-1], [x.rank - 1], -1, one, [one], [one]]
    forms += [spatial, spatial, several[:2], several[:3]]
    return Call(op, x, dice.pick(forms), keep_dims=dice.chance(0.5))


@_step("ArgMax ArgMin")
def _index_of_extreme(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dtype = graph.dice.pick([dtype for dtype in graph.dtypes if dtype[0] == "i"])
    return Call(op, x, _axis(graph, x.rank), output_type=dtype)


@_step("TopKV2")
def _top_k(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, x, 1 + graph.dice.below(min(x.least_size(-1), 4)))


@_step("Cumsum", kinds="fi")
def _cumulative(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    return Call(op, x, _axis(graph, x.rank), exclusive=dice.chance(0.3), reverse=dice.chance(0.3))


@_step("Transpose", range(2, 7), "fib")
def _transpose(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice, axes = graph.dice, list(range(x.rank))
    layouts = ([0, axes[-1], *axes[1:-1]], [0, *axes[2:], 1]) if x.rank > 2 else ()
    orders = [*layouts, *layouts, [*axes[:-2], *axes[:-3:-1]], *[dice.shuffled(axes)] * 3]
    if (earlier := _earlier(x, op)) and earlier.results[0].rank == x.rank and dice.chance(0.65):
        return Call(op, x, np.argsort(np.array(earlier.operands[1])).tolist())
    return Call(op, x, dice.pick([order for order in orders if order != axes]))


@_step("Reshape", range(7), "fib")
def _reshape(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    axis, order = dice.below(x.rank), dice.shuffled(range(x.rank))
    factor = dice.pick([n for n in (2, 3, 4) if x.rank and (x.shape[axis] or 1) % n == 0] or [1])
    forms: list[Callable[[Shape], Shape]] = [
        lambda s: (*s[:1], math.prod(s[1:])),
        lambda s: (math.prod(s[:-1]), *s[-1:]),
        lambda s: (*s[:axis], math.prod(s[axis : axis + 2]), *s[axis + 2 :]),
        lambda s: (*s[:axis], factor, math.prod(s[axis : axis + 1]) // factor, *s[axis + 1 :]),
        lambda s: (*s[:axis], 1, *s[axis:]),
        lambda s: tuple(s[n] for n in order),
        lambda s: tuple(s[n] for n in range(x.rank) if x.shape[n] != 1),
    ]
    # These two move blocks of pixels, with a Transpose between them.
    if x.rank == 4 and not any((size or 1) % 2 for size in x.shape[1:3]):
        forms.append(lambda s: (s[0], s[1] // 2, 2, s[2] // 2, 2, s[3]))
    if x.rank > 4:
        forms += [lambda s: (s[0], s[1] * s[2], s[3] * s[4], *s[5:])] * 2
    shapes = list(map(dice.pick(forms), x.shapes))
    if (earlier := _earlier(x, op)) and dice.chance(0.6):
        leading = [shape[:-1] for shape in earlier.tensors[0].shapes]
        rest = [divmod(v.size, math.prod(s)) for v, s in zip(x.runs, leading, strict=True)]
        if not any(remainder for _, remainder in rest):
            shapes = [(*s, last) for s, (last, _) in zip(leading, rest, strict=True)]
    return Call(op, x, graph.sizes(x, shapes, may_infer=True))


@_step("ExpandDims", range(5), "fib")
def _expand_dims(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, x, _axis(graph, x.rank + 1))


@_step("Squeeze", kinds="fib")
def _squeeze(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    ones = [axis - x.rank * dice.chance(0.3) for axis, size in enumerate(x.shape) if size == 1]
    implicit: list[list[int]] = [[]] if None not in x.shape else []
    return Call(op, x, squeeze_dims=dice.pick([*[[dice.pick(ones)]] * 3, ones, *implicit]))


@_step("ConcatV2", kinds="fib")
@_step("Pack", range(5), "fi")
def _join(graph: GraphBuilder, op: str, x: Tensor, *others: Tensor) -> Call:
    dice = graph.dice
    axis = _axis(graph, x.rank + (op == "Pack"))
    if not others and x.call and x.call.op in ("Split", "SplitV", "Unpack") and dice.chance(0.7):
        parts = tuple(dice.pick((x.call.results, x.call.results[::-1], x.call.results[:2])))
    elif not others and op == "ConcatV2" and dice.chance(0.4):
        length, at = dice.pick((1, 2, 3)), axis % x.rank
        other = graph.fed([(*s[:at], length, *s[at + 1 :]) for s in x.shapes], x.dtype)
        parts = tuple(dice.shuffled([x, other]))
    else:
        parts = _operands(graph, x, others)
    if len(parts) < 2:
        raise Rejected
    return Call(op, parts, axis=axis) if op == "Pack" else Call(op, parts, axis)


@_step("Split SplitV Unpack", kinds="fi")
def _split(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    size = x.size(axis := _axis(graph, x.rank))
    if op == "Unpack":
        return Call(op, x, axis=axis, num=dice.pick([size] * (size <= 4)))
    if op == "Split":
        return Call(op, axis, x, num_split=dice.pick([n for n in (2, 3, 5) if size % n == 0]))
    first = dice.pick(range(1, size))
    sizes = dice.pick(
        ([first, size - first], [first, -1], [-1, first], [1, first, size - first - 1])
    )
    return Call(op, x, sizes, axis, num_split=len(sizes))


@_step("Slice", kinds="fi")
def _slice(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice, begin, sizes = graph.dice, [], []
    for axis in range(x.rank):
        least, is_cut = x.least_size(axis), dice.chance(0.5)
        begin.append(dice.below((least + 1) // 2 + (least == 2)) * is_cut)
        count = max(least - begin[-1] - dice.below(2) * is_cut, 1)
        sizes.append(dice.pick((-1, count, count) if x.shape[axis] or is_cut else (-1,)))
    return Call(op, x, graph.setting(begin, later=[0] * x.rank), sizes)


@_step("StridedSlice", kinds="fi")
def _strided_slice(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    rows: list[tuple[int, int, int, str]] = []
    skipped = dice.below(x.rank) if dice.chance(0.15) else 0
    rows += [(0, 0, 1, "ellipsis")] * bool(skipped)
    for axis in range(skipped, x.rank if skipped or dice.chance(0.7) else 1 + dice.below(x.rank)):
        size = x.least_size(axis)
        start, place = dice.below((size + 1) // 2), dice.below(size) - size * dice.chance(0.3)
        forms = (
            *[(0, 0, 1, "begin end")] * 6,
            *((start, 0, 1, "end"), (0, -1, 1, "begin"), (start, size, 1, ""), (1, -1, 1, "")),
            *((start - size, size - start, 1, ""), (0, 0, 2, "begin end"), (start, size, 2, "")),
            *((start, 0, 3, "end"), (size - 1, start - 1 - size, -2, ""), (-2, 0, -1, "end")),
            *((0, 0, -1, "begin end"), *[(place, place + 1, 1, "shrink_axis")] * 2),
        )
        rows += [(0, 0, 1, "new_axis")] * dice.chance(0.04)
        rows.append(dice.pick(forms if size > 2 else forms[:7] + forms[-3:]))
    masks = {
        f"{name}_mask": sum(1 << bit for bit, row in enumerate(rows) if name in row[3].split())
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    return Call(op, x, [r[0] for r in rows], [r[1] for r in rows], [r[2] for r in rows], **masks)


@_step("Pad PadV2 MirrorPad", kinds="fi")
def _pad(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    is_spatial, is_even = dice.chance(0.75) and x.rank > 2, dice.chance(0.4)
    mode, usual = dice.pick(("REFLECT", "SYMMETRIC")), dice.pick((1, 1, 1, 2, 3))
    pairs = []
    for axis in range(x.rank):
        is_padded = 0 < axis < x.rank - 1 if is_spatial else dice.chance(0.6)
        most = x.least_size(axis) - (mode == "REFLECT") if op == "MirrorPad" else 3
        pair = (usual, usual) if is_even else (dice.below(3), dice.below(3))
        pairs.append([min(count, most) * is_padded for count in pair])
    paddings = graph.setting(pairs, later=[pair[::-1] for pair in pairs])
    if op == "PadV2":
        return Call(op, x, paddings, graph.scalar(x.dtype))
    return Call(op, x, paddings, mode=mode) if op == "MirrorPad" else Call(op, x, paddings)


@_step("Tile", kinds="fib")
def _tile(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    repeated = graph.dice.below(x.rank), graph.dice.below(2 * x.rank)
    multiples = [1 + repeated.count(axis) for axis in range(x.rank)]
    return Call(op, x, graph.setting(multiples, later=multiples[::-1]))


@_step("BroadcastTo", kinds="fi")
def _broadcast_to(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    size, leading = graph.size(), [2] * (1 not in x.shape or graph.dice.chance(0.3))
    shapes = [
        [*leading, *(size if known == 1 else n for n, known in zip(s, x.shape, strict=True))]
        for s in x.shapes
    ]
    return Call(op, x, graph.sizes(x, shapes))


@_step("Fill", kinds="fi")
def _fill(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, graph.sizes(x, x.shapes), graph.scalar(x.dtype))


@_step("Range", kinds="fi")
def _range(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, 0, graph.measured(x, tuple(shape[-1] for shape in x.shapes)), 1)


@_step("ReverseV2", kinds="fi")
def _reverse(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    first, *others = graph.dice.shuffled(range(x.rank))
    return Call(
        op, x, graph.dice.pick(([first], [first], [first], [first - x.rank], [first, *others[:1]]))
    )


def _indices(graph: GraphBuilder, shape: Shape, limit: int) -> Tensor:
    sampler = between(0, limit - 1)
    if "int32" in graph.dtypes and graph.dice.chance(0.25):
        indices = graph.fed([shape] * graph.run_count, "int32", sampler)
    else:
        indices = graph.constant(shape, "int32", sampler)
    indices.is_data = False
    return indices


@_step("GatherV2", kinds="fi")
def _gather(graph: GraphBuilder, op: str, x: Tensor, indices: Tensor | None = None) -> Call:
    if indices:
        if indices.dtype[0] != "i" or min(values.min() for values in indices.runs) < 0:
            raise Rejected
        axes = [axis for axis in range(x.rank) if x.least_size(axis) > indices.peak]
        return Call(op, x, indices, graph.dice.pick(axes))
    size = x.least_size(axis := _axis(graph, x.rank))
    shape = graph.dice.pick(((), (1,), (2,), (size,), (size,), (2, 2), (2, graph.size())))
    return Call(op, x, _indices(graph, shape, size), axis)


@_step("GatherNd", _MATRICES, "fi")
def _gather_nd(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    depth = graph.dice.pick((1, 2))
    return Call(op, x, _indices(graph, (3, depth), min(map(x.least_size, range(depth)))))


@_step("TensorScatterAdd TensorScatterMax")
def _scatter(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    updates = graph.fed([(3, *shape[1:]) for shape in x.shapes], x.dtype)
    return Call(op, x, _indices(graph, (3, 1), x.least_size(0)), updates)


@_step("OneHot", range(4), "i")
def _one_hot(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    if min(values.min() for values in x.runs) < 0 or x.peak > 16:
        raise Rejected
    values = graph.dice.pick(((1, 0), (1, 0), (0, 1), (2, -1)))
    on, off = (graph.exactly(value, graph.dtypes[0]) for value in values)
    return Call(op, x, int(x.peak) + 1, on, off, axis=graph.dice.below(x.rank + 2) - 1)


@_step("MatrixBandPart", _MATRICES)
def _band(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    return Call(op, x, *graph.dice.pick(((-1, 0), (0, -1), (1, 1))))


@_step("DepthToSpace SpaceToDepth", [4])
def _move_blocks(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    axes, power = ((3,), 2) if op == "DepthToSpace" else ((1, 2), 1)
    fitting = [n for n in (2, 3, 4) if not any(s[a] % n**power for s in x.shapes for a in axes)]
    return Call(op, x, block_size=graph.dice.pick(fitting))


@_step("SpaceToBatchND", [4])
def _space_to_batch(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    block = graph.dice.pick(([2, 2], [2, 2], [2, 2], [3, 3], [2, 1], [2, 3]))
    is_padded = graph.dice.chance(0.7)
    paddings = (
        [[n * is_padded, n * is_padded + -shape[axis] % n] for axis, n in enumerate(block, 1)]
        for shape in x.shapes
    )
    return Call(op, x, block, graph.setting(*paddings))


@_step("BatchToSpaceND", [4])
def _batch_to_space(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice = graph.dice
    block, crops = dice.pick(([2, 2], [2, 1], [1, 3])), [[dice.below(2), dice.below(2)], [0, 1]]
    if earlier := _earlier(x, "SpaceToBatchND"):
        block, paddings = np.array(earlier.operands[1]).tolist(), earlier.operands[2]
        runs = paddings.runs if isinstance(paddings, Tensor) else [np.array(paddings)]
        if dice.chance(0.8):
            added = ([[0, abs(after - before)] for before, after in run.tolist()] for run in runs)
            return Call(op, x, block, graph.setting(*added))
    return Call(op, x, block, crops)


@functools.cache
def _balanced(terms: int) -> Sampler:
    """Returns a sampler of weights under which a sum of `terms` products keeps its inputs' size."""
    return between(-2 / math.sqrt(terms), 2 / math.sqrt(terms))


@_step("MatMul", [2])
@_step("BatchMatMul BatchMatMulV2", range(3, 5))
def _matmul(graph: GraphBuilder, op: str, x: Tensor, y: Tensor | None = None) -> Call:
    dice = graph.dice
    flip_x, flip_y, is_second = dice.chance(0.15), dice.chance(0.3), dice.chance(0.2)
    if y is None:
        inner, outer = x.size(-2 if flip_x != is_second else -1), graph.size()
        matrix = (outer, inner) if flip_y != is_second else (inner, outer)
        batch = dice.pick([x.rank - 2] + [0, 0, x.rank - 3] * (op == "BatchMatMulV2"))
        shapes = [(*shape[-2 - batch : -2], *matrix) for shape in x.shapes]
        is_fed = len(set(shapes)) > 1 or not x.is_live or dice.chance(0.3 if batch else 0.1)
        y = (
            graph.fed(shapes, x.dtype)
            if is_fed
            else graph.weights(shapes[0], x.dtype, _balanced(inner))
        )
        if is_second:
            x, y, flip_x, flip_y = y, x, flip_y, flip_x
    elif y.rank != x.rank or [s[:-2] for s in x.shapes] != [s[:-2] for s in y.shapes]:
        raise Rejected
    else:
        flip_y = flip_y if y.shape[-1] == y.shape[-2] else y.shape[-1] == x.shape[-1 - flip_x]
    names = ("transpose_a", "transpose_b") if op == "MatMul" else ("adj_x", "adj_y")
    return Call(op, x, y, **dict(zip(names, (flip_x, flip_y), strict=True)))


@_step("Einsum", range(2, 5))
def _einsum(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice, left = graph.dice, "abcd"[: x.rank]
    summed, *kept = dice.shuffled(left)
    right = dice.shuffled([summed, "z", *kept[: dice.below(2)]])
    result = dice.pick((left.replace(summed, "z"), "".join([*kept, "z"])))
    shape = [graph.size() if letter == "z" else x.size(left.index(letter)) for letter in right]
    weights = graph.weights(shape, x.dtype, _balanced(x.size(left.index(summed))))
    return Call(op, (x, weights), equation=f"{left},{''.join(right)}->{result}")


def _spatial(graph: GraphBuilder, x: Tensor, choices: Sequence[int]) -> list[int]:
    """Draws a number for each axis of a window. They are usually equal."""
    numbers = [graph.dice.pick(choices) for _ in range(x.rank - 2)]
    return numbers[:1] * len(numbers) if graph.dice.chance(0.75) else numbers


def _padding(graph: GraphBuilder, op: str, kernel: Sequence[int]) -> Attributes:
    dice, padding = graph.dice, graph.dice.pick(("SAME", "VALID"))
    # With oneDNN, TensorFlow aborts on a depthwise convolution with explicit padding and a bias.
    if op not in ("Conv2D", "MaxPool"):
        return {"padding": padding}
    if not dice.chance(0.06):
        return {"padding": padding, "explicit_paddings": []}
    # A pool's window must reach into the image.
    counts = [dice.below(size if "Pool" in op else 3) for size in kernel for _ in range(2)]
    return {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *counts, 0, 0]}


@_step("Conv2D DepthwiseConv2dNative", [4])
@_step("Conv3D", [5])
def _convolution(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    dice, channels = graph.dice, x.size(-1)
    kernel, strides = (
        _spatial(graph, x, (1, 1, 1, 2, 2, 3, 3, 3, 3, 5) + (3, 3, 7, 13) * graph.is_large),
        _spatial(graph, x, (1, 1, 1, 2) * 4 + (3,)),
    )
    dilations = _spatial(graph, x, (1, 1, 1, 1, 1, 1, 2, 3) if op == "Conv2D" else (1,))
    filters, groups = dice.pick((channels, graph.size())), dice.pick((2, 3, 4, channels))
    if dice.chance(0.08) and op == "Conv2D" and channels % groups == 0:
        channels, filters = channels // groups, groups * math.ceil(filters / groups)
    terms = math.prod(kernel) * channels
    if op == "DepthwiseConv2dNative":
        strides, filters, terms = strides[:1] * 2, dice.pick((1, 1, 2)), math.prod(kernel)
    return Call(
        op,
        x,
        graph.weights([*kernel, channels, filters], x.dtype, _balanced(terms)),
        strides=[1, *strides, 1],
        dilations=[1, *dilations, 1] if max(strides) == 1 else [1] * x.rank,
        **_padding(graph, op, kernel),
    )


@_step("Conv2DBackpropInput", [4])
def _transposed_convolution(
    graph: GraphBuilder, op: str, x: Tensor, weights: Tensor | None = None
) -> Call:
    kernel, strides = _spatial(graph, x, (1, 2, 3, 3, 4)), _spatial(graph, x, (1, 2, 2))
    padding, filters = graph.dice.pick(("SAME", "VALID")), graph.size()
    if weights:
        *kernel, filters, _ = weights.shapes[0]
    # Several output sizes fit one input size, if there is a stride.
    spare = graph.dice.chance(0.3)
    extra = [
        k - s + spare * (s - 1) if padding == "VALID" else -spare * (s - 1)
        for k, s in zip(kernel, strides, strict=True)
    ]
    shapes = [
        [batch, height * strides[0] + extra[0], width * strides[1] + extra[1], filters]
        for batch, height, width, _ in x.shapes
    ]
    depth = x.size(3)
    weights = weights or graph.weights([*kernel, filters, depth], x.dtype, _balanced(2 * depth))
    return Call(op, graph.sizes(x, shapes), weights, x, strides=[1, *strides, 1], padding=padding)


@_step("MaxPool AvgPool", [4])
@_step("MaxPool3D AvgPool3D", [5])
def _pool(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    kernel, strides = (
        _spatial(graph, x, (2, 2, 3, 3, 1) + (5, 9) * graph.is_large),
        _spatial(graph, x, (1, 2)),
    )
    if graph.dice.chance(0.08):
        kernel = [x.least_size(axis) for axis in range(1, x.rank - 1)]
    strides, padding = kernel if graph.dice.chance(0.15) else strides, _padding(graph, op, kernel)
    return Call(op, x, ksize=[1, *kernel, 1], strides=[1, *strides, 1], **padding)


@_step("FusedBatchNorm FusedBatchNormV3", [4])
def _batch_norm(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    layout = "NCHW" if graph.dice.chance(0.08) else "NHWC"
    shape = graph.dice.pick([[x.size(layout.index("C"))]] * (x.dtype == "float32"))
    scale, samplers = graph.weights(shape, x.dtype), (small, small, positive)
    statistics = [graph.constant(shape, x.dtype, sampler) for sampler in samplers]
    attributes: Attributes = {"U": "float32"} if op.endswith("V3") else {}
    attributes |= {"epsilon": graph.dice.pick((1e-4, 1e-3, 0.1, 0.5)), "data_format": layout}
    return Call(op, x, scale, *statistics, is_training=False, **attributes)


@_step("LRN", [4])
def _local_response(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    pick = graph.dice.pick
    radius, beta = pick((1, 2, 2, 4, 5)), pick((0.5, 0.75, 1.0))
    return Call(
        op, x, depth_radius=radius, bias=pick((1.0, 2.0)), alpha=pick((0.1, 0.5)), beta=beta
    )


@_step("ResizeBilinear ResizeNearestNeighbor", [4])
def _resize(graph: GraphBuilder, op: str, x: Tensor) -> Call:
    if op == "ResizeBilinear" and x.dtype != "float32":
        raise Rejected  # Its result is always float32.
    halves, grid = _spatial(graph, x, (4, 4, 4, 4, 6, 8, 3, 2, 1, 0)), graph.dice.below(3)
    sizes = [[max(s[1 + n] * halves[n] // 2, 1) for n in (0, 1)] for s in x.shapes]
    if len(set(x.shapes)) > 1 and graph.dice.chance(0.5):
        sizes = sizes[:1] * len(sizes)
    return Call(op, x, graph.sizes(x, sizes), align_corners=grid == 1, half_pixel_centers=grid == 2)
