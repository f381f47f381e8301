import hashlib
import math
from collections import Counter

import numpy as np
import pytest

from persistor.errors import UsageError
from persistor.suite.random_graphs import OPS, evaluation, random_graph
from persistor.suite.random_graphs.suspects import GraphTraits
from scripts.tensorflow_bugs import run as on_tensorflow

SOURCES = ("Const", "Placeholder")


@pytest.fixture(scope="module")
def graphs():
    return [random_graph(0, number) for number in range(400)]


def ops_of(graph):
    return [node for node in graph.wiring.nodes if node.op not in SOURCES]


def digest(graphs):
    found = hashlib.sha256()
    for graph in graphs:
        nodes = [(n.name, n.op, n.inputs, sorted(n.attributes.items())) for n in ops_of(graph)]
        bounds = [(name, t.rtol, t.atol) for name, t in graph.tolerances.items()]
        found.update(repr((nodes, bounds)).encode() + b"".join(a.tobytes() for a in graph.arrays()))
    return found.hexdigest()[:16]


def assert_tensorflow_agrees(graph):
    fixture = graph.fixture()
    answers = on_tensorflow(fixture.graph, graph.runs, fixture.predictions, grappler=False)
    for expected, actual in zip(fixture.runs, answers, strict=True):
        for name, values in expected.predictions.items():
            bounds = fixture.tolerances[name]
            assert np.isfinite(values).all() and (values.size == 1 or np.ptp(values * 1.0) > 0)
            np.testing.assert_allclose(actual[name], values, bounds.rtol, bounds.atol, strict=True)


def test_graphs_have_2_to_30_ops_of_over_100_types(graphs):
    counts = [len(ops_of(graph)) for graph in graphs]
    assert 2 <= min(counts) < 5 and max(counts) == 30
    assert len({node.op for graph in graphs for node in ops_of(graph)}) > 100


def test_tensorflow_gives_the_values_that_numpy_computed(graphs):
    for graph in graphs[:60]:
        assert_tensorflow_agrees(graph)


@pytest.mark.parametrize("dtypes", [["float16"], ["float64", "int64", "bool"], ["int32"], ["bool"]])
def test_outputs_have_only_the_chosen_dtypes(dtypes):
    for graph in (random_graph(1, number, dtypes=dtypes) for number in range(8)):
        assert {values.dtype.name for values in graph.fixture().predictions.values()} <= {*dtypes}
        assert_tensorflow_agrees(graph)


def test_seed_gives_the_same_graphs_on_every_machine(graphs):
    # The op suite stores some of these graphs, so a released seed must never change.
    assert digest(graphs) == "a19bd2070ddf090f"


def test_last_bits_of_the_values_decide_nothing(graphs, monkeypatch):
    compute, noise = evaluation.Call.compute, np.random.default_rng(0)

    def inexact(call, run, changed):
        def nudged(values):
            return np.asarray(values + noise.uniform(-4e-16, 4e-16, values.shape) * (1 + values))

        is_exact = not evaluation._known(call.op).accuracy.units
        return [
            v if is_exact or v.dtype.kind != "f" else nudged(v) for v in compute(call, run, changed)
        ]

    monkeypatch.setattr(evaluation.Call, "compute", inexact)
    assert digest(random_graph(0, number) for number in range(150)) == digest(graphs[:150])


def test_graphs_contain_what_converters_rewrite(graphs):
    seen = Counter()
    for graph in graphs:
        made = {node.name: node for node in graph.wiring.nodes}
        readers = Counter(wire.name for node in ops_of(graph) for wire in node.inputs)
        for node in ops_of(graph):
            before = [made[wire.node] for wire in node.inputs]
            seen.update((other.op, position, node.op) for position, other in enumerate(before))
            seen["one tensor twice"] += node.op == "Sub" and len(set(node.inputs)) == 1
            seen["shared weight"] += node.op == "Conv2D" and readers[node.inputs[1].name] > 1
            seen["real layer"] += node.op == "Conv2D" and any(
                source.values and math.prod(source.values.shape) > 2000 for source in before
            )
            seen["explicit padding"] += node.attributes.get("padding") == "EXPLICIT"
        seen["inner output"] += any(name in readers for name in graph.tolerances)
        shapes = {tuple(values.shape for values in run.values()) for run in graph.runs}
        seen[len(graph.runs), "runs", len(shapes), "shapes"] += 1
    wanted = [
        *(("Transpose", 0, op) for op in ("ConcatV2", "Pad", "Mean", "Slice", "Tile")),
        *(("Transpose", 1, "Sub"), ("Const", 0, "Sub"), ("Conv2D", 0, "Mul")),
        *(("Pad", 0, "AvgPool"), ("Reshape", 0, "MatMul"), ("Pack", 1, "Reshape")),
        *(("Conv2D", 1, "ConcatV2"), ("Identity", 1, "Conv2D"), "real layer", "explicit padding"),
        *("shared weight", "inner output", (2, "runs", 1, "shapes"), (2, "runs", 2, "shapes")),
    ]
    assert [pattern for pattern in wanted if seen[pattern] < 3] == []


def test_each_op_makes_a_graph_by_itself_unless_it_only_describes_a_tensor():
    for op in OPS - {"Fill", "OneHot", "OnesLike", "Range", "Shape", "ZerosLike"}:
        assert {node.op for node in ops_of(random_graph(0, 0, [op]))} == {op}


def test_ops_that_make_no_graph_are_refused():
    with pytest.raises(UsageError, match="no graph of two ops can be made from Conv2D in bool"):
        random_graph(0, 0, ["Conv2D"], ["bool"])


def test_graph_without_some_ops_is_fed_their_values(graphs):
    for graph in graphs[:20]:
        removed = [node.name for node in ops_of(graph) if node.op in ("Transpose", "Mul")]
        rest = graph.without(removed)
        assert not {node.op for node in ops_of(rest)} & {"Transpose", "Mul"}
        assert_tensorflow_agrees(rest)


def test_facts_of_an_op_find_that_op_and_those_before_it():
    facts = GraphTraits(random_graph(0, 0, ["Transpose", "Tile"]).fixture())
    suspect = facts.of_last_op()
    assert 0 < len(facts.matches(suspect)) < len(facts.nodes_of(suspect))
    assert not GraphTraits(random_graph(0, 0, ["Abs", "Sin"]).fixture()).matches(suspect)
