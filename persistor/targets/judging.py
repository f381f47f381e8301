"""Holds a target against one golden."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from persistor.compare import compare_all
from persistor.compare.evidence import add_evidence
from persistor.compare.weakness import weaknesses
from persistor.errors import UsageError, listed
from persistor.results import TensorResult
from persistor.targets.engines.protocol import Engine
from persistor.targets.feeding import pair_inputs, run_target
from persistor.targets.fetching import Outputs, outputs_of
from persistor.targets.golden import Golden
from persistor.targets.hints import failure_hint, undecided_inputs, undecided_outputs
from persistor.targets.pairing import Pairing, pairing_phrases
from persistor.targets.plan import Plan
from persistor.targets.ports import MisfitError
from persistor.tensors import Arrays

# Each looks through all the outputs, and a message shows no more failures than this.
_MOST_HINTS = 5


@dataclass(frozen=True)
class Answer:
    """A target's outputs for one golden, in the golden's terms."""

    arrays: Arrays
    adaptations: Sequence[str]
    outputs: Outputs
    pairing: Pairing


def answer_for(golden: Golden, engine: Engine, plan: Plan) -> Answer:
    """Raises a MisfitError where the tensors cannot be paired."""
    inputs = pair_inputs(golden, engine, plan)
    if inputs.undecided:
        raise undecided_inputs(inputs, golden, engine, plan)
    run = run_target(golden, inputs, engine, plan)
    outputs = outputs_of(golden, run, engine, plan)
    if (pairing := outputs.pairing()).undecided:
        raise undecided_outputs(pairing, outputs)
    arrays, adaptations = {}, list(run.adaptations)
    for name in golden.outputs:
        port = pairing.pairs[name]
        adapted = outputs.adapted(name, port)
        arrays[name] = adapted.values
        if phrases := [*pairing_phrases(name, pairing, plan.naming), *adapted.phrases]:
            adaptations.append(f"output '{name}': {'; '.join(phrases)}")
    if plan.left_out:
        adaptations.append(f"not compared, since its `outputs` lacks them: {listed(plan.left_out)}")
    if unread := [name for name in arrays if not plan.tolerance_for(name).reads_values]:
        adaptations.append(f"only the shape is compared, and no value: {listed(unread)}")
    return Answer(arrays, adaptations, outputs, pairing)


def weaknesses_of(golden: Golden, plan: Plan) -> dict[str, str]:
    """By output, under the target's tolerance. Raises where that cannot apply at all."""
    try:
        found = weaknesses(golden.outputs, plan.tolerance_for)
    except UsageError as error:
        key = "outputs" if plan.target.outputs else "tolerance"
        raise MisfitError(str(error), plan.target.place(key)) from error
    return {name: text for name in plan.strong for text in found if text.startswith(f"'{name}' ")}


def verdicts_on(answer: Answer, *, evidence: bool) -> tuple[TensorResult, ...]:
    outputs = answer.outputs
    golden = outputs.golden.outputs

    def with_hint(verdict: TensorResult) -> TensorResult:
        port = answer.pairing.pairs[verdict.name]
        hint = failure_hint(verdict.name, port, outputs)
        message = verdict.message
        if hint or port.quantisation:  # A wider rtol is the remedy for neither.
            message = message.partition(" It would pass with ")[0]
        return replace(verdict, message=message + hint, cause=None)

    found = compare_all(golden, answer.arrays, outputs.plan.tolerance_for)
    hinted = [verdict.name for verdict in found if not verdict.passed][:_MOST_HINTS]
    found = tuple(with_hint(verdict) if verdict.name in hinted else verdict for verdict in found)
    return add_evidence(found, golden, answer.arrays) if evidence else found
