"""Makes the array that a manifest asks for."""

from typing import Any

import numpy as np

from persistor.errors import InputError
from persistor.inputs.array_files import read_array
from persistor.inputs.fitting import fit
from persistor.inputs.images import image_batch
from persistor.inputs.random_arrays import random_array
from persistor.manifest.recipe import FileInput, ImageInput, Input, RandomInput
from persistor.manifest.values import TRUTH
from persistor.tensors import STRING, TensorSpec, is_bfloat16, refuse_huge


def make_input(source: Input, spec: TensorSpec, seed: int, entry: str) -> np.ndarray:
    if isinstance(source, ImageInput):
        return image_batch([file.path for file in source.files], source.preprocess, spec)
    if isinstance(source, RandomInput):
        return random_array(source, spec, seed, entry)
    if isinstance(source, FileInput):
        array = read_array(source.file.path, source.key, spec.name)
        refuse_huge(spec.name, array.shape)
        if array.dtype == np.dtype("V2") and is_bfloat16(spec.dtype):
            array = array.view(spec.dtype)  # numpy.save keeps only its size.
        return fit(np.array(array), spec)
    return fit(_typed(source.value, spec), spec)


def _typed(value: Any, spec: TensorSpec) -> Any:
    """Reads words such as `no` and `nan` as the input's dtype calls for."""
    if isinstance(value, list):
        return [_typed(item, spec) for item in value]
    if isinstance(value, int) and spec.dtype == np.uint64 and 0 <= value < 2**64:
        return np.uint64(value)  # NumPy would make floats of small and large ones together.
    if not isinstance(value, str) or spec.dtype == STRING:
        return value
    if spec.dtype == np.bool_ and value.lower() in TRUTH:
        return TRUTH[value.lower()]
    try:
        return complex(value) if spec.dtype.kind == "c" else float(value)
    except ValueError as error:
        raise InputError(
            f"input '{spec.name}' takes dtype {spec.dtype.name}, and was given the text '{value}'."
        ) from error
