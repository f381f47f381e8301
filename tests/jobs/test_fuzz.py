import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.workspace import ROOT, plain_session, save_dense, tree, write

FEW_OPS = ("--ops", "Transpose,Sub,Sin,Relu")


def importer(name):
    return f"{ROOT}/tests/fuzzed_importer.py:{name}"


def folders(root):
    return sorted(path for path in Path(root).iterdir() if path.is_dir())


def ops_in(*fixtures):
    files = (folder / "frozen_model.pb" for folder in fixtures)
    graphs = (tf.compat.v1.GraphDef.FromString(file.read_bytes()) for file in files)
    return sorted(n.op for g in graphs for n in g.node if n.op not in ("Const", "Placeholder"))


def test_graphs_are_ordinary_fixtures_that_do_not_depend_on_the_count(persistor):
    assert persistor("fuzz", "--count", 8, "--seed", 3, "-o", "eight").status == 0
    assert persistor("fuzz", "--count", 2, "--seed", 3, "-o", "two").status == 0
    assert len(folders("eight")) == 8 and tree("two").items() < tree("eight").items()
    assert any(len(load_fixture(folder).runs) == 2 for folder in folders("eight"))
    for folder in folders("eight"):
        for run in load_fixture(folder).runs:
            feeds = {f"graph/{name}:0": values for name, values in run.inputs.items()}
            fetches = {n: f"graph/{n}" if ":" in n else f"graph/{n}:0" for n in run.predictions}
            run.assert_matches(plain_session(folder / "frozen_model.pb", feeds, fetches))


def test_model_and_options_narrow_the_graphs(persistor):
    save_dense()
    options = ("--like", "dense.pb", "--dtypes", "float64")
    assert persistor("fuzz", "--count", 4, *options, "-o", "out").status == 0
    assert set(ops_in(*folders("out"))) == {"MatMul", "Sin"}
    outputs = load_fixture(folders("out")[0]).predictions
    assert {values.dtype for values in outputs.values()} == {np.dtype("float64")}


def test_each_cause_gives_one_reduced_fixture_with_a_script(persistor):
    runtime = ("--runtime", importer("two_faults"), "--json", "report.json")
    outcome = persistor("fuzz", "--count", 40, *FEW_OPS, *runtime, "-o", "out")
    assert outcome.status == 1
    assert [ops_in(folder) for folder in folders("out")] == [["Relu", "Sin"], ["Sub", "Transpose"]]
    names = [result["name"] for result in json.loads(Path("report.json").read_text())["results"]]
    assert sorted(names) == ["all graphs", *(folder.name for folder in folders("out"))]
    assert all((folder / "reproduce.py").is_file() for folder in folders("out"))


def test_one_rewrite_of_two_like_ops_is_one_finding(persistor):
    runtime = ("--runtime", importer("loses_clamps"))
    persistor("fuzz", "--count", 12, "--ops", "Sin,Relu,Relu6", *runtime, "-o", "out")
    assert len(folders("out")) == 1


def test_crash_is_a_finding_and_the_other_graphs_still_run(persistor):
    runtime = ("--runtime", importer("crashes"))
    outcome = persistor("fuzz", "--count", 4, "--ops", "Sin,Relu,Transpose", *runtime, "-o", "out")
    assert outcome.status == 1 and "0 passed" not in outcome.out
    (folder,) = folders("out")
    assert folder.name.startswith("crash_") and ops_in(folder) == ["Relu", "Sin"]


def test_unsupported_op_is_soon_left_out(persistor, tmp_path):
    write(
        "importer.yaml",
        f"""
        name: acme
        function: {importer("lacks_sin")}
        env: [REFUSALS]
        ops: [Sin, Relu, Sub]
        """,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFUSALS", str(log := tmp_path / "refusals"))
        outcome = persistor("fuzz", "--count", 40, "--runtime", "importer.yaml", "-o", "out")
    assert outcome.status == 0 and "left those out: Sin." in outcome.out
    assert "40 passed" in outcome.out and len(log.read_text().splitlines()) < 20


def test_run_that_tests_no_graph_fails(persistor):
    outcome = persistor("fuzz", "--count", 3, "--runtime", importer("lacks_all"), "-o", "out")
    assert outcome.status == 1 and "No graph was tested" in outcome.out


def test_seconds_end_a_run_without_a_count(persistor):
    outcome = persistor("fuzz", "--seconds", 1, "--runtime", importer("sound"), "-o", "out")
    assert " 0 failed" in outcome.out


def test_folder_that_fuzz_did_not_write_is_kept(persistor):
    write("out/seed0_00001/notes.txt", "mine")
    outcome = persistor("fuzz", "--count", 2, "-o", "out")
    assert outcome.status == 1 and "files that persistor did not write" in outcome.out
    assert tree("out/seed0_00001") == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ops", "Conv2d"], "Did you mean 'Conv2D'"),
        (["--dtypes", "string"], "random graphs have no 'string'"),
        (["--ops", "Shape"], "no graph of two ops"),
        (["--seconds", "5"], "it needs a --runtime"),
        (["--runtime", "tensorflow"], "other than tensorflow"),
        (["--count", "100001"], "at most 100,000"),
    ],
)
def test_bad_option_is_refused(persistor, options, message):
    outcome = persistor("fuzz", *options, "-o", "out")
    assert outcome.status == 2 and message in outcome.err and not Path("out").exists()
