"""Inspects TensorFlow graphs.

Each function takes a live `tf.Graph`, a MetaGraphDef, a GraphDef or a model's path. With a path,
the keywords `signature`, `tags`, `weights` and `trust` mean the same as in a manifest.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import NamedTuple, Unpack, cast

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphdef.effects import is_random
from persistor.graphdef.fingerprint import Fingerprint, fingerprint_tensors
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.interface import input_specs, likely_outputs
from persistor.graphdef.nodes import attribute, data_inputs, shape_of, source_node, unique_name
from persistor.graphdef.tensorflow import (
    CollectionDef,
    MetaGraphDef,
    NodeDef,
    SignatureDef,
    TensorShapeProto,
    tf,
)
from persistor.graphdef.variables import VARIABLES
from persistor.graphs.inspected import (
    InspectedModel,
    ListsVariables,
    ModelKeywords,
    ModelKind,
    ModelLike,
    inspecting,
    items_of,
    name_in,
)
from persistor.models.forward_pass import predictions
from persistor.models.freezing import INITIALISERS
from persistor.models.saved_files import (
    asset_files,
    collected,
    collected_variables,
    default_signature,
    signature_names,
)
from persistor.tensors import TensorSpec, find_name, join_name, plain_name, split_name

__all__ = [
    "Fingerprint",
    "ParameterCounts",
    "Summary",
    "asset_annotations",
    "collection_defs",
    "count_parameters",
    "fingerprints",
    "node_names_in_collections",
    "summary",
    "train_ops",
    "variables_to_save",
]


_SAVED_KEYS = ("trainable_variables", "variables", "model_variables", "moving_average_variables")
VARIABLE_KEYS = (*_SAVED_KEYS, "local_variables", "metric_variables", "global_step")
_TRAIN_KEYS = ("train_op", "saved_model_train_op")
_TRAIN_SIGNATURE = "__saved_model_train_op"
# TensorFlow Transform's `annotate_asset` adds one item to each of these two collections.
_ANNOTATION_KEYS = ("tft_asset_key_collection", "tft_asset_filename_collection")
_FLOATS = {kind.as_datatype_enum for kind in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}


def collection_defs(model: ModelLike, **options: Unpack[ModelKeywords]) -> dict[str, CollectionDef]:
    """Returns each collection as a CollectionDef, the form that `import_meta_graph` reads."""
    with inspecting(model, options) as inspected:
        found = inspected.meta.collection_def
        return {key: copy.deepcopy(found[key]) for key in sorted(found)}


def node_names_in_collections(
    model: ModelLike, **options: Unpack[ModelKeywords]
) -> dict[str, list[str]]:
    """Returns the node names in each collection that holds ops, tensors or variables."""
    with inspecting(model, options) as inspected:
        live = inspected.live
        keys = live.get_all_collection_keys() if live else inspected.meta.collection_def
        found = {key: _node_names(inspected, key) for key in sorted(keys)}
    return {key: names for key, names in found.items() if names}


def train_ops(model: ModelLike, **options: Unpack[ModelKeywords]) -> list[str]:
    """Returns the names of the nodes that run a training step."""
    with inspecting(model, options) as inspected:
        names = [name for key in _TRAIN_KEYS for name in _node_names(inspected, key)]
        if _TRAIN_SIGNATURE in inspected.meta.signature_def:
            outputs = inspected.meta.signature_def[_TRAIN_SIGNATURE].outputs
            names += [outputs[key].name for key in sorted(outputs)]
    return _nodes_of(names)


def asset_annotations(model: ModelLike, **options: Unpack[ModelKeywords]) -> dict[str, str]:
    """Maps each asset's annotated key, or else the tensor that holds its path, to its file name."""
    with inspecting(model, options) as inspected:
        keys, files = (_texts(inspected.meta, key) for key in _ANNOTATION_KEYS)
        by_tensor = asset_files(inspected.meta) or _asset_constants(inspected)
    if len(keys) != len(files):
        raise ModelError(
            f"the graph annotates {len(keys)} asset key(s) but {len(files)} file name(s). For each "
            f"asset, add one item to each of the collections {_ANNOTATION_KEYS[0]} and "
            f"{_ANNOTATION_KEYS[1]}."
        )
    annotated = {_file_name(key): _file_name(file) for key, file in zip(keys, files, strict=True)}
    others = {
        plain_name(t): file for t, file in by_tensor.items() if file not in annotated.values()
    }
    return {**annotated, **others}


def _node_names(inspected: InspectedModel, key: str) -> list[str]:
    if inspected.live is not None:
        return _nodes_of(name_in(inspected.live, item) for item in items_of(inspected.live, key))
    variables = collected_variables(inspected.meta, key) if key in VARIABLE_KEYS else []
    return _nodes_of([*collected(inspected.meta, key), *(item.variable_name for item in variables)])


def _nodes_of(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(source_node(name) for name in names if name))


def _texts(meta: MetaGraphDef, key: str) -> list[str]:
    items = meta.collection_def[key].bytes_list.value if key in meta.collection_def else ()
    return [item.decode(errors="replace") for item in items]


def _asset_constants(inspected: InspectedModel) -> dict[str, str]:
    """Maps each constant in the collection `asset_filepaths` to the file name that it holds."""
    names = _node_names(inspected, "asset_filepaths")
    nodes = inspected.graph.nodes if names else {}
    return {
        name: _file_name(path.decode(errors="replace"))
        for name in names
        if name in nodes and nodes[name].op == "Const"
        for path in nodes[name].attr["value"].tensor.string_val[:1]
    }


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at both kinds of slash.


@dataclass(frozen=True)
class ParameterCounts:
    """The counts of a model's trainable parameters. A frozen graph's float constants count."""

    total: int
    by_scope: dict[str, int]
    """The counts by top scope, which is the part of a name before its first `/`."""
    by_name: dict[str, int]
    all_variable_elements: int
    """The number of trainable values plus other saved values, such as an optimiser's state."""
    uncounted: tuple[str, ...] = ()
    """The names of the variables whose size the graph does not state."""


class _Variable(NamedTuple):
    name: str
    size: int | None
    is_trainable: bool


def count_parameters(model: ModelLike, **options: Unpack[ModelKeywords]) -> ParameterCounts:
    """Counts the trainable parameters: in total, by top scope and by name."""
    with inspecting(model, options) as inspected:
        variables = _variables(inspected)
        if inspected.kind is ModelKind.FROZEN_GRAPH:
            variables += _float_constants(inspected.graph)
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


def variables_to_save(model: ModelLike, **options: Unpack[ModelKeywords]) -> list[str]:
    """Returns the names of the trainable, global, model and moving-average variables."""
    with inspecting(model, options) as inspected:
        return [variable.name for variable in _with_unique_names(_variables(inspected))]


def _variables(inspected: InspectedModel) -> list[_Variable]:
    if inspected.kind is ModelKind.KERAS:
        return [
            _Variable(source_node(name), math.prod(shape), is_trainable)
            for name, shape, is_trainable in cast(ListsVariables, inspected.model).variables()
        ]
    if inspected.kind is ModelKind.FROZEN_GRAPH:
        # A GraphDef that still has variables does not say which of them are trainable.
        nodes = (node for node in inspected.graph if node.op in VARIABLES)
        return [_Variable(n.name, _size(attribute(n, "shape").shape), True) for n in nodes]
    if inspected.live is not None:
        return _live_variables(inspected.live)
    if inspected.meta.HasField("object_graph_def"):
        return _object_variables(inspected.meta)
    return _collected_variables(inspected.meta)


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
    nodes = Graph(meta.graph_def).nodes
    found: dict[str, _Variable] = {}
    for key in _SAVED_KEYS:
        for name in (source_node(item.variable_name) for item in collected_variables(meta, key)):
            is_stated = name in nodes and "shape" in nodes[name].attr
            size = _size(nodes[name].attr["shape"].shape) if is_stated else None
            found.setdefault(name, _Variable(name, size, key == "trainable_variables"))
    return list(found.values())


def _object_variables(meta: MetaGraphDef) -> list[_Variable]:
    """Returns the variables of a TensorFlow 2 SavedModel."""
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


def _float_constants(graph: Graph) -> Iterator[_Variable]:
    for node in graph.all_nodes:
        if node.op == "Const" and (tensor := attribute(node, "value").tensor).dtype in _FLOATS:
            yield _Variable(node.name, _size(tensor.tensor_shape), True)


def _with_unique_names(variables: Iterable[_Variable]) -> list[_Variable]:
    """Returns `variables` with a number added to repeated names, which TensorFlow 2 allows."""
    named: dict[str, _Variable] = {}
    for variable in variables:
        name = unique_name(variable.name, named)
        named[name] = variable._replace(name=name)
    return list(named.values())


def _size(proto: TensorShapeProto) -> int | None:
    shape = shape_of(proto)
    return None if shape is None or None in shape else math.prod(dim.size for dim in proto.dim)


@dataclass(frozen=True)
class Summary:
    """An overview of a model. It includes the ops inside the functions that the graph calls."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    """The output names that the signature or Keras model declares; a guess for any other graph."""
    signatures: tuple[str, ...]
    op_counts: dict[str, int]
    """The number of nodes of each op type, the most common first."""
    random_ops: dict[str, list[str]]
    """The names of the nodes that draw random numbers, by op type."""
    stateful_ops: dict[str, list[str]]
    unknown_ops: dict[str, list[str]]
    """The names of the nodes whose op the installed TensorFlow does not have, by op type."""


def summary(model: ModelLike, **options: Unpack[ModelKeywords]) -> Summary:
    """Returns a model's inputs, likely outputs, op counts, and random, stateful and unknown ops."""
    with inspecting(model, options) as inspected:
        inputs, outputs = _interface_of(inspected)
        graph, signatures = inspected.graph, tuple(_signatures(inspected))
    nodes = graph.with_function_bodies(graph.proto.node)
    counts = Counter(node.op for node in nodes)
    definitions = {op: graph.op_definition(op) for op in counts}
    stateful = {op for op, found in definitions.items() if found and found.is_stateful}
    return Summary(
        tuple(inputs),
        tuple(outputs),
        signatures,
        op_counts=dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        random_ops=_by_op(nodes, is_random),
        stateful_ops=_by_op(nodes, lambda node: node.op in stateful),
        unknown_ops=_by_op(nodes, lambda node: definitions[node.op] is None),
    )


def _interface_of(inspected: InspectedModel) -> tuple[Sequence[TensorSpec], list[str]]:
    """Returns the model's input specs and output names, as a manifest would name them."""
    chosen = _chosen_signatures(inspected)
    if inspected.kind is ModelKind.KERAS or (
        inspected.kind is ModelKind.SAVED_MODEL and len(chosen) == 1
    ):
        try:
            outputs = inspected.model.own_outputs()
            return inspected.model.open_inputs(outputs), outputs
        except ModelError:
            # If the weights of a SavedModel are missing, we can still show its graph.
            if inspected.kind is ModelKind.KERAS:
                raise
    graph = inspected.graph
    tensors = (info.name for s in chosen for _, info in sorted(s.outputs.items()) if info.name)
    if outputs := list(dict.fromkeys(map(plain_name, tensors))):
        return input_specs(graph, outputs), outputs
    if inspected.meta.HasField("object_graph_def"):
        return [], []  # Without a signature, its graph only saves and restores.
    if inspected.kind is ModelKind.FROZEN_GRAPH:
        return _own_inputs(graph), likely_outputs(graph)
    return _own_inputs(graph), predictions(inspected.meta, graph)


def _signatures(inspected: InspectedModel) -> Mapping[str, SignatureDef]:
    found = inspected.meta.signature_def
    return {name: found[name] for name in signature_names(inspected.meta)}


def _chosen_signatures(inspected: InspectedModel) -> list[SignatureDef]:
    signatures, wanted = _signatures(inspected), inspected.options.signature
    if wanted is not None and wanted not in signatures:
        raise ModelError(
            f"the model has no signature '{wanted}'.{did_you_mean(wanted, signatures)} The model's "
            f"signatures: {listed(signatures, 30)}."
        )
    name = wanted or default_signature(inspected.path)
    return [signatures[name]] if name in signatures else list(signatures.values())


def _own_inputs(graph: Graph) -> list[TensorSpec]:
    """Returns every input except the one for the file name of a Saver."""
    restorers = (node for node in graph if node.op.startswith("Restore") and node.input)
    sources = {node.name: node.input[0] for node in graph if node.input}
    files = {source_node(node.input[0]) for node in restorers}
    files |= {sources[name] for name in files if name in sources}
    return [spec for spec in input_specs(graph) if spec.name not in files]


def _by_op(nodes: Iterable[NodeDef], counts: Callable[[NodeDef], bool]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for node in filter(counts, nodes):
        found[node.op].append(node.name)
    return dict(sorted(found.items()))


def fingerprints(
    model: ModelLike,
    names: Iterable[str] | None = None,
    *,
    fed: Iterable[str] = (),
    **options: Unpack[ModelKeywords],
) -> dict[str, Fingerprint]:
    """Returns a hash of the computation of each named tensor, and the inputs that it depends on.

    `names` defaults to the model's likely outputs. Nodes before a `fed` tensor are not hashed.
    """
    with inspecting(model, options) as inspected:
        given = _interface_of(inspected)[1] if names is None else _as_list(names)
        if inspected.path is None:
            is_frozen = inspected.kind is ModelKind.FROZEN_GRAPH
            graph = inspected.graph if is_frozen else _with_initialisers(inspected)
            wanted = [_find(name, graph) for name in given]
            stops = [_find(name, graph) for name in _as_list(fed)]
        else:
            opened = inspected.model
            wanted = [opened.find_output(name) for name in given]
            stops = [opened.find_input(name).name for name in _as_list(fed)]
            unique = list(dict.fromkeys(wanted))
            graph = inspected.frozen(unique, stops) if wanted else inspected.graph
    found = fingerprint_tensors(graph, wanted, stops)
    return {name: found[tensor] for name, tensor in zip(given, wanted, strict=True)}


def _as_list(names: Iterable[str]) -> list[str]:
    """Returns a list of names, given one name, several names, or tensors."""
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _find(name: str, graph: Graph) -> str:
    nodes = graph.nodes
    wanted, index = split_name(name)
    node = find_name(wanted, nodes)
    if node is None:
        raise ModelError(f"the graph has no tensor '{name}'.{did_you_mean(wanted, nodes)}")
    types = graph.output_types(nodes[node])
    if index and types is not None and index >= len(types):
        raise ModelError(
            f"the graph has no tensor '{name}': '{node}' has {len(types)} output(s), counted from "
            "0. Use a lower number after the colon."
        )
    return join_name(node, index)


def _with_initialisers(inspected: InspectedModel) -> Graph:
    """Returns the graph with each variable and table depending on its initialiser.

    The weights are not available here, so the fingerprint covers the initial values instead.
    """
    proto = inspected.graph.copy()
    nodes = NodeIndex(proto.node).nodes
    initial = {
        source_node(variable.variable_name): source_node(variable.initializer_name)
        for key in VARIABLE_KEYS
        for variable in collected_variables(inspected.meta, key)
    }
    for node in proto.node:
        if node.op.startswith(INITIALISERS) and data_inputs(node):
            initial.setdefault(source_node(node.input[0]), node.name)
    for holder, initialiser in initial.items():
        if holder in nodes and initialiser in nodes:
            nodes[holder].input.append(f"^{initialiser}")
    return Graph(proto)
