"""Walks a GraphDef without importing it, so that broken and very deep graphs can be read too."""

from collections.abc import Collection, Iterable, Iterator

from persistor.errors import ModelError
from persistor.graphs.tensorflow import GraphDef, NodeDef, op_def_registry, tf
from persistor.tensors import plain_name, split_name


def nodes_by_name(graph: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph.node}


def source_node(edge: str) -> str:
    """The node behind an entry of `NodeDef.input`: `x`, `x:1` or `^x`."""
    return split_name(edge.removeprefix("^"))[0]


def data_inputs(node: NodeDef) -> list[str]:
    return [plain_name(edge) for edge in node.input if not edge.startswith("^")]


def control_inputs(node: NodeDef) -> list[str]:
    return [edge for edge in node.input if edge.startswith("^")]


def needed_nodes(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The nodes that run to compute `outputs`, each after its inputs (a loop's back edge aside).

    The walk stops at the `fed` tensors, whose own nodes are left out unless they run as well.
    """
    nodes = nodes_by_name(graph)
    stops = {plain_name(name) for name in fed}

    def sources(edges: Iterable[str]) -> Iterator[str]:
        for edge in edges:
            name = source_node(edge)
            if name not in nodes:
                raise ModelError(f"the graph refers to a node '{name}' that it does not have.")
            is_fed_placeholder = name in stops and nodes[name].op.startswith("Placeholder")
            if plain_name(edge) not in stops and not is_fed_placeholder:
                yield name

    ordered: list[NodeDef] = []
    seen: set[str] = set()
    stack: list[tuple[NodeDef | None, Iterator[str]]] = [(None, sources(outputs))]
    while stack:
        node, pending = stack[-1]
        name = next((source for source in pending if source not in seen), None)
        if name is not None:
            seen.add(name)
            stack.append((nodes[name], sources(nodes[name].input)))
            continue
        stack.pop()
        if node is not None:
            ordered.append(node)
    return ordered


def called_functions(graph: GraphDef, nodes: Iterable[NodeDef]) -> list[NodeDef]:
    """The FunctionDefs of the graph's library that `nodes` call, at any depth."""
    library = {function.signature.name: function for function in graph.library.function}
    called: dict[str, NodeDef] = {}
    pending = list(nodes) if library else []
    while pending:
        node = pending.pop()
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name, *(function.name for function in attr.list.func)]
        for name in names:
            if name in library and name not in called:
                called[name] = library[name]
                pending.extend(library[name].node_def)
    return [called[name] for name in sorted(called)]


def with_function_bodies(graph: GraphDef, nodes: Collection[NodeDef]) -> list[NodeDef]:
    """`nodes`, and the nodes inside every function that they call."""
    bodies = (function.node_def for function in called_functions(graph, nodes))
    return [*nodes, *(node for body in bodies for node in body)]


def op_definition(op: str, graph: GraphDef | None = None) -> NodeDef | None:
    """The OpDef of a registered op or of a function in the graph; None for an unknown op."""
    definition = op_def_registry.get(op)
    if definition is None and graph is not None:
        signatures = (function.signature for function in graph.library.function)
        return next((signature for signature in signatures if signature.name == op), None)
    return definition


def output_types(node: NodeDef, graph: GraphDef | None = None) -> list[tf.DType] | None:
    """The type of each output of a node; None for an unknown op."""
    definition = op_definition(node.op, graph)
    if definition is None:
        return None

    def attr(name: str) -> NodeDef:
        if name in node.attr:
            return node.attr[name]
        return next(known.default_value for known in definition.attr if known.name == name)

    types: list[int] = []
    for output in definition.output_arg:
        if output.type_list_attr:
            types += attr(output.type_list_attr).list.type
        else:
            count = attr(output.number_attr).i if output.number_attr else 1
            types += [attr(output.type_attr).type if output.type_attr else output.type] * count
    return [tf.as_dtype(kind).base_dtype for kind in types] if all(types) else None
