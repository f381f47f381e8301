"""Ops that TensorFlow has dropped, or refuses in a graph of a later version, from today's ops."""

from collections.abc import Callable

from persistor.execution.repairs.rewriting import Build, Repair, like, replace_nodes
from persistor.graphdef.nodes import all_nodes, attribute, op_definition
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

_ONCE_BATCH = (
    *("Cholesky", "CholeskyGrad", "SelfAdjointEigV2", "Svd"),
    *("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D"),
    *("MatrixBandPart", "MatrixDeterminant", "MatrixDiag", "MatrixDiagPart", "MatrixInverse"),
    *("MatrixSetDiag", "MatrixSolve", "MatrixSolveLs", "MatrixTriangularSolve"),
)


def _renamed(op: str) -> Build:
    def build(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return like(node, inputs, op)

    return build


def _compare_and_bitpack(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, threshold = inputs
    # The kernel for booleans packed them as they were, whatever the threshold.
    above = values if values.dtype.is_bool else values > threshold
    shape = tf.shape(values)
    bits = tf.reshape(tf.cast(above, tf.int32), tf.concat([shape[:-1], [shape[-1] // 8, 8]], 0))
    return [tf.cast(tf.reduce_sum(bits * [128, 64, 32, 16, 8, 4, 2, 1], axis=-1), tf.uint8)]


def _global_batch_norm(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, mean, variance, beta, gamma = inputs
    scale = tf.math.rsqrt(variance + node.attr["variance_epsilon"].f)
    if node.attr["scale_after_normalization"].b:
        scale *= gamma
    return [(values - mean) * scale + beta]


def _top_k(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return like(node, [*inputs, tf.constant(node.attr["k"].i)], "TopKV2")


def _quantize_and_dequantize(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    ends = [attribute(node, name).f for name in ("input_min", "input_max")]
    limits = [tf.constant(end, inputs[0].dtype) for end in ends]
    return like(node, [*inputs, *limits], "QuantizeAndDequantizeV2")


def _adjust_contrast(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    images, factor, low, high = inputs
    adjusted = tf.raw_ops.AdjustContrastv2(
        images=tf.cast(images, tf.float32), contrast_factor=factor
    )
    return [tf.clip_by_value(adjusted, low, high)]


def _taking_a_shape(op: str, position: int) -> Build:
    def build(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return like(node, [tf.shape(x) if n == position else x for n, x in enumerate(inputs)], op)

    return build


def _eigenvalues_over_vectors(_: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values, vectors = tf.linalg.eigh(inputs[0])
    return [tf.concat([values[..., None, :], vectors], axis=-2)]


def _random_poisson(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return like(node, inputs, "RandomPoissonV2", R=inputs[1].dtype)


_EQUIVALENTS: dict[str, Build] = {
    **{f"Batch{op}": _renamed(op) for op in _ONCE_BATCH},
    "AdjustContrast": _adjust_contrast,
    "BatchNormWithGlobalNormalization": _global_batch_norm,
    "BatchSelfAdjointEig": _eigenvalues_over_vectors,
    "CompareAndBitpack": _compare_and_bitpack,
    "Conv3DBackpropFilter": _taking_a_shape("Conv3DBackpropFilterV2", 1),
    "Conv3DBackpropInput": _taking_a_shape("Conv3DBackpropInputV2", 0),
    "PlaceholderV2": _renamed("Placeholder"),
    "QuantizeAndDequantize": _quantize_and_dequantize,
    "RandomPoisson": _random_poisson,
    "SelfAdjointEig": _eigenvalues_over_vectors,
    "TopK": _top_k,
}


def _removed_from(graph: GraphDef) -> Callable[[NodeDef], bool]:
    def is_removed(node: NodeDef) -> bool:
        if node.op not in _EQUIVALENTS:
            return False
        definition = op_definition(node.op)
        # TopK and the batch FFTs have no working kernel, so no version of a graph can use them.
        if definition is None or node.op == "TopK" or "FFT" in node.op:
            return True
        return graph.versions.producer >= definition.deprecation.version

    return is_removed


REMOVED_OPS = Repair(
    kind="removed-ops",
    action="computed {ops} with today's ops",
    symptom=r"not available in GraphDef version|support Op 'BatchI?FFT|OpKernel 'TopK'"
    r"|Op type not registered 'CompareAndBitpack'",
    find=lambda graph: list(filter(_removed_from(graph), all_nodes(graph))),
    rewrite=lambda graph: replace_nodes(
        graph, _removed_from(graph), lambda node, inputs: _EQUIVALENTS[node.op](node, inputs)
    ),
)
