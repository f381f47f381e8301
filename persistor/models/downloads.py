"""The cache of downloaded models. Nothing here loads TensorFlow."""

import hashlib
import http.client
import os
import re
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tqdm import tqdm

from persistor.errors import ModelError
from persistor.files import file_digest, write_atomically
from persistor.manifest.recipe import Download
from persistor.models.archives import MAX_ARCHIVE_BYTES, is_archive, spelling_in_gzipped_tar, unpack

_TIMEOUT_SECONDS = 60
# A GraphDef opens with a node's length, its name's length, its name and its op. A SavedModel, a
# MetaGraph and a text graph, which may all be called .pb, do not.
_FIRST_NODE = re.compile(rb"(\n[\x80-\xff]*[\x00-\x7f]){2}[\w./>-]+\x12")


class NotDownloadedError(ModelError):
    """The model is not in the cache, and the network may not be used."""


@dataclass(frozen=True)
class Cached:
    path: Path
    """The model itself, unpacked if need be."""
    warnings: tuple[str, ...]
    url: str
    md5: str
    file: Path
    """What was downloaded."""
    member: str | None

    @property
    def pointer(self) -> bytes | None:
        """The content of tf_model.txt, or None where the Java reader could not load the model."""
        if not _is_binary_graph(self.path):
            return None
        # The Java reader goes by the end of the whole URL, query included.
        if self.member is None:
            return f"{self.url}\n{self.md5}\n".encode() if self.url.endswith(".pb") else None
        if not self.url.endswith((".tar.gz", ".tgz")):
            return None
        member = spelling_in_gzipped_tar(self.file, self.member)
        return f"{self.url}\n{self.md5}\n{member}\n".encode() if member else None


class _Pointed(Download):
    """A download from tf_model.txt, whose third line means nothing unless it is an archive."""


def cache_folder() -> Path:
    if own := os.environ.get("PERSISTOR_CACHE"):
        return Path(own).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "persistor"


def obtain(download: Download, fetch: bool) -> Cached:
    """The model from the cache, checked against its checksum. Only `fetch` uses the network."""
    name = re.sub(r"[^\w.-]", "_", urlsplit(download.url).path.rpartition("/")[2])[-100:]
    folder = cache_folder() / hashlib.sha256(download.url.encode()).hexdigest()[:16]
    file = folder / (name.lstrip(".") or "model")
    sums = _checksums(file) if file.is_file() else None
    if sums is None or _mismatch(download, sums):
        if not fetch:
            state = "is not in the cache" if sums is None else "is cached with another checksum"
            raise NotDownloadedError(f"{file.name} {state}. Pass --fetch to download it.")
        sums = _fetch(download, file)
    path, member = file, None
    if is_archive(file):
        path, member = unpack(file, download.member, folder / f".unpacked-{sums['sha256'][:16]}")
    elif download.member and not isinstance(download, _Pointed):
        raise ModelError(f"{file.name} is not a tar or zip archive. Remove `member`.")
    unpinned = f"the download has no checksum. Pin it with `sha256: {sums['sha256']}`."
    warnings = () if download.md5 or download.sha256 else (unpinned,)
    return Cached(path, warnings, download.url, sums["md5"], file, member)


def read_pointer(path: Path) -> Download:
    """The download that a fixture's tf_model.txt names."""
    text = path.read_text("utf-8-sig", errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) not in (2, 3) or urlsplit(lines[0]).scheme not in ("http", "https"):
        raise ModelError(f"{path.name} must hold an http(s) URL, an MD5 and, optionally, a member.")
    return _Pointed(lines[0], md5=lines[1].lower(), member=lines[2] if len(lines) == 3 else None)


def _is_binary_graph(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_FIRST_NODE.match(file.read(4096)))


def _checksums(file: Path) -> dict[str, str]:
    return {algorithm: file_digest(file, algorithm) for algorithm in ("md5", "sha256")}


def _mismatch(download: Download, sums: dict[str, str]) -> str | None:
    for algorithm, expected in (("md5", download.md5), ("sha256", download.sha256)):
        if expected and expected != sums[algorithm]:
            return f"its {algorithm} is {sums[algorithm]}, not {expected}"
    return None


def _fetch(download: Download, file: Path) -> dict[str, str]:
    sums: dict[str, str] = {}

    def checked_chunks() -> Iterator[bytes]:
        digests = [hashlib.md5(usedforsecurity=False), hashlib.sha256()]
        for chunk in _chunks(download.url, file.name):
            for digest in digests:
                digest.update(chunk)
            yield chunk
        sums.update({digest.name: digest.hexdigest() for digest in digests})
        if fault := _mismatch(download, sums):
            raise ModelError(
                f"{download.url} fails its checksum: {fault}. Nothing was kept. "
                "Check the URL and the checksum."
            )

    write_atomically(file, checked_chunks())
    return sums


def _chunks(url: str, label: str) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            total, received = int(response.headers.get("Content-Length") or 0), 0
            with tqdm(
                total=total or None, desc=label, unit="B", unit_scale=True, disable=None
            ) as bar:
                while max(total, received) <= MAX_ARCHIVE_BYTES and (
                    chunk := response.read(1 << 18)
                ):
                    received += len(chunk)
                    bar.update(len(chunk))
                    yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ModelError(
            f"cannot download {url}: {error}. Check the URL and the network."
        ) from error
    if max(total, received) > MAX_ARCHIVE_BYTES:
        raise ModelError(f"{url} is over the limit of {MAX_ARCHIVE_BYTES >> 30} GiB.")
    if received < total:
        raise ModelError(f"{url} broke off after {received:,} of {total:,} bytes. Try again.")
