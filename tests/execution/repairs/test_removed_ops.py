import numpy as np
import pytest

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import tf
from tests.repairing import noise, run_repaired

SQUARES = noise(2, 3, 3) @ noise(2, 3, 3).transpose(0, 2, 1) + 3 * np.eye(3, dtype=np.float32)
COLUMNS = noise(2, 3, 1)
VOLUME = noise(1, 3, 3, 3, 2)
WINDOW = {"strides": [1] * 5, "padding": "SAME"}


def attr_value(value):
    make = tf.compat.v1.AttrValue
    if isinstance(value, tf.DType):
        return make(type=value.as_datatype_enum)
    if isinstance(value, list):
        return make(list=make.ListValue(i=value))
    field = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
    return make(**{field: value.encode() if field == "s" else value})


def graph_with(op, inputs, attrs, version=1000):
    with tf.Graph().as_default() as built:
        names = [tf.constant(value).op.name for value in inputs]
    graph = built.as_graph_def()
    graph.versions.producer = version
    attrs = {name: attr_value(value) for name, value in attrs.items()}
    graph.node.add(name="out", op=op, input=names, attr=attrs)
    return graph


# These still have their kernels, which a graph of version 1 may use.
RETIRED = {
    "AdjustContrast": ([noise(1, 2, 2, 3), 2.0, -1.0, 1.0], {}),
    "BatchCholesky": ([SQUARES], {}),
    "BatchCholeskyGrad": ([np.linalg.cholesky(SQUARES), SQUARES], {}),
    "BatchMatrixBandPart": ([SQUARES, np.int64(1), np.int64(0)], {}),
    "BatchMatrixDeterminant": ([SQUARES], {}),
    "BatchMatrixDiag": ([COLUMNS[..., 0]], {}),
    "BatchMatrixDiagPart": ([SQUARES], {}),
    "BatchMatrixInverse": ([noise(2, 3, 3)], {"adjoint": True}),
    "BatchMatrixSetDiag": ([SQUARES, COLUMNS[..., 0]], {}),
    "BatchMatrixSolve": ([SQUARES, COLUMNS], {}),
    "BatchMatrixSolveLs": ([SQUARES, COLUMNS, np.float64(0.5)], {}),
    "BatchMatrixTriangularSolve": ([SQUARES, COLUMNS], {"lower": False}),
    "BatchNormWithGlobalNormalization": (
        [noise(1, 2, 2, 3), *(np.abs(noise(3, seed=seed)) for seed in range(4))],
        {"variance_epsilon": 0.01, "scale_after_normalization": True},
    ),
    "BatchSelfAdjointEig": ([SQUARES], {}),
    "BatchSelfAdjointEigV2": ([SQUARES], {}),
    "BatchSvd": ([SQUARES], {}),
    "Conv3DBackpropFilter": ([VOLUME, noise(2, 2, 2, 2, 2), VOLUME], WINDOW),
    "Conv3DBackpropInput": ([VOLUME, noise(2, 2, 2, 2, 2), VOLUME], WINDOW),
    "QuantizeAndDequantize": ([SQUARES], {"num_bits": 4}),
    "SelfAdjointEig": ([SQUARES[0]], {}),
}


@pytest.mark.parametrize("op", RETIRED)
def test_equivalent_gives_what_the_retired_kernel_gives(op):
    inputs, attrs = RETIRED[op]
    attrs = {"T": tf.float32, **attrs}
    outputs = ["out", "out:1", "out:2"] if op == "BatchSvd" else ["out"]
    expected, none = run_repaired(graph_with(op, inputs, attrs, version=1), outputs)
    values, repairs = run_repaired(graph_with(op, inputs, attrs), outputs)
    assert (none, repairs) == ([], ["removed-ops"])
    for name in outputs:
        got, wanted = values[name], expected[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("version", [1, 1000])
@pytest.mark.parametrize(("op", "twin"), [("BatchFFT", np.fft.fft), ("BatchIFFT2D", np.fft.ifft2)])
def test_batch_fft(op, twin, version):
    signal = SQUARES + np.complex64(1j) * COLUMNS
    values, _ = run_repaired(graph_with(op, [signal], {}, version))
    np.testing.assert_allclose(values["out"], twin(signal), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("version", [1, 1000])
def test_top_k_with_k_as_an_attribute(version):
    graph = graph_with("TopK", [[3.0, 9.0, 4.0]], {"T": tf.float32, "k": 2}, version)
    values, _ = run_repaired(graph, ["out", "out:1"])
    assert [part.tolist() for part in values.values()] == [[9, 4], [1, 2]]


def test_seeded_poisson_keeps_its_numbers():
    attrs = {"seed": 1, "seed2": 2, "S": tf.int32, "dtype": tf.float32}
    old, new = (graph_with("RandomPoisson", [[9], 4.0], attrs, version) for version in (1, 1000))
    np.testing.assert_array_equal(run_repaired(new)[0]["out"], run_repaired(old)[0]["out"])


def test_second_placeholder_op_can_be_fed():
    graph = graph_with("Neg", [0.0], {"T": tf.float32})
    graph.node[0].op = "PlaceholderV2"
    del graph.node[0].attr["value"]
    graph.node[0].attr["shape"].shape.unknown_rank = True
    values, repairs = run_repaired(graph, inputs={"Const": SQUARES})
    np.testing.assert_array_equal(values["out"], -SQUARES)
    assert repairs == ["removed-ops"]


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(16,), (2, 3, 8), (0, 8)])
def test_compare_and_bitpack(dtype, shape):
    values, threshold = (noise(*shape) * 2).round().astype(dtype), np.zeros((), dtype)
    graph = graph_with("CompareAndBitpack", [values, threshold], {"T": tf.as_dtype(dtype)})
    packed = run_repaired(graph)[0]["out"]
    np.testing.assert_array_equal(packed, np.packbits(values > threshold, axis=-1), strict=True)


def test_compare_and_bitpack_ignores_the_threshold_of_booleans():
    values = noise(2, 16) > 0
    graph = graph_with("CompareAndBitpack", [values, True], {"T": tf.bool})
    np.testing.assert_array_equal(run_repaired(graph)[0]["out"], np.packbits(values, axis=-1))


def test_op_without_an_equivalent_is_named():
    with pytest.raises(ModelError, match="uses the op Resampler"):
        run_repaired(graph_with("Resampler", [SQUARES], {"T": tf.float32}))
