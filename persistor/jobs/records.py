"""The record of a golden that something is about to be held against."""

from pathlib import Path

from persistor.errors import FixtureError, listed
from persistor.files import shown
from persistor.fixtures.record import Record
from persistor.goldens.staleness import Assessment, Freshness


def record_of(assessment: Assessment, folder: Path) -> Record:
    """Raises a FixtureError that says why there is none."""
    if assessment.freshness is Freshness.MISSING:
        raise FixtureError(f"the golden is missing from {shown(folder)}. Run `persistor generate`.")
    if assessment.freshness is Freshness.FOREIGN:
        raise FixtureError(
            f"{shown(folder)} has no fixture.json of persistor's. Use `persistor replay` on it, or "
            "make it anew with `persistor generate --overwrite`."
        )
    if assessment.record is None:
        raise FixtureError(f"{listed(assessment.damage)}. Restore it, or run `persistor generate`.")
    return assessment.record
