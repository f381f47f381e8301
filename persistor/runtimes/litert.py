"""LiteRT with its built-in ops, through TensorFlow's converter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from persistor.errors import ModelError, PersistorError, import_extra
from persistor.graphs.tensorflow import GraphDef, tf
from persistor.runtimes.converting import add_output_nodes, depends_on_inputs, gist
from persistor.runtimes.protocol import Folded, UnsupportedError


def run(graph: GraphDef, inputs: dict[str, np.ndarray], outputs: list[str]) -> Mapping[str, Any]:
    litert = import_extra("ai_edge_litert.interpreter", "litert")
    ends = add_output_nodes(graph, outputs)
    try:
        model = _convert(graph, list(inputs), ends)
        interpreter = litert.Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
        for port, values in zip(interpreter.get_input_details(), inputs.values(), strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        values = [interpreter.get_tensor(p["index"]) for p in interpreter.get_output_details()]
    except Exception as error:
        raise _explained(error, graph) from error
    arrays = dict(zip(outputs, values, strict=True))
    return arrays if _computes(model) else Folded(arrays)


def _convert(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    with tf.Graph().as_default():
        names = [f"{name}:0" for name in (*inputs, *outputs)]
        tensors = tf.import_graph_def(graph, return_elements=names, name="")
    fed, fetched = tensors[: len(inputs)], tensors[len(inputs) :]
    # Its default allows no ops that would call back into TensorFlow, which would test nothing.
    return tf.compat.v1.lite.TFLiteConverter(graph, fed, fetched).convert()


def _computes(model: bytes) -> bool:
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    main = schema.Model.GetRootAs(model).Subgraphs(0)
    operators = (main.Operators(number) for number in range(main.OperatorsLength()))
    steps = ((True, [op.Inputs(i) for i in range(op.InputsLength())], ()) for op in operators)
    return depends_on_inputs(steps, map(main.Inputs, range(main.InputsLength())))


def _explained(error: Exception, graph: GraphDef) -> PersistorError:
    text = str(error)
    if lacking := re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text):
        return UnsupportedError(*lacking, reason="LiteRT has no built-in op for it")
    return ModelError(f"LiteRT fails: {gist(text)}.")
