"""Parses a `cmd:COMMAND` runtime, and gives it a name that is safe to put in reports.

The name is the command line with two kinds of text taken out:

- An absolute path becomes relative to the working directory, or else just the file's name.
- A secret, such as the value after `--token`, becomes `<hidden>`. A value that only might be a
  secret, such as that of any `NAME=value`, becomes a digest like `<3fa1>`, so that commands with
  different values keep different names.
"""

import hashlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from persistor.errors import UsageError

PREFIX = "cmd:"
_HIDDEN = "<hidden>"
_SPACE = re.compile(r"[ \t\r\n]")
_PLACEHOLDER = re.compile(r"<(hidden|[0-9a-f]{4})>")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"^\s*\w+=|&&|(?<!\S)(?:\d?[<>]+|\|+|&)|;(?!\S)")
_SECRET_NAME = re.compile(
    r"(token|secrets?|passw(or)?d|passphrase|pwd|cred(ential)?s?|auth(orization)?|bearer|key"
    r"|licen[cs]e|cookie|(?<![a-z])(pass|pin|pw|sig))(?![a-z])"
)
_NAME_AND_VALUE = re.compile(r"""(?<![\w./-])([\w.-]+)["']?([=:])["']?(?=.)""")
_URL = re.compile(r"(.*?\w://)(?:([^/?#]*)@)?([^?#]*)(.*)", re.DOTALL)
_ABSOLUTE_PATH = re.compile(r"(^-[A-Z]|^|[:,;=<>|&(@'\"])(/(?!dev/)[^:,;<>|&)'\"]+)")
_RANDOM_TEXT = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[^\W_]{32,}|(?=([a-z]*\d+[a-z]+\d))[^\W_]{16,}",
    re.IGNORECASE,
)
# These often take a password, key, token or user, but as often something harmless.
_AMBIGUOUS_OPTION = re.compile(r"-[pktuPKT]|--(user|login)")
_HARMLESS_VALUE = re.compile(r"-.*|\d{1,4}|[^:]*\.[a-z]{1,4}")
# Replacing a shorter value in a command's messages would garble unrelated words and numbers.
_SHORTEST_SECRET, _SHORTEST_VARIABLE = 4, 8


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    directory: Path | None = None
    """The folder that it runs in. None means the working directory."""
    replacements: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Each secret or absolute path of the command line, and the text to show in its place."""

    def redact(self, text: str) -> str:
        """Removes the command line's secrets and absolute paths from what the command printed."""
        for private, public in self.replacements:
            text = text.replace(private, public)
        return text


def command_name(text: str) -> str:
    """Returns the safe name of a runtime. A name that is already safe is returned unchanged."""
    lead, prefix, line = text.partition(PREFIX)
    return lead + prefix + _Redactor().line(line) if prefix else text


def digest(text: str) -> str:
    """Returns a mark that tells values apart, and is too short to reveal one."""
    return f"<{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}>"


def parse_command(text: str, directory: Path | None = None) -> Command:
    """Splits `cmd:COMMAND` as a shell would. Raises UsageError if the command cannot start."""
    line, directory = text.removeprefix(PREFIX), (directory or Path()).absolute()
    redactor = _Redactor()
    safe_line = redactor.line(line)
    subject = f"runtime '{PREFIX}{safe_line}'"
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{subject}: {str(error).lower()}. Check its quotes.") from error
    if not words:
        raise UsageError(f"{subject} names no command. Write 'cmd:node importer.js'.")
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
    for path in (executable, str(directory / "-")):
        redactor.word(path)  # Tracebacks show the program's folder and the working directory.
    replacements = sorted(redactor.replacements.items(), key=lambda pair: -len(pair[0]))
    return Command((executable, *arguments), directory, tuple(replacements))


def _why_not_found(file: Path, is_path: bool) -> str:
    if not file.is_file():
        return "does not exist" if is_path else "is not on the PATH. Install it, or give its path"
    if os.access(file, os.X_OK):
        return f"is not on the PATH. Write ./{file.name}"
    return "is not executable. Put its interpreter first, as in 'cmd:node importer.js'"


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


class _Redactor:
    """Rewrites a command line, and collects in `replacements` what it took out."""

    def __init__(self) -> None:
        # The user's shell has already put the value of `$API_TOKEN` into the command line.
        self._variables = [
            value
            for name, value in os.environ.items()
            if _is_secret_name(name) and len(value) >= _SHORTEST_VARIABLE and value[0] != "/"
        ]
        self.replacements = dict.fromkeys(self._variables, _HIDDEN)

    def line(self, line: str) -> str:
        try:
            words = shlex.split(line)
        except ValueError:
            words = re.sub(r"""["'\\]""", "", line).split()
        safe = [self._argument(*pair) for pair in zip(["", *words], words, strict=False)]
        if safe == words:
            return line
        return " ".join(shlex.quote(w) if re.search(r"""^$|[\s"'\\]""", w) else w for w in safe)

    def word(self, word: str) -> str:
        for value in self._variables:
            word = word.replace(value, _HIDDEN)
        url = _URL.fullmatch(word)
        for found in _NAME_AND_VALUE.finditer(word, endpos=url.end(1) if url else len(word)):
            name, head, value = found[1], word[: found.end()], word[found.end() :]
            if _is_secret_name(name):
                return self.word(head) + self._hidden(value)
            if found[2] == "=" and not name.startswith("-"):
                return self.word(head) + self._digested(value)
        if _SPACE.search(word) and not re.match(r"(-[\w-]+=)?/", word):
            return self.line(word)
        if url and not url[1].endswith("file://"):
            user = f"{self._hidden(url[2])}@" if url[2] else ""
            query = re.sub(r"[^?#&]+", lambda part: self._parameter(part[0]), url[4])
            word = url[1] + user + url[3] + query
        else:
            word = _ABSOLUTE_PATH.sub(lambda found: found[1] + self._relative(found[2]), word)
        return _RANDOM_TEXT.sub(lambda found: self._replaced(found[0], digest(found[0])), word)

    def _argument(self, previous: str, word: str) -> str:
        is_label = re.fullmatch(r"-[\w.-]+|\W*[\w.-]+:|Bearer|Basic|token", previous)
        if is_label and (_is_secret_name(previous) or previous == "Basic") and word[:2] != "--":
            return self._hidden(word)
        if _AMBIGUOUS_OPTION.fullmatch(previous) and not _HARMLESS_VALUE.fullmatch(word):
            return self._digested(word)
        is_script = re.fullmatch(r"-[a-z]*c", previous) and _SPACE.search(word)
        return self.line(word) if is_script else self.word(word)

    def _parameter(self, parameter: str) -> str:
        name, equals, value = parameter.partition("=")
        if not equals:
            return self._digested(parameter)
        return f"{name}={self._hidden(value) if _is_secret_name(name) else self._digested(value)}"

    def _relative(self, text: str) -> str:
        path, here = Path(os.path.normpath(f"/{text.lstrip('/')}")), Path.cwd()
        is_below = path.is_relative_to(here) and here.parent != here
        folder = here if is_below else path.parent
        if folder.parent != folder:
            self.replacements[f"{folder}/"] = ""
        return self._replaced(text, str(path.relative_to(folder)))

    def _hidden(self, value: str) -> str:
        for part in re.split(r"""[\s"',;:&}]+""", value):  # The command may print just one part.
            self._replaced(part, _HIDDEN)
        return value if _PLACEHOLDER.fullmatch(value) else self._replaced(value, _HIDDEN)

    def _digested(self, value: str) -> str:
        if _PLACEHOLDER.fullmatch(value):
            return value
        mark = digest(self.word(value))  # So that it depends on no path and no known secret.
        self._replaced(value.rpartition(":")[2].rstrip(";"), mark)  # As in `user:password`.
        return self._replaced(value, mark)

    def _replaced(self, private: str, public: str) -> str:
        if len(private) >= _SHORTEST_SECRET:
            self.replacements.setdefault(private, public)
        return public
