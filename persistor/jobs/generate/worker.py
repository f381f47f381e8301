"""Computes one entry's fixture, in a worker."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from persistor.atomic import reading
from persistor.compare import failure_text
from persistor.errors import FixtureError, listed
from persistor.fixtures.environment import environment_changes
from persistor.fixtures.fixture import Fixture, all_outputs, compare_inputs, compare_parts
from persistor.fixtures.java import java_warnings
from persistor.fixtures.layout import DOWNLOAD_FILE, PREVIEW_FILE
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.record import salvaged_versions
from persistor.fixtures.store import Store
from persistor.fixtures.stored import load_fixture
from persistor.goldens.causes import cause_of_drift, model_file_changes, touched_outputs
from persistor.goldens.digests import Sources
from persistor.goldens.drift import drifted
from persistor.goldens.recipes import make_inputs, open_entry, output_names
from persistor.goldens.recording import Recording, record
from persistor.goldens.staleness import Standing, State
from persistor.inputs.images import resolve_steps
from persistor.jobs.generate.job import keep
from persistor.jobs.options import JobOptions
from persistor.manifest.description import describe_recipe, describe_steps
from persistor.manifest.recipe import ImageInput, Recipe
from persistor.models.protocol import Model
from persistor.results import Result, Status, TensorResult
from persistor.tensors import STRING

_NO_KNOWN_CAUSE = (
    "the recorded libraries and CPU features are the same, so the model is not deterministic, or "
    "reads a file that `depends` does not list"
)


def generate_one(
    recipe: Recipe,
    sources: Sources,
    standing: Standing,
    store: Store,
    options: JobOptions,
    accept: bool,
) -> Result:
    new, extra_files = _compute(recipe, sources)
    sources.refuse_replaced()
    if standing.state in (State.CURRENT, State.OTHER_TOLERANCE):
        result = _compare_with_stored(recipe, new, standing, store, options)
    elif standing.state is State.STALE:
        result = _update(recipe, sources, new, standing, store, options)
    elif standing.state is State.FOREIGN:
        result = Result(recipe.name, Status.UPDATED, "replaced what persistor had not written.")
    else:
        result = Result(recipe.name, Status.CREATED)
    if result.status is Status.UNCHANGED:
        kept = keep(recipe, sources, standing, store, add_hashes=accept)
        return replace(kept, tensors=result.tensors)
    if result.status is Status.FAILED and not accept:
        hint = "The golden is left as it was; `generate --accept` takes the new values."
        return replace(result, message=f"{result.message}\n{hint}")
    if result.status is Status.FAILED:
        result = replace(result, status=Status.UPDATED, message=f"accepted. {result.message}")
    stores_graph = recipe.store_graph and DOWNLOAD_FILE not in extra_files
    fixture = new.fixture if stores_graph else replace(new.fixture, graph=None)
    store.put(recipe.name, fixture, new.provenance, extra_files)
    download = sources.download.warnings if sources.download else ()
    java = java_warnings(fixture) if recipe.store_graph else ()
    return replace(
        result,
        message=" ".join(filter(None, [result.message, *new.provenance.notes])),
        warnings=(*download, *new.provenance.warnings, *new.provenance.weaknesses, *java),
        repairs=new.provenance.repairs,
    )


def _compute(recipe: Recipe, sources: Sources) -> tuple[Recording, dict[str, bytes]]:
    with open_entry(recipe, sources) as model:
        names = output_names(recipe, model)
        outputs = list(names.values())
        inputs = make_inputs(recipe, model, outputs)
        made = record(
            model, inputs, outputs, recipe.intermediates, lambda n: recipe.tolerance_for(n, names)
        )
        images = _image_steps(recipe, model)
    extra_files = {}
    if images and (preview := draw_preview(inputs[min(images)], made.fixture.predictions)):
        extra_files[PREVIEW_FILE] = preview
    if sources.download and sources.download.pointer and recipe.store_graph:
        extra_files[DOWNLOAD_FILE] = sources.download.pointer
    provenance = replace(
        made.provenance,
        recipe=describe_recipe(recipe),
        sources=sources.digests,
        preprocessing=images,
        output_names={spelling: name for spelling, name in names.items() if spelling != name},
    )
    return Recording(made.fixture, provenance), extra_files


def _image_steps(recipe: Recipe, model: Model) -> dict[str, dict[str, Any]]:
    steps = {}
    for spelling, source in (recipe.inputs or {}).items():
        if isinstance(source, ImageInput) and (spec := model.find_input(spelling)).dtype != STRING:
            steps[spec.name] = describe_steps(resolve_steps(source.preprocess, spec))
    return dict(sorted(steps.items()))


def _compare_with_stored(
    recipe: Recipe, new: Recording, standing: Standing, store: Store, options: JobOptions
) -> Result:
    assert standing.record is not None
    old = load_fixture(store.folder(recipe.name))
    tensors = _verdicts(old, new.fixture, options)
    if not (failures := failure_text(tensors)):
        return Result(recipe.name, Status.UNCHANGED, tensors=tensors)
    cause = cause_of_drift(standing.record.provenance, new.provenance) or _NO_KNOWN_CAUSE
    return Result(recipe.name, Status.FAILED, failures, tensors=tensors, cause=cause)


def _verdicts(old: Fixture, new: Fixture, options: JobOptions) -> tuple[TensorResult, ...]:
    outputs = [(all_outputs(old), all_outputs(new))]
    # A new Pillow or NumPy may make other inputs from the same recipe.
    inputs = compare_inputs(new, old.inputs, new.inputs, evidence=options.evidence)
    moved_inputs = (verdict for verdict in inputs if not verdict.passed)
    return (*compare_parts(new, outputs, options.tolerance, options.evidence), *moved_inputs)


def _update(
    recipe: Recipe,
    sources: Sources,
    new: Recording,
    standing: Standing,
    store: Store,
    options: JobOptions,
) -> Result:
    """A stale golden's result: `failed` where values moved that the change does not explain."""
    folder = store.folder(recipe.name)
    with reading(folder):
        tensors = drifted(folder, standing.record, recipe, sources, new, options)
        if not tensors:
            return _describe_update(recipe, new, standing, store)
        now = new.provenance.environment
        if standing.record:
            changes = environment_changes(standing.record.provenance.environment, now)
            causes = [*(changes or [_NO_KNOWN_CAUSE]), f"besides, {standing.cause()}"]
        else:
            causes = [*_salvaged_changes(folder, now["libraries"]), standing.cause()]
    failures = failure_text(tensors)
    return Result(recipe.name, Status.FAILED, failures, tensors=tensors, cause="; ".join(causes))


def _salvaged_changes(folder: Path, libraries: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {version} is now {libraries[name]}"
        for name, version in salvaged_versions(folder)
        if libraries.get(name, version) != version
    ]


def _describe_update(recipe: Recipe, new: Recording, standing: Standing, store: Store) -> Result:
    parts = [standing.cause()]
    old = standing.record.provenance if standing.record else None
    if old and model_file_changes(old, new.provenance):
        parts.append(touched_outputs(old.fingerprints, new.provenance.fingerprints))
    try:
        stored = load_fixture(store.folder(recipe.name)).predictions
    except FixtureError:
        stored = {}
    shared = {name: stored[name] for name in stored if name in new.fixture.predictions}
    verdicts = compare_parts(new.fixture, [(shared, new.fixture.predictions)])
    if moved := [verdict.name for verdict in verdicts if not verdict.passed]:
        parts.append(f"values moved in {listed(moved)}")
    return Result(recipe.name, Status.UPDATED, "; ".join(filter(None, parts)) + ".")
