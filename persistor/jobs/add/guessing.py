"""Guesses inputs for a model until it runs on them."""

import contextlib
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from persistor.errors import InputError, ModelError
from persistor.files import write_atomically
from persistor.goldens.recipes import make_inputs, own_outputs
from persistor.goldens.recording import RandomOutputError, make_golden
from persistor.graphdef.composite_inputs import Composite, composites
from persistor.graphdef.encoded_inputs import IMAGE, TEXT, encoded_sample
from persistor.graphdef.index_inputs import Lookup, lookups
from persistor.graphdef.tensorflow import GraphDef
from persistor.manifest.editing import with_entry
from persistor.manifest.loading import parse_manifest
from persistor.models.freezing.training_mode import inference_switches
from persistor.models.protocol import Model
from persistor.tensors import STRING, TensorSpec, float_limits, is_inexact

_SIZES = (32, 8, 64, 128, 224, 3, 1)
_MOST_TRIES = 48
_LARGEST_HINT = 100_000
_LARGEST_IMAGE = 1024
_ENOUGH_IDS = 16
_COMPOSITE_ROWS = 3
_LENGTHS = "len|size|shape"
_SWITCHES = {r"keep": 1.0, r"drop|(^|/)rate$": 0.0, r"train|learning_phase": 0}

Entry = dict[str, Any]


@dataclass(frozen=True)
class _Clues:
    """What a graph tells of the values that its inputs take."""

    ids: Mapping[str, Sequence[Lookup]] = field(default_factory=dict)
    composites: Sequence[Composite] = ()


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
    clues = _Clues(ids, composites(graph, specs, outputs, ids))
    faults: list[Exception] = []
    tried: list[Entry] = []
    # A graph can mislead, so what it tells is dropped once it has led nowhere.
    for used in (clues, _Clues()) if clues.ids or clues.composites else (clues,):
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
    graph: GraphDef, specs: Sequence[TensorSpec], clues: _Clues, faults: Sequence[Exception]
) -> Iterator[Entry]:
    """Rules for all inputs, with the usual sizes and those that the latest `faults` mention."""
    sizes: list[int] = list(_SIZES)
    for size in sizes:
        samples = {
            spec.name: encoded_sample(graph, spec.name, min(size, _LARGEST_IMAGE))
            for spec in specs
            if spec.dtype == STRING
        }
        for guess, batch in itertools.product(_guesses(size), _batches(specs, clues)):
            known_faults = len(faults)
            yield _rules(specs, size, guess, batch, samples, clues)
            for fault in faults[known_faults:] if size in _SIZES else ():
                hints = (int(n) for n in re.findall(r"(?<![\w.])\d{1,6}(?![\w.]\w)", str(fault)))
                at = sizes.index(size) + 1
                new = [n for n in dict.fromkeys(hints) if 0 < n <= _LARGEST_HINT and n not in sizes]
                sizes[at:at] = new[:2]


def _batches(specs: Sequence[TensorSpec], clues: _Clues) -> list[int]:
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


def _rules(
    specs: Sequence[TensorSpec],
    size: int,
    guess: list[int],
    batch: int,
    samples: Mapping[str, tuple[str, bytes]],
    clues: _Clues,
) -> Entry:
    parts: dict[str, list[Any]] = {}
    counts: dict[str, int] = {}
    for composite in clues.composites:
        structure, count = composite.sample(batch, size)
        parts |= structure
        counts |= dict.fromkeys(composite.values, count)
    rules: Entry = {}
    for spec in specs:
        rows = counts.get(spec.name, batch)
        shape = [rows] if spec.name in counts else guess
        if spec.name in parts:
            rules[spec.name] = {"value": parts[spec.name]}
        elif found := clues.ids.get(spec.name):
            rules[spec.name] = _id_rule(spec, found, size, shape, rows)
        else:
            rules[spec.name] = _rule(spec, size, shape, rows, samples)
    return rules


def _id_rule(
    spec: TensorSpec, found: Sequence[Lookup], size: int, guess: list[int], batch: int
) -> Entry:
    """Ids that every table takes, and that the input's dtype holds exactly."""
    rule = _rule(spec, size, guess, batch, {})
    if "value" in rule and not any(lookup.is_table for lookup in found):
        return rule  # A length that picks the last step, or a switch.
    is_whole = spec.dtype.kind in "iu"
    most = np.iinfo(spec.dtype).max if is_whole else 2 ** (float_limits(spec.dtype).nmant + 1)
    low = max(0, *(lookup.ids.start for lookup in found))
    high = min(int(most) + 1, *(lookup.ids.stop for lookup in found))
    shape = guess if spec.shape is None else _filled(spec.shape, size, batch)
    return {"random": "integers", "shape": shape, "low": low, "high": high}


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


def _guesses(size: int) -> list[list[int]]:
    """Shapes for an input of unknown rank."""
    images = [[1, size, size, 3], [1, size, size, 1]] if size <= max(_SIZES) else []
    return [[1, size], *images, [1, 8, size]]


def _string_rule(spec: TensorSpec, size: int, batch: int, kind: str, sample: bytes) -> Entry:
    """Bytes that are no text stand for the content of a file."""
    shape = [batch] if spec.shape is None else _filled(spec.shape, 2, batch)
    shape = [] if spec.shape is None and size != _SIZES[0] else shape
    if kind == TEXT:
        return {"value": np.full(shape, sample.decode()).tolist()}
    if kind == IMAGE and shape == ([1] if spec.shape else []):
        return {"image": sample}
    np.save(file := io.BytesIO(), np.full(shape, sample))
    return {"file": file.getvalue()}


def _written(rule: Entry, entry: Entry, manifest: Path, undo: contextlib.ExitStack) -> Entry:
    """The rule with a new file, beside the manifest, in place of a file's content."""
    for key, ending in (("image", "jpg"), ("file", "npy")):
        if key in rule:
            stem = entry["name"].replace("/", "_")
            paths = (manifest.with_name(f"{stem}.input{n}.{ending}") for n in itertools.count(1))
            path = next(path for path in paths if not os.path.lexists(path))
            write_atomically(path, rule[key])
            undo.callback(path.unlink)
            return {key: path.name}
    return rule


def _rule(
    spec: TensorSpec,
    size: int,
    guess: list[int],
    batch: int,
    samples: Mapping[str, tuple[str, bytes]],
) -> Entry:
    if spec.dtype == STRING:
        return _string_rule(spec, size, batch, *samples[spec.name])
    if not spec.shape:
        switch = next(
            (v for word, v in _SWITCHES.items() if re.search(word, spec.name, re.I)), None
        )
        if spec.dtype == np.bool_:
            return {"value": False}
        if switch is not None or spec.shape == ():
            value = 1 if switch is None else switch
            return {"value": float(value) if is_inexact(spec.dtype) else int(value)}
    shape = guess if spec.shape is None else _filled(spec.shape, size, batch)
    if len(shape) == 1 and spec.dtype.kind in "iu" and re.search(_LENGTHS, spec.name, re.I):
        return {"value": [size] * shape[0]}  # A random length of 0 would compute nothing.
    return {"random": "uniform" if is_inexact(spec.dtype) else "integers", "shape": shape}


def _filled(shape: Sequence[int | None], size: int, batch: int) -> list[int]:
    guesses = {0: batch, 3: 3 if size in _SIZES[:-1] else size} if len(shape) == 4 else {0: batch}
    return [guesses.get(axis, size) if known is None else known for axis, known in enumerate(shape)]


def _try(model: Model, entry: Entry, manifest: Path) -> Entry:
    [recipe] = parse_manifest(with_entry("", entry, ""), manifest)
    inputs = make_inputs(recipe, model, entry["outputs"])
    try:
        make_golden(model, inputs, entry["outputs"], (), lambda _: recipe.tolerance)
    except RandomOutputError:
        return {"compare": "shape"}
    return {}
