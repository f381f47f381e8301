"""Converts a GraphDef to ONNX with tf2onnx."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from persistor.errors import ModelError, PersistorError, describe
from persistor.execution.pieces import Piece
from persistor.graphdef.functions import LOOPS, make_node
from persistor.graphdef.nodes import nodes_by_name
from persistor.graphdef.slicing import placeholder_node, unique_name
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.models.freezing.tables import take_out_contents
from persistor.models.library_settings.variables import changed_environment
from persistor.runtimes.converting import (
    add_output_nodes,
    give_ranks,
    lacking_dtype,
    op_behind,
    ops_taking,
)
from persistor.runtimes.libraries import import_onnx, one_line
from persistor.runtimes.preparing import prepare, with_unknown_dimensions
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import DTYPES, Arrays, TensorSpec, split_name

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18
_NO_COPIES = {"TF2ONNX_CATCH_ERRORS": "FALSE"}


@dataclass(frozen=True)
class OnnxModel:
    proto: "ModelProto"
    source: Piece
    inputs: Mapping[str, str]
    """The graph's name for each of the model's inputs, in its order. Unused ones are left out."""
    outputs: Mapping[str, str]
    """The model's name for each output that was asked for, in the model's order."""

    def feeds(self, inputs: Arrays) -> Arrays:
        return {own: inputs[name] for own, name in self.inputs.items()}


def to_onnx(piece: Piece) -> OnnxModel:
    """Raises UnsupportedError where tf2onnx lacks an op, and ModelError where it fails."""
    prepared = prepare(piece.graph, piece.inputs, piece.outputs)
    prepared = with_unknown_dimensions(prepared, piece.graph)
    graph = copy.deepcopy(prepared.graph)
    give_ranks(graph, prepared.inputs)
    fed = {_full(name): name for name in prepared.inputs}
    names = prepared.by_stored_name({tensor: _full(tensor) for tensor in prepared.outputs})
    spare = unique_name("persistor_unused", nodes_by_name(graph))
    if not fed:  # tf2onnx insists on an input.
        graph.node.append(placeholder_node(spare, TensorSpec(spare, DTYPES["float32"], ())))
    _separate_loop_limits(graph)
    inputs = list(fed) or [_full(spare)]
    try:
        proto = _convert(graph, inputs, list(names.values()))
    except ModelError as error:
        if "_raw_output_" not in str(error):
            raise
        # It loses an output of some ops that have several, unless an Identity follows, as one does
        # in a traced function. Only then do the model's outputs get other names.
        ends = add_output_nodes(graph, list(names.values()))
        names = dict(zip(names, map(_full, ends), strict=True))
        try:
            proto = _convert(graph, inputs, list(names.values()))
        except ModelError:
            raise ModelError(
                "tf2onnx leaves out an output, such as a loop's limit or a loss's gradient."
            ) from error
    if not fed:
        del proto.graph.input[:]
    used = [value.name for value in proto.graph.input if value.name in fed]
    return OnnxModel(proto, piece, {name: fed[name] for name in used}, names)


def _separate_loop_limits(graph: GraphDef) -> None:
    """tf2onnx retypes a loop's limit where it is constant, even if the loop takes it as data too.

    An RNN's number of steps is both, and is constant only because the inputs' shapes are fixed.
    """
    taken = nodes_by_name(graph)
    for loop in [node for node in graph.node if node.op in LOOPS]:
        if loop.input[2:] and loop.input[1] in loop.input[2:]:
            name = unique_name(f"{loop.name}/limit", taken)
            kind = loop.attr["T"].list.type[1]
            # A copy that Grappler does not remove, as it would an Identity.
            graph.node.append(make_node(name, "Maximum", [loop.input[1]] * 2, T=kind))
            loop.input[1] = name


def _full(name: str) -> str:
    return "{}:{}".format(*split_name(name))


def _convert(graph: GraphDef, inputs: list[str], outputs: list[str]) -> "ModelProto":
    tf2onnx = import_onnx("tf2onnx")
    # It logs what it cannot convert and carries on, to a model that is broken or an exception.
    with _logged_errors() as records:
        try:
            proto = _run_tf2onnx(tf2onnx, graph, inputs, outputs)
        except Exception as error:
            _raise_logged(records, graph)
            raise _explained(error, graph) from error
    _raise_logged(records, graph)
    return proto


def _run_tf2onnx(
    tf2onnx: ModuleType, graph: GraphDef, inputs: list[str], outputs: list[str]
) -> "ModelProto":
    options = {"input_names": inputs, "output_names": outputs, "opset": OPSET}
    if not (tables := take_out_contents(graph)):
        # By default it copies the whole graph before each optimiser, so as to skip one that raises.
        # That is half of its time, and is needed only once one has.
        with contextlib.suppress(Exception), changed_environment(_NO_COPIES):
            return tf2onnx.convert.from_graph_def(graph, name="graph", **options)[0]
        return tf2onnx.convert.from_graph_def(graph, name="graph", **options)[0]
    # It wants the contents of tables beside the graph, and `from_graph_def` takes none.
    with tf.Graph().as_default():
        optimised = tf2onnx.tf_loader.tf_optimize(inputs, outputs, graph)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(optimised, name="")
        converted = tf2onnx.tfonnx.process_tf_graph(
            imported, continue_on_error=True, initialized_tables=tables, **options
        )
    return tf2onnx.optimizer.optimize_graph(converted).make_model("graph")


def _explained(error: Exception, graph: GraphDef) -> PersistorError:
    text = str(error)
    ops = ops_taking(graph, lambda port: port.is_ref)
    if re.fullmatch(r"tf\.\w+_ref", text) or (ops and "use uninitialized value" in text):
        return UnsupportedError(*ops, reason="tf2onnx has no reference types")
    if found := re.fullmatch(r"tf\.(qu?int\d+)", text):
        return lacking_dtype(graph, found[1], "tf2onnx")
    if found := re.search(r"make_sure failure: (.* for (\w+) node .* is not supported)", text):
        return UnsupportedError(found[2], reason=f"tf2onnx says: {found[1]}")
    return ModelError(f"tf2onnx fails: {one_line(describe(error))}.")


def _raise_logged(records: list[logging.LogRecord], graph: GraphDef) -> None:
    unsupported = (record for record in records if str(record.msg).endswith("is not supported"))
    if lacking := [_arguments(record)[1] for record in unsupported]:
        raise UnsupportedError(*lacking, reason="tf2onnx has no conversion")
    for record in records:
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and str(record.msg).startswith("Failed to convert node"):
            node = _arguments(record)[0]
            op = op_behind(node, graph) or node
            fault = one_line(str(error).removeprefix("make_sure failure: "))
            if _is_refusal(error):
                raise UnsupportedError(op, reason=f"tf2onnx says: {fault}")
            raise ModelError(f"tf2onnx fails at '{node}' ({op}): {one_line(describe(error))}.")


def _arguments(record: logging.LogRecord) -> list[str]:
    return [str(argument) for argument in record.args or ()]


def _is_refusal(error: BaseException) -> bool:
    """Whether tf2onnx turned down a form of an op on purpose, rather than tripped over it."""
    words = ("make_sure failure", "support", "must be const", "not implemented")
    return isinstance(error, NotImplementedError) or any(w in str(error).lower() for w in words)


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    records: list[logging.LogRecord] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            records.append(record)

    logger = logging.getLogger("tf2onnx")
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Collector()], False
    logger.setLevel(logging.ERROR)
    try:
        yield records
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
