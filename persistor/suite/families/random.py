"""Random ops. No importer shares TensorFlow's generators, so most cases hold only the shape."""

from collections.abc import Callable
from typing import TypedDict

from persistor.suite.accuracy import (
    EXACT,
    SHAPE_ONLY,
)
from persistor.suite.definitions import (
    Definition,
    Variation,
    case,
    define,
)
from persistor.suite.dtypes import (
    FLOATS,
    Dtypes,
)
from persistor.suite.edges import Edge
from persistor.suite.expressions import (
    Node,
    Operand,
)
from persistor.suite.op_case import Unordered
from persistor.suite.values import (
    INF,
    data,
    fed,
    positive,
)


class _Seeds(TypedDict):
    seed: int
    seed2: int


_SEEDS: _Seeds = {"seed": 7, "seed2": 11}


def _within(low: float, high: float) -> Callable[[Node], Node]:
    """Whether each value is in the range, which holds for any generator."""
    return lambda y: Node("LogicalAnd", Node("GreaterEqual", y, low), Node("Less", y, high))


def _random(
    op: str, *operands: Operand, others: tuple[Variation, ...] = (), dtypes: Dtypes = FLOATS
) -> Definition:
    return define(
        op,
        case("shape", fed([2, 3]), *operands, **_SEEDS),
        case("other_seeds", fed([4]), *operands, seed=3, seed2=5),
        case("empty", fed([0, 3]), *operands, **_SEEDS, edge=Edge.EMPTY),
        *others,
        accuracy=SHAPE_ONLY,
        dtypes=dtypes,
    )


def _in_range(low: float, high: float, *operands: Operand) -> Variation:
    return case(
        "in_range",
        fed([200]),
        *operands,
        **_SEEDS,
        then=_within(low, high),
        accuracy=EXACT,
        uniform=True,
    )


def _moments(mean: float, mean_square: float) -> Variation:
    """Whether two moments of 40,000 values are near these. The margin is 10 standard errors."""

    def are_near(y: Node) -> Node:
        found = Node("Pack", (Node("Mean", y, 0), Node("Mean", Node("Square", y), 0)))
        return Node("Less", Node("Abs", Node("Sub", found, [mean, mean_square])), 0.07)

    return case("moments", fed([40000]), **_SEEDS, then=are_near, accuracy=EXACT, uniform=True)


OPS = [
    _random("RandomUniform", others=(_in_range(0.0, 1.0), _moments(1 / 2, 1 / 3))),
    _random("RandomStandardNormal", others=(_moments(0, 1),)),
    _random("TruncatedNormal", others=(_in_range(-2.0, 2.001), _moments(0, 0.774))),
    _random(
        "RandomUniformInt", -3, 4, others=(_in_range(-3, 4, -3, 4),), dtypes=("int32", "int64")
    ),
    _random("RandomGamma", positive(2)),
    define(
        "RandomPoissonV2",
        case("shape", fed([2, 3]), positive(2, dtype="float32"), **_SEEDS),
        case("other_types", fed([4]), positive(2, dtype="float64"), seed=3, seed2=5),
        accuracy=SHAPE_ONLY,
    ),
    define("StatelessRandomUniform", case("shape", fed([2, 3]), fed([7, 11])), accuracy=SHAPE_ONLY),
    define(
        "Multinomial",
        case("shape", data(2, 5), 3, **_SEEDS),
        case(
            "one_class_is_certain",
            fed([[-1e9, 0.0, -1e9], [-INF, -INF, 2.0]]),
            4,
            seed=3,
            seed2=5,
            accuracy=EXACT,
        ),
        accuracy=SHAPE_ONLY,
        dtypes=FLOATS,
    ),
    define(
        "RandomShuffle",
        case("shape", data(5, 2), **_SEEDS),
        case(
            "keeps_rows_whole",
            data(6, 3),
            seed=3,
            seed2=5,
            accuracy=EXACT,
            unordered=Unordered("output", axis=0),
        ),
        accuracy=SHAPE_ONLY,
    ),
]
