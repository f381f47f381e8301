"""Expands an entry with a `matrix` into one for each combination."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from persistor.errors import did_you_mean
from persistor.manifest.document import MAX_NODES, Node
from persistor.manifest.values import items, pairs

MAX_ENTRIES = 100_000
_SLOT = re.compile(r"\{(\w+)\}")


def count_entries(entry: Node) -> int:
    return math.prod(len(options) for options in _axes(entry).values())


def expand(entry: Node) -> Iterator[tuple[Node, dict[str, Node]]]:
    """Each combination: the entry with every `{key}` filled in, and the values chosen."""
    axes = _axes(entry)
    if not axes:
        yield entry, {}
        return
    rest = {key: pair for key, pair in entry.content.items() if key != "matrix"}
    if count_entries(entry) * sum(value.size for _, value in rest.values()) > 5 * MAX_NODES:
        raise entry.fault(f"this matrix expands to over {5 * MAX_NODES:,} values. Split it.")
    name = rest["name"][1] if "name" in rest else entry
    for slot in _SLOT.findall(name.content) if isinstance(name.content, str) else ():
        if slot not in axes:
            raise name.fault(f"the matrix has no key '{slot}'.{did_you_mean(slot, axes)}")
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        filled = {
            key: (key_node, _fill(value, chosen, as_text=key == "name"))
            for key, (key_node, value) in rest.items()
        }
        yield replace(entry, content=filled), chosen


def _axes(entry: Node) -> dict[str, tuple[Node, ...]]:
    matrix = pairs(entry, "an entry").get("matrix")
    if matrix is None or matrix[1].is_null():
        return {}
    axes = {key: items(options) for key, (_, options) in pairs(matrix[1], "matrix").items()}
    for key, options in axes.items():
        if not options:
            raise matrix[1].fault(f"matrix: '{key}' has no values, so there would be no fixture.")
    return axes


def _fill(node: Node, chosen: Mapping[str, Node], as_text: bool = False) -> Node:
    if isinstance(node.content, tuple):
        return replace(node, content=tuple(_fill(item, chosen) for item in node.content))
    if isinstance(node.content, dict):
        filled = {}
        for key_node, value in node.content.values():
            key = _fill(key_node, chosen, as_text=True)
            if key.content in filled:
                raise key.fault(f"the matrix makes the key '{key.content}' twice. Keep one.")
            filled[key.content] = (key, _fill(value, chosen))
        return replace(node, content=filled)
    if "{" not in node.content:
        return node
    whole = _SLOT.fullmatch(node.content)
    if whole and whole[1] in chosen and not as_text:
        return chosen[whole[1]]
    text = _SLOT.sub(lambda m: _spelling(chosen[m[1]]) if m[1] in chosen else m[0], node.content)
    return replace(node, content=text)


def _spelling(node: Node) -> str:
    if isinstance(node.content, tuple):
        return "x".join(map(_spelling, node.content))
    if isinstance(node.content, dict):
        return "_".join(f"{key}{_spelling(value)}" for key, (_, value) in node.content.items())
    return node.content
