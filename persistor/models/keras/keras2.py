"""Brings the configurations of early Keras 2 up to what tf-keras expects."""

from persistor.graphdef.naming import legal_names
from persistor.models.keras.formats import mappings
from persistor.models.keras.keras1_layers import merge_layer
from persistor.models.keras.types import (
    Config,
    CustomObjects,
    Json,
    Layer,
)


class _Merge:
    """The Merge layer of Keras 1 lived on until Keras 2.2."""

    @staticmethod
    def from_config(config: Config, custom_objects: CustomObjects | None = None) -> Layer:
        return merge_layer(config, custom_objects or {})


RETIRED_LAYERS = {"Merge": _Merge}


def update(config: Config) -> list[str]:
    """Changes the configuration in place, and gives the notes that a fixture should carry."""
    notes = set()
    layers = [
        part
        for part in mappings(config)
        if isinstance(part.get("config"), dict) and isinstance(part.get("class_name"), str)
    ]
    for layer in layers:
        kind, settings = layer["class_name"], layer["config"]
        _simplify_functions(settings)
        if kind in ("CuDNNLSTM", "CuDNNGRU"):
            # Keras converts the weights itself.
            layer["class_name"] = kind.removeprefix("CuDNN")
            settings["recurrent_activation"] = "sigmoid"
            settings.update({"reset_after": True} if kind == "CuDNNGRU" else {})
            notes.add(f"{kind} needs a GPU, so the equivalent {layer['class_name']} was run.")
        elif kind in ("GRU", "GRUCell"):
            settings.setdefault("reset_after", False)  # The only kind until Keras 2.1.5.
    _legalise_names(config, layers)
    return sorted(notes)


def _simplify_functions(settings: Config) -> None:
    """Since 2.13, a user's function is written in a form that the loader of HDF5 cannot read."""
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("class_name") == "function":
            role = key.rpartition("_")[2]
            # Only an activation matters to trained weights in inference.
            simpler = {"activation": value.get("config"), "initializer": "zeros"}
            settings[key] = {**simpler, "regularizer": None, "constraint": None}.get(role, value)


def _legalise_names(config: Config, layers: list[Config]) -> None:
    """Other backends took any text for a name, where tf-keras makes a name scope of it."""
    names = [layer["config"].get("name") for layer in layers]
    old = list(dict.fromkeys(name for name in names if isinstance(name, str) and name))
    new = {a: b for a, b in zip(old, legal_names(old), strict=True) if a != b}

    def renamed(value: Json) -> Json:
        if isinstance(value, list):
            return [renamed(item) for item in value]
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        return new.get(value, value) if isinstance(value, str) else value

    for part in mappings(config) if new else ():
        for key in {"name", "inbound_nodes", "input_layers", "output_layers"}.intersection(part):
            part[key] = renamed(part[key])
