"""Detects a graph that runs as in training, and switches off its dropout where that is safe.

No version of TensorFlow marks dropout or batch statistics with a reliable op or name, so we
recognise them by their arithmetic. A *switch* is a scalar input that may select the mode, such as
`is_training` or `keep_prob`.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.graphdef.effects import is_random
from persistor.graphdef.functions import BRANCHES, LOOPS, FunctionLibrary
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.known_values import Known, KnownValues, taken_path
from persistor.graphdef.nodes import (
    attribute,
    control_inputs,
    data_inputs,
    function_attributes,
    make_node,
    source_node,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.models.causes import TrainingMode
from persistor.tensors import STRING, Arrays, TensorSpec

_UNIFORM = frozenset({"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"})
_RESHAPING = frozenset({"Cast", "Reshape", "ExpandDims", "BroadcastTo"})
_SCALE_TOLERANCE = 1e-2  # In half precision, 1 / keep has three digits.

_SWITCH_NAME = re.compile(r"(?<![a-z])(is_?)?train(ing)?(?![a-z])|phase", re.IGNORECASE)
_MOST_SETTINGS = 64
_ELEMENTWISE = frozenset({"Add", "AddV2", "Cast", "Reshape", "ExpandDims", "Maximum"})


@dataclass(frozen=True)
class _Mask:
    random: str
    """The name of the random op that draws the mask."""
    keep: float | None
    """The share of the values that the mask keeps, if that is known."""


@dataclass(frozen=True)
class _Dropout:
    node: NodeDef
    """The node that applies the mask to the tensor `masked`."""
    masked: str
    mask: _Mask


def _find_dropouts(values: KnownValues) -> Iterator[_Dropout]:
    for node in values.nodes.values():
        edges = data_inputs(node)
        if node.op in ("Select", "SelectV2"):
            pairs = [(edges[1], edges[0])]
        else:
            pairs = _both_orders(edges) if node.op == "Mul" else []
        for masked, candidate in pairs:
            if mask := _mask(values, candidate):
                yield _Dropout(node, masked, mask)
                break


def switch_off_dropout(graph: Graph, fed: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Removes the dropout that no input controls. Returns the new graph and the changed nodes.

    Each dropout becomes an Identity of the tensor before the scaling, as in inference.
    """
    proto = graph.copy()
    names = _switch_off(list(proto.node), dict.fromkeys(fed), FunctionLibrary(proto), ())
    return Graph(proto), sorted(names)


def _switch_off(
    nodes: list[NodeDef], known: Known, library: FunctionLibrary, callers: tuple[str, ...]
) -> list[str]:
    """Removes dropout from `nodes`, in place, and from the loops and branches that they call."""
    values = KnownValues(NodeIndex(nodes), known, use_defaults=False)
    found = [
        (dropout.node, tensor)
        for dropout in _find_dropouts(values)
        if (tensor := _unscaled(values, dropout)) and not _is_optional(values, dropout.node)
    ]
    for node, tensor in found:
        edges = [tensor, *control_inputs(node)]
        node.CopyFrom(make_node(node.name, "Identity", edges, T=node.attr["T"].type))
    names = [node.name for node, _ in found]
    for node in nodes:
        edges = data_inputs(node)
        if node.op not in BRANCHES | LOOPS:
            continue
        if node.op in BRANCHES and values.number(edges.pop(0)) is None:
            continue
        for name in {reference.name for reference in function_attributes(node)} - set(callers):
            body = library.body(name)
            given = dict(zip(body.arguments, edges, strict=False))
            if node.op in LOOPS:  # We know only the values that the loop does not change.
                inner = KnownValues(NodeIndex(body.nodes), {}, use_defaults=False)
                handed_on = dict(zip(body.arguments, map(inner.origin, body.results), strict=False))
                given = {key: edge for key, edge in given.items() if handed_on.get(key) == key}
            # Variational dropout draws its noise once, outside of the loop.
            noise = [make_node(k, "RandomUniform") for k in given if _uniform(values, given[k])]
            numbers = {k: values.value(e) for k, e in given.items() if not _uniform(values, e)}
            if inside := _switch_off([*noise, *body.nodes], numbers, library, (*callers, name)):
                library.set_body(name, body)
                names += [f"{node.name}/{inner_name}" for inner_name in inside]
    return names


def _both_orders(edges: list[str]) -> list[tuple[str, str]]:
    return [(edges[0], edges[1]), (edges[1], edges[0])] if len(edges) == 2 else []


def _mask(values: KnownValues, tensor: str) -> _Mask | None:
    """Returns the dropout mask if `tensor` is `floor(keep + uniform)` or `uniform >= rate`."""
    node = values.source(tensor, _RESHAPING)
    if node.op == "Floor":
        total = values.source(node.input[0])
        for keep, noise in _both_orders(data_inputs(total)) if total.op.startswith("Add") else ():
            if random := _uniform(values, noise):
                return _Mask(random, values.number(keep))
    elif node.op.startswith(("Greater", "Less")):
        for position, (noise, bound) in enumerate(_both_orders(data_inputs(node))):
            if random := _uniform(values, noise):
                share = values.number(bound)
                keeps_above = node.op.startswith("Greater") == (position == 0)
                return _Mask(random, 1 - share if keeps_above and share is not None else share)
    return None


def _uniform(values: KnownValues, tensor: str) -> str | None:
    """Returns the random op's name if `tensor` is uniform noise from 0 to 1; otherwise None."""
    node = values.source(tensor, _RESHAPING)
    for ops, neutral in ((("Add", "AddV2"), 0), (("Mul",), 1)):
        if node.op in ops and values.number(node.input[1]) == neutral:
            node = values.source(node.input[0])
    return node.name if node.op in _UNIFORM else None


def _unscaled(values: KnownValues, dropout: _Dropout) -> str | None:
    """Returns the input of `dropout` before its scaling by 1 / keep; None if it is not scaled."""
    keep = dropout.mask.keep
    scaling = values.nodes.get(source_node(dropout.masked))
    if not keep or scaling is None or dropout.masked in values.known:
        return None
    filler = data_inputs(dropout.node)[2:]
    if filler and values.source(filler[0]).op != "ZerosLike" and values.number(filler[0]) != 0:
        return None
    pairs = _both_orders(data_inputs(scaling))
    candidates = {"Mul": (pairs, 1 / keep), "RealDiv": (pairs[:1], keep), "Div": (pairs[:1], keep)}
    orders, expected = candidates.get(scaling.op, ([], 0.0))
    for tensor, factor in orders:
        if math.isclose(values.number(factor) or 0, expected, rel_tol=_SCALE_TOLERANCE):
            return tensor
    return None


def _is_optional(values: KnownValues, node: NodeDef) -> bool:
    """Returns whether a node is inside a TensorFlow 1 branch that an input selects."""

    def edges(earlier: NodeDef) -> Iterable[str]:
        return () if earlier.op in ("Merge", "Exit") else earlier.input

    before = (values.nodes[name] for name in values.index.upstream([node.name], edges))
    conditions = (switch.input[1] for switch in before if switch.op == "Switch")
    return any(values.source(c).op != "LoopCond" and values.number(c) is None for c in conditions)


def switches(inputs: Arrays) -> Known:
    """Maps each scalar input, such as `is_training`, to its value, and other inputs to None."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    return {
        name: array if array.ndim == 0 and array.dtype.kind not in "OSU" else None
        for name, array in arrays.items()
    }


def _may_train(graph: Graph) -> bool:
    """Returns whether `graph` has any op that dropout or batch statistics use, as a fast test."""
    return any(
        node.op in ("Square", "SquaredDifference", "Pow", "PlaceholderWithDefault")
        or node.op.startswith("StatelessRandom")
        or is_random(node)
        or _is_fused_training(node)
        for node in graph.all_nodes
    )


def training_mode(
    graph: Graph, known: Known, outputs: Sequence[str], *, count_random_ops: bool = False
) -> TrainingMode | None:
    """Returns the signs of training mode on the branches that `known` selects, if there are any.

    Set `count_random_ops` for a graph that was built for training: any random op then counts.
    """
    if not _may_train(graph):
        return None
    path = taken_path(graph, known, outputs)
    dropouts = list(_find_dropouts(path))
    masks = {dropout.mask.random for dropout in dropouts}
    noise = [name for name, node in path.nodes.items() if is_random(node) and name not in masks]
    whole = KnownValues(NodeIndex(graph.needed(outputs, known)), known, use_defaults=True)
    defaults = [name for name, node in whole.nodes.items() if _is_default_of_training(whole, node)]
    signs = (
        tuple(_batch_statistics(path)),
        tuple(dropout.node.name for dropout in dropouts if dropout.mask.keep != 1),
        tuple(noise if count_random_ops else ()),
        tuple(defaults),
    )
    return TrainingMode(*signs, _switch_names(graph, known)) if any(signs) else None


def inference_switches(
    graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    """Returns values of 0 or 1 for the fewest scalar inputs that together turn training off."""
    unknown = {spec.name: None for spec in inputs if not spec.has_default}
    scalars = [spec for spec in inputs if not spec.shape and spec.dtype != STRING]
    settings = (
        {spec.name: np.asarray(bit, spec.dtype) for spec, bit in zip(group, bits, strict=True)}
        for count in range(len(scalars) + 1)
        for group in itertools.combinations(scalars, count)
        for bits in itertools.product((0, 1), repeat=count)
    )
    tried = itertools.islice(settings, _MOST_SETTINGS)
    return next((s for s in tried if not training_mode(graph, {**unknown, **s}, outputs)), {})


def _switch_names(graph: Graph, known: Known) -> tuple[str, ...]:
    """Returns the scalar inputs, fed or with a default, that might turn training off."""
    defaults = (
        node.name
        for node in graph
        if node.op == "PlaceholderWithDefault"
        and node.name not in known
        and not node.attr["shape"].shape.dim
        and node.attr["dtype"].type != tf.string.as_datatype_enum
    )
    return (*(name for name, value in known.items() if value is not None), *defaults)


def _is_default_of_training(values: KnownValues, node: NodeDef) -> bool:
    return (
        node.op in PLACEHOLDERS
        and node.name not in values.known
        and node.attr["dtype"].type == tf.bool.as_datatype_enum
        and _SWITCH_NAME.search(node.name) is not None
        and values.number(node.name) == 1
    )


def _batch_statistics(path: KnownValues) -> list[str]:
    """Returns the nodes that normalise with the mean and variance of the current batch."""
    varying = {source_node(name) for name in path.known}
    for name, node in path.nodes.items():
        # A loop's body is listed before the Merge that feeds it, so we count every Merge.
        sources = map(source_node, node.input)
        if any(source in varying or path.source(source).op == "Merge" for source in sources):
            varying.add(name)
    return [
        name
        for name, node in path.nodes.items()
        if (_is_fused_training(node) and not _is_per_example(path, node))
        or (_is_root(path, node) and name in varying and _is_batch_variance(path, node))
    ]


def _is_fused_training(node: NodeDef) -> bool:
    is_fused = node.op.startswith("FusedBatchNorm") and "Grad" not in node.op
    return is_fused and attribute(node, "is_training").b


def _is_per_example(path: KnownValues, node: NodeDef) -> bool:
    """Returns whether a fused batch norm is really a layer norm, on [1, examples, size, 1]."""
    reshape = path.source(node.input[0], ["Cast"])
    if reshape.op != "Reshape" or attribute(node, "data_format").s != b"NCHW":
        return False
    shape = path.source(reshape.input[1])
    sizes = path.value(reshape.input[1])
    if shape.op == "Pack":
        return path.number(shape.input[0]) == 1
    return sizes is not None and sizes.size > 0 and sizes.flat[0] == 1


def _is_root(path: KnownValues, node: NodeDef) -> bool:
    return node.op in ("Rsqrt", "Sqrt") or _exponent(path, node) in (0.5, -0.5)


def _is_square(path: KnownValues, node: NodeDef) -> bool:
    return node.op == "Square" or _exponent(path, node) == 2


def _exponent(path: KnownValues, node: NodeDef) -> float | None:
    return path.number(node.input[1]) if node.op == "Pow" else None


def _is_batch_variance(path: KnownValues, root: NodeDef) -> bool:
    """Returns whether the node `root` takes the square root of a variance over the batch axis."""
    mean = path.source(root.input[0], _ELEMENTWISE | {"Sub", "Mul"})
    if mean.op not in ("Mean", "Sum") or (axes := path.value(mean.input[1])) is None:
        return False
    square = path.source(mean.input[0])
    if 0 not in axes or not (_is_square(path, square) or square.op == "SquaredDifference"):
        return False
    centred = path.source(square.input[0]) if _is_square(path, square) else square
    if centred.op in ("Sub", "SquaredDifference") and path.source(centred.input[1]).op == "Mean":
        return True
    # mean(x ** 2) - mean(x) ** 2
    difference = path.source(root.input[0], _ELEMENTWISE)
    return difference.op == "Sub" and _is_square(path, path.source(difference.input[1]))
