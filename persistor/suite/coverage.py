"""The result of `persistor coverage`: how much of a target a folder of fixtures covers.

The *target* is the suite's catalogue or a user's model. Each op is compared in three *aspects*: its
dtypes, its attribute values and its edges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from persistor.results import Cause

ASPECTS = ("dtypes", "attributes", "edges")


@dataclass
class Traits:
    """What was seen of one op, and in how many fixtures."""

    fixtures: int = 0
    aspects: dict[str, set[str]] = field(default_factory=lambda: {name: set() for name in ASPECTS})
    """The dtypes, the attribute values as `name=value`, and the labels of the edges."""


@dataclass(frozen=True)
class OpCoverage:
    found: Traits
    wanted: Traits

    @property
    def lacking(self) -> dict[str, list[str]]:
        """For each aspect, what the target has and the fixtures do not."""
        return {a: sorted(self.wanted.aspects[a] - self.found.aspects[a]) for a in ASPECTS}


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
        return [name for name, op in self.ops.items() if not op.found.fixtures]

    def totals(self) -> dict[str, tuple[int, int]]:
        """Returns the covered count and the target's count, for the ops and for each aspect."""
        totals = {"ops": (len(self.ops) - len(self.lacking_ops), len(self.ops))}
        for aspect in ASPECTS:
            wanted = sum(len(op.wanted.aspects[aspect]) for op in self.ops.values())
            lacking = sum(len(op.lacking[aspect]) for op in self.ops.values())
            totals[aspect] = wanted - lacking, wanted
        return totals
