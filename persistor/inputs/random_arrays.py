"""Seeded random inputs."""

import hashlib
import json

import numpy as np

from persistor.errors import InputError
from persistor.inputs.fitting import fit, refuse_wrong_shape
from persistor.inputs.special_values import with_special_values
from persistor.manifest.recipe import RandomInput
from persistor.tensors import STRING, TensorSpec, is_inexact, refuse_huge, shape_text


def random_array(source: RandomInput, spec: TensorSpec, seed: int, entry: str) -> np.ndarray:
    """Values that depend on the seed and the two names alone."""
    if spec.dtype == STRING:
        raise InputError(f"input '{spec.name}' takes text, which is not drawn. Give it a `value`.")
    shape = _model_shape(spec) if source.shape is None else source.shape
    refuse_huge(spec.name, shape)
    refuse_wrong_shape(shape, spec)
    key = hashlib.sha256(json.dumps([seed, entry, spec.name]).encode()).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(key)))
    if source.distribution == "integers" or not is_inexact(spec.dtype):
        values = _integers(generator, source, spec, shape)
    else:
        values = _floats(generator, source, spec, shape)
        if spec.dtype.kind == "c":
            values = values + 1j * _floats(generator, source, spec, shape)
    if source.special is None:
        return fit(values, spec)
    return with_special_values(fit(values, spec), source.special, generator, spec.name)


def _model_shape(spec: TensorSpec) -> tuple[int, ...]:
    if spec.shape is None:
        raise InputError(
            f"input '{spec.name}' has an unknown rank. Give it a shape under `inputs`, as in "
            "{random: uniform, shape: [1, 8]}, or a {value: ...} if it is a switch."
        )
    shape = [1 if axis == 0 and size is None else size for axis, size in enumerate(spec.shape)]
    if None in shape:
        example = shape_text(8 if size is None else size for size in shape)
        raise InputError(
            f"dimension {shape.index(None)} of input '{spec.name}' {shape_text(spec.shape)} is "
            f"unknown. Give it under `inputs`, as in {{random: uniform, shape: {example}}}."
        )
    return tuple(size for size in shape if size is not None)


def _bounds(source: RandomInput, spec: TensorSpec, default_high: float) -> tuple[float, float]:
    low = 0 if source.low is None else source.low
    high = default_high if source.high is None else source.high
    if low >= high:
        raise InputError(f"input '{spec.name}': low is {low} and high is {high}. Give both.")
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
    # Two rounded steps: a fused multiply-add would give other bits on some CPUs.
    # Both in `kind`, or NumPy 1 would take a large number through float64.
    with np.errstate(all="ignore"):
        values *= kind(scale)
        values += kind(offset)
    if not np.isfinite(values).all():
        raise InputError(f"input '{spec.name}': its range overflows {kind.__name__}. Narrow it.")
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
            f"numbers from {least} to {most + 1} for low and high."
        )
    return generator.integers(int(low), int(high), shape, kind)
