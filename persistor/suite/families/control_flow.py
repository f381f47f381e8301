"""Branches, loops and calls: ops such as If and While, and TensorFlow 1's Switch and Merge."""

from dataclasses import replace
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
from persistor.suite.values import NAN, Values, const, data, fed, small, unit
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


def _inner_loop(op: str, name: str, steps: Operand, a: Operand, b: Operand) -> Node:
    following = (Node("AddV2", _count, 1), *_passed(_limit, _b), Node("Sub", _a, _b))
    state = (const(0, "int32"), steps, a, b)
    return Node(op, state, cond=_BELOW_LIMIT, body=Function(name, _STATE, following))


def _branches_among_ops(op: str) -> list[Variation]:
    x, y = small(3, 3), small(3, 3)
    is_larger = Node("Greater", Node("Max", x, [0, 1]), Node("Min", y, [0, 1]))
    moved, flag = Node("Transpose", x, [1, 0]), fed(True, "bool")
    moved_back = Function("moved_back", (_a, _b), (Node("Sub", Node("Transpose", _a, [1, 0]), _b),))
    steps = _inner_loop("StatelessWhile", "step", const(3, "int32"), _a, _b)
    looping = Function("looping", (_a, _b), (steps.output(3),))
    return [
        case("computed_condition", is_larger, (x, y), **_ARITHMETIC),
        case("same_tensor_twice", flag, (x, x), then_branch=moved_back, else_branch=_PRODUCT),
        case(
            "after_transpose",
            flag,
            (moved, y),
            then_branch=moved_back,
            else_branch=_PRODUCT,
            then=lambda result: (result, Node("Transpose", moved, [1, 0])),
        ),
        case("holds_a_loop", flag, (x, y), then_branch=looping, else_branch=_PRODUCT),
        chain(
            "beside_one_with_swapped_branches",
            Node(op, flag, (x, y), **_ARITHMETIC),
            Node(op, flag, (x, y), then_branch=_PRODUCT, else_branch=_DIFFERENCE),
            edge=Edge.LIKE_OPS,
        ),
    ]


def _loops_among_ops(op: str) -> list[Variation]:
    x, y, steps = small(3, 3), small(3, 3), fed(3, "int32")
    first, inner = _inner_loop(op, "step", steps, x, y), _inner_loop(op, "step", _count, _a, _b)
    layer = Node("Tanh", Node("BiasAdd", Node("MatMul", _a, const(unit(3, 3))), const(small(3))))
    moved, counted = Node("Transpose", _a, [1, 0]), Node("Cast", _count, DstT="float32")
    return [
        _loop("nested", 4, inner.output(3), _a),
        _loop("same_tensor_twice", 3, Node("Sub", _b, moved), Node("Neg", _a), (x, x)),
        _loop("constant_start", 3, Node("Sub", _a, _b), _b, (const(x), y)),
        _loop("dense_layer", 3, Node("AddV2", layer, _b), _b, (x, y)),
        _loop("reads_its_counter", 3, Node("AddV2", moved, counted), moved, (x, y)),
        chain("two_in_a_row", _inner_loop(op, "again", steps, first.output(3), x).output(3)),
        chain(
            "two_with_one_body",
            first.output(3),
            _inner_loop(op, "step", fed(2, "int32"), x, y).output(3),
            edge=Edge.LIKE_OPS,
        ),
    ]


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


def _with_index(condition: bool) -> Node:
    """Builds a Switch and a Merge by hand, since `tf.cond` never returns the Merge's index."""
    switch = Node("Switch", data(2, 3), fed(condition))
    return Node("Merge", (Node("Neg", switch.output(0)), Node("Abs", switch.output(1))))


def _cond(condition: bool, if_false: tuple[str, Values], if_true: tuple[str, Values]) -> Node:
    """Builds a TensorFlow 1 `tf.cond`. A branch is an op, or "" for none, and its operand."""
    flag = Node("Identity", replace(fed(condition, "bool"), name="pred")).named("cond/pred_id")

    def branch(side: int, op: str, x: Values) -> Operand:
        if not op:
            return Node("Switch", x, flag).named(f"cond/Switch_{2 - side}").output(side)
        switch = Node("Switch", x, flag).named(f"cond/{op}/Switch")
        return Node(op, switch.output(side)).named(f"cond/{op}")

    merge = Node("Merge", (branch(0, *if_false), branch(1, *if_true)))
    return Node("Identity", merge.named("cond/Merge"))


def _chosen(condition: bool) -> Node:
    return _cond(condition, ("", data(2, 3)), ("", data(2, 3)))


def _logarithm_not_taken() -> Node:
    x = data(2, 3)
    return _cond(False, ("Neg", x), ("Log", x))


def _third_of_three() -> Node:
    outer = Node("Switch", data(2, 3), fed(True))
    inner = Node("Switch", outer.output(1), fed(True))
    return Node(
        "Merge", (outer.output(0), Node("Abs", inner.output(0)), Node("Neg", inner.output(1)))
    )


def _frame(
    steps: int, x: Operand, *, subtracts: bool = True, scope: str = "while", **attributes: Attribute
) -> tuple[Node, ...]:
    """Builds a TensorFlow 1 `tf.while_loop`, whose body keeps `x` or computes `y - (x + x)`.

    The nodes have the names that TensorFlow gives them, since importers find a loop by its scope.
    """

    def scoped(name: str, op: str, *operands: Operand, **others: Attribute) -> Node:
        return Node(op, *operands, **others).named(f"{scope}/{name}")

    def entered(name: str, operand: Operand, is_constant: bool = True) -> Node:
        frame: Attributes = {"frame_name": f"{scope}/while_context", "is_constant": is_constant}
        return scoped(name, "Enter", operand, **frame, **attributes)

    def for_both(op: str, count: tuple[Operand, ...], value: tuple[Operand, ...]) -> list[Node]:
        return [scoped(op, op, *count), scoped(f"{op}_1", op, *value)]

    back_edges = BackEdge(), BackEdge()
    starts = entered("Enter", const(0, "int32"), False), entered("Enter_1", x, False)
    merges = for_both("Merge", ((starts[0], back_edges[0]),), ((starts[1], back_edges[1]),))
    is_below = scoped("Less", "Less", merges[0], entered("Less/Enter", fed(steps, "int32")))
    goes_on = scoped("LoopCond", "LoopCond", is_below)
    switches = for_both("Switch", (merges[0], goes_on), (merges[1], goes_on))
    count, value = for_both("Identity", *((switch.output(1),) for switch in switches))
    next_count = scoped("add", "AddV2", count, entered("add/Enter", const(1, "int32")))
    next_value = scoped("Identity_2", "Identity", value)
    if subtracts:
        doubled = scoped("add_1", "AddV2", value, value)
        next_value = scoped("sub", "Sub", entered("sub/Enter", small(2, 3)), doubled)
    back_edges[0].source, back_edges[1].source = for_both(
        "NextIteration", (next_count,), (next_value,)
    )
    return _passed(*reversed(for_both("Exit", (switches[0],), (switches[1],))))


_FRAMES = (
    chain("three_steps", *_frame(3, small(2, 3)), on=COMMON),
    chain("never_runs", *_frame(0, small(2, 3)), edge=Edge.ZERO),
    chain(
        "one_step_at_a_time", *_frame(2, small(2, 3), scope="outer/while", parallel_iterations=1)
    ),
)
_TWO_FRAMES = chain("two_in_a_row", *_frame(3, _frame(2, small(2, 3))[0], scope="while_1"))
_CARRIED = chain("carried", *_frame(2, data(2, 3), subtracts=False))

OPS = [
    _branch("If"),
    _branch("StatelessIf"),
    _while("While"),
    _while("StatelessWhile"),
    *(extend(op, *_branches_among_ops(op), accuracy=summed(8)) for op in ("If", "StatelessIf")),
    *(extend(op, *_loops_among_ops(op), accuracy=summed(8)) for op in ("While", "StatelessWhile")),
    *(
        extend(
            op,
            chain(
                "called_twice",
                Node(op, (small(2, 3), Node(op, (small(2, 3), small(3)), f=_PRODUCT)), f=_PRODUCT),
            ),
            accuracy=ROUNDED,
        )
        for op in ("PartitionedCall", "StatefulPartitionedCall")
    ),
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
        chain("true", _chosen(True)),
        chain("false", _chosen(False), on=COMMON),
        chain("true_with_index", _with_index(True)),
        chain("false_with_index", _with_index(False)),
        chain("nan_not_taken", _logarithm_not_taken(), edge=Edge.NAN),
    ),
    extend("Merge", chain("three_inputs", _third_of_three())),
    define(("Enter", "Exit", "NextIteration"), _CARRIED, *_FRAMES, accuracy=summed(8)),
    define("LoopCond", *_FRAMES, _TWO_FRAMES, accuracy=summed(8), dtypes=COMMON),
]
