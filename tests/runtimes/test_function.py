"""A user's importer in Python, and the casts that every adapter shares."""

import sys

import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.runtimes import Reply, StartError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.function import as_backend
from persistor.runtimes.interface import run_once
from persistor.runtimes.registry import find_runtime, load_runtime
from tests.planted import write_fixture
from tests.runtimes.graphs import subgraph_of
from tests.workspace import write

NARROW = """
    import json, sys
    import numpy as np
    from persistor.runtimes import Reply

    def square(x):
        return np.square(x.astype(np.int32)).astype(np.int64)

    def run(graph, inputs, outputs):
        return Reply({outputs[0]: square(inputs["x"])}, narrowed={"int64": "int32"})

    if __name__ == "__main__":
        for request in map(json.loads, sys.stdin):
            np.save(request["outputs"][0]["file"], square(np.load(request["inputs"]["x"])))
            print(json.dumps({"status": "ok", "narrowed": {"int64": "int32"}}), flush=True)
"""


def test_the_same_code_gets_the_same_verdict_as_a_function_and_as_a_command(persistor, tmp_path):
    write("narrow.py", NARROW)
    write_fixture(tmp_path / "golden/small", tf.square, x=np.int64([3]))
    write_fixture(tmp_path / "golden/large", tf.square, x=np.int64([70_000]))
    for runtime in ("narrow.py:run", f"cmd:{sys.executable} narrow.py"):
        outcome = persistor("replay", "golden", "--runtime", runtime, "-j", 1)
        assert outcome.statuses == {"small": "passed", "large": "unsupported"}
        assert outcome["small"]["adaptations"] == ["the runtime computes int64 in int32"]


def test_a_reply_carries_notes_and_says_folded():
    importer = as_backend(lambda *_: Reply({"y:0": np.int8(1)}, notes="cached", folded=True))
    answer = run_once(importer, subgraph_of(tf.abs, np.array(1, np.int8)))
    assert (answer.arrays, answer.notes) == ({"y": 1}, (NoteKind.FROM_IMPORTER.of("cached"),))
    assert answer.is_folded


@pytest.mark.parametrize(
    ("declared", "fitting", "unfit"),
    [
        ("uint8", np.int32([255]), np.int32([290])),
        ("uint64", np.int32([1]), np.int32([-1])),
        ("int64", np.float32([3]), np.float32([3.5])),
        ("int32", np.float32([0]), np.float32([np.nan])),
        ("bool", np.int32([1]), np.int32([2])),
        ("float16", np.float32([np.inf]), np.float32([70_000])),
    ],
)
def test_a_narrowed_output_is_cast_back_only_if_it_fits(declared, fitting, unfit):
    subgraph = subgraph_of(tf.identity, np.zeros(1, declared))

    def answer(y):
        narrowed = {declared: y.dtype.name}
        return run_once(as_backend(lambda *_: Reply({"y": y}, narrowed=narrowed)), subgraph)

    np.testing.assert_array_equal(
        answer(fitting).arrays["y"], fitting.astype(declared), strict=True
    )
    np.testing.assert_array_equal(answer(unfit).arrays["y"], unfit, strict=True)
    notes = (
        NoteKind.COMPUTED_IN.of(declared, unfit.dtype.name),
        NoteKind.OUTPUT_DOES_NOT_FIT.of("y", declared),
    )
    assert answer(unfit).notes == notes


@pytest.mark.parametrize(
    ("source", "is_start"),
    [
        ("import absent_package\nrun = print", True),
        ("run = print\nraise SystemExit(3)", True),
        ("class run:\n def __init__(self): raise OSError('no licence')", True),
        ("def run(*_):\n import absent_package", True),
        ("def run(*_):\n raise KeyError('Abs')", False),
    ],
)
def test_an_importer_that_cannot_start_has_its_own_error(tmp_path, source, is_start):
    (tmp_path / "mine.py").write_text(source)
    spec = find_runtime(f"{tmp_path}/mine.py:run")
    with pytest.raises(ModelError, match=r"mine\.py:\d") as raised:
        run_once(load_runtime(spec), subgraph_of(tf.abs, np.float32([1])))
    assert isinstance(raised.value, StartError) == is_start
