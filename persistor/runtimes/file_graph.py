"""The inside of a converted model file, in one form for LiteRT, ONNX Runtime and OpenVINO.

`persistor.layers` uses it to find the layer at fault, and `inspect` to describe the file.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np

from persistor.tensors import Arrays

# These ops read only the shape of their input. Each format has its own spelling.
_SHAPE_OPS = frozenset({"shape", "shapeof", "size", "rank"})
_INT8_LEVELS = 256
# Weights of up to 5 bits count as coarse, if there are enough of them to tell.
_MOST_COARSE_LEVELS, _FEWEST_WEIGHTS = 33, 64
# A sample of a large layer shows its levels.
_CHANNELS_COUNTED, _WEIGHTS_COUNTED = 32, 2**14
_ALIKE_SCALES = 4


class Precision(StrEnum):
    """The number formats of a model file, from the most precise to the least."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT16 = "int16"
    INT8_WEIGHTS = "int8 weights"
    INT8 = "int8"


@dataclass(frozen=True)
class FileOp:
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True, eq=False)
class Levels:
    """The evenly spaced real values that a quantised tensor can hold.

    `low` and `high` broadcast against the tensor, so each channel may have its own range.
    """

    low: np.ndarray
    high: np.ndarray
    count: int

    @classmethod
    def of(cls, dtype: np.dtype, scale: np.ndarray, zero_point: np.ndarray) -> Self:
        limits, zero = np.iinfo(dtype), zero_point.astype(np.float32)
        ends = ((end - zero) * scale.astype(np.float32) for end in (limits.min, limits.max))
        return cls(next(ends), next(ends), limits.max - limits.min + 1)

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value of any channel."""
        return float(self.low.min()), float(self.high.max())

    @property
    def step(self) -> np.ndarray:
        return np.asarray((self.high - self.low) / (self.count - 1))

    def real(self, values: np.ndarray) -> np.ndarray:
        """Converts quantised integers to real values. Floats are already real, and stay as is."""
        if values.dtype.kind not in "iu":
            return values
        steps = values.astype(np.float32) - np.iinfo(values.dtype).min
        return np.asarray((steps + np.rint(self.low / self.step)) * self.step, np.float32)


@dataclass(frozen=True, eq=False)
class FileWeights:
    """A constant of the file, as the real values that it stands for."""

    values: np.ndarray
    bits: int
    """The number of bits that the file stores for each value."""
    scale: np.ndarray | None = None
    """The quantisation scale, which broadcasts against `values`. None for floats."""

    @classmethod
    def of(cls, stored: np.ndarray) -> Self:
        return cls(stored, 4 if stored.dtype.name.endswith("int4") else 8 * stored.itemsize)

    def scaled(self, scale: np.ndarray, zero_point: np.ndarray) -> "FileWeights":
        """Returns the real values of these quantised integers."""
        real = (self.values.astype(np.float32) - zero_point.astype(np.float32)) * scale
        return FileWeights(real, self.bits, scale)

    def few_levels(self) -> int | None:
        """Returns the number of different values, if 5 bits could hold the weights."""
        whole = values = np.atleast_2d(self.values)
        if self.scale is not None and self.scale.ndim in (0, values.ndim):
            steps = np.abs(np.where(self.scale, self.scale, 1))
            # Levels that the channels share stay visible if their scales are alike.
            are_alike = steps.max() < _ALIKE_SCALES * steps.min()
            whole = np.rint(values / (steps.max() if are_alike else steps))
            values = np.rint(values / steps)
        # A folded batch norm gives each channel its own levels. The channels come first or last.
        groupings = (whole.reshape(1, -1), values.reshape(len(values), -1))
        counts = []
        for groups in (*groupings, values.reshape(-1, values.shape[-1]).T):
            some = groups[:: max(1, len(groups) // _CHANNELS_COUNTED), :_WEIGHTS_COUNTED]
            count = int((np.diff(np.sort(some), axis=1) != 0).sum(axis=1).max()) + 1
            is_telling = some.shape[1] >= max(_FEWEST_WEIGHTS, 4 * count)
            if is_telling and 1 < count <= _MOST_COARSE_LEVELS:
                counts.append(count)
        return min(counts, default=None)


class FileGraph(ABC):
    """The ops of a model file's main graph, and a way to get the tensors between them."""

    ops: Sequence[FileOp]
    """The ops in an order in which they can run."""
    inputs: Mapping[str, str]
    """Maps the name of each input `Port` to its tensor."""
    outputs: Mapping[str, str]

    @abstractmethod
    def levels(self, tensor: str) -> Levels | None:
        """Returns the values that `tensor` is rounded to, or None if it is not quantised."""

    @abstractmethod
    def is_float16(self, tensor: str) -> bool: ...

    @abstractmethod
    def weights(self, tensor: str) -> FileWeights | None:
        """Returns the values of a constant `tensor`. Returns None for any other tensor."""

    @abstractmethod
    def run(self, feeds: Arrays, tensors: Sequence[str]) -> Arrays:
        """Runs the model from its initial state, and returns those `tensors` that hold numbers.

        `feeds` is as for `Session.run`. A quantised tensor is returned as the file stores it.
        """

    def state(self) -> Sequence[str]:
        """Returns the names of the variables that keep their values from one run to the next."""
        return ()

    @functools.cached_property
    def producers(self) -> Mapping[str, FileOp]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    @functools.cached_property
    def computed(self) -> Mapping[str, FileOp]:
        """Maps each tensor that depends on the values of the inputs to its op, in order."""
        found: dict[str, FileOp] = {}
        live = set(self.inputs.values())
        for op in self.ops:
            if op.type.lower() not in _SHAPE_OPS and not live.isdisjoint(op.inputs):
                found |= dict.fromkeys(op.outputs, op)
                live.update(op.outputs)
        return found

    def weights_of(self, op: FileOp) -> list[FileWeights]:
        """Returns the real-valued constants that `op` reads, without shapes, axes and indices."""
        found = (self.weights(name) for name in op.inputs if name not in self.computed)
        return [w for w in found if w and w.values.size and w.values.dtype.kind == "f"]

    def precision(self) -> Precision:
        tensors = [*self.inputs.values(), *self.computed]
        if counts := [levels.count for levels in map(self.levels, tensors) if levels]:
            return Precision.INT8 if min(counts) <= _INT8_LEVELS else Precision.INT16
        bits = min(
            (w.bits for op in self.computed.values() for w in self.weights_of(op)), default=32
        )
        if bits <= 8:
            return Precision.INT8_WEIGHTS
        is_half = bits == 16 or any(map(self.is_float16, tensors))
        return Precision.FLOAT16 if is_half else Precision.FLOAT32


def along(axis: int, rank: int, values: np.ndarray) -> np.ndarray:
    """Reshapes one value for each channel so that it broadcasts along `axis` of a tensor."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if place == axis % rank else 1 for place in range(rank)])
