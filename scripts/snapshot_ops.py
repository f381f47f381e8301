"""Writes what TensorFlow's registry says of the suite's ops to persistor/suite/registry.json."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorflow.python.framework import kernels

from persistor.graphdef.tensorflow import registered_op, tf
from persistor.suite.catalogue import definitions
from persistor.suite.labels import EVERY
from persistor.suite.wiring import SNAPSHOT, BackEdge, Function, Node, Output


def used_ops() -> list[str]:
    """Returns the suite's ops, and the other ops that their chains contain."""
    found = {"Const", "Placeholder", *definitions()}
    seen: set[int] = set()
    for pairs in definitions().values():
        for _, definition in pairs:
            for variation in filter(None, [definition.first, *definition.others]):
                tail = variation.then(Node("Identity")) if variation.then else ()
                parts = (variation.operands, variation.graph, *variation.attributes.values())
                found.update(_ops_in(parts, seen), _ops_in(tail, set()))
    return sorted(found)


def _ops_in(item: object, seen: set[int]) -> Iterator[str]:
    parts: tuple[object, ...] = ()
    if isinstance(item, Node) and id(item) not in seen:
        seen.add(id(item))
        yield item.op
        parts = (*item.operands, *item.after, *item.attributes.values())
    elif isinstance(item, Output):
        parts = (item.node,)
    elif isinstance(item, BackEdge):
        parts = (item.source,)
    elif isinstance(item, Function):
        parts = item.results
    elif isinstance(item, tuple):
        parts = item
    for part in parts:
        yield from _ops_in(part, seen)


def describe(op: str) -> dict[str, Any]:
    definition = registered_op(op)
    assert definition is not None, f"TensorFlow has no op {op}"
    attributes = definition.attr
    entry = {
        "inputs": " ".join(map(_port, definition.input_arg)),
        "outputs": " ".join(map(_port, definition.output_arg)),
        "attributes": {attribute.name: attribute.type for attribute in attributes},
        "defaults": {a.name: _default(a) for a in attributes if a.HasField("default_value")},
        "kernels": {a.name: " ".join(_dtypes(op, a)) for a in attributes if a.type == "type"},
        "removed_in": definition.deprecation.version,
    }
    return {key: value for key, value in entry.items() if value}


def _port(argument: Any) -> str:
    dtype = argument.type_attr or argument.type_list_attr or tf.as_dtype(argument.type).name
    return ":".join(filter(None, [argument.name, dtype, argument.number_attr]))


def _default(attribute: Any) -> Any:
    value = attribute.default_value
    match attribute.type:
        case "type":
            return tf.as_dtype(value.type).name
        case "string":
            return value.s.decode()
        case "float":
            return float(str(np.float32(value.f)))
        case "shape":
            return None if value.shape.unknown_rank else [size.size for size in value.shape.dim]
        case "int" | "bool":
            return getattr(value, value.WhichOneof("value"))
    return [*value.list.i, *value.list.f, *(item.decode() for item in value.list.s)]


def _dtypes(op: str, attribute: Any) -> list[str]:
    allowed = _names(attribute.allowed_values) or set(EVERY)
    registered: set[str] = set()
    for kernel in kernels.get_registered_kernels_for_op(op).kernel:  # type: ignore[no-untyped-call]
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label:
            limits = [limit for limit in kernel.constraint if limit.name == attribute.name]
            registered |= _names(limits[0].allowed_values) if limits else allowed
    return [dtype for dtype in EVERY if dtype in allowed & registered]


def _names(values: Any) -> set[str]:
    return {tf.as_dtype(dtype).name for dtype in values.list.type}


def main() -> None:
    lines = [f'"{op}":{json.dumps(describe(op), separators=(",", ":"))}' for op in used_ops()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
