"""From what a user types after `cmd:` to the words of a command."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from persistor.errors import UsageError

PREFIX = "cmd:"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"^\s*\w+=|&&|(?<!\S)(?:\d?[<>]+|\|+|&)|;(?!\S)")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    directory: Path | None = None
    """Where it runs. By default, where the process that starts it does."""


def parse_command(text: str, directory: Path | None = None) -> Command:
    """Splits `cmd:COMMAND` as a shell would. Raises a UsageError for one that cannot start."""
    line, directory = text.removeprefix(PREFIX), (directory or Path()).absolute()
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"runtime '{text}': {str(error).lower()}. Check its quotes.") from error
    if not words:
        raise UsageError(f"runtime '{text}' names no command. Write 'cmd:node importer.js'.")
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("-", line)):
        raise UsageError(
            f"runtime '{text}' has `{found[0].strip()}`, but no shell runs it. "
            f"Write it as: {PREFIX}sh -c {shlex.quote(line.strip())}"
        )
    program, *arguments = (
        str(Path.home() / word[2:]) if word.startswith("~/") else word for word in words
    )
    return Command((_located(program, directory, text), *arguments), directory)


def _located(program: str, directory: Path, text: str) -> str:
    is_path = os.sep in program or "/" in program
    if found := shutil.which(directory / program if is_path else program):
        return str(Path(found).absolute())
    if not (directory / program).is_file():
        fault = "does not exist" if is_path else "is not on the PATH. Install it, or give its path"
    elif os.access(directory / program, os.X_OK):
        fault = f"is not on the PATH. Write ./{program}"
    else:
        fault = "is not executable. Put its interpreter first, as in 'cmd:node importer.js'"
    raise UsageError(f"runtime '{text}': {program} {fault}.")
