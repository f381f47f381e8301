"""Reads a CSV or TSV file of labels, and pairs its rows with the samples.

Rows are paired by file name if a column names the images, and otherwise by order. The delimiter,
a title, the header and a row of units are detected. The number of samples is known, so a reading
of the file is accepted only if it gives exactly one row for each sample.
"""

import contextlib
import csv
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from persistor.embeddings.logdir import LabelTable
from persistor.errors import InputError, listed
from persistor.files import check_has_content, decode_text, shown

_HEADING = re.compile(
    r"(.*[ _-])?(label|class|classe|category|target|name|file|filename|image|id|index)s?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

_SYMBOL = r"(?:[kmcdnµμug]?(?:m|g|s|l|hz|v|w|pa|b|mol)|h|min|in|ft|lbs?|oz|px|°[cf]?)[23²³]?"
_UNIT = re.compile(
    rf"\(.+\)|\[.+\]|[%‰$€£¥]|eur|usd|gbp|(?:in )?{_SYMBOL}(?:/{_SYMBOL})*"
    r"|(?:unit|year|day|hour|second|pixel|gram)s?|text|str(?:ing)?|number|(?:int|float)\d*",
    re.IGNORECASE,
)
_NO_UNIT = re.compile(r"[-–—]*|n/?a|none", re.IGNORECASE)
_ROWS_TO_SEARCH = 10

Row = list[str]

_MAX_BYTES = 256 * 2**20
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ROWS_TO_SNIFF = 200
# Old Windows programs end a file with Ctrl-Z or NUL, so these belong to no line. Anywhere else
# they mean that the file is not text.
_LINE = re.compile(r"[^\n]*\n|[^\0\x1a]+")
_NOT_TEXT = re.compile(r"[\0\x1a][^\0\x1a]")
_DECIMAL_COMMA = re.compile(r"([-+]?\d+(,\d+)?)?\n?")


def read_labels(
    path: Path, count: int, *, has_header: bool | None = None, files: Sequence[str] = ()
) -> LabelTable:
    """Reads the labels of `count` samples. For images, `files` has their relative paths."""
    rows = _rectangular(_read_rows(path, _label_text(path)))
    if has_header is not False:
        rows = _without_units(path, rows)
    by_name = _by_file_name(path, rows, files) if files else None
    if by_name:
        return by_name
    table = _in_order(path, rows, count, has_header)
    if has_header is None and not any(table.header) and _first_row_stands_out(table.rows):
        warnings.warn(
            f"{shown(path)}: '{listed(table.rows[0], 3):.60}' was read as a label. If it is a "
            "header, add the missing row of labels. Otherwise pass --no-header.",
            stacklevel=2,
        )
    for file, later in itertools.pairwise(files):
        if _by_number(file) > _by_number(later):
            warnings.warn(
                f"{shown(path)} is paired with the images in order, in which {file} comes before "
                f"{later}. If the rows have another order, add a column of file names.",
                stacklevel=2,
            )
            break
    return table


def read_metadata(path: Path, count: int) -> LabelTable:
    """Reads a projector's metadata.tsv for `count` vectors. It repairs headers and blank lines."""
    text = _label_text(path)
    rows = _plain_rows(text)
    has_columns = len(rows[0]) > 1
    is_plain = path.suffix.lower() != ".csv"
    if is_plain and _label_count(rows, has_columns) == count and any(rows[-1]):
        table = _table(_rectangular(rows), has_header=has_columns)
        if has_columns or len(table.header) == 1:
            return table
    parsed = _read_rows(path, text)
    for cells in [rows, parsed] if is_plain else [parsed]:
        with contextlib.suppress(InputError):
            return _in_order(path, _rectangular(cells), count, None)
    raise InputError(
        f"{shown(path)} has {len(rows):,} lines, and there are {count:,} vectors. "
        "Write one line per vector, and a header line if there are several columns."
    )


def _first_row_stands_out(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row may be a header: its cells occur only once, but later labels repeat."""
    columns = (list(filter(None, column)) for column in zip(*rows[1:], strict=True))
    has_repeats = any(len(set(column)) < len(column) for column in columns)
    return has_repeats and all(rows[0]) and _starts_with_header(rows) is None


def _by_number(file: str) -> tuple[list[str], str]:
    """Returns a sort key by which 2.png comes before 10.png."""
    *folders, name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), file).split("/")
    return folders, name


def _rectangular(rows: list[Row]) -> list[Row]:
    """Pads the rows to one width, and drops the columns that are completely empty."""
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell}) or [0]
    return [[row[column] if column < len(row) else "" for column in used] for row in rows]


def _table(rows: Sequence[Row], has_header: bool) -> LabelTable:
    return LabelTable(rows[0], rows[1:]) if has_header else LabelTable([""] * len(rows[0]), rows)


def _label_count(rows: Sequence[Row], has_header: bool) -> int:
    return len(rows) - 1 if has_header else len(rows)


def _in_order(path: Path, rows: list[Row], count: int, has_header: bool | None) -> LabelTable:
    readings = list(_readings(rows))
    for reading in readings:
        evident = _starts_with_header(reading) if has_header is None else has_header
        if evident is not None and _label_count(reading, evident) == count:
            return _table(reading, evident)
    undecided = [r for r in readings if has_header is None and _starts_with_header(r) is None]
    fitting = [reading for reading in undecided if len(reading) - count in (0, 1)]
    if len({str(reading[-count:]) for reading in fitting if any(reading[-1])}) > 1:
        raise InputError(
            f"{shown(path)}: either its first row is a header, or its empty row is not a label. "
            "Remove the empty row, or say which with --header or --no-header."
        )
    if fitting:
        return _table(fitting[0], len(fitting[0]) > count)
    raise _count_error(path, readings[0] if readings else [], count, has_header)


def _readings(rows: list[Row]) -> Iterator[list[Row]]:
    """Yields each subset of `rows` that may be the table of labels, the most likely first.

    An empty row may be a missing label or only a gap, and the first rows may be a title.
    """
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
    """Returns whether the first row is a header, or None if that cannot be decided."""
    columns = [(column[0], [c for c in column[1:] if c]) for column in zip(*rows, strict=True)]
    for top, below in columns:
        tops_numbers = _are_numbers(below) and not _NUMBER.fullmatch(top)
        if top and top not in below and (tops_numbers or _HEADING.fullmatch(top)):
            return True
    recurs = any(top in below for top, below in columns)
    return False if recurs or all(_NUMBER.fullmatch(top) for top, _ in columns) else None


def _count_error(path: Path, rows: list[Row], count: int, has_header: bool | None) -> InputError:
    evident = bool(rows and (_starts_with_header(rows) if has_header is None else has_header))
    labels = _label_count(rows, evident)
    found = f"{labels:,} rows of labels{' below its header' if evident else ''}"
    remedy = "Give one row for each sample."
    if has_header is None and evident and len(rows) == count:
        remedy += f" If '{listed(rows[0], 3)}' is a label too, pass --no-header."
    elif has_header is None and len(rows) == count + 1:
        remedy += f" If '{listed(rows[0], 3)}' is a header, remove it or pass --header."
    if labels > count:
        first, last = (f"{listed(row, 3):.60}" for row in (rows[0], rows[-1]))
        remedy += f" Its rows run from '{first}' to '{last}': remove any title, note or total."
        remedy += " Keep one row of headings, without units."
    return InputError(f"{shown(path)} has {found}, and there are {count:,} samples. {remedy}")


def _by_file_name(path: Path, rows: list[Row], files: Sequence[str]) -> LabelTable | None:
    """Returns the rows in the order of `files`, or None if no column names those files."""
    rows = [row for row in rows if any(row)]
    finder = _FileFinder(files)
    columns = list(filter(None, map(finder.find_column, zip(*rows, strict=True))))
    if not columns:
        return None
    found = max(columns, key=lambda column: len(set(column)))
    times = Counter(found)
    for problem, names in (
        ("no row", [file for index, file in enumerate(files) if not times[index]]),
        ("several rows", [file for index, file in enumerate(files) if times[index] > 1]),
    ):
        if names:
            raise InputError(
                f"{shown(path)} has {problem} for {listed(names, 3)}. Write one row per image. "
                "If several images have the same name, include the subfolder."
            )
    first = next(number for number, index in enumerate(found) if index is not None)
    above = [row for row in rows[:first] if not any(map(finder.has_image_ending, row))]
    if unused := times[None] - len(above):
        warnings.warn(
            f"{shown(path)}: {unused:,} row(s) name none of the images, and were skipped.",
            stacklevel=2,
        )
    row_of = dict(zip(found, rows, strict=True))
    header = _choose_header(path, above) if above else [""] * len(rows[0])
    return LabelTable(header, [row_of[index] for index in range(len(files))])


class _FileFinder:
    """Finds a file's index by the end of its path. The extension and letter case are optional."""

    def __init__(self, files: Sequence[str]) -> None:
        self._count = len(files)
        self._endings = tuple({Path(file).suffix.casefold() for file in files})
        self._exact = {file: index for index, file in enumerate(files)}
        self._loose: dict[str, int | None] = {}
        for index, file in enumerate(files):
            for name in (file, file.rpartition(".")[0]):
                for tail in _tails(name):
                    self._loose[tail] = None if tail in self._loose else index

    def find(self, cell: str) -> int | None:
        if cell in self._exact:
            return self._exact[cell]
        return next((self._loose[tail] for tail in _tails(cell) if tail in self._loose), None)

    def has_image_ending(self, cell: str) -> bool:
        return cell.casefold().endswith(self._endings)

    def find_column(self, cells: Sequence[str]) -> list[int | None] | None:
        """Returns the index of the file that each cell names, or None if `cells` are not names."""
        found = [self.find(cell) for cell in cells]
        # A label may equal a file's name by chance, but labels repeat and file names do not.
        matched = {cell: i for cell, i in zip(cells, found, strict=True) if i is not None}
        is_distinct = len(set(matched.values())) == len(found) - found.count(None)
        least = self._count if all(map(_NUMBER.fullmatch, matched)) else self._count // 2 + 1
        has_endings = 2 * sum(map(self.has_image_ending, cells)) > len(cells)
        return found if has_endings or (is_distinct and len(matched) >= least) else None


def _tails(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _without_units(path: Path, rows: list[Row]) -> list[Row]:
    """Returns `rows` without a row of units, such as `cm, kg`, directly below the header."""
    for number in range(1, min(len(rows), _ROWS_TO_SEARCH)):
        if _gives_units(rows[number - 1], rows[number], rows[number + 1 :]):
            warnings.warn(
                f"{shown(path)}: row {number + 1}, '{_quoted(rows[number])}', was read as units "
                "and skipped. If it is a label, remove the header and pass --no-header.",
                stacklevel=3,
            )
            return rows[:number] + rows[number + 1 :]
    return rows


def _choose_header(path: Path, above: Sequence[Row]) -> Row:
    """Picks the header from `above`, the rows before the first label. It warns if it is unsure."""

    def likelihood(row: Row) -> tuple[bool, bool, int]:
        names = [cell for cell in row if not (_UNIT.fullmatch(cell) or _NO_UNIT.fullmatch(cell))]
        return not _may_be_title(row), any(map(_HEADING.fullmatch, row)), len(names)

    header = max(reversed(above), key=likelihood)
    place = above.index(header)
    doubtful = [*(row for row in above[:place] if not _may_be_title(row)), *above[place + 1 :]]
    if doubtful:
        warnings.warn(
            f"{shown(path)}: '{_quoted(header)}' was read as the header, and "
            f"'{_quoted(doubtful[0])}' was skipped. Keep one row of headings above the labels.",
            stacklevel=4,
        )
    return header


def _gives_units(header: Row, row: Row, below: Sequence[Row]) -> bool:
    """Whether `row` has only units, such as `kg`, with at least one above a column of numbers."""
    columns = [column for column, cell in enumerate(row) if not _NO_UNIT.fullmatch(cell)]
    if not all(header[column] and _UNIT.fullmatch(row[column]) for column in columns):
        return False
    return not any(map(_NUMBER.fullmatch, header)) and any(
        _are_numbers([later[column] for later in below if later[column]]) for column in columns
    )


def _are_numbers(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _may_be_title(row: Row) -> bool:
    return not any(row[1:])


def _quoted(row: Row) -> str:
    return f"{listed([cell for cell in row if cell], 3):.60}"


def _label_text(path: Path) -> str:
    """Returns the text of a labels file, with every line ending converted to a line feed."""
    check_has_content(path, InputError)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{shown(path)} is over {_MAX_BYTES >> 20} MiB. Leave out some columns.")
    data = path.read_bytes()
    if data.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{shown(path)} is a workbook or an archive. Save the sheet as CSV.")
    text = re.sub(r"\r*\n|\r", "\n", decode_text(data))
    if control := _NOT_TEXT.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(
            f"{shown(path)}:{line}: the control character {ord(control[0][0]):#04x} is not text. "
            "Remove it, or save the labels again as CSV in UTF-8."
        )
    return text


def _read_rows(path: Path, text: str) -> list[Row]:
    """Parses `text` as CSV, and strips each cell. An empty line becomes an empty list."""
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
            return _plain_rows(text)
        raise InputError(
            f"{shown(path)}: row {len(rows) + 1} is not valid CSV ({error}). Check its quotes."
        ) from error
    return rows


def _plain_rows(text: str) -> list[Row]:
    """Splits `text` as TensorBoard's projector does: at tabs and line ends, ignoring quotes."""
    lines = (line.removesuffix("\n") for line in _lines(text))
    return [line.split("\t") if line else [] for line in lines] or [[]]


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


def _split(text: str, delimiter: str) -> Iterator[Row]:
    # Strict parsing finds a quote that never closes, but rejects spaces after a closing one.
    spaces = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    lines = (spaces.sub('"', line) for line in _lines(text))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _sniff(text: str, is_tsv: bool) -> str:
    """Returns the delimiter that splits the most rows into several columns."""
    # In a .tsv file without tabs, `Paris, France` is one label, but `city,country` is two.
    if is_tsv and ("\t" in text or re.match(r".*[,;] ", text)):
        return "\t"
    # Below a single heading, `1,5` is a number with a decimal comma.
    heading, *below = list(itertools.islice(_lines(text), _ROWS_TO_SNIFF)) or [""]
    if re.fullmatch(r"[^\d\t;,|\n]+\n?", heading) and all(map(_DECIMAL_COMMA.fullmatch, below)):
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
