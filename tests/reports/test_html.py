"""The page in a real Chromium, opened as a file."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from persistor.compare import Tolerance, compare_all
from persistor.compare.evidence import add_evidence
from persistor.fixtures.record import Provenance
from persistor.layers.causes import LayerComparison, SymptomKind
from persistor.reports.html import html_report
from persistor.results import (
    Divergence,
    Evidence,
    LayerRow,
    Raised,
    Result,
    Status,
    TensorResult,
    unsupported,
)
from tests.stored_fixtures import store


def names(page):
    return page.locator(".result:not([hidden]) .name").all_text_contents()


def test_a_moved_mask_is_shown_with_its_cause_without_javascript(persistor, show):
    mask = np.zeros((1, 48, 48), np.int32)
    mask[:, :24] = 1
    moved = mask.copy()
    moved[:, 40:, 40:] = 2
    for tree, values, version in (("old", mask, "2.0"), ("new", moved, "2.4")):
        made = Provenance(environment={"libraries": {"numpy": version}})
        store(f"{tree}/same", predictions={"y": [1.0]})
        store(f"{tree}/segment", predictions={"labels": values}, provenance=made)
    assert persistor("diff", "old", "new", "--html", "page.html").status == 1
    page = show(Path("page.html").read_bytes(), java_script_enabled=False)

    assert page.inner_text("h1") == "1 of 2 did not pass"
    assert names(page) == ["segment", "same"]
    assert page.get_by_text("numpy 2.0 is now 2.4").is_visible()
    assert page.inner_text(".histogram").split() == ["0", "2,240", "≤", "10", "64"]
    assert not page.is_visible("#filter")
    expected, actual, difference = (
        np.array(Image.open(io.BytesIO(page.get_by_alt_text(f"labels: {word}").screenshot())))
        for word in ("expected", "actual", "difference")
    )
    assert expected[180, 180, :3].max() == difference[20, 20, :3].max() == 0
    assert min(actual[180, 180, :3].max(), difference[180, 180, :3].max()) > 200


def test_users_text_stays_text(show):
    text = "</details><img src=x onerror=alert(1)>\"'&amp;<script>é\x00\udcff\u202e"
    said = (Raised(text),)
    tensor = TensorResult(text, False, evidence=Evidence(((text, 1),)))
    results = [
        Result(
            text, Status.FAILED, causes=said, warnings=said, repairs=said, root_cause=said[0],
            tensors=(tensor,), runtime=runtime, ops=(text,), searched_all_ops=True,
            faulty_ops=(Divergence(text, text, ((text, text),), causes=said),),
        )
        for runtime in (text, "other")
    ]  # fmt: skip
    page = show(results)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert names(page) == [text[:-3] + "\\x00\\udcff\\u202e"] * 2


def test_a_thousand_results_put_failures_first_and_can_be_filtered(show):
    results = [Result(f"model/{number}", Status.PASSED) for number in range(1000)]
    results[500] = Result("model/500", Status.PASSED, warnings=(Raised("could hardly fail"),))
    results[700] = Result("model/700", Status.ERROR, causes=(Raised("Segmentation fault"),))
    for number in (800, 900):
        results[number] = Result(
            f"model/{number}", Status.FAILED, root_cause=Raised("keras 3 is now 4")
        )
    page = show(results)
    assert names(page)[:5] == ["model/800", "model/900", "model/700", "model/500", "model/0"]
    assert page.locator(".causes td").all_text_contents() == [
        *("2", "keras 3 is now 4", "model/800, model/900")
    ]

    page.fill("input", "FAULT model/")
    assert (names(page), page.inner_text("output")) == (["model/700"], "1 of 1,000 shown")
    page.fill("input", "")
    page.click("button[value=failed]")
    page.click("button[value=warning]")
    assert names(page) == ["model/800", "model/900", "model/500"]
    assert not page.get_by_text("All is well").is_visible()


def test_several_runtimes_give_matrices_that_lead_to_the_results(show):
    ops = ("LRN", "Relu")
    page = show(
        [
            Result("a", Status.PASSED, runtime="one", ops=("Relu",), folded=True),
            Result("a", Status.PASSED, runtime="two", ops=("Relu",)),
            Result(
                "b", Status.UNSUPPORTED, runtime="one", ops=ops, faulty_ops=unsupported(["LRN"])
            ),
            Result("b", Status.PASSED, runtime="two", ops=ops, repairs=(Raised("pins dropped"),)),
        ]
    )
    assert page.locator("#by-fixture td").all_text_contents() == [
        *("b", "unsupported: LRN", "passed", "a", "folded", "passed")
    ]
    assert page.locator("#by-op td").all_text_contents()[:3] == ["LRN", "1 unsupported", "1 passed"]
    page.click("button[value=unsupported]")
    assert page.locator("#by-fixture tbody tr:visible").count() == 1
    page.locator("#by-fixture a").nth(1).click()
    assert page.get_by_text("pins dropped").is_visible()


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(show):
    long = "very_long_name" * 30
    failed = Result(
        long, Status.FAILED, causes=(Raised(long),), tensors=(TensorResult(long, False),)
    )
    page = show([failed], viewport={"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    corners = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        corners.append(Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 2)))
    assert corners[0] > 200 > 50 > corners[1]


@pytest.mark.parametrize(
    ("result", "strict", "headline"),
    [
        (Result("a", Status.PASSED, warnings=(Raised("weak"),)), False, "No failures in 1"),
        (Result("a", Status.PASSED, warnings=(Raised("weak"),)), True, "1 of 1 did not pass"),
        (Result("a", Status.FAILED, expected_failure=True), True, "No failures in 1"),
        (Result("a", Status.SKIPPED), False, "No fixture was looked at"),
    ],
)
def test_the_headline_agrees_with_the_exit_status(result, strict, headline):
    assert f">{headline}</h1>".encode() in html_report([result], strict=strict)


def test_thousands_of_tensors_are_cut_short_and_counted():
    tensors = tuple(TensorResult(f"t{n}", passed=n < 4000) for n in range(5000))
    page = html_report([Result("a", Status.FAILED, tensors=tensors)])
    assert b"t4000" in page
    assert b"25 of 5,000 tensors are shown; 1,000 failed." in page


def test_layers_and_outputs_are_plotted_where_their_values_lie(show):
    def layer(node, added, fault=None):
        return LayerRow(node, "Conv2D", node, node, "CONV_2D", "int8", 0.5, added, 0.01, fault)

    rows = layer("<b>a", 0.01), layer("b", np.inf, SymptomKind.OTHER_WEIGHTS.of()), layer("c", 0)
    golden = {"halved": np.linspace(0, 1, 5000), "same": np.float32([1, np.nan, 3])}
    actual = {**golden, "halved": golden["halved"] / 2}
    tensors = add_evidence(compare_all(golden, actual, lambda _: Tolerance()), golden, actual)
    page = show([LayerComparison(rows).added_to(Result("m", Status.FAILED, tensors=tensors))])

    usual, faulty, exact = (dot.bounding_box()["y"] for dot in page.locator("circle").all())
    assert faulty < usual < exact
    assert page.locator("circle.failed").text_content().startswith("2. b adds infinite")
    assert page.locator(".layers tbody td:nth-child(2)").all_inner_texts() == ["<b>a", "b", "c"]
    halved, same = (
        dots.evaluate("path => path.getBBox().height / path.getBBox().width")
        for dots in page.locator(".dots").all()
    )
    assert (halved, same) == pytest.approx((0.5, 1), abs=0.03)
