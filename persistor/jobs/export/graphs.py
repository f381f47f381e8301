"""Exports one fixture with a TensorFlow graph, in a worker."""

from dataclasses import replace

from persistor.compare import failure_text
from persistor.errors import ModelError
from persistor.execution.subgraphs import on_tensorflow
from persistor.exports import dl4j, graph
from persistor.fixtures.fixture import Fixture, compare_parts, tolerance_of
from persistor.fixtures.java import java_warnings
from persistor.fixtures.record import Provenance, read_record
from persistor.fixtures.stored import refuse_damage
from persistor.graphdef.nodes import nodes_by_name
from persistor.graphdef.serialising import graph_bytes
from persistor.jobs.export.request import GraphRequest
from persistor.jobs.options import JobOptions
from persistor.models.replayable import Replayable, load_replayable
from persistor.results import Result, Status
from persistor.runtimes.preparing import lifted, prepare, with_unknown_dimensions


def export_with_graph(request: GraphRequest) -> Result:
    options, is_prepared = request.options, request.is_prepared
    # A stored graph that is only copied needs no trust.
    trust = options.trust or not (is_prepared or request.stored.download)
    stored = load_replayable(request.stored, trust=trust, intermediates=not is_prepared)
    refuse_damage("the fixture", stored.damage)
    result = Result(request.name, Status.CREATED, warnings=stored.warnings)
    if is_prepared:
        fixture, result = _prepared(stored, options, result)
    else:
        fixture = replace(stored.fixture, graph=stored.fixture.graph or graph_bytes(stored.graph))
    if request.layout == "graph":
        files, layout = _graph_files(fixture, stored), graph.LAYOUT
    else:
        record = None if is_prepared else read_record(request.stored.folder)
        provenance = record.provenance if record else Provenance(repairs=result.repairs)
        files, layout = dl4j.dl4j_files(fixture, provenance), dl4j.LAYOUT
        result = replace(result, warnings=(*result.warnings, *java_warnings(fixture)))
    return replace(result, status=request.destination.put_folder(files, layout))


def _prepared(stored: Replayable, options: JobOptions, result: Result) -> tuple[Fixture, Result]:
    """The fixture as a runtime gets it, and a warning unless TensorFlow passes that."""
    source = stored.fixture
    piece = prepare(stored.graph, source.inputs, list(source.predictions))
    piece = lifted(piece) if options.lift else piece
    piece = with_unknown_dimensions(piece, stored.graph) if options.dynamic else piece
    names = piece.by_stored_name({name: name for name in piece.outputs})
    fixture = Fixture(
        piece.inputs,
        {names[name]: values for name, values in source.predictions.items()},
        graph=graph_bytes(piece.graph),
        tolerances={
            own: tolerance_of(source, name, options.tolerance).respelt(names)
            for name, own in names.items()
        },
    )
    try:
        actual = stored.allowances.as_stored(fixture.predictions, on_tensorflow(piece))
        fault = failure_text(compare_parts(fixture, [(fixture.predictions, actual)]))
    except ModelError as error:
        fault = str(error)
    doubts = [f"TensorFlow itself does not pass this test. {fault}"] if fault else []
    return fixture, replace(result, repairs=piece.repairs, warnings=(*result.warnings, *doubts))


def _graph_files(fixture: Fixture, stored: Replayable) -> dict[str, bytes]:
    nodes = nodes_by_name(stored.graph)
    were_constants = [
        name for name in fixture.inputs if name in nodes and nodes[name].op == "Const"
    ]
    assert fixture.graph is not None
    return graph.graph_files(
        fixture.graph, fixture.inputs, fixture.predictions, fixture.tolerances, were_constants
    )
