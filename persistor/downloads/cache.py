"""The cache of downloaded models. Nothing here loads TensorFlow."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from persistor.atomic import locked
from persistor.downloads.archives import (
    is_archive,
    is_keras_archive,
    spelling_in_gzipped_tar,
    unpack,
)
from persistor.downloads.web_pages import WebPageError, is_web_page
from persistor.errors import ModelError
from persistor.files import decode_text, file_digest
from persistor.manifest.recipe import Download

# The first is the one to ask: the old host's certificate is not valid for its name.
_TENSORFLOW_ADDRESSES = (
    "https://storage.googleapis.com/download.tensorflow.org/",
    "https://download.tensorflow.org/",
    "http://download.tensorflow.org/",
)
_HUB_HOSTS = ("tfhub.dev", "hub.tensorflow.google.cn")
_HUB_QUERY = "tf-hub-format=compressed"
_FILE_ENDINGS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".json", ".zip", ".tar", ".gz", ".tgz")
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
    copies = _copies(download.url)
    found = _matching(download, copies)
    if found is None and not fetch:
        state = "is cached with another checksum" if copies else "is not in the cache"
        raise NotDownloadedError(f"{_own_name(download.url)} {state}. Pass --fetch to download it.")
    file, sums = found or _fetch(download)
    path, member = file, None
    if is_archive(file) and (download.member or not is_keras_archive(file)):
        unpacked = file.with_name(f".unpacked-{sums['sha256'][:16]}")
        path, member = unpack(file, download.member, unpacked)
    elif download.member and not isinstance(download, _Pointed):
        raise ModelError(f"{file.name} is not a tar or zip archive. Remove `member`.")
    unpinned = f"the download has no checksum. Pin it with `sha256: {sums['sha256']}`."
    warnings = () if download.md5 or download.sha256 else (unpinned,)
    return Cached(path, warnings, download.url, sums["md5"], file, member)


def read_pointer(path: Path) -> Download:
    """The download that a fixture's tf_model.txt names."""
    text = decode_text(path.read_bytes(), errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) not in (2, 3) or urlsplit(lines[0]).scheme not in ("http", "https"):
        raise ModelError(f"{path.name} must hold an http(s) URL, an MD5 and, optionally, a member.")
    return _Pointed(lines[0], md5=lines[1].lower(), member=lines[2] if len(lines) == 3 else None)


def _is_binary_graph(path: Path) -> bool:
    return path.is_file() and bool(_FIRST_NODE.match(_start(path)))


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4096)


def _checksums(file: Path) -> dict[str, str]:
    return {algorithm: file_digest(file, algorithm) for algorithm in ("md5", "sha256")}


def _mismatch(download: Download, sums: dict[str, str]) -> str | None:
    for algorithm, expected in (("md5", download.md5), ("sha256", download.sha256)):
        if expected and expected != sums[algorithm]:
            return f"its {algorithm} is {sums[algorithm]}, not {expected}"
    return None


def _spellings(url: str) -> list[str]:
    """The addresses of one file, with the one to ask first."""
    for address in _TENSORFLOW_ADDRESSES:
        if url.startswith(address):
            return [other + url.removeprefix(address) for other in _TENSORFLOW_ADDRESSES]
    return [url]


def _folder(url: str) -> Path:
    return cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:16]


def _safe_name(path: str) -> str:
    name = re.sub(r"[^\w.-]", "_", path.rpartition("/")[2])[-100:]
    # A file system allows 255 bytes, and names with a dot in front are the cache's own.
    return name.encode()[-255:].decode(errors="ignore").lstrip(".")


def _own_name(url: str) -> str:
    return _safe_name(urlsplit(url).path) or "model"


def _copies(url: str) -> list[Path]:
    """The cached files of a URL. Each address has a folder, with one file that is not hidden."""
    files = (file for address in _spellings(url) for file in _folder(address).glob("[!.]*"))
    return [file for file in files if file.is_file() and not is_web_page(file)]


def _matching(download: Download, files: list[Path]) -> tuple[Path, dict[str, str]] | None:
    summed = ((file, _checksums(file)) for file in files)
    return next(((file, sums) for file, sums in summed if not _mismatch(download, sums)), None)


def _fetch(download: Download) -> tuple[Path, dict[str, str]]:
    url = _spellings(download.url)[0]
    folder = _folder(url)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, exclusive=True):
        if found := _matching(download, _copies(url)):
            return found  # Another run fetched it while this one waited.
        *pages, last = _addresses_to_try(url)
        for address in pages:
            with contextlib.suppress(WebPageError):
                return _fetch_from(download, address, folder)
        return _fetch_from(download, last, folder)


def _addresses_to_try(url: str) -> list[str]:
    """The addresses to ask, in turn. TF Hub gives a page unless the query asks for an archive."""
    parts = urlsplit(url)
    if "tf-hub-format=" in parts.query or parts.path.endswith(_FILE_ENDINGS):
        return [url]
    archive = parts._replace(query="&".join(filter(None, [parts.query, _HUB_QUERY]))).geturl()
    return [archive] if parts.hostname in _HUB_HOSTS else [url, archive]


def _fetch_from(download: Download, url: str, folder: Path) -> tuple[Path, dict[str, str]]:
    from persistor.downloads.transfer import Transfer  # Most runs are spared importing requests.

    transfer = Transfer(url, folder / f".incomplete-{_folder(url).name}")
    is_pinned, is_resumed = bool(download.md5 or download.sha256), transfer.received() > 0
    served = transfer.complete(_own_name(url), is_pinned)
    sums = _checksums(transfer.file)
    try:
        if fault := _fault(download, transfer.file, sums):
            if not is_resumed:
                raise ModelError(fault)
            transfer.discard()  # What an earlier run left may be to blame.
            return _fetch_from(download, url, folder)
        file = transfer.file.replace(folder / _name_to_keep(url, served.name, transfer.file))
    finally:
        transfer.discard()
    for superseded in set(folder.glob("[!.]*")) - {file}:
        superseded.unlink()
    return file, sums


def _fault(download: Download, file: Path, sums: dict[str, str]) -> str | None:
    start = _start(file)
    if not start or start.startswith(b"version https://git-lfs"):
        what = "a Git LFS pointer" if start else "an empty file"
        return f"{download.url} gives {what}. Nothing was kept. Give the address of the raw file."
    if mismatch := _mismatch(download, sums):
        return (
            f"{download.url} fails its checksum: {mismatch}. Nothing was kept. "
            "Check the URL and the checksum."
        )
    return None


def _name_to_keep(url: str, served_name: str | None, file: Path) -> str:
    """The server's name, but for a bare model that opens under the URL's.

    That one's name is a key in the records of stored goldens, which another would make stale.
    """
    own, served = _own_name(url), _safe_name((served_name or "").replace("\\", "/"))
    if not served or own.endswith((".keras", ".pbtxt", ".txt")):
        return own
    needs_ending = served.endswith(".pbtxt") and not _start(file).lstrip().startswith(b"node")
    return served if needs_ending or is_archive(file) else own
