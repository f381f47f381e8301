"""Rows of text in aligned columns."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], widest: int | None = None) -> list[str]:
    """A line for each row. A cell longer than `widest` shifts only the rest of its own row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = [min(width, widest or width) for width in widths]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
