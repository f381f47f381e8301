"""Rebuilds a model of Keras 1, which no later Keras loads, from tf-keras's layers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import tf_keras

from persistor.errors import ModelError
from persistor.graphdef.naming import legal_name
from persistor.models.keras import theano
from persistor.models.keras.formats import mappings
from persistor.models.keras.keras1_layers import Origin, Weights, translate_layer
from persistor.models.keras.keras1_weights import (
    CONTAINERS,
    layer_name,
    merged_branches,
    misfit,
    weights_by_layer,
)
from persistor.models.keras.types import (
    Config,
    CustomObjects,
    Json,
    KerasTensor,
    Layer,
    LiveModel,
    Nested,
)


def translate(
    config: Config, weights: Path | None, is_theano: bool, objects: CustomObjects, label: str
) -> tuple[LiveModel, list[str]]:
    """The model with its weights, kernels not yet flipped, and warnings about it."""
    if config["class_name"] not in CONTAINERS:
        raise ModelError(
            f"{label} holds a Keras 1 {config['class_name']}, and only Sequential and Model are "
            "translated. Make the model in a builder."
        )
    warnings = _fill_in_orderings(config)
    builder = _Builder(Origin(is_theano, objects), weights_by_layer(config, weights, label))
    model = builder.container(config)
    for layer, values in builder.unset:
        try:
            layer.set_weights(values)
        except ValueError as error:
            shapes = [[tuple(w.shape) for w in side] for side in (layer.weights, values)]
            raise misfit(
                label, f"layer '{layer.name}' needs {shapes[0]}, not {shapes[1]}"
            ) from error
    warnings += [
        f"layer '{part['config']['name']}' is hard-wired to training mode (mode 2): it normalises "
        "by each batch's own statistics, so the golden depends on the batch."
        for part in mappings(config)
        if part.get("class_name") == "BatchNormalization" and part["config"].get("mode") == 2
    ]
    return model, [*warnings, *(theano.padding_warnings(model) if is_theano else ())]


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


@dataclass
class _Builder:
    origin: Origin
    weights: Mapping[str, Weights]
    unset: list[tuple[Layer, Weights]] = field(default_factory=list)
    _made: dict[str, Layer] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def container(self, config: Config) -> LiveModel:
        name = legal_name(layer_name(config) or self._numbered("sequential"))
        if config["class_name"] == "Model":
            inputs, outputs = self._network(config["config"])
        else:
            inputs, outputs = self._sequence(config["config"])
        return tf_keras.Model(_unwrapped(inputs), _unwrapped(outputs), name=name)

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _input(self, layer: Config) -> KerasTensor:
        """The input that a layer describes, under the name that Keras 1 gave it."""
        kind, settings = layer["class_name"], layer["config"]
        is_named = kind == "InputLayer"
        name = settings["name"] if is_named else self._numbered(f"{kind.lower()}_input")
        dtype = settings.get("input_dtype") or "float32"
        shape = settings["batch_input_shape"]
        return tf_keras.Input(batch_shape=shape, dtype=dtype, name=legal_name(name))

    def _sequence(self, members: list[Config]) -> tuple[list[KerasTensor], list[KerasTensor]]:
        first = members[0]
        if branches := merged_branches(first):
            ends = [self._branch(branch) for branch in branches]
            inputs = [tensor for branch_inputs, _ in ends for tensor in branch_inputs]
            x = [tensor for _, branch_outputs in ends for tensor in branch_outputs]
        elif first["class_name"] in CONTAINERS:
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
            first = 1 if layer["class_name"] in CONTAINERS else 0
            calls += [(layer, *node) for node in enumerate(layer["inbound_nodes"], first)]

        def tensors(sources: list[list[Json]]) -> list[KerasTensor]:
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

    def _layer(self, config: Config) -> Layer:
        key = layer_name(config) or str(id(config))
        if key not in self._made:
            self._made[key] = self._new_layer(config)
        return self._made[key]

    def _new_layer(self, config: Config) -> Layer:
        kind, settings = config["class_name"], config["config"]
        if kind in CONTAINERS:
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

    def _both_ways(self, settings: Config, name: str) -> tuple[Layer, Weights]:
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


def _unwrapped(tensors: list[KerasTensor]) -> Nested:
    return tensors[0] if len(tensors) == 1 else tensors
