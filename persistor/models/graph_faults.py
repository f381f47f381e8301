"""Puts the common reasons for which a graph does not run into the user's terms."""

import re
from collections.abc import Sequence

from persistor.graphdef.known_values import Values
from persistor.graphdef.nodes import needed_nodes
from persistor.graphdef.tensorflow import GraphDef
from persistor.models.freezing.variables import VARIABLES
from persistor.tensors import Arrays

_INDIVISIBLE_PADDING = re.compile(r"padded_shape\[\d\]=\d+ is not divisible")


def explain(fault: str, graph: GraphDef, inputs: Arrays, outputs: Sequence[str], label: str) -> str:
    """The message for TensorFlow's `fault`, with a remedy where its cause is known."""
    variables = [n.name for n in needed_nodes(graph, outputs, inputs) if n.op in VARIABLES]
    if variables and re.search("uninitiali[sz]ed|Could not find variable", fault):
        return (
            f"{label} is not frozen: it has no values for variables such as "
            f"'{variables[0]}'. Name its checkpoint or SavedModel instead."
        )
    if "Table not initialized" in fault:
        return (
            f"{label} is not wholly frozen: nothing fills its lookup table before use. "
            "Name its checkpoint or SavedModel instead; a builder can return a tf.function."
        )
    advice = _oversized_image(graph, inputs, fault)
    return f"{advice} {fault}" if advice else fault


def _oversized_image(graph: GraphDef, inputs: Arrays, fault: str) -> str | None:
    """Advice for a graph that pads images to a fixed size, as DeepLab's do."""
    images = {name: array for name, array in inputs.items() if array.ndim == 4}
    if not images:
        return None
    name = max(images, key=lambda name: max(images[name].shape[1:3]))
    height, width = images[name].shape[1:3]
    found = f"the image '{name}' ({height} x {width}) is too large for this graph"
    remedy = "Shrink it first: `preprocess: deeplab` scales the longest side to 513."
    limits = _padded_sizes(graph)
    if limits and max(height, width) > max(limits) and re.search("shape|dimension", fault, re.I):
        return f"{found}, which takes at most {max(limits)} pixels a side. {remedy}"
    if _INDIVISIBLE_PADDING.search(fault):
        return f"{found}, or not of the size that it was exported for. {remedy}"
    return None


def _padded_sizes(graph: GraphDef) -> list[int]:
    """Each `size` in `max(size - shape[i], 0)`, the padding that brings a side up to it."""
    values = Values(graph.node, {}, use_defaults=False)
    sizes = []
    for node in graph.node:
        if node.op == "Maximum" and values.number(node.input[1]) == 0:
            shortfall = values.source(node.input[0])
            if shortfall.op != "Sub":
                continue
            is_side = values.source(shortfall.input[1], ["StridedSlice"]).op == "Shape"
            if is_side and (size := values.number(shortfall.input[0])):
                sizes.append(int(size))
    return sizes
