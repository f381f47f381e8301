"""Files that users ship, opened as targets. Expected values are worked out by hand or in NumPy."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from onnx import TensorProto

from persistor.errors import ModelError
from persistor.runtimes import SignatureError, UnsupportedError
from persistor.runtimes.interface import ModelFile
from tests.planted import seeded
from tests.runtimes.graphs import backend, opened, write_ir, write_onnx, write_tflite
from tests.shipped import installed
from tests.workspace import run_python

X = np.float32([[0.5, 1.5, 3, 4]])
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def tensor(name, kind=TensorProto.FLOAT, shape=("n", 4)):
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def tflite(path, compute, shape, **settings):
    function = tf.function(lambda x: compute(x), input_signature=[tf.TensorSpec(shape, name="x")])
    return write_tflite(path, tf.Module(), {"serving_default": function}, **settings)


def test_litert_returns_an_empty_output_beside_a_full_one(tmp_path):
    path = tflite(tmp_path / "m.tflite", lambda x: {"y": tf.where(x > 3), "z": -x}, [None, 4])
    with opened(path) as session:
        empty, full = session.run({"x": X / 2}), session.run({"x": X})
    np.testing.assert_array_equal(empty["y"], np.zeros((0, 2), np.int64), strict=True)
    assert (empty["z"].tolist(), full["y"].tolist()) == ((-X / 2).tolist(), [[0, 3]])
    with pytest.raises(SignatureError, match="Did you mean 'serving_default'"):
        opened(path, signature="serving")


@pytest.mark.parametrize("shape", [None, ()])
def test_litert_tells_an_unknown_rank_from_a_scalar(tmp_path, shape):
    with opened(tflite(tmp_path / "m.tflite", lambda x: {"y": x * 2}, shape)) as session:
        assert session.inputs[0].shape == shape


@pytest.mark.parametrize("limits", [(-1, 1), (-2.1, 2.64)])
def test_litert_inputs_are_quantised_as_its_own_quantize_op_does(tmp_path, limits):
    def quantised(name, **settings):
        settings["representative_dataset"] = lambda: [[np.float32(limits)]]
        path = tmp_path / f"{name}.tflite"
        return opened(
            tflite(path, tf.abs, [None], optimizations=[tf.lite.Optimize.DEFAULT], **settings)
        )

    with quantised("own") as own, quantised("int8", inference_input_type=tf.int8) as fed:
        steps = fed.inputs[0].quantisation
        halves = (np.arange(-128, 127) + 0.5 - steps.zero_point) * steps.scale
        x = np.float32([*np.linspace(*limits, 256), *halves])
        levels = steps.levels(x).clip(-128, 127).astype(np.int8)
        np.testing.assert_equal(fed.run({"x": levels}), own.run({"x": x}))


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16"])
def test_onnx_inputs_are_quantised_as_its_own_quantize_op_does(tmp_path, dtype):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [("QuantizeLinear", ["x", "s", "z"], "y", {})]
    nodes += [("DequantizeLinear", ["q", "s", "z"], "r", {})]
    ends = [tensor("x"), tensor("q", kind)], [tensor("y", kind), tensor("r")]
    path = write_onnx(tmp_path / "m.onnx", nodes, *ends, s=np.float32(0.03), z=np.array(50, dtype))
    x = np.float32((np.arange(-40, 40) + 0.5) * 0.03).reshape(-1, 4)
    with opened(path) as session:
        steps = session.inputs[1].quantisation
        assert steps == session.outputs[0].quantisation and steps.zero_point == 50
        levels = steps.levels(x).astype(dtype)
        np.testing.assert_array_equal(session.run({"x": x, "q": levels})["y"], levels)


def test_onnx_inputs_with_a_default_are_optional_and_can_be_fed(tmp_path):
    mask = onnx.helper.make_optional_type_proto(tensor("mask").type)
    inputs = [tensor("x"), onnx.helper.make_value_info("mask", mask), tensor("gain", shape=[])]
    nodes = [("Mul", ["x", "gain"], "y", {}), ("OptionalHasElement", ["mask"], "has", {})]
    outputs = [tensor("y"), tensor("has", TensorProto.BOOL, [])]
    path = write_onnx(tmp_path / "m.onnx", nodes, inputs, outputs, gain=np.float32(2))
    with opened(path) as session:
        ports = {port.name: (port.dtype, port.is_optional) for port in session.inputs}
        assert ports == {"x": ("f4", False), "mask": ("f4", True), "gain": ("f4", True)}
        np.testing.assert_equal(session.run({"x": X}), {"y": 2 * X, "has": False})
        everything = {"x": X, "mask": X, "gain": np.array(3, "f4")}
        np.testing.assert_equal(session.run(everything), {"y": 3 * X, "has": True})


def test_no_tensor_stands_in_for_an_onnx_sequence(tmp_path):
    sequence = onnx.helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    nodes = [("SequenceConstruct", ["x"], "y", {}), ("Neg", ["x"], "debug", {})]
    path = write_onnx(tmp_path / "m.onnx", nodes, [tensor("x")], [sequence, tensor("debug")])
    for wanted in ("y", "another_name"):
        with pytest.raises(ModelError, match=r"'y' \(seq\(tensor\(float\)\)\), which is not a"):
            opened(path, outputs={wanted: "float32"})
    with opened(path, outputs={"debug": "float32"}) as session:
        np.testing.assert_equal(session.run({"x": X}), {"debug": -X})


def bfloat16_square(path):
    if path.suffix == ".onnx":
        nodes = [("Cast", ["x"], "a", {"to": TensorProto.FLOAT}), ("Mul", ["a", "a"], "b", {})]
        nodes += [("Cast", ["b"], "y", {"to": TensorProto.BFLOAT16})]
        return write_onnx(path, nodes, *([tensor(n, TensorProto.BFLOAT16)] for n in "xy"))
    from openvino import Type
    from openvino import opset13 as op

    wide = op.convert(x := op.parameter([-1, 4], Type.bf16), Type.f32)
    return write_ir(path, x, op.convert(op.multiply(wide, wide), Type.bf16))


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_bfloat16_goes_in_and_comes_out(tmp_path, name):
    with opened(bfloat16_square(tmp_path / name)) as session:
        assert [port.dtype for port in (*session.inputs, *session.outputs)] == [BFLOAT16] * 2
        y = session.run({"x": X.astype(BFLOAT16)})["y"]
    np.testing.assert_array_equal(y, (X * X).astype(BFLOAT16), strict=True)


def test_openvino_does_not_quantise_the_activations_of_a_model_with_int8_weights(tmp_path):
    from openvino import opset13 as op

    levels, x = np.uint8(seeded(64, 256) * 127 + 128), op.parameter([-1, 256], np.float32)
    weights, zero = (op.convert(op.constant(v), "f32") for v in (levels, levels[:, :1] * 0 + 128))
    weights = op.multiply(op.subtract(weights, zero), op.constant(np.full((64, 1), 0.01, "f")))
    with opened(write_ir(tmp_path / "m.xml", x, op.matmul(x, weights, False, True))) as session:
        y = session.run({"x": seeded(3, 256)})["y"]
    np.testing.assert_allclose(y, seeded(3, 256) @ (levels.T - 128.0) * 0.01, atol=1e-4)


def test_opening_a_converted_file_loads_no_tensorflow(tmp_path):
    paths = [bfloat16_square(tmp_path / name) for name in ("m.onnx", "m.xml")]
    paths.append(tflite(tmp_path / "m.tflite", tf.abs, None))
    code = f"""if True:
        import sys, pathlib, numpy
        from persistor.runtimes.interface import ModelFile
        from persistor.runtimes.registry import load_runtime, target_spec
        for path in map(pathlib.Path, {[*map(str, paths)]}):
            with load_runtime(target_spec(None, path)).open(ModelFile(path)) as session:
                print(len(session.run({{"x": numpy.ones((1, 4), session.inputs[0].dtype)}})))
        print("tensorflow" in sys.modules)
    """
    assert run_python(code).stdout.split() == ["1", "1", "1", "False"]


def test_a_tensorflow_file_forgets_its_random_state_on_reset(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.raw_ops.RandomUniform(shape=[4], dtype=tf.float32, seed=1, seed2=2, name="y")
    (path := tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with opened(path, outputs={"y": "float32"}) as session:
        first, second = (session.run({})["y"].tolist() for _ in range(2))
        session.reset()
        assert session.run({})["y"].tolist() == first != second


@pytest.mark.parametrize("runtime", ["xla", "opencv", "dl4j"])
def test_a_runtime_that_reads_only_graphs_rejects_a_file(tmp_path, runtime):
    with pytest.raises(UnsupportedError, match="no target"):
        backend(runtime).open(ModelFile(tmp_path / "m.pb"))


def graph_model(folder, weights, has_signature):
    """Writes `x @ weights` and its ArgMax as tensorflowjs_converter does, in two shards."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], "x")
        product = tf.matmul(x, tf.constant(weights, name="w"))
        tf.identity(product, name="scores")
        tf.argmax(product, tf.constant(1, name="axis"), name="best")
    model = {"format": "graph-model", "modelTopology": MessageToDict(graph.as_graph_def())}
    specs = [{"name": "w", "shape": weights.shape, "dtype": "float32"}]
    specs += [{"name": "axis", "shape": [], "dtype": "int32"}]
    data = weights.tobytes() + np.int32(1).tobytes()
    (folder / "1of2.bin").write_bytes(data[:10])
    (folder / "2of2.bin").write_bytes(data[10:])
    model["weightsManifest"] = [{"paths": ["1of2.bin", "2of2.bin"], "weights": specs}]
    if has_signature:
        shape = {"dim": [{"size": "-1"}, {"size": "4"}]}
        model["signature"] = {
            "inputs": {"pixels": {"name": "x:0", "dtype": "DT_FLOAT", "tensorShape": shape}},
            "outputs": {
                "scores": {"name": "scores:0", "dtype": "DT_FLOAT"},
                "best": {"name": "best:0", "dtype": "DT_INT64"},
            },
        }
    (folder / "model.json").write_text(json.dumps(model))
    return folder / "model.json"


@pytest.mark.parametrize("has_signature", [True, False])
def test_a_tensorflow_js_graph_model_runs_again_and_again(tmp_path, has_signature):
    installed("tfjs")
    with opened(graph_model(tmp_path, seeded(4, 3), has_signature)) as session:
        [port] = session.inputs
        assert (port.dtype, port.shape) == (np.float32, (None, 4))
        for x in (X, seeded(5, 4)):
            arrays = session.run({port.name: x})
            np.testing.assert_allclose(arrays["scores"], x @ seeded(4, 3), atol=1e-6)
            np.testing.assert_array_equal(arrays["best"], (x @ seeded(4, 3)).argmax(1))
    assert arrays["best"].dtype == (np.int64 if has_signature else np.int32)


def test_a_broken_tensorflow_js_model_gets_its_remedy(tmp_path):
    installed("tfjs")
    path = graph_model(tmp_path, seeded(4, 3), has_signature=False)
    (tmp_path / "2of2.bin").unlink()
    with opened(path) as session, pytest.raises(ModelError, match="2of2.bin is missing"):
        session.run({"x": X})
    path.write_text('{"format": "layers-model", "modelTopology": {"model_config": {}}}')
    with pytest.raises(ModelError, match="--output_format=tfjs_graph_model"):
        opened(path)


def test_float16_overflows_in_an_openvino_file(tmp_path):
    from openvino import opset13 as op

    half = op.convert(x := op.parameter([-1, 4], np.float32), "f16")
    root = op.convert(op.sqrt(op.multiply(half, half)), "f32")
    with opened(write_ir(tmp_path / "m.xml", x, root)) as session:
        assert session.precision == "float16"
        y = session.run({"x": np.float32([[0, 3, -255, 400]])})["y"]
    np.testing.assert_allclose(y, [[0, 3, 255, np.inf]], rtol=1e-3)


def test_a_float16_onnx_file_finds_its_weights_in_another_file(tmp_path):
    nodes = [("Mul", ["x", "w"], "big", {}), ("Div", ["big", "w"], "y", {})]
    ends = ([tensor(name, TensorProto.FLOAT16)] for name in "xy")
    path = write_onnx(tmp_path / "m.onnx", nodes, *ends, w=np.full((1, 4), 2**14, "f2"))
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    with opened(path) as session:
        assert session.run({"x": X.astype("f2")})["y"].tolist() == [[0.5, 1.5, 3, np.inf]]


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_an_inner_tensor_has_a_range_for_each_channel(tmp_path, name):
    scales = np.float32([0.5, 1, 2, 0.01])
    if name == "m.onnx":
        nodes = [("QuantizeLinear", ["x", "s", "z"], "q", {})]
        nodes += [("DequantizeLinear", ["q", "s", "z"], "y", {})]
        ends = [tensor("x")], [tensor("y")]
        write_onnx(tmp_path / name, nodes, *ends, s=scales, z=np.zeros(4, "u1"))
    else:
        from openvino import opset13 as op

        x, ends = op.parameter([-1, 4], np.float32), [0 * scales[None], 255 * scales[None]]
        write_ir(tmp_path / name, x, op.fake_quantize(x, *map(op.constant, ends * 2), 256))
    with opened(tmp_path / name) as session:
        graph, inner = session.file_graph(), next(iter(session.file_graph().computed))
        levels, values = graph.levels(inner), graph.run({"x": X + 0.1}, [inner])[inner]
        assert session.precision == "int8"
    np.testing.assert_allclose(levels.step, [scales])
    np.testing.assert_allclose(levels.real(values), [[0.5, 2, 4, 2.55]], rtol=1e-6)
