"""Converts the models of Keras 1 and early Keras 2 to what tf-keras can run.

No later Keras loads a Keras 1 file, so its model is rebuilt layer by layer. For Keras 2, only the
configuration is updated. A container is a Sequential or a Model, which may be nested in another.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import tf_keras

from persistor.errors import ModelError
from persistor.graphdef.editing import legal_name, legal_names
from persistor.graphdef.tensorflow import tf
from persistor.models.causes import KerasEvent, KerasRemark
from persistor.models.keras.files import (
    layer_names,
    mappings,
    missing_weights_error,
    text_of,
    weights_group,
)
from persistor.models.keras.old_layers import (
    TranslationContext,
    Weights,
    translate_layer,
    weight_counts,
)
from persistor.models.keras_internals import (
    Config,
    CustomObjects,
    Json,
    KerasTensor,
    Layer,
    LiveModel,
    Nested,
)
from persistor.results import Cause

_CONTAINERS = ("Sequential", "Model")
_WRAPPERS = ("TimeDistributed", "Bidirectional")


def translate_keras1(
    config: Config, weights: Path | None, is_theano: bool, objects: CustomObjects, label: str
) -> tuple[LiveModel, list[Cause]]:
    """Returns a Keras 1 model rebuilt in tf-keras, and any warnings. Does not flip kernels."""
    if config["class_name"] not in _CONTAINERS:
        raise ModelError(
            f"{label} holds a Keras 1 {config['class_name']}, and only Sequential and Model are "
            "translated. Create the model in a builder function instead."
        )
    warnings = _fill_in_orderings(config)
    builder = _Keras1Builder(
        TranslationContext(is_theano, objects), _weights_by_layer(config, weights, label)
    )
    model = builder.container(config)
    for layer, values in builder.unset:
        try:
            layer.set_weights(values)
        except ValueError as error:
            shapes = [[tuple(w.shape) for w in side] for side in (layer.weights, values)]
            raise _weights_error(
                label, f"layer '{layer.name}' needs {shapes[0]}, not {shapes[1]}"
            ) from error
    warnings += [
        KerasRemark(KerasEvent.USES_BATCH_STATISTICS, (part["config"]["name"],))
        for part in mappings(config)
        if part.get("class_name") == "BatchNormalization" and part["config"].get("mode") == 2
    ]
    return model, warnings


def _fill_in_orderings(config: Config) -> list[Cause]:
    """Sets a missing `dim_ordering` to the model's most common one, and warns of each guess."""
    parts = [part for part in mappings(config) if isinstance(part.get("config"), dict)]
    stated = Counter(p["config"]["dim_ordering"] for p in parts if "dim_ordering" in p["config"])
    unstated = [
        part["config"]
        for part in parts
        if str(part.get("class_name")).endswith(("2D", "3D"))
        and not str(part.get("class_name")).startswith("SpatialDropout")
        and "dim_ordering" not in part["config"]
    ]
    ordering = stated.most_common(1)[0][0] if stated else "tf"
    for settings in unstated:
        settings["dim_ordering"] = ordering
    return [
        KerasRemark(KerasEvent.ASSUMED_DIM_ORDERING, (s["name"],), ordering)
        for s in (unstated if len(stated) != 1 else ())
    ]


@dataclass
class _Keras1Builder:
    context: TranslationContext
    weights: Mapping[str, Weights]
    unset: list[tuple[Layer, Weights]] = field(default_factory=list)
    _made: dict[str, Layer] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def container(self, config: Config) -> LiveModel:
        name = legal_name(_layer_name(config) or self._numbered("sequential"))
        if config["class_name"] == "Model":
            inputs, outputs = self._network(config["config"])
        else:
            inputs, outputs = self._sequence(config["config"])
        model: LiveModel = tf_keras.Model(_unwrapped(inputs), _unwrapped(outputs), name=name)
        return model

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _input(self, layer: Config) -> KerasTensor:
        """Returns a Keras Input for a model's first layer, with the input's name from Keras 1."""
        kind, settings = layer["class_name"], layer["config"]
        is_named = kind == "InputLayer"
        name = settings["name"] if is_named else self._numbered(f"{kind.lower()}_input")
        dtype = settings.get("input_dtype") or "float32"
        shape = settings["batch_input_shape"]
        return tf_keras.Input(batch_shape=shape, dtype=dtype, name=legal_name(name))

    def _sequence(self, members: list[Config]) -> tuple[list[KerasTensor], list[KerasTensor]]:
        first = members[0]
        if branches := _merged_branches(first):
            ends = [self._branch(branch) for branch in branches]
            inputs = [tensor for branch_inputs, _ in ends for tensor in branch_inputs]
            x = [tensor for _, branch_outputs in ends for tensor in branch_outputs]
        elif first["class_name"] in _CONTAINERS:
            inputs = [
                tf_keras.Input(batch_shape=t.shape, dtype=t.dtype, name=self._numbered("input"))
                for t in cast(LiveModel, self._layer(first)).inputs
            ]
            x = _unwrapped(inputs)
        else:
            inputs = [self._input(first)]
            x = inputs[0]
        for member in members:
            x = x if member["class_name"] == "InputLayer" else self._layer(member)(x)
        return inputs, [x]

    def _branch(self, branch: Config) -> tuple[list[KerasTensor], list[KerasTensor]]:
        if branch["class_name"] == "Model":
            return self._network(branch["config"])
        return self._sequence(
            branch["config"] if branch["class_name"] == "Sequential" else [branch]
        )

    def _network(self, config: Config) -> tuple[list[KerasTensor], list[KerasTensor]]:
        results: dict[tuple[str, int], list[KerasTensor]] = {}
        calls = []
        for layer in config["layers"]:
            if layer["class_name"] == "InputLayer":
                results[layer["name"], 0] = [self._input(layer)]
            # A container's first node is its own definition.
            first = 1 if layer["class_name"] in _CONTAINERS else 0
            calls += [(layer, *node) for node in enumerate(layer["inbound_nodes"], first)]

        def tensors(sources: list[list[Json]]) -> list[KerasTensor]:
            return [results[name, node][index] for name, node, index, *_ in sources]

        while calls:
            waiting = []
            for layer, node, sources in calls:
                if all((name, index) in results for name, index, *_ in sources):
                    outputs = self._layer(layer)(_unwrapped(tensors(sources)))
                    results[layer["name"], node] = tf.nest.flatten(outputs)
                else:
                    waiting.append((layer, node, sources))
            if len(waiting) == len(calls):
                raise ValueError(f"layer '{waiting[0][0]['name']}' has inputs that do not exist")
            calls = waiting
        return tensors(config["input_layers"]), tensors(config["output_layers"])

    def _layer(self, config: Config) -> Layer:
        key = _layer_name(config) or str(id(config))
        if key not in self._made:
            self._made[key] = self._new_layer(config)
        return self._made[key]

    def _new_layer(self, config: Config) -> Layer:
        kind, settings = config["class_name"], config["config"]
        if kind in _CONTAINERS:
            return self.container(config)
        name = legal_name(settings["name"])
        if kind == "TimeDistributed":
            inner = self._layer(settings["layer"])
            return cast(Layer, tf_keras.layers.TimeDistributed(inner, name=name))
        if kind == "Bidirectional":
            layer, values = self._bidirectional(settings, name)
        else:
            stored = self.weights.get(settings["name"], [])
            layer, values = translate_layer(kind, settings | {"name": name}, stored, self.context)
        if values or kind in self.context.objects:
            self.unset.append((layer, values))
        return layer

    def _bidirectional(self, settings: Config, name: str) -> tuple[Layer, Weights]:
        kind, inner = settings["layer"]["class_name"], settings["layer"]["config"]
        stored = self.weights.get(inner["name"], [])
        inner = inner | {"name": legal_name(inner["name"])}
        half = len(stored) // 2
        recurrent, forward = translate_layer(kind, inner, stored[:half], self.context)
        _, backward = translate_layer(kind, inner, stored[half:], self.context)
        layer = tf_keras.layers.Bidirectional(recurrent, settings["merge_mode"], name=name)
        # Keras 1 repeats the last output at a masked step, where tf-keras would give zeros.
        layer.forward_layer.zero_output_for_mask = layer.backward_layer.zero_output_for_mask = False
        return layer, [*forward, *backward]


def _unwrapped(tensors: list[KerasTensor]) -> Nested:
    return tensors[0] if len(tensors) == 1 else tensors


def _weights_by_layer(config: Config, path: Path | None, label: str) -> dict[str, Weights]:
    """Returns the weights in `path` by layer name. As in Keras 1, they are matched by order."""
    members = [(m, [name for side in _owners(m) for name in side]) for m in _members(config)]
    if path is None:
        if any(owners for _, owners in members):
            raise missing_weights_error(label)
        return {}
    with weights_group(path) as file:
        groups = [file[name] for name in layer_names(file) or ()]
        stored = [[g[text_of(name)][()] for name in g.attrs["weight_names"]] for g in groups]
    if len(stored) != len(members):
        stored, members = [arrays for arrays in stored if arrays], [m for m in members if m[1]]
    if len(stored) != len(members):
        raise _weights_error(
            label, f"{len(members)} layers need weights, {path.name} has {len(stored)}"
        )
    by_layer: dict[str, Weights] = {}
    for (member, owners), arrays in zip(members, stored, strict=True):
        # Only a custom layer has weights that cannot be counted from its configuration.
        owners = owners or [str(_layer_name(member))] * len(arrays)
        if len(owners) != len(arrays):
            raise _weights_error(
                label, f"'{_layer_name(member)}' needs {len(owners)} arrays, not {len(arrays)}"
            )
        own: dict[str, Weights] = {}
        for owner, values in zip(owners, arrays, strict=True):
            own.setdefault(owner, []).append(values)
        by_layer |= own
    return by_layer


def _weights_error(label: str, problem: str) -> ModelError:
    return ModelError(
        f"{label}: the weights do not fit the architecture: {problem}. Use a weights file that was "
        "saved from this architecture."
    )


def _members(container: Config) -> list[Config]:
    """Returns a container's layers in the order in which Keras 1 stored their weights."""
    if container["class_name"] == "Model":
        return list(container["config"]["layers"])
    first, *rest = container["config"]
    branches = _merged_branches(first)
    if not branches:
        return [first, *rest]
    inner = [m for b in branches for m in (_members(b) if b["class_name"] in _CONTAINERS else [b])]
    # Branches may share layers, which are then described once in each.
    return [*{_layer_name(member) or id(member): member for member in inner}.values(), *rest]


def _merged_branches(layer: Config) -> list[Config]:
    """Returns the models that a Merge layer at the start of a Sequential joins."""
    return layer["config"].get("layers", []) if layer["class_name"] == "Merge" else []


def _layer_name(layer: Config) -> str | None:
    return layer["config"].get("name") if isinstance(layer["config"], dict) else layer.get("name")


def _owners(layer: Config) -> tuple[list[str], list[str]]:
    """Returns two lists with a layer name per weight array: the trainable, then the others."""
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


def update_keras2(config: Config) -> list[Cause]:
    """Edits an old Keras 2 configuration so that tf-keras loads it. Returns what was changed."""
    replaced = set()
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
            replaced.add(kind)
        elif kind in ("GRU", "GRUCell"):
            settings.setdefault("reset_after", False)  # This was the only form before Keras 2.1.5.
    _legalise_names(config, layers)
    return [
        KerasRemark(KerasEvent.GPU_LAYER_REPLACED, (kind,), kind.removeprefix("CuDNN"))
        for kind in sorted(replaced)
    ]


def _simplify_functions(settings: Config) -> None:
    """Rewrites custom functions in `settings` from Keras 2.13's form to one that HDF5 can load."""
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("class_name") == "function":
            role = key.rpartition("_")[2]
            # Only an activation matters to trained weights in inference.
            simpler = {"activation": value.get("config"), "initializer": "zeros"}
            settings[key] = {**simpler, "regularizer": None, "constraint": None}.get(role, value)


def _legalise_names(config: Config, layers: list[Config]) -> None:
    """Renames layers whose names other backends allowed, but a TensorFlow name scope does not."""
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
