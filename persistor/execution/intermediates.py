"""Records many tensors of a graph in one run.

An *intermediate* is a tensor between the inputs and the outputs. In TensorFlow 1 control flow, a
tensor on a branch that was not taken is *dead*: it has no value, and fetching it fails the run.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from persistor.errors import ModelError, did_you_mean
from persistor.execution.session import GraphRunner
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.graph import Graph, NodeIndex, pre_order
from persistor.graphdef.interface import numpy_dtype, value_outputs
from persistor.graphdef.nodes import (
    data_inputs,
    shape_proto,
    source_node,
    unique_name,
    unique_scope,
)
from persistor.graphdef.tensorflow import DataType, NodeDef, tf
from persistor.tensors import Arrays, matching, split_name

# Fixtures store these reasons for leaving out a tensor.
IN_LOOP = "inside a while loop"
DEAD = "on a branch that was not taken"
OVERWRITTEN = "overwritten in place later in the run"

MOST_PLAIN_FETCHES = 1000
# In a graph without these ops, every tensor has a value, and fetching it changes no result.
_NEED_SEPARATE_RUN = ("Switch", "Enter", "TemporaryVariable")

# Before resources had a type of their own, these ops gave a string that contains a counter.
_STRING_HANDLES = frozenset(
    {"TensorArray", "TensorArrayV2", "Stack", "HashTable", "MutableHashTable"}
    | {"MutableHashTableOfTensors", "MutableDenseHashTable"}
)
_DEPTH_CHANGES = {"Enter": 1, "RefEnter": 1, "Exit": -1, "RefExit": -1}
_ALIASING = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient"})


def record_intermediates(
    graph: Graph, inputs: Arrays, outputs: Sequence[str], globs: Sequence[str] = ("*",)
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the values of the tensors that match `globs`, and why any could not be fetched."""
    return fetch_live(graph, inputs, intermediate_names(graph, inputs, outputs, globs))


def intermediate_names(
    graph: Graph, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
) -> list[str]:
    """Returns the names of the intermediate tensors that match `globs`, in topological order."""
    nodes = [node for node in graph.needed(outputs, fed) if not _is_handle(node)]
    known = [name for node in nodes for name in value_outputs(node, graph) if name not in fed]
    chosen: set[str] = set()
    for glob in globs:
        found = matching(glob, known)
        if not found and glob != "*":
            raise ModelError(
                f"intermediates: '{glob}' matches no tensor that the outputs are computed "
                f"from.{did_you_mean(glob, known)} To store another tensor, add it to the entry's "
                "`outputs`."
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def fetch_live(
    graph: Graph, inputs: Arrays, names: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns two dicts by tensor name: the fetched values, and why any could not be fetched.

    The fetch uses a new Session, so it cannot change the state that the predictions depend on.
    """
    recorder = _Recorder(graph, inputs, names)
    with recorder.runner:
        return recorder.run(inputs)


class TensorRunner:
    """Runs a graph any number of times, for its `outputs` and for the `inner` tensors.

    One Session gives both kinds of tensor, unless fetching the inner ones could affect the outputs.
    """

    def __init__(
        self, graph: Graph, fed: Collection[str], outputs: Sequence[str], inner: Sequence[str] = ()
    ) -> None:
        nodes = graph.needed([*outputs, *inner], fed) if inner else []
        is_separate = len(inner) > MOST_PLAIN_FETCHES or any(
            word in node.op for node in nodes for word in _NEED_SEPARATE_RUN
        )
        self._fetches = list(dict.fromkeys([*outputs, *(() if is_separate else inner)]))
        self.runner = GraphRunner(graph, [*fed, *self._fetches])
        self._recorder = None
        if is_separate:
            # In a random graph, the outputs must come from the same run as the inner tensors.
            redrawn = outputs if random_nodes(graph, outputs, fed) else ()
            self._recorder = _Recorder(graph, fed, list(dict.fromkeys([*inner, *redrawn])))

    def run(self, inputs: Arrays) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Returns two dicts by tensor name: the values, and why any inner tensor has none."""
        before = self.runner.carried
        values = self.runner.run(inputs, self._fetches)
        if self._recorder is None:
            return values, {}
        self._recorder.runner.carried = before
        inner, left_out = self._recorder.run(inputs)
        return values | inner, left_out

    def reset(self) -> None:
        self.runner.reset()
        if self._recorder:
            self._recorder.runner.reset()

    def close(self) -> None:
        self.runner.close()
        if self._recorder:
            self._recorder.runner.close()


class _Recorder:
    """Fetches any number of tensors in one run, in linear time, even if some are dead."""

    def __init__(self, graph: Graph, fed: Collection[str], names: Sequence[str]) -> None:
        nodes = graph.needed(names, fed)
        looping, overwritten = loop_nodes(nodes), _overwritten(nodes, graph)
        self._left_out = {name: IN_LOOP for name in names if split_name(name)[0] in looping}
        self._left_out |= {name: OVERWRITTEN for name in names if name in overwritten}
        self._wanted = [name for name in names if name not in self._left_out]
        probes: dict[str, str] = {}
        if any(node.op in ("Switch", "RefSwitch", "_SwitchN") for node in nodes):
            graph, probes = _with_probes(graph, self._wanted)
        tensors = [*(probes.get(n, n) for n in self._wanted), *(f"{p}:1" for p in probes.values())]
        # The time that a Session needs to prepare a run grows with the square of the number of
        # fetches. So a long list of tensors goes into one op that hands them to Python.
        kinds = _numeric_types(graph, tensors) if len(tensors) > MOST_PLAIN_FETCHES else {}
        self._probes, self._fetches = probes, [name for name in tensors if name not in kinds]
        self._received: dict[str, np.ndarray] = {}
        if kinds:
            receiver = self._receiver(unique_name("persistor_receiver", graph.nodes), kinds)
            self._fetches.append(receiver.name)
            graph = graph.with_nodes([*graph, receiver])
        self.runner = GraphRunner(graph, {*fed, *tensors, *self._fetches})

    def run(self, inputs: Arrays) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        values = self.runner.run(inputs, self._fetches) if self._fetches else {}
        values |= self._received
        self._received.clear()
        dead = {name: DEAD for name, probe in self._probes.items() if values[f"{probe}:1"] != 0}
        recorded = {n: values[self._probes.get(n, n)] for n in self._wanted if n not in dead}
        return recorded, self._left_out | dead

    def _receiver(self, name: str, kinds: Mapping[str, DataType]) -> NodeDef:
        received = self._received

        def receive(*arrays: np.ndarray) -> bool:
            # The arrays may share memory with tensors that the Session is about to free.
            received.update(zip(kinds, map(np.array, arrays), strict=True))
            return True

        # TensorFlow keeps the callback registered for as long as this graph exists.
        with tf.Graph().as_default() as self._holder:
            tf.numpy_function(receive, [], tf.bool)
        receiver: NodeDef = self._holder.as_graph_def().node[0]
        receiver.name = name
        receiver.input.extend(kinds)
        receiver.attr["Tin"].list.type.extend(kinds.values())
        return receiver


def loop_nodes(nodes: Collection[NodeDef]) -> set[str]:
    """Returns the nodes inside TensorFlow 1 while loops, from an Enter up to the outermost Exit."""
    index = NodeIndex(nodes)
    roots = [n.name for n in nodes if not any(source_node(e) in index.nodes for e in n.input)]

    def after(name: str) -> list[str]:
        return [node.name for node in reversed(index.consumers(name))]

    outer = dict.fromkeys(roots, 0)
    depth = {}
    for name in pre_order(reversed(roots), after):
        depth[name] = outer[name] + _DEPTH_CHANGES.get(index.nodes[name].op, 0)
        for node in index.consumers(name):
            outer[node.name] = depth[name]
    return {name for name, level in depth.items() if level > 0}


def _is_handle(node: NodeDef) -> bool:
    is_string_reference = (
        node.op == "RefIdentity" and node.attr["T"].type == tf.string.as_datatype_enum
    )
    return node.op in _STRING_HANDLES or is_string_reference


def _overwritten(nodes: Collection[NodeDef], graph: Graph) -> set[str]:
    """Returns the tensors that a later op overwrites, so that a fetch would give wrong values."""
    references = set()
    written = set()
    for node in nodes:
        if node.op == "TemporaryVariable":
            references.add(node.name)
        elif references and not node.op.startswith("Ref"):
            ports = zip(data_inputs(node), graph.input_ports(node), strict=False)
            if targets := {edge for edge, port in ports if port.is_ref and edge in references}:
                written |= targets
                references.add(node.name)
    for node in nodes if written else ():
        if node.op in _ALIASING and data_inputs(node)[0] in written:
            written.add(node.name)
    return written


def _with_probes(graph: Graph, names: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """Returns a copy of `graph` with a probe for each named tensor, and the probes' names.

    A probe is a Merge of the tensor and a fallback that arrives later. It can be fetched even if
    the tensor is dead, and its second output says which of the two arrived.
    """
    probed = graph.with_nodes(graph).proto
    scope = unique_scope("persistor_probe", graph)
    probes = {}
    for number, name in enumerate(names):
        source, index = split_name(name)
        types = graph.output_types(graph.nodes[source])
        if types is None or numpy_dtype(types[index]) is None:
            continue
        probes[name] = f"{scope}/{number}"
        # A ControlTrigger fires after its input, even if that input is dead.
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
    return Graph(probed), probes


def _numeric_types(graph: Graph, names: Sequence[str]) -> dict[str, DataType]:
    """Returns the dtypes of those named tensors that are numeric or boolean, and not quantised."""
    kinds = {}
    for name in names:
        source, index = split_name(name)
        for kind in (graph.output_types(graph.nodes[source]) or [])[index : index + 1]:
            dtype = numpy_dtype(kind)
            if dtype is not None and dtype.kind in "biufc" and not kind.is_quantized:
                kinds[name] = kind.as_datatype_enum
    return kinds
