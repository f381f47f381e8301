"""Ops that read, make or change a shape, and those that pass a tensor on."""

import numpy as np

from persistor.suite.cases import ROUNDED, Accuracy, Reference, summed
from persistor.suite.definitions import Definition, Variation, case, chain, define
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    EVERY,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    STRING,
    WIDE_FLOATS,
    Dtypes,
    Edge,
)
from persistor.suite.values import (
    NAN,
    Values,
    among,
    const,
    data,
    fed,
    full_range,
    listed,
    not_finite,
    unknown,
)
from persistor.suite.wiring import Node, Operand


def _passing(ops: str | tuple[str, ...], *others: Variation, dtypes: Dtypes = REAL) -> Definition:
    return define(
        ops,
        case("values", data(2, 3, 4)),
        case("scalar", data()),
        case("empty", data(0, 3)),
        *others,
        moves_data=True,
        dtypes=dtypes,
        reference=lambda x: x,
    )


def _measuring(op: str, reference: Reference, uniform: bool = False) -> Definition:
    return define(
        op,
        case("values", data(2, 3, 5)),
        case("scalar", data(), uniform=True),
        case("empty", data(3, 0, 2)),
        case("rank_6", data(2, 1, 3, 1, 2, 4)),
        case("not_finite", not_finite(3, 4)),
        reference=reference,
        uniform=uniform,
    )


def _among_fed_values(node: Operand, *shape: int) -> Node:
    """Combines the constant `node` with a placeholder, so converters cannot fold `node`."""
    return Node("SelectV2", among(True, True, True, False, edges=())(*shape), node, data(*shape))


def _flattened_by_own_shape(x: Values) -> Node:
    batch = Node("StridedSlice", Node("Shape", x), [0], [1], [1], shrink_axis_mask=1)
    return Node("Reshape", x, Node("Pack", (batch, -1)))


def _broadcast_shape(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.array(np.broadcast_shapes(tuple(left), tuple(right)))


_SHORTENED = {
    "one_value_for_all": [[3, 3, 3], [3, 3, 3]],
    "last_value_repeats": [[0, 5, 2], [2, 2, 2]],
    "no_values_are_zeros": [[0, 0, 0], [0, 0, 0]],
}

OPS = [
    _passing("Identity", dtypes=EVERY),
    _passing(("StopGradient", "Snapshot", "DeepCopy")),
    _passing("PreventGradient", case("message", data(3), message="no gradient")),
    define(
        ("CheckNumerics", "CheckNumericsV2"),
        case("values", data(2, 3), message="checked"),
        case("scalar", data(), message=""),
        reference=lambda x: x,
    ),
    define(
        "EnsureShape",
        case("known", data(2, 3), shape=[2, 3]),
        case("partly_known", data(2, 3), shape=[-1, 3]),
        moves_data=True,
    ),
    define(
        "IdentityN",
        case("two", (data(2, 3), data(4))),
        case("mixed_dtypes", (data(2), data(3, dtype="int32"), data(2, 2, dtype="bool"))),
        case("second_only", (data(2, 3), data(4)), then=lambda y: y.output(1)),
        moves_data=True,
    ),
    define(
        "Placeholder",
        chain("values", Node("Identity", data(2, 3))),
        chain("unknown_sizes", Node("Identity", unknown(data(2, 3), 0, 1))),
        chain("scalar", Node("Identity", data())),
        dtypes=EVERY,
    ),
    define(
        "PlaceholderWithDefault",
        chain(
            "constant_default",
            _among_fed_values(
                Node("PlaceholderWithDefault", const(data(2, 4)), shape=[2, 4]), 2, 4
            ),
        ),
        case("computed_default", data(2, 3), shape=[-1, 3]),
        case("not_finite", not_finite(2, 3), shape=[2, 3]),
        case("full_range", full_range(2, 3), shape=[2, 3], on=("int32", "int64")),
    ),
    define(
        "Const",
        chain("values", _among_fed_values(const(data(3, 4)), 3, 4)),
        chain("scalar", _among_fed_values(const(data()), 3, 4), on=REAL),
        *(
            chain(name, Node("ConcatV2", (listed(values), data(1, 3)), 0), on=REAL)
            for name, values in _SHORTENED.items()
        ),
        chain("empty", Node("ConcatV2", (const(data(0, 3)), data(2, 3)), 0)),
        chain("not_finite", _among_fed_values(const(not_finite(3, 4)), 3, 4), on=FLOATS),
        chain("full_range", _among_fed_values(const(full_range(3, 4)), 3, 4), on=INTEGERS),
        dtypes=EVERY,
    ),
    define(
        "NoOp",
        chain(
            "control_dependency",
            Node("Neg", data(2, 3)).waiting_for(Node("NoOp").waiting_for(Node("Abs", data(4)))),
        ),
        dtypes=FLOAT32,
    ),
    define(
        "Assert",
        chain("holds", Node("Neg", data(2, 3)).waiting_for(Node("Assert", fed(True), (data(2),)))),
        chain(
            "summarize",
            Node(
                "Neg",
                data(2, 3),
            ).waiting_for(Node("Assert", fed(True), (const("wrong", "string"),), summarize=1)),
        ),
        dtypes=FLOAT32,
    ),
    define(
        "Empty",
        case("zeroed", fed([2, 3]), init=True),
        # Uninitialised memory would give the golden different bytes on every run.
        case("not_initialised", fed([2, 3]), then=lambda empty: Node("ZerosLike", empty)),
        uniform=True,
    ),
    _measuring("Shape", lambda x: np.array(x.shape)),
    _measuring("Size", np.size),
    _measuring("Rank", np.ndim),
    _measuring("ZerosLike", np.zeros_like, uniform=True),
    _measuring("OnesLike", np.ones_like, uniform=True),
    define(
        "ShapeN",
        case("three", (data(2, 3), data(4), data(1, 5, 2))),
        case("scalar_and_empty", (data(), data(0, 3))),
    ),
    define(
        "Reshape",
        case("regroup", data(2, 3, 4), [4, 6]),
        case("inferred_first", data(2, 3, 4), [-1, 2, 3]),
        case("inferred_middle", data(2, 3, 4), [3, -1, 2], on=COMMON),
        case("flatten_image", data(2, 3, 4, 5), [2, -1]),
        case("to_image", data(2, 60), [2, 3, 4, 5]),
        case("image_to_image", data(1, 4, 6, 2), [1, 3, 2, 8]),
        case("to_scalar", data(1, 1), []),
        case("from_scalar", data(), [1, 1]),
        case("zero_is_a_size", data(2, 0, 3), [0, 6]),
        case("zero_for_a_size_of_three", data(3, 0), [0, 0]),
        case("empty_inferred", data(0, 4), [-1, 2]),
        case("rank_7", data(6, 8), [2, 1, 3, 2, 1, 2, 2]),
        chain("by_own_shape", _flattened_by_own_shape(unknown(data(2, 3, 4), 0))),
        moves_data=True,
        dtypes=EVERY,
        reference=lambda x, shape: x.reshape(shape),
    ),
    define(
        "ExpandDims",
        case("middle", data(2, 3), 1),
        case("first", data(2, 3), 0),
        case("past_last", data(2, 3), 2),
        case("minus_one", data(2, 3), -1),
        case("minus_two", data(2, 3, 4), -2),
        case("most_negative", data(2, 3), -3),
        case("axis_as_vector", data(2, 3, 4, 2), [3]),
        case("scalar", data(), 0),
        case("empty", data(0, 3), 1),
        moves_data=True,
        dtypes=(*REAL, *STRING),
        reference=lambda x, axis: np.expand_dims(x, axis.item()),
    ),
    define(
        "Squeeze",
        case("one_of_several", data(1, 3, 1, 2, 1), squeeze_dims=[2]),
        case("all", data(1, 3, 1, 2, 1)),
        case("all_by_default", data(1, 3, 1), edge=Edge.DEFAULTS_LEFT_OUT),
        case("negative_axes", data(1, 3, 1, 2, 1), squeeze_dims=[-1, -3]),
        case("unsorted_axes", data(2, 1, 1, 5), squeeze_dims=[2, 1]),
        case("among_other_ones", data(1, 1, 3, 1, 1, 2), squeeze_dims=[1, -2]),
        case("nothing_to_do", data(2, 3)),
        case("to_scalar", data(1, 1)),
        case("empty", data(1, 0, 3)),
        moves_data=True,
        dtypes=(*REAL, *STRING),
        reference=lambda x, squeeze_dims: np.squeeze(x, tuple(squeeze_dims) or None),
    ),
    define(
        "Transpose",
        case("rotation", data(2, 3, 4), [1, 2, 0]),
        case("matrix", data(3, 5), [1, 0]),
        case("equal_sizes", data(3, 3, 3), [2, 0, 1]),
        case("to_channels_first", data(2, 3, 4, 5), [0, 3, 1, 2]),
        case("to_channels_last", data(2, 3, 4, 5), [0, 2, 3, 1]),
        case("identity", data(2, 3, 4), [0, 1, 2]),
        case("negative_axes", data(2, 3, 4), [-1, 0, -2]),
        case("sizes_of_one", data(1, 3, 1, 4), [3, 2, 0, 1]),
        case("rank_6", data(2, 3, 2, 1, 2, 3), [5, 2, 0, 4, 1, 3]),
        case("scalar", data(), []),
        case("empty", data(2, 0, 3), [2, 0, 1]),
        case(
            "pair_that_cancels",
            data(2, 3, 4, 5),
            [0, 3, 1, 2],
            then=lambda y: Node("Transpose", Node("Relu", y), [0, 2, 3, 1]),
        ),
        case(
            "pair_that_does_not_cancel",
            data(2, 3, 4, 5),
            [0, 3, 1, 2],
            then=lambda y: Node("Transpose", y, [0, 3, 1, 2]),
        ),
        case(
            "pair_in_either_order",
            data(3, 3, 3),
            [1, 0, 2],
            then=lambda y: Node("Transpose", y, [0, 2, 1]),
        ),
        case(
            "then_reshape", data(2, 3, 4), [0, 2, 1], then=lambda y: Node("Reshape", y, [2, 3, 4])
        ),
        moves_data=True,
        dtypes=EVERY,
        reference=np.transpose,
    ),
    define(
        "ConjugateTranspose",
        case("rotation", data(2, 3, 4), [1, 2, 0]),
        moves_data=True,
        dtypes=(*COMPLEX, *FLOAT32),
        reference=lambda x, order: np.transpose(x, order).conj(),
    ),
    define(
        "BroadcastTo",
        case("both_ways", data(3, 1), [2, 3, 4]),
        case("scalar", data(), [2, 3], uniform=True),
        case("same_shape", data(2, 3), [2, 3]),
        case("rank_5", data(2, 1, 3, 1), [2, 2, 2, 3, 2]),
        case("empty", data(1, 3), [0, 3], edge=Edge.EMPTY),
        moves_data=True,
        reference=lambda x, shape: np.broadcast_to(x, tuple(shape)),
    ),
    define(
        "BroadcastArgs",
        case("both_ways", fed([3, 1, 5]), fed([4, 1])),
        case("longer_right", fed([1]), fed([2, 3, 4])),
        case("zero_against_one", fed([0, 1, 3]), fed([1, 0, 1]), edge=Edge.ZERO),
        case("large", fed([2**32 + 1, 1]), fed([1, 5]), on=INT64, edge=Edge.LARGE),
        case("scalar_shape", fed([]), fed([2, 3])),
        reference=_broadcast_shape,
    ),
    define(
        "Fill",
        case("matrix", [2, 3], data()),
        case("scalar", [], data()),
        case("empty", [2, 0], data(), edge=Edge.EMPTY),
        case("nan", [3], fed(NAN)),
        case("constant_value", fed([3, 1, 2]), -2.5),
        case("large", [3], full_range(), on=("int32", "int64")),
        uniform=True,
        reference=lambda shape, value: np.full(tuple(shape), value),
    ),
    define(
        "Range",
        case("step_does_not_divide", fed(3), fed(18), fed(4), on=(*FLOATS, "int32", "int64")),
        case("limit_is_left_out", fed(2), fed(11), fed(3), on=COMMON, edge=Edge.THRESHOLD),
        case("downwards", fed(7), fed(-6), fed(-3), on=(*COMMON, "int64"), edge=Edge.MIXED_SIGNS),
        case("constant_start_and_step", 0, fed(5), 1, on=COMMON),
        case("fractional_step", fed(-0.5), fed(1.3), fed(0.25), on=WIDE_FLOATS),
        case(
            "fractional_step_downwards",
            fed(1.1),
            fed(-0.25),
            fed(-0.2),
            on=WIDE_FLOATS,
            accuracy=summed(1),
            edge=Edge.MIXED_SIGNS,
        ),
        case("long", fed(0.0), fed(102.95), fed(0.1), accuracy=Accuracy(4), edge=Edge.LONG),
        case("large", fed(2**53 + 1), fed(2**53 + 9), fed(2), on=INT64, edge=Edge.LARGE),
        case("large", fed(2**30 + 1), fed(2**30 + 9), fed(2), on=INT32, edge=Edge.LARGE),
        case("empty", fed(4), fed(4), fed(1), on=COMMON, edge=Edge.EMPTY),
        accuracy=ROUNDED,
        reference=lambda start, limit, delta: np.arange(start.item(), limit.item(), delta.item()),
    ),
    define(
        "LinSpace",
        case("upwards", fed(-1.5), fed(4.0), 7),
        case("downwards", fed(10.0), fed(-2.0), 4),
        case("one", fed(3.0), fed(8.0), 1),
        case("two", fed(3.0), fed(8.0), 2),
        accuracy=summed(2),
        reference=lambda start, stop, count: np.linspace(start, stop, int(count)),
    ),
    define(
        "InvertPermutation",
        case("cycle", fed([3, 4, 0, 2, 1])),
        case("one", fed([0])),
        case("empty", fed([])),
        reference=np.argsort,
    ),
    define(
        "UnravelIndex",
        case("vector", fed([22, 41, 0, 59]), [3, 4, 5]),
        case("scalar", fed(17), [3, 7]),
        case("large", fed([2**40 + 12345, 7]), [2**21, 2**20 + 1], on=INT64, edge=Edge.LARGE),
        dtypes=("int32", "int64"),
        reference=lambda indices, sizes: np.array(np.unravel_index(indices, sizes)),
    ),
]
