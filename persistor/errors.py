"""The errors that persistor raises on purpose. Each message gives place, fault and remedy."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class PersistorError(Exception):
    """A fault in what persistor was given. The commands print it without a traceback."""

    place: str
    """The line of the manifest that is at fault, where that is known."""


class UsageError(PersistorError):
    """A wrong call: the command exits with status 2."""


class ManifestError(UsageError):
    """A manifest that is invalid as text."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


class TensorFlowImportError(UsageError, ImportError):
    """TensorFlow cannot be imported. It stops the whole command, since every task would fail."""


class ModelError(PersistorError):
    """A model cannot be opened or run."""


class InputError(PersistorError, ValueError):
    """An input cannot be read, or does not fit the model."""


class FixtureError(PersistorError):
    """A fixture cannot be read or written."""


class MismatchError(PersistorError, AssertionError):
    """Values differ from a golden."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest spelling, led by a space; empty where nothing is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, cut off before they drown it."""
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
    """What to tell a user about any exception."""
    if isinstance(error, PersistorError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8":
        return (
            f"'{error.object[-200:]}' cannot be spelt in this locale's encoding, "
            f"{sys.getfilesystemencoding()}. Set PYTHONUTF8=1, or use a UTF-8 locale."
        )
    return f"{type(error).__name__}: {error}".strip(": ")
