"""Expands an entry with a `matrix` into one for each combination."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from persistor.errors import did_you_mean
from persistor.manifest.document import MAX_NODES, Node
from persistor.manifest.values import items, pairs, plain_value

MAX_ENTRIES = 100_000
_EXCLUDE = "exclude"
_SLOT = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class _Matrix:
    axes: Mapping[str, tuple[Node, ...]]
    exclusions: Sequence[Node] = ()
    """Mappings. A combination is left out if it has a value that one lists for each of its keys."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def combinations(self) -> Iterator[dict[str, Node]]:
        rules = [self._rule(exclusion) for exclusion in self.exclusions]
        keys = list(self.axes)
        for places in itertools.product(*(range(len(self.axes[key])) for key in keys)):
            at = dict(zip(keys, places, strict=True))
            if not any(all(at[key] in rule[key] for key in rule) for rule in rules):
                yield {key: self.axes[key][place] for key, place in at.items()}

    def _rule(self, exclusion: Node) -> dict[str, set[int]]:
        """The places on each axis that it names."""
        rule = {}
        for key, (key_node, value) in pairs(exclusion, "an item of exclude").items():
            if key not in self.axes:
                raise key_node.fault(
                    f"the matrix has no key '{key}'.{did_you_mean(key, self.axes)}"
                )
            options = [plain_value(option) for option in self.axes[key]]
            named = [value] if plain_value(value) in options else items(value)
            for item in named:
                if plain_value(item) not in options:
                    spelt, known = _spelling(item), map(_spelling, self.axes[key])
                    hint = did_you_mean(spelt, known) or " Remove it."
                    raise item.fault(f"exclude: '{key}' is never '{spelt}'.{hint}")
            wanted = [plain_value(item) for item in named]
            rule[key] = {place for place, option in enumerate(options) if option in wanted}
        return rule


def count_entries(entry: Node) -> int:
    """A matrix that is over the limit counts whole, so that it is refused without being walked."""
    matrix = _read_matrix(entry)
    if not matrix.exclusions or matrix.size > MAX_ENTRIES:
        return matrix.size
    return sum(1 for _ in matrix.combinations())


def expand(entry: Node) -> Iterator[tuple[Node, dict[str, Node]]]:
    """Each combination: the entry with every `{key}` filled in, and the values chosen."""
    matrix = _read_matrix(entry)
    if not (axes := matrix.axes):
        yield entry, {}
        return
    if not count_entries(entry):
        raise matrix.exclusions[0].fault("exclude leaves no combination. Exclude fewer.")
    rest = {key: pair for key, pair in entry.content.items() if key != "matrix"}
    if count_entries(entry) * sum(value.size for _, value in rest.values()) > 5 * MAX_NODES:
        raise entry.fault(f"this matrix expands to over {5 * MAX_NODES:,} values. Split it.")
    name = rest["name"][1] if "name" in rest else entry
    for slot in _SLOT.findall(name.content) if isinstance(name.content, str) else ():
        if slot not in axes:
            raise name.fault(f"the matrix has no key '{slot}'.{did_you_mean(slot, axes)}")
    for chosen in matrix.combinations():
        filled = {
            key: (key_node, _fill(value, chosen, as_text=key == "name"))
            for key, (key_node, value) in rest.items()
        }
        yield replace(entry, content=filled), chosen


def _read_matrix(entry: Node) -> _Matrix:
    matrix = pairs(entry, "an entry").get("matrix")
    if matrix is None or matrix[1].is_null():
        return _Matrix({})
    axes = {key: items(options) for key, (_, options) in pairs(matrix[1], "matrix").items()}
    exclusions = axes.pop(_EXCLUDE) if _EXCLUDE in axes and not _is_an_axis(axes, entry) else ()
    for key, options in axes.items():
        if not options:
            raise matrix[1].fault(f"matrix: '{key}' has no values, so there would be no fixture.")
    return _Matrix(axes, exclusions)


def _is_an_axis(axes: Mapping[str, tuple[Node, ...]], entry: Node) -> bool:
    """Whether `exclude` is a key like any other, as it was to the first release."""
    mappings = [node.content for node in axes[_EXCLUDE] if isinstance(node.content, dict)]
    names_an_axis = any(key in axes for mapping in mappings for key in mapping)
    is_an_argument = "builder" in entry.content and bool(axes[_EXCLUDE]) and not names_an_axis
    return is_an_argument or f"{{{_EXCLUDE}}}" in _spelling(entry)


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
