"""Makes fixtures in the caller's own process, from a model's path or object."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import InputError, UsageError, listed
from persistor.goldens.diff import Golden
from persistor.goldens.opening import check_all_fed, own_outputs, random_inputs
from persistor.goldens.recording import make_golden
from persistor.graphdef.tensorflow import is_variable_update, tf
from persistor.inputs.fitting import fit
from persistor.models.library_settings import library_variables
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions
from persistor.tensors import plain_name

# These variables need no warning: fixture.json records oneDNN, and the others only choose a Keras.
_NOTED_VARIABLES = {"TF_ENABLE_ONEDNN_OPTS", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"}


def record_model(
    source: object,
    options: OpenOptions,
    inputs: object,
    outputs: Sequence[object] | None,
    intermediates: Sequence[str],
    tolerance: Tolerance,
    name: str,
) -> Golden:
    """Runs a model to make a golden. By default, it gets random inputs and its own outputs."""
    if outputs is not None and not outputs:
        raise UsageError("`outputs` is empty. Pass an output, or pass None for the model's own.")
    if variables := sorted(library_variables().keys() - _NOTED_VARIABLES):
        warnings.warn(
            f"the environment sets {listed(variables)}, which may change the values. To get the "
            "same values as `persistor generate`, unset such variables before Python starts.",
            stacklevel=3,
        )
    with contextlib.closing(open_model(source, replace(options, batch=inputs))) as model:
        found = [model.find_output(str(getattr(o, "name", o))) for o in outputs or ()]
        names = list(dict.fromkeys(found or own_outputs(model)))
        arrays = (
            random_inputs(model, names, 0, name) if inputs is None else _fit(model, names, inputs)
        )
        return make_golden(model, arrays, names, intermediates, lambda _: tolerance)


def tensor_name(tensor: object) -> str:
    if isinstance(tensor, tf.Variable) and is_variable_update(tensor):
        tensor = tensor.graph.as_graph_element(tensor)  # It means the value after the update.
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise UsageError(
            f"a {type(tensor).__name__} is not one tensor of a graph. Pass dense tensors or names."
        )
    return plain_name(name)


def _fit(model: Model, outputs: Sequence[str], inputs: object) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        needed = [spec.name for spec in model.open_inputs(outputs) if not spec.has_default]
        if len(needed) != 1:
            raise InputError(f"pass `inputs` as a dict of arrays, with the keys {listed(needed)}.")
        inputs = {needed[0]: inputs}
    arrays = {}
    for given, values in inputs.items():
        spec = model.find_input(tensor_name(given))
        if spec.name in arrays:
            raise InputError(f"`inputs` lists '{spec.name}' again, as '{given}'. Remove one.")
        arrays[spec.name] = fit(values, spec)
    check_all_fed(model, outputs, arrays)
    return dict(sorted(arrays.items()))
