"""Guesses the rules under `inputs` for a model, for `persistor add`.

A guess gives every unknown dimension one size, and the batch another. The graph supplies *clues*
about valid values: which inputs are ids into a table, and which form a sparse or ragged tensor.
"""

import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from persistor.graphdef.index_inputs import Lookup, lookups
from persistor.graphdef.structured_inputs import (
    AUDIO,
    IMAGE,
    TEXT,
    Composite,
    composites,
    encoded_sample,
)
from persistor.models.protocol import Model
from persistor.models.training_mode import inference_switches
from persistor.tensors import STRING, TensorSpec, float_limits, is_inexact

Rule = dict[str, object]
"""The manifest keys for one input. A sample file appears as its bytes until it is saved."""
Rules = dict[str, Rule]

_SIZES = (32, 8, 64, 128, 224, 3, 1)
_MOST_GUESSES = 48
_LARGEST_SIZE_FROM_ERROR = 100_000
_LARGEST_IMAGE = 1024
_ENOUGH_IDS = 16
_COMPOSITE_ROWS = 3
_NUMBER = re.compile(r"(?<![\w.])\d{1,6}(?![\w.]\w)")
_LENGTH_NAMES = "len|size|shape"
_SWITCH_VALUES = {r"keep": 1.0, r"drop|(^|/)rate$": 0.0, r"train|learning_phase": 0}


@dataclass(frozen=True)
class _Clues:
    ids: Mapping[str, Sequence[Lookup]] = field(default_factory=dict)
    composites: Sequence[Composite] = ()


@dataclass(frozen=True)
class _Sizes:
    batch: int
    other: int
    """The size of every unknown dimension but the first."""
    unknown_rank: list[int]
    """The whole shape of an input whose rank is unknown."""

    def shape_of(self, spec: TensorSpec) -> list[int]:
        if spec.shape is None:
            return self.unknown_rank
        guesses = {0: self.batch}
        if len(spec.shape) == 4 and self.other in _SIZES[:-1]:
            guesses[3] = 3  # It is probably a batch of RGB pictures.
        return [guesses.get(i, self.other) if n is None else n for i, n in enumerate(spec.shape)]


class InputGuesser:
    """Guesses a model's inputs. Append each failure to `errors`, to guide the next guess."""

    def __init__(self, model: Model, outputs: Sequence[str], batch: int | None = None) -> None:
        self.errors: list[Exception] = []
        every = model.open_inputs(outputs)
        self._specs = [spec for spec in every if not spec.has_default]
        self._graph = graph = model.freeze([spec.name for spec in self._specs], outputs).graph
        self._batch = batch
        self._switches: Rules = {
            name: {"value": value.item()}
            for name, value in inference_switches(graph, every, outputs).items()
        }
        ids = lookups(graph, {spec.name: spec.shape for spec in self._specs}, outputs)
        self._clues = _Clues(ids, composites(graph, self._specs, outputs, ids))

    def guesses(self) -> Iterator[Rules]:
        tried: list[Rules] = []
        # The clues can be wrong, so a second round ignores them.
        for clues in [self._clues, _Clues()] if self._clues != _Clues() else [self._clues]:
            untried = (rules for rules in self._candidates(clues) if rules not in tried)
            for rules in itertools.islice(untried, _MOST_GUESSES):
                tried.append(rules)
                yield rules | self._switches

    def _candidates(self, clues: _Clues) -> Iterator[Rules]:
        """Yields input rules for common sizes, and for sizes in the model's error messages."""
        sizes = list(_SIZES)
        for position, size in enumerate(sizes):
            samples = {
                spec.name: encoded_sample(self._graph, spec.name, min(size, _LARGEST_IMAGE))
                for spec in self._specs
                if spec.dtype == STRING
            }
            pictures = [[1, size, size, 3], [1, size, size, 1]] if size <= max(_SIZES) else []
            shapes = [[1, size], *pictures, [1, 8, size]]
            for shape, batch in itertools.product(shapes, self._batch_sizes(clues)):
                known_errors = len(self.errors)
                yield self._rules(_Sizes(batch, size, shape), samples, clues)
                for error in self.errors[known_errors:] if size in _SIZES else ():
                    numbers = dict.fromkeys(map(int, _NUMBER.findall(str(error))))
                    new = [
                        n for n in numbers if 0 < n <= _LARGEST_SIZE_FROM_ERROR and n not in sizes
                    ]
                    sizes[position + 1 : position + 1] = new[:2]

    def _batch_sizes(self, clues: _Clues) -> list[int]:
        if self._batch:
            return [self._batch]
        # An input with an unknown batch size must still agree with one that has a fixed size.
        fixed = [s.shape[0] for s in self._specs if s.shape and len(s.shape) > 1 and s.shape[0]]
        if clues.composites:
            return list(dict.fromkeys([*fixed[:1], _COMPOSITE_ROWS, 1]))
        has_few_ids = any(
            math.prod(size or _ENOUGH_IDS for size in spec.shape[1:]) < _ENOUGH_IDS
            for spec in self._specs
            if spec.name in clues.ids and spec.shape and spec.shape[0] is None
        )
        return list(dict.fromkeys([_ENOUGH_IDS if has_few_ids else 1, *fixed[:1], 1]))

    def _rules(
        self, sizes: _Sizes, samples: Mapping[str, tuple[str, bytes]], clues: _Clues
    ) -> Rules:
        structure: dict[str, object] = {}
        own_sizes: dict[str, _Sizes] = {}
        for composite in clues.composites:
            parts, count = composite.sample(sizes.batch, sizes.other)
            structure |= parts
            own_sizes |= dict.fromkeys(composite.values, _Sizes(count, sizes.other, [count]))
        rules: Rules = {}
        for spec in self._specs:
            own = own_sizes.get(spec.name, sizes)
            if spec.name in structure:
                rules[spec.name] = {"value": structure[spec.name]}
            elif found := clues.ids.get(spec.name):
                rules[spec.name] = _id_rule(spec, own, found)
            elif spec.dtype == STRING:
                rules[spec.name] = _string_rule(spec, own, *samples[spec.name])
            else:
                rules[spec.name] = _number_rule(spec, own)
        return rules


def _id_rule(spec: TensorSpec, sizes: _Sizes, found: Sequence[Lookup]) -> Rule:
    """Returns a rule for random ids that fit every lookup table and the input's dtype."""
    rule = _number_rule(spec, sizes)
    if "value" in rule and not any(lookup.is_table for lookup in found):
        return rule  # It is a switch, or a length that selects a sequence's last step.
    is_integer = spec.dtype.kind in "iu"
    most = np.iinfo(spec.dtype).max if is_integer else 2 ** (float_limits(spec.dtype).nmant + 1)
    low = max(0, *(lookup.ids.start for lookup in found))
    high = min(int(most) + 1, *(lookup.ids.stop for lookup in found))
    return {"random": "integers", "shape": sizes.shape_of(spec), "low": low, "high": high}


def _string_rule(spec: TensorSpec, sizes: _Sizes, kind: str, sample: bytes) -> Rule:
    """Returns a rule that fills a string input with `sample`, such as the bytes of a JPEG."""
    # An unknown rank is first tried as a batch of strings, and then as a single string.
    unknown_rank = [sizes.batch] if sizes.other == _SIZES[0] else []
    shape = _Sizes(sizes.batch, 2, unknown_rank).shape_of(spec)
    if kind == TEXT:
        return {"value": np.full(shape, sample.decode()).tolist()}
    if kind in (IMAGE, AUDIO) and shape == ([1] if spec.shape else []):
        return {kind: sample}
    np.save(file := io.BytesIO(), np.full(shape, sample))
    return {"file": file.getvalue()}


def _number_rule(spec: TensorSpec, sizes: _Sizes) -> Rule:
    """Returns a rule for a numeric input: constant for a scalar or a length, otherwise random."""
    if not spec.shape:
        switches = (v for word, v in _SWITCH_VALUES.items() if re.search(word, spec.name, re.I))
        if spec.dtype == np.bool_:
            return {"value": False}
        if (value := next(switches, 1 if spec.shape == () else None)) is not None:
            return {"value": float(value) if is_inexact(spec.dtype) else int(value)}
    shape = sizes.shape_of(spec)
    if len(shape) == 1 and spec.dtype.kind in "iu" and re.search(_LENGTH_NAMES, spec.name, re.I):
        return {"value": [sizes.other] * shape[0]}  # A random length of 0 would compute nothing.
    return {"random": "ranges", "shape": shape}
