"""A tensor's name as a path inside an archive."""

import re
from collections.abc import Iterable
from urllib.parse import quote

_UNSAFE = re.compile(r"[\x00-\x1f\x7f%\\\ud800-\udfff]")


def archive_keys(names: Iterable[str]) -> dict[str, str]:
    """Each name as it is, but percent-encoded where it would be no path, or clash with one."""
    known = set(names)
    return {name: _key(name, known) for name in sorted(known)}


def _key(name: str, names: set[str]) -> str:
    parts = name.split("/")
    key = _UNSAFE.sub(lambda unsafe: quote(unsafe[0], safe="", errors="surrogatepass"), name)
    lies_in_a_tensor = any("/".join(parts[:end]) in names for end in range(1, len(parts)))
    if lies_in_a_tensor or not {"", ".", ".."}.isdisjoint(parts):
        return key.replace("/", "%2F").replace(".", "%2E") or "%"
    return key
