"""What a folder of fixtures holds and lacks of some target. Needs no TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Traits:
    """What has been seen of one op."""

    fixtures: int = 0
    dtypes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    """Each as `name=value`."""
    edges: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Share:
    held: tuple[str, ...]
    """All that the fixtures hold, wanted or not."""
    lacking: tuple[str, ...]
    wanted: int

    @property
    def covered(self) -> int:
        return self.wanted - len(self.lacking)


@dataclass(frozen=True)
class OpCoverage:
    fixtures: int
    shares: Mapping[str, Share]
    """By aspect."""


ASPECTS = ("dtypes", "attributes", "edges")


@dataclass(frozen=True)
class Coverage:
    target: str
    fixtures: int
    ops: Mapping[str, OpCoverage]
    """The target's."""
    other_ops: tuple[str, ...]
    """Those that only the fixtures have."""
    unread: Mapping[str, str]
    """The fixtures that were not counted, each with the reason."""
    warnings: tuple[str, ...] = ()

    @property
    def lacking_ops(self) -> list[str]:
        return [op for op, found in self.ops.items() if not found.fixtures]

    def totals(self) -> dict[str, tuple[int, int]]:
        """For the ops and for each aspect, how many are covered of how many."""
        totals = {"ops": (len(self.ops) - len(self.lacking_ops), len(self.ops))}
        for aspect in ASPECTS:
            shares = [found.shares[aspect] for found in self.ops.values()]
            totals[aspect] = sum(s.covered for s in shares), sum(s.wanted for s in shares)
        return totals


def op_coverage(held: Traits, wanted: Traits) -> OpCoverage:
    def share(have: set[str], want: set[str]) -> Share:
        return Share(tuple(sorted(have)), tuple(sorted(want - have)), len(want))

    shares = {name: share(getattr(held, name), getattr(wanted, name)) for name in ASPECTS}
    return OpCoverage(held.fixtures, shares)
