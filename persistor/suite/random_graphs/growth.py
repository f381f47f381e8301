"""Grows a random graph by adding patterns, and their near misses, to tensors that it already has.

A *near miss* is a pattern with one part changed: an op, a number, an operand, the order of two
operands or an attribute. A converter that still recognises the pattern computes the wrong values.

Any pattern may also get what real models put around it: an Identity between two of its ops, a
second reader of an inner tensor, or a *copy* beside it, which shares its input or its weights.
"""

import ast
import bisect
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from persistor.suite.labels import Dtypes
from persistor.suite.random_graphs.builder import MOST_OPS, GraphBuilder
from persistor.suite.random_graphs.evaluation import Call, Input, Rejected, Tensor
from persistor.suite.random_graphs.patterns import GROUPS, LARGE_PATTERNS, PATTERNS
from persistor.suite.random_graphs.steps import STEPS, accepts
from persistor.suite.values import positive
from persistor.suite.wiring import Attributes

_OPERATORS = {ast.Add: "add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "RealDiv"}
_COMMUTATIVE = ("Add", "AddV2", "Mul", "Maximum", "Minimum")
_NUMBERS = {"slope": (0.1, 0.2, 0.3, 0.3, 1.5, 2, -0.5), "epsilon": (1e-5, 1e-3, 0.01, 0.1, 0.5)}
_CONSTANTS = ("c", "channel", "positive", "scalar", *_NUMBERS)
_RANKS = {1: 1, 2: 3, 3: 3, 4: 6, 5: 1}
_MOST_LARGE_OPS = 10
_TRIES_FOR_AN_OP, _TRIES_FOR_A_TWIN, _TRIES_FOR_A_GRAPH = 4, 24, 60


@dataclass(frozen=True, eq=False)
class _Pattern:
    tree: ast.expr
    parts: tuple[ast.expr, ...]
    """The parts that a near miss may change. Empty if the pattern names no op or number."""
    groups: tuple[str, ...]
    """The names of the ops and groups that the pattern uses."""
    first: tuple[str, ...]
    """Those of `groups` that are applied to `x` itself."""


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)]
    return _name(node.func) if isinstance(node, ast.Call) else getattr(node, "id", "")


def _arguments(node: ast.AST) -> list[ast.expr]:
    return [node.left, node.right] if isinstance(node, ast.BinOp) else getattr(node, "args", [])


def _parse(text: str) -> _Pattern:
    tree = ast.parse(text, mode="eval").body
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.BinOp)]
    leaves = [
        a for call in calls for a in _arguments(call) if isinstance(a, ast.Name | ast.Constant)
    ]
    ops = [call for call in calls if _name(call) in GROUPS or _name(call) in STEPS]
    first = [call for call in ops if _name(_arguments(call)[0]) in ("x", "table")]
    is_specific = any(
        isinstance(call, ast.BinOp) or _name(call) in ("Maximum", "Minimum") for call in calls
    )
    numbers = [leaf for leaf in leaves if isinstance(leaf, ast.Constant)]
    parts = (*calls, *leaves, *numbers, *numbers, *numbers) if is_specific else ()
    return _Pattern(tree, parts, tuple(map(_name, ops)), tuple(map(_name, first)))


@functools.cache
def _members(group: str, ops: frozenset[str]) -> list[str]:
    """Returns those of `ops` that the name of a group or an op stands for."""
    members = [op for op in GROUPS.get(group, [group]) if op in ops]
    return members or (sorted(ops) if group == "any" else [])


@functools.cache
def _fitting(group: str, ops: frozenset[str], dtype: str, rank: int) -> list[str]:
    return [op for op in _members(group, ops) if accepts(op, dtype, rank)]


@functools.cache
def _patterns(ops: frozenset[str], is_large: bool) -> tuple[list[_Pattern], list[float]]:
    """Returns the patterns that can be made of `ops`, with the running total of their weights."""
    parsed = [(weight, _parse(text)) for weight, text in (LARGE_PATTERNS if is_large else PATTERNS)]
    parsed += [(32 / len(ops), _parse(f"{op}(x)")) for op in sorted(ops)]
    usable = [(w, p) for w, p in parsed if all(_members(group, ops) for group in p.groups)]
    return [pattern for _, pattern in usable], list(itertools.accumulate(w for w, _ in usable))


@functools.cache
def _inputs_for(
    pattern: _Pattern, ops: frozenset[str], dtypes: Dtypes
) -> dict[tuple[int, str], int]:
    """Maps each rank and dtype that the pattern's `x` may have to how often it should be drawn."""
    return {
        (rank, dtype): weight * (12 if dtype[0] == "f" else 1)
        for rank, weight in _RANKS.items()
        for dtype in dtypes
        if _suits(pattern, ops, dtype, rank)
    }


def _suits(pattern: _Pattern, ops: frozenset[str], dtype: str, rank: int) -> bool:
    """Returns whether `x` may have this dtype and rank."""
    for group, needed_rank in itertools.product(pattern.groups, (4, 5)):
        is_needed = all(STEPS[op].ranks == [needed_rank] for op in _members(group, ops))
        if is_needed and rank != needed_rank - ("ExpandDims" in pattern.first):
            return False
    needed = pattern.first if dtype[0] == "f" or "Cast" in pattern.first else pattern.groups
    return all(_fitting(group, ops, dtype, rank) for group in needed)


@dataclass(frozen=True)
class _Recipe:
    """How an op was drawn, so that it can be drawn again with one thing changed."""

    given: Sequence[Tensor]
    dice: list[float]
    attributes: Attributes


class Grower:
    def __init__(self, graph: GraphBuilder, ops: frozenset[str]) -> None:
        self._graph, self._dice, self._ops = graph, graph.dice, ops
        self._recipes: dict[Call, _Recipe] = {}
        self._names: dict[str, Tensor] = {}
        self._changed: ast.expr | None = None

    def grow(self) -> None:
        graph, dice = self._graph, self._dice
        patterns, totals = _patterns(self._ops, graph.is_large)
        most = _MOST_LARGE_OPS if graph.is_large else MOST_OPS - 3
        wanted = 2 + max(dice.below(most), dice.below(most) * dice.chance(0.9))
        for _ in range(_TRIES_FOR_A_GRAPH):
            if (start := len(graph.calls)) >= wanted:
                break
            pattern = patterns[bisect.bisect(totals, dice.fraction() * totals[-1])]
            if start + len(pattern.groups) > MOST_OPS:
                continue
            self._changed = dice.pick(pattern.parts) if pattern.parts and dice.chance(0.6) else None
            with contextlib.suppress(Rejected):  # The ops before a rejected one stay in the graph.
                self._names = {"x": self._start(pattern)}
                last = self._evaluate(pattern.tree)
                if dice.chance(0.15):
                    self._branch(graph.calls[start:], last)
                if dice.chance(0.3):
                    self._share(dice.pick(graph.calls[start:-1]).results[0])

    def _start(self, pattern: _Pattern) -> Tensor:
        """Returns the `x` for a pattern: the newest tensor, an earlier one or a new input."""
        graph, dice = self._graph, self._dice
        kinds = _inputs_for(pattern, self._ops, graph.dtypes)
        usable = [t for t in graph.live if (t.rank, t.dtype) in kinds and t.runs[0].size > 3]
        if usable and dice.chance(0.85):
            return usable[-1] if dice.chance(0.6) else dice.pick(usable)
        graph.live.append(graph.new_input(*dice.pick(list(Counter(kinds).elements()))))
        return graph.live[-1]

    def _share(self, inner: Tensor) -> None:
        """Makes a tensor inside a pattern an output, or gives it a second consumer."""
        if self._dice.chance(0.45):
            self._graph.exported.append(inner)
        elif self._dice.chance(0.25):
            readers = [call for call in self._graph.calls if inner in call.tensors]
            self._copy(readers[:1], self._other_weights(readers[:1]))
        elif inner.is_data:
            self._apply(self._dice.pick(("function", "arithmetic", "any")), [inner], {})

    def _branch(self, calls: Sequence[Call], last: Tensor) -> None:
        """Copies a pattern, for another input or with other weights, and may join the two."""
        x, dice = self._names["x"], self._dice
        changes = {x: self._graph.same_shape(x)} if dice.chance(0.5) else self._other_weights(calls)
        if (other := self._copy(calls, changes).get(last)) and dice.chance(0.5):
            joined = self._apply(dice.pick(("join", "add")), [last, other], {})
            if dice.chance(0.5):
                self._apply("follower", [joined], {})

    def _copy(self, calls: Sequence[Call], changes: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Adds those `calls` again that `changes` affect. Returns the copy of each tensor."""
        copies = dict(changes)

        def copied(operand: Input) -> Input:
            if isinstance(operand, tuple):
                return tuple(copies.get(t, t) if isinstance(t, Tensor) else t for t in operand)
            return copies.get(operand, operand) if isinstance(operand, Tensor) else operand

        for call in calls:
            if not copies.keys().isdisjoint(call.tensors):
                self._graph.apply(
                    copy := Call(call.op, *map(copied, call.operands), **call.attributes)
                )
                copies.update(zip(call.results, copy.results, strict=True))
        return copies

    def _other_weights(self, calls: Sequence[Call]) -> dict[Tensor, Tensor]:
        """Maps the constants of `calls` to others. Some differ only in their last value."""
        others = {}
        for old in (tensor for call in calls for tensor in call.tensors):
            if old.is_float and not (old.is_live or old.call):
                values = np.roll(old.runs[0], self._dice.chance(0.7))
                values.flat[-1] *= 1.5
                others[old] = self._graph.exactly(values, old.dtype)
        return others

    def _evaluate(self, node: ast.expr, beside: Tensor | None = None) -> Tensor:
        """Adds the ops of an expression. A constant takes its dtype and shape from `beside`."""
        match node:
            case ast.Tuple(elts=items):
                return [self._evaluate(item) for item in items][-1]
            case ast.NamedExpr(target=target, value=value):
                self._names[target.id] = self._evaluate(value)
                return self._names[target.id]
            case ast.Constant(value=int() | float() as number):
                return self._number(number, beside or self._names["x"], node is self._changed)
            case ast.Name(id=name):
                if name not in self._names:
                    self._names[name] = self._named(name.rstrip("2"), beside or self._names["x"])
                tensor = self._names[name]
                if node is not self._changed:
                    return tensor
                if tensor.is_live or beside is None:
                    return self._graph.same_shape(tensor)
                return self._graph.partner(beside)
        return self._call(node)

    def _call(self, node: ast.expr) -> Tensor:
        arguments, name, dice = _arguments(node), _name(node), self._dice
        computed = {a: self._evaluate(a) for a in arguments if not _is_constant(a)}
        beside = next(reversed(computed.values()), None)
        given = [
            computed.get(argument) or self._evaluate(argument, beside) for argument in arguments
        ]
        keywords = getattr(node, "keywords", ())
        attributes = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
        if name == "sibling":
            return dice.pick([t for t in _call_of(given[0]).results if t is not given[0]])
        if name == "weights":
            return dice.pick([t for t in _call_of(given[0]).tensors if not t.is_live])
        if name == "like":
            calls = [_call_of(given[0])]
            return self._copy(calls, self._other_weights(calls)).get(given[0], given[0])
        if name == "twin" and dice.chance(0.2):
            op = dice.pick(_members(_group_of(_call_of(given[0]).op), self._ops))
            return self._repeat(given[0], (), op, changes=op == _call_of(given[0]).op)
        if name == "twin":
            return self._repeat(given[0], (), None, changes=True)
        if name == "again":
            return self._repeat(
                given[0], given[1:], attributes.get("op"), changes=node is self._changed
            )
        if node is self._changed:
            if len(given) == 2 and name not in _COMMUTATIVE and dice.chance(0.5):
                given.reverse()
            elif attributes and dice.chance(0.5):
                attributes = {}
            else:
                name = "affine" if name == "add" else _group_of(name)
        if dice.chance(0.02) and given[0].call and "Identity" in self._ops:
            given[0] = self._graph.apply(Call("Identity", given[0]))
        return self._apply(name, given, attributes)

    def _apply(self, group: str, given: Sequence[Tensor], attributes: Attributes) -> Tensor:
        fitting = _fitting(group, self._ops, given[0].dtype, given[0].rank)
        for _ in range(_TRIES_FOR_AN_OP):
            op = self._dice.pick(fitting)
            is_swapped = op in _COMMUTATIVE and self._dice.chance(0.3)
            with contextlib.suppress(Rejected):
                return self._graph.apply(
                    self._draw(op, given[::-1] if is_swapped else given, attributes)
                )
        raise Rejected

    def _draw(
        self, op: str, given: Sequence[Tensor], attributes: Attributes, script: Sequence[float] = ()
    ) -> Call:
        dice, start = self._dice, len(self._dice.drawn)
        data = given[1:] if op.startswith(("Select", "Gather")) else given
        if not accepts(op, given[0].dtype, given[0].rank) or len({t.dtype for t in data}) > 1:
            raise Rejected
        dice.script = list(script)
        try:
            call = STEPS[op].draw(self._graph, op, *given)
        finally:
            dice.script = []
        # A transposed convolution's output size depends on its padding.
        if op != "Conv2DBackpropInput" and call.attributes.get("padding") != "EXPLICIT":
            call.attributes |= attributes
        self._recipes[call] = _Recipe(given, dice.drawn[start:], attributes)
        return call

    def _repeat(
        self, earlier: Tensor, given: Sequence[Tensor], op: str | None, *, changes: bool
    ) -> Tensor:
        """Draws the op of `earlier` again. With `changes`, one of its settings is different."""
        first = _call_of(earlier)
        recipe, op = self._recipes[first], op or first.op
        given = given or recipe.given
        for left in reversed(range(_TRIES_FOR_A_TWIN if changes and recipe.dice else 0)):
            script = list(recipe.dice)
            script[self._dice.below(len(script))] = self._dice.fraction()
            with contextlib.suppress(Rejected):
                call = self._draw(op, given, recipe.attributes, script)
                # Converters that merge equal ops overlook an attribute more often than an operand.
                is_wanted = call.attributes != first.attributes or not call.attributes or left < 8
                if is_wanted and _count_differences(first, call, given) == 1:
                    return self._graph.apply(call)
        return self._graph.apply(self._draw(op, given, recipe.attributes, recipe.dice))

    def _named(self, name: str, beside: Tensor) -> Tensor:
        graph, dtype = self._graph, beside.dtype
        match name:
            case "y" | "z":
                return graph.same_shape(self._names["x"])
            case "table":
                return graph.constant(beside.shapes[0], dtype)
            case "c":
                return graph.broadcast_constant(beside)
            case "positive":
                return graph.broadcast_constant(beside, positive)
            case "channel":
                return graph.weights([size or 1 for size in self._channels(beside)], dtype)
            case "scalar":
                return graph.scalar(dtype)
        return graph.exactly(self._dice.pick(_NUMBERS[name]), dtype)

    def _channels(self, beside: Tensor) -> Sequence[int | None]:
        """Returns the size of the last axis. A reduced tensor counts as having that of `x`."""
        return (self._names["x"] if beside.shape[-1:] == [1] else beside).shape[-1:]

    def _number(self, number: float, beside: Tensor, is_changed: bool) -> Tensor:
        if not is_changed:
            return self._graph.exactly(number, beside.dtype)
        others = (number + 1, number - 0.5, number * 1.1 + 0.01, number * 2 + 0.01, -number - 0.01)
        other = self._dice.pick(others)
        if self._dice.chance(0.25) and beside.rank and (size := beside.shape[-1]):
            # A converter may look only at the first value of a constant.
            return self._graph.exactly(np.where(np.arange(size), other, number), beside.dtype)
        return self._graph.exactly(other, beside.dtype)


def _is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or (
        isinstance(node, ast.Name) and node.id.rstrip("2") in _CONSTANTS
    )


def _call_of(tensor: Tensor) -> Call:
    if tensor.call is None:
        raise Rejected
    return tensor.call


def _group_of(op: str) -> str:
    return next((group for group, ops in GROUPS.items() if op in ops and group != "any"), op)


def _count_differences(one: Call, other: Call, given: Sequence[Tensor]) -> int:
    """Counts the attributes and operands in which two calls differ, apart from those in `given`."""
    operands = zip(one.operands, other.operands, strict=True)
    attributes = (value != other.attributes[name] for name, value in one.attributes.items())
    return sum(a != b and b not in given for a, b in operands) + sum(attributes)
