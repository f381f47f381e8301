"""Labels as the projector reads them: UTF-8, split at tabs and line ends, with no quoting."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from persistor.errors import InputError

# The projector drops a blank line, and every later label would move up.
BLANK_ROW = "(empty)"

_BREAKS = re.compile(r"\r\n|[\x00-\x1f\x85\u2028\u2029]")
_NOTHING = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def as_table(metadata: object, header: object, count: int) -> Table:
    """A table from labels, rows of labels, or columns by name, for `count` points."""
    is_unfit = isinstance(metadata, str | bytes | os.PathLike | set | frozenset)
    if is_unfit or not isinstance(metadata, Iterable):
        raise InputError(
            f"metadata is a {type(metadata).__name__}. Give a label, or a row of labels, for each "
            "point; `save_as_embedding` takes a ready-made file."
        )
    if isinstance(metadata, Iterator):
        metadata = list(metadata)
    if by_name := _columns_by_name(metadata):
        keys: Sequence[Hashable] = list(by_name)
        if header is not None and set(_texts(header)) <= set(keys):
            keys = _texts(header)  # It picks columns, which renaming them by place would mix up.
        columns = [_texts(by_name[key]) for key in keys]
        for key, column in zip(keys, columns, strict=True):
            _refuse_other_count(len(column), count, f"metadata column '{key}'")
        rows: list[Sequence[str]] = list(zip(*columns, strict=True))
        header = keys if header is None else header
    else:
        rows = [_texts(row) for row in _items(metadata)]
    _refuse_other_count(len(rows), count, "metadata")
    names = [""] * len(rows[0]) if header is None else _texts(header)
    for number, row in enumerate(rows):
        if len(row) != len(names):
            other = "row 0" if header is None else "metadata_header"
            raise InputError(
                f"metadata row {number} has {len(row)} column(s), and {other} has {len(names)}. "
                "Give the same number in each."
            )
    return Table(names, rows)


def metadata_bytes(table: Table) -> bytes:
    lines = [_line(row) for row in table.rows]
    if len(table.header) > 1:  # The projector would take a lone heading for the first label.
        lines.insert(0, "\t".join(_distinct_names(table.header)))
    return ("\n".join(lines) + "\n").encode(errors="replace")


def _columns_by_name(metadata: object) -> dict[Hashable, object]:
    """Of a dict, a DataFrame, a structured array or a dict for each point. Otherwise empty."""
    if hasattr(metadata, "keys") and getattr(metadata, "ndim", 2) == 2:
        return dict(cast(Mapping[Hashable, object], metadata))
    if isinstance(metadata, np.ndarray) and metadata.dtype.names:
        return {name: metadata[name] for name in metadata.dtype.names}
    items = _items(metadata)
    rows = [item for item in items if isinstance(item, Mapping)]
    if len(rows) < len(items):
        return {}
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _refuse_other_count(found: int, count: int, what: str) -> None:
    if found != count:
        hint = " A header goes in metadata_header." if found == count + 1 else ""
        raise InputError(
            f"{what} has {found:,} rows, and there are {count:,} vectors. Give one for each.{hint}"
        )


def _items(values: object) -> list[object]:
    values = values.numpy() if hasattr(values, "numpy") else values
    if isinstance(values, np.ndarray) and values.ndim == 0:
        return [values[()]]
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return list(values)
    return [values]


def _texts(values: object) -> list[str]:
    return [_text(value) for value in _items(values)]


def _text(value: object) -> str:
    value = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    is_missing = value is None or (isinstance(value, float | np.floating) and np.isnan(value))
    return "" if is_missing else str(value)


def _cell(text: str) -> str:
    text = _BREAKS.sub(" ", text)
    return "" if _NOTHING.fullmatch(text) else text


def _line(row: Sequence[str]) -> str:
    cells = [_cell(text) for text in row]
    return "\t".join(cells if any(cells) else [BLANK_ROW, *cells[1:]])


def _distinct_names(header: Sequence[str]) -> list[str]:
    """The projector keeps a point's labels by column name, so a repeated one would hide another."""
    names: list[str] = []
    for number, text in enumerate(header, 1):
        name = _cell(text) or f"column {number}"
        while name in names:
            name = f"{name} ({number})"
        names.append(name)
    return names
