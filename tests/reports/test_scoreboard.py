from dataclasses import replace

from persistor.reports.html import html_report
from persistor.reports.scoreboard import scoreboard
from persistor.reports.summary import terminal_scoreboard
from persistor.results import Raised, Result, Status, TensorResult
from persistor.suite.labels import Label

KINDS = {"values": (), "all_signs": ("mixed signs",), "broadcast": ("mixed signs", "broadcast")}


def labelled(*ops):
    return {
        f"{op}/{dtype}_{kind}": Label(op, f"{dtype}_{kind}", dtype, frozenset(edges))
        for op in ops
        for dtype in ("float32", "int32", "uint8")
        for kind, edges in KINDS.items()
    }


def replayed(name, label, runtime):
    if runtime == "hasty" and label.op == "FloorDiv":
        if label.dtype == "uint8":
            return Result(
                name, Status.UNSUPPORTED, causes=(Raised("no uint8 kernel"),), runtime=runtime
            )
        if label.dtype == "int32" and "mixed signs" in label.edges:
            tensors = (TensorResult("y", passed=False),)
            return Result(
                name,
                Status.FAILED,
                causes=(Raised(f"{name} is off"),),
                tensors=tensors,
                runtime=runtime,
            )
    if runtime == "hasty" and label.op == "Erf":
        return Result(name, Status.UNSUPPORTED, causes=(Raised("no Erf"),), runtime=runtime)
    return Result(name, Status.PASSED, runtime=runtime)


LABELS = labelled("Abs", "Erf", "FloorDiv")
RESULTS = [replayed(*case, runtime) for case in LABELS.items() for runtime in ("hasty", "right")]


def test_totals_and_groups_are_plain_values():
    board = scoreboard(RESULTS, LABELS)
    assert board.case_totals["hasty"] == {"failed": 2, "unsupported": 12, "passed": 13}
    assert board.op_totals == {
        "hasty": {"passed": 1, "failed": 1, "unsupported": 1},
        "right": {"passed": 3},
    }
    assert list(board.ops) == ["FloorDiv", "Erf", "Abs"]
    assert [(f.outcome, f.op, f.count, f.text) for f in board.findings] == [
        ("failed", "FloorDiv", 2, "every int32 case with mixed signs"),
        ("unsupported", "Erf", 9, "every case"),
        ("unsupported", "FloorDiv", 3, "every uint8 case"),
    ]


def test_an_op_that_is_right_where_it_runs_is_partly_unsupported():
    ran = [result for result in RESULTS if result.status is not Status.FAILED]
    assert scoreboard(ran, LABELS).op_totals["hasty"]["partial"] == 1


def test_known_failures_do_not_change_the_score():
    known = [replace(result, expected_failure=result.is_bad()) for result in RESULTS]
    known[0] = replace(known[0], unexpected_pass=True)
    assert scoreboard(known, LABELS).case_totals == scoreboard(RESULTS, LABELS).case_totals


def test_the_terminal_shows_ops_and_conditions_and_no_row_for_a_case():
    model = Result("model", Status.ERROR, runtime="hasty")
    text = terminal_scoreboard([*RESULTS, model, replace(model, runtime="right")], LABELS)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"model error error", "FloorDiv 2/9 wrong 9/9 passed"} <= set(lines)
    assert lines[lines.index("Wrong values:") + 1].endswith(
        "2 of 9 every int32 case with mixed signs"
    )
    assert "int32_all_signs" not in text


def test_an_op_opens_into_dtypes_and_cases_without_javascript(show):
    page = show(html_report(RESULTS, labels=LABELS), java_script_enabled=False)
    assert page.locator("h2").all_text_contents() == [
        *("Scoreboard", "Ops (3)", "Wrong values", "Unsupported")
    ]
    op = page.locator(".op").first
    op.get_by_text("FloorDiv").click()
    assert op.get_by_text("every int32 case with mixed signs").is_visible()
    assert not op.get_by_text("int32_all_signs").is_visible()
    op.get_by_text("int32", exact=True).click()
    op.get_by_role("link", name="wrong", exact=True).first.click()
    assert page.locator(":target .gist").inner_text() == "FloorDiv/int32_all_signs is off"


def test_the_filter_keeps_matching_ops_and_a_link_opens_its_failure(show):
    model = Result("model", Status.ERROR, causes=(Raised("crashed"),), runtime="hasty")
    page = show(html_report([*RESULTS, model], labels=LABELS))
    lines = page.locator(".card > details:visible > summary > .name")
    assert lines.all_text_contents()[-1] == "model"
    page.fill("input", "mixed signs")
    assert lines.all_text_contents() == ["FloorDiv", "FloorDiv"]
    lines.first.click()
    page.get_by_text("uint8", exact=True).first.click()
    page.get_by_role("link", name="unsupported", exact=True).last.click()
    assert page.locator(".finding dd:visible").all_text_contents() == ["no uint8 kernel"]
    assert page.get_by_text("and 2 alike").is_visible()


def test_a_pass_with_a_warning_keeps_its_entry():
    results = [replace(RESULTS[0], warnings=(Raised("could hardly fail"),)), *RESULTS[1:]]
    assert b"could hardly fail" in html_report(results, labels=LABELS, strict=True)


def test_labels_stay_text_and_the_page_fits_a_phone(show):
    text = "</details><img src=x>\"'" + "long" * 40
    labels = {name: Label(text, text + name, text, frozenset([text])) for name in "abc"}
    results = [Result(name, Status.FAILED, runtime=r) for name in "ab" for r in (text[:24], "two")]
    page = show(html_report(results, labels=labels), viewport={"width": 360, "height": 640})
    assert page.locator("img").count() == 0
    assert page.locator(".op > summary > .name").text_content() == text
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_page_of_many_long_failures_stays_small_and_shows_one_of_each_op():
    labels = labelled(*(f"Op{number}" for number in range(100)))
    results = [
        Result(name, Status.FAILED, causes=(Raised(f"{name}\n" + "x" * 20_000),), runtime="r")
        for name in labels
    ]
    page = html_report(results, labels=labels).decode()
    assert len(page) < 10_000_000
    assert all(f"<dd>{name}\n" in page for name in labels if name.endswith("/float32_values"))
    assert "are left out to keep the page small" in page


def test_nan_handling_order_and_rounding_are_shown_apart_from_wrong_values(show):
    kinds = ({"rounding": True}, {"open_order": True}, {"nan_only": True}, {})
    results = [
        Result(name, Status.FAILED, tensors=(TensorResult("y", False, **kind),), runtime="r")
        for name, kind in zip(LABELS, kinds, strict=False)
    ]
    allowed = (TensorResult("y", passed=True, rounding=True),)
    results.append(Result("Erf/int32_values", Status.PASSED, tensors=allowed, runtime="r"))
    totals = scoreboard(results, LABELS).case_totals["r"]
    assert totals == {"failed": 1, "nan": 1, "order": 1, "rounding": 1, "passed": 1}

    for labels in (LABELS, {}):
        page = show(html_report(results, labels=labels))
        assert page.locator(".result .badge").all_text_contents() == [
            *("failed", "NaN only", "order only", "rounding", "passed", "rounding")
        ]
        page.click("button[value=nan]")
        shown = page.locator(".card > :not([hidden])").locator("css=.tensors td:nth-child(2)")
        assert shown.all_text_contents() == ["NaN only"]
