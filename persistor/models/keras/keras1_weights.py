"""Tells which of the arrays in a file of Keras 1 belong to which layer."""

from pathlib import Path

from persistor.errors import ModelError
from persistor.models.keras.formats import text_of
from persistor.models.keras.keras1_layers import Weights, weight_counts
from persistor.models.keras.types import (
    Config,
)
from persistor.models.keras.weights import layer_names, no_weights, weights_group

CONTAINERS = ("Sequential", "Model")
_WRAPPERS = ("TimeDistributed", "Bidirectional")


def weights_by_layer(config: Config, path: Path | None, label: str) -> dict[str, Weights]:
    """The arrays of each layer by its name. Like Keras 1, it goes by order and not by names."""
    members = [(m, [name for side in _owners(m) for name in side]) for m in _members(config)]
    if path is None:
        if any(owners for _, owners in members):
            raise no_weights(label)
        return {}
    with weights_group(path) as file:
        groups = [file[name] for name in layer_names(file) or ()]
        stored = [[g[text_of(name)][()] for name in g.attrs["weight_names"]] for g in groups]
    if len(stored) != len(members):
        stored, members = [arrays for arrays in stored if arrays], [m for m in members if m[1]]
    if len(stored) != len(members):
        raise misfit(label, f"{len(members)} layers need weights, {path.name} has {len(stored)}")
    by_layer: dict[str, Weights] = {}
    for (member, owners), arrays in zip(members, stored, strict=True):
        # Only a custom layer has weights that cannot be counted from its configuration.
        owners = owners or [str(layer_name(member))] * len(arrays)
        if len(owners) != len(arrays):
            raise misfit(
                label, f"'{layer_name(member)}' needs {len(owners)} arrays, not {len(arrays)}"
            )
        own: dict[str, Weights] = {}
        for owner, values in zip(owners, arrays, strict=True):
            own.setdefault(owner, []).append(values)
        by_layer |= own
    return by_layer


def misfit(label: str, fault: str) -> ModelError:
    return ModelError(
        f"{label}: the weights do not fit the architecture: {fault}. "
        "Name the weights that were saved from this architecture."
    )


def _members(container: Config) -> list[Config]:
    """A container's layers in the order in which Keras 1 stored their weights."""
    if container["class_name"] == "Model":
        return container["config"]["layers"]
    first, *rest = container["config"]
    branches = merged_branches(first)
    if not branches:
        return [first, *rest]
    inner = [m for b in branches for m in (_members(b) if b["class_name"] in CONTAINERS else [b])]
    # Branches may share layers, which are then described once in each.
    return [*{layer_name(member) or id(member): member for member in inner}.values(), *rest]


def merged_branches(layer: Config) -> list[Config]:
    """The models that a Sequential's leading Merge joins."""
    return layer["config"].get("layers", []) if layer["class_name"] == "Merge" else []


def layer_name(layer: Config) -> str | None:
    return layer["config"].get("name") if isinstance(layer["config"], dict) else layer.get("name")


def _owners(layer: Config) -> tuple[list[str], list[str]]:
    """The name of the layer that owns each trainable array, and each other one, in stored order."""
    kind, settings = layer["class_name"], layer["config"]
    if kind in CONTAINERS or kind in _WRAPPERS:
        copies = 2 if kind == "Bidirectional" else 1
        inner = _members(layer) if kind in CONTAINERS else [settings["layer"]] * copies
        parts = [_owners(member) for member in inner]
        trainable, others = ([name for part in parts for name in part[side]] for side in (0, 1))
    else:
        trainable, others = ([settings["name"]] * n for n in weight_counts(kind, settings))
    is_frozen = kind not in (*CONTAINERS, *_WRAPPERS) and not settings.get("trainable", True)
    return ([], trainable + others) if is_frozen else (trainable, others)
