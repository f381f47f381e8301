"""`persistor add`: guesses a model's inputs until it runs, and adds its entry to the manifest."""

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from persistor.errors import InputError, ModelError, UsageError
from persistor.files import shown, write_atomically
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.store import LARGE_FILE_BYTES
from persistor.goldens.opening import open_spec, own_outputs
from persistor.goldens.recording import RandomOutputError, record_entry
from persistor.goldens.sources import SourceFinder
from persistor.graphdef.outlines import external_weight_bytes
from persistor.graphdef.state import guess_state
from persistor.jobs.add_inputs import InputGuesser, Rule, Rules, Samples, read_samples
from persistor.manifest.editing import append_entry, block, with_entry
from persistor.manifest.entries import Entry, name_problem
from persistor.manifest.input_rules import folded
from persistor.manifest.loading import parse_entries, parse_specs, read_manifest_text
from persistor.models.protocol import Model

Keys = dict[str, object]
"""Keys of an entry, with the values that will be written as YAML."""

# A model with one of these names is named after its folder instead.
_GENERIC_NAMES = (
    *("model", "frozen", "frozen_model", "frozen_inference_graph", "saved_model", "export"),
)
_SAMPLE_ENDINGS = {"image": "jpg", "audio": "wav", "file": "npy"}
_MOST_VALUES_AS_TEXT = 1_000_000
_RUNS_OF_IDS = 4


def add_entry(
    manifest: Path,
    model: Path,
    name: str | None,
    options: Mapping[str, object],
    data: Path | None = None,
) -> str:
    """Appends an entry for the model to the manifest, and returns the entry's YAML.

    `options` are extra keys for the entry, such as `signature`. `data` is a file or folder of
    real inputs.
    """
    if name and (problem := name_problem(name)):
        raise UsageError(f"--name '{name}' {problem}. Choose one like `vision/classifier`.")
    text = read_manifest_text(manifest) if manifest.exists() else ""
    keys: Keys = {"name": name or uuid.uuid4().hex, "model": relative_path(model, manifest)}
    keys |= options
    manifest.parent.mkdir(parents=True, exist_ok=True)  # The model's relative path starts there.
    *others, entry = parse_entries(with_entry(text, keys, shown(manifest)), manifest)
    assert isinstance(entry, Entry)
    keys["name"] = name or _unused_name(model, (other.name for other in others))
    spec = entry.shared
    sources = SourceFinder(fetch=False).find(spec)
    if sum(file.path.stat().st_size for file in sources.files["model"].values()) > LARGE_FILE_BYTES:
        spec = replace(spec, store_graph=False)  # It may be too large to freeze.
    with open_spec(spec, sources) as opened:
        keys |= _keys_that_run(opened, keys, manifest, data)
    append_entry(manifest, keys)
    return "\n".join(block(keys))


def relative_path(path: Path, manifest: Path) -> str:
    return Path(os.path.relpath(path.absolute(), manifest.absolute().parent.resolve())).as_posix()


def _unused_name(model: Path, names: Iterable[str]) -> str:
    path = model.resolve()
    stem = path.name if path.is_dir() else path.stem
    stem = path.parent.name if stem in _GENERIC_NAMES and path.parent != Path.cwd() else stem
    stem = re.sub(r"[^\w.-]+", "_", stem).strip("._")[:100] or "model"
    taken = {folded(name).partition("/")[0] for name in names}
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if folded(name) not in taken)


def _keys_that_run(model: Model, keys: Keys, manifest: Path, data: Path | None) -> Keys:
    """Guesses inputs until the model runs, and returns the manifest keys for the working guess."""
    outputs, samples = own_outputs(model), Samples()
    if data:
        specs = [spec for spec in model.open_inputs(outputs) if not spec.has_default]
        samples = read_samples(data, specs, lambda path: relative_path(path, manifest))
    guesser, tried = InputGuesser(model, outputs, samples.batch), []
    for rules in (guess | samples.rules for guess in guesser.guesses()):
        if rules in tried:
            continue
        tried.append(rules)
        with contextlib.ExitStack() as undo:  # A guess that fails leaves no sample file behind.
            inputs = _with_samples_saved(rules, str(keys["name"]), manifest, undo)
            try:
                found = _working_keys(model, keys, inputs, outputs, samples, manifest)
            except (ModelError, InputError) as error:
                if rules == samples.rules:  # Nothing was guessed, so the fault is in the data.
                    raise
                guesser.errors.append(error)
                continue
            undo.pop_all()
            return found
    raise ModelError(
        f"{model.label} did not run on any of {len(guesser.errors)} guesses at its inputs, so "
        "nothing was added. Write the entry in the manifest by hand; `persistor inspect` lists "
        f"the model's inputs. The first guess failed with: {guesser.errors[0]}"
    )


def _working_keys(
    model: Model, keys: Keys, inputs: Rules, outputs: list[str], samples: Samples, manifest: Path
) -> Keys:
    """Runs the entry with these `inputs`, and returns them with the other keys that it needs."""

    def run(more: Keys) -> FixtureData:
        spec = parse_specs(with_entry("", keys | more, ""), manifest)[0]
        model.reset()
        return record_entry(spec, model).fixture

    found: Keys = {"inputs": inputs, "outputs": outputs}
    kinds = {rule.get("random") for rule in inputs.values()}
    if "integers" in kinds and "ranges" not in kinds and not samples.rules:
        found["runs"] = _RUNS_OF_IDS
    try:
        fixture = run(found)
    except RandomOutputError:
        found["compare"] = "shape"
        fixture = run(found)
    drawn = {name: fixture.inputs[name] for name, rule in inputs.items() if "random" in rule}
    if state := guess_state(drawn, fixture.predictions):
        others = {name: rule for name, rule in inputs.items() if name not in state}
        with_state = found | {"inputs": others, "state": state}
        with_state.pop("runs", None)
        with contextlib.suppress(ModelError, InputError):
            fixture, found = run(with_state), with_state
    if samples.labels and not fixture.state:
        found["labels"] = samples.labels
    return found | _storage_keys(model, fixture)


def _with_samples_saved(
    rules: Rules, name: str, manifest: Path, undo: contextlib.ExitStack
) -> Rules:
    """Returns `rules` with the bytes of each sample replaced by the name of a newly saved file."""

    def saved(rule: Rule) -> Rule:
        kind, content = next(iter(rule.items()))
        if not isinstance(content, bytes):
            return rule
        stem, ending = name.replace("/", "_"), _SAMPLE_ENDINGS[kind]
        paths = (manifest.with_name(f"{stem}.input{n}.{ending}") for n in itertools.count(1))
        path = next(path for path in paths if not os.path.lexists(path))
        write_atomically(path, content)
        undo.callback(path.unlink)
        return {kind: path.name}

    return {tensor: saved(rule) for tensor, rule in rules.items()}


def _storage_keys(model: Model, fixture: FixtureData) -> Keys:
    """Returns manifest keys such as `storage: binary` if the golden's files would be large."""
    frozen = model.freeze(fixture.inputs, list(fixture.predictions))
    if len(frozen.data) + external_weight_bytes(frozen.graph) > LARGE_FILE_BYTES:
        return {"store_graph": False, "storage": "binary"}
    values = sum(array.size for array in (*fixture.inputs.values(), *fixture.predictions.values()))
    return {"storage": "binary"} if values > _MOST_VALUES_AS_TEXT else {}
