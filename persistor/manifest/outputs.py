"""Reads lists of outputs and their tolerances, of an entry or of a target."""

from persistor.compare.comparison import comparison, comparison_names
from persistor.compare.tolerance import (
    BOUNDS,
    COMMON_KEYS,
    NO_OVERRIDE,
    Tolerance,
    ToleranceOverride,
    owners_hint,
)
from persistor.errors import UsageError
from persistor.manifest import values
from persistor.manifest.document import Node
from persistor.manifest.values import Fields, choice, items, number, pairs, text
from persistor.tensors import plain_name


def read_tolerance(node: Node, what: str, base: Tolerance) -> ToleranceOverride:
    if node.is_null():
        return NO_OVERRIDE
    named = pairs(node, what).get("compare")
    kind = read_comparison(named[1], "compare") if named and not named[1].is_null() else None
    own_keys = comparison(kind or base.compare).options
    for key, (key_node, _) in pairs(node, what).items():
        if key not in own_keys and (hint := owners_hint(key)):
            raise key_node.fault(f"`{key}` does not go with compare: {kind or base.compare}.{hint}")
    fields = Fields(node, what, (*COMMON_KEYS, *own_keys))
    keys = {key: fields.get(key, number) for key in BOUNDS}
    options = {key: values.plain_value(fields[key]) for key in own_keys if key in fields}
    for key, value in options.items():
        try:
            ToleranceOverride.of({"compare": kind, key: value}, base)
        except UsageError as error:
            raise fields[key].fault(str(error)) from error
    try:
        override = ToleranceOverride.of({**keys, "compare": kind, **options}, base)
        override.over(base)
    except UsageError as error:
        raise node.fault(str(error)) from error
    return override


def read_comparison(node: Node, what: str) -> str:
    return choice(comparison_names())(node, what)


def output_pairs(node: Node, what: str) -> dict[str, tuple[Node, Node]]:
    found: list[tuple[Node, Node]] = []
    for item in items(node):
        if isinstance(item.content, dict):
            found += item.content.values()
        else:
            text(item, "an output")
            found.append((item, Node(item.file, item.line, "")))
    if not found:
        raise node.fault(f"{what} is empty. Name some, or leave it out for the model's own.")
    refuse_repeats([key for key, _ in found])
    return {key.content: (key, value) for key, value in found}


def refuse_repeats(names: list[Node]) -> None:
    seen: dict[str, Node] = {}
    for name in names:
        first = seen.setdefault(plain_name(name.content), name)
        if first is not name:
            raise name.fault(f"'{name.content}' is already listed on line {first.line}. Keep one.")
