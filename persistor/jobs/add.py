"""`persistor add`: guesses a model's inputs until it runs, and adds its entry to the manifest."""

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.errors import InputError, ModelError, UsageError
from persistor.files import shown, write_atomically
from persistor.fixtures.store import LARGE_FILE_BYTES
from persistor.goldens.opening import make_inputs, open_spec, own_outputs
from persistor.goldens.recording import RandomOutputError, make_golden
from persistor.goldens.sources import SourceFinder
from persistor.graphdef.outlines import external_weight_bytes
from persistor.jobs.add_inputs import InputGuesser, Rule, Rules
from persistor.manifest.editing import append_entry, block, with_entry
from persistor.manifest.entries import Entry, name_problem
from persistor.manifest.input_rules import folded
from persistor.manifest.loading import parse_entries, parse_specs, read_manifest_text
from persistor.models.protocol import Model
from persistor.tensors import Arrays

Keys = dict[str, object]
"""Keys of an entry, with the values that will be written as YAML."""

# A model with one of these names is named after its folder instead.
_GENERIC_NAMES = (
    *("model", "frozen", "frozen_model", "frozen_inference_graph", "saved_model", "export"),
)
_SAMPLE_ENDINGS = {"image": "jpg", "audio": "wav", "file": "npy"}
_MOST_VALUES_AS_TEXT = 1_000_000


def add_entry(manifest: Path, model: Path, name: str | None, options: Mapping[str, object]) -> str:
    """Appends an entry for the model to the manifest, and returns the entry's YAML.

    `options` are extra keys for the entry, such as `signature`.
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
        keys |= _keys_that_run(opened, keys, manifest)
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


def _keys_that_run(model: Model, keys: Keys, manifest: Path) -> Keys:
    """Guesses inputs until the model runs, and returns the manifest keys for the working guess."""
    outputs = own_outputs(model)
    guesser = InputGuesser(model, outputs)
    for rules in guesser.guesses():
        with contextlib.ExitStack() as undo:  # A guess that fails leaves no sample file behind.
            inputs = _with_samples_saved(rules, str(keys["name"]), manifest, undo)
            guess: Keys = {"inputs": inputs, "outputs": outputs}
            try:
                guess |= _run(model, keys | guess, outputs, manifest)
            except (ModelError, InputError) as error:
                guesser.errors.append(error)
                continue
            undo.pop_all()
            return guess
    raise ModelError(
        f"{model.label} did not run on any of {len(guesser.errors)} guesses at its inputs, so "
        "nothing was added. Write the entry in the manifest by hand; `persistor inspect` lists "
        f"the model's inputs. The first guess failed with: {guesser.errors[0]}"
    )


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


def _run(model: Model, keys: Keys, outputs: Sequence[str], manifest: Path) -> Keys:
    """Runs the manifest entry `keys`, and returns the extra keys it needs, such as `storage`."""
    [spec] = parse_specs(with_entry("", keys, ""), manifest)
    inputs = make_inputs(spec, model, outputs)
    try:
        golden = make_golden(model, inputs, outputs, (), spec.tolerances({}))
    except RandomOutputError:
        return {"compare": "shape", **_storage_keys(model, inputs, outputs, {})}
    return _storage_keys(model, inputs, outputs, golden.fixture.predictions)


def _storage_keys(
    model: Model, inputs: Arrays, outputs: Sequence[str], predictions: Arrays
) -> Keys:
    """Returns manifest keys such as `storage: binary` if the golden's files would be large."""
    frozen = model.freeze(inputs, outputs)
    if len(frozen.data) + external_weight_bytes(frozen.graph) > LARGE_FILE_BYTES:
        return {"store_graph": False, "storage": "binary"}
    values = sum(array.size for array in (*inputs.values(), *predictions.values()))
    return {"storage": "binary"} if values > _MOST_VALUES_AS_TEXT else {}
