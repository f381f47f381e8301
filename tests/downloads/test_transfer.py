"""Fetching from servers as they really behave: failing, breaking off, renaming, showing pages."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from persistor.downloads import cache as downloads
from persistor.downloads.cache import NotDownloadedError, obtain
from persistor.errors import ModelError
from persistor.manifest.recipe import Download
from tests.workspace import ROOT, tree

MODEL = bytes(range(256)) * 8
MD5 = hashlib.md5(MODEL).hexdigest()
PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"


class Handler(http.server.BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn, and the last one from then on."""

    def do_GET(self):
        server = self.server
        server.asked.append((self.path, self.headers["Range"]))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        body, headers = answer.get("body", MODEL), dict(answer.get("headers", {}))
        status = answer.get("status", 200)
        is_same = self.headers["If-Range"] in (None, headers.get("ETag"))
        if self.headers["Range"] and is_same and answer.get("ranges", True):
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[start:]
        self.send_response(answer.get("status", status))
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body[: answer.get("cut")])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERSISTOR_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib3.Retry.get_backoff_time", lambda _: 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.asked, httpd.answers = [], [{}]
        httpd.address = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def fetch(server, *answers, path="/m.pb", **keys):
    server.answers = list(answers)
    return obtain(Download(server.address + path, **keys), fetch=True)


def ranges(server):
    return [asked_range for _, asked_range in server.asked]


def named(name, body=MODEL):
    return {"body": body, "headers": {"Content-Disposition": f"attachment; {name}"}}


def tar_of(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = len(MODEL)
            archive.addfile(info, io.BytesIO(MODEL))
    return buffer.getvalue()


def cache_as_the_first_release_did(url, content):
    folder = Path("cache", hashlib.sha256(url.encode()).hexdigest()[:16])
    folder.mkdir(parents=True)
    (folder / url.rpartition("/")[2]).write_bytes(content)


def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(server):
    assert fetch(server, {"status": 503}, {"status": 429}, {}).path.read_bytes() == MODEL
    for status, tries in ((503, 4), (404, 1)):
        server.asked.clear()
        with pytest.raises(ModelError, match=f"the server answers {status}"):
            fetch(server, {"status": status}, path="/other.pb")
        assert len(server.asked) == tries


def test_a_download_goes_on_for_as_long_as_it_advances(server):
    assert fetch(server, {"cut": 400}, md5=MD5).path.read_bytes() == MODEL
    assert ranges(server) == [None, *(f"bytes={n}-" for n in range(400, 2048, 400))]
    assert [Path(file).name for file in tree("cache")] == ["m.pb"]


def test_a_server_without_ranges_is_read_from_the_start(server):
    assert fetch(server, {"cut": 400}, {"ranges": False}).path.read_bytes() == MODEL


@pytest.mark.parametrize(
    ("before", "tags", "md5", "asked"),
    [
        (MODEL, ['"1"', '"1"'], None, ["bytes=400-"]),
        (MODEL, ["", ""], MD5, ["bytes=400-"]),
        (MODEL[::-1], ['"1"', '"2"'], None, ["bytes=400-"]),
        (MODEL[::-1], ["", ""], None, [None]),
        (MODEL[::-1], ["", ""], MD5, ["bytes=400-", None]),
    ],
    ids=["same tag", "pinned", "new tag", "nothing to tell by", "pinned and replaced"],
)
def test_a_later_run_resumes_and_never_joins_two_files(server, before, tags, md5, asked):
    begun = {"body": before, "cut": 400, "headers": {"ETag": tags[0]}}
    with pytest.raises(ModelError, match="503"):
        fetch(server, begun, {"status": 503}, md5=md5)
    with pytest.raises(NotDownloadedError):
        obtain(Download(f"{server.address}/m.pb"), fetch=False)
    server.asked.clear()
    assert fetch(server, {"headers": {"ETag": tags[1]}}, md5=md5).path.read_bytes() == MODEL
    assert ranges(server) == asked


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (PAGE, "application/octet-stream", "a web page"),
        (b"\xef\xbb\xbf<!-- a -->" + PAGE, "", "a web page"),
        (gzip.compress(PAGE, mtime=0), "text/html", "a web page"),
        (b"Please sign in.", "text/html; charset=utf-8", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "text/plain", "a Git LFS pointer"),
        (b"", "", "an empty file"),
    ],
)
def test_what_stands_in_for_a_model_is_not_kept(server, body, kind, words):
    with pytest.raises(ModelError, match=f"gives {words}"):
        fetch(server, {"body": body, "headers": {"Content-Type": kind}})
    assert tree("cache") == {}


def test_wrong_headers_do_not_spoil_a_model(server):
    body = tar_of("a.pb")
    headers = {"Content-Type": "text/html", "Content-Encoding": "gzip"}
    md5 = hashlib.md5(body).hexdigest()
    assert fetch(server, {"body": body, "headers": headers}, md5=md5).path.read_bytes() == MODEL


def test_a_page_in_an_older_cache_is_fetched_again(server):
    cache_as_the_first_release_did(f"{server.address}/m.pb", PAGE)
    assert fetch(server, {}).path.read_bytes() == MODEL


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ('filename="net.pbtxt"', "net.pbtxt"),
        ("filename*=UTF-8''r%C3%A9seau%20a.pbtxt", "réseau_a.pbtxt"),
        ('filename="../../.net.pbtxt"', "net.pbtxt"),
        ('filename=".."', "get"),
    ],
)
def test_the_servers_name_is_made_safe_and_found_offline(server, header, name):
    path = fetch(server, named(header, b"# A graph.\nnode {}"), path="/get?id=1").path
    assert (path.name, path.parent.parent) == (name, Path("cache").absolute())
    assert obtain(Download(f"{server.address}/get?id=1"), fetch=False).path == path


def test_a_bare_model_keeps_the_name_that_stored_goldens_know_it_by(server):
    assert fetch(server, named("filename=v2.pb"), path="/get?id=1").path.name == "get"


@pytest.mark.parametrize(("header", "name"), [("filename=net.keras", "net.keras"), ("", "get")])
def test_a_keras_file_behind_any_url_is_not_unpacked(server, header, name):
    body = (ROOT / "scripts/models/digits.keras").read_bytes()
    path = fetch(server, named(header, body), path="/get?id=1").path
    assert (path.name, zipfile.is_zipfile(path)) == (name, True)


def test_a_hub_address_that_shows_a_page_is_asked_for_its_archive(server):
    archive = {"body": tar_of("./saved_model.pb", "./tfhub_module.pb")}
    path = fetch(server, {"body": PAGE}, archive, path="/google/net/1").path
    assert (path / "saved_model.pb").read_bytes() == MODEL
    assert server.asked[-1] == ("/google/net/1?tf-hub-format=compressed", None)


@pytest.mark.parametrize("folder", ["./", "export/1/"])
@pytest.mark.parametrize("other", ["keras_metadata.pb", "tfhub_module.pb", "assets/words.pb"])
def test_a_saved_models_other_pb_files_need_no_member(server, folder, other):
    archive = {"body": tar_of(f"{folder}saved_model.pb", folder + other)}
    path = fetch(server, archive, path="/net/1?tf-hub-format=compressed").path
    assert sorted(tree(path)) == sorted(["saved_model.pb", other])


def test_a_graph_beside_a_saved_model_still_needs_a_member(server):
    with pytest.raises(ModelError, match=r"one of: frozen\.pb, saved\."):
        fetch(server, {"body": tar_of("frozen.pb", "saved/saved_model.pb")})


def test_what_was_cached_under_tensorflows_old_host_serves_its_new_address(server):
    cache_as_the_first_release_did("https://download.tensorflow.org/models/m.pb", MODEL)
    new = Download("https://storage.googleapis.com/download.tensorflow.org/models/m.pb", md5=MD5)
    assert obtain(new, fetch=False).path.read_bytes() == MODEL


def test_an_old_address_is_fetched_from_the_new_one(server, monkeypatch):
    addresses = (f"{server.address}/new/", f"{server.address}/old/")
    monkeypatch.setattr(downloads, "_TENSORFLOW_ADDRESSES", addresses)
    fetch(server, {}, path="/old/m.pb")
    assert server.asked == [("/new/m.pb", None)]
