"""Runs a model, and checks that the outcome is fit to be a golden. This runs in a worker."""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.compare import ToleranceFor, compare_all, weak_goldens
from persistor.compare.tolerance import EXACT
from persistor.errors import ModelError, listed
from persistor.execution.intermediates import record_intermediates
from persistor.execution.session import GraphRunner, current_settings
from persistor.execution.subgraphs import Subgraph, run_side_by_side
from persistor.files import file_stamp
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import Provenance, current_environment
from persistor.fixtures.store import case_clashes
from persistor.goldens.causes import DependsOnNoInput, NamesDifferOnlyInCase, SeededRandomOutput
from persistor.goldens.diff import Golden
from persistor.goldens.opening import GraphAnalysis, make_inputs, open_watched, output_names
from persistor.goldens.sources import (
    OPENED,
    Sources,
    hash_labels,
    opened_labels,
    project_folder,
    runs_code,
)
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.graph import Graph
from persistor.graphdef.index_inputs import narrow_id_warnings
from persistor.graphdef.tensorflow import GraphDef
from persistor.inputs.preprocessing import resolve_steps
from persistor.manifest.spec import FixtureSpec, GeneratedGraph, ImageInput
from persistor.models.protocol import Computed, FrozenGraph, Model
from persistor.results import Cause
from persistor.tensors import STRING, Arrays

# A random flip often falls the same way twice, so a random output is run this many more times.
_MORE_TRIES, _MORE_TRIES_SECONDS = 20, 1.0


class RandomOutputError(ModelError):
    """An output has other values on every run."""


def record_spec(spec: FixtureSpec, sources: Sources, root: Path, *, alone: bool) -> Golden:
    """Runs the model of `spec`, and returns the golden with the data for its fixture.json.

    `root` is the folder of the goldens. Graphs of the op suite share a Session with related
    graphs, unless `alone` is set.
    """
    if isinstance(spec.model, GeneratedGraph):
        return _record_generated(spec, spec.model, sources, alone=alone)
    with open_watched(spec, sources) as opened:
        model, files = opened.model, opened.files
        with opened.watching():
            names = output_names(spec, model)
            outputs = list(names.values())
            model.open_inputs(outputs)  # This may trace the user's code, which may read files.
        inputs = make_inputs(spec, model, outputs)
        with opened.watching():
            made, read = _run(
                model,
                inputs,
                outputs,
                spec.intermediates,
                spec.tolerances(names),
                spec.allowed_weak(outputs, names),
                opened.analyse,
            )
        images = {
            tensor.name: resolve_steps(rule.preprocess, tensor).describe()
            for written, rule in (spec.inputs or {}).items()
            if isinstance(rule, ImageInput)
            and (tensor := model.find_input(written)).dtype != STRING
        }
    sources.check_unchanged()
    stamps = {path: file_stamp(path) for path in read} | files.files()
    # Code that searches the whole project also lists the goldens, which change with every run.
    is_own = root != project_folder(spec)
    folders, patterns = (
        [path for path in paths if not (is_own and path.is_relative_to(root))]
        for paths in (files.folders, files.patterns)
    )
    labels = opened_labels(stamps, folders, patterns, project_folder(spec), sources)
    if labels or runs_code(spec):
        sources = sources.with_group(OPENED, hash_labels(labels, project_folder(spec), root))
    provenance = replace(
        made.provenance,
        recipe=spec.describe(),
        sources=sources.digests,
        preprocessing=dict(sorted(images.items())),
        output_names={written: name for written, name in names.items() if written != name},
    )
    return replace(made, provenance=provenance, fingerprint=_fingerprinter(made.fixture))


def _fingerprinter(fixture: FixtureData) -> Callable[[str], tuple[str, Collection[str]]]:
    graph = functools.cache(lambda: Graph(GraphDef.FromString(fixture.graph or b"")))

    def fingerprint(name: str) -> tuple[str, Collection[str]]:
        found = fingerprint_tensors(graph(), [name], fixture.inputs)[name]
        return found.digest, found.inputs

    return fingerprint


def make_golden(
    model: Model,
    inputs: Arrays,
    outputs: Sequence[str],
    intermediates: Sequence[str],
    tolerance_for: ToleranceFor,
) -> Golden:
    """Runs an open `model` and returns a golden, which records no manifest entry or files."""
    return _run(model, inputs, outputs, intermediates, tolerance_for, (), GraphAnalysis.of)[0]


def _run(
    model: Model,
    inputs: Arrays,
    outputs: Sequence[str],
    intermediates: Sequence[str],
    tolerance_for: ToleranceFor,
    allowed_weak: Collection[str],
    analyse: Callable[[FrozenGraph], GraphAnalysis],
) -> tuple[Golden, Sequence[Path]]:
    """Returns the golden, and the files that the graph's own ops read."""
    analyse(model.freeze(inputs, outputs)).check_output_sizes(inputs, outputs)
    computed = model.run(inputs, outputs, intermediates)
    names = list({**computed.predictions, **computed.intermediates})
    frozen = model.freeze(inputs, outputs if model.runs_frozen_graph else names)
    analysis = analyse(frozen)
    facts, repairs = analysis.facts(inputs, outputs), computed.repairs
    if facts.is_random:
        computed = _check_repeatable(computed, frozen.graph, inputs, tolerance_for)
    # An outline is never stored, so it does not need to be verified.
    if not model.runs_frozen_graph and not facts.is_outline:
        values = {**computed.predictions, **computed.intermediates}
        repairs = (*repairs, *analysis.verify(inputs, values, tolerance_for))
    tolerances = {name: tolerance_for(name) for name in names}
    fixture = FixtureData(
        inputs, computed.predictions, computed.intermediates, frozen.data, None, tolerances
    )
    strong = [name for name in computed.predictions if name not in allowed_weak]
    constant = (name for name in strong if not facts.fingerprints[name].inputs)
    clashes = tuple(case_clashes(fixture))
    warnings = (
        *computed.warnings,
        *(DependsOnNoInput(name) for name in constant if tolerance_for(name).reads_values),
        *narrow_id_warnings(frozen.graph, inputs, strong),
        *([NamesDifferOnlyInCase(clashes)] if clashes else []),
    )
    provenance = Provenance(
        fingerprints={name: facts.fingerprints[name].digest for name in outputs},
        environment=current_environment(current_settings()),
        left_out=dict(computed.left_out),
    )
    weak = weak_goldens(computed.predictions, tolerance_for, allowed_weak)
    golden = Golden(
        fixture, provenance, warnings, weak, tuple(dict.fromkeys(repairs)), computed.notes
    )
    return golden, computed.files


def _check_repeatable(
    computed: Computed, graph: Graph, inputs: Arrays, tolerance_for: ToleranceFor
) -> Computed:
    """Runs `graph` repeatedly, and returns `computed` without its random intermediates.

    Raises RandomOutputError if an output is random. Seeded random ops only cause a warning.
    """
    names = list({**computed.predictions, **computed.intermediates})

    def differing(one: Arrays, other: Arrays) -> set[str]:
        results = compare_all(
            one, other, lambda n: EXACT if tolerance_for(n).reads_values else tolerance_for(n)
        )
        return {result.name for result in results if not result.passed}

    def random_ops(name: str) -> tuple[tuple[str, str], ...]:
        return tuple((node.name, node.op) for node in random_nodes(graph, [name], inputs))

    with GraphRunner(graph, [*inputs, *names]) as one, GraphRunner(graph, [*inputs, *names]) as two:
        first, later = one.run(inputs, names), one.run(inputs, names)
        seeded = differing(first, later)
        random = differing(first, two.run(inputs, names)) | differing(later, two.run(inputs, names))
        deadline = time.monotonic() + _MORE_TRIES_SECONDS
        for _ in range(_MORE_TRIES):
            if time.monotonic() < deadline:
                random |= differing(one.run(inputs, names), two.run(inputs, names))
    if name := next((name for name in computed.predictions if name in random), None):
        ops = listed((f"'{node}' ({op})" for node, op in random_ops(name)), 3)
        raise RandomOutputError(
            f"'{name}' differs from one run to the next, since it depends on the random op {ops}. "
            "If that is dropout, export the model in inference mode. Otherwise seed or remove the "
            "op, or set `compare: shape` on the manifest entry."
        )
    warnings = (SeededRandomOutput(n, random_ops(n)) for n in computed.predictions if n in seeded)
    left_out = {name: "random on every run" for name in computed.intermediates if name in random}
    return replace(
        computed,
        intermediates={n: v for n, v in computed.intermediates.items() if n not in left_out},
        left_out={**computed.left_out, **left_out},
        warnings=(*computed.warnings, *warnings),
    )


def _record_generated(
    spec: FixtureSpec, source: GeneratedGraph, sources: Sources, *, alone: bool
) -> Golden:
    """Computes the golden of a generated graph, without the checks that a user's model needs."""
    together = {} if alone else _computed_together(source.companions())
    subgraph, predictions = together.get(source) or (_subgraph(source), None)
    graph, inputs, outputs = subgraph.graph, subgraph.inputs, subgraph.outputs
    repairs: Sequence[Cause] = ()
    if predictions is None:
        with GraphRunner(graph, [*inputs, *outputs]) as runner:
            predictions, repairs = runner.run(inputs, outputs), runner.repairs
    globs = spec.intermediates
    intermediates, left_out = (
        record_intermediates(graph, inputs, outputs, globs) if globs else ({}, {})
    )
    tolerance_for = spec.tolerances({})
    tolerances = {name: tolerance_for(name) for name in (*predictions, *intermediates)}
    environment = current_environment(current_settings())
    fixture = FixtureData(inputs, predictions, intermediates, graph.to_bytes(), None, tolerances)
    return Golden(
        fixture,
        Provenance(spec.describe(), sources.digests, environment=environment, left_out=left_out),
        weaknesses=weak_goldens(predictions, tolerance_for, spec.allowed_weak(predictions, {})),
        repairs=tuple(repairs),
        fingerprint=_fingerprinter(fixture),
    )


@functools.lru_cache(maxsize=2)
def _computed_together(
    sources: tuple[GeneratedGraph, ...],
) -> dict[GeneratedGraph, tuple[Subgraph, Arrays | None]]:
    subgraphs = {source: _subgraph(source) for source in sources}
    values = run_side_by_side(subgraphs)
    return {source: (subgraph, values.get(source)) for source, subgraph in subgraphs.items()}


def _subgraph(source: GeneratedGraph) -> Subgraph:
    return Subgraph(Graph(GraphDef.FromString(source.graph())), source.inputs(), source.outputs())
