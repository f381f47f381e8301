"""XLA on the CPU: the whole graph as one function that must compile, as under `jit_compile`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from persistor.errors import PersistorError
from persistor.execution.pieces import Piece
from persistor.execution.session import session_config
from persistor.graphdef.functions import Body, Library, copy_of, inline_calls, make_node
from persistor.graphdef.nodes import PLUMBING, all_nodes, needed_nodes, nodes_by_name, source_node
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.converting import explaining, ops_taking
from persistor.runtimes.libraries import one_line
from persistor.runtimes.output_dtypes import output_dtypes
from persistor.runtimes.protocol import Folded, NodeError, UnsupportedError
from persistor.tensors import Arrays

_CALL = "persistor_compiled"
_NO_KERNEL = re.compile(r"No registered '(\w+)' OpKernel for '?XLA_CPU_JIT")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_REFUSAL = re.compile(
    r"unimplemented|unsupported|not (yet |currently )?(support|implemented)|only supports?"
    r"|must be a compile-time constant|XLA compilation requires",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Wrapped:
    graph: GraphDef
    source: Piece


class Xla(Backend[_Wrapped]):
    def convert(self, piece: Piece) -> _Wrapped:
        return _Wrapped(_as_one_call(piece), piece)

    def open(self, artefact: _Wrapped) -> Runner:
        return _Compiled(artefact)


class _Compiled(Runner):
    def __init__(self, wrapped: _Wrapped) -> None:
        self._source = wrapped.source
        with explaining(_explained, wrapped.source), tf.Graph().as_default() as graph:
            tf.import_graph_def(copy_of(wrapped.graph), name="")
        self._session = tf.compat.v1.Session(graph=graph, config=session_config())

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        source = self._source
        feeds = {f"{_argument(n)}:0": inputs[name] for n, name in enumerate(source.inputs)}
        with explaining(_explained, source):
            given = self._session.run([f"{_CALL}:{n}" for n in range(len(source.outputs))], feeds)
        arrays = dict(zip(source.outputs, given, strict=True))
        reads = any(node.name in inputs for node in needed_nodes(source.graph, source.outputs))
        return arrays if reads else Folded(arrays)

    def close(self) -> None:
        self._session.close()


def _argument(number: int) -> str:
    return f"persistor_input_{number}"


def _as_one_call(piece: Piece) -> GraphDef:
    """`tf.function` would add control edges, and mix up the functions of different graphs."""
    graph = copy_of(piece.graph)
    nodes = {name: copy_of(node) for name, node in nodes_by_name(graph).items()}
    del graph.node[:]
    signature = graph.library.function.add().signature
    signature.name = _CALL
    arguments = [_argument(number) for number in range(len(piece.inputs))]
    for argument, name in zip(arguments, piece.inputs, strict=True):
        kind = nodes[name].attr["dtype"].type
        signature.input_arg.add(name=argument, type=kind)
        graph.node.append(nodes[name])
        graph.node[-1].name = argument
        nodes[name] = make_node(name, "Identity", [argument], T=kind)
    dtypes = output_dtypes(piece)
    for number, name in enumerate(piece.outputs):
        if name not in dtypes:
            raise UnsupportedError(nodes[source_node(name)].op, reason="TensorFlow has no such op")
        signature.output_arg.add(name=f"output_{number}", type=dtypes[name].as_datatype_enum)
    Library(graph).set_body(_CALL, Body(arguments, [*nodes.values()], [*piece.outputs], []))
    call = graph.node.add(name=_CALL, op="StatefulPartitionedCall", input=arguments)
    call.attr["f"].func.name = _CALL
    for key, ports in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        call.attr[key].list.type[:] = [port.type for port in ports]
    for holder in (call, graph.library.function[-1]):
        holder.attr["_XlaMustCompile"].b = holder.attr["_noinline"].b = True
    return graph


def _explained(text: str, piece: Piece) -> PersistorError:
    graph = piece.graph
    if lacking := _NO_KERNEL.findall(text):
        computing = [op for op in lacking if op not in PLUMBING and not op.startswith("_")]
        string = tf.string.as_datatype_enum
        ops = computing or ops_taking(graph, lambda port: port.type == string) or lacking
        return UnsupportedError(*ops, reason="XLA has no kernel for it, or none for its dtypes")
    nodes = {node.name: node for node in all_nodes(inline_calls(graph))}
    node = next(filter(None, map(nodes.get, _NODE.findall(text))), None)
    message = _message(text)
    if _REFUSAL.search(message):
        return UnsupportedError(*([node.op] if node else []), reason=message)
    name, op = (node.name, node.op) if node else ("", "")
    return NodeError(f"XLA fails: {message}.", node=name, op=op)


def _message(text: str) -> str:
    """Without the Python stack around it."""
    text = re.sub(r"^\s*(File \"|<stack traces|Detected at node|Node: ).*$", "", text, flags=re.M)
    text = re.split(r"Stack trace for op|Original stack trace|\[\[|tf2xla conversion failed", text)[
        0
    ]
    return one_line(_NODE.sub(r"'\1'", text.replace("Graph execution error:", "")))


BACKEND = Xla()
