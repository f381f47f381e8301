"""Rows of text from a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from persistor.errors import InputError
from persistor.files import decode_text, refuse_placeholder_file, shown

Row = list[str]

_MAX_BYTES = 256 * 2**20
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ROWS_TO_SNIFF = 200
_DECIMAL_COMMA = re.compile(r"([-+]?\d+(,\d+)?)?")


def read_text(path: Path) -> str:
    """The file's text, with every line ended by a line feed."""
    refuse_placeholder_file(path, InputError)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{shown(path)} is over {_MAX_BYTES >> 20} MiB. Leave out some columns.")
    data = path.read_bytes()
    if data.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{shown(path)} is a workbook or an archive. Save the sheet as CSV.")
    try:
        text = decode_text(data)
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")
        warnings.warn(
            f"{shown(path)} is not UTF-8, and was read as Windows-1252. If its labels look wrong, "
            "save it as UTF-8.",
            stacklevel=2,
        )
    text = text.rstrip("\x1a\0")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{shown(path)}:{line}: a NUL byte, which is not text. Save the labels as CSV or TSV."
        )
    return re.sub(r"\r*\n|\r", "\n", text)


def read_rows(path: Path, text: str) -> list[Row]:
    """The cells, without padding. An empty line is a row without cells."""
    if declared := re.match(r'"?sep=(.)"?[\t;,]*\n', text, re.IGNORECASE):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = _sniff(text, is_tsv=path.suffix.lower() == ".tsv")
    rows = []
    try:
        for row in _split(text, delimiter):
            rows.append([cell.strip() for cell in row])
    except csv.Error as error:
        if delimiter in ("\t", _NO_DELIMITER):  # Scripts write these without quoting.
            return plain_rows(text)
        raise InputError(
            f"{shown(path)}: row {len(rows) + 1} is not valid CSV ({error}). Check its quotes."
        ) from error
    return rows


def plain_rows(text: str) -> list[Row]:
    """The cells as the projector splits them."""
    return [line.split("\t") if line else [] for line in text.removesuffix("\n").split("\n")]


def _split(text: str, delimiter: str) -> Iterator[Row]:
    # Strict parsing finds a quote that never closes, but objects to spaces after one that does.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)


def _sniff(text: str, is_tsv: bool) -> str:
    """The delimiter that gives the most rows several columns."""
    # In a .tsv file without tabs, `Paris, France` is one label, but `city,country` is a CSV's.
    if is_tsv and ("\t" in text or re.match(r".*[,;] ", text)):
        return "\t"
    # Below a single heading, `1,5` is a number with a decimal comma.
    heading, *below = text.split("\n", _ROWS_TO_SNIFF)[:_ROWS_TO_SNIFF]
    if re.fullmatch(r"[^\d\t;,|]+", heading) and all(map(_DECIMAL_COMMA.fullmatch, below)):
        return _NO_DELIMITER
    shares = {delimiter: _share_in_columns(text, delimiter) for delimiter in _DELIMITERS}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= (1 if is_tsv else 0.5) else _NO_DELIMITER


def _share_in_columns(text: str, delimiter: str) -> float:
    widths: Counter[int] = Counter()
    try:
        for row in _split(text, delimiter):
            widths.update([len(row)] if row else [])
            if widths.total() == _ROWS_TO_SNIFF:
                break
    except csv.Error:
        widths[1] += 1
    return sum(rows for width, rows in widths.items() if width > 1) / max(widths.total(), 1)
