import pytest

from persistor.errors import UsageError
from persistor.jobs.replay.expectations import read_expectations
from persistor.results import Result, Status

NAMES = ["ops/add", "dot/4,3_3,2", "two words", "odd #1", "sized [2]", "café"]


def listed(tmp_path, content):
    (tmp_path / "known.txt").write_bytes(content)
    known = read_expectations(tmp_path / "known.txt", NAMES)
    return known.strays, {
        (name, runtime)
        for name in NAMES
        for runtime in ("litert", None)
        if known.place(Result(name, Status.FAILED, runtime=runtime))
    }


@pytest.mark.parametrize("name", NAMES)
def test_any_name_can_be_listed_with_a_runtime_and_a_comment(tmp_path, name):
    assert listed(tmp_path, f"{name} # why\n".encode()) == ((), {(name, "litert"), (name, None)})
    line = f"# head\n\n  {name}\t[openvino, litert]  # why [not]".encode()
    assert listed(tmp_path, line) == ((), {(name, "litert")})


def test_plain_replay_is_the_runtime_tensorflow(tmp_path):
    assert listed(tmp_path, b"ops/add [tensorflow]") == ((), {("ops/add", None)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_file_is_read_as_people_save_it(tmp_path, encoding, end):
    text = f".\\ops\\add\\ [litert] {end}cafe\u0301 [litert]"
    assert listed(tmp_path, text.encode(encoding)) == (
        (),
        {("ops/add", "litert"), ("café", "litert")},
    )


def test_unknown_name_gets_its_line_and_the_nearest_name(tmp_path):
    [stray], _ = listed(tmp_path, b"\nops/ad [litert] # typo")
    assert stray.endswith("known.txt:2: there is no fixture 'ops/ad'. Did you mean 'ops/add'?")


def test_other_encoding_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        listed(tmp_path, "café".encode("cp1252"))
