"""Sentences about known failures, a baseline, and an importer's claims."""

from persistor.divergence.causes import (
    AllPassesFolded,
    DiffersFromListed,
    ListedButPasses,
    ListedForOtherRuntime,
    MisspeltClaim,
    NothingClaimed,
    SinceBaseline,
    Trend,
    UnmatchedLine,
)
from persistor.reports.sentences import words


@words
def _listed_but_passes(cause: ListedButPasses) -> str:
    if cause.is_pattern:
        return f"every fixture that matches {cause.place} now passes. Remove that line."
    return (
        f"this fixture passes now, but {cause.place} lists it as a known failure. Remove that line."
    )


@words
def _differs_from_listed(cause: DiffersFromListed) -> str:
    if cause.statuses:
        return f"{cause.place} expects {' or '.join(cause.statuses)}, not {cause.status}."
    parts = {"op": cause.ops, "dtype": cause.dtypes}
    listed_for = " ".join(f"{key}={','.join(globs)}" for key, globs in parts.items() if globs)
    return f"This is a new failure: {cause.place} lists the fixture only for {listed_for}."


@words
def _unmatched_line(cause: UnmatchedLine) -> str:
    if cause.part == "op":
        return f"{cause.place}: no fixture has such an op. Check that line's `op=` and `dtype=`."
    hint = f" Did you mean '{cause.nearest}'?" if cause.nearest else ""
    return f"{cause.place}: there is no {cause.part} '{cause.word[:200]}'.{hint}"


@words
def _all_passes_folded(cause: AllPassesFolded) -> str:
    return (
        f"every pass ({cause.passes:,}) was folded: the runtime returned constants and computed "
        "nothing, so this run tests nothing. Add fixtures whose outputs depend on the values of "
        "their inputs, and do not pass --no-lift."
    )


@words
def _nothing_claimed(_: NothingClaimed) -> str:
    return (
        "no fixture is within the importer's claims, so this run tests nothing. Check the keys "
        "`ops` and `dtypes` in the importer's file."
    )


@words
def _misspelt_claim(cause: MisspeltClaim) -> str:
    return (
        f"{cause.runtime} claims the op '{cause.written}', which no fixture has. Did you mean "
        f"'{cause.nearest}'? If so, correct it under `ops` in the importer's file."
    )


@words
def _listed_for_other_runtime(cause: ListedForOtherRuntime) -> str:
    return (
        f"{cause.place}: this line is for the runtime '{cause.other}', and no line is for "
        f"'{cause.runtime}'. If both are the same importer, give it a `name` in an importer.yaml, "
        "and use that name in these lines."
    )


@words
def _since_baseline(cause: SinceBaseline) -> str:
    if cause.trend is Trend.NEW:
        return "The baseline has no result for this fixture."
    return f"{cause.trend.capitalize()}: the result in the baseline was '{cause.before}'."
