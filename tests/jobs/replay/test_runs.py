"""Fixtures with several runs, on importers that keep their model loaded."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.causes import FailedRun
from persistor.divergence.verdict import Replay, judge, replay_here
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.processes import Command
from persistor.reports.wording import message
from persistor.results import ResultKey
from persistor.runtimes.cmd import CommandBackend, stop_all
from persistor.runtimes.function import as_backend
from tests.runtimes import graphs

KEY = ResultKey("case", "runtime")
INPUTS = [
    np.float32([[1, -2, 3]]),
    np.float32([[4, 5, -6], [7, -8, 9]]),
    np.float32([[-1, 2, 30]]),
]


@pytest.fixture(autouse=True)
def _no_command_stays():
    yield
    stop_all()


def graph_of(build, **shapes):
    with tf.Graph().as_default() as graph:
        build(*(tf.compat.v1.placeholder("float32", s, name) for name, s in shapes.items()))
    return graph.as_graph_def().SerializeToString()


def fixture_of(runs, graph, **more):
    first, *later = runs
    return FixtureData(first.inputs, first.predictions, graph=graph, later_runs=later, **more)


def square_of_abs():
    graph = graph_of(lambda x: tf.square(tf.abs(x), name="y"), x=[None, 3])
    return fixture_of([Run({"x": x}, {"y": x**2}) for x in INPUTS], graph)


def running_sum():
    graph = graph_of(lambda x, h: tf.add(x, h, name="sum"), x=[3], h=[3])
    steps = np.concatenate(INPUTS)
    sums = np.cumsum(steps, axis=0)
    runs = [Run({"x": x, "h": s - x}, {"sum": s}) for x, s in zip(steps, sums, strict=True)]
    return fixture_of(runs, graph, state={"h": "sum"})


def replayed(fixture, importer, tmp_path):
    return replay_here("case", Store(tmp_path).put("case", fixture, Provenance()), importer)


def by_hand(graph, inputs, outputs, absolute=np.abs):
    nodes, kernels = (
        {node.name: node for node in graph.node},
        {"Square": np.square, "Abs": absolute},
    )

    def value(name):
        if name in inputs:
            return inputs[name]
        return kernels.get(nodes[name].op, np.copy)(value(nodes[name].input[0]))

    return {name: value(name) for name in outputs}


@pytest.mark.parametrize(
    "runtime", ["tensorflow", "xla", "onnxruntime", "openvino", "litert", "opencv", "tfjs", "dl4j"]
)
def test_runtime_takes_other_shapes_and_carries_state(runtime):
    backend = graphs.backend(runtime)
    for fixture in (square_of_abs(), running_sum()):
        result = judge(fixture, backend, KEY)
        assert result.status == "passed", message(result)
        last = fixture.later_runs[-1]
        spoilt = replace(last, predictions={n: v + 1 for n, v in last.predictions.items()})
        fixture = replace(fixture, later_runs=[*fixture.later_runs[:-1], spoilt])
        assert judge(fixture, backend, KEY).find(FailedRun).run == len(fixture.later_runs)


def test_function_gets_the_run_and_the_same_graph_again():
    calls = []

    def importer(graph, inputs, outputs, run):
        calls.append((run, graph))
        return by_hand(graph, inputs, outputs)

    assert judge(square_of_abs(), as_backend(importer), KEY).status == "passed"
    assert [run for run, _ in calls] == [0, 1, 2]
    assert all(graph is calls[0][1] for _, graph in calls)
    assert calls[0][1].node[0].attr["shape"].shape.dim[0].size == -1


def test_runtime_gets_back_its_own_state():
    fed = []

    def slightly_off(graph, inputs, outputs):
        fed.append(inputs["h"])
        return {"sum": np.nextafter(inputs["x"] + inputs["h"], np.float32(100))}

    assert judge(running_sum(), as_backend(slightly_off), KEY).status == "passed"
    assert np.array_equal(fed[1], np.nextafter(INPUTS[0][0], np.float32(100)))


def test_runtime_that_leaves_out_its_state_is_told_so(tmp_path):
    def build(x, h):
        tf.negative(tf.add(x, h, name="sum"), name="y")

    runs = [Run(run.inputs, {"y": -run.predictions["sum"]}) for run in running_sum().runs]
    fixture = fixture_of(runs, graph_of(build, x=[3], h=[3]), state={"h": "sum"})
    backend = as_backend(lambda _, inputs, __: {"y": -(inputs["x"] + inputs["h"])})
    assert "did not return sum, which is the state" in message(
        Replay.of(fixture, backend).judge(KEY)
    )


def test_run_that_is_right_alone_is_told_apart(tmp_path):
    kept = {}

    def caches_by_shape(graph, inputs, outputs, run):
        if run == 0:
            kept.clear()
        shapes = tuple(values.shape for values in inputs.values())
        return kept.setdefault(shapes, by_hand(graph, inputs, outputs))

    result = replayed(square_of_abs(), caches_by_shape, tmp_path)
    assert result.status == "failed"
    assert result.find(FailedRun) == FailedRun(2, 3, is_right_alone=True)
    assert [tensor.run for tensor in result.tensors] == [2]
    assert "Run 2 is the first that fails" in message(result)
    assert "right alone, and wrong only after the earlier runs" in message(result)


def test_op_is_named_for_a_later_run_that_also_fails_alone(tmp_path):
    def clips_at_twenty(graph, inputs, outputs):
        return by_hand(graph, inputs, outputs, absolute=lambda x: np.minimum(abs(x), 20))

    result = replayed(square_of_abs(), clips_at_twenty, tmp_path)
    assert result.find(FailedRun) == FailedRun(2, 3)
    assert (result.first_faulty_op.op, result.first_faulty_op.confirmed) == ("Abs", True)


def test_exception_after_a_change_of_shape_names_its_run(tmp_path):
    def never_resizes(graph, inputs, outputs, run):
        if run:
            raise ValueError("the buffer is too small")
        return by_hand(graph, inputs, outputs)

    result = replayed(square_of_abs(), never_resizes, tmp_path)
    assert result.status == "error"
    assert result.find(FailedRun) == FailedRun(1, 3, is_right_alone=True)


def test_wrong_golden_of_a_later_run_is_not_blamed_on_the_runtime(tmp_path):
    fixture = square_of_abs()
    spoilt = replace(fixture.later_runs[0], predictions={"y": np.ones((2, 3), np.float32)})
    result = replayed(replace(fixture, later_runs=[spoilt]), by_hand, tmp_path)
    assert result.find(FailedRun) == FailedRun(1, 2)
    assert "the runtime agrees with TensorFlow" in message(result)


def test_command_gets_one_graph_file_and_a_count_of_runs(tmp_path):
    log, script = tmp_path / "requests", tmp_path / "serve.py"
    script.write_text(
        "import json, os, sys, numpy as np\n"
        "for request in map(json.loads, sys.stdin):\n"
        "    assert os.path.getsize(request['graph'])\n"
        "    print(json.dumps(request), file=open(sys.argv[1], 'a'), flush=True)\n"
        "    x = np.load(request['inputs']['x'])\n"
        "    np.save(request['outputs'][0]['file'], x**2)\n"
        "    print(json.dumps({'status': 'ok'}), flush=True)\n"
    )
    backend = CommandBackend(Command((sys.executable, str(script), str(log))), timeout=60)
    assert judge(square_of_abs(), backend, KEY).status == "passed"
    requests = list(map(json.loads, log.read_text().splitlines()))
    assert [request["run"] for request in requests] == [0, 1, 2]
    [graph] = {request["graph"] for request in requests}
    assert not Path(graph).exists()
