"""Makes a model input as the manifest describes it: from a value, random numbers or a file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation

import numpy as np

from persistor.errors import InputError
from persistor.inputs.data_files import audio_batch, file_bytes, holds_arrays, read_array
from persistor.inputs.fitting import check_shape, exact_integer, fit, fits
from persistor.inputs.preprocessing import image_batch
from persistor.manifest.input_rules import EachInput
from persistor.manifest.nodes import TRUTH
from persistor.manifest.spec import (
    ALL_SPECIAL,
    AudioInput,
    FileInput,
    ImageInput,
    Input,
    RandomInput,
    ValueInput,
)
from persistor.tensors import (
    MAX_RUNS,
    STRING,
    TensorSpec,
    check_tensor_size,
    float_limits,
    is_bfloat16,
    is_inexact,
    shape_text,
)

# `special` replaces one value in this many, or more if each special value needs a place.
_SPECIAL_SPACING = 4


def make_input(source: Input, spec: TensorSpec, seed: int, entry: str, run: int = 0) -> np.ndarray:
    """Returns the array for the model input `spec`. Only random values use the other arguments."""
    assert not isinstance(source, EachInput), "`each` is expanded into cases before this"
    if isinstance(source, AudioInput):
        return audio_batch(source, spec)
    if isinstance(source, ImageInput):
        return image_batch([file.path for file in source.files], source.preprocess, spec)
    if isinstance(source, RandomInput):
        return _random_array(source, spec, [seed, entry, spec.name, *([run] if run else [])])
    if isinstance(source, FileInput):
        if spec.dtype == STRING and source.key is None and not holds_arrays(source.file.path):
            return file_bytes([source.file.path], spec)
        array = read_array(source.file.path, source.key, spec.name, spec)
        check_tensor_size(spec.name, array.shape)
        if array.dtype == np.dtype("V2") and is_bfloat16(spec.dtype):
            array = array.view(spec.dtype)  # numpy.save stores bfloat16 as two raw bytes.
        return fit(np.array(array), spec)
    return fit(_parsed_value(source.value, spec), spec)


def make_per_run(
    source: ImageInput | AudioInput | FileInput | ValueInput, spec: TensorSpec
) -> list[np.ndarray]:
    """Returns one array for each run, for an input with the option `per_run`."""
    if isinstance(source, ImageInput | AudioInput):
        return [make_input(replace(source, files=(f,)), spec, 0, "") for f in source.files]
    if isinstance(source, ValueInput):
        items = source.value if isinstance(source.value, list) else []
        _check_run_count(len(items), spec)
        # Each item is converted alone, because the shapes may differ from run to run.
        rows = [make_input(ValueInput(item), replace(spec, shape=None), 0, "") for item in items]
    else:
        if spec.dtype == STRING and not holds_arrays(source.file.path):
            _check_run_count(0, spec)
        array = make_input(source, replace(spec, shape=None), 0, "")
        _check_run_count(len(array) if array.ndim else 0, spec)
        rows = [array[run, ...] for run in range(len(array))]
    return [_fit_row(row, run, spec) for run, row in enumerate(rows)]


def _check_run_count(count: int, spec: TensorSpec) -> None:
    if not 0 < count <= MAX_RUNS:
        raise InputError(
            f"input '{spec.name}' has the option `per_run`, and its data has {count:,} rows. Give "
            f"an array whose first axis has one row for each run, from 1 to {MAX_RUNS:,}."
        )


def _fit_row(row: np.ndarray, run: int, spec: TensorSpec) -> np.ndarray:
    """Returns the array for one run. A row without the batch dimension becomes a batch of 1."""
    for array in (row, row[np.newaxis]):
        if fits(array.shape, spec):
            return array
    raise InputError(
        f"input '{spec.name}' takes shape {shape_text(spec.shape)}, and run {run} would get "
        f"{shape_text(row.shape)}. With the option `per_run`, the first axis of the data counts "
        "the runs, and the other axes must fit the input."
    )


def _parsed_value(value: object, spec: TensorSpec) -> object:
    """Converts words such as `no` and `nan` to values of the input's dtype."""
    if isinstance(value, list):
        return [_parsed_value(item, spec) for item in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float) or spec.dtype == STRING:
        return value
    if isinstance(value, str) and spec.dtype == np.bool_ and value.lower() in TRUTH:
        return TRUTH[value.lower()]
    try:
        if spec.dtype.kind in "iu":
            # str() gives the digits that the user typed. The float's binary value may differ.
            return spec.dtype.type(exact_integer(Decimal(str(value)), spec))
        if not isinstance(value, str) and abs(value) < 2**63:
            return value
        return complex(value) if spec.dtype.kind == "c" else float(value)
    except InputError:
        raise
    except (ValueError, InvalidOperation) as error:
        raise InputError(
            f"input '{spec.name}' takes dtype {spec.dtype.name}, and was given the text '{value}'."
        ) from error


def _random_array(source: RandomInput, spec: TensorSpec, seeds: list[int | str]) -> np.ndarray:
    """Draws values that depend only on `seeds`, and so are the same on every machine."""
    if spec.dtype == STRING:
        raise InputError(
            f"input '{spec.name}' takes text, which cannot be random. Set `value` in the manifest."
        )
    shape = _model_shape(spec) if source.shape is None else source.shape
    check_tensor_size(spec.name, shape)
    check_shape(shape, spec)
    key = hashlib.sha256(json.dumps(seeds).encode()).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(key)))
    if source.distribution == "integers" or not is_inexact(spec.dtype):
        values = _integers(generator, source, spec, shape)
    else:
        values = _floats(generator, source, spec, shape)
        if spec.dtype.kind == "c":
            values = values + 1j * _floats(generator, source, spec, shape)
    if source.special is None:
        return fit(values, spec)
    return _with_special_values(fit(values, spec), source.special, generator, spec.name)


def _model_shape(spec: TensorSpec) -> tuple[int, ...]:
    if spec.shape is None:
        raise InputError(
            f"input '{spec.name}' has an unknown rank. In the manifest, set it under `inputs` to "
            "something like {random: uniform, shape: [1, 8]}, or to {value: ...} if it is a scalar."
        )
    shape = [1 if axis == 0 and size is None else size for axis, size in enumerate(spec.shape)]
    if None in shape:
        example = shape_text(8 if size is None else size for size in shape)
        raise InputError(
            f"dimension {shape.index(None)} of input '{spec.name}' {shape_text(spec.shape)} is "
            f"unknown. Set it under `inputs`, as in {{random: uniform, shape: {example}}}."
        )
    return tuple(size for size in shape if size is not None)


def _bounds(source: RandomInput, spec: TensorSpec, default_high: float) -> tuple[float, float]:
    low = 0 if source.low is None else source.low
    high = default_high if source.high is None else source.high
    if low >= high:
        raise InputError(
            f"input '{spec.name}': low ({low}) must be below high ({high}). Set both options."
        )
    return low, high


def _floats(
    generator: np.random.Generator, source: RandomInput, spec: TensorSpec, shape: tuple[int, ...]
) -> np.ndarray:
    kind = np.float64 if spec.dtype in (np.float64, np.complex128) else np.float32
    if source.distribution == "normal":
        values = generator.standard_normal(shape, kind)
        scale, offset = 1 if source.std is None else source.std, source.mean or 0
    else:
        values = generator.random(shape, kind)
        offset, high = _bounds(source, spec, 1)
        scale = high - offset
    # These are two steps, because a fused multiply-add gives other bits on some CPUs.
    # Without the casts, NumPy 1 would compute with a large number in float64.
    with np.errstate(all="ignore"):
        values *= kind(scale)
        values += kind(offset)
    if not np.isfinite(values).all():
        raise InputError(
            f"input '{spec.name}': its random range overflows {kind.__name__}. "
            "Set a smaller range in the manifest."
        )
    return values


def _integers(
    generator: np.random.Generator, source: RandomInput, spec: TensorSpec, shape: tuple[int, ...]
) -> np.ndarray:
    low, high = _bounds(source, spec, 256 if spec.dtype == np.uint8 else 2)
    kind = np.dtype(np.int64) if is_inexact(spec.dtype) else spec.dtype
    least, most = (0, 1) if kind == np.bool_ else (np.iinfo(kind).min, np.iinfo(kind).max)
    if source.distribution == "normal" or low % 1 or high % 1 or low < least or high > most + 1:
        raise InputError(
            f"input '{spec.name}' has dtype {spec.dtype.name}. Use `random: integers`, with whole "
            f"numbers from {least} to {most + 1} for the options `low` and `high`."
        )
    return generator.integers(int(low), int(high), shape, kind)


def _with_special_values(
    values: np.ndarray, wanted: Sequence[str | float], generator: np.random.Generator, name: str
) -> np.ndarray:
    known = _named_values(values.dtype)
    items = list(known) if tuple(wanted) == ALL_SPECIAL else wanted
    if unknown := [item for item in items if isinstance(item, str) and item not in known]:
        raise InputError(
            f"input '{name}' has dtype {values.dtype.name}, which has no value '{unknown[0]}'. "
            f"The option `special` can list numbers and these names: {', '.join(known)}."
        )
    if values.size < len(items):
        raise InputError(
            f"input '{name}' has {values.size} values, too few for {len(items)} special ones. "
            "In the manifest, set a larger `shape`, or list fewer values under `special`."
        )
    scalar = TensorSpec(name, values.dtype, ())
    special = [known[item] if isinstance(item, str) else fit(item, scalar) for item in items]
    count = max(values.size // _SPECIAL_SPACING, len(special))
    places = np.argsort(generator.random(values.size), kind="stable")[:count]
    mixed = values.copy()
    mixed.reshape(-1)[places] = np.resize(np.array(special, values.dtype), count)
    return mixed


def _named_values(dtype: np.dtype) -> dict[str, float]:
    if is_inexact(dtype):
        limits = float_limits(dtype)
        ends = {"min": float(limits.min), "max": float(limits.max), "tiny": float(limits.tiny)}
        return {"nan": np.nan, "inf": np.inf, "-inf": -np.inf, "zero": 0.0, "-zero": -0.0, **ends}
    if dtype == np.bool_:
        return {"min": False, "max": True}
    return {"zero": 0, "min": int(np.iinfo(dtype).min), "max": int(np.iinfo(dtype).max)}
