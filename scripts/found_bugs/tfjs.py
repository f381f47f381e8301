"""Bugs of TensorFlow.js. It needs Node, and its packages where `require` finds them:

npm install --ignore-scripts @tensorflow/tfjs-{core,converter,backend-cpu}@4.22.0
"""

import json
import shutil
import subprocess

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from scripts.found_bugs._tracing import Model, Pair, counting, eagerly, floats, ints, specs

_REQUIRE = """
const tf = require("@tensorflow/tfjs-core"), converter = require("@tensorflow/tfjs-converter");
require("@tensorflow/tfjs-backend-cpu");
"""
_RUN = """
const { modelTopology, inputs } = JSON.parse(require("fs").readFileSync(0));
const weights = { weightSpecs: [], weightData: new ArrayBuffer(0) };
const model = converter.loadGraphModelSync({ modelTopology, ...weights });
const feeds = inputs.map(([name, ...tensor]) => [name, tf.tensor(...tensor)]);
const output = model.execute(Object.fromEntries(feeds), "Identity");
console.log(JSON.stringify(output.arraySync()));
"""

_PROBE = ["node", "-e", _REQUIRE]

if not shutil.which("node") or subprocess.run(_PROBE, capture_output=True).returncode:
    raise ImportError("Node does not find TensorFlow.js. See scripts/found_bugs/tfjs.py.")


def _both(model: Model, *inputs: np.ndarray) -> Pair:
    """Every operand is an input, so that the graph has no weights to convert."""
    graph = tf.function(lambda *x: model(*x)).get_concrete_function(*specs(inputs)).graph
    fed = [[f"x{i}", x.ravel().tolist(), x.shape, x.dtype.name] for i, x in enumerate(inputs)]
    request = json.dumps({"modelTopology": MessageToDict(graph.as_graph_def()), "inputs": fed})
    command = ["node", "-e", _REQUIRE + _RUN]
    done = subprocess.run(command, input=request, capture_output=True, text=True, check=True)
    return eagerly(model, inputs), np.array(json.loads(done.stdout))


def integer_division() -> Pair:
    return _both(lambda x, y: tf.raw_ops.Div(x=x, y=y), ints(-7), ints(2))


def floor_division_of_floats() -> Pair:
    return _both(lambda x, y: x // y, floats(1e10), floats(1))


def band_part() -> Pair:
    return _both(tf.linalg.band_part, counting(2, 4), np.int32(0), np.int32(-1))


def channels_first_bias() -> Pair:
    return _both(lambda x, b: tf.nn.bias_add(x, b, "NCHW"), floats([[0, 0], [0, 0]]), floats(1, 2))


def integer_mean() -> Pair:
    return _both(tf.reduce_mean, ints(1, 2), ints(0))
