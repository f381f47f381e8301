"""Puts the values of a graph's variables into the graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from persistor.graphdef.functions import (
    BRANCHES,
    CALLS,
    LOOPS,
    Library,
    constant_node,
    copy_of,
    function_attributes,
    make_node,
)
from persistor.graphdef.graph import pre_order
from persistor.graphdef.nodes import control_inputs, data_inputs, op_definition, source_node
from persistor.graphdef.slicing import graph_of, unique_name
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import join_name

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
_PASS_ON = {"Identity": 1, "Enter": 1, "Switch": 2}  # Each with its number of outputs.
_BOOKKEEPING = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")

Constant = Callable[[str, np.ndarray, int], NodeDef]
"""Makes the node for a name, values and a dtype."""


def embed_variables(
    graph: GraphDef, values: Mapping[str, np.ndarray], constant: Constant = constant_node
) -> GraphDef:
    """The graph with a constant for each variable that it only reads.

    One that it also writes stays a variable, and starts every run from its value.
    """
    variables = {node.name: node for node in graph.node if node.name in values}
    trial = _Reads(copy_of(graph), variables)
    written = trial.written
    if written:
        read_only = {name: node for name, node in variables.items() if name not in written}
        trial = _Reads(copy_of(graph), read_only)
    taken = {node.name for node in trial.nodes}
    nodes = []
    for node in trial.nodes:
        if node.name in written:
            nodes += _self_initialising(node, values[node.name], taken, constant)
        elif node.name in variables:
            nodes.append(constant(node.name, values[node.name], node.attr["dtype"].type))
        else:
            nodes.append(node)
    return graph_of(nodes, trial.graph)


def _self_initialising(
    variable: NodeDef, value: np.ndarray, taken: set[str], constant: Constant
) -> list[NodeDef]:
    kind = variable.attr["dtype"].type
    storage, start, reset = (
        unique_name(f"{variable.name}/{part}", taken) for part in ("storage", "start", "reset")
    )
    is_resource = variable.op == "VarHandleOp"
    holder = make_node(storage, variable.op if is_resource else "TemporaryVariable", dtype=kind)
    if not is_resource:
        holder.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
        assign = make_node(variable.name, "Assign", [storage, start], T=kind)
        return [holder, constant(start, value, kind), assign]
    holder.attr["shape"].CopyFrom(variable.attr["shape"])
    holder.attr["shared_name"].s = storage.encode()
    return [
        holder,
        constant(start, value, kind),
        make_node(reset, "AssignVariableOp", [storage, start], dtype=kind),
        make_node(
            variable.name, "Identity", [storage, f"^{reset}"], T=tf.resource.as_datatype_enum
        ),
    ]


class _Reads:
    """Makes the readers of `variables` take values in place of handles, and notes the `written`."""

    def __init__(self, graph: GraphDef, variables: Mapping[str, NodeDef]) -> None:
        self.graph = graph
        self.written: set[str] = set()
        self._variables = variables
        self._library = Library(graph)
        self.nodes = list(graph.node)
        self._convert(self.nodes, {name: name for name in variables})

    def _convert(self, nodes: list[NodeDef], handles: dict[str, str]) -> None:
        """`handles` gives the variable behind a tensor, and grows by those that pass one on."""
        consumers = defaultdict(list)
        for node in nodes:
            for position, edge in enumerate(data_inputs(node)):
                consumers[edge].append((node, position))

        def onward(tensor: str) -> Iterator[str]:
            for node, position in consumers[tensor]:
                yield from self._passed_on(node, position, handles[tensor])

        for tensor in pre_order(list(handles), onward):
            handles.update(dict.fromkeys(onward(tensor), handles[tensor]))
        taken = {node.name for node in nodes}
        for node in list(nodes):
            given = {i: handles[e] for i, e in enumerate(data_inputs(node)) if e in handles}
            if given and not self._take_values(node, given, nodes, taken):
                self.written.update(given.values())

    def _passed_on(self, node: NodeDef, position: int, variable: str) -> Iterator[str]:
        is_resource = self._variables[variable].op == "VarHandleOp"
        if is_resource and (node.op == "IdentityN" or node.op in LOOPS):
            yield join_name(node.name, position)
        elif position == 0 and (is_resource or node.op.startswith("Ref")):
            count = _PASS_ON.get(node.op.removeprefix("Ref"), 0)
            yield from (join_name(node.name, index) for index in range(count))

    def _take_values(
        self, node: NodeDef, given: dict[int, str], nodes: list[NodeDef], taken: set[str]
    ) -> bool:
        """False where the node does more than read."""
        if node.op in ("IsVariableInitialized", "VarIsInitializedOp"):
            after = [f"^{source_node(edge)}" for edge in node.input]
            node.CopyFrom(constant_node(node.name, True, tf.bool.as_datatype_enum, after))
            return True
        resources = {i: v for i, v in given.items() if self._variables[v].op == "VarHandleOp"}
        if not resources:
            if node.op.startswith("Ref") and node.op.removeprefix("Ref") in _PASS_ON:
                node.op = node.op.removeprefix("Ref")
            definition = op_definition(node.op)
            return definition is None or not any(arg.is_ref for arg in definition.input_arg)
        kinds = {i: self._variables[name].attr["dtype"].type for i, name in resources.items()}
        node.ClearField("experimental_type")
        for key in _BOOKKEEPING:
            node.attr.pop(key, None)
        if node.op in _PASS_ON:
            node.attr["T"].type = kinds[0]
        elif node.op == "IdentityN":
            for position, kind in kinds.items():
                node.attr["T"].list.type[position] = kind
        elif node.op in CALLS | BRANCHES | LOOPS:
            self._specialise(node, resources)
        else:
            return _read_from_value(node, kinds.get(0, DataType(0)), nodes, taken)
        return True

    def _specialise(self, node: NodeDef, given: dict[int, str]) -> None:
        """Gives the node its own copies of its functions, since other callers may pass handles."""
        is_loop = node.op in LOOPS
        skipped = 1 if node.op in BRANCHES else 0  # The condition is no argument.
        arguments = {position - skipped: name for position, name in given.items()}
        for index, name in arguments.items():
            variable = self._variables[name]
            node.attr["T" if is_loop else "Tin"].list.type[index] = variable.attr["dtype"].type
            if is_loop and "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
                node.attr["output_shapes"].list.shape[index].CopyFrom(variable.attr["shape"].shape)
        for reference in function_attributes(node):
            function = self._library.duplicate(reference.name)
            reference.name = function.signature.name
            body = self._library.body(reference.name)
            handles = {body.arguments[index]: name for index, name in arguments.items()}
            self._convert(body.nodes, handles)
            self._library.set_body(reference.name, body)
            function.attr.pop("_input_shapes", None)
            carries = is_loop and reference.name == node.attr["body"].func.name
            for index, name in arguments.items():
                function.arg_attr.pop(index, None)
                function.resource_arg_unique_id.pop(index, None)
                signature = function.signature
                for side in [signature.input_arg, *([signature.output_arg] if carries else [])]:
                    side[index].type = self._variables[name].attr["dtype"].type
                    side[index].ClearField("handle_data")
                    side[index].ClearField("experimental_full_type")
            expected = arguments if carries else {}
            for index, result in enumerate(body.results):
                if handles.get(result) != expected.get(index):
                    self.written.update(filter(None, [handles.get(result), expected.get(index)]))


def _read_from_value(node: NodeDef, kind: DataType, nodes: list[NodeDef], taken: set[str]) -> bool:
    """Turns an op that reads through a handle into its twin for values; False if it has none."""
    if node.op == "ReadVariableOp":
        node.CopyFrom(make_node(node.name, "Identity", list(node.input), T=kind))
    elif node.op == "VariableShape":
        node.op = "Shape"
        node.attr["T"].type = kind
    elif node.op in ("ResourceGather", "ResourceGatherNd"):
        del node.attr["dtype"]
        node.attr.pop("validate_indices", None)
        node.attr["Tparams"].type = kind
        node.op = "GatherV2" if node.op == "ResourceGather" else "GatherNd"
        if node.op == "GatherV2":
            int32 = node.attr["Taxis"].type = DataType(tf.int32.as_datatype_enum)
            axis = node.attr["batch_dims"].i if "batch_dims" in node.attr else 0
            # The control edge keeps the axis in the same loop or branch as the indices.
            name = unique_name(f"{node.name}/axis", taken)
            nodes.append(constant_node(name, axis, int32, _after(node.input[1], nodes)))
            node.input[:] = [*data_inputs(node), name, *control_inputs(node)]
    else:
        return False
    return True


def _after(edge: str, nodes: list[NodeDef]) -> list[str]:
    in_frames = any(node.op == "Enter" for node in nodes)
    return [f"^{source_node(edge)}"] if in_frames else []
