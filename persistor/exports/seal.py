"""An export carries its own digest, which tells it from a file that a user made or changed."""

import hashlib
import re
from collections.abc import Mapping

Files = Mapping[str, bytes]

_MARK = b"exported by persistor; sha256 "
_SEAL = re.compile(re.escape(_MARK) + rb"[0-9a-f]{64}")
BLANK_SEAL = _MARK + b"0" * 64
"""Each layout puts this where its readers allow a remark."""


def sealed(files: Files) -> dict[str, bytes]:
    seal = _seal_of(files)
    return {path: content.replace(BLANK_SEAL, seal) for path, content in files.items()}


def is_untouched(files: Files) -> bool:
    """Whether these are all the files of an export, just as it was written."""
    seals = {seal for content in files.values() for seal in _SEAL.findall(content)}
    return any(
        seal == _seal_of({path: data.replace(seal, BLANK_SEAL) for path, data in files.items()})
        for seal in seals
    )


def _seal_of(files: Files) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(path.encode(errors="surrogatepass") + hashlib.sha256(files[path]).digest())
    return _MARK + digest.hexdigest().encode()
