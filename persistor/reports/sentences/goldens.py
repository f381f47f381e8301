import math
from dataclasses import replace

from persistor.errors import listed
from persistor.goldens import causes
from persistor.goldens.causes import Changes, Freshness, Note
from persistor.reports.sentences import sentence, words
from persistor.reports.sentences.comparisons import agreement_text, failure_text
from persistor.results import Change
from persistor.tensors import shape_text

_LINES_SHOWN = 10
_NO_KNOWN_CAUSE = (
    "the recorded libraries and CPU features are the same, so the model is not deterministic, or "
    "it reads something that persistor does not know of. List any such file under `depends` in "
    "the manifest entry"
)
_NOTES = {
    Note.ACCEPTED: "accepted. The new values are stored, although they drifted:",
    Note.NEEDS_ACCEPT: "The golden is left as it was. To store the new values, pass --accept.",
    Note.PRUNED: "pruned, since the manifest no longer names this fixture.",
    Note.NOT_PRUNED: (
        "not pruned, since its fixture.json does not name this manifest as its owner. If no other "
        "manifest needs this golden, remove it with `--prune --overwrite`."
    ),
    Note.REPLACED_FOREIGN_FILES: "replaced a fixture that persistor had not written.",
    Note.STORED_BEFORE_INTERRUPT: "stored just before the run was interrupted.",
    Note.SAME_VALUES: "the values are the same.",
    Note.RECORD_REMOVED: "fixture.json was removed, so the golden has lost its tolerances.",
}
_STATES = {
    Freshness.MISSING: "missing",
    Freshness.FOREIGN: "foreign: persistor did not write its folder",
    Freshness.UNVERIFIED: (
        "from an earlier release: `persistor generate` runs the model once, to update the record"
    ),
    Freshness.EARLIER_RELEASE: (
        "from an earlier release: `persistor generate` runs the model once, to add what is new"
    ),
    Freshness.OTHER_TOLERANCE: "stale: the tolerance changed",
    Freshness.CURRENT: "up to date",
}


@words
def _changes(cause: Changes) -> str:
    """Returns what changed, as phrases joined by semicolons, for use inside another sentence."""
    parts = [
        cause.has_no_entry and "the golden was made from Python, not from this entry",
        cause.entry_keys and f"the entry's {', '.join(cause.entry_keys)} changed",
        cause.model_files and f"the model changed ({listed(cause.model_files, 3)})",
        cause.input_files and f"an input file changed ({listed(cause.input_files, 3)})",
        cause.damage and f"the stored golden was damaged ({listed(map(str, cause.damage), 3)})",
        cause.record_error.rstrip("."),
        _touched(cause),
        *map(sentence, cause.environment),
    ]
    return "; ".join(part for part in parts if part and isinstance(part, str))


def _touched(cause: Changes) -> str:
    is_edited = bool(cause.model_files or cause.entry_keys)
    if not cause.touched:
        return "the change affects no output" if cause.untouched and cause.model_files else ""
    spared = f", and not {listed(cause.untouched)}" if cause.untouched else ""
    lead = "" if is_edited else "the graph changed, although none of the model's known files did; "
    return f"{lead}the change affects {listed(cause.touched)}{spared}"


@words
def _state(cause: causes.State) -> str:
    return _STATES.get(cause.freshness) or f"stale: {sentence(cause.changes)}"


@words
def _drift(cause: causes.Drift) -> str:
    changes = cause.changes
    if not changes.is_stale:
        return sentence(changes) or _NO_KNOWN_CAUSE
    libraries = "; ".join(map(sentence, changes.environment))
    if not libraries and not changes.record_error:
        libraries = _NO_KNOWN_CAUSE
    edits = sentence(replace(changes, environment=()))
    return f"{libraries}; besides, {edits}" if libraries else edits


@words
def _recomputed(cause: causes.Recomputed) -> str:
    moved = f"; values moved in {listed(cause.moved)}" if cause.moved else ""
    return f"{sentence(cause.changes)}{moved}."


@words
def _still_within_tolerance(cause: causes.StillWithinTolerance) -> str:
    return f"{sentence(cause.changes)}; the values are within tolerance."


@words
def _record_rewritten(cause: causes.RecordRewritten) -> str:
    parts = {
        "the record was from an earlier release": cause.was_from_earlier_release,
        "the tolerance changed": cause.has_new_tolerance,
        "the record now lists the files that the model reads": cause.has_new_hashes,
        "private text was removed from the record (if it was a token or password, revoke it)": (
            cause.lost_private_text
        ),
    }
    reasons = [part for part, holds in parts.items() if holds] or ["the record was updated"]
    return "; ".join([*reasons, "the values stay."])


@words
def _strengthened(cause: causes.Strengthened) -> str:
    added = [f"{cause.runs - 1:,} more runs"] if cause.runs > 1 else []
    added += [f"the tensors behind the outputs ({listed(cause.behind, 3)})"] if cause.behind else []
    return (
        f"the golden was from an earlier release, and still matches the model. Added "
        f"{' and '.join(added)}."
    )


@words
def _runs_changed(cause: causes.RunsChanged) -> str:
    parts = [f"The number of runs was {cause.old:,}, and is now {cause.new:,}."]
    if cause.old == cause.new:
        parts = []
    if cause.compared < min(cause.old, cause.new):
        parts.append(f"From run {cause.compared} on, the default inputs have other ranges.")
    last = cause.compared - 1
    compared = {0: "No run was", 1: "Only run 0 was"}.get(cause.compared)
    return " ".join([*parts, f"{compared or f'Only runs 0 to {last} were'} compared."])


@words
def _first_changed_run(cause: causes.FirstChangedRun) -> str:
    inputs = f" Its default inputs have the range '{cause.range}'." if cause.range else ""
    return f"Of {cause.runs:,} runs, the first that differs is run {cause.run}.{inputs}"


@words
def _feeds_an_end(cause: causes.FeedsAnEnd) -> str:
    return (
        f"'{cause.tensor}' is compared because it feeds the {cause.op} op of the output "
        f"'{cause.output}', and that op can hide a change."
    )


@words
def _noted(cause: causes.Noted) -> str:
    return _NOTES[cause.note]


@words
def _stored_text(cause: causes.StoredText) -> str:
    return cause.text


@words
def _stale(cause: causes.Stale) -> str:
    return f"the golden is stale: {sentence(cause.changes)}. Run `persistor generate`."


@words
def _may_be_stale(cause: causes.MayBeStale) -> str:
    return f"the golden may be stale, and that cannot be checked on this machine: {cause.error}"


@words
def _depends_on_no_input(cause: causes.DependsOnNoInput) -> str:
    return (
        f"'{cause.output}' could hardly fail: it depends on no input. Feed it from a placeholder."
    )


@words
def _seeded_random_output(cause: causes.SeededRandomOutput) -> str:
    ops = listed((f"'{node}' ({op})" for node, op in cause.ops), 3)
    return (
        f"'{cause.output}' depends on the seeded random op {ops}, so only the first run of a "
        "new Session gives these values. Is dropout left on?"
    )


@words
def _names_differ_only_in_case(cause: causes.NamesDifferOnlyInCase) -> str:
    return (
        f"{listed(cause.names)} differ only in case, so they would share a file on macOS and "
        "Windows. Rename one in the model."
    )


@words
def _too_large_to_diagnose(cause: causes.TooLargeToDiagnose) -> str:
    return (
        f"The model is too large to diagnose: its weights take {cause.weight_bytes / 2**30:.1f} "
        "GiB. So persistor did not test whether the difference is only rounding, or which op "
        "causes it."
    )


@words
def _golden_created(cause: causes.GoldenCreated) -> str:
    return f"There was no golden, so {cause.folder} was made."


@words
def _inputs_differ(cause: causes.InputsDiffer) -> str:
    return "\n".join(f"input {line}" for line in failure_text(cause.tensors).splitlines())


@words
def _only_one_side(cause: causes.OnlyOneSide) -> str:
    if cause.revision is None:
        return f"only in the {'second' if cause.is_new else 'first'} folder."
    return f"{'added' if cause.is_new else 'removed'} since {cause.revision}."


@words
def _not_in_golden(_: causes.NotInGolden) -> str:
    return "the golden has no such tensor."


@words
def _unreadable(cause: causes.Unreadable) -> str:
    return f"the golden cannot be read, so the new values cannot be checked. {cause.error}"


@words
def _tensor_change(cause: causes.TensorChange) -> str:
    if cause.change is Change.UNKNOWN:
        return "this tensor's old values cannot be read."
    if cause.change in (Change.ADDED, Change.REMOVED):
        return f"{cause.change}."
    figure = [agreement_text(cause.agreement)] if cause.agreement else []
    if cause.types:
        then, now = (f"{dtype} {shape_text(shape)}" for dtype, shape in cause.types)
        return "; ".join([f"{then} is now {now}", *figure]) + "."
    if not cause.differing and cause.failure:
        # An output may be the same although its copy among the intermediates is not.
        return sentence(cause.failure)
    text = f"{cause.differing:,} of {cause.total:,} values differ"
    text += "" if cause.run is None else f" in run {cause.run}"
    if cause.max_abs:
        relative = f" ({cause.max_rel:.3g} relative)" if 0 < cause.max_rel < math.inf else ""
        text += f", by up to {cause.max_abs:.3g}{relative}"
    if not cause.is_finite:
        text += ", with NaN or an infinity on one side"
    is_within = cause.change is Change.WITHIN_TOLERANCE
    return "; ".join([text, *figure, "within tolerance"] if is_within else [*figure, text]) + "."


@words
def _tensors_changed(cause: causes.TensorsChanged) -> str:
    lines = [f"{name}: {sentence(change)}" for name, change in cause.tensors[:_LINES_SHOWN]]
    if (more := len(cause.tensors) - _LINES_SHOWN) > 0:
        lines.append(f"{more:,} more tensors changed.")
    return "\n".join(lines)


@words
def _tolerance_changed(cause: causes.ToleranceChanged) -> str:
    before, after = cause.old.as_keys(), cause.new.as_keys()
    parts = (
        f"{key} {before.get(key, 'unset')} is now {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key)
    )
    verb = "was loosened" if cause.is_weaker else "was tightened"
    return f"The tolerance of {listed(cause.tensors, 3)} {verb}: {', '.join(parts)}."


@words
def _weak_outputs_allowed(cause: causes.WeakOutputsAllowed) -> str:
    return (
        f"The option `allow_weak` now covers {listed(cause.globs, 3)}, so there is no warning "
        "if those outputs could hardly fail."
    )
