"""Tells a table's header from the titles above it and the units below it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from persistor.embeddings.spreadsheets import Row
from persistor.errors import listed
from persistor.files import shown

HEADING = re.compile(
    r"(.*[ _-])?(label|class|classe|category|target|name|file|filename|image|id|index)s?",
    re.IGNORECASE,
)
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

_SYMBOL = r"(?:[kmcdnµμug]?(?:m|g|s|l|hz|v|w|pa|b|mol)|h|min|in|ft|lbs?|oz|px|°[cf]?)[23²³]?"
_UNIT = re.compile(
    rf"\(.+\)|\[.+\]|[%‰$€£¥]|eur|usd|gbp|(?:in )?{_SYMBOL}(?:/{_SYMBOL})*"
    r"|(?:unit|year|day|hour|second|pixel|gram)s?|text|str(?:ing)?|number|(?:int|float)\d*",
    re.IGNORECASE,
)
_NO_UNIT = re.compile(r"[-–—]*|n/?a|none", re.IGNORECASE)
_ROWS_TO_SEARCH = 10


def without_units(path: Path, rows: list[Row]) -> list[Row]:
    """The rows, less one that gives the units of the headings above it."""
    for number in range(1, min(len(rows), _ROWS_TO_SEARCH)):
        if _gives_units(rows[number - 1], rows[number], rows[number + 1 :]):
            warnings.warn(
                f"{shown(path)}: row {number + 1}, '{_quoted(rows[number])}', is taken for units "
                "and left out. If it is a label, remove the header and pass --no-header.",
                stacklevel=3,
            )
            return rows[:number] + rows[number + 1 :]
    return rows


def choose_header(path: Path, above: Sequence[Row]) -> Row:
    """The likeliest header among the rows above the labels. A doubt gets a warning."""

    def likelihood(row: Row) -> tuple[bool, bool, int]:
        names = [cell for cell in row if not (_UNIT.fullmatch(cell) or _NO_UNIT.fullmatch(cell))]
        return not _may_be_title(row), any(map(HEADING.fullmatch, row)), len(names)

    header = max(reversed(above), key=likelihood)
    place = above.index(header)
    doubtful = [*(row for row in above[:place] if not _may_be_title(row)), *above[place + 1 :]]
    if doubtful:
        warnings.warn(
            f"{shown(path)}: '{_quoted(header)}' is taken for the header, and "
            f"'{_quoted(doubtful[0])}' is left out. Keep one row of headings above the labels.",
            stacklevel=4,
        )
    return header


def _gives_units(header: Row, row: Row, below: Sequence[Row]) -> bool:
    """Whether it holds only units, under headings, and one of them stands above numbers."""
    columns = [column for column, cell in enumerate(row) if not _NO_UNIT.fullmatch(cell)]
    if not all(header[column] and _UNIT.fullmatch(row[column]) for column in columns):
        return False
    return not any(map(NUMBER.fullmatch, header)) and any(
        _are_numbers([later[column] for later in below if later[column]]) for column in columns
    )


def _are_numbers(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(NUMBER.fullmatch, cells))


def _may_be_title(row: Row) -> bool:
    return not any(row[1:])


def _quoted(row: Row) -> str:
    return f"{listed([cell for cell in row if cell], 3):.60}"
