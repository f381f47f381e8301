"""The baselines for `persistor fuzz`: plain TensorFlow, with no persistor in it."""

import pickle
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf
from stock import session_on  # type: ignore[import-not-found]  # It lies beside this script.


def _cases(file: str) -> Any:
    for data, runs, outputs in pickle.loads(Path(file).read_bytes()):
        feeds = [{f"{name}:0": values for name, values in inputs.items()} for inputs in runs]
        fetches = [name if ":" in name else f"{name}:0" for name in outputs]
        yield tf.compat.v1.GraphDef.FromString(data), feeds, fetches


def on_tensorflow(file: str) -> None:
    for graph, runs, fetches in _cases(file):
        with session_on(graph) as session:
            for feeds in runs:
                session.run(fetches, feeds)


def _compiled(graph: Any, fetches: list[str]) -> Any:
    def model(feeds: Any) -> Any:
        return tf.import_graph_def(graph, feeds, fetches)

    return tf.function(model, jit_compile=True, autograph=False)


def on_xla(file: str) -> None:
    for graph, runs, fetches in _cases(file):
        compiled = _compiled(graph, fetches)
        for feeds in runs:
            compiled(feeds)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
