"""TensorFlowPersistor: fixtures from Python."""

import os
import warnings
from collections.abc import Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import InputError, UsageError, did_you_mean
from persistor.files import shown
from persistor.fixtures.atomic import recover
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.layout import PREVIEW_FILE, Role
from persistor.fixtures.loose import LooseWriter
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.store import Store
from persistor.models.protocol import OpenOptions
from persistor.tensors import DTYPES, as_array, dtype_name, plain_name

if TYPE_CHECKING:
    from persistor.jobs.recording import Recording

PathLike = str | os.PathLike[str]

_DL4J_EXAMPLES = "src/main/resources/tf_graphs/examples"
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, Iterator)


class TensorFlowPersistor:
    """Writes the fixture `base_dir/save_dir`."""

    def __init__(
        self, save_dir: PathLike, base_dir: PathLike | None = None, verbose: bool = True
    ) -> None:
        if base_dir is None and Path(save_dir).is_absolute():
            base_dir, save_dir = Path(save_dir).parent, Path(save_dir).name
        elif base_dir is None:
            resources = os.environ.get("DL4J_TEST_RESOURCES")
            base_dir = Path(resources, _DL4J_EXAMPLES) if resources else "golden"
        self.base_dir, self.save_dir, self.verbose = (
            os.fspath(base_dir),
            os.fspath(save_dir),
            verbose,
        )
        self._writers: dict[Path, LooseWriter] = {}
        self._placeholders: Sequence[Any] = ()
        self._output_tensors: Sequence[Any] = ()
        self._test_data: Mapping[Any, Any] = {}
        self._session: Any = None
        self._skip_boolean = False

    def run(
        self,
        model: Any,
        inputs: Any = None,
        outputs: str | Sequence[str] | None = None,
        *,
        intermediates: bool | str | Sequence[str] = False,
        tolerance: Mapping[str, Any] | None = None,
        store_graph: bool = True,
        signature: str | None = None,
        tags: Sequence[str] | None = None,
        weights: PathLike | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> Fixture:
        """Runs a model, given by its path or live, and replaces the fixture whole.

        `inputs` are arrays by name, or one array. The other arguments are a manifest entry's.
        """
        from persistor.jobs.live import record_model

        self._folder()
        is_live = not isinstance(model, str | os.PathLike)
        options = OpenOptions(
            signature,
            tuple(_as_list(tags)) or None,
            Path(weights) if weights else None,
            custom_objects or {},
            trust or is_live,  # A live model is the caller's own code.
        )
        globs = ["*"] if intermediates is True else _as_list(intermediates)
        names = [getattr(output, "name", output) for output in _as_list(outputs)]
        made = record_model(
            model, options, inputs, names, globs, _tolerance(tolerance), self._name()
        )
        for warning in (*made.provenance.warnings, *made.provenance.weaknesses):
            warnings.warn(f"{self.save_dir}: {warning}", stacklevel=2)
        return self._store(made, made.fixture if store_graph else replace(made.fixture, graph=None))

    def save_input(self, nparray: Any, varname: str) -> None:
        """Writes one input's files, and leaves all others as they are."""
        self._writer().save(varname, Role.INPUT, as_array(nparray, varname))

    def save_predictions(self, predictions: Mapping[str, Any]) -> None:
        arrays = {name: as_array(values, name) for name, values in predictions.items()}
        for name, array in arrays.items():
            self._writer().save(name, Role.PREDICTION, array)

    def save_node_dtypes(self, dtypes: Mapping[str, Any]) -> None:
        """Adds to the `dtypes` file. A dtype is a name, or NumPy's or TensorFlow's object."""
        self._writer().declare({name: _dtype_name(name, kind) for name, kind in dtypes.items()})

    _save_input = save_input
    _save_predictions = save_predictions
    _save_node_dtypes = save_node_dtypes

    def set_placeholders(self, placeholders: Sequence[Any]) -> Self:
        self._placeholders = _as_list(placeholders)
        return self

    def set_output_tensors(self, output_tensors: Sequence[Any]) -> Self:
        self._output_tensors = _as_list(output_tensors)
        return self

    def set_test_data(self, test_data: Mapping[Any, Any]) -> Self:
        self._test_data = test_data
        return self

    def set_training_sess(self, sess: Any) -> Self:
        self._session = sess
        return self

    def set_skip_boolean(self, skip_boolean: bool = True) -> Self:
        """Leaves boolean intermediates out."""
        self._skip_boolean = skip_boolean
        return self

    def set_verbose(self, verbose: bool = True) -> Self:
        self.verbose = verbose
        return self

    def build_save_frozen_graph(self, skip_intermediate: bool = False) -> list[np.ndarray]:
        """Freezes the Session and replaces the fixture whole. Gives the outputs' values."""
        from persistor.jobs.live import record_session, tensor_name

        self._folder()
        if not self._output_tensors:
            raise UsageError("there are no outputs to store. Call set_output_tensors first.")
        made = record_session(
            self._session,
            self._placeholders,
            self._test_data or {},
            self._output_tensors,
            [] if skip_intermediate else ["*"],
            self._name(),
        )
        intermediates = {
            name: values
            for name, values in made.fixture.intermediates.items()
            if not (self._skip_boolean and values.dtype == np.bool_)
        }
        fixture = self._store(made, replace(made.fixture, intermediates=intermediates))
        return [fixture.predictions[tensor_name(output)] for output in self._output_tensors]

    def _name(self) -> str:
        return Path(self.save_dir).as_posix()

    def _folder(self) -> Path:
        return Store(Path(self.base_dir)).folder(self._name())

    def _writer(self) -> LooseWriter:
        folder = self._folder()
        return self._writers.setdefault(folder, LooseWriter(folder))

    def _store(self, made: "Recording", fixture: Fixture) -> Fixture:
        store = Store(Path(self.base_dir))
        photos = [v for v in fixture.inputs.values() if v.dtype == np.uint8 and v.ndim == 4]
        preview = draw_preview(photos[0], fixture.predictions) if photos else None
        recover(store.root)
        extra_files = {PREVIEW_FILE: preview} if preview else {}
        folder = store.put(self._name(), fixture, made.provenance, extra_files)
        store.protect_line_ends()
        if self.verbose:
            lines = (f"stored {shown(folder)}", *made.provenance.notes, *made.provenance.repairs)
            print(*lines, sep="\n  ")
        return replace(fixture, path=folder)


def _as_list(value: Any) -> list[Any]:
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, _COLLECTIONS) else [value]


def _tolerance(given: Mapping[str, Any] | None) -> Tolerance:
    known = [field.name for field in fields(Tolerance)]
    if not isinstance(given, Mapping | None):
        raise UsageError(f'tolerance is {given!r}. Give a mapping, such as {{"atol": 1e-7}}.')
    for key in given or ():
        if key not in known:
            raise UsageError(f"tolerance has no key '{key}'.{did_you_mean(key, known)}")
    values: dict[str, Any] = {
        k: v if k == "compare" else float(v) for k, v in (given or {}).items()
    }
    return Tolerance(**values)


def _dtype_name(tensor: str, kind: Any) -> str:
    spelt = getattr(kind, "name", kind)
    if isinstance(spelt, str) and spelt.removesuffix("_ref") in DTYPES:
        return spelt.removesuffix("_ref")
    try:
        # To TensorFlow and to Deeplearning4j, "float" is 32 bits.
        name = "float32" if spelt == "float" else dtype_name(np.dtype(kind))
    except TypeError:
        name = ""
    if name not in DTYPES:
        hint = did_you_mean(str(spelt), DTYPES) or " Use a NumPy name such as float32, or string."
        raise InputError(f"'{plain_name(tensor)}': '{spelt}' is not a dtype.{hint}")
    return name
