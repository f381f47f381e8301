"""`persistor list`: reports whether each entry's golden is missing, stale or up to date."""

from collections.abc import Iterator

from persistor.errors import PersistorError
from persistor.fixtures.store import Store
from persistor.goldens.causes import Freshness, State
from persistor.goldens.freshness import assess, could_not_start
from persistor.goldens.sources import SourceFinder
from persistor.manifest.loading import FailedEntry, Manifest
from persistor.manifest.spec import FixtureSpec
from persistor.results import Result, ResultKey, Status

_STATUSES = {
    Freshness.MISSING: Status.CREATED,
    Freshness.FOREIGN: Status.ERROR,
    Freshness.CURRENT: Status.UNCHANGED,
}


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
