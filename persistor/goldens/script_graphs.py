"""Loads, writes and traces the graph files of scripts for Deeplearning4j's class."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from numpy.typing import ArrayLike

from persistor.errors import InputError, ModelError, listed
from persistor.execution.session import GRAPH_FAULTS, fault_text
from persistor.files import write_atomically
from persistor.goldens.live import tensor_name
from persistor.goldens.sessions import dense_parts
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.serialising import read_graph
from persistor.graphdef.tensorflow import tf
from persistor.inputs.fitting import fit
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions
from persistor.tensors import Arrays, dtype_name, find_name, join_name, split_name


@dataclass(frozen=True)
class Trace:
    input_dtypes: dict[str, str]
    """By the script's own names."""
    intermediates: Arrays
    outputs: dict[str, np.ndarray]
    """By `node.index`."""


def load_graph(path: Path, prefix: str) -> tf.Graph:
    definition, _ = read_graph(path)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name=prefix)
    except GRAPH_FAULTS as error:
        raise ModelError(
            f"TensorFlow cannot import {path.name}: {fault_text(error)[:300].rstrip('.')}. "
            "Give its path to `run`, which repairs old graphs."
        ) from error
    return graph


def write_as_text(source: Path, target: Path) -> None:
    write_atomically(target, text_format.MessageToString(read_graph(source)[0]).encode())


def trace(graph: tf.Graph, data: Mapping[Any, ArrayLike], outputs: Sequence[object]) -> Trace:
    """The tensors on the way to `outputs`, and to each other end of the graph that `data` feeds."""
    placeholders = [op.name for op in graph.get_operations() if op.type in PLACEHOLDERS]
    given = {tensor_name(key): values for key, values in data.items()}
    keys = {name: key for key in given if (name := _meant(key, placeholders))}
    model = GraphModel(graph.as_graph_def(), "the graph", OpenOptions(trust=True))

    def unfed(names: Sequence[str]) -> list[str]:
        return [spec.name for spec in model.open_inputs(names, keys) if not spec.has_default]

    with contextlib.closing(model):
        nodes = [node.name for node in model.graph.node]
        spellings = [tensor_name(output) for output in dense_parts(outputs)]
        found = {name: model.find_output(_meant(name, nodes) or name) for name in spellings}
        ends = [*found.values(), *(end for end in model.own_outputs() if not unfed([end]))]
        if missing := unfed(ends or model.own_outputs()):
            raise InputError(f"no data for {listed(missing)}. Add it to `input_dict`.")
        inputs = {name: fit(given[key], model.find_input(name)) for name, key in keys.items()}
        computed = model.run(inputs, list(dict.fromkeys(ends)), ["*"])
    return Trace(
        {key: dtype_name(inputs[name].dtype) for name, key in keys.items()},
        computed.intermediates,
        {
            "{}.{}".format(*split_name(name)): computed.predictions[own]
            for name, own in found.items()
        },
    )


def _meant(spelling: str, nodes: Sequence[str]) -> str | None:
    """The tensor that a script means, with or without the prefix that an import gave it."""
    node, index = split_name(spelling)
    prefixed = (name for name in nodes if name.partition("/")[2] == node)
    meant = find_name(node, nodes) or next(prefixed, None)
    return meant and join_name(meant, index)
