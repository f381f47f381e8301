"""Copies one URL into a file, with retries, and goes on from where an earlier try broke off."""

import email.message
import json
import os
import re
import ssl
from dataclasses import asdict, dataclass
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from persistor.downloads.archives import MAX_ARCHIVE_BYTES
from persistor.downloads.web_pages import WebPageError, is_web_page
from persistor.errors import ModelError
from persistor.files import write_atomically

RETRIES = 3
BACKOFF_SECONDS = 0.5

_TIMEOUT_SECONDS = 60
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Served:
    """What a server said of a file."""

    name: str | None
    content_type: str
    size: int | None
    version: str | None
    """Its strong ETag, or else its date."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), _TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Transfer:
    url: str
    file: Path

    def complete(self, label: str, is_pinned: bool) -> Served:
        """Brings the rest of the file. What has arrived stays if the network fails."""
        served = self._noted()
        # Only a version or a checksum can tell that yesterday's bytes belong to today's file.
        if served is None or not (served.version or is_pinned):
            self.discard()
            served = None
        breaks = furthest = 0
        with _session() as session:
            while True:
                try:
                    with self._ask(session, served) as response:
                        if response.status_code != 206 or served is None:
                            served = self._begin(response)
                        self._append(response, served, label)
                except requests.RequestException as error:
                    raise ModelError(
                        f"cannot download {self.url}: {_cause(error)}. "
                        "Check the URL and the network."
                    ) from error
                except urllib3.exceptions.HTTPError:
                    pass  # The body broke off.
                else:
                    if served.size in (None, self.received()):
                        self._refuse_page(served)
                        return served
                breaks = 0 if self.received() > furthest else breaks + 1
                furthest = max(furthest, self.received())
                if breaks == RETRIES:
                    size = f" of {served.size:,}" if served and served.size else ""
                    raise ModelError(
                        f"{self.url} broke off after {self.received():,}{size} bytes. Try again."
                    )

    def received(self) -> int:
        return self.file.stat().st_size if self.file.is_file() else 0

    def discard(self) -> None:
        self.file.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

    @property
    def _note(self) -> Path:
        return self.file.with_name(f"{self.file.name}.json")

    def _noted(self) -> Served | None:
        try:
            return Served(**json.loads(self._note.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _ask(self, session: requests.Session, begun: Served | None) -> requests.Response:
        """The rest of the file where the server has the same one still, and else all of it."""
        if begun and (start := self.received()):
            headers = {"Range": f"bytes={start}-"}
            if begun.version:
                headers["If-Range"] = begun.version
            response = session.get(self.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
            if response.status_code == 200 or _continues(response, begun, start):
                return response
            response.close()
        response = session.get(self.url, stream=True, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        if response.status_code != 200:
            raise requests.HTTPError(response=response)
        return response

    def _begin(self, response: requests.Response) -> Served:
        served = _served(response)
        self.discard()
        self._refuse_size(served.size or 0)
        write_atomically(self._note, json.dumps(asdict(served)).encode())
        return served

    def _append(self, response: requests.Response, served: Served, label: str) -> None:
        bar = tqdm(
            desc=label,
            initial=self.received(),
            total=served.size,
            unit="B",
            unit_scale=True,
            disable=None,
        )
        with bar, self.file.open("ab") as file:
            # Undecoded: servers call a .tar.gz "gzip-encoded", and its checksum is of the whole.
            for chunk in response.raw.stream(1 << 16, decode_content=False):
                file.write(chunk)
                bar.update(len(chunk))
                if file.tell() > MAX_ARCHIVE_BYTES:
                    break
        self._refuse_size(self.received())

    def _refuse_size(self, size: int) -> None:
        if size > MAX_ARCHIVE_BYTES:
            self.discard()
            raise ModelError(f"{self.url} is over the limit of {MAX_ARCHIVE_BYTES >> 30} GiB.")

    def _refuse_page(self, served: Served) -> None:
        if is_web_page(self.file, served.content_type):
            self.discard()
            raise WebPageError(
                f"{self.url} gives a web page, not a model. Nothing was kept. "
                "Give the address of the raw file, which must need no login."
            )


def _session() -> requests.Session:
    retry = _Retry(
        total=RETRIES,
        other=0,  # A bad certificate stays bad.
        backoff_factor=BACKOFF_SECONDS,
        status_forcelist=_PASSING_FAULTS,
        raise_on_status=False,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    session.headers["Accept-Encoding"] = "identity"  # Ranges and checksums count the file's bytes.
    # The system's authorities include a company's own, which those of requests do not.
    authorities = os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile
    session.verify = authorities or True
    return session


def _served(response: requests.Response) -> Served:
    headers = email.message.Message()
    for key in ("Content-Disposition", "Content-Type"):
        headers[key] = response.headers.get(key, "")
    length, tag = response.headers.get("Content-Length", ""), response.headers.get("ETag", "")
    version = tag if tag.startswith('"') else response.headers.get("Last-Modified")
    size = int(length) if length.isdecimal() else None
    return Served(headers.get_filename(), headers.get_content_type(), size, version)


def _continues(response: requests.Response, begun: Served, start: int) -> bool:
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if response.status_code != 206 or span is None:
        return False
    is_same_version = _served(response).version in (None, begun.version)
    return is_same_version and int(span[1]) == start and int(span[2]) == begun.size


def _cause(error: requests.RequestException) -> str:
    """The innermost fault, without the wrappers of requests and urllib3."""
    if error.response is not None:
        return f"the server answers {error.response.status_code} {error.response.reason}"
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    return str(cause).rstrip(".")
