"""`persistor split`: makes a fixture of each distinct op of a model, with its real values."""

import functools
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from persistor.atomic import recover
from persistor.compare import Tolerance, ToleranceOverride
from persistor.downloads.cache import ModelUnavailableError, StoredModel, find_stored_model
from persistor.errors import FixtureError, ModelError, PersistorError
from persistor.files import shown
from persistor.fixtures.causes import OpNotSplit, SplitInto
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.layout import check_is_fixture
from persistor.fixtures.record import SPLIT, Provenance, current_environment
from persistor.fixtures.store import Store, output_store
from persistor.fixtures.stored import check_undamaged
from persistor.jobs import JobOptions
from persistor.results import Raised, Result, ResultKey, Results, Status
from persistor.suite.cases import FUNCTION
from persistor.tensors import Shape, dtype_name
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from persistor.divergence.ops import SingleOp
    from persistor.execution.subgraphs import Subgraph
    from persistor.models.replayable import Replayable

_DIGEST_DIGITS = 8


def split(folder: Path, out: Path, options: JobOptions, overwrite: bool) -> Results:
    """Writes a fixture per distinct op of the fixture in `folder`, and yields one result."""
    check_is_fixture(folder)
    store, key = output_store(out, SPLIT, overwrite), ResultKey(shown(folder))
    step: Step
    try:
        model = find_stored_model(folder.absolute(), options.fetch)
        step = Task(key, functools.partial(_split, key.name, model, store, options))
    except ModelUnavailableError as error:
        step = key.result(Status.SKIPPED, Raised.of(error))
    except (PersistorError, OSError) as error:
        step = key.error(error)
    return run_tasks([step], options.execution)


def _split(name: str, model: StoredModel, store: Store, options: JobOptions) -> Result:
    from persistor.divergence.ops import distinct_ops
    from persistor.execution.session import current_settings
    from persistor.models.replayable import load_replayable

    source = load_replayable(model, trust=options.trust, intermediates=False)
    check_undamaged("the fixture", source.damage)
    runs = _distinct_runs(source)
    recover(store.root)
    environment = current_environment(current_settings())
    written: Counter[str] = Counter()
    left_out = []
    for single in distinct_ops(runs):
        node = single.node
        try:
            fixture = _fixture(single.subgraph, options.tolerance)
        except ModelError as error:
            left_out.append(OpNotSplit(node.name, node.op, str(error)))
            continue
        notes = (f"Made by `persistor split` from '{node.name}'.",)
        store.put(_name(single), fixture, Provenance(environment=environment, notes=notes))
        written[node.op] += 1
    if not written:
        example = f" For '{left_out[0].node}': {left_out[0].error}" if left_out else ""
        raise FixtureError(
            "the graph has no op that TensorFlow can run alone, so no fixture was "
            f"written.{example}"
        )
    summary = SplitInto(shown(store.root), written.total(), len(written))
    return Result(
        name, Status.CREATED, causes=(summary,), warnings=tuple(left_out), repairs=runs[0].repairs
    )


def _distinct_runs(source: "Replayable") -> list["Subgraph"]:
    """Returns the graph with the inputs of one run, once for each set of input shapes."""
    from persistor.divergence import ReplayOptions
    from persistor.divergence.verdict import Replay
    from persistor.runtimes.preparing import prepare
    from persistor.runtimes.tensorflow import BACKEND

    fixture, by_shapes = source.fixture, dict[tuple[Shape, ...], "Subgraph"]()
    replay = Replay(source, BACKEND, ReplayOptions(), is_built_in=True)
    first, *later = range(len(fixture.runs))
    # The state before the first run is often zeros, on which a wrong op may look right.
    for number in [*later, first] if fixture.state else [first, *later]:
        run = replay.alone(number).subgraph
        if (shapes := tuple(values.shape for values in run.inputs.values())) not in by_shapes:
            by_shapes[shapes] = prepare(run.graph, run.inputs, run.outputs)
    return list(by_shapes.values())


def _name(single: "SingleOp") -> str:
    """Returns the name for a single op's fixture, such as `Conv2D/float32_1x8x8x3_5f0c2a1e`."""
    shape = "" if single.shape is None else "x".join(map(str, single.shape)) or "scalar"
    words = filter(None, [single.dtype, shape[:60], single.digest[:_DIGEST_DIGITS]])
    op = re.sub(r"\W", "_", single.node.op)[:100]
    return f"{op}/{'_'.join(words)}"


def _fixture(subgraph: "Subgraph", override: ToleranceOverride) -> FixtureData:
    from persistor.execution.subgraphs import run_on_tensorflow
    from persistor.graphdef.effects import random_nodes

    values = run_on_tensorflow(subgraph)
    is_random = bool(random_nodes(subgraph.graph, subgraph.outputs, subgraph.inputs))
    tolerances = {
        name: override.over(Tolerance(compare="shape") if is_random else _tolerance(v.dtype))
        for name, v in values.items()
    }
    graph = subgraph.graph.to_bytes()
    return FixtureData(subgraph.inputs, values, graph=graph, tolerances=tolerances)


def _tolerance(dtype: np.dtype) -> Tolerance:
    """Returns the default tolerance, or a wider one for a 16-bit float."""
    own, default = FUNCTION.tolerance(dtype_name(dtype)), Tolerance()
    return own if own.fixed_bounds()[0] > default.fixed_bounds()[0] else default
