"""Builds GitHub's Markdown, in which users' text stays text and the size has a limit.

Such text only ever stands in code, where no link, mention, image or HTML takes effect.
"""

import re
from collections.abc import Iterable, Sequence

from persistor.reports.html_markup import spelt_out

_LONGEST_NAME, _LONGEST_LINE, _MOST_LINES = 120, 400, 15


def code(text: str) -> str:
    """A span that may stand in a table's cell."""
    line = _shortened(spelt_out(text).replace("\n", "\\n"), _LONGEST_NAME)
    if not line.strip():
        return ""
    ticks = _ticks(line, 1)
    padded = f" {line} " if "`" in line else line
    return f"{ticks}{padded}{ticks}".replace("|", "\\|")


def code_block(text: str, most_lines: int = _MOST_LINES) -> str:
    lines = [_shortened(line, _LONGEST_LINE) for line in spelt_out(text).split("\n")]
    if len(lines) > most_lines:
        lines[most_lines:] = [f"... and {len(lines) - most_lines:,} more lines"]
    fence = _ticks(body := "\n".join(lines), 3)
    return f"{fence}text\n{body}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], total: int, room: int) -> str:
    """As many of the `total` rows as fit in `room` bytes. Empty where there are none."""
    lines = fitting(map(_row, rows), room)
    head = [_row(headings), _row(["---"] * len(headings))]
    return "\n".join([*head, *lines]) + left_out(total - len(lines), "rows") if total else ""


def fitting(parts: Iterable[str], room: int) -> list[str]:
    kept = []
    for part in parts:
        if (room := room - len(part.encode()) - 2) < 0:
            break
        kept.append(part)
    return kept


def left_out(count: int, what: str) -> str:
    return f"\n\n{count:,} more {what} are left out; `--json` has them all." if count else ""


def document(*parts: str) -> bytes:
    """It ends in an empty line, so that another may follow it."""
    return "".join(f"{part}\n\n" for part in parts if part).encode()


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _shortened(line: str, longest: int) -> str:
    """From the middle, since long names tend to differ at their ends."""
    return line if len(line) <= longest else f"{line[: longest // 2]}...{line[-longest // 2 :]}"
