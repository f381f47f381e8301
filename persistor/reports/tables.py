"""The one model of a table, and its rendering for the terminal and as Markdown.

A report is a list of blocks, each a `Table` or a `Paragraph`. `html.py` renders the same blocks
as a page. Every renderer escapes its text, since names come from other people's files.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

# Control characters, lone surrogates, non-characters, and marks that reverse the text's direction.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# A wider cell shifts only the rest of its own row, and not every row of the table.
_WIDEST_COLUMN = 56
_LONGEST_NAME, _LONGEST_LINE, _MOST_LINES = 120, 400, 15
# In bytes. A comment on GitHub may have 65,536 characters.
_MARKDOWN_ROOM = 58_000
SEE_VERBOSE, SEE_JSON = "-v lists them", "`--json` has them all"


@dataclass(frozen=True)
class Span:
    """Part of a cell's text. A format ignores the properties that it cannot show."""

    text: str
    is_code: bool = False
    """Whether to format the text as code, so that Markdown makes no link or HTML of user text."""
    is_strong: bool = False
    style: str = ""
    """CSS classes, such as `failed` or `badge passed`."""
    link: str = ""
    """The HTML id of the element on the same page that the text links to."""
    tooltip: str = ""


Cell = str | Span | tuple[str | Span, ...]
"""The content of a table cell. Put a user's text in `code`, so that Markdown escapes it."""


@dataclass(frozen=True)
class Table:
    headings: Sequence[str | Span]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    note: str = ""
    """A sentence below the table, such as how many rows were left out."""
    style: str = ""

    def shortened(self, most: int | None, remedy: str = SEE_VERBOSE) -> Self:
        """Returns the table with only its first `most` rows, and a note about the others."""
        if most is None or len(self.rows) <= most:
            return self
        note = f"{len(self.rows) - most:,} more; {remedy}"
        return replace(self, rows=self.rows[:most], note=note)


@dataclass(frozen=True)
class Paragraph:
    """A block of text in a report. Renderers escape the text and keep its line breaks."""

    text: str
    title: str = ""


Block = Table | Paragraph


def code(text: str) -> Span:
    return Span(text, is_code=True)


def spans(cell: Cell) -> list[Span]:
    parts = cell if isinstance(cell, tuple) else (cell,)
    return [part if isinstance(part, Span) else Span(part) for part in parts]


def printable(text: str) -> str:
    """Replaces control characters, which could disturb a terminal or a file, with escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def as_text(blocks: Iterable[Block]) -> str:
    """Formats tables and paragraphs for a terminal, each indented below its title if it has one."""
    parts = []
    for block in blocks:
        lines = _aligned(block) if isinstance(block, Table) else printable(block.text).split("\n")
        if block.title:
            lines = [printable(block.title), *(f"  {line}" for line in lines)]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _aligned(table: Table) -> list[str]:
    rows = [
        [_one_line("".join(span.text for span in spans(cell))) for cell in row]
        for row in filter(None, [table.headings, *table.rows])
    ]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, f"({table.note})"] if table.note else lines


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def as_markdown(heading: Cell, blocks: Sequence[Block]) -> bytes:
    """Returns Markdown that fits in a GitHub comment. Long tables and paragraphs are shortened."""
    title = f"### {markdown_cell(heading)}"
    return markdown_document([title, *markdown_blocks(blocks, _MARKDOWN_ROOM)])


def markdown_blocks(blocks: Sequence[Block], room: int) -> list[str]:
    """Formats blocks with their titles, shortened so that together they fit in `room` bytes."""
    parts = []
    for position, block in enumerate(blocks):
        share = room // (len(blocks) - position)
        if isinstance(block, Table):
            body = markdown_table(block, share)
        else:
            body = markdown_code_block(block.text, most_lines=share // _LONGEST_LINE)
        room -= len(body.encode())
        parts += [f"**{block.title}**" if block.title and body else "", body]
    return parts


def markdown_document(parts: Iterable[str]) -> bytes:
    """Joins the parts with empty lines, and ends in one so that more Markdown can be appended."""
    return "".join(f"{part}\n\n" for part in parts if part).encode()


def markdown_table(table: Table, room: int) -> str:
    """Formats as many rows as fit in `room` bytes, and adds a note on how many were left out."""
    if not table.rows:
        return ""

    def line(cells: Iterable[Cell]) -> str:
        return f"| {' | '.join(map(markdown_cell, cells))} |"

    headings = table.headings or [""] * len(table.rows[0])
    lines = fitting(map(line, table.rows), room)
    body = "\n".join([line(headings), line(["---"] * len(headings)), *lines])
    notes = [left_out(len(table.rows) - len(lines), "rows"), table.note]
    return "\n\n".join([body, *filter(None, notes)])


def markdown_cell(cell: Cell) -> str:
    parts = []
    for span in spans(cell):
        text = _code_span(span.text) if span.is_code else span.text
        parts.append(f"**{text}**" if span.is_strong else text)
    return "".join(parts)


def markdown_code_block(text: str, most_lines: int = _MOST_LINES) -> str:
    lines = [_shortened(line, _LONGEST_LINE) for line in printable(text).split("\n")]
    if len(lines) > most_lines:
        lines[most_lines:] = [f"... and {len(lines) - most_lines:,} more lines"]
    fence = _backticks(body := "\n".join(lines), 3)
    return f"{fence}text\n{body}\n{fence}"


def fitting(parts: Iterable[str], room: int) -> list[str]:
    """Returns as many of the first `parts` as fit in `room` bytes together."""
    kept = []
    for part in parts:
        if (room := room - len(part.encode()) - 2) < 0:
            break
        kept.append(part)
    return kept


def left_out(count: int, what: str) -> str:
    return f"{count:,} more {what} are left out; {SEE_JSON}." if count else ""


def _code_span(text: str) -> str:
    line = _shortened(_one_line(text), _LONGEST_NAME)
    if not line.strip():
        return ""
    ticks = _backticks(line, 1)
    padded = f" {line} " if "`" in line else line
    return f"{ticks}{padded}{ticks}".replace("|", "\\|")


def _backticks(text: str, fewest: int) -> str:
    """Returns a Markdown code fence for `text`: more backticks than any run of them in `text`."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _shortened(line: str, longest: int) -> str:
    """Shortens a long line by cutting out its middle, since names tend to differ at their ends."""
    return line if len(line) <= longest else f"{line[: longest // 2]}...{line[-longest // 2 :]}"
