"""Downloads one URL into a file, with retries.

An interrupted download is resumed only if a change of the file on the server would be noticed:
either the server confirms a strong ETag, or the caller will verify a checksum.
"""

import contextlib
import email.message
import http.client
import json
import logging
import os
import re
import ssl
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from persistor.downloads.archives import MAX_ARCHIVE_BYTES
from persistor.errors import ModelError
from persistor.files import write_atomically
from persistor.urls import public_url

_RETRIES = 3
_BACKOFF_SECONDS = 0.5
_TIMEOUT_SECONDS = 60
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 2**16


@dataclass(frozen=True)
class FileHeaders:
    name: str | None
    content_type: str
    encoding: str
    size: int | None
    strong_etag: str | None
    """The ETag header. None if it is missing or weak, since a weak one can hide a change."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return min(super().parse_retry_after(retry_after), _TIMEOUT_SECONDS)
        except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return 0  # urllib3 then waits for its usual back-off time.


class Transfer:
    """Downloads `url` into `file`. After a failure the partial file stays, so a run can resume."""

    def __init__(self, url: str, file: Path, has_checksum: bool) -> None:
        self.file = file
        self.was_resumed = False
        self._url, self._shown_url, self._has_checksum = url, public_url(url), has_checksum
        self._headers_file = file.with_name(f"{file.name}.json")

    def complete(self, label: str, may_resume: bool) -> FileHeaders:
        """Downloads the missing bytes, still compressed. `label` is shown on the progress bar."""
        headers = self._saved_headers()
        failures = furthest = 0
        with _session() as session:
            while failures < _RETRIES:
                with self._request(session, headers if may_resume else None) as response:
                    if response.status_code == 200 or headers is None:
                        headers = self._start_again(response)
                    is_whole = self._receive(response, headers, label)
                if is_whole:
                    return headers
                failures = 0 if self._received() > furthest else failures + 1
                furthest = max(furthest, self._received())
        size = f" of {headers.size:,}" if headers and headers.size else ""
        raise ModelError(
            f"the download of {self._shown_url} broke off after {self._received():,}{size} bytes. "
            "Try again."
        )

    def decompress(self) -> None:
        """Decompresses the downloaded file in place, for the gzip and deflate HTTP encodings."""
        try:
            write_atomically(self.file, self._within_limit(_decompressed(self.file), 0))
        except zlib.error:
            raise ModelError(
                f"{self._shown_url} was sent compressed, and the data is damaged or incomplete. "
                "Try again."
            ) from None

    def discard(self) -> None:
        self.file.unlink(missing_ok=True)
        self._headers_file.unlink(missing_ok=True)

    def _received(self) -> int:
        return self.file.stat().st_size if self.file.is_file() else 0

    def _saved_headers(self) -> FileHeaders | None:
        try:
            return FileHeaders(**json.loads(self._headers_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _request(self, session: requests.Session, first: FileHeaders | None) -> requests.Response:
        """Requests only the missing bytes if resuming is safe, and otherwise the whole file."""
        if first and (first.strong_etag or self._has_checksum) and (start := self._received()):
            condition = {"If-Range": first.strong_etag} if first.strong_etag else {}
            response = self._get(session, {"Range": f"bytes={start}-", **condition})
            if response.status_code == 200:
                return response
            if self._is_continuation(response, first):
                self.was_resumed = True
                return response
            response.close()
        response = self._get(session, {})
        if (status := response.status_code) != 200:
            response.close()
            phrase = http.client.responses.get(status, "")
            raise self._failure(f"the server answers {status} {phrase}".rstrip())
        return response

    def _get(self, session: requests.Session, headers: dict[str, str]) -> requests.Response:
        try:
            return session.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            reason = _root_cause(error)
        # Raised outside the handler, so that no chained exception holds the whole URL.
        raise self._failure(reason)

    def _failure(self, reason: str) -> ModelError:
        return ModelError(
            f"cannot download {self._shown_url}: {reason}. Check the URL and the network."
        )

    def _is_continuation(self, response: requests.Response, first: FileHeaders) -> bool:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code != 206 or span is None:
            return False
        now = _file_headers(response)
        # A server may ignore If-Range, so its response has to name the same ETag.
        is_verified = self._has_checksum or now.strong_etag == first.strong_etag
        is_adjacent = span.groups() == (str(self._received()), str(first.size))
        return is_verified and is_adjacent and now.encoding == first.encoding

    def _start_again(self, response: requests.Response) -> FileHeaders:
        headers = _file_headers(response)
        self.discard()
        self.was_resumed = False
        self._check_size(headers.size or 0)
        write_atomically(self._headers_file, json.dumps(asdict(headers)).encode())
        return headers

    def _receive(self, response: requests.Response, headers: FileHeaders, label: str) -> bool:
        """Appends the response's body to the file. Returns whether the download is now complete."""
        start = self._received()
        bar = tqdm(
            desc=label, initial=start, total=headers.size, unit="B", unit_scale=True, disable=None
        )
        chunks = response.raw.stream(_CHUNK_BYTES, decode_content=False)
        try:
            with bar, self.file.open("ab") as file:
                for chunk in self._within_limit(chunks, start):
                    bar.update(file.write(chunk))
        except urllib3.exceptions.HTTPError:
            return False
        return headers.size in (None, self._received())

    def _within_limit(self, chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
        for chunk in chunks:
            size += len(chunk)
            self._check_size(size)
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > MAX_ARCHIVE_BYTES:
            self.discard()
            raise ModelError(
                f"{self._shown_url} is over the limit of {MAX_ARCHIVE_BYTES >> 30} GiB. "
                "Download the model yourself, and use its local path in place of the URL."
            )


@contextlib.contextmanager
def _session() -> Iterator[requests.Session]:
    retry = _Retry(
        total=_RETRIES,
        other=0,  # Retrying does not help with a bad certificate.
        backoff_factor=_BACKOFF_SECONDS,
        status_forcelist=_TEMPORARY_STATUSES,
        raise_on_status=False,
    )
    with requests.Session() as session, contextlib.ExitStack() as undo:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        session.headers["Accept-Encoding"] = "identity"
        # The system's CA bundle includes a company's own certificates. The `requests` one does not.
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile
        session.verify = bundle or True
        log = logging.getLogger("urllib3")  # It logs each retry with the URL's query.
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        yield session


def _file_headers(response: requests.Response) -> FileHeaders:
    parsed = email.message.Message()
    for key in ("Content-Disposition", "Content-Type"):
        parsed[key] = response.headers.get(key, "")
    length, etag = response.headers.get("Content-Length", ""), response.headers.get("ETag", "")
    return FileHeaders(
        name=parsed.get_filename(),
        content_type=parsed.get_content_type(),
        encoding=response.headers.get("Content-Encoding", "").strip().lower(),
        size=int(length) if length.isdecimal() else None,
        strong_etag=etag if etag.startswith('"') else None,
    )


def _decompressed(path: Path) -> Iterator[bytes]:
    gzip_or_zlib = 32 + zlib.MAX_WBITS
    decoder = zlib.decompressobj(gzip_or_zlib)
    with path.open("rb") as file:
        while data := decoder.unused_data or file.read(_CHUNK_BYTES):
            if decoder.eof:  # A gzip stream may have several members.
                decoder = zlib.decompressobj(gzip_or_zlib)
            yield decoder.decompress(data)
    if not decoder.eof:
        raise zlib.error


def _root_cause(error: BaseException) -> str:
    """Describes the innermost cause of `error`, without the URL, which may contain a secret."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.rstrip(".")
    return f"the request failed with {type(error).__name__}"
