"""Reads Keras files: which format and version a file has, its configuration and its weights.

A configuration is the JSON description of a model's architecture. A file's generation is the major
version of the Keras that wrote it: 1, 2 or 3.
"""

import contextlib
import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import h5py
import numpy as np

from persistor.errors import ModelError, listed
from persistor.files import check_has_content, decode_text
from persistor.models import keras_internals
from persistor.models.keras.libraries import describe_keras_error
from persistor.models.keras_internals import Config, Hdf5Group, Json, Layer, LiveModel, Weight
from persistor.models.protocol import OpenOptions
from persistor.tensors import is_float

_ENDINGS = (".h5", ".hdf5", ".keras", ".json")
_CONFIG_FILE = "config.json"
_KERAS1_KEYS = {"input_dtype", "nb_filter", "inner_init", "W_regularizer"}
_HDF5_ERRORS = (OSError, KeyError, RuntimeError)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError)

# Weights are filled with this before loading, to find those that the file does not set.
# Every float type holds it exactly, and no trained tensor consists only of it.
_NOT_LOADED = -12288.0


class KerasFormat(Enum):
    """The format of a Keras file. Each value is the extension that Keras requires for it."""

    HDF5 = ".h5"
    ARCHIVE = ".keras"
    FOLDER = ""
    JSON = ".json"


@dataclass(frozen=True)
class KerasFile:
    path: Path
    format: KerasFormat
    config: Config
    version: str
    """The Keras version that the file states, or an empty string."""

    @property
    def generation(self) -> int:
        if self.version[:1].isdigit():
            return min(max(int(self.version[0]), 1), 3)
        keys = {key for part in mappings(self.config) for key in part}
        if keys & _KERAS1_KEYS:
            return 1
        return 3 if "module" in keys and "batch_input_shape" not in keys else 2


def mappings(value: Json) -> Iterator[Config]:
    """Yields every dict in a configuration, outer ones first."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def is_keras_file(path: Path, options: OpenOptions) -> bool:
    """Returns whether `path` is a Keras file, or has the file extension of one."""
    if path.is_dir():
        return all((path / name).is_file() for name in (_CONFIG_FILE, "metadata.json"))
    if path.suffix.lower() in _ENDINGS:
        return True
    found = _format_of(path) if path.is_file() else None
    if found is KerasFormat.ARCHIVE:
        with contextlib.suppress(*_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
            return _CONFIG_FILE in archive.namelist()
    return found is KerasFormat.HDF5 or (found is KerasFormat.JSON and options.weights is not None)


def _format_of(path: Path) -> KerasFormat | None:
    if path.is_dir():
        return KerasFormat.FOLDER
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"PK\x03\x04"):
        return KerasFormat.ARCHIVE
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return KerasFormat.HDF5
    is_json = decode_text(start).lstrip().startswith(("{", '"{'))
    return KerasFormat.JSON if is_json else None


def read_keras_file(path: Path) -> KerasFile:
    if not path.is_dir():
        check_has_content(path, ModelError)
    found = _format_of(path)
    if found is None:
        raise ModelError(
            f"{path.name} is not a Keras file: it is neither HDF5, a .keras archive nor an "
            "architecture in JSON. Copy or download it again, or correct its file name ending."
        )
    if found is KerasFormat.HDF5:
        return _read_hdf5(path)
    if found is KerasFormat.JSON:
        config = _parse(path, path.read_bytes())
        return KerasFile(path, found, config, str(config.get("keras_version", "")))
    return _read_archive(path, found)


def _damaged_error(path: Path, error: BaseException) -> ModelError:
    return ModelError(
        f"{path.name} is truncated or damaged ({str(error)[:200]}). Copy or download it again."
    )


def text_of(value: object) -> str:
    """Returns an HDF5 attribute as text. Older versions of h5py stored bytes."""
    return decode_text(value) if isinstance(value, bytes) else str(value)


def _read_hdf5(path: Path) -> KerasFile:
    try:
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise ModelError(f"{path.name} {_why_not_a_model(file)}")
            config = _parse(path, text_of(file.attrs["model_config"]).encode())
            version = text_of(file.attrs.get("keras_version", ""))
    except _HDF5_ERRORS as error:
        raise _damaged_error(path, error) from error
    return KerasFile(path, KerasFormat.HDF5, config, version)


def _holds_only_weights(file: Hdf5Group) -> bool:
    legacy = {"layer_names", "layer_names0", "nb_layers"} & set(file.attrs)
    return bool(legacy or {"vars", "layers", "_layer_checkpoint_dependencies"} & set(file))


def _why_not_a_model(file: Hdf5Group) -> str:
    if _holds_only_weights(file):
        return (
            "holds weights but no architecture. Put this file under `weights:` in the manifest "
            "entry. As the model, use the architecture's JSON file or a builder function."
        )
    if "inputs" in file and ("predictions" in file or "outputs" in file):
        return (
            "is a recording of a model's inputs and outputs, not a model. Use the file of the "
            "model itself instead."
        )
    return "is an HDF5 file with no Keras model in it. Save the model with `model.save(...)`."


def _read_archive(path: Path, found: KerasFormat) -> KerasFile:
    try:
        with contextlib.ExitStack() as stack:
            is_zip = found is KerasFormat.ARCHIVE
            root = zipfile.Path(stack.enter_context(zipfile.ZipFile(path))) if is_zip else path
            for name in (_CONFIG_FILE, "metadata.json"):
                if not (root / name).is_file():
                    raise ModelError(
                        f"{path.name} has no {name} inside, so it is not a .keras model. If the "
                        "file is an archive that contains a model, unpack the archive first."
                    )
            config = _parse(path, (root / _CONFIG_FILE).read_bytes())
            metadata = json.loads(decode_text((root / "metadata.json").read_bytes()))
            version = metadata.get("keras_version", "")
    except (*_ZIP_ERRORS, ValueError, AttributeError) as error:
        raise _damaged_error(path, error) from error
    return KerasFile(path, found, config, str(version))


def _parse(path: Path, data: bytes) -> Config:
    try:
        config = json.loads(decode_text(data))
        if isinstance(config, str):  # json.dump(model.to_json(), file) encodes it twice.
            config = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise _damaged_error(path, error) from error
    if not isinstance(config, dict) or not {"class_name", "config"} <= set(config):
        raise ModelError(
            f"{path.name} is not a Keras architecture: it has no `class_name` and `config`. "
            "Write one with `model.to_json()`."
        )
    config.pop("compile_config", None)  # Losses and optimisers play no part in inference.
    return config


@contextlib.contextmanager
def staged(path: Path, ending: str, config: Config | None = None) -> Iterator[Path]:
    """Yields `path`, or a temporary copy if the extension `ending` or a new `config` is needed."""
    if config is None and (path.is_dir() or path.name.endswith(ending)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="persistor-") as folder:
        stand_in = Path(folder) / f"model{ending}"
        if config is not None:
            _copy_with_config(path, stand_in, json.dumps(config))
        else:
            try:
                stand_in.symlink_to(path.resolve())
            except OSError:
                shutil.copyfile(path, stand_in)
        yield stand_in


def _copy_with_config(path: Path, copy: Path, config: str) -> None:
    if path.is_dir():
        shutil.copytree(path, copy, copy_function=shutil.copyfile)
        (copy / _CONFIG_FILE).write_text(config)
    elif copy.suffix == KerasFormat.HDF5.value:
        shutil.copyfile(path, copy)
        with h5py.File(copy, "r+") as file:
            file.attrs["model_config"] = config
    else:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
            new.writestr(_CONFIG_FILE, config)
            for name in (name for name in old.namelist() if name != _CONFIG_FILE):
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def named_variables(model: LiveModel) -> dict[str, Weight]:
    """Returns each weight once, named by its path of layers, such as `dense/kernel`."""
    # tf-keras lists vocabularies among the weights.
    waiting = {id(weight) for weight in model.weights if hasattr(weight, "assign")}
    named: dict[str, Weight] = {}

    def visit(layer: Layer, path: str) -> None:
        for inner in keras_internals.inner_layers(layer):
            visit(inner, f"{path}{inner.name}/")
        for weight in (weight for weight in layer.weights if id(weight) in waiting):
            waiting.remove(id(weight))
            name = path + weight.name.rpartition("/")[2].partition(":")[0]
            named[f"{name}_{len(named)}" if name in named else name] = weight

    visit(model, "")
    return named


def load_weights(model: LiveModel, path: Path, label: str) -> None:
    """Loads weights from `path`. If any is missing, restores the old ones and raises ModelError."""
    weights = {
        name: (weight, values)
        for name, weight in named_variables(model).items()
        if (values := weight.numpy()).size and is_float(values.dtype)
    }
    with _readable_weights(path) as readable:
        for weight, values in weights.values():
            weight.assign(np.full_like(values, _NOT_LOADED))
        try:
            status = model.load_weights(str(readable))
        except Exception as error:
            problem = describe_keras_error(error).replace(str(readable), "the file")
        else:
            if hasattr(status, "expect_partial"):
                status.expect_partial()  # A checkpoint also holds the optimiser's state.
            unset = [n for n, (w, _) in weights.items() if (w.numpy() == _NOT_LOADED).all()]
            if not unset:
                return
            problem = f"the file has no values for {listed(unset)}."
    for weight, values in weights.values():
        weight.assign(values)
    raise ModelError(
        f"{path.name} does not fit {label}: {problem} Use a weights file that was saved from this "
        "architecture."
    )


def missing_weights_error(label: str) -> ModelError:
    return ModelError(
        f"{label} is an architecture without weights. Put the path of its weights file under "
        "`weights:` in the manifest entry."
    )


@contextlib.contextmanager
def _readable_weights(path: Path) -> Iterator[Path]:
    prefix = path.with_suffix("") if path.suffix == ".index" else path
    if prefix.with_name(f"{prefix.name}.index").is_file():
        yield prefix
        return
    check_has_content(path, ModelError)
    found = _format_of(path)
    if found is None:
        raise ModelError(
            f"{path.name} is not a file of Keras weights. Write one with `model.save_weights(...)`."
        )
    ending = found.value
    if found is KerasFormat.HDF5:
        with weights_group(path) as group:
            ending = ".h5" if layer_names(group) is not None else ".weights.h5"
    is_misleading = ending == ".h5" and path.name.endswith(".weights.h5")
    with staged(path, ".hdf5" if is_misleading else ending) as readable:
        yield readable


@contextlib.contextmanager
def weights_group(path: Path) -> Iterator[Hdf5Group]:
    """Opens the HDF5 group that holds the weights, in a model's file or a weights file."""
    check_has_content(path, ModelError)
    try:
        with h5py.File(path, "r") as file:
            group = file.get("model_weights", file)
            if not _holds_only_weights(group):
                raise ModelError(
                    f"{path.name} holds no Keras weights. Put the path of a weights file under "
                    "`weights:` in the entry."
                )
            yield group
    except _HDF5_ERRORS as error:
        raise _damaged_error(path, error) from error


def layer_names(group: Hdf5Group) -> list[str] | None:
    """Returns the layer names in a Keras 1 or 2 weights file, or None for a Keras 3 file."""
    # A long list is split over layer_names0, layer_names1 and so on.
    keys = sorted(
        (k for k in group.attrs if k.startswith("layer_names")), key=lambda k: (len(k), k)
    )
    return [text_of(name) for key in keys for name in group.attrs[key]] if keys else None


def trained_on_theano(path: Path) -> bool:
    if not path.is_file() or _format_of(path) is not KerasFormat.HDF5:
        return False
    with weights_group(path) as group:
        backend = group.attrs.get("backend", group.file.attrs.get("backend"))
        if backend is not None:
            return text_of(backend) == "theano"
        # Keras 1 names no backend, but TensorFlow's variables end in `:0` and Theano's do not.
        lists = (group[layer].attrs["weight_names"] for layer in layer_names(group) or ())
        names = [text_of(name) for names in lists for name in names]
        is_keras1 = text_of(group.file.attrs.get("keras_version", "1")).startswith("1")
        return is_keras1 and bool(names) and not any(name.endswith(":0") for name in names)
