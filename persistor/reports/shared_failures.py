"""Finds what the failures of different ops have in common, since one fix may mend them all.

Terms:
- A *symptom* is a failure's message without the names and numbers that vary from case to case.
  Values that merely differ have no symptom, unless another op than the tested one is at fault.
- A *condition* is a dtype, a family of dtypes, or a kind of edge case.
- A condition *explains* an op if most of the op's cases that meet it fail, and few others do.

Groups are chosen greedily, the largest first, and each failure is in one group at most.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from persistor.reports.conditions import FAMILIES, Trait, untried
from persistor.reports.sentences import sentence
from persistor.reports.wording import Outcome
from persistor.results import Crashed, Raised, Result, TimedOut
from persistor.suite.labels import EVERY, Label

_FEWEST_OPS, _FEWEST_CASES = 2, 3
# Among an op's cases, the least share that must fail with a condition, and the most without it.
_FAIL_WITH, _FAIL_WITHOUT = 0.6, 0.25
# A group's text names a symptom or a condition only if this share of its failures has it.
_TYPICAL = 0.9
_LONGEST_SYMPTOM = 100
_FAMILIES = {f"any {name} dtype": dtypes for name, dtypes in FAMILIES.items()}
_VARYING = re.compile(r"'[^']*'|\"[^\"]*\"|\[[^]]*\]|\{[^}]*\}|\S*/\S*|(?<![A-Za-z\d])-?\d[\d.,e]*")
_GAPS = re.compile(r"\.\.\.([\s,:()]*\.\.\.)+")


@dataclass(frozen=True)
class SharedFailure:
    outcome: Outcome
    runtime: str
    ops: tuple[str, ...]
    """The op types, the one with the most failures first."""
    count: int
    condition: str
    symptom: str


@dataclass(frozen=True, eq=False)
class _SuiteCase:
    op: str
    conditions: frozenset[str]
    symptom: str = ""


def shared_failures(
    runtime: str, results: Mapping[Outcome, Sequence[tuple[Result, Label]]], outcome: Outcome
) -> Iterator[SharedFailure]:
    """Yields the groups among a runtime's failures with one `outcome`."""
    failing = [
        _SuiteCase(x.op, _conditions(x), _symptom(r, x)) for r, x in results.get(outcome, ())
    ]
    ops = {case.op for case in failing}
    others = [
        _SuiteCase(label.op, _conditions(label))
        for key in results.keys() - {outcome, *untried(outcome)}
        for _, label in results[key]
        if label.op in ops
    ]
    by_symptom = defaultdict(set)
    for case in filter(lambda case: case.symptom, failing):
        by_symptom[case.symptom].add(case)
    left = set(failing)
    # Once some causes are set aside, another cause in the same op may stand out.
    while groups := list(_groups(left, _explained(left, others), by_symptom.values())):
        for cases, condition in groups:
            symptom, count = Counter(case.symptom for case in cases).most_common(1)[0]
            symptom = symptom if count >= _TYPICAL * len(cases) else ""
            worst = tuple(op for op, _ in Counter(sorted(c.op for c in cases)).most_common())
            yield SharedFailure(outcome, runtime, worst, len(cases), condition, symptom)
            left -= cases


def _groups(
    failing: set[_SuiteCase],
    by_condition: Mapping[str, set[_SuiteCase]],
    by_symptom: Iterable[set[_SuiteCase]],
) -> Iterator[tuple[set[_SuiteCase], str]]:
    """Yields groups that do not overlap, each with the text of its conditions, largest first."""
    candidates = [cases & failing for cases in (*by_condition.values(), *by_symptom)]
    while candidates := list(filter(_is_shared, candidates)):
        cases = max(candidates, key=len)
        least = _TYPICAL * len(cases)
        typical = [text for text, own in by_condition.items() if len(own & cases) >= least]
        dtypes = [text for text in typical if text in EVERY or text in _FAMILIES]
        yield cases, ", ".join([*dtypes[:1], *(t for t in typical if t not in dtypes)][:2])
        candidates = [others - cases for others in candidates]


def _is_shared(cases: set[_SuiteCase]) -> bool:
    return len(cases) >= _FEWEST_CASES and len({case.op for case in cases}) >= _FEWEST_OPS


def _explained(
    failing: Collection[_SuiteCase], others: Sequence[_SuiteCase]
) -> dict[str, set[_SuiteCase]]:
    """Maps each condition, the rarest first, to its failures in the ops that it explains."""
    every = [*failing, *others]
    failures, cases = (Counter(case.op for case in part) for part in (failing, every))
    meeting = Counter((case.op, text) for case in every for text in case.conditions)
    failures_meeting = defaultdict(set)
    for case in failing:
        for text in case.conditions:
            failures_meeting[case.op, text].add(case)
    found: dict[str, set[_SuiteCase]] = defaultdict(set)
    for (op, text), own in failures_meeting.items():
        rest = cases[op] - meeting[op, text]
        fails_with = len(own) >= _FAIL_WITH * meeting[op, text]
        if rest and fails_with and failures[op] - len(own) <= _FAIL_WITHOUT * rest:
            found[text] |= own
    sizes = Counter(text for case in every for text in case.conditions)
    return {text: found[text] for text in sorted(found, key=lambda t: (sizes[t], len(t), t))}


@functools.lru_cache(maxsize=2**14)
def _conditions(label: Label) -> frozenset[str]:
    families = (name for name, dtypes in _FAMILIES.items() if label.dtype in dtypes)
    return frozenset([label.dtype, *families, *(str(Trait(edge)) for edge in label.edges)])


def other_ops_at_fault(result: Result, label: Label) -> frozenset[str]:
    """Returns the op types at fault in a case with several ops, unless the tested op is one."""
    ops = frozenset(op.op for op in result.faulty_ops if op.confirmed) - {"Placeholder"}
    return frozenset() if label.op in ops else ops


def _symptom(result: Result, label: Label) -> str:
    if others := other_ops_at_fault(result, label):
        return f"caused by {', '.join(sorted(others))}"
    wrong = next((tensor for tensor in result.tensors if not tensor.passed), None)
    if wrong and wrong.max_abs is not None:
        return ""
    stop = result.find(Raised) or result.find(Crashed) or result.find(TimedOut)
    if not (cause := wrong.cause if wrong else stop or next(iter(result.causes), None)):
        return ""
    text = _VARYING.sub("...", sentence(cause).partition("\n")[0])
    ops = {label.op, *result.ops, *(op.op for op in result.faulty_ops)}
    text = re.sub(r"\w+", lambda word: "..." if word[0] in ops else word[0], text)
    text = _GAPS.sub("...", text).replace("....", "...")
    return text if len(text) <= _LONGEST_SYMPTOM else f"{text[:_LONGEST_SYMPTOM]}..."
