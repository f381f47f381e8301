"""The errors that persistor raises on purpose.

Each message says where the problem is, what it is, and how to fix it.
"""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class PersistorError(Exception):
    """A problem with what persistor was given. The commands print it without a traceback."""

    place: str
    """The line of the manifest that caused the error, if known."""


class UsageError(PersistorError):
    """The command was called wrongly, and exits with status 2."""


class ManifestError(UsageError):
    """The manifest is not valid YAML, or breaks the rules for entries."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


class TensorFlowImportError(UsageError, ImportError):
    """TensorFlow cannot be imported. This error stops the command, since every task would fail."""


class ModelError(PersistorError):
    """A model cannot be opened or run."""


class InputError(PersistorError, ValueError):
    """An input cannot be read, or does not fit the model."""


class FixtureError(PersistorError):
    """A fixture cannot be read or written."""


class MismatchError(PersistorError, AssertionError):
    """Values differ from a golden."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known word most like `word`, or "" if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def listed(names: Iterable[str], most: int = 8) -> str:
    """Joins the first `most` names with commas and counts the rest, as in `a, b and 3 more`."""
    everything = list(names)
    shown = ", ".join(everything[:most]) or "none"
    return shown if len(everything) <= most else f"{shown} and {len(everything) - most} more"


def missing_extra(module: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{module} is not installed. It comes with the '{extra}' extra: "
        f'run `pip install ".[{extra}]"` in a clone of persistor.'
    )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def describe(error: BaseException) -> str:
    """Returns the message to show to a user for any exception."""
    if isinstance(error, PersistorError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8":
        return (
            f"'{error.object[-200:]}' cannot be written in this locale's encoding, "
            f"{sys.getfilesystemencoding()}. Set PYTHONUTF8=1, or use a UTF-8 locale."
        )
    return f"{type(error).__name__}: {error}".strip(": ")
