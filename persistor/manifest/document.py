"""YAML text to a tree that keeps lines, and scalars as they were typed.

PyYAML's own loaders read `1e-5` as text and `no` as false, accept duplicate keys, and expand
aliases and recurse without limit. So only its parser is used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

from persistor.errors import ManifestError
from persistor.files import decode_text

MAX_BYTES = 32 * 2**20
MAX_NODES = 2_000_000
MAX_DEPTH = 64

# A long text counts as several, or its aliases could expand to terabytes.
_CHARACTERS_OF_A_NODE = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("int", "float", "bool", "null", "seq", "map")}
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


@dataclass(frozen=True, slots=True)
class Node:
    """A YAML value.

    `content` is a scalar's text, a tuple of nodes, or a dict of (key, value) nodes by key.
    """

    file: str
    line: int
    content: Any
    is_quoted: bool = False
    size: int = 1
    """Nodes at and below this one, with aliases expanded."""
    depth: int = 0
    span: tuple[int, int] = (0, 0)
    """Its characters in the text."""

    def fault(self, message: str) -> ManifestError:
        return ManifestError(f"{self.file}:{self.line}: {message}")

    def is_null(self) -> bool:
        return not self.is_quoted and self.content in ("", "~", "null", "Null", "NULL")


def manifest_text(data: bytes, file: str) -> str:
    if len(data) > MAX_BYTES:
        raise ManifestError(f"{file} is over {MAX_BYTES >> 20} MiB. Split it, or use `matrix`.")
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise ManifestError(
            f"{file}:{line}: the text is neither UTF-8 nor UTF-16 (byte 0x{byte:02x})."
            " Save the file as UTF-8."
        ) from error


def parse_document(text: str, file: str) -> Node:
    text = text.rstrip("\x1a\0")  # What old Windows tools end a file with.
    try:
        events = (e for e in yaml.parse(text, _LOADER) if not isinstance(e, _FRAMING))
        builder = _TreeBuilder(events, file)
        documents = [builder.build(event, 0) for event in events]
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, file) from error
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ManifestError(f"{file}:{line}: {error.reason}. Remove the character.") from error
    documents = [document for document in documents if not document.is_null()]
    if len(documents) > 1:
        raise documents[1].fault("a second YAML document. Remove the `---` before it.")
    return documents[0] if documents else Node(file, 1, "")


_FRAMING = (
    *(yaml.StreamStartEvent, yaml.StreamEndEvent),
    *(yaml.DocumentStartEvent, yaml.DocumentEndEvent),
)


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, file: str) -> ManifestError:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()[: number + 1]
    line = "".join(lines[number:])
    no_break = [at for at, earlier in enumerate(lines, 1) if "\xa0" in earlier.partition("#")[0]]
    if "\t" in line:
        remedy = "Indent with spaces, not tabs."
    elif line.startswith("```"):
        remedy = "Remove the ``` lines, which belong to Markdown."
    elif no_break:
        remedy = f"Line {no_break[-1]} has a no-break space: type plain spaces instead."
    elif "escape" in str(error.problem) or "hexdecimal" in str(error.problem):
        remedy = "Put a path with backslashes in single quotes, or in none."
    else:
        remedy = "Check the indentation, brackets and quotes; text with { * or : may need quotes."
    start = error.context_mark
    began = f" {error.context} from line {start.line + 1}" if start and start.line != number else ""
    return ManifestError(f"{file}:{number + 1}: not valid YAML: {error.problem}{began}. {remedy}")


class _TreeBuilder:
    def __init__(self, events: Iterator[yaml.Event], file: str) -> None:
        self._events = events
        self._file = file
        self._anchors: dict[str, Node] = {}

    def build(self, event: yaml.Event, depth: int) -> Node:
        assert event.start_mark is not None
        span = (event.start_mark.index, _end(event))
        here = Node(self._file, event.start_mark.line + 1, "", span=span)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.fault(
                    f"no anchor &{event.anchor} is complete above this. Put a glob in quotes."
                )
            return replace(self._anchors[event.anchor], span=here.span)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag and event.tag not in _PLAIN_TAGS and event.tag not in _TEXT_TAGS:
            raise here.fault(f"the YAML tag {event.tag} is not allowed. Write plain values.")
        if isinstance(event, yaml.ScalarEvent):
            is_quoted = bool(event.style) or event.tag in _TEXT_TAGS
            size = 1 + len(event.value) // _CHARACTERS_OF_A_NODE
            node = Node(here.file, here.line, event.value, is_quoted, size, span=here.span)
        else:
            node = self._collection(event, here, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: yaml.CollectionStartEvent, here: Node, depth: int) -> Node:
        too_deep = f"nesting is deeper than {MAX_DEPTH} levels. Flatten it."
        if depth >= MAX_DEPTH:
            raise here.fault(too_deep)
        children, size, end = [], 1, here.span[1]
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            children.append(self.build(event, depth + 1))
            size += children[-1].size
            end = max(end, _end(event), children[-1].span[1])
            if size > MAX_NODES:
                raise here.fault(
                    f"this holds over {MAX_NODES:,} values once its aliases are expanded. "
                    "Split the manifest, and put large arrays in .npy files."
                )
        height = 1 + max((child.depth for child in children), default=0)
        if height > MAX_DEPTH:
            raise here.fault(too_deep)
        is_mapping = isinstance(start, yaml.MappingStartEvent)
        content = _pairs(children) if is_mapping else tuple(children)
        span = (here.span[0], _end(event) if start.flow_style else end)
        return Node(here.file, here.line, content, size=size, depth=height, span=span)


def _end(event: yaml.Event) -> int:
    assert event.end_mark is not None  # Only an event that was not parsed has no marks.
    return event.end_mark.index


def _pairs(children: list[Node]) -> dict[str, tuple[Node, Node]]:
    pairs: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.content, str):
            raise key.fault("a key must be text. Put one that starts with { or [ in quotes.")
        if key.content in pairs:
            first = pairs[key.content][0].line
            raise key.fault(f"duplicate key '{key.content}', first on line {first}. Keep one.")
        pairs[key.content] = (key, value)
    if "<<" in pairs:
        merged = pairs.pop("<<")[1]
        for source in merged.content if isinstance(merged.content, tuple) else (merged,):
            if not isinstance(source.content, dict):
                raise source.fault("`<<` takes a mapping, or a list of mappings.")
            pairs |= {key: pair for key, pair in source.content.items() if key not in pairs}
    return pairs
