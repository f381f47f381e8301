from persistor.divergence.causes import FuzzSummary, NotReduced, TimeIsUp
from persistor.errors import listed
from persistor.reports.sentences import sentence, words


@words
def _summary(cause: FuzzSummary) -> str:
    lines = [
        f"Graphs in {cause.seconds:.0f} s: {cause.passed:,} passed, {cause.failed:,} failed, "
        f"{cause.unsupported:,} unsupported. Findings stored: {cause.findings:,}."
    ]
    if cause.refused_ops:
        lines.append(
            "The runtime refuses some or all uses of these ops, so later graphs left those out: "
            f"{listed(cause.refused_ops, 30)}."
        )
    if not cause.passed + cause.failed:
        lines.append(
            "No graph was tested. Allow more time or graphs, or pass the ops that the runtime "
            "supports to --ops."
        )
    return "\n".join(lines)


@words
def _not_reduced(cause: NotReduced) -> str:
    reasons = " ".join(map(sentence, cause.reasons))
    return f"the whole graph is stored, because it could not be reduced: {reasons}"


@words
def _time_is_up(_: TimeIsUp) -> str:
    return "the time of --seconds was up. Run `persistor reduce` on this fixture."
