"""Pairs the rows of a labels file with the points: by file name where it can, else in order."""

import contextlib
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from persistor.embeddings.header_rows import HEADING, NUMBER, choose_header, without_units
from persistor.embeddings.metadata import Table
from persistor.embeddings.spreadsheets import Row, plain_rows, read_rows, read_text
from persistor.errors import InputError, listed
from persistor.files import shown


def read_labels(
    path: Path, count: int, *, has_header: bool | None = None, files: Sequence[str] = ()
) -> Table:
    """The labels of `count` points. `files` are the points' relative paths, if they have any."""
    rows = _rectangular(read_rows(path, read_text(path)))
    if has_header is not False:
        rows = without_units(path, rows)
    by_name = _by_file_name(path, rows, files) if files else None
    if by_name:
        return by_name
    table = _in_order(path, rows, count, has_header)
    if has_header is None and not any(table.header) and _first_row_stands_out(table.rows):
        warnings.warn(
            f"{shown(path)}: '{listed(table.rows[0], 3):.60}' is taken for a label. If it is a "
            "header, a row is missing; if not, pass --no-header.",
            stacklevel=2,
        )
    for file, later in itertools.pairwise(files):
        if _by_number(file) > _by_number(later):
            warnings.warn(
                f"{shown(path)} is paired with the images in order, in which {file} comes before "
                f"{later}. If that is not its order, add a column of file names.",
                stacklevel=2,
            )
            break
    return table


def read_metadata(path: Path, count: int) -> Table:
    """A file meant for the projector. Where that would misread it, it is read as labels are."""
    text = read_text(path)
    rows = plain_rows(text)
    has_columns = len(rows[0]) > 1
    is_plain = path.suffix.lower() != ".csv"
    if is_plain and _label_count(rows, has_columns) == count and any(rows[-1]):
        table = _table(_rectangular(rows), has_header=has_columns)
        if has_columns or len(table.header) == 1:
            return table
    parsed = read_rows(path, text)
    for cells in [rows, parsed] if is_plain else [parsed]:
        with contextlib.suppress(InputError):
            return _in_order(path, _rectangular(cells), count, None)
    raise InputError(
        f"{shown(path)} has {len(rows):,} lines, and there are {count:,} vectors. "
        "Give a line for each, below a header if there are several columns."
    )


def _first_row_stands_out(rows: Sequence[Sequence[str]]) -> bool:
    """Whether its cells occur once, above a column whose labels repeat."""
    columns = (list(filter(None, column)) for column in zip(*rows[1:], strict=True))
    has_repeats = any(len(set(column)) < len(column) for column in columns)
    return has_repeats and all(rows[0]) and _starts_with_header(rows) is None


def _by_number(file: str) -> tuple[list[str], str]:
    """A key by which 2.png comes before 10.png."""
    *folders, name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), file).split("/")
    return folders, name


def _rectangular(rows: list[Row]) -> list[Row]:
    """Rows of one width, without the columns that are empty throughout."""
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell}) or [0]
    return [[row[column] if column < len(row) else "" for column in used] for row in rows]


def _table(rows: Sequence[Row], has_header: bool) -> Table:
    return Table(rows[0], rows[1:]) if has_header else Table([""] * len(rows[0]), rows)


def _label_count(rows: Sequence[Row], has_header: bool) -> int:
    return len(rows) - 1 if has_header else len(rows)


def _in_order(path: Path, rows: list[Row], count: int, has_header: bool | None) -> Table:
    readings = list(_readings(rows))
    for reading in readings:
        evident = _starts_with_header(reading) if has_header is None else has_header
        if evident is not None and _label_count(reading, evident) == count:
            return _table(reading, evident)
    undecided = [r for r in readings if has_header is None and _starts_with_header(r) is None]
    fitting = [reading for reading in undecided if len(reading) - count in (0, 1)]
    if len({str(reading[-count:]) for reading in fitting if any(reading[-1])}) > 1:
        raise InputError(
            f"{shown(path)}: either its first row is a header, or its empty row is no label. "
            "Remove the empty row, or say which with --header or --no-header."
        )
    if fitting:
        return _table(fitting[0], len(fitting[0]) > count)
    raise _count_fault(path, readings[0] if readings else [], count, has_header)


def _readings(rows: list[Row]) -> Iterator[list[Row]]:
    """What the table may be, likeliest first: an empty row may be a label, or only a gap."""
    filled = [number for number, row in enumerate(rows) if any(row)]
    if not filled:
        return
    first, end = filled[0], filled[-1] + 1
    # A title above a table fills one cell of its row.
    below_title = next((n for n in filled if sum(map(bool, rows[n])) > 1), first)
    for start in dict.fromkeys([first, below_title]):
        yield rows[start:end]
        yield [row for row in rows[start:end] if any(row)]
    if end < len(rows) or first:
        yield rows[first : end + 1]
        yield rows


def _starts_with_header(rows: Sequence[Sequence[str]]) -> bool | None:
    """None where the text does not tell."""
    columns = [(column[0], [c for c in column[1:] if c]) for column in zip(*rows, strict=True)]
    for top, below in columns:
        tops_numbers = below and all(map(NUMBER.fullmatch, below)) and not NUMBER.fullmatch(top)
        if top and top not in below and (tops_numbers or HEADING.fullmatch(top)):
            return True
    recurs = any(top in below for top, below in columns)
    return False if recurs or all(NUMBER.fullmatch(top) for top, _ in columns) else None


def _count_fault(path: Path, rows: list[Row], count: int, has_header: bool | None) -> InputError:
    evident = bool(rows and (_starts_with_header(rows) if has_header is None else has_header))
    labels = _label_count(rows, evident)
    found = f"{labels:,} rows of labels{' below its header' if evident else ''}"
    remedy = "Give one row for each."
    if has_header is None and evident and len(rows) == count:
        remedy += f" If '{listed(rows[0], 3)}' is a label too, pass --no-header."
    elif has_header is None and len(rows) == count + 1:
        remedy += f" If '{listed(rows[0], 3)}' is a header, remove it or pass --header."
    if labels > count:
        first, last = (f"{listed(row, 3):.60}" for row in (rows[0], rows[-1]))
        remedy += f" Its rows run from '{first}' to '{last}': remove any title, note or total."
        remedy += " Keep one row of headings, without units."
    return InputError(f"{shown(path)} has {found}, and there are {count:,} samples. {remedy}")


def _by_file_name(path: Path, rows: list[Row], files: Sequence[str]) -> Table | None:
    """The rows in the order of `files`, if a column names those."""
    rows = [row for row in rows if any(row)]
    finder = _FileFinder(files)
    columns = [[finder.find(cell) for cell in column] for column in zip(*rows, strict=True)]
    columns = [
        found
        for found, cells in zip(columns, zip(*rows, strict=True), strict=True)
        if finder.is_name_column(cells, found)
    ]
    if not columns:
        return None
    found = max(columns, key=lambda column: len(set(column)))
    times = Counter(found)
    for fault, names in (
        ("no row", [file for index, file in enumerate(files) if not times[index]]),
        ("several rows", [file for index, file in enumerate(files) if times[index] > 1]),
    ):
        if names:
            raise InputError(
                f"{shown(path)} has {fault} for {listed(names, 3)}. Give one for each image, "
                "with its subfolder where several share a name."
            )
    first = next(number for number, index in enumerate(found) if index is not None)
    above = [row for row in rows[:first] if not any(map(finder.has_image_ending, row))]
    if unused := times[None] - len(above):
        warnings.warn(f"{shown(path)}: {unused:,} row(s) name none of the images.", stacklevel=2)
    row_of = dict(zip(found, rows, strict=True))
    header = choose_header(path, above) if above else [""] * len(rows[0])
    return Table(header, [row_of[index] for index in range(len(files))])


class _FileFinder:
    """Finds a file by the end of its path, with or without its extension, in any case."""

    def __init__(self, files: Sequence[str]) -> None:
        self._count = len(files)
        self._endings = tuple({Path(file).suffix.casefold() for file in files})
        self._exact = {file: index for index, file in enumerate(files)}
        self._loose: dict[str, int | None] = {}
        for index, file in enumerate(files):
            for spelling in (file, file.rpartition(".")[0]):
                for tail in _tails(spelling):
                    self._loose[tail] = None if tail in self._loose else index

    def find(self, cell: str) -> int | None:
        if cell in self._exact:
            return self._exact[cell]
        return next((self._loose[tail] for tail in _tails(cell) if tail in self._loose), None)

    def has_image_ending(self, cell: str) -> bool:
        return cell.casefold().endswith(self._endings)

    def is_name_column(self, cells: Sequence[str], found: Sequence[int | None]) -> bool:
        """Bare stems may be labels that happen to match: these repeat, or are mere numbers."""
        matched = {cell: i for cell, i in zip(cells, found, strict=True) if i is not None}
        is_distinct = len(set(matched.values())) == len(found) - found.count(None)
        least = self._count if all(map(NUMBER.fullmatch, matched)) else self._count // 2 + 1
        has_endings = 2 * sum(map(self.has_image_ending, cells)) > len(cells)
        return has_endings or (is_distinct and len(matched) >= least)


def _tails(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
