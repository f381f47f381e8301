"""A correct importer for tests, as a function and as a command. It runs graphs on TensorFlow."""

import base64
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf


class Importer:
    """Keeps its TensorFlow session, and so the graph's variables, until it is reset."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.graph = self.session = None

    def run(self, graph, inputs, outputs):
        if graph != self.graph:
            self.graph = graph
            with tf.Graph().as_default():
                tf.import_graph_def(graph.FromString(graph.SerializeToString()), name="")
                self.session = tf.compat.v1.Session()
        feeds = {f"{name}:0": values for name, values in inputs.items()}
        return self.session.run({n: n if ":" in n else f"{n}:0" for n in outputs}, feeds)


def read(file):
    if file.endswith(".npy"):
        return np.load(file)
    content = json.loads(Path(file).read_text())
    return np.array([*map(base64.b64decode, content["base64"])], object).reshape(content["shape"])


def write(file, values):
    if file.endswith(".npy"):
        return np.save(file, values)
    items = [base64.b64encode(item).decode() for item in np.ravel(values)]
    return Path(file).write_text(json.dumps({"shape": np.shape(values), "base64": items}))


if __name__ == "__main__":
    importer = Importer()
    for request in map(json.loads, sys.stdin):
        if request["run"] == 0:
            importer.reset()
        graph = tf.compat.v1.GraphDef.FromString(Path(request["graph"]).read_bytes())
        inputs = {name: read(file) for name, file in request["inputs"].items()}
        files = {output["name"]: output["file"] for output in request["outputs"]}
        for name, values in importer.run(graph, inputs, list(files)).items():
            write(files[name], values)
        print(json.dumps({"status": "ok"}), flush=True)
