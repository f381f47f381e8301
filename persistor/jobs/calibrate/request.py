"""What `calibrate` asks of a worker."""

from dataclasses import dataclass

from persistor.fixtures.store import Store
from persistor.goldens.digests import Sources
from persistor.manifest.spec import FixtureSpec
from persistor.results import Result

FACTS_FILE = "calibration.json"
"""Beside a baseline: for each listed output, its tensor and whether it comes from floats."""


@dataclass(frozen=True)
class BaselineRequest:
    """Stores the values under the default settings in `scratch`."""

    recipe: FixtureSpec
    sources: Sources
    scratch: Store

    def perform(self) -> Result:
        from persistor.jobs.calibrate.worker import baseline

        return baseline(self)


@dataclass(frozen=True)
class TrialRequest:
    """Holds the values under the worker's settings against those in `scratch`."""

    recipe: FixtureSpec
    sources: Sources
    scratch: Store

    def perform(self) -> Result:
        from persistor.jobs.calibrate.worker import trial

        return trial(self)
