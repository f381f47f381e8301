"""Ops that take a variable's handle where freezing left a constant: "expected resource".

TensorFlow 1 froze Keras embeddings, batch norms and recurrent layers that way.
"""

from persistor.execution.repairs.frozen_variables import frozen_inputs, is_resource
from persistor.execution.repairs.rewriting import Repair
from persistor.graphdef.slicing import unique_scope
from persistor.graphdef.tensorflow import DataType, GraphDef, tf


def _rewrite(graph: GraphDef) -> None:
    scope = unique_scope("handles", graph.node)
    handles: dict[str, str] = {}
    for found in frozen_inputs(graph, is_resource):
        if found.tensor not in handles:
            handles[found.tensor] = f"{scope}/{len(handles)}"
            _add_variable(graph, handles[found.tensor], found.tensor, found.type)
        found.node.input[found.position] = handles[found.tensor]


def _add_variable(graph: GraphDef, name: str, value: str, kind: DataType) -> None:
    """Adds a handle, called `name`, of a variable that each run sets to `value` first."""
    storage = graph.node.add(name=f"{name}/storage", op="VarHandleOp")
    storage.attr["shape"].shape.unknown_rank = True
    storage.attr["shared_name"].s = name.encode()
    assign = graph.node.add(name=f"{name}/set", op="AssignVariableOp", input=[storage.name, value])
    storage.attr["dtype"].type = assign.attr["dtype"].type = kind
    handle = graph.node.add(name=name, op="Identity", input=[storage.name, f"^{assign.name}"])
    handle.attr["T"].type = tf.resource.as_datatype_enum


RESOURCES = Repair(
    kind="resource-ops",
    action="gave {ops} variables that hold the frozen values",
    symptom=r"incompatible with expected resource",
    find=lambda graph: [found.node for found in frozen_inputs(graph, is_resource)],
    rewrite=_rewrite,
)
