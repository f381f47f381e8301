"""Writes the report of a bug in `_graphs`, and runs its reproduce.py where persistor is absent."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from persistor.divergence.bug_report import write_report
from persistor.divergence.reduction import reduce_fixture
from persistor.divergence.verdict import Replay
from persistor.errors import FixtureError, PersistorError
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import REDUCE, Provenance
from persistor.fixtures.store import Store
from persistor.jobs.fuzz import with_tensorflows_outputs
from persistor.reports.sentences import sentence
from persistor.results import ResultKey
from persistor.runtimes import dl4j
from persistor.runtimes.registry import find_runtime, load_runtime
from scripts.found_bugs._graphs import GRAPHS, Shape

_WITHOUT_PERSISTOR = (
    "import runpy, sys; sys.modules['persistor'] = None; "
    "runpy.run_path('reproduce.py', run_name='__main__')"
)


def _values(shape: Shape, unknown_size: int) -> np.ndarray:
    sizes = [size or unknown_size for size in shape]
    values = 2 * np.sin(np.arange(1, math.prod(sizes) + 1) * 3)
    return np.asarray(values, np.float32).reshape(sizes)


def fixture_of(runtime: str, name: str) -> FixtureData:
    model, *shapes = GRAPHS[runtime][name]
    named = {f"x{number}": shape for number, shape in enumerate(shapes)}
    with tf.Graph().as_default() as graph:
        results = model(*(tf.compat.v1.placeholder(tf.float32, named[n], n) for n in named))
    outputs = {tensor.op.name: np.zeros(0) for tensor in tf.nest.flatten(results)}
    first, second = ({n: _values(shape, size) for n, shape in named.items()} for size in (2, 3))
    later = [Run(second, outputs)] if any(None in shape for shape in shapes) else []
    content = graph.as_graph_def().SerializeToString()
    return with_tensorflows_outputs(FixtureData(first, outputs, graph=content, later_runs=later))


def why_missing(runtime: str) -> str | None:
    try:
        find_runtime(runtime)
    except PersistorError as error:
        return str(error)
    return None


def show_report(runtime: str, name: str, folder: Path) -> bool:
    """Returns whether each op is right alone, and reproduce.py still shows the bug."""
    spec, label = find_runtime(runtime), f"{runtime}.{name}"
    replay = Replay.of(fixture_of(runtime, name), load_runtime(spec))
    try:
        reduction = reduce_fixture(replay, ResultKey(name, runtime))
    except FixtureError as error:
        print(f"{label} (NO LONGER DIFFERS): {error}")
        return False
    reduced = write_report(Store(folder, REDUCE), label, reduction, spec, Provenance())
    if runtime == "dl4j" and not (built := folder / label / "dl4j/target").exists():
        built.symlink_to(dl4j.PROGRAM.home / "target")  # Otherwise Maven would build it again.
    command = [sys.executable, "-c", _WITHOUT_PERSISTOR]
    script = subprocess.run(command, cwd=folder / label, capture_output=True, text=True)
    print(f"{label}\n  {sentence(reduced)}\n  reproduce.py exits {script.returncode}.", flush=True)
    return reduction.is_right_alone and script.returncode == 1 and "BUG" in script.stdout
