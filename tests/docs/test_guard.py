"""The examples of docs/guides/guard-a-model.md and docs/reference/comparisons.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from persistor.manifest.loading import parse_specs
from tests.doc_blocks import blocks, save_if_a_file
from tests.docs.test_guides import pattern, run, steps


def test_a_moved_golden_is_reviewed_as_written(persistor, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.org")
    for language, text in blocks("guides/guard-a-model.md"):
        for command, lines, expected in steps(text) if not save_if_a_file(text) else ():
            status, output = run(command, persistor)
            assert (language, status) == ("console", expected), f"{command}\n{output}"
            for line in lines:
                assert re.search(f"^{pattern(line)}$", output, re.MULTILINE), f"{line}\n{output}"
    assert "| `scorer/loud` | `score` | moved | 2 | 1.5 | 0.25 |" in Path("summary.md").read_text()

    subprocess.run(["git", "commit", "-qam", "Raise the ceiling"], check=True)
    review = yaml.safe_load(Path(".github/workflows/review.yml").read_text())
    [show] = [s["run"] for s in review["jobs"]["review"]["steps"] if "diff" in s.get("run", "")]
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md")
    subprocess.run(["bash", "-ec", f"{sys.executable} -m {show}"], check=True)
    assert Path("job.md").read_text() == Path("summary.md").read_text()

    Path("golden/scorer/loud/fixture.json").write_text("<<<<<<< HEAD")
    assert subprocess.run(["bash", "-ec", f"{sys.executable} -m {show}"]).returncode == 1


def test_the_comparisons_examples_hold():
    (_, outputs), (_, example) = blocks("reference/comparisons.md")
    entry = {"name": "m", "model": "m.pb", **yaml.safe_load(outputs)}
    [spec] = parse_specs(yaml.safe_dump({"models": [entry]}), Path("models.yaml"))
    assert spec.tolerances({})("boxes").companions == ("scores", "classes")
    exec(example, {})
