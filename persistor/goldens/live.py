"""Makes fixtures in the caller's own process, from models that live there."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from persistor.atomic import recover
from persistor.compare import Tolerance
from persistor.errors import InputError, UsageError, listed
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.layout import PREVIEW_FILE
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.store import Store
from persistor.goldens.recipes import own_outputs, random_inputs, refuse_missing_feeds
from persistor.goldens.recording import Golden, make_golden
from persistor.graphdef.tensorflow import is_variable_update, tf
from persistor.inputs.fitting import fit
from persistor.models.library_settings.variables import library_variables
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions
from persistor.tensors import plain_name

# The record notes oneDNN, and the other two only choose a Keras.
_NOTED_VARIABLES = {"TF_ENABLE_ONEDNN_OPTS", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"}


def record_model(
    source: object,
    options: OpenOptions,
    inputs: object,
    outputs: Sequence[str] | None,
    intermediates: Sequence[str],
    tolerance: Tolerance,
    name: str,
) -> Golden:
    if variables := sorted(library_variables().keys() - _NOTED_VARIABLES):
        warnings.warn(
            f"{listed(variables)} may change the values, unlike under `persistor generate`. "
            "Unset such variables before Python starts.",
            stacklevel=3,
        )
    with contextlib.closing(open_model(source, replace(options, batch=inputs))) as model:
        names = [model.find_output(output) for output in outputs] if outputs else own_outputs(model)
        names = list(dict.fromkeys(names))
        arrays = (
            random_inputs(model, names, 0, name) if inputs is None else _fit(model, names, inputs)
        )
        return make_golden(model, arrays, names, intermediates, lambda _: tolerance)


def store_golden(store: Store, name: str, golden: Golden, fixture: Fixture) -> Path:
    """Replaces the fixture `name` with `fixture`, which is the golden's own or a part of it."""
    photos = [v for v in fixture.inputs.values() if v.dtype == np.uint8 and v.ndim == 4]
    preview = draw_preview(photos[0], fixture.predictions) if photos else None
    recover(store.root)
    folder = store.put(name, fixture, golden.provenance, {PREVIEW_FILE: preview} if preview else {})
    store.protect_line_ends()
    return folder


def tensor_name(tensor: object) -> str:
    if isinstance(tensor, tf.Variable) and is_variable_update(tensor):
        tensor = tensor.graph.as_graph_element(tensor)  # An update stands for the read after it.
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise UsageError(
            f"a {type(tensor).__name__} is not one tensor of a graph. Give dense tensors, or names."
        )
    return plain_name(name)


def _fit(model: Model, outputs: Sequence[str], inputs: object) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        needed = [spec.name for spec in model.open_inputs(outputs) if not spec.has_default]
        if len(needed) != 1:
            raise InputError(f"give `inputs` as arrays by name, for {listed(needed)}.")
        inputs = {needed[0]: inputs}
    arrays = {}
    for spelling, values in inputs.items():
        spec = model.find_input(tensor_name(spelling))
        if spec.name in arrays:
            raise InputError(f"'{spelling}' is the input '{spec.name}' again. Keep one.")
        arrays[spec.name] = fit(values, spec)
    refuse_missing_feeds(model, outputs, arrays)
    return dict(sorted(arrays.items()))
