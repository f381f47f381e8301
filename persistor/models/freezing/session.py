"""Makes a graph that needs no Session's state: no variables to restore, no tables to fill."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import ModelError
from persistor.execution.session import fault_text, session_config
from persistor.graphdef.functions import constant_node, copy_of, inline_calls, make_node
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS, tensor_spec
from persistor.graphdef.nodes import data_inputs, needed_nodes, nodes_by_name, output_types
from persistor.graphdef.outlines import Weights
from persistor.graphdef.serialising import refuse_too_heavy
from persistor.graphdef.slicing import graph_of, placeholder_node, prune, unique_name
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.freezing.tables import (
    INITIALISERS,
    TABLES,
    Contents,
    embed_tables,
    export_node,
)
from persistor.models.freezing.variables import VARIABLES, embed_variables
from persistor.tensors import join_name, plain_name, split_name


@dataclass(frozen=True)
class State:
    variables: Mapping[str, np.ndarray]
    tables: Mapping[str, Contents]


def freeze_session(
    session: tf.compat.v1.Session, fed: Collection[str], outputs: Sequence[str]
) -> GraphDef:
    """A self-contained graph from `fed` to `outputs`. Neither session nor graph is changed."""
    whole = session.graph.as_graph_def()
    graph = feedable(inline_calls(whole), fed, outputs)
    readers = _readers(whole)
    unreadable = [node for node in stateful_nodes(graph) if node.name not in readers]
    state = read_state(session, [n for n in stateful_nodes(graph) if n.name in readers], readers)
    return embed_state(
        graph, State(state.variables, {**state.tables, **_refill(whole, unreadable)})
    )


def embed_state(graph: GraphDef, state: State, weights: Weights | None = None) -> GraphDef:
    """With `weights` to hold the variables' values, it gives an outline."""
    if weights is None:
        refuse_too_heavy(sum(value.nbytes for value in state.variables.values()))
    graph = embed_variables(graph, state.variables, weights.constant if weights else constant_node)
    return portable(embed_tables(graph, state.tables))


def stateful_nodes(graph: GraphDef) -> list[NodeDef]:
    return [node for node in graph.node if node.op in VARIABLES or node.op in TABLES]


def feedable(graph: GraphDef, fed: Collection[str], outputs: Sequence[str]) -> GraphDef:
    """What lies between `fed` and `outputs`, with placeholders where the fed tensors came from."""
    fed_nodes = {split_name(name)[0] for name in fed}
    plain = {plain_name(name) for name in fed}
    nodes = nodes_by_name(graph)
    if missing := sorted(fed_nodes - set(nodes)):
        raise ModelError(f"the graph has no tensor '{missing[0]}'.")
    running = {node.name for node in needed_nodes(graph, outputs, plain)}
    replaced: list[NodeDef] = []
    for node in graph.node:
        if node.name not in fed_nodes or node.op in PLACEHOLDERS:
            replaced.append(node)
        elif (
            node.name in running and node.op not in PIPELINE_OPS and _output_count(graph, node) > 1
        ):
            replaced.append(node)  # Its other outputs are still computed.
        else:
            count = _output_count(graph, node)
            feeds_later_output = any(join_name(node.name, i) in plain for i in range(1, count))
            is_single = (node.name not in running or count == 1) and not feeds_later_output
            replaced += _stand_ins(graph, node, is_single, nodes)
    return prune(graph_of(replaced, graph), [*plain, *outputs])


def _output_count(graph: GraphDef, node: NodeDef) -> int:
    return len(output_types(node, graph) or [None])


def _stand_ins(
    graph: GraphDef, node: NodeDef, is_single: bool, taken: Collection[str]
) -> list[NodeDef]:
    if is_single:
        return [placeholder_node(node.name, tensor_spec(graph, node))]
    # A placeholder has one output, so `x:1` keeps its name only behind an IdentityN.
    holders = [
        placeholder_node(unique_name(f"{node.name}/{i}", taken), tensor_spec(graph, node, i))
        for i in range(_output_count(graph, node))
    ]
    bundle = make_node(node.name, "IdentityN", [holder.name for holder in holders])
    bundle.attr["T"].list.type.extend(holder.attr["dtype"].type for holder in holders)
    bundle.attr["_output_shapes"].list.shape.extend(h.attr["shape"].shape for h in holders)
    return [*holders, bundle]


def portable(graph: GraphDef) -> GraphDef:
    """A copy without what ties a graph to the machine that built it: devices and source files."""
    result = copy_of(graph)
    result.ClearField("debug_info")
    for nodes in (result.node, *(function.node_def for function in result.library.function)):
        for node in nodes:
            node.ClearField("device")
            node.ClearField("experimental_debug_info")
            node.attr.pop("_class", None)
            if node.op != "IdentityN":
                node.attr.pop("_output_shapes", None)
    return Graph(result)


def with_readers(graph: GraphDef, holders: Iterable[NodeDef]) -> tuple[GraphDef, dict[str, str]]:
    """The graph with a node that reads each variable or table, and those nodes' names."""
    result = copy_of(graph)
    taken = set(nodes_by_name(graph))
    readers = {}
    for holder in holders:
        name = readers[holder.name] = unique_name(f"{holder.name}/contents", taken)
        if holder.op in TABLES:
            result.node.append(export_node(name, holder))
        elif holder.op == "VarHandleOp":
            kind = holder.attr["dtype"].type
            result.node.append(make_node(name, "ReadVariableOp", [holder.name], dtype=kind))
        else:
            readers[holder.name] = holder.name
    return result, readers


def open_session(graph: GraphDef) -> tf.compat.v1.Session:
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(portable(graph), name="")
    return tf.compat.v1.Session(graph=imported, config=session_config())


def read_state(
    session: tf.compat.v1.Session, holders: Sequence[NodeDef], readers: Mapping[str, str]
) -> State:
    fetches = {
        node.name: [f"{readers[node.name]}:{i}" for i in range(2 if node.op in TABLES else 1)]
        for node in holders
    }
    try:
        values = session.run(fetches) if fetches else {}
    except RuntimeError as error:
        raise ModelError(
            f"the variables cannot be read: {error} Store the graph while its Session is open."
        ) from error
    except tf.errors.OpError as error:
        if len(holders) > 1:
            for holder in holders:  # To name the one at fault.
                read_state(session, [holder], readers)
        kind = "lookup table" if holders[0].op in TABLES else "variable"
        raise ModelError(
            f"the {kind} '{holders[0].name}' has no value: it was never initialised or restored. "
            f"TensorFlow says: {fault_text(error).splitlines()[0][:200]}"
        ) from error

    def array(value: object) -> np.ndarray:
        return np.asarray(value, dtype=object if isinstance(value, bytes) else None)

    return State(
        {node.name: array(values[node.name][0]) for node in holders if node.op in VARIABLES},
        {node.name: tuple(values[node.name]) for node in holders if node.op in TABLES},
    )


def _readers(graph: GraphDef) -> dict[str, str]:
    """For each variable and table, a node already in the graph that does nothing but read it."""
    readers = {
        node.name: node.name for node in graph.node if node.op in VARIABLES - {"VarHandleOp"}
    }
    for node in graph.node:
        if node.op.startswith(("ReadVariableOp", "LookupTableExport")) and len(node.input) == 1:
            readers.setdefault(plain_name(node.input[0]), node.name)
    return readers


def _refill(graph: GraphDef, holders: Sequence[NodeDef]) -> Mapping[str, Contents]:
    """Tables that the user's graph has no op to export are filled again in a Session of our own."""
    if not holders:
        return {}
    if stuck := next((node for node in holders if not node.op.startswith("HashTable")), None):
        raise ModelError(
            f"the graph has no op that reads '{stuck.name}' ({stuck.op}), so its value is out of "
            "reach. Create a tf.compat.v1.train.Saver in the graph first."
        )
    fillers = table_fillers(graph, holders)
    graph, readers = with_readers(graph, holders)
    with open_session(prune(graph, [*fillers, *readers.values()])) as session:
        try:
            session.run(fillers)
        except tf.errors.OpError as error:
            raise ModelError(f"a lookup table cannot be filled: {fault_text(error)}") from error
        return read_state(session, holders, readers).tables


def table_fillers(graph: GraphDef, holders: Iterable[NodeDef]) -> list[str]:
    """The ops that initialise those of `holders` that are static tables."""
    names = {node.name for node in holders if node.op.startswith("HashTable")}
    return [
        node.name
        for node in graph.node
        if node.op.startswith(INITIALISERS) and data_inputs(node)[0] in names
    ]
