"""Loads a weights file into a model, and proves that it reached every weight."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from persistor.errors import ModelError, listed
from persistor.files import refuse_placeholder_file
from persistor.models import keras_internals
from persistor.models.keras.formats import (
    HDF5_FAULTS,
    Format,
    damaged,
    format_of,
    holds_only_weights,
    text_of,
)
from persistor.models.keras.libraries import keras_fault
from persistor.models.keras.staging import staged
from persistor.models.keras.types import (
    Hdf5Group,
    Layer,
    LiveModel,
    Weight,
)
from persistor.tensors import is_float

# Every float type holds this exactly, and no trained tensor holds nothing else.
_UNLOADED = -12288.0


def named_variables(model: LiveModel) -> dict[str, Weight]:
    """Each weight once, under the names of the layers that lead to it: `dense/kernel`."""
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
    """Raises, and leaves the model as it was, unless the file has a value for every weight."""
    weights = {
        name: (weight, values)
        for name, weight in named_variables(model).items()
        if (values := weight.numpy()).size and is_float(values.dtype)
    }
    with _under_its_ending(path) as readable:
        for weight, values in weights.values():
            weight.assign(np.full_like(values, _UNLOADED))
        try:
            _load(model, readable, f"{path.name} does not fit {label}")
            if unset := [n for n, (w, _) in weights.items() if (w.numpy() == _UNLOADED).all()]:
                raise ModelError(
                    f"{path.name} does not fit {label}: it has no values for {listed(unset)}. "
                    "Name the weights that were saved from this architecture."
                )
        except ModelError:
            for weight, values in weights.values():
                weight.assign(values)
            raise


def no_weights(label: str) -> ModelError:
    return ModelError(
        f"{label} is an architecture without weights. Name the file of its trained weights "
        "under `weights:`."
    )


def _load(model: LiveModel, path: Path, failure: str) -> None:
    try:
        status = model.load_weights(str(path))
    except Exception as error:
        raise ModelError(
            f"{failure}. Name the weights that were saved from this architecture. "
            f"Keras says: {keras_fault(error).replace(str(path), 'the file')}"
        ) from error
    if hasattr(status, "expect_partial"):
        status.expect_partial()  # A checkpoint also holds the optimiser's state.


@contextlib.contextmanager
def _under_its_ending(path: Path) -> Iterator[Path]:
    prefix = path.with_suffix("") if path.suffix == ".index" else path
    if prefix.with_name(f"{prefix.name}.index").is_file():
        yield prefix
        return
    refuse_placeholder_file(path, ModelError)
    found = format_of(path)
    if found is None:
        raise ModelError(
            f"{path.name} is not a file of Keras weights. Write one with `model.save_weights(...)`."
        )
    ending = found.value
    if found is Format.HDF5:
        with weights_group(path) as group:
            ending = ".h5" if layer_names(group) is not None else ".weights.h5"
    is_misleading = ending == ".h5" and path.name.endswith(".weights.h5")
    with staged(path, ".hdf5" if is_misleading else ending) as readable:
        yield readable


@contextlib.contextmanager
def weights_group(path: Path) -> Iterator[Hdf5Group]:
    """The HDF5 group with the weights, in a whole model's file or in one of weights alone."""
    refuse_placeholder_file(path, ModelError)
    try:
        with h5py.File(path, "r") as file:
            group = file.get("model_weights", file)
            if not holds_only_weights(group):
                raise ModelError(
                    f"{path.name} holds no Keras weights. Name a file of them under `weights:`."
                )
            yield group
    except HDF5_FAULTS as error:
        raise damaged(path, error) from error


def layer_names(group: Hdf5Group) -> list[str] | None:
    """The layers of a file in the format of Keras 1 and 2; None for the format of Keras 3."""
    # A long list is split over layer_names0, layer_names1 and so on.
    keys = sorted(
        (k for k in group.attrs if k.startswith("layer_names")), key=lambda k: (len(k), k)
    )
    return [text_of(name) for key in keys for name in group.attrs[key]] if keys else None


def trained_on_theano(path: Path) -> bool:
    if not path.is_file() or format_of(path) is not Format.HDF5:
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
