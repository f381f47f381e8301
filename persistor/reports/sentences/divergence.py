"""Sentences about the op at fault, known failures, a baseline, and an importer's claims."""

from persistor.divergence.causes import (
    AllPassesFolded,
    DiffersFromListed,
    Explanation,
    FailedRun,
    FailureKind,
    ListedButPasses,
    ListedForOtherRuntime,
    MisspeltClaim,
    NothingClaimed,
    OpChange,
    Reduced,
    Remark,
    ReorderedTensor,
    RoundedTensor,
    RunFailure,
    RuntimeDoesNotStart,
    SearchNote,
    SearchStopped,
    SinceBaseline,
    Trend,
    UnmatchedLine,
)
from persistor.errors import listed
from persistor.reports.sentences import sentence, words
from persistor.results import Cause

_OUTPUT_OP = (
    ", so the op named is only the one that gives the wrong output, and the bug may be earlier"
)
_TOGETHER = "; it fails only together with {nodes}"
_INCOMPLETE = "the list of ops may be incomplete, because "
_MOVED = "TensorFlow {detail} does not give the golden either"
_REMARKS = {
    Remark.SEARCH_UNFINISHED: "the search for the op at fault did not finish" + _OUTPUT_OP,
    Remark.TENSORFLOW_CANNOT_RUN: "TensorFlow {detail} cannot run the graph" + _OUTPUT_OP,
    Remark.SECOND_RUN_FAILED: "a second run gave no values ({detail})" + _OUTPUT_OP,
    Remark.SECOND_RUN_PASSED: "a second run agreed with TensorFlow {detail}" + _OUTPUT_OP,
    Remark.NO_SUBGRAPH_FAILS: "no part of the graph fails when it runs by itself" + _OUTPUT_OP,
    Remark.NO_INTERMEDIATE_DIFFERS: "no stored intermediate tensor differs" + _OUTPUT_OP,
    Remark.INSIDE_FUNCTION: "the op is inside the function '{detail}', which {nodes} runs",
    Remark.INSIDE_CONTROL_FLOW: "the op is inside the loop or branch that leads to {nodes}",
    Remark.NOT_ISOLATED: "the bug may also be in an op that this one cannot run without: {nodes}",
    Remark.INPUT_REJECTED: "the runtime fails on this input even in a graph that only copies it",
    Remark.BREAKS_LATER_OP: "this op gives a wrong output, which makes a later op raise or crash",
    Remark.ERROR_IS_AMPLIFIED: (
        "the op's own error ({detail:.1e} of its largest value) is within tolerance" + _TOGETHER
    ),
    Remark.ROUNDING_ADDS_UP: "each op only rounds, but the rounding errors add up" + _TOGETHER,
    Remark.DOES_NOT_RUN_ALONE: "the runtime cannot run the op alone" + _TOGETHER,
    Remark.PASSES_ALONE: "the op passes alone" + _TOGETHER,
    Remark.LATER_OPS_FAIL_TOO: "these later ops fail too, and must also be fixed: {nodes}",
    Remark.SUBSTITUTION_DOES_NOT_HELP: (
        "the graph still fails when TensorFlow's values replace this op's output"
    ),
    Remark.CONSTANT_CANNOT_BE_FED: (
        "the runtime does not accept this constant as an input, so the bug may also be in the "
        "op that reads the constant"
    ),
    Remark.PASSES_IN_PLACE: (
        "persistor cut the graph after this op, but could not confirm that the failure starts here"
    ),
    Remark.EARLIEST_TO_FAIL: (
        "no single op could be tested, but this is the earliest op at which the graph can end and "
        "still fail"
    ),
    Remark.SECOND_RUN_GAVE_VALUES: "the failure did not happen again in a second run",
    Remark.FAILURE_NOT_REPRODUCED: "no part of the graph fails in the same way by itself",
    Remark.EVERY_GRAPH_UNSUPPORTED: (
        "the runtime gives the same answer for a graph with a single Identity op, so no op is named"
    ),
    Remark.NO_RUN_CRASHES_ALONE: (
        "the runs that were tried alone do not crash, so the crash may need the earlier runs"
    ),
    Remark.UNSORTED_TOP_K: (
        "{nodes} has sorted=False, so TensorFlow may give its values in any order. "
        "Set `compare: unordered` in the tolerance of its outputs"
    ),
    Remark.TENSORFLOW_DIFFERS_TOO: _MOVED,
    Remark.RUNTIME_AGREES_WITH_TENSORFLOW: _MOVED + ", and the runtime agrees with TensorFlow",
    Remark.NO_VALUES_TO_TRY: _INCOMPLETE
    + "TensorFlow cannot compute inputs to test the other ops on",
    Remark.FAILS_AFTER_SUBSTITUTING_ALL: (
        _INCOMPLETE
        + "the graph still fails when TensorFlow's values replace the outputs of all listed ops"
    ),
    Remark.INPUT_HIDES_OTHERS: _INCOMPLETE + "no op can be tested without this input",
    Remark.NEEDS_NO_LIFT: (
        "the new fixture fails only with its constants in the graph, so replay it with --no-lift."
    ),
    Remark.NEEDS_DYNAMIC: (
        "the new fixture fails only with unknown dimensions, so replay it with --dynamic."
    ),
    Remark.VALUES_VARY: (
        "the new fixture's values differ on every run, so it fails on TensorFlow too."
    ),
}


@words
def _search_note(cause: SearchNote) -> str:
    nodes = listed((f"'{name}' ({op})" for name, op in cause.nodes), 4)
    detail = sentence(cause.detail).rstrip(".") if isinstance(cause.detail, Cause) else cause.detail
    return _REMARKS[cause.remark].format(nodes=nodes, detail=detail)


@words
def _explanation(cause: Explanation) -> str:
    return "; ".join(sentence(part).rstrip(".") for part in cause.parts)


@words
def _run_failure(cause: RunFailure) -> str:
    return {
        FailureKind.CRASH: "the runtime crashes its process.",
        FailureKind.HANG: "the runtime does not finish in time.",
        FailureKind.INVALID_SUBGRAPH: "TensorFlow cannot run this part of the graph.",
        FailureKind.MISSING_OUTPUT: f"the runtime gives no value for {cause.text}.",
    }.get(cause.kind, cause.text)


@words
def _failed_run(cause: FailedRun) -> str:
    text = f"Run {cause.run:,} is the first that fails (the runs are 0 to {cause.runs - 1:,})."
    if cause.is_right_alone:
        text += (
            " That run is right alone, and wrong only after the earlier runs. Check what the "
            "runtime keeps between runs, such as state, buffers and cached shapes."
        )
    return text


@words
def _runtime_does_not_start(_: RuntimeDoesNotStart) -> str:
    return "the runtime does not start, or fails on every graph, so no op is at fault"


@words
def _search_stopped(cause: SearchStopped) -> str:
    return f"the search for the op at fault stopped: {' '.join(map(sentence, cause.reasons))}"


@words
def _rounded_tensor(cause: RoundedTensor) -> str:
    return f"{sentence(cause.mismatch) if cause.mismatch else ''} Rounding explains it.".lstrip()


@words
def _reordered_tensor(_: ReorderedTensor) -> str:
    return "the tensor has the same values, in another order."


@words
def _op_change(cause: OpChange) -> str:
    if cause.is_approximate:
        return "this op, or an op between it and the stored tensors before it"
    constants = listed((f"'{name}'" for name in cause.constants), 3)
    parts = [
        f"the constant {constants}" if cause.constants else "",
        "the old graph has no such node" if cause.is_new else "",
        f"the op was {cause.old_op}" if cause.old_op else "",
        *(f"{key} was {value}" for key, value in cause.old_attributes),
    ]
    return "; ".join(filter(None, parts))


@words
def _reduced(cause: Reduced) -> str:
    how = ", but only by rounding" if cause.is_rounding else ""
    if cause.failure:
        how = f" in the same way ({sentence(cause.failure).rstrip('.')})"
    sentences = [
        f"{cause.folder} holds {cause.nodes} of the graph's {cause.nodes_before:,} nodes, with "
        "TensorFlow's values.",
        f"Its ops: {listed(cause.ops, 8)}." if cause.ops else "",
        f"On {cause.runtime} it fails{how}.",
        sentence(cause.mismatch) if cause.mismatch else "",
        "The bug needs several ops: each is right alone." if cause.is_right_alone else "",
        f"The fixture keeps {cause.runs:,} runs of one opened model." if cause.runs > 1 else "",
        "To see the bug without persistor, run reproduce.py in that folder.",
        f"Pass the importer's {cause.argument} to the script, since a report omits private text."
        if cause.argument
        else "",
    ]
    return " ".join(filter(None, sentences))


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
