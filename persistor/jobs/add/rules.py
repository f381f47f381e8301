"""The rules under `inputs` for one guess at the sizes of a model's inputs."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from persistor.graphdef.composite_inputs import Composite
from persistor.graphdef.encoded_inputs import AUDIO, IMAGE, TEXT
from persistor.graphdef.index_inputs import Lookup
from persistor.tensors import STRING, TensorSpec, float_limits, is_inexact

SIZES = (32, 8, 64, 128, 224, 3, 1)
_LENGTHS = "len|size|shape"
_SWITCHES = {r"keep": 1.0, r"drop|(^|/)rate$": 0.0, r"train|learning_phase": 0}

Entry = dict[str, Any]
"""The YAML of a manifest's entry, or of a part of one."""


@dataclass(frozen=True)
class Clues:
    """What a graph tells of the values that its inputs take."""

    ids: Mapping[str, Sequence[Lookup]] = field(default_factory=dict)
    composites: Sequence[Composite] = ()


def input_rules(
    specs: Sequence[TensorSpec],
    size: int,
    guess: list[int],
    batch: int,
    samples: Mapping[str, tuple[str, bytes]],
    clues: Clues,
) -> Entry:
    parts: dict[str, object] = {}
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


def _string_rule(spec: TensorSpec, size: int, batch: int, kind: str, sample: bytes) -> Entry:
    """Bytes that are no text stand for the content of a file."""
    shape = [batch] if spec.shape is None else _filled(spec.shape, 2, batch)
    shape = [] if spec.shape is None and size != SIZES[0] else shape
    if kind == TEXT:
        return {"value": np.full(shape, sample.decode()).tolist()}
    if kind in (IMAGE, AUDIO) and shape == ([1] if spec.shape else []):
        return {kind: sample}
    np.save(file := io.BytesIO(), np.full(shape, sample))
    return {"file": file.getvalue()}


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
    guesses = {0: batch, 3: 3 if size in SIZES[:-1] else size} if len(shape) == 4 else {0: batch}
    return [guesses.get(axis, size) if known is None else known for axis, known in enumerate(shape)]
