"""Runs pieces on TensorFlow and on a runtime, and remembers the outcome across a crash."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path

import msgspec
import numpy as np

from persistor.compare import (
    ToleranceFor,
    ToleranceOverride,
    compare_all,
)
from persistor.compare.differences import absolute_error, magnitude
from persistor.compare.verdicts import are_alike, rearranged
from persistor.divergence.open_order import with_open_order
from persistor.errors import ModelError, describe
from persistor.execution.float64.verdict import judge_rounding
from persistor.execution.pieces import Piece, on_tensorflow, source_for
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.slicing import graph_of
from persistor.runtimes.backend import Backend, run_once
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import STRING, Arrays, dtype_name

_EXACTLY = ToleranceOverride(rtol=0.0, atol=0.0)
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
    rounded: Sequence[str] = ()
    """Those of the wrong outputs that rounding explains."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """How far each wrong output is off, as a share of its largest value."""
    retyped: Mapping[str, str] = field(default_factory=dict)
    """Those of the wrong outputs that have the right values, and the dtype that they came in."""

    @property
    def faulty(self) -> list[str]:
        """The outputs that are off by more than rounding."""
        return [name for name in self.wrong if name not in self.rounded]


class Trials:
    """The pieces that were tried on one runtime. Each runs once.

    With a `journal`, a search that is started again skips the piece that killed it.
    """

    def __init__(
        self,
        backend: Backend,
        tolerance_for: ToleranceFor,
        journal: Path | None = None,
    ) -> None:
        self.tolerance_for = tolerance_for
        self._backend = backend
        self._journal = journal
        self._trials: dict[str, Trial] = {}
        for line in journal.read_text().splitlines() if journal and journal.exists() else ():
            key, trial = json.loads(line)
            self._trials[key] = msgspec.convert(trial, Trial)

    def run(self, piece: Piece, *, exactly: bool = False) -> Trial:
        """With `exactly`, any difference is wrong, so that only rounding can excuse it."""
        key = f"{_key(piece)} {exactly}"
        if key not in self._trials:
            self._note(key, Trial(Refusal(Obstacle.CRASH)))
            self._note(key, self._tried(piece, exactly))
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

    def _tried(self, piece: Piece, exactly: bool) -> Trial:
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
        held_to = with_open_order(piece, self.tolerance_for)
        if exactly:
            return _judged(piece, expected, actual, lambda name: _EXACTLY.over(held_to(name)))
        return _judged(piece, expected, actual, held_to)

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
        return cls(whole.refusal, bool(whole.faulty), frozenset(whole.retyped.values()))

    @property
    def is_rounding(self) -> bool:
        return not self.refusal and not self.is_beyond_rounding

    def wrong_in(self, trial: Trial) -> list[str]:
        def counts(name: str) -> bool:
            if name in trial.retyped:
                return trial.retyped[name] in self.dtypes
            return name not in trial.rounded or not self.is_beyond_rounding

        return list(filter(counts, trial.wrong))

    def shows_in(self, trial: Trial) -> bool:
        return trial.refusal == self.refusal if self.refusal else bool(self.wrong_in(trial))


def _in_one_dtype(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not {expected.dtype.kind, actual.dtype.kind} <= set("biufc"):
        return expected, actual
    common = np.result_type(expected.dtype, actual.dtype)
    return expected.astype(common, copy=False), actual.astype(common, copy=False)


def _judged(piece: Piece, expected: Arrays, actual: Arrays, held_to: ToleranceFor) -> Trial:
    pairs = {name: _in_one_dtype(values, actual[name]) for name, values in expected.items()}
    golden, given = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    given |= rearranged(golden, given, held_to)
    failed = {verdict.name for verdict in compare_all(golden, given, held_to) if not verdict.passed}
    dtypes = {n: dtype_name(v.dtype) for n, v in actual.items() if v.dtype != expected[n].dtype}
    suspects = {name: v for name, v in expected.items() if name in failed and name not in dtypes}
    return Trial(
        wrong=[name for name in expected if name in failed or name in dtypes],
        rounded=sorted(judge_rounding(piece, suspects, given, held_to).explained),
        errors={name: _error_share(golden[name], given[name]) for name in sorted(failed)},
        retyped={name: dtype for name, dtype in dtypes.items() if name not in failed},
    )


def _error_share(expected: np.ndarray, actual: np.ndarray) -> float:
    if not are_alike(expected, actual):
        return math.inf
    largest = float(np.max(magnitude(expected), initial=0.0))
    return float(np.max(absolute_error(expected, actual), initial=0.0)) / (largest or 1.0)


def _key(piece: Piece) -> str:
    digest = hashlib.sha256(graph_bytes(piece.graph) + repr(list(piece.outputs)).encode())
    for values in piece.inputs.values():
        digest.update(
            repr(values.tolist()).encode() if values.dtype == STRING else values.tobytes()
        )
    return digest.hexdigest()
