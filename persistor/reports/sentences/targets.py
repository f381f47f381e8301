from persistor.errors import listed
from persistor.manifest.editing import flow
from persistor.reports.sentences import sentence, words
from persistor.reports.sentences.comparisons import agreement_text, requirement_text
from persistor.targets import causes
from persistor.targets.causes import AdaptationKind, FaultKind

_CASES_NAMED = 20
_RUNS_TO_SHOW_LOST_STATE = 2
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
    AdaptationKind.STATE: "the target's input '{}' is fed from its output '{}' of the run before",
    AdaptationKind.BATCHES: "the samples are run {} at a time, the target's fixed batch size",
    AdaptationKind.LEFT_OUT: (
        "these outputs are not compared, as the target's `outputs` list omits them: {all}"
    ),
    AdaptationKind.SHAPE_ONLY: "only the shape is compared, and no value: {all}",
}
_USE_REAL_SAMPLES = (
    "Give the entry 20 or more real samples that differ, and run `persistor generate`."
)
_FAULTS = {
    FaultKind.NOT_FINITE: "{:,} of {:,} values are NaN or infinite, where the golden's are finite.",
    FaultKind.CONSTANT: "the target gives the same values for every sample.",
    FaultKind.SCALED: "the scale is wrong. The values are {:.3g} times the golden's.",
    FaultKind.OFFSET: "the values are the golden's plus an offset of {:.3g}.",
    FaultKind.SCALED_AND_OFFSET: (
        "the scale is wrong. The values are {:.3g} times the golden's, plus {:.3g}."
    ),
    FaultKind.SHIFTED: "the error is systematic, not noise: {:.0%} of it is common to all samples.",
    FaultKind.LOST_SAMPLE: "sample {:,} is far more wrong than the others, which noise cannot do.",
    FaultKind.CONJUGATED: "the imaginary parts have the wrong sign.",
    FaultKind.MISSING_END: "a {0} is missing. The {0} of the target's values matches the golden.",
    FaultKind.EXTRA_END: (
        "the target applies one {0} too many. Its values match the {0} of the golden."
    ),
    FaultKind.WRONG_SUM: (
        "the golden's probabilities add up to 1, but the target's add up to {:.3g}. The target "
        "does not end in a softmax."
    ),
    FaultKind.COLUMNS_MOVED: "these classes or channels of the last axis are swapped: {all}.",
    FaultKind.TOO_NOISY: (
        "the signal-to-noise ratio is {0:.1f} dB. A right conversion of this precision reaches "
        "at least {1:g} dB."
    ),
    FaultKind.TOO_DIFFERENT: "only {:.0%} of the {} agree with the golden.",
    FaultKind.LESS_ACCURATE: "The accuracy falls from {:.1%} to {:.1%} in the conversion.",
    FaultKind.INPUTS_EXCHANGED: (
        "The inputs '{}' and '{}' are exchanged: the target matches the golden when each gets the "
        "other's values. Correct the names in the export."
    ),
    FaultKind.RED_AND_BLUE: (
        "Red and blue are swapped: the target matches the golden when the channels of '{}' are "
        "reversed (RGB and BGR). Convert the model with the source's channel order."
    ),
    FaultKind.OTHER_RANGE: (
        "The target expects another input range: it matches the golden when '{}' is rescaled from "
        "{} to {}. Convert the model with the source's preprocessing."
    ),
    FaultKind.OTHER_RANGE_AND_COLOURS: (
        "The target expects another input range, and red and blue swapped: it matches the golden "
        "when '{}' is rescaled from {} to {} and its channels are reversed (RGB and BGR). Convert "
        "the model with the source's preprocessing."
    ),
    FaultKind.CLIPPED_INPUT: (
        "Some values of the input '{}' lie outside {:.3g}..{:.3g}, so the target clips them. "
        "Quantise the model again, with calibration data that covers those values."
    ),
    FaultKind.CALIBRATED_ON_NOISE: (
        "The file was calibrated on random noise: uniform noise fills {:.0%} of its quantised "
        "ranges, and these samples only {:.0%}. Quantise the model again, with real data."
    ),
    FaultKind.RANGES_UNUSED: "the quantised ranges are mostly unused",
    FaultKind.CUT_AT_SIX: "'{}' is cut off at 6, as by a ReLU6",
    FaultKind.COARSE_WEIGHTS: "the weights of '{}' use only {} levels",
    FaultKind.RANDOM_INPUTS: (
        "The goldens' inputs are random, and a quantised model is accurate only on real data. "
        + _USE_REAL_SAMPLES
    ),
    FaultKind.TOO_FEW_SAMPLES: (
        "The goldens have too few different samples: {}, where at least {} are needed. "
        + _USE_REAL_SAMPLES
    ),
    FaultKind.UNEVEN_SAMPLES: (
        "the error varies so much between the {:,} samples that a safe bound would also pass a "
        "constant answer. Give the entry more samples, and run `persistor generate`."
    ),
    FaultKind.ALIKE_SAMPLES: (
        "the samples are too alike: their outputs differ by only {:.1%} of their size. "
        + _USE_REAL_SAMPLES
    ),
}


@words
def _adaptation(cause: causes.Adaptation) -> str:
    everything = listed(map(str, cause.facts)) if cause.facts else ""
    return _ADAPTATIONS[cause.kind].format(*cause.facts, all=everything)


@words
def _fault(cause: causes.Fault) -> str:
    everything = listed(map(str, cause.facts)) if cause.facts else ""
    return _FAULTS[cause.kind].format(*cause.facts, all=everything)


@words
def _other_order(cause: causes.OtherOrder) -> str:
    moved = (f"'{name}' has index {now} (source: {then})" for name, then, now in cause.indices)
    return (
        f"the target's {cause.role}s are in another order than the source's, which matters to an "
        f"app that finds them by index: {listed(moved, _CASES_NAMED)}"
    )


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
    swapped = ", so outputs may be exchanged" if "names" in cause.keys else ""
    return f"The golden's values {verb} the target's '{cause.port}'{how}{swapped}.{remedy}"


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
    figures = [requirement_text(cause.agreement)] if cause.agreement else []
    if cause.snr is not None and cause.least_snr is not None:
        figures.append(f"{_snr_text(cause.snr)}; it must be at least {cause.least_snr:g}")
    elif not figures:
        is_plain = cause.passed == cause.cases == 1
        count = "" if is_plain else f" in {cause.passed:,} of {cause.cases:,} cases"
        error = cause.largest_error
        largest = "" if error is None else f"; the largest error is {error:.2g}"
        figures.append(f"within tolerance{count}{largest}")
    if cause.unexcused and (cause.agreement or cause.least_snr is not None):
        figures.append(f"{cause.unexcused:,} of {cause.cases:,} cases fail whatever the others do")
    if cause.differing and cause.cases > 1:
        figures.append(f"it differs in {listed(cause.differing, _CASES_NAMED)}")
    first, *others = figures
    return " ".join([f"{first}.", *(f"{text[0].upper()}{text[1:]}." for text in others)])


def _snr_text(snr: float) -> str:
    return f"the SNR is {snr:.1f} dB"


@words
def _first_run_that_differs(cause: causes.FirstRunThatDiffers) -> str:
    text = f"Run {cause.run:,} is the first of the {cause.runs:,} runs that differs."
    if not (cause.has_state and 0 < cause.run <= _RUNS_TO_SHOW_LOST_STATE):
        return text
    return (
        f"{text} Run 0 is right, so the target may have lost the model's state. If the target has "
        "its state as an input and an output, check its key `state`."
    )


@words
def _noisy_case(_: causes.NoisyCase) -> str:
    return "the error in this case is larger than the bound `snr` allows on average."


@words
def _cannot_fail(cause: causes.CannotFail) -> str:
    return (
        f"the target is not signed off, as a wrong one would pass too. {sentence(cause.weakness)}"
    )


@words
def _accuracy(cause: causes.LabelAccuracy) -> str:
    def shares(score: causes.Score) -> str:
        return (
            f"{score.source / score.total:.1%} in the source and {score.target_share:.1%} in the "
            f"target ({score.total:,} labels)"
        )

    lines = [
        f"{cause.output}: the accuracy is {shares(cause.overall)}.",
        f"{cause.output}: for the worst class, {cause.worst_class}, it is {shares(cause.worst)}.",
    ]
    if not cause.passed:
        lines[0] += f" It drops by more than `accuracy_drop: {cause.allowed_drop:g}` allows."
    return "\n".join(lines)


@words
def _try_calibrate(cause: causes.TryCalibrate) -> str:
    return (
        f"{cause.output}: {_snr_text(cause.snr)}, and the errors look like noise. If the target is "
        "meant to be approximate, `persistor calibrate` proposes a threshold."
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
def _thresholds(cause: causes.Thresholds) -> str:
    """Returns the proposed thresholds as YAML, to paste under the target in the manifest."""
    proposals, lines = cause.proposals.items(), []
    if not cause.keys:
        lines = ["# It passes as it is."]
        lines += [f"# {flow(name)}: {figures}" for name, p in proposals if (figures := _figures(p))]
    elif "outputs" in cause.keys:
        lines = [*(["tolerance: {}"] if "tolerance" in cause.keys else []), "outputs:"]
        lines += [f"  {_proposal_line(flow(name), proposal)}" for name, proposal in proposals]
    else:
        lines = [_proposal_line("tolerance", proposal) for _, proposal in proposals]
    notes = (sentence(note) for note in (cause.accuracy, cause.layers) if note)
    return "\n".join([*lines, *(f"# {line}" for note in notes for line in note.splitlines())])


def _proposal_line(key: str, proposal: causes.Proposal) -> str:
    return f"{key}: {flow(proposal.keys)}  # {_figures(proposal)}".removesuffix("  # ")


def _figures(proposal: causes.Proposal) -> str:
    snr = [] if proposal.snr is None else [_snr_text(proposal.snr)]
    return "; ".join([*snr, *([agreement_text(proposal.agreement)] if proposal.agreement else [])])


@words
def _unsettled(cause: causes.Unsettled) -> str:
    return (
        f"The outputs are close enough, but {sentence(cause.suspicion)}. Only the source's layers "
        "can show whether that is a fault. To judge the outputs alone, pass --no-layers."
    )


@words
def _fault_within_threshold(_: causes.FaultWithinThreshold) -> str:
    return "The outputs meet their threshold, but the file has a fault that these samples hide."


@words
def _no_threshold(cause: causes.NoThreshold) -> str:
    reason = (
        "the target is broken, not only noisy. Fix the conversion."
        if cause.is_broken
        else "these goldens cannot tell a right target from a broken one."
    )
    return "\n".join([f"No threshold is proposed, because {reason}", *map(sentence, cause.reasons)])


@words
def _written(cause: causes.Written) -> str:
    counts = f"the tolerances of {cause.entries:,} fixtures"
    if cause.targets:
        thresholds = f"{cause.targets:,} threshold{'s' if cause.targets > 1 else ''}"
        counts = f"{counts} and {thresholds}" if cause.entries else thresholds
    written = f"Wrote {counts} to {cause.manifest}."
    return "\n".join([*cause.refusals, written])
