"""Makes the array that a manifest asks for."""

from decimal import Decimal, InvalidOperation

import numpy as np

from persistor.errors import InputError
from persistor.inputs.array_files import holds_arrays, read_array
from persistor.inputs.audio import audio_batch
from persistor.inputs.fitting import fit
from persistor.inputs.images import image_batch
from persistor.inputs.random_arrays import random_array
from persistor.inputs.raw_files import file_bytes
from persistor.inputs.whole_numbers import exact_integer
from persistor.manifest.recipe import (
    AudioInput,
    EachInput,
    FileInput,
    ImageInput,
    Input,
    RandomInput,
)
from persistor.manifest.values import TRUTH
from persistor.tensors import STRING, TensorSpec, is_bfloat16, refuse_huge


def make_input(source: Input, spec: TensorSpec, seed: int, entry: str) -> np.ndarray:
    assert not isinstance(source, EachInput), "each of its cases has a rule of its own"
    if isinstance(source, AudioInput):
        return audio_batch(source, spec)
    if isinstance(source, ImageInput):
        return image_batch([file.path for file in source.files], source.preprocess, spec)
    if isinstance(source, RandomInput):
        return random_array(source, spec, seed, entry)
    if isinstance(source, FileInput):
        if spec.dtype == STRING and source.key is None and not holds_arrays(source.file.path):
            return file_bytes([source.file.path], spec)
        array = read_array(source.file.path, source.key, spec.name)
        refuse_huge(spec.name, array.shape)
        if array.dtype == np.dtype("V2") and is_bfloat16(spec.dtype):
            array = array.view(spec.dtype)  # numpy.save keeps only its size.
        return fit(np.array(array), spec)
    return fit(_typed(source.value, spec), spec)


def _typed(value: object, spec: TensorSpec) -> object:
    """Reads words such as `no` and `nan` as the input's dtype calls for."""
    if isinstance(value, list):
        return [_typed(item, spec) for item in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float) or spec.dtype == STRING:
        return value
    if isinstance(value, str) and spec.dtype == np.bool_ and value.lower() in TRUTH:
        return TRUTH[value.lower()]
    try:
        if spec.dtype.kind in "iu":
            # A float's shortest digits are those that were typed; its binary value may not be.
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
