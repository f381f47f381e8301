"""The words in which an op is defined, and how a definition unfolds into cases.

An op's first variation runs in every dtype that has a CPU kernel. Each of the others runs in the
op's usual dtype unless it names more, so dtypes and conditions are combined and not multiplied.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict, Unpack

from persistor.suite.accuracy import EXACT, Accuracy
from persistor.suite.dtypes import EVERY, FLOAT32, INTEGERS, REAL, Dtypes
from persistor.suite.edges import Edge
from persistor.suite.expressions import Attribute, Node, Operand
from persistor.suite.op_case import OpCase, Unordered
from persistor.suite.references import Reference
from persistor.suite.registry import Signature, signature
from persistor.suite.values import Sampler, Values, data, fed, full_range, not_finite

_OTHER_INDEX_TYPE = {"int32": "int64", "int64": "int32"}


@dataclass(frozen=True)
class Variation:
    """A condition to test an op under, before a dtype is chosen."""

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
    """The keywords of `case` that are not attributes."""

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
    """The op on these operands, in the dtypes `on`.

    `edge` adds to the edges that the operands show by themselves. `then` makes the graph's outputs
    from the op. `uniform` says that an output is constant or empty on purpose. An attribute that
    depends on the dtype is given as a dictionary by dtype.
    """
    edges = edge if isinstance(edge, tuple) else (edge,)
    return Variation(name, operands, attributes, on, edges, accuracy, then, (), unordered, uniform)


def chain(name: str, /, *outputs: Operand, **options: Unpack[CaseOptions]) -> Variation:
    """A whole graph that holds the op, with the options of `case`."""
    return replace(case(name, **options), graph=outputs)


def needing_repair(*variations: Variation) -> Iterator[Variation]:
    """Marks cases that TensorFlow specifies, but whose CPU kernel refuses them."""
    return (replace(variation, needs_repair=True) for variation in variations)


@dataclass(frozen=True)
class Definition:
    ops: tuple[str, ...]
    first: Variation | None
    others: tuple[Variation, ...]
    dtypes: Dtypes = REAL
    usual: Dtypes | None = None
    accuracy: Accuracy = EXACT
    reference: Reference | None = None
    moves_data: bool = False
    outputs: int | None = None
    uniform: bool = False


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
    """Ops that take the same cases.

    The options: `dtypes` to try, where there is a kernel; the `usual` ones, for variations that
    name none; the `accuracy`; a `reference`; `moves_data`, for an op that must pass NaN and large
    integers on untouched; how many of its `outputs` are specified; and `uniform`, as for a case.
    """
    return Definition((ops,) if isinstance(ops, str) else ops, first, others, **options)


def extend(
    ops: str | tuple[str, ...], *variations: Variation, **options: Unpack[DefinitionOptions]
) -> Definition:
    """More cases for ops that are defined elsewhere."""
    return Definition((ops,) if isinstance(ops, str) else ops, None, variations, **options)


def unfold(definition: Definition, op: str) -> Iterator[OpCase]:
    registered = signature(op)
    supported = registered.kernels.get(registered.data_attribute or "", EVERY)
    dtypes = tuple(dtype for dtype in definition.dtypes if dtype in supported)
    usual = definition.usual or dtypes[:1]
    variations = list(definition.others)
    if first := definition.first:
        derived = [] if first.graph else _derived(first, registered, definition.moves_data)
        variations = [replace(first, on=first.on or dtypes), *derived, *variations]
    for variation in variations:
        for dtype in variation.on or usual:
            if dtype in dtypes:
                yield _op_case(definition, op, variation, dtype)


def _op_case(definition: Definition, op: str, variation: Variation, dtype: str) -> OpCase:
    results = variation.graph or _results(definition, op, variation, dtype)
    has_nodes = any(isinstance(operand, Node) for operand in _flat(variation.operands))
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


def _derived(first: Variation, op: Signature, moves_data: bool) -> Iterator[Variation]:
    """The variations that every op gets, made from its first."""
    base = replace(first, on=first.on and first.on[:1])
    operands = _flat(first.operands)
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


def _flat(operands: Sequence[Operand]) -> list[Operand]:
    return [item for given in operands for item in (given if isinstance(given, tuple) else [given])]


def _changed(base: Variation, name: str, change: Callable[[Operand], Operand]) -> Variation:
    operands = tuple(
        tuple(map(change, operand)) if isinstance(operand, tuple) else change(operand)
        for operand in base.operands
    )
    return replace(base, name=name, operands=operands)


def _with_unknown_sizes(operand: Operand) -> Operand:
    """The last of several axes stays known, as a model's channels do."""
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
