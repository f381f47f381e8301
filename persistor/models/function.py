"""A model that is a TensorFlow function."""

from collections.abc import Iterator, Mapping
from typing import Any

from persistor.errors import ModelError
from persistor.graphs.canonical import canonical
from persistor.graphs.freeze_function import freeze_function
from persistor.graphs.naming import expose, legal_names
from persistor.graphs.tensorflow import GraphDef, tf
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions


class FunctionModel(GraphModel):
    def __init__(self, graph: GraphDef, outputs: list[str], options: OpenOptions) -> None:
        super().__init__(graph, "the function", options)
        self._outputs = outputs

    def own_outputs(self) -> list[str]:
        return list(self._outputs)


def is_function(candidate: Any) -> bool:
    kinds = tf.types.experimental
    return isinstance(candidate, kinds.ConcreteFunction | kinds.PolymorphicFunction)


def open_function(function: Any, options: OpenOptions) -> FunctionModel:
    """Freezes a concrete function, or a tf.function that has an input signature."""
    concrete = _concrete(function)
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    results = list(named_results(concrete.structured_outputs))
    if not results:
        raise ModelError("the function returns no tensor. Return one, a list or a dict of them.")
    if not all(isinstance(value, tf.Tensor | tf.TensorSpec) for _, value in results):
        raise ModelError("the function returns a sparse or ragged tensor. Return dense ones.")
    input_names = legal_names(_argument_name(tensor) for tensor in arguments)
    output_names = legal_names((name for name, _ in results), input_names)
    inputs = {name: tensor.name for name, tensor in zip(input_names, arguments, strict=True)}
    outputs = {n: tensor.name for n, tensor in zip(output_names, concrete.outputs, strict=True)}
    graph = expose(freeze_function(concrete), inputs, outputs)
    return FunctionModel(canonical(graph, output_names, input_names), output_names, options)


def named_results(results: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of what a call returned, in tf.nest's order, named by key or by position."""
    if isinstance(results, list | tuple) and len(results) == 1 and not hasattr(results, "_fields"):
        results = results[0]
    has_keys = isinstance(results, Mapping) or hasattr(results, "_fields")
    return named_leaves(results, "" if has_keys else "output")


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        parts = [(key, value[key]) for key in sorted(value)]
    elif isinstance(value, list | tuple):
        parts = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        if value is not None:
            yield name, value
        return
    for key, part in parts:
        yield from named_leaves(part, f"{name}_{key}" if name else str(key))


def _concrete(function: Any) -> Any:
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return function
    try:
        return function.get_concrete_function()
    except TypeError as error:
        if function.input_signature is not None:
            raise
        raise ModelError(
            "the tf.function has no input signature, so its inputs are unknown. Give it "
            "`input_signature=[tf.TensorSpec(...)]`, or pass `f.get_concrete_function(...)`."
        ) from error


def _argument_name(tensor: Any) -> str:
    """TensorFlow lowers the case of a placeholder's name in places, but notes the user's own."""
    node = tensor.op.node_def
    if "_user_specified_name" in node.attr:
        return node.attr["_user_specified_name"].s.decode()
    return node.name
