"""Writes the JUnit report, which has a failure or an error exactly when the command exits 1."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from persistor.reports.tables import printable
from persistor.reports.wording import message, note_lines, warning_texts
from persistor.results import NothingLookedAt, Result, ResultKey, Status

_TAGS_BY_TOTAL = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_report(results: Sequence[Result], *, strict: bool = False) -> bytes:
    """Returns JUnit XML with a test suite per runtime or target, and a test case per result."""
    if all(result.status is Status.SKIPPED for result in results):
        results = [*results, ResultKey("any fixture").result(Status.ERROR, NothingLookedAt())]
    by_suite = defaultdict(list)
    for result in results:
        other = result.target or result.runtime
        by_suite[printable(f"persistor.{other}") if other else "persistor"].append(result)
    root = Element("testsuites", name="persistor")
    for name, members in by_suite.items():
        suite = SubElement(root, "testsuite", name=name)
        suite.extend([_test_case(result, name, strict) for result in members])
        _add_totals(suite, members)
    _add_totals(root, results)
    del root.attrib["skipped"]  # The schema that CI servers check allows it only on a suite.
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _test_case(result: Result, suite: str, strict: bool) -> Element:
    name, seconds = printable(result.name), f"{result.seconds:.3f}"
    case = Element("testcase", classname=suite, name=name, time=seconds)
    text, notes = message(result), note_lines(result)
    if result.folded:
        notes.append("folded: the runtime computed nothing.")
    if verdict := _verdict(result, strict):
        tag, kind = verdict
        if kind == "warning":
            warnings = (f"warning: {warning}" for warning in warning_texts(result))
            text = "\n".join(filter(None, [*warnings, text]))
        headline = text.partition("\n")[0] or result.status.value
        if result.expected_failure or result.outside_claims:
            headline = f"{kind}: {headline}"
        SubElement(case, tag, type=kind, message=printable(headline)).text = printable(text)
    elif text or result.status is not Status.PASSED:
        notes.insert(0, f"{result.status}: {text}" if text else result.status)
    if notes:
        SubElement(case, "system-out").text = printable("\n".join(notes))
    return case


def _verdict(result: Result, strict: bool) -> tuple[str, str] | None:
    """Returns the XML tag (such as `failure`) and `type` for `result`; None if the test passed."""
    if result.expected_failure:
        return "skipped", "expected failure"
    if result.outside_claims and result.status is not Status.PASSED:
        return "skipped", "outside claims"
    if result.status is Status.FAILED or result.unexpected_pass:
        return "failure", "failed"
    if result.is_bad():
        return "error", result.status.value
    if result.status is Status.SKIPPED:
        return "failure" if strict else "skipped", result.status.value
    return ("failure", "warning") if result.is_bad(strict) else None


def _add_totals(element: Element, results: Sequence[Result]) -> None:
    element.set("tests", str(len(results)))
    for total, tag in _TAGS_BY_TOTAL.items():
        element.set(total, str(sum(1 for _ in element.iter(tag))))
    element.set("time", f"{sum(result.seconds for result in results):.3f}")
