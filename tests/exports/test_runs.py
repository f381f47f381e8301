"""Every export holds every run. The model adds each input to a total that it keeps."""

import json
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from tests.faulty_importer import sound
from tests.workspace import manifest, write

FRAMES = np.float32([[1, 2], [10, 20], [100, 200]])
TOTALS = FRAMES.cumsum(0)
BUILDER = """
import tensorflow as tf

total = tf.Variable([0.0, 0.0])

def build():
    step = tf.function(lambda x: {"y": total.assign_add(x) + 0}, autograph=False)
    return step.get_concrete_function(tf.TensorSpec([2], tf.float32, name="x"))
"""


@pytest.fixture
def export(persistor):
    write("b.py", BUILDER)
    rule = f"{{value: {FRAMES.tolist()}, per_run: true}}"
    manifest(f"name: stream, builder: 'b.py:build', inputs: {{x: {rule}}}")
    assert persistor("generate", "-j1").status == 0

    def run(*words):
        done = persistor("export", "golden", "-o", "out", "-j1", "--strict", "--format", *words)
        assert done.status == 0, done.out

    return run


def test_array_formats_and_dl4j_hold_the_later_runs(export, persistor):
    for name in ("npz", "hdf5", "dl4j"):
        export(name)
    with np.load("out/stream.npz") as npz, h5py.File("out/stream_inputs_and_outputs.h5") as hdf5:
        for file in (npz, hdf5):
            np.testing.assert_array_equal(file["predictions/y"], TOTALS[0])
            np.testing.assert_array_equal(file["later_runs/inputs/x"], FRAMES[1:])
            np.testing.assert_array_equal(file["later_runs/predictions/y"], TOTALS[1:])
    np.testing.assert_array_equal(np.load("out/stream/y.prediction.runs.npy"), TOTALS[1:])
    assert persistor("replay", "out/stream", "-j1", "--strict").status == 0


def test_each_run_of_a_graph_or_onnx_export_stands_alone(export):
    export("graph")
    folder = Path("out/stream")
    test = json.loads((folder / "test.json").read_text())
    graph = tf.compat.v1.GraphDef.FromString((folder / "graph.pb").read_bytes())
    later, [output] = test["later_runs"], test["later_runs"]["outputs"]
    last = {name: np.load(folder / keys["file"])[-1] for name, keys in later["inputs"].items()}
    assert later["count"] == 2 and output["tolerance"]["atol"] < 0.1
    np.testing.assert_array_equal(sound(graph, last, ["y"])["y"], TOTALS[-1])
    np.testing.assert_array_equal(np.load(folder / output["file"]), TOTALS[1:])

    export("onnx", "--test-prefix")
    session = onnxruntime.InferenceSession("out/test_stream/model.onnx")
    for number in (2, 0, 1):
        data = Path(f"out/test_stream/test_data_set_{number}")
        tensors = map(onnx.load_tensor, data.glob("input_*.pb"))
        [y] = session.run(None, {t.name: onnx.numpy_helper.to_array(t) for t in tensors})
        stored = onnx.numpy_helper.to_array(onnx.load_tensor(data / "output_0.pb"))
        np.testing.assert_array_equal([y, stored], [TOTALS[number]] * 2)
