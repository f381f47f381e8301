"""The frame of an HTML report: one file, with its style and script, that loads nothing else."""

import base64
import hashlib
from importlib import resources

from persistor.reports.html_markup import Content, Markup, tag


def page(title: str, *content: Content, script: str | None = None) -> bytes:
    """`script` names a file of this package."""
    code = _asset(script) if script else Markup("")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_policy(code)),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"persistor: {title}"),
        tag("link", rel="icon", href="data:,"),
        tag("style", _asset("html.css")),
    )
    body = tag("body", content, tag("script", code) if script else None)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _asset(name: str) -> Markup:
    return Markup(resources.files("persistor.reports").joinpath(name).read_text(encoding="utf-8"))


def _policy(script: str) -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{digest}'"
    )
