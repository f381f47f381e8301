"""Runs pieces on TensorFlow and on a runtime, and remembers the outcome across a crash."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path

import msgspec
import numpy as np

from persistor.compare import Tolerance, compare_all, compare_tensor
from persistor.compare.differences import absolute_error, magnitude
from persistor.errors import ModelError, describe
from persistor.execution.pieces import Piece, on_tensorflow, source_for
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.slicing import graph_of
from persistor.runtimes.backend import Backend, run_once
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import STRING, dtype_name, float_limits, is_inexact

# An error of more than this many epsilons of a tensor's largest value is not mere rounding.
_ROUNDING = 32
# Values that stand this many times above all the others, as a mask's do, are no measure for those.
_GAP = 100
_NAMES_AND_NUMBERS = re.compile(r"( ?('[^']*'|\S*[\d/]\S*))+")


class Obstacle(StrEnum):
    CRASH = auto()
    INVALID_PIECE = auto()
    UNSUPPORTED = auto()
    EXCEPTION = auto()
    MISSING_OUTPUT = auto()


@dataclass(frozen=True)
class Refusal:
    """Why a trial gave no values. The same fault in another piece is an equal value."""

    obstacle: Obstacle
    detail: str = ""
    """The ops that the runtime lacks, or its exception without names and numbers."""

    def __str__(self) -> str:
        return {
            Obstacle.CRASH: "a crash",
            Obstacle.INVALID_PIECE: "TensorFlow cannot run it",
            Obstacle.UNSUPPORTED: f"no support for {self.detail}",
            Obstacle.EXCEPTION: self.detail,
            Obstacle.MISSING_OUTPUT: "an output is missing",
        }[self.obstacle]


@dataclass(frozen=True)
class Trial:
    """What a runtime made of one piece."""

    refusal: Refusal | None = None
    wrong: Sequence[str] = ()
    """The outputs that fail their tolerance."""
    large_errors: Mapping[str, float] = field(default_factory=dict)
    """The outputs that are off by more than rounding, failed or not, and by what share."""
    retyped: Mapping[str, str] = field(default_factory=dict)
    """Those of the wrong outputs that have the right values, and the dtype that they came in."""


class Trials:
    """The pieces that were tried on one runtime. Each runs once.

    With a `journal`, a search that is started again skips the piece that killed it.
    """

    def __init__(
        self,
        backend: Backend,
        tolerance_for: Callable[[str], Tolerance],
        journal: Path | None = None,
    ) -> None:
        self.tolerance_for = tolerance_for
        self._backend = backend
        self._journal = journal
        self._trials: dict[str, Trial] = {}
        for line in journal.read_text().splitlines() if journal and journal.exists() else ():
            key, trial = json.loads(line)
            self._trials[key] = msgspec.convert(trial, Trial)

    def run(self, piece: Piece) -> Trial:
        key = _key(piece)
        if key not in self._trials:
            self._note(key, Trial(Refusal(Obstacle.CRASH)))
            self._note(key, self._tried(piece))
        return self._trials[key]

    def misreading_matters(self, constant: Piece, piece: Piece) -> bool:
        """Whether TensorFlow too gets `piece` wrong, given the runtime's value for a constant.

        A converter may change one harmlessly, as LiteRT makes a threshold of -inf finite.
        """
        try:
            misread = run_once(self._backend, constant).arrays
            nodes = (
                source_for(n.name, misread[n.name], is_fed=False) if n.name in misread else n
                for n in piece.graph.node
            )
            actual = on_tensorflow(replace(piece, graph=graph_of(nodes, piece.graph)))
        except (Exception, SystemExit):
            return True  # The op cannot even take it.
        return not all(
            v.passed for v in compare_all(on_tensorflow(piece), actual, self.tolerance_for)
        )

    def _tried(self, piece: Piece) -> Trial:
        try:
            expected = on_tensorflow(piece)
        except ModelError:
            return Trial(Refusal(Obstacle.INVALID_PIECE))
        try:
            actual = run_once(self._backend, piece).arrays
        except UnsupportedError as error:
            return Trial(Refusal(Obstacle.UNSUPPORTED, ", ".join(error.ops)))
        except (Exception, SystemExit) as error:
            general = _NAMES_AND_NUMBERS.sub(" ...", describe(error))[:80].strip()
            return Trial(Refusal(Obstacle.EXCEPTION, general))
        if set(actual) != set(expected):
            return Trial(Refusal(Obstacle.MISSING_OUTPUT))
        wrong, large_errors, retyped = [], {}, {}
        for name, values in expected.items():
            pair = _in_one_dtype(values, actual[name])
            if not compare_tensor(name, *pair, self.tolerance_for(name)).passed:
                wrong.append(name)
            elif values.dtype != actual[name].dtype:
                wrong.append(name)
                retyped[name] = dtype_name(actual[name].dtype)
            if share := _large_error(*pair, _rounding(values.dtype)):
                large_errors[name] = share
        return Trial(wrong=wrong, large_errors=large_errors, retyped=retyped)

    def _note(self, key: str, trial: Trial) -> None:
        self._trials[key] = trial
        if self._journal:
            # A worker on another machine lacks the folder, and then cannot go on after a crash.
            with contextlib.suppress(OSError), self._journal.open("a") as file:
                file.write(json.dumps([key, asdict(trial)]) + "\n")


@dataclass(frozen=True)
class Symptom:
    """How the whole graph failed, which is what to look for in its pieces."""

    refusal: Refusal | None
    is_beyond_rounding: bool
    """Whether it is off by more than rounding. An op that only rounds badly is then innocent."""
    dtypes: frozenset[str]
    """Those that outputs wrongly came in. An op with right values in any other is innocent."""

    @classmethod
    def of(cls, whole: Trial) -> "Symptom":
        is_beyond_rounding = bool(whole.retyped) or any(
            name in whole.large_errors for name in whole.wrong
        )
        return cls(whole.refusal, is_beyond_rounding, frozenset(whole.retyped.values()))

    @property
    def is_rounding(self) -> bool:
        return not self.refusal and not self.is_beyond_rounding

    def wrong_in(self, trial: Trial) -> list[str]:
        def counts(name: str) -> bool:
            if name in trial.retyped:
                return trial.retyped[name] in self.dtypes
            return name in trial.large_errors or not self.is_beyond_rounding

        return list(filter(counts, trial.wrong))

    def shows_in(self, trial: Trial) -> bool:
        return trial.refusal == self.refusal if self.refusal else bool(self.wrong_in(trial))


def _in_one_dtype(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not {expected.dtype.kind, actual.dtype.kind} <= set("biufc"):
        return expected, actual
    common = np.result_type(expected.dtype, actual.dtype)
    return expected.astype(common, copy=False), actual.astype(common, copy=False)


def _large_error(expected: np.ndarray, actual: np.ndarray, rounding: float) -> float:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return math.inf
    errors, sizes = absolute_error(expected, actual), magnitude(expected)
    scale = float(np.max(sizes, initial=0.0))
    share = float(np.max(errors, initial=0.0)) / (scale or 1.0)
    is_small = sizes < scale / _GAP
    small_scale = float(np.max(sizes, where=is_small, initial=1.0))
    if np.all(is_small | (sizes >= _GAP * small_scale)):
        share = max(share, float(np.max(errors, where=is_small, initial=0.0)) / small_scale)
    return share if share > rounding else 0.0


def _rounding(dtype: np.dtype) -> float:
    if not is_inexact(dtype):
        return 0.0
    # Runtimes may compute float64 as float32, which is no fault of any one op.
    return _ROUNDING * max(float(float_limits(dtype).eps), float(np.finfo(np.float32).eps))


def _key(piece: Piece) -> str:
    digest = hashlib.sha256(graph_bytes(piece.graph) + repr(list(piece.outputs)).encode())
    for values in piece.inputs.values():
        digest.update(
            repr(values.tolist()).encode() if values.dtype == STRING else values.tobytes()
        )
    return digest.hexdigest()
