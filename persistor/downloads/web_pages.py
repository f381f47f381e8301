"""Tells a page for people, such as a login or an error, from a downloaded model."""

import contextlib
import re
import zlib
from pathlib import Path

from persistor.errors import ModelError

_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]")
# Every model has a control character or a brace early on.
_SIGN_OF_A_MODEL = re.compile(rb"[{\x00-\x08]")


class WebPageError(ModelError):
    """The server sent a page for people in place of the file."""


def is_web_page(file: Path, content_type: str = "") -> bool:
    """Whether it is a page. The content decides, since servers mislabel models and pages."""
    with file.open("rb") as opened:
        start = opened.read(4096)
    if start.startswith(b"\x1f\x8b"):  # Some servers compress a page although asked not to.
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, 4096)
    is_called_a_page = content_type == "text/html"
    return bool(_MARKUP.match(start)) or (is_called_a_page and not _SIGN_OF_A_MODEL.search(start))
