"""Guesses inputs for a model until it runs on them."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from persistor.errors import InputError, ModelError
from persistor.files import write_atomically
from persistor.fixtures.sizes import LARGE_FILE_BYTES
from persistor.goldens.recipes import make_inputs, own_outputs
from persistor.goldens.recording import RandomOutputError, make_golden
from persistor.graphdef.composite_inputs import composites
from persistor.graphdef.encoded_inputs import encoded_sample
from persistor.graphdef.index_inputs import lookups
from persistor.graphdef.outlines import left_out_bytes
from persistor.graphdef.tensorflow import GraphDef
from persistor.jobs.add.rules import SIZES, Clues, Entry, input_rules
from persistor.manifest.editing import with_entry
from persistor.manifest.loading import parse_specs
from persistor.models.freezing.training_mode import inference_switches
from persistor.models.protocol import Model
from persistor.tensors import STRING, Arrays, TensorSpec

_MOST_TRIES = 48
_LARGEST_HINT = 100_000
_LARGEST_IMAGE = 1024
_ENOUGH_IDS = 16
_COMPOSITE_ROWS = 3
_MOST_VALUES_AS_TEXT = 1_000_000


def working_keys(model: Model, entry: Entry, manifest: Path) -> Entry:
    """The keys of the first guess that runs."""
    outputs = own_outputs(model)
    every = model.open_inputs(outputs)
    specs = [spec for spec in every if not spec.has_default]
    graph = model.freeze([spec.name for spec in specs], outputs).graph
    switches = {
        name: {"value": value.item()}
        for name, value in inference_switches(graph, every, outputs).items()
    }
    ids = lookups(graph, {spec.name: spec.shape for spec in specs}, outputs)
    clues = Clues(ids, composites(graph, specs, outputs, ids))
    faults: list[Exception] = []
    tried: list[Entry] = []
    # A graph can mislead, so what it tells is dropped once it has led nowhere.
    for used in (clues, Clues()) if clues.ids or clues.composites else (clues,):
        most = len(tried) + _MOST_TRIES
        for inputs in _candidates(graph, specs, used, faults):
            if inputs in tried:
                continue
            if len(tried) == most:
                break
            tried.append(inputs)
            try:
                return _tried_keys(model, entry, manifest, inputs | switches, outputs)
            except (ModelError, InputError) as fault:
                faults.append(fault)
    raise ModelError(
        f"{model.label} did not run on any of {len(tried)} guesses at its inputs, so nothing was "
        f"added. Write its `inputs` by hand; `persistor inspect` lists them. First: {faults[0]}"
    )


def _candidates(
    graph: GraphDef, specs: Sequence[TensorSpec], clues: Clues, faults: Sequence[Exception]
) -> Iterator[Entry]:
    """Rules for all inputs, with the usual sizes and those that the latest `faults` mention."""
    sizes: list[int] = list(SIZES)
    for size in sizes:
        samples = {
            spec.name: encoded_sample(graph, spec.name, min(size, _LARGEST_IMAGE))
            for spec in specs
            if spec.dtype == STRING
        }
        for guess, batch in itertools.product(
            _shapes_for_unknown_rank(size), _batches(specs, clues)
        ):
            known_faults = len(faults)
            yield input_rules(specs, size, guess, batch, samples, clues)
            for fault in faults[known_faults:] if size in SIZES else ():
                hints = (int(n) for n in re.findall(r"(?<![\w.])\d{1,6}(?![\w.]\w)", str(fault)))
                at = sizes.index(size) + 1
                new = [n for n in dict.fromkeys(hints) if 0 < n <= _LARGEST_HINT and n not in sizes]
                sizes[at:at] = new[:2]


def _batches(specs: Sequence[TensorSpec], clues: Clues) -> list[int]:
    # An input that leaves the batch open must still agree with one that fixes it.
    fixed = [s.shape[0] for s in specs if s.shape and len(s.shape) > 1 and s.shape[0]]
    if clues.composites:
        return list(dict.fromkeys([*fixed[:1], _COMPOSITE_ROWS, 1]))
    has_few_ids = any(
        math.prod(size or _ENOUGH_IDS for size in spec.shape[1:]) < _ENOUGH_IDS
        for spec in specs
        if spec.name in clues.ids and spec.shape and spec.shape[0] is None
    )
    return list(dict.fromkeys([_ENOUGH_IDS if has_few_ids else 1, *fixed[:1], 1]))


def _tried_keys(
    model: Model, entry: Entry, manifest: Path, inputs: Entry, outputs: list[str]
) -> Entry:
    """Raises where the model does not run on `inputs`, and then leaves no file behind."""
    with contextlib.ExitStack() as undo:
        written = {name: _written(rule, entry, manifest, undo) for name, rule in inputs.items()}
        keys = {"inputs": written, "outputs": outputs}
        keys |= _try(model, entry | keys, manifest)
        undo.pop_all()
    return keys


def _shapes_for_unknown_rank(size: int) -> list[list[int]]:
    images = [[1, size, size, 3], [1, size, size, 1]] if size <= max(SIZES) else []
    return [[1, size], *images, [1, 8, size]]


def _written(rule: Entry, entry: Entry, manifest: Path, undo: contextlib.ExitStack) -> Entry:
    """The rule with a new file, beside the manifest, in place of a file's content."""
    for key, ending in (("image", "jpg"), ("audio", "wav"), ("file", "npy")):
        if key in rule:
            stem = entry["name"].replace("/", "_")
            paths = (manifest.with_name(f"{stem}.input{n}.{ending}") for n in itertools.count(1))
            path = next(path for path in paths if not os.path.lexists(path))
            write_atomically(path, rule[key])
            undo.callback(path.unlink)
            return {key: path.name}
    return rule


def _try(model: Model, entry: Entry, manifest: Path) -> Entry:
    """Runs the entry, and gives the keys that it needs besides."""
    [recipe] = parse_specs(with_entry("", entry, ""), manifest)
    inputs = make_inputs(recipe, model, entry["outputs"])
    try:
        made = make_golden(model, inputs, entry["outputs"], (), lambda _: recipe.tolerance)
    except RandomOutputError:
        return {"compare": "shape", **_for_size(model, inputs, entry["outputs"], {})}
    return _for_size(model, inputs, entry["outputs"], made.fixture.predictions)


def _for_size(model: Model, inputs: Arrays, outputs: Sequence[str], predictions: Arrays) -> Entry:
    """The keys that keep a golden's files small."""
    frozen = model.freeze(inputs, outputs)
    if len(frozen.data) + left_out_bytes(frozen.graph) > LARGE_FILE_BYTES:
        return {"store_graph": False, "storage": "binary"}
    values = sum(array.size for array in (*inputs.values(), *predictions.values()))
    return {"storage": "binary"} if values > _MOST_VALUES_AS_TEXT else {}
