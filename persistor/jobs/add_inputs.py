"""Writes the rules under `inputs` for `persistor add`, from guesses or from real data.

A guess gives every unknown dimension one size, and the batch another. The graph supplies *clues*
about valid values: which inputs are ids into a table, and which form a sparse or ragged tensor.
`read_samples` makes the rules for the data that `--inputs PATH` names.
"""

import glob
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from persistor.errors import InputError, UsageError, listed
from persistor.files import check_exists, shown
from persistor.graphdef.index_inputs import Lookup, lookups
from persistor.graphdef.structured_inputs import (
    AUDIO,
    IMAGE,
    TEXT,
    Composite,
    composites,
    encoded_sample,
)
from persistor.inputs.data_files import array_names, read_array
from persistor.inputs.fitting import fits
from persistor.manifest.input_rules import IMAGE_ENDINGS, EachInput
from persistor.models.protocol import Model
from persistor.models.training_mode import inference_switches
from persistor.tensors import (
    STRING,
    TensorSpec,
    dtype_name,
    float_limits,
    is_float,
    is_inexact,
    plain_name,
    shape_text,
)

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

_KIND_OF_ENDING = {".wav": "audio", ".npy": "file"} | dict.fromkeys(IMAGE_ENDINGS, "image")
_HELD_OUT = re.compile("test|val", re.IGNORECASE)
_LABELS = re.compile(r"(^|_)(y|labels?|targets?|class(es)?)($|_)", re.IGNORECASE)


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


@dataclass(frozen=True)
class Samples:
    rules: Rules = field(default_factory=dict)
    batch: int | None = None
    """The number of samples in one run, which the guesses for the other inputs must match."""
    labels: Rule | None = None


def read_samples(
    path: Path, specs: Sequence[TensorSpec], label_of: Callable[[Path], str]
) -> Samples:
    """Pairs the data at `path` with model inputs. `label_of` gives a path for the manifest."""
    check_exists(path, UsageError)
    if path.is_dir():
        return _from_folder(path, specs, label_of(path))
    if (kind := _KIND_OF_ENDING.get(path.suffix.lower())) in ("image", "audio"):
        spec, options = _input_for_files(kind, specs, path)
        return Samples({spec.name: {kind: label_of(path), **options}}, 1)
    return _from_arrays(path, specs, label_of(path))


def _from_folder(folder: Path, specs: Sequence[TensorSpec], label: str) -> Samples:
    """Makes a case of each file in `folder`, or else of each file in its subfolders."""
    for pattern in ("*", "**/*"):
        try:
            files = EachInput(folder, (pattern,)).files()
        except InputError:
            continue
        if endings := {f.path.suffix.lower() for f in files} & _KIND_OF_ENDING.keys():
            break
    else:
        raise InputError(
            f"--inputs: {shown(folder)} has no pictures, WAV files or .npy files. "
            "Pass a folder of those, or an .npz file."
        )
    kinds = {_KIND_OF_ENDING[ending] for ending in endings}
    # Labels often lie beside the pictures or clips as a .npy file.
    kind = next(kind for kind in ("image", "audio", "file") if kind in kinds)
    if {"image", "audio"} <= kinds:
        raise InputError(
            f"--inputs: {shown(folder)} has both pictures and WAV files. "
            "Put the ones that the model takes in a folder of their own."
        )
    globs = [
        f"{glob.escape(label)}/{pattern}{e}" for e in sorted(endings) if _KIND_OF_ENDING[e] == kind
    ]
    spec, options = _input_for_files(kind, specs, folder)
    return Samples({spec.name: {"each": globs[0] if len(globs) == 1 else globs, **options}}, 1)


def _input_for_files(kind: str, specs: Sequence[TensorSpec], path: Path) -> tuple[TensorSpec, Rule]:
    """Returns the one input that takes pictures, audio or arrays, and the options of its rule."""

    def takes(spec: TensorSpec) -> bool:
        if spec.dtype == STRING or spec.shape is None:
            return True
        if kind == "image":
            return len(spec.shape) in (3, 4) or len(specs) == 1
        return bool(spec.shape) and (kind == "file" or is_float(spec.dtype))

    candidates = list(filter(takes, specs))
    candidates = [spec for spec in candidates if spec.shape is not None] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"--inputs: cannot tell which input takes {shown(path)}. {_inputs_text(specs)} "
            "Pass an .npz file with an array for each input, under that input's name."
        )
    [spec] = candidates
    if kind == "image" and is_float(spec.dtype):
        return spec, {"preprocess": {"range": [0, 255]}}  # It is a guess, so the entry shows it.
    if kind == "audio" and spec.dtype != STRING:
        *others, longest = sorted([1, *(size for size in spec.shape or () if size)])
        is_stereo = 2 in (*others, longest)
        return spec, ({"samples": longest} if longest > 2 else {}) | {"mono": not is_stereo}
    return spec, {}


def _from_arrays(path: Path, specs: Sequence[TensorSpec], label: str) -> Samples:
    keys = array_names(path)
    arrays = {key: read_array(path, key) for key in keys} if keys else {"": read_array(path)}
    pairs = {spec: key for spec in specs for key in arrays if plain_name(key) == spec.name}
    if misfit := next((s for s, key in pairs.items() if not _suits(arrays[key], s)), None):
        raise InputError(
            f"--inputs: the array '{pairs[misfit]}' of {shown(path)} does not fit the input of "
            f"that name. {_arrays_text(arrays)} {_inputs_text(specs)} Reshape the data, and save "
            "it again."
        )
    unnamed = [spec for spec in specs if spec not in pairs and spec.shape != ()]
    for spec in unnamed:
        free = [key for key in arrays if key not in pairs.values() and _suits(arrays[key], spec)]
        free = [key for key in free if _HELD_OUT.search(key)] or free
        rivals = [other for other in unnamed if free and _suits(arrays[free[0]], other)]
        if len(free) == 1 and rivals == [spec]:
            pairs[spec] = free[0]
        elif free:
            raise InputError(
                f"--inputs: cannot tell which array of {shown(path)} belongs to which input. "
                f"{_arrays_text(arrays)} {_inputs_text(specs)} Save each array under the name of "
                "its input."
            )
    if not pairs:
        raise InputError(
            f"--inputs: no array of {shown(path)} fits an input. {_arrays_text(arrays)} "
            f"{_inputs_text(specs)} Reshape the data, and save it again."
        )
    rules: Rules = {}
    for spec, key in pairs.items():
        is_per_run = not fits(arrays[key].shape, spec)
        rules[spec.name] = {"file": label} | ({"key": key} if key else {})
        rules[spec.name] |= {"per_run": True} if is_per_run else {}
    if any("per_run" in rule for rule in rules.values()):
        count = max(len(arrays[pairs[s]]) for s in pairs if "per_run" in rules[s.name])
        for spec, key in pairs.items():  # An input with a free batch size follows the others.
            rules[spec.name] |= {"per_run": True} if arrays[key].shape[:1] == (count,) else {}
        batch = 1
    else:
        batch = count = max(len(np.atleast_1d(arrays[key])) for key in pairs.values())
    others = {key: values for key, values in arrays.items() if key not in pairs.values()}
    labels = _labels_key(others, count)
    return Samples(rules, batch, {"file": label, "key": labels} if labels else None)


def _suits(array: np.ndarray, spec: TensorSpec) -> bool:
    """Whether `array` is a value of the input `spec`, or has one such value for each run."""
    if (array.dtype.kind in "SU") != (spec.dtype == STRING):
        return False
    shapes = (array.shape, array.shape[1:], (1, *array.shape[1:]))
    return any(fits(shape, spec) for shape in shapes)


def _labels_key(arrays: Mapping[str, np.ndarray], count: int) -> str | None:
    """Returns the key of the only array that has a class for each of `count` samples."""
    keys = [
        key
        for key, values in arrays.items()
        if _LABELS.search(key) and values.dtype.kind in "iu" and values.size == count
    ]
    keys = [key for key in keys if _HELD_OUT.search(key)] or keys
    return keys[0] if len(keys) == 1 else None


def _arrays_text(arrays: Mapping[str, np.ndarray]) -> str:
    texts = (f"{key or 'an array'} {shape_text(array.shape)}" for key, array in arrays.items())
    return f"The file has {listed(texts)}."


def _inputs_text(specs: Sequence[TensorSpec]) -> str:
    texts = (f"'{s.name}' ({dtype_name(s.dtype)} {shape_text(s.shape)})" for s in specs)
    return f"The model takes {listed(texts) or 'no input'}."
