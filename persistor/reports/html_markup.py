"""Builds HTML in which text is escaped unless it is marked as markup."""

import html
import re
from collections.abc import Iterable

# Controls, lone surrogates, and the overrides that would turn the text around them backwards.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_VOID = frozenset({"img", "input", "link", "meta"})


class Markup(str):
    """Text that is HTML already."""


Content = str | None | Iterable["Content"]


def tag(element: str, /, *content: Content, **attributes: str | bool | None) -> Markup:
    """`class_` is `class`, and `data_kind` is `data-kind`. None and False are left out."""
    start = element + "".join(
        f" {key.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{_escape(value)}"')
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{start}>" if element in _VOID else f"<{start}>{joined(content)}</{element}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if content is None or isinstance(content, str):
        return Markup(_escape(content or ""))
    return Markup("".join(map(joined, content)))


def table(headings: Iterable[str], rows: Iterable[Markup], kind: str) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading, scope="col") for heading in headings)))
    return tag("div", tag("table", head, tag("tbody", rows), class_=kind), class_="scrolls")


def spelt_out(text: str) -> str:
    """With an escape for each character that cannot be shown."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _escape(text: str) -> str:
    return html.escape(spelt_out(text))
