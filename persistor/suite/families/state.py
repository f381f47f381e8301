"""Lookup tables and variables, which each graph fills for itself through a control dependency."""

from persistor.suite.definitions import (
    Definition,
    chain,
    define,
    extend,
)
from persistor.suite.dtypes import (
    COMMON,
    INT64,
    OF_CASE,
)
from persistor.suite.edges import Edge
from persistor.suite.expressions import (
    Attribute,
    Node,
)
from persistor.suite.values import (
    Written,
    const,
    data,
    fed,
    positive,
    small,
)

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
