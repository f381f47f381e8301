"""Gives a user's runtime a name that is safe to put in reports and known-failures files.

The name is what the user typed (`cmd:COMMAND` or `file.py:function`). An absolute path becomes
relative to the working directory, or else just the file's name.

No list can describe every secret, so a command's name keeps only the words that are known to be
safe: the program, files, option names and short plain words. Any other word becomes a digest like
`<3fa1>`, so that different commands keep different names. A value that is labelled as a secret, as
after `--token`, becomes `<hidden>`, so that the name stays the same when the secret is renewed.
"""

import hashlib
import os
import re
import shlex
from pathlib import Path

from persistor.urls import HIDDEN, is_secret_name, public_url, without_secret_variables

PREFIX = "cmd:"
_PLACEHOLDER = r"<(hidden|[0-9a-f]{4})>"
_OPTION = r"--?[A-Za-z]\w{0,2}|--[a-z][a-zA-Z_-]{0,30}\d{0,2}|--?|-classpath|-Xm[sx]\d+[kmgKMG]"
_SHELL_SYNTAX = r"[&|]+|\d?[<>]+(&\d|/dev/null)?|\$[A-Z_]+"
_FILE = (
    r"[\w./ -]+\.(py|[cm]?[jt]s|sh|jar|java|go|rb|pl|jl|lua|dll|exe|so|wasm|pb|onnx|tflite"
    r"|json|ya?ml|toml|xml|txt)|\.{1,2}/[\w./*-]*"
)
_CLASS = r"([a-z]+\.)*([A-Z][a-z]{2,}(V?\d)?){0,4}[A-Z][a-z]{2,}"
_ALWAYS_SAFE = rf"{_PLACEHOLDER}|{_OPTION}|{_SHELL_SYNTAX}|({_FILE})(:({_FILE}))*|[\w., ]{{0,4}}"
_SAFE_VALUE = re.compile(rf"{_ALWAYS_SAFE}|[a-z]{{5}}|(b?float|u?int)\d\d?|python[\d.]*")
_SAFE_ARGUMENT = re.compile(rf"{_SAFE_VALUE.pattern}|{_CLASS}|([a-z._-]{{1,12}}/)*[a-z._-]{{1,12}}")
_SAFE_PROGRAM = re.compile(r"[\w.+/ -]*")
_NAME_AND_VALUE = re.compile(r"(-{0,2}[A-Za-z_][\w.-]{0,40})(=|: ?)(?!//)(.+)", re.DOTALL)
_ABSOLUTE_PATH = re.compile(r"(^-[A-Za-z]+|^|[:,;=<>|&(\[{@'\"])(/(?!dev/|/)[^:,;<>|&)\]}'\"]+)")
SHORTEST_SECRET = 4  # Replacing a shorter value in messages would garble unrelated words.


def runtime_name(text: str) -> str:
    """Returns a `--runtime` value without its secrets and absolute paths, for use in reports."""
    lead, prefix, line = text.partition(PREFIX)
    if prefix:
        return lead + prefix + Redactor().line(line)
    file, _, attribute = text.rpartition(":")
    return f"{Redactor().path(file)}:{attribute}" if file.startswith("/") else text


def plainest_spelling(name: str) -> str:
    """Returns one text for two spellings of a runtime, as in `python3 ./x` and `python x`."""
    name = re.sub(r"(?<![\w.-])(?:(python)3|(node)js)(?![\w./-])", r"\1\2", " ".join(name.split()))
    return re.sub(r"(^|[\s:])\./", r"\1", name)


def digest(text: str) -> str:
    """Returns a hash such as `<3fa1>`. It tells texts apart, but is too short to reveal `text`."""
    return f"<{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}>"


class Redactor:
    """Removes secrets and absolute paths from a command line, and lists them in `replacements`."""

    def __init__(self) -> None:
        self.replacements: dict[str, str] = {}

    def line(self, line: str, first: re.Pattern[str] = _SAFE_PROGRAM) -> str:
        try:
            words = shlex.split(line)
        except ValueError:
            words = re.sub(r"""["'\\]""", "", line).split()
        safe = [self.word(word, first) for word in words[:1]]
        safe += map(self._argument, words, words[1:])
        if safe == words:
            return line
        return " ".join(shlex.quote(w) if re.search(r"""^$|[\s"'\\]""", w) else w for w in safe)

    def word(self, word: str, safe: re.Pattern[str] = _SAFE_PROGRAM) -> str:
        """Returns `word` with relative paths if `safe` then matches it, or else a placeholder."""
        if found := _NAME_AND_VALUE.fullmatch(word):
            name, sign, value = found.groups()
            if sign == "=" and re.fullmatch(rf"{_OPTION}|[A-Z][A-Z_]*\d?|(-D)?[a-z_.]+", name):
                return f"{name}={self._value(name, value)}"
            if is_secret_name(name):
                return self._replaced(value, HIDDEN)
        # The user's shell has already put the value of `$API_TOKEN` into the command line.
        text = without_secret_variables(word).replace("file:///", "/")
        text = _ABSOLUTE_PATH.sub(lambda found: found[1] + self.path(found[2]), text)
        if safe.fullmatch(text.removesuffix(";")):
            return text
        return self._replaced(word, digest(public_url(text) if "://" in text else text))

    def _argument(self, previous: str, word: str) -> str:
        if re.fullmatch(r"-[a-z]*c", previous) and re.search(r"\s", word):
            return self.line(word, _SAFE_ARGUMENT)  # It is a script, as in `sh -c '...'`.
        is_label = re.fullmatch(r"-(?!m$)[\w.-]+|\W*[\w.-]+:|Bearer|token", previous)
        if is_label and not word.startswith("--"):
            return self._value(previous, word)
        return self.word(word, _SAFE_ARGUMENT)

    def _value(self, label: str, value: str) -> str:
        if is_secret_name(label) and not re.fullmatch(_PLACEHOLDER, value):
            return self._replaced(value, HIDDEN)
        return self.word(value, _SAFE_VALUE)

    def path(self, text: str) -> str:
        path, here = Path(os.path.normpath(f"/{text.lstrip('/')}")), Path.cwd()
        is_below = path.is_relative_to(here) and here.parent != here
        folder = here if is_below else path.parent
        if folder.parent != folder:
            self.replacements[f"{folder}/"] = ""
        return str(path.relative_to(folder))

    def _replaced(self, private: str, public: str) -> str:
        # The command may print just one part, such as the password of `user:password` or `-pXYZ`.
        parts = re.split(r"""^-\w|[\s"',;:&}=@?/]+""", private)
        secrets = (part for part in parts if public == HIDDEN or not _SAFE_VALUE.fullmatch(part))
        for text in (private, *secrets):
            if len(text) >= SHORTEST_SECRET:
                self.replacements.setdefault(text, public)
        return public
