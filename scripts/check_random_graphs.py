"""Checks that plain TensorFlow passes the random graphs, also with Grappler and oneDNN on.

    python -m scripts.check_random_graphs [COUNT [SEED]]

The expected values are NumPy's. A graph that fails is run again with fewer optimisations. If it
then passes, TensorFlow disagrees with itself, so the difference is TensorFlow's own bug.
"""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from persistor.fixtures.fixture import FixtureData
from persistor.suite.random_graphs import random_graph

# The name of each setting, and whether oneDNN and Grappler are on.
SETTINGS = (
    ("oneDNN and Grappler", True, True),
    ("Grappler", False, True),
    ("neither", False, False),
)


def passes(fixture: FixtureData, grappler: bool) -> bool:
    import tensorflow as tf  # It reads the variable for oneDNN when it loads.

    v1 = tf.compat.v1
    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    fetches = {name: name if ":" in name else f"{name}:0" for name in fixture.predictions}
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(v1.GraphDef.FromString(fixture.graph), name="")
        for run in (fixture, *fixture.later_runs):
            try:
                actual = session.run(fetches, {f"{name}:0": v for name, v in run.inputs.items()})
                for name, values in run.predictions.items():
                    bounds = fixture.tolerances[name].fixed_bounds()
                    np.testing.assert_allclose(actual[name], values, *bounds, strict=True)
            except (AssertionError, tf.errors.OpError):
                return False
    return True


def failing(seed: int, numbers: Sequence[int], onednn: bool, grappler: bool) -> list[int]:
    os.environ.update(TF_ENABLE_ONEDNN_OPTS=str(int(onednn)), TF_CPP_MIN_LOG_LEVEL="3")
    return [n for n in numbers if not passes(random_graph(seed, n).fixture(), grappler)]


def main(count: int = 5000, seed: int = 0) -> int:
    numbers: Sequence[int] = range(count)
    for name, onednn, grappler in SETTINGS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tried, numbers = (
                len(numbers),
                pool.submit(failing, seed, numbers, onednn, grappler).result(),
            )
        print(f"With {name} on, {len(numbers)} of {tried} graphs fail: {numbers}", flush=True)
    return int(bool(numbers))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
