"""The result of `persistor coverage`: how much of a target a folder of fixtures covers.

The *target* is the suite's catalogue or a user's model. Each op is compared in three *aspects*: its
dtypes, its attribute values and its edges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from persistor.results import Cause


@dataclass
class Traits:
    """The dtypes, attribute values and edges that were seen for one op."""

    fixtures: int = 0
    dtypes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    """Each as `name=value`."""
    edges: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class AspectCoverage:
    """The coverage of one aspect of one op."""

    held: tuple[str, ...]
    """Everything that the fixtures contain, even if the target does not."""
    lacking: tuple[str, ...]
    wanted: int

    @property
    def covered(self) -> int:
        return self.wanted - len(self.lacking)


@dataclass(frozen=True)
class OpCoverage:
    fixtures: int
    aspects: Mapping[str, AspectCoverage]

    @property
    def gaps(self) -> int:
        return sum(len(aspect.lacking) for aspect in self.aspects.values())


ASPECTS = ("dtypes", "attributes", "edges")


@dataclass(frozen=True)
class Coverage:
    model: str | None
    """The path of the model that is the target. None if the target is the catalogue."""
    fixtures: int
    ops: Mapping[str, OpCoverage]
    """The coverage of each op of the target."""
    other_ops: Sequence[str]
    """The ops that the fixtures have and the target does not."""
    uncatalogued_ops: Sequence[str]
    """The model's ops for which the catalogue has no cases, and so no edges."""
    unread: Mapping[str, Cause]
    """The fixtures that were not counted, each with the reason."""

    @property
    def lacking_ops(self) -> list[str]:
        return [op for op, found in self.ops.items() if not found.fixtures]

    def totals(self) -> dict[str, tuple[int, int]]:
        """Returns the covered count and the target's count, for the ops and for each aspect."""
        totals = {"ops": (len(self.ops) - len(self.lacking_ops), len(self.ops))}
        for aspect in ASPECTS:
            aspects = [found.aspects[aspect] for found in self.ops.values()]
            totals[aspect] = sum(s.covered for s in aspects), sum(s.wanted for s in aspects)
        return totals


def op_coverage(held: Traits, wanted: Traits) -> OpCoverage:
    def compare(have: set[str], want: set[str]) -> AspectCoverage:
        return AspectCoverage(tuple(sorted(have)), tuple(sorted(want - have)), len(want))

    aspects = {name: compare(getattr(held, name), getattr(wanted, name)) for name in ASPECTS}
    return OpCoverage(held.fixtures, aspects)
