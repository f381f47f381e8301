"""Faults that are not the op's, and those that a rule about another op must not hide."""

import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from tests.faulty_importer import planted, scale, sound
from tests.planted import seeded, write_fixture

BROKEN = "cmd:sh -c 'echo no such module >&2; exit 1'"


@planted
def two_wrong(node, graph):
    if node.op in ("Sin", "Cos"):
        scale(node, graph, 1.5)


def sin_cos(x):
    return tf.cos(tf.sin(x))


def test_command_that_cannot_start_is_not_blamed_on_ops_or_excused(persistor, tmp_path):
    write_fixture(tmp_path / "suite/one", tf.sin, x=seeded(3))
    write_fixture(tmp_path / "suite/two", sin_cos, x=seeded(3))
    (tmp_path / "known.txt").write_text("op=Sin\n")
    words = ("--runtime", BROKEN)
    run = persistor("replay", "suite", *words, "-j1", "--all-ops", "--expect", "known.txt")
    assert run.status == 1
    for result in run.results:
        assert result["status"] == "error" and not result.get("expected_failure")
        assert not result.get("first_divergence") and not result.get("divergences")
    run = persistor("reduce", "suite/two", *words, "-o", "bug")
    assert run.status == 1 and "nothing to reduce" in run.out
    assert not (tmp_path / "bug").exists()


@pytest.mark.parametrize("build", [tf.sin, sin_cos])
def test_refused_input_is_not_blamed_on_the_ops_that_read_it(tmp_path, build):
    def no_doubles(graph, inputs, outputs):
        if any(values.dtype == "float64" for values in inputs.values()):
            raise TypeError("no doubles")
        return sound(graph, inputs, outputs)

    folder = write_fixture(tmp_path / "case", build, x=seeded(3).astype("float64"))
    result = replay_here("case", folder, no_doubles, all_ops=True)
    assert [divergence.op for divergence in result.faulty_ops] == ["Placeholder"]


def test_only_op_is_a_suspect_where_the_fault_does_not_come_again(tmp_path):
    faults = [OSError("busy")]

    def flaky(graph, inputs, outputs):
        if faults:
            raise faults.pop()
        return sound(graph, inputs, outputs)

    result = replay_here("case", write_fixture(tmp_path / "case", tf.sin, x=seeded(3)), flaky)
    assert result.status == "error" and result.first_faulty_op.confirmed is False


def test_importer_that_also_lacks_identity_still_has_its_op_named(tmp_path):
    def knows_no_op(graph, inputs, outputs):
        if any(node.op != "Placeholder" for node in graph.node):
            raise KeyError("unknown op")
        return inputs

    result = replay_here("case", write_fixture(tmp_path / "case", tf.sin, x=seeded(3)), knows_no_op)
    assert (result.first_faulty_op.op, result.first_faulty_op.confirmed) == ("Sin", True)


@pytest.mark.parametrize(("rules", "status"), [("op=Sin\n", 1), ("op=Sin\nop=Cos\n", 0)])
def test_rule_for_the_first_wrong_op_does_not_hide_the_next(persistor, tmp_path, rules, status):
    write_fixture(tmp_path / "case", sin_cos, x=seeded(3))
    (tmp_path / "known.txt").write_text(rules)
    words = ("--runtime", f"{__file__}:two_wrong", "--expect", "known.txt", "-j1")
    run = persistor("replay", "case", *words)
    assert run.status == status
    assert [divergence["op"] for divergence in run.results[0]["divergences"]] == ["Sin", "Cos"]
