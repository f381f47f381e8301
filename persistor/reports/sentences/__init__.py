"""Puts the causes in results into words.

Each module of this package words the causes of one part of persistor, with a function for each
type of cause:

    @words
    def _timed_out(cause: TimedOut) -> str: ...
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import TypeVar

from persistor.results import Cause

_CauseT = TypeVar("_CauseT", bound=Cause)


def sentence(cause: Cause) -> str:
    """Returns the text that reports show for a cause. The text may have several lines."""
    _import_modules()
    return _sentence(cause)


def words(function: Callable[[_CauseT], str]) -> Callable[[_CauseT], str]:
    """Registers a function as the wording for the type of its argument."""
    _sentence.register(function)
    return function


@functools.singledispatch
def _sentence(cause: Cause) -> str:
    raise NotImplementedError(f"{type(cause).__name__} has no function in {__name__}.")


@functools.cache
def _import_modules() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
