"""Int8 files whose mistakes are too small for their `snr` bound. The net has seeded weights."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.workspace import COMMAND, manifest, placeholder, save_graph, write

RANDOM = np.random.default_rng(0)
# Smooth pictures, to which the first layer's edge filters respond much less than to noise.
PICTURES = tf.image.resize(RANDOM.random((80, 3, 3, 3), "f"), (12, 12)).numpy()
SAMPLES, TYPICAL = PICTURES[:20], PICTURES[20:]
KERNELS = [np.float32(RANDOM.normal(0, 0.3, (3, 3, n, 8))) for n in (3, 8, 8, 8)]
KERNELS[0] -= KERNELS[0].mean((0, 1))
STEP = np.abs(KERNELS[2]).max() / 7
COARSE = [*KERNELS[:2], np.round(KERNELS[2] / STEP) * STEP, KERNELS[3]]


def net(x, kernels=KERNELS, activation=tf.nn.relu):
    for number, kernel in enumerate(kernels[:-1]):
        x = activation(tf.nn.conv2d(x, kernel * 2, 1, "VALID", name=f"conv{number}"))
    return tf.nn.conv2d(x, kernels[-1], 1, "VALID", name="y")


def convert(file, typical=TYPICAL, **changes):
    with tf.Graph().as_default() as graph:
        y = net(x := placeholder((1, 12, 12, 3)), **changes)
    converter = tf.compat.v1.lite.TFLiteConverter(graph.as_graph_def(), [x], [y])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([picture[None]] for picture in typical)
    Path(file).write_bytes(converter.convert())
    return file


def generate(persistor, files, samples=SAMPLES, **changes):
    save_graph("net.pb", lambda: net(placeholder((None, 12, 12, 3)), **changes))
    np.save("x.npy", samples)
    targets = ", ".join(f"{file}: {{model: {file}, tolerance: {{snr: 3}}}}" for file in files)
    manifest(f"name: net, model: net.pb, inputs: {{x: {{file: x.npy}}}}, targets: {{{targets}}}")
    assert persistor("generate").status == 0


def by_target(persistor, *words):
    return {result["target"]: result for result in persistor(*words, "--target", "*").results}


def test_a_mistake_within_the_bound_fails_and_gets_no_threshold(persistor):
    expected = {
        convert("noise.tflite", RANDOM.random(TYPICAL.shape, "f")): "calibrated on random noise",
        convert("fourfold.tflite", TYPICAL * 4): "mostly unused",
        convert("relu6.tflite", activation=tf.nn.relu6): "another activation",
        convert("coarse.tflite", kernels=COARSE): "too few bits",
    }
    generate(persistor, [convert("right.tflite"), *expected])
    assert persistor("check", "--target", "*", "--no-layers").status == 0
    for command in ("check", "calibrate"):
        results = by_target(persistor, command)
        assert results.pop("right.tflite")["status"] == "passed"
        for file, result in results.items():
            assert result["status"] == "failed" and expected[file] in result["message"], file
        assert results["coarse.tflite"]["first_divergence"]["node"] == "conv2"


def test_coarse_weights_pass_if_the_source_has_them_and_are_an_error_without_it(persistor):
    generate(persistor, [convert("coarse.tflite", kernels=COARSE)], kernels=COARSE)
    [result] = by_target(persistor, "check").values()
    assert result["status"] == "passed" and "layers" not in result
    write("models.yaml", Path("models.yaml").read_text().replace("}}}}", "}}}, store_graph: no}"))
    assert persistor("generate", "--force").status == 0
    Path("net.pb").unlink()
    [result] = by_target(persistor, "check").values()
    assert result["status"] == "error" and re.search(r"use only 1\d levels", result["message"])


def test_noise_is_right_calibration_data_for_a_model_that_gets_noise(persistor):
    noise = RANDOM.random(PICTURES.shape, "f")
    generate(persistor, [convert("noise.tflite", noise[20:])], noise[:20])
    assert persistor("check", "--target", "*").status == 0


@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6])
def test_a_right_file_passes_without_tensorflow(persistor, activation):
    generate(persistor, [convert("right.tflite", activation=activation)], activation=activation)
    write("shadow/tensorflow.py", "open('imported', 'w')")
    path = os.pathsep.join([str(Path("shadow").absolute()), *sys.path])
    words = [*COMMAND, "check", "--target", "*", "-j", "1", "--json", "-"]
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(words, capture_output=True, env=environment, timeout=300)
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["passed"]
    assert not Path("imported").exists()


@pytest.mark.parametrize(("slope", "status"), [(0.002, "passed"), (0.1, "failed")])
def test_clipping_counts_only_if_it_reaches_the_outputs(persistor, slope, status):
    # The converter gives the inputs of a Select the range of its result, so it clips `x`.
    def prelu(x):
        return tf.where(x > 0, x, x * np.linspace(slope, 2 * slope, 8, dtype="f"))

    generate(persistor, [convert("net.tflite", activation=prelu)], activation=prelu)
    [result] = by_target(persistor, "calibrate").values()
    assert result["status"] == status
    assert ("The file clips" in result["message"]) == (status == "failed")
