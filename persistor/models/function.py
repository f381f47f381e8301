"""A model that is a TensorFlow function."""

from collections.abc import Iterator, Mapping
from typing import Any

from persistor.errors import ModelError
from persistor.graphdef.canonical import canonical
from persistor.graphdef.naming import expose, legal_names
from persistor.graphdef.outlines import Weights
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.models.freezing.function import ConcreteFunction, freeze_function
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions
from persistor.tensors import TensorSpec

Names = list[tuple[str, str]]


class FunctionModel(GraphModel):
    """`inputs` and `outputs` pair the function's own names, which are any text, with the nodes'."""

    def __init__(
        self,
        graph: GraphDef,
        inputs: Names,
        outputs: Names,
        options: OpenOptions,
        weights: Weights | None,
    ) -> None:
        super().__init__(graph, "the function", options)
        self.weights = weights
        self._inputs = inputs
        self._outputs = outputs

    def own_outputs(self) -> list[str]:
        return [node for _, node in self._outputs]

    def find_input(self, name: str) -> TensorSpec:
        return super().find_input(_node_for(name, self._inputs))

    def find_output(self, name: str) -> str:
        return super().find_output(_node_for(name, self._outputs))


def _node_for(name: str, names: Names) -> str:
    if any(node == name for _, node in names):
        return name
    return next((node for key, node in names if key == name), name)


def is_function(candidate: object) -> bool:
    kinds = tf.types.experimental
    return isinstance(candidate, kinds.ConcreteFunction | kinds.PolymorphicFunction)


def open_function(function: tf.types.experimental.Callable, options: OpenOptions) -> FunctionModel:
    """Freezes a concrete function, or a tf.function that has an input signature."""
    concrete = _concrete(function)
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    results = list(named_results(concrete.structured_outputs))
    if not results:
        raise ModelError("the function returns no tensor. Return one, a list or a dict of them.")
    if not all(isinstance(value, tf.Tensor | tf.TensorSpec) for _, value in results):
        raise ModelError("the function returns a sparse or ragged tensor. Return dense ones.")
    input_keys, output_keys = list(map(_argument_name, arguments)), [key for key, _ in results]
    input_names = legal_names(input_keys)
    output_names = legal_names(output_keys, input_names)
    inputs = {name: tensor.name for name, tensor in zip(input_names, arguments, strict=True)}
    outputs = {n: tensor.name for n, tensor in zip(output_names, concrete.outputs, strict=True)}
    weights = Weights() if options.outline else None
    graph = expose(freeze_function(concrete, weights), inputs, outputs)
    return FunctionModel(
        canonical(graph, output_names, input_names),
        list(zip(input_keys, input_names, strict=True)),
        list(zip(output_keys, output_names, strict=True)),
        options,
        weights,
    )


def named_results(results: object) -> Iterator[tuple[str, object]]:
    """The leaves of what a call returned, in tf.nest's order, named by key or by position."""
    if isinstance(results, list | tuple) and len(results) == 1 and not hasattr(results, "_fields"):
        results = results[0]
    has_keys = isinstance(results, Mapping) or hasattr(results, "_fields")
    return named_leaves(results, "" if has_keys else "output")


def named_leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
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


def _concrete(function: Any) -> ConcreteFunction:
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


def _argument_name(tensor: tf.Tensor) -> str:
    """TensorFlow lowers the case of a placeholder's name in places, but notes the user's own."""
    node = tensor.op.node_def
    if "_user_specified_name" in node.attr:
        return node.attr["_user_specified_name"].s.decode()
    return node.name
