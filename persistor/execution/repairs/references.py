"""Reference-typed ops on frozen variables: TensorFlow's "incompatible with expected float_ref".

Every run starts from the frozen values. Plain ops are preferred, since other runtimes have them
and an intermediate tensor then keeps the value that it had when it was computed.
"""

from persistor.execution.repairs.frozen_variables import (
    REF_FORWARDERS,
    Uses,
    frozen_inputs,
    is_reference,
)
from persistor.execution.repairs.rewriting import Repair, like, replace_nodes
from persistor.graphdef.nodes import input_ports
from persistor.graphdef.slicing import rewire, unique_scope
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf

_PLAIN_OPS = {"AssignAdd": "AddV2", "AssignSub": "Sub"}


def _rewrite(graph: GraphDef) -> None:
    variables = {found.tensor: found.type for found in frozen_inputs(graph, is_reference)}
    uses = Uses(graph)
    if any(map(uses.sees_own_writes, variables)):
        _restore_variables(graph, variables)
        return
    users = uses.by_reference(variables)
    for node in users.values():
        if node.op in REF_FORWARDERS:
            node.op = node.op.removeprefix("Ref")
    writers = {name for name, node in users.items() if any(map(is_reference, input_ports(node)))}
    replace_nodes(graph, lambda node: node.name in writers, _without_references)


def _without_references(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if node.op == "Assign":
        return [inputs[1]]
    if node.op in _PLAIN_OPS:
        return like(node, inputs, _PLAIN_OPS[node.op])
    # The op's own kernel on a copy: repeated indices and empty updates then behave as they did.
    pairs = zip(inputs, input_ports(node), strict=True)
    return like(node, [_mutable_copy(value) if port.is_ref else value for value, port in pairs])


def _mutable_copy(value: tf.Tensor) -> tf.Tensor:
    storage = tf.raw_ops.TemporaryVariable(shape=[0], dtype=value.dtype)
    return tf.raw_ops.Assign(ref=storage, value=value, validate_shape=False)


def _restore_variables(graph: GraphDef, variables: dict[str, DataType]) -> None:
    """Puts a variable that lives for one run between each frozen value and its consumers."""
    scope = unique_scope("variables", graph.node)
    names = {tensor: f"{scope}/{number}" for number, tensor in enumerate(variables)}
    rewire(graph, names)
    for tensor, name in names.items():
        value = graph.node.add(name=f"{name}/value", op="Identity", input=[tensor])
        storage = graph.node.add(name=f"{name}/storage", op="TemporaryVariable")
        storage.input.append(f"^{value.name}")
        storage.attr["shape"].shape.dim.add(size=0)
        assign = graph.node.add(name=name, op="Assign", input=[storage.name, value.name])
        assign.attr["validate_shape"].b = False
        value.attr["T"].type = assign.attr["T"].type = variables[tensor]
        storage.attr["dtype"].type = variables[tensor]


REFERENCES = Repair(
    kind="reference-ops",
    action="ran {ops} on the frozen values of their variables",
    symptom=r"incompatible with expected \w+_ref",
    find=lambda graph: [found.node for found in frozen_inputs(graph, is_reference)],
    rewrite=_rewrite,
)
