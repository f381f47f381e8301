"""The name of a `cmd:` runtime, and what is removed from the command's own messages."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.errors import PersistorError, UsageError
from persistor.runtimes.interface import ModelFile
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.registry import find_runtime, find_runtimes, load_runtime

SECRET = "hunter2"
LINES_WITH_A_SECRET = [
    "sh -c 'API_TOKEN={} python serve.py'",
    "sh -c 'export ACME=\"{}\"; python serve.py'",
    "sh -c 'cd lib;ACME={} exec sh -c \"python serve.py --key {}\"'",
    "env ACME='two {} words' python serve.py",
    "env serve.py --token {}",
    "env serve.py --apiKey={} -Ddb.password={} -p {} -u me:{}",
    "env serve.py --header 'Authorization: Bearer {}' X-Api-Key:{}",
    'env serve.py --env=ACME={} \'{{"secret": "{}"}}\'',
    "env serve.py https://me:{}@example.invalid/m --url=https://example.invalid/m?a=1&private={}",
    "env serve.py ghp_{}x4y5z6w7v8u9 https://example.invalid/hooks/{}x4y5z6w7v8u9",
    "env serve.py --api-keys={} --tokens {} --pat {} --session {}",
    "env serve.py --never-heard-of={} --nor-this {} {} -p{}",
    "env serve.py eyJhbGciOi.{}.Sfl glpat-{} --db=user:{}@host/db {}:x",
    "env serve.py postgres://u:{}/x@host/db https://example.invalid/x;jsessionid={}",
    "env serve.py [/home/{}/x] -isystem/home/{}/x file:///home/{}/x",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def filled(line, secret):
    return "cmd:" + line.format(*[secret] * 4)


@pytest.mark.parametrize("line", LINES_WITH_A_SECRET)
def test_a_name_holds_no_secret(line):
    spec = find_runtime(filled(line, SECRET))
    assert SECRET not in repr(spec)
    assert "serve.py" in spec.name and runtime_name(spec.name) == spec.name


def test_a_secret_that_the_shell_expanded_is_recognised(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "correct-horse")
    assert runtime_name("cmd:serve correct-horse A") == "cmd:serve <hidden> A"


def test_a_name_survives_a_new_token_and_a_move_to_another_folder(tmp_path, monkeypatch):
    names = set()
    for user in ("ann", "bo b"):
        (home := tmp_path / user / "project").mkdir(parents=True)
        monkeypatch.chdir(home)
        paths = shlex.join([f"/opt/{user}/bin/python", f"{home}/tools/serve.py", f"--lib={home}/a"])
        names.add(runtime_name(f"cmd:env API_TOKEN='{user}' {paths} --token '{user}'"))
    assert names == {"cmd:env API_TOKEN=<hidden> python tools/serve.py --lib=a --token <hidden>"}


@pytest.mark.parametrize(
    "line",
    ["serve.py {}", "MODE={} serve.py", "sh -c 'MODE={} serve'", "serve --tokenizer {}", "x -t {}"],
)
def test_different_commands_have_different_names(line):
    assert runtime_name(filled(line, "A")) != runtime_name(filled(line, "B"))


def test_commands_of_one_run_that_differ_only_in_private_parts_stay_apart():
    lines = ["cmd:env /one/serve.py", "cmd:env /two/serve.py"]
    names = [spec.name for spec in find_runtimes(lines)]
    assert len(set(names)) == 2 and all(name.startswith("cmd:env serve.py <") for name in names)
    assert [spec.name for spec in find_runtimes(lines[::-1])] == names[::-1]


@pytest.mark.parametrize(
    "text",
    [
        "cmd:python  -u tools/serve.py --opset 13 -t 4 'a b' --ops=A,B ../m/mobilenet_v2_1.0.pb",
        "cmd:sh -c 'cd lib && java -cp a.jar:b.jar MobileNetV2Importer 2>/dev/null'",
        "cmd:node serve.js",
        "cmd:python serve.py A",
        "cmd:python3.12 -m acme.serve --backend wasm --dtype=float32",
        "cmd:java -Xmx4g -cp a.jar org.acme.Importer",
        "cmd:target/release/tf_importer2 serve",
        "litert",
    ],
)
def test_a_harmless_line_is_its_own_name(text):
    assert runtime_name(text) == text


@given(st.text())
def test_any_text_has_a_name(text):
    assert runtime_name(f"cmd:{text}").startswith("cmd:")


@pytest.mark.parametrize(
    "line", ["API_TOKEN={} sh", "sh --token '{}", "/opt/{}/absent", "absent --password {}"]
)
def test_a_usage_error_holds_no_secret(line):
    with pytest.raises(UsageError) as raised:
        find_runtime(filled(line, SECRET))
    assert SECRET not in str(raised.value)


TALKATIVE = """
import json, os, sys
said = f"{os.environ['ACME']} {sys.argv} {sys.executable} {__file__} {os.__file__}"
said += " https://example.invalid/w?id=hunter2"
print(said, file=sys.stderr)
answers = {
    "error": {"status": "error", "message": said},
    "unsupported": {"status": "unsupported", "reason": said},
    "ok": {"status": "ok", "notes": [said]},
}
if sys.argv[1] == "dead":
    raise RuntimeError(said)
for line in sys.stdin:
    print(json.dumps(answers.get(sys.argv[1], said)), flush=True)
"""


@pytest.mark.parametrize("mode", ["error", "unsupported", "ok", "noise", "dead"])
def test_what_a_command_prints_loses_its_secrets_and_paths(tmp_path, mode):
    (script := tmp_path / "serve.py").write_text(TALKATIVE)
    line = f"ACME=first-{SECRET} {sys.executable} {script} {mode} --token second-{SECRET}"
    backend = load_runtime(find_runtime(f"cmd:sh -c {shlex.quote(line)}"))
    with backend.open(ModelFile()) as session:
        try:
            session.run({"x": np.zeros(1)})
            [text] = (note.facts[0] for note in session.notes)
        except PersistorError as error:
            text = str(error)
    assert "serve.py" in text
    private = (SECRET, tmp_path, Path(sys.executable).parent, Path(os.__file__).parent)
    assert [part for part in private if os.fspath(part) in text] == []


@pytest.mark.parametrize(
    "source",
    [
        "raise RuntimeError(said)",
        "def run(*_): raise RuntimeError(said)",
        "def run(*_): raise ImportError(said)",
        "def run(*_): raise NotImplementedError(said)",
        "def run(*_): raise UnsupportedError(reason=said)",
        "def run(*_): raise ModelError(said)",
        "def run(*_): return Reply({}, notes=said)",
    ],
)
def test_what_a_python_importer_says_loses_its_secrets_and_paths(tmp_path, source):
    (tmp_path / "mine.py").write_text(
        "from persistor.errors import ModelError\n"
        "from persistor.runtimes import Reply, UnsupportedError\n"
        f"said = 'https://example.invalid/w?id={SECRET} {tmp_path}/cfg.json'\nrun = 0\n{source}"
    )
    try:
        with load_runtime(find_runtime("mine.py:run")).open(ModelFile()) as session:
            session.run({})
            [text] = (note.facts[0] for note in session.notes)
    except PersistorError as error:
        text = str(error)
    assert "https://example.invalid/w ./cfg.json" in text
