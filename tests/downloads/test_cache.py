import functools
import hashlib
import http.server
import io
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.downloads import archives
from persistor.downloads.cache import obtain
from persistor.manifest.spec import Download
from tests.workspace import WEIGHTS, manifest, save_dense, tree, write


class Server:
    def __init__(self, address, requests):
        self.address, self.requests = address, requests

    def publish(self, file, members=None):
        """Serves dense.pb itself, or an archive of members, and gives the URL and its MD5."""
        graph, path = Path("dense.pb").read_bytes(), Path("served", file)
        if members is None:
            path.write_bytes(graph)
        elif file.endswith(".zip"):
            with zipfile.ZipFile(path, "w") as archive:
                for name in members:
                    archive.writestr(name, graph)
        else:
            with tarfile.open(path, "w:gz") as archive:
                for name in members:
                    info = tarfile.TarInfo(name)
                    info.size = len(graph)
                    archive.addfile(info, io.BytesIO(graph))
        return f"{self.address}/{file}", hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def server(persistor, tmp_path, monkeypatch):
    monkeypatch.setenv("PERSISTOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_dense()
    Path("served").mkdir()
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

        def copyfile(self, source, target):
            target.write(source.read(50 if "broken" in self.path else -1))

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield Server(f"http://127.0.0.1:{httpd.server_port}", requests)
        httpd.shutdown()


def test_nothing_is_downloaded_without_fetch(persistor, server):
    url, md5 = server.publish("m.pb")
    manifest(f"name: m, model: {{url: '{url}', md5: {md5}}}", "name: local, model: dense.pb")
    outcome = persistor("generate")
    assert (outcome.status, outcome.statuses) == (0, {"m": "skipped", "local": "created"})
    assert "--fetch" in outcome["m"]["message"]
    assert persistor("generate", "--strict").status == 1
    assert persistor("generate", "m").status == 1
    assert server.requests == []


def test_an_archives_only_graph_is_fetched_once_and_pointed_to(persistor, server):
    file = "m.tar.gz"
    url, md5 = server.publish(file, ["./m/frozen.pb", "m/notes.txt"])
    manifest(f"name: m, model: {{url: '{url}', md5: {md5}}}")
    assert persistor("generate", "--fetch").statuses == {"m": "created"}
    fixture = load_fixture("golden/m")
    np.testing.assert_allclose(fixture.predictions["y"], fixture.inputs["x"] @ WEIGHTS, atol=1e-6)
    assert Path("golden/m/tf_model.txt").read_text() == f"{url}\n{md5}\n./m/frozen.pb\n"
    assert fixture.graph is None
    assert persistor("generate", "--fetch").statuses == {"m": "unchanged"}
    assert persistor("check").statuses == persistor("replay", "golden").statuses == {"m": "passed"}
    assert server.requests == [f"/{file}"]


def test_a_spoilt_cache_is_never_used(persistor, server):
    url, md5 = server.publish("m.tgz", ["a.pb"])
    manifest(f"name: m, model: {{url: '{url}', md5: {md5}}}")
    persistor("generate", "--fetch")
    next(Path("cache").rglob("a.pb")).write_bytes(b"spoilt")
    assert persistor("check").statuses == {"m": "passed"}
    next(Path("cache").rglob("m.tgz")).write_bytes(b"spoilt")
    assert persistor("check").statuses == {"m": "skipped"}
    assert persistor("check", "--fetch").statuses == {"m": "passed"}


def test_a_download_without_a_checksum_prints_the_one_to_pin(persistor, server):
    url, _ = server.publish("m.pb")
    manifest(f"name: m, model: {{url: '{url}'}}")
    digest = hashlib.sha256(Path("dense.pb").read_bytes()).hexdigest()
    assert f"sha256: {digest}" in persistor("generate", "--fetch")["m"]["warnings"][0]
    manifest(f"name: m, model: {{url: '{url}', sha256: {digest}}}")
    assert persistor("generate", "--strict").status == 0


@pytest.mark.parametrize(
    ("file", "members", "keys", "words"),
    [
        ("m.pb", None, f", md5: {'0' * 32}", "fails its checksum"),
        ("broken.pb", None, "", "broke off after 50"),
        ("m.tgz", ["a.pb", "b.pb"], "", "Set `member` to one of: a.pb, b.pb"),
        ("m.tgz", ["frozen.pb"], ", member: frozn.pb", "Did you mean 'frozen.pb'"),
        ("m.tgz", ["../../../../../../up.pb"], "", "would land outside the cache"),
        ("m.zip", ["../../../../../../up.pb"], "", "would land outside the cache"),
    ],
)
def test_a_bad_download_is_an_error_and_leaves_no_model(
    persistor, server, file, members, keys, words
):
    url, _ = server.publish(file, members)
    manifest(f"name: m, model: {{url: '{url}'{keys}}}")
    outcome = persistor("generate", "--fetch")
    assert (outcome.status, outcome.statuses) == (1, {"m": "error"})
    assert words in outcome["m"]["message"]
    assert not [name for name in tree("cache") if name.endswith((".pb", ".partial"))]


def test_a_missing_file_gives_the_servers_answer(persistor, server):
    manifest(f"name: m, model: '{server.address}/absent.pb'")
    assert "404" in persistor("generate", "--fetch")["m"]["message"]


def test_an_archive_that_claims_too_much_is_refused_unread(persistor, server):
    info = tarfile.TarInfo("m.pb")
    info.size = archives.MAX_ARCHIVE_BYTES + 1
    Path("served/m.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    manifest(f"name: m, model: '{server.address}/m.tar'")
    assert "unpacks to over 32 GiB" in persistor("generate", "--fetch")["m"]["message"]


@pytest.mark.parametrize(
    ("file", "members", "query", "member", "rest"),
    [
        ("m.pb", None, "", None, ""),
        ("m.tgz", ["./a.pb", "./b.pb"], "", "a.pb", "./a.pb\n"),
        ("m.tgz", ["a.pb", "b.pb"], "", "./a.pb", "a.pb\n"),
        ("m.pb", None, "?raw=true", None, None),
        ("m.graph", None, "", None, None),
        ("m.zip", ["a.pb"], "", None, None),
        ("m.tar", ["a.pb"], "", None, None),
        ("m.pb", ["a.pb"], "", None, None),
        ("m.tgz", ["m/saved_model.pb"], "", None, None),
    ],
)
def test_a_pointer_is_made_only_for_what_the_java_reader_loads(
    server, file, members, query, member, rest
):
    url, md5 = server.publish(file, members)
    pointer = obtain(Download(url + query, member=member), fetch=True).pointer
    assert pointer == (None if rest is None else f"{url}\n{md5}\n{rest}".encode())


def test_a_pb_file_that_is_no_binary_graph_gets_no_pointer(server):
    graph = tf.compat.v1.GraphDef.FromString(Path("dense.pb").read_bytes())
    write("served/text.pb", str(graph))
    with tf.Graph().as_default():
        tf.import_graph_def(graph)
        tf.compat.v1.train.export_meta_graph("served/meta.pb")
    for file in ("text.pb", "meta.pb"):
        assert obtain(Download(f"{server.address}/{file}"), fetch=True).pointer is None


def test_published_and_older_pointers_replay(persistor, server):
    manifest("name: m, model: dense.pb, store_graph: false")
    persistor("generate")
    pointers = {
        "bare_twice": (*server.publish("m.pb"), "m.pb"),
        "bare_other_name": (*server.publish("m.pb"), "frozen.pb"),
        "without_dot": (*server.publish("m.tgz", ["./a.pb", "./b.pb"]), "a.pb"),
        "zip": (*server.publish("m.zip", ["a.pb", "b.pb"]), "a.pb"),
        "archive_called_pb": (*server.publish("tar.pb", ["a.pb", "b.pb"]), "a.pb"),
    }
    for name, lines in pointers.items():
        shutil.copytree("golden/m", f"old/{name}", ignore=shutil.ignore_patterns("fixture.json"))
        write(f"old/{name}/tf_model.txt", "\n".join(lines))
    assert persistor("replay", "old", "--fetch").statuses == dict.fromkeys(pointers, "passed")
