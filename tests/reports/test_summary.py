"""The order of a replay's failures, what they share, and the headline."""

from dataclasses import replace

from persistor.reports.html import html_report
from persistor.reports.markdown import markdown_report
from persistor.reports.scoreboard import scoreboard
from persistor.reports.summary import conformance, terminal_scoreboard, worst_results_text
from persistor.results import Divergence, Raised, Result, Status, TensorResult
from persistor.suite.labels import Label

CASES = {"values": (), "long": ("long",), "empty": ("empty",), "scalar": ("scalar",)}
OPS = [*(f"Lacking{n}" for n in range(200)), *(f"Once{n}" for n in range(70)), "Raises", "Zeta"]
LABELS = {
    f"{op}/{dtype}_{case}": Label(op, f"{dtype}_{case}", dtype, frozenset(edges))
    for op in OPS
    for dtype in ("float32", "int32", "int64")
    for case, edges in CASES.items()
}


def replayed(name, label):
    result = Result(name, Status.PASSED, runtime="acme")
    if label.op.startswith("Lacking"):
        return replace(result, status=Status.UNSUPPORTED, causes=(Raised(f"no {label.op}"),))
    if label.op == "Raises":
        return replace(result, status=Status.ERROR, causes=(Raised("broken"),))
    if label.op == "Zeta" or label.case == "int64_empty":
        return replace(result, status=Status.FAILED, tensors=(TensorResult("y", False, 1.0),))
    return result


RESULTS = [replayed(*case) for case in LABELS.items()]


def test_op_that_always_fails_is_first_in_every_report():
    assert list(scoreboard(RESULTS, LABELS).ops)[:3] == ["Zeta", "Raises", "Once0"]
    assert worst_results_text(RESULTS, LABELS, False).startswith("failed      Zeta/float32_")
    text = terminal_scoreboard(RESULTS, LABELS)
    assert text.split()[:6] == ["Wrong", "values:", "Zeta", "12", "of", "12"]
    assert len(text.splitlines()) < 60
    markdown = markdown_report(RESULTS, labels=LABELS).decode()
    assert markdown.index("`Zeta`") < markdown.index("`Once0`") < markdown.index("`Lacking")
    assert "| **failed** | `Zeta/float32_values`" in markdown and len(markdown) < 60_000
    assert "**unsupported**" not in markdown.partition("| **failed** | `Once69")[0]
    page = html_report(RESULTS, labels=LABELS).decode()
    failures = page.partition('<h2 id="failed">')[2]
    assert failures.index(">Zeta<") < failures.index(">Once0<")


def shared(fails):
    labels = {name: label for name, label in LABELS.items() if label.op.startswith("Once")}
    results = [
        Result(name, Status.ERROR if (text := fails(label)) else Status.PASSED, runtime="acme",
               causes=(Raised(text),) if text else ())
        for name, label in labels.items()
    ]  # fmt: skip
    return {(s.count, s.condition, s.symptom) for s in scoreboard(results, labels).shared}


def test_failures_are_grouped_across_ops_by_dtype_edge_and_symptom():
    def fails(label):
        if label.op < "Once2" and label.dtype == "int64":
            return f"{label.op.lower()}{label.case}"
        if label.op in ("Once5", "Once6") and "empty" in label.edges:
            return f"{label.op.lower()}{label.case}"
        if label.op in ("Once7", "Once8"):
            return f"no memory for {len(label.case)} bytes in '{label.case}'"
        return ""

    assert shared(fails) == {
        (48, "int64", ""),
        (6, "with an empty tensor", ""),
        (24, "", "no memory for ... bytes in ..."),
    }


def test_failures_at_a_helper_op_are_grouped_and_name_that_op():
    names = ["Once1/float32_long", "Once2/int32_scalar", "Once3/int64_values"]
    blamed = {"tensors": (TensorResult("y", False, 1.0),), "faulty_ops": (Divergence("n", "Neg"),)}
    board = scoreboard([Result(n, Status.FAILED, runtime="acme", **blamed) for n in names], LABELS)
    assert [(one.count, one.symptom) for one in board.shared] == [(3, "caused by Neg")]
    assert board.findings[0].text == "caused by Neg: float32_long"


def test_unrelated_failures_are_not_grouped():
    cases = {"Once1": "int32_long", "Once2": "float32_long", "Once3": "int32_scalar"}
    assert not shared(lambda label: label.op.lower() * (cases.get(label.op) == label.case))


def test_kernel_behaviour_and_unclaimed_cases_are_counted_apart(show):
    def marked(result):
        label = LABELS[result.name]
        outside = (label.op,) if label.op.startswith("Lacking") else ()
        return replace(result, outside_claims=outside, is_kernel_behaviour="empty" in label.edges)

    results = list(map(marked, RESULTS))
    headline, apart = conformance(results, LABELS, ["acme"])["acme"]
    assert headline == "passes 630 of 648 cases within its claims (97.2%)"
    assert "it passes 0 of 2,400" in apart and "it matches 140 of 216" in apart
    board = scoreboard(results, LABELS)
    assert board.case_totals["acme"] == {
        "passed": 630, "failed": 9, "error": 9, "kernel": 216, "unclaimed": 2400
    }  # fmt: skip
    assert board.op_totals["acme"] == {"passed": 70, "failed": 1, "error": 1, "unclaimed": 200}
    page = show(html_report(results, labels=LABELS, claiming=["acme"]))
    assert page.locator("h1").inner_text() == f"acme {headline}"
