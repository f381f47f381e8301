"""Changes a manifest's text in place, so that its comments, layout and encoding stay."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from persistor.files import encode_like, write_atomically
from persistor.manifest.document import Node, parse_document
from persistor.manifest.loading import entry_nodes
from persistor.manifest.values import plain_value

_PLAIN = re.compile(r"[A-Za-z_][\w./-]*(:\d+)?", re.ASCII)
_COMMENT = re.compile(r"(?:^|\s)(#.*?)\r?$", re.MULTILINE)


def flow(value: object) -> str:
    """A value as YAML on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if (
        isinstance(value, str)
        and _PLAIN.fullmatch(value)
        and plain_value(Node("", 0, value)) == value
    ):
        return value
    if isinstance(value, float):
        return re.sub(r"e([-+])0", r"e\1", repr(value))
    return json.dumps(value, ensure_ascii=False)


def block(key: str, value: object) -> list[str]:
    """A key of an entry. One that maps tensors to their options takes a line for each."""
    if isinstance(value, Mapping) and value and all(isinstance(v, Mapping) for v in value.values()):
        return [f"{key}:", *(f"  {flow(name)}: {flow(item)}" for name, item in value.items())]
    return [f"{key}: {flow(value)}"]


def with_entry(text: str, entry: Mapping[str, object], file: str) -> str:
    """The manifest with one more entry after its last."""
    lines = [line for key, value in entry.items() for line in block(key, value)]
    lines = [f"- {lines[0]}", *(f"  {line}" for line in lines[1:])]
    root = parse_document(text, file)
    if root.is_null() or "models" not in root.content:
        return _insert_lines(text, len(text), ["models:", *(f"  {line}" for line in lines)], 0)
    key, models = root.content["models"]
    entries, (start, end) = entry_nodes(root), models.span
    if not entries and not _is_flow(text, root):
        text = text[:start].rstrip(" ") + text[end:] if start < end else text
        return _insert_lines(text, key.span[1], lines, _column(text, key.span[0]) + 2)
    if not _is_flow(text, models):
        return _insert_lines(text, end, lines, _column(text, start))
    after = entries[-1].span[1] if entries else start + 1
    return f"{text[:after]}{', ' if entries else ''}{flow(entry)}{text[after:]}"


def with_key(text: str, entry: Node, key: str, value: object) -> str:
    """The manifest with one key of an entry set. Comments within its old value move above it."""
    own = [pair for pair in entry.content.values() if entry.span[0] <= pair[0].span[0]]
    old = next((pair for pair in own if pair[0].content == key), None)
    start, end = (old[0].span[0], old[1].span[1]) if old else (own[-1][1].span[1],) * 2
    if _is_flow(text, entry):
        return f"{text[:start]}{'' if old else ', '}{key}: {flow(value)}{text[end:]}"
    indent = _column(text, own[0][0].span[0])
    if not old:
        return _insert_lines(text, end, block(key, value), indent)
    lines = [*_COMMENT.findall(text[start:end]), *block(key, value)]
    return text[:start] + (_newline(text) + " " * indent).join(lines) + text[end:]


def save_manifest(path: Path, text: str) -> None:
    write_atomically(path, encode_like(text, path.read_bytes() if path.exists() else b""))


def _is_flow(text: str, node: Node) -> bool:
    return bool(re.compile(r"(&\S+\s+)?[\[{]").match(text, node.span[0]))


def _newline(text: str) -> str:
    return found[0] if (found := re.search(r"\r\n|\n|\r", text)) else "\n"


def _column(text: str, index: int) -> int:
    return index - max(text.rfind("\n", 0, index), text.rfind("\r", 0, index)) - 1


def _insert_lines(text: str, after: int, lines: list[str], indent: int) -> str:
    """Inserts whole lines below the line that `after` is on."""
    newline = _newline(text)
    line_end = re.compile(r"\r\n|\n|\r").search(text, max(after - 1, 0))
    at = line_end.end() if line_end else len(text)
    before = text[:at] + (newline if text and not line_end else "")
    return before + "".join(" " * indent + line + newline for line in lines) + text[at:]
