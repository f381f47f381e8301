"""Opens a graph's functions into plain nodes, and inlines calls to them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph, reachable
from persistor.graphdef.nodes import (
    control_inputs,
    data_inputs,
    function_attributes,
    functions_by_name,
    output_ports,
    source_node,
)
from persistor.graphdef.slicing import unique_name
from persistor.graphdef.tensorflow import DataType, FunctionDef, GraphDef, NodeDef, tf
from persistor.tensors import join_name, plain_name, split_name

Proto = TypeVar("Proto", bound=Message)

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
MAX_CALL_DEPTH = 100


@dataclass
class Body:
    """A function's nodes, with edges spelt as in a graph: an argument is named like a node."""

    arguments: list[str]
    nodes: list[NodeDef]
    results: list[str]
    effects: list[str]
    """The nodes that must run although no result needs them."""


class Library:
    """The functions of a graph. Changes go to that graph."""

    def __init__(self, graph: GraphDef) -> None:
        self._graph = graph
        self.functions = functions_by_name(graph)

    def body(self, name: str) -> Body:
        """A copy of a function's content."""
        if name not in self.functions:
            raise ModelError(f"the graph calls a function '{name}' that it does not have.")
        function = self.functions[name]
        nodes = [copy_of(node) for node in function.node_def]
        edges = {long: short for node in nodes for short, long in self._spellings(node)}

        def flat(edge: str) -> str:
            # The outputs of an unknown op cannot be counted, and it will not run anyway.
            return edges.get(edge) or edges.get(f"{edge}:0") or edge.partition(":")[0]

        for node in nodes:
            node.input[:] = [flat(edge) for edge in node.input]
        return Body(
            [argument.name for argument in function.signature.input_arg],
            nodes,
            [flat(function.ret[result.name]) for result in function.signature.output_arg],
            sorted(function.control_ret.values()),
        )

    def set_body(self, name: str, body: Body) -> None:
        function = self.functions[name]
        edges = {short: long for node in body.nodes for short, long in self._spellings(node)}
        del function.node_def[:]
        function.node_def.extend(body.nodes)
        for node in function.node_def:
            node.input[:] = [edges.get(plain_name(edge), edge) for edge in node.input]
        for result, edge in zip(function.signature.output_arg, body.results, strict=True):
            function.ret[result.name] = edges.get(edge, edge)

    def duplicate(self, name: str) -> FunctionDef:
        copy = self._graph.library.function.add()
        copy.CopyFrom(self.functions[name])
        copy.signature.name = unique_name(name, self.functions)
        self.functions[copy.signature.name] = copy
        return copy

    def callee(self, node: NodeDef) -> str | None:
        """The function that a node simply calls, where its nodes can stand in the caller's."""
        name = node.attr["f"].func.name if node.op in CALLS else node.op
        function = self.functions.get(name)
        if function is None or function.signature.attr:
            return None
        # XLA's own ops have no kernel outside a compiled function.
        return None if any(inner.op.startswith("Xla") for inner in function.node_def) else name

    def _spellings(self, node: NodeDef) -> Iterator[tuple[str, str]]:
        """Each output of a node as a graph and as a function spells it: `x:1`, `x:output:1`."""
        labels = [port.label for port in output_ports(node, self._graph)] or ["output:0"]
        for index, label in enumerate(labels):
            yield join_name(node.name, index), f"{node.name}:{label}"


def copy_of(proto: Proto) -> Proto:
    proto = getattr(proto, "proto", proto)
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def make_node(name: str, op: str, inputs: Iterable[str] = (), **types: int) -> NodeDef:
    node = NodeDef(name=name, op=op, input=inputs)
    for key, kind in types.items():
        node.attr[key].type = DataType(kind)
    return node


def constant_node(name: str, value: object, kind: int, after: Iterable[str] = ()) -> NodeDef:
    node = make_node(name, "Const", after, dtype=kind)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.as_dtype(kind)))
    return node


def inline_calls(graph: GraphDef, skip: Collection[str] = ()) -> GraphDef:
    """The graph with each called function's nodes under the call's name, in loop bodies too.

    The call itself stays as an IdentityN, so its outputs can still be named.
    """
    result = copy_of(graph)
    library = Library(result)
    if not library.functions:
        return Graph(result)
    nodes = inlined([copy_of(node) for node in graph.node], library, skip)
    del result.node[:]
    result.node.extend(nodes)
    done: set[str] = set()
    while nodes:
        node = nodes.pop()
        for reference in function_attributes(node) if node.op in BRANCHES | LOOPS else ():
            if reference.name not in done:
                done.add(reference.name)
                body = library.body(reference.name)
                if any(library.callee(inner) for inner in body.nodes):
                    body.nodes = inlined(body.nodes, library)
                    library.set_body(reference.name, body)
                nodes += body.nodes
    return Graph(result)


def inlined(nodes: list[NodeDef], library: Library, skip: Collection[str] = ()) -> list[NodeDef]:
    """`nodes`, which it changes, with their calls expanded."""
    in_frames = any(node.op in ("Switch", "Enter") for node in nodes)
    taken = {node.name for node in nodes}
    shortcuts: dict[str, str] = {}
    result = []
    pending = [(node, 0) for node in reversed(nodes)]
    while pending:
        node, depth = pending.pop()
        name = None if node.name in skip else library.callee(node)
        if name is None:
            result.append(node)
            continue
        if depth == MAX_CALL_DEPTH:
            raise ModelError(f"the function '{name}' is called over {MAX_CALL_DEPTH} calls deep.")
        *inner, end = _expand(node, library.body(name), library.functions[name], taken, in_frames)
        if not control_inputs(end):
            shortcuts.update({join_name(end.name, i): edge for i, edge in enumerate(end.input)})
        pending += [(new, depth + 1) for new in (end, *reversed(inner))]
    for node in result:
        node.input[:] = [_follow(edge, shortcuts) for edge in node.input]
    return result


def _follow(edge: str, shortcuts: Mapping[str, str]) -> str:
    for _ in shortcuts:
        if plain_name(edge) not in shortcuts:
            break
        edge = shortcuts[plain_name(edge)]
    return edge


def _expand(
    call: NodeDef, body: Body, function: FunctionDef, taken: set[str], in_frames: bool
) -> list[NodeDef]:
    names = {}
    for old in (*body.arguments, *(node.name for node in body.nodes)):
        names[old] = unique_name(f"{call.name}/{old}", taken)
        taken.add(names[old])
    if len(data_inputs(call)) != len(body.arguments):
        raise ModelError(f"node '{call.name}' calls its function with the wrong number of inputs.")
    given = dict(zip(body.arguments, data_inputs(call), strict=True))
    gate = control_inputs(call)
    entries = []
    if gate or in_frames:
        entries = [
            make_node(names[arg.name], "Identity", [given[arg.name], *gate], T=arg.type)
            for arg in function.signature.input_arg
        ]
        given = {argument: names[argument] for argument in given}
    if in_frames:
        # In a TensorFlow 1 branch or loop, a node without inputs would run outside of it.
        gate = [f"^{entry.name}" for entry in entries] or gate

    def moved(edge: str) -> str:
        source = source_node(edge)
        if edge.startswith("^"):
            return f"^{source_node(given[source]) if source in given else names[source]}"
        return given.get(source) or join_name(names[source], split_name(edge)[1])

    effects = _not_implied(body)
    for node in body.nodes:
        node.name = names[node.name]
        node.input[:] = [moved(edge) for edge in node.input] or gate
        node.attr.pop("_class", None)
    end = make_node(call.name, "IdentityN" if body.results else "NoOp", map(moved, body.results))
    end.input.extend(f"^{names[effect]}" for effect in effects)
    if body.results:
        end.attr["T"].list.type.extend(result.type for result in function.signature.output_arg)
    return [*entries, *body.nodes, end]


def _not_implied(body: Body) -> list[str]:
    """The effects that some result does not wait for anyway. Reading a variable is none."""
    nodes = {node.name: node for node in body.nodes}
    effects = {name for name in body.effects if nodes[name].op != "ReadVariableOp"}
    implied = set(effects) if body.results else set()

    def sources(name: str) -> Iterable[str]:
        return map(source_node, nodes[name].input if name in nodes else ())

    for result in body.results:
        if implied:
            implied &= reachable([source_node(result)], sources)
    return sorted(effects - implied)
