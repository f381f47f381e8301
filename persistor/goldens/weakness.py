"""Finds the outputs of a golden that a wrong model could match, over all of the golden's runs."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from persistor.compare import ToleranceFor, weak_goldens
from persistor.compare.causes import WeakGolden, WeaknessKind
from persistor.errors import ModelError
from persistor.fixtures.fixture import FixtureData, Run, all_outputs
from persistor.fixtures.record import Behind
from persistor.goldens.behind import looks_behind


def weak_outputs(
    fixture: FixtureData,
    behind: Mapping[str, Behind],
    tolerance_for: ToleranceFor,
    allowed: Collection[str] = (),
) -> tuple[WeakGolden, ...]:
    """Returns a warning for each output that is weak in every run, and also behind its ends."""
    runs: list[Run] = [fixture, *fixture.later_runs]
    weak = {w.output: w for w in weak_goldens(fixture.predictions, tolerance_for, allowed)}
    for run in fixture.later_runs:
        if weak:
            still = {w.output for w in weak_goldens(run.predictions, tolerance_for, allowed)}
            weak = {name: cause for name, cause in weak.items() if name in still}
    for name in fixture.predictions if fixture.later_runs else ():
        # Only the runs together show whether a single value ever changes.
        is_single = fixture.predictions[name].size == 1 and name not in allowed
        if (name in weak or is_single) and tolerance_for(name).is_by_value:
            weak.pop(name, None)
            weak |= {w.output: w for w in _weak_over_runs(name, runs, tolerance_for)}
    for name, end in behind.items():
        is_compared = name in fixture.intermediates and looks_behind(tolerance_for(end.output))
        if end.output in weak and is_compared and not _weak_over_runs(name, runs, tolerance_for):
            del weak[end.output]
    return tuple(weak.values())


def _weak_over_runs(
    name: str, runs: Iterable[Run], tolerance_for: ToleranceFor
) -> tuple[WeakGolden, ...]:
    joined = np.concatenate([all_outputs(run)[name].reshape(-1) for run in runs])
    return weak_goldens({name: joined}, lambda _: tolerance_for(name).by_values())


def check_not_all_nan(weak: Iterable[WeakGolden], permission: str) -> None:
    """Raises a ModelError for an output that is all NaN. `permission` says how to allow that."""
    for cause in (cause for cause in weak if cause.weakness.kind is WeaknessKind.ALL_NAN):
        raise ModelError(
            f"every value of the output '{cause.output}' is NaN, so a broken model would match the "
            f"golden. Fix the model or its inputs. If NaN is intended, {permission}."
        )
