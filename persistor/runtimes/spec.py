"""Describes a runtime so that a worker can load it, and checks a user's command or function."""

import ast
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from persistor.errors import UsageError, describe, did_you_mean, listed
from persistor.files import check_exists, shown
from persistor.processes import Command
from persistor.runtimes.redaction import PREFIX, Redactor, plainest_spelling

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"^\s*\w+=|&&|(?<!\S)(?:\d?[<>]+|\|+|&)|;(?!\S)")


@dataclass(frozen=True)
class Claims:
    """What an importer's file says that the importer supports. None claims everything."""

    ops: frozenset[str] | None = None
    dtypes: frozenset[str] | None = None
    narrowed: Mapping[str, str] = field(default_factory=dict)
    """Maps each dtype that the importer lacks to the one that it uses, such as int64 to int32."""

    @property
    def are_limited(self) -> bool:
        return self.ops is not None or self.dtypes is not None

    def lacking(self, ops: Iterable[tuple[str, str]], ends: Iterable[str]) -> tuple[str, ...]:
        """Returns the op types and dtypes of a graph that are not claimed.

        `ops` has each op's type with the dtype that it computes on. `ends` has the dtypes of the
        graph's inputs and outputs. Those may also be narrowed, like the int64 result of ArgMax.
        """
        types, dtypes = set(), set(ends) - set(self.narrowed)
        for op, dtype in ops:
            types.add(op)
            dtypes.update({dtype} - {"", "resource", "variant"})
        return (
            *sorted(() if self.ops is None else types - self.ops),
            *sorted(() if self.dtypes is None else dtypes - self.dtypes),
        )


@dataclass(frozen=True)
class RuntimeSpec:
    """Tells a worker how to load a runtime. Creating a spec runs none of the runtime's code."""

    name: str
    """The runtime's name in reports. It contains no secret and no absolute path."""
    attribute: str = ""
    """The importer's function or class in `file`. For an entry point, its `module:name`."""
    file: Path | None = None
    command: Command | None = field(default=None, repr=False)
    is_target: bool = False
    claims: Claims = field(default_factory=Claims, hash=False)
    environment: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The names and values of variables that the importer needs. No report may show the values."""
    plain_name: str = ""
    """For an importer's file, the name that its command or function has without that file."""

    @property
    def is_built_in(self) -> bool:
        return not (self.attribute or self.command)


def meant_by(names: Collection[str], runtimes: Sequence[RuntimeSpec]) -> dict[str, str]:
    """Maps each of a file's runtime `names` to the one of `runtimes` that it spells differently.

    A runtime that the file also has under its exact name gets no other spelling.
    """
    running = {spec.name for spec in runtimes}
    unlisted = (spec for spec in runtimes if spec.name not in names)
    own = {plainest_spelling(spec.plain_name or spec.name): spec.name for spec in unlisted}
    spellings = {name: plainest_spelling(name) for name in names if name not in running}
    return {name: own[plain] for name, plain in spellings.items() if plain in own}


def parse_command(text: str, directory: Path | None = None) -> Command:
    """Splits `cmd:COMMAND` as a shell would. Raises UsageError if the command cannot start."""
    line, directory = text.removeprefix(PREFIX), (directory or Path()).absolute()
    redactor = Redactor()
    safe_line = redactor.line(line)
    subject = f"runtime '{PREFIX}{safe_line}'"
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{subject}: {str(error).lower()}. Check its quotes.") from error
    if not words:
        raise UsageError(f"{subject} names no command. Add one, as in 'cmd:node importer.js'.")
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("-", line)):
        raise UsageError(
            f"{subject} has `{found[0].strip()}`, but no shell runs it. "
            f"Write it as: {PREFIX}sh -c {shlex.quote(safe_line.strip())}"
        )
    program, *arguments = (
        str(Path.home() / word[2:]) if word.startswith("~/") else word for word in words
    )
    is_path = os.sep in program or "/" in program
    if not (executable := shutil.which(directory / program if is_path else program)):
        problem = _why_not_found(directory / program, is_path)
        raise UsageError(f"{subject}: {redactor.word(words[0])} {problem}.")
    executable = str(Path(executable).absolute())
    replacements = sorted(redactor.replacements.items(), key=lambda pair: -len(pair[0]))
    return Command((executable, *arguments), directory, tuple(replacements))


def _why_not_found(file: Path, is_path: bool) -> str:
    if not file.is_file():
        return "does not exist" if is_path else "is not on the PATH. Install it, or give its path"
    if os.access(file, os.X_OK):
        return f"is not on the PATH. Write ./{file.name}"
    return "is not executable. Put its interpreter first, as in 'cmd:node importer.js'"


def check_defines(file: Path, name: str) -> None:
    check_exists(file, UsageError)
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UsageError(f"{shown(file)}:{error.lineno or 1}: {error.msg}.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"{shown(file)} cannot be read: {describe(error)}") from error
    names = set(filter(None, map(_identifier, ast.walk(tree))))
    # A file that uses one of these three can define names that its source does not show.
    if name not in names and names.isdisjoint({"*", "globals", "__getattr__"}):
        top = filter(None, map(_identifier, tree.body))
        hint = did_you_mean(name, names) or f" Its functions and classes: {listed(top)}."
        raise UsageError(f"{shown(file)} defines no '{name}'.{hint}")


def _identifier(node: ast.AST) -> str | None:
    return next(filter(None, (getattr(node, key, None) for key in ("asname", "name", "id"))), None)
