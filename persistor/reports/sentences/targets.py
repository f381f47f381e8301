from collections.abc import Sequence

from persistor.errors import listed
from persistor.manifest.editing import flow
from persistor.reports.sentences import sentence, words
from persistor.reports.sentences.comparisons import agreement_text, figure_text, requirement_text
from persistor.results import Agreement
from persistor.targets import causes
from persistor.targets.causes import AdaptationKind

_CASES_NAMED = 20
_ADAPTATIONS = {
    AdaptationKind.PAIRED_BY_NAMES: "paired with '{}'",
    AdaptationKind.PAIRED_BY_SHAPE: "paired with '{}', the only one that fits",
    AdaptationKind.FROM_INTERMEDIATE: "taken from the golden's intermediates",
    AdaptationKind.CHANNELS_FIRST: "channels-first in the target",
    AdaptationKind.CHANNELS_LAST: "channels-last in the target",
    AdaptationKind.RESHAPED: "shaped [{all}] in the target",
    AdaptationKind.CAST: "cast from {} to {}",
    AdaptationKind.QUANTISED: "quantised to {} ({})",
    AdaptationKind.ALREADY_QUANTISED: "taken to be quantised already ({})",
    AdaptationKind.DEQUANTISED: "dequantised from {} ({})",
    AdaptationKind.CLIPPED: "clipped to {:.3g}..{:.3g}",
    AdaptationKind.MUCH_CLIPPED: (
        "over {3:.0%} of '{2}' lies outside {0:.3g}..{1:.3g}, the range of the target's input. "
        "Those values are clipped. Check the preprocessing, and the data that the target was "
        "quantised with."
    ),
    AdaptationKind.SCORES_TO_MASK: "its scores become a mask, by the best class along axis {}",
    AdaptationKind.MASK_TO_SCORES: "its labels are compared with the golden's best classes",
    AdaptationKind.NOT_FED: "input '{}' is not fed, because the target has no input for it.",
    AdaptationKind.BATCHES: "the samples are run {} at a time, the target's fixed batch size",
    AdaptationKind.LEFT_OUT: (
        "these outputs are not compared, as the target's `outputs` list omits them: {all}"
    ),
    AdaptationKind.SHAPE_ONLY: "only the shape is compared, and no value: {all}",
}


@words
def _adaptation(cause: causes.Adaptation) -> str:
    everything = listed(map(str, cause.facts)) if cause.facts else ""
    return _ADAPTATIONS[cause.kind].format(*cause.facts, all=everything)


@words
def _tensor_adapted(cause: causes.TensorAdapted) -> str:
    role = "input" if cause.is_input else "output"
    return f"{role} '{cause.name}': {'; '.join(map(sentence, cause.steps))}"


@words
def _similar_output(cause: causes.SimilarOutput) -> str:
    verb = "match" if cause.is_exact else "nearly match"
    how = f", transposed by {list(cause.axes)}" if cause.axes else ""
    keys = " and ".join(f"`{key}: {flow(value)}`" for key, value in cause.keys.items())
    remedy = f" If that is intended, add {keys} to the target in the manifest." if keys else ""
    return f"The golden's values {verb} the target's '{cause.port}'{how}.{remedy}"


@words
def _failure_with_hint(cause: causes.FailureWithHint) -> str:
    return f"{sentence(cause.failure)} {sentence(cause.hint)}"


@words
def _no_fitting_output(cause: causes.NoFittingOutput) -> str:
    remedy = (
        "In the manifest, pair this output with one of those outputs under the target's `names`, "
        "or list only the other outputs under the target's `outputs`."
    )
    return (
        f"no output of the target is named or shaped like {cause.golden}. The target's outputs: "
        f"{listed(cause.outputs)}. {sentence(cause.hint) if cause.hint else remedy}"
    )


@words
def _ambiguous_pairing(cause: causes.AmbiguousPairing) -> str:
    fits = (f"'{name}' could be {' or '.join(others)}" for name, others in cause.candidates.items())
    role = "input" if cause.are_inputs else "output"
    problem = f"it is ambiguous which {role} is which: {listed(fits, 4)}."
    if not cause.names:
        name, others = next(iter(cause.candidates.items()))
        example = f"names: {{{flow(others[0] if cause.are_inputs else name)}: ITS_NAME}}"
        return (
            f"{problem} Comparing the values did not settle this. In the manifest, add "
            f"`{example}` to the target."
        )
    where = "the target" if cause.is_in_manifest else "a target in the manifest"
    return (
        f"{problem} The values suggest the pairing below. If the pairing is right, add it to "
        f"{where}:\nnames: {flow(cause.names)}"
    )


@words
def _of_output(cause: causes.OfOutput) -> str:
    return f"{cause.name}: {sentence(cause.cause)}"


@words
def _output_over_cases(cause: causes.OutputOverCases) -> str:
    if cause.agreement:
        figure = requirement_text(cause.agreement)
    else:
        is_plain = cause.passed == cause.cases == 1
        count = "" if is_plain else f" in {cause.passed:,} of {cause.cases:,} cases"
        error = cause.largest_error
        figure = f"within tolerance{count}"
        figure += "" if error is None else f"; the largest error is {error:.2g}"
    if cause.differing and cause.cases > 1:
        return f"{figure}. It differs in {listed(cause.differing, _CASES_NAMED)}."
    return f"{figure}."


@words
def _try_calibrate(cause: causes.TryCalibrate) -> str:
    return (
        f"{sentence(causes.Reached(cause.figure))}. If the target is meant to be approximate, "
        "`persistor calibrate` proposes a threshold."
    )


@words
def _cases_pass_together(_: causes.CasesPassTogether) -> str:
    return "This case passes because the required share is reached over all the cases."


@words
def _cases_not_judged(cause: causes.CasesNotJudged) -> str:
    return (
        f"{len(cause.names):,} of the entry's cases could not be judged: {listed(cause.names)}. "
        "Fix the errors of those cases first."
    )


@words
def _old_golden_fails(_: causes.OldGoldenFails) -> str:
    return (
        "the golden is stale: an earlier release made it, and the entry's own model no longer "
        "passes `check` against it. Run `persistor generate`."
    )


@words
def _reached(cause: causes.Reached) -> str:
    if not isinstance(agreement := cause.figure, Agreement):
        return f"the largest error is {cause.figure:.2g}"
    if agreement.least is None:
        return agreement_text(agreement)
    among = f" of {agreement.total:,} {agreement.unit}" if agreement.total > 1 else ""
    return f"the least {agreement.measure}{among} is {figure_text(agreement.least)}"


@words
def _thresholds(cause: causes.Thresholds) -> str:
    """Returns the proposed thresholds as YAML, to paste under the target in the manifest."""
    best = {name: proposals[0] for name, proposals in cause.proposals.items()}
    if not any(proposal.is_needed for proposal in best.values()):
        figures = (f"# {flow(name)}: {sentence(p.figure)}" for name, p in best.items())
        return "\n".join(["# It passes as it is.", *figures])
    if not cause.by_output:
        [proposals] = cause.proposals.values()
        return "\n".join(_proposal_lines("tolerance", proposals))
    # Every output is listed, because `outputs` also says which are compared at all.
    lines = (line for n, own in cause.proposals.items() for line in _proposal_lines(flow(n), own))
    return "\n".join(["outputs:", *(f"  {line}" for line in lines)])


def _proposal_lines(key: str, proposals: Sequence[causes.Proposal]) -> list[str]:
    best, *others = (f"{key}: {flow(p.keys)}  # {sentence(p.figure)}" for p in proposals)
    return [best, *(f"# or {line}" for line in others)]


@words
def _no_threshold(cause: causes.NoThreshold) -> str:
    reason = sentence(cause.reason).removesuffix(".")
    return (
        "the target's outputs are too far from the goldens for any threshold. Check the conversion "
        f"and the preprocessing.\n{reason}."
    )
