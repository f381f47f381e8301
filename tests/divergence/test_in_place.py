"""Suspects that are tested in place, every op at fault, and the op behind an exception."""

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from persistor.reports.sentences import sentence
from persistor.reports.wording import message
from persistor.runtimes import UnsupportedError
from tests.faulty_importer import picky, planted, producer, scale, sound
from tests.planted import importer, seeded, write_fixture


def chain(*ops):
    def build(x):
        for number, op in enumerate(ops):
            x = getattr(tf.math, op)(x, name=f"{op}{number}")
        return x

    return build


@pytest.fixture
def replayed(tmp_path):
    def run(build, runtime, **options):
        folder = write_fixture(tmp_path / "case", build, x=seeded(8))
        return replay_here("case", folder, runtime, **options)

    return run


def named(result):
    return result.first_faulty_op.node, result.first_faulty_op.confirmed


def listed(result):
    return [(d.node, d.status.value, d.confirmed) for d in result.faulty_ops]


@planted
def by_neighbours(node, graph):
    """Atan is wrong only straight after an input, Sin always, and Tanh after Atan or Sinh."""
    before = producer(node, graph).op if node.input else None
    pairs = [("Placeholder", "Atan"), ("Atan", "Tanh"), ("Sinh", "Tanh")]
    if (before, node.op) in pairs or node.op == "Sin":
        scale(node, graph, 1.5)


@pytest.mark.parametrize("culprit", ["sin", "tanh"])
def test_op_that_fails_only_alone_is_cleared(replayed, culprit):
    result = replayed(chain("cos", "atan", culprit, "cos"), by_neighbours, all_ops=True)
    assert named(result) == (f"{culprit}2", True)
    assert listed(result) == [(f"{culprit}2", "failed", True)]


def test_op_that_fails_only_alone_is_not_listed_after_a_wrong_one(replayed):
    result = replayed(chain("sin", "atan", "cos"), by_neighbours, all_ops=True)
    assert listed(result) == [("sin0", "failed", True)]


def test_wrong_op_that_does_not_reach_the_result_is_not_blamed_but_listed(replayed):
    def build(x):
        return tf.sin(x + tf.minimum(tf.sin(x, name="masked"), -2.0), name="guilty")

    result = replayed(build, picky, all_ops=True)
    assert named(result) == ("guilty", True)
    assert [d.node for d in result.faulty_ops] == ["masked", "guilty"]


def test_first_of_several_wrong_ops_names_the_later_ones(replayed):
    result = replayed(chain("sin", "cos", "sin", "cos"), picky)
    assert named(result) == ("sin0", True)
    assert "later ops fail too, and must also be fixed: 'sin2' (Sin)" in sentence(result.root_cause)


def test_op_is_only_a_suspect_if_substituting_it_does_not_help(replayed):
    result = replayed(chain("sin", "cos", "sinh", "tanh"), by_neighbours)
    assert named(result) == ("sin0", False)
    assert "Suspected first divergence: 'sin0'" in message(result)
    assert "still fails when TensorFlow's values replace this op's output" in sentence(
        result.root_cause
    )


def test_all_ops_finds_a_fault_of_neighbours_behind_another(replayed):
    result = replayed(chain("sin", "cos", "atan", "tanh"), by_neighbours, all_ops=True)
    assert listed(result) == [("sin0", "failed", True), ("tanh3", "failed", True)]


def test_all_ops_lists_the_ops_of_a_loop_and_of_a_branch_not_taken(replayed):
    def build(x):
        step = lambda n, x: (n + 1, tf.sin(tf.sin(x, name="one") * 2, name="two"))  # noqa: E731
        x = tf.while_loop(lambda n, _: n < 3, step, [0, x])[1]
        return tf.cond(x[0] < 9, lambda: x + 1, lambda: tf.math.erf(x))

    result = replayed(build, picky, all_ops=True)
    assert [(d.op, d.status) for d in result.faulty_ops] == [
        ("Sin", "failed"), ("Sin", "failed"), ("Erf", "unsupported"),
    ]  # fmt: skip


def test_all_ops_goes_past_every_kind_of_fault_into_every_report(persistor, tmp_path):
    build = chain("sin", "erf", "cos", "exp", "tan", "sin", "sin", "cos")
    write_fixture(tmp_path / "suite/all", build, x=seeded(8))
    write_fixture(tmp_path / "suite/fine", tf.cos, x=seeded(8))
    write_fixture(tmp_path / "suite/crash", chain("cos", "tan", "cos"), x=seeded(8))
    runtime, reports = importer("picky"), ["--junit", "junit.xml", "--html", "page.html"]
    run = persistor("replay", "suite", "-j1", "--runtime", runtime, "--all-ops", *reports)
    assert run.statuses == {"all": "unsupported", "crash": "error", "fine": "passed"}
    assert [(d["node"], d["status"]) for d in run["all"]["divergences"]] == [
        ("sin0", "failed"), ("erf1", "unsupported"), ("exp3", "error"), ("tan4", "error"),
        ("sin5", "failed"), ("sin6", "failed"),
    ]  # fmt: skip
    assert all(d["confirmed"] for d in run["all"]["divergences"])
    assert run["crash"]["divergences"] == [run["crash"]["first_divergence"]]
    assert (run["crash"]["first_divergence"]["op"], run["fine"]["divergences"]) == ("Tan", [])
    for text in (run.out, *((tmp_path / file).read_text() for file in reports[1::2])):
        assert "exp3" in text and "exponent" in text and "sin6" in text


def test_exception_names_its_op(replayed):
    result = replayed(chain("cos", "sin", "exp", "cos", "exp"), picky)
    assert (result.status, *named(result)) == ("error", "exp2", True)


def test_exception_in_a_graph_of_one_op_takes_no_search(replayed):
    calls = []
    result = replayed(chain("exp"), lambda *given: calls.append(given) or picky(*given))
    assert named(result) == ("exp0", True)
    assert sum(node.op == "Exp" for graph, *_ in calls for node in graph.node) == 2


def test_exception_in_an_assertion_gets_a_suspect(replayed):
    def build(x):
        is_small = tf.reduce_all(tf.exp(x, name="guard") < 9)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_small, data=[x])]):
            return tf.cos(tf.cos(x))

    result = replayed(build, picky)
    assert (result.status, *named(result)) == ("error", "guard", False)


def test_unsupported_without_an_op_gets_one(replayed):
    @planted
    def terse(node, graph):
        if node.op == "Erf":
            raise UnsupportedError

    result = replayed(chain("cos", "erf", "cos"), terse)
    assert (result.status, *named(result)) == ("unsupported", "erf1", True)


@pytest.mark.parametrize("error", [ValueError("no licence"), ModuleNotFoundError("acme")])
def test_importer_that_raises_on_anything_blames_no_op(replayed, error):
    def broken(graph, inputs, outputs):
        raise error

    result = replayed(chain("cos", "erf"), broken)
    assert (result.status, result.first_faulty_op) == ("error", None)


def open_batch(folder):
    def build(x):
        return tf.cos(tf.reshape(tf.sin(x), [tf.shape(x)[0], -1], name="flat"))

    return write_fixture(folder, build, x=seeded(2, 3, 2), any_batch=True)


def test_dynamic_leaves_unknown_dimensions_unknown(tmp_path):
    seen = []

    def watching(graph, inputs, outputs):
        [x] = [node for node in graph.node if node.op == "Placeholder"]
        seen.append([dim.size for dim in x.attr["shape"].shape.dim])
        return sound(graph, inputs, outputs)

    folder = open_batch(tmp_path / "case")
    for dynamic in (False, True):
        assert replay_here("case", folder, watching, dynamic=dynamic).status == "passed"
    assert seen == [[2, 3, 2], [-1, 3, 2]]


def test_fault_with_unknown_dimensions_is_named_and_reduced(persistor, tmp_path):
    folder, runtime = open_batch(tmp_path / "case"), importer("reshapes_known_sizes")
    assert persistor("replay", folder, "--runtime", runtime).status == 0
    run = persistor("reduce", folder, "--runtime", runtime, "--dynamic", "-o", "small")
    assert "First divergence: 'flat'" in run.out and "replay it with --dynamic" in run.out
    result = persistor("replay", "small", "--runtime", runtime, "--dynamic").results[0]
    assert (result["status"], result["first_divergence"]["op"]) == ("error", "Reshape")


def test_input_that_is_refused_by_itself_is_named(tmp_path):
    def static_only(graph, inputs, outputs):
        for node in graph.node:
            if node.op == "Placeholder":
                np.empty([dim.size for dim in node.attr["shape"].shape.dim])
        return sound(graph, inputs, outputs)

    result = replay_here("case", open_batch(tmp_path / "case"), static_only, dynamic=True)
    assert (result.status, *named(result)) == ("error", "x", True)
