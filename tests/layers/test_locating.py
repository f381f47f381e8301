"""Faults planted in one layer of a small net with seeded weights, found by `persistor check`."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper

from tests.runtimes.graphs import write_onnx
from tests.workspace import manifest, placeholder, save_graph

RANDOM = np.random.default_rng(0)
PICTURES = tf.image.resize(RANDOM.random((52, 3, 3, 3), "f"), (8, 8)).numpy()
SHAPES = {"first": (3, 3, 3, 8), "left": (3, 3, 8, 8), "right": (3, 3, 8, 8), "head": (8, 5)}
WEIGHTS = {
    name: np.float32(RANDOM.normal(0, 1.5 / np.sqrt(np.prod(shape[:-1])), shape))
    for name, shape in SHAPES.items()
}
BIAS, VARIANCE = np.float32(RANDOM.normal(0, 0.3, 8)), np.float32(RANDOM.uniform(0.5, 2, 8))
STRICT = "tolerance: {rtol: 0, atol: 0}"


def net(
    x,
    activation=tf.nn.relu,
    pool=tf.reduce_mean,
    end=tf.nn.softmax,
    bias=BIAS,
    start=tf.identity,
    **kernels,
):
    """Has a batch norm to fold, and two branches of one shape. The options change `right`."""
    kernels = WEIGHTS | kernels

    def layer(name, inputs, bias, activation=tf.nn.relu):
        with tf.name_scope(name):
            sums = tf.nn.bias_add(tf.nn.conv2d(inputs, kernels[name], 1, "SAME"), bias)
            return activation(tf.nn.batch_normalization(sums, 0.1, VARIANCE, BIAS, None, 1e-3))

    first = layer("first", start(x), -BIAS)
    joined = layer("left", first, BIAS / 2) + layer("right", first, bias, activation)
    logits = tf.matmul(pool(joined, [1, 2], name="pool"), kernels["head"], name="head")
    return tf.identity(end(logits), "y")


def convert(file, typical=None, **changes):
    with tf.Graph().as_default() as graph, tf.name_scope("renamed"):
        y = net(x := placeholder((1, 8, 8, 3)), **changes)
    converter = tf.compat.v1.lite.TFLiteConverter(graph.as_graph_def(), [x], [y])
    if typical is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([picture[None]] for picture in typical)
        converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(file).write_bytes(converter.convert())
    return file


def rescaled(file, layer, factor):
    """Multiplies the scale of the result of `layer`, in an int8 file."""
    data = bytearray(Path(convert(file, PICTURES[12:])).read_bytes())
    graph = schema.Model.GetRootAs(data).Subgraphs(0)
    results = (graph.Tensors(graph.Operators(n).Outputs(0)) for n in range(graph.OperatorsLength()))
    [tensor] = (t for t in results if t.Name().startswith(f"renamed/{layer}/Relu".encode()))
    tensor.Quantization().ScaleAsNumpy()[...] *= factor
    Path(file).write_bytes(data)
    return file


def checked(persistor, files, *words, entry="model: net.pb, outputs: [y]", keys=STRICT):
    """Returns the result of `check` for each of `files`, by file name."""
    save_graph("net.pb", lambda: net(placeholder((None, 8, 8, 3))))
    np.save("x.npy", PICTURES[:12])
    targets = ", ".join(f"{file}: {{model: {file}, {keys}}}" for file in files)
    manifest(f"name: net, {entry}, inputs: {{x: {{file: x.npy}}}}, targets: {{{targets}}}")
    assert persistor("generate").status == 0
    return {r["target"]: r for r in persistor("check", "--target", "*", *words).results}


def blamed(result):
    found = result.get("first_divergence")
    return found and (found["node"], found["message"])


def assert_blames(results, expected):
    found = {file: blamed(result) for file, result in results.items()}
    assert {f: b and b[0] for f, b in found.items()} == {f: e and e[0] for f, e in expected.items()}
    for file, wanted in expected.items():
        assert wanted is None or wanted[1] in found[file][1], file


def test_each_kind_of_fault_in_a_float_file_is_located_and_described(persistor):
    kernel, conv = WEIGHTS["right"], "right/Conv2D"
    step = np.abs(kernel).max() / 3
    faults = {
        "shuffled": ({"right": kernel[::-1, :, ::-1]}, conv, "other weights"),
        "scaled": ({"right": kernel * 1.01}, conv, "1.01 times"),
        "coarse": ({"right": np.round(kernel / step) * step}, conv, "only 7 levels"),
        "shifted": ({"bias": BIAS[::-1]}, conv, "another bias"),
        "leaky": ({"activation": tf.nn.leaky_relu}, "right/Relu", "another activation"),
        "linear": ({"activation": tf.identity}, "right/Relu", "Relu is missing"),
        "pooled": ({"pool": tf.reduce_max}, "pool", "REDUCE_MAX where the source has Mean"),
        "centred": ({"start": lambda x: x * 2 - 1}, "x", "input by 2 and adds -1"),
        "logits": ({"end": tf.identity}, "Softmax", "Softmax is missing"),
    }
    expected = {convert(f"{n}.tflite", **edit): seen for n, (edit, *seen) in faults.items()}
    results = checked(persistor, expected)
    assert_blames(results, expected)
    shuffled = results["shuffled.tflite"]
    [row] = (row for row in shuffled["layers"] if row["fault"])
    assert row["target_tensor"] == shuffled["first_divergence"]["target_tensor"]
    assert row["target_tensor"].startswith("renamed/right/Relu")
    # The layers after the fault are far from the source's, but they add nothing themselves.
    later = shuffled["layers"][-4:]
    assert [row["op"] for row in later] == ["AddV2", "Mean", "MatMul", "Softmax"]
    assert all(row["error"] > 0.01 and row["added_error"] < 1e-5 for row in later)


def test_an_int8_file_is_blamed_for_faults_but_not_for_rounding(persistor):
    typical, kernel = PICTURES[12:], WEIGHTS["right"]
    drifted = np.float32(kernel * RANDOM.normal(1, 0.02, kernel.shape))
    expected = {
        convert("right.tflite", typical): None,
        convert("shuffled.tflite", typical, right=kernel[::-1]): ("right/Conv2D", "other weights"),
        convert("drifted.tflite", typical, right=drifted): ("right/Conv2D", "other weights"),
        convert("halved.tflite", typical / 2): ("x", "The file clips"),
        convert("fourfold.tflite", typical * 4): ("x", "mostly unused"),
        rescaled("narrow.tflite", "right", 0.2): ("right/Conv2D", "The file clips"),
        rescaled("wide.tflite", "right", 20): ("right/Conv2D", "mostly unused"),
        rescaled("doubled.tflite", "first", 2): ("first/Conv2D", "it is 2 times the scale"),
    }
    results = checked(persistor, expected)
    assert_blames(results, expected)
    for row in results["right.tflite"]["layers"]:
        assert 0.3 < row["added_error"] / row["explained_error"] < 3, row


def test_onnx_and_openvino_files_with_channels_first_are_searched(persistor):
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino
    import tf2onnx
    from onnxruntime import quantization

    class Pictures(quantization.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"x:0": PICTURES[12:].transpose(0, 3, 1, 2)}])

        def get_next(self):
            return next(self.batches, None)

    expected, fault = {}, ("right/Conv2D", "other weights")
    for name, kernel, seen in ("a", WEIGHTS["right"], None), ("b", WEIGHTS["left"][::-1], fault):
        with tf.Graph().as_default() as graph:
            net(placeholder((None, 8, 8, 3)), right=kernel)
        ends = {"input_names": ["x:0"], "output_names": ["y:0"], "inputs_as_nchw": ["x:0"]}
        plain = f"{name}.onnx"
        tf2onnx.convert.from_graph_def(graph.as_graph_def(), **ends, output_path=plain)
        openvino.save_model(openvino.convert_model(plain), f"{name}.xml")
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_dynamic(plain, f"{name}_dynamic.onnx", weight_type=unsigned)
        for form in quantization.QuantFormat:
            file = f"{name}_{form}.onnx"
            quantization.quantize_static(plain, file, Pictures(), form, activation_type=unsigned)
        expected |= {file.name: seen for file in Path().glob(f"{name}*.*") if file.suffix != ".bin"}
    assert len(expected) == 10
    assert_blames(checked(persistor, expected), expected)


def test_a_single_output_is_not_blamed_for_its_dynamic_quantisation(persistor):
    from onnxruntime import quantization

    kernel = WEIGHTS["head"][:, :1]
    save_graph("net.pb", lambda: tf.matmul(placeholder((None, 8)), kernel, name="y"))
    ends = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, size])
        for n, size in (("x", 8), ("y", 1))
    ]
    write_onnx("float.onnx", [("MatMul", ["x", "w"], "y", {})], ends[:1], ends[1:], w=kernel)
    quantization.quantize_dynamic("float.onnx", "dynamic.onnx")
    np.save("x.npy", PICTURES[:20, 0, :, 0])
    manifest("name: net, model: net.pb, inputs: {x: {file: x.npy}}, targets: {t: dynamic.onnx}")
    assert persistor("generate").status == 0
    [result] = persistor("calibrate", "--target", "t").results
    assert result["status"] == "passed" and "snr" in result["message"]


def test_a_file_that_passes_gets_the_table_on_request_and_no_blame(persistor):
    file, loose = convert("near.tflite", right=WEIGHTS["right"] * 1.001), "tolerance: {atol: 1e-3}"
    assert "layers" not in checked(persistor, [file], keys=loose)[file]
    [result] = persistor("check", "--target", "*", "--layers").results
    assert (result["status"], blamed(result)) == ("passed", None)
    assert not any(row["fault"] for row in result["layers"])
    assert all(row["node"] in result["message"] for row in result["layers"])


@pytest.mark.parametrize("source", ["net.keras", "export"])
def test_a_source_whose_graph_is_not_stored_is_opened_again(persistor, source):
    keras.utils.set_random_seed(0)
    x = keras.Input((8, 8, 3), name="x")
    hidden = keras.layers.Dense(16, activation="relu", name="hidden")(keras.layers.Flatten()(x))
    model = keras.Model(
        x, keras.layers.Dense(4, name="y")(keras.layers.LayerNormalization()(hidden))
    )
    model.save(source) if source.endswith(".keras") else model.export(source, verbose=False)
    kernel, bias = model.get_layer("hidden").get_weights()
    model.get_layer("hidden").set_weights([kernel[::-1], bias])
    # The batch of 5 does not divide the 12 samples.
    model.export("wrong", input_signature=[tf.TensorSpec((5, 8, 8, 3), name="x")], verbose=False)
    Path("wrong.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("wrong").convert())
    [result] = checked(
        persistor, ["wrong.tflite"], entry=f"model: {source}, store_graph: false"
    ).values()
    assert blamed(result)[0].endswith("hidden/MatMul")
    assert sum(bool(row["fault"]) for row in result["layers"]) == 1


def test_a_float16_overflow_is_located_although_only_a_late_sample_has_it(persistor):
    save_graph("m.pb", lambda: tf.sqrt(tf.square(placeholder(), "square"), "y"))
    np.save("x.npy", np.float32([*RANDOM.uniform(1, 9, (15, 4)), [1, 2, 3, 400]]))
    nodes = [("Cast", ["x"], "h", {"to": TensorProto.FLOAT16}), ("Mul", ["h", "h"], "s", {})]
    nodes += [("Sqrt", ["s"], "r", {}), ("Cast", ["r"], "y", {"to": TensorProto.FLOAT})]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4])] for name in "xy")
    write_onnx(Path("half.onnx"), nodes[::-1], *ends)  # Some converters leave the nodes unsorted.
    target = "targets: {half: {model: half.onnx, tolerance: {rtol: 0.01}}}"
    manifest(f"name: m, model: m.pb, inputs: {{x: {{file: x.npy}}}}, {target}")
    assert persistor("generate").status == 0
    [result] = persistor("check", "--target", "half").results
    assert result["first_divergence"]["target_tensor"] == "s"
    assert_blames({"half": result}, {"half": ("square", "infinite or NaN")})
