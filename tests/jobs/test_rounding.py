"""Rounding, an open order and NaN handling, as the commands report them."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from persistor.reports.sentences import sentence
from persistor.reports.wording import message
from tests.faulty_importer import sound
from tests.planted import seeded, write_fixture
from tests.workspace import manifest, placeholder, save_graph, write

RUNTIMES = """
    import numpy as np

    def once(graph, inputs, outputs):
        return {outputs[0]: (1 / (1 + np.exp(-inputs["x"].astype(float)))).astype("float16")}

    def one_off(graph, inputs, outputs):
        values = once(graph, inputs, outputs)[outputs[0]]
        values[np.argmin(values)] *= 1.02
        return {outputs[0]: values}
"""


@pytest.fixture
def sigmoid(persistor):
    write("r.py", RUNTIMES)
    folder = write_fixture(Path("sigmoid"), tf.sigmoid, x=np.float16(seeded(200) * 4))
    (folder / "fixture.json").unlink()  # This gives the fixed tolerance, which float16 exceeds.
    return folder


def test_rounding_fails_without_a_divergence_unless_it_is_allowed(persistor, sigmoid):
    words = ("replay", sigmoid, "--runtime", "r.py:once", "--junit", "r.xml", "--html", "r.html")
    for flags, status, code in (((), "failed", 1), (("--allow-rounding",), "passed", 0)):
        outcome = persistor(*words, *flags)
        result = outcome["sigmoid"]
        assert (result["status"], outcome.status) == (status, code)
        assert result["rounding"] and result["tensors"][0]["rounding"]
        assert "first_divergence" not in result and "(1 rounding)" in outcome.out
        for report in ("r.xml", "r.html"):
            assert "against the graph in float64" in Path(report).read_text()


def test_one_wrong_value_is_not_allowed(persistor, sigmoid):
    result = persistor("replay", sigmoid, "--runtime", "r.py:one_off", "--allow-rounding")[
        "sigmoid"
    ]
    assert (result["status"], result["first_divergence"]["op"]) == ("failed", "Sigmoid")
    assert "rounding" not in result


def test_fault_says_what_was_used_in_place_of_float64(tmp_path):
    def doubled(graph, inputs, outputs):
        return dict.fromkeys(outputs, inputs["x"] * 2)

    folder = write_fixture(tmp_path / "lrn", tf.nn.lrn, x=seeded(1, 2, 2, 4))
    assert "(except for LRN in float32)" in message(replay_here("lrn", folder, doubled))


def test_reduce_says_that_it_is_rounding(persistor, sigmoid):
    words = ("reduce", sigmoid, "--runtime", "r.py:once", "-o", "small")
    assert "apart from rounding, so there is nothing" in persistor(*words, "--allow-rounding").text
    assert "but only by rounding" in persistor(*words).text


def test_check_tells_another_order_of_summation_from_another_model(persistor):
    def save(build):
        save_graph("sum.pb", lambda: tf.identity(build(placeholder((8, 3000))), name="y"))

    save(lambda x: tf.reduce_sum(x, 1))
    manifest("name: sum, model: sum.pb, tolerance: {rtol: 0, atol: 0}")
    assert persistor("generate").status == 0
    save(lambda x: tf.reduce_sum(x[:, ::-1], 1))
    result = persistor("check")["sum"]
    assert result["status"] == "failed" and result["rounding"] and "first_divergence" not in result
    assert persistor("check", "--allow-rounding").status == 0
    save(lambda x: tf.reduce_sum(x[:, 1:], 1))
    result = persistor("check", "--allow-rounding")["sum"]
    assert result["status"] == "failed" and "rounding" not in result


def reversing(*ends):
    def runtime(graph, inputs, outputs):
        ops = {node.name: node.op for node in graph.node}
        return {
            name: v[:, ::-1] if ops[name.split(":")[0]] == "TopKV2" and name.endswith(ends) else v
            for name, v in sound(graph, inputs, outputs).items()
        }

    return runtime


@pytest.mark.parametrize(
    ("is_sorted", "ends", "is_open"),
    [(False, ("V2", ":1"), True), (False, ("V2",), False), (True, ("V2", ":1"), False)],
)
def test_only_an_open_order_that_keeps_the_pairs_is_no_fault(tmp_path, is_sorted, ends, is_open):
    def build(x):
        return list(tf.math.top_k(x, 4, sorted=is_sorted))

    folder = write_fixture(tmp_path / "top", build, x=seeded(3, 9))
    result = replay_here("top", folder, reversing(*ends))
    assert (result.status, result.open_order) == ("failed", is_open)
    assert (result.first_faulty_op is None) == is_open
    assert not is_open or "compare: unordered" in sentence(result.root_cause)
    assert is_open or result.root_cause is None


def test_nan_handling_is_named(persistor):
    folder = write_fixture(Path("max"), lambda x: tf.maximum(x, 0), x=np.float32([np.nan, -1, 2]))
    write(
        "r.py",
        """
        import numpy as np
        def drops(graph, inputs, outputs): return {outputs[0]: np.fmax(inputs["x"], 0)}
        def worse(graph, inputs, outputs): return {outputs[0]: np.fmax(inputs["x"], 1)}
        """,
    )
    results = persistor("replay", folder, "--runtime", "r.py:drops,r.py:worse").results
    named = {r["runtime"]: (r.get("nan_only"), "NaN handling" in r["message"]) for r in results}
    assert named == {"r.py:drops": (True, True), "r.py:worse": (None, False)}
