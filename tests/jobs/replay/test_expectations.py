from dataclasses import replace

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from persistor.errors import UsageError
from persistor.jobs.replay.expect_writing import write_expectations
from persistor.jobs.replay.expectations import held_against, read_expectations
from persistor.results import Divergence, Result, Status
from tests.planted import importer, seeded, write_fixture
from tests.workspace import write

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


SUITE = ["ops/add", "ops/div", "nets/small", "x[1]", "x1", "any*"]


def known(tmp_path, text):
    (tmp_path / "known.txt").write_text(text)
    return read_expectations(tmp_path / "known.txt", SUITE)


def result(name, status="failed", blamed=(), ops=(("Add", "int32"), ("Div", "float32")), **facts):
    found = tuple(
        Divergence("n", op, (), dtype, Status(how), "", True) for op, dtype, how in blamed
    )
    types = tuple(op for op, _ in ops)
    return Result(
        name, Status(status), runtime="litert", ops=types, typed_ops=ops, **facts,
        first_divergence=found[0] if found else None, divergences=found if found[1:] else None,
    )  # fmt: skip


def held(tmp_path, text, *results, selected=SUITE):
    return list(held_against((r for r in results), known(tmp_path, text), selected, print))


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("ops/*", ["ops/add", "ops/div"]),
        ("ops/[a-c]?? [litert]  # op=Sub", ["ops/add"]),
        ("*/* [openvino]", []),
        ("x[1]", ["x[1]"]),
        ("any*", ["any*"]),
        ("x[1] status=failed", ["x[1]"]),
        ("ops", []),
    ],
)
def test_glob_covers_its_matches_unless_a_fixture_has_that_name(tmp_path, line, names):
    lines = known(tmp_path, line)
    assert [name for name in SUITE if lines.place(result(name))] == names


WRONG_DIV = ("Div", "float32", "failed")
LACKING_ADD = ("Add", "int32", "unsupported")


@pytest.mark.parametrize(
    ("text", "outcome", "is_known"),
    [
        ("op=Div", result("x1", blamed=[WRONG_DIV]), True),
        ("op=Add", result("x1", blamed=[WRONG_DIV]), False),
        ("op=Sub, D* dtype=float* [litert]", result("x1", blamed=[WRONG_DIV]), True),
        ("[litert] op=Div dtype=int32", result("x1", blamed=[WRONG_DIV]), False),
        ("ops/* op=Div", result("x1", blamed=[WRONG_DIV]), False),
        ("op=Div status=unsupported", result("x1", blamed=[WRONG_DIV]), False),
        ("op=Add", result("x1"), True),
        ("op=Add dtype=float32", result("x1"), False),
        ("dtype=int32", result("x1", "unsupported", unsupported_ops=("Add",)), True),
        ("op=Add", result("x1", "unsupported", unsupported_ops=("Add", "Div")), False),
        ("op=Add", result("x1", "unsupported", [LACKING_ADD, WRONG_DIV]), False),
        ("op=A*\nop=D* status=failed", result("x1", "unsupported", [LACKING_ADD, WRONG_DIV]), True),
        ("status=unsupported,error", result("x1", "error"), True),
        ("x*\nx1 status=unsupported", result("x1"), False),
    ],
)  # fmt: skip
def test_rule_needs_every_op_at_fault_to_fit(tmp_path, text, outcome, is_known):
    assert bool(known(tmp_path, text).place(outcome)) == is_known


def test_step_from_unsupported_to_wrong_values_fails(tmp_path):
    [outcome] = held(tmp_path, "x1 status=unsupported", result("x1"))
    assert outcome.is_bad() and "known.txt:1 expects unsupported, not failed" in outcome.message


def test_glob_is_out_of_date_once_all_under_it_pass(tmp_path):
    passing, failing = result("ops/add", "passed"), result("ops/div")
    assert not any(r.is_bad() for r in held(tmp_path, "ops/*", passing, failing))
    cured = held(tmp_path, "ops/*", passing, result("ops/div", "passed"))
    assert [r.unexpected_pass for r in cured] == [True, True]
    assert not held(tmp_path, "ops/*", passing, selected=["ops/add"])[0].is_bad()


def test_wrong_words_are_told(tmp_path):
    with pytest.raises(UsageError, match="known.txt:2: a known failure has no status 'wrong'"):
        known(tmp_path, "\nx1 status=wrong")
    assert "Did you mean 'float32'?" in known(tmp_path, "dtype=flaot32").strays[0]
    assert "write 'ops/*'" in known(tmp_path, "ops").strays[0]
    assert "no fixture has such" in known(tmp_path, "x1 op=Ad").idle([result("x1")])[0]
    with pytest.raises(UsageError, match="the limit is 2,000 globs and rules"):
        known(tmp_path, "op=Add\n" * 2001)


PARTS = [*'ab #[]*?,="\\/.\n\té', "op=", " status=error", " [a]"]
AWKWARD = st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map("".join)


@settings(max_examples=60)
@given(st.lists(AWKWARD, min_size=2, max_size=4, unique=True), AWKWARD)
def test_written_file_covers_the_failures_and_no_more(tmp_path_factory, names, runtime):
    path = tmp_path_factory.mktemp("written") / "known.txt"
    results = [Result(name, Status.ERROR, runtime=runtime) for name in names]
    write_expectations(path, results[1:], names)
    lines = read_expectations(path, names)
    assert [bool(lines.place(r)) for r in results] == [False, *[True] * len(names[1:])]
    assert not lines.strays and not lines.place(replace(results[1], status=Status.FAILED))


def test_update_keeps_all_that_the_run_did_not_refute(tmp_path):
    path = tmp_path / "known.txt"
    before = [
        "# Mine.", "gone", "ops/add [litert, openvino]  # slow", "nets/*", "op=Div",
        "x1 status=unsupported  # see the tracker", "x[1]",
    ]  # fmt: skip
    path.write_bytes("\r\n".join(before).encode("utf-16"))
    results = [
        result("ops/add", "passed"), result("nets/small", "passed"),
        result("ops/div", blamed=[WRONG_DIV]), result("x1", blamed=[("Add", "int32", "failed")]),
        result("any*", "unsupported", unsupported_ops=("Add",)),
    ]  # fmt: skip
    assert write_expectations(path, results, SUITE).endswith("2 added, 3 taken out.")
    assert path.read_bytes().decode("utf-16").split("\r\n") == [
        "# Mine.", "gone", "ops/add [openvino]  # slow", "op=Div", "x[1]",
        "x1 [litert] status=failed  # see the tracker",
        "any* [litert] status=unsupported  # Add", "",
    ]  # fmt: skip


def test_rerun_with_the_written_file_exits_0_and_no_other_file_is_replaced(persistor, tmp_path):
    for op in ("cos", "erf", "exp", "sin"):
        write_fixture(tmp_path / "suite" / op, getattr(tf.math, op), x=seeded(3))
    words = ("replay", "suite", "-j1", "--runtime", importer("picky"))
    notes = write("notes.txt", "op=Sin dtype=float32  # mine\n")
    assert persistor(*words, "--write-expect", notes).status == 2
    assert persistor(*words, "--write-expect", "new.txt", "--junit", "new.txt").status == 2
    assert persistor(*words, "--write-expect", "new.txt").status == 1
    assert persistor(*words, "--write-expect", "new.txt", "--only", "cos").status == 0
    assert persistor(*words, "--expect", "new.txt", "--strict").status == 0
    run = persistor(*words, "--expect", notes, "--write-expect", notes)
    assert [r["name"] for r in run.results if r.get("expected_failure")] == ["sin"]
    assert notes.read_text().startswith("op=Sin dtype=float32  # mine\nerf [")
