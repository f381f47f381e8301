"""Graph edits and look-ups that several converters need. This module loads TensorFlow."""

from collections.abc import Callable, Sequence

from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph, has_unknown_size
from persistor.graphdef.functions import LOOPS
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import tensor_spec
from persistor.graphdef.nodes import TRIVIAL_OPS, OpPort, constant_node, data_inputs, unique_name
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import Arrays, split_name


def with_input_ranks(subgraph: Subgraph) -> GraphDef:
    """Returns a copy of the graph in which each input of unknown rank has its array's rank.

    Converters accept unknown sizes, but not an unknown rank.
    """
    proto = subgraph.graph.copy()
    for node in proto.node:
        is_fed = node.op == "Placeholder" and node.name in subgraph.inputs
        if is_fed and ("shape" not in node.attr or node.attr["shape"].shape.unknown_rank):
            shape = tf.TensorShape([None] * subgraph.inputs[node.name].ndim)
            node.attr["shape"].shape.CopyFrom(shape.as_proto())
    return proto


def add_output_nodes(proto: GraphDef, outputs: Sequence[str]) -> list[str]:
    """Adds an Identity node after each output, and returns the new nodes' names.

    Converters keep the name of such a node, but may lose the name of any other.
    """
    graph = Graph(proto)
    scope = unique_name("persistor_output", {name.partition("/")[0] for name in graph.nodes})
    names = [f"{scope}/{number}" for number in range(len(outputs))]
    for name, output in zip(names, outputs, strict=True):
        identity = proto.node.add(name=name, op="Identity", input=[output])
        if types := graph.output_types(graph.producer(output)):
            identity.attr["T"].type = types[split_name(output)[1]].as_datatype_enum
    return names


def fix_list_shapes(proto: GraphDef, inputs: Arrays) -> None:
    """Gives each tensor list the static element shape that it has for these inputs.

    An RNN that was traced for any batch size collects its steps in a list of unknown element
    shape, which LiteRT cannot convert.
    """
    graph = Graph(proto)
    lists = {
        node.name: start
        for node in graph
        if node.op == "TensorListStack" and (start := _list_creator(node.input[0], graph))
        if not _is_static_shape(graph.producer(start.input[0]))
    }
    declared = (tensor_spec(graph, graph.producer(name)).shape for name in inputs)
    if not lists or any(map(has_unknown_size, declared)):  # A later run may have other sizes.
        return
    try:
        with GraphRunner(graph, [*inputs, *lists]) as runner:
            stacks = runner.run(inputs, list(lists))
    except ModelError:
        return  # The converter will report the unknown shapes itself.
    for stack, start in lists.items():
        name = unique_name(f"{stack}/fixed_shape", graph.nodes)
        kind = start.attr["shape_type"].type = tf.int32.as_datatype_enum
        proto.node.append(constant_node(name, list(stacks[stack].shape[1:]), kind))
        start.input[0] = graph.nodes[stack].input[1] = name


def _list_creator(edge: str, graph: Graph) -> NodeDef | None:
    """Follows a tensor list back through loops to the TensorListReserve that created it."""
    for _ in graph.nodes:
        node = graph.producer(edge)
        if node.op not in {*LOOPS, "Identity", "IdentityN"}:
            return node if node.op == "TensorListReserve" else None
        edge = data_inputs(node)[split_name(edge)[1]]
    return None


def _is_static_shape(shape: NodeDef) -> bool:
    return shape.op == "Const" and bool((tf.make_ndarray(shape.attr["value"].tensor) >= 0).all())


def original_op(name: str, graph: Graph) -> str | None:
    """Returns the TensorFlow op type that the converted model's node `name` came from, or None."""
    ops = _computing_nodes(graph)
    origins = [node for node in ops if name.startswith(node.name) or len(ops) == 1]
    return max(origins, key=lambda node: len(node.name)).op if origins else None


def ops_taking(graph: Graph, is_unsupported: Callable[[OpPort], bool]) -> list[str]:
    """Returns the type of each op that has an input for which `is_unsupported` is true."""
    nodes = _computing_nodes(graph)
    return [node.op for node in nodes if any(map(is_unsupported, graph.input_ports(node)))]


def unsupported_dtype(graph: Graph, dtype: str, converter: str) -> UnsupportedError:
    """Returns the error for a `converter` that lacks `dtype`. It lists the ops that use `dtype`."""
    kind = tf.as_dtype(dtype).as_datatype_enum
    ops = [
        node.op
        for node in _computing_nodes(graph)
        if kind in {port.type for port in (*graph.input_ports(node), *graph.output_ports(node))}
    ]
    return UnsupportedError(*ops or ["Placeholder"], reason=f"{converter} takes no {dtype}")


def _computing_nodes(graph: Graph) -> list[NodeDef]:
    return [node for node in graph.all_nodes if node.op not in TRIVIAL_OPS]
