"""Gives a user's runtime a name that is safe to put in reports and known-failures files.

The name is what the user typed (`cmd:COMMAND` or `file.py:function`), with two changes:

- An absolute path becomes relative to the working directory, or else just the file's name.
- A secret, such as the value after `--token`, becomes `<hidden>`. A value that only might be a
  secret, such as that of any `NAME=value`, becomes a digest like `<3fa1>`, so that commands with
  different values keep different names.
"""

import hashlib
import os
import re
import shlex
from pathlib import Path

PREFIX = "cmd:"
_HIDDEN = "<hidden>"
_SPACE = re.compile(r"[ \t\r\n]")
_PLACEHOLDER = re.compile(r"<(hidden|[0-9a-f]{4})>")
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
# The value of these options may be a password, key, token or user name, or may be harmless.
_AMBIGUOUS_OPTION = re.compile(r"-[pktuPKT]|--(user|login)")
_HARMLESS_VALUE = re.compile(r"-.*|\d{1,4}|[^:]*\.[a-z]{1,4}")
# Replacing a shorter value in a command's messages would garble unrelated words and numbers.
_SHORTEST_SECRET, _SHORTEST_VARIABLE = 4, 8


def runtime_name(text: str) -> str:
    """Returns a `--runtime` value without its secrets and absolute paths, for use in reports."""
    lead, prefix, line = text.partition(PREFIX)
    if prefix:
        return lead + prefix + Redactor().line(line)
    file, _, attribute = text.rpartition(":")
    return f"{Redactor().path(file)}:{attribute}" if file.startswith("/") else text


def digest(text: str) -> str:
    """Returns a hash such as `<3fa1>`. It tells texts apart, but is too short to reveal `text`."""
    return f"<{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}>"


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


class Redactor:
    """Removes secrets and absolute paths from a command line, and lists them in `replacements`."""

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
            word = _ABSOLUTE_PATH.sub(lambda found: found[1] + self.path(found[2]), word)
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

    def path(self, text: str) -> str:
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
        mark = digest(self.word(value))  # The digest must not depend on a path or a secret.
        self._replaced(value.rpartition(":")[2].rstrip(";"), mark)  # As in `user:password`.
        return self._replaced(value, mark)

    def _replaced(self, private: str, public: str) -> str:
        if len(private) >= _SHORTEST_SECRET:
            self.replacements.setdefault(private, public)
        return public
