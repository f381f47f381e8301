"""Reads users' files, hashes files, and writes them so that no half-written file is left."""

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from persistor.errors import PersistorError, UsageError, describe, did_you_mean

if TYPE_CHECKING:
    from bs4.dammit import UnicodeDammit

Stamp = tuple[int, int, int, int]


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes())


def read_named_text(path: Path, most_bytes: int) -> str:
    """Reads a text file that an option names. Raises a UsageError if that is impossible."""
    check_exists(path, UsageError)
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {describe(error)}") from error
    if len(data) > most_bytes:
        raise UsageError(f"{shown(path)} is over {most_bytes >> 20:,} MiB, which is the limit.")
    if "\0" in (text := decode_text(data)):
        raise UsageError(
            f"{shown(path)} is binary, or UTF-16 without a byte order mark. Save it as UTF-8."
        )
    return text


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, Windows-1252, or any Unicode encoding that has a byte order mark."""
    return _decoded(data).unicode_markup or ""


def encode_like(text: str, original: bytes) -> bytes:
    """Encodes text with the byte order mark and encoding of `original`, or else as UTF-8."""
    decoded = _decoded(original)
    mark = original.removesuffix(decoded.markup)
    return mark + text.encode((mark and decoded.original_encoding) or "utf-8")


def _decoded(data: bytes) -> "UnicodeDammit":
    from bs4.dammit import UnicodeDammit  # Slow to import, and many commands read no text.

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns even of an empty file.
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])


def check_exists(path: Path, error: type[PersistorError]) -> None:
    """Raises `error` for a missing path, and suggests a similar name from the same folder."""
    if not path.exists():
        try:
            os.fsencode(path)
        except UnicodeEncodeError as fault:
            raise error(describe(fault)) from fault
        siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(path.name, siblings) or " Check the path."
        raise error(f"{shown(path)} does not exist.{hint}")


def check_has_content(path: Path, error: type[PersistorError]) -> None:
    """Raises `error` if the file is missing or empty, or is a Git LFS pointer or a web page."""
    check_exists(path, error)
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
    """Formats a path for a message. A path inside the working directory is shown as relative."""
    try:
        return str(path.absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def file_stamp(path: Path) -> Stamp | None:
    """Returns a value that changes whenever the file is written, or None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_new(path: Path, chunks: Iterable[bytes], *, sync: bool = True) -> str:
    """Writes a file that must not exist yet, and returns the SHA-256 of the content."""
    digest = hashlib.sha256()

    def hashed(chunk: bytes) -> bytes:
        digest.update(chunk)
        return chunk

    _write(path, map(hashed, chunks), sync=sync)
    return digest.hexdigest()


def _write(path: Path, chunks: Iterable[bytes], *, sync: bool = True) -> None:
    with path.open("xb") as file:
        file.writelines(chunks)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file completely or not at all. Permissions stay, and symlinks keep working."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        _write(partial, [content] if isinstance(content, bytes) else content)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(file: str) -> bool:
    """Whether this POSIX path is a temporary file that a killed `write_atomically` left."""
    return bool(re.search(r"(^|/)\.[0-9a-f]{32}\.partial$", file))
