"""Records many tensors of a graph in one run."""

from collections.abc import Collection, Sequence

import numpy as np

from persistor.errors import ModelError, did_you_mean
from persistor.execution.bulk_fetch import fetch_all
from persistor.graphdef.consumers import Consumers
from persistor.graphdef.graph import pre_order
from persistor.graphdef.interface import numpy_dtype, value_outputs
from persistor.graphdef.nodes import (
    data_inputs,
    input_ports,
    needed_nodes,
    nodes_by_name,
    output_types,
    shape_proto,
    source_node,
)
from persistor.graphdef.slicing import graph_of, unique_scope
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import Arrays, matching, split_name

IN_LOOP = "inside a while loop"
DEAD = "on a branch that was not taken"
OVERWRITTEN = "overwritten in place later in the run"

# Before resources had a type of their own, a handle was a string with a counter in it.
_STRING_HANDLES = frozenset(
    {"TensorArray", "TensorArrayV2", "Stack", "HashTable", "MutableHashTable"}
    | {"MutableHashTableOfTensors", "MutableDenseHashTable"}
)
_DEPTH_CHANGES = {"Enter": 1, "RefEnter": 1, "Exit": -1, "RefExit": -1}
_ALIASING = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient"})


def record_intermediates(
    graph: GraphDef, inputs: Arrays, outputs: Sequence[str], globs: Sequence[str] = ("*",)
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors on the way to `outputs` that match `globs`, and why any were left out."""
    return fetch_live(graph, inputs, intermediate_names(graph, inputs, outputs, globs))


def intermediate_names(
    graph: GraphDef, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
) -> list[str]:
    """The tensors between `fed` and `outputs` that match `globs`, each after its inputs."""
    nodes = [node for node in needed_nodes(graph, outputs, fed) if not _is_handle(node)]
    known = [name for node in nodes for name in value_outputs(node, graph) if name not in fed]
    chosen: set[str] = set()
    for glob in globs:
        found = matching(glob, known)
        if not found and glob != "*":
            raise ModelError(
                f"intermediates: '{glob}' matches no tensor that the outputs are computed from."
                f"{did_you_mean(glob, known)} Name any other tensor under `outputs`."
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def fetch_live(
    graph: GraphDef, inputs: Arrays, names: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Those of the tensors that have a value, in order, and for each other the reason.

    It runs in a Session of its own, so that it cannot disturb the predictions.
    """
    nodes = needed_nodes(graph, names, inputs)
    looping = loop_nodes(nodes)
    left_out = {name: IN_LOOP for name in names if split_name(name)[0] in looping}
    left_out |= dict.fromkeys(filter(_overwritten(nodes, graph).__contains__, names), OVERWRITTEN)
    wanted = [name for name in names if name not in left_out]
    probes: dict[str, str] = {}
    if any(node.op in ("Switch", "RefSwitch", "_SwitchN") for node in nodes):
        graph, probes = _with_probes(graph, wanted)
    fetches = [n for name in wanted for n in _probe_outputs(probes.get(name)) or [name]]
    values = fetch_all(graph, inputs, fetches)
    recorded = {}
    for name in wanted:
        if name not in probes:
            recorded[name] = values[name]
        elif values[f"{probes[name]}:1"] == 0:
            recorded[name] = values[probes[name]]
        else:
            left_out[name] = DEAD
    return recorded, left_out


def loop_nodes(nodes: Collection[NodeDef]) -> set[str]:
    """The nodes inside TensorFlow 1 while loops: from an Enter up to the outermost Exit."""
    consumers = Consumers(nodes)
    ops = {node.name: node.op for node in nodes}
    roots = [n.name for n in nodes if not any(source_node(edge) in ops for edge in n.input)]

    def after(name: str) -> list[str]:
        return [node.name for node in reversed(consumers.of(name))]

    outer = dict.fromkeys(roots, 0)
    depth = {}
    for name in pre_order(reversed(roots), after):
        depth[name] = outer[name] + _DEPTH_CHANGES.get(ops[name], 0)
        for node in consumers.of(name):
            outer[node.name] = depth[name]
    return {name for name, level in depth.items() if level > 0}


def _is_handle(node: NodeDef) -> bool:
    is_string_reference = (
        node.op == "RefIdentity" and node.attr["T"].type == tf.string.as_datatype_enum
    )
    return node.op in _STRING_HANDLES or is_string_reference


def _overwritten(nodes: Collection[NodeDef], graph: GraphDef) -> set[str]:
    """The tensors whose memory a later op writes to, so a fetch would show that op's result."""
    references = set()
    written = set()
    for node in nodes:
        if node.op == "TemporaryVariable":
            references.add(node.name)
        elif references and not node.op.startswith("Ref"):
            ports = zip(data_inputs(node), input_ports(node, graph), strict=False)
            if targets := {edge for edge, port in ports if port.is_ref and edge in references}:
                written |= targets
                references.add(node.name)
    for node in nodes if written else ():
        if node.op in _ALIASING and data_inputs(node)[0] in written:
            written.add(node.name)
    return written


def _probe_outputs(probe: str | None) -> list[str]:
    return [probe, f"{probe}:1"] if probe else []


def _with_probes(graph: GraphDef, names: Sequence[str]) -> tuple[GraphDef, dict[str, str]]:
    """The graph with a Merge of each tensor and a late fallback, and each Merge's name.

    Fetching a dead tensor would fail the run. A Merge's second output says which input arrived.
    """
    probed = graph_of(graph.node, graph)
    nodes = nodes_by_name(graph)
    scope = unique_scope("persistor_probe", graph.node)
    probes = {}
    for number, name in enumerate(names):
        source, index = split_name(name)
        types = output_types(nodes[source], graph)
        if types is None or numpy_dtype(types[index]) is None:
            continue
        probes[name] = f"{scope}/{number}"
        # A ControlTrigger fires once its input is settled, alive or dead.
        settled = probed.node.add(name=f"{probes[name]}/settled", op="ControlTrigger")
        alive = probed.node.add(name=f"{probes[name]}/value", op="Identity", input=[name])
        settled.input.append(f"^{alive.name}")
        fallback = probed.node.add(name=f"{probes[name]}/fallback", op="Const")
        fallback.input.append(f"^{settled.name}")
        kind = types[index].as_datatype_enum
        fallback.attr["dtype"].type = fallback.attr["value"].tensor.dtype = kind
        fallback.attr["value"].tensor.tensor_shape.CopyFrom(shape_proto((0,)))
        merge = probed.node.add(name=probes[name], op="Merge", input=[alive.name, fallback.name])
        merge.attr["N"].i = 2
        merge.attr["T"].type = alive.attr["T"].type = kind
    return probed, probes
