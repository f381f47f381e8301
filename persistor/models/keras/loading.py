"""Loads a Keras file with the library of the generation that wrote it."""

import contextlib
import copy
import json
import random
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from persistor.errors import ModelError
from persistor.models import keras_internals
from persistor.models.keras.formats import (
    Format,
    KerasFile,
    mappings,
    read_keras_file,
)
from persistor.models.keras.lambdas import imports_of, lambda_names, undefined_name
from persistor.models.keras.libraries import (
    file_settings,
    keras_fault,
    library_for,
    library_of,
)
from persistor.models.keras.staging import staged
from persistor.models.keras.trust import refuse_code, replace_lambdas
from persistor.models.keras.types import (
    Config,
    CustomObjects,
    LiveModel,
)
from persistor.models.keras.weights import load_weights, no_weights, trained_on_theano
from persistor.models.keras_internals import is_keras3
from persistor.models.protocol import OpenOptions

_UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown [\w ]+: |Could not (?:locate|deserialize) (?:class|function) "
    r"|Unknown activation function |Could not interpret [\w ]+ identifier: (?:\{.*?'config': )?)"
    r"'?([\w>.]*\w)"
)


@dataclass(frozen=True)
class Loaded:
    model: LiveModel
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def load(path: Path, options: OpenOptions) -> Loaded:
    file = read_keras_file(path)
    library = library_for(file.generation)
    objects = _custom_objects(file, library, options.custom_objects)
    try:
        config = copy.deepcopy(file.config)
        replace_lambdas(config, objects)
        known = {*objects, *library.saving.get_custom_objects()}
        refuse_code(config, path.name, known, options.trust)
        with (
            file_settings(library),
            keras_internals.safe_mode(not options.trust),
            lambda_names(library, objects),
            _as_in_a_new_process(),
        ):
            if is_keras3(library):
                objects |= _bare_ops(library, config) if file.format is Format.HDF5 else {}
                return Loaded(_load_with(library, file, config, objects, options))
            return _load_older(library, file, config, objects, options)
    except ModelError:
        raise
    except Exception as error:
        raise _explained(error, file) from error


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
    """The user's objects, also under the `package>name` that a file knows registered ones by."""
    for name, value in given.items():
        own = library_of(value)
        if own is not None and own is not library:
            raise ModelError(
                f"the custom object '{name}' is built on {own.__name__}, but {file.path.name} was "
                f"written by Keras {file.generation}, which {library.__name__} loads. "
                f"Derive it from {library.__name__}.layers.Layer."
            )
    texts = (text for part in mappings(file.config) for text in part.values())
    registered = {text for text in texts if isinstance(text, str) and ">" in text}
    aliases = {name: given[short] for name in registered if (short := name.split(">")[-1]) in given}
    return {**aliases, **given}


def _bare_ops(library: ModuleType, config: Config) -> dict[str, type]:
    """Keras 3 writes ops such as `x * 2` into HDF5 as if they were layers, and cannot find them.

    Some share a layer's name, so each is renamed in place, and given as a custom object.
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
) -> Loaded:
    # These subclass tf-keras's layers, and importing that takes seconds.
    from persistor.models.keras import keras1, keras2, theano

    weights = options.weights or file.path
    is_theano = trained_on_theano(weights)
    # As custom objects, they win over the globals of the module that a Lambda names.
    objects = {**imports_of(library), **objects}
    if file.generation == 1:
        has_weights = options.weights or file.format is Format.HDF5
        model, layer_warnings = keras1.translate(
            config, weights if has_weights else None, is_theano, objects, file.path.name
        )
        notes = ["The configuration and weights of Keras 1 were translated for tf-keras."]
    else:
        notes = keras2.update(config)
        objects = {**keras2.RETIRED_LAYERS, **(theano.LAYERS if is_theano else {}), **objects}
        model = _load_with(library, file, config, objects, options)
        layer_warnings = theano.padding_warnings(model) if is_theano else []
    if is_theano and theano.flip_kernels(model):
        notes.append("The weights come from Theano, so convolution kernels were flipped.")
    return Loaded(model, tuple(notes), tuple(layer_warnings))


def _load_with(
    library: ModuleType,
    file: KerasFile,
    config: Config,
    objects: CustomObjects,
    options: OpenOptions,
) -> LiveModel:
    safe = not options.trust
    if file.format is not Format.JSON:
        with staged(
            file.path, file.format.value, None if config == file.config else config
        ) as path:
            model = library.models.load_model(str(path), objects, compile=False, safe_mode=safe)
    elif is_keras3(library) or "module" in config:
        model = library.saving.deserialize_keras_object(config, objects, safe_mode=safe)
    else:
        model = library.models.model_from_json(json.dumps(config), objects)
    if not isinstance(model, library.Model):
        raise ModelError(f"{file.path.name} holds a {type(model).__name__}, not a whole model.")
    if options.weights is not None:
        load_weights(model, options.weights, file.path.name)
    elif file.format is Format.JSON and model.weights:
        raise no_weights(file.path.name)
    return model


def _explained(error: Exception, file: KerasFile) -> ModelError:
    label, fault = file.path.name, keras_fault(error)
    if unknown := _UNKNOWN_OBJECT.search(str(error)):
        name = unknown[1].rpartition(">")[2]
        return ModelError(
            f"{label} uses '{name}', which is not part of Keras. Name its source: "
            f"`custom_objects: {{{name}: file.py:{name}}}`."
        )
    if advice := undefined_name(error):
        return ModelError(f"{label}: {advice}")
    if re.search(r"count mismatch|variables, but received|could not be loaded|Shape mism", fault):
        return ModelError(
            f"{label}: the weights do not cover the architecture. Save the model again. "
            f"Keras says: {fault}"
        )
    writer = f"Keras {file.version or file.generation}"
    return ModelError(
        f"{label}, written by {writer}, cannot be loaded. {fault} If the file is not damaged, "
        "save it again with a current Keras, or make the model in a builder."
    )
