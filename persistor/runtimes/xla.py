"""Runs graphs on XLA, on the CPU. A whole graph compiles as one function, like `jit_compile`."""

import functools
import re

from persistor.errors import PersistorError
from persistor.execution import NodeError
from persistor.execution.session import session_config
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.functions import FunctionBody, FunctionLibrary, inline_calls
from persistor.graphdef.nodes import TRIVIAL_OPS, copy_of, make_node
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.graphdef.variables import RESOURCE
from persistor.models.freezing import self_initialising
from persistor.runtimes import UnsupportedError
from persistor.runtimes.interface import Backend, ModelFile, Session, native_errors, one_line
from persistor.runtimes.preparing import ops_taking
from persistor.tensors import Arrays, as_array, split_name

_CALL = "persistor_compiled"
_NO_KERNEL = re.compile(r"No registered '(\w+)' OpKernel for '?XLA_CPU_JIT")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_STACK_LINE = re.compile(r"^\s*(File \"|<stack traces|Detected at node|Node: ).*$", re.MULTILINE)
_STACK_START = re.compile(r"Stack trace for op|Original stack trace|\[\[|tf2xla conversion failed")
_REJECTION = re.compile(
    r"unimplemented|unsupported|not (yet |currently )?(support|implemented)|only supports?"
    r"|must be a compile-time constant|XLA compilation requires",
    re.IGNORECASE,
)


class _Xla(Backend):
    def open(self, file: ModelFile) -> Session:
        return _XlaSession(file)


class _XlaSession(Session):
    def __init__(self, file: ModelFile) -> None:
        self._file, self._subgraph = file, file.subgraph
        self._arguments = {name: f"persistor_input_{n}" for n, name in enumerate(file.inputs)}
        proto = _as_one_call(self._subgraph, self._arguments)
        with _errors("open", file), tf.Graph().as_default() as graph:
            tf.import_graph_def(proto, name="")
        self._session = tf.compat.v1.Session(graph=graph, config=session_config())

    def run(self, feeds: Arrays) -> Arrays:
        fetches = {name: f"{_CALL}:{number}" for number, name in enumerate(self._subgraph.outputs)}
        with _errors("run", self._file):
            fed = {f"{self._arguments[name]}:0": values for name, values in feeds.items()}
            results = self._session.run(fetches, fed)
        return {name: as_array(values, name) for name, values in results.items()}

    def reset(self) -> None:
        self._session.close()
        self._session = tf.compat.v1.Session(graph=self._session.graph, config=session_config())

    def is_folded(self) -> bool:
        needed = self._subgraph.graph.needed(self._subgraph.outputs)
        return not any(node.name in self._subgraph.inputs for node in needed)

    def close(self) -> None:
        self._session.close()


def _as_one_call(subgraph: Subgraph, arguments: dict[str, str]) -> GraphDef:
    """Returns a graph that calls `subgraph` as one function, which XLA must compile.

    `arguments` maps each input to the name of its function argument. `tf.function` is not used,
    because it would add control edges, and would mix up the functions of different graphs.
    """
    graph, proto = subgraph.graph, subgraph.graph.copy()
    nodes = {node.name: copy_of(node) for node in graph}
    del proto.node[:]
    signature = proto.library.function.add().signature
    signature.name = _CALL
    # XLA can use a variable that is passed in, but cannot create one.
    storages = [storage.name for _, storage in self_initialising(graph, "VarHandleOp")]
    arguments = arguments | {name: f"persistor_variable_{n}" for n, name in enumerate(storages)}
    for name, argument in arguments.items():
        kind = RESOURCE if name in storages else nodes[name].attr["dtype"].type
        signature.input_arg.add(name=argument, type=kind)
        proto.node.append(nodes[name])
        proto.node[-1].name = argument
        nodes[name] = make_node(name, "Identity", [argument], T=kind)
    for number, name in enumerate(subgraph.outputs):
        if not (types := graph.output_types(producer := graph.producer(name))):
            raise UnsupportedError(producer.op, reason="TensorFlow has no such op")
        kind = types[split_name(name)[1]].as_datatype_enum
        signature.output_arg.add(name=f"output_{number}", type=kind)
    fed = list(arguments.values())
    FunctionLibrary(proto).set_body(
        _CALL, FunctionBody(fed, [*nodes.values()], [*subgraph.outputs], [])
    )
    call = proto.node.add(name=_CALL, op="StatefulPartitionedCall", input=fed)
    call.attr["f"].func.name = _CALL
    for key, ports in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        call.attr[key].list.type[:] = [port.type for port in ports]
    for holder in (call, proto.library.function[-1]):
        holder.attr["_XlaMustCompile"].b = holder.attr["_noinline"].b = True
    return proto


def _explain(text: str, subgraph: Subgraph) -> PersistorError:
    graph = subgraph.graph
    if lacking := _NO_KERNEL.findall(text):
        computing = [op for op in lacking if op not in TRIVIAL_OPS and not op.startswith("_")]
        string = tf.string.as_datatype_enum
        ops = computing or ops_taking(graph, lambda port: port.type == string) or lacking
        return UnsupportedError(*ops, reason="XLA has no kernel for this op with these dtypes")
    nodes = {node.name: node for node in inline_calls(graph).all_nodes}
    node = next(filter(None, map(nodes.get, _NODE.findall(text))), None)
    message = _STACK_START.split(_STACK_LINE.sub("", text))[0]
    message = one_line(_NODE.sub(r"'\1'", message.replace("Graph execution error:", "")))
    if _REJECTION.search(message):
        return UnsupportedError(*([node.op] if node else []), reason=message)
    name, op = (node.name, node.op) if node else ("", "")
    return NodeError(f"XLA fails: {message}.", node=name, op=op)


_errors = functools.partial(native_errors, "XLA", _explain)
BACKEND = _Xla()
