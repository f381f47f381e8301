"""What a graph's collections hold: nodes, train ops and assets."""

import copy
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Unpack

from google.protobuf import message

from persistor.errors import ModelError
from persistor.graphdef.nodes import nodes_by_name, source_node
from persistor.graphdef.tensorflow import CollectionDef, MetaGraphDef, VariableDef
from persistor.graphs.collection_export import items_of, name_in
from persistor.graphs.inspected import ModelLike, Options, Source, reading
from persistor.models.meta_files import asset_files, collected
from persistor.tensors import plain_name

VARIABLE_KEYS = (
    *("trainable_variables", "variables", "model_variables", "moving_average_variables"),
    *("local_variables", "metric_variables", "global_step"),
)
_TRAIN_KEYS = ("train_op", "saved_model_train_op")
_TRAIN_SIGNATURE = "__saved_model_train_op"
# TensorFlow Transform's `annotate_asset` fills these two in step.
_ANNOTATION_KEYS = ("tft_asset_key_collection", "tft_asset_filename_collection")


def collection_defs(model: ModelLike, **options: Unpack[Options]) -> dict[str, CollectionDef]:
    """Each collection as a CollectionDef, which `import_meta_graph` reads from a MetaGraphDef."""
    with reading(model, options) as source:
        found = source.meta.collection_def
        return {key: copy.deepcopy(found[key]) for key in sorted(found)}


def node_names_in_collections(model: ModelLike, **options: Unpack[Options]) -> dict[str, list[str]]:
    """For each collection that holds ops, tensors or variables, the names of their nodes."""
    with reading(model, options) as source:
        keys = source.live.get_all_collection_keys() if source.live else source.meta.collection_def
        found = {key: _node_names(source, key) for key in sorted(keys)}
    return {key: names for key, names in found.items() if names}


def train_ops(model: ModelLike, **options: Unpack[Options]) -> list[str]:
    """The names of the nodes that run a training step."""
    with reading(model, options) as source:
        names = [name for key in _TRAIN_KEYS for name in _node_names(source, key)]
        if _TRAIN_SIGNATURE in source.meta.signature_def:
            outputs = source.meta.signature_def[_TRAIN_SIGNATURE].outputs
            names += [outputs[key].name for key in sorted(outputs)]
    return _nodes_of(names)


def asset_annotations(model: ModelLike, **options: Unpack[Options]) -> dict[str, str]:
    """Each asset's file name by its key: the annotated one, or else the tensor for its path."""
    with reading(model, options) as source:
        keys, files = (_texts(source.meta, key) for key in _ANNOTATION_KEYS)
        by_tensor = asset_files(source.meta) or _asset_constants(source)
    if len(keys) != len(files):
        raise ModelError(
            f"the graph annotates {len(keys)} asset key(s) but {len(files)} file name(s). "
            f"Add to {_ANNOTATION_KEYS[0]} and {_ANNOTATION_KEYS[1]} together."
        )
    annotated = {_file_name(key): _file_name(file) for key, file in zip(keys, files, strict=True)}
    others = {
        plain_name(t): file for t, file in by_tensor.items() if file not in annotated.values()
    }
    return {**annotated, **others}


def variable_defs(meta: MetaGraphDef, key: str) -> list[VariableDef]:
    if key not in meta.collection_def:
        return []
    try:
        return [VariableDef.FromString(item) for item in meta.collection_def[key].bytes_list.value]
    except message.DecodeError as error:
        raise ModelError(
            f"the collection '{key}' holds something other than variables. Export the model again."
        ) from error


def _node_names(source: Source, key: str) -> list[str]:
    if source.live is not None:
        return _nodes_of(name_in(source.live, item) for item in items_of(source.live, key))
    variables = variable_defs(source.meta, key) if key in VARIABLE_KEYS else []
    return _nodes_of([*collected(source.meta, key), *(item.variable_name for item in variables)])


def _nodes_of(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(source_node(name) for name in names if name))


def _texts(meta: MetaGraphDef, key: str) -> list[str]:
    items = meta.collection_def[key].bytes_list.value if key in meta.collection_def else ()
    return [item.decode(errors="replace") for item in items]


def _asset_constants(source: Source) -> dict[str, str]:
    """The assets of a graph that is not yet a SavedModel, and has their paths as constants."""
    names = _node_names(source, "asset_filepaths")
    nodes = nodes_by_name(source.graph) if names else {}
    return {
        name: _file_name(path.decode(errors="replace"))
        for name in names
        if name in nodes and nodes[name].op == "Const"
        for path in nodes[name].attr["value"].tensor.string_val[:1]
    }


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at both kinds of slash.
