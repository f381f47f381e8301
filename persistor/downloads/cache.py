"""Finds a model in the download cache, fetches it into the cache, and reads tf_model.txt.

Each URL has a folder in the cache, named by the URL's hash, with one file that is not hidden.
A pointer is the tf_model.txt that a fixture stores in place of a downloaded graph.
"""

import contextlib
import hashlib
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from persistor.atomic import locked
from persistor.downloads.archives import is_archive, is_keras_archive, name_in_gzipped_tar, unpack
from persistor.errors import FixtureError, ModelError
from persistor.files import file_digest, is_lfs_pointer, read_text, shown
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.fixtures.stored import graph_file
from persistor.manifest.spec import Download
from persistor.results import Cause
from persistor.urls import public_url

# persistor downloads only from the first, since download.tensorflow.org has an invalid certificate.
_TENSORFLOW_ADDRESSES = (
    "https://storage.googleapis.com/download.tensorflow.org/",
    "https://download.tensorflow.org/",
    "http://download.tensorflow.org/",
)
_HUB_HOSTS = ("tfhub.dev", "hub.tensorflow.google.cn")
_HUB_QUERY = "tf-hub-format=compressed"
_GZIP_MAGIC = b"\x1f\x8b"
_MODEL_ENDINGS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".json", ".zip", ".tar", ".gz", ".tgz")
# A GraphDef starts with a node's length, its name's length, its name and its op. A SavedModel, a
# MetaGraph and a text graph, which may all be called .pb, do not.
_FIRST_NODE = re.compile(rb"(\n[\x80-\xff]*[\x00-\x7f]){2}[\w./>-]+\x12")
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]")
# Every model format has a control character or a brace in its first bytes.
_SIGN_OF_A_MODEL = re.compile(rb"[{\x00-\x08]")


class ModelUnavailableError(ModelError):
    """A fixture's model is not on this machine. Commands skip the fixture, and do not fail it."""


class NotDownloadedError(ModelUnavailableError):
    """The model is not in the cache, and the network may not be used."""


class _WebPageError(ModelError):
    """The server sent a web page, such as a login form, in place of the file."""


@dataclass(frozen=True)
class UnpinnedDownload(Cause):
    """A download has no checksum, so the file at its URL could change unnoticed."""

    sha256: str


@dataclass(frozen=True)
class CachedModel:
    """A downloaded model that has passed its checksum, if it has one."""

    download: Download
    file: Path
    """The file that was downloaded, which may be an archive."""
    checksums: dict[str, str]
    path: Path
    """The path of the model: `file` itself, or the model unpacked from that archive."""
    member: str | None

    @property
    def warnings(self) -> tuple[UnpinnedDownload, ...]:
        return () if _has_checksum(self.download) else (UnpinnedDownload(self.checksums["sha256"]),)

    @property
    def pointer(self) -> bytes | None:
        """The content for tf_model.txt, the file that a fixture stores in place of its graph.

        It is None if the URL may contain a secret, or Deeplearning4j could not load the download.
        """
        url, md5 = self.download.url, self.checksums["md5"]
        is_graph = self.path.is_file() and _FIRST_NODE.match(_first_bytes(self.path))
        if url != public_url(url) or not is_graph:
            return None
        if self.member is None:
            return f"{url}\n{md5}\n".encode() if url.endswith(".pb") else None
        if not url.endswith((".tar.gz", ".tgz")):
            return None
        member = name_in_gzipped_tar(self.file, self.member)
        return f"{url}\n{md5}\n{member}\n".encode() if member else None


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    download: Path | None = None
    """The model in the cache, if the folder has tf_model.txt in place of a graph."""


def cache_folder() -> Path:
    if own := os.environ.get("PERSISTOR_CACHE"):
        return Path(own).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "persistor"


def obtain(download: Download, fetch: bool) -> CachedModel:
    """Returns a model from the cache. If the model is missing and `fetch` is true, downloads it."""
    model = _obtain(download, fetch)
    if download.member and model.member is None:
        raise ModelError(
            f"{model.file.name} is not a tar or zip archive. Remove `member` from the manifest."
        )
    return model


def find_stored_model(folder: Path, fetch: bool) -> StoredModel:
    """Finds the model of the fixture in `folder`: its own graph, a shared graph or a download.

    Raises ModelUnavailableError if the fixture stores no graph or its download is not cached.
    """
    if (folder / GRAPH_FILE).exists():
        return StoredModel(folder)
    if (folder / DOWNLOAD_FILE).exists():
        # Deeplearning4j's tf_model.txt files name a member even if the download is not an archive.
        return StoredModel(folder, _obtain(_read_pointer(folder / DOWNLOAD_FILE), fetch).path)
    if (graph := graph_file(folder)).name == GRAPH_FILE:
        raise ModelUnavailableError(
            f"the fixture stores no {GRAPH_FILE}, so it has no graph. Use `persistor check`, which "
            "runs the model itself."
        )
    if not graph.exists():
        raise FixtureError(
            f"the graph {shown(graph)} is missing. Several fixtures share that file, so copy their "
            "whole parent folder, or run `persistor generate`."
        )
    return StoredModel(folder)


def _read_pointer(path: Path) -> Download:
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    with contextlib.suppress(ValueError):
        url, md5, *member = lines
        if len(member) < 2 and urlsplit(url).scheme in ("http", "https"):
            return Download(url, md5=md5.lower(), member=member[0] if member else None)
    raise ModelError(
        f"{path.name} must hold an http(s) URL on line 1 and an MD5 checksum on line 2. For an "
        "archive, line 3 can give the path of the model inside the archive."
    )


def _obtain(download: Download, fetch: bool) -> CachedModel:
    found = _find_in_cache(download)
    if found is None and not fetch:
        is_cached = bool(_cached_files(download.url))
        state = "is cached with another checksum" if is_cached else "is not in the cache"
        raise NotDownloadedError(f"{_url_name(download.url)} {state}. Pass --fetch to download it.")
    file, checksums = found or _fetch(download)
    if is_archive(file) and (download.member or not is_keras_archive(file)):
        unpacked = file.with_name(f".unpacked-{checksums['sha256'][:16]}")
        return CachedModel(download, file, checksums, *unpack(file, download.member, unpacked))
    return CachedModel(download, file, checksums, file, None)


def _find_in_cache(download: Download) -> tuple[Path, dict[str, str]] | None:
    for file in _cached_files(download.url):
        if not _checksum_mismatch(download, checksums := _checksums(file)):
            return file, checksums
    return None


def _cached_files(url: str) -> list[Path]:
    files = (file for address in _equivalent_urls(url) for file in _folder(address).glob("[!.]*"))
    return [file for file in files if file.is_file() and not _is_web_page(file)]


def _fetch(download: Download) -> tuple[Path, dict[str, str]]:
    url = _equivalent_urls(download.url)[0]
    folder = _folder(url)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, exclusive=True):
        if found := _find_in_cache(download):
            return found  # Another run fetched it while this one waited for the lock.
        *earlier, last = _urls_to_try(url)
        for address in earlier:
            with contextlib.suppress(_WebPageError):
                return _fetch_from(download, address, folder)
        return _fetch_from(download, last, folder)


def _fetch_from(
    download: Download, url: str, folder: Path, may_resume: bool = True
) -> tuple[Path, dict[str, str]]:
    from persistor.downloads.transfer import Transfer  # requests is slow to import.

    partial = folder / f".incomplete-{_folder(url).name}"
    transfer = Transfer(url, partial, _has_checksum(download))
    name = _url_name(url)
    headers = transfer.complete(name, may_resume)
    if not name.endswith(_MODEL_ENDINGS):
        name = _safe_name(headers.name or "") or name
    try:
        if _needs_decompressing(download, partial, name, headers.encoding):
            transfer.decompress()
        checksums = _checksums(partial)
        _check_content(download, partial, headers.content_type, checksums)
        file = partial.replace(folder / name)
    except ModelError:
        if not transfer.was_resumed:
            raise
        # The file may have changed between the two parts.
        return _fetch_from(download, url, folder, may_resume=False)
    finally:
        transfer.discard()
    for superseded in set(folder.glob("[!.]*")) - {file}:
        superseded.unlink()
    return file, checksums


def _needs_decompressing(download: Download, file: Path, name: str, encoding: str) -> bool:
    """Whether the server compressed the file for the transfer, although we asked it not to."""
    # The header may also list words that are no compression, such as `aws-chunked`.
    compressions = re.findall(r"\b(?:gzip|deflate|br|zstd|compress)\b", encoding)
    if compressions not in ([], ["gzip"], ["deflate"]):
        raise ModelError(
            f"{public_url(download.url)} was sent with the unsupported encoding '{encoding}'. "
            "Download the model yourself, and use its local path in place of the URL."
        )
    if compressions != ["gzip"] or not _first_bytes(file).startswith(_GZIP_MAGIC):
        return compressions == ["deflate"]
    # Some servers give the gzip encoding to a .tar.gz file that they send unchanged.
    if _has_checksum(download):
        return bool(_checksum_mismatch(download, _checksums(file)))
    return not (name.endswith((".gz", ".tgz")) and is_archive(file))


def _check_content(
    download: Download, file: Path, content_type: str, checksums: dict[str, str]
) -> None:
    url, start = public_url(download.url), _first_bytes(file)
    if _is_web_page(file, content_type):
        raise _WebPageError(
            f"{url} gives a web page, not a model. Nothing was kept. "
            "Use a URL that downloads the raw file without a login."
        )
    if not start or is_lfs_pointer(start):
        what = "a Git LFS pointer" if start else "an empty file"
        raise ModelError(f"{url} gives {what}. Nothing was kept. Use the URL of the raw file.")
    if mismatch := _checksum_mismatch(download, checksums):
        raise ModelError(
            f"{url} fails its checksum: {mismatch}. Nothing was kept. "
            "Check the URL and the checksum."
        )


def _is_web_page(file: Path, content_type: str = "") -> bool:
    """Whether `file` is HTML or XML. The bytes decide first, as `content_type` is often wrong."""
    start = _first_bytes(file)
    if start.startswith(_GZIP_MAGIC):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, 4096)
    is_html_text = content_type == "text/html" and not _SIGN_OF_A_MODEL.search(start)
    return bool(_MARKUP.match(start)) or is_html_text


def _first_bytes(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4096)


def _has_checksum(download: Download) -> bool:
    return bool(download.md5 or download.sha256)


def _checksums(file: Path) -> dict[str, str]:
    return {algorithm: file_digest(file, algorithm) for algorithm in ("md5", "sha256")}


def _checksum_mismatch(download: Download, checksums: dict[str, str]) -> str | None:
    for algorithm, expected in (("md5", download.md5), ("sha256", download.sha256)):
        if expected and expected != checksums[algorithm]:
            return f"its {algorithm} is {checksums[algorithm]}, not {expected}"
    return None


def _equivalent_urls(url: str) -> list[str]:
    """Returns all known URLs of the same file as `url`. The first is the one to download from."""
    for address in _TENSORFLOW_ADDRESSES:
        if url.startswith(address):
            return [other + url.removeprefix(address) for other in _TENSORFLOW_ADDRESSES]
    return [url]


def _urls_to_try(url: str) -> list[str]:
    """Returns the URLs to request, in order. For TF Hub, a query is added to ask for an archive."""
    parts = urlsplit(url)
    if "tf-hub-format=" in parts.query or parts.path.endswith(_MODEL_ENDINGS):
        return [url]
    archive = parts._replace(query="&".join(filter(None, [parts.query, _HUB_QUERY]))).geturl()
    return [archive] if parts.hostname in _HUB_HOSTS else [url, archive]


def _folder(url: str) -> Path:
    return cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:16]


def _url_name(url: str) -> str:
    return _safe_name(urlsplit(public_url(url)).path) or "model"


def _safe_name(path: str) -> str:
    name = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", path)[-1])[-100:]
    # A file system allows 255 bytes, and a leading dot marks the cache's own files.
    return name.encode()[-255:].decode(errors="ignore").lstrip(".")
