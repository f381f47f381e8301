"""The page of found bugs, the functions that confirm them, and the scoreboard's script."""

import ast
import re
from collections import Counter

import numpy as np

from persistor.reports.json_report import json_report
from persistor.results import Result, Status, TensorResult
from persistor.suite.catalogue import cases_of
from scripts import scoreboard
from scripts.found_bugs.__main__ import differ, runtimes
from scripts.found_bugs._reports import GRAPHS, fixture_of
from tests.workspace import ROOT

PAGE = (ROOT / "docs/found-bugs.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^- `(\w+)` \(`(\w+)/(\w+)`\)", PAGE, re.MULTILINE)


def test_each_row_has_a_function_that_does_without_persistor():
    functions = []
    for runtime in runtimes():
        source = (ROOT / f"scripts/found_bugs/{runtime}.py").read_text(encoding="utf-8")
        assert not re.search(r"^\s*(from|import) persistor", source, re.MULTILINE)
        functions += [n.name for n in ast.parse(source).body if isinstance(n, ast.FunctionDef)]
    assert len(ROWS) >= 20 and not Counter(row[0] for row in ROWS) - Counter(functions)


def test_each_bug_of_several_ops_has_a_graph_that_tensorflow_runs():
    listed = re.findall(r"`(\w+)\.(\w+)`[,:]", PAGE)
    assert sorted(listed) == sorted((r, name) for r, graphs in GRAPHS.items() for name in graphs)
    assert len(listed) >= 20 and all(fixture_of(*bug).predictions for bug in listed)


def test_each_row_names_a_case_of_the_suite():
    cases = {
        case.path for op in {row[1] for row in ROWS} for case in cases_of(op, with_repairs=True)
    }
    assert {f"{op}/{case}" for _, op, case in ROWS} <= cases


def test_rounding_confirms_no_bug():
    assert not differ(np.float32([1, np.nan]), np.float32([1.00001, np.nan]))
    assert differ(np.float32([3e-8]), np.float32([0])) and differ(np.ones(1), np.ones((1, 1)))


def test_scoreboard_counts_cases_and_ops_from_a_report(tmp_path, capsys):
    wrong, nan = TensorResult("y", passed=False), TensorResult("y", passed=False, nan_only=True)
    results = [
        Result("Abs/a", Status.PASSED, runtime="r"),
        Result("Max/a", Status.PASSED, runtime="r"),
        Result("Max/b", Status.FAILED, tensors=(wrong,), runtime="r"),
        Result("Min/a", Status.FAILED, tensors=(nan,), runtime="r"),
    ]
    (tmp_path / "r.json").write_bytes(b"".join(json_report(results)))
    scoreboard.main([str(tmp_path)])
    head, _, row = capsys.readouterr().out.splitlines()
    assert head.startswith("| runtime | cases | passed | wrong | NaN only | unsupported | ops")
    assert row == "| `r` | 4 | 2 | 1 | 1 | 0 | 1 | 1 |"
