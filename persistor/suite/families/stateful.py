"""Stateful ops: random ops, lookup tables and variables.

No importer has TensorFlow's random generators, so most random cases compare only the shape. A graph
fills its own tables and variables, through a control dependency.
"""

from collections.abc import Callable
from typing import TypedDict

from persistor.suite.cases import EXACT, SHAPE_ONLY, Unordered
from persistor.suite.definitions import Definition, Variation, case, chain, define, extend
from persistor.suite.labels import COMMON, FLOATS, INT64, OF_CASE, Dtypes, Edge
from persistor.suite.values import INF, Written, const, data, fed, positive, small
from persistor.suite.wiring import Attribute, Node, Operand


class _Seeds(TypedDict):
    seed: int
    seed2: int


_SEEDS: _Seeds = {"seed": 7, "seed2": 11}


def _within(low: float, high: float) -> Callable[[Node], Node]:
    """Returns a function that builds `low <= y < high`, to check any random generator's range."""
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
    """Checks the mean and the mean square of 40,000 random values, to within 10 standard errors."""

    def are_near(y: Node) -> Node:
        found = Node("Pack", (Node("Mean", y, 0), Node("Mean", Node("Square", y), 0)))
        return Node("Less", Node("Abs", Node("Sub", found, [mean, mean_square])), 0.07)

    return case("moments", fed([40000]), **_SEEDS, then=are_near, accuracy=EXACT, uniform=True)


def _twice(op: str) -> Definition:
    """Checks that two like ops give different values, so that a converter must not merge them."""
    sizes = fed([1000], "int32")
    first, second = (Node(op, sizes, seed=7, seed2=seed) for seed in (11, 12))
    distance = Node("Mean", Node("Abs", Node("Sub", first, second)), 0)
    return extend(op, chain("two_differ", Node("Greater", distance, 0.1), uniform=True))


_RANDOM_OPS = [
    *map(_twice, ("RandomUniform", "RandomStandardNormal")),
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


_KEYS: dict[str, Written] = {
    "string": ["oak", "Ash", "elm", "fir tree"],
    "int64": [7, -2, 2**40 + 7, 0],
}
_QUERIES: dict[str, Written] = {
    "string": [["elm", "ash", "oak"], ["fir tree", "", "elm"]],
    "int64": [[0, 3, 7], [2**40 + 7, -2, 2**32 + 7]],
}
_VALUE_DTYPES = ("int64", "float32", "int32", "string")


def _table(op: str, filler: str, key: str) -> tuple[Node, Node]:
    table = Node(op, key_dtype=key, use_node_name_sharing=key == "int64")
    return table, Node(filler, table, const(_KEYS[key], key), const(data(4), OF_CASE))


def _found(op: str, filler: str, key: str) -> Node:
    table, filled = _table(op, filler, key)
    finder = "LookupTableFindV2" if op.endswith("V2") else "LookupTableFind"
    return Node(finder, table, fed(_QUERIES[key], key), const(positive(), OF_CASE)).waiting_for(
        filled
    )


def _lookups(ops: str | tuple[str, ...], table: str, filler: str) -> Definition:
    return define(
        ops,
        chain(
            "by_string",
            _found(table, filler, "string"),
            on=_VALUE_DTYPES[:3],
            edge=Edge.OUT_OF_RANGE,
        ),
        chain(
            "by_int64",
            _found(table, filler, "int64"),
            on=_VALUE_DTYPES,
            edge=(Edge.OUT_OF_RANGE, Edge.LARGE),
        ),
        dtypes=_VALUE_DTYPES,
    )


def _size(op: str, table_op: str, filler: str) -> Definition:
    table, filled = _table(table_op, filler, "string")
    size = Node(op, table).waiting_for(filled)
    return define(op, chain("four_keys", Node("AddV2", size, data(3))), dtypes=INT64)


def _inserted_twice() -> Node:
    table, filled = _table("MutableHashTableV2", "LookupTableInsertV2", "int64")
    keys, values = const([3, 7], "int64"), const(data(2), OF_CASE)
    again = Node("LookupTableInsertV2", table, keys, values).waiting_for(filled)
    queries = fed(_QUERIES["int64"], "int64")
    return Node("LookupTableFindV2", table, queries, const(positive(), OF_CASE)).waiting_for(again)


def _assigned(shape: list[int], **attributes: Attribute) -> Node:
    return Node("Assign", Node("VariableV2", shape=shape), small(2, 3), **attributes)


OPS = [
    *_RANDOM_OPS,
    _lookups(
        ("HashTableV2", "LookupTableFindV2", "LookupTableImportV2"),
        "HashTableV2",
        "LookupTableImportV2",
    ),
    _lookups(
        ("HashTable", "LookupTableFind", "LookupTableImport"), "HashTable", "LookupTableImport"
    ),
    _lookups("InitializeTableV2", "HashTableV2", "InitializeTableV2"),
    _lookups("InitializeTable", "HashTable", "InitializeTable"),
    _lookups(
        ("MutableHashTableV2", "LookupTableInsertV2"), "MutableHashTableV2", "LookupTableInsertV2"
    ),
    _lookups(("MutableHashTable", "LookupTableInsert"), "MutableHashTable", "LookupTableInsert"),
    extend(
        "LookupTableInsertV2", chain("keeps_and_replaces", _inserted_twice(), edge=Edge.DUPLICATES)
    ),
    _size("LookupTableSizeV2", "HashTableV2", "LookupTableImportV2"),
    _size("LookupTableSize", "HashTable", "LookupTableImport"),
    define(
        "Assign",
        chain("read_back", Node("Identity", _assigned([2, 3]))),
        chain(
            "another_shape",
            Node("Identity", _assigned([1], validate_shape=False, use_locking=False)),
        ),
        dtypes=COMMON,
    ),
]
