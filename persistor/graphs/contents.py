"""Lists what a model holds: collections, train ops, assets, variables and parameter counts."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import NamedTuple, Unpack, cast

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import attribute, shape_of, source_node, unique_name
from persistor.graphdef.tensorflow import CollectionDef, MetaGraphDef, TensorShapeProto, tf
from persistor.graphdef.variables import VARIABLES
from persistor.graphs.inspected import (
    InspectedModel,
    ListsVariables,
    ModelKeywords,
    ModelKind,
    ModelLike,
    inspecting,
    items_of,
    name_in,
)
from persistor.models.saved_files import asset_files, collected, collected_variables
from persistor.tensors import plain_name

_SAVED_KEYS = ("trainable_variables", "variables", "model_variables", "moving_average_variables")
VARIABLE_KEYS = (*_SAVED_KEYS, "local_variables", "metric_variables", "global_step")
_TRAIN_KEYS = ("train_op", "saved_model_train_op")
_TRAIN_SIGNATURE = "__saved_model_train_op"
# TensorFlow Transform's `annotate_asset` adds one item to each of these two collections.
_ANNOTATION_KEYS = ("tft_asset_key_collection", "tft_asset_filename_collection")
_FLOATS = {kind.as_datatype_enum for kind in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}


def collection_defs(model: ModelLike, **options: Unpack[ModelKeywords]) -> dict[str, CollectionDef]:
    """Returns each collection as a CollectionDef, the form that `import_meta_graph` reads."""
    with inspecting(model, options) as inspected:
        found = inspected.meta.collection_def
        return {key: copy.deepcopy(found[key]) for key in sorted(found)}


def node_names_in_collections(
    model: ModelLike, **options: Unpack[ModelKeywords]
) -> dict[str, list[str]]:
    """Returns the node names in each collection that holds ops, tensors or variables."""
    with inspecting(model, options) as inspected:
        live = inspected.live
        keys = live.get_all_collection_keys() if live else inspected.meta.collection_def
        found = {key: _node_names(inspected, key) for key in sorted(keys)}
    return {key: names for key, names in found.items() if names}


def train_ops(model: ModelLike, **options: Unpack[ModelKeywords]) -> list[str]:
    """Returns the names of the nodes that run a training step."""
    with inspecting(model, options) as inspected:
        names = [name for key in _TRAIN_KEYS for name in _node_names(inspected, key)]
        if _TRAIN_SIGNATURE in inspected.meta.signature_def:
            outputs = inspected.meta.signature_def[_TRAIN_SIGNATURE].outputs
            names += [outputs[key].name for key in sorted(outputs)]
    return _nodes_of(names)


def asset_annotations(model: ModelLike, **options: Unpack[ModelKeywords]) -> dict[str, str]:
    """Maps each asset's annotated key, or else the tensor that holds its path, to its file name."""
    with inspecting(model, options) as inspected:
        keys, files = (_texts(inspected.meta, key) for key in _ANNOTATION_KEYS)
        by_tensor = asset_files(inspected.meta) or _asset_constants(inspected)
    if len(keys) != len(files):
        raise ModelError(
            f"the graph annotates {len(keys)} asset key(s) but {len(files)} file name(s). For each "
            f"asset, add one item to each of the collections {_ANNOTATION_KEYS[0]} and "
            f"{_ANNOTATION_KEYS[1]}."
        )
    annotated = {_file_name(key): _file_name(file) for key, file in zip(keys, files, strict=True)}
    others = {
        plain_name(t): file for t, file in by_tensor.items() if file not in annotated.values()
    }
    return {**annotated, **others}


def _node_names(inspected: InspectedModel, key: str) -> list[str]:
    if inspected.live is not None:
        return _nodes_of(name_in(inspected.live, item) for item in items_of(inspected.live, key))
    variables = collected_variables(inspected.meta, key) if key in VARIABLE_KEYS else []
    return _nodes_of([*collected(inspected.meta, key), *(item.variable_name for item in variables)])


def _nodes_of(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(source_node(name) for name in names if name))


def _texts(meta: MetaGraphDef, key: str) -> list[str]:
    items = meta.collection_def[key].bytes_list.value if key in meta.collection_def else ()
    return [item.decode(errors="replace") for item in items]


def _asset_constants(inspected: InspectedModel) -> dict[str, str]:
    """Maps each constant in the collection `asset_filepaths` to the file name that it holds."""
    names = _node_names(inspected, "asset_filepaths")
    nodes = inspected.graph.nodes if names else {}
    return {
        name: _file_name(path.decode(errors="replace"))
        for name in names
        if name in nodes and nodes[name].op == "Const"
        for path in nodes[name].attr["value"].tensor.string_val[:1]
    }


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at both kinds of slash.


@dataclass(frozen=True)
class ParameterCounts:
    """The counts of a model's trainable parameters. A frozen graph's float constants count."""

    total: int
    by_scope: dict[str, int]
    """The counts by top scope, which is the part of a name before its first `/`."""
    by_name: dict[str, int]
    all_variable_elements: int
    """The number of trainable values plus other saved values, such as an optimiser's state."""
    uncounted: tuple[str, ...] = ()
    """The names of the variables whose size the graph does not state."""


class _Variable(NamedTuple):
    name: str
    size: int | None
    is_trainable: bool


def count_parameters(model: ModelLike, **options: Unpack[ModelKeywords]) -> ParameterCounts:
    """Counts the trainable parameters: in total, by top scope and by name."""
    with inspecting(model, options) as inspected:
        variables = _variables(inspected)
        if inspected.kind is ModelKind.FROZEN_GRAPH:
            variables += _float_constants(inspected.graph)
    variables = _with_unique_names(variables)
    by_name = {v.name: v.size for v in variables if v.is_trainable and v.size is not None}
    by_scope: Counter[str] = Counter()
    for name, size in by_name.items():
        by_scope[name.partition("/")[0]] += size
    return ParameterCounts(
        total=sum(by_name.values()),
        by_scope=dict(by_scope),
        by_name=by_name,
        all_variable_elements=sum(variable.size or 0 for variable in variables),
        uncounted=tuple(variable.name for variable in variables if variable.size is None),
    )


def variables_to_save(model: ModelLike, **options: Unpack[ModelKeywords]) -> list[str]:
    """Returns the names of the trainable, global, model and moving-average variables."""
    with inspecting(model, options) as inspected:
        return [variable.name for variable in _with_unique_names(_variables(inspected))]


def _variables(inspected: InspectedModel) -> list[_Variable]:
    if inspected.kind is ModelKind.KERAS:
        return [
            _Variable(source_node(name), math.prod(shape), is_trainable)
            for name, shape, is_trainable in cast(ListsVariables, inspected.model).variables()
        ]
    if inspected.kind is ModelKind.FROZEN_GRAPH:
        # A GraphDef that still has variables does not say which of them are trainable.
        nodes = (node for node in inspected.graph if node.op in VARIABLES)
        return [_Variable(n.name, _size(attribute(n, "shape").shape), True) for n in nodes]
    if inspected.live is not None:
        return _live_variables(inspected.live)
    if inspected.meta.HasField("object_graph_def"):
        return _object_variables(inspected.meta)
    return _collected_variables(inspected.meta)


def _live_variables(graph: tf.Graph) -> list[_Variable]:
    collected = {key: list(items_of(graph, key)) for key in _SAVED_KEYS}
    captured = getattr(graph, "variables", ())  # The graph of a tf.function.
    trained = {id(v) for v in (*collected[_SAVED_KEYS[0]], *(v for v in captured if v.trainable))}
    everything = {id(v): v for items in (*collected.values(), captured) for v in items}
    return [
        _Variable(source_node(variable.name), variable.shape.num_elements(), key in trained)
        for key, variable in everything.items()
        if isinstance(variable, tf.Variable)
    ]


def _collected_variables(meta: MetaGraphDef) -> list[_Variable]:
    nodes = Graph(meta.graph_def).nodes
    found: dict[str, _Variable] = {}
    for key in _SAVED_KEYS:
        for name in (source_node(item.variable_name) for item in collected_variables(meta, key)):
            is_stated = name in nodes and "shape" in nodes[name].attr
            size = _size(nodes[name].attr["shape"].shape) if is_stated else None
            found.setdefault(name, _Variable(name, size, key == "trainable_variables"))
    return list(found.values())


def _object_variables(meta: MetaGraphDef) -> list[_Variable]:
    """Returns the variables of a TensorFlow 2 SavedModel."""
    objects = meta.object_graph_def.nodes
    # Freezing a Keras layer leaves its variables' flags set, but takes them off its own list.
    frozen: set[int] = set()
    for saved in objects:
        children = {child.local_name: child.node_id for child in saved.children}
        if "variables" in children and "trainable_variables" in children:
            every, trained = (
                {item.node_id for item in objects[children[key]].children}
                for key in ("variables", "trainable_variables")
            )
            frozen |= every - trained
    variables = {n: saved.variable for n, saved in enumerate(objects) if saved.HasField("variable")}
    return [
        _Variable(variable.name, _size(variable.shape), variable.trainable and number not in frozen)
        for number, variable in variables.items()
    ]


def _float_constants(graph: Graph) -> Iterator[_Variable]:
    for node in graph.all_nodes:
        if node.op == "Const" and (tensor := attribute(node, "value").tensor).dtype in _FLOATS:
            yield _Variable(node.name, _size(tensor.tensor_shape), True)


def _with_unique_names(variables: Iterable[_Variable]) -> list[_Variable]:
    """Returns `variables` with a number added to repeated names, which TensorFlow 2 allows."""
    named: dict[str, _Variable] = {}
    for variable in variables:
        name = unique_name(variable.name, named)
        named[name] = variable._replace(name=name)
    return list(named.values())


def _size(proto: TensorShapeProto) -> int | None:
    shape = shape_of(proto)
    return None if shape is None or None in shape else math.prod(dim.size for dim in proto.dim)
