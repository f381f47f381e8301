"""Runs a model and makes sure that the outcome is fit to be a golden."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from persistor.compare import ToleranceFor, compare_all
from persistor.compare.tolerance import EXACT
from persistor.compare.weakness import weaknesses
from persistor.errors import ModelError, listed
from persistor.execution.session import GraphRunner, current_settings
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import case_clashes
from persistor.goldens.provenance import Findings, Origin, make_provenance
from persistor.goldens.studies import study_of
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.index_inputs import narrow_id_warnings
from persistor.graphdef.tensorflow import GraphDef
from persistor.models.protocol import Computed, Model
from persistor.tensors import Arrays

_MORE_TRIES, _MORE_TRIES_SECONDS = 20, 1.0


class RandomOutputError(ModelError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Seed or remove the op, or put `compare: shape` on the entry.")
        self.finding = finding


@dataclass(frozen=True)
class Golden:
    """A fixture that has just been computed, and how."""

    fixture: Fixture
    provenance: Provenance


def make_golden(
    model: Model,
    inputs: Arrays,
    outputs: Sequence[str],
    intermediates: Sequence[str],
    tolerance_for: ToleranceFor,
    origin: Origin | None = None,
) -> Golden:
    study_of(model.freeze(inputs, outputs)).refuse_huge_outputs(inputs, outputs)
    computed = model.run(inputs, outputs, intermediates)
    names = list({**computed.predictions, **computed.intermediates})
    frozen = model.freeze(inputs, outputs if model.runs_frozen_graph else names)
    study = study_of(frozen)
    facts = study.facts(inputs, outputs)
    if facts.is_random:
        computed = _try_again(computed, frozen.graph, inputs, tolerance_for)
    # An outline is never stored, so nobody relies on what it computes.
    if not model.runs_frozen_graph and not facts.is_outline:
        golden = {**computed.predictions, **computed.intermediates}
        repairs = (*computed.repairs, *study.verify(inputs, golden, tolerance_for))
        computed = replace(computed, repairs=tuple(dict.fromkeys(repairs)))
    prints = facts.fingerprints
    tolerances = {name: tolerance_for(name) for name in names}
    fixture = Fixture(
        inputs, computed.predictions, computed.intermediates, frozen.data, None, tolerances
    )
    judged = computed.predictions
    if origin:
        judged = origin.recipe.held_to_be_strong(judged, origin.output_names)
    warnings = [
        f"'{name}' could hardly fail: it depends on no input. Feed it from a placeholder."
        for name in judged
        if not prints[name].inputs and tolerance_for(name).reads_values
    ]
    warnings += narrow_id_warnings(frozen.graph, inputs, list(judged))
    warnings += facts.file_warnings
    if clashes := case_clashes(fixture):
        warnings.append(f"{listed(clashes)} differ only in case, so macOS and Windows lose one.")
    findings = Findings(
        {name: prints[name].digest for name in outputs},
        computed.repairs,
        computed.notes,
        (*computed.warnings, *warnings),
        weaknesses(judged, tolerance_for),
        computed.left_out,
    )
    return Golden(fixture, make_provenance(current_settings(), findings, origin))


def _try_again(
    computed: Computed, graph: GraphDef, inputs: Arrays, tolerance_for: ToleranceFor
) -> Computed:
    """Tells ops that are truly random from seeded ones, which repeat in each fresh Session."""
    names = list({**computed.predictions, **computed.intermediates})

    def differing(one: Arrays, other: Arrays) -> set[str]:
        verdicts = compare_all(
            one, other, lambda n: EXACT if tolerance_for(n).reads_values else tolerance_for(n)
        )
        return {verdict.name for verdict in verdicts if not verdict.passed}

    with GraphRunner(graph, [*inputs, *names]) as one, GraphRunner(graph, [*inputs, *names]) as two:
        first, later = one.run(inputs, names), one.run(inputs, names)
        advancing = differing(first, later)
        random = differing(first, two.run(inputs, names)) | differing(later, two.run(inputs, names))
        # A coin that is thrown twice often falls the same way, as with a random flip.
        deadline = time.monotonic() + _MORE_TRIES_SECONDS
        for _ in range(_MORE_TRIES):
            if time.monotonic() < deadline:
                random |= differing(one.run(inputs, names), two.run(inputs, names))

    def culprits(name: str) -> str:
        return listed((f"'{n.name}' ({n.op})" for n in random_nodes(graph, [name], inputs)), 3)

    for name in computed.predictions:
        if name in random:
            raise RandomOutputError(
                f"'{name}' differs from one run to the next, since it depends on the random op "
                f"{culprits(name)}." + "".join(f" Also, {warning}" for warning in computed.warnings)
            )
    warnings = [
        f"'{name}' depends on the seeded random op {culprits(name)}, so only the first run of a "
        "fresh Session gives it. Is dropout left on?"
        for name in computed.predictions
        if name in advancing
    ]
    unsteady = {name: "random on every run" for name in computed.intermediates if name in random}
    return replace(
        computed,
        intermediates={
            n: values for n, values in computed.intermediates.items() if n not in unsteady
        },
        left_out={**computed.left_out, **unsteady},
        warnings=(*computed.warnings, *warnings),
    )
