"""Opens the model that a spec names, and makes its inputs. This runs in a worker.

The cases of one entry share the open model, and what was found out about its graph.
"""

import contextlib
import functools
import importlib
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import ToleranceFor, compare_all
from persistor.errors import InputError, ModelError, PersistorError, listed
from persistor.execution.session import GraphRunner
from persistor.goldens.opened_files import OpenedFiles, restart_if_reads_are_cached
from persistor.goldens.sources import MODEL, REACHED, Sources, project_folder, runs_code
from persistor.graphdef.effects import leaves_state, random_nodes
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import check_output_sizes as refuse_huge_outputs
from persistor.graphdef.outlines import external_weight_bytes
from persistor.graphdef.tensorflow import GraphDef
from persistor.inputs.making import make_input
from persistor.manifest.spec import Builder, FixtureSpec, GeneratedGraph, RandomInput
from persistor.models.graph import GraphModel
from persistor.models.opening import open_model
from persistor.models.protocol import Computed, FrozenGraph, Model, OptionalInput, open_options
from persistor.results import Cause
from persistor.tensors import Arrays, TensorSpec, dtype_name, plain_name, shape_text
from persistor.user_code import load_object, user_fault
from persistor.workers.leftovers import HISTORY

_SEED_RANGE = 2**31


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
        self._verified: dict[Hashable, tuple[Cause, ...]] = {}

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
        self, inputs: Arrays, golden: Arrays, tolerance_for: ToleranceFor
    ) -> tuple[Cause, ...]:
        """Raises ModelError unless the frozen graph reproduces `golden`. Returns the repairs made.

        Without branches and loops, inputs of the same shapes run the same ops. Such a graph is
        therefore verified only once for each set of shapes.
        """
        if (key := _by_shapes(inputs, list(golden))) in self._verified:
            return self._verified[key]
        runner = self._runner(inputs, list(golden))
        results = compare_all(golden, runner.run(inputs, list(golden)), tolerance_for)
        if failed := [result for result in results if not result.passed]:
            sizes = (f"'{r.name}' ({r.mismatched:,} values differ)" for r in failed)
            raise ModelError(
                f"the frozen graph does not give what the model itself computed for "
                f"{listed(sizes, 3)}. Loosen the entry's tolerance, or set `store_graph: false`."
            )
        if not self.graph.functions and all(node.op != "Switch" for node in self.graph):
            self._verified[key] = tuple(runner.repairs)
        return tuple(runner.repairs)

    def _runner(self, fed: Collection[str], outputs: Sequence[str]) -> GraphRunner:
        """Returns a runner whose next run gives the same values as a new Session would."""
        key = (frozenset(fed), tuple(outputs))
        runner = self._runners.get(key) or GraphRunner(self.graph, [*fed, *outputs])
        if key not in self._runners and not leaves_state(self.graph, outputs, fed):
            self._runners[key] = runner
        return runner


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
            if opened.model.has_changed_state:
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
    """Maps each output's name in the manifest to its name in the model."""
    if spec.outputs is None:
        return {name: name for name in own_outputs(model)}
    names: dict[str, str] = {}
    for written in spec.outputs:
        with _errors_at(written, spec):
            name = model.find_output(written)
            if name in names.values():
                raise ModelError(f"`outputs` lists '{name}' again, as '{written}'. Remove one.")
            names[plain_name(written)] = name
    return names


def own_outputs(model: Model) -> list[str]:
    if not (names := model.own_outputs()):
        raise ModelError(
            f"{model.label} does not mark any tensor as its output. List one in `outputs`."
        )
    return names


def make_inputs(spec: FixtureSpec, model: Model, outputs: Sequence[str]) -> dict[str, np.ndarray]:
    if isinstance(spec.model, GeneratedGraph):
        return dict(spec.model.inputs())
    if spec.inputs is None:
        return random_inputs(model, outputs, spec.seed, spec.name)
    inputs = {}
    for written, rule in spec.inputs.items():
        with _errors_at(written, spec):
            tensor = model.find_input(written)
            if tensor.name in inputs:
                raise InputError(
                    f"`inputs` lists '{tensor.name}' again, as '{written}'. Remove one."
                )
            inputs[tensor.name] = make_input(rule, tensor, spec.seed, spec.name)
    check_all_fed(model, outputs, inputs)
    return dict(sorted(inputs.items()))


def random_inputs(
    model: Model, outputs: Sequence[str], seed: int, entry: str
) -> dict[str, np.ndarray]:
    """Returns random inputs, for a manifest entry that has no key `inputs`."""
    tensors = sorted(filter(_is_drawn, model.open_inputs(outputs)), key=lambda tensor: tensor.name)
    for tensor in tensors:
        if tensor.shape == ():
            example = "false" if tensor.dtype == np.bool_ else "1"
            raise InputError(
                f"input '{tensor.name}' is a scalar, which may be a switch, so it gets no random "
                f"value. List every input in `inputs`, with `{tensor.name}: {{value: {example}}}`."
            )
    return {tensor.name: make_input(RandomInput(), tensor, seed, entry) for tensor in tensors}


def check_all_fed(model: Model, outputs: Sequence[str], fed: Collection[str]) -> None:
    """Raises an InputError if the outputs need an input that is not fed and has no default."""
    if missing := [t for t in model.open_inputs(outputs, fed) if not t.has_default]:
        names = (f"'{t.name}' ({dtype_name(t.dtype)} {shape_text(t.shape)})" for t in missing)
        raise InputError(
            f"missing feed: the outputs of {model.label} need {', '.join(names)}. "
            "Add a value for each of these tensors to `inputs`."
        )


def _is_drawn(tensor: TensorSpec) -> bool:
    return not tensor.has_default or (isinstance(tensor, OptionalInput) and tensor.shape != ())


@contextlib.contextmanager
def _errors_at(tensor: str, spec: FixtureSpec) -> Iterator[None]:
    """Adds the manifest line of `tensor` to any PersistorError that is raised in the block."""
    try:
        yield
    except PersistorError as error:
        error.place = spec.place(tensor)
        raise
