"""The rules that derive cases by giving an op other sizes, other values or a second run."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from persistor.suite.bases import Base, Rule, changed, integers, rewritten
from persistor.suite.cases import OpCase
from persistor.suite.labels import HIGH_RANK, LONG_AXIS, WIDE_INTEGERS, Edge
from persistor.suite.values import Values, const, data, fed, unknown
from persistor.suite.wiring import Node, Operand, flat

# This limit on one operand keeps the suite small on disk.
_MOST_VALUES = 5000
_IMAGE_RANK = 4
_COUNTS = ("paddings", "multiples", "shift", "depth", "size", "crop_size", "num_segments")
Sizes = Mapping[int, int]
"""Maps old sizes to new ones. Sizes that were equal stay equal, so the operands still fit."""


def _sizes_of(base: Base) -> list[int]:
    """Returns the distinct sizes above 1 of the drawn operands, from each one's last axis."""
    return list(dict.fromkeys(n for v in base.drawn for n in reversed(v.shape) if n > 1))


def _resized(base: Base, sizes: Sizes, *edges: Edge) -> Iterator[OpCase]:
    """Yields `base` with other sizes, and then also with them in literals such as a shape."""
    shapes = {v: tuple(sizes.get(n, n) for n in v.shape) for v in base.drawn}
    if not sizes or max(map(math.prod, shapes.values())) > _MOST_VALUES:
        return
    yield (case := base.with_shapes(shapes, *edges))
    resized = Base(case)
    literals = {
        values: rewritten(values, np.array([sizes.get(n, n) for n in literal.tolist()]))
        for name, values in resized.ports.items()
        if (literal := integers(values)) is not None and literal.ndim == 1
        if "shape" in name or "size" in name
    }
    if literals:
        yield resized.derive(literals)


def widened(*choices: tuple[int, ...]) -> Rule:
    """Returns a rule that gives the last axes the sizes of the first choice that fits."""

    def rule(base: Base) -> Iterator[OpCase]:
        old = _sizes_of(base)
        for new in choices:
            yield from _resized(base, dict(zip(old, new, strict=False)), Edge.WIDE)
        # Ops such as Split need a size to stay a multiple of something.
        yield from _resized(base, {size: size * choices[-1][0] for size in old[:1]}, Edge.WIDE)

    return rule


def with_size(place: int, size: int) -> Rule:
    """Returns a rule that sets one size. `place` counts the distinct sizes from the last axis."""

    def rule(base: Base) -> Iterator[OpCase]:
        if not (old := _sizes_of(base)[place:]):
            return
        if size < LONG_AXIS:
            yield from _resized(base, {old[0]: size}, Edge.SIZE_OF_ONE)
            return
        for others in (None, 2, 1):  # The other axes shrink until the operands are small enough.
            sizes = {n: others or n for n in _sizes_of(base)}
            yield from _resized(base, sizes | {old[0]: size})

    return rule


def equal_sizes(base: Base) -> Iterator[OpCase]:
    """Yields `base` with all sizes equal, so that a wrong axis still fits. Then yields `base`."""
    if sizes := _sizes_of(base):
        for size in dict.fromkeys((min(max(sizes), 5), max(sizes))):
            yield from _resized(base, dict.fromkeys(sizes, size))
        yield base.case


def with_rank(rank: int) -> Rule:
    """Returns a rule that adds leading axes, up to `rank`, to the operands of the highest rank."""

    def rule(base: Base) -> Iterator[OpCase]:
        old = max((len(values.shape) for values in base.drawn), default=rank + 1)
        if old > rank:
            return
        added = (2, 3, 2, 2, 2)[: rank - old]
        yield (
            case := base.with_shapes(
                {v: added + v.shape for v in base.drawn if len(v.shape) == old}
            )
        )
        # A literal with an item for each axis, such as paddings, repeats its items.
        raised = Base(case)
        literals = {
            values: rewritten(values, literal[np.arange(old - rank, old) % old])
            for values in raised.ports.values()
            if (literal := integers(values)) is not None and literal.shape[:1] == (old,)
        }
        if literals and added:
            yield raised.derive(literals)

    return rule


def high_rank(base: Base) -> Iterator[OpCase]:
    if base.main and len(base.main.shape) < HIGH_RANK:
        yield from with_rank(HIGH_RANK)(base)


def many_operands(base: Base) -> Iterator[OpCase]:
    """Yields `base` with 33 tensors in a list, which some kernels process in groups of 16 or 32."""
    operands = tuple(
        tuple(replace(base.main) for _ in range(33))
        if base.main and isinstance(given, tuple) and base.main in given
        else given
        for given in base.node.operands
    )
    if len(flat(operands)) > len(flat(base.node.operands)):
        case = base.derive({base.node: changed(base.node, *operands)}, Edge.WIDE)
        yield replace(case, accuracy=case.accuracy.for_sums_longer_by(33))


def with_operand(port: str, value: int, *, is_scalar: bool) -> Rule:
    """Returns a rule that fills the operand `port` with `value`, or makes it that scalar."""

    def rule(base: Base) -> Iterator[OpCase]:
        old = base.ports.get(port)
        if old is None or not any(v.is_fed and v is not old for v in base.dtypes):
            return
        if np.any(np.array(old.literal) != value) and (is_scalar or old is not base.main):
            plain = const(np.full(() if is_scalar else old.shape, value).tolist(), old.dtype)
            case = base.derive({old: plain}, Edge.PLAIN_VALUE)
            yield replace(case, declared_uniform=True)

    return rule


def large_settings(base: Base) -> Iterator[OpCase]:
    """Yields `base` with much larger paddings, multiples, shifts or the like."""
    for factor in (17, 9):
        larger = {
            values: rewritten(values, np.where(literal == literal.max(), literal * factor, literal))
            for name, values in base.ports.items()
            if name in _COUNTS and (literal := integers(values)) is not None and literal.max() > 0
        }
        if larger:
            yield base.derive(larger, Edge.WIDE)


def with_attribute(name: str, value: float) -> Rule:
    def rule(base: Base) -> Iterator[OpCase]:
        if base.case.wiring.node(base.node).attributes[name] != value:
            node = changed(base.node, **{name: value})
            yield base.derive({base.node: node}, Edge.PLAIN_VALUE)

    return rule


def fed_operands(base: Base) -> Iterator[OpCase]:
    if constants := [values for values in base.dtypes if not values.is_fed]:
        yield base.derive({v: replace(v, is_fed=True) for v in constants}, Edge.FED_OPERAND)


def fed_weights(base: Base) -> Iterator[OpCase]:
    """Yields `base` with its weights fed, but with its axes and shapes still constant."""
    if weights := [values for values in base.data if not values.is_fed]:
        yield base.derive({v: replace(v, is_fed=True) for v in weights}, Edge.FED_OPERAND)


def batched(base: Base) -> Iterator[OpCase]:
    """Yields `base` with a batch of several images."""
    if base.main and len(base.main.shape) >= _IMAGE_RANK:
        yield base.with_shapes({base.main: (max(base.main.shape[0], 3), *base.main.shape[1:])})
        yield from [base.case] if base.main.shape[0] > 1 else []


def computed_operands(base: Base) -> Iterator[OpCase]:
    """Yields `base` with each constant axis, shape or size computed from an input's shape."""
    source = base.main or data(2, 3)
    computed = {
        values: _from_shape(literal, source, dtype)
        for values, dtype in base.dtypes.items()
        if dtype in WIDE_INTEGERS and not values.is_fed
        if (literal := integers(values)) is not None
    }
    if computed:
        yield base.derive(computed, Edge.COMPUTED_OPERAND)


def _from_shape(literal: np.ndarray, source: Values, dtype: str) -> Operand:
    """Builds `literal` from the sizes of `source`, as Python code such as `shape[1] * 2` would."""
    shape = Node("Shape", source, out_type=dtype)

    def from_size(axis: int, wanted: np.ndarray) -> Node:
        size = Node("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)
        factor, rest = np.divmod(wanted, source.shape[axis])
        if wanted.ndim or rest or factor < 1:
            return Node("AddV2", size, (wanted - source.shape[axis]).tolist())
        return Node("Mul", size, int(factor)) if factor > 1 else size

    if literal.ndim != 1:
        return from_size(0, literal)
    # A literal that has two items fewer than the axes is about an image's height and width.
    rank = len(source.shape)
    skipped = int(len(literal) == rank - 2)
    items = [from_size((place + skipped) % rank, item) for place, item in enumerate(literal)]
    is_mixed = len(literal) > 1 and not skipped
    return Node("Pack", (*items[:-1], int(literal[-1])) if is_mixed else tuple(items))


def folded(base: Base) -> Iterator[OpCase]:
    """Yields `base` on constants alone, which a converter computes with kernels of its own."""
    case = base.derive({v: const(v) for v in base.dtypes if v.is_fed})
    result, dtype = case.results[0], case.wiring.results[0].dtype
    if dtype != "float32":
        result = Node("Cast", result, DstT="float32")
    product = Node("Mul", result, fed(-1.0, "float32"))
    yield base.with_results((product,), Edge.CONSTANT_OPERANDS)


def _other_literal(values: Values, *, lowers: bool) -> Values:
    """Returns `values` with a literal that is likely to be valid too. Drawn values stay drawn."""
    if values.literal is None:
        return values
    literal = np.array(values.literal, dtype=object)
    if np.array(values.literal).dtype == bool:
        return rewritten(values, np.asarray(np.logical_not(literal.astype(bool))))
    if (numbers := integers(values)) is None:
        return rewritten(values, literal[::-1]) if literal.ndim else values
    lowered = np.asarray(numbers - (numbers > 0))
    # New duplicates among indices would leave the result of a scatter unspecified.
    if numbers.ndim and len(np.unique(lowered, axis=0)) < len(np.unique(numbers, axis=0)):
        lowered = numbers[::-1]
    return rewritten(values, lowered) if lowers else values


def _only(chosen: Values, change: Callable[[Values], Values], values: Values) -> Values:
    return change(values) if values is chosen else values


def second_run(case: OpCase, *, changes_integers: bool = True) -> Iterator[OpCase]:
    """Yields `case` with a second run on other values. Unlike the rules, it takes any case."""
    change = functools.partial(_other_literal, lowers=changes_integers)
    fed_values = [v for v in case.wiring.wires if isinstance(v, Values) and v.is_fed]
    one_by_one = (functools.partial(_only, v, change) for v in fed_values if v.literal is not None)
    declared = (*case.declared_edges, Edge.SECOND_RUN)
    choices: tuple[Callable[[Values], Values], ...] = (change, *one_by_one, lambda values: values)
    for later in choices:
        yield replace(case, declared_edges=declared, later_runs=(later,))


def _in_later_run(sizes: Sizes, values: Values) -> Values:
    shape = [sizes[n] if axis in values.unknown_axes else n for axis, n in enumerate(values.shape)]
    return replace(values, shape=tuple(shape))


def other_sizes(base: Base) -> Iterator[OpCase]:
    """Yields `base` with unknown sizes, and with runs in which they grow and then shrink again."""
    if not base.main:
        return
    # A size of 1 may be broadcast, so it changes only where it is the batch of an image.
    is_image = len(base.main.shape) >= _IMAGE_RANK
    every = list(
        dict.fromkeys(n for i, n in enumerate(base.main.shape) if n > 1 or (is_image and not i))
    )
    # Some kernels do not check that their weights fit the channels.
    weights = {n for values in base.drawn if not values.is_fed for n in values.shape}
    every = [n for n in every if n != base.main.shape[-1] or n not in weights]
    choices = dict.fromkeys(map(tuple, (every, every[:-1], *([size] for size in every))))
    for chosen in filter(None, choices):
        opened = {
            v: unknown(v, *(i for i, n in enumerate(v.shape) if n in chosen and (n > 1 or not i)))
            for v in base.drawn
            if v.is_fed
        }
        case = base.derive(opened, Edge.SECOND_RUN, Edge.OTHER_SIZES)
        same = {size: size for size in chosen}
        # Swapping two sizes keeps the number of values, which a runtime may mistake for no change.
        swapped = same | dict(zip(chosen[-2:], reversed(chosen[-2:]), strict=True))
        # Adding 3 changes whether a size is even, and so changes the padding of a strided window.
        added, doubled = {n: n + 3 for n in chosen}, {n: n * 2 for n in chosen}
        plans = [(swapped, added, same)] * (swapped != same) + [(added, same), (doubled, same)]
        accuracy = case.accuracy.for_sums_longer_by(2 ** len(chosen))
        for plan in plans:
            runs = tuple(functools.partial(_in_later_run, sizes) for sizes in plan)
            yield replace(case, later_runs=runs, accuracy=accuracy)
