"""`persistor calibrate`: proposes a tolerance for each output, and a threshold for each target.

An output's *noise* is how far it moves when only TensorFlow's settings change: the threads, oneDNN,
Grappler and the CPU's instruction set. The *baseline* is the output under the default settings.
"""

import contextlib
import pickle
import platform
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from persistor.compare import causes, compare_tensor
from persistor.compare.causes import NotCalibrated, Uncalibrated
from persistor.compare.differences import magnitude
from persistor.compare.tolerance import EXACT, Tolerance, ToleranceOverride, round_up
from persistor.errors import PersistorError, UsageError
from persistor.files import shown
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.goldens.freshness import assess, could_not_start
from persistor.goldens.sources import SourceFinder, Sources
from persistor.jobs import JobOptions
from persistor.jobs.targets import TargetChoice, run_targets, select_targets
from persistor.manifest.editing import Calibrated, widest, write_threshold, write_tolerances
from persistor.manifest.loading import Manifest, read_manifest
from persistor.manifest.spec import FixtureSpec
from persistor.results import Cause, Result, ResultKey, Results, Status, TensorResult
from persistor.targets.causes import Thresholds, Written
from persistor.tensors import Arrays, float_limits, is_float, is_inexact
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Numerics, Task

MARGIN = 10
"""A proposed tolerance is this many times the measured noise."""

_MOST_MISMATCH = 0.5
# Positive values that span this ratio, as a softmax gives, get an rtol in place of an atol...
_WIDE_RANGE = 100
# ...unless their relative noise is more than this many times the dtype's epsilon.
_MOST_RELATIVE_STEPS = 4096
# In a smaller mask, allowing a few labels to change would hide real errors.
_SMALLEST_MASK = 10_000


def trial_settings() -> list[Numerics]:
    settings = [
        Numerics(threads=2),
        Numerics(threads=8),
        Numerics(optimise=True),
        Numerics(threads=4, onednn=True, optimise=True),
    ]
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return [*settings, Numerics(onednn=True)]
    older_cpus = [Numerics(instruction_set="AVX2"), Numerics(instruction_set="SSE41")]
    return [*settings, *older_cpus, Numerics(onednn=True, instruction_set="SSE41")]


class Calibration:
    """One run of `persistor calibrate`. Call `run`, and then `write` to update the manifest."""

    def __init__(
        self,
        path: Path,
        names: Sequence[str],
        choice: TargetChoice,
        store: Store,
        options: JobOptions,
        *,
        writes: bool = False,
    ) -> None:
        everything = read_manifest(path)
        own = everything.select(names)
        if writes and choice.model and not choice.patterns:
            raise UsageError(
                "--write needs a target to write the threshold under. List the file under the "
                "entry's key `targets`, and pass --target NAME."
            )
        self._targets = select_targets(own, choice, fetch=options.fetch)
        if writes:
            # An entry's cases, and the members of a matrix, share one tolerance that must suit all.
            lines = {member.line for member in own.members}
            own = Manifest([member for member in everything.members if member.line in lines])
        self._own = Manifest([]) if choice.skips_own_models else own
        self._path, self._store, self._options = path, store, options
        self._layers = choice.layers
        self._found: dict[str, dict[str, Calibrated]] = {}
        self._thresholds: dict[tuple[str, str], Mapping[str, object]] = {}

    @property
    def keys(self) -> list[ResultKey]:
        """The keys of the results: one per fixture, per entry that has cases, and per target."""
        names = dict.fromkeys([*self._own.names, *(spec.entry for spec in self._own.specs)])
        return [*map(ResultKey, names), *(item.key for item in self._targets)]

    def run(self) -> Results:
        for suite in self._own.suites:
            yield ResultKey(suite.name).result(Status.SKIPPED, NotCalibrated(Uncalibrated.SUITE))
        for failed in self._own.failed:
            yield ResultKey(failed.name).error(failed.error, failed.place)
        with tempfile.TemporaryDirectory(prefix="persistor-") as scratch:
            yield from self._calibrate_models(Path(scratch))
        options, layers = self._options, self._layers
        results = run_targets(self._targets, self._store, options, proposes=True, layers=layers)
        with contextlib.closing(results):
            for result in results:
                found = result.find(Thresholds)
                if found and found.keys and result.target and result.status is Status.PASSED:
                    self._thresholds[result.name, result.target] = found.keys
                yield result

    def write(self) -> Written:
        entries, refusals = write_tolerances(self._path, self._found)
        targets = 0
        for (entry, target), keys in self._thresholds.items():
            try:
                write_threshold(self._path, entry, target, keys)
                targets += 1
            except PersistorError as error:
                refusals.append(str(error))
        return Written(shown(self._path), entries, targets, tuple(refusals))

    def _calibrate_models(self, scratch: Path) -> Results:
        finder, execution, fixtures = SourceFinder(self._options.fetch), self._options.execution, []
        for number, spec in enumerate(self._own.specs):
            try:
                earlier = assess(spec, sources := finder.find(spec), self._store).earlier
                fixtures.append(_NoiseMeter(spec, sources, earlier, scratch / str(number)))
            except (PersistorError, OSError) as error:
                yield could_not_start(spec, error)
        yield from run_tasks((fixture.baseline_task() for fixture in fixtures), execution)
        ready = [fixture for fixture in fixtures if fixture.file.exists()]
        settings = trial_settings() if ready else []
        for numerics in tqdm(settings, unit=" settings", leave=False, disable=None):
            tasks = (fixture.trial_task(numerics) for fixture in ready)
            yield from run_tasks(tasks, replace(execution, numerics=numerics))
        by_name = {}
        for fixture in ready:
            result, tolerances = fixture.conclude()
            if result.status is Status.PASSED:
                by_name[result.name] = tolerances
            yield result
        cases = defaultdict(list)
        for spec in self._own.specs:
            if spec.case:
                cases[spec.entry].append(by_name.get(spec.name))
            elif spec.name in by_name:
                self._found[spec.name] = by_name[spec.name]
        for entry, found in cases.items():
            yield self._conclude_entry(entry, found)

    def _conclude_entry(self, entry: str, cases: Sequence[dict[str, Calibrated] | None]) -> Result:
        measured = [case for case in cases if case is not None]
        if len(measured) < len(cases):
            return ResultKey(entry).result(Status.SKIPPED, NotCalibrated(Uncalibrated.SOME_CASES))
        self._found[entry] = {
            name: widest([case[name] for case in measured]) for name in measured[0]
        }
        keys = {name: found.keys for name, found in self._found[entry].items()}
        measured_over_cases = causes.NoiseTolerances(MARGIN, len(cases), keys, noise={})
        return ResultKey(entry).result(Status.PASSED, measured_over_cases)


@dataclass(frozen=True)
class _NoisyOutput:
    """An output that is compared by value."""

    written: str
    """The output's name as it is written in the manifest."""
    tolerance: Tolerance
    comes_from_floats: bool


@dataclass(frozen=True)
class _Baseline:
    fixture: FixtureData
    seconds: float
    noisy: Mapping[str, _NoisyOutput]


def _record_baseline(spec: FixtureSpec, sources: Sources, earlier: Provenance | None) -> _Baseline:
    """Makes the golden in a worker, and finds the outputs that need a tolerance."""
    from persistor.goldens.opening import open_spec, output_names
    from persistor.goldens.recording import record_entry

    started = time.perf_counter()
    with open_spec(spec, sources) as model:
        names = output_names(spec, model)
        outputs, tolerance_for = list(names.values()), spec.tolerances(names)
        fixture = replace(record_entry(spec, model, earlier).fixture, graph=None)
        graph = model.freeze(fixture.inputs, outputs).graph
    noisy = {}
    for written, name in zip(spec.outputs or names, outputs, strict=True):
        # An SNR, a share of classes or an IoU is chosen for the task, and not for rounding.
        if (own := tolerance_for(name)).reads_values and own.is_by_value and own.snr is None:
            nodes = graph.executed([name], fixture.inputs)
            has_floats = any(
                t.is_floating for node in nodes for t in graph.output_types(node) or ()
            )
            noisy[name] = _NoisyOutput(written, own, has_floats)
    return _Baseline(fixture, time.perf_counter() - started, noisy)


def _rerun(
    spec: FixtureSpec, sources: Sources, inputs: Sequence[Arrays], state: Mapping[str, str]
) -> tuple[list[Arrays], float]:
    """Returns the outputs of each run under the worker's settings, and the seconds taken."""
    from persistor.goldens.feeds import Feeds
    from persistor.goldens.opening import open_spec, output_names
    from persistor.goldens.runs import Player

    started = time.perf_counter()
    with open_spec(spec, sources) as model:
        outputs = list(output_names(spec, model).values())
        runs = Player(model, Feeds(inputs[0], state=state), outputs, (), ()).play(inputs)
        return [run.predictions for run in runs], time.perf_counter() - started


def _over_runs(name: str, runs: Iterable[Arrays]) -> np.ndarray:
    arrays = [run[name] for run in runs]
    return arrays[0] if len(arrays) == 1 else np.concatenate([values.ravel() for values in arrays])


def _default_covers(name: str, fixture: FixtureData, trial: Sequence[Arrays]) -> bool:
    """Returns whether the default tolerance passes MARGIN times the noise of `trial`."""
    for run, outputs in zip(fixture.runs, trial, strict=True):
        golden, noisy = run.predictions[name], outputs[name]
        if is_inexact(golden.dtype) and golden.shape == noisy.shape:
            with np.errstate(all="ignore"):
                noisy = np.where(golden == noisy, golden, golden + MARGIN * (noisy - golden))
        if not compare_tensor(name, golden, noisy, run.fitted(name, Tolerance())).passed:
            return False
    return True


@dataclass
class _NoiseMeter:
    """Measures how one fixture's outputs vary with TensorFlow's settings.

    The outputs under the default settings are kept in `file`, to save memory.
    """

    spec: FixtureSpec
    sources: Sources
    earlier: Provenance | None
    file: Path
    trials: list[dict[str, TensorResult]] = field(default_factory=list)
    warnings: list[Cause] = field(default_factory=list)
    seconds: float = 0.0
    too_noisy: set[str] = field(default_factory=set)
    """The outputs whose noise the default tolerance does not cover."""

    def baseline_task(self) -> Task[_Baseline]:
        def save(value: _Baseline | Result) -> Iterator[Result]:
            if isinstance(value, Result):
                yield value
            else:
                self.file.write_bytes(pickle.dumps(value))

        spec, work = self.spec, partial(_record_baseline, self.spec, self.sources, self.earlier)
        return Task(ResultKey(spec.name), work, spec.place(), spec.group, then=save)

    def trial_task(self, numerics: Numerics) -> Task[tuple[list[Arrays], float]]:
        def compare(value: tuple[list[Arrays], float] | Result) -> tuple[()]:
            if isinstance(value, Result):
                self.warnings.append(causes.SettingsNotMeasured(str(numerics), value.causes))
                return ()
            (trial, seconds), baseline = value, self._baseline()
            sides = [run.predictions for run in baseline.fixture.runs], trial
            pairs = {name: [_over_runs(name, side) for side in sides] for name in baseline.noisy}
            self.trials.append({n: compare_tensor(n, g, a, EXACT) for n, (g, a) in pairs.items()})
            self.too_noisy |= {n for n in pairs if not _default_covers(n, baseline.fixture, trial)}
            self.seconds += seconds
            return ()

        spec, fixture = self.spec, self._baseline().fixture
        state = {fed: given for fed, given in fixture.state.items() if fed in fixture.inputs}
        work = partial(_rerun, spec, self.sources, [run.inputs for run in fixture.runs], state)
        return Task(ResultKey(spec.name), work, spec.place(), spec.group, then=compare)

    def _baseline(self) -> _Baseline:
        baseline: _Baseline = pickle.loads(self.file.read_bytes())
        return baseline

    def conclude(self) -> tuple[Result, dict[str, Calibrated]]:
        """Returns the fixture's result, and a tolerance for each output by its manifest name."""
        baseline = self._baseline()

        def result(status: Status, *found: Cause) -> Result:
            plain = ResultKey(self.spec.name).result(status, *found)
            return replace(
                plain, seconds=self.seconds + baseline.seconds, warnings=(*self.warnings,)
            )

        if not self.trials:
            return result(Status.ERROR, NotCalibrated(Uncalibrated.NO_SETTING_RAN)), {}
        tolerances, noises = {}, {}
        for name, output in baseline.noisy.items():
            values = _over_runs(name, (run.predictions for run in baseline.fixture.runs))
            trials = [trial[name] for trial in self.trials]
            if bad := next(filter(_is_unbounded, trials), None):
                return result(Status.FAILED, NotCalibrated(Uncalibrated.UNBOUNDED_NOISE, bad)), {}
            worst = max(trials, key=lambda trial: trial.mismatched)
            max_abs = max(trial.max_abs or 0.0 for trial in trials)
            max_rel = max(trial.max_rel or 0.0 for trial in trials)
            noises[output.written] = TensorResult(name, True, max_abs, max_rel, worst.mismatched)
            tolerance = _tolerance_for_noise(values, noises[output.written], output)
            if (tolerance.mismatch or 0) > _MOST_MISMATCH:
                return result(
                    Status.FAILED, NotCalibrated(Uncalibrated.TOO_MANY_CHANGES, worst)
                ), {}
            is_written = output.tolerance.has_bounds or output.tolerance.mismatch
            is_needed = bool(is_written or tolerance.mismatch or name in self.too_noisy)
            tolerances[output.written] = Calibrated(tolerance, values.dtype, is_needed)
        keys = {name: found.keys for name, found in tolerances.items()}
        measured = causes.NoiseTolerances(MARGIN, len(self.trials), keys, noises)
        # The tolerances of cases are shown once, in their entry's result.
        passed = result(Status.PASSED) if self.spec.case else result(Status.PASSED, measured)
        return replace(passed, tensors=tuple(noises.values())), tolerances


def _is_unbounded(trial: TensorResult) -> bool:
    """Whether no tolerance could pass `trial`, because a shape, dtype, NaN or infinity differs."""
    is_finite = isinstance(trial.cause, causes.WrongValues) and trial.cause.is_finite
    return not (trial.passed or is_finite)


def _tolerance_for_noise(
    values: np.ndarray, noise: TensorResult, output: _NoisyOutput
) -> ToleranceOverride:
    """Returns a tolerance of MARGIN times the noise, taking at least one rounding step as noise."""
    if not is_inexact(values.dtype):
        may_change = output.comes_from_floats and values.size >= _SMALLEST_MASK
        changes = max(noise.mismatched, int(may_change))
        return ToleranceOverride(mismatch=round_up(MARGIN * changes / max(values.size, 1)))
    if output.tolerance == EXACT and not noise.mismatched:
        return ToleranceOverride(0.0, 0.0)  # The user asked for exact values, and they are.
    limits = float_limits(values.dtype)
    step, sizes = float(limits.eps), magnitude(values)
    largest = float(sizes.max(initial=0.0))
    relative = max(noise.max_rel or 0.0, step)
    is_positive = is_float(values.dtype) and values.size > 0 and bool(np.all(values > 0))
    is_wide = is_positive and largest > _WIDE_RANGE * sizes.min()
    if is_wide and relative < _MOST_RELATIVE_STEPS * step:
        # The small atol is needed because only some kernels flush denormals to zero.
        return ToleranceOverride(round_up(MARGIN * relative), round_up(float(limits.tiny)))
    return ToleranceOverride(0.0, round_up(MARGIN * max(noise.max_abs or 0.0, step * largest)))
