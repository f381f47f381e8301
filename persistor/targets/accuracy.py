"""Measures the accuracy of the source and of a target against an entry's `labels`."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from persistor.errors import InputError, PersistorError, listed
from persistor.inputs.data_files import read_array
from persistor.manifest.spec import FileInput, FixtureSpec, Labels, ValueInput, is_per_run
from persistor.targets.causes import LabelAccuracy, Score
from persistor.targets.plan import TargetError, TargetPlan
from persistor.tensors import Arrays, is_float, shape_text

_NO_CLASS = -1


class _Reading(Enum):
    """How one number for each sample names a class. The first that suits every golden applies."""

    PROBABILITY = auto()
    CLASS = auto()
    LOGIT = auto()

    def suits(self, golden: np.ndarray) -> bool:
        if not is_float(golden.dtype):
            return self is _Reading.CLASS
        if self is _Reading.PROBABILITY:
            return bool(golden.min() >= 0 and golden.max() <= 1)
        return self is _Reading.LOGIT or bool(np.all((golden == golden.round()) & (golden >= 0)))

    def classes(self, values: np.ndarray, count: int) -> np.ndarray:
        """Returns the class that `values` give each of `count` samples. NaN gives no class."""
        rows = values.reshape(count, -1).astype(np.float64)
        classes: np.ndarray = rows[:, 0]
        if rows.shape[1] > 1:
            classes = rows.argmax(1)
        elif self is not _Reading.CLASS:
            classes = classes > (0.5 if self is _Reading.PROBABILITY else 0.0)
        return np.where(np.isnan(rows).any(1), _NO_CLASS, classes)


@dataclass
class _Hits:
    """The samples of each class that the source and the target get right."""

    source: Counter[int] = field(default_factory=Counter)
    target: Counter[int] = field(default_factory=Counter)
    changed: int = 0


class AccuracyMeter:
    """Counts the samples of each class, and those that the source and the target get right."""

    def __init__(self, plan: TargetPlan, labels: Labels) -> None:
        self._plan, self._place = plan, labels.place
        self._output = labels.output and plan.find_output(labels.output, labels.place)
        self._samples = Counter[int]()
        self._hits = {reading: _Hits() for reading in _Reading}
        self._read = functools.cache(_read_file)

    def add(self, spec: FixtureSpec, runs: Sequence[tuple[Arrays, Arrays]]) -> None:
        """Adds one case. `runs` has the golden outputs and the target's outputs of each run."""
        try:
            labels = self._labels_of(spec)
            has_own_inputs = any(map(is_per_run, (spec.inputs or {}).values()))
            has_own_row = has_own_inputs and len(runs) > 1 and labels.shape[:1] == (len(runs),)
            for number, (golden, actual) in enumerate(runs):
                self._add_run(golden, actual, labels[number] if has_own_row else labels)
        except (PersistorError, OSError) as error:
            raise TargetError(f"labels: {error}", self._place) from error

    def result(self) -> LabelAccuracy:
        """Raises TargetError if no sample was counted, since `accuracy_drop` could not fail."""
        if not (self._samples and self._output):
            raise TargetError(
                "labels: no sample has a label, since -1 stands for none. Number the classes "
                "from 0.",
                self._place,
            )
        hits = next(iter(self._hits.values()))
        scores = {
            label: Score(hits.source[label], hits.target[label], count)
            for label, count in sorted(self._samples.items())
        }
        overall = Score(hits.source.total(), hits.target.total(), self._samples.total())
        worst = max(scores, key=lambda label: (scores[label].drop, -scores[label].target_share))
        limit = self._plan.tolerance_for(self._output).accuracy_drop
        return LabelAccuracy(self._output, overall, worst, scores[worst], hits.changed, limit)

    def _labels_of(self, spec: FixtureSpec) -> np.ndarray:
        assert spec.labels is not None
        source, row, rows = spec.labels.source, spec.labels.row, spec.labels.rows
        if isinstance(source, ValueInput) and isinstance(source.value, Mapping):
            if spec.case not in source.value:
                raise InputError(f"the case '{spec.case or spec.name}' has no label. Add one.")
            return _whole_numbers(source.value[spec.case])
        labels = (
            self._read(source) if isinstance(source, FileInput) else _whole_numbers(source.value)
        )
        if row is None:
            return labels
        if not labels.ndim or not len(labels) or len(labels) % rows:
            raise InputError(
                f"the labels are {shape_text(labels.shape)}, but the entry has {rows:,} cases. "
                "Give one row for each case, in the order that `persistor list` shows."
            )
        return np.asarray(labels[row] if len(labels) == rows else np.split(labels, rows)[row])

    def _add_run(self, golden: Arrays, actual: Arrays, labels: np.ndarray) -> None:
        name = self._output = self._output or self._only_output(golden, labels)
        if name not in actual:
            return
        expected = golden[name]
        if not _fits(expected, labels):
            raise InputError(
                f"the labels {shape_text(labels.shape)} do not fit the output '{name}' "
                f"{shape_text(expected.shape)}. Give one class number for each sample."
            )
        if _is_one_hot(expected, labels):
            labels = labels.argmax(-1)
        if expected.size > labels.size and labels.max() >= expected.shape[-1]:
            raise InputError(
                f"one label is {labels.max()}, but '{name}' has only {expected.shape[-1]} classes. "
                "Number the classes from 0, and write -1 for a sample that has no label."
            )
        labels = labels.ravel()
        self._samples += _counted(labels[labels >= 0])
        self._hits = {key: hits for key, hits in self._hits.items() if key.suits(expected)}
        if expected.size > labels.size:  # Scores for each class are read alike by every reading.
            self._hits = dict([self._hits.popitem()])
        for reading, hits in self._hits.items():
            source = (reading.classes(expected, labels.size) == labels) & (labels >= 0)
            target = np.zeros_like(source)
            if actual[name].shape == expected.shape:
                target = (reading.classes(actual[name], labels.size) == labels) & (labels >= 0)
            hits.source += _counted(labels[source])
            hits.target += _counted(labels[target])
            hits.changed += int(np.count_nonzero(source != target))

    def _only_output(self, golden: Arrays, labels: np.ndarray) -> str:
        fitting = [name for name, values in golden.items() if _fits(values, labels)] or [*golden]
        bounded = [n for n in fitting if self._plan.tolerance_for(n).accuracy_drop is not None]
        if len(names := bounded or fitting) > 1:
            raise InputError(
                f"it is unclear which output predicts the labels: {listed(names)}. "
                "Add the key `output` under `labels`, with the name of one of them."
            )
        return names[0]


def _counted(labels: np.ndarray) -> Counter[int]:
    classes, counts = np.unique(labels, return_counts=True)
    return Counter(dict(zip(classes.tolist(), counts.tolist(), strict=True)))


def _read_file(source: FileInput) -> np.ndarray:
    return _whole_numbers(read_array(source.file.path, source.key, "labels"))


def _whole_numbers(values: object) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            given = np.asarray(values, np.float64)
            labels = given.astype(np.int64)
        if np.array_equal(labels, given):
            return labels
    except (ValueError, TypeError, OverflowError):
        pass
    raise InputError("the labels are not an array of whole numbers. Give each class a number.")


def _is_one_hot(scores: np.ndarray, labels: np.ndarray) -> bool:
    has_classes = labels.size == scores.size and labels.shape[-1:] == scores.shape[-1:] != (1,)
    is_table = has_classes and scores.ndim > 1 and is_float(scores.dtype)
    return is_table and bool(np.all(labels.sum(-1) == 1) and labels.min() == 0)


def _fits(output: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether `output` has a class, or a score for each class, for each of `labels`."""
    is_number = is_float(output.dtype) or output.dtype.kind in "biu"
    sizes = (labels.size, labels.size * (output.shape or (1,))[-1])
    return is_number and labels.size > 0 and output.size in sizes
