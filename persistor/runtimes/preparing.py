"""Makes the graph that a runtime receives from a stored graph, with as few changes as possible.

Some changes undo side effects of persistor's own freezing, so that no runtime is blamed for them.
A stored graph keeps the variables that it writes, asks TensorFlow to lower its loops, and has a
mutable table for each captured table. A graph that a converter freezes has none of these.

The edits and look-ups that several converters need afterwards are here too.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from persistor.errors import FixtureError, ModelError
from persistor.execution.repairs import repair
from persistor.execution.session import GraphRunner, error_text
from persistor.execution.subgraphs import Subgraph, has_unknown_size
from persistor.fixtures.fixture import FixtureData, tolerance_of
from persistor.graphdef.editing import cut, lift_constants
from persistor.graphdef.effects import is_random
from persistor.graphdef.functions import LOOPS
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS, tensor_spec
from persistor.graphdef.nodes import (
    TRIVIAL_OPS,
    OpPort,
    constant_node,
    data_inputs,
    shape_proto,
    unique_name,
)
from persistor.graphdef.state import initial_state
from persistor.graphdef.tensorflow import GRAPH_ERRORS, GraphDef, NodeDef, tf
from persistor.models.freezing import handle_users, self_initialising, without_variables
from persistor.runtimes import UnsupportedError
from persistor.runtimes.interface import Backend
from persistor.tensors import Arrays, TensorSpec, split_name

_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2")


def prepare_for(
    backend: Backend, graph: Graph, fixture: FixtureData, *, lift: bool, dynamic: bool = False
) -> Subgraph:
    """Returns a fixture's graph in the form that `backend` receives.

    TensorFlow receives the stored graph unchanged, and must also compute the intermediates. If the
    fixture has several runs, its state is among the inputs and the outputs.
    """
    inputs, outputs = fixture.inputs, list(fixture.predictions)
    if fixture.later_runs:
        starts = {n: v for n, v in initial_state(graph).items() if n in fixture.state}
        inputs = {**starts, **inputs}
        outputs = list(dict.fromkeys([*outputs, *fixture.state.values()]))
    if backend.is_reference:
        _check_outputs_are_initialised(graph, fixture)
        others = [name for name in fixture.intermediates if name not in outputs]
        return Subgraph(graph, inputs, outputs, intermediates=others)
    subgraph = prepare(graph, inputs, outputs)
    subgraph = lifted(subgraph) if lift else subgraph
    return with_unknown_dimensions(subgraph, graph) if dynamic else subgraph


def prepare(graph: Graph, inputs: Arrays, outputs: Sequence[str]) -> Subgraph:
    """Returns only the nodes that `outputs` need, with a fixed-shape Placeholder for each input.

    The graph is repaired only if TensorFlow cannot import it, because converters use TensorFlow to
    import graphs. An op that only lacks a CPU kernel, such as a channels-first one, is kept.
    """
    specs = [TensorSpec(name, values.dtype, values.shape) for name, values in inputs.items()]
    graph, names = cut(graph, specs, outputs)
    fed = {placeholder: inputs[name] for name, placeholder in names.items()}
    tensors = {name: names.get(name, name) for name in outputs}
    keep = [*fed, *tensors.values()]
    graph = _undo_freezing_side_effects(graph, keep)
    repairs = []
    while error := _import_error(graph):
        repaired = repair(graph, error, keep, fed)
        if repaired is None:
            break  # The runtime may know an op that TensorFlow does not.
        graph = repaired.graph.prune(keep)
        repairs.append(repaired.applied)
    return Subgraph(
        _with_scalar_placeholders(graph),
        fed,
        list(tensors.values()),
        stored_names={own: name for name, own in names.items() if own != name},
        repairs=tuple(dict.fromkeys(repairs)),
    )


def lifted(subgraph: Subgraph) -> Subgraph:
    """Turns data constants into inputs, so that a converter cannot precompute the outputs."""
    graph, constants = lift_constants(subgraph.graph, subgraph.outputs)
    return replace(subgraph, graph=graph, inputs={**subgraph.inputs, **constants})


def with_unknown_dimensions(subgraph: Subgraph, stored: Graph) -> Subgraph:
    """Makes each input dimension unknown again if it is unknown in the `stored` graph."""
    proto = subgraph.graph.copy()
    for node in proto.node:
        original = stored.nodes.get(node.name) if node.name in subgraph.inputs else None
        # Any other fed node declares no shape at all, which differs from an unknown shape.
        if original is not None and original.op in PLACEHOLDERS | PIPELINE_OPS:
            declared = tensor_spec(stored, original).shape
            if has_unknown_size(declared):
                node.attr["shape"].shape.CopyFrom(shape_proto(declared))
    return replace(subgraph, graph=Graph(proto))


def _check_outputs_are_initialised(graph: Graph, fixture: FixtureData) -> None:
    """Raises if a stored output is uninitialised memory. Such a fixture would pass only by luck."""
    for node in graph:
        if node.op == "Empty" and is_random(node):
            values = fixture.predictions.get(node.name)
            is_shape_only = tolerance_of(fixture, node.name).compare == "shape"
            if values is not None and values.size and not is_shape_only:
                raise FixtureError(
                    f"'{node.name}' (Empty) returns uninitialised memory, so its values cannot be "
                    "reproduced. Set `compare: shape` in this output's tolerance."
                )


def _with_scalar_placeholders(graph: Graph) -> Graph:
    """Increases an old graph's version, under which a scalar's shape would count as unknown."""
    if graph.proto.versions.producer >= _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS:
        return graph
    newer = graph.copy()
    newer.versions.producer = _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
    return graph if _import_error(Graph(newer)) else Graph(newer)


def _import_error(graph: Graph) -> str:
    try:
        with tf.Graph().as_default():
            tf.import_graph_def(graph.copy(), name="")
    except GRAPH_ERRORS as error:
        return error_text(error)
    return ""


def _undo_freezing_side_effects(graph: Graph, keep: Collection[str]) -> Graph:
    graph = Graph(graph.copy())
    for node in graph.all_nodes:
        node.device = ""
        # A converter's Grappler would lower loops to Switch and Merge, and lose their lists.
        if "_lower_using_switch_merge" in node.attr:
            node.attr["_lower_using_switch_merge"].b = False
    for handle, storage in self_initialising(graph, "MutableHashTableV2"):
        if all(user.op in _TABLE_READS for user in handle_users(graph, handle)):
            storage.op = "HashTableV2"
    return without_variables(graph, keep)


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
