"""Bugs of ND4J and its TensorFlow importer, which Evaluate.java calls."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from scripts.found_bugs._tracing import Model, Pair, counting, eagerly, floats, ints

_HERE = Path(__file__).parent
# This project file is used only for its list of ND4J's jars.
_POM = _HERE.parents[1] / "persistor/runtimes/shipped/dl4j/pom.xml"

if not shutil.which("mvn"):
    raise ImportError("it needs Maven and a JDK")


@functools.cache
def _java() -> subprocess.Popen[str]:
    with tempfile.TemporaryDirectory() as scratch:
        jars = Path(scratch, "jars")
        goal = ("dependency:build-classpath", f"-Dmdep.outputFile={jars}")
        subprocess.run(["mvn", "--batch-mode", "--quiet", "--file", str(_POM), *goal], check=True)
        words = ["java", "-XX:TieredStopAtLevel=1", "-cp", jars.read_text(), "Evaluate.java"]
    pipe = subprocess.PIPE
    return subprocess.Popen(words, cwd=_HERE, stdin=pipe, stdout=pipe, text=True)


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    with tf.Graph().as_default() as graph:
        output = model(*map(tf.constant, inputs)).op.name
    java = _java()
    assert java.stdin and java.stdout
    with tempfile.NamedTemporaryFile(suffix=".pb", buffering=0) as file:
        file.write(graph.as_graph_def().SerializeToString())
        print(output, file.name, sep="\n", file=java.stdin, flush=True)
        line = next(line for line in java.stdout if line.startswith("y = "))
    shape, values = json.loads(line.removeprefix("y = "))
    return eagerly(model, inputs), np.reshape(values, shape if values else 0)


def floor_div() -> Pair:
    return _both(tf.math.floordiv, ints(-7), ints(2))


def floor_mod() -> Pair:
    return _both(tf.math.floormod, np.array([2**24 + 1]), np.array([10]))


def round_halves() -> Pair:
    return _both(tf.round, floats(0.5, 2.5))


def integer_mean() -> Pair:
    return _both(lambda x: tf.reduce_mean(x, 1), ints([1, 2]))


def approximate_equal() -> Pair:
    return _both(lambda x: tf.raw_ops.ApproximateEqual(x=x, y=[1.0], tolerance=0.5), floats(1.25))


def unique_rows() -> Pair:
    return _both(lambda x: tf.raw_ops.UniqueV2(x=x, axis=[0]).y, ints([1, 2], [2, 1], [1, 2]))


def max_pool_v2() -> Pair:
    window = [1, 2, 2, 1]
    return _both(
        lambda x: tf.raw_ops.MaxPoolV2(input=x, ksize=window, strides=window, padding="VALID"),
        counting(1, 2, 2, 1),
    )


def image_patches() -> Pair:
    return _both(
        lambda x: tf.image.extract_patches(x, [1, 1, 3, 1], [1, 1, 2, 1], [1, 1, 1, 1], "SAME"),
        counting(1, 1, 4, 1),
    )


def backward_slice() -> Pair:
    return _both(lambda x: x[::-1], counting(3))
