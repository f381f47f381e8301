"""A tensor of the file that is paired with a tensor of the source, and how the two differ."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from persistor.layers.source import Shapes, SourceModel
from persistor.layers.target import FileTensor, FileValues, mean_square
from persistor.tensors import Arrays

# A layer is at fault if its error is over this many times what rounding is expected to add. Right
# layers stay below 2, since a table look-up such as softmax's may be one step off.
MOST_EXCESS = 3.0


@dataclass(frozen=True, eq=False)
class Sample:
    inputs: Arrays
    """What the source model is fed."""
    shapes: Shapes
    """The shapes of the source's tensors for these inputs."""
    file: FileValues


@dataclass(frozen=True, eq=False)
class TensorPair:
    """The claim that a tensor of the file holds the same values as a tensor of the source."""

    tensor: FileTensor
    source: str
    axes: tuple[int, ...]
    """The transposition that puts the file's values in the source's order."""
    given: Mapping[str, "TensorPair"]
    """The earlier pairs whose values in the file are fed to the source, by source tensor."""
    chain: tuple[str, ...]
    """The file's tensors that are computed from `given`, ending with `tensor`."""

    def fits(self, sample: Sample) -> bool:
        """Returns whether this pair and those in `given` have equal sizes in `sample`."""
        return all(
            (values := sample.file.arrays.get(pair.tensor.name)) is not None
            and (values.ndim, values.size)
            == (len(pair.axes), math.prod(sample.shapes[pair.source]))
            for pair in (self, *self.given.values())
        )

    def arranged(self, values: np.ndarray, sample: Sample) -> np.ndarray:
        """Rearranges `values`, which broadcast against the file's tensor, like the source's."""
        if not values.ndim:
            return values
        whole = np.broadcast_to(values, sample.file.arrays[self.tensor.name].shape)
        return whole.transpose(self.axes).reshape(sample.shapes[self.source])

    def in_file(self, sample: Sample) -> np.ndarray:
        return self.arranged(sample.file.arrays[self.tensor.name], sample)

    def limited(self, values: np.ndarray, sample: Sample) -> np.ndarray:
        """Clips the source's `values` to the range that the file's tensor can hold."""
        if (levels := self.tensor.levels) is None:
            return values
        ends = (np.minimum(levels.low, levels.high), np.maximum(levels.low, levels.high))
        return np.asarray(np.clip(values, *(self.arranged(end, sample) for end in ends)))


class SourceValues:
    """The source's tensors for one sample, computed from the file's values at some pairs."""

    def __init__(self, source: SourceModel, sample: Sample) -> None:
        self._source, self._sample = source, sample
        self._known: dict[str, np.ndarray] = dict(sample.inputs)
        self._fed: set[str] = set()

    def __call__(self, tensor: str, given: Mapping[str, TensorPair]) -> np.ndarray:
        """Returns `tensor` as float32. Calls must agree on the pairs that they share in `given`."""
        source, known = self._source, self._known
        for name in given.keys() - self._fed:
            values, dtype = given[name].in_file(self._sample), source.dtypes[name]
            with np.errstate(invalid="ignore"):
                known[name] = (np.rint(values) if dtype.kind in "iu" else values).astype(dtype)
            self._fed.add(name)
        for name in source.steps(tensor, known) if tensor not in known else ():
            known[name] = source.compute(name, known)
        return known[tensor].astype(np.float32, copy=False)


@dataclass(frozen=True)
class Errors:
    """Sums of squares over the values of one pair, for one sample or for several."""

    signal: float = 0.0
    error: float = 0.0
    """The file's values less the source's."""
    within_range: float = 0.0
    """The same, after the source's values are clipped to the range that the file can hold."""
    rounding: float = 0.0
    """What rounding is expected to add."""

    @classmethod
    def of(
        cls, pair: TensorPair, sample: Sample, expected: np.ndarray, variance: float
    ) -> "Errors":
        actual, size = pair.in_file(sample), expected.size
        if expected.shape != actual.shape:
            return cls(error=math.inf, within_range=math.inf)
        error = squared_error(actual, expected)
        limited = pair.limited(expected, sample)
        within_range = error if limited is expected else squared_error(actual, limited)
        if not math.isfinite(signal := mean_square(expected)):
            signal = mean_square(np.where(np.isfinite(expected), expected, 0))
        return cls(signal * size, error, within_range, variance * size)

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def is_explained(self) -> bool:
        """Whether rounding explains the error, leaving aside any clipping."""
        return self.within_range <= MOST_EXCESS**2 * self.rounding

    def relative(self, squares: float) -> float:
        """Converts one of the sums to a root mean square, as a fraction of the signal's."""
        return math.sqrt(squares / self.signal) if self.signal else math.inf if squares else 0.0


def total(errors: Iterable[Errors]) -> Errors:
    return functools.reduce(Errors.__add__, errors, Errors())


def squared_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the sum of squared differences. It is infinite unless NaNs and infinities agree."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference = actual - expected
    if not math.isfinite(found := mean_square(difference)):
        agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        found = mean_square(np.where(agree, 0, difference))
    return found * difference.size if math.isfinite(found) else math.inf
