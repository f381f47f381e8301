"""A command whose source is in the package, and which `--fetch` installs into the cache."""

import hashlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from persistor.atomic import locked
from persistor.downloads.cache import cache_folder
from persistor.errors import PersistorError, UsageError
from persistor.processes import Guard, ending, last_lines
from persistor.runtimes.command.words import Command

_MARK = ".installed"
_LINES_QUOTED = 15


@dataclass(frozen=True)
class Program:
    name: str
    folder: Path
    """Its sources, beside Python files that are not part of them."""
    dependencies: str
    """What installing downloads, for messages."""
    tools: Mapping[str, str]
    """The programs that it needs in order to run, each with the way to get it."""
    install_tools: Mapping[str, str]
    """Those that only `install` needs."""
    install: Sequence[str]
    """Run in a copy of the sources."""
    start: Callable[[Path], Sequence[str]]
    """The words that start it, given that copy."""

    @property
    def home(self) -> Path:
        """Its place in the cache. Other sources have another, so two versions never mix."""
        digest = hashlib.sha256()
        for name, content in self._sources().items():
            digest.update(f"{name.as_posix()} {len(content)} ".encode() + content)
        return cache_folder() / "runtimes" / f"{self.name}-{digest.hexdigest()[:12]}"

    def is_installed(self) -> bool:
        return (self.home / _MARK).is_file()

    def missing_tool(self) -> str | None:
        """What to tell a user who lacks a program that running or installing it would need."""
        needed = {**self.tools, **({} if self.is_installed() else self.install_tools)}
        for tool, remedy in needed.items():
            if shutil.which(tool) is None:
                return f"runtime '{self.name}' needs `{tool}`, which is not on the PATH. {remedy}"
        return None

    def require(self, *, fetch: bool = False) -> None:
        """Raises a UsageError unless it can start. Only `fetch` uses the network."""
        if fault := self.missing_tool():
            raise UsageError(fault)
        if self.is_installed():
            return
        if not fetch:
            raise UsageError(
                f"runtime '{self.name}' is not in the cache. "
                f"Pass --fetch once, to download {self.dependencies}."
            )
        self.home.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.home.parent, exclusive=True):
            if not self.is_installed():  # Another run may have done it while this one waited.
                self._install()

    def command(self) -> Command:
        return Command(tuple(self.start(self.home)))

    def _sources(self) -> dict[Path, bytes]:
        files = (file for file in sorted(self.folder.rglob("*")) if file.is_file())
        own = (file for file in files if file.suffix not in (".py", ".pyc"))
        return {file.relative_to(self.folder): file.read_bytes() for file in own}

    def _install(self) -> None:
        home = self.home
        print(f"persistor: installing {self.dependencies} into {home}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)  # What an interrupted install left.
        for name, content in self._sources().items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(content)
        tool, *arguments = self.install
        guard = Guard()
        with tempfile.NamedTemporaryFile() as log:
            try:
                status = subprocess.call(
                    [shutil.which(tool) or tool, *arguments],
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=guard.group,
                )
            finally:
                guard.release()
            output = "".join(f"\n  {line}" for line in last_lines(Path(log.name))[-_LINES_QUOTED:])
        if status:
            raise PersistorError(
                f"runtime '{self.name}' was not installed: `{shlex.join(self.install)}` failed "
                f"({ending(status)}). Check the network and {tool}'s settings, and pass --fetch "
                f"again.{output}"
            )
        (home / _MARK).touch()
