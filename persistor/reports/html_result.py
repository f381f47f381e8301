"""One result on the HTML page: a line that opens to its cause, pictures and tensors."""

import base64
from collections.abc import Iterable, Iterator, Sequence

from persistor.reports.html_markup import Content, Markup, table, tag
from persistor.reports.scoreboard import OUTCOMES, failure_kind
from persistor.reports.wording import divergence_term, fault_word, tensor_verdict
from persistor.results import Divergence, Evidence, Result, Status, TensorResult

# A fixture may hold thousands of intermediates. The JSON report has them all.
_FAILED_TENSORS_SHOWN, _PASSED_TENSORS_SHOWN = 20, 5


def label(result: Result) -> str:
    """The status, but for the cases in which it would mislead."""
    if result.expected_failure:
        return "expected"
    if result.status is Status.FAILED:
        return failure_kind(result)
    return "folded" if result.folded and result.status is Status.PASSED else result.status.value


def filter_labels(results: Iterable[Result]) -> str:
    """The values of the filter's buttons that keep these results' line in sight."""
    words = set()
    for result in results:
        words.update([label(result), "warning"] if result.warnings else [label(result)])
    return " ".join(sorted(words))


def label_text(word: str) -> str:
    return OUTCOMES[word] if word in ("nan", "order") else word


def badge(word: str) -> Markup:
    return tag("span", label_text(word), class_=f"badge {word}")


def result_entry(result: Result, anchor: str, is_open: bool, alike: int = 0) -> Markup:
    """`alike` counts the other results that the entry stands for."""
    headline = result.warnings[0] if result.warnings and not result.is_bad() else result.message
    # Rounding that was allowed, or a known failure, still shows its kind.
    kind = failure_kind(result)
    summary = tag(
        "summary",
        badge(label(result)),
        tag("span", result.name, class_="name"),
        tag("span", f"and {alike:,} alike", class_="note") if alike else None,
        (tag("span", name, class_="runtime") for name in (result.runtime, result.target) if name),
        badge(kind) if kind not in ("failed", label(result)) else None,
        badge("warning") if result.warnings else None,
        tag("span", headline.partition("\n")[0], class_="gist"),
        tag("span", f"{result.seconds:.2f} s", class_="seconds"),
    )
    body = [_facts(result), _faults(result), _evidence(result), _tensors(result.tensors)]
    return tag(
        "details",
        summary,
        tag("div", body, class_="body"),
        class_="result",
        id=anchor,
        data_labels=filter_labels([result]),
        open=is_open,
    )


def _facts(result: Result) -> Content:
    divergence = result.first_divergence
    facts: list[tuple[str, Content]] = [
        ("Cause", result.cause),
        *([(divergence_term(divergence), _divergence(divergence))] if divergence else []),
        (result.status.capitalize(), result.message),
        ("Unsupported ops", ", ".join(result.unsupported_ops)),
        ("Expected", "It is listed as a known failure." if result.expected_failure else None),
        ("Folded", "The runtime computed nothing: it only held constants." * bool(result.folded)),
        *(("Warning", warning) for warning in result.warnings),
        *(("Repaired", repair) for repair in result.repairs),
        *(("Adapted", adaptation) for adaptation in result.adaptations),
    ]
    rows = [(tag("dt", term), tag("dd", fact)) for term, fact in facts if fact]
    if not rows and not result.tensors:
        return tag("p", "No values were compared.", class_="note")
    return tag("dl", rows) if rows else None


def _divergence(divergence: Divergence) -> Content:
    attributes = ", ".join(f"{key}={value}" for key, value in divergence.attributes)
    details = tag("span", attributes, class_="note") if attributes else None
    return [tag("code", divergence.node), f" ({divergence.op}) ", details]


def _faults(result: Result) -> Content:
    rows = [
        tag(
            "tr",
            tag("td", _divergence(divergence)),
            tag("td", fault_word(divergence), class_=divergence.status.value),
            tag("td", divergence.message),
        )
        for divergence in result.divergences or ()
    ]
    return table(("Op at fault", "Fault", "Alone"), rows, "causes") if rows else None


def _evidence(result: Result) -> Iterator[Markup]:
    for tensor in result.tensors:
        if tensor.evidence:
            figures = [*_pictures(tensor.name, tensor.evidence), _histogram(tensor.evidence)]
            yield tag("h3", tensor.name)
            yield tag("div", figures, class_="evidence")


def _pictures(name: str, evidence: Evidence) -> Iterator[Markup]:
    for caption, png in evidence.pictures:
        source = "data:image/png;base64," + base64.b64encode(png).decode()
        picture = tag("img", src=source, alt=f"{name}: {caption}")
        yield tag("figure", tag("figcaption", caption), picture)


def _histogram(evidence: Evidence) -> Markup | None:
    total = sum(count for _, count in evidence.histogram)
    if not total:
        return None
    rows = (
        tag(
            "tr",
            tag("th", error, scope="row"),
            tag("td", tag("span", style=f"width:{count / total:.1%}") if count else None),
            tag("td", f"{count:,}"),
        )
        for error, count in evidence.histogram
    )
    caption = tag("figcaption", "values by absolute error")
    return tag("figure", caption, tag("table", rows, class_="histogram"))


def _tensors(tensors: Sequence[TensorResult]) -> Content:
    if not tensors:
        return None
    failed = [tensor for tensor in tensors if not tensor.passed]
    passed = [tensor for tensor in tensors if tensor.passed]
    shown = [*failed[:_FAILED_TENSORS_SHOWN], *passed[:_PASSED_TENSORS_SHOWN]]
    headings = ("Tensor", "Verdict", "Mismatched", "Max abs", "Max rel")
    note = (
        f"{len(shown)} of {len(tensors):,} tensors are shown; {len(failed):,} failed. "
        "The JSON report has them all."
    )
    return [
        table(headings, map(_tensor_row, shown), "tensors"),
        tag("p", note, class_="note") if len(shown) < len(tensors) else None,
    ]


def _tensor_row(tensor: TensorResult) -> Markup:
    verdict = "passed" if tensor.passed and not tensor.rounding else failure_kind(tensor)
    errors = ("–" if n is None else f"{n:.3g}" for n in (tensor.max_abs, tensor.max_rel))
    return tag(
        "tr",
        tag("td", tensor.name),
        tag("td", tensor_verdict(tensor, label_text(verdict)), class_=verdict),
        (tag("td", number) for number in (f"{tensor.mismatched:,}", *errors)),
    )
