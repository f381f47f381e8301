"""Reads and edits the functions in a graph's library, and inlines calls to them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.nodes import (
    control_inputs,
    copy_of,
    data_inputs,
    function_attributes,
    make_node,
    output_ports,
    source_node,
    unique_name,
)
from persistor.graphdef.tensorflow import FunctionDef, GraphDef, NodeDef
from persistor.tensors import join_name, plain_name, split_name

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
MAX_CALL_DEPTH = 100


@dataclass
class FunctionBody:
    """The nodes of a function, with edges written as in a graph (`x:1`, not `x:output:1`).

    An edge may also name one of the function's arguments, as if that were a node.
    """

    arguments: list[str]
    nodes: list[NodeDef]
    results: list[str]
    effects: list[str]
    """The names of the nodes that must run even though no result needs them."""


class FunctionLibrary:
    """Reads and edits the functions of a GraphDef. Edits change that GraphDef in place."""

    def __init__(self, proto: GraphDef) -> None:
        self._library = proto.library
        self.functions = {function.signature.name: function for function in proto.library.function}

    def body(self, name: str) -> FunctionBody:
        if name not in self.functions:
            raise ModelError(
                f"the graph calls a function '{name}' that is not in its library. "
                "Export the model again."
            )
        function = self.functions[name]
        nodes = [copy_of(node) for node in function.node_def]
        edges = {long: short for node in nodes for short, long in self._output_names(node)}

        def flat(edge: str) -> str:
            # An unknown op declares no outputs, so we keep only the name of its node.
            return edges.get(edge) or edges.get(f"{edge}:0") or edge.partition(":")[0]

        for node in nodes:
            node.input[:] = [flat(edge) for edge in node.input]
        return FunctionBody(
            [argument.name for argument in function.signature.input_arg],
            nodes,
            [flat(function.ret[result.name]) for result in function.signature.output_arg],
            sorted(function.control_ret.values()),
        )

    def set_body(self, name: str, body: FunctionBody) -> None:
        function = self.functions[name]
        edges = {short: long for node in body.nodes for short, long in self._output_names(node)}
        del function.node_def[:]
        function.node_def.extend(body.nodes)
        for node in function.node_def:
            node.input[:] = [edges.get(plain_name(edge), edge) for edge in node.input]
        for result, edge in zip(function.signature.output_arg, body.results, strict=True):
            function.ret[result.name] = edges.get(edge, edge)

    def duplicate(self, name: str) -> FunctionDef:
        """Adds a copy of the function `name` to the library under a new name. Returns the copy."""
        copy = self._library.function.add()
        copy.CopyFrom(self.functions[name])
        copy.signature.name = unique_name(name, self.functions)
        self.functions[copy.signature.name] = copy
        return copy

    def callee(self, node: NodeDef) -> str | None:
        """Returns the name of the function that a node calls, if that call can be inlined."""
        name = node.attr["f"].func.name if node.op in CALLS else node.op
        function = self.functions.get(name)
        if function is None or function.signature.attr:
            return None
        # XLA's own ops have no kernel outside a compiled function.
        return None if any(inner.op.startswith("Xla") for inner in function.node_def) else name

    def _output_names(self, node: NodeDef) -> Iterator[tuple[str, str]]:
        """Yields two names for each output: `x:1` for a graph, `x:output:1` for a function."""
        labels = [port.label for port in output_ports(node, self.functions)] or ["output:0"]
        for index, label in enumerate(labels):
            yield join_name(node.name, index), f"{node.name}:{label}"


def inline_calls(graph: Graph, skip: Collection[str] = ()) -> Graph:
    """Returns the graph with each call replaced by the function's nodes, also inside loops.

    The new nodes get the call's name as their scope. The call itself becomes an IdentityN, so that
    its outputs keep their names. The calls named in `skip` stay as they are.
    """
    if not graph.functions:
        return graph
    result = graph.copy()
    library = FunctionLibrary(result)
    nodes = inlined([copy_of(node) for node in graph], library, skip)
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


def inlined(
    nodes: list[NodeDef], library: FunctionLibrary, skip: Collection[str] = ()
) -> list[NodeDef]:
    """Returns `nodes` with each function call inlined. The nodes passed in are modified."""
    has_v1_control_flow = any(node.op in ("Switch", "Enter") for node in nodes)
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
            raise ModelError(
                f"the call to the function '{name}' is nested more than {MAX_CALL_DEPTH} levels "
                "deep, which is the limit. Check whether the function calls itself."
            )
        *inner, end = _expand(
            node, library.body(name), library.functions[name], taken, has_v1_control_flow
        )
        if not control_inputs(end):
            shortcuts.update({join_name(end.name, i): edge for i, edge in enumerate(end.input)})
        pending += [(new, depth + 1) for new in (end, *reversed(inner))]
    for node in result:
        node.input[:] = [_follow(edge, shortcuts) for edge in node.input]
    return result


def _follow(edge: str, shortcuts: Mapping[str, str]) -> str:
    """Returns the tensor that an edge really comes from, if the edge names an inlined call."""
    for _ in shortcuts:
        if plain_name(edge) not in shortcuts:
            break
        edge = shortcuts[plain_name(edge)]
    return edge


def _expand(
    call: NodeDef,
    body: FunctionBody,
    function: FunctionDef,
    taken: set[str],
    has_v1_control_flow: bool,
) -> list[NodeDef]:
    """Returns the nodes that replace `call`. The last one in the list has the name of `call`."""
    names = {}
    for old in (*body.arguments, *(node.name for node in body.nodes)):
        names[old] = unique_name(f"{call.name}/{old}", taken)
        taken.add(names[old])
    if len(data_inputs(call)) != len(body.arguments):
        raise ModelError(
            f"node '{call.name}' calls its function with the wrong number of inputs. "
            "Export the model again."
        )
    given = dict(zip(body.arguments, data_inputs(call), strict=True))
    gate = control_inputs(call)
    entries = []
    if gate or has_v1_control_flow:
        entries = [
            make_node(names[arg.name], "Identity", [given[arg.name], *gate], T=arg.type)
            for arg in function.signature.input_arg
        ]
        given = {argument: names[argument] for argument in given}
    if has_v1_control_flow:
        # In a TensorFlow 1 branch or loop, a node without inputs would run outside of it.
        gate = [f"^{entry.name}" for entry in entries] or gate

    def moved(edge: str) -> str:
        source = source_node(edge)
        if edge.startswith("^"):
            return f"^{source_node(given[source]) if source in given else names[source]}"
        return given.get(source) or join_name(names[source], split_name(edge)[1])

    effects = _independent_effects(body)
    for node in body.nodes:
        node.name = names[node.name]
        node.input[:] = [moved(edge) for edge in node.input] or gate
        node.attr.pop("_class", None)
    end = make_node(call.name, "IdentityN" if body.results else "NoOp", map(moved, body.results))
    end.input.extend(f"^{names[effect]}" for effect in effects)
    if body.results:
        end.attr["T"].list.type.extend(result.type for result in function.signature.output_arg)
    return [*entries, *body.nodes, end]


def _independent_effects(body: FunctionBody) -> list[str]:
    """Returns the names of the nodes in `body` that have side effects and need a control edge.

    A node needs no edge if every result already depends on it, or if it only reads a variable.
    """
    index = NodeIndex(body.nodes)
    effects = {name for name in body.effects if index.nodes[name].op != "ReadVariableOp"}
    implied = set(effects) if body.results else set()
    for result in body.results:
        if implied:
            implied.intersection_update(index.upstream([result]))
    return sorted(effects - implied)
