"""`persistor coverage`: what a folder of fixtures holds and lacks. It runs in this process."""

from collections.abc import Mapping
from pathlib import Path

from persistor.downloads.cache import find_model
from persistor.errors import PersistorError, describe, listed
from persistor.execution.subgraphs import Subgraph
from persistor.files import shown
from persistor.graphdef.nodes import PLUMBING
from persistor.jobs.model_graphs import graph_of_model
from persistor.models.replayable import load_replayable
from persistor.results import Result, ResultKey
from persistor.suite.catalogue import known_ops, op_names
from persistor.suite.coverage import Coverage, Traits, op_coverage
from persistor.suite.usage import Tally


def coverage(
    fixtures: Mapping[str, Path], like: Path | None, *, fetch: bool, trust: bool
) -> Coverage:
    wanted, warnings = _like(like, trust) if like else (_catalogue(op_names()), ())
    held, unread = Tally(exact_values=like is not None), {}
    for name, folder in fixtures.items():
        stored = find_model(ResultKey(name), folder, fetch)
        if isinstance(stored, Result):
            unread[name] = stored.message
            continue
        try:
            found = load_replayable(stored, trust=trust, intermediates=False)
            piece = Subgraph(found.graph, found.fixture.inputs, list(found.fixture.predictions))
            held.add_piece(piece, run=True)
        except (PersistorError, OSError) as error:
            unread[name] = describe(error)
    return Coverage(
        shown(like) if like else "the catalogue",
        len(fixtures) - len(unread),
        {op: op_coverage(held.ops.get(op, Traits()), wanted[op]) for op in sorted(wanted)},
        tuple(sorted(held.ops.keys() - wanted.keys() - PLUMBING)),
        unread,
        warnings,
    )


def _catalogue(ops: tuple[str, ...] | list[str]) -> dict[str, Traits]:
    tally = Tally(exact_values=False)
    tally.add_catalogue(ops)
    return dict(tally.ops)


def _like(model: Path, trust: bool) -> tuple[dict[str, Traits], tuple[str, ...]]:
    """The model's own dtypes and attributes, with the catalogue's edge kinds for its ops."""
    tally = Tally(exact_values=True)
    tally.add_piece(graph_of_model(model, trust=trust), run=False)
    wanted = {op: traits for op, traits in tally.ops.items() if op not in PLUMBING}
    known, others = known_ops(wanted)
    catalogued = _catalogue(known)
    for op, traits in wanted.items():
        traits.edges = catalogued[op].edges if op in catalogued else set()
    warning = f"the catalogue has no edge kinds for {listed(others, 30)}."
    return wanted, (warning,) if others else ()
