"""What the record of a suite's fixture says that it tests. It does not ask today's catalogue."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from persistor.errors import FixtureError
from persistor.fixtures.record import read_record


@dataclass(frozen=True, slots=True)
class Label:
    op: str
    case: str
    dtype: str
    edges: frozenset[str]
    """The `label` of each Edge that it holds."""

    @property
    def path(self) -> str:
        return f"{self.op}/{self.case}"


def labels_of(fixtures: Mapping[str, Path]) -> dict[str, Label]:
    """By the fixtures' names, for those that the catalogue made."""
    labels = {}
    for name, folder in fixtures.items():
        with contextlib.suppress(FixtureError, OSError):
            record = read_record(folder)
            match record and record.provenance.recipe:
                case {"model": {"suite": str(path), "dtype": str(dtype), "edges": list(edges)}}:
                    op, _, case = path.partition("/")
                    labels[name] = Label(op, case, dtype, frozenset(map(str, edges)))
    return labels
