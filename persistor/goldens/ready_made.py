"""The golden of a graph that comes with its inputs, and that needs none of a model's guards."""

import functools

from persistor.compare.weakness import weaknesses
from persistor.execution.intermediates import record_intermediates
from persistor.execution.pieces import Piece
from persistor.execution.session import GraphRunner, current_settings
from persistor.execution.side_by_side import run_side_by_side
from persistor.fixtures.fixture import Fixture
from persistor.goldens.provenance import Findings, Origin, make_provenance
from persistor.goldens.recording import Golden
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.tensorflow import GraphDef
from persistor.manifest.recipe import ReadyMade
from persistor.tensors import Arrays


def ready_made_golden(source: ReadyMade, origin: Origin, *, alone: bool) -> Golden:
    recipe, outputs = origin.recipe, source.outputs()
    together = {} if alone else _computed_together(source.companions())
    piece, predictions = together.get(source, (None, None))
    piece, repairs = piece or _piece(source), []
    graph, inputs = piece.graph, piece.inputs
    if predictions is None:
        with GraphRunner(graph, [*inputs, *outputs]) as runner:
            predictions, repairs = runner.run(inputs, outputs), runner.repairs
    globs = recipe.intermediates
    intermediates, left_out = (
        record_intermediates(graph, inputs, outputs, globs) if globs else ({}, {})
    )
    spellings = origin.output_names
    tolerances = {n: recipe.tolerance_for(n, spellings) for n in (*predictions, *intermediates)}
    found = weaknesses(recipe.held_to_be_strong(predictions, spellings), tolerances.__getitem__)
    findings = Findings(repairs=repairs, weaknesses=found, left_out=left_out)
    return Golden(
        Fixture(inputs, predictions, intermediates, graph_bytes(graph), None, tolerances),
        make_provenance(current_settings(), findings, origin),
    )


@functools.lru_cache(maxsize=2)
def _computed_together(
    sources: tuple[ReadyMade, ...],
) -> dict[ReadyMade, tuple[Piece, Arrays | None]]:
    pieces = {source: _piece(source) for source in sources}
    values = run_side_by_side(pieces)
    return {source: (piece, values.get(source)) for source, piece in pieces.items()}


def _piece(source: ReadyMade) -> Piece:
    return Piece(GraphDef.FromString(source.graph()), source.inputs(), source.outputs())
