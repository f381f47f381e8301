"""The report for CI servers. It holds a failure or an error exactly when the command exits 1."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from persistor.reports.wording import change_notes, full_message
from persistor.results import Result, Status

# XML 1.0 cannot carry these, even as references. A carriage return would be read as a line feed.
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOTHING_LOOKED_AT = Result("any fixture", Status.ERROR, "no fixture was looked at.")


def junit_report(results: Sequence[Result], *, strict: bool = False) -> bytes:
    """A suite for each runtime or target, and a test case for each result."""
    if all(result.status is Status.SKIPPED for result in results):
        results = [*results, _NOTHING_LOOKED_AT]
    by_suite = defaultdict(list)
    for result in results:
        other = result.target or result.runtime
        by_suite[f"persistor.{other}" if other else "persistor"].append(result)
    root = Element("testsuites", name="persistor")
    for name, members in by_suite.items():
        suite = SubElement(root, "testsuite", name=_legal(name))
        suite.extend([_case(result, name, strict) for result in members])
        _add_totals(suite, members)
    _add_totals(root, results)
    del root.attrib["skipped"]  # The schema that CI servers check allows it on a suite alone.
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _case(result: Result, suite: str, strict: bool) -> Element:
    case = Element(
        "testcase", classname=_legal(suite), name=_legal(result.name), time=f"{result.seconds:.3f}"
    )
    message = full_message(result)
    warnings = [f"warning: {warning}" for warning in result.warnings]
    notes = [*change_notes(result), *warnings]
    if result.folded:
        notes.append("folded: the runtime computed nothing.")
    if outcome := _outcome(result, strict):
        tag, kind = outcome
        text = "\n".join(filter(None, [*warnings, message] if kind == "warning" else [message]))
        headline = text.partition("\n")[0] or result.status.value
        if result.expected_failure:
            headline = f"{kind}: {headline}"
        SubElement(case, tag, type=kind, message=_legal(headline)).text = _legal(text)
    elif message or result.status is not Status.PASSED:
        notes.insert(0, f"{result.status}: {message}" if message else result.status)
    if notes:
        SubElement(case, "system-out").text = _legal("\n".join(notes))
    return case


def _outcome(result: Result, strict: bool) -> tuple[str, str] | None:
    """The element and its type; None for a plain pass."""
    if result.expected_failure:
        return "skipped", "expected failure"
    if result.is_bad():
        return "failure" if result.status is Status.FAILED else "error", result.status.value
    if result.status is Status.SKIPPED:
        return "failure" if result.is_bad(strict) else "skipped", result.status.value
    return ("failure", "warning") if result.is_bad(strict) else None


def _add_totals(element: Element, results: Sequence[Result]) -> None:
    element.set("tests", str(len(results)))
    for total, tag in _COUNTED.items():
        element.set(total, str(sum(1 for _ in element.iter(tag))))
    element.set("time", f"{sum(result.seconds for result in results):.3f}")


def _legal(text: str) -> str:
    return _NOT_XML.sub(lambda illegal: ascii(illegal[0])[1:-1], text)
