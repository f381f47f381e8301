"""Tells what a Keras file is, and which Keras wrote it, without asking Keras."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import h5py

from persistor.errors import ModelError
from persistor.files import decode_text, refuse_placeholder_file
from persistor.models.keras.types import (
    Config,
    Hdf5Group,
    Json,
)
from persistor.models.protocol import OpenOptions

_ENDINGS = (".h5", ".hdf5", ".keras", ".json")
CONFIG_FILE = "config.json"
_KERAS1_KEYS = {"input_dtype", "nb_filter", "inner_init", "W_regularizer"}
HDF5_FAULTS = (OSError, KeyError, RuntimeError)
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError)


class Format(Enum):
    """The values are the endings that Keras insists on."""

    HDF5 = ".h5"
    ARCHIVE = ".keras"
    FOLDER = ""
    JSON = ".json"


@dataclass(frozen=True)
class KerasFile:
    path: Path
    format: Format
    config: Config
    version: str
    """As the file states it; empty where it does not."""
    backend: str = ""

    @property
    def generation(self) -> int:
        if self.version[:1].isdigit():
            return min(max(int(self.version[0]), 1), 3)
        keys = {key for part in mappings(self.config) for key in part}
        if keys & _KERAS1_KEYS:
            return 1
        return 3 if "module" in keys and "batch_input_shape" not in keys else 2


def mappings(value: Json) -> Iterator[Config]:
    """Every dict in a configuration, outer ones first."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def is_keras_file(path: Path, options: OpenOptions) -> bool:
    """Whether the Keras loader is the one to open this path, or to say what is wrong with it."""
    if path.is_dir():
        return all((path / name).is_file() for name in (CONFIG_FILE, "metadata.json"))
    if path.suffix.lower() in _ENDINGS:
        return True
    found = format_of(path) if path.is_file() else None
    if found is Format.ARCHIVE:
        with contextlib.suppress(*_ZIP_FAULTS), zipfile.ZipFile(path) as archive:
            return CONFIG_FILE in archive.namelist()
    return found is Format.HDF5 or (found is Format.JSON and options.weights is not None)


def format_of(path: Path) -> Format | None:
    if path.is_dir():
        return Format.FOLDER
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"PK\x03\x04"):
        return Format.ARCHIVE
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return Format.HDF5
    is_json = decode_text(start, "replace").lstrip().startswith(("{", '"{'))
    return Format.JSON if is_json else None


def read_keras_file(path: Path) -> KerasFile:
    if not path.is_dir():
        refuse_placeholder_file(path, ModelError)
    found = format_of(path)
    if found is None:
        raise ModelError(
            f"{path.name} is not a Keras file: it is neither HDF5, a .keras archive nor an "
            "architecture in JSON. Copy or download it again, or give it the ending of what it is."
        )
    if found is Format.HDF5:
        return _read_hdf5(path)
    if found is Format.JSON:
        config = _parse(path, path.read_bytes())
        version, backend = (str(config.get(key, "")) for key in ("keras_version", "backend"))
        return KerasFile(path, found, config, version, backend)
    return _read_archive(path, found)


def damaged(path: Path, error: BaseException) -> ModelError:
    return ModelError(
        f"{path.name} is truncated or damaged ({str(error)[:200]}). Copy or download it again."
    )


def text_of(value: object) -> str:
    """An HDF5 attribute, which is bytes or text depending on the h5py that wrote it."""
    return decode_text(value, "replace") if isinstance(value, bytes) else str(value)


def _read_hdf5(path: Path) -> KerasFile:
    try:
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise ModelError(f"{path.name} {_other_hdf5(file)}")
            config = _parse(path, text_of(file.attrs["model_config"]).encode())
            version, backend = (file.attrs.get(key, "") for key in ("keras_version", "backend"))
    except HDF5_FAULTS as error:
        raise damaged(path, error) from error
    return KerasFile(path, Format.HDF5, config, text_of(version), text_of(backend))


def holds_only_weights(file: Hdf5Group) -> bool:
    legacy = {"layer_names", "layer_names0", "nb_layers"} & set(file.attrs)
    return bool(legacy or {"vars", "layers", "_layer_checkpoint_dependencies"} & set(file))


def _other_hdf5(file: Hdf5Group) -> str:
    if holds_only_weights(file):
        return (
            "holds weights but no architecture. Name the architecture's JSON file as the model, "
            "or a builder that makes it, and this file under `weights:`."
        )
    if "inputs" in file and ("predictions" in file or "outputs" in file):
        return (
            "is a recording of a model's inputs and outputs, not a model. "
            "Name the model that it was recorded from."
        )
    return "is an HDF5 file with no Keras model in it. Save the model with `model.save(...)`."


def _read_archive(path: Path, found: Format) -> KerasFile:
    try:
        with contextlib.ExitStack() as stack:
            is_zip = found is Format.ARCHIVE
            root = zipfile.Path(stack.enter_context(zipfile.ZipFile(path))) if is_zip else path
            for name in (CONFIG_FILE, "metadata.json"):
                if not (root / name).is_file():
                    raise ModelError(
                        f"{path.name} has no {name}, so it is not a .keras model. "
                        "If it is an archive with a model in it, unpack it."
                    )
            config = _parse(path, (root / CONFIG_FILE).read_bytes())
            metadata = json.loads(decode_text((root / "metadata.json").read_bytes()))
            version = metadata.get("keras_version", "")
    except (*_ZIP_FAULTS, ValueError, AttributeError) as error:
        raise damaged(path, error) from error
    return KerasFile(path, found, config, str(version))


def _parse(path: Path, data: bytes) -> Config:
    try:
        config = json.loads(decode_text(data))
        if isinstance(config, str):  # From json.dump(model.to_json(), file).
            config = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(config, dict) or not {"class_name", "config"} <= set(config):
        raise ModelError(
            f"{path.name} is not a Keras architecture: it has no `class_name` and `config`. "
            "Write one with `model.to_json()`."
        )
    config.pop("compile_config", None)  # Losses and optimisers play no part in inference.
    return config
