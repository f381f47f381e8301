"""Holds a random graph while it grows, and draws its inputs and constants."""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import numpy as np

from persistor.suite.labels import Dtypes
from persistor.suite.random_graphs.evaluation import (
    Call,
    Input,
    Rejected,
    Tensor,
    evaluate,
)
from persistor.suite.values import Sampler, between, data, fraction, nonzero, positive, small

_Item = TypeVar("_Item")
Shape = tuple[int, ...]
Setting = list[int] | list[list[int]]

MOST_OPS = 30
# These are at and just beyond the widths of vector registers and of tiles.
_WIDE_SIZES = (8, 9, 12, 16, 17, 24, 31, 32, 33, 64, 65, 129, 257)
# A *large* graph has few ops, on sizes at which runtimes switch to their kernels for real layers.
_SHARE_OF_LARGE_GRAPHS = 0.08
_LAYER_SIZES = (8, 12, 16, 16, 17, 19, 24, 32, 32, 33, 35, 48, 64, 67)
_LONG_SIZES = (1, 1, 128, 130, 257, 515, 1031, 2053, 4099)
# The most values of an input and of any other tensor, in an ordinary graph and in a large one.
_MOST_VALUES, _MOST_VALUES_IF_LARGE = (1500, 6000), (17_000, 25_000)
# Some inputs reach beyond 6 to tell Relu6 from Relu, and some suit Log, Asin or Acosh.
_FLOAT_INPUTS = (
    *[small] * 6,
    *[data] * 3,
    *[between(-9, 9)] * 3,
    positive,
    fraction,
    between(1.2, 5),
)
# Converters treat several of these numbers specially.
_SCALARS = (-2.5, -1, -1, -0.5, 0, 0.1, 0.25, 0.5, 0.5, 1, 1, 1.5, 2, 2, 3, 6)


class Dice:
    """Random choices that depend on a key alone, and that can be made a second time.

    Everything is derived from `random.random`, the one method that Python promises never to change.
    """

    def __init__(self, key: str) -> None:
        self._random = random.Random(key).random
        self.drawn: list[float] = []
        self.script: list[float] = []
        """Numbers from `drawn`, which `fraction` returns again before it draws new ones."""

    def fraction(self) -> float:
        self.drawn.append(self.script.pop(0) if self.script else self._random())
        return self.drawn[-1]

    def chance(self, probability: float) -> bool:
        return self.fraction() < probability

    def below(self, count: int) -> int:
        return int(self.fraction() * count)

    def pick(self, items: Sequence[_Item]) -> _Item:
        if not items:
            raise Rejected
        return items[self.below(len(items))]

    def shuffled(self, items: Iterable[_Item]) -> list[_Item]:
        return sorted(items, key=lambda _: self.fraction())


class GraphBuilder:
    """A graph that may use only `ops` and `dtypes`. Its `calls` are in the order of execution."""

    def __init__(
        self, dice: Dice, ops: Collection[str], dtypes: Dtypes, may_be_large: bool
    ) -> None:
        self.dice, self.ops, self.dtypes = dice, ops, dtypes
        self.calls: list[Call] = []
        self.live: list[Tensor] = []
        """The data tensors that depend on an input. Any of them may be given to the next op."""
        self.exported: list[Tensor] = []
        """The tensors that are outputs of the graph even if another op reads them."""
        self._constants: dict[tuple[object, ...], Tensor] = {}
        self.is_large = dice.chance(_SHARE_OF_LARGE_GRAPHS) and may_be_large
        self._usual_size = dice.pick(_LAYER_SIZES if self.is_large else (2, 3, 3, 4, 4, 5, 6))
        self._most_fed, self._most = _MOST_VALUES_IF_LARGE if self.is_large else _MOST_VALUES
        self.shares_settings = dice.chance(0.5)
        """Whether ops with equal axes, shapes or paddings read them from one constant."""
        self.run_count = 2 if dice.chance(0.35) else 1
        varying = dice.pick(((), (), (0,), (0,), (0,), (1,), (1, 2), (1, 2), (0, 1, 2), (0, -1)))
        self._growth = {axis: dice.pick((-1, 1, 2)) for axis in varying}

    def apply(self, call: Call) -> Tensor:
        """Adds `call` to the graph and returns one of its outputs, or raises Rejected."""
        if call.op not in self.ops or len(self.calls) == MOST_OPS:
            raise Rejected
        call.results = evaluate(call, self.run_count, self._most)
        if any(result.is_data and result.dtype not in self.dtypes for result in call.results):
            raise Rejected
        self.calls.append(call)
        self.live += [result for result in call.results if result.is_live and result.is_data]
        return self.dice.pick(call.results) if call.op != "TopKV2" else call.results[0]

    def size(self) -> int:
        """Draws the size of an axis. Most sizes are equal, so that a wrong axis still fits."""
        if self.is_large:
            return self.dice.pick((*[self._usual_size] * 8, *_LAYER_SIZES))
        if self.dice.chance(0.05):
            return self.dice.pick(_WIDE_SIZES)
        return self.dice.pick((*[self._usual_size] * 14, 1, 1, 2, 3, 4, 5, 6, 7))

    def new_shape(self, rank: int) -> Shape:
        dice = self.dice
        shape = [self.size() for _ in range(rank)]
        if self.is_large and rank < 4:
            shape[rank > 2 :] = (dice.pick((n, dice.pick(_LONG_SIZES))) for n in shape[rank > 2 :])
        if rank > 2 and dice.chance(0.9 if self.is_large else 0.5):
            shape[0] = dice.pick((1, 1, 2))
        if rank == 4 and dice.chance(0.25):
            shape[1:3] = [dice.pick((6, 7, 8, 8, 11, 12, 17))] * 2
        while math.prod(shape) > self._most_fed:
            axis = dice.below(rank)
            shape[axis] = (shape[axis] + 1) // 2 if self.is_large else dice.pick((1, 2))
        return tuple(shape)

    def new_input(self, rank: int, dtype: str) -> Tensor:
        first = self.new_shape(rank)
        growth = (self._growth.get(axis, 0) for axis in (*range(rank - 1), -1))
        later = tuple(size + more or 2 for size, more in zip(first, growth, strict=True))
        sampler = self.dice.pick(_FLOAT_INPUTS) if "float" in dtype else small
        return self.fed([first, later][: self.run_count], dtype, sampler)

    def fed(self, shapes: Sequence[Shape], dtype: str, sampler: Sampler = small) -> Tensor:
        """Returns a new placeholder with one shape for each run."""
        if max(map(math.prod, shapes)) > self._most:
            raise Rejected
        key = self.dice.fraction()
        runs = (_sample(f"{key}/{run}", shape, dtype, sampler) for run, shape in enumerate(shapes))
        return Tensor(list(runs), dtype, is_live=True)

    def exactly(self, values: object, dtype: str) -> Tensor:
        return Tensor([np.asarray(values).astype(dtype)] * self.run_count, dtype, is_live=False)

    def constant(self, shape: Sequence[int], dtype: str, sampler: Sampler = nonzero) -> Tensor:
        """Returns a constant. The same draw of the dice gives the same tensor, to be shared."""
        if math.prod(shape) > self._most:
            raise Rejected
        key = (draw := self.dice.fraction(), tuple(shape), dtype, sampler)
        if key not in self._constants:
            like = [
                t
                for k, t in self._constants.items()
                if k[2:] == key[2:] and t.runs[0].size == math.prod(shape)
            ]
            if not like or draw > 0.3:
                self._constants[key] = self.exactly(
                    _sample(str(draw), key[1], dtype, sampler), dtype
                )
            elif like[-1].shapes[0] == key[1] and draw > 0.05:
                self._constants[key] = like[-1]
            else:  # A converter that merges equal constants must also compare their shapes.
                self._constants[key] = self.exactly(like[-1].runs[0].reshape(shape), dtype)
        return self._constants[key]

    def weights(self, shape: Sequence[int], dtype: str, sampler: Sampler = nonzero) -> Tensor:
        """Returns an operand that is usually constant, but may be fed or need constant folding."""
        match self.dice.below(48):
            case 0 | 1:
                return self.fed([tuple(shape)] * self.run_count, dtype, sampler)
            case 2 | 3 | 4 if "Identity" in self.ops:
                return self.apply(Call("Identity", self.constant(shape, dtype, sampler)))
            case 5 if "Reshape" in self.ops:
                flat = self.constant([math.prod(shape)], dtype, sampler)
                return self.apply(Call("Reshape", flat, list(shape)))
            case 6 if "Transpose" in self.ops and len(shape) > 1:
                order = self.dice.shuffled(range(len(shape)))
                moved = self.constant(
                    [shape[order.index(n)] for n in range(len(shape))], dtype, sampler
                )
                return self.apply(Call("Transpose", moved, order))
            case 7 if "Mul" in self.ops and "float" in dtype:
                factor = self.constant(shape[-1:], dtype, between(0.5, 1.5))
                return self.apply(Call("Mul", self.constant(shape, dtype, sampler), factor))
            case 8 if "Split" in self.ops and shape:
                both = self.constant([*shape[:-1], 2 * shape[-1]], dtype, sampler)
                return self.apply(Call("Split", len(shape) - 1, both, num_split=2))
        return self.constant(shape, dtype, sampler)

    def setting(self, *runs: Setting, later: Setting | None = None) -> Input:
        """Returns an operand such as paddings, given for all runs or for each.

        If it is the same in each run, it is nearly always a constant. If it is fed all the same, a
        second run gets `later`.
        """
        if runs[0] == runs[-1]:
            if not (self.dice.chance(0.03) and "int32" in self.dtypes):
                return runs[0]
            runs = (runs[0], later or runs[0])[: self.run_count]
        elif "int32" not in self.dtypes:
            raise Rejected
        tensor = Tensor(list(map(np.array, runs)), "int32", is_live=True)
        tensor.is_data = False
        return tensor

    def scalar(self, dtype: str) -> Tensor:
        return self.exactly(self.dice.pick(_SCALARS), dtype)

    def broadcast_constant(self, x: Tensor, sampler: Sampler = nonzero) -> Tensor:
        """Returns a constant that broadcasts with `x`, in one of the forms that converters meet."""
        dice, known = self.dice, [size or 1 for size in x.shape]
        axis = dice.below(x.rank)
        along_one_axis = [size if n == axis else 1 for n, size in enumerate(known)]
        enlarging = [self._usual_size if size == 1 else 1 for size in x.shape]
        forms: tuple[list[int], ...] = (
            *([], [], [], known[-1:], known[-1:], known[-1:], known, known[axis:], known[1:]),
            *(along_one_axis, along_one_axis, along_one_axis[axis:], [1] * (axis + 1)),
            [size if dice.chance(0.5) else 1 for size in known],
            [dice.pick((1, 2)), *enlarging][dice.below(2) :],
        )
        shape = dice.pick(forms)
        if sampler is nonzero and (math.prod(shape) == 1 or dice.chance(0.1)):
            return self.exactly(np.full(shape, dice.pick(_SCALARS)), x.dtype)
        return self.weights(shape, x.dtype, sampler)

    def same_shape(self, x: Tensor) -> Tensor:
        """Returns another tensor with the shape and dtype of `x`, which depends on an input."""
        like = [t for t in self.live if t.shapes == x.shapes and t.dtype == x.dtype and t is not x]
        return (
            self.dice.pick(like) if like and self.dice.chance(0.7) else self.fed(x.shapes, x.dtype)
        )

    def partner(self, x: Tensor) -> Tensor:
        """Returns a second operand for an elementwise op on `x`."""
        kind = self.dice.below(20)
        if kind < 7 or not x.is_live:
            return self.same_shape(x)
        if kind < 8:
            return x
        if kind < 11:
            kept, start = [self.dice.chance(0.6) for _ in x.shape], self.dice.below(x.rank)
            shapes = [
                tuple(n if keep else 1 for n, keep in zip(s, kept, strict=True)) for s in x.shapes
            ]
            return self.fed([shape[start:] for shape in shapes], x.dtype, nonzero)
        return self.broadcast_constant(x)

    def sizes(
        self, x: Tensor, shapes: Sequence[Sequence[int]], *, may_infer: bool = False
    ) -> Input:
        """Returns an operand that equals `shapes[run]` in each run.

        It is a constant, or is computed from the shape of `x`. `may_infer` allows one -1.
        """
        wanted: list[Shape | None] = list(zip(*shapes, strict=True))
        varying = [axis for axis, sizes in enumerate(wanted) if len(set(sizes or ())) > 1]
        computed = set(varying)
        can_compute = all(op in self.ops for op in ("Shape", "StridedSlice", "Pack"))
        if wanted and self.dice.chance(0.2) and can_compute:
            if like := [t for t in (x, *self.live) if t.shapes == list(map(tuple, shapes))]:
                return self._shape_of(self.dice.pick(like))
            computed.add(0)
        if may_infer and wanted and self.dice.chance(0.85 if varying else 0.4):
            wanted[varying[-1] if varying else self.dice.below(len(wanted))] = None
        own = zip(wanted, zip(*x.shapes, strict=True), strict=False)
        kept = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], own)))
        if computed and max(computed) < kept < len(wanted) and self.dice.chance(0.4):
            start = self.apply(Call("StridedSlice", self._shape_of(x), [0], [kept], [1]))
            rest = self.exactly([sizes[0] if sizes else -1 for sizes in wanted[kept:]], "int32")
            rest.is_data = False
            return self.apply(Call("ConcatV2", (start, rest), 0))
        items = tuple(
            -1 if sizes is None else self.measured(x, sizes) if axis in computed else sizes[0]
            for axis, sizes in enumerate(wanted)
        )
        numbers = [item for item in items if isinstance(item, int)]
        return numbers if len(numbers) == len(items) else self.apply(Call("Pack", items, axis=0))

    def measured(self, x: Tensor, sizes: Shape) -> Tensor:
        """Returns a scalar that equals `sizes[run]` in each run, computed from a tensor's shape.

        That tensor is usually `x`. A converter must not assume so, nor which axis is read.
        """
        dice = self.dice
        sources = [*dice.shuffled(self.live[-4:] if dice.chance(0.3) else []), x]
        for factor, source in itertools.product((1, 2, 3), sources):
            for axis in dice.shuffled(range(source.rank)):
                if tuple(factor * shape[axis] for shape in source.shapes) == sizes:
                    size = self._size_of(source, axis - source.rank * dice.chance(0.2))
                    return size if factor == 1 else self.apply(Call("Mul", size, factor))
        for start, end in itertools.combinations(range(x.rank + 1), 2):
            if tuple(math.prod(shape[start:end]) for shape in x.shapes) == sizes:
                part = self.apply(Call("StridedSlice", self._shape_of(x), [start], [end], [1]))
                return self.apply(Call("Prod", part, [0]))
        raise Rejected

    def _size_of(self, x: Tensor, axis: int) -> Tensor:
        shape = self._shape_of(x)
        if self.dice.chance(0.15) and "GatherV2" in self.ops:
            return self.apply(Call("GatherV2", shape, axis % x.rank, 0))
        return self.apply(Call("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1))

    def _shape_of(self, x: Tensor) -> Tensor:
        earlier = [c.results[0] for c in self.calls if c.op == "Shape" and c.tensors == [x]]
        return earlier[0] if earlier else self.apply(Call("Shape", x))


def _sample(key: str, shape: Shape, dtype: str, sampler: Sampler) -> np.ndarray:
    return (small if dtype == "bool" else sampler)(*shape).array(key, dtype)
