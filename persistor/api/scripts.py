"""The methods of Deeplearning4j's own TensorFlowPersistor class, so that its scripts keep running.

Such scripts write a fixture file by file, or hand over a TensorFlow 1 Session. The parts that need
TensorFlow are in `script_graphs`, which is imported only when a script calls one.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from persistor.compare import Tolerance
from persistor.errors import FixtureError, InputError, UsageError, did_you_mean
from persistor.files import file_digest, write_atomically
from persistor.fixtures.encodings import TEXT, encode_dtypes, read_dtypes
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.layout import (
    DTYPES_FILE,
    GRAPH_FILE,
    RECORD_FILE,
    Role,
    names_for,
    parse_tensor_file,
    stem_for,
    tensor_file,
)
from persistor.fixtures.record import (
    DamagedRecordError,
    Provenance,
    TensorRecord,
    encode_record,
    read_record,
)
from persistor.fixtures.store import Store, encode_tensor
from persistor.reports.sentences import sentence
from persistor.tensors import DTYPES, STRING, Arrays, as_array, dtype_name, is_inexact, plain_name

if TYPE_CHECKING:
    from persistor.graphdef.tensorflow import tf

PathLike = str | os.PathLike[str]
Feeds = Mapping[Any, ArrayLike]
"""Arrays by a tensor or by its name, as in a Session's `feed_dict`."""

_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, Iterator)
_ENDINGS = ("csv", "shape", "npy", "json")


class ScriptMethods(ABC):
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self._writers: dict[Path, _FileWriter] = {}
        self._placeholders: Sequence[object] = ()
        self._output_tensors: Sequence[object] = ()
        self._test_data: Feeds = {}
        self._session: tf.compat.v1.Session | None = None
        self._skip_boolean = False

    @abstractmethod
    def _name(self) -> str: ...

    @abstractmethod
    def _folder(self) -> Path: ...

    @abstractmethod
    def _writable_store(self) -> Store:
        """Raises a FixtureError if the fixture belongs to a manifest or another command."""

    @abstractmethod
    def _store(self, fixture: FixtureData, provenance: Provenance) -> FixtureData: ...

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
        self._writer().declare({name: _declared_dtype(name, kind) for name, kind in dtypes.items()})

    _save_input = save_input
    _save_intermediate = save_intermediate
    _save_predictions = save_predictions
    _save_node_dtypes = save_node_dtypes

    def _save_intermediate_nodes(self, input_dict: Feeds) -> dict[str, np.ndarray]:
        """Writes the intermediates of the folder's frozen graph."""
        return self._save_intermediate_nodes2(input_dict, self.load_frozen_graph())

    def _save_intermediate_nodes2(
        self, input_dict: Feeds, graph: "tf.Graph"
    ) -> dict[str, np.ndarray]:
        """Writes a graph's intermediates. Returns the outputs' values, by `node.index`."""
        from persistor.api.script_graphs import trace

        traced = trace(graph, input_dict, self._output_tensors)
        self._writer().declare(traced.input_dtypes)
        self._save(self._wanted(traced.intermediates), "prediction_inbw")
        return traced.outputs

    def load_frozen_graph(self, model_file: PathLike = GRAPH_FILE) -> "tf.Graph":
        """Loads a graph file from the fixture's folder, and keeps its names."""
        from persistor.api.script_graphs import load_graph

        return load_graph(self._folder() / model_file, prefix="")

    def load_external_graph(self, model_file: PathLike) -> "tf.Graph":
        """Loads any graph file, and puts `import/` before its names."""
        from persistor.api.script_graphs import load_graph

        return load_graph(Path(model_file), prefix="import")

    def write_frozen_graph_txt(self, model_file: PathLike = GRAPH_FILE) -> None:
        """Writes a text copy of a graph file in the fixture's folder, as frozen_graph.pbtxt."""
        from persistor.api.script_graphs import write_as_text

        write_as_text(self._folder() / model_file, self._folder() / "frozen_graph.pbtxt")

    def set_placeholders(self, placeholders: Sequence[object]) -> Self:
        self._placeholders = as_list(placeholders)
        return self

    def set_output_tensors(self, output_tensors: Sequence[object]) -> Self:
        self._output_tensors = as_list(output_tensors)
        return self

    def set_test_data(self, test_data: Feeds) -> Self:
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

        Returns the outputs' values, nested as the outputs are.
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

    def _save(self, tensors: Mapping[str, ArrayLike], kind: str) -> None:
        arrays = {name: as_array(values, name) for name, values in tensors.items()}
        self._writer().save(arrays, kind)

    def _writer(self) -> "_FileWriter":
        folder = self._writable_store().folder(self._name())
        return self._writers.setdefault(folder, _FileWriter(folder))


def as_list(value: object) -> list[object]:
    """A collection's items, nothing for None or False, and otherwise the one value."""
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, _COLLECTIONS) else [value]


@dataclass(frozen=True, eq=False)
class _Tensor:
    stem: str
    role: Role
    array: np.ndarray


class _FileWriter:
    """Adds tensors to one folder, and keeps its `dtypes` file and any record up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._declared: set[str] = set()
        self._owners: dict[tuple[str, Role], str] = {}

    def save(self, arrays: Mapping[str, np.ndarray], kind: str) -> None:
        """`kind` is the word before `.csv`. Readers ignore a file whose word names no role."""
        if not re.fullmatch(r"[\w-]+", kind):
            raise UsageError(f"name={kind!r} cannot be part of a file's name. Give one word.")
        if parsed := parse_tensor_file(f"tensor.{kind}.csv"):
            self._save_tensors(arrays, parsed[1])
            return
        for name, array in arrays.items():
            stem = stem_for(name, Role.PREDICTION)
            for file, content in encode_tensor(stem, Role.PREDICTION, array).items():
                write_atomically(self._folder / f"{stem}.{kind}{Path(file).suffix}", content)

    def _save_tensors(self, arrays: Mapping[str, np.ndarray], role: Role) -> None:
        dtypes = read_dtypes(self._folder / DTYPES_FILE)
        tensors = []
        for given, array in arrays.items():
            name = _tensor_name(given, role)
            stem = stem_for(name, role)
            if (owner := self._owners.setdefault((stem, role), name)) != name:
                raise FixtureError(
                    f"'{given}' and '{owner}' would share the file '{stem}'. Rename one."
                )
            # A line without files was declared in advance, perhaps by an earlier script.
            if stem in dtypes and not any(self._files(stem, any_role) for any_role in Role):
                self._declared.add(stem)
            if stem in self._declared and stem in dtypes:
                array = _as_declared(given, array, dtypes[stem])
            elif role is not Role.INPUT or array.dtype != np.float64:
                dtypes[stem] = dtype_name(array.dtype)
            elif not dtypes.get(stem, "").startswith("float"):
                # Scripts pass np.random.rand for a float32 placeholder, and rely on the default.
                dtypes.pop(stem, None)
            tensors.append(_Tensor(stem, role, array))
        self._write(tensors, dtypes)

    def declare(self, dtypes: Mapping[str, str]) -> None:
        """Sets dtypes by tensor name, and rewrites any values that Java would then misread."""
        stems = {stem_for(name, Role.PREDICTION): dtype for name, dtype in dtypes.items()}
        rewritten = []
        for stem, dtype in stems.items():
            for role in Role:
                path = self._folder / tensor_file(stem, role, "csv")
                if _takes_plain_digits(dtype) and path.is_file():
                    rewritten.append(_Tensor(stem, role, _reread(stem, path, dtype)))
        self._declared.update(stems)
        self._write(rewritten, read_dtypes(self._folder / DTYPES_FILE) | stems)

    def _files(self, stem: str, role: Role) -> set[Path]:
        paths = (self._folder / tensor_file(stem, role, ending) for ending in _ENDINGS)
        return {path for path in paths if path.is_file()}

    def _write(self, tensors: Sequence[_Tensor], dtypes: Mapping[str, str]) -> None:
        written = {}
        for tensor in tensors:
            files = encode_tensor(tensor.stem, tensor.role, tensor.array)
            for file, content in files.items():
                write_atomically(self._folder / file, content)
            for superseded in self._files(tensor.stem, tensor.role):
                if superseded.relative_to(self._folder).as_posix() not in files:
                    superseded.unlink()
            written[tensor] = list(files)
        write_atomically(self._folder / DTYPES_FILE, encode_dtypes(dtypes))
        self._amend_record(written, dtypes)

    def _amend_record(
        self, written: Mapping[_Tensor, list[str]], dtypes: Mapping[str, str]
    ) -> None:
        """Updates fixture.json, in case a script adds to a fixture that it stored whole."""
        try:
            record = read_record(self._folder)
        except DamagedRecordError:
            return
        if record is None:
            return
        tensors = {Path(known.file).with_suffix(""): known for known in record.tensors}
        digests = dict(record.files)
        for tensor, files in written.items():
            key, role = Path(files[0]).with_suffix(""), tensor.role
            old = tensors.get(key)
            name = old.name if old else names_for(tensor.stem, role)[0]
            default = None if role is Role.INPUT else Tolerance()
            tolerance = old.tolerance if old else default
            dtype = dtypes.get(tensor.stem, "float32")
            tensors[key] = TensorRecord(role, name, files[0], dtype, tensor.array.shape, tolerance)
            for ending in _ENDINGS:
                digests.pop(tensor_file(tensor.stem, role, ending), None)
            digests |= {file: file_digest(self._folder / file) for file in files}
        digests[DTYPES_FILE] = file_digest(self._folder / DTYPES_FILE)
        amended = replace(record, tensors=tuple(tensors.values()), files=digests)
        write_atomically(self._folder / RECORD_FILE, encode_record(amended))


def _declared_dtype(tensor: str, kind: Any) -> str:
    """Converts a dtype's name, or NumPy's or TensorFlow's object, to its name in `dtypes`."""
    word = getattr(kind, "name", kind)
    if isinstance(word, str) and word.removesuffix("_ref") in DTYPES:
        return word.removesuffix("_ref")
    try:
        # To TensorFlow and to Deeplearning4j, "float" is 32 bits.
        name = "float32" if word == "float" else dtype_name(np.dtype(kind))
    except TypeError:
        name = ""
    if name not in DTYPES:
        hint = did_you_mean(str(word), DTYPES) or " Use a NumPy name such as float32, or string."
        raise InputError(f"'{plain_name(tensor)}': '{word}' is not a dtype.{hint}")
    return name


def _tensor_name(name: str, role: Role) -> str:
    """Scripts name an intermediate by its file's stem, such as `block____relu.0`."""
    if role is Role.INTERMEDIATE:
        name = re.sub(r"\.(\d+)$", r":\1", name).replace("____", "/")
    return plain_name(name)


def _takes_plain_digits(dtype: str) -> bool:
    """The Java reader misreads `7.0` as an integer, and `1.0` as a boolean."""
    return dtype in DTYPES and DTYPES[dtype] != STRING and not is_inexact(DTYPES[dtype])


def _does_not_fit(name: str, dtype: str) -> InputError:
    return InputError(f"'{name}' is declared {dtype}, and its values do not fit. Convert them.")


def _as_declared(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    if not _takes_plain_digits(dtype):
        return array
    with np.errstate(all="ignore"):
        if array.dtype == STRING or not np.array_equal(cast := array.astype(dtype), array):
            raise _does_not_fit(name, dtype)
    return cast


def _reread(name: str, path: Path, dtype: str) -> np.ndarray:
    try:
        return TEXT.read(path, DTYPES[dtype])
    except FixtureError as error:
        raise _does_not_fit(name, dtype) from error
