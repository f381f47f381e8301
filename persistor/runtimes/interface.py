"""What every runtime offers: convert a graph to a model file, and open a model file as a session.

`replay` converts a fixture's graph and opens the result. A target is a file that the user has
already converted, so it is only opened. This module does not load TensorFlow.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from persistor.errors import ModelError, PersistorError, listed
from persistor.results import Cause
from persistor.runtimes import UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.file_graph import FileGraph, Precision
from persistor.tensors import DTYPES, Arrays, Shape, dtype_name, is_inexact, shape_text, split_name
from persistor.urls import public_text

if TYPE_CHECKING:
    from persistor.execution.subgraphs import Subgraph
    from persistor.models.protocol import Model


Explainer = Callable[[str, "Subgraph"], PersistorError | None]
"""A function that turns a runtime's error text into a more precise error, or returns None."""


@dataclass(frozen=True)
class Quantisation:
    """The parameters of a quantised tensor. The integer `q` means `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Quantises `values` like ONNX's QuantizeLinear, but does not clip or cast the result."""
        with np.errstate(all="ignore"):
            steps = np.rint(self._in_steps(values.astype(np.float32)))
        return np.asarray(np.nan_to_num(steps).astype(np.float64) + self.zero_point)

    def _in_steps(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values / np.float32(self.scale))

    def __str__(self) -> str:
        return f"scale {self.scale:.6g}, zero point {self.zero_point}"


@dataclass(frozen=True)
class Port:
    """An input or output of a model file. A field is None if the file does not declare it."""

    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    aliases: tuple[str, ...] = ()
    """Other names of the input or output, such as its tensor name if `name` is a signature key."""
    quantisation: Quantisation | None = None
    is_optional: bool = False
    index: int | None = None
    """The position that an app uses for this input or output. None if it must use the name."""

    def __str__(self) -> str:
        dtype = "" if self.dtype is None else f"{dtype_name(self.dtype)} "
        return f"'{self.name}' ({dtype}{shape_text(self.shape)})"


@dataclass(frozen=True)
class ModelFile:
    """A model in a runtime's own format, and the tensors that the caller will look for in it."""

    path: Path | None = None
    inputs: Sequence[str] = ()
    outputs: Mapping[str, str] = field(default_factory=dict)
    """Maps each requested output to the name of its expected dtype, as in `{"y": "float32"}`."""
    signature: str | None = None
    default_signature: str | None = None
    """The signature to use if the file has several and `signature` is None."""
    is_inspected: bool = False
    """Whether the model is opened only to describe it. Any of its signatures will then do."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """The files of a model that has several, by the names that the manifest gives them."""

    # `Backend.convert` sets these four fields. Its result stays in memory and has no `path`.
    content: object = None
    source: "Subgraph | None" = None
    input_names: Mapping[str, str] | None = None
    """Maps input names in `source` to those in the converted model. None if they are equal."""
    output_names: Mapping[str, str] | None = None

    # These four are for TensorFlow's files, in which every inner tensor also has a name.
    inner_inputs: bool = False
    """Whether a name in `inputs` may match a tensor inside the graph, not only a model input."""
    inner_outputs: bool = False
    explicit_names: Collection[str] = ()
    """Tensor names that the user chose for this file. They may match any tensor of the graph."""
    loader: "Callable[[], contextlib.AbstractContextManager[Model]] | None" = None
    """A function that opens `path` with the caller's options, such as custom Keras objects."""

    @classmethod
    def from_graph(
        cls,
        source: "Subgraph",
        content: object = None,
        input_names: Mapping[str, str] | None = None,
        output_names: Mapping[str, str] | None = None,
    ) -> Self:
        return cls(
            inputs=list(source.inputs),
            outputs={name: _declared_dtype(source, name) for name in source.outputs},
            content=content,
            source=source,
            input_names=input_names,
            output_names=output_names,
        )

    @property
    def subgraph(self) -> "Subgraph":
        """Returns the graph that this model was converted from. Raises if there is none."""
        if self.source is None:
            raise UnsupportedError(reason="this runtime is only for `replay`; no target can use it")
        return self.source

    def feeds(self, inputs: Arrays) -> Arrays:
        """Renames the arrays in `inputs` from the graph's names to this file's names."""
        names = self.input_names
        return inputs if names is None else {own: inputs[name] for name, own in names.items()}


def _declared_dtype(source: "Subgraph", tensor: str) -> str:
    types = source.graph.output_types(source.graph.producer(tensor)) or []
    index = split_name(tensor)[1]
    # A quantised type such as qint8 is stored as the integer type that it wraps.
    return types[index].name.removeprefix("q") if index < len(types) else "unknown"


class Session(ABC):
    """An opened model. Use it in a `with` statement."""

    inputs: Sequence[Port] | None = None
    """The inputs that the model declares. None if it declares none, and accepts any inputs."""
    outputs: Sequence[Port] = ()
    """The outputs that the model declares. `run` may return others too."""
    signatures: Sequence[str] = ()
    """The names of the model's signatures, starting with the one that the session runs."""
    narrowed: Mapping[str, str] = {}
    """Maps each dtype that the runtime lacks to the one that it uses, such as int64 to int32."""
    notes: tuple[Cause, ...] = ()
    """Notes for the report on the changes that were needed to run the model, such as a cast."""
    warnings: tuple[Cause, ...] = ()
    repairs: tuple[Cause, ...] = ()

    @property
    def has_inner_tensors(self) -> bool:
        return self.file_graph() is not None

    @property
    def precision(self) -> Precision | None:
        """The least precise format of the model's weights and tensors. None if it is not known."""
        graph = self.file_graph()
        return graph.precision() if graph else None

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Runs the model, and returns its outputs by name. Later runs do not overwrite the arrays.

        A model with state starts from the state that its previous run left.
        """

    def reset(self) -> None:  # noqa: B027 (most runtimes keep no state)
        """Resets the model to the state that it had when it was opened."""

    def file_graph(self) -> FileGraph | None:
        """Returns the ops and inner tensors of the model file, if the runtime can show them."""
        return None

    def is_folded(self) -> bool:
        """Returns whether the converter precomputed all outputs. Valid only after `run`."""
        return False

    def close(self) -> None:  # noqa: B027 (most runtimes hold nothing but memory)
        """Frees the session's resources."""

    def add_notes(self, notes: Iterable[Cause]) -> None:
        self.notes = tuple(dict.fromkeys([*self.notes, *notes]))

    def restore_dtypes(
        self, arrays: Arrays, declared: Mapping[str, str], narrowed: Mapping[str, str]
    ) -> Arrays:
        """Casts each output from the dtype that the runtime computes in to its `declared` dtype.

        An output that does not fit keeps its dtype, and so fails the comparison.
        """
        restored = dict(arrays)
        for name, values in arrays.items():
            wanted = declared.get(name, "")
            if wanted not in DTYPES or narrowed.get(wanted) != dtype_name(values.dtype):
                continue
            if (cast := cast_if_safe(values, DTYPES[wanted])) is None:
                self.add_notes([NoteKind.OUTPUT_DOES_NOT_FIT.of(name, wanted)])
                continue
            restored[name] = cast
            if not np.array_equal(cast.astype(values.dtype), values, is_inexact(values.dtype)):
                self.add_notes([NoteKind.OUTPUT_ROUNDED.of(name, wanted)])
        return restored

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(ABC):
    """The base class of runtimes. A runtime raises UnsupportedError for a model it cannot run."""

    is_reference = False
    """True for TensorFlow itself, which made the goldens."""

    def convert(self, subgraph: "Subgraph") -> ModelFile:
        """Returns `subgraph` in the runtime's format. By default, no conversion is needed."""
        return ModelFile.from_graph(subgraph)

    @abstractmethod
    def open(self, file: ModelFile) -> Session: ...


def cast_if_safe(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Casts numbers, or returns None if that would change a value by more than float rounding.

    A cast that wraps, truncates or overflows could turn a wrong answer into the golden.
    """
    if "O" in (values.dtype.kind, dtype.kind) or (values.dtype.kind == "c" and dtype.kind != "c"):
        return values if values.dtype == dtype else None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        changed = np.isfinite(values) & ~np.isfinite(cast) if is_inexact(dtype) else cast != values
    return None if np.any(changed) else cast


def distinct_names(names: Sequence[str]) -> list[str]:
    """Makes empty or repeated names unique by adding their position: `a, a` becomes `a#0, a#1`."""
    return [
        name if name and names.count(name) == 1 else f"{name}#{position}"
        for position, name in enumerate(names)
    ]


@contextlib.contextmanager
def native_errors(runtime: str, explain: Explainer, verb: str, file: ModelFile) -> Iterator[None]:
    """Turns any exception of a runtime's library into a PersistorError with a one-line message."""
    try:
        yield
    except (PersistorError, MemoryError):
        raise
    except Exception as error:
        explained = explain(str(error), file.source) if file.source else None
        failure = f"cannot {verb} {file.path.name}" if file.path else "fails"
        raise explained or ModelError(f"{runtime} {failure}: {one_line(error)}.") from error


def one_line(message: object) -> str:
    """Puts a native library's message on one line, and removes its source file locations."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:?", "", str(message))
    text = re.sub(r"\S+\.(cc|cpp|h|hpp):\d+:?", "", text)
    text = re.sub(r"<unknown>:0: (note: .*|error: loc\(.*?\)+:)", "", text, flags=re.DOTALL)
    return " ".join(public_text(text).split())[:400].rstrip(".")


def depends_on_inputs(
    steps: Iterable[tuple[bool, Iterable[object], Iterable[object]]], inputs: Iterable[object]
) -> bool:
    """Returns whether a converted model computes anything from its inputs.

    `steps` has an item for each op, in the order of execution: whether the op computes (and does
    not just copy), the tensors that it reads, and the tensors that it writes.
    """
    live = set(inputs)
    for computes, reads, writes in steps:
        if not live.isdisjoint(reads):
            if computes:
                return True
            live.update(writes)
    return False


@dataclass(frozen=True)
class Answer:
    """What a runtime computed in one run of a graph."""

    arrays: Arrays
    """The outputs that the runtime returned. The keys are their names in the TensorFlow graph."""
    is_folded: bool
    repairs: tuple[Cause, ...]
    notes: tuple[Cause, ...] = ()
    narrowed: Mapping[str, str] = field(default_factory=dict)


def run_once(backend: Backend, subgraph: "Subgraph") -> Answer:
    """Converts `subgraph` for `backend`, and runs it on `subgraph.inputs`."""
    return run_converted(backend, backend.convert(subgraph))


def run_converted(backend: Backend, file: ModelFile) -> Answer:
    """Runs `file`, a result of `backend.convert`, on the input arrays of its source graph."""
    [answer] = run_in_order(backend, file, [file.subgraph.inputs], {})
    return answer


def run_in_order(
    backend: Backend, file: ModelFile, runs: Iterable[Arrays], state: Mapping[str, str]
) -> Generator[Answer, None, None]:
    """Opens `file` once, and yields the answer for each of `runs`, which are the graph's inputs.

    `state` maps an input to the output that feeds it in the next run. The runtime gets back its
    own values for that output, as it would in an application.
    """
    carried: Arrays = {}
    is_folded = None
    with backend.open(file) as session:
        for inputs in runs:
            arrays = session.run(file.feeds({**inputs, **carried}))
            if file.output_names is not None:
                arrays = {name: arrays[own] for name, own in file.output_names.items()}
            if is_folded is None:  # Some runtimes walk their whole model to answer this.
                is_folded = session.is_folded()
            narrowed = (NoteKind.COMPUTED_IN.of(*pair) for pair in session.narrowed.items())
            notes = (*narrowed, *session.notes)
            yield Answer(arrays, is_folded, session.repairs, notes, session.narrowed)
            if lacking := sorted(set(state.values()) - arrays.keys()):
                raise ModelError(
                    f"the runtime did not return {listed(lacking)}, which is the state for the "
                    "next run. Return every output that is asked for."
                )
            carried = {name: arrays[output] for name, output in state.items()}
