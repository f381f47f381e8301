"""Rebuilds a model of Keras 1, which no later Keras loads, from tf-keras's layers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tf_keras

from persistor.errors import ModelError
from persistor.graphdef.naming import legal_name
from persistor.models.keras import theano
from persistor.models.keras.formats import Config, mappings, text_of
from persistor.models.keras.keras1_layers import Origin, Weights, translate_layer, weight_counts
from persistor.models.keras.weights import layer_names, no_weights, weights_group

_CONTAINERS = ("Sequential", "Model")
_WRAPPERS = ("TimeDistributed", "Bidirectional")


def translate(
    config: Config, weights: Path | None, is_theano: bool, objects: Mapping[str, Any], label: str
) -> tuple[Any, list[str]]:
    """The model with its weights, kernels not yet flipped, and warnings about it."""
    if config["class_name"] not in _CONTAINERS:
        raise ModelError(
            f"{label} holds a Keras 1 {config['class_name']}, and only Sequential and Model are "
            "translated. Make the model in a builder."
        )
    doubts = _fill_in_orderings(config)
    builder = _Builder(Origin(is_theano, objects), _deal_weights(config, weights, label))
    model = builder.container(config)
    for layer, values in builder.unset:
        try:
            layer.set_weights(values)
        except ValueError as error:
            shapes = [[tuple(w.shape) for w in side] for side in (layer.weights, values)]
            raise _misfit(
                label, f"layer '{layer.name}' needs {shapes[0]}, not {shapes[1]}"
            ) from error
    doubts += [
        f"layer '{part['config']['name']}' is hard-wired to training mode (mode 2): it normalises "
        "by each batch's own statistics, so the golden depends on the batch."
        for part in mappings(config)
        if part.get("class_name") == "BatchNormalization" and part["config"].get("mode") == 2
    ]
    return model, [*doubts, *(theano.doubts(model) if is_theano else ())]


def _fill_in_orderings(config: Config) -> list[str]:
    """Padding, cropping and upsampling layers stored no ordering, so they follow the others."""
    parts = [part for part in mappings(config) if isinstance(part.get("config"), dict)]
    stated = Counter(p["config"]["dim_ordering"] for p in parts if "dim_ordering" in p["config"])
    silent = [
        part["config"]
        for part in parts
        if str(part.get("class_name")).endswith(("2D", "3D"))
        and not str(part.get("class_name")).startswith("SpatialDropout")
        and "dim_ordering" not in part["config"]
    ]
    ordering = stated.most_common(1)[0][0] if stated else "tf"
    for settings in silent:
        settings["dim_ordering"] = ordering
    return [
        f"Keras 1 did not store the dim_ordering of layer '{s['name']}'; '{ordering}' was assumed."
        for s in (silent if len(stated) != 1 else ())
    ]


def _members(container: Config) -> list[Config]:
    """A container's layers in the order in which Keras 1 stored their weights."""
    if container["class_name"] == "Model":
        return container["config"]["layers"]
    first, *rest = container["config"]
    branches = _branches(first)
    if not branches:
        return [first, *rest]
    inner = [m for b in branches for m in (_members(b) if b["class_name"] in _CONTAINERS else [b])]
    # Branches may share layers, which are then described once in each.
    return [*{_name(member) or id(member): member for member in inner}.values(), *rest]


def _branches(layer: Config) -> list[Config]:
    """The models that a Sequential's leading Merge joins."""
    return layer["config"].get("layers", []) if layer["class_name"] == "Merge" else []


def _name(layer: Config) -> str | None:
    return layer["config"].get("name") if isinstance(layer["config"], dict) else layer.get("name")


def _owners(layer: Config) -> tuple[list[str], list[str]]:
    """The name of the layer that owns each trainable array, and each other one, in stored order."""
    kind, settings = layer["class_name"], layer["config"]
    if kind in _CONTAINERS or kind in _WRAPPERS:
        copies = 2 if kind == "Bidirectional" else 1
        inner = _members(layer) if kind in _CONTAINERS else [settings["layer"]] * copies
        parts = [_owners(member) for member in inner]
        trainable, others = ([name for part in parts for name in part[side]] for side in (0, 1))
    else:
        trainable, others = ([settings["name"]] * n for n in weight_counts(kind, settings))
    is_frozen = kind not in (*_CONTAINERS, *_WRAPPERS) and not settings.get("trainable", True)
    return ([], trainable + others) if is_frozen else (trainable, others)


def _deal_weights(config: Config, path: Path | None, label: str) -> dict[str, Weights]:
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
        raise _misfit(label, f"{len(members)} layers need weights, {path.name} has {len(stored)}")
    dealt: dict[str, Weights] = {}
    for (member, owners), arrays in zip(members, stored, strict=True):
        # Only a custom layer has weights that cannot be counted from its configuration.
        owners = owners or [str(_name(member))] * len(arrays)
        if len(owners) != len(arrays):
            raise _misfit(label, f"'{_name(member)}' needs {len(owners)} arrays, not {len(arrays)}")
        own: dict[str, Weights] = {}
        for owner, values in zip(owners, arrays, strict=True):
            own.setdefault(owner, []).append(values)
        dealt |= own
    return dealt


def _misfit(label: str, fault: str) -> ModelError:
    return ModelError(
        f"{label}: the weights do not fit the architecture: {fault}. "
        "Name the weights that were saved from this architecture."
    )


@dataclass
class _Builder:
    origin: Origin
    weights: Mapping[str, Weights]
    unset: list[tuple[Any, Weights]] = field(default_factory=list)
    _made: dict[str, Any] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def container(self, config: Config) -> Any:
        name = legal_name(_name(config) or self._numbered("sequential"))
        if config["class_name"] == "Model":
            inputs, outputs = self._network(config["config"])
        else:
            inputs, outputs = self._sequence(config["config"])
        return tf_keras.Model(_unwrapped(inputs), _unwrapped(outputs), name=name)

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _input(self, layer: Config) -> Any:
        """The input that a layer describes, under the name that Keras 1 gave it."""
        kind, settings = layer["class_name"], layer["config"]
        is_named = kind == "InputLayer"
        name = settings["name"] if is_named else self._numbered(f"{kind.lower()}_input")
        dtype = settings.get("input_dtype") or "float32"
        shape = settings["batch_input_shape"]
        return tf_keras.Input(batch_shape=shape, dtype=dtype, name=legal_name(name))

    def _sequence(self, members: list[Config]) -> tuple[list[Any], list[Any]]:
        first = members[0]
        if branches := _branches(first):
            ends = [self._branch(branch) for branch in branches]
            inputs = [tensor for branch_inputs, _ in ends for tensor in branch_inputs]
            x = [tensor for _, branch_outputs in ends for tensor in branch_outputs]
        elif first["class_name"] in _CONTAINERS:
            inputs = [
                tf_keras.Input(batch_shape=t.shape, dtype=t.dtype, name=self._numbered("input"))
                for t in self._layer(first).inputs
            ]
            x = _unwrapped(inputs)
        else:
            inputs = [self._input(first)]
            x = inputs[0]
        for member in members:
            x = x if member["class_name"] == "InputLayer" else self._layer(member)(x)
        return inputs, [x]

    def _branch(self, branch: Config) -> tuple[list[Any], list[Any]]:
        if branch["class_name"] == "Model":
            return self._network(branch["config"])
        return self._sequence(
            branch["config"] if branch["class_name"] == "Sequential" else [branch]
        )

    def _network(self, config: Config) -> tuple[list[Any], list[Any]]:
        results: dict[tuple[str, int], list[Any]] = {}
        calls = []
        for layer in config["layers"]:
            if layer["class_name"] == "InputLayer":
                results[layer["name"], 0] = [self._input(layer)]
            # A container's first node is its own definition.
            first = int(layer["class_name"] in _CONTAINERS)
            calls += [(layer, *node) for node in enumerate(layer["inbound_nodes"], first)]

        def tensors(sources: list[list[Any]]) -> list[Any]:
            return [results[name, node][index] for name, node, index, *_ in sources]

        while calls:
            waiting = []
            for layer, node, sources in calls:
                if all((name, index) in results for name, index, *_ in sources):
                    outputs = self._layer(layer)(_unwrapped(tensors(sources)))
                    results[layer["name"], node] = (
                        outputs if isinstance(outputs, list) else [outputs]
                    )
                else:
                    waiting.append((layer, node, sources))
            if len(waiting) == len(calls):
                raise ValueError(f"layer '{waiting[0][0]['name']}' has inputs that do not exist")
            calls = waiting
        return tensors(config["input_layers"]), tensors(config["output_layers"])

    def _layer(self, config: Config) -> Any:
        key = _name(config) or str(id(config))
        if key not in self._made:
            self._made[key] = self._new_layer(config)
        return self._made[key]

    def _new_layer(self, config: Config) -> Any:
        kind, settings = config["class_name"], config["config"]
        if kind in _CONTAINERS:
            return self.container(config)
        name = legal_name(settings["name"])
        if kind == "TimeDistributed":
            return tf_keras.layers.TimeDistributed(self._layer(settings["layer"]), name=name)
        if kind == "Bidirectional":
            layer, values = self._both_ways(settings, name)
        else:
            stored = self.weights.get(settings["name"], [])
            layer, values = translate_layer(kind, settings | {"name": name}, stored, self.origin)
        if values or kind in self.origin.objects:
            self.unset.append((layer, values))
        return layer

    def _both_ways(self, settings: Config, name: str) -> tuple[Any, Weights]:
        kind, inner = settings["layer"]["class_name"], settings["layer"]["config"]
        stored = self.weights.get(inner["name"], [])
        inner = inner | {"name": legal_name(inner["name"])}
        half = len(stored) // 2
        recurrent, forward = translate_layer(kind, inner, stored[:half], self.origin)
        _, backward = translate_layer(kind, inner, stored[half:], self.origin)
        layer = tf_keras.layers.Bidirectional(recurrent, settings["merge_mode"], name=name)
        # Keras 1 repeats the last output at a masked step, where tf-keras would give zeros.
        layer.forward_layer.zero_output_for_mask = layer.backward_layer.zero_output_for_mask = False
        return layer, [*forward, *backward]


def _unwrapped(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
