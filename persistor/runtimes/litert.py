"""LiteRT with its built-in ops, through TensorFlow's converter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.converting import add_output_nodes, depends_on_inputs, gist, ops_taking
from persistor.runtimes.list_shapes import fix_list_shapes
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import STRING


def run(graph: GraphDef, inputs: dict[str, np.ndarray], outputs: list[str]) -> Mapping[str, Any]:
    litert = import_extra("ai_edge_litert.interpreter", "litert")
    fix_list_shapes(graph, inputs)
    ends = add_output_nodes(graph, outputs)
    try:
        model = _convert(graph, list(inputs), ends)
        interpreter = litert.Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
        for port, values in zip(interpreter.get_input_details(), inputs.values(), strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        given = [_fetched(interpreter, port) for port in interpreter.get_output_details()]
    except Exception as error:
        raise _explained(error, graph) from error
    arrays = dict(zip(outputs, given, strict=True))
    return arrays if _computes(model) else Folded(arrays)


def _convert(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    with tf.Graph().as_default():
        names = [f"{name}:0" for name in (*inputs, *outputs)]
        tensors = tf.import_graph_def(graph, return_elements=names, name="")
    fed, fetched = tensors[: len(inputs)], tensors[len(inputs) :]
    # Its default allows no ops that would call back into TensorFlow, which would test nothing.
    return tf.compat.v1.lite.TFLiteConverter(graph, fed, fetched).convert()


def _fetched(interpreter: Any, port: Mapping[str, Any]) -> np.ndarray:
    if 0 in port["shape"]:  # It refuses to hand out an empty tensor.
        return np.empty(port["shape"], STRING if port["dtype"] is np.bytes_ else port["dtype"])
    return interpreter.get_tensor(port["index"])


def _computes(model: bytes) -> bool:
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    main = schema.Model.GetRootAs(model).Subgraphs(0)
    operators = (main.Operators(number) for number in range(main.OperatorsLength()))
    steps = ((True, [op.Inputs(i) for i in range(op.InputsLength())], ()) for op in operators)
    return depends_on_inputs(steps, map(main.Inputs, range(main.InputsLength())))


def _explained(error: Exception, graph: GraphDef) -> PersistorError:
    text = str(error)
    if lacking := re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text):
        forms = listed(dict.fromkeys(re.findall(r"^\ttf\.(\w+\(.*?\)) ->", text, re.MULTILINE)), 2)
        return UnsupportedError(*lacking, reason=f"LiteRT has no built-in op for {forms}")
    if re.search(r"Failed to convert element type '!tf_type\.\w+ref'", text):
        ops = ops_taking(graph, lambda port: port.is_ref)
        return UnsupportedError(*ops, reason="LiteRT has no reference types")
    if found := re.search(r"Unsupported TensorFlow type `<dtype: '(\w+)'>`", text):
        kind = tf.as_dtype(found[1]).as_datatype_enum
        ops = ops_taking(graph, lambda port: port.type == kind)
        return UnsupportedError(*ops, reason=f"LiteRT takes no {found[1]}")
    if found := re.search(r'"(\w+):".*?(tfl\.\w+). op operand #\d+ must be .*but got (.*)', text):
        return UnsupportedError(found[1], reason=f"{found[2]} takes no {found[3]}")
    if found := re.search(r"'tf\.(\w+)' op (requires element_shape to be static)", text):
        return UnsupportedError(found[1], reason=f"LiteRT {found[2]}")
    if "Control Flow V1 ops" in text:
        ops = [node.op for node in graph.node if node.op in ("Enter", "Switch", "Merge")]
        return UnsupportedError(*ops, reason="LiteRT cannot convert this control flow")
    if found := re.search(r"(.*not (?:currently )?support.*)Node number \d+ \((\w+)\)", text):
        kernel = found[2].replace("_", "")
        ops = [node.op for node in graph.node if node.op.upper().startswith(kernel)]
        return UnsupportedError(*ops or [found[2]], reason=gist(found[1]))
    return ModelError(f"LiteRT fails: {gist(text)}.")
