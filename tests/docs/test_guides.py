"""Follows pages as a new user would: saves their files, and runs their commands."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.doc_blocks import DOCS, blocks, save_if_a_file


def steps(session):
    """Each command, with the lines shown for it and its exit status."""
    found = [part.splitlines() for part in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    for (command, *lines), following in zip(found, [*found[1:], [""]], strict=True):
        if command != "echo $?":
            yield command, lines, int(following[1]) if following[0] == "echo $?" else 0


def pattern(line):
    """`...` stands for anything. Times and the last digits of floats vary with the machine."""
    parts = (re.split(r"\d+\.\d+", part) for part in line.split("..."))
    return ".*".join(r"\d+\.\d+".join(map(re.escape, part)) for part in parts)


def run(command, persistor):
    program, *words = shlex.split(command)
    if program == "persistor":
        outcome = persistor(*words)
        return outcome.status, outcome.text
    # Without bytecode, or an edit within the second would go unseen.
    start = [sys.executable, "-B", "-m", program] if program == "pytest" else [program]
    done = subprocess.run([*start, *words], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("page", "count"),
    [("guides/test-an-importer.md", 8), ("reference/pytest.md", 4), ("reference/suite.md", 4)],
)
def test_the_page_works_as_written(persistor, page, count):
    if "js" in dict(blocks(page)) and not shutil.which("node"):
        pytest.skip("Node.js is not installed")
    shutil.copy(DOCS / "examples/importer.js", ".")
    commands = []
    for language, text in blocks(page):
        if language != "console":
            assert save_if_a_file(text)
            continue
        for command, lines, expected_status in steps(text):
            status, output = run(command, persistor)
            assert status == expected_status, f"{command}\n{output}"
            for line in lines:
                assert re.search(f"^{pattern(line)}$", output, re.MULTILINE), f"{line}\n{output}"
            commands.append(command)
    assert len(commands) == count
