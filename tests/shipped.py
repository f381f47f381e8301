"""The commands that come with persistor, for the tests that run them."""

import os
from pathlib import Path

import pytest

from persistor.runtimes.registry import shipped_program


def installed(name):
    """Installs a shipped command once for all test runs, and links it into the tests' own cache."""
    program = shipped_program(name)
    link = program.home
    lasting = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "persistor-tests"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERSISTOR_CACHE", str(lasting))
        if reason := program.missing_tool():
            pytest.skip(reason)
        program.require(fetch=True)
        home = program.home
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(home)
    return name
