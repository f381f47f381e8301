"""Whether rounding explains the values that are outside their tolerance."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import Tolerance, ToleranceFor
from persistor.compare.differences import absolute_error, blocks, magnitude, outside, widen
from persistor.compare.verdicts import are_alike
from persistor.errors import PersistorError, describe
from persistor.execution.float64.noise import roundoff, underflow
from persistor.execution.float64.op_classes import Rounds, how_it_rounds
from persistor.execution.float64.reference import FEWEST_RUNS, Float64Reference
from persistor.execution.float64.widening import TO_FLOAT64
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.effects import is_random, side_effect
from persistor.graphdef.nodes import (
    all_nodes,
    attribute,
    needed_nodes,
    output_ports,
    with_function_bodies,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import Arrays, is_inexact

_SCATTERS_ALLOWED = 3
# A value this many times over its allowance will not be saved by a better estimate of it.
_HOPELESS = 10
_PLAINLY_WRONG_VALUES = 64
# Accumulating in float16 shows in at least this share of a tensor. A lone value is a fault.
_WIDESPREAD = 0.1
# It errs both ways. Values that are off to one side by more than this share have a fault.
_MOST_BIAS = 0.012


@dataclass(frozen=True)
class RoundingVerdict:
    explained: frozenset[str] = frozenset()
    """The tensors whose failure is rounding."""
    reference: str = ""
    """What they were held against."""
    obstacle: str = ""
    """Why nothing could be judged."""
    is_all_float64: bool = True


def judge_rounding(
    piece: Subgraph, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> RoundingVerdict:
    """For those tensors of a piece, named in `golden`, that failed their tolerance."""
    names = [
        name
        for name, values in golden.items()
        if name in actual and are_alike(values, actual[name]) and is_inexact(values.dtype)
        if _may_round(piece, name)
    ]
    if not names:
        return RoundingVerdict()
    try:
        reference = Float64Reference(replace(piece, outputs=names))
    except PersistorError as error:
        return RoundingVerdict(obstacle=describe(error))
    with contextlib.closing(reference):
        suspects = [
            _Suspect(name, golden[name], actual[name], tolerance_for(name), reference)
            for name in names
            if reference.exact[name].shape == golden[name].shape
        ]
        _measure(suspects, reference.pushed_runs(accumulates_in_float16=False))
        if any(map(_gives_float16, all_nodes(piece.graph))):
            again = [suspect for suspect in suspects if suspect.may_be_float16_sums]
            _measure(again, reference.pushed_runs(accumulates_in_float16=True))
    explained = frozenset(suspect.name for suspect in suspects if suspect.is_explained)
    return RoundingVerdict(
        explained, reference.description, is_all_float64=reference.is_all_float64
    )


def _may_round(piece: Subgraph, name: str) -> bool:
    """Moving and casting values has one right answer, and an unseeded random op has none."""
    nodes = with_function_bodies(piece.graph, needed_nodes(piece.graph, [name], piece.inputs))
    if any(_is_unseeded(node) or side_effect(node) for node in nodes):
        return False
    return any(
        any(port.type in TO_FLOAT64 for port in output_ports(node))
        and how_it_rounds(node) is not Rounds.NEVER
        for node in reversed(nodes)
        if node.op != "Cast"
    )


def _is_unseeded(node: NodeDef) -> bool:
    return is_random(node) and not (attribute(node, "seed").i or attribute(node, "seed2").i)


def _gives_float16(node: NodeDef) -> bool:
    return any(port.type == tf.float16.as_datatype_enum for port in output_ports(node))


class _Suspect:
    """The values of one tensor that are outside its tolerance, and how each of them scatters."""

    def __init__(
        self,
        name: str,
        golden: np.ndarray,
        actual: np.ndarray,
        tolerance: Tolerance,
        reference: Float64Reference,
    ) -> None:
        self.name, self._shape, self._size = name, golden.shape, golden.size
        self._spare = tolerance.mismatch * golden.size
        self._places = np.concatenate([outside(g, a, tolerance) for g, a in blocks(golden, actual)])
        self._exact = self._failing(reference.exact[name])
        golden, actual = self._failing(golden), self._failing(actual)
        self._actual = actual
        # A golden that TensorFlow still gives needs no excuse, however TensorFlow rounds.
        today = reference.in_own_dtypes[name]
        has_moved = np.ones(golden.shape, bool)
        if (today.dtype, today.shape) == (golden.dtype, self._shape):
            has_moved = outside(golden, self._failing(today), tolerance)
        golden = np.where(has_moved, golden, actual)
        self._errors = np.maximum(self._error(golden), self._error(actual))
        self._is_nan = np.isnan(widen(golden)) | np.isnan(widen(actual))
        self._least = 2 * roundoff(golden.dtype) * magnitude(self._exact) + underflow(golden.dtype)
        self.start()

    def start(self) -> None:
        self._runs, self._squares = 0, np.zeros(self._exact.shape)
        self._may_be_nan = np.zeros(self._exact.shape, bool)

    def add(self, values: np.ndarray) -> None:
        self._runs += 1
        if values.shape == self._shape:
            moved = absolute_error(self._exact, values := self._failing(values))
            with np.errstate(over="ignore"):  # In units of the least allowance, to stay in range.
                squares = (moved / self._least) ** 2
            self._squares += np.where(np.isfinite(squares), squares, 0.0)
            self._may_be_nan |= np.isnan(values) & ~np.isnan(self._exact)

    @property
    def is_explained(self) -> bool:
        return self._count_beyond(1) <= self._spare < self._errors.size

    @property
    def may_be_float16_sums(self) -> bool:
        beyond = self._beyond(1)
        if self.is_explained or np.count_nonzero(beyond) < max(_WIDESPREAD * self._size, 1):
            return False
        with np.errstate(all="ignore"):
            shares = np.real(widen(self._actual[beyond]) / self._exact[beyond]) - 1
            return bool(abs(np.median(np.nan_to_num(shares))) <= _MOST_BIAS)

    @property
    def is_settled(self) -> bool:
        hopeless = self._count_beyond(_HOPELESS) - self._spare
        if self._runs >= FEWEST_RUNS:
            return hopeless > 0 or self.is_explained
        return self._runs > 1 and hopeless > max(_PLAINLY_WRONG_VALUES, self._errors.size / 2)

    def _count_beyond(self, times: float) -> int:
        return int(np.count_nonzero(self._beyond(times)))

    def _beyond(self, times: float) -> np.ndarray:
        scatter = np.sqrt(self._squares / max(self._runs, 1))
        with np.errstate(over="ignore"):
            allowed = times * np.maximum(_SCATTERS_ALLOWED * scatter, 1) * self._least
        beyond = np.isinf(self._errors) | (self._errors > allowed)
        return beyond & ~(self._is_nan & self._may_be_nan)

    def _error(self, values: np.ndarray) -> np.ndarray:
        """0 for the nearest number that the dtype has, which may be an infinity."""
        with np.errstate(over="ignore", invalid="ignore"):
            is_nearest = absolute_error(self._exact.astype(values.dtype), values) == 0
        return np.where(is_nearest, 0.0, absolute_error(self._exact, widen(values)))

    def _failing(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1)[self._places]


def _measure(suspects: Sequence[_Suspect], runs: Iterable[Arrays]) -> None:
    """Runs for only as long as some tensor's verdict is open."""
    for suspect in suspects:
        suspect.start()
    for values in runs if suspects else ():
        for suspect in suspects:
            suspect.add(values[suspect.name])
        if not (suspects := [suspect for suspect in suspects if not suspect.is_settled]):
            return
