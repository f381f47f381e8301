"""The cases that every function of two broadcast operands gets."""

from persistor.suite.accuracy import (
    ROUNDED,
    Accuracy,
)
from persistor.suite.definitions import (
    Definition,
    Variation,
    case,
    define,
)
from persistor.suite.dtypes import (
    COMMON,
    INT32,
    INT64,
    REAL,
    WIDE_FLOATS,
    Dtypes,
)
from persistor.suite.edges import Edge
from persistor.suite.references import Reference
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    const,
    crossed,
)

SPECIAL = (NAN, INF, -INF, 0.0, 1.5, -2.0)
NOT_FINITE = case("not_finite", *crossed(SPECIAL, SPECIAL), on=("float32", "float16"))
NEIGHBOURS = (
    case(
        "neighbours",
        *crossed(*[(2**24, 2**24 + 1, 2**31 - 1, 2**31 - 2, -(2**31))] * 2),
        on=INT32,
        edge=Edge.LARGE,
    ),
    case(
        "neighbours",
        *crossed(*[(1, 2**32 + 1, 2**53, 2**53 + 1, -(2**63), 2**63 - 1)] * 2),
        on=INT64,
        edge=Edge.LARGE,
    ),
    case(
        "neighbours",
        *crossed(*[(1.0, 1 + 2**-23, 1 + 2**-50, 0.0, -0.0, 1e-30)] * 2),
        on=WIDE_FLOATS,
        edge=(Edge.THRESHOLD, Edge.ZERO),
    ),
    case("top_bit", *crossed(*[(1, 127, 128, 255)] * 2), on=("uint8",), edge=Edge.LARGE),
    case("top_bit", *crossed(*[(1, 32767, 32768, 65535)] * 2), on=("uint16",), edge=Edge.LARGE),
    case(
        "top_bit",
        *crossed(*[(1, 2**31 - 1, 2**31, 2**32 - 1)] * 2),
        on=("uint32",),
        edge=Edge.LARGE,
    ),
)


def binary(
    ops: str | tuple[str, ...],
    left: Sampler,
    right: Sampler,
    reference: Reference,
    *others: Variation,
    accuracy: Accuracy = ROUNDED,
    dtypes: Dtypes = REAL,
) -> Definition:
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
