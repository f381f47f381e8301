"""Every op's cases, gathered from the families."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from persistor.errors import UsageError, did_you_mean
from persistor.suite import families
from persistor.suite.definitions import Definition, unfold
from persistor.suite.op_case import OpCase


@functools.cache
def definitions() -> dict[str, list[tuple[str, Definition]]]:
    """For each op, its definition and then its extensions, each with its family's name."""
    found: dict[str, list[tuple[str, Definition]]] = {}
    for module in pkgutil.iter_modules(families.__path__):
        for definition in importlib.import_module(f"{families.__name__}.{module.name}").OPS:
            for op in definition.ops:
                found.setdefault(op, []).append((module.name, definition))
    return {op: sorted(found[op], key=lambda pair: pair[1].first is None) for op in sorted(found)}


def op_names() -> tuple[str, ...]:
    return tuple(definitions())


def family_of(op: str) -> str:
    return _definitions_of(op)[0][0]


def cases_of(op: str, with_repairs: bool = False) -> tuple[OpCase, ...]:
    """The cases that plain TensorFlow runs on a CPU; `with_repairs`, those that need one too."""
    cases = (case for _, definition in _definitions_of(op) for case in unfold(definition, op))
    return tuple(case for case in cases if with_repairs or not case.needs_repair)


def all_cases(with_repairs: bool = False) -> Iterator[OpCase]:
    for op in op_names():
        yield from cases_of(op, with_repairs)


def _definitions_of(op: str) -> list[tuple[str, Definition]]:
    if op not in definitions():
        raise UsageError(f"the suite has no op '{op}'.{did_you_mean(op, definitions())}")
    return definitions()[op]
