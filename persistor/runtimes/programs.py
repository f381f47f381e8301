"""Installs the commands that come with persistor into the cache. Their sources are in shipped/."""

import contextlib
import hashlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from persistor.atomic import locked
from persistor.downloads.cache import cache_folder
from persistor.errors import PersistorError, UsageError
from persistor.processes import Command, ErrorTail, Guard, ending

_INSTALLED_MARK = ".installed"


@dataclass(frozen=True)
class Program:
    """A command that must be built, or needs packages, before it can run."""

    name: str
    dependencies: str
    """A description of what the installation downloads, for messages."""
    tools: Mapping[str, str]
    """Maps each tool that the program needs to run, such as `node`, to advice on installing it."""
    install_tools: Mapping[str, str]
    """Maps each tool needed only to install the program, such as `npm`, to advice on getting it."""
    install: Sequence[str]
    """The command line that installs the program. It runs in the program's folder in the cache."""
    start: Callable[[Path], Sequence[str]]
    """A function from the program's folder in the cache to the command line that starts it."""

    @property
    def folder(self) -> Path:
        """The folder with the program's source files, inside the persistor package."""
        return Path(__file__).parent / "shipped" / self.name

    @property
    def home(self) -> Path:
        """The program's folder in the cache. Its name has a hash of the program's source files."""
        digest = hashlib.sha256()
        for name, content in self._sources().items():
            digest.update(f"{name.as_posix()} {len(content)} ".encode() + content)
        return cache_folder() / "runtimes" / f"{self.name}-{digest.hexdigest()[:12]}"

    def is_installed(self) -> bool:
        return (self.home / _INSTALLED_MARK).is_file()

    def missing_tool(self) -> str | None:
        """Returns an error message if the program needs a tool that is not on the PATH."""
        needed = {**self.tools, **({} if self.is_installed() else self.install_tools)}
        for tool, remedy in needed.items():
            if shutil.which(tool) is None:
                return f"runtime '{self.name}' needs `{tool}`, which is not on the PATH. {remedy}"
        return None

    def require(self, *, fetch: bool = False) -> None:
        """Raises UsageError if the program cannot start. With `fetch`, installs it if needed."""
        if message := self.missing_tool():
            raise UsageError(message)
        if self.is_installed():
            return
        if not fetch:
            raise UsageError(
                f"runtime '{self.name}' is not in the cache. "
                f"Pass --fetch once, to download {self.dependencies}."
            )
        self.home.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.home.parent, exclusive=True):
            if not self.is_installed():  # Another run may have installed it while this one waited.
                self._install()

    def command(self) -> Command:
        return Command(tuple(self.start(self.home)))

    def _sources(self) -> dict[Path, bytes]:
        files = (file for file in sorted(self.folder.rglob("*")) if file.is_file())
        return {file.relative_to(self.folder): file.read_bytes() for file in files}

    def _install(self) -> None:
        home = self.home
        print(f"persistor: installing {self.dependencies} into {home}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)  # An interrupted installation may have left it.
        for name, content in self._sources().items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(content)
        tool, *arguments = self.install
        with contextlib.closing(ErrorTail(self.command())) as errors:
            guard = Guard()
            try:
                status = subprocess.call(
                    [shutil.which(tool) or tool, *arguments],
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    stdout=errors.pipe,  # Maven prints its errors to standard output.
                    stderr=errors.pipe,
                    process_group=guard.group,
                )
            finally:
                guard.release()
            output = errors.take()
        if status:
            raise PersistorError(
                f"runtime '{self.name}' was not installed: `{shlex.join(self.install)}` failed "
                f"({ending(status)}). Check the network and {tool}'s settings, and pass --fetch "
                f"again.{output}"
            )
        (home / _INSTALLED_MARK).touch()
