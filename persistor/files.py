"""Files as people have them, and writes that never leave half a file."""

import codecs
import hashlib
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from persistor.errors import PersistorError, describe, did_you_mean

Stamp = tuple[int, int, int, int]

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def text_encoding(data: bytes) -> str:
    """The codec that reads the data, and keeps a byte order mark as its first character."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 text, with or without a byte order mark. Raises UnicodeError."""
    return data.decode(text_encoding(data)).removeprefix("\ufeff")


def refuse_missing(path: Path, error: type[PersistorError]) -> None:
    if not path.exists():
        try:
            os.fsencode(path)
        except UnicodeEncodeError as fault:
            raise error(describe(fault)) from fault
        siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(path.name, siblings) or " Check the path."
        raise error(f"{shown(path)} does not exist.{hint}")


def refuse_placeholder_file(path: Path, error: type[PersistorError]) -> None:
    """Raises for what stands where a file should be: nothing, a Git LFS pointer, a web page."""
    refuse_missing(path, error)
    if not path.is_file():
        raise error(f"{shown(path)} is not a file.")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise error(f"{shown(path)} is empty. Copy or download it again.")
    if is_lfs_pointer(start):
        raise error(f"{shown(path)} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise error(f"{shown(path)} is a web page. Download the raw file instead.")


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def shown(path: Path) -> str:
    """A path for a message: relative to the working directory where it lies below it."""
    try:
        return str(path.absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb", buffering=0) as file:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def file_stamp(path: Path) -> Stamp | None:
    """What changes whenever a file is written or replaced. None where there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_new(path: Path, chunks: Iterable[bytes]) -> str:
    """Writes a file that must not exist yet through to the disk, and gives its SHA-256."""
    digest = hashlib.sha256()

    def hashed(chunk: bytes) -> bytes:
        digest.update(chunk)
        return chunk

    _write_through(path, map(hashed, chunks))
    return digest.hexdigest()


def _write_through(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file whole or not at all, and keeps its permissions and any link to it."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        _write_through(partial, [content] if isinstance(content, bytes) else content)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(file: str) -> bool:
    """Whether a path with forward slashes is what a killed `write_atomically` leaves."""
    return bool(re.search(r"(^|/)\.[0-9a-f]{32}\.partial$", file))
