"""Describes what the failing cases of one op have in common, such as "every int32 case with zeros".

Terms:
- A *trait* is something that a case has or lacks: a kind of edge case, or a phrase in its name.
- A *condition* is a set of dtypes and up to two traits. It *covers* the cases that meet it.

Every condition that is stated covers only failures. Conditions are chosen greedily: the simplest
one that covers all remaining failures, or else the one that covers most for its length. Failures
that no condition covers are named one by one.

A set of cases is stored as the bits of an int, which keeps thousands of these searches quick.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from persistor.errors import listed
from persistor.reports.wording import Outcome
from persistor.suite.labels import COMPLEX, EVERY, FLOATS, INTEGERS, SIGNED, UNSIGNED, Edge, Label

FAMILIES = {
    "integer": INTEGERS,
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "float": FLOATS,
    "complex": COMPLEX,
}
_EDGE_PHRASES = {
    Edge.NEGATIVE_INDEX.label: "a negative index",
    Edge.OUT_OF_RANGE.label: "something out of range",
    Edge.STRIDE.label: "a stride",
    Edge.KERNEL_SHAPE.label: "an even or flat kernel",
    Edge.ATTRIBUTE.label: "an attribute that is not the default",
    Edge.ZERO.label: "zeros",
    Edge.EMPTY.label: "an empty tensor",
    Edge.SCALAR.label: "a scalar",
    Edge.LONG.label: "a long axis",
    Edge.BROADCAST.label: "broadcasting",
    Edge.THRESHOLD.label: "values at a half or a threshold",
    Edge.UNUSED_OUTPUT.label: "an unused output",
    Edge.FED_OPERAND.label: "a fed operand",
}
# Each part of a condition is stated only if it covers at least this many more failures.
_DTYPE_COST, _EDGE_COST, _NAME_COST, _LACK_COST = 0.5, 1.0, 1.1, 1.5
# The first two are counted apart. A run then goes through the other stages in this order.
_STAGES = (Outcome.UNCLAIMED, Outcome.KERNEL, Outcome.SKIPPED, Outcome.UNSUPPORTED, Outcome.ERROR)
_FEWEST_CASES = 2
_LONGEST_PHRASE = 4
_CASES_NAMED = 6


@dataclass(frozen=True, slots=True)
class Trait:
    text: str
    in_name: bool = False
    """Whether `text` is a phrase in the case's name, and not a kind of edge case."""
    lacking: bool = False

    def holds(self, label: Label) -> bool:
        # Whole words are matched, so that 'float16' is not found in 'bfloat16'.
        has_it = f"_{self.text}_" in f"_{label.case}_" if self.in_name else self.text in label.edges
        return has_it != self.lacking

    @property
    def cost(self) -> float:
        return (_NAME_COST if self.in_name else _EDGE_COST) + (_LACK_COST if self.lacking else 0)

    def __str__(self) -> str:
        edge = _EDGE_PHRASES.get(self.text, self.text)
        subject = f"'{self.text}' in its name" if self.in_name else edge
        return f"{'without' if self.lacking else 'with'} {subject}"


@dataclass(frozen=True, slots=True)
class Condition:
    dtypes: tuple[str, ...]
    """The dtypes that a case may have to meet the condition. Empty means any dtype."""
    traits: tuple[Trait, ...]

    def covers(self, label: Label) -> bool:
        has_dtype = not self.dtypes or label.dtype in self.dtypes
        return has_dtype and all(trait.holds(label) for trait in self.traits)

    @property
    def cost(self) -> float:
        return sum(trait.cost for trait in self.traits) + (_DTYPE_COST if self.dtypes else 0)

    def __str__(self) -> str:
        family = next((name for name, of in FAMILIES.items() if of == self.dtypes), None)
        kinds = family or " and ".join(
            filter(None, [", ".join(self.dtypes[:-1]), *self.dtypes[-1:]])
        )
        traits = " and ".join(map(str, self.traits))
        return " ".join(filter(None, ["every", kinds, "case", traits]))


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Failing cases that meet the same condition. A case may be in two groups."""

    text: str
    fixtures: tuple[str, ...]
    condition: Condition | None = None
    """What the failing cases have in common. If None, `text` lists the cases by name."""


def untried(outcome: Outcome) -> tuple[Outcome, ...]:
    """Returns the outcomes of cases that stopped too early to tell whether they have `outcome`."""
    return _STAGES[: _STAGES.index(outcome)] if outcome in _STAGES else _STAGES


def grouped(
    failing: Mapping[str, Label], others: Collection[Label], unknown: Collection[Label] = ()
) -> list[FailureGroup]:
    """Groups the `failing` cases by conditions that none of the `others` meets.

    If an `unknown` case also meets a condition, the group's text ends in "of those that ran".
    """
    names = list(failing)
    left = (1 << len(names)) - 1
    candidates = _candidates([*failing.values(), *others], left) if len(names) > 1 else {}
    groups = []
    while cases := _best(candidates, left):
        condition = candidates[cases]
        text = f"{condition}{', of those that ran' if any(map(condition.covers, unknown)) else ''}"
        groups.append(FailureGroup(text, _members(names, cases), condition))
        left &= ~cases
    if rest := _members(names, left):
        groups.append(
            FailureGroup(listed((failing[name].case for name in rest), _CASES_NAMED), rest)
        )
    return groups


def _best(candidates: Mapping[int, Condition], left: int) -> int:
    """Returns the key of the candidate that best describes the failures in `left`, or 0 if none."""
    ranks = {
        cases: (gain == left.bit_count(), gain - condition.cost)
        for cases, condition in candidates.items()
        if (gain := (cases & left).bit_count()) >= _FEWEST_CASES and gain > condition.cost
    }
    return max(ranks, key=ranks.__getitem__, default=0)


def _candidates(labels: Sequence[Label], failing: int) -> dict[int, Condition]:
    """Maps each bit set of failing cases to the simplest condition that only those cases meet."""
    by_dtype: dict[str, int] = defaultdict(int)
    for position, label in enumerate(labels):
        by_dtype[label.dtype] |= 1 << position
    found: dict[int, Condition] = {}
    for cases, traits in _trait_sets(labels, failing).items():
        parts = {dtype: cases & own for dtype, own in by_dtype.items() if cases & own}
        clean = [dtype for dtype, part in parts.items() if not part & ~failing]
        if covered := sum(parts[dtype] for dtype in clean):
            condition = Condition(_dtypes_to_state(clean, parts), traits)
            if covered not in found or condition.cost < found[covered].cost:
                found[covered] = condition
    return found


def _dtypes_to_state(clean: Sequence[str], present: Collection[str]) -> tuple[str, ...]:
    if len(clean) == len(present):
        return ()
    if len(clean) > 2:
        for family in sorted(FAMILIES.values(), key=len):
            if set(family).intersection(present) == set(clean):
                return family
    return tuple(sorted(clean, key=dtype_order))


def dtype_order(dtype: str) -> tuple[int, str]:
    """A sort key: floats, then integers, then the rest."""
    return (EVERY.index(dtype) if dtype in EVERY else len(EVERY)), dtype


def _trait_sets(labels: Sequence[Label], failing: int) -> dict[int, tuple[Trait, ...]]:
    """Maps each bit set of cases with enough failures to the simplest traits that select it."""
    every = (1 << len(labels)) - 1
    found: dict[int, tuple[Trait, ...]] = {every: ()}
    if every == failing:
        return found

    def offer(cases: int, *traits: Trait) -> None:
        if (cases & failing).bit_count() >= _FEWEST_CASES:
            found.setdefault(cases, traits)

    held = {trait: _bits(map(trait.holds, labels)) for trait in _traits(labels)}
    for trait, cases in held.items():
        offer(cases, trait)
    present = [(cases, traits[0]) for cases, traits in found.items() if traits]
    for (cases, trait), (more, other) in itertools.combinations(present, 2):
        offer(cases & more, trait, other)
    lacks = [(every & ~cases, Trait(t.text, t.in_name, lacking=True)) for t, cases in held.items()]
    for cases, lack in lacks:
        offer(cases, lack)
    for (cases, trait), (more, lack) in itertools.product(present, lacks):
        offer(cases & more, trait, lack)
    return found


def _traits(labels: Sequence[Label]) -> Iterator[Trait]:
    """Yields the cases' traits: first the kinds of edge case, then name phrases, longest first."""
    yield from map(Trait, sorted({edge for label in labels for edge in label.edges}))
    phrases = {phrase for label in labels for phrase in _phrases(label)}
    for phrase in sorted(phrases, key=lambda phrase: (-len(phrase), phrase)):
        yield Trait(phrase, in_name=True)


def _phrases(label: Label) -> Iterator[str]:
    words = label.case.removeprefix(f"{label.dtype}_").split("_")
    for start, end in itertools.combinations(range(len(words) + 1), 2):
        # A phrase of one or two letters tells a reader nothing.
        if end - start <= _LONGEST_PHRASE and len(phrase := "_".join(words[start:end])) > 2:
            yield phrase


def _bits(flags: Iterable[bool]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)


def _members(names: Sequence[str], cases: int) -> tuple[str, ...]:
    return tuple(name for position, name in enumerate(names) if cases >> position & 1)
