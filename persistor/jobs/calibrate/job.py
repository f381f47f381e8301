"""Measures how far each output moves with TensorFlow's settings alone."""

import json
import platform
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from persistor.compare import ToleranceOverride, failure_text
from persistor.compare.noise import MARGIN, Calibrated, tolerance_for_noise, worst_noise
from persistor.errors import PersistorError
from persistor.fixtures.store import Store
from persistor.fixtures.stored import load_fixture
from persistor.goldens.digests import SourceFinder
from persistor.goldens.staleness import could_not_start
from persistor.jobs.calibrate.request import FACTS_FILE, BaselineRequest, TrialRequest
from persistor.jobs.options import JobOptions
from persistor.manifest.editing import flow
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.spec import FixtureSpec
from persistor.manifest.transitional import entries_by_case
from persistor.results import Result, ResultKey, Results, Status, TensorResult
from persistor.tensors import is_inexact
from persistor.workers.lanes import run_in_lanes
from persistor.workers.tasks import Numerics, Task

_MOST_MISMATCH = 0.5
_NO_NOISE = "no output is compared value by value, so there is no noise to allow for."

Tolerances = dict[str, Calibrated]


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


def calibrate(
    recipes: Sequence[FixtureSpec], options: JobOptions, found: dict[str, Tolerances]
) -> Results:
    """Fills `found` with each entry's tolerances, by the entry's spelling of its outputs."""
    finder, lanes = SourceFinder(options.fetch), entries_by_case(recipes)

    def steps(
        kind: type[BaselineRequest | TrialRequest], among: Sequence[FixtureSpec], scratch: Store
    ) -> Iterator[Task | Result]:
        for recipe in among:
            if isinstance(recipe.model, SuiteEntry):
                yield Result(recipe.name, Status.SKIPPED, "a suite brings its own tolerances.")
                continue
            try:
                request = kind(recipe, finder.find(recipe), scratch)
                yield Task(ResultKey(recipe.name), request, recipe.place())
            except (PersistorError, OSError) as error:
                yield could_not_start(recipe, error)

    with tempfile.TemporaryDirectory(prefix="persistor-") as folder:
        scratch = Store(Path(folder, "baseline"))
        baselines = {}
        first = run_in_lanes(steps(BaselineRequest, recipes, scratch), options.execution, lanes)
        for result in first:
            if result.status is Status.PASSED:
                baselines[result.name] = result
            else:
                yield result
        ready = [recipe for recipe in recipes if recipe.name in baselines]
        trials: dict[str, dict[Numerics, Result]] = defaultdict(dict)
        for numerics in tqdm(trial_settings(), unit=" settings", leave=False, disable=None):
            execution = replace(options.execution, numerics=numerics)
            for result in run_in_lanes(steps(TrialRequest, ready, scratch), execution, lanes):
                trials[result.name][numerics] = result
        by_case: dict[str, Tolerances] = {}
        for name in (recipe.name for recipe in ready):
            result, tolerances = _conclude(baselines[name], trials[name], scratch.folder(name))
            if result.status is Status.PASSED:
                (by_case if name in lanes else found)[name] = tolerances
            is_in_its_entry = name in by_case
            yield replace(result, message="") if is_in_its_entry else result
    for entry in dict.fromkeys(lanes.values()):
        cases = [by_case.get(name) for name in lanes if lanes[name] == entry]
        yield _conclude_entry(entry, cases, found)


def calibration_keys(recipes: Sequence[FixtureSpec]) -> list[ResultKey]:
    """Of the results to come. An entry with cases gets one of its own, for the tolerances."""
    names = [*(recipe.name for recipe in recipes), *entries_by_case(recipes).values()]
    return list(map(ResultKey, dict.fromkeys(names)))


def _conclude_entry(
    entry: str, cases: Sequence[Tolerances | None], found: dict[str, Tolerances]
) -> Result:
    measured = [case for case in cases if case is not None]
    if len(measured) < len(cases):
        return Result(entry, Status.SKIPPED, "not all of its cases could be calibrated.")
    found[entry] = {
        spelling: replace(first, tolerance=_widest([case[spelling].tolerance for case in measured]))
        for spelling, first in measured[0].items()
    }
    lines = [f"{flow(name)}: {flow(own.tolerance.given())}" for name, own in found[entry].items()]
    heading = f"{MARGIN} times the noise, in the noisiest of {len(cases):,} cases:"
    return Result(entry, Status.PASSED, "\n".join([heading, *lines]) if lines else _NO_NOISE)


def _conclude(
    baseline: Result, trials: Mapping[Numerics, Result], folder: Path
) -> tuple[Result, Tolerances]:
    ran = [trial for trial in trials.values() if trial.status is not Status.ERROR]
    warnings = tuple(
        f"not measured with {numerics}: {trial.message}"
        for numerics, trial in trials.items()
        if trial.status is Status.ERROR
    )
    seconds = baseline.seconds + sum(trial.seconds for trial in trials.values())
    result = replace(baseline, warnings=warnings, seconds=seconds)
    if not ran:
        return replace(result, status=Status.ERROR, message="no other setting could run it."), {}
    if unbounded := failure_text(t for trial in ran for t in trial.tensors):
        message = f"its noise has no bound.\n{unbounded.splitlines()[0]}"
        return replace(result, status=Status.FAILED, message=message), {}
    fixture, facts = load_fixture(folder), json.loads((folder / FACTS_FILE).read_text())
    tolerances: Tolerances = {}
    noises, lines = [], [f"{MARGIN} times the noise over {len(ran)} settings:"]
    for spelling, (name, comes_from_floats) in facts.items():
        noise = worst_noise([t for trial in ran for t in trial.tensors if t.name == name])
        values, present = fixture.predictions[name], fixture.tolerances[name]
        tolerance = tolerance_for_noise(values, noise, comes_from_floats, present)
        if (tolerance.mismatch or 0) > _MOST_MISMATCH:
            message = f"'{name}' changes with the settings in too many places for a tolerance."
            return replace(result, status=Status.FAILED, message=message), {}
        seen = _noise_text(noise, is_inexact(values.dtype))
        lines.append(f"{flow(spelling)}: {flow(tolerance.given())}  # {seen}")
        noises.append(noise)
        tolerances[spelling] = Calibrated(tolerance, values.dtype)
    message = "\n".join(lines) if facts else _NO_NOISE
    return replace(result, message=message, tensors=tuple(noises)), tolerances


def _widest(tolerances: Sequence[ToleranceOverride]) -> ToleranceOverride:
    given = [tolerance.given() for tolerance in tolerances]
    return ToleranceOverride.of({key: max(float(str(g[key])) for g in given) for key in given[0]})


def _noise_text(noise: TensorResult, is_float: bool) -> str:
    if is_float:
        return f"noise: {noise.max_abs:.2g} absolute, {noise.max_rel:.2g} relative"
    return f"noise: {noise.mismatched:,} values changed"
