"""Turns the real data of `persistor add --inputs PATH` into rules for a model's inputs."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from persistor.errors import InputError, UsageError, listed
from persistor.files import check_exists, shown
from persistor.inputs.data_files import array_names, read_array
from persistor.inputs.fitting import fits
from persistor.jobs.add_inputs import Rule, Rules
from persistor.manifest.input_rules import IMAGE_ENDINGS, EachInput
from persistor.tensors import STRING, TensorSpec, dtype_name, is_float, plain_name, shape_text

_KIND_OF_ENDING = {".wav": "audio", ".npy": "file"} | dict.fromkeys(IMAGE_ENDINGS, "image")
_HELD_OUT = re.compile("test|val", re.IGNORECASE)
_LABELS = re.compile(r"(^|_)(y|labels?|targets?|class(es)?)($|_)", re.IGNORECASE)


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
