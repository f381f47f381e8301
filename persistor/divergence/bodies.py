"""Takes single ops out of loops, branches and functions, with the values that they met there."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from persistor.errors import ModelError
from persistor.execution.pieces import Piece, on_tensorflow, source_for
from persistor.graphdef.interface import numpy_dtype, value_outputs
from persistor.graphdef.lifting import data_positions
from persistor.graphdef.nodes import called_functions, input_ports
from persistor.graphdef.order import in_order
from persistor.graphdef.slicing import graph_of, unique_name
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import as_array

_PASSES_AT_EACH_END = 8
_STEERING = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")

Operands = Sequence[np.ndarray]


@dataclass
class _Tap:
    """Keeps what one op was given on its first and last passes."""

    node: NodeDef
    first: list[Operands] = field(default_factory=list)
    last: deque[Operands] = field(default_factory=lambda: deque(maxlen=_PASSES_AT_EACH_END))

    def record(self, *operands: np.ndarray) -> list[np.ndarray]:
        kept = self.first if len(self.first) < _PASSES_AT_EACH_END else self.last
        kept.append([as_array(values).copy() for values in operands])
        return []


@dataclass(frozen=True)
class Pass:
    """The ops of one body, each with its operands on one pass."""

    function: str
    """Empty for the graph itself."""
    ops: list[NodeDef]
    operands: dict[str, Operands]
    like: GraphDef

    def apart(self, ops: Sequence[NodeDef]) -> Piece:
        nodes, inputs, outputs = [], {}, []
        for original in ops:
            node = copy.deepcopy(original)
            data = data_positions(node, self.like)
            del node.input[:]
            for position, values in enumerate(self.operands[node.name]):
                name = unique_name(f"{node.name}/input_{position}", self.operands)
                nodes.append(source_for(name, values, is_fed=position in data))
                node.input.append(name)
                if position in data:
                    inputs[name] = values
            nodes.append(node)
            outputs += value_outputs(node, self.like)
        return Piece(graph_of(nodes, self.like), inputs, outputs)


def passes(piece: Piece) -> Iterator[Pass]:
    """Runs a piece on TensorFlow with a tap before each op. Yields nothing where that fails."""
    graph = copy.deepcopy(piece.graph)
    bodies = {"": graph.node} | {f.signature.name: f.node_def for f in graph.library.function}
    with tf.Graph().as_default() as owner:  # TensorFlow forgets the callbacks with this graph.
        taps = {function: _add_taps(body, piece.graph) for function, body in bodies.items()}
    try:
        on_tensorflow(Piece(graph, piece.inputs, piece.outputs))
    except ModelError:
        return
    del owner
    for number in range(2 * _PASSES_AT_EACH_END):
        for function, tapped in taps.items():
            seen = [(tap.node, [*tap.first, *tap.last]) for tap in tapped]
            reached = [(node, met[number]) for node, met in seen if number < len(met)]
            operands = {node.name: values for node, values in reached}
            yield Pass(function, [node for node, _ in reached], operands, piece.graph)


def _add_taps(body: "RepeatedCompositeFieldContainer[NodeDef]", graph: GraphDef) -> list[_Tap]:
    taps, taken = [], {node.name for node in body}
    for node in in_order(list(body)):
        ports = input_ports(node, graph)
        takes_values = all(
            port.type and not port.is_ref and numpy_dtype(tf.as_dtype(port.type)) is not None
            for port in ports
        )
        is_plain = not node.op.endswith(_STEERING) and not called_functions(graph, [node])
        if not (ports and takes_values and is_plain and value_outputs(node, graph)):
            continue
        taps.append(_Tap(copy.deepcopy(node)))
        operands = [tf.compat.v1.placeholder(port.type) for port in ports]
        callback = body.add()
        callback.CopyFrom(tf.numpy_function(taps[-1].record, operands, []).node_def)
        callback.name = unique_name(f"{node.name}/tap", taken)
        callback.input[:] = list(node.input)
        node.input.append(f"^{callback.name}")
    return taps
