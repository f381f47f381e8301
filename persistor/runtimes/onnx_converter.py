"""Converts a graph to ONNX with tf2onnx, and works out which op a failure comes from."""

import contextlib
import logging
import re
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from sys import maxsize
from types import ModuleType
from typing import TYPE_CHECKING

from persistor.errors import ModelError, PersistorError, describe
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.functions import LOOPS
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import make_node, placeholder_node, unique_name
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.models.freezing import take_out_contents
from persistor.models.library_settings import changed_environment
from persistor.runtimes import UnsupportedError
from persistor.runtimes.interface import ModelFile, one_line
from persistor.runtimes.preparing import (
    add_output_nodes,
    ops_taking,
    original_op,
    unsupported_dtype,
    with_input_ranks,
)
from persistor.tensors import DTYPES, TensorSpec, split_name

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18
_WORDS_OF_REJECTION = ("make_sure failure", "support", "must be const", "not implemented")


def to_onnx(subgraph: Subgraph, tf2onnx: ModuleType) -> ModelFile:
    """Converts to ONNX. Raises UnsupportedError if tf2onnx lacks an op, or else ModelError."""
    proto = with_input_ranks(subgraph)
    fed = {_with_index(name): name for name in subgraph.inputs}
    outputs = {name: _with_index(name) for name in subgraph.outputs}
    unused = unique_name("persistor_unused", subgraph.graph.nodes)
    if not fed:  # tf2onnx needs at least one input.
        proto.node.append(placeholder_node(unused, TensorSpec(unused, DTYPES["float32"], ())))
    separate_loop_limits(proto)
    inputs = list(fed) or [_with_index(unused)]
    try:
        model = _convert(tf2onnx, proto, inputs, list(outputs.values()))
    except ModelError as error:
        if "_raw_output_" not in str(error):
            raise
        # tf2onnx loses an output of some ops with several outputs, unless an Identity follows.
        # Adding one changes the model's output names, so it is done only when it is needed.
        ends = add_output_nodes(proto, list(outputs.values()))
        outputs = dict(zip(outputs, map(_with_index, ends), strict=True))
        try:
            model = _convert(tf2onnx, proto, inputs, list(outputs.values()))
        except ModelError:
            raise ModelError(
                "tf2onnx leaves out an output of the graph, so the graph cannot be tested. "
                "This can happen with a loop's iteration limit or a loss's gradient."
            ) from error
    if not fed:
        del model.graph.input[:]
    used = {fed[value.name]: value.name for value in model.graph.input if value.name in fed}
    return ModelFile.from_graph(subgraph, model, used, outputs)


def _with_index(name: str) -> str:
    return "{}:{}".format(*split_name(name))


def separate_loop_limits(proto: GraphDef) -> None:
    """Copies a While loop's iteration limit if the same tensor is also a loop variable.

    tf2onnx changes the dtype of a constant limit, which breaks the other use. An RNN's number of
    steps is used both ways, and is constant because `prepare` fixes the shapes of the inputs.
    """
    taken = Graph(proto).nodes
    for loop in [node for node in proto.node if node.op in LOOPS]:
        if loop.input[2:] and loop.input[1] in loop.input[2:]:
            name = unique_name(f"{loop.name}/limit", taken)
            kind = loop.attr["T"].list.type[1]
            # Grappler would remove an Identity, but it keeps Maximum(x, x).
            proto.node.append(make_node(name, "Maximum", [loop.input[1]] * 2, T=kind))
            loop.input[1] = name


def _convert(
    tf2onnx: ModuleType, proto: GraphDef, inputs: list[str], outputs: list[str]
) -> "ModelProto":
    # tf2onnx only logs what it cannot convert. It then returns a broken model, or raises later.
    with _logged_errors() as records:
        try:
            model = _run_tf2onnx(tf2onnx, proto, inputs, outputs)
        except Exception as error:
            _raise_logged(records, Graph(proto))
            raise _explain(error, Graph(proto)) from error
    _raise_logged(records, Graph(proto))
    return model


def _run_tf2onnx(
    tf2onnx: ModuleType, proto: GraphDef, inputs: list[str], outputs: list[str]
) -> "ModelProto":
    options = {"input_names": inputs, "output_names": outputs, "opset": OPSET}
    if not (tables := take_out_contents(proto)):
        # By default tf2onnx copies the graph before each optimiser, to recover if that one raises.
        # The copies take half of its time, so the first attempt goes without them.
        with contextlib.suppress(Exception), changed_environment({"TF2ONNX_CATCH_ERRORS": "FALSE"}):
            return tf2onnx.convert.from_graph_def(proto, name="graph", **options)[0]
        return tf2onnx.convert.from_graph_def(proto, name="graph", **options)[0]
    # tf2onnx needs the contents of tables as an argument, which `from_graph_def` does not have.
    with tf.Graph().as_default():
        optimised = tf2onnx.tf_loader.tf_optimize(inputs, outputs, proto)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(optimised, name="")
        converted = tf2onnx.tfonnx.process_tf_graph(
            imported, continue_on_error=True, initialized_tables=tables, **options
        )
    return tf2onnx.optimizer.optimize_graph(converted).make_model("graph")


def _explain(error: Exception, graph: Graph) -> PersistorError:
    text = str(error)
    ops = ops_taking(graph, lambda port: port.is_ref)
    if re.fullmatch(r"tf\.\w+_ref", text) or (ops and "use uninitialized value" in text):
        return UnsupportedError(*ops, reason="tf2onnx has no reference types")
    if "/Read/ReadVariableOp:0 cannot be interpreted as a Tensor" in text:
        ops = ops_taking(graph, lambda port: port.type == tf.resource.as_datatype_enum)
        return UnsupportedError(*ops, reason="tf2onnx cannot convert a variable that changes")
    if found := re.fullmatch(r"tf\.(qu?int\d+)", text):
        return unsupported_dtype(graph, found[1], "tf2onnx")
    if found := re.search(r"make_sure failure: (.* for (\w+) node .* is not supported)", text):
        return UnsupportedError(found[2], reason=f"tf2onnx says: {found[1]}")
    return ModelError(f"tf2onnx fails: {one_line(describe(error))}.")


def _raise_logged(records: list[logging.LogRecord], graph: Graph) -> None:
    unsupported = (record for record in records if str(record.msg).endswith("is not supported"))
    if lacking := [_arguments(record)[1] for record in unsupported]:
        raise UnsupportedError(*lacking, reason="tf2onnx has no conversion to ONNX")
    for record in records:
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and str(record.msg).startswith("Failed to convert node"):
            node, text = _arguments(record)[0], str(error)
            op = original_op(node, graph) or node
            is_rejection = any(words in text.lower() for words in _WORDS_OF_REJECTION)
            if is_rejection or isinstance(error, NotImplementedError):
                reason = one_line(text.removeprefix("make_sure failure: "))
                raise UnsupportedError(op, reason=f"tf2onnx says: {reason}")
            raise ModelError(f"tf2onnx fails at '{node}' ({op}): {one_line(describe(error))}.")


def _arguments(record: logging.LogRecord) -> list[str]:
    return [str(argument) for argument in record.args or ()]


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    logger, collector = logging.getLogger("tf2onnx"), BufferingHandler(maxsize)
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [collector], False
    logger.setLevel(logging.ERROR)
    try:
        yield collector.buffer
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
