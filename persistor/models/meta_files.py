"""Reads the MetaGraphDef of a SavedModel or a checkpoint."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from google.protobuf import message, text_format

from persistor.errors import ModelError, listed
from persistor.files import decode_text, refuse_missing, refuse_placeholder_file, shown
from persistor.graphdef.serialising import MAX_GRAPH_BYTES
from persistor.graphdef.tensorflow import (
    AssetFileDef,
    CollectionDef,
    MetaGraphDef,
    SavedModel,
    SaverDef,
    VariableDef,
)
from persistor.models.checkpoint_files import checkpoint_prefix, meta_file

Proto = TypeVar("Proto", bound=message.Message)

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def is_saved_model(path: Path) -> bool:
    return saved_model_file(path) is not None


def saved_model_file(path: Path) -> Path | None:
    """A folder's saved_model.pb or .pbtxt; among numbered versions, that of the highest."""
    if not path.is_dir():
        return None
    versions = [child for child in path.iterdir() if re.fullmatch("[0-9]+", child.name)]
    folders = [path, *sorted(versions, key=lambda child: int(child.name), reverse=True)]
    files = (folder / name for folder in folders for name in _SAVED_MODEL_FILES)
    return next((file for file in files if file.is_file()), None)


def default_signature(path: Path | None) -> str:
    """The signature to take where none is named. A TensorFlow 1 Hub module has its own."""
    file = path and saved_model_file(path)
    return "default" if file and file.with_name("tfhub_module.pb").exists() else "serving_default"


def read_meta_graph(path: Path, tags: Collection[str] | None = None) -> MetaGraphDef:
    """The graph of a checkpoint, or a SavedModel's with these tags: by default the serving one."""
    if file := saved_model_file(path):
        saved = _parse(file, SavedModel())
        return _with_tags(saved.meta_graphs, tags, file)
    prefix = checkpoint_prefix(path)
    if prefix is None:
        refuse_missing(path, ModelError)
        raise ModelError(f"{shown(path)} is neither a SavedModel nor a checkpoint.")
    if tags is not None:
        raise ModelError(f"{prefix.name} is a checkpoint, which has no tags. Leave `tags` out.")
    file = meta_file(prefix)
    meta = _parse(file, MetaGraphDef())
    if not meta.graph_def.node:
        raise ModelError(f"{shown(file)} is truncated: it holds no graph. Copy it again.")
    return meta


def asset_files(meta: MetaGraphDef) -> dict[str, str]:
    """The name of each asset's file, by the tensor that holds its path."""
    packed = _collection(meta, "saved_model_assets").any_list.value
    assets = meta.asset_file_def or [AssetFileDef.FromString(asset.value) for asset in packed]
    return {asset.tensor_info.name: asset.filename for asset in assets}


def collected(meta: MetaGraphDef, key: str) -> list[str]:
    """The ops and tensors in one of a graph's collections."""
    return list(_collection(meta, key).node_list.value)


def collected_variables(meta: MetaGraphDef, key: str) -> list[VariableDef]:
    return list(map(VariableDef.FromString, _collection(meta, key).bytes_list.value))


def local_initialisers(meta: MetaGraphDef) -> dict[str, str]:
    """The op that sets each variable that is never saved, such as the count of a metric."""
    variables = collected_variables(meta, "local_variables")
    return {variable.variable_name: variable.initializer_name for variable in variables}


def saver_of(meta: MetaGraphDef) -> SaverDef:
    """The SaverDef that a graph was saved with; a blank one where it has none."""
    savers = _collection(meta, "savers").bytes_list.value
    if meta.saver_def.restore_op_name or not savers:
        return meta.saver_def
    return SaverDef.FromString(savers[0])


def _collection(meta: MetaGraphDef, key: str) -> CollectionDef:
    return meta.collection_def.get(key) or CollectionDef()


def _parse(file: Path, proto: Proto) -> Proto:
    kind = type(proto).__name__
    refuse_placeholder_file(file, ModelError)
    if file.stat().st_size > MAX_GRAPH_BYTES:
        raise ModelError(f"{shown(file)} is over 2 GiB, the most that a {kind} can hold.")
    data = file.read_bytes()
    try:
        return proto.FromString(data)
    except message.DecodeError:
        pass
    try:
        return text_format.Parse(decode_text(data), proto, allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise ModelError(
            f"{shown(file)} is not a whole {kind} ({len(data):,} bytes): it is truncated, damaged "
            "or another kind of file. Copy or download it again."
        ) from error


def _with_tags(
    metas: Iterable[MetaGraphDef], tags: Collection[str] | None, file: Path
) -> MetaGraphDef:
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in metas if meta.graph_def.node}
    if not by_tags:
        raise ModelError(
            f"{shown(file)} holds no SavedModel graph. If it is a frozen graph, name the file "
            "itself; otherwise copy it again."
        )
    if tags is None and len(by_tags) == 1:
        return next(iter(by_tags.values()))
    if tags is None and frozenset(["serve"]) not in by_tags and frozenset() in by_tags:
        return by_tags[frozenset()]  # A TensorFlow 1 Hub module's graph for inference.
    wanted = frozenset(["serve"] if tags is None else tags)
    if wanted not in by_tags:
        raise ModelError(
            f"{file.parent.name} has no graph tagged {_tag_list(wanted)}. "
            f"Set `tags` to one of: {listed(map(_tag_list, by_tags))}."
        )
    return by_tags[wanted]


def _tag_list(tags: Collection[str]) -> str:
    return f"[{', '.join(sorted(tags))}]"
