import pickle
import time

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.causes import FailureKind
from persistor.divergence.reduction import reduce_fixture
from persistor.divergence.trials import Example, Trials
from persistor.divergence.verdict import Replay
from persistor.results import ResultKey
from persistor.runtimes.function import as_backend
from tests import faulty_importer
from tests.faulty_importer import planted, producer, scale, sound
from tests.planted import make_fixture, seeded


def reduced(importer, fixture, **options):
    replay = Replay.of(fixture, as_backend(importer))
    return reduce_fixture(replay, ResultKey("case", "importer"), **options)


def ops(reduction):
    return [node.op for node in reduction.example.ops]


def doubling(op, when=lambda node, graph: True):
    """An importer that doubles the first input of `op`."""
    return planted(lambda n, graph: n.op == op and when(n, graph) and scale(n, graph, 2.0))


def is_after_transpose(node, graph):
    while node.input and node.op != "Transpose":
        node = producer(node, graph)
    return node.op == "Transpose"


def transposed_and_tiled(x):
    y = tf.sigmoid(tf.abs(tf.tanh(tf.nn.elu(tf.transpose(x, [2, 0, 1])))))
    return tf.tile(y, [1, 2, 1]), tf.cos(x)


def test_bystanders_and_other_outputs_are_spliced_out():
    fixture = make_fixture(transposed_and_tiled, x=seeded(6, 7, 8))
    small = reduced(doubling("Tile", is_after_transpose), fixture)
    assert (ops(small), small.is_right_alone) == (["Transpose", "Tile"], True)
    assert list(small.example.graph.nodes) == ["x", "perm", "transpose", "multiples", "tile"]
    assert small.fixture.inputs["x"].ravel().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("op", "build", "shape"),
    [
        ("Conv2D", lambda x: tf.nn.conv2d(x, seeded(5, 5, 12, 20), 2, "VALID"), (2, 19, 19, 12)),
        ("MatMul", lambda x: x @ seeded(40, 30), (20, 40)),
        ("Reshape", lambda x: tf.reshape(x, [10, 84]), (10, 12, 7)),
        ("GatherV2", lambda x: tf.gather(x, [31, 2, 17, 38, 5, 9]), (40, 9)),
        ("Slice", lambda x: tf.slice(x, [0, 3], [30, 20]), (30, 25)),
        ("ConcatV2", lambda x: tf.concat([x, seeded(9, 7), seeded(9, 11)], 1), (9, 13)),
    ],
)
def test_constants_shrink_with_the_input(op, build, shape):
    small = reduced(doubling(op), make_fixture(build, x=seeded(*shape)))
    nodes = [node for node in small.example.graph if node.op == "Const"]
    arrays = [tf.make_ndarray(node.attr["value"].tensor) for node in nodes]
    assert ops(small) == [op]
    assert max(values.size for values in (*arrays, *small.fixture.inputs.values())) <= 6


def test_masks_of_a_slice_keep_their_axes():
    fixture = make_fixture(lambda x: x[:, :, 0, 1:], x=seeded(1, 1, 3, 4))
    assert reduced(doubling("StridedSlice"), fixture).fixture.inputs["x"].ndim == 4


def test_size_that_the_bug_needs_is_kept():
    def wrong_tail(graph, inputs, outputs):
        arrays = sound(graph, inputs, outputs)
        return {name: np.where(np.arange(v.shape[-1]) < 16, v, 0) for name, v in arrays.items()}

    small = reduced(wrong_tail, make_fixture(tf.sin, x=seeded(9, 50)))
    assert small.fixture.inputs["x"].shape == (1, 17)


def test_value_that_the_bug_needs_is_kept():
    def clipping(graph, inputs, outputs):
        return sound(graph, {name: np.maximum(v, -999) for name, v in inputs.items()}, outputs)

    x = seeded(20, 30)
    x[13, 21] = -1234.5678
    [values] = reduced(clipping, make_fixture(tf.negative, x=x)).fixture.inputs.values()
    assert values.size <= 4 and values.min() == np.float32(-1234.6)


def test_wrong_value_does_not_become_a_refusal():
    def picky(graph, inputs, outputs):
        if any(values.size < 12 for values in inputs.values()):
            raise NotImplementedError("Sin")
        return doubling("Sin")(graph, inputs, outputs)

    small = reduced(picky, make_fixture(tf.sin, x=seeded(40)))
    assert (small.failure, small.fixture.inputs["x"].size) == (None, 12)


def test_reduction_does_not_wander_to_nan():
    def wrong(graph, inputs, outputs):
        return {name: np.nan_to_num(v) + 1 for name, v in sound(graph, inputs, outputs).items()}

    small = reduced(wrong, make_fixture(tf.asin, x=seeded(4)))
    assert np.isfinite(small.fixture.predictions["asin"]).all()


def test_only_the_runs_that_the_failure_needs_are_kept():
    def caches_smaller_batch(graph, inputs, outputs, run):
        sizes[run:] = [len(values) for values in inputs.values()][:1]
        is_stale = sizes[-1] > min(sizes)
        return (doubling("Sin") if is_stale else sound)(graph, inputs, outputs)

    sizes, later = [], [{"x": seeded(size, 3)} for size in (9, 5, 4, 8, 2)]
    fixture = make_fixture(lambda x: tf.sin(x + 1), any_batch=True, later=later, x=seeded(9, 3))
    small = reduced(caches_smaller_batch, fixture)
    first, second = (len(run.inputs["x"]) for run in small.fixture.runs)
    assert first < second <= 4 and ops(small) == ["Sin"]
    assert len(reduced(doubling("Sin"), fixture).fixture.runs) == 1


def test_op_that_any_other_could_replace_becomes_abs():
    importer = doubling("Sin", lambda node, graph: producer(node, graph).op != "Placeholder")
    builds = (lambda x: tf.sin(tf.exp(x)), lambda x: -tf.sin(x @ seeded(3, 5)))
    fixtures = [make_fixture(build, x=seeded(2, 3)) for build in builds]
    for fixture in fixtures:
        assert ops(reduced(importer, fixture, ops_only=True)) == ["Abs", "Sin"]
    both = planted(lambda node, graph: node.op in ("Sin", "Abs") and scale(node, graph, 2.0))
    assert ops(reduced(both, fixtures[0], ops_only=True)) == ["Sin"]


def test_exception_can_give_way_to_the_wrong_shape_that_causes_it():
    def as_identity(node, _):
        if node.op == "Squeeze":
            node.op = "Identity"
            del node.attr["squeeze_dims"]

    fixture = make_fixture(lambda x: tf.transpose(tf.squeeze(x)), x=seeded(2, 1, 3))
    assert reduced(planted(as_identity), fixture).failure.kind is FailureKind.EXCEPTION
    small = reduced(planted(as_identity), fixture, prefers_shape=True)
    assert (ops(small), small.failure) == (["Squeeze"], None)


def test_after_the_deadline_a_failing_runtime_is_not_run_again():
    graphs = []

    def importer(graph, inputs, outputs):
        graphs.append(graph)
        raise RuntimeError("this could have been a hang")

    reduced(importer, make_fixture(transposed_and_tiled, x=seeded(3, 4, 5)), deadline=0)
    assert len(graphs) == 1


def test_after_the_deadline_the_example_stays_as_it_is():
    fixture = make_fixture(transposed_and_tiled, x=seeded(6, 7, 8))
    assert len(ops(reduced(doubling("Tile"), fixture, deadline=0))) == 7


@pytest.mark.parametrize(
    ("seconds", "kind"), [(None, FailureKind.CRASH), (1000.0, FailureKind.HANG), (-1000.0, None)]
)
def test_journal_tells_a_crash_from_a_hang_and_from_an_unlucky_timeout(tmp_path, seconds, kind):
    def stopped(*_):
        raise KeyboardInterrupt

    replay = Replay.of(make_fixture(tf.sin, x=seeded(2)), as_backend(faulty_importer.sound))
    example, tolerances = Example.of(replay.subgraph), replay.search_tolerances([])
    with pytest.raises(KeyboardInterrupt):
        Trials(as_backend(stopped), tolerances, tmp_path / "journal").run(example)
    if seconds:
        with (tmp_path / "journal").open("ab") as file:
            pickle.dump(time.time() + seconds, file)
    failure = Trials(replay.backend, tolerances, tmp_path / "journal").run(example).failure
    assert (failure and failure.kind) == kind
