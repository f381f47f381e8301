"""Runs models on LiteRT (TensorFlow Lite). TensorFlow is loaded only to convert a graph."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypedDict, cast

import numpy as np

from persistor.errors import PersistorError, did_you_mean, import_extra, listed
from persistor.runtimes import SignatureError, UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.interface import (
    Backend,
    ModelFile,
    Port,
    Quantisation,
    Session,
    distinct_names,
    native_errors,
    one_line,
)
from persistor.runtimes.litert_graph import LiteRtGraph
from persistor.tensors import STRING, Arrays, as_array

if TYPE_CHECKING:
    from ai_edge_litert.schema_py_generated import Model as FlatModel

    from persistor.execution.subgraphs import Subgraph

_DEFAULT_SIGNATURE = "serving_default"
_DELEGATE_ERROR = "(TfLiteXNNPackDelegate) failed to prepare"
_EMPTY_TENSOR_ERROR = "Invalid tensor size"
_NO_SUCH_DTYPE = re.compile(r"(?:TensorFlow type `<dtype: '|element type '!tf_type\.(?=q))(\w+)")


class _TensorDetails(TypedDict):
    name: str
    index: int
    dtype: type[np.generic]
    shape: np.ndarray
    shape_signature: np.ndarray
    quantization: tuple[float, int]


class _LiteRtQuantisation(Quantisation):
    def _in_steps(self, values: np.ndarray) -> np.ndarray:
        # LiteRT's Quantize op multiplies by the reciprocal, which can round to another level.
        return np.asarray(values * (np.float32(1) / np.float32(self.scale)))


class _LiteRt(Backend):
    def convert(self, subgraph: "Subgraph") -> ModelFile:
        from persistor.graphdef.tensorflow import tf
        from persistor.runtimes.preparing import (
            add_output_nodes,
            fix_list_shapes,
            with_input_ranks,
        )

        proto, fed = with_input_ranks(subgraph), list(subgraph.inputs)
        fix_list_shapes(proto, subgraph.inputs)
        names = [f"{name}:0" for name in (*fed, *add_output_nodes(proto, subgraph.outputs))]
        with _errors("convert", ModelFile(source=subgraph)):
            with tf.Graph().as_default():
                tensors = tf.import_graph_def(proto, return_elements=names, name="")
            # By default the converter allows no Flex ops. They would run TensorFlow's own kernels.
            converter = tf.compat.v1.lite.TFLiteConverter
            content = converter(proto, tensors[: len(fed)], tensors[len(fed) :]).convert()
            main = _parse(content).Subgraphs(0)
            inputs = [main.Tensors(main.Inputs(n)) for n in range(main.InputsLength())]
            outputs = [main.Tensors(main.Outputs(n)) for n in range(main.OutputsLength())]
            renamed = [
                dict(zip(own, distinct_names([t.Name().decode() for t in ends]), strict=True))
                for own, ends in ((fed, inputs), (subgraph.outputs, outputs))
            ]
        return ModelFile.from_graph(subgraph, content, *renamed)

    def open(self, file: ModelFile) -> Session:
        with _errors("open", file):
            return _LiteRtSession(file)


class _LiteRtSession(Session):
    def __init__(self, file: ModelFile, **options: object) -> None:
        self._litert = import_extra("ai_edge_litert.interpreter", "litert")
        self._file, self._has_run = file, False
        model = {"model_path": str(file.path)} if file.path else {"model_content": file.content}
        self._options = {"num_threads": 1, **model, **options}
        self._load()
        keys = list(self._interpreter.get_signature_list())
        self._signature = _choose_signature(keys, file)
        self.signatures = sorted(keys, key=lambda key: key != self._signature)
        fed, fetched = self._details()
        self._fed, self._fetched = (
            {name: details["index"] for name, details in side.items()} for side in (fed, fetched)
        )
        main = self._model.Subgraphs(self._subgraph_index)
        self.inputs = self._ports(fed, [*map(main.Inputs, range(main.InputsLength()))])
        self.outputs = self._ports(fetched, [*map(main.Outputs, range(main.OutputsLength()))])

    def run(self, feeds: Arrays) -> Arrays:
        self._has_run = True
        try:
            self._invoke(feeds)
            return {name: self._read(index) for name, index in self._fetched.items()}
        except Exception as error:
            if _DELEGATE_ERROR not in str(error):
                # Entering this block for every run would take as long as a small model does.
                with _errors("run", self._file):
                    raise
            self._turn_delegate_off(str(error))
        return self.run(feeds)

    def reset(self) -> None:
        if not (self._has_run and self._graph.has_state):
            return
        with _errors("reset", self._file):
            if self._graph.must_reload_to_reset:
                self._load()
            else:
                self._interpreter.reset_all_variables()
        self._has_run = False

    def file_graph(self) -> LiteRtGraph:
        return self._graph

    def is_folded(self) -> bool:
        read = {tensor for op in self._graph.ops for tensor in op.inputs}
        return read.isdisjoint(self._graph.inputs.values())

    @functools.cached_property
    def _content(self) -> bytes | np.ndarray:
        path = self._file.path
        return (
            np.memmap(path, mode="r").view(np.ndarray) if path else cast(bytes, self._file.content)
        )

    @functools.cached_property
    def _model(self) -> "FlatModel":
        """The parsed .tflite file. It has details that the interpreter does not report."""
        return _parse(self._content)

    @functools.cached_property
    def _graph(self) -> LiteRtGraph:
        # A delegate would hide the tensors between the ops that it takes over.
        options = {**self._plain_kernels(), "experimental_preserve_all_tensors": True}
        open_traced = functools.cache(functools.partial(_LiteRtSession, self._file, **options))

        def fetch(feeds: Arrays, tensors: Mapping[str, int]) -> Arrays:
            open_traced().reset()
            open_traced().run(feeds)
            return open_traced()._read_kept(tensors)

        return LiteRtGraph(self._content, self._subgraph_index, self._fed, self._fetched, fetch)

    @functools.cached_property
    def _subgraph_index(self) -> int:
        signatures = map(self._model.SignatureDefs, range(self._model.SignatureDefsLength()))
        indices = {(s.SignatureKey() or b"").decode(): s.SubgraphIndex() for s in signatures}
        return int(indices.get(self._signature or "", 0))

    def _load(self) -> None:
        self._interpreter = self._litert.Interpreter(**self._options)
        self._allocated: dict[str, tuple[int, ...]] | None = None

    def _details(self) -> tuple[Mapping[str, _TensorDetails], Mapping[str, _TensorDetails]]:
        """Returns the details of the inputs and of the outputs, by name."""
        lite = self._interpreter
        if self._signature is None:
            return _by_name(lite.get_input_details()), _by_name(lite.get_output_details())
        runner = lite.get_signature_runner(self._signature)
        return runner.get_input_details(), runner.get_output_details()

    def _ports(self, tensors: Mapping[str, _TensorDetails], order: list[int]) -> list[Port]:
        """Returns a port for each of `tensors`, sorted by where `order` lists its tensor index."""
        places = {name: order.index(details["index"]) for name, details in tensors.items()}
        # An app can reach the tensors of any other subgraph only by their names.
        return [
            replace(self._port(name, tensors[name]), index=None if self._subgraph_index else place)
            for name, place in sorted(places.items(), key=lambda item: item[1])
        ]

    def _port(self, name: str, details: _TensorDetails) -> Port:
        dtype, (scale, zero_point) = _dtype(details), details["quantization"]
        shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
        # The interpreter reports the same empty shape for a scalar and for an unknown rank.
        has_rank = bool(shape) or (
            self._model.Subgraphs(self._subgraph_index).Tensors(details["index"]).HasRank()
        )
        steps = _LiteRtQuantisation(scale, zero_point) if scale and dtype.kind in "iu" else None
        return Port(name, dtype, shape if has_rank else None, (details["name"],), steps)

    def _read_kept(self, tensors: Mapping[str, int]) -> Arrays:
        """Returns by name the tensors with these indices, except any that the last run skipped."""
        kept = {}
        for name, index in tensors.items():
            with contextlib.suppress(ValueError):
                kept[name] = self._interpreter.get_tensor(index, self._subgraph_index)
        return kept

    def _invoke(self, feeds: Arrays) -> None:
        lite, shapes = self._interpreter, {name: values.shape for name, values in feeds.items()}
        if self._subgraph_index:  # Only a signature runner can run any other subgraph.
            try:
                lite.get_signature_runner(self._signature)(**feeds)
            except ValueError as error:
                if _EMPTY_TENSOR_ERROR not in str(error):  # The model ran, and an output is empty.
                    raise
            return
        if shapes != self._allocated:
            if unfed := self._fed.keys() - feeds.keys():
                raise ValueError(f"no value was given for the input {listed(sorted(unfed))}")
            self._allocated = None
            for name, shape in shapes.items():
                lite.resize_tensor_input(self._fed[name], shape)
            lite.allocate_tensors()
            self._allocated = shapes
        for name, values in feeds.items():
            lite.set_tensor(self._fed[name], values)
        lite.invoke()

    def _read(self, index: int) -> np.ndarray:
        try:
            return as_array(self._interpreter.get_tensor(index, self._subgraph_index))
        except ValueError:  # `get_tensor` cannot return an empty tensor.
            tensors = self._interpreter.get_tensor_details(self._subgraph_index)
            [details] = (details for details in tensors if details["index"] == index)
            if 0 not in details["shape"]:
                raise
            return np.empty(details["shape"], _dtype(details))

    def _plain_kernels(self) -> dict[str, object]:
        plain = self._litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return {"experimental_op_resolver_type": plain}

    def _turn_delegate_off(self, error: str) -> None:
        # XNNPACK accepts some ops of older files at first, and rejects them when it prepares.
        self._options |= self._plain_kernels()
        self._load()
        reason = error.partition("Node number")[0].strip() or error
        self.add_notes([NoteKind.WITHOUT_DELEGATE.of(reason)])


def _parse(content: object) -> "FlatModel":
    return import_extra("ai_edge_litert.schema_py_generated", "litert").Model.GetRootAs(content)


def _dtype(details: _TensorDetails) -> np.dtype:
    return STRING if details["dtype"] is np.bytes_ else np.dtype(details["dtype"])


def _by_name(tensors: Sequence[_TensorDetails]) -> dict[str, _TensorDetails]:
    return dict(zip(distinct_names([tensor["name"] for tensor in tensors]), tensors, strict=True))


def _choose_signature(keys: Sequence[str], file: ModelFile) -> str | None:
    if file.signature is None and len(keys) < 2:
        return next(iter(keys), None)
    chosen = file.signature or file.default_signature or _DEFAULT_SIGNATURE
    if chosen not in keys:
        if file.is_inspected and file.signature is None:
            return keys[0]
        setting = "--signature" if file.is_inspected else "the target's `signature`"
        raise SignatureError(
            f"{file.path.name if file.path else 'the model'} has no signature '{chosen}'."
            f"{did_you_mean(chosen, keys)} Set {setting} to one of: {listed(keys)}."
        )
    return chosen


def _explain(text: str, subgraph: "Subgraph") -> PersistorError | None:
    from persistor.runtimes.preparing import ops_taking, unsupported_dtype

    graph = subgraph.graph
    if lacking := re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text):
        forms = listed(dict.fromkeys(re.findall(r"^\ttf\.(\w+\(.*?\)) ->", text, re.MULTILINE)), 2)
        return UnsupportedError(*lacking, reason=f"LiteRT has no built-in op for {forms}")
    if re.search(r"Failed to convert element type '!tf_type\.\w+ref'", text):
        ops = ops_taking(graph, lambda port: port.is_ref)
        return UnsupportedError(*ops, reason="LiteRT has no reference types")
    if found := _NO_SUCH_DTYPE.search(text):
        return unsupported_dtype(graph, found[1], "LiteRT")
    if found := re.search(r"'tf\.(\w+)' (op is|that was explicitly marked) illegal", text):
        return UnsupportedError(found[1], reason="LiteRT's converter rejects this op")
    if "IsPowerOfTwo(fft_length" in text:
        ops = [node.op for node in graph if "FFT" in node.op]
        return UnsupportedError(*ops, reason="LiteRT needs FFT lengths to be powers of two")
    if found := re.search(r'"(\w+):".*?(tfl\.\w+). op operand #\d+ must be .*but got (.*)', text):
        return UnsupportedError(found[1], reason=f"{found[2]} takes no {found[3]}")
    if found := re.search(r"'tf\.(\w+)' op (requires element_shape to be static)", text):
        return UnsupportedError(found[1], reason=f"LiteRT {found[2]}")
    if "Control Flow V1 ops" in text:
        ops = [node.op for node in graph if node.op in ("Enter", "Switch", "Merge")]
        return UnsupportedError(*ops, reason="LiteRT cannot convert this control flow")
    if found := re.search(r"(.*not (?:currently )?support.*)Node number \d+ \((\w+)\)", text):
        kernel = found[2].replace("_", "")
        ops = [node.op for node in graph if node.op.upper().startswith(kernel)]
        return UnsupportedError(*ops or [found[2]], reason=one_line(found[1]))
    return None


_errors = functools.partial(native_errors, "LiteRT", _explain)
BACKEND = _LiteRt()
