import pytest

from persistor.urls import public_text, public_url


@pytest.mark.parametrize(
    "url",
    [
        "https://host:8/a@1/m.pb",
        "https://host:8/a@1/m.pb?private_token=S3CRET&x=1",
        "https://host:8/a@1/m.pb?S3CRET",
        "https://host:8/a@1/m.pb?user=me@example.org/S3CRET",
        "https://host:8/a@1/m.pb#S3CRET",
        "https://host:8/a@1/m.pb;jsessionid=S3CRET",
        "https://me:S3CRET@host:8/a@1/m.pb",
        "https://me@example.org:S3;CRET@host:8/a@1/m.pb?a#b",
    ],
)
def test_only_the_host_and_the_path_are_kept(url):
    assert public_url(url) == "https://host:8/a@1/m.pb"


def test_a_malformed_url_loses_its_secret_too():
    assert public_url("http://[bad/m.pb?token=S3CRET") == "http://[bad/m.pb"


@pytest.mark.parametrize("password", ["ab/cd", "ab#cd", "ab?cd", "a/b@cd"])
def test_a_password_with_unescaped_characters_is_removed(password):
    assert public_url(f"https://me:{password}@example.org/m.pb") == "https://example.org/m.pb"


@pytest.mark.parametrize("host", ["example.org", "example.org:8080", "[::1]:8080"])
def test_an_at_sign_in_the_path_is_no_login(host):
    assert public_url(f"https://{host}/net@2/m.pb") == f"https://{host}/net@2/m.pb"


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("401 for https://me:S3CRET@host/w?t=S3CRET.", "401 for https://host/w."),
        ("retries exceeded with url: /w?t=S3CRET (403)", "retries exceeded with url: /w (403)"),
        ("api_key='S3CRET', Bearer S3CRET", "api_key='<hidden>', Bearer <hidden>"),
        ("login correct-horse failed", "login <hidden> failed"),
        ("at f (file://{home}/my work/s.js:3:1)", "at f (./s.js:3:1)"),
        ('File "{home}/lib/a.py" in {home}', 'File "~/lib/a.py" in ~'),
        ("cannot read /usr/lib/x-1/graph.pb", "cannot read graph.pb"),
        ("KeyError: 'a/usr/b' at /layer1/Conv, axis=1/2", None),
    ],
)
def test_a_message_loses_its_secrets_and_paths(tmp_path, monkeypatch, text, public):
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ACME_TOKEN", "correct-horse")
    assert public_text(text.format(home=tmp_path)) == (public or text)
