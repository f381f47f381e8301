"""`persistor suite`: picks the cases of the op catalogue that were asked for."""

import fnmatch
from collections.abc import Iterator
from pathlib import Path

from persistor.errors import UsageError, listed
from persistor.files import shown
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.spec import FixtureSpec
from persistor.suite.catalogue import case_spec, known_ops, selected_cases
from persistor.suite.labels import Label


def narrowed(
    selection: SuiteEntry, like: Path | None, *, trust: bool
) -> tuple[SuiteEntry, list[str]]:
    """The selection within the ops of the model `like`, and warnings."""
    if like is None:
        return selection, []
    from persistor.graphdef.nodes import op_types
    from persistor.jobs.model_graphs import graph_of_model  # These two load TensorFlow.

    piece = graph_of_model(like, trust=trust)
    known, others = known_ops(op_types(piece.graph, piece.outputs, piece.inputs))
    cases = [case for case in selected_cases(selection) if case.op in known]
    if not cases:
        raise UsageError(f"the suite has no such case for any op of {shown(like)}.")
    lacking = [op for op in others if any(fnmatch.fnmatchcase(op, p) for p in selection.patterns)]
    warnings = [f"the suite has no cases for {listed(lacking, 30)}."] if lacking else []
    return SuiteEntry(tuple(case.path for case in cases)), warnings


def labels(selection: SuiteEntry) -> list[Label]:
    return [
        Label(case.op, case.name, case.dtype, frozenset(edge.label for edge in case.edges))
        for case in selected_cases(selection)
    ]


def recipes_of(selection: SuiteEntry) -> tuple[list[str], Iterator[FixtureSpec]]:
    """The names, and the recipes as they are needed, so that the workers can start at once."""
    cases = selected_cases(selection)
    recipes = (case_spec(case, selection) for case in cases)
    return [case.path for case in cases], recipes
