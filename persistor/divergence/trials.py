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

from persistor.compare import (
    ToleranceFor,
    ToleranceOverride,
    compare_all,
)
from persistor.compare.differences import absolute_error, magnitude
from persistor.compare.verdicts import are_alike, rearranged
from persistor.divergence.open_order import with_open_order
from persistor.errors import InputError, ModelError, describe, listed
from persistor.execution.float64.verdict import judge_rounding
from persistor.execution.pieces import Piece, on_tensorflow
from persistor.graphdef.serialising import graph_bytes
from persistor.results import Result, Status, TensorResult
from persistor.runtimes.backend import Answer, Backend, run_once
from persistor.runtimes.narrowing import with_narrowing_explained
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import STRING, Arrays, dtype_name

_LONGEST_MESSAGE = 500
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

    @property
    def ops(self) -> list[str]:
        """The op types that the runtime says it lacks."""
        is_lacking = self.obstacle is Obstacle.UNSUPPORTED and self.detail
        return self.detail.split(", ") if is_lacking else []

    def __str__(self) -> str:
        return {
            Obstacle.CRASH: "a crash",
            Obstacle.INVALID_PIECE: "TensorFlow cannot run it",
            Obstacle.UNSUPPORTED: f"no support for {self.detail or 'it'}",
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
    message: str = ""
    """The runtime's own words, or how the first wrong output is off."""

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
        self._latest: dict[str, Answer] = {}
        for line in journal.read_text().splitlines() if journal and journal.exists() else ():
            key, trial = json.loads(line)
            self._trials[key] = msgspec.convert(trial, Trial)

    def run(self, piece: Piece, *, exactly: bool = False) -> Trial:
        """With `exactly`, any difference is wrong, so that only rounding can excuse it."""
        key = _key(piece)
        return self._once(f"{key} {exactly}", lambda: self._tried(piece, key, exactly))

    def carried(self, part: Piece, whole: Piece) -> Trial:
        """What TensorFlow makes of `whole`, given the runtime's values for a part's outputs."""
        key = _key(part)
        return self._once(f"{key} {_key(whole)}", lambda: self._carried(part, key, whole))

    def refusal(self, piece: Piece) -> Refusal | None:
        """Of a piece that TensorFlow need not be able to run."""
        key = _key(piece)

        def attempt() -> Trial:
            given = self._answer(piece, key)
            return given if isinstance(given, Trial) else Trial()

        return self._once(f"{key} unjudged", attempt).refusal

    def values(self, piece: Piece) -> Arrays | None:
        """What the runtime gives, if anything."""
        given = None if self.run(piece).refusal else self._answer(piece, _key(piece))
        return given.arrays if isinstance(given, Answer) else None

    def judge(self, piece: Piece, actual: Arrays) -> Trial:
        """Holds values against TensorFlow's for a piece."""
        held_to = with_open_order(piece, self.tolerance_for)
        return _judged(piece, on_tensorflow(piece), actual, held_to)

    def _once(self, key: str, attempt: Callable[[], Trial]) -> Trial:
        if key not in self._trials:
            self._note(key, Trial(Refusal(Obstacle.CRASH), message="It kills the worker."))
            self._note(key, attempt())
        return self._trials[key]

    def _tried(self, piece: Piece, key: str, exactly: bool) -> Trial:
        try:
            expected = on_tensorflow(piece)
        except ModelError:
            return Trial(Refusal(Obstacle.INVALID_PIECE))
        if isinstance(answer := self._answer(piece, key), Trial):
            return answer
        held_to = with_open_order(piece, self.tolerance_for)
        strictly = (lambda name: _EXACTLY.over(held_to(name))) if exactly else held_to
        trial = _judged(piece, expected, answer.arrays, strictly)
        return replace(trial, rounded=trial.wrong) if _is_narrowing(trial, piece, answer) else trial

    def _carried(self, part: Piece, key: str, whole: Piece) -> Trial:
        if isinstance(given := self._answer(part, key), Trial):
            return given
        try:
            with np.errstate(all="ignore"):
                actual = on_tensorflow(replace(whole, inputs={**whole.inputs, **given.arrays}))
        except (ModelError, InputError):
            return Trial(wrong=list(whole.outputs))  # The ops after them cannot even take them.
        return self.judge(whole, actual)

    def _answer(self, piece: Piece, key: str) -> Answer | Trial:
        """The runtime's values, or a trial that says why there are none."""
        if key in self._latest:
            return self._latest[key]
        try:
            answer = run_once(self._backend, piece)
        except UnsupportedError as error:
            return Trial(Refusal(Obstacle.UNSUPPORTED, ", ".join(error.ops)), message=str(error))
        except (Exception, SystemExit) as error:
            first_line = describe(error).partition("\n")[0][:_LONGEST_MESSAGE]
            general = _NAMES_AND_NUMBERS.sub(" ...", first_line)[:80].strip()
            return Trial(Refusal(Obstacle.EXCEPTION, general), message=first_line)
        if missing := [name for name in piece.outputs if name not in answer.arrays]:
            return Trial(Refusal(Obstacle.MISSING_OUTPUT), message=f"{listed(missing)}: missing.")
        self._latest = {key: answer}
        return answer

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


class _AnyFault(Symptom):
    def shows_in(self, trial: Trial) -> bool:
        if trial.refusal:
            return trial.refusal.obstacle is not Obstacle.INVALID_PIECE
        return bool(self.wrong_in(trial))


ANY_FAULT = _AnyFault(None, is_beyond_rounding=True, dtypes=frozenset())
"""Any refusal, or values that are off by more than rounding."""


def _is_narrowing(trial: Trial, piece: Piece, answer: Answer) -> bool:
    """Whether all that is amiss comes from a narrower dtype, which is rounding by design."""
    tensors = tuple(TensorResult(piece.stored_names.get(n, n), passed=False) for n in trial.faulty)
    failed = Result("", Status.FAILED, tensors=tensors)
    return with_narrowing_explained(failed, piece, answer).status is Status.UNSUPPORTED


def _in_one_dtype(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not {expected.dtype.kind, actual.dtype.kind} <= set("biufc"):
        return expected, actual
    common = np.result_type(expected.dtype, actual.dtype)
    return expected.astype(common, copy=False), actual.astype(common, copy=False)


def _judged(piece: Piece, expected: Arrays, actual: Arrays, held_to: ToleranceFor) -> Trial:
    pairs = {name: _in_one_dtype(values, actual[name]) for name, values in expected.items()}
    golden, given = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    given |= rearranged(golden, given, held_to)
    failed = {v.name: v.message for v in compare_all(golden, given, held_to) if not v.passed}
    dtypes = {
        name: dtype_name(actual[name].dtype)
        for name, values in expected.items()
        if actual[name].dtype != values.dtype and not held_to(name).any_dtype
    }
    suspects = {name: v for name, v in expected.items() if name in failed and name not in dtypes}
    return Trial(
        wrong=[name for name in expected if name in failed or name in dtypes],
        rounded=sorted(judge_rounding(piece, suspects, given, held_to).explained),
        errors={name: _error_share(golden[name], given[name]) for name in sorted(failed)},
        retyped={name: dtype for name, dtype in dtypes.items() if name not in failed},
        message=next(iter(failed.values()), "").partition("\n")[0][:_LONGEST_MESSAGE],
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
