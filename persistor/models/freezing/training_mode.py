"""Tells when a run would give training values rather than those of inference."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import listed
from persistor.graphdef.effects import is_random
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.known_values import Known, Values, taken_path
from persistor.graphdef.nodes import all_nodes, attribute, needed_nodes, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.freezing.dropout import find_dropouts
from persistor.tensors import STRING, Arrays, TensorSpec

_SWITCH_NAME = re.compile(r"(?<![a-z])(is_?)?train(ing)?(?![a-z])|phase", re.IGNORECASE)
_MOST_SETTINGS = 64
_ELEMENTWISE = frozenset({"Add", "AddV2", "Cast", "Reshape", "ExpandDims", "Maximum"})


@dataclass(frozen=True)
class TrainingMode:
    finding: str
    remedy: str


def switches(inputs: Arrays) -> Known:
    """The inputs as far as they can decide the mode: single numbers and booleans."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    return {
        name: array if array.ndim == 0 and array.dtype.kind not in "OSU" else None
        for name, array in arrays.items()
    }


def _may_train(graph: GraphDef) -> bool:
    """A quick test that spares most graphs a closer look."""
    return any(
        node.op in ("Square", "SquaredDifference", "Pow", "PlaceholderWithDefault")
        or node.op.startswith("StatelessRandom")
        or is_random(node)
        or _is_fused_training(node)
        for node in all_nodes(graph)
    )


def training_mode(
    graph: GraphDef, known: Known, outputs: Sequence[str], *, distrust_noise: bool = False
) -> TrainingMode | None:
    """What is in training mode on the way to `outputs`, on the branches that `known` selects.

    With `distrust_noise`, for a graph that was built to train, any other random op counts too.
    """
    if not _may_train(graph):
        return None
    path = taken_path(graph, known, outputs)
    dropouts = list(find_dropouts(path))
    masks = {dropout.mask.random for dropout in dropouts}
    noise = [name for name, node in path.nodes.items() if is_random(node) and name not in masks]
    whole = Values(needed_nodes(graph, outputs, known), known, use_defaults=True)
    defaults = [name for name, node in whole.nodes.items() if _is_default_of_training(whole, node)]
    facts = []
    if normalising := _batch_statistics(path):
        facts.append(
            f"batch normalisation uses the batch's own statistics ({listed(normalising, 3)})"
        )
    if dropping := [dropout.node.name for dropout in dropouts if dropout.mask.keep != 1]:
        facts.append(f"dropout is on ({listed(dropping, 3)})")
    if noise and distrust_noise:
        facts.append(f"random noise is drawn ({listed(noise, 3)})")
    if defaults:
        facts.append(f"a training switch is true by default ({listed(defaults, 3)})")
    if not facts:
        return None
    return TrainingMode(
        f"the graph ran in training mode, not inference: {'; '.join(facts)}.",
        _remedy(graph, known, defaults),
    )


def inference_switches(
    graph: GraphDef, inputs: Sequence[TensorSpec], outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    """The fewest inputs that end training mode when set to 0 or 1, whatever their names."""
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


def _remedy(graph: GraphDef, known: Known, defaults: Sequence[str]) -> str:
    scalars = [name for name, value in known.items() if value is not None]
    scalars += [
        node.name
        for node in graph.node
        if node.op == "PlaceholderWithDefault"
        and node.name not in known
        and not node.attr["shape"].shape.dim
        and node.attr["dtype"].type != tf.string.as_datatype_enum
    ]
    if defaults:
        return f"Feed it under `inputs`, as in `{defaults[0]}: {{value: false}}`."
    if scalars:
        return f"Feed the values for inference to its switches: {listed(scalars)}."
    return "No input switches that off. For inference values, export the model for serving."


def _is_default_of_training(values: Values, node: NodeDef) -> bool:
    return (
        node.op in PLACEHOLDERS
        and node.name not in values.known
        and node.attr["dtype"].type == tf.bool.as_datatype_enum
        and _SWITCH_NAME.search(node.name) is not None
        and values.number(node.name) == 1
    )


def _batch_statistics(path: Values) -> list[str]:
    varying = {source_node(name) for name in path.known}
    for name, node in path.nodes.items():
        # A loop's body is listed before the Merge that feeds it.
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


def _is_per_example(path: Values, node: NodeDef) -> bool:
    """Layer normalisation borrows the fused op, on a batch reshaped to [1, examples, size, 1]."""
    reshape = path.source(node.input[0], ["Cast"])
    if reshape.op != "Reshape" or attribute(node, "data_format").s != b"NCHW":
        return False
    shape = path.source(reshape.input[1])
    sizes = path.value(reshape.input[1])
    if shape.op == "Pack":
        return path.number(shape.input[0]) == 1
    return sizes is not None and sizes.size > 0 and sizes.flat[0] == 1


def _is_root(path: Values, node: NodeDef) -> bool:
    return node.op in ("Rsqrt", "Sqrt") or _exponent(path, node) in (0.5, -0.5)


def _is_square(path: Values, node: NodeDef) -> bool:
    return node.op == "Square" or _exponent(path, node) == 2


def _exponent(path: Values, node: NodeDef) -> float | None:
    return path.number(node.input[1]) if node.op == "Pow" else None


def _is_batch_variance(path: Values, root: NodeDef) -> bool:
    """Whether a root is taken of a variance over the first axis, in any of its spellings."""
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
