"""WAV files to the samples that a model takes."""

import os
import struct
import warnings
from pathlib import Path

import numpy as np

from persistor.errors import InputError
from persistor.files import refuse_placeholder_file, shown
from persistor.inputs.fitting import fit, fits
from persistor.inputs.raw_files import file_bytes
from persistor.manifest.recipe import AudioInput
from persistor.tensors import STRING, TensorSpec, dtype_name, is_float, refuse_huge, shape_text

# What a writer to a pipe puts for a size that it does not know yet.
_UNKNOWN_SIZE = 2**32 - 1
_BYTE_ORDERS = {b"RIFF": "<", b"RIFX": ">"}


def audio_batch(source: AudioInput, spec: TensorSpec) -> np.ndarray:
    """The samples as the input takes them. An input of strings gets the files' own bytes."""
    paths = [file.path for file in source.files]
    if spec.dtype == STRING:
        if source.samples or source.mono:
            raise InputError(
                f"input '{spec.name}' takes strings, so it gets the file's own bytes. "
                "Remove `samples` and `mono`."
            )
        for path in paths if source.rate else ():
            _clip(path, source)
        return file_bytes(paths, spec)
    if not is_float(spec.dtype):
        raise InputError(
            f"input '{spec.name}' takes dtype {dtype_name(spec.dtype)}, and `audio` gives floats "
            "from -1 to 1. Save the samples as a .npy file, and give that under `file`."
        )
    refuse_huge(spec.name, (len(paths), source.samples or 1))
    clips = [_clip(path, source) for path in paths]
    for path, clip in zip(paths, clips, strict=True):
        if clip.shape != clips[0].shape:
            raise InputError(
                f"input '{spec.name}': {_described(path, clip)}, and "
                f"{_described(paths[0], clips[0])}. A batch needs one size: give `samples`, or "
                "make a case of each with `each`."
            )
    return fit(_laid_out(np.stack(clips), spec, paths[0]), spec)


def read_wav(path: Path) -> tuple[int, np.ndarray]:
    """The rate, and samples by channels in float64, scaled as TensorFlow's DecodeWav does."""
    from scipy.io import wavfile  # It is slow to import.

    refuse_placeholder_file(path, InputError)
    _refuse_truncated(path)
    try:
        # It warns of each chunk of metadata that it passes over.
        with warnings.catch_warnings(action="ignore"):
            rate, data = wavfile.read(path)
    except (ValueError, TypeError, struct.error, ZeroDivisionError, UnboundLocalError) as error:
        raise InputError(
            f"{shown(path)} cannot be read as a WAV file ({str(error).rstrip('.')}). "
            "Save it as a WAV of PCM or float samples."
        ) from error
    if not data.size:
        raise InputError(f"{shown(path)} holds no samples. Record or copy it again.")
    samples = data.reshape(len(data), -1).astype(np.float64)
    if data.dtype.kind == "f":
        return rate, samples
    # Samples of 8 bits are unsigned. Those of 24 come in the high bytes of an int32.
    full_scale = 2.0 ** (8 * data.dtype.itemsize - 1)
    return rate, samples / full_scale - (data.dtype.kind == "u")


def _refuse_truncated(path: Path) -> None:
    """SciPy would give the samples that are left, as if they were all."""
    with path.open("rb") as file:
        order = _BYTE_ORDERS.get(file.read(12)[:4])
        while order and len(header := file.read(8)) == 8:
            name, size = struct.unpack(f"{order}4sI", header)
            left = path.stat().st_size - file.tell()
            if name == b"data" and left < size != _UNKNOWN_SIZE:
                raise InputError(
                    f"{shown(path)} is truncated: it has {left:,} of {size:,} bytes of samples. "
                    "Copy or save it again."
                )
            file.seek(size + size % 2, os.SEEK_CUR)


def _clip(path: Path, source: AudioInput) -> np.ndarray:
    rate, samples = read_wav(path)
    if source.rate not in (None, rate):
        raise InputError(
            f"{shown(path)} has {rate} samples a second, and `rate` is {source.rate}. "
            "Resample the file."
        )
    if source.mono:
        samples = samples.mean(axis=1, keepdims=True)
    if source.samples:
        samples = samples[: source.samples]
        samples = np.pad(samples, [(0, source.samples - len(samples)), (0, 0)])
    return samples


def _laid_out(batch: np.ndarray, spec: TensorSpec, path: Path) -> np.ndarray:
    """From clips by samples by channels to the first order of axes that the input takes."""
    count, _, channels = batch.shape
    layouts = [batch[..., 0]] if channels == 1 else []
    layouts += [batch, batch.transpose(0, 2, 1)]
    if count == 1:
        layouts += [batch[0, :, 0]] if channels == 1 else []
        # Two open axes are a batch of clips, and a clip's samples must not pass for those.
        layouts += [batch[0]] if spec.shape != (None, None) else []
    for layout in layouts:
        if fits(layout.shape, spec):
            return np.ascontiguousarray(layout)
    length = max((size or 0 for size in spec.shape or ()), default=0)
    remedies = ["`mono: true` averages the channels"] if channels > 1 else []
    if length > channels and length != batch.shape[1]:
        remedies.append(f"`samples: {length}` cuts a clip, or pads it with silence")
    raise InputError(
        f"input '{spec.name}' takes shape {shape_text(spec.shape)}, and "
        f"{_described(path, batch[0])}. "
        f"{'; '.join(remedies) or 'Give an array of that shape under `file`'}."
    )


def _described(path: Path, clip: np.ndarray) -> str:
    return f"{shown(path)} has {clip.shape[0]} samples in {clip.shape[1]} channel(s)"
