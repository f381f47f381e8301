"""Computes one entry's fixture, in a worker."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from persistor.atomic import reading
from persistor.compare import failure_text
from persistor.errors import FixtureError, listed
from persistor.fixtures.environment import environment_changes
from persistor.fixtures.fixture import Fixture, all_outputs, compare_inputs, compare_parts
from persistor.fixtures.java import java_warnings
from persistor.fixtures.layout import DOWNLOAD_FILE, PREVIEW_FILE, Role
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.record import salvaged_versions
from persistor.fixtures.shared_graphs import shared_graphs
from persistor.fixtures.sizes import size_warnings
from persistor.fixtures.store import Form
from persistor.fixtures.stored import StoredFixture, load_fixture, open_stored
from persistor.goldens.causes import cause_of_drift, model_file_changes, touched_outputs
from persistor.goldens.digests import Sources
from persistor.goldens.drift import drifted
from persistor.goldens.keeping import keep
from persistor.goldens.movement import with_movement
from persistor.goldens.provenance import Origin
from persistor.goldens.ready_made import ready_made_golden
from persistor.goldens.recipes import make_inputs, open_recipe, output_names
from persistor.goldens.recording import Golden, make_golden
from persistor.goldens.staleness import Assessment, Freshness
from persistor.inputs.images import resolve_steps
from persistor.jobs.generate.request import GenerateRequest
from persistor.jobs.options import JobOptions
from persistor.manifest.recipe import ImageInput, Preprocess, ReadyMade, Recipe
from persistor.models.protocol import Model
from persistor.results import Result, Status, TensorResult
from persistor.tensors import STRING

_NO_KNOWN_CAUSE = (
    "the recorded libraries and CPU features are the same, so the model is not deterministic, or "
    "reads a file that `depends` does not list"
)


def generate_one(request: GenerateRequest) -> Result:
    recipe, sources, assessment = request.recipe, request.sources, request.assessment
    store, accept = request.store, request.accept
    new, extra_files = _compute(recipe, sources, alone=request.alone)
    sources.refuse_replaced()
    if assessment.freshness in (Freshness.CURRENT, Freshness.OTHER_TOLERANCE):
        result = _compare_with_stored(request, new)
    elif assessment.freshness is Freshness.STALE:
        result = _update(request, new)
    elif assessment.freshness is Freshness.FOREIGN:
        result = Result(recipe.name, Status.UPDATED, "replaced what persistor had not written.")
    else:
        result = Result(recipe.name, Status.CREATED)
    if result.status is Status.UNCHANGED:
        kept = keep(recipe, sources, assessment, store, add_hashes=accept)
        return replace(kept, tensors=result.tensors)
    if result.status is Status.FAILED and not accept:
        hint = "The golden is left as it was; `--accept` takes the new values."
        return replace(result, message=f"{result.message}\n{hint}")
    if result.status is Status.FAILED:
        result = replace(result, status=Status.UPDATED, message=f"accepted. {result.message}")
    result = replace(
        result, message=" ".join(filter(None, [result.message, *new.provenance.notes]))
    )
    folder = store.folder(recipe.name)
    if result.status is Status.UPDATED:
        evidence = request.options.evidence
        result = with_movement(result, folder, assessment.record, new.fixture, evidence=evidence)
    stores_graph = recipe.store_graph and DOWNLOAD_FILE not in extra_files
    fixture = new.fixture if stores_graph else replace(new.fixture, graph=None)
    form = Form(recipe.is_binary, shares_graph=recipe.case is not None)
    graphs_before = set(shared_graphs(folder.parent)) if recipe.case else set()
    store.put(recipe.name, fixture, new.provenance, extra_files, form)
    # The suite's cases are small, and hold complex values and odd strings on purpose.
    is_users = not isinstance(recipe.model, ReadyMade)
    large = _large_files(folder, graphs_before) if is_users else ()
    download = sources.download.warnings if sources.download else ()
    is_for_java = is_users and recipe.store_graph and not recipe.is_binary
    java = java_warnings(fixture) if is_for_java else ()
    return replace(
        result,
        warnings=(*download, *new.provenance.warnings, *new.provenance.weaknesses, *java, *large),
        repairs=new.provenance.repairs,
    )


def _large_files(folder: Path, graphs_before: Collection[Path]) -> list[str]:
    """Only the case that brings a shared graph in warns of it."""
    with open_stored(folder) as stored:
        assert stored.record is not None
        files = [folder / file for file in stored.record.files]
        if stored.record.shared_graph and stored.graph_file not in graphs_before:
            files.append(stored.graph_file)
        return size_warnings(files)


def _compute(recipe: Recipe, sources: Sources, *, alone: bool) -> tuple[Golden, dict[str, bytes]]:
    if isinstance(recipe.model, ReadyMade):
        return ready_made_golden(recipe.model, Origin(recipe, sources), alone=alone), {}
    with open_recipe(recipe, sources) as model:
        names = output_names(recipe, model)
        outputs = list(names.values())
        inputs, images = make_inputs(recipe, model, outputs), _image_steps(recipe, model)
        tolerance_for = functools.partial(recipe.tolerance_for, spellings=names)
        origin = Origin(recipe, sources, names, images)
        made = make_golden(model, inputs, outputs, recipe.intermediates, tolerance_for, origin)
    extra_files = {}
    predictions, is_one_of_many = made.fixture.predictions, recipe.case is not None
    if images and (preview := draw_preview(inputs[min(images)], predictions, is_one_of_many)):
        extra_files[PREVIEW_FILE] = preview
    if recipe.store_graph and sources.download and (pointer := sources.download.pointer):
        extra_files[DOWNLOAD_FILE] = pointer
    return made, extra_files


def _image_steps(recipe: Recipe, model: Model) -> dict[str, Preprocess]:
    steps = {}
    for spelling, source in (recipe.inputs or {}).items():
        if isinstance(source, ImageInput) and (spec := model.find_input(spelling)).dtype != STRING:
            steps[spec.name] = resolve_steps(source.preprocess, spec)
    return steps


def _compare_with_stored(request: GenerateRequest, new: Golden) -> Result:
    recipe, assessment = request.recipe, request.assessment
    assert assessment.record is not None
    old = load_fixture(request.store.folder(recipe.name))
    tensors = _verdicts(old, new.fixture, request.options)
    if not (failures := failure_text(tensors)):
        return Result(recipe.name, Status.UNCHANGED, tensors=tensors)
    cause = cause_of_drift(assessment.record.provenance, new.provenance) or _NO_KNOWN_CAUSE
    return Result(recipe.name, Status.FAILED, failures, tensors=tensors, cause=cause)


def _verdicts(old: Fixture, new: Fixture, options: JobOptions) -> tuple[TensorResult, ...]:
    outputs = [(all_outputs(old), all_outputs(new))]
    # A new Pillow or NumPy may make other inputs from the same recipe.
    inputs = compare_inputs(new, old.inputs, new.inputs, evidence=options.evidence)
    moved_inputs = (verdict for verdict in inputs if not verdict.passed)
    return (*compare_parts(new, outputs, options.tolerance, options.evidence), *moved_inputs)


def _update(request: GenerateRequest, new: Golden) -> Result:
    """A stale golden's result: `failed` where values moved that the change does not explain."""
    recipe, assessment, options = request.recipe, request.assessment, request.options
    folder = request.store.folder(recipe.name)
    with reading(folder):
        tensors = drifted(
            folder,
            assessment.record,
            recipe,
            request.sources,
            new,
            options.tolerance,
            options.evidence,
        )
        if not tensors:
            return _describe_update(recipe, new, assessment, folder)
        now = new.provenance.environment
        if assessment.record:
            changes = environment_changes(assessment.record.provenance.environment, now)
            causes = [*(changes or [_NO_KNOWN_CAUSE]), f"besides, {assessment.cause()}"]
        else:
            causes = [*_salvaged_changes(folder, now["libraries"]), assessment.cause()]
    failures = failure_text(tensors)
    return Result(recipe.name, Status.FAILED, failures, tensors=tensors, cause="; ".join(causes))


def _salvaged_changes(folder: Path, libraries: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {version} is now {libraries[name]}"
        for name, version in salvaged_versions(folder)
        if libraries.get(name, version) != version
    ]


def _describe_update(recipe: Recipe, new: Golden, assessment: Assessment, folder: Path) -> Result:
    parts = [assessment.cause()]
    old = assessment.record.provenance if assessment.record else None
    if old and model_file_changes(old, new.provenance):
        parts.append(touched_outputs(old.fingerprints, new.provenance.fingerprints))
    try:
        stored = StoredFixture(folder, assessment.record).load([Role.PREDICTION]).predictions
    except FixtureError:
        stored = {}
    shared = {name: stored[name] for name in stored if name in new.fixture.predictions}
    verdicts = compare_parts(new.fixture, [(shared, new.fixture.predictions)])
    if moved := [verdict.name for verdict in verdicts if not verdict.passed]:
        parts.append(f"values moved in {listed(moved)}")
    return Result(recipe.name, Status.UPDATED, "; ".join(filter(None, parts)) + ".")
