"""Branches, loops and calls: ops such as If and While, and TensorFlow 1's Switch and Merge."""

from collections.abc import Callable
from typing import TypedDict, Unpack

from persistor.suite.cases import ROUNDED, summed
from persistor.suite.definitions import (
    CaseOptions,
    Definition,
    Variation,
    case,
    chain,
    define,
    extend,
)
from persistor.suite.labels import COMMON, INT32, INT64, SIGNED, WIDE_FLOATS, Edge
from persistor.suite.values import NAN, Values, const, data, fed, small
from persistor.suite.wiring import (
    Argument,
    Attribute,
    Attributes,
    BackEdge,
    Function,
    Node,
    Operand,
)

_a, _b = Argument("a"), Argument("b")
_count, _limit = Argument("count", "int32"), Argument("limit", "int32")
_flag = Argument("flag", "bool")


def _passed(*operands: Operand) -> tuple[Node, ...]:
    return tuple(Node("Identity", operand) for operand in operands)


_IN_ORDER = Function("in_order", (_a, _b), _passed(_a, _b))
_SWAPPED = Function("swapped", (_a, _b), _passed(_b, _a))
_DIFFERENCE = Function("difference", (_a, _b), (Node("Sub", _a, _b),))
_PRODUCT = Function("product", (_a, _b), (Node("Mul", _a, _b),))
_LOGARITHM = Function("logarithm", (_a, _b), (Node("Log", _a),))
_JOINED = Function("joined", (_a, _b), (Node("ConcatV2", (_a, _b), 0),))


class _Branches(TypedDict):
    then_branch: Function
    else_branch: Function


_ARITHMETIC: _Branches = {"then_branch": _DIFFERENCE, "else_branch": _PRODUCT}

_STATE = (_count, _limit, _a, _b)
_BELOW_LIMIT = Function("below_limit", _STATE, (Node("Less", _count, _limit),))
_A_BELOW_B = Function("a_below_b", (_a, _b), (Node("Less", _a, _b),))
_DOUBLED = Function("doubled", (_a, _b), (Node("AddV2", _a, _a), *_passed(_b)))


class _LoopOptions(CaseOptions, total=False):
    output_shapes: list[list[int]]
    parallel_iterations: int


def _loop(
    name: str,
    steps: int,
    next_a: Operand,
    next_b: Operand,
    start: tuple[Values, Values] | None = None,
    **options: Unpack[_LoopOptions],
) -> Variation:
    body = Function(name, _STATE, (Node("AddV2", _count, 1), *_passed(_limit, next_a, next_b)))
    state = (const(0, "int32"), fed(steps, "int32"), *(start or (small(2, 3), small(2, 3))))
    return case(name, state, cond=_BELOW_LIMIT, body=body, **options)


def _branch(op: str) -> Definition:
    inner = Function("nested", (_flag, _a, _b), (Node(op, _flag, (_a, _b), **_ARITHMETIC),))
    first = Function("first", (_flag, _a, _b), _passed(_a))
    pair = (small(2, 3), small(2, 3))
    return define(
        op,
        case(
            "else",
            fed(False, "bool"),
            (data(2, 3), data(2, 3)),
            then_branch=_IN_ORDER,
            else_branch=_SWAPPED,
        ),
        case(
            "then_arithmetic",
            fed(True, "bool"),
            pair,
            **_ARITHMETIC,
            on=COMMON,
            output_shapes=[[2, 3]],
        ),
        case("else_arithmetic", fed(False, "bool"), pair, **_ARITHMETIC, on=COMMON),
        case("constant_condition", const(False, "bool"), pair, **_ARITHMETIC),
        case("integer_condition", fed(-2, "int32"), pair, **_ARITHMETIC),
        case(
            "nan_not_taken",
            fed(False, "bool"),
            pair,
            then_branch=_LOGARITHM,
            else_branch=_PRODUCT,
            edge=Edge.NAN,
        ),
        case(
            "branches_differ_in_shape",
            fed(True, "bool"),
            pair,
            then_branch=_JOINED,
            else_branch=_PRODUCT,
            output_shapes=[[-1, 3]],
        ),
        case(
            "nested",
            fed(True, "bool"),
            (fed(False, "bool"), *pair),
            then_branch=inner,
            else_branch=first,
        ),
        moves_data=True,
        accuracy=ROUNDED,
    )


def _while(op: str) -> Definition:
    is_even = Node("Equal", Node("FloorMod", _count, 2), 0)
    return define(
        op,
        _loop("swaps", 3, _b, _a, (data(2, 3), data(2, 3))),
        _loop(
            "recurrence",
            5,
            _b,
            Node("Sub", _a, _b),
            on=COMMON,
            output_shapes=[[], [], [2, 3], [2, 3]],
        ),
        _loop("never_runs", 0, _b, Node("Sub", _a, _b), edge=Edge.ZERO),
        _loop("runs_once", 1, _b, Node("Sub", _a, _b), parallel_iterations=1),
        _loop("many_steps", 1100, Node("AddV2", _a, _b), _b, on=INT32, edge=Edge.LONG),
        _loop(
            "grows",
            3,
            Node("ConcatV2", (_a, _b), 0),
            Node("Neg", _b),
            output_shapes=[[], [], [-1, 3], [2, 3]],
        ),
        _loop("holds_a_branch", 3, Node("StatelessIf", is_even, (_a, _b), **_ARITHMETIC), _b),
        case(
            "until_a_value_is_reached",
            (fed(3), fed(100)),
            cond=_A_BELOW_B,
            body=_DOUBLED,
            on=COMMON,
        ),
        _loop("one_result_used", 3, _b, Node("Sub", _a, _b), then=lambda y: y.output(3)),
        moves_data=True,
        accuracy=summed(8),
    )


def _switched(
    condition: bool, x: Values, if_false: str = "Identity", if_true: str = "Identity"
) -> Node:
    switch = Node("Switch", x, fed(condition))
    return Node("Merge", (Node(if_false, switch.output(0)), Node(if_true, switch.output(1))))


def _chosen(condition: bool) -> Node:
    flag = fed(condition)
    sides = (Node("Switch", data(2, 3), flag).output(side) for side in (0, 1))
    return Node("Merge", tuple(sides))


def _third_of_three() -> Node:
    outer = Node("Switch", data(2, 3), fed(True))
    inner = Node("Switch", outer.output(1), fed(True))
    return Node(
        "Merge", (outer.output(0), Node("Abs", inner.output(0)), Node("Neg", inner.output(1)))
    )


def _frame(
    steps: int, x: Values, step: Callable[[Operand, Operand], Node], **attributes: Attribute
) -> tuple[Node, Node]:
    """Builds a TensorFlow 1 `tf.while_loop`, whose body is `step(value, loop constant)`."""

    def entered(operand: Operand, is_constant: bool = False) -> Node:
        named: Attributes = {"frame_name": "loop"} | attributes
        return Node("Enter", operand, is_constant=is_constant, **named)

    back_edges = BackEdge(), BackEdge()
    starts = entered(const(0, "int32")), entered(x)
    merges = [Node("Merge", pair) for pair in zip(starts, back_edges, strict=True)]
    goes_on = Node("LoopCond", Node("Less", merges[0], entered(fed(steps, "int32"), True)))
    count, value = (Node("Switch", merge, goes_on) for merge in merges)
    inside = _passed(count.output(1), value.output(1))
    next_count = Node("AddV2", inside[0], entered(const(1, "int32"), True))
    back_edges[0].source = Node("NextIteration", next_count)
    back_edges[1].source = Node("NextIteration", step(inside[1], entered(small(*x.shape), True)))
    return Node("Exit", value.output(0)), Node("Exit", count.output(0))


def _subtracted_from(value: Operand, constant: Operand) -> Node:
    return Node("Sub", constant, Node("AddV2", value, value))


_FRAMES = (
    chain("three_steps", *_frame(3, small(2, 3), _subtracted_from), on=COMMON),
    chain("never_runs", *_frame(0, small(2, 3), _subtracted_from), edge=Edge.ZERO),
    chain(
        "one_step_at_a_time",
        *_frame(2, small(2, 3), _subtracted_from, parallel_iterations=1, frame_name="outer/loop"),
    ),
)
_CARRIED = chain("carried", *_frame(2, data(2, 3), lambda value, _: Node("Identity", value)))

OPS = [
    _branch("If"),
    _branch("StatelessIf"),
    _while("While"),
    _while("StatelessWhile"),
    define(
        ("PartitionedCall", "StatefulPartitionedCall"),
        case("two_results", (data(2, 3), data(4)), f=_SWAPPED, on=COMMON),
        case("arithmetic", (small(2, 3), small(3)), f=_DIFFERENCE),
        moves_data=True,
        accuracy=ROUNDED,
    ),
    define(
        "ToBool",
        case("scalar", fed(2)),
        case("zero", fed(0.0), edge=Edge.ZERO),
        case("nan", fed(NAN)),
        case("tiny", fed(1e-30), edge=Edge.TINY),
        case("tiny", fed(1e-300), on=("float64",), edge=Edge.TINY),
        case("high_bits", fed(2**32), on=INT64, edge=Edge.LARGE),
        case("vector_of_zeros", fed([0.0, 0.0])),
        case("empty", data(0, 2)),
        dtypes=(*WIDE_FLOATS, *SIGNED, "uint8", "bool"),
    ),
    define(
        ("Switch", "Merge"),
        chain("true", _chosen(True).output(0)),
        chain("false", _chosen(False).output(0), on=COMMON),
        chain("true_with_index", _switched(True, data(2, 3), "Neg", "Abs")),
        chain("false_with_index", _switched(False, data(2, 3), "Neg", "Abs")),
        chain("nan_not_taken", _switched(False, data(2, 3), "Neg", "Log").output(0), edge=Edge.NAN),
    ),
    extend("Merge", chain("three_inputs", _third_of_three())),
    define(("Enter", "Exit", "NextIteration"), _CARRIED, *_FRAMES, accuracy=summed(8)),
    define("LoopCond", *_FRAMES, accuracy=summed(8), dtypes=COMMON),
]
