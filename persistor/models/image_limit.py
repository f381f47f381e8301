"""Explains the failure of a graph that pads images to a fixed size, as DeepLab's do."""

import re

from persistor.graphdef.known_values import Values
from persistor.graphdef.tensorflow import GraphDef
from persistor.tensors import Arrays

_SYMPTOM = re.compile(r"padded_shape\[\d\]=\d+ is not divisible")


def oversized_image(graph: GraphDef, inputs: Arrays, fault: str) -> str | None:
    """A sentence for the user where an image's size accounts for TensorFlow's `fault`."""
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
    if _SYMPTOM.search(fault):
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
