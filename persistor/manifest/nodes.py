"""Parses YAML into a tree of nodes, and reads each node as the type that the manifest expects.

Only PyYAML's event parser is used. Its loaders read `1e-5` as text and `no` as false, accept
duplicate keys, and put no limit on aliases or nesting.

No library validates or edits the manifest, because none keeps the errors and edits as they are.
msgspec reports a path such as `$.inputs[...]`, without the key or the line. ruamel.yaml reads the
name `1.10` as 1.1, changes the spacing of the lines that it writes back, and parses much slower.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TypeVar, overload

import yaml

from persistor.errors import ManifestError, did_you_mean
from persistor.manifest.spec import CodeRef, FileRef
from persistor.urls import public_url

T = TypeVar("T")

MAX_NODES = 2_000_000
MAX_DEPTH = 64
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# A long text counts as several nodes. Otherwise, aliases of it could expand to terabytes.
_CHARACTERS_PER_NODE = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("int", "float", "bool", "null", "seq", "map")}
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,80}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_URL = re.compile(r"//\S*[^\s'\".,]")
_TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


@dataclass(frozen=True, slots=True)
class YamlNode:
    """A YAML value with its line number. A scalar stays text until a method converts it.

    A method that finds the wrong type raises a ManifestError. The message names the value by the
    method's argument `what`, or else by its YAML key.
    """

    file: FileRef
    line: int
    content: "str | tuple[YamlNode, ...] | dict[str, YamlNode]"
    key_node: "YamlNode | None" = None
    """The YAML key of this value, or of the list that contains this value."""
    is_quoted: bool = False
    size: int = 1
    """The number of nodes in this subtree, with aliases expanded."""
    depth: int = 0
    span: tuple[int, int] = (0, 0)
    """The start and end offsets of this value in the file's text. The end is exclusive."""

    @property
    def key(self) -> "YamlNode":
        return self.key_node or self

    @property
    def name(self) -> str:
        return str(self.key_node.content) if self.key_node else "the value"

    @property
    def place(self) -> str:
        return f"{self.file.label}:{self.line}"

    def error(self, message: str) -> ManifestError:
        return ManifestError(f"{self.place}: {_without_secrets(message)}")

    def is_null(self) -> bool:
        return not self.is_quoted and self.content in ("", "~", "null", "Null", "NULL")

    def is_flag(self) -> bool:
        return isinstance(self.content, str) and self.content.lower() in TRUTH

    def mapping(self, what: str = "") -> dict[str, "YamlNode"]:
        if not isinstance(self.content, dict):
            raise self._wrong_type("a mapping (`key: value`)", what)
        return self.content

    def items(self) -> tuple["YamlNode", ...]:
        """Returns the items of a list. Any other value counts as a list of one item."""
        return self.content if isinstance(self.content, tuple) else (self,)

    def text(self, what: str = "") -> str:
        if not isinstance(self.content, str) or not self.content:
            hint = " Put text that starts with { or [ in quotes." if self.content else ""
            raise self._wrong_type("text", what, hint)
        what = what or self.name
        if not self.is_quoted and self.content[0] in _TYPOGRAPHIC_QUOTES:
            raise self.error(f"{what} is in typographic quotes: {self.content}. Type plain quotes.")
        if "\0" in self.content:
            raise self.error(f"{what} contains a NUL character. Remove it.")
        return self.content

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def flag(self) -> bool:
        if not self.is_flag():
            raise self._wrong_type("true or false")
        return TRUTH[self.text().lower()]

    def number(self) -> float:
        value = _as_number(self.content.strip()) if isinstance(self.content, str) else None
        if value is None or not math.isfinite(value):
            raise self._wrong_type("a number such as 0.5 or 1e-5")
        return value

    def whole_number(self, least: int = 0) -> int:
        value = _as_number(self.content.strip()) if isinstance(self.content, str) else None
        if value is None or not math.isfinite(value) or value != int(value) or value < least:
            raise self._wrong_type(f"a whole number, {least} or more")
        return int(value)

    def value(self) -> object:
        """Returns a Python value. Numbers, booleans and null follow YAML 1.2; the rest is text."""
        if isinstance(self.content, dict):
            return {key: item.value() for key, item in self.content.items()}
        if isinstance(self.content, tuple):
            return [item.value() for item in self.content]
        if self.is_quoted:
            return self.content
        if self.is_null():
            return None
        if self.content.lower() in ("true", "false"):
            return self.flag()
        number = _as_number(self.content)
        return self.content if number is None else number

    def path(self) -> FileRef:
        """Parses a path with / or backslashes. A relative path starts at the manifest's folder."""
        written = self.text()
        if any(character < " " for character in written):
            raise self.error(
                f"the path {written!r} contains a control character. "
                "Put a path with backslashes in single quotes, or use no quotes."
            )
        typed = PurePosixPath(written.replace("\\", "/"))
        path = Path(os.path.expanduser(typed))  # noqa: PTH111 (it leaves an unknown ~name alone)
        label = typed.name if path.is_absolute() else str(typed)
        return FileRef(self.file.path.parent / path, label)

    def code(self, default_name: str = "") -> CodeRef:
        text = self.text()
        file, _, name = (f"{text}:{default_name}" if text.endswith(".py") else text).rpartition(":")
        if not file or not name.isidentifier():
            raise self.error(f"{self.name} is '{text}'. Write it as file.py:name.")
        return CodeRef(replace(self, content=file).path(), name)

    def _wrong_type(self, expected: str, what: str = "", hint: str = "") -> ManifestError:
        if isinstance(self.content, str):
            found = f"'{_without_secrets(self.content)[:60]}'" if self.content else "empty"
        else:
            found = "a mapping" if isinstance(self.content, dict) else "a list"
        return self.error(f"{what or self.name} must be {expected}, not {found}.{hint}")


def choice(options: Collection[str]) -> Callable[[YamlNode], str]:
    """Returns a function that reads a node as one of the words in `options`."""

    def read(node: YamlNode) -> str:
        if (word := node.text()) not in options:
            hint = did_you_mean(word, options)
            raise node.error(f"{node.name} is '{word}'.{hint} It can be {', '.join(options)}.")
        return word

    return read


class Fields(dict[str, YamlNode]):
    """A YAML mapping in which keys outside `known` are errors. Keys without a value are dropped."""

    def __init__(self, node: YamlNode, what: str, known: Collection[str]) -> None:
        self.node, self._what = node, what
        for key, value in node.mapping(what).items():
            if key not in known:
                hint = did_you_mean(key, known) or f" Known keys: {', '.join(known)}."
                if ":" in key and value.is_null():
                    hint = " Put a space after the colon."
                elif key[:1].isdigit() and value.is_null():
                    hint = " Write a decimal point, not a comma."
                elif "\xa0" in key:
                    hint = " It has a no-break space: type plain spaces instead."
                raise value.key.error(f"unknown key '{key}' in {what}.{hint}")
            if not value.is_null():
                self[key] = value

    @overload
    def read(self, key: str, reader: Callable[[YamlNode], T]) -> T | None: ...
    @overload
    def read(self, key: str, reader: Callable[[YamlNode], T], default: T) -> T: ...
    def read(self, key: str, reader: Callable[[YamlNode], T], default: T | None = None) -> T | None:
        return reader(self[key]) if key in self else default

    def exactly_one(self, keys: Collection[str]) -> str:
        """Returns the one key of `keys` that is present. None or several are an error."""
        if len(given := [key for key in keys if key in self]) != 1:
            raise self.node.error(
                f"{self._what} needs exactly one of {', '.join(keys)}. "
                f"It has {' and '.join(given) or 'none'}."
            )
        return given[0]

    def forbid(self, keys: Collection[str], reason: str) -> None:
        for key in self:
            if key in keys:
                raise self[key].key.error(f"the key `{key}` {reason}. Remove `{key}`.")


def parse_value(text: str, what: str = "the value") -> object:
    """Reads one YAML value that does not come from a manifest, such as a command-line argument."""
    return parse_document(text, what).value()


def parse_document(
    text: str, label: str, path: Path = Path("models.yaml"), key: str = ""
) -> YamlNode:
    """Parses the YAML `text` of `path`. Errors name the file as `label` and the root as `key`."""
    file = FileRef(path.absolute(), label)
    text = text.rstrip("\x1a\0")  # Old Windows tools end a file with these.
    try:
        events = (e for e in yaml.parse(text, _LOADER) if not isinstance(e, _FRAMING))
        builder = _TreeBuilder(events, file)
        documents = [
            builder.build(event, YamlNode(file, 1, key) if key else None, 0) for event in events
        ]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, label) from error
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ManifestError(f"{label}:{line}: {error.reason}. Remove the character.") from error
    documents = [document for document in documents if not document.is_null()]
    if len(documents) > 1:
        raise documents[1].error(
            "a second YAML document starts here. A manifest must be one document, so remove the "
            "`---` line."
        )
    return documents[0] if documents else YamlNode(file, 1, "")


_FRAMING = (
    *(yaml.StreamStartEvent, yaml.StreamEndEvent),
    *(yaml.DocumentStartEvent, yaml.DocumentEndEvent),
)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> ManifestError:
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
        remedy = "Put a path with backslashes in single quotes, or use no quotes."
    else:
        remedy = "Check the indentation, brackets and quotes; text with { * or : may need quotes."
    start = error.context_mark
    began = f" {error.context} from line {start.line + 1}" if start and start.line != number else ""
    return ManifestError(f"{file}:{number + 1}: not valid YAML: {error.problem}{began}. {remedy}")


class _TreeBuilder:
    """Builds nodes from the parser's events, and enforces the limits on size and depth."""

    def __init__(self, events: Iterator[yaml.Event], file: FileRef) -> None:
        self._events, self._file = events, file
        self._anchors: dict[str, YamlNode] = {}

    def build(self, event: yaml.Event, key: YamlNode | None, depth: int) -> YamlNode:
        assert event.start_mark is not None
        line, span = event.start_mark.line + 1, (event.start_mark.index, _end(event))
        here = YamlNode(self._file, line, "", key, span=span)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(
                    f"no anchor &{event.anchor} is defined above this line. "
                    "If this is a glob, put it in quotes."
                )
            return replace(self._anchors[event.anchor], key_node=key, span=span)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag and event.tag not in _PLAIN_TAGS and event.tag not in _TEXT_TAGS:
            raise here.error(f"the YAML tag {event.tag} is not allowed. Write plain values.")
        if isinstance(event, yaml.ScalarEvent):
            is_quoted = bool(event.style) or event.tag in _TEXT_TAGS
            size = 1 + len(event.value) // _CHARACTERS_PER_NODE
            node = YamlNode(self._file, line, event.value, key, is_quoted, size, span=span)
        else:
            node = self._collection(event, here, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: yaml.CollectionStartEvent, here: YamlNode, depth: int) -> YamlNode:
        too_deep = f"the nesting is deeper than {MAX_DEPTH} levels. Flatten it."
        if depth >= MAX_DEPTH:
            raise here.error(too_deep)
        is_mapping = isinstance(start, yaml.MappingStartEvent)
        children: list[YamlNode] = []
        size, end = 1, here.span[1]
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            key = children[-1] if is_mapping and len(children) % 2 else here.key_node
            children.append(self.build(event, key, depth + 1))
            size += children[-1].size
            end = max(end, _end(event), children[-1].span[1])
            if size > MAX_NODES:
                raise here.error(
                    f"this YAML block has over {MAX_NODES:,} values once its aliases are expanded. "
                    "Split the manifest, and put large arrays in .npy files."
                )
        height = 1 + max((child.depth for child in children), default=0)
        if height > MAX_DEPTH:  # Aliases can nest more deeply than the text does.
            raise here.error(too_deep)
        content = _by_key(children[1::2]) if is_mapping else tuple(children)
        span = (here.span[0], _end(event) if start.flow_style else end)
        return YamlNode(here.file, here.line, content, here.key_node, False, size, height, span)


def _end(event: yaml.Event) -> int:
    assert event.end_mark is not None  # Every event that comes from the parser has marks.
    return event.end_mark.index


def _by_key(values: list[YamlNode]) -> dict[str, YamlNode]:
    """Returns a mapping's values by key, including the values that `<<` merges in."""
    mapping: dict[str, YamlNode] = {}
    for value in values:
        if not isinstance(key := value.key.content, str):
            raise value.key.error("a key must be text. Put one that starts with { or [ in quotes.")
        if (first := mapping.setdefault(key, value)) is not value:
            line = first.key.line
            raise value.key.error(f"duplicate key '{key}', first on line {line}. Keep one.")
    for source in mapping.pop("<<").items() if "<<" in mapping else ():
        mapping |= {key: v for key, v in source.mapping("`<<`").items() if key not in mapping}
    return mapping


def _without_secrets(text: str) -> str:
    return _URL.sub(lambda url: public_url(url[0]), text)


def _as_number(text: str) -> float | None:
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else None
