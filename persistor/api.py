"""TensorFlowPersistor: fixtures from Python."""

import contextlib
import os
import warnings
from collections.abc import Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

import persistor
from persistor.compare import Tolerance, ToleranceOverride
from persistor.errors import FixtureError, UsageError
from persistor.files import shown
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.java import java_warnings
from persistor.fixtures.layout import GRAPH_FILE
from persistor.fixtures.loose import LooseWriter, declared_dtype
from persistor.fixtures.store import Store
from persistor.fixtures.stored import load_fixture as load_fixture
from persistor.models.protocol import OpenOptions
from persistor.tensors import as_array

if TYPE_CHECKING:
    from persistor.goldens.recording import Golden
    from persistor.graphdef.tensorflow import tf

PathLike = str | os.PathLike[str]

_DL4J_EXAMPLES = "src/main/resources/tf_graphs/examples"
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, Iterator)


def default_base_dir() -> str:
    resources = os.environ.get("DL4J_TEST_RESOURCES")
    return os.fspath(Path(resources, _DL4J_EXAMPLES)) if resources else "golden"


class _PackageBaseDir:
    """A class attribute that follows `persistor.BASE_DIR`, and so the environment."""

    def __get__(self, *_: object) -> str:
        return persistor.BASE_DIR


class TensorFlowPersistor:
    """Writes the fixture `base_dir/save_dir`."""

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
        self._writers: dict[Path, LooseWriter] = {}
        self._placeholders: Sequence[object] = ()
        self._output_tensors: Sequence[object] = ()
        self._test_data: Mapping[Any, ArrayLike] = {}
        self._session: tf.compat.v1.Session | None = None
        self._skip_boolean = False
        # Scripts copy their own files into the folder. The first write names any fault.
        with contextlib.suppress(FixtureError, OSError):
            self._folder().mkdir(parents=True, exist_ok=True)

    def run(
        self,
        model: object,
        inputs: object = None,
        outputs: str | Sequence[str] | None = None,
        *,
        intermediates: bool | str | Sequence[str] = False,
        tolerance: Mapping[str, object] | None = None,
        store_graph: bool = True,
        signature: str | None = None,
        tags: Sequence[str] | None = None,
        weights: PathLike | None = None,
        custom_objects: Mapping[str, object] | None = None,
        trust: bool = False,
    ) -> Fixture:
        """Runs a model, given by its path or live, and replaces the fixture whole.

        `inputs` are arrays by name, or one array. The other arguments are a manifest entry's.
        """
        from persistor.goldens.live import record_model

        self._folder()
        is_live = not isinstance(model, str | os.PathLike)
        options = OpenOptions(
            signature,
            tuple(_as_list(tags)) or None,
            Path(weights) if weights else None,
            custom_objects or {},
            trust or is_live,  # A live model is the caller's own code.
            outline=not store_graph,
        )
        globs = ["*"] if intermediates is True else _as_list(intermediates)
        names = [getattr(output, "name", output) for output in _as_list(outputs)]
        golden = record_model(
            model, options, inputs, names, globs, _tolerance(tolerance), self._name()
        )
        for warning in (*golden.provenance.warnings, *golden.provenance.weaknesses):
            warnings.warn(f"{self.save_dir}: {warning}", stacklevel=2)
        return self._store(
            golden, golden.fixture if store_graph else replace(golden.fixture, graph=None)
        )

    def save_input(self, nparray: ArrayLike, varname: str, name: str = "placeholder") -> None:
        """Writes `varname.name.csv` and its shape, and leaves all other tensors as they are."""
        self._save({varname: nparray}, name)

    def save_intermediate(
        self, nparray: ArrayLike, varname: str, name: str = "prediction_inbw"
    ) -> None:
        self._save({varname: nparray}, name)

    def save_predictions(
        self, predictions: Mapping[str, ArrayLike], name: str = "prediction"
    ) -> None:
        self._save(predictions, name)

    def save_node_dtypes(self, dtypes: Mapping[str, object]) -> None:
        """Adds to the `dtypes` file. A dtype is a name, or NumPy's or TensorFlow's object."""
        self._writer().declare({name: declared_dtype(name, kind) for name, kind in dtypes.items()})

    _save_input = save_input
    _save_intermediate = save_intermediate
    _save_predictions = save_predictions
    _save_node_dtypes = save_node_dtypes

    def _save_intermediate_nodes(
        self, input_dict: Mapping[Any, ArrayLike]
    ) -> dict[str, np.ndarray]:
        """Writes the intermediates of the folder's frozen graph."""
        return self._save_intermediate_nodes2(input_dict, self.load_frozen_graph())

    def _save_intermediate_nodes2(
        self, input_dict: Mapping[Any, ArrayLike], graph: "tf.Graph"
    ) -> dict[str, np.ndarray]:
        """Writes a graph's intermediates. Gives the output tensors' values, under `node.0`."""
        from persistor.goldens.script_graphs import trace

        traced = trace(graph, input_dict, self._output_tensors)
        self._writer().declare(traced.input_dtypes)
        self._save(self._wanted(traced.intermediates), "prediction_inbw")
        return traced.outputs

    def load_frozen_graph(self, model_file: PathLike = GRAPH_FILE) -> "tf.Graph":
        """A graph file in the fixture's folder, with its own names."""
        from persistor.goldens.script_graphs import load_graph

        return load_graph(self._folder() / model_file, prefix="")

    def load_external_graph(self, model_file: PathLike) -> "tf.Graph":
        """Any graph file, with `import/` before its names."""
        from persistor.goldens.script_graphs import load_graph

        return load_graph(Path(model_file), prefix="import")

    def write_frozen_graph_txt(self, model_file: PathLike = GRAPH_FILE) -> None:
        """Writes a graph file in the fixture's folder once more, as frozen_graph.pbtxt."""
        from persistor.goldens.script_graphs import write_as_text

        write_as_text(self._folder() / model_file, self._folder() / "frozen_graph.pbtxt")

    def set_placeholders(self, placeholders: Sequence[object]) -> Self:
        self._placeholders = _as_list(placeholders)
        return self

    def set_output_tensors(self, output_tensors: Sequence[object]) -> Self:
        self._output_tensors = _as_list(output_tensors)
        return self

    def set_test_data(self, test_data: Mapping[Any, ArrayLike]) -> Self:
        self._test_data = test_data
        return self

    def set_training_sess(self, sess: "tf.compat.v1.Session | None") -> Self:
        self._session = sess
        return self

    def set_skip_boolean(self, skip_boolean: bool = True) -> Self:
        """Leaves boolean intermediates out."""
        self._skip_boolean = skip_boolean
        return self

    def set_verbose(self, verbose: bool = True) -> Self:
        self.verbose = verbose
        return self

    def build_save_frozen_graph(self, skip_intermediate: bool = False) -> list[Any]:
        """Freezes the Session, replaces the fixture whole, and resets the default graph.

        Gives the outputs' values, nested as the outputs are.
        """
        from persistor.goldens import sessions

        self._folder()
        if not (outputs := sessions.dense_parts(self._output_tensors)):
            raise UsageError("there are no outputs to store. Call set_output_tensors first.")
        golden = sessions.record_session(
            self._session,
            self._placeholders,
            self._test_data or {},
            outputs,
            [] if skip_intermediate else ["*"],
            self._name(),
        )
        intermediates = self._wanted(golden.fixture.intermediates)
        fixture = self._store(golden, replace(golden.fixture, intermediates=intermediates))
        values = sessions.as_the_session_rounds(self._session, fixture)
        sessions.reset_default_graph(outputs)
        return sessions.values_like(self._output_tensors, values)

    def _wanted(self, intermediates: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: values
            for name, values in intermediates.items()
            if not (self._skip_boolean and values.dtype == np.bool_)
        }

    def _save(self, tensors: Mapping[str, ArrayLike], kind: str) -> None:
        arrays = {name: as_array(values, name) for name, values in tensors.items()}
        self._writer().save(arrays, kind)

    def _name(self) -> str:
        return Path(self.save_dir).as_posix()

    def _folder(self) -> Path:
        return Store(Path(self.base_dir)).folder(self._name())

    def _writer(self) -> LooseWriter:
        folder = self._folder()
        return self._writers.setdefault(folder, LooseWriter(folder))

    def _store(self, golden: "Golden", fixture: Fixture) -> Fixture:
        from persistor.goldens.live import store_golden

        folder = store_golden(Store(Path(self.base_dir)), self._name(), golden, fixture)
        for warning in java_warnings(fixture):
            warnings.warn(f"{self.save_dir}: {warning}", stacklevel=3)
        if self.verbose:
            lines = (
                f"stored {shown(folder)}",
                *golden.provenance.notes,
                *golden.provenance.repairs,
            )
            print(*lines, sep="\n  ")
        return replace(fixture, path=folder)


def _as_list(value: object) -> list[Any]:
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, _COLLECTIONS) else [value]


def _tolerance(given: Mapping[str, object] | None) -> Tolerance:
    if not isinstance(given, Mapping | None):
        raise UsageError(f'tolerance is {given!r}. Give a mapping, such as {{"atol": 1e-7}}.')
    return ToleranceOverride.of(given or {}).over(Tolerance())
