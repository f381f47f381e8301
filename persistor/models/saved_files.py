"""Finds the files of a checkpoint or a SavedModel, and reads its MetaGraphDef.

A checkpoint's *prefix* is the path that its files share, such as `run/model-100`. Checkpoints whose
names differ only in the step number form a *series*. A *shard* is one of the `.data` files.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from google.protobuf import message, text_format

from persistor.errors import ModelError, listed
from persistor.files import check_exists, check_has_content, decode_text, read_text, shown
from persistor.graphdef.graph_files import MAX_GRAPH_BYTES
from persistor.graphdef.tensorflow import (
    AssetFileDef,
    CheckpointState,
    CollectionDef,
    MetaGraphDef,
    SavedModelProto,
    SaverDef,
    VariableDef,
    tf,
)

_Proto = TypeVar("_Proto", bound=message.Message)

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
MODEL_FILE_ENDINGS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras")
_CHECKPOINT_FILE = re.compile(r"(.+)\.(?:meta|index|data-\d{5}-of-\d{5})")
_STEP = re.compile(r"(.*?)[-_]?(\d*)(?:\.ckpt)?")
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def checkpoint_prefix(path: Path) -> Path | None:
    """Returns the prefix for a path that is a prefix, a checkpoint's file or a folder of them.

    For a folder it chooses the latest checkpoint. It returns None if the path is no checkpoint.
    """
    if path.is_dir():
        return _latest(path)
    if path.name == "checkpoint" and path.is_file() and not _has_files(path):
        return _latest(path.parent)
    if path.is_file():
        if match := _CHECKPOINT_FILE.fullmatch(path.name):
            return path.with_name(match[1])
        # Before TensorFlow 0.12, a checkpoint was one file whose name was the prefix.
        return path if path.suffix not in MODEL_FILE_ENDINGS and _has_files(path) else None
    return path if _has_files(path) else None


def recorded_latest(folder: Path) -> str | None:
    """Returns the path that a folder's `checkpoint` file records as the latest, if there is one."""
    file = folder / "checkpoint"
    if not file.is_file() or not file.stat().st_size:
        return None
    state = CheckpointState()
    check_has_content(file, ModelError)
    try:
        text_format.Merge(read_text(file), state)
    except text_format.ParseError as error:
        raise ModelError(
            f"{shown(file)} is damaged ({str(error)[:200]}). Use a checkpoint's .meta file as the "
            "model, or delete the damaged file so that persistor uses the highest step."
        ) from error
    return str(state.model_checkpoint_path) or None


def check_weight_files(prefix: Path) -> None:
    """Raises a ModelError unless a checkpoint's index and all of its shards are present."""
    if prefix.is_file():
        check_has_content(prefix, ModelError)
        return
    index = _with_ending(prefix, ".index")
    siblings = sorted(file.name for file in prefix.parent.glob("*"))
    pattern = re.compile(re.escape(prefix.name) + r"\.data-\d{5}-of-(\d{5})")
    counts = [int(match[1]) for name in siblings if (match := pattern.fullmatch(name))] or [1]
    layouts = [
        [_with_ending(prefix, f".data-{shard:05}-of-{count:05}") for shard in range(count)]
        for count in counts
    ]
    shards = next((files for files in layouts if all(map(Path.exists, files))), layouts[0])
    for file in (index, *shards):
        if not file.exists():
            raise ModelError(
                f"{shown(file)} is missing, so the weights cannot be read. "
                f"Copy the .index file and every .data shard of {prefix.name}."
            )
        # TensorFlow leaves a shard empty where a device had nothing to save.
        if file == index or len(shards) == 1 or file.stat().st_size:
            check_has_content(file, ModelError)


def meta_file(prefix: Path) -> Path:
    """Returns a checkpoint's .meta file, or that of another step: many scripts write only one."""
    series = _series_and_step(prefix.name)[0]
    others = [name for name in _prefixes(prefix.parent) if _series_and_step(name)[0] == series]
    for name in (prefix.name, *reversed(others)):
        if (file := prefix.with_name(f"{name}.meta")).exists():
            return file
    check_weight_files(prefix)
    if _is_object_based(prefix):
        raise ModelError(
            f"{shown(prefix)} is an object-based TensorFlow 2 checkpoint: it holds weights but no "
            "graph. Export a SavedModel, or build the model and restore it in a builder function."
        )
    raise ModelError(
        f"{shown(prefix)}.meta is missing, so the checkpoint has weights but no graph. Copy that "
        "file too, or build the model and restore it in a builder function."
    )


def _with_ending(prefix: Path, ending: str) -> Path:
    return prefix.with_name(prefix.name + ending)


def _prefixes(folder: Path) -> list[str]:
    matches = (_CHECKPOINT_FILE.fullmatch(file.name) for file in folder.glob("[!.]*"))
    return sorted({match[1] for match in matches if match}, key=_series_and_step)


def _has_files(prefix: Path) -> bool:
    return prefix.name in _prefixes(prefix.parent)


def _series_and_step(name: str) -> tuple[str, int]:
    match = _STEP.fullmatch(name)
    return (match[1], int(match[2] or -1)) if match else (name, -1)


def _latest(folder: Path) -> Path | None:
    """Returns the prefix of the latest checkpoint in `folder`, even if the folder was copied."""
    own = _prefixes(folder)
    recorded = recorded_latest(folder)
    if recorded is not None:
        written = PureWindowsPath(recorded)  # It splits at both kinds of slash.
        if written.name in own:
            return folder / written.name
        below = folder.joinpath(*written.parts)
        if not written.anchor and ".." not in written.parts and _has_files(below):
            return below
        if not own:
            raise ModelError(
                f"{shown(folder / 'checkpoint')} names '{recorded}', but that checkpoint's files "
                "are not in its folder. Copy the files into that folder, or use the checkpoint's "
                "own path as the model."
            )
        series, step = _series_and_step(written.name)
        steps = [number for name, number in map(_series_and_step, own) if name == series]
        if steps and max(steps) < step:
            raise ModelError(
                f"{shown(folder / 'checkpoint')} says that {written.name} is the latest "
                f"checkpoint, but the folder holds only older ones: {listed(own)}. Copy the latest "
                "checkpoint into the folder, or use an older one's .meta file as the model."
            )
    own = [name for name in own if _with_ending(folder / name, ".index").exists()] or own
    if len({_series_and_step(name)[0] for name in own}) > 1:
        raise ModelError(
            f"{shown(folder)} holds several checkpoints and does not say which is the latest: "
            f"{listed(own)}. Add the name of one checkpoint to the model's path."
        )
    return folder / own[-1] if own else None


def _is_object_based(prefix: Path) -> bool:
    try:
        return bool(tf.train.load_checkpoint(str(prefix)).has_tensor(_OBJECT_GRAPH_KEY))
    except (tf.errors.OpError, ValueError, RuntimeError):
        return False


def is_saved_model(path: Path) -> bool:
    return saved_model_file(path) is not None


def saved_model_file(path: Path) -> Path | None:
    """Returns the saved_model.pb or .pbtxt in `path`, or else in its highest numbered subfolder."""
    if not path.is_dir():
        return None
    versions = [child for child in path.iterdir() if re.fullmatch("[0-9]+", child.name)]
    folders = [path, *sorted(versions, key=lambda child: int(child.name), reverse=True)]
    files = (folder / name for folder in folders for name in _SAVED_MODEL_FILES)
    return next((file for file in files if file.is_file()), None)


def default_signature(path: Path | None) -> str:
    """Returns the default signature's name: `serving_default`, or `default` for a TF Hub module."""
    file = path and saved_model_file(path)
    return "default" if file and file.with_name("tfhub_module.pb").exists() else "serving_default"


def read_meta_graph(path: Path, tags: Collection[str] | None = None) -> MetaGraphDef:
    """Reads the graph of a checkpoint, or the graph of a SavedModel that has these tags."""
    if file := saved_model_file(path):
        saved = _parse(file, SavedModelProto())
        return _with_tags(saved.meta_graphs, tags, file)
    prefix = checkpoint_prefix(path)
    if prefix is None:
        check_exists(path, ModelError)
        raise ModelError(
            f"{shown(path)} is neither a SavedModel nor a checkpoint. Use the path of a "
            "SavedModel's folder, or of a checkpoint's .meta file."
        )
    if tags is not None:
        raise ModelError(f"{prefix.name} is a checkpoint, without tags. Remove the option `tags`.")
    file = meta_file(prefix)
    meta = _parse(file, MetaGraphDef())
    if not meta.graph_def.node:
        raise ModelError(f"{shown(file)} is truncated: it holds no graph. Copy it again.")
    return meta


def asset_files(meta: MetaGraphDef) -> dict[str, str]:
    """Maps each tensor that holds an asset's path to the asset's file name."""
    packed = _collection(meta, "saved_model_assets").any_list.value
    assets = meta.asset_file_def or [AssetFileDef.FromString(asset.value) for asset in packed]
    return {asset.tensor_info.name: asset.filename for asset in assets}


def collected(meta: MetaGraphDef, key: str) -> list[str]:
    """Returns the names of the ops and tensors in the graph's collection `key`."""
    return list(_collection(meta, key).node_list.value)


def collected_variables(meta: MetaGraphDef, key: str) -> list[VariableDef]:
    try:
        return list(map(VariableDef.FromString, _collection(meta, key).bytes_list.value))
    except message.DecodeError as error:
        raise ModelError(
            f"the collection '{key}' holds something other than variables. Export the model again."
        ) from error


def signature_names(meta: MetaGraphDef) -> list[str]:
    """Returns the names of a graph's signatures, without those that TensorFlow uses internally."""
    return sorted(name for name in meta.signature_def if not name.startswith("__saved_model"))


def local_initialisers(meta: MetaGraphDef) -> dict[str, str]:
    """Returns the initialiser of each variable that is never saved, such as a metric's count."""
    variables = collected_variables(meta, "local_variables")
    return {variable.variable_name: variable.initializer_name for variable in variables}


def saver_of(meta: MetaGraphDef) -> SaverDef:
    """Returns the graph's SaverDef, or an empty SaverDef if the graph has none."""
    savers = _collection(meta, "savers").bytes_list.value
    if meta.saver_def.restore_op_name or not savers:
        return meta.saver_def
    return SaverDef.FromString(savers[0])


def _collection(meta: MetaGraphDef, key: str) -> CollectionDef:
    return meta.collection_def.get(key) or CollectionDef()


def _parse(file: Path, proto: _Proto) -> _Proto:
    kind = type(proto).__name__
    check_has_content(file, ModelError)
    if file.stat().st_size > MAX_GRAPH_BYTES:
        raise ModelError(
            f"{shown(file)} is over 2 GiB, the most that a {kind} can hold. The file is damaged or "
            "of another kind, so export the model again."
        )
    data = file.read_bytes()
    try:
        return proto.FromString(data)
    except message.DecodeError:
        pass
    try:
        return text_format.Parse(decode_text(data), proto, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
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
            f"{shown(file)} holds no SavedModel graph. If the file is a frozen graph, use the "
            "file's own path as the model, not the folder's. Otherwise, copy the file again."
        )
    if tags is None and len(by_tags) == 1:
        return next(iter(by_tags.values()))
    if tags is None and frozenset(["serve"]) not in by_tags and frozenset() in by_tags:
        return by_tags[frozenset()]  # In a TensorFlow 1 Hub module, this is for inference.
    wanted = frozenset(["serve"] if tags is None else tags)
    if wanted not in by_tags:
        raise ModelError(
            f"{file.parent.name} has no graph tagged {_tag_list(wanted)}. "
            f"Set `tags` to one of: {listed(map(_tag_list, by_tags))}."
        )
    return by_tags[wanted]


def _tag_list(tags: Collection[str]) -> str:
    return f"[{', '.join(sorted(tags))}]"
