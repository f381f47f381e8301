"""Prints the share of mutants that the suite catches, by kind, and those that it does not.

It exits with 1 if a mutant survives, or if a case fails a right kernel.
"""

import argparse
import fnmatch
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from .equivalents import reason_to_set_apart
from .kinds import mutants_by_kind
from .mutant import Mutant
from .right_kernels import right_kernels
from .trials import Verdict, attempt, verdicts

_WITH_REPAIRS, _SET_APART = "caught with repairs", "set apart"
_COLUMNS = (Verdict.CAUGHT, _WITH_REPAIRS, Verdict.RAISED, Verdict.SURVIVED)


def _chosen(mutants: Iterable[Mutant], patterns: Sequence[str]) -> list[Mutant]:
    return [m for m in mutants if any(fnmatch.fnmatchcase(m.op, pattern) for pattern in patterns)]


def _tally(mutants: Iterable[Mutant], verbose: bool) -> Counter[str]:
    tally: Counter[str] = Counter()
    for mutant in mutants:
        outcome = attempt(mutant)
        label, remark = str(outcome.verdict), f", on {outcome.case.path}" if outcome.case else ""
        if outcome.verdict is Verdict.CAUGHT:
            label = _WITH_REPAIRS if outcome.case and outcome.case.needs_repair else label
        elif reason := reason_to_set_apart(mutant):
            label, remark = _SET_APART, f". {reason}"
        tally[label] += 1
        if verbose or label in (Verdict.RAISED, Verdict.SURVIVED):
            print(f"{label:<10} {mutant.name}{remark}", flush=True)
    return tally


def _summary(kind: str, tally: Counter[str]) -> str:
    counted = sum(tally[column] for column in _COLUMNS)
    share = (tally[Verdict.CAUGHT] + tally[_WITH_REPAIRS]) / max(counted, 1)
    counts = ", ".join(f"{tally[column]:,} {column}" for column in _COLUMNS)
    apart = f"{tally[_SET_APART]:,} {_SET_APART}, {tally[Verdict.NEVER_RUNS]:,} that never run"
    return f"{kind}: {share:.1%} of {counted:,} ({counts}); besides, {apart}"


def _false_alarms(kernels: Iterable[Mutant]) -> int:
    tally: Counter[Verdict] = Counter()
    for kernel in kernels:
        for outcome in verdicts(kernel):
            tally[outcome.verdict] += 1
            if outcome.verdict is Verdict.CAUGHT and outcome.case:
                print(f"false alarm {outcome.case.path}, where it {kernel.mistake}", flush=True)
    alarms = tally[Verdict.CAUGHT]
    print(f"right kernels: {alarms:,} false alarms in {alarms + tally[Verdict.SURVIVED]:,} trials")
    return alarms


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/mutate", description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="op names or globs")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every mutant")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # Wrong kernels overflow and divide by zero on purpose.
    tallies = {
        kind: _tally(_chosen(mutants, options.ops), options.verbose)
        for kind, mutants in mutants_by_kind().items()
    }
    total: Counter[str] = sum(tallies.values(), Counter())
    if not total:
        parser.error("no mutant is of those ops. Give names as `persistor suite --list` does.")
    alarms = _false_alarms(_chosen(right_kernels(), options.ops))
    for kind, tally in {**tallies, "all": total}.items():
        if tally:
            print(_summary(kind, tally))
    return 1 if alarms or total[Verdict.SURVIVED] else 0


if __name__ == "__main__":
    sys.exit(main())
