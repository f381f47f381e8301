"""Small models and manifests for the tests of the commands."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "persistor"]
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 7 - 0.6
on_pinned_tensorflow = pytest.mark.skipif(
    f"tensorflow=={tf.__version__}" not in (ROOT / "constraints.txt").read_text().split(),
    reason="is about the kernels of the pinned TensorFlow",
)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def manifest(*entries, path="models.yaml"):
    """Each entry is the inside of a flow mapping, on a line of its own from line 2 on."""
    return write(path, "models:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))


def save_graph(path, build):
    with tf.Graph().as_default() as graph:
        build()
    Path(path).write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))


def placeholder(shape=(None, 4), dtype="float32", name="x"):
    return tf.compat.v1.placeholder(dtype, shape, name)


def save_dense(path="dense.pb", weights=WEIGHTS):
    """`y` is x times the weights; `z` does not depend on them."""

    def build():
        x = placeholder()
        tf.matmul(x, tf.constant(weights, name="weights"), name="y")
        tf.sin(x, name="z")

    save_graph(path, build)


def nudged(weights=WEIGHTS, by=0.5):
    changed = weights.copy()
    changed[1, 2] += by
    return changed


def plain_session(graph_file, feeds, fetch):
    """What stock TensorFlow computes, the way users' scripts import a graph."""
    with tf.Graph().as_default() as graph:
        graph_def = tf.compat.v1.GraphDef.FromString(Path(graph_file).read_bytes())
        tf.import_graph_def(graph_def, name="graph")
    with tf.compat.v1.Session(graph=graph) as session:
        return session.run(fetch, feeds)


def tree(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def set_line(path, number, text):
    lines = Path(path).read_text().splitlines()
    lines[number] = text
    Path(path).write_text("\n".join(lines) + "\n")


def run_python(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
