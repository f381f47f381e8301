"""Fetches thousands of tensors in linear time.

A Session's time to prepare a run grows with the square of the number of fetches. So a long list of
tensors goes into one op instead, which hands them to Python.
"""

from collections.abc import Sequence

import numpy as np

from persistor.execution.session import GraphRunner
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.slicing import graph_of, unique_name
from persistor.graphdef.tensorflow import DataType, GraphDef, tf
from persistor.tensors import Arrays, split_name

MOST_PLAIN_FETCHES = 1000


def fetch_all(graph: GraphDef, inputs: Arrays, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The values of the tensors, from one run of a Session of its own."""
    kinds = _numeric_types(graph, names) if len(names) > MOST_PLAIN_FETCHES else {}
    fetches = [name for name in names if name not in kinds]
    values: dict[str, np.ndarray] = {}

    def receive(*arrays: np.ndarray) -> bool:
        # The arrays may share memory with tensors that the Session is about to free.
        values.update(zip(kinds, map(np.array, arrays), strict=True))
        return True

    if kinds:
        # TensorFlow knows the function for as long as this graph lives.
        with tf.Graph().as_default() as holder:
            tf.numpy_function(receive, [], tf.bool)
        graph = graph_of(graph.node, graph)
        fetches.append(unique_name("persistor_receiver", nodes_by_name(graph)))
        receiver = graph.node.add()
        receiver.CopyFrom(holder.as_graph_def().node[0])
        receiver.name = fetches[-1]
        receiver.input.extend(kinds)
        receiver.attr["Tin"].list.type.extend(kinds.values())
    with GraphRunner(graph, {*inputs, *names, *fetches}) as runner:
        values.update(runner.run(inputs, fetches) if fetches else {})
    return {name: values[name] for name in names}


def _numeric_types(graph: GraphDef, names: Sequence[str]) -> dict[str, DataType]:
    """The type of each tensor that reaches Python just as a fetch would give it."""
    nodes = nodes_by_name(graph)
    kinds = {}
    for name in names:
        source, index = split_name(name)
        for kind in (output_types(nodes[source], graph) or [])[index : index + 1]:
            dtype = numpy_dtype(kind)
            if dtype is not None and dtype.kind in "biufc" and not kind.is_quantized:
                kinds[name] = kind.as_datatype_enum
    return kinds
