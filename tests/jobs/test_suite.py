import json
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from persistor import load_fixture
from persistor.fixtures.record import SUITE
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions, suite
from persistor.jobs.generate import Generation, Permissions
from persistor.manifest.entries import SuiteEntry
from persistor.suite.catalogue import CatalogueGraph, suite_specs
from persistor.suite.labels import labels_of
from tests.workspace import manifest, plain_session, run_python, save_dense, set_line, tree

CASE = "FloorDiv/int32_all_signs"


def listed(persistor, *words):
    outcome = persistor("suite", "--list", *words, "--json", "-")
    return [case["name"] for case in json.loads(outcome.out)["cases"]]


def test_each_case_is_an_ordinary_fixture_and_a_rerun_loads_no_tensorflow(persistor):
    outcome = persistor("suite", "FloorDiv", "Unique*/*empty*", "-o", "s", "--strict")
    assert (outcome.status, set(outcome.statuses.values())) == (0, {"created"})
    assert list(outcome.statuses) == listed(persistor, "FloorDiv", "Unique*/*empty*")
    assert len(outcome.out.splitlines()) == 1
    fixture = load_fixture(f"s/{CASE}")
    x, y = fixture.inputs["x"], fixture.inputs["y"]
    fixture.assert_matches({"output": np.floor_divide(x, y)})
    with pytest.raises(AssertionError, match="values differ"):
        fixture.assert_matches({"output": np.trunc(x / y).astype("i4")})
    feeds = {"graph/x:0": x, "graph/y:0": y}
    fixture.assert_matches(
        {"output": plain_session(f"s/{CASE}/frozen_model.pb", feeds, "graph/output:0")}
    )
    assert persistor("replay", "s", "--strict").status == 0
    before = tree("s")
    done = run_python("""
        import sys
        from persistor.cli import main
        main(["suite", "FloorDiv", "-o", "s"]), main(["suite", "--list"])
        print("tensorflow" in sys.modules)
    """)
    assert (" unchanged in" in done.stdout, done.stdout[-6:]) == (True, "False\n")
    assert "Left out: " in done.stderr
    set_line(f"s/{CASE}/output.prediction.csv", 0, "99")
    assert persistor("suite", CASE, "-o", "s").statuses == {CASE: "updated"}
    assert tree("s") == before


def test_cases_whose_values_are_open_replay_clean(persistor):
    assert persistor("suite", "Empty", "Random*", "-o", "s").status == 0
    assert persistor("replay", "s", "--strict").status == 0
    assert not load_fixture("s/Empty/float32_not_initialised").predictions["output"].any()


@dataclass(frozen=True)
class CrashesInFloat64(CatalogueGraph):
    def graph(self):
        return os.abort() if self.name.startswith("float64") else super().graph()

    def companions(self):
        return tuple(CrashesInFloat64(self.op, f"float{bits}_values") for bits in (32, 64))


def test_a_case_that_crashes_tensorflow_costs_no_other_case_of_its_op(tmp_path):
    specs = suite_specs(SuiteEntry(("Relu6/float[36]?_values",)))
    specs = [replace(r, model=CrashesInFloat64(r.model.op, r.model.name)) for r in specs]
    results = Generation(Store(tmp_path / "s", SUITE), JobOptions(), Permissions()).run(specs)
    assert [(result.name, result.status) for result in sorted(results, key=lambda r: r.name)] == [
        ("Relu6/float32_values", "created"),
        ("Relu6/float64_values", "error"),
    ]


def test_dtypes_and_a_model_narrow_the_suite(persistor):
    save_dense()
    names = listed(persistor, "--like", "dense.pb", "--dtypes", "float16,float64")
    assert {name.partition("_")[0] for name in names} == {
        f"{op}/{dtype}" for op in ("MatMul", "Sin") for dtype in ("float16", "float64")
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Conv2d -o s", "Did you mean 'Conv2D'?"),
        ("VarHandleOp -o s", "leaves out VarHandleOp. This op holds"),
        ("Sin --dtypes flaot32 -o s", "Did you mean 'float32'?"),
        ("Sin --dtypes bool -o s", "no case of Sin is in bool"),
        ("Sin", "with -o"),
    ],
)
def test_a_wrong_selection_exits_2(persistor, words, message):
    outcome = persistor("suite", *words.split())
    assert (outcome.status, message in outcome.err, Path("s").exists()) == (2, True, False)


def test_a_suite_is_an_entry_like_any_other(persistor):
    manifest("name: ops, suite: [FloorDiv, 'Shape*', RandomUniform], dtypes: [int32, float32]")
    names = list(persistor("generate", "--strict").statuses)
    assert f"ops/{CASE}" in names
    checked = persistor("check", "--strict")
    assert (checked.status, checked.statuses) == (0, dict.fromkeys(names, "passed"))
    assert persistor("list", "--strict").status == 0
    shutil.copytree(f"golden/ops/{CASE}", "kept")
    persistor("suite", "Sin/float32_not_finite", "-o", "golden")
    manifest(f"name: ops, suite: [{CASE}]")
    assert persistor("generate", "--prune").status == 0
    left = {file.rpartition("/")[0] for file in tree("golden")}
    assert left == {"", f"ops/{CASE}", "Sin/float32_not_finite"}
    assert tree(f"golden/ops/{CASE}") == tree("kept")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("suite: [Sinn]", "Did you mean 'Sin"),
        ("suite: Sin, seed: 3", "cannot be used with `suite`"),
    ],
)
def test_a_wrong_suite_entry_is_named_at_its_line(persistor, entry, message):
    manifest(f"name: ops, {entry}")
    outcome = persistor("generate")
    assert (outcome.status, "models.yaml:2" in outcome.err, message in outcome.err) == (
        2,
        True,
        True,
    )


def test_a_rerun_builds_no_case_but_finds_any_changed_file(persistor, monkeypatch):
    persistor("suite", "Neg/float*_values", "-o", "s")
    before, built = tree("s"), []
    find_case = suite.find_case
    monkeypatch.setattr(suite, "find_case", lambda path: built.append(path) or find_case(path))

    def rerun(*words):
        built.clear()
        statuses = persistor("suite", "Neg/float*_values", "-o", "s", *words).statuses
        return {name: status for name, status in statuses.items() if status != "unchanged"}

    assert (rerun(), built) == ({}, [])
    folder = Path("s/Neg/float32_values")
    for file in sorted(folder.iterdir()):
        file.write_bytes(file.read_bytes().replace(b"Neg", b"Abs") + b"\n")
        assert (rerun(), tree("s")) == ({"Neg/float32_values": "updated"}, before), file
    shutil.rmtree(folder)
    assert (rerun(), built) == ({"Neg/float32_values": "created"}, ["Neg/float32_values"])
    assert (rerun("--force"), len(built)) == ({}, 3)
    monkeypatch.setattr(suite, "_code_digest", lambda: "another version")
    assert (rerun(), len(built)) == ({}, 3)


@pytest.mark.parametrize("key", ["digest", "rtol"])
def test_a_record_that_is_replaced_during_a_run_is_not_indexed(persistor, monkeypatch, key):
    record, run = Path("s", CASE, "fixture.json"), suite.Generation.run

    def run_and_replace(generation, specs):
        for result in run(generation, specs):
            record.write_text(re.sub(f'("{key}": )[^,\n]+', r"\g<1>0.5", record.read_text()))
            yield result

    with monkeypatch.context() as patch:
        patch.setattr(suite.Generation, "run", run_and_replace)
        assert persistor("suite", CASE, "-o", "s").statuses == {CASE: "created"}
    assert persistor("suite", CASE, "-o", "s").statuses == {CASE: "updated"}


def test_cases_with_other_comparisons_are_indexed_too(persistor, monkeypatch):
    words = ("suite", "TopKV2/float32_unsorted", "RandomUniform/float32_*", "-o", "s")
    persistor(*words)
    monkeypatch.delattr(suite, "find_case")
    assert set(persistor(*words).statuses.values()) == {"unchanged"}


def test_a_cache_that_cannot_be_written_costs_only_time(persistor, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PERSISTOR_CACHE", "file")
    statuses = [persistor("suite", CASE, "-o", "s").statuses for _ in range(2)]
    assert statuses == [{CASE: "created"}, {CASE: "unchanged"}]


def test_a_listing_writes_each_report_or_refuses_it(persistor):
    assert persistor("suite", "Abs", "--list", "--html", "a.html").status == 0
    assert "Abs/float32_values" in Path("a.html").read_text()
    outcome = persistor("suite", "Abs", "--list", "--junit", "a.xml")
    assert (outcome.status, "--junit cannot be used" in outcome.err) == (2, True)


def test_a_listing_does_not_replace_a_users_file(persistor):
    Path("notes.md").write_text("# Mine\n")
    assert persistor("suite", "Abs", "--list", "--markdown", "notes.md").status == 2
    assert Path("notes.md").read_text() == "# Mine\n"
    assert [persistor("suite", "Abs", "--list", "--json", "a.json").status for _ in "12"] == [0, 0]


def test_a_suite_in_a_projects_own_folder_leaves_its_gitattributes_alone(persistor):
    Path(".gitattributes").write_text("*.sh text eol=lf\n")
    assert persistor("suite", CASE, "-o", ".").status == 0
    assert Path(".gitattributes").read_text() == "*.sh text eol=lf\n"


def test_later_runs_and_random_graphs_are_stored_and_replay_clean(persistor):
    cases = ("Sum/float32_second_run_other_sizes", "Fuzzed/float32_00[0-2]")
    assert persistor("suite", *cases, "-o", "s", "--strict").status == 0
    runs = load_fixture(f"s/{cases[0]}").runs
    assert len({run.inputs["input"].shape for run in runs}) == 3
    for run in runs:
        run.assert_matches({"output": run.inputs["input"].sum(axis=1)})
    assert list(persistor("replay", "s", "--strict").statuses.values()) == ["passed"] * 4


def test_a_fixture_says_whether_it_tests_only_the_kernels_behaviour(persistor):
    cases = ("Mean/int32_sum_overflows", "Mean/int32_truncates")
    persistor("suite", *cases, "-o", "s")
    labels = labels_of({name: Path("s", name) for name in cases})
    assert [label.is_kernel_behaviour for label in labels.values()] == [True, False]
    listing = json.loads(persistor("suite", *cases, "--list", "--json", "-").out)["cases"]
    assert {case["name"] for case in listing if case["kernel_behaviour"]} == {cases[0]}
