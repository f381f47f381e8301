"""Former functions that are now methods of Graph. To be deleted."""
# mypy: ignore-errors

from persistor.graphdef.effects import file_reads, unrepeatable_ops
from persistor.graphdef.graph import Graph, NodeIndex


def nodes_by_name(graph):
    return dict(Graph(graph).nodes)


def needed_nodes(graph, outputs, fed=()):
    return Graph(graph).needed(outputs, fed)


def all_nodes(graph):
    return Graph(graph).all_nodes


def with_function_bodies(graph, nodes):
    return Graph(graph).with_function_bodies(nodes)


def called_functions(graph, nodes):
    return Graph(graph).called_functions(nodes)


def op_types(graph, outputs, fed=()):
    return Graph(graph).op_types(outputs, fed)


def graph_of(nodes, like):
    return Graph(like).with_nodes(nodes)


def prune(graph, keep):
    return Graph(graph).prune(keep)


def graph_bytes(graph):
    return Graph(graph).to_bytes()


def graph_order(graph, outputs, fed=()):
    return Graph(graph).ordered(outputs, fed)


def in_order(nodes):
    return NodeIndex(nodes).ordered()


def origin(tensor, nodes):
    return NodeIndex(nodes.values()).origin(tensor)


def file_warnings(graph, outputs, given):
    return file_reads(Graph(graph), outputs, given)


def known_reason(graph, outputs, fed=()):
    return " ".join(
        map(
            __import__("persistor.reports.sentences").reports.sentences.sentence,
            unrepeatable_ops(Graph(graph), outputs, fed),
        )
    )
