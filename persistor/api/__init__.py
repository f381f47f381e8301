"""The Python API: reading a fixture, comparing arrays with it, and making one from a model.

`TensorFlowPersistor` also has the methods of Deeplearning4j's class of that name, whose scripts
write a fixture file by file, or hand over a TensorFlow 1 Session. The parts of those methods that
need TensorFlow are in `script_graphs`, which is imported only when a script calls one.
"""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

import persistor
from persistor.api.file_writer import FileWriter
from persistor.atomic import recover
from persistor.compare import Tolerance, ToleranceOverride, failures
from persistor.compare.tolerance import COMMON_KEYS, DEFAULT, comparison
from persistor.errors import FixtureError, MismatchError, UsageError
from persistor.files import shown
from persistor.fixtures.fixture import FixtureData, all_outputs, compare_to_fixture, tolerance_of
from persistor.fixtures.layout import GRAPH_FILE, PREVIEW_FILE, value_files
from persistor.fixtures.ownership import USER, OverwriteError, owner_of
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.record import PYTHON, Provenance
from persistor.fixtures.store import Store
from persistor.fixtures.stored import open_stored
from persistor.models.protocol import open_options
from persistor.reports.sentences import sentence
from persistor.results import Cause
from persistor.tensors import Arrays

if TYPE_CHECKING:
    from persistor.graphdef.tensorflow import tf

PathLike = str | os.PathLike[str]
Feeds = Mapping[Any, ArrayLike]
"""Arrays keyed by tensor or by tensor name, as in a Session's `feed_dict`."""

_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, Iterator)
_DL4J_EXAMPLES = "src/main/resources/tf_graphs/examples"


class ComparisonOptions(TypedDict, total=False):
    """Keyword arguments for the less common keys of a tolerance, such as `k` for `top_k`."""

    above: float | None
    axis: int | None
    count: str | None
    dtype: Literal["same", "any"] | None
    k: int | None
    log_error: float | None
    min: float | None
    of: str | None
    scale: float | None
    scores: str | None
    snr: float | None
    threshold: float | None
    with_: str | Sequence[str] | None


class Fixture(FixtureData):
    """A model's inputs and expected outputs. `assert_matches` compares other outputs with them."""

    def assert_matches(
        self,
        actual: Mapping[str, ArrayLike],
        *,
        rtol: float | None = None,
        atol: float | None = None,
        mismatch: float | None = None,
        compare: str | None = None,
        **options: Unpack[ComparisonOptions],
    ) -> None:
        """Raises an AssertionError unless `actual` has every prediction, within its tolerance.

        Any intermediates in `actual` are compared too. The keyword arguments replace those keys
        of the stored tolerances.
        """
        __tracebackhide__ = True
        arguments = {"rtol": rtol, "atol": atol, "mismatch": mismatch, "compare": compare}
        overrides = _overrides(self, {**arguments, **options})
        if failed := failures(compare_to_fixture(self, actual, overrides)):
            text = sentence(failed[0])
            text = f"run {self.run}: {text}" if self.run else text
            raise MismatchError(f"{shown(self.path)}: {text}" if self.path else text)


def load_fixture(path: PathLike) -> Fixture:
    """Reads the fixture in a folder. It does not need TensorFlow."""
    with open_stored(Path(path)) as stored:
        _warn(shown(stored.folder), stored.warnings(), stacklevel=3)
        return Fixture.copy_of(stored.load())


def default_base_dir() -> str:
    resources = os.environ.get("DL4J_TEST_RESOURCES")
    return os.fspath(Path(resources, _DL4J_EXAMPLES)) if resources else "golden"


class _PackageBaseDir:
    """A class attribute that always has the current value of `persistor.BASE_DIR`."""

    def __get__(self, *_: object) -> str:
        return persistor.BASE_DIR


class TensorFlowPersistor:
    """Writes a model's inputs, outputs and graph as a fixture in the folder `base_dir/save_dir`."""

    BASE_DIR = _PackageBaseDir()

    def __init__(
        self, save_dir: PathLike, base_dir: PathLike | None = None, verbose: bool = True
    ) -> None:
        if base_dir is None and Path(save_dir).is_absolute():
            base_dir, save_dir = Path(save_dir).parent, Path(save_dir).name
        elif base_dir is None:
            base_dir = self.BASE_DIR
        self.base_dir = os.fspath(base_dir)
        self.save_dir = os.fspath(save_dir)
        self.verbose = verbose
        self._writers: dict[Path, FileWriter] = {}
        self._placeholders: Sequence[object] = ()
        self._output_tensors: Sequence[object] = ()
        self._test_data: Feeds = {}
        self._session: tf.compat.v1.Session | None = None
        self._skip_boolean = False
        # Scripts copy their own files into the folder. The first write reports any problem.
        with contextlib.suppress(FixtureError, OSError):
            self._folder().mkdir(parents=True, exist_ok=True)

    def run(
        self,
        model: object,
        inputs: object = None,
        outputs: str | Sequence[str] | None = None,
        *,
        runs: int | None = None,
        state: Mapping[str, str] | None = None,
        allow_weak: bool = False,
        intermediates: bool | str | Sequence[str] = False,
        tolerance: Mapping[str, object] | None = None,
        store_graph: bool = True,
        signature: str | None = None,
        tags: Sequence[str] | None = None,
        weights: PathLike | None = None,
        custom_objects: Mapping[str, object] | None = None,
        trust: bool = False,
    ) -> Fixture:
        """Runs a model, given as a path or as an object, and writes or replaces the fixture.

        `inputs` are arrays by name, one array, or a list with the arrays by name of each run. The
        other arguments are as in a manifest.
        """
        from persistor.goldens.recording import record_model  # It loads TensorFlow.

        self._writable_store()
        options = open_options(
            signature=signature,
            tags=tags,
            weights=weights,
            custom_objects=custom_objects,
            # A model in memory is the caller's own code.
            trust=trust or not isinstance(model, str | os.PathLike),
            outline=not store_graph,
        )
        globs = ["*"] if intermediates is True else list(map(str, _as_list(intermediates)))
        names = None if outputs is None else _as_list(outputs)
        golden = record_model(
            model,
            options,
            inputs,
            names,
            globs,
            _tolerance(tolerance),
            self._name(),
            runs=runs,
            state=state,
            allow_weak=allow_weak,
        )
        _warn(self.save_dir, (*golden.warnings, *golden.weaknesses), stacklevel=3)
        fixture = golden.fixture if store_graph else replace(golden.fixture, graph=None)
        return self._store(fixture, golden.worded(sentence))

    def save_input(self, nparray: ArrayLike, varname: str, name: str = "placeholder") -> None:
        """Writes `varname.name.csv` and its shape, and leaves all other tensors as they are."""
        self._writer().save({varname: nparray}, name)

    def save_intermediate(
        self, nparray: ArrayLike, varname: str, name: str = "prediction_inbw"
    ) -> None:
        self._writer().save({varname: nparray}, name)

    def save_predictions(
        self, predictions: Mapping[str, ArrayLike], name: str = "prediction"
    ) -> None:
        self._writer().save(predictions, name)

    def save_node_dtypes(self, dtypes: Mapping[str, object]) -> None:
        """Records dtypes by tensor name. Each is a string, or a NumPy or TensorFlow dtype."""
        self._writer().declare(dtypes)

    _save_input = save_input
    _save_intermediate = save_intermediate
    _save_predictions = save_predictions
    _save_node_dtypes = save_node_dtypes

    def _save_intermediate_nodes(self, input_dict: Feeds) -> dict[str, np.ndarray]:
        """Runs the fixture's frozen graph on `input_dict`, and saves the intermediate tensors."""
        return self._save_intermediate_nodes2(input_dict, self.load_frozen_graph())

    def _save_intermediate_nodes2(
        self, input_dict: Feeds, graph: "tf.Graph"
    ) -> dict[str, np.ndarray]:
        """Runs `graph` and saves the intermediates. Returns the outputs, with keys like `y.0`."""
        from persistor.api.script_graphs import trace

        traced = trace(graph, input_dict, self._output_tensors)
        self._writer().declare(traced.input_dtypes)
        self._writer().save(self._wanted(traced.intermediates), "prediction_inbw")
        return traced.outputs

    def load_frozen_graph(self, model_file: PathLike = GRAPH_FILE) -> "tf.Graph":
        """Loads a graph file from the fixture's folder, without adding a prefix to node names."""
        from persistor.api.script_graphs import load_graph

        return load_graph(self._folder() / model_file, prefix="")

    def load_external_graph(self, model_file: PathLike) -> "tf.Graph":
        """Loads a graph file from any path, and adds the prefix `import/` to its node names."""
        from persistor.api.script_graphs import load_graph

        return load_graph(Path(model_file), prefix="import")

    def write_frozen_graph_txt(self, model_file: PathLike = GRAPH_FILE) -> None:
        """Writes a text copy of a graph file in the fixture's folder, as frozen_graph.pbtxt."""
        from persistor.api.script_graphs import write_as_text

        write_as_text(self._folder() / model_file, self._folder() / "frozen_graph.pbtxt")

    def set_placeholders(self, placeholders: Sequence[object]) -> Self:
        self._placeholders = _as_list(placeholders)
        return self

    def set_output_tensors(self, output_tensors: Sequence[object]) -> Self:
        self._output_tensors = _as_list(output_tensors)
        return self

    def set_test_data(self, test_data: Feeds) -> Self:
        self._test_data = test_data
        return self

    def set_training_sess(self, sess: "tf.compat.v1.Session | None") -> Self:
        self._session = sess
        return self

    def set_skip_boolean(self, skip_boolean: bool = True) -> Self:
        """Sets whether boolean intermediate tensors are left out of the fixture."""
        self._skip_boolean = skip_boolean
        return self

    def set_verbose(self, verbose: bool = True) -> Self:
        self.verbose = verbose
        return self

    def build_save_frozen_graph(self, skip_intermediate: bool = False) -> list[Any]:
        """Freezes and runs the Session's graph, writes the fixture, and resets the default graph.

        Returns the outputs' values, nested like the tensors passed to `set_output_tensors`.
        """
        from persistor.api import script_graphs

        self._writable_store()
        if not (outputs := script_graphs.dense_parts(self._output_tensors)):
            raise UsageError("there are no outputs to store. Call set_output_tensors first.")
        golden = script_graphs.record_session(
            self._session,
            self._placeholders,
            self._test_data or {},
            outputs,
            [] if skip_intermediate else ["*"],
            self._name(),
        )
        intermediates = self._wanted(golden.fixture.intermediates)
        fixture = self._store(
            replace(golden.fixture, intermediates=intermediates), golden.worded(sentence)
        )
        values = script_graphs.session_values(self._session, fixture)
        script_graphs.reset_default_graph(outputs)
        return script_graphs.values_like(self._output_tensors, values)

    def _wanted(self, intermediates: Arrays) -> dict[str, np.ndarray]:
        return {
            name: values
            for name, values in intermediates.items()
            if not (self._skip_boolean and values.dtype == np.bool_)
        }

    def _writer(self) -> FileWriter:
        folder = self._writable_store().folder(self._name())
        return self._writers.setdefault(folder, FileWriter(folder))

    def _name(self) -> str:
        return Path(self.save_dir).as_posix()

    def _folder(self) -> Path:
        return Store(Path(self.base_dir), PYTHON).folder(self._name())

    def _writable_store(self) -> Store:
        # Files without a record count as the script's own, since the `save_` methods write none.
        store = Store(Path(self.base_dir), PYTHON, overwrite=owner_of(self._folder()) == USER)
        store.check_writable(self._name())
        return store

    def _store(self, fixture: FixtureData, provenance: Provenance) -> Fixture:
        folder = self._folder()
        graph = folder / GRAPH_FILE
        # Without tensors beside it, this file is the user's model and not part of a fixture.
        if graph.is_file() and not value_files(folder) and graph.read_bytes() != fixture.graph:
            raise OverwriteError(
                f"saving would overwrite {shown(graph)}. Move that file, or choose another folder."
            )
        photos = [v for v in fixture.inputs.values() if v.dtype == np.uint8 and v.ndim == 4]
        preview = draw_preview(photos[0], fixture.predictions) if photos else None
        recover(Path(self.base_dir))
        extra_files = {PREVIEW_FILE: preview} if preview else {}
        self._writable_store().put(self._name(), fixture, provenance, extra_files)
        if self.verbose:
            print(f"stored {shown(folder)}", *provenance.notes, *provenance.repairs, sep="\n  ")
        return Fixture.copy_of(replace(fixture, path=folder))


def _as_list(value: object) -> list[object]:
    """Returns a collection as a list, [] for None or False, and `[value]` for anything else."""
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, _COLLECTIONS) else [value]


def _warn(subject: str, causes: Iterable[Cause], stacklevel: int) -> None:
    for cause in causes:
        warnings.warn(f"{subject}: {sentence(cause)}", stacklevel=stacklevel)


def _overrides(fixture: Fixture, arguments: Mapping[str, object]) -> dict[str, ToleranceOverride]:
    """Returns a tolerance override per comparison, with the `arguments` of that comparison."""
    stored = {t.compare: t for t in (tolerance_of(fixture, n) for n in all_outputs(fixture))}
    stored = stored or {DEFAULT.compare: DEFAULT}
    if arguments.get("compare") is not None:
        return dict.fromkeys(stored, ToleranceOverride.of_arguments(arguments))
    owned = {kind: {*COMMON_KEYS, *comparison(kind).options} for kind in stored}
    known = set().union(*owned.values())
    return {
        kind: ToleranceOverride.of_arguments(
            {k: v for k, v in arguments.items() if k.removesuffix("_") not in known - owned[kind]},
            tolerance,
        )
        for kind, tolerance in stored.items()
    }


def _tolerance(given: Mapping[str, object] | None) -> Tolerance:
    if not isinstance(given, Mapping | None):
        raise UsageError(
            f'tolerance is {given!r}, which is not a dict. Pass a dict, such as {{"atol": 1e-7}}.'
        )
    return ToleranceOverride.of(given or {}).over(Tolerance())
