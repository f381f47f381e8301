"""Makes fixtures in the caller's own process, from a model's path or object."""

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import InputError, UsageError, listed
from persistor.goldens.diff import Golden
from persistor.goldens.feeds import completed, default_feeds, feeds_from_arrays, find_state
from persistor.goldens.opening import own_outputs
from persistor.goldens.recording import Contents, record
from persistor.graphdef.tensorflow import is_variable_update, tf
from persistor.inputs.fitting import fit
from persistor.models.library_settings import library_variables
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions
from persistor.tensors import MAX_RUNS, plain_name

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
    *,
    runs: int | None = None,
    state: Mapping[str, str] | None = None,
    allow_weak: bool = False,
    is_plain: bool = False,
) -> Golden:
    """Runs a model to make a golden. By default, it gets random inputs and its own outputs.

    `inputs` may be a list of dicts, one for each run. With `is_plain` the golden has one run and
    only the tensors that were asked for, whatever their values.
    """
    if outputs is not None and not outputs:
        raise UsageError("`outputs` is empty. Pass an output, or pass None for the model's own.")
    if variables := sorted(library_variables().keys() - _NOTED_VARIABLES):
        warnings.warn(
            f"the environment sets {listed(variables)}, which may change the values. To get the "
            "same values as `persistor generate`, unset such variables before Python starts.",
            stacklevel=3,
        )
    is_per_run = isinstance(inputs, list | tuple) and any(isinstance(i, Mapping) for i in inputs)
    given = list(cast(Sequence[object], inputs)) if is_per_run else [inputs]
    _check_run_count(runs, len(given) if is_per_run else None)
    with contextlib.closing(open_model(source, replace(options, batch=given[0]))) as model:
        found = [model.find_output(str(getattr(o, "name", o))) for o in outputs or ()]
        pairs = find_state(model, state or {})
        names = list(dict.fromkeys([*(found or own_outputs(model)), *pairs.values()]))
        if inputs is None:
            feeds = default_feeds(model, names, name, pairs)
        else:
            feeds = feeds_from_arrays(
                [_fit(model, names, pairs, arrays) for arrays in given], pairs
            )
        runs = len(given) if is_per_run else 1 if is_plain else runs
        feeds = completed(replace(feeds, state=pairs, runs=runs), model, names)
        contents = Contents(
            names,
            lambda _: tolerance,
            intermediates,
            allowed_weak=names if allow_weak else (),
            is_plain=is_plain,
        )
        return record(model, feeds, contents)


def _check_run_count(runs: object, given: int | None) -> None:
    count = given if runs is None else runs
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_RUNS):
        raise UsageError(f"`runs` is {count!r}. It must be a whole number from 1 to {MAX_RUNS:,}.")
    if given not in (None, count):
        raise UsageError(
            f"`inputs` has values for {given:,} runs, and `runs` is {runs}. Leave out `runs`."
        )


def tensor_name(tensor: object) -> str:
    if isinstance(tensor, tf.Variable) and is_variable_update(tensor):
        tensor = tensor.graph.as_graph_element(tensor)  # It means the value after the update.
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise UsageError(
            f"a {type(tensor).__name__} is not one tensor of a graph. Pass dense tensors or names."
        )
    return plain_name(name)


def _fit(
    model: Model, outputs: Sequence[str], state: Collection[str], inputs: object
) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        needed = [spec.name for spec in model.open_inputs(outputs, state) if not spec.has_default]
        if len(needed) != 1:
            raise InputError(f"pass `inputs` as a dict of arrays, with the keys {listed(needed)}.")
        inputs = {needed[0]: inputs}
    arrays = {}
    for given, values in inputs.items():
        spec = model.find_input(tensor_name(given))
        if spec.name in arrays:
            raise InputError(f"`inputs` lists '{spec.name}' again, as '{given}'. Remove one.")
        arrays[spec.name] = fit(values, spec)
    return arrays
