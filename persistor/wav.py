"""Reads WAV files: RIFF, RIFX and RF64, with PCM or float samples.

A frame is one sample of each channel. The header is read here, not by a library, because the
libraries return a truncated file's samples as if they were all, and cannot read only the start of
a 24-bit file.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from persistor.errors import InputError
from persistor.files import check_has_content, shown

# Float samples may exceed 1 a little, as after resampling. This allows 12 dB.
MAX_FLOAT_SAMPLE = 4

_BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"RIFX": ">"}
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_SAMPLE_WIDTHS = {_PCM: range(1, 9), _FLOAT: (4, 8)}
# A program that writes to a pipe cannot go back to fill in the size, so it writes one of these.
_PLACEHOLDER_SIZES = (0, 0x7FFF0000, 0x7FFFFFFF, 0x80000000, 2**32 - 1, 2**64 - 1)
_SOX_PLACEHOLDER_SIZE = 0x7FFFF000  # sox rounds it down to whole frames.
_MAX_CHUNKS = 1000
# Programs append these chunks of metadata after the samples.
_METADATA_CHUNK = re.compile(rb"LIST|id3 |ID3 |cue |smpl|acid|bext|iXML|_PMX|PEAK|JUNK")
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class WavFile:
    path: Path
    rate: int
    channels: int
    frames: int
    sample_bytes: int
    is_float: bool
    byte_order: str
    data_offset: int

    def read(self, frames: int) -> NDArray[np.float64]:
        """Returns up to `frames` frames as [frame, channel], scaled to -1..1 as in DecodeWav."""
        count = min(frames, self.frames) * self.channels
        if self.is_float:
            self._check_float_range()
            samples = self._floats(0, count).astype(np.float64)
        else:
            data = np.fromfile(self.path, "u1", count * self.sample_bytes, offset=self.data_offset)
            samples = self._scaled_integers(data)
        return samples.reshape(-1, self.channels)

    def _floats(self, start: int, count: int) -> np.ndarray:
        offset = self.data_offset + start * self.sample_bytes
        return np.fromfile(
            self.path, f"{self.byte_order}f{self.sample_bytes}", count, offset=offset
        )

    def _check_float_range(self) -> None:
        # The whole file is checked, block by block, because a quiet start hides a wrong scale.
        total, block = self.frames * self.channels, _BLOCK_BYTES // self.sample_bytes
        for start in range(0, total, block):
            peak = np.abs(self._floats(start, min(block, total - start))).max()
            if not peak <= MAX_FLOAT_SAMPLE:
                raise InputError(
                    f"{shown(self.path)} has a float sample of size {peak:g}, but a WAV's floats "
                    "must lie in -1..1. Scale the samples (divide 16-bit values by 32768), or save "
                    "them as a .npy file and use `file:` in the manifest."
                )

    def _scaled_integers(self, data: NDArray[np.uint8]) -> NDArray[np.float64]:
        if self.sample_bytes == 1:  # Only 8-bit samples are unsigned.
            return data.astype(np.float64) / 128 - 1
        # Each sample goes into the high bytes of an int64, so that one scale fits every width.
        samples = data.reshape(-1, self.sample_bytes)[:, :: 1 if self.byte_order == "<" else -1]
        widened = np.pad(samples, [(0, 0), (8 - self.sample_bytes, 0)])
        return widened.view("<i8").astype(np.float64) / 2.0**63


def open_wav(path: Path) -> WavFile:
    """Reads a WAV file's header. Raises InputError for a truncated, compressed or non-WAV file."""
    check_has_content(path, InputError)
    try:
        with path.open("rb") as file:
            return _read_header(file, path)
    except struct.error as error:
        raise _unreadable(path, "its header is incomplete") from error


def check_same_rate(paths: Iterable[Path]) -> None:
    """Raises InputError if two files have different sample rates.

    An unreadable file is skipped here. Its own error comes when its samples are read.
    """
    examples: dict[int, Path] = {}
    for path in paths:
        with contextlib.suppress(InputError, OSError):
            examples.setdefault(open_wav(path).rate, path)
    if len(examples) > 1:
        rates = " and ".join(f"{shown(path)} has {rate} Hz" for rate, path in examples.items())
        raise InputError(
            f"the WAV files have different sample rates: {rates}. Resample them to the rate that "
            "the model expects. If it takes several rates, list the files under `cases` in the "
            "manifest, and set the option `rate` for every file."
        )


def _read_header(file: BinaryIO, path: Path) -> WavFile:
    start = file.read(12)
    order = _BYTE_ORDERS.get(start[:4])
    if order is None or start[8:] != b"WAVE":
        raise _unreadable(path, "it does not start with a WAV header")
    chunks, data_size = _chunks_before_data(file, order, path)
    (riff_size,) = struct.unpack_from(f"{order}I", start, 4)
    if start.startswith(b"RF64"):  # Its real sizes have 64 bits, in a chunk of their own.
        riff_size, data_size = struct.unpack_from("<QQ", chunks.get(b"ds64", b""))
    layout = chunks.get(b"fmt ", b"")
    encoding, channels, rate, _, frame_bytes, bits = struct.unpack_from(f"{order}HHIIHH", layout)
    if encoding == _EXTENSIBLE:
        # The encoding is the first field of a GUID. In RIFX, some writers swap only two bytes.
        encoding = max(struct.unpack_from(f"{order}HH", layout, 24))
    sample_bytes = frame_bytes // max(channels, 1)
    if encoding not in _SAMPLE_WIDTHS:
        raise _unreadable(path, f"its samples are compressed, in format {encoding:#06x}")
    is_consistent = frame_bytes == channels * sample_bytes and 0 < bits <= 8 * sample_bytes
    if not (rate and is_consistent and sample_bytes in _SAMPLE_WIDTHS[encoding]):
        raise _unreadable(path, "its header has an invalid rate, channel count or sample size")
    offset = file.tell()
    frames = _count_frames(file, path, order, frame_bytes, data_size, riff_size)
    return WavFile(path, rate, channels, frames, sample_bytes, encoding == _FLOAT, order, offset)


def _chunks_before_data(file: BinaryIO, order: str, path: Path) -> tuple[dict[bytes, bytes], int]:
    """Seeks to the samples. Returns the earlier chunks' first bytes by name, and the data size."""
    chunks: dict[bytes, bytes] = {}
    for _ in range(_MAX_CHUNKS):
        name, size = struct.unpack(f"{order}4sI", file.read(8))
        if name == b"data":
            return chunks, size
        chunks[name] = file.read(min(size, 40))
        file.seek(size + size % 2 - len(chunks[name]), os.SEEK_CUR)
    raise _unreadable(path, f"its first {_MAX_CHUNKS:,} chunks hold no samples")


def _count_frames(
    file: BinaryIO, path: Path, order: str, frame_bytes: int, size: int, riff_size: int
) -> int:
    file_size = path.stat().st_size
    available = file_size - file.tell()
    sox_size = _SOX_PLACEHOLDER_SIZE - _SOX_PLACEHOLDER_SIZE % frame_bytes
    is_size_true = size <= available and riff_size + 8 == file_size
    if size in (*_PLACEHOLDER_SIZES, _SOX_PLACEHOLDER_SIZE, sox_size) and not is_size_true:
        # The samples run to the metadata or the end. An odd number of bytes is padded by one.
        file.seek(-min(available, _BLOCK_BYTES), os.SEEK_END)
        available -= _trailing_metadata_size(file.read(), order)
        is_padded = available % 2 == 0 and available % frame_bytes == 1
        size = available - 1 if is_padded else available + -available % frame_bytes
    if available < size:
        raise InputError(
            f"{shown(path)} is truncated: it has {available:,} of {size:,} bytes of samples. "
            "Copy or save it again."
        )
    if size < frame_bytes:
        raise InputError(f"{shown(path)} holds no samples. Record or copy it again.")
    return size // frame_bytes


def _trailing_metadata_size(tail: bytes, order: str) -> int:
    """Returns how many bytes at the end of `tail` are complete chunks of metadata."""
    end = len(tail)
    for name in reversed(list(_METADATA_CHUNK.finditer(tail, 0, end - 4))):
        (size,) = struct.unpack_from(f"{order}I", tail, name.end())
        if end - name.start() - 8 in (size, size + size % 2):
            end = name.start()
    return len(tail) - end


def _unreadable(path: Path, reason: str) -> InputError:
    return InputError(
        f"{shown(path)} cannot be read as a WAV file: {reason}. "
        "Save it as a WAV of PCM or float samples."
    )
