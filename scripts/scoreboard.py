"""Replays the whole op suite on runtimes, and prints the scoreboard of docs/measurements.md.

    python -m scripts.scoreboard FOLDER [RUNTIME...] [OPTION OF replay...]

The suite goes to FOLDER/suite, and each runtime's report to FOLDER/RUNTIME.json. The table has a
row for every report in FOLDER, so runtimes can be replayed one at a time.
"""

import itertools
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from persistor.jobs.replay import WHOLE_RUN, read_report
from persistor.reports.scoreboard import OUTCOMES, counted_as, totals_table, verdict
from persistor.reports.tables import Table, markdown_table
from persistor.reports.wording import outcome_of
from persistor.results import Result

_TIMEOUT_SECONDS = 90


def replay(folder: Path, runtimes: Sequence[str], options: Sequence[str]) -> None:
    suite = folder / "suite"
    _persistor("suite", "-o", suite, allowed=(0,))
    for runtime in runtimes:
        report = folder / f"{quote(runtime, safe='')}.json"
        words = ("--runtime", runtime, "--timeout", _TIMEOUT_SECONDS, "--json", report, *options)
        _persistor("replay", suite, *words, allowed=(0, 1))


def _persistor(*words: object, allowed: Sequence[int]) -> None:
    command = [sys.executable, "-m", "persistor", *map(str, words)]
    status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
    if status not in allowed:
        sys.exit(status)


def table(results: Sequence[Result]) -> str:
    by_op: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    cases: dict[str, Counter[str]] = defaultdict(Counter)
    for result in (result for result in results if result.name != WHOLE_RUN):
        op = result.name.partition("/")[0]
        by_op[result.runtime or "tensorflow"][op][outcome_of(result)] += 1
        cases[result.runtime or "tensorflow"][counted_as(result)] += 1
    totals = totals_table("runtime", cases, OUTCOMES)
    verdicts = [Counter(map(verdict, ops.values())) for ops in by_op.values()]
    rows = [
        [*row, f"{ops['passed']:,}", f"{ops['failed']:,}"]
        for row, ops in zip(totals.rows, verdicts, strict=True)
    ]
    headings = [
        "runtime",
        "cases",
        *totals.headings[2:],
        "ops wholly right",
        "ops with a wrong value",
    ]
    return markdown_table(Table(headings, rows), sys.maxsize)


def main(arguments: Sequence[str]) -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    if not names:
        sys.exit(__doc__)
    folder, runtimes = Path(names[0]), names[1:]
    if runtimes:
        replay(folder, runtimes, arguments[len(names) :])
    results = [result for path in sorted(folder.glob("*.json")) for result in read_report(path)]
    if not results:
        sys.exit(f"{folder} holds no report. Name a runtime after it, such as onnxruntime.")
    print(table(results))


if __name__ == "__main__":
    main(sys.argv[1:])
