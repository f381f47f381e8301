"""Replays the whole op suite on runtimes, and prints the scoreboard of docs/measurements.md.

    python -m scripts.scoreboard FOLDER [RUNTIME...] [OPTION OF replay...]

The suite goes to FOLDER/suite, and each runtime's report to FOLDER/RUNTIME.json. The table has a
row for every report in FOLDER, so runtimes can be replayed one at a time.
"""

import itertools
import json
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec

from persistor.reports.scoreboard import OUTCOMES, outcome_of, totals_table, verdict
from persistor.results import Result

_TIMEOUT_SECONDS = 90
_KEYS = ("name", "status", "tensors", "runtime", "folded", "unexpected_pass")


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


def read_report(path: Path) -> Iterator[Result]:
    for entry in json.loads(path.read_bytes())["results"]:
        yield msgspec.convert({key: entry[key] for key in _KEYS if key in entry}, Result)


def table(results: Sequence[Result]) -> str:
    by_op: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in results:
        op = result.name.partition("/")[0]
        by_op[result.runtime or "tensorflow"][op][outcome_of(result)] += 1
    cases: Mapping[str, Counter[str]] = {
        runtime: sum(ops.values(), Counter()) for runtime, ops in by_op.items()
    }
    columns = totals_table(cases, OUTCOMES)
    words = [OUTCOMES[key] for key in columns]
    lines = [_row(["runtime", "cases", *words, "ops wholly right", "ops with a wrong value"])]
    lines.append("|---" * (len(words) + 4) + "|")
    for row, (runtime, ops) in enumerate(by_op.items()):
        verdicts = Counter(map(verdict, ops.values()))
        counts = [cases[runtime].total(), *(column[row] for column in columns.values())]
        counts += [verdicts["passed"], verdicts["failed"]]
        lines.append(_row([f"`{runtime}`", *(f"{count:,}" for count in counts)]))
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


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
