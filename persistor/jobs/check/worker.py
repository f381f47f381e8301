"""Checks one entry against its golden, in a worker."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from persistor.compare import Tolerance, compare_all, failure_text
from persistor.compare.tolerance import EXACT
from persistor.compare.weakness import weaknesses
from persistor.divergence.changed_model import model_divergence
from persistor.divergence.harmless import with_harmless_marked
from persistor.errors import FixtureError, listed
from persistor.execution.pieces import Piece
from persistor.execution.session import current_settings
from persistor.fixtures.fixture import Fixture, all_outputs, compare_parts
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Provenance, Record
from persistor.fixtures.stored import RESTORE, damage_text, load_fixture
from persistor.goldens.causes import cause_of_drift, model_change
from persistor.goldens.digests import Sources
from persistor.goldens.provenance import Findings, Origin, make_provenance
from persistor.goldens.recipes import make_inputs, open_recipe, output_names, refuse_missing_feeds
from persistor.goldens.staleness import Freshness
from persistor.goldens.studies import study_of
from persistor.graphdef.index_inputs import narrow_id_warnings
from persistor.graphdef.outlines import filled_in, left_out_bytes
from persistor.graphdef.tensorflow import GraphDef
from persistor.inputs.fitting import fit
from persistor.jobs.check.request import CheckRequest
from persistor.manifest.description import describe_recipe
from persistor.manifest.recipe import RandomInput, ReadyMade, Recipe
from persistor.models.protocol import Model
from persistor.results import Result, Status
from persistor.tensors import Arrays

_REMEDY = "Run `persistor generate`."
# In float64 they take twice as much, and a graph holds 2 GiB.
_MOST_BYTES_LOOKED_INTO, _MOST_BYTES_ON_REQUEST = 2**29, 2**30


def check_one(request: CheckRequest) -> Result:
    recipe, sources, assessment = request.recipe, request.sources, request.assessment
    store, options = request.store, request.options
    assert assessment.record is not None
    then = assessment.record.provenance
    golden = _load_golden(store.folder(recipe.name), assessment.record)
    with open_recipe(recipe, sources) as model:
        names = output_names(recipe, model)
        outputs = list(names.values())

        def tolerance_for(name: str) -> Tolerance:
            return options.tolerance.over(recipe.tolerance_for(name, names))

        _refuse_other_outputs(recipe, outputs, assessment.record)
        if not _has_same_input_rules(recipe, sources, then):
            _refuse_other_inputs(golden.inputs, make_inputs(recipe, model, outputs))
        inputs = {name: fit(v, model.find_input(name)) for name, v in golden.inputs.items()}
        refuse_missing_feeds(model, outputs, inputs)
        computed = model.run(inputs, outputs, recipe.intermediates)
        expected, actual = all_outputs(golden), {**computed.intermediates, **computed.predictions}
        parts = [(golden.predictions, actual), (golden.intermediates, actual)]
        tensors = compare_parts(
            golden, parts, evidence=options.evidence, tolerance_for=tolerance_for
        )
        download = sources.download.warnings if sources.download else ()
        weak = weaknesses(recipe.held_to_be_strong(golden.predictions, names), tolerance_for)
        warnings = (*then.warnings, *computed.warnings, *weak, *_narrow_ids(recipe, model, golden))
        result = Result(
            recipe.name,
            Status.FAILED if failure_text(tensors) else Status.PASSED,
            failure_text(tensors),
            warnings=tuple(dict.fromkeys([*download, *warnings])),
            tensors=tensors,
            repairs=computed.repairs,
        )
        kept, graph = [name for name in expected if name in actual], None
        if result.status is Status.FAILED and not assessment.damage:
            frozen = model.freeze(inputs, outputs if model.runs_frozen_graph else kept)
            result, graph = _with_whole_graph(result, frozen.graph, options.allow_rounding)
        if graph is not None:
            result = with_harmless_marked(
                result,
                Piece(graph, inputs, kept),
                expected,
                actual,
                tolerance_for,
                allow_rounding=options.allow_rounding,
            )
        if result.status is Status.FAILED or assessment.freshness is Freshness.STALE:
            now = _provenance(recipe, sources, model, golden)
            result = _explained(result, then, now)
        if result.has_fault and graph is not None:
            found = model_divergence(replace(golden, inputs=inputs), graph, tolerance_for)
            result = replace(result, first_divergence=found)
    return _with_damage(result, assessment.damage)


def _narrow_ids(recipe: Recipe, model: Model, golden: Fixture) -> list[str]:
    """Older goldens got ids of 0 and 1 from `add`, and their records hold no warning of it."""
    rules = (recipe.inputs or {}).values()
    is_drawn = not rules or any(isinstance(rule, RandomInput) for rule in rules)
    has_bits = any(v.dtype.kind in "iu" and v.max(initial=0) <= 1 for v in golden.inputs.values())
    if isinstance(recipe.model, ReadyMade) or recipe.allow_weak or not (is_drawn and has_bits):
        return []
    outputs = list(golden.predictions)
    return narrow_id_warnings(model.freeze(golden.inputs, outputs).graph, golden.inputs, outputs)


def _with_whole_graph(
    result: Result, graph: GraphDef, allow_rounding: bool
) -> tuple[Result, GraphDef | None]:
    """The graph to look into a failure with; None where it is an outline of too many weights."""
    size = left_out_bytes(graph)
    if size <= (_MOST_BYTES_ON_REQUEST if allow_rounding else _MOST_BYTES_LOOKED_INTO):
        return result, filled_in(graph)
    note = (
        f"Rounding and the op at fault were not looked for, since the weights take "
        f"{size / 2**30:.1f} GiB."
    )
    return replace(result, message=f"{result.message}\n{note}"), None


def _load_golden(folder: Path, record: Record) -> Fixture:
    """Without any tensor that was added to the folder, which is damage and not the model's."""
    try:
        found = load_fixture(folder)
    except FixtureError as error:
        raise FixtureError(f"{error} {RESTORE}") from error
    parts = zip(Role, (found.inputs, found.predictions, found.intermediates), strict=True)
    inputs, predictions, intermediates = (
        {name: arrays[name] for name in record.names(role)} for role, arrays in parts
    )
    return replace(found, inputs=inputs, predictions=predictions, intermediates=intermediates)


def _provenance(recipe: Recipe, sources: Sources, model: Model, golden: Fixture) -> Provenance:
    outputs = list(golden.predictions)
    study = study_of(model.freeze(golden.inputs, outputs))
    prints = study.facts(golden.inputs, outputs).fingerprints
    findings = Findings({name: fingerprint.digest for name, fingerprint in prints.items()})
    return make_provenance(current_settings(), findings, Origin(recipe, sources))


def _explained(result: Result, then: Provenance, now: Provenance) -> Result:
    if result.status is Status.FAILED:
        return replace(
            result, cause="; ".join(filter(None, [result.cause, cause_of_drift(then, now)]))
        )
    if not (change := model_change(then, now)):
        return result
    if result.rounding:
        return replace(result, message=f"{change}.\n{result.message}")
    return replace(result, message=f"{change}; the values are within tolerance.")


def _with_damage(result: Result, damage: Sequence[str]) -> Result:
    if not damage:
        return result
    fault = damage_text("the golden", damage)
    if result.status is Status.FAILED:
        cause = "; ".join(filter(None, [fault, result.cause]))
        return replace(result, message=f"{result.message}\n{RESTORE}", cause=cause)
    return replace(result, status=Status.ERROR, message=f"{fault}. {RESTORE}")


def _refuse_other_outputs(recipe: Recipe, outputs: Sequence[str], record: Record) -> None:
    stored = record.names(Role.PREDICTION)
    if set(stored) != set(outputs):
        raise FixtureError(
            f"the golden was made from other outputs ({listed(stored)}) than the entry names "
            f"({listed(outputs)}). {_REMEDY}"
        )
    then = record.provenance.recipe
    if then and tuple(then.get("intermediates", ())) != recipe.intermediates:
        raise FixtureError(f"the golden was made with other intermediates. {_REMEDY}")


def _has_same_input_rules(recipe: Recipe, sources: Sources, then: Provenance) -> bool:
    now = describe_recipe(recipe)
    keys = ("model",) if isinstance(recipe.model, ReadyMade) else ("name", "seed", "inputs")
    return (
        then.recipe is not None
        and all(then.recipe.get(key) == now.get(key) for key in keys)
        and then.sources.get("inputs") == sources.digests["inputs"]
    )


def _refuse_other_inputs(stored: Arrays, made: Arrays) -> None:
    other = [v.name for v in compare_all(stored, made, lambda _: EXACT) if not v.passed]
    if other := other + [name for name in made if name not in stored]:
        raise FixtureError(
            f"the golden was made from other inputs than the entry now gives ({listed(other)}). "
            + _REMEDY
        )
