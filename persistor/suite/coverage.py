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
    """How one op is used in a set of graphs, and how many of those graphs contain the op."""

    fixtures: int = 0
    aspects: dict[str, set[str]] = field(default_factory=lambda: {name: set() for name in ASPECTS})
    """The dtypes, the attribute values as `name=value`, and the labels of the edges."""


@dataclass(frozen=True)
class OpCoverage:
    found: Traits
    wanted: Traits

    @property
    def lacking(self) -> dict[str, list[str]]:
        """The dtypes, attribute values and edge cases that are in `wanted` but not in `found`."""
        return {a: sorted(self.wanted.aspects[a] - self.found.aspects[a]) for a in ASPECTS}


@dataclass(frozen=True)
class Coverage:
    model: str | None
    """The path of the model whose ops should be covered. None means all ops of the op suite."""
    fixtures: int
    ops: Mapping[str, OpCoverage]
    """The coverage of each op of the user's model, or of the op suite if `model` is None."""
    other_ops: Sequence[str]
    """The ops that occur in the fixtures, but are not among `ops`."""
    uncatalogued_ops: Sequence[str]
    """The model's ops that the op suite does not test, so their edge cases are unknown."""
    unread: Mapping[str, Cause]
    """The fixtures that were not counted, each with the reason."""

    @property
    def lacking_ops(self) -> list[str]:
        return [name for name, op in self.ops.items() if not op.found.fixtures]

    def totals(self) -> dict[str, tuple[int, int]]:
        """Returns (number covered, number wanted) for "ops", "dtypes", "attributes" and "edges"."""
        totals = {"ops": (len(self.ops) - len(self.lacking_ops), len(self.ops))}
        for aspect in ASPECTS:
            wanted = sum(len(op.wanted.aspects[aspect]) for op in self.ops.values())
            lacking = sum(len(op.lacking[aspect]) for op in self.ops.values())
            totals[aspect] = wanted - lacking, wanted
        return totals
