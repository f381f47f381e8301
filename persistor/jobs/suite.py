"""`persistor suite`: picks the cases of the op catalogue that were asked for."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from persistor.errors import UsageError, listed
from persistor.files import shown
from persistor.manifest.recipe import Recipe, SuiteSelection
from persistor.suite.recipes import known_ops, selected_cases, suite_recipes


def choose(
    patterns: Sequence[str], dtypes: Sequence[str] | None, like: Path | None, *, trust: bool
) -> tuple[SuiteSelection, list[str]]:
    """The selection, and warnings. With `like`, the patterns narrow down the model's ops."""
    selection = SuiteSelection(tuple(patterns) or ("*",), tuple(dtypes) if dtypes else None)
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
    return SuiteSelection(tuple(case.path for case in cases)), warnings


def recipes_of(selection: SuiteSelection) -> list[Recipe]:
    return suite_recipes(Recipe("", selection, manifest=None), selection)
