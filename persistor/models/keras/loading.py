"""Opens a live Keras model, or loads a file with the library of the Keras version that wrote it."""

import contextlib
import copy
import json
import random
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TypeGuard, cast

from persistor.errors import ModelError
from persistor.models import keras_internals
from persistor.models.causes import KerasEvent, KerasRemark
from persistor.models.keras.files import (
    KerasFile,
    KerasFormat,
    load_weights,
    mappings,
    missing_weights_error,
    read_keras_file,
    staged,
    trained_on_theano,
)
from persistor.models.keras.libraries import (
    describe_keras_error,
    file_settings,
    library_for,
    library_of,
)
from persistor.models.keras.model import KerasModel
from persistor.models.keras.stored_code import (
    check_stored_code,
    default_imports,
    lambda_imports,
    replace_lambdas,
    undefined_name_advice,
)
from persistor.models.keras_internals import Config, CustomObjects, LiveModel, is_keras3
from persistor.models.protocol import OpenOptions
from persistor.results import Cause

_UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown [\w ]+: |Could not (?:locate|deserialize) (?:class|function) "
    r"|Unknown activation function |Could not interpret [\w ]+ identifier: (?:\{.*?'config': )?)"
    r"'?([\w>.]*\w)"
)


def is_keras_model(candidate: object) -> TypeGuard[LiveModel]:
    library = library_of(candidate)
    return library is not None and isinstance(candidate, library.Model)


def open_keras_model(model: LiveModel, options: OpenOptions) -> KerasModel:
    """Wraps an in-memory Keras model, and loads `options.weights` into that model if given."""
    if options.weights is not None:
        load_weights(model, options.weights, "the Keras model")
    return KerasModel(model, "the Keras model", options)


def open_keras_file(path: Path, options: OpenOptions) -> KerasModel:
    file = read_keras_file(path)
    library = library_for(file.generation)
    objects = _custom_objects(file, library, options.custom_objects)
    try:
        config = copy.deepcopy(file.config)
        replace_lambdas(config, objects)
        known = {*objects, *library.saving.get_custom_objects()}
        check_stored_code(config, path.name, known, options.trust)
        with (
            file_settings(library),
            keras_internals.safe_mode(not options.trust),
            lambda_imports(library, objects),
            _as_in_a_new_process(),
        ):
            if not is_keras3(library):
                return _load_older(library, file, config, objects, options)
            objects |= _bare_ops(library, config) if file.format is KerasFormat.HDF5 else {}
            model = _load_with(library, file, config, objects, options)
            return KerasModel(model, path.name, options, is_file=True)
    except ModelError:
        raise
    except Exception as error:
        raise _loading_error(error, file) from error


@contextlib.contextmanager
def _as_in_a_new_process() -> Iterator[None]:
    # Layers draw their seeds from Python's generator.
    state = random.getstate()
    random.seed(0)
    try:
        with keras_internals.fresh_names(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(state)


def _custom_objects(
    file: KerasFile, library: ModuleType, given: CustomObjects
) -> dict[str, object]:
    """Returns the custom objects in `given`, plus aliases for the file's `package>name` forms."""
    for name, value in given.items():
        own = library_of(value)
        if own is not None and own is not library:
            raise ModelError(
                f"the custom object '{name}' is built on {own.__name__}, but {file.path.name} was "
                f"written by Keras {file.generation}, which {library.__name__} loads. Derive the "
                f"object's class from {library.__name__}.layers.Layer."
            )
    texts = (text for part in mappings(file.config) for text in part.values())
    registered = {text for text in texts if isinstance(text, str) and ">" in text}
    aliases = {name: given[short] for name in registered if (short := name.split(">")[-1]) in given}
    return {**aliases, **given}


def _bare_ops(library: ModuleType, config: Config) -> dict[str, type]:
    """Returns custom objects for ops such as `x * 2`, which Keras 3 cannot load from HDF5.

    Some ops have the name of a layer class, so each op is also renamed in `config`.
    """
    ops = keras_internals.op_classes(library)
    found = {}
    for part in mappings(config):
        is_op = "inbound_nodes" in part and "trainable" not in part["config"]
        if is_op and part["class_name"] in ops:
            found[f"ops>{part['class_name']}"] = ops[part["class_name"]]
            part["class_name"] = f"ops>{part['class_name']}"
    return found


def _load_older(
    library: ModuleType,
    file: KerasFile,
    config: Config,
    objects: CustomObjects,
    options: OpenOptions,
) -> KerasModel:
    # These subclass tf-keras's layers, and importing that takes seconds.
    from persistor.models.keras import old_layers, old_models

    weights = options.weights or file.path
    is_theano = trained_on_theano(weights)
    # As custom objects, they win over the globals of the module that a Lambda names.
    objects = {**default_imports(library), **objects}
    if file.generation == 1:
        has_weights = options.weights or file.format is KerasFormat.HDF5
        model, model_warnings = old_models.translate_keras1(
            config, weights if has_weights else None, is_theano, objects, file.path.name
        )
        notes: list[Cause] = [KerasRemark(KerasEvent.TRANSLATED_FROM_KERAS_1)]
    else:
        notes = old_models.update_keras2(config)
        theano_layers = old_layers.THEANO_LAYERS if is_theano else {}
        objects = {"Merge": old_layers.MergeLoader, **theano_layers, **objects}
        model = _load_with(library, file, config, objects, options)
        model_warnings = []
    if is_theano:
        model_warnings += old_layers.padding_warnings(model)
        if old_layers.flip_kernels(model):
            notes.append(KerasRemark(KerasEvent.THEANO_KERNELS_FLIPPED))
    return KerasModel(
        model, file.path.name, options, tuple(notes), tuple(model_warnings), is_file=True
    )


def _load_with(
    library: ModuleType,
    file: KerasFile,
    config: Config,
    objects: CustomObjects,
    options: OpenOptions,
) -> LiveModel:
    safe = not options.trust
    if file.format is not KerasFormat.JSON:
        changed = None if config == file.config else config
        with staged(file.path, file.format.value, changed) as path:
            model = library.models.load_model(str(path), objects, compile=False, safe_mode=safe)
    elif is_keras3(library) or "module" in config:
        model = library.saving.deserialize_keras_object(config, objects, safe_mode=safe)
    else:
        model = library.models.model_from_json(json.dumps(config), objects)
    if not isinstance(model, library.Model):
        raise ModelError(
            f"{file.path.name} holds a {type(model).__name__}, not a whole model. Save a "
            "`keras.Model`."
        )
    if options.weights is not None:
        load_weights(model, options.weights, file.path.name)
    elif file.format is KerasFormat.JSON and model.weights:
        raise missing_weights_error(file.path.name)
    return cast(LiveModel, model)


def _loading_error(error: Exception, file: KerasFile) -> ModelError:
    label, problem = file.path.name, describe_keras_error(error)
    if unknown := _UNKNOWN_OBJECT.search(str(error)):
        name = unknown[1].rpartition(">")[2]
        return ModelError(
            f"{label} uses '{name}', which is not part of Keras. Say where '{name}' is defined, in "
            f"the manifest entry: `custom_objects: {{{name}: file.py:{name}}}`."
        )
    if advice := undefined_name_advice(error):
        return ModelError(f"{label}: {advice}")
    if re.search(r"count mismatch|variables, but received|could not be loaded|Shape mism", problem):
        return ModelError(
            f"{label}: the weights do not cover the architecture. Save the model again. "
            f"Keras says: {problem}"
        )
    writer = f"Keras {file.version or file.generation}"
    return ModelError(
        f"{label}, written by {writer}, cannot be loaded. {problem} If the file is not damaged, "
        "save it again with a current Keras, or create the model in a builder function."
    )
