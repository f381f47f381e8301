from pathlib import Path

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from persistor import TensorFlowPersistor
from persistor.reports.markdown import markdown_report
from persistor.results import Agreement, Change, Raised, Result, Status, TensorResult

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = st.lists(
    st.sampled_from([*"`|\\\n\r *_[]()<>#@&x\x1b\u202e\ud800", "```", "</details>", "![a](b)"])
).map(lambda parts: "x" + "".join(parts))


def outline(text):
    """What the page is made of, without the content of its code."""
    failed = TensorResult(text, passed=False)
    result = Result(
        text,
        Status.FAILED,
        causes=(Raised(text),),
        warnings=(Raised(text),),
        tensors=(failed,),
        target=text,
    )
    blocks = PARSER.parse(markdown_report([result]).decode())
    tokens = [token for block in blocks for token in block.children or [block]]
    return [(t.type, "" if t.type in ("code_inline", "fence") else t.content) for t in tokens]


@given(MARKUP)
@example("x\\| `a` |\n```\n<script>")
def test_users_text_never_changes_the_page(text):
    assert outline(text) == outline("plain")


def test_shows_cases_targets_runtimes_figures_and_changes():
    agreement = Agreement("top-1", "samples", 16, 20, 0.8)
    figure = TensorResult("p", passed=True, agreement=agreement)
    moved = TensorResult("y", False, 0.5, 0.125, 3, change=Change.MOVED)
    results = [
        Result("net", Status.PASSED, tensors=(figure,), target="int8"),
        Result("net/cat", Status.UPDATED, tensors=(moved,)),
        Result("conv", Status.ERROR, causes=(Raised("it crashed."),), runtime="litert"),
    ]
    text = markdown_report(results, "check").decode()
    assert text.startswith("### persistor check: 1 updated, 1 passed, 1 error\n\n**1 of 3 did not")
    assert "| `net` target `int8` | `p` | passed: top-1 agrees on 16 of 20 samples |" in text
    assert "| `net/cat` | `y` | moved | 3 | 0.5 | 0.125 |" in text
    assert "| **error** | `conv` | runtime `litert` |\n| updated |" in text
    assert "it crashed." in text


def test_any_run_fits_a_comment_and_keeps_its_failure_and_counts():
    tensors = (TensorResult("é" * 500, passed=False),) * 30
    message = "\n".join(["é" * 900] * 40)
    many = [
        Result(
            f"{n}" * 99, Status.UPDATED, causes=(Raised(message),), tensors=tensors, target=str(n)
        )
        for n in range(500)
    ]
    data = markdown_report([*many, Result("last", Status.FAILED, causes=(Raised("the reason."),))])
    assert len(data) < 65_536
    for words in ("500 updated, 1 failed", "`last`", "the reason.", "more rows are left out"):
        assert words in data.decode()


def test_run_that_exits_1_never_looks_green():
    warned = [Result("m", Status.PASSED, warnings=(Raised("weak"),))]
    assert b"did not pass" not in markdown_report(warned)
    assert b"1 of 1 did not pass" in markdown_report(warned, strict=True)
    assert b"No fixture was looked at" in markdown_report([Result("m", Status.SKIPPED)])


def test_job_summary_is_added_to_and_an_earlier_report_replaced(persistor, monkeypatch):
    TensorFlowPersistor("m", "golden").save_predictions({"y": np.arange(3.0)})
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("summary").absolute()))
    Path("summary").write_text("Before")
    for file in ("summary", "other.md", "other.md"):
        assert persistor("diff", "golden", "golden", "--markdown", file).status == 0
    assert Path("summary").read_text() == "Before\n" + Path("other.md").read_text()
    piped = persistor("diff", "golden", "golden", "--markdown", "-")
    assert piped.out == Path("other.md").read_text()
    assert persistor("diff", "golden", "golden", "--markdown", "-", "--json", "-").status == 2
    assert persistor("diff", "golden", "golden", "--markdown", "golden").status == 2
