"""The golden of a graph that comes with its inputs, and that needs none of a model's guards."""

from persistor.compare.weakness import weaknesses
from persistor.execution.intermediates import record_intermediates
from persistor.execution.session import GraphRunner, current_settings
from persistor.fixtures.fixture import Fixture
from persistor.goldens.provenance import Findings, Origin, make_provenance
from persistor.goldens.recording import Golden
from persistor.graphdef.tensorflow import GraphDef
from persistor.manifest.recipe import ReadyMade


def ready_made_golden(source: ReadyMade, origin: Origin) -> Golden:
    recipe, data, inputs = origin.recipe, source.graph(), source.inputs()
    graph, outputs = GraphDef.FromString(data), list(recipe.outputs or ())
    with GraphRunner(graph, [*inputs, *outputs]) as runner:
        predictions = runner.run(inputs, outputs)
    globs = recipe.intermediates
    intermediates, left_out = (
        record_intermediates(graph, inputs, outputs, globs) if globs else ({}, {})
    )
    spellings = origin.output_names
    tolerances = {n: recipe.tolerance_for(n, spellings) for n in (*predictions, *intermediates)}
    found = weaknesses(recipe.held_to_be_strong(predictions, spellings), tolerances.__getitem__)
    findings = Findings(repairs=runner.repairs, weaknesses=found, left_out=left_out)
    return Golden(
        Fixture(inputs, predictions, intermediates, data, None, tolerances),
        make_provenance(current_settings(), findings, origin),
    )
