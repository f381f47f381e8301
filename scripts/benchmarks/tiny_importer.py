"""Runs a chain of Tanh and Identity nodes, as a function or as a command."""

import json
import sys
from pathlib import Path

import numpy as np
from tensorflow.core.framework.graph_pb2 import GraphDef


def run(
    graph: GraphDef, inputs: dict[str, np.ndarray], outputs: list[str]
) -> dict[str, np.ndarray]:
    nodes = {node.name: node for node in graph.node}

    def value(name: str) -> np.ndarray:
        if name in inputs:
            return inputs[name]
        given = value(nodes[name].input[0])
        return np.tanh(given) if nodes[name].op == "Tanh" else given

    return {name: value(name) for name in outputs}


def serve() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        graph = GraphDef.FromString(Path(request["graph"]).read_bytes())
        inputs = {name: np.load(file) for name, file in request["inputs"].items()}
        files = {output["name"]: output["file"] for output in request["outputs"]}
        for name, values in run(graph, inputs, list(files)).items():
            np.save(files[name], values)
        print(json.dumps({"status": "ok"}), flush=True)


if __name__ == "__main__":
    serve()
