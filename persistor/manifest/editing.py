"""Edits a manifest's text in place, so that its comments, layout and encoding are kept.

`add` appends an entry, and `calibrate --write` sets tolerances and targets' thresholds. YAML has
two styles, and an edit follows the one that it finds: *flow* uses brackets, *block* indentation.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from persistor.atomic import locked
from persistor.compare.tolerance import NO_OVERRIDE, ToleranceOverride
from persistor.errors import ManifestError, PersistorError
from persistor.files import encode_like, shown, write_atomically
from persistor.manifest.entries import Entry, SuiteEntry
from persistor.manifest.loading import EntryMatrix, entry_nodes, parse_entries, read_manifest_text
from persistor.manifest.nodes import YamlNode, parse_document, parse_value
from persistor.manifest.spec import TargetSpec
from persistor.tensors import is_inexact

_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z_][\w./-]*(:\d+)?", re.ASCII)
_COMMENT = re.compile(r"(?:^|\s)(#.*?)\r?$", re.MULTILINE)
_NEWLINE = re.compile(r"\r\n|\n|\r")


@dataclass(frozen=True)
class Calibrated:
    tolerance: ToleranceOverride
    dtype: np.dtype[np.generic]
    is_needed: bool = True
    """False if the output has the default tolerance, and that covers its noise."""

    @property
    def keys(self) -> Mapping[str, Any]:
        return self.tolerance.given() if self.is_needed else {}


def widest(parts: Sequence[Calibrated]) -> Calibrated:
    """Returns the tolerance of one output that suits all its cases, or members of a matrix."""
    bounds = zip(
        *((p.tolerance.rtol, p.tolerance.atol, p.tolerance.mismatch) for p in parts), strict=True
    )
    rtol, atol, mismatch = (
        max((b for b in each if b is not None), default=None) for each in bounds
    )
    is_needed = any(part.is_needed for part in parts)
    return Calibrated(ToleranceOverride(rtol, atol, mismatch), parts[0].dtype, is_needed)


Calibrations = Mapping[str, Mapping[str, Calibrated]]
"""The measured tolerances, by the name of the entry and then of the output."""


def flow(value: object) -> str:
    """Formats a value as YAML on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value) and parse_value(value) == value:
        return value
    if isinstance(value, float):
        return re.sub(r"e([-+])0", r"e\1", repr(value))
    return json.dumps(value, ensure_ascii=False)


def block(keys: Mapping[str, object]) -> list[str]:
    """Formats an entry's keys as YAML lines, with one line for each input or output tensor."""
    lines = []
    for key, value in keys.items():
        if (
            isinstance(value, Mapping)
            and value
            and all(isinstance(v, dict) for v in value.values())
        ):
            lines += [f"{key}:", *(f"  {flow(name)}: {flow(v)}" for name, v in value.items())]
        else:
            lines.append(f"{key}: {flow(value)}")
    return lines


def with_entry(text: str, entry: Mapping[str, object], file: str) -> str:
    """Returns the manifest's text with `entry` appended. Error messages call the text `file`."""
    first, *others = block(entry)
    lines = [f"- {first}", *(f"  {line}" for line in others)]
    root = parse_document(text, file)
    if root.is_null() or "models" not in root.mapping("the manifest"):
        return _insert_lines(text, len(text), ["models:", *(f"  {line}" for line in lines)], 0)
    models = root.mapping()["models"]
    entries, (start, end) = entry_nodes(root), models.span
    if not entries and not _is_flow(text, root):
        text = text[:start].rstrip(" ") + text[end:] if start < end else text
        return _insert_lines(text, models.key.span[1], lines, _column(text, models.key.span[0]) + 2)
    if not _is_flow(text, models):
        return _insert_lines(text, end, lines, _column(text, start))
    after = entries[-1].span[1] if entries else start + 1
    return f"{text[:after]}{', ' if entries else ''}{flow(entry)}{text[after:]}"


def append_entry(path: Path, entry: Mapping[str, object]) -> None:
    """Appends `entry` to the manifest at `path`, under a lock so that no other edit is lost."""
    with locked(path.parent, exclusive=True):
        text = with_entry(read_manifest_text(path) if path.exists() else "", entry, shown(path))
        parse_entries(text, path)  # An invalid manifest is never saved.
        _save(path, text)


def _save(path: Path, text: str) -> None:
    write_atomically(path, encode_like(text, path.read_bytes() if path.exists() else b""))


def write_tolerances(path: Path, found: Calibrations) -> tuple[int, list[str]]:
    """Writes tolerances into the manifest. Returns (entries updated, errors for skipped ones)."""
    with locked(path.parent, exclusive=True):
        return _write_tolerances(path, found)


def _write_tolerances(path: Path, found: Calibrations) -> tuple[int, list[str]]:
    text = read_manifest_text(path)
    expected = parse_entries(text, path)
    end, count, refusals = len(expected), 0, list[str]()
    # Editing from the end keeps the offsets of the earlier nodes valid.
    for node in reversed(entry_nodes(parse_document(text, shown(path)))):
        positions = slice(end - EntryMatrix(node).count(), end)
        members = [entry for entry in expected[positions] if isinstance(entry, Entry)]
        end = positions.start
        if not any(c.is_needed for m in members for c in found.get(m.name, {}).values()):
            continue
        if reason := _why_no_common_tolerance(members, found):
            refusals.insert(0, f"{node.place}: not written, because {reason}. Split the matrix.")
            continue
        outputs = _widest_tolerances(members, found)
        text = _with_key(text, node, "outputs", {k: value.given() for k, value in outputs.items()})
        expected[positions] = [
            replace(m, shared=replace(m.shared, outputs=outputs)) for m in members
        ]
        count += len(members)
    if not _parses_to(text, path, expected):
        raise PersistorError(
            f"{shown(path)} shares `outputs` between entries through a YAML anchor, so nothing "
            "was written. Copy the tolerances into the manifest by hand."
        )
    if count:
        _save(path, text)
    return count, refusals


def write_threshold(path: Path, entry: str, target: str, keys: Mapping[str, object]) -> None:
    """Sets `keys`, which are `tolerance` and `outputs`, under one target in the manifest.

    Raises PersistorError, and writes nothing, if the edit would also change something else.
    """
    with locked(path.parent, exclusive=True):
        text = read_manifest_text(path)
        try:
            edited = text
            for key, value in keys.items():
                edited = _with_threshold(edited, path, entry, target, key, value)
            (old, others), (new, kept) = (
                _split_off(t, path, entry, target) for t in (text, edited)
            )
        except (ManifestError, LookupError):
            others, kept = "", "unreadable"
        if others != kept or replace(new, tolerance=old.tolerance, outputs=old.outputs) != old:
            raise PersistorError(
                f"{shown(path)}: the threshold of {entry} [{target}] was not written, because "
                "that target is shared through a matrix or a YAML anchor. Paste it by hand."
            )
        _save(path, edited)


def _with_threshold(text: str, path: Path, entry: str, target: str, key: str, value: object) -> str:
    nodes = entry_nodes(parse_document(text, shown(path)))
    by_position = [node for node in nodes for _ in range(EntryMatrix(node).count())]
    by_name = dict(
        zip((found.name for found in parse_entries(text, path)), by_position, strict=True)
    )
    node = by_name[entry].mapping()["targets"].mapping()[target]
    start, end = node.span
    if isinstance(node.content, dict):
        return _with_key(text, node, key, value)
    return f"{text[:start]}{flow({'model': node.content, key: value})}{text[end:]}"


def _split_off(text: str, path: Path, entry: str, target: str) -> tuple[TargetSpec, str]:
    """Returns one target of the manifest `text`, and the `repr` of everything else in it."""
    entries = parse_entries(text, path)
    own = {found.name: found for found in entries if isinstance(found, Entry)}[entry]
    targets = {found.name: found for found in own.shared.targets}
    chosen = targets.pop(target)
    rest = replace(own, shared=replace(own.shared, targets=tuple(targets.values())))
    return chosen, repr([rest if found is own else found for found in entries])


def _why_no_common_tolerance(members: Sequence[Entry], found: Calibrations) -> str | None:
    """Returns why the entries of one `matrix` cannot share tolerances, or None if they can."""
    if not all(found.get(member.name) for member in members):
        return "some combinations of the matrix could not be calibrated"
    if len({(tuple(m.shared.outputs or ()), tuple(found[m.name])) for m in members}) > 1:
        return "the combinations of the matrix have different outputs"
    for name in found[members[0].name]:
        floats = [found[m.name][name] for m in members if is_inexact(found[m.name][name].dtype)]
        if len({f.dtype for f in floats}) > 1 and len({f.tolerance for f in floats}) > 1:
            return "the tolerance of the least precise dtype would be too wide for the others"
    return None


def _widest_tolerances(
    members: Sequence[Entry], found: Calibrations
) -> dict[str, ToleranceOverride]:
    outputs = dict(members[0].shared.outputs or {})
    for name in found[members[0].name]:
        measured = widest([found[member.name][name] for member in members])
        outputs[name] = replace(outputs.get(name, NO_OVERRIDE), **measured.keys)
    return outputs


def _parses_to(text: str, path: Path, expected: Sequence[Entry | SuiteEntry]) -> bool:
    try:
        # `repr` is compared, because a NaN among the inputs is not equal to itself.
        return repr(parse_entries(text, path)) == repr(expected)
    except ManifestError:
        return False


def _with_key(text: str, entry: YamlNode, key: str, value: object) -> str:
    """Returns `text` with `key` of `entry` set to `value`. Comments in the old value are kept."""
    own = [node for node in entry.mapping().values() if entry.span[0] <= node.key.span[0]]
    old = next((node for node in own if node.name == key), None)  # Not one that `<<` merged in.
    start, end = (old.key.span[0], old.span[1]) if old else (own[-1].span[1],) * 2
    if _is_flow(text, entry):
        return f"{text[:start]}{'' if old else ', '}{key}: {flow(value)}{text[end:]}"
    indent = _column(text, own[0].key.span[0])
    if not old:
        return _insert_lines(text, end, block({key: value}), indent)
    lines = [*_COMMENT.findall(text[start:end]), *block({key: value})]
    return text[:start] + (_newline(text) + " " * indent).join(lines) + text[end:]


def _is_flow(text: str, node: YamlNode) -> bool:
    return bool(re.compile(r"(&\S+\s+)?[\[{]").match(text, node.span[0]))


def _newline(text: str) -> str:
    return found[0] if (found := _NEWLINE.search(text)) else "\n"


def _column(text: str, offset: int) -> int:
    return offset - max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)) - 1


def _insert_lines(text: str, after: int, lines: list[str], indent: int) -> str:
    """Inserts whole lines below the line that contains the offset `after`."""
    newline, line_end = _newline(text), _NEWLINE.search(text, max(after - 1, 0))
    at = line_end.end() if line_end else len(text)
    before = text[:at] + (newline if text and not line_end else "")
    return before + "".join(" " * indent + line + newline for line in lines) + text[at:]
