"""A model that is a frozen graph. Checkpoints, SavedModels and functions build on it."""

import glob
import os
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path

from persistor.errors import ModelError, did_you_mean, listed
from persistor.execution.intermediates import TensorRunner, intermediate_names
from persistor.files import shown
from persistor.graphdef.causes import ReadsFiles
from persistor.graphdef.effects import (
    TRUST_REMEDY,
    SideEffect,
    check_side_effects,
    file_reads,
    side_effect,
)
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import input_specs, likely_outputs, tensor_spec
from persistor.graphdef.known_values import KnownValues
from persistor.graphdef.outlines import Weights
from persistor.graphdef.saturation import End, find_ends
from persistor.graphdef.state import state_pairs, without_next_state
from persistor.graphdef.variables import VARIABLES, session_state
from persistor.models.causes import TrainingMode
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions
from persistor.models.training_mode import switches, training_mode
from persistor.results import Cause
from persistor.tensors import Arrays, TensorSpec, find_name, join_name, split_name

_INDIVISIBLE_PADDING = re.compile(r"padded_shape\[\d\]=\d+ is not divisible")


class FileAccess:
    """Decides which files a graph may read, and keeps a list of the files that it did read.

    What a graph reads ends up in a golden, which is committed and shared. So a model from a file
    may read only files that are not hidden, under its own folder, the manifest's folder or the
    working directory. The user can allow others with `depends` or `trust`.
    """

    def __init__(self, options: OpenOptions) -> None:
        self.files: tuple[Path, ...] = ()
        self.warnings: tuple[ReadsFiles, ...] = ()
        self._options = options
        self._is_trusted = options.trust or options.folder is None

    def check_graph(self, graph: Graph, outputs: Sequence[str], fed: Collection[str]) -> None:
        """Checks each file that is read to compute `outputs`, and adds it to `self.files`."""
        reads = file_reads(graph, outputs, fed)
        if not self._is_trusted and (op := next((r.op for r in reads if r.is_computed), None)):
            raise ModelError(
                f"the model's {op} op reads a path that the graph computes, so the content of any "
                f"file could end up in the golden. {TRUST_REMEDY}"
            )
        paths = (path.removeprefix("file://") for read in reads for path in read.paths)
        for path in paths:
            # Some ops take a glob, and others take the same characters literally.
            matches = [path, *sorted(glob.glob(path))] if "\0" not in path else []  # noqa: PTH207
            self.check_files(map(Path, filter(os.path.isfile, matches)))
        self.warnings = tuple(dict.fromkeys([*self.warnings, *reads]))

    def check_files(self, files: Iterable[Path]) -> None:
        """Adds `files` to `self.files`. Raises a ModelError if the graph may not read a file."""
        absolute = [_normalised(file) for file in files]
        for file in absolute:
            if not (self._is_trusted or self._may_read(file)):
                raise ModelError(
                    f"the model reads {shown(file)}, whose content could end up in the golden. The "
                    "file is hidden, or is outside the model's folder and your project's folder. "
                    "To allow this, add the file to the entry's `depends`, or pass --trust "
                    "(trust=True in Python)."
                )
        self.files = tuple(dict.fromkeys([*self.files, *absolute]))

    def _may_read(self, file: Path) -> bool:
        options = self._options
        if any(file.resolve().is_relative_to(path.resolve()) for path in options.depends):
            return True
        # A link may be in the file's path, in the folder's path, or in both, so we try each form.
        return any(
            not any(part.startswith(".") for part in path.relative_to(root).parts)
            for folder in filter(None, [options.folder, *options.project_folders])
            for root in (_normalised(folder), folder.resolve())
            for path in (file, file.parent.resolve() / file.name)
            if path.is_relative_to(root)
        )


def _normalised(path: Path) -> Path:
    """Returns `path` as an absolute path without `..`. Symlinks after the last `..` are kept."""
    end = max((place + 1 for place, part in enumerate(path.parts) if part == ".."), default=0)
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])


class GraphModel:
    """A `Model` for a TensorFlow graph. Tensor names are looked up in `graph`.

    `run` executes the graph that `freeze` returns. Subclasses with variables override `freeze`.
    """

    runs_frozen_graph = True
    built_to_train = False
    warnings: tuple[Cause, ...] = ()

    def __init__(
        self, graph: Graph, label: str, options: OpenOptions, data: bytes | None = None
    ) -> None:
        self.graph = graph
        self.label = label
        self.options = options
        self.weights = Weights() if options.outline else None
        self.file_access = FileAccess(options)
        self._data = data
        self._carried: Arrays = {}
        self._whole: dict[tuple[str, ...], FrozenGraph] = {}
        self._runners: dict[Hashable, tuple[TensorRunner, list[str]]] = {}
        self._calls_python = False
        self._open_inputs: dict[Hashable, list[TensorSpec]] = {}
        self._modes: dict[Hashable, TrainingMode | None] = {}

    def own_outputs(self) -> list[str]:
        return likely_outputs(without_next_state(self.graph))

    def find_input(self, name: str) -> TensorSpec:
        node, index = self._find(name, is_input=True)
        return tensor_spec(self.graph, self.graph.nodes[node], index)

    def find_output(self, name: str) -> str:
        return join_name(*self._find(name, is_input=False))

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        if (key := (frozenset(fed), tuple(outputs))) not in self._open_inputs:
            self._open_inputs[key] = input_specs(self.graph, self._with_updates(outputs, fed), fed)
        return list(self._open_inputs[key])

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        key = (frozenset(inputs), tuple(outputs), tuple(intermediates))
        if key not in self._runners:
            self._runners[key] = self._new_runner(inputs, outputs, intermediates)
        tensors, inner = self._runners[key]
        tensors.runner.carried = self._carried
        try:
            values, left_out = tensors.run(inputs)
        except ModelError as error:
            graph = self.freeze(inputs, outputs).graph
            raise ModelError(_explain(str(error), graph, inputs, outputs, self.label)) from error
        self._carried = tensors.runner.carried
        mode = self._training_mode(inputs, outputs)
        notes = (mode,) if mode else ()
        return Computed(
            {name: values[name] for name in outputs},
            {name: values[name] for name in inner if name not in left_out},
            left_out,
            repairs=tuple(tensors.runner.repairs),
            notes=notes,
            warnings=(*self.warnings, *self.file_access.warnings, *notes),
            files=self.file_access.files,
        )

    def ends(self, fed: Collection[str], outputs: Sequence[str]) -> list[End] | None:
        return find_ends(self.graph, {name: name for name in outputs}, fed)

    def has_state(self, fed: Collection[str], outputs: Sequence[str]) -> bool:
        frozen = self.freeze(fed, outputs)
        return bool(frozen.state or session_state(frozen.graph, outputs, fed))

    def reset(self) -> bool:
        self._carried = {}
        for tensors, _ in self._runners.values():
            tensors.reset()
        return not self._calls_python

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        state = state_pairs(self.graph, outputs, fed)
        if (key := tuple(state)) not in self._whole:
            self._whole[key] = FrozenGraph(self.graph, self._data or self.graph.to_bytes(), state)
        return self._whole[key]

    def close(self) -> None:
        self._whole, self._carried = {}, {}
        if self.weights:
            self.weights.release()
        while self._runners:
            tensors, _ = self._runners.popitem()[1]
            tensors.close()

    def _with_updates(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        """Returns `outputs`, and the nodes of `graph` that update the state behind them."""
        return [*outputs, *state_pairs(self.graph, outputs, fed).values()]

    def _new_runner(
        self, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
    ) -> tuple[TensorRunner, list[str]]:
        """Checks that the graph may run. Returns its runner, and the intermediates for `globs`."""
        frozen = self.freeze(fed, outputs)
        graph, fetched = frozen.graph, [*outputs, *frozen.state.values()]
        if not self.options.trust:
            check_side_effects(graph, fetched, fed)
        elif SideEffect.PYTHON in map(side_effect, graph.executed(fetched, fed)):
            self._calls_python = True
        self.file_access.check_graph(graph, fetched, fed)
        if unfed := [s.name for s in self.open_inputs(outputs, fed) if not s.has_default]:
            raise ModelError(
                f"the outputs of {self.label} also need {listed(unfed)}. Add each of these to "
                "the entry's `inputs`."
            )
        inner = intermediate_names(graph, fed, outputs, globs) if globs else []
        return TensorRunner(graph, fed, outputs, inner), inner

    def _training_mode(self, inputs: Arrays, outputs: Sequence[str]) -> TrainingMode | None:
        known = switches(inputs)
        key = (tuple(outputs), frozenset((name, repr(value)) for name, value in known.items()))
        if key not in self._modes:
            graph = self.freeze(inputs, outputs).graph
            self._modes[key] = training_mode(
                graph, known, outputs, count_random_ops=self.built_to_train
            )
        return self._modes[key]

    def _own_inputs(self) -> list[str]:
        return [spec.name for spec in input_specs(self.graph)]

    def _find(self, name: str, *, is_input: bool) -> tuple[str, int]:
        wanted, index = split_name(name)
        node = find_name(wanted, self.graph.nodes)
        if node is None:
            kind = "inputs" if is_input else "likely outputs"
            own = self._own_inputs() if is_input else self.own_outputs()
            bare = wanted.removeprefix("graph/")
            scoped = [known for known in self.graph.nodes if known.endswith(f"/{bare}")]
            hint = f" Did you mean '{scoped[0]}'?" if len(scoped) == 1 else did_you_mean(bare, own)
            hint = hint or did_you_mean(bare, self.graph.nodes)
            raise ModelError(
                f"no tensor '{name}' in {self.label}.{hint} The model's {kind}: {listed(own)}. Use "
                f"one of these names, or find another with `persistor inspect {self.label}`."
            )
        types = self.graph.output_types(self.graph.nodes[node])
        if types is not None and index >= len(types):
            raise ModelError(
                f"no tensor '{name}' in {self.label}: '{node}' ({self.graph.nodes[node].op}) has "
                f"{len(types)} output(s), counted from 0. Use a lower number after the colon."
            )
        return node, index


def _explain(message: str, graph: Graph, inputs: Arrays, outputs: Sequence[str], label: str) -> str:
    """Returns the message for a failed run, with a remedy if the error has a known cause."""
    variables = [n.name for n in graph.needed(outputs, inputs) if n.op in VARIABLES]
    if variables and re.search("uninitiali[sz]ed|Could not find variable", message):
        return (
            f"{label} is not frozen: it has no values for variables such as '{variables[0]}'. Use "
            "the model's checkpoint or SavedModel instead."
        )
    if "Table not initialized" in message:
        return (
            f"{label} is not fully frozen: nothing fills its lookup table before use. Use the "
            "model's checkpoint or SavedModel instead, or return a tf.function from a builder."
        )
    advice = _oversized_image(graph, inputs, message)
    return f"{advice} {message}" if advice else message


def _oversized_image(graph: Graph, inputs: Arrays, message: str) -> str | None:
    """Returns advice if an image exceeds the size to which the graph pads images (DeepLab)."""
    images = {name: array for name, array in inputs.items() if array.ndim == 4}
    if not images:
        return None
    name = max(images, key=lambda name: max(images[name].shape[1:3]))
    height, width = images[name].shape[1:3]
    found = f"the image '{name}' ({height} x {width}) is too large for this graph"
    remedy = "Shrink the image: the option `preprocess: deeplab` scales its longest side to 513."
    limits = _padded_sizes(graph)
    if limits and max(height, width) > max(limits) and re.search("shape|dimension", message, re.I):
        return f"{found}, which takes at most {max(limits)} pixels a side. {remedy}"
    if _INDIVISIBLE_PADDING.search(message):
        return f"{found}, or not of the size that it was exported for. {remedy}"
    return None


def _padded_sizes(graph: Graph) -> list[int]:
    """Returns the sizes that the graph pads images to, found as `max(size - shape[i], 0)`."""
    values = KnownValues(graph, {}, use_defaults=False)
    sizes = []
    for node in graph:
        if node.op == "Maximum" and values.number(node.input[1]) == 0:
            shortfall = values.source(node.input[0])
            if shortfall.op != "Sub":
                continue
            is_side = values.source(shortfall.input[1], ["StridedSlice"]).op == "Shape"
            if is_side and (size := values.number(shortfall.input[0])):
                sizes.append(int(size))
    return sizes
