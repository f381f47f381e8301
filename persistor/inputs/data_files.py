"""Reads an input from a data file: a NumPy array, a WAV's samples, or any file's own bytes."""

import contextlib
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from persistor.errors import InputError, did_you_mean, listed
from persistor.files import check_exists, check_has_content, is_lfs_pointer, shown
from persistor.inputs.fitting import check_shape, fit, fits
from persistor.manifest.spec import AudioInput
from persistor.tensors import (
    STRING,
    TensorSpec,
    check_tensor_size,
    dtype_name,
    is_float,
    shape_text,
    split_name,
)
from persistor.wav import WavFile, check_same_rate, open_wav

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def holds_arrays(path: Path) -> bool:
    """Whether `path` is a .npy or .npz file, judged by its extension or its content."""
    if path.suffix.lower() in (".npy", ".npz") or not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(len(_NPY_MAGIC)) == _NPY_MAGIC or bool(array_names(path))


def array_names(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return []


def read_array(
    path: Path, key: str | None = None, input_name: str = "", spec: TensorSpec | None = None
) -> np.ndarray:
    """Returns a memory map of a .npy file, or the array `key` of an .npz file.

    Without `key`, it returns the file's only array, or else the array named `input_name`.
    An array whose shape does not fit the model input `spec` is rejected before it is read.
    """
    check_has_content(path, InputError)
    with path.open("rb") as file:
        magic = file.read(len(_NPY_MAGIC))
    if magic.startswith(b"RIFF") and path.suffix.lower() == ".wav":
        raise InputError(f"{shown(path)} is a WAV file. In the manifest, use `audio:` to read it.")
    if not magic.startswith((_NPY_MAGIC, _ZIP_MAGIC)):
        raise InputError(f"{shown(path)} is not a .npy or .npz file. Save it with numpy.save.")
    if magic == _NPY_MAGIC and key is not None:
        raise InputError(
            f"{shown(path)} holds one array, so it has no key '{key}'. Remove the option `key`."
        )
    try:
        if magic == _NPY_MAGIC:
            mapped: np.ndarray = np.load(path, mmap_mode="r", allow_pickle=False)
            if spec:
                check_shape(mapped.shape, spec)
            return mapped
        with np.load(path, allow_pickle=False) as archive:
            key = _choose_key(path, archive.files, key, input_name)
            with archive.zip.open(f"{key}.npy") as member:
                is_version_1 = np.lib.format.read_magic(member) == (1, 0)
                header = f"read_array_header_{1 if is_version_1 else 2}_0"
                shape = getattr(np.lib.format, header)(member)[0]
            check_tensor_size(key, shape)
            if spec:
                check_shape(shape, spec)
            return np.asarray(archive[key])
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{shown(path)} holds pickled objects, which are never loaded. "
                "Save an array of numbers, or text with dtype str."
            ) from error
        raise InputError(
            f"{shown(path)} is truncated or damaged ({error}). Save it again."
        ) from error


def _choose_key(path: Path, keys: list[str], key: str | None, input_name: str) -> str:
    if key is None and len(keys) == 1:
        return keys[0]
    for wanted in (
        [key] if key is not None else [input_name, f"{input_name}:0", split_name(input_name)[0]]
    ):
        if wanted in keys:
            return wanted
    problem = "holds several arrays." if key is None else f"has no array '{key}'."
    hint = did_you_mean(key, keys) if key else ""
    raise InputError(
        f"{shown(path)} {problem}{hint} Set the option `key` to one of: {listed(keys)}."
    )


def audio_batch(source: AudioInput, spec: TensorSpec) -> np.ndarray:
    """Reads WAV files as an array for the model input `spec`. A string input gets raw bytes."""
    paths = [file.path for file in source.files]
    if spec.dtype == STRING:
        if source.samples or source.mono:
            raise InputError(
                f"input '{spec.name}' takes strings, so it gets the file's own bytes. "
                "Remove `samples` and `mono` from this input in the manifest."
            )
        for path in paths if source.rate else ():
            _open_clip(path, source)
        return file_bytes(paths, spec)
    if not is_float(spec.dtype):
        raise InputError(
            f"input '{spec.name}' takes dtype {dtype_name(spec.dtype)}, and `audio` gives floats "
            "from -1 to 1. Save the samples as a .npy file, and use `file:` in the manifest."
        )
    wavs = [_open_clip(path, source) for path in paths]
    check_same_rate(paths)
    for wav in wavs:
        check_tensor_size(spec.name, (len(wavs), source.samples or wav.frames, wav.channels))
    # These arrays take no memory. They let a wrong shape be rejected before any sample is read.
    blanks = [
        np.broadcast_to(0, (source.samples or wav.frames, 1 if source.mono else wav.channels))
        for wav in wavs
    ]
    for path, blank in zip(paths, blanks, strict=True):
        if blank.shape != blanks[0].shape:
            raise InputError(
                f"input '{spec.name}': {_describe_clip(path, blank)}, and "
                f"{_describe_clip(paths[0], blanks[0])}. A batch needs one size. In the manifest, "
                "set `samples` to a common length, or use `each:` to make one fixture per file."
            )
    _arrange_axes(np.broadcast_to(0, (len(wavs), *blanks[0].shape)), spec, paths[0])
    batch = np.stack([_read_clip(wav, source) for wav in wavs])
    return fit(np.ascontiguousarray(_arrange_axes(batch, spec, paths[0])), spec)


def _open_clip(path: Path, source: AudioInput) -> WavFile:
    wav = open_wav(path)
    if source.rate not in (None, wav.rate):
        raise InputError(
            f"{shown(path)} has {wav.rate} samples a second, but the manifest sets "
            f"`rate: {source.rate}`. Resample the file."
        )
    return wav


def _read_clip(wav: WavFile, source: AudioInput) -> np.ndarray:
    length = source.samples or wav.frames
    samples = wav.read(length)
    if source.mono:
        samples = samples.mean(axis=1, keepdims=True)
    return np.pad(samples, [(0, length - len(samples)), (0, 0)])


def _arrange_axes(batch: np.ndarray, spec: TensorSpec, path: Path) -> np.ndarray:
    """Rearranges `batch` from [clip, sample, channel] to a layout that fits the input `spec`."""
    count, _, channels = batch.shape
    layouts = [batch[..., 0]] if channels == 1 else []
    layouts += [batch, batch.transpose(0, 2, 1)]
    if count == 1:
        layouts += [batch[0, :, 0]] if channels == 1 else []
        # An input of shape [?, ?] takes a batch of clips, not one clip's samples and channels.
        layouts += [batch[0]] if spec.shape != (None, None) else []
    for layout in layouts:
        if fits(layout.shape, spec):
            return layout
    length = max((size or 0 for size in spec.shape or ()), default=0)
    remedies = ["In the manifest, `mono: true` averages the channels"] if channels > 1 else []
    if length > channels and length != batch.shape[1]:
        remedies.append(
            f"In the manifest, `samples: {length}` cuts a clip, or pads it with silence"
        )
    raise InputError(
        f"input '{spec.name}' takes shape {shape_text(spec.shape)}, and "
        f"{_describe_clip(path, batch[0])}. "
        f"{'. '.join(remedies) or 'Save an array of that shape, and use `file:` in the manifest'}."
    )


def _describe_clip(path: Path, clip: np.ndarray) -> str:
    return f"{shown(path)} has {clip.shape[0]} samples in {clip.shape[1]} channel(s)"


def file_bytes(paths: Sequence[Path], spec: TensorSpec) -> np.ndarray:
    """Returns a string tensor with one element for each file: that file's raw bytes."""
    batch = np.array([_content(path) for path in paths], STRING)
    rank = len(spec.shape or ())
    if len(paths) == 1 and rank == 0:
        return fit(batch.reshape(()), spec)
    return fit(batch.reshape(-1, *[1] * (rank - 1)), spec)


def _content(path: Path) -> bytes:
    check_exists(path, InputError)
    # An empty file or a web page is valid here, so only a folder or an LFS pointer is rejected.
    if not path.is_file() or is_lfs_pointer(content := path.read_bytes()):
        check_has_content(path, InputError)
    return content
