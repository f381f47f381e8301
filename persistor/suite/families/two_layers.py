"""Every layer that converters fold other ops into, before and after each of those other ops.

All tensors have the shape of `_CUBE`, so any two layers fit together, and so does a wrong axis.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from persistor.suite.cases import summed
from persistor.suite.definitions import Definition, Variation, chain, extend
from persistor.suite.labels import Edge
from persistor.suite.values import between, const, nonzero, positive, small, unit
from persistor.suite.windows import Window
from persistor.suite.wiring import Attributes, Node, Operand

_Layer = Callable[[Operand], Operand]
_CUBE, _MATRIX = (2, 4, 4, 4), (4, 4)
_SAME: Attributes = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def _convolution(x: Operand, side: int = 3) -> Node:
    return Node("Conv2D", x, const(unit(side, side, 4, 4)), **_SAME)


def _dense(x: Operand) -> Node:
    return Node("MatMul", x, const(unit(4, 4)))


def _biased(x: Operand) -> Node:
    return Node("BiasAdd", x, const(small(4)))


def _batch_norm(x: Operand) -> Operand:
    statistics = (const(kind(4)) for kind in (nonzero, small, small, positive))
    norm = Node("FusedBatchNormV3", x, *statistics, U="float32", epsilon=0.125, is_training=False)
    return norm.output(0)


# For each op, the layers that its cases are about, by name.
_ANCHORS: dict[str, dict[str, _Layer]] = {
    "Conv2D": {
        "plain": _convolution,
        "pointwise_bias": lambda x: _biased(_convolution(x, 1)),
        "bias_relu": lambda x: Node("Relu", _biased(_convolution(x))),
    },
    "DepthwiseConv2dNative": {
        "biased": lambda x: _biased(
            Node("DepthwiseConv2dNative", x, const(unit(3, 3, 4, 1)), **_SAME)
        )
    },
    "Conv2DBackpropInput": {
        "plain": lambda x: Node(
            "Conv2DBackpropInput", list(_CUBE), const(unit(3, 3, 4, 4)), x, **_SAME
        )
    },
    "MatMul": {
        "plain": _dense,
        "biased": lambda x: _biased(_dense(x)),
        "bias_relu": lambda x: Node("Relu", _biased(_dense(x))),
    },
    "BatchMatMulV2": {"plain": lambda x: Node("BatchMatMulV2", x, const(unit(4, 4)))},
    "FusedBatchNormV3": {"plain": _batch_norm},
    "Transpose": {
        "to_channels_first": lambda x: Node("Transpose", x, [0, 3, 1, 2]),
        "to_channels_last": lambda x: Node("Transpose", x, [0, 2, 3, 1]),
    },
}

_ACTIVATIONS: dict[str, _Layer] = {
    "relu": lambda x: Node("Relu", x),
    "relu6": lambda x: Node("Relu6", x),
    "leaky_relu": lambda x: Node("LeakyRelu", x, alpha=0.375),
    "sigmoid": lambda x: Node("Sigmoid", x),
    "negation": lambda x: Node("Neg", x),
    "clip": lambda x: Node("Maximum", Node("Minimum", x, 1.5), -0.75),
    "bias": _biased,
    "shift_and_scale": lambda x: Node("Mul", Node("AddV2", x, const(small(4))), const(nonzero(4))),
    "softmax": lambda x: Node("Softmax", x),
}
_ON_IMAGES: dict[str, _Layer] = {
    "batch_norm": _batch_norm,
    "convolution": lambda x: _convolution(x, 1),
    "max_pool": lambda x: Node("MaxPool", x, ksize=[1, 3, 3, 1], **_SAME),
    "average_pool": lambda x: Node("AvgPool", x, ksize=[1, 3, 3, 1], **_SAME),
    "transpose": lambda x: Node("Transpose", x, [0, 2, 1, 3]),
}
_ON_MATRICES: dict[str, _Layer] = {
    "dense": _dense,
    "transpose": lambda x: Node("Transpose", x, [1, 0]),
}


def _with_constant(op: str, shape: tuple[int, ...], *, is_left: bool) -> _Layer:
    constant = const(nonzero(*shape))
    return lambda x: Node(op, constant, x) if is_left else Node(op, x, constant)


def _arithmetic(shape: tuple[int, ...]) -> dict[str, _Layer]:
    """Returns each arithmetic op with a constant of each shape, on either side."""
    constants = {
        "scalar": (),
        "channels": (4,),
        "column": (4, 1),
        "full": shape[1:] if len(shape) > 2 else shape,
    }
    ops = {"add": "AddV2", "subtract": "Sub", "multiply": "Mul", "divide": "RealDiv"}
    layers = {}
    for (verb, op), (name, sizes) in itertools.product(ops.items(), constants.items()):
        if name != "full" or op in ("AddV2", "Mul"):
            layers[f"{verb}_{name}"] = _with_constant(op, sizes, is_left=False)
        # Dividing by a layer's output, which may be near 0, would magnify its rounding errors.
        if op != "RealDiv" and name in ("scalar", "channels"):
            layers[f"{name}_{verb}"] = _with_constant(op, sizes, is_left=True)
    return layers


def _pairs(name: str, anchor: _Layer, shape: tuple[int, ...]) -> Iterator[Variation]:
    def pair(name: str, result: Operand) -> Variation:
        return chain(name, result, edge=Edge.NEAR_MISS)

    x = small(*shape)
    others = _ACTIVATIONS | (_ON_IMAGES if shape == _CUBE else _ON_MATRICES) | _arithmetic(shape)
    for other, layer in others.items():
        yield pair(f"{name}_then_{other}", layer(anchor(x)))
        # What comes before a layer matters only to the layer's first op.
        if name != "bias_relu" and not other.endswith(("_full", "_add", "_multiply")):
            yield pair(f"{other}_then_{name}", anchor(layer(x)))
    for verb, op in (("add", "AddV2"), ("subtract", "Sub"), ("multiply", "Mul")):
        y = anchor(x)
        yield pair(f"{name}_{verb}_input", Node(op, y, x))
        yield pair(f"input_{verb}_{name}", Node("Relu", Node(op, x, y)))
        yield pair(
            f"{name}_{verb}_broadcast_input",
            Node(op, y, small(*shape[:1], *[1] * (len(shape) - 2), 4)),
        )
    y = anchor(x)
    # A constant may have the layer's full rank, or even a higher one.
    for kind, sizes in (
        ("full_rank", (1,) * (len(shape) - 1)),
        ("higher_rank", (2,) + (1,) * (len(shape) - 1)),
    ):
        for verb, op in (("add", "AddV2"), ("multiply", "Mul")):
            yield pair(f"{name}_{verb}_{kind}_channels", Node(op, y, const(nonzero(*sizes, 4))))
    yield pair(f"{name}_add_another_then_relu", Node("Relu", Node("AddV2", y, anchor(x))))
    yield pair(f"{name}_joined_to_constant", Node("ConcatV2", (y, const(x)), 1))
    yield chain(
        f"{name}_beside_another",
        Node("Relu", y),
        Node("Mul", anchor(x), const(nonzero(4))),
        edge=(Edge.NEAR_MISS, Edge.LIKE_OPS),
    )
    readers = (Node("Mul", y, const(nonzero(4))), Node("Relu", y), Node("AddV2", y, x))
    yield chain(f"{name}_read_three_times", *readers, edge=(Edge.NEAR_MISS, Edge.SHARED))
    yield pair(f"{name}_add_itself", Node("AddV2", y, y))
    yield pair(f"{name}_joined_to_its_relu", Node("ConcatV2", (Node("Relu", y), y), -1))
    yield pair(f"{name}_joined_then_relu", Node("Relu", Node("ConcatV2", (y, anchor(x), x), 1)))


def _elementwise_pairs() -> Iterator[Definition]:
    """Yields each two elementwise layers in a row, which converters fold into one."""
    layers = {name: layer for name, layer in _ACTIVATIONS.items() if name in _FOLDED_ACTIVATIONS}
    layers |= {name: layer for name, layer in _arithmetic(_MATRIX).items() if "channels" in name}
    for (first, one), (second, other) in itertools.product(layers.items(), repeat=2):
        result = other(one(between(-8, 8)(2, 3, 4)))
        assert isinstance(result, Node)
        pair = chain(f"{first}_then_{second}", result, edge=Edge.NEAR_MISS)
        yield extend(result.op, pair, accuracy=summed(8))


def _between_transposes() -> Iterator[Definition]:
    """Yields each op with a constant of each shape, which must be transposed to fit."""
    shapes = {
        "channels": (4,),
        "column": (4, 1),
        "plane": (4, 4),
        "planes": (4, 1, 4),
        "full": _CUBE,
    }
    ops = ("AddV2", "Sub", "Mul", "RealDiv", "Maximum", "SquaredDifference")
    for op, (name, shape), side in itertools.product(ops, shapes.items(), ("left", "right")):
        moved = Node("Transpose", nonzero(*_CUBE), [0, 2, 3, 1])
        result = Node(
            "Transpose", _with_constant(op, shape, is_left=side == "left")(moved), [0, 3, 1, 2]
        )
        edges = (Edge.NEAR_MISS, Edge.LAYOUT)
        pair = chain(f"{name}_{side}_between_transposes", result, edge=edges)
        yield extend(op, pair, accuracy=summed(4))


def _padded_windows(op: str) -> Iterator[Variation]:
    """Yields `op` after each kind of Pad, which a converter may merge into the op's own padding."""
    for (name, paddings), window in itertools.product(_PADDINGS.items(), _WINDOWS):
        if window.dilation and op != "Conv2D":
            continue
        shape = np.array((2, *window.image, 4)) - np.sum(paddings, axis=1)
        padded = Node("Pad", small(*shape.tolist()), paddings)
        attributes: Attributes = {"strides": window.strides, "padding": str(window.padding)}
        if op.endswith("Pool"):
            result = Node(op, padded, ksize=window.sizes, **attributes)
        else:
            weights = const(unit(*window.kernel, 4, 2))
            result = Node(op, padded, weights, dilations=window.dilations, **attributes)
        edges = (*window.edges, Edge.NEAR_MISS)
        yield chain(f"pad_{name}_then_{window.name}", result, edge=edges)


def _in_volume(activation: _Layer) -> Operand:
    padded = Node("Pad", small(1, 2, 3, 3, 2), [[0, 0], [1, 0], [0, 1], [1, 1], [0, 0]])
    weights = const(unit(2, 2, 2, 2, 4))
    return activation(_biased(Node("Conv3D", padded, weights, strides=[1] * 5, padding="VALID")))


_FOLDED_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "clip")
_PADDINGS = {
    "evenly": [[0, 0], [1, 1], [1, 1], [0, 0]],
    "unevenly": [[0, 0], [2, 0], [0, 1], [0, 0]],
    "batch": [[1, 0], [1, 1], [1, 1], [0, 0]],
    "channels": [[0, 0], [1, 1], [1, 1], [0, 1]],
}
_WINDOWS = (
    Window("valid", (6, 7), (3, 3), "VALID"),
    Window("same_stride_2", (6, 7), (3, 3), "SAME", (2, 2)),
    Window("valid_dilated", (6, 7), (3, 3), "VALID", dilation=(2, 2)),
)

_OF_ANCHORS = [
    extend(op, *_pairs(name, anchor, _MATRIX if op == "MatMul" else _CUBE), accuracy=summed(24))
    for op, anchors in _ANCHORS.items()
    for name, anchor in anchors.items()
]

OPS = [
    *_elementwise_pairs(),
    *_between_transposes(),
    *(
        extend(op, *_padded_windows(op), accuracy=summed(8))
        for op in ("Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")
    ),
    *(
        extend(
            "Conv3D", chain(f"pad_bias_{name}", _in_volume(_ACTIVATIONS[name])), accuracy=summed(8)
        )
        for name in _FOLDED_ACTIVATIONS
    ),
    *_OF_ANCHORS,
]
