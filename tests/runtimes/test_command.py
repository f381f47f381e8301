"""`--runtime cmd:COMMAND`, with real processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import tensorflow as tf

from persistor.errors import ModelError, UsageError
from persistor.runtimes import CommandError, StartError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.cmd import CommandBackend, stop_all
from persistor.runtimes.interface import Answer, ModelFile
from persistor.runtimes.registry import find_runtimes
from persistor.runtimes.spec import parse_command
from persistor.tensors import as_array, dtype_name
from tests.faults import is_gone, wait_until
from tests.planted import seeded, write_fixture
from tests.workspace import COMMAND, run_python, write

COMMANDED = "cmd:" + shlex.join([sys.executable, str(Path(__file__).with_name("commanded.py"))])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(persistor):
    yield
    stop_all()


def echoed(name="x", values=None, runtime=COMMANDED, dtype=None, **options):
    values = seeded(2) if values is None else values
    outputs = {"y": dtype or dtype_name(values.dtype)}
    # The session is not closed, so that the process stays, as it does in a replay.
    session = CommandBackend(parse_command(runtime), **options).open(ModelFile(outputs=outputs))
    return Answer(session.run({name: values}), session.is_folded(), (), session.notes)


def pids():
    return [int(pid) for pid in Path("pids").read_text().split()] if Path("pids").exists() else []


def all_have_ended():
    return all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in pids())


def fixture_named(name, folder=None):
    """The command passes it by returning its input, which is positive."""
    write_fixture(Path("golden", folder or name).absolute(), tf.abs, **{name: seeded(3) + 1})


def test_every_kind_of_tensor_goes_there_and_back_in_one_process():
    kinds = [
        np.float64(2.5),
        np.zeros((0, 3), np.int64),
        np.array([[True], [False]]),
        np.array([1.5, np.inf, -3e38], ml_dtypes.bfloat16),
        np.array([1 + 2j], np.complex64),
        np.array([2**64 - 1], np.uint64),
        seeded(2, 3).T,
        [b"", b"a\nb", b"\xff\x00"],
        b"scalar",
        np.empty((2, 0), object),
    ]
    for values in map(as_array, kinds):
        reply = echoed(values=values)
        np.testing.assert_array_equal(reply.arrays["y"], values, strict=True)
        assert reply.notes == ()
    assert len(pids()) == 1


def test_rounding_to_bfloat16_is_noted():
    reply = echoed(values=np.float32([1.001]), dtype="bfloat16")
    assert (reply.arrays["y"].tolist(), reply.notes) == (
        [1.0],
        (NoteKind.OUTPUT_ROUNDED.of("y", "bfloat16"),),
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "crashed (SIGSEGV)"),
        ("hang", "no answer in 2 s"),
        ("noise", "printed 'Loading model'"),
        ("flood", "over 1 MiB"),
        ("leaves", "ended without an answer (exit status 0)"),
        ("lazy", "wrote no file for y"),
        ("garbage", "is not a .npy file"),
        ("misspelt", "breaks the protocol"),
        ("raises", "bad axis (at 'n', Sum)"),
    ],
)
def test_a_fault_costs_one_request_and_quotes_its_own_standard_error(fault, words):
    echoed()
    with pytest.raises(ModelError) as raised:
        echoed(fault, timeout=2 if fault == "hang" else None)
    assert words in str(raised.value)
    assert str(raised.value).endswith(f"standard error:\n  working on {fault}")
    assert echoed(values=np.int32([7])).arrays["y"].tolist() == [7]
    stop_all()
    wait_until(all_have_ended, seconds=20)


def test_standard_error_is_bounded_even_under_a_long_tmpdir(tmp_path, monkeypatch):
    (scratch := tmp_path / ("long" * 50) / ("folder" * 30)).mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="the last line$") as raised:
            echoed("chatter")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    on_disk = int(str(raised.value).split()[0])
    assert on_disk < 20_000 and len(str(raised.value)) < 4000 and peak < 20 * 2**20


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs to look into a pipe")


@on_linux
@pytest.mark.parametrize("source", ["import absent_package", "print(end='')", "def ("])
def test_a_command_that_ends_before_its_first_request_has_its_own_error(source):
    write("serve.py", source)
    with pytest.raises(StartError, match="before it read its first request"):
        echoed(runtime=f"cmd:{sys.executable} serve.py")
    with pytest.raises(CommandError):
        echoed("crash")


@on_linux
def test_a_command_that_ends_after_its_answer_costs_nothing():
    assert [len(echoed("once").arrays) for _ in range(3)] == [1, 1, 1]


def test_commas_and_quotes_belong_to_the_command():
    runtime = f"""{COMMANDED} --ops=Add,tensorflow "it's, quoted" ';' file.py:run"""
    assert len(find_runtimes([f"tensorflow, {runtime}"])) == 2
    [note] = echoed("tells", runtime=runtime).notes
    words = ["--ops=Add,tensorflow", "it's, quoted", ";", "file.py:run"]
    command = find_runtimes([runtime])[0].command
    assert list(command.words[-4:]) == words
    assert json.loads(note.facts[0])[0] == list(map(command.redact, words))


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        ("cmd: ", "names no command"),
        ("cmd:sh 'a", "Check its quotes"),
        ("cmd:no-such-program a", "is not on the PATH"),
        ("cmd:./absent", "does not exist"),
        ("cmd:plain.js", "Put its interpreter first"),
        ("cmd:cd x && sh a", "cmd:sh -c 'cd x && sh a'"),
        ("cmd:DEBUG=1 sh a", "no shell runs it"),
    ],
)
def test_a_command_that_cannot_start_is_refused_before_any_work(runtime, words):
    write("plain.js", "")
    with pytest.raises(UsageError) as raised:
        find_runtimes([runtime])
    assert words in str(raised.value)


def test_replay_keeps_one_process_and_loses_one_fixture_to_each_fault(persistor):
    for number in range(3):
        fixture_named("x", f"fine{number}")
    assert persistor("replay", "golden", "--runtime", COMMANDED, "-j", 1).status == 0
    assert len(pids()) == 1
    for name in ("crash", "hang", "lacking", "noise", "zzz"):
        fixture_named(name)
    outcome = persistor("replay", "golden", "--runtime", COMMANDED, "-j", 1, "--timeout", 6)
    assert {name: status for name, status in outcome.statuses.items() if status != "passed"} == {
        "crash": "error",
        "hang": "error",
        "lacking": "unsupported",
        "noise": "error",
    }
    for name in ("crash", "hang", "noise"):
        assert f"standard error:\n  working on {name}" in outcome[name]["message"]
    assert "timed out after 6 s" in outcome["hang"]["message"]
    wait_until(all_have_ended, seconds=20)


SPAWNING = """
    import ctypes, os, subprocess

    def run(graph, inputs, outputs):
        apart = "crash" not in inputs
        children = [subprocess.Popen(["sleep", "600"], start_new_session=s) for s in (False, apart)]
        with open("pids", "a") as file:
            print(os.getpid(), *(child.pid for child in children), file=file)
        if "crash" in inputs:
            os._exit(3)
        ctypes.PyDLL(None).sleep(600)  # In native code, holding the interpreter's lock.
"""


def test_a_python_importers_children_end_with_its_worker(persistor):
    write("spawning.py", SPAWNING)
    fixture_named("crash")
    fixture_named("hang")
    outcome = persistor("replay", "golden", "--runtime", "spawning.py:run", "-j", 1, "--timeout", 3)
    assert (list(outcome.statuses.values()), len(pids()) >= 6) == (["error", "error"], True)
    wait_until(all_have_ended, seconds=20)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_a_stopped_run(number):
    write("spawning.py", SPAWNING.replace('"crash" not in inputs', str(number == signal.SIGTERM)))
    fixture_named("hang")
    words = ["replay", "golden", "--runtime", f"spawning.py:run,{COMMANDED}", "-j", "2"]
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.DEVNULL) as command:
        wait_until(lambda: len(pids()) == 5)
        os.kill(command.pid, number)
    wait_until(all_have_ended, seconds=20)


def test_a_command_loads_no_tensorflow():
    code = "import sys, persistor.runtimes.cmd; print('tensorflow' in sys.modules)"
    assert run_python(code).stdout == "False\n"
