"""Lists a manifest's fixtures. `persistor list` also says whether each golden is up to date."""

from collections.abc import Iterator
from pathlib import Path

from persistor.errors import ManifestError, PersistorError, UsageError
from persistor.files import shown
from persistor.fixtures.store import Store
from persistor.goldens.causes import Freshness, State
from persistor.goldens.freshness import assess, could_not_start
from persistor.goldens.sources import SourceFinder
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.loading import FailedEntry, Manifest, read_manifest
from persistor.manifest.spec import FixtureSpec
from persistor.results import Result, ResultKey, Status

_STATUSES = {
    Freshness.MISSING: Status.CREATED,
    Freshness.FOREIGN: Status.ERROR,
    Freshness.CURRENT: Status.UNCHANGED,
}


def load_specs(path: Path) -> Manifest:
    """Like `read_manifest`, but each suite is replaced by a spec for each of its cases."""
    members: list[FixtureSpec | FailedEntry] = []
    for member in read_manifest(path).members:
        if not isinstance(member, SuiteEntry):
            members.append(member)
            continue
        from persistor.suite.catalogue import suite_specs  # The catalogue is slow to import.

        try:
            members += suite_specs(member)
        except UsageError as error:
            raise ManifestError(f"{shown(path)}:{member.line}: {member.name}: {error}") from error
    return Manifest(members)


def list_entries(manifest: Manifest, store: Store, fetch: bool) -> Iterator[Result]:
    finder = SourceFinder(fetch)
    for spec in manifest.members:
        key = ResultKey(spec.name)
        if isinstance(spec, FailedEntry):
            yield key.error(spec.error, spec.place)
            continue
        assert isinstance(spec, FixtureSpec), "`load_specs` has expanded the suites."
        try:
            found = assess(spec, finder.find(spec), store)
        except (PersistorError, OSError) as error:
            yield could_not_start(spec, error)
        else:
            status = _STATUSES.get(found.freshness, Status.UPDATED)
            yield key.result(status, State(found.freshness, found.changes))
