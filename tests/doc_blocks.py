"""The code blocks of a page under docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    """The language and text of each fenced block, in order."""
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def save_if_a_file(text):
    """Saves a block whose first line is a comment that names its file, and gives the path."""
    if named := re.match(r"(?:#|//) (\S+\.\w+)\n", text):
        path = Path(named[1])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path
    return None
