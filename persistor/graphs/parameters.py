"""A model's variables and their sizes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Unpack, cast

from persistor.graphdef.nodes import all_nodes, attribute, nodes_by_name, shape_of, source_node
from persistor.graphdef.slicing import unique_name
from persistor.graphdef.tensorflow import GraphDef, MetaGraphDef, TensorShapeProto, tf
from persistor.graphs.collection_export import items_of
from persistor.graphs.graph_collections import variable_defs
from persistor.graphs.inspected import (
    Kind,
    ListsVariables,
    ModelLike,
    Options,
    Source,
    reading,
)
from persistor.models.freezing.variables import VARIABLES

_SAVED_KEYS = ("trainable_variables", "variables", "model_variables", "moving_average_variables")
_FLOATS = {kind.as_datatype_enum for kind in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}


@dataclass(frozen=True)
class ParameterCounts:
    """Numbers of trainable values. A frozen graph's are those of its float constants."""

    total: int
    by_scope: dict[str, int]
    """By the part of the name before its first `/`."""
    by_name: dict[str, int]
    all_variable_elements: int
    """`total`, and what is saved but not trained: moving averages, an optimiser's state."""
    uncounted: tuple[str, ...] = ()
    """The variables whose size the graph does not state."""


class _Variable(NamedTuple):
    name: str
    size: int | None
    is_trainable: bool


def count_parameters(model: ModelLike, **options: Unpack[Options]) -> ParameterCounts:
    """Counts the trainable parameters: in total, by top scope and by name."""
    with reading(model, options) as source:
        variables = _variables(source)
        if source.kind is Kind.FROZEN_GRAPH:
            variables += _float_constants(source.graph)
    variables = _with_unique_names(variables)
    by_name = {v.name: v.size for v in variables if v.is_trainable and v.size is not None}
    by_scope: Counter[str] = Counter()
    for name, size in by_name.items():
        by_scope[name.partition("/")[0]] += size
    return ParameterCounts(
        total=sum(by_name.values()),
        by_scope=dict(by_scope),
        by_name=by_name,
        all_variable_elements=sum(variable.size or 0 for variable in variables),
        uncounted=tuple(variable.name for variable in variables if variable.size is None),
    )


def variables_to_save(model: ModelLike, **options: Unpack[Options]) -> list[str]:
    """The names of the trainable, global, model and moving-average variables, each once."""
    with reading(model, options) as source:
        return [variable.name for variable in _with_unique_names(_variables(source))]


def _variables(source: Source) -> list[_Variable]:
    if source.kind is Kind.KERAS:
        return [
            _Variable(source_node(name), math.prod(shape), is_trainable)
            for name, shape, is_trainable in cast(ListsVariables, source.model).variables()
        ]
    if (
        source.kind is Kind.FROZEN_GRAPH
    ):  # One that was never frozen does not say which are trained.
        nodes = (node for node in source.graph.node if node.op in VARIABLES)
        return [_Variable(n.name, _size(attribute(n, "shape").shape), True) for n in nodes]
    if source.live is not None:
        return _live_variables(source.live)
    if source.meta.HasField("object_graph_def"):
        return _object_variables(source.meta)
    return _collected_variables(source.meta)


def _live_variables(graph: tf.Graph) -> list[_Variable]:
    collected = {key: list(items_of(graph, key)) for key in _SAVED_KEYS}
    captured = getattr(graph, "variables", ())  # The graph of a tf.function.
    trained = {id(v) for v in (*collected[_SAVED_KEYS[0]], *(v for v in captured if v.trainable))}
    everything = {id(v): v for items in (*collected.values(), captured) for v in items}
    return [
        _Variable(source_node(variable.name), variable.shape.num_elements(), key in trained)
        for key, variable in everything.items()
        if isinstance(variable, tf.Variable)
    ]


def _collected_variables(meta: MetaGraphDef) -> list[_Variable]:
    nodes = nodes_by_name(meta.graph_def)
    found: dict[str, _Variable] = {}
    for key in _SAVED_KEYS:
        for name in (source_node(item.variable_name) for item in variable_defs(meta, key)):
            is_stated = name in nodes and "shape" in nodes[name].attr
            size = _size(nodes[name].attr["shape"].shape) if is_stated else None
            found.setdefault(name, _Variable(name, size, key == "trainable_variables"))
    return list(found.values())


def _object_variables(meta: MetaGraphDef) -> list[_Variable]:
    """The variables of a TensorFlow 2 SavedModel."""
    objects = meta.object_graph_def.nodes
    # Freezing a Keras layer leaves its variables' flags set, but takes them off its own list.
    frozen: set[int] = set()
    for saved in objects:
        children = {child.local_name: child.node_id for child in saved.children}
        if "variables" in children and "trainable_variables" in children:
            every, trained = (
                {item.node_id for item in objects[children[key]].children}
                for key in ("variables", "trainable_variables")
            )
            frozen |= every - trained
    variables = {n: saved.variable for n, saved in enumerate(objects) if saved.HasField("variable")}
    return [
        _Variable(variable.name, _size(variable.shape), variable.trainable and number not in frozen)
        for number, variable in variables.items()
    ]


def _float_constants(graph: GraphDef) -> Iterator[_Variable]:
    for node in all_nodes(graph):
        if node.op == "Const" and (tensor := attribute(node, "value").tensor).dtype in _FLOATS:
            yield _Variable(node.name, _size(tensor.tensor_shape), True)


def _with_unique_names(variables: Iterable[_Variable]) -> list[_Variable]:
    """The variables, numbered where they share a name, as TensorFlow 2 lets them."""
    named: dict[str, _Variable] = {}
    for variable in variables:
        name = unique_name(variable.name, named)
        named[name] = variable._replace(name=name)
    return list(named.values())


def _size(proto: TensorShapeProto) -> int | None:
    shape = shape_of(proto)
    return None if shape is None or None in shape else math.prod(dim.size for dim in proto.dim)
