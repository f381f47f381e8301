"""Finds the files of a checkpoint: its prefix, its graph and its shards."""

import re
from pathlib import Path, PureWindowsPath

from google.protobuf import text_format

from persistor.errors import ModelError, listed
from persistor.files import decode_text, refuse_placeholder_file, shown
from persistor.graphdef.tensorflow import CheckpointState, tf

MODEL_FILE_ENDINGS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras")
_CHECKPOINT_FILE = re.compile(r"(.+)\.(?:meta|index|data-\d{5}-of-\d{5})")
_STEP = re.compile(r"(.*?)[-_]?(\d*)(?:\.ckpt)?")
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def checkpoint_prefix(path: Path) -> Path | None:
    """The checkpoint that a prefix, one of its files or a folder (its latest) stands for."""
    if path.is_dir():
        return _latest(path)
    if path.name == "checkpoint" and path.is_file() and not _has_files(path):
        return _latest(path.parent)
    if path.is_file():
        if match := _CHECKPOINT_FILE.fullmatch(path.name):
            return path.with_name(match[1])
        # The format before TensorFlow 0.12 is one file, named as the prefix.
        return path if path.suffix not in MODEL_FILE_ENDINGS and _has_files(path) else None
    return path if _has_files(path) else None


def recorded_latest(folder: Path) -> str | None:
    """What a folder's `checkpoint` file names as the latest, as it was written there."""
    file = folder / "checkpoint"
    if not file.is_file() or not file.stat().st_size:
        return None
    state = CheckpointState()
    refuse_placeholder_file(file, ModelError)
    try:
        text_format.Merge(decode_text(file.read_bytes()), state)
    except (text_format.ParseError, UnicodeError) as error:
        raise ModelError(
            f"{shown(file)} is damaged ({str(error)[:200]}). Name a checkpoint's .meta file, "
            "or delete it and the highest step is taken."
        ) from error
    return state.model_checkpoint_path or None


def refuse_incomplete_weights(prefix: Path) -> None:
    """Raises unless a checkpoint's index and every one of its shards is really there."""
    if prefix.is_file():
        refuse_placeholder_file(prefix, ModelError)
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
            refuse_placeholder_file(file, ModelError)


def meta_file(prefix: Path) -> Path:
    """A checkpoint's own graph, or one of its series: many scripts write the graph only once."""
    series = _series_and_step(prefix.name)[0]
    others = [name for name in _prefixes(prefix.parent) if _series_and_step(name)[0] == series]
    for name in (prefix.name, *reversed(others)):
        if (file := prefix.with_name(f"{name}.meta")).exists():
            return file
    refuse_incomplete_weights(prefix)
    if _is_object_based(prefix):
        raise ModelError(
            f"{shown(prefix)} is an object-based TensorFlow 2 checkpoint: it holds weights but no "
            "graph. Export a SavedModel, or build the model and restore it in a `builder`."
        )
    raise ModelError(
        f"{shown(prefix)}.meta is missing, so the checkpoint has weights but no graph. "
        "Copy that file too, or build the model and restore it in a `builder`."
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
    """A copied folder's `checkpoint` file still points at the original, so only its name counts."""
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
                "are not in its folder. Copy them there, or name them directly."
            )
    own = [name for name in own if _with_ending(folder / name, ".index").exists()] or own
    if len({_series_and_step(name)[0] for name in own}) > 1:
        raise ModelError(
            f"{shown(folder)} holds several checkpoints and does not say which is the latest: "
            f"{listed(own)}. Name one of them."
        )
    return folder / own[-1] if own else None


def _is_object_based(prefix: Path) -> bool:
    try:
        return bool(tf.train.load_checkpoint(str(prefix)).has_tensor(_OBJECT_GRAPH_KEY))
    except (tf.errors.OpError, ValueError, RuntimeError):
        return False
