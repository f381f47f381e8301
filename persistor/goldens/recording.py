"""Runs a model, and checks that the outcome is fit to be a golden.

`record_spec` does so for a manifest entry, in a worker. `record_model` does so for a path or an
object, in the caller's own process.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from persistor.compare import Tolerance, ToleranceFor, compare_all
from persistor.compare.tolerance import EXACT
from persistor.errors import InputError, ModelError, UsageError, listed
from persistor.execution.intermediates import record_intermediates
from persistor.execution.session import GraphRunner, current_settings
from persistor.execution.subgraphs import Subgraph, run_side_by_side
from persistor.files import file_stamp
from persistor.fixtures.fixture import FixtureData, Run, all_outputs
from persistor.fixtures.record import Provenance, current_environment
from persistor.fixtures.store import case_clashes
from persistor.goldens.behind import with_behind
from persistor.goldens.causes import DependsOnNoInput, NamesDifferOnlyInCase, SeededRandomOutput
from persistor.goldens.diff import Golden
from persistor.goldens.feeds import (
    Feeds,
    completed,
    default_feeds,
    feeds_from_arrays,
    feeds_of,
    find_state,
)
from persistor.goldens.opening import GraphAnalysis, open_watched, output_names, own_outputs
from persistor.goldens.runs import Player, record_runs
from persistor.goldens.sources import (
    OPENED,
    Sources,
    hash_labels,
    opened_labels,
    project_folder,
    runs_code,
)
from persistor.goldens.weakness import check_not_all_nan, weak_outputs
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.graph import Graph
from persistor.graphdef.index_inputs import narrow_id_warnings
from persistor.graphdef.state import initial_state
from persistor.graphdef.tensorflow import GraphDef, is_variable_update, tf
from persistor.inputs.fitting import fit
from persistor.inputs.preprocessing import resolve_steps
from persistor.manifest.spec import FixtureSpec, GeneratedGraph, ImageInput
from persistor.models.library_settings import library_variables
from persistor.models.opening import open_model
from persistor.models.protocol import Computed, FrozenGraph, Model, OpenOptions
from persistor.results import Cause
from persistor.tensors import MAX_RUNS, STRING, Arrays, plain_name

# A random flip often falls the same way twice, so a random output is run this many more times.
_MORE_TRIES, _MORE_TRIES_SECONDS = 20, 1.0

# These variables need no warning: fixture.json records oneDNN, and the others only choose a Keras.
_NOTED_VARIABLES = {"TF_ENABLE_ONEDNN_OPTS", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"}


class RandomOutputError(ModelError):
    """An output has other values on every run."""


@dataclass(frozen=True)
class Contents:
    """What a golden stores besides its inputs, and how that is compared."""

    outputs: Sequence[str]
    tolerance_for: ToleranceFor
    intermediates: Sequence[str] = ()
    """Globs of the inner tensors to store."""
    allowed_weak: Collection[str] = ()
    is_plain: bool = False
    """If True, nothing behind the outputs is stored, and an output may be all NaN."""


def record_spec(
    spec: FixtureSpec, sources: Sources, root: Path, earlier: Provenance | None, *, alone: bool
) -> Golden:
    """Runs the model of `spec`, and returns the golden with the data for its fixture.json.

    `root` is the folder of the goldens. `earlier` is from a stored golden that is not stale. Graphs
    of the op suite share a Session with related graphs, unless `alone` is set.
    """
    if isinstance(spec.model, GeneratedGraph):
        return _record_generated(spec, spec.model, sources, alone=alone)
    with open_watched(spec, sources) as opened:
        model, files = opened.model, opened.files
        with opened.watching():
            names = output_names(spec, model)
            model.open_inputs(list(names.values()))  # This may trace the user's code.
        feeds = feeds_of(spec, model, list(names.values()))
        with opened.watching():
            made, read = _record(model, feeds, _contents(spec, names), opened.analyse, earlier)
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


def record_entry(spec: FixtureSpec, model: Model, earlier: Provenance | None = None) -> Golden:
    """Like `record_spec`, for an open model. The golden does not list the entry's files."""
    names = output_names(spec, model)
    feeds = feeds_of(spec, model, list(names.values()))
    return record(model, feeds, _contents(spec, names), earlier)


def record(
    model: Model, feeds: Feeds, contents: Contents, earlier: Provenance | None = None
) -> Golden:
    return _record(model, feeds, contents, functools.cache(GraphAnalysis.of), earlier)[0]


def _contents(spec: FixtureSpec, names: Mapping[str, str]) -> Contents:
    outputs = list(names.values())
    allowed = spec.allowed_weak(outputs, names)
    return Contents(outputs, spec.tolerances(names), spec.intermediates, allowed)


def _record(
    model: Model,
    feeds: Feeds,
    contents: Contents,
    analyse: Callable[[FrozenGraph], GraphAnalysis],
    earlier: Provenance | None,
) -> tuple[Golden, Sequence[Path]]:
    """Returns the golden, and the files that the graph's own ops read."""
    outputs, fed = contents.outputs, feeds.first
    compared = {name: own for name in outputs if (own := contents.tolerance_for(name)).reads_values}
    saturating = () if contents.is_plain else list(compared)
    player = Player(model, feeds, outputs, contents.intermediates, saturating)
    analysis = analyse(model.freeze(fed, player.fetched))
    analysis.check_output_sizes(fed, outputs)
    runs, ranges = record_runs(player, analysis.graph, compared, earlier)
    computed, behind = player.first, player.behind
    tolerance_for = with_behind(contents.tolerance_for, behind)
    # Only here do the layers that Keras gives as intermediates get names in the frozen graph.
    layers = () if model.runs_frozen_graph else computed.intermediates
    frozen = model.freeze(fed, list(dict.fromkeys([*player.fetched, *layers])))
    analysis, state = analyse(frozen), {**feeds.state, **frozen.state}
    facts = analysis.facts(fed, [*outputs, *frozen.state.values()])
    if facts.is_random:
        computed = _check_repeatable(player, frozen.graph, runs[0].inputs, contents.tolerance_for)
        behind = {
            n: b for n, b in behind.items() if player.sources[n].tensor not in computed.left_out
        }
    kept = {*computed.intermediates, *behind}
    first, *later = (
        replace(run, intermediates={n: v for n, v in run.intermediates.items() if n in kept})
        for run in runs
    )
    repairs = computed.repairs
    # An outline is never stored, so it does not need to be verified.
    if not model.runs_frozen_graph and not facts.is_outline:
        names = list({**computed.predictions, **computed.intermediates})
        repairs = (*repairs, *analysis.verify([first, *later], names, tolerance_for))
    tolerances = {name: tolerance_for(name) for name in all_outputs(first)}
    fixture = FixtureData(
        **vars(first), graph=frozen.data, tolerances=tolerances, later_runs=later, state=state
    )
    weak = weak_outputs(fixture, behind, tolerance_for, contents.allowed_weak)
    if not contents.is_plain:
        check_not_all_nan(weak, "list the output under `allow_weak`")
    strong = [name for name in outputs if name not in contents.allowed_weak]
    is_fed_by_state = any(facts.fingerprints[name].inputs for name in frozen.state.values())
    constant = (n for n in strong if not (facts.fingerprints[n].inputs or is_fed_by_state))
    clashes = tuple(case_clashes(fixture))
    warnings = (
        *computed.warnings,
        *(DependsOnNoInput(name) for name in constant if name in compared),
        *narrow_id_warnings(frozen.graph, [run.inputs for run in runs], strong),
        *([NamesDifferOnlyInCase(clashes)] if clashes else []),
    )
    order = [tensor.name for tensor in model.open_inputs(outputs) if tensor.name in fed]
    provenance = Provenance(
        fingerprints={name: found.digest for name, found in facts.fingerprints.items()},
        environment=current_environment(current_settings()),
        left_out=dict(computed.left_out),
        behind=behind,
        input_order=tuple(order) if len(order) == len(fed) > 1 else (),
        ranges=ranges,
        ops=frozen.graph.op_types(outputs, fed),
    )
    fixture, repairs = replace(fixture, behind=provenance.logits), tuple(dict.fromkeys(repairs))
    return Golden(fixture, provenance, warnings, weak, repairs, computed.notes), computed.files


def _check_repeatable(
    player: Player, graph: Graph, first_inputs: Arrays, tolerance_for: ToleranceFor
) -> Computed:
    """Runs `graph` repeatedly, and returns `player.first` without its random intermediates.

    Raises RandomOutputError if an output is random. Seeded random ops only cause a warning.
    """
    computed, inputs = player.first, {**initial_state(graph), **first_inputs}
    names = list(dict.fromkeys([*player.fetched, *computed.intermediates]))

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
    left_out = {name: "random on every run" for name in names if name in random}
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
    subgraphs, predictions = together.get(source) or (_subgraphs(source), None)
    graph, inputs, outputs = subgraphs[0].graph, subgraphs[0].inputs, subgraphs[0].outputs
    repairs: Sequence[Cause] = ()
    if predictions is None:
        with GraphRunner(graph, [*inputs, *outputs]) as runner:
            predictions = [runner.run(subgraph.inputs, outputs) for subgraph in subgraphs]
            repairs = runner.repairs
    globs = spec.intermediates
    intermediates, left_out = (
        record_intermediates(graph, inputs, outputs, globs) if globs else ({}, {})
    )
    tolerance_for = spec.tolerances({})
    tolerances = {name: tolerance_for(name) for name in (*outputs, *intermediates)}
    environment = current_environment(current_settings())
    later = [Run(part.inputs, values) for part, values in zip(subgraphs, predictions, strict=True)]
    fixture = FixtureData(
        inputs, predictions[0], intermediates, graph.to_bytes(), None, tolerances, later[1:]
    )
    return Golden(
        fixture,
        Provenance(spec.describe(), sources.digests, environment=environment, left_out=left_out),
        weaknesses=weak_outputs(fixture, {}, tolerance_for, spec.allowed_weak(outputs, {})),
        repairs=tuple(repairs),
        fingerprint=_fingerprinter(fixture),
    )


@functools.lru_cache(maxsize=2)
def _computed_together(
    sources: tuple[GeneratedGraph, ...],
) -> dict[GeneratedGraph, tuple[list[Subgraph], list[Arrays] | None]]:
    """Returns the runs of each graph, with their outputs if the graph can share a Session."""
    runs = {source: _subgraphs(source) for source in sources}
    # A graph that can share a Session has no state, so its runs can be side by side too.
    values = run_side_by_side({(s, k): run for s in sources for k, run in enumerate(runs[s])})
    return {
        s: (runs[s], [values[s, k] for k in range(len(runs[s]))] if (s, 0) in values else None)
        for s in sources
    }


def _subgraphs(source: GeneratedGraph) -> list[Subgraph]:
    """Returns the graph once for each run, with that run's inputs."""
    graph, first = Graph(GraphDef.FromString(source.graph())), source.inputs()
    runs = [first, *({**first, **later} for later in source.later_inputs())]
    return [Subgraph(graph, inputs, source.outputs()) for inputs in runs]


def record_model(
    source: object,
    options: OpenOptions,
    inputs: object,
    outputs: Sequence[object] | None,
    intermediates: Sequence[str],
    tolerance: Tolerance,
    name: str,
    *,
    runs: int | None = None,
    state: Mapping[str, str] | None = None,
    allow_weak: bool = False,
    is_plain: bool = False,
) -> Golden:
    """Runs a model to make a golden. By default, it gets random inputs and its own outputs.

    `inputs` may be a list of dicts, one for each run. With `is_plain` the golden has one run and
    only the tensors that were asked for, whatever their values.
    """
    if outputs is not None and not outputs:
        raise UsageError("`outputs` is empty. Pass an output, or pass None for the model's own.")
    if variables := sorted(library_variables().keys() - _NOTED_VARIABLES):
        warnings.warn(
            f"the environment sets {listed(variables)}, which may change the values. To get the "
            "same values as `persistor generate`, unset such variables before Python starts.",
            stacklevel=3,
        )
    is_per_run = isinstance(inputs, list | tuple) and any(isinstance(i, Mapping) for i in inputs)
    given = list(cast(Sequence[object], inputs)) if is_per_run else [inputs]
    _check_run_count(runs, len(given) if is_per_run else None)
    with contextlib.closing(open_model(source, replace(options, batch=given[0]))) as model:
        found = [model.find_output(str(getattr(o, "name", o))) for o in outputs or ()]
        pairs = find_state(model, state or {})
        names = list(dict.fromkeys([*(found or own_outputs(model)), *pairs.values()]))
        if inputs is None:
            feeds = default_feeds(model, names, name, pairs)
        else:
            feeds = feeds_from_arrays(
                [_fit(model, names, pairs, arrays) for arrays in given], pairs
            )
        runs = len(given) if is_per_run else 1 if is_plain else runs
        feeds = completed(replace(feeds, state=pairs, runs=runs), model, names)
        contents = Contents(
            names,
            lambda _: tolerance,
            intermediates,
            allowed_weak=names if allow_weak else (),
            is_plain=is_plain,
        )
        return record(model, feeds, contents)


def _check_run_count(runs: object, given: int | None) -> None:
    count = given if runs is None else runs
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_RUNS):
        raise UsageError(f"`runs` is {count!r}. It must be a whole number from 1 to {MAX_RUNS:,}.")
    if given not in (None, count):
        raise UsageError(
            f"`inputs` has values for {given:,} runs, and `runs` is {runs}. Leave out `runs`."
        )


def tensor_name(tensor: object) -> str:
    if isinstance(tensor, tf.Variable) and is_variable_update(tensor):
        tensor = tensor.graph.as_graph_element(tensor)  # It means the value after the update.
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise UsageError(
            f"a {type(tensor).__name__} is not one tensor of a graph. Pass dense tensors or names."
        )
    return plain_name(name)


def _fit(
    model: Model, outputs: Sequence[str], state: Collection[str], inputs: object
) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        needed = [spec.name for spec in model.open_inputs(outputs, state) if not spec.has_default]
        if len(needed) != 1:
            raise InputError(f"pass `inputs` as a dict of arrays, with the keys {listed(needed)}.")
        inputs = {needed[0]: inputs}
    arrays = {}
    for given, values in inputs.items():
        spec = model.find_input(tensor_name(given))
        if spec.name in arrays:
            raise InputError(f"`inputs` lists '{spec.name}' again, as '{given}'. Remove one.")
        arrays[spec.name] = fit(values, spec)
    return arrays
