"""Tells what a model file is, without loading a runtime, and rejects one that cannot be used."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from persistor.errors import ModelError, listed
from persistor.files import check_exists, check_has_content, shown
from persistor.runtimes import SignatureError
from persistor.runtimes.redaction import PREFIX

TENSORFLOW = "tensorflow"


class _Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    start: bytes = b""
    """A regular expression that matches the first bytes of a file in this format."""


_ORT_START = rb"....ORTM"
_FORMATS = {
    "onnxruntime": _Format("ONNX model", (".onnx", ".ort"), _ORT_START),
    "openvino": _Format("OpenVINO model", (".xml",), rb"<\?xml"),
    "litert": _Format("LiteRT model", (".tflite",), rb"....TFL3"),
    "tfjs": _Format("TensorFlow.js model", (".json",)),
}
_UNSUPPORTED_ENDINGS = (
    *(".pt", ".pth", ".pt2", ".pte", ".safetensors", ".gguf", ".mlmodel", ".mlpackage"),
    *(".caffemodel", ".engine", ".plan", ".mnn", ".pkl"),
)
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b\x08": "compressed with gzip",
    rb"BZh[1-9]1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb".{257}ustar[\0 ]": "a tar archive",
}
_START_BYTES = 512
_TENSORFLOW_FOLDER_FILES = ("saved_model.pb*", "*.index", "*.weights.h5")


def runtime_for_file(path: Path) -> str:
    """Chooses a built-in runtime by a file's first bytes, or else by the ending of its name."""
    start, known = _start(path), _FORMATS.items()
    by_start = (name for name, f in known if f.start and re.match(f.start, start, re.DOTALL))
    by_ending = (name for name, f in known if path.suffix.lower() in f.endings)
    return next(by_start, None) or next(by_ending, TENSORFLOW)


def format_name(runtime: str) -> str:
    """Returns what the model files of a built-in runtime are called, such as `ONNX model`."""
    return _FORMATS[runtime].name


def is_ort_format(path: Path) -> bool:
    """Returns whether `path` is in ONNX Runtime's own format, which `onnx` cannot read."""
    return re.match(_ORT_START, _start(path), re.DOTALL) is not None


def check_model_file(path: Path, runtime: object, signature: str | None) -> None:
    """Checks a target's model file without loading it. Raises ModelError if it cannot be used.

    `runtime` is the value of the target's key `runtime`, or None if that key is not set.
    """
    name = runtime or runtime_for_file(path)
    if name == TENSORFLOW and path.with_name(f"{path.name}.index").exists():
        return  # The path is the prefix of a checkpoint.
    check_exists(path, ModelError)
    if runtime is None and path.suffix.lower() in _UNSUPPORTED_ENDINGS:
        raise ModelError(
            f"no built-in runtime can run {path.name}. Give the target a `runtime` key in the "
            f"manifest, with your own runtime as its value: file.py:function or '{PREFIX}COMMAND'."
        )
    if path.is_file():
        check_has_content(path, ModelError)
    if name in (TENSORFLOW, *_FORMATS):
        check_is_one_model(path)
    if signature and name not in (TENSORFLOW, "litert"):
        raise SignatureError(f"{path.name} has no signatures. Remove the target's `signature` key.")


def check_is_one_model(path: Path) -> None:
    """Raises ModelError for an archive, a folder of converted models, or a file of weights."""
    if path.is_dir():
        _check_folder(path)
    elif path.suffix == ".bin" and (xml := path.with_suffix(".xml")).exists():
        raise ModelError(f"{path.name} holds only weights. Use {shown(xml)} as the model.")
    elif path.suffix.lower() not in _UNSUPPORTED_ENDINGS:
        _check_is_not_packed(path)


def _check_folder(folder: Path) -> None:
    if any(any(folder.glob(pattern)) for pattern in _TENSORFLOW_FOLDER_FILES):
        return
    # Of all the JSON files that a folder may hold, only model.json is likely to be a model.
    files = (f for f in sorted(folder.iterdir()) if f.suffix != ".json" or f.name == "model.json")
    runtimes = {file: runtime_for_file(file) for file in files if file.is_file()}
    if found := [f"{shown(f)} ({format_name(r)})" for f, r in runtimes.items() if r in _FORMATS]:
        raise ModelError(
            f"{shown(folder)} is a folder. Use the path of a model file in it: {listed(found, 4)}."
        )


def _check_is_not_packed(path: Path) -> None:
    start = _start(path)
    kinds = (kind for pattern, kind in _ARCHIVES.items() if re.match(pattern, start, re.DOTALL))
    if (kind := next(kinds, None)) is None:
        return
    members = _zip_members(path)
    if path.suffix.lower() == ".keras" or {"config.json", "metadata.json"} <= set(members):
        return  # A Keras file is a zip archive.
    endings = (".pb", ".h5", ".keras", *(e for known in _FORMATS.values() for e in known.endings))
    models = [name for name in members if name.lower().endswith(endings)]
    inside = f": {listed(models, 3)}" if models else ""
    raise ModelError(
        f"{shown(path)} is {kind}. Unpack it first, and use the path of the model inside{inside}."
    )


def _zip_members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_START_BYTES)
