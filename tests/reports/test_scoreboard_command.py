from pathlib import Path

TRUNCATING = """
def run(graph, inputs, outputs):
    x, y = inputs.values()
    return {name: (x / y).astype(x.dtype) for name in outputs}
"""


def test_a_suites_replay_says_what_its_failures_share(persistor):
    cases = ("FloorDiv/*int32_values", "FloorDiv/int32_all_signs")
    assert persistor("suite", *cases, "-o", "suite", "-j", "1").status == 0
    Path("truncating.py").write_text(TRUNCATING)
    runtimes = ("--runtime", "tensorflow,truncating.py:run")
    replayed = persistor("replay", "suite", *runtimes, "-j", "1", "--html", "page.html")
    assert replayed.status == 1
    assert "2 of 3  every int32 case\n" in replayed.out
    assert "every int32 case<" in Path("page.html").read_text(encoding="utf-8")
