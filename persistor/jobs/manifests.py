from pathlib import Path

from persistor.errors import ManifestError, UsageError
from persistor.files import shown
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.loading import FailedEntry, Manifest, read_manifest
from persistor.manifest.spec import FixtureSpec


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
