"""Takes out the branches that only training would run."""

from persistor.graphdef.tensorflow import set_function_attribute, tf


def drop_dead_branches(graph: tf.Graph) -> None:
    """Makes both branches the second where a conditional's test includes a constant False.

    tf-keras's RandomCrop tests `training and it fits` in the graph. Its first branch advances a
    random generator, which no frozen graph can hold.
    """
    for op in graph.get_operations():
        if op.type == "If" and _is_false(op.inputs[0]):
            set_function_attribute(op, "then_branch", op.get_attr("else_branch").name)


def _is_false(test: tf.Tensor) -> bool:
    op = test.op
    if op.type in ("Identity", "Squeeze", "All"):
        return _is_false(op.inputs[0])
    if op.type in ("Pack", "LogicalAnd"):
        return any(map(_is_false, op.inputs))
    return op.type == "Const" and not tf.get_static_value(test).all()
