"""The rules that derive cases with several ops, which aim at the rewrites that converters make.

The first rules put other ops around a single op. The last ones change a chain of ops.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from persistor.suite.bases import Base, Changes, Rule, changed, rearranged, rebuilt, rewritten
from persistor.suite.cases import OpCase
from persistor.suite.labels import Edge
from persistor.suite.values import Values, const
from persistor.suite.wiring import Attribute, Node, Operand, Output, flat


def _negated(values: Values) -> Node:
    """Returns an op that computes `values`, so that a runtime owns the tensor and may reuse it."""
    return Node("Neg", rearranged(values, np.negative))


def shared_tensors(base: Base) -> Iterator[OpCase]:
    """Yields `base` with more readers of its operand and its result, which an op may overwrite."""
    if base.main and base.case.dtype == "float32":
        operand = _negated(base.main)
        results = rebuilt(base.case.results, {base.main: operand})
        is_float = base.case.wiring.results[0].dtype == "float32"
        readers = (Node("Relu", results[0]),) * is_float + (Node("Abs", operand),)
        yield base.with_results((*results, *readers), Edge.SHARED, Edge.INNER_OUTPUT)


def each_output_read(base: Base) -> Iterator[OpCase]:
    """Yields `base` with the same op after each output, which a converter may merge into one."""
    wires = base.case.wiring.node(base.node).outputs
    places = [place for place, wire in enumerate(wires) if wire.name in base.case.outputs]
    if len(places) > 1:
        readers = tuple(Node("Neg", base.node.output(place)) for place in places)
        yield base.with_results(readers, Edge.SHARED)


def same_operand(base: Base) -> Iterator[OpCase]:
    """Yields `base` with one tensor in place of two or more operands."""
    fed = [values for values in base.data if values.is_fed]
    # The last operand is kept, since it has the narrower range, as a divisor does.
    alike = [values for values in fed if values.shape == fed[-1].shape]
    if len(alike) > 1:
        case = base.derive(dict.fromkeys(alike, fed[-1]), Edge.SHARED)
        yield replace(case, declared_uniform=True)


def _beside(base: Base, changes: Changes, edge: Edge) -> OpCase:
    """Returns `base` with a changed copy of its graph beside it."""
    return base.with_results((*base.case.results, *rebuilt(base.case.results, changes)), edge)


def shared_constants(base: Base) -> Iterator[OpCase]:
    """Yields `base` twice, on two inputs and the same constants, which a rewrite may change."""
    if base.main and not all(values.is_fed for values in base.dtypes):
        yield _beside(base, {base.main: replace(base.main)}, Edge.SHARED)


def both_orders(base: Base) -> Iterator[OpCase]:
    """Yields `base` beside the same op with its two operands swapped."""
    match base.data:
        case [left, right] if left.shape == right.shape:
            # Both get the values of the right one, which has the narrower range.
            other = Base(base.derive({left: replace(right)}))
            left, right = other.data
            yield _beside(other, {left: right, right: left}, Edge.LIKE_OPS)


def two_attributes(name: str, others: Sequence[Base]) -> Rule:
    """Returns a rule that adds a second op, in which the attribute `name` is as in `others`."""

    def value_in(base: Base) -> Attribute:
        return base.case.wiring.node(base.node).attributes[name]

    def rule(base: Base) -> Iterator[OpCase]:
        values = {repr(value_in(other)): value_in(other) for other in others}
        values.pop(repr(value_in(base)), None)
        for value in list(values.values())[:3]:
            yield _beside(base, {base.node: changed(base.node, **{name: value})}, Edge.LIKE_OPS)

    return rule


def _other_constants(old: Values) -> Iterator[Values]:
    if old.literal is None:
        yield replace(old)
    elif (literal := np.array(old.literal)).dtype.kind in "if" and literal.size:
        # Only the last item changes at first, since a lazy comparison looks at the first ones.
        is_last = np.arange(literal.size).reshape(literal.shape) == literal.size - 1
        for new in (literal - is_last, literal + is_last, np.flip(literal)):
            yield rewritten(old, np.asarray(new))


def two_constants(port: str) -> Rule:
    """Returns a rule that adds a second op on the same input, with another constant as `port`."""

    def rule(base: Base) -> Iterator[OpCase]:
        if (old := base.ports.get(port)) and not old.is_fed:
            yield from (_beside(base, {old: new}, Edge.LIKE_OPS) for new in _other_constants(old))

    return rule


def twice(base: Base) -> Iterator[OpCase]:
    """Yields the op of `base` applied to its own result, which converters merge into one op."""
    if base.main and base.case.wiring.results[0].dtype == base.case.dtype:
        others = {values: replace(values) for values in base.data}
        results = rebuilt(base.case.results, others | {base.main: base.node})
        accuracy = base.case.accuracy.for_sums_longer_by(16)
        yield replace(base.with_results(results), accuracy=accuracy)


def _permutations(rank: int) -> tuple[list[int], list[int]]:
    """Returns the permutations to channels last and to channels first, which undo each other."""
    start = int(rank > 3)  # Below rank 4 there is no batch, or the two would be the same.
    axes = list(range(start, rank))
    return [0] * start + axes[1:] + axes[:1], [0] * start + axes[-1:] + axes[:-1]


def transposed(*, to_channels_last: bool, and_back: bool) -> Rule:
    """Returns a rule that transposes the op's inputs and, if `and_back`, undoes that after it."""

    def rule(base: Base) -> Iterator[OpCase]:
        if base.main and (rank := len(base.main.shape)) > 1:
            there, back = _permutations(rank)[:: 1 if to_channels_last else -1]
            inputs = {
                values: Node("Transpose", rearranged(values, lambda x: x.transpose(back)), there)
                for values in base.data
                if values.is_fed and len(values.shape) == rank
            }
            results = rebuilt(base.case.results, inputs)
            if and_back:
                results = (Node("Transpose", results[0], back), *_other_outputs(base, results))
            yield base.with_results(results, Edge.LAYOUT)

    return rule


def _other_outputs(base: Base, results: tuple[Operand, ...]) -> list[Output]:
    node = results[0]
    count = len(base.case.outputs) if isinstance(node, Node) else 0
    return [node.output(index) for index in range(1, count) if isinstance(node, Node)]


def after_convolution(base: Base) -> Iterator[OpCase]:
    """Yields `base` after a convolution, where many runtimes keep the channels first.

    The convolution only rotates the channels, so the op gets exactly the values that it got before.
    """
    if base.main and len(base.main.shape) == 4 and base.case.dtype == "float32":
        rotation = np.roll(np.eye(base.main.shape[-1]), 1, axis=1)[None, None].tolist()
        image = rearranged(base.main, lambda x: np.roll(x, -1, axis=-1))
        convolved = Node("Conv2D", image, rotation, strides=[1, 1, 1, 1], padding="VALID")
        yield base.derive({base.main: convolved}, Edge.LAYOUT)


_LIKE_OPS = {
    "AddV2": "Sub", "Sub": "AddV2", "Mul": "AddV2", "RealDiv": "Mul", "Maximum": "Minimum",
    "Minimum": "Maximum", "Mean": "Sum", "Sum": "Mean", "Max": "Min", "Relu6": "Relu",
    "Rsqrt": "Sqrt", "Sigmoid": "Tanh", "Erf": "Tanh", "Square": "Abs", "Neg": "Abs",
}  # fmt: skip
"""For an op in a fusion, another op that a careless pattern would also match."""
_BINARY_OPS = ("AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SquaredDifference")


def changes_at(base: Base, node: Node) -> dict[str, Iterator[OpCase]]:
    """Returns the cases that change a chain at `node`, by the ends of their names."""
    return {
        "is_output": _also_output(base, node, node.output(0), Edge.INNER_OUTPUT),
        "read_twice": _also_output(base, node, Node("Neg", node), Edge.SHARED),
        "swapped": _swapped(base, node),
        "replaced": _replaced(base, node),
        "other_constant": _with_other_constant(base, node),
        "other_tensor": _with_other_tensor(base, node),
        "fed_constant": _with_fed_constant(base, node),
    }


def _also_output(base: Base, node: Node, output: Operand, edge: Edge) -> Iterator[OpCase]:
    if any(node in (r, r.node if isinstance(r, Output) else r) for r in base.case.results):
        return
    yield base.with_results((*base.case.results, output), edge)


def _near_miss(base: Base, node: Node, other: Node) -> OpCase:
    return base.derive({node: other}, Edge.NEAR_MISS)


def _near_misses(base: Base, node: Node, old: Values, *new: Values) -> Iterator[OpCase]:
    """Yields `base` with each of `new` as the operand `old` of `node`, but of no other node."""
    for values in new:
        operands = (values if given is old else given for given in node.operands)
        yield _near_miss(base, node, changed(node, *operands))


def _swapped(base: Base, node: Node) -> Iterator[OpCase]:
    if node.op in _BINARY_OPS:
        yield _near_miss(base, node, changed(node, *reversed(node.operands)))


def _replaced(base: Base, node: Node) -> Iterator[OpCase]:
    if node.op in _LIKE_OPS and sum(other.op == base.case.op for other in base.nodes) > (
        node.op == base.case.op
    ):
        yield _near_miss(base, node, Node(_LIKE_OPS[node.op], *node.operands, **node.attributes))


def _constants(node: Node) -> list[Values]:
    return [given for given in node.operands if isinstance(given, Values) and not given.is_fed]


def _with_other_constant(base: Base, node: Node) -> Iterator[OpCase]:
    for old in _constants(node):
        if isinstance(old.literal, float):
            yield from _near_misses(
                base, node, old, const(old.literal * 1.25), const(old.literal - 1)
            )
        elif old.literal is not None:
            yield from _near_misses(base, node, old, *_other_constants(old))


def _with_other_tensor(base: Base, node: Node) -> Iterator[OpCase]:
    """Yields `base` with a new input for `node`, where the pattern reads one input twice."""
    readers = sum(base.main in flat(other.operands) for other in base.nodes)
    if base.main and base.main in node.operands and readers > 1:
        yield from _near_misses(base, node, base.main, replace(base.main))


def _with_fed_constant(base: Base, node: Node) -> Iterator[OpCase]:
    for old in _constants(node):
        if base.dtypes[old] == base.case.dtype:
            yield from _near_misses(base, node, old, replace(old, is_fed=True))
