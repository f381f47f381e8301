"""Runs the examples of the pages that have no test of their own, and follows every link."""

import re
import shlex
import shutil

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.workspace import ROOT, placeholder, save_graph, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def checkout(persistor):
    for folder in ("scripts", "golden"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "models.yaml", ".")


@pytest.mark.parametrize(
    "page", ["README.md", "docs/reference/python.md", "docs/guides/deeplearning4j-scripts.md"]
)
def test_python_examples_run(checkout, page):
    examples = blocks(page, "python")
    for example in examples:
        exec(example, {})
    assert examples


def test_manifest_examples_generate(checkout, persistor):
    [local] = blocks("docs/reference/manifest.md", "yaml")
    [download] = [text for text in blocks("docs/reference/inputs.md", "yaml") if "url:" in text]
    write("models.yaml", local)
    assert list(persistor("generate", "--golden", "new").statuses.values()) == ["created"] * 6
    write("models.yaml", download)
    assert persistor("generate", "--golden", "new").statuses == {"ssd": "skipped"}


def test_the_runs_example_carries_its_state(checkout, persistor):
    save_graph(
        "cell.pb", lambda: tf.add(placeholder([1, 2]), placeholder([1, 2], name="h"), "h_next")
    )
    np.save("frames.npy", frames := np.float32([[1, 2], [3, 4], [5, 6]]))
    [text] = blocks("docs/reference/runs.md", "yaml")
    write("models.yaml", text)
    assert persistor("generate", "--golden", "new", "--strict").status == 0
    classifier, stream, noise = (
        load_fixture(f"new/{name}").runs for name in ("classifier", "stream", "noise")
    )
    assert [run.predictions["h_next"][0].tolist() for run in stream] == frames.cumsum(0).tolist()
    assert 4 <= len(classifier) <= 16 and len(noise) == 100


def test_command_examples_succeed(checkout, persistor):
    lines = re.findall(
        r"^    persistor (.*)", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )
    assert [persistor(*shlex.split(line)).status for line in lines] == [0, 0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken = []
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text())
    assert {ROOT / page for page in linked} == set(PAGES[1:])
