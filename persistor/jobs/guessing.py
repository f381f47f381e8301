"""Guesses inputs for a model until it runs on them."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from persistor.errors import InputError, ModelError
from persistor.files import write_atomically
from persistor.graphs.encoded_inputs import IMAGE, TEXT, encoded_sample
from persistor.graphs.training_mode import inference_switches
from persistor.jobs.entry import make_inputs, own_outputs
from persistor.jobs.recording import RandomOutputError, record
from persistor.manifest.editing import with_entry
from persistor.manifest.loading import parse_manifest
from persistor.models.protocol import Model
from persistor.tensors import STRING, TensorSpec, is_inexact

_SIZES = (32, 8, 64, 128, 224, 3, 1)
_MOST_TRIES = 48
_LARGEST_HINT = 100_000
_LARGEST_IMAGE = 1024
_LENGTHS = "len|size|shape"
_SWITCHES = {r"keep": 1.0, r"drop|(^|/)rate$": 0.0, r"train|learning_phase": 0}

Entry = dict[str, Any]


def working_keys(model: Model, entry: Entry, manifest: Path) -> Entry:
    """Tries sizes for the unknown dimensions, and those that TensorFlow's complaints mention."""
    outputs = own_outputs(model)
    every = model.open_inputs(outputs)
    specs = [spec for spec in every if not spec.has_default]
    graph = model.freeze([spec.name for spec in specs], outputs).graph
    switches = {
        name: {"value": value.item()}
        for name, value in inference_switches(graph, every, outputs).items()
    }
    sizes: list[int] = list(_SIZES)
    tried: list[Entry] = []
    faults: list[Exception] = []
    # An input that leaves the batch open must still agree with one that fixes it.
    fixed = [s.shape[0] for s in specs if s.shape and len(s.shape) > 1 and s.shape[0]]
    batches = dict.fromkeys([1, *fixed[:1]])
    for size in sizes:
        samples = {
            spec.name: encoded_sample(graph, spec.name, min(size, _LARGEST_IMAGE))
            for spec in specs
            if spec.dtype == STRING
        }
        for guess, batch in itertools.product(_guesses(size), batches):
            inputs = {s.name: _rule(s, size, guess, batch, samples) for s in specs} | switches
            keys = {"inputs": inputs, "outputs": outputs}
            if keys in tried or len(tried) == _MOST_TRIES:
                continue
            tried.append(keys)
            try:
                with contextlib.ExitStack() as undo:
                    written = {n: _written(r, entry, manifest, undo) for n, r in inputs.items()}
                    keys = {"inputs": written, "outputs": outputs}
                    keys |= _try(model, entry | keys, manifest)
                    undo.pop_all()
                return keys
            except (ModelError, InputError) as fault:
                faults.append(fault)
                hints = (int(n) for n in re.findall(r"(?<![\w.])\d{1,6}(?![\w.]\w)", str(fault)))
                at = sizes.index(size) + 1
                new = [n for n in dict.fromkeys(hints) if 0 < n <= _LARGEST_HINT and n not in sizes]
                sizes[at:at] = new[:2] if size in _SIZES else []
    raise ModelError(
        f"{model.label} did not run on any of {len(tried)} guesses at its inputs, so nothing was "
        f"added. Write its `inputs` by hand; `persistor inspect` lists them. First: {faults[0]}"
    )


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
        record(model, inputs, entry["outputs"], (), lambda _: recipe.tolerance)
    except RandomOutputError:
        return {"compare": "shape"}
    return {}
