"""The known-failures file: its grammar, what a line excuses, and `--write-expect`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from persistor.errors import UsageError
from persistor.jobs.fixture_names import NamedFixtures
from persistor.jobs.known_failures import (
    FailureRule,
    KnownFailures,
    Scope,
    parse_rule,
    read_known_failures,
    with_known_failures,
)
from persistor.jobs.known_failures_update import check_updatable, update_known_failures
from persistor.reports.sentences import sentence
from persistor.results import Divergence, Result, Status, unsupported
from persistor.runtimes.redaction import runtime_name
from tests.planted import importer, seeded, write_fixture
from tests.workspace import write

HEADER = "# Known failures, kept up to date by `persistor replay --write-expect`."
NAMES = ["ops/add", "dot/4,3_3,2", "two words", "odd #1", "sized [2]", "café"]
SUITE = ["ops/add", "ops/div", "nets/small", "x[1]", "x1", "any*"]
WRONG_DIV = ("Div", "float32", "failed")
WRONG_ADD = ("Add", "int32", "failed")
LACKING_ADD = ("Add", "int32", "unsupported")


def scope(names):
    return Scope(NamedFixtures({name: Path(name) for name in names}))


def known(text):
    return KnownFailures(text, "known.txt", scope(SUITE))


def result(name, status="failed", blamed=(), lacking=(), confirmed=True, runtime="litert"):
    found = [
        Divergence("n", op, dtype=dtype, status=Status(how), confirmed=confirmed)
        for op, dtype, how in blamed
    ]
    return Result(
        name, Status(status), runtime=runtime, faulty_ops=(*found, *unsupported(lacking)),
        ops=("Add", "Div"), typed_ops=(("Add", "int32"), ("Const", "int32"), ("Div", "float32")),
    )  # fmt: skip


def marked(text, *results):
    return list(with_known_failures((r for r in results), known(text)))


def listed(tmp_path, content):
    (tmp_path / "known.txt").write_bytes(content)
    lines = read_known_failures(tmp_path / "known.txt", scope(NAMES))
    return list(map(sentence, lines.warnings)), {
        (name, runtime)
        for name in NAMES
        for runtime in ("litert", "tensorflow")
        if lines.excuse(Result(name, Status.FAILED, runtime=runtime))
    }


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("a b\t[c, d]  # e [f]", FailureRule("a b", runtimes=("c", "d"), comment="# e [f]")),
        ("odd #1", FailureRule("odd", comment="#1")),
        ("sized [2]", FailureRule("sized", runtimes=("2",))),
        ("sized [2] [a]", FailureRule("sized [2]", runtimes=("a",))),
        ("[a-c]* status=error", FailureRule("[a-c]*", statuses=("error",))),
        ("[a]", FailureRule(runtimes=("a",))),
        ("op=A, B [a] dtype=int*", FailureRule(runtimes=("a",), ops=("A", "B"), dtypes=("int*",))),
        ('"#odd" ["cmd:run [x]"]', FailureRule("#odd", True, ("cmd:run [x]",))),
    ],
)  # fmt: skip
def test_line_is_split_without_looking_at_the_fixtures(line, rule):
    assert parse_rule(line) == rule


@pytest.mark.parametrize("name", NAMES)
def test_any_name_can_be_listed_in_quotes_or_as_version_0_1_wrote_it(tmp_path, name):
    both = {(name, "litert"), (name, "tensorflow")}
    assert listed(tmp_path, f'# head\n\n  "{name}" # why\n'.encode()) == ([], both)
    old = f"{name} [litert] status=failed  # slow"
    assert listed(tmp_path, old.encode()) == ([], {(name, "litert")})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_file_is_read_as_people_save_it(tmp_path, encoding, end):
    cafe = "café" if encoding == "cp1252" else "cafe\u0301"
    text = f".\\ops\\add\\ [litert] {end}{cafe} [litert]"
    expected = {("ops/add", "litert"), ("café", "litert")}
    assert listed(tmp_path, text.encode(encoding)) == ([], expected)


def test_utf_16_without_a_byte_order_mark_is_named(tmp_path):
    with pytest.raises(UsageError, match="without a byte order mark. Save it as UTF-8"):
        listed(tmp_path, "ops/add".encode("utf-16-be"))


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("ops/ad [litert] # typo", "there is no fixture 'ops/ad'. Did you mean 'ops/add'?"),
        ("ops", "there is no fixture 'ops'. Did you mean 'ops/*'?"),
        ("odd #1", """there is no fixture 'odd'. Did you mean '"odd #1"'?"""),
        ("dtype=flaot32", "there is no dtype 'flaot32'. Did you mean 'float32'?"),
    ],
)
def test_line_that_matches_nothing_gets_a_warning_with_its_number(tmp_path, line, warning):
    [given_warning], _ = listed(tmp_path, f"\n{line}".encode())
    assert given_warning.endswith(f"known.txt:2: {warning}")


def test_wrong_status_unknown_op_and_limits_are_reported():
    with pytest.raises(UsageError, match="known.txt:2: 'wrong' is not a valid status"):
        known("\nx1 status=wrong")
    with pytest.raises(UsageError, match="known.txt is a JSON report.*--baseline"):
        known('{\n  "results": []\n}')
    [warning] = known("x1 op=Ad").unknown_op_warnings([result("x1")])
    assert "no fixture has such an op" in sentence(warning)
    with pytest.raises(UsageError, match="the limit is 2,000 globs and rules"):
        known("op=Add\n" * 2001)
    with pytest.raises(
        UsageError, match="known.txt:1: this line is too long. A line may have up to 10,000"
    ):
        known("x" * 10_001)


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
def test_glob_covers_its_matches_unless_a_fixture_has_that_name(line, names):
    assert [name for name in SUITE if known(line).excuse(result(name))] == names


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
        ("dtype=int32", result("x1", "unsupported", lacking=["Add"]), True),
        ("op=Add", result("x1", "unsupported", lacking=["Add", "Div"]), False),
        ("op=Add", result("x1", "unsupported", [LACKING_ADD, WRONG_DIV]), False),
        ("op=A*\nop=D* status=failed", result("x1", "unsupported", [LACKING_ADD, WRONG_DIV]), True),
        ("status=unsupported,error", result("x1", "error"), True),
        ("x*\nx1 status=unsupported", result("x1"), False),
    ],
)  # fmt: skip
def test_rule_needs_every_op_at_fault_to_fit(text, outcome, is_known):
    assert bool(known(text).excuse(outcome)) == is_known


FAILURES = {
    "wrong Add": result("x1", blamed=[WRONG_ADD]),
    "suspected Div": result("x1", blamed=[WRONG_DIV], confirmed=False),
    "no op": result("x1"),
    "timeout": result("x1", "error"),
    "Add raises": result("x1", "error", [("Add", "int32", "error")]),
    "lacks Add": result("x1", "unsupported", lacking=["Add"]),
    "lacks an odd name": result("x1", "unsupported", lacking=["Sub, [x] #"]),
    "two kinds": result("x1", "unsupported", [("Mul", "", "unsupported"), ("Neg", "", "failed")]),
}


@pytest.mark.parametrize("written", FAILURES)
def test_written_lines_excuse_that_failure_and_no_other(tmp_path, written):
    update_known_failures(tmp_path / "known.txt", [FAILURES[written]], scope(SUITE))
    lines = read_known_failures(tmp_path / "known.txt", scope(SUITE))
    assert [name for name, failure in FAILURES.items() if lines.excuse(failure)] == [written]
    assert not lines.unknown_op_warnings([FAILURES[written]])


@pytest.mark.parametrize(
    ("ending", "outcome", "is_known"),
    [
        ("status=failed  # Add", result("x1", blamed=[WRONG_ADD]), True),
        ("status=failed  # Add", result("x1", blamed=[WRONG_ADD, WRONG_DIV]), True),
        ("status=failed  # Add", result("x1", blamed=[WRONG_DIV]), False),
        ("status=failed  # Add", result("x1"), False),
        ("status=failed  # TODO", result("x1", blamed=[WRONG_DIV]), True),
        ("status=error  # Add", result("x1", "error", [WRONG_ADD]), True),
        ("status=unsupported  # Add, Div", result("x1", "unsupported", lacking=["Div"]), True),
        ("status=unsupported  # Add", result("x1", "unsupported", lacking=["Add", "Div"]), False),
    ],
)
def test_ops_that_version_0_1_wrote_as_a_comment_take_effect(ending, outcome, is_known):
    assert bool(known(f"x1 [litert] {ending}").excuse(outcome)) == is_known


def test_failure_that_differs_from_its_line_says_how():
    [outcome] = marked("x1 status=unsupported", result("x1"))
    assert outcome.is_bad()
    assert sentence(outcome.causes[0]) == "known.txt:1 expects unsupported, not failed."
    [outcome] = marked("x1 op=Add", result("x1", blamed=[WRONG_DIV]))
    assert "lists the fixture only for op=Add" in sentence(outcome.causes[0])


def test_line_for_a_constant_is_out_of_date_once_its_fixture_passes():
    assert marked("x1 op=Const", result("x1", "passed"))[0].unexpected_pass


def test_glob_is_out_of_date_once_all_under_it_pass():
    passing, failing = result("ops/add", "passed"), result("ops/div")
    assert not any(r.is_bad() for r in marked("ops/*", passing, failing))
    cured = marked("ops/*", passing, result("ops/div", "passed"))
    assert [r.unexpected_pass for r in cured] == [True, True]
    assert not marked("ops/*", passing)[0].is_bad()


PARTS = [*'ab #[]*?,="\\/.\n\té', "op=", " status=error", " [a]"]
AWKWARD = st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map("".join)


@settings(max_examples=100)
@given(st.lists(AWKWARD, min_size=2, max_size=4, unique=True), AWKWARD)
def test_written_file_covers_the_failures_and_no_more(tmp_path_factory, names, runtime):
    path = tmp_path_factory.mktemp("written") / "known.txt"
    results = [Result(name, Status.ERROR, runtime=runtime) for name in names]
    update_known_failures(path, results[1:], scope(names))
    lines = read_known_failures(path, scope(names))
    assert [bool(lines.excuse(r)) for r in results] == [False, *[True] * len(names[1:])]
    assert not lines.warnings and not lines.excuse(replace(results[1], status=Status.FAILED))


def test_update_keeps_all_that_the_run_did_not_show_wrong(tmp_path):
    path = tmp_path / "known.txt"
    before = [
        "# Mine.", "gone", "ops/add [litert, openvino]  # slow", "nets/*", "op=Div",
        "x1 status=unsupported  # see the tracker", "x[1]",
    ]  # fmt: skip
    path.write_bytes("\r\n".join(before).encode("utf-16"))
    results = [
        result("ops/add", "passed"), result("nets/small", "passed"),
        result("ops/div", blamed=[WRONG_DIV]), result("x1", blamed=[WRONG_ADD]),
        result("any*", "unsupported", lacking=["Add"]),
    ]  # fmt: skip
    update = update_known_failures(path, results, scope(SUITE))
    assert (update.added, update.removed) == (2, 3)
    assert path.read_bytes().decode("utf-16").split("\r\n") == [
        "# Mine.", "gone", "ops/add [openvino]  # slow", "op=Div", "x[1]",
        "x1 [litert] op=Add status=failed  # see the tracker",
        '"any*" [litert] op=Add status=unsupported', "",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "line", ["x1 [{}] status=failed  # Add", '"x1" ["{}"] status=failed  # Add']
)
def test_file_of_version_0_1_matches_and_an_update_removes_its_secret(tmp_path, line):
    command = "cmd:sh -c 'API_TOKEN=S3CRET python /home/me/serve.py'"
    failure = result("x1", blamed=[WRONG_ADD, WRONG_DIV], runtime=runtime_name(command))
    path = tmp_path / "known.txt"
    path.write_text(f"{HEADER}\n{line.format(command)}\ngone [{command}] status=error\n")
    assert read_known_failures(path, scope(SUITE)).excuse(failure)
    update = update_known_failures(path, [failure], scope(SUITE))
    assert (update.added, update.removed, update.rewritten) == (0, 0, 2)
    assert "S3CRET" not in path.read_text() and "/home/me" not in path.read_text()
    lines = read_known_failures(path, scope(SUITE))
    assert lines.excuse(failure).rule.ops == ("Add", "Div") and len(lines.lines) == 2


@pytest.mark.parametrize(
    ("line", "failure", "after"),
    [
        ("[litert] op=Add,Div status=failed", result("x1", blamed=[WRONG_DIV]), "op=Div status"),
        ("[litert] status=failed  # slow", result("x1"), "op=none status=failed  # slow"),
        ("[litert, xla] status=failed  # Div", result("x1", blamed=[WRONG_DIV]), "xla] status"),
        ("[litert] op=Add,Div status=unsupported", FAILURES["lacks Add"], "op=Add,Div status"),
    ],
)
def test_update_narrows_a_line_as_far_as_the_run_shows(tmp_path, line, failure, after):
    (path := tmp_path / "known.txt").write_text(f"x1 {line}\n")
    update_known_failures(path, [failure], scope(SUITE))
    [written] = path.read_text().splitlines()
    assert after in written and read_known_failures(path, scope(SUITE)).excuse(failure)


def test_updates_at_the_same_time_lose_no_line_and_leave_no_other_file(tmp_path):
    path = tmp_path / "known.txt"
    path.write_text("".join(f"x1 [old{number}]\n" for number in range(300)))
    failures = [result("x1", runtime=f"new{number}") for number in range(8)]
    with ThreadPoolExecutor(len(failures)) as pool:
        list(
            pool.map(
                lambda one: update_known_failures(path, [one], scope(SUITE)), failures, timeout=120
            )
        )
    assert all(map(read_known_failures(path, scope(SUITE)).excuse, failures))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("is_also_read", [False, True])
@pytest.mark.parametrize(
    "content", [b"models:\n  - name: x1\n", f'HEADER = "{HEADER}"\n'.encode(), b"\n\x01x\x12\0"]
)
def test_file_of_another_kind_is_never_updated(tmp_path, content, is_also_read):
    (path := tmp_path / "other").write_bytes(content)
    with pytest.raises(UsageError):
        check_updatable(path, path if is_also_read else None, scope(SUITE))


def test_rerun_with_the_written_file_exits_0_and_no_other_file_is_replaced(persistor, tmp_path):
    for op in ("cos", "erf", "exp", "sin"):
        write_fixture(tmp_path / "suite" / op, getattr(tf.math, op), x=seeded(3))
    words = ("replay", "suite", "-j1", "--runtime", importer("picky"))
    notes = write("notes.txt", "op=Sin dtype=float32  # mine\n")
    assert persistor(*words, "--write-expect", notes).status == 2
    assert persistor(*words, "--write-expect", "suite/cos/new.txt").status == 2
    assert persistor(*words, "--write-expect", "new.txt", "--junit", "new.txt").status == 2
    assert persistor(*words, "--write-expect", "new.txt").status == 1
    assert persistor(*words, "--write-expect", "new.txt", "--only", "cos").status == 0
    assert persistor(*words, "--expect", "new.txt", "--strict").status == 0
    run = persistor(*words, "--expect", notes, "--write-expect", notes)
    assert [r["name"] for r in run.results if r.get("expected_failure")] == ["sin"]
    assert notes.read_text().startswith("op=Sin dtype=float32  # mine\nerf [")


IMPORTER = """
    import pathlib
    import numpy as np

    def run(graph, inputs, outputs):
        wrong, values = pathlib.Path("wrong").read_text().split(), dict(inputs)
        for node in (node for node in graph.node if node.name not in inputs):
            function = {"Sin": np.sin, "Cos": np.cos, "Identity": np.copy}[node.op]
            values[node.name] = function(values[node.input[0]]) + (node.op in wrong)
        return {name: values[name] for name in outputs}
"""


def test_written_line_does_not_hide_a_new_bug_in_another_op(persistor, tmp_path):
    write_fixture(tmp_path / "suite/both", lambda x: tf.cos(tf.sin(x)), x=seeded(3))
    write("importer.py", IMPORTER)
    words = ("replay", "suite", "-j1", "--runtime", "importer.py:run")
    write("wrong", "Sin")
    persistor(*words, "--write-expect", "known.txt")
    assert Path("known.txt").read_text().endswith("both [importer.py:run] op=Sin status=failed\n")
    for wrong, status in {"Sin": 0, "Cos": 1, "Sin Cos": 1}.items():
        write("wrong", wrong)
        assert persistor(*words, "--expect", "known.txt").status == status


BROKEN = {
    "import error": "import acme_is_not_installed\ndef run(*_): pass",
    "late import error": "def run(*_): import acme_is_not_installed",
    "crash while loading": "import os\nos._exit(3)\ndef run(*_): pass",
    "crash": "import os\ndef run(*_): os._exit(3)",
    "varying error": "import random\ndef run(*_): raise OSError(random.sample('abcdefghij', 9))",
    "no outputs": "def run(*_): return {}",
    "refuses everything": "def run(*_): raise NotImplementedError('libacme.so is missing')",
    "lacks every op": "def run(graph, *_): raise NotImplementedError([n.op for n in graph.node])",
    "lacks another op": "from persistor import runtimes\n"
    "def run(*_): raise runtimes.UnsupportedError('Erf')",
    "hang": "import time\ndef run(*_): time.sleep(600)",
}


@pytest.mark.parametrize("source", [*BROKEN.values(), None], ids=[*BROKEN, "missing script"])
def test_importer_that_cannot_start_is_not_written_down_or_excused(persistor, tmp_path, source):
    write_fixture(tmp_path / "suite/sin", tf.sin, x=seeded(3))
    write("importer.py", source or "")
    runtime = "importer.py:run" if source else "cmd:sh missing.sh"
    before = write("known.txt", "sin\n*\nsin status=unsupported\n").read_text()
    files = ("--expect", "known.txt", "--write-expect", "known.txt")
    timeout = ("--timeout", 2) if source == BROKEN["hang"] else ()
    run = persistor("replay", "suite", "-j1", "--runtime", runtime, *files, *timeout)
    assert run.status == 1 and "does not start" in run["sin"]["cause"]
    assert "1 not listed" in run.out and Path("known.txt").read_text() == before


def test_only_fixture_that_crashes_a_working_importer_is_written_down(persistor, tmp_path):
    write_fixture(tmp_path / "suite/tan", tf.tan, x=seeded(3))
    persistor("replay", "suite", "-j1", "--runtime", importer("picky"), "--write-expect", "k.txt")
    assert Path("k.txt").read_text().endswith(" op=Tan status=error\n")


@pytest.mark.parametrize("on_other_graphs", ["return inputs", "raise UnsupportedError('Tan')"])
def test_only_fixture_with_an_unsupported_op_is_written_down(persistor, tmp_path, on_other_graphs):
    write_fixture(tmp_path / "suite/tan", tf.tan, x=seeded(3))
    lines = [
        "from persistor.runtimes import UnsupportedError",
        "def run(graph, inputs, outputs):",
        "    if any(node.op == 'Tan' for node in graph.node): raise UnsupportedError('Tan')",
        f"    {on_other_graphs}",
    ]
    write("importer.py", "\n".join(lines))
    persistor("replay", "suite", "-j1", "--runtime", "importer.py:run", "--write-expect", "k.txt")
    assert Path("k.txt").read_text().endswith(" op=Tan status=unsupported\n")


PYTEST_SUITE = """
    import ctypes, subprocess
    import pytest
    import importer

    marker = pytest.mark.persistor_fixtures("suite", expect="known.txt")

    def broken(graph, inputs, outputs):
        raise RuntimeError("no licence")

    @marker
    def test_replay(persistor_replay):
        persistor_replay(importer.run)

    @marker
    def test_broken(persistor_replay):
        persistor_replay(broken)

    @marker
    def test_missing(persistor_fixture):
        import acme_is_not_installed

    @marker
    def test_missing_library(persistor_fixture):
        ctypes.CDLL("libacme_is_not_installed.so")

    @marker
    def test_missing_in_a_shell(persistor_fixture):
        subprocess.check_call("acme_is_not_installed", shell=True)

    def refusing(graph, inputs, outputs):
        raise NotImplementedError("the backend is not built")

    @marker
    def test_refusing(persistor_replay):
        persistor_replay(refusing)
"""


def test_pytest_excuses_only_the_listed_op_and_no_importer_that_cannot_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = {
        "same": "[pytest] op=Cos status=failed",
        "other": "[pytest] op=Sin status=failed",
        "old_same": "[pytest] status=failed  # Cos",
        "old_other": "[pytest] status=failed  # Sin",
        "any": "",
    }
    for name in lines:
        write_fixture(tmp_path / "suite" / name, lambda x: tf.cos(tf.sin(x)), x=seeded(3))
    write("known.txt", "\n".join(f"{name} {rest}" for name, rest in lines.items()))
    write("importer.py", IMPORTER)
    write("wrong", "Cos")
    write("test_it.py", PYTEST_SUITE)
    command = [sys.executable, "-m", "pytest", "-rx", "--tb=no", "-p", "no:cacheprovider"]
    out = subprocess.run(command, capture_output=True, text=True, timeout=600).stdout
    excused = {line.split()[1] for line in out.splitlines() if line.startswith("XFAIL")}
    assert excused == {f"test_it.py::test_replay[{name}]" for name in ("same", "old_same", "any")}
    assert "27 failed, 3 xfailed" in out
