"""Finds the parts of a model that stay in training mode although it was called for inference."""

from collections.abc import Sequence

from persistor.errors import listed
from persistor.graphdef.effects import is_random
from persistor.graphdef.nodes import with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.keras.tracing import Trace
from persistor.tensors import split_name


def training_warnings(traced: Trace, graph: GraphDef, outputs: Sequence[str]) -> tuple[str, ...]:
    """One for each layer that overrides training=False, or is random in inference too."""
    ops = traced.ops_behind(outputs)
    blamed: set[tf.Operation] = set()
    warnings = []
    for name, call in traced.calls.items():
        own = [op for op in call.training_ops if op not in blamed]
        nodes = with_function_bodies(graph, [op.node_def for op in own])
        if ops.intersection(own) and any(_is_training_op(node) for node in nodes):
            blamed.update(own)
            warnings.append(
                f"layer '{split_name(name)[0]}' is hard-wired to training mode "
                "(training=True), so the golden is not one of inference and may not repeat."
            )
    rest = with_function_bodies(graph, [op.node_def for op in ops - blamed])
    if random := sorted(node.name for node in rest if _draws_numbers(node)):
        warnings.append(
            f"the model draws random numbers even with training=False, as if hard-wired to "
            f"training mode ({listed(random, 3)}), so the golden may not repeat."
        )
    return tuple(dict.fromkeys(warnings))


def _draws_numbers(node: NodeDef) -> bool:
    is_seeded = node.op.startswith(("StatelessRandom", "StatelessTruncatedNormal"))
    return is_seeded or (is_random(node) and node.op != "Empty")


def _is_training_op(node: NodeDef) -> bool:
    return _draws_numbers(node) or node.op.startswith("Assign")
