"""Opens the model that a spec names. This runs in a worker.

The cases of one entry share the open model, and what was found out about its graph.
"""

import contextlib
import functools
import importlib
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import ToleranceFor, compare_all, fit_to_runs
from persistor.errors import ModelError, PersistorError, listed
from persistor.execution.session import GraphRunner
from persistor.fixtures.fixture import Run, all_outputs
from persistor.goldens.feeds import errors_at, state_names
from persistor.goldens.opened_files import OpenedFiles, restart_if_reads_are_cached
from persistor.goldens.sources import MODEL, REACHED, Sources, project_folder, runs_code
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import check_output_sizes as refuse_huge_outputs
from persistor.graphdef.outlines import external_weight_bytes
from persistor.graphdef.state import state_pairs
from persistor.graphdef.tensorflow import GraphDef
from persistor.manifest.spec import Builder, FixtureSpec, GeneratedGraph
from persistor.models.graph import GraphModel
from persistor.models.opening import open_model
from persistor.models.protocol import Computed, FrozenGraph, Model, open_options
from persistor.results import Cause
from persistor.tensors import Arrays, plain_name
from persistor.user_code import load_object, user_fault
from persistor.workers.leftovers import HISTORY

_SEED_RANGE = 2**31
# A state that the frozen graph carries wrongly shows within the first few runs.
_RUNS_VERIFIED = 16


@dataclass(frozen=True)
class _GraphFacts:
    """Facts about a graph that depend on which tensors are fed and fetched, not on their values."""

    fingerprints: Mapping[str, Fingerprint]
    is_random: bool
    is_outline: bool


class GraphAnalysis:
    """Caches the analysis of a frozen graph, for all the cases that use that graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._facts: dict[Hashable, _GraphFacts] = {}
        self._runners: dict[Hashable, GraphRunner] = {}
        self._bounded: set[Hashable] = set()
        self._verified: set[Hashable] = set()

    @classmethod
    def of(cls, frozen: FrozenGraph) -> "GraphAnalysis":
        return cls(frozen.graph)

    def facts(self, fed: Collection[str], outputs: Sequence[str]) -> _GraphFacts:
        if (key := (frozenset(fed), tuple(outputs))) not in self._facts:
            self._facts[key] = _GraphFacts(
                fingerprint_tensors(self.graph, outputs, fed),
                bool(random_nodes(self.graph, outputs, fed)),
                external_weight_bytes(self.graph) > 0,
            )
        return self._facts[key]

    def check_output_sizes(self, inputs: Arrays, outputs: Sequence[str]) -> None:
        if (key := _by_shapes(inputs, outputs)) not in self._bounded:
            refuse_huge_outputs(self.graph, inputs, outputs)
            self._bounded.add(key)

    def verify(
        self, runs: Sequence[Run], names: Sequence[str], tolerance_for: ToleranceFor
    ) -> tuple[Cause, ...]:
        """Raises ModelError unless the frozen graph reproduces the tensors `names` in `runs`.

        Returns the repairs made. Without branches, loops and state, inputs of the same shapes run
        the same ops. Such a graph is therefore verified only once for each set of shapes.
        """
        fed, graph = runs[0].inputs, self.graph
        is_plain = not (
            graph.functions or state_pairs(graph) or any(n.op == "Switch" for n in graph)
        )
        if (key := (frozenset(fed), tuple(names))) not in self._runners:
            self._runners[key] = GraphRunner(graph, [*fed, *names])
        runner = self._runners[key]
        runner.reset()
        goldens = [{n: v for n, v in all_outputs(run).items() if n in names} for run in runs]
        tolerances = fit_to_runs(tolerance_for, goldens, fed, has_state=bool(state_pairs(graph)))
        for run, golden, tolerance in zip(runs[:_RUNS_VERIFIED], goldens, tolerances, strict=False):
            if (shapes := _by_shapes(run.inputs, names)) in self._verified:
                continue
            results = compare_all(golden, runner.run(run.inputs, names), tolerance)
            if failed := [result for result in results if not result.passed]:
                sizes = (f"'{r.name}' ({r.mismatched:,} values differ)" for r in failed)
                raise ModelError(
                    f"the frozen graph does not give what the model itself computed for "
                    f"{listed(sizes, 3)}. Loosen the entry's tolerance, or set "
                    "`store_graph: false`."
                )
            if is_plain:
                self._verified.add(shapes)
        return tuple(runner.repairs)


def _by_shapes(inputs: Arrays, outputs: Sequence[str]) -> Hashable:
    return frozenset((name, values.shape) for name, values in inputs.items()), tuple(outputs)


@dataclass(frozen=True, eq=False)
class OpenedModel:
    model: Model
    files: OpenedFiles
    """The files that the model's code has read so far."""
    watching: Callable[[], contextlib.AbstractContextManager[None]]
    """A context manager that records in `files` what the user's code reads."""
    analyse: Callable[[FrozenGraph], GraphAnalysis]


class _ModelCache:
    """Keeps a model open between the cases of its entry. Holds only one model, to save memory."""

    def __init__(self) -> None:
        self._key: object = None
        self._opened: OpenedModel | PersistorError | None = None
        self._closing = contextlib.ExitStack()

    @contextlib.contextmanager
    def borrow(self, spec: FixtureSpec, sources: Sources, watches: bool) -> Iterator[OpenedModel]:
        if spec.case is None:
            self._release()
            with _open(spec, sources, watches) as single:
                yield single
            return
        digests = [sources.digests.get(group) for group in (MODEL, REACHED)]
        key = (sources.run, spec.entry, spec.model, digests, watches)
        if self._opened is None or key != self._key:
            self._release()
            self._key = key
            try:
                self._opened = self._closing.enter_context(_open(spec, sources, watches))
            except PersistorError as error:
                self._opened = error  # The other cases would wait for the same error.
        if isinstance(opened := self._opened, PersistorError):
            raise opened.with_traceback(None)
        try:
            yield opened
        finally:
            # A case's values must not depend on the cases that ran before it.
            if not opened.model.reset():
                self._release()

    def _release(self) -> None:
        self._opened = None
        self._closing.close()


_cache = _ModelCache()


@contextlib.contextmanager
def open_spec(spec: FixtureSpec, sources: Sources) -> Iterator[Model]:
    """Opens the model of `spec`, unaffected by any model that this worker ran before."""
    with _cache.borrow(spec, sources, watches=False) as opened:
        yield opened.model


def open_watched(
    spec: FixtureSpec, sources: Sources
) -> contextlib.AbstractContextManager[OpenedModel]:
    """Like `open_spec`, and also finds out which files the entry's code reads."""
    return _cache.borrow(spec, sources, watches=runs_code(spec))


class _SuiteModel(GraphModel):
    """The model of an op suite case. It reports no warnings, since its oddities are deliberate."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        return replace(super().run(inputs, outputs, intermediates), notes=(), warnings=())


@contextlib.contextmanager
def _open(spec: FixtureSpec, sources: Sources, watches: bool) -> Iterator[OpenedModel]:
    files = OpenedFiles(project_folder(spec))
    watching = files.watching if watches else contextlib.nullcontext
    model: Model
    if isinstance(spec.model, GeneratedGraph):
        graph = Graph(GraphDef.FromString(spec.model.graph()))
        model = _SuiteModel(graph, "the case", open_options())
    else:
        with HISTORY.new_entry(runs_code(spec)), watching():
            if watches:
                restart_if_reads_are_cached()
            if runs_code(spec):
                _seed(spec.seed)  # The files may draw random numbers as they load.
            objects = spec.custom_objects.items()
            custom = {key: load_object(code.file.path, code.name) for key, code in objects}
            source: object = sources.model_path
            if isinstance(spec.model, Builder):
                files.note_named(dict(spec.model.arguments))
                source = _build(spec.model, spec.seed)
        options = open_options(
            signature=spec.signature,
            tags=spec.tags,
            weights=spec.weights.path if spec.weights else None,
            custom_objects=custom,
            trust=spec.trust,
            outline=not spec.store_graph,
            depends=[file.path for file in spec.depends],
            manifest_folder=project_folder(spec),
        )
        with watching():
            model = open_model(source, options)
    with contextlib.closing(model):
        # A model has one frozen graph for its outputs, and may have one with the intermediates.
        yield OpenedModel(model, files, watching, functools.lru_cache(2)(GraphAnalysis.of))


def _build(builder: Builder, seed: int) -> object:
    _seed(seed)  # The files of custom objects may have drawn random numbers.
    function = load_object(builder.code.file.path, builder.code.name)
    _seed(seed)
    try:
        return function(**builder.arguments)
    except (Exception, SystemExit) as error:
        raise ModelError(user_fault(builder.code.file.path, error)) from error


def _seed(seed: int) -> None:
    """Seeds Python and NumPy. Seeding TensorFlow would hide the random ops in the model's graph."""
    with contextlib.suppress(ImportError):
        # Keras imports this module, which draws a number as it loads. That would happen only in
        # a worker's first entry, and change that entry's weights.
        importlib.import_module("rich.style")
    random.seed(seed)
    np.random.seed(seed % _SEED_RANGE)


def output_names(spec: FixtureSpec, model: Model) -> dict[str, str]:
    """Maps each output's name in the manifest to its name in the model.

    An output that feeds an input under `state` is included, even if `outputs` does not list it.
    """
    names = {name: name for name in own_outputs(model)} if spec.outputs is None else {}
    for written in spec.outputs or ():
        with errors_at(spec.place(written)):
            name = model.find_output(written)
            if name in names.values():
                raise ModelError(f"`outputs` lists '{name}' again, as '{written}'. Remove one.")
            names[plain_name(written)] = name
    unlisted = (name for name in state_names(spec, model).values() if name not in names.values())
    return names | {name: name for name in unlisted}


def own_outputs(model: Model) -> list[str]:
    if not (names := model.own_outputs()):
        raise ModelError(
            f"{model.label} does not mark any tensor as its output. List one in `outputs`."
        )
    return names
