"""Fetching from servers as they really behave: failing, breaking off, renaming, showing pages."""

import gzip
import hashlib
import http.server
import io
import logging
import socket
import tarfile
import threading
import traceback
import zipfile
import zlib
from pathlib import Path

import pytest

from persistor.downloads import cache as downloads
from persistor.downloads.cache import NotDownloadedError, obtain
from persistor.errors import ModelError
from persistor.manifest.spec import Download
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
        validators = (None, headers.get("ETag"), headers.get("Last-Modified"))
        is_same = self.headers["If-Range"] in validators or answer.get("ignores_if_range")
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


def test_the_urls_name_wins_only_where_it_has_a_models_ending(server):
    assert fetch(server, named("filename=v2.pb"), path="/get?id=1").path.name == "v2.pb"
    assert fetch(server, named("filename=blob"), path="/m.pb").path.name == "m.pb"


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


DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


@pytest.mark.parametrize(
    ("first", "second", "md5"),
    [
        ({}, {}, None),
        ({"ETag": 'W/"1"'}, {"ETag": 'W/"1"'}, None),
        ({"Last-Modified": DATE}, {"Last-Modified": DATE}, None),
        ({"ETag": '"1"'}, {"ETag": '"2"'}, None),
        ({"ETag": '"1"'}, {}, None),
        ({}, {}, MD5),
    ],
    ids=["no validator", "weak tag", "same date", "new tag", "tag not confirmed", "pinned"],
)
def test_a_retry_never_joins_two_versions_of_a_file(server, first, second, md5):
    old = {"body": MODEL[::-1], "cut": 400, "headers": first}
    new = {"headers": second, "ignores_if_range": True}
    assert fetch(server, old, new, md5=md5).path.read_bytes() == MODEL


def test_a_retry_resumes_under_a_strong_etag(server):
    tagged = {"headers": {"ETag": '"1"'}}
    assert fetch(server, {**tagged, "cut": 400}, tagged).path.read_bytes() == MODEL
    assert ranges(server) == [None, "bytes=400-"]


def encoded(body, encoding="gzip", **answer):
    return {"body": body, "headers": {"Content-Encoding": encoding}, **answer}


@pytest.mark.parametrize("md5", [None, MD5])
@pytest.mark.parametrize(
    "answer",
    [
        encoded(gzip.compress(MODEL)),
        encoded(gzip.compress(MODEL[:99]) + gzip.compress(MODEL[99:]), "X-GZIP"),
        encoded(zlib.compress(MODEL), "deflate"),
        encoded(gzip.compress(MODEL), "gzip, aws-chunked"),
        encoded(MODEL),
    ],
    ids=["gzip", "two members", "deflate", "with another word", "mislabelled"],
)
def test_a_content_encoding_is_decoded(server, answer, md5):
    assert fetch(server, answer, md5=md5).path.read_bytes() == MODEL


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("name", ["unchanged.tar.gz", "twice.tar.gz", "plain.tar"])
def test_an_encoded_archive_is_cached_as_it_was_published(server, name, is_pinned):
    published = gzip.decompress(tar_of("a.pb")) if name == "plain.tar" else tar_of("a.pb")
    body = published if name == "unchanged.tar.gz" else gzip.compress(published)
    md5 = hashlib.md5(published).hexdigest() if is_pinned else None
    cached = fetch(server, encoded(body), path=f"/{name}", md5=md5)
    assert (cached.file.read_bytes(), cached.path.read_bytes()) == (published, MODEL)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (encoded(gzip.compress(MODEL)[:-9]), "damaged or incomplete"),
        (encoded(gzip.compress(bytes(10**6))), "over the limit"),
        (encoded(MODEL, "br"), "unsupported encoding 'br'"),
    ],
)
def test_an_encoding_that_cannot_be_decoded_leaves_nothing(server, monkeypatch, answer, words):
    monkeypatch.setattr("persistor.downloads.transfer.MAX_ARCHIVE_BYTES", 10**5)
    with pytest.raises(ModelError, match=words):
        fetch(server, answer)
    assert tree("cache") == {}


@pytest.mark.parametrize("value", ["soon", "0.5", "-1", "Wed, 21 Oct 99999999999 07:28:00 GMT"])
def test_a_malformed_retry_after_is_ignored(server, value):
    busy = {"status": 503, "headers": {"Retry-After": value}}
    assert fetch(server, busy, {}).path.read_bytes() == MODEL


def redirect(location):
    return {"status": 302, "headers": {"Location": location}}


@pytest.mark.parametrize(
    "answers",
    [
        [{"status": 404}],
        [{"status": 503}],
        [{"cut": 0}],
        [{"body": PAGE}],
        [{"body": b"another checksum"}],
        [redirect("/signed?key=S3CRET")],
        [redirect("/signed?key=S3CRET"), {"status": 403}],
        [redirect("unknown://127.0.0.1/m.pb?key=S3CRET")],
        [redirect("http://[127.0.0.1/m.pb?key=S3CRET")],
        [redirect("http://127.0.0.1:{closed_port}/m.pb?key=S3CRET")],
    ],
)
def test_no_error_or_log_holds_a_token(server, caplog, answers):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as closed:  # It is bound and not listening, so it rejects connections.
        closed.bind(("127.0.0.1", 0))
        for headers in (answer["headers"] for answer in answers if "headers" in answer):
            headers["Location"] = headers["Location"].format(closed_port=closed.getsockname()[1])
        path = "/m.pb?private_token=S3CRET"
        with pytest.raises(ModelError, match=r"/m\.pb") as caught:
            fetch(server, *answers, path=path, md5=MD5)
    assert "S3CRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "S3CRET" not in str(tree("cache"))


@pytest.mark.parametrize("secret", ["?token=S3CRET.pb", "#S3CRET.pb", ";session=S3CRET.pb"])
def test_no_cached_file_or_pointer_holds_a_token(server, secret):
    graph = b"\n\x06\n\x01x\x12\x01y"
    assert fetch(server, {"body": graph}).pointer is not None
    assert fetch(server, {"body": graph}, path=f"/m.pb{secret}").pointer is None
    assert "S3CRET" not in str(tree("cache"))


def test_urls_that_differ_only_in_their_query_are_different_models(server):
    first = fetch(server, {}, path="/get?id=1")
    second = fetch(server, {"body": MODEL[::-1]}, path="/get?id=2")
    assert (first.path.read_bytes(), second.path.read_bytes()) == (MODEL, MODEL[::-1])
