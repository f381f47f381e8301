"""Reads a node as the kind of value that its place in the manifest calls for."""

import math
import os
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import TypeVar

from persistor.errors import did_you_mean
from persistor.manifest.document import Node
from persistor.manifest.recipe import CodeRef, FileRef

T = TypeVar("T")

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,80}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


class Fields:
    """A mapping with a fixed set of keys. A key with no value counts as left out."""

    def __init__(self, node: Node, what: str, known: Collection[str]) -> None:
        self.node = node
        self._pairs = pairs(node, what)
        for key, (key_node, value) in self._pairs.items():
            if key not in known:
                hint = did_you_mean(key, known) or f" Known keys: {', '.join(known)}."
                if ":" in key and value.is_null():
                    hint = " Put a space after the colon."
                elif key[:1].isdigit() and value.is_null():
                    hint = " Write a decimal point, not a comma."
                elif "\xa0" in key:
                    hint = " It has a no-break space: type plain spaces instead."
                raise key_node.fault(f"unknown key '{key}' in {what}.{hint}")

    def __contains__(self, key: str) -> bool:
        return key in self._pairs and not self[key].is_null()

    def __getitem__(self, key: str) -> Node:
        return self._pairs[key][1]

    def get(self, key: str, read: Callable[[Node, str], T]) -> T | None:
        return read(self[key], key) if key in self else None

    def one_of(self, keys: Collection[str], what: str) -> str:
        given = [key for key in keys if key in self]
        if len(given) != 1:
            found = f"It has {' and '.join(given)}." if given else "It has none."
            raise self.node.fault(f"{what} needs exactly one of {', '.join(keys)}. {found}")
        return given[0]

    def refuse(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if key in self:
                raise self._pairs[key][0].fault(f"`{key}` {reason}. Remove it.")


def pairs(node: Node, what: str) -> dict[str, tuple[Node, Node]]:
    if not isinstance(node.content, dict):
        raise node.fault(f"{what} must be a mapping (`key: value`), not {_kind(node)}.")
    return node.content


def items(node: Node) -> tuple[Node, ...]:
    """A list's items. Anything else stands for a list of one."""
    return node.content if isinstance(node.content, tuple) else (node,)


def text(node: Node, what: str) -> str:
    if not isinstance(node.content, str) or not node.content:
        hint = " Put text that starts with { or [ in quotes." if node.content else ""
        raise node.fault(f"{what} must be text, not {_kind(node)}.{hint}")
    if not node.is_quoted and node.content[0] in _TYPOGRAPHIC_QUOTES:
        raise node.fault(f"{what} is in typographic quotes: {node.content}. Type plain ones.")
    if "\0" in node.content:
        raise node.fault(f"{what} holds a NUL character. Remove it.")
    return node.content


def texts(node: Node, what: str) -> tuple[str, ...]:
    return tuple(text(item, what) for item in items(node))


def choice(options: Collection[str]) -> Callable[[Node, str], str]:
    def read(node: Node, what: str) -> str:
        word = text(node, what)
        if word not in options:
            hint = did_you_mean(word, options)
            raise node.fault(f"{what} is '{word}'.{hint} It can be {', '.join(options)}.")
        return word

    return read


def flag(node: Node, what: str) -> bool:
    if not isinstance(node.content, str) or node.content.lower() not in TRUTH:
        raise node.fault(f"{what} must be true or false, not {_kind(node)}.")
    return TRUTH[node.content.lower()]


def number(node: Node, what: str) -> float:
    value = _as_number(node.content.strip()) if isinstance(node.content, str) else None
    if value is None or not math.isfinite(value):
        raise node.fault(f"{what} must be a number such as 0.5 or 1e-5, not {_kind(node)}.")
    return value


def whole_number(node: Node, what: str, least: int = 0) -> int:
    value = _as_number(node.content.strip()) if isinstance(node.content, str) else None
    if value is None or not math.isfinite(value) or value != int(value) or value < least:
        raise node.fault(f"{what} must be a whole number, {least} or more, not {_kind(node)}.")
    return int(value)


def plain_value(node: Node, what: str = "a value") -> object:
    """Numbers, true, false and null by YAML 1.2's rules; everything else is text."""
    if isinstance(node.content, dict):
        return {key: plain_value(value, what) for key, (_, value) in node.content.items()}
    if isinstance(node.content, tuple):
        return [plain_value(item, what) for item in node.content]
    if node.is_quoted:
        return node.content
    if node.is_null():
        return None
    if node.content.lower() in ("true", "false"):
        return TRUTH[node.content.lower()]
    value = _as_number(node.content)
    return node.content if value is None else value


def tensor_value(node: Node) -> object:
    """A plain value, but a number stays text where a float would make another integer of it."""
    if isinstance(node.content, tuple):
        return [tensor_value(item) for item in node.content]
    value = plain_value(node)
    if isinstance(value, float) and 2**52 <= abs(value) <= 2**64:
        spelt = str(node.content).replace("_", "")
        return value if Decimal(spelt) == Decimal(repr(value)) else spelt
    return value


def file_ref(node: Node, what: str, base: Path) -> FileRef:
    return _file_ref(node, text(node, what), base)


def code_ref(node: Node, what: str, base: Path, default_name: str = "") -> CodeRef:
    spelt = text(node, what)
    file, _, name = (f"{spelt}:{default_name}" if spelt.endswith(".py") else spelt).rpartition(":")
    if not file or not name.isidentifier():
        raise node.fault(f"{what} is '{spelt}'. Write it as file.py:name.")
    return CodeRef(_file_ref(node, file, base), name)


def _file_ref(node: Node, spelt: str, base: Path) -> FileRef:
    if any(character < " " for character in spelt):
        raise node.fault(
            f"the path {spelt!r} holds a control character. "
            "Put a path with backslashes in single quotes, or in none."
        )
    typed = PurePosixPath(spelt.replace("\\", "/"))
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (it leaves an unknown ~name alone)
    return FileRef(base / path, typed.name if path.is_absolute() else str(typed))


def _as_number(spelt: str) -> float | None:
    if _INTEGER.fullmatch(spelt):
        return int(spelt.replace("_", ""))
    if _FLOAT.fullmatch(spelt):
        return float(spelt.replace("_", ""))
    return float(spelt.replace(".", "")) if _NOT_FINITE.fullmatch(spelt) else None


def _kind(node: Node) -> str:
    if isinstance(node.content, str):
        return f"'{node.content[:60]}'" if node.content else "empty"
    return "a mapping" if isinstance(node.content, dict) else "a list"
