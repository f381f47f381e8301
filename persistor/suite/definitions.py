"""The functions with which the families define their ops, and the expansion to cases.

A `Definition` gives one or more ops a list of `Variation`s. A variation in one dtype is a case.
The first variation runs in every dtype that has a CPU kernel. Each of the others runs only in the
op's usual dtype, unless it names more. This keeps the number of cases small.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypedDict, Unpack

from persistor.suite.cases import EXACT, ROUNDED, Accuracy, OpCase, Reference, Unordered
from persistor.suite.labels import (
    COMMON,
    EVERY,
    FLOAT32,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    WIDE_FLOATS,
    Dtypes,
    Edge,
)
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    Values,
    const,
    crossed,
    data,
    fed,
    full_range,
    not_finite,
)
from persistor.suite.wiring import Attribute, Node, Operand, OpSignature, flat, signature

_OTHER_INDEX_TYPE = {"int32": "int64", "int64": "int32"}


@dataclass(frozen=True)
class Variation:
    """One test of an op, before a dtype is chosen. The functions `case` and `chain` create it."""

    name: str
    operands: tuple[Operand, ...] = ()
    attributes: Mapping[str, Attribute | Mapping[str, Attribute]] = field(default_factory=dict)
    on: Dtypes | None = None
    edges: tuple[Edge, ...] = ()
    accuracy: Accuracy | None = None
    then: Callable[[Node], Operand] | None = None
    graph: tuple[Operand, ...] = ()
    unordered: Unordered | None = None
    uniform: bool = False
    needs_repair: bool = False


class CaseOptions(TypedDict, total=False):
    on: Dtypes | None
    edge: Edge | tuple[Edge, ...]
    accuracy: Accuracy | None
    then: Callable[[Node], Operand] | None
    unordered: Unordered | None
    uniform: bool


def case(
    name: str,
    /,
    *operands: Operand,
    on: Dtypes | None = None,
    edge: Edge | tuple[Edge, ...] = (),
    accuracy: Accuracy | None = None,
    then: Callable[[Node], Operand] | None = None,
    unordered: Unordered | None = None,
    uniform: bool = False,
    **attributes: Attribute | Mapping[str, Attribute],
) -> Variation:
    """Describes one test that applies an op to `operands`. `on` lists the dtypes to test.

    `edge` names edge cases that cannot be detected from the operands. `then` builds the graph's
    outputs from the op's node. `uniform` says that an output is constant or empty on purpose. An
    attribute that depends on the dtype is a dictionary from dtype to value.
    """
    edges = edge if isinstance(edge, tuple) else (edge,)
    return Variation(name, operands, attributes, on, edges, accuracy, then, (), unordered, uniform)


def chain(name: str, /, *outputs: Operand, **options: Unpack[CaseOptions]) -> Variation:
    """Describes one test of an op inside a larger graph. `case` explains the options."""
    return replace(case(name, **options), graph=outputs)


def needing_repair(*variations: Variation) -> Iterator[Variation]:
    """Marks tests that are valid TensorFlow, but that run on a CPU only after a graph rewrite."""
    return (replace(variation, needs_repair=True) for variation in variations)


@dataclass(frozen=True)
class Definition:
    ops: tuple[str, ...]
    first: Variation | None
    """The op's basic test, which runs in every dtype. None for a definition made by `extend`."""
    others: tuple[Variation, ...]
    dtypes: Dtypes = REAL
    """The dtypes to test, as far as the op has a CPU kernel for them."""
    usual: Dtypes | None = None
    """The dtypes for a test that does not list its own. The default is the first of `dtypes`."""
    accuracy: Accuracy = EXACT
    reference: Reference | None = None
    moves_data: bool = False
    """Whether the op only moves values, and so must preserve NaN and large integers."""
    outputs: int | None = None
    """How many of the op's outputs have specified values. The default is all of them."""
    uniform: bool = False
    """Whether an output of every case is constant or empty on purpose."""


class DefinitionOptions(TypedDict, total=False):
    dtypes: Dtypes
    usual: Dtypes | None
    accuracy: Accuracy
    reference: Reference | None
    moves_data: bool
    outputs: int | None
    uniform: bool


def define(
    ops: str | tuple[str, ...],
    first: Variation,
    *others: Variation,
    **options: Unpack[DefinitionOptions],
) -> Definition:
    """Defines one or more ops that have the same cases. `Definition` explains the options."""
    return Definition((ops,) if isinstance(ops, str) else ops, first, others, **options)


def extend(
    ops: str | tuple[str, ...], *variations: Variation, **options: Unpack[DefinitionOptions]
) -> Definition:
    """Adds tests to ops that another call of `define` has already defined."""
    return Definition((ops,) if isinstance(ops, str) else ops, None, variations, **options)


def expand(definition: Definition, op: str) -> Iterator[OpCase]:
    registered = signature(op)
    supported = registered.kernels.get(registered.data_attribute or "", EVERY)
    dtypes = tuple(dtype for dtype in definition.dtypes if dtype in supported)
    usual = definition.usual or dtypes[:1]
    variations = list(definition.others)
    if first := definition.first:
        standard = [] if first.graph else _standard(first, registered, definition.moves_data)
        variations = [replace(first, on=first.on or dtypes), *standard, *variations]
    for variation in variations:
        for dtype in variation.on or usual:
            if dtype in dtypes:
                yield _op_case(definition, op, variation, dtype)


def _op_case(definition: Definition, op: str, variation: Variation, dtype: str) -> OpCase:
    results = variation.graph or _results(definition, op, variation, dtype)
    has_nodes = any(isinstance(operand, Node) for operand in flat(variation.operands))
    is_alone = not (variation.graph or variation.then or has_nodes)
    return OpCase(
        op=op,
        name=f"{dtype}_{variation.name}",
        dtype=dtype,
        results=results,
        accuracy=variation.accuracy or definition.accuracy,
        declared_edges=variation.edges,
        reference=definition.reference if is_alone else None,
        unordered=variation.unordered,
        declared_uniform=variation.uniform or definition.uniform,
        needs_repair=variation.needs_repair,
    )


def _results(
    definition: Definition, op: str, variation: Variation, dtype: str
) -> tuple[Operand, ...]:
    attributes = {
        name: value[dtype] if isinstance(value, Mapping) else value
        for name, value in variation.attributes.items()
    }
    node = Node(op, *variation.operands, **attributes)
    if variation.then:
        results = variation.then(node)
        return results if isinstance(results, tuple) else (results,)
    if definition.outputs:
        return tuple(node.output(index) for index in range(definition.outputs))
    return (node,)


def _standard(first: Variation, op: OpSignature, moves_data: bool) -> Iterator[Variation]:
    """Yields the standard tests of an op, such as unknown sizes, by changing its `first` test."""
    base = replace(first, on=first.on and first.on[:1])
    operands = flat(first.operands)
    if any(_with_unknown_sizes(operand) is not operand for operand in operands):
        yield _changed(base, "unknown_sizes", _with_unknown_sizes)
    if any(_as_fed(operand) is not operand for operand in operands):
        with_edge = replace(base, edges=(*base.edges, Edge.FED_OPERAND))
        yield _changed(with_edge, "fed_operands", _as_fed)
    for name, dtypes in op.kernels.items():
        if name != op.data_attribute and {*_OTHER_INDEX_TYPE} <= {*dtypes} <= {*INTEGERS}:
            given = first.attributes.get(name, op.defaults.get(name, "int32"))
            other = _OTHER_INDEX_TYPE[str(given)]
            attributes = {**first.attributes, name: other}
            yield replace(base, name=f"{name.lower()}_{other}", attributes=attributes)
    if moves_data:
        yield _changed(replace(base, on=FLOAT32), "not_finite", _drawn_from(not_finite))
        yield _changed(replace(base, on=("int32", "int64")), "full_range", _drawn_from(full_range))


def _changed(base: Variation, name: str, change: Callable[[Operand], Operand]) -> Variation:
    operands = tuple(
        tuple(map(change, operand)) if isinstance(operand, tuple) else change(operand)
        for operand in base.operands
    )
    return replace(base, name=name, operands=operands)


def _with_unknown_sizes(operand: Operand) -> Operand:
    """Makes a placeholder's dimensions unknown. From rank 2, the last one stays known."""
    if not (isinstance(operand, Values) and operand.is_fed and operand.shape):
        return operand
    return replace(operand, unknown_axes=tuple(range(max(len(operand.shape) - 1, 1))))


def _as_fed(operand: Operand) -> Operand:
    if isinstance(operand, Values):
        return operand if operand.is_fed else replace(operand, is_fed=True)
    return fed(operand) if isinstance(operand, list | int | float | str) else operand


def _drawn_from(sampler: Sampler) -> Callable[[Operand], Operand]:
    def change(operand: Operand) -> Operand:
        if isinstance(operand, Values) and operand.draw is data.draw and operand.dtype is None:
            return replace(operand, draw=sampler.draw, edges=sampler.edges)
        return operand

    return change


SPECIAL = (NAN, INF, -INF, 0.0, 1.5, -2.0)
NOT_FINITE = case("not_finite", *crossed(SPECIAL, SPECIAL), on=("float32", "float16"))
_NEIGHBOURS = {
    INT32: (2**24, 2**24 + 1, 2**31 - 1, 2**31 - 2, -(2**31)),
    INT64: (1, 2**32 + 1, 2**53, 2**53 + 1, -(2**63), 2**63 - 1),
}
_NEAR_ONE_AND_ZERO = (1.0, 1 + 2**-23, 1 + 2**-50, 0.0, -0.0, 1e-30)
_TOP_BITS = {f"uint{n}": (1, 2 ** (n - 1) - 1, 2 ** (n - 1), 2**n - 1) for n in (8, 16, 32)}
NEIGHBOURS = (
    *(case("neighbours", *crossed(v, v), on=on, edge=Edge.LARGE) for on, v in _NEIGHBOURS.items()),
    case(
        "neighbours",
        *crossed(_NEAR_ONE_AND_ZERO, _NEAR_ONE_AND_ZERO),
        on=WIDE_FLOATS,
        edge=(Edge.THRESHOLD, Edge.ZERO),
    ),
    *(case("top_bit", *crossed(v, v), on=(on,), edge=Edge.LARGE) for on, v in _TOP_BITS.items()),
)
"""Tests with pairs of values that a narrower or a signed dtype would compare wrongly."""


def binary(
    ops: str | tuple[str, ...],
    left: Sampler,
    right: Sampler,
    reference: Reference,
    *others: Variation,
    accuracy: Accuracy = ROUNDED,
    dtypes: Dtypes = REAL,
) -> Definition:
    """Defines an elementwise op of two operands, with the standard cases for broadcasting."""
    return define(
        ops,
        case("values", left(3, 7), right(3, 7)),
        case(
            "broadcast_both", left(3, 1, 5), right(4, 1), on=(*COMMON, "bool"), edge=Edge.BROADCAST
        ),
        case("broadcast_left", left(4), right(2, 4, 4), edge=Edge.BROADCAST),
        case("broadcast_rank_6", left(2, 1, 3, 2, 2, 2), right(2, 1, 1, 2, 1), edge=Edge.BROADCAST),
        case("constant_channels", left(2, 3, 3, 3), const(right(3)), edge=Edge.BROADCAST),
        case(
            "constant_scalar_left",
            const(left()),
            right(3, 7),
            edge=Edge.BROADCAST,
            uniform=dtypes == ("bool",),
        ),
        case("scalar_right", left(3, 7), right(), edge=Edge.BROADCAST, uniform=dtypes == ("bool",)),
        case("scalars", left(), right()),
        case("empty", left(0, 3), right(1, 3), edge=Edge.BROADCAST),
        *others,
        accuracy=accuracy,
        reference=reference,
        dtypes=dtypes,
    )
